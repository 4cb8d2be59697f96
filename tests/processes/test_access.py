"""Tokens, JWTs, tenants, scopes, TLS and tenants' limits."""

import asyncio
import json
import subprocess
import sys
import time
import tomllib

import grpc
import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from google.protobuf import descriptor_pool
from google.protobuf.json_format import ParseDict
from google.protobuf.message_factory import GetMessageClass
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest, ServerReflectionResponse

from runtree import AccessDenied, File, LimitExceeded, NotFound, Spec, Unavailable
from runtree.v1.schedule_service_pb2 import CreateScheduleRequest, TriggerScheduleRequest
from runtree.v1.schedule_service_pb2_grpc import ScheduleServiceStub
from runtree_service.api.auth import Authenticator
from runtree_service.settings import Settings
from tests.support.postgres import free_port
from tests.support.server import Process, Server, runtree, sql
from tests.support.waiting import events_until, eventually

SECRET = "classified"
KEY = ec.generate_private_key(ec.SECP256R1())
PEOPLE = {
    "alice": ("acme", "alice", "read write work"),
    "bob": ("acme", "bob", "read write"),
    "board": ("acme", "board", "read-tenant"),
    "rival": ("globex", "alice", "read write read-tenant work"),
}


@pytest.fixture(scope="module")
def access(tmp_path_factory):
    """The tokens by name, and the runtree.toml that admits them and JWTs."""
    keys = tmp_path_factory.mktemp("keys") / "keys.json"
    public = jwt.algorithms.ECAlgorithm.to_jwk(KEY.public_key(), as_dict=True)
    keys.write_text(json.dumps({"keys": [public | {"kid": "one"}]}))
    tokens, config = {}, f'jwt_keys_file = "{keys}"\njwt_issuer = "idp"\njwt_audience = "runtree"\n'
    for name, (tenant, user, scopes) in PEOPLE.items():
        made = runtree("token", "--tenant", tenant, "--user", user, *(f"--scope={s}" for s in scopes.split()))
        tokens[name], config = made.stderr.split()[-1], config + made.stdout
        assert tokens[name] not in config
    return tokens, config


@pytest.fixture(scope="module")
def guarded(new_db, access):
    with Server(new_db(), config=access[1]) as server:
        server.as_ = lambda name: server.client(token=access[0][name])
        yield server


def methods(channel):
    """Every RPC that the server has, by its own account."""
    database = ProtoReflectionDescriptorDatabase(channel)
    pool = descriptor_pool.DescriptorPool(database)
    services = [
        pool.FindServiceByName(name) for name in database.get_services() if name.startswith("runtree.")
    ]
    return {method.name: method for service in services for method in service.methods}


def attempt(channel, method, fields, token):
    """The status, and all that came back within a moment."""
    request = ParseDict(fields, GetMessageClass(method.input_type)()).SerializeToString()
    call = channel.unary_stream(f"/{method.containing_service.full_name}/{method.name}")
    metadata, said = [("authorization", f"Bearer {token}")] if token else [], b""
    responses = call(request, metadata=metadata, timeout=1.5 if method.server_streaming else 20)
    try:
        for response in responses:
            said += response
    except grpc.RpcError as error:
        said += error.details().encode()
    return responses.code().name, said


async def test_no_rpc_reveals_or_changes_another_tenants_data(guarded, access):
    tokens = access[0]
    spec = {"agent": "external", "prompt": SECRET, "labels": {"a": SECRET}}
    async with guarded.as_("alice") as alice:
        run = await alice.start(**spec, idempotency_key="k", files=[hers := File(SECRET.encode())])
        await run.spawn([Spec("external", SECRET)], mode="poll")
        await run.spawn([Spec("nest", "0")])  # It spends, under the label.
        with grpc.insecure_channel(guarded.address) as channel:
            served = {"agents": [{"name": "remote", "description": SECRET}], "capacity": 1, "protocol": 3}
            attempt(channel, methods(channel)["ServeAgents"], served, tokens["alice"])
        assert (await run.spawn([Spec("remote", SECRET)], mode="poll")).children[0].child_run_id
    schedule = {"name": "nightly", "cron": "@yearly", "spec": spec}
    of_run, by_name, harmless = {"run_id": run.run_id}, {"name": "nightly"}, {"agent": "echo"}
    # What a rival would send, and the status that it must get. In this order, its own schedule comes last.
    attacks = {
        **dict.fromkeys(["WatchRun", "GetRun", "PollChildren", "FinishRun"], (of_run, "NOT_FOUND")),
        **dict.fromkeys(["CancelRun", "PauseRun", "ResumeRun"], (of_run, "NOT_FOUND")),
        **dict.fromkeys(["SendMessage", "ListQuestions", "ForkRun", "GetModelCall"], (of_run, "NOT_FOUND")),
        "GetDiff": (of_run, "NOT_FOUND"),
        **dict.fromkeys(["DeleteRuns", "RetryRuns", "CancelRuns"], ({"run_ids": [run.run_id]}, "NOT_FOUND")),
        "AnswerQuestion": ({"question_id": f"{run.run_id}-q1", "approve": True}, "NOT_FOUND"),
        "SpawnChildren": (of_run | {"children": [{"spec": harmless}]}, "NOT_FOUND"),
        "WaitForChildren": ({"poll": of_run}, "NOT_FOUND"),
        "UploadFile": ({"file_id": hers.file_id}, "NOT_FOUND"),
        "ReadFile": (of_run | {"file_id": hers.file_id}, "NOT_FOUND"),
        "StartRun": ({"spec": harmless, "idempotency_key": "k"}, "OK"),
        "CreateRun": ({"spec": harmless, "idempotency_key": "k"}, "OK"),
        "ListRuns": ({}, "OK"),
        "WatchRuns": ({}, "DEADLINE_EXCEEDED"),
        **dict.fromkeys(["ListAgents", "GetCaller"], ({}, "OK")),
        "GetUsage": ({"group_by": ["USAGE_GROUP_LABEL"], "label": "a"}, "OK"),
        "ServeAgents": ({"agents": [{"name": "remote"}], "capacity": 9, "protocol": 3}, "DEADLINE_EXCEEDED"),
        "Act": (
            {"worker_id": "guessed", "runs": [of_run | {"actions": [{"finish": {}}]}]},
            "FAILED_PRECONDITION",
        ),
        "ActInParts": ({}, "FAILED_PRECONDITION"),
        "GetSecret": (of_run | by_name | {"worker_id": "guessed"}, "FAILED_PRECONDITION"),
        "PutSecret": (by_name | {"value": "a-rivals-own"}, "FAILED_PRECONDITION"),  # This server has no key.
        "ListSecrets": ({}, "OK"),
        "DeleteSecret": (by_name, "OK"),
        "HoldLimit": ({"worker_id": "guessed", "name": "api"}, "FAILED_PRECONDITION"),
        **dict.fromkeys(["GetSchedule", "DeleteSchedule", "PauseSchedule"], (by_name, "NOT_FOUND")),
        **dict.fromkeys(["ResumeSchedule", "TriggerSchedule", "ListSlots"], (by_name, "NOT_FOUND")),
        "UpdateSchedule": ({"schedule": schedule | {"spec": harmless}}, "NOT_FOUND"),
        "ListSchedules": ({}, "OK"),
        "CreateSchedule": ({"schedule": schedule | {"spec": harmless}}, "OK"),
    }
    with grpc.insecure_channel(guarded.address) as channel:
        served = methods(channel)
        assert served.keys() == attacks.keys(), "every RPC needs an entry in this test"
        assert attempt(channel, served["CreateSchedule"], {"schedule": schedule}, tokens["alice"])[0] == "OK"
        streams = [row[0] for row in sql(guarded.db, "SELECT DISTINCT originator_id FROM events")]
        history = (
            f"SELECT * FROM events WHERE originator_id IN ({', '.join(map(repr, streams))}) ORDER BY 1, 2"
        )
        before = sql(guarded.db, history)
        for name, (fields, expected) in attacks.items():
            code, said = attempt(channel, served[name], fields, tokens["rival"])
            assert (name, code) == (name, expected)
            assert SECRET.encode() not in said
            assert run.run_id in json.dumps(fields) or run.run_id.encode() not in said
            for token in ("", "rt_wrong"):
                assert attempt(channel, served[name], fields, token)[0] == "UNAUTHENTICATED"
            if not name.startswith(("Get", "List", "Watch", "Read")):
                assert attempt(channel, served[name], fields, tokens["board"])[0] == "PERMISSION_DENIED"
        assert sql(guarded.db, history) == before
        assert SECRET.encode() in attempt(channel, served["ListSchedules"], {}, tokens["board"])[1]
        assert SECRET.encode() not in attempt(channel, served["ListSchedules"], {}, tokens["bob"])[1]
    assert not any(token in guarded.log for token in tokens.values())


async def test_users_have_their_own_runs_and_keys_and_one_scope_reads_the_whole_tenant(guarded):
    async with guarded.as_("alice") as alice, guarded.as_("bob") as bob, guarded.as_("board") as board:
        hers, his = [await user.start("nest", "1", idempotency_key="same") for user in (alice, bob)]
        await his.result()
        with pytest.raises(NotFound):
            await bob.handle(hers.run_id).get()
        assert {run.run_id async for run in bob.list_runs()} == {his.run_id, f"{his.run_id}.1"}
        assert {run.user async for run in board.list_runs(agent="nest")} == {"alice", "bob"}
        assert (await board.handle(hers.run_id).result()).final_text == "bottom"


async def test_a_jwt_counts_only_if_its_signature_issuer_audience_and_time_are_right(guarded):
    good = {"iss": "idp", "aud": "runtree", "exp": time.time() + 600, "sub": "bob", "tenant": "acme"}

    def signed(key=KEY, algorithm="ES256", **claims):
        claims = {name: value for name, value in (good | {"scope": "read write"} | claims).items() if value}
        return jwt.encode(claims, key, algorithm, {"kid": "one"})

    async with guarded.client(token=signed()) as client, guarded.as_("bob") as bob:
        assert (await bob.handle((await client.start("echo", "mine")).run_id).result()).final_text == "mine"
    for token in [
        *(signed(**bad) for bad in ({"iss": "x"}, {"aud": "x"}, {"exp": 1}, {"exp": None}, {"tenant": None})),
        signed(scope="read"),
        signed(ec.generate_private_key(ec.SECP256R1())),
        signed(None, "none"),
        signed("s" * 32, "HS256"),
        "a.b.c",
    ]:
        async with guarded.client(token=token) as client:
            with pytest.raises(AccessDenied):
                await client.start("echo")


@pytest.mark.parametrize(
    ("named", "claims", "scopes"),
    [
        (None, {"scp": "read write"}, "read write"),
        (None, {"scp": ["read"], "roles": ["write"]}, "read"),
        (None, {"roles": ["work"]}, "work"),
        (None, {"scope": "", "scp": "write"}, ""),
        (None, {"scope": {"note": "may not write here"}}, ""),
        ("https://a.example/may", {"https://a.example/may": ["read"], "scope": "write"}, "read"),
        ("realm_access.roles", {"realm_access": {"roles": ["read"]}}, "read"),
        ("permissions", {"scope": "write"}, ""),
    ],
)
async def test_a_jwts_scopes_come_from_one_claim(access, named, claims, scopes):
    auth = Authenticator(Settings(**tomllib.loads(access[1]), jwt_scope_claim=named))
    good = {"iss": "idp", "aud": "runtree", "exp": time.time() + 600, "sub": "bob", "tenant": "acme"}
    caller = await auth.caller(f"Bearer {jwt.encode(good | claims, KEY, 'ES256')}")
    assert caller.scopes == set(scopes.split())


def test_reflection_answers_under_both_its_names(guarded):
    with grpc.insecure_channel(guarded.address) as channel:
        for name in (f"grpc.reflection.{version}.ServerReflection" for version in ("v1", "v1alpha")):
            ask = channel.stream_stream(
                f"/{name}/ServerReflectionInfo",
                ServerReflectionRequest.SerializeToString,
                ServerReflectionResponse.FromString,
            )
            asked = [
                ServerReflectionRequest(list_services=""),
                ServerReflectionRequest(file_containing_symbol=name),
            ]
            listed, described = ask(iter(asked))
            assert name in [service.name for service in listed.list_services_response.service]
            assert name.encode() in described.file_descriptor_response.file_descriptor_proto[0]


async def test_a_role_that_may_create_nothing_serves_a_store_that_is_current(serve, postgres):
    url = postgres.new_database()
    serve(url).terminate()
    sql(
        url,
        """CREATE ROLE clerk LOGIN; GRANT USAGE ON SCHEMA runtree TO clerk;
        GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA runtree TO clerk;
        GRANT USAGE ON ALL SEQUENCES IN SCHEMA runtree TO clerk""",
    )
    server = serve(url := url.replace("postgres@", "clerk@"))
    async with server.client() as client:
        result = await client.run("echo", "hello", idempotency_key="k")
        assert [run.run_id async for run in client.list_runs()] == [result.run_id]
    assert "permission denied" not in server.log


async def test_tls_serves_clients_that_trust_the_certificate(serve, sqlite, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", cert], check=True, capture_output=True)
    server = serve(sqlite, tls_cert=cert, tls_key=key)
    assert runtree("run", "echo", "private", "--server", server.address, "--tls", cert).stdout == "private\n"
    for tls in (False, True):
        async with server.client(tls=tls, retry_seconds=0) as client:
            with pytest.raises(Unavailable):
                await client.list_agents()
    swapped = runtree("serve", env={"RUNTREE_TLS_CERT": str(key), "RUNTREE_TLS_KEY": str(cert)}, cwd=tmp_path)
    assert "cannot use" in swapped.stderr


async def test_one_tenants_backlog_and_limits_do_not_touch_another(serve, sqlite, access, effects):
    tokens, config = access
    server = serve(sqlite, config=config, max_concurrent_steps=1, max_tenant_trees=20, max_tenant_streams=2)
    async with server.client(token=tokens["alice"]) as alice, server.client(token=tokens["rival"]) as rival:
        backlog = [await alice.start("gated", str(n), params=effects.params) for n in range(18)]
        with pytest.raises(LimitExceeded, match="max_tenant_trees"):
            await alice.start("echo")
        streams = [run.events() for run in backlog[:3]]
        await asyncio.gather(*map(anext, streams[:2]))
        with pytest.raises(LimitExceeded, match="max_tenant_streams"):
            await anext(streams[2])
        latecomer = await rival.start("gated", "rival", params=effects.params)
        await events_until(latecomer, "started")
        effects.open()
        await eventually(lambda: sum(line.startswith("after") for line in effects.seen()) == 19)
    assert effects.seen().index("after rival") < 12


async def test_a_schedules_runs_belong_to_its_creator(guarded, access):
    schedule = {"name": "hers", "cron": "@yearly", "spec": {"agent": "echo"}}
    metadata = [("authorization", f"Bearer {access[0]['alice']}")]
    with grpc.insecure_channel(guarded.address) as channel:
        stub = ScheduleServiceStub(channel)
        stub.CreateSchedule(CreateScheduleRequest(schedule=schedule), metadata=metadata)
        run_id = stub.TriggerSchedule(TriggerScheduleRequest(name="hers"), metadata=metadata).slot.run_id
    async with guarded.as_("alice") as alice, guarded.as_("bob") as bob:
        await alice.handle(run_id).result()
        assert (await alice.handle(run_id).get()).run.user == "alice"
        with pytest.raises(NotFound):
            await bob.handle(run_id).get()


async def test_a_bearer_token_reaches_no_event(guarded, access):
    async with guarded.as_("alice") as alice:
        await alice.run("fan", params={"children": [{"agent": "broken"}]})
    stored = b"".join(state for (state,) in sql(guarded.db, "SELECT state FROM events"))
    assert b"alice" in stored and access[0]["alice"].encode() not in stored


async def test_jwts_can_be_checked_against_a_key_set_that_is_fetched(serve, sqlite, tmp_path):
    public = jwt.algorithms.ECAlgorithm.to_jwk(KEY.public_key(), as_dict=True)
    (tmp_path / "keys.json").write_text(json.dumps({"keys": [public]}))
    claims = {
        "iss": "idp",
        "aud": "us",
        "exp": time.time() + 600,
        "sub": "bob",
        "tenant": "a",
        "scope": "read",
    }
    host = [sys.executable, "-um", "http.server", port := free_port(), "-b", "127.0.0.1", "-d", tmp_path]
    with Process(host, "Serving"):
        server = serve(
            sqlite, jwt_keys_url=f"http://127.0.0.1:{port}/keys.json", jwt_issuer="idp", jwt_audience="us"
        )
        async with server.client(token=jwt.encode(claims, KEY, "ES256")) as client:
            assert await client.list_agents()
        forged = jwt.encode(claims, ec.generate_private_key(ec.SECP256R1()), "ES256")
        async with server.client(token=forged) as client:
            with pytest.raises(AccessDenied):
                await client.list_agents()
