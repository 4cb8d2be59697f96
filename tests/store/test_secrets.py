"""Whose secrets a run gets, how it asks for one, and the keys that they are kept under."""

import asyncio
import io
import shutil
from contextlib import AsyncExitStack, asynccontextmanager
from hashlib import sha256

import grpc
import pytest
from cryptography.fernet import Fernet

import runtree
from runtree import AccessDenied, Client, InvalidRequest, SetupError, Status, WrongState, agent, testing, tool
from runtree.v1 import worker_service_pb2 as rpc
from runtree.v1.secret_pb2 import GetSecretRequest
from runtree.v1.talk_pb2 import QUESTION_KIND_SECRET
from runtree.v1.worker_service_pb2_grpc import WorkerServiceStub
from runtree_service.engine import secret_questions
from runtree_service.engine.secrets import SecretFinder
from runtree_service.store.blobs.holds import Whose
from runtree_service.store.maintenance import open_log
from runtree_service.store.secrets import Keys, Secrets
from tests.support.in_process import question_of, rests
from tests.support.server import sql
from tests.support.waiting import all_events, of_kind

KEY, OTHER_KEY = (Fernet.generate_key().decode() for _ in range(2))


@agent
async def reader(ctx, name):
    """Shows which value it got, without giving it."""
    return (await ctx.secret(name or "token")).get_secret_value()[:3]


def embed(db, key=KEY, **settings):
    return runtree.embed(reader, db=db, secrets_key=key, **settings)


async def read(client):
    return (await client.run(reader)).final_text


async def test_a_run_gets_its_users_secret_or_else_its_tenants_and_never_anothers(new_db):
    async with embed(db := new_db()) as app:
        ann, bob, rival = app.as_user("acme", "ann"), app.as_user("acme", "bob"), app.as_user("globex", "ann")
        admin = app.as_user("acme", "root", ["admin"])
        await ann.put_secret("token", "ann-0123456789")
        await admin.put_secret("token", "all-0123456789", for_tenant=True)
        assert (await read(ann), await read(bob)) == ("ann", "all")
        assert (await question_of(rival, await rival.start(reader))).secret == "token"

        assert [secret.name for secret in await ann.list_secrets()] == ["token"]
        assert await bob.list_secrets() == await rival.list_secrets() == []
        assert not (await bob.delete_secret("token") or await rival.delete_secret("token"))
        for for_tenant in (
            ann.put_secret("token", "ann-0123456789", for_tenant=True),
            ann.list_secrets(for_tenant=True),
            ann.delete_secret("token", for_tenant=True),
        ):
            with pytest.raises(AccessDenied, match="admin"):
                await for_tenant
        assert await ann.delete_secret("token")
        assert await read(ann) == "all"
    assert "0123456789" not in repr([sql(db, f"SELECT * FROM {table}") for table in ("secrets", "events")])


async def test_a_question_for_a_secret_takes_no_value_and_its_run_rests_until_one_is_put(new_db):
    async with embed(db := new_db(), rest_after_seconds=0.05) as app:
        run = await app.start(reader)
        question = await question_of(app, run)
        assert (question.kind, question.secret) == (QUESTION_KIND_SECRET, "token")
        for value in ("the-value-itself", None):
            with pytest.raises(InvalidRequest, match=r"takes no value.*PutSecret"):
                await app.answer(question.question_id, value)
        await rests(db, run)
        await app.put_secret("other", "xxx-0123456789")
        assert await question_of(app, run) == question
        await app.put_secret("token", "one-0123456789")
        assert [each async for each in app.list_questions()] == []
        await app.answer(question.question_id)  # As a chat does, to go on.
        assert (await run.result()).final_text == "one"


async def test_a_tenants_secret_put_through_another_replica_closes_every_users_question(
    postgres, monkeypatch
):
    monkeypatch.setattr(secret_questions, "BATCH", 2)
    async with embed(db := postgres.new_database()) as one, embed(db) as other:
        users = [one.as_user("acme", f"user{n}") for n in range(5)]
        runs = [await user.start(reader) for user in users]
        await asyncio.gather(*map(question_of, users, runs))
        await other.as_user("acme", "root", ["admin"]).put_secret("token", "all-0123456789", for_tenant=True)
        assert [(await run.result()).final_text for run in runs] == ["all"] * 5


async def test_a_secret_that_is_put_just_before_the_question_is_still_found(sqlite, monkeypatch):
    monkeypatch.setattr(secret_questions, "SWEEP_SECONDS", 3600)
    look = SecretFinder.look

    async def look_and_then_put(*args):
        if (found := await look(*args)) is None:
            await app.put_secret("token", "one-0123456789")
        return found

    monkeypatch.setattr(SecretFinder, "look", look_and_then_put)
    async with embed(sqlite) as app, asyncio.timeout(20):
        assert await read(app) == "one"


async def test_a_question_is_closed_though_a_crash_came_just_after_the_secret_was_stored(sqlite):
    async with embed(sqlite, rest_after_seconds=0.05) as app:
        await question_of(app, run := await app.start(reader))
        await rests(sqlite, run)
    with open_log(sqlite) as log:
        Secrets(log.db, Keys(KEY)).put(Whose("default", "default"), "token", "one-0123456789")
    async with embed(sqlite) as app, asyncio.timeout(20):
        assert (await app.handle(run.run_id).result()).final_text == "one"


async def test_a_run_that_asks_for_a_secret_survives_a_crash_at_every_commit():
    async def put(simulation, run):
        await simulation.advance(60)
        await simulation.put_secret("token", "one-0123456789")

    assert (await testing.crash_everywhere(reader, meanwhile=put)).final_text == "one"


async def test_a_question_that_nobody_answers_fails_the_run_and_a_retry_asks_again():
    async with testing.simulate(reader) as simulation:
        run = await simulation.start(reader)
        assert (await run.result()).error.reason == "NO_ANSWER"
        await question_of(simulation, retry := await run.fork())
        await simulation.put_secret("token", "one-0123456789")
        assert (await retry.result()).final_text == "one"


async def test_a_retry_reuses_steps_that_were_given_the_secret_before_it_was_replaced():
    used = io.StringIO()

    @agent
    async def paying(ctx, prompt):
        token = await ctx.secret("token")
        text = token.get_secret_value()
        await ctx.step("object", lambda: used.write(token.get_secret_value()))
        await ctx.step("text", used.write, text)
        assert text.startswith("two")

    async with testing.simulate(paying) as simulation:
        await simulation.put_secret("token", "one-0123456789")
        run = await simulation.start(paying)
        assert (await run.result()).status == Status.FAILED
        await simulation.put_secret("token", "two-0123456789")
        assert (await (await run.fork()).result()).status == Status.COMPLETED
    assert used.getvalue() == "one-0123456789" * 2


async def test_a_step_that_waits_for_a_secret_takes_no_permit_and_no_wall_time():
    @agent
    async def patient(ctx, prompt):
        await ctx.step("use", lambda: reader.function(ctx, prompt))

    async with testing.simulate(patient, max_concurrent_steps=1) as simulation:
        await question_of(simulation, run := await simulation.start(patient, "late"))
        await simulation.put_secret("token", "one-0123456789")
        assert (await simulation.run(patient)).status == Status.COMPLETED
        await simulation.advance(86_400, while_at_work=True)
        await simulation.put_secret("late", "two-0123456789")
        assert (await run.result()).status == Status.COMPLETED


async def test_a_tool_asks_for_its_secret_and_the_model_is_shown_it_masked():
    @tool
    async def show(context: runtree.ToolContext) -> dict:
        return {"token": (await context.secret("token")).get_secret_value()}

    @tool
    async def fail(context: runtree.ToolContext) -> str:
        raise ValueError((await context.secret("token")).get_secret_value())

    def model(request):
        return " ".join(request.results) or [testing.ToolCall("show"), testing.ToolCall("fail")]

    async with testing.simulate(show, fail, model=model) as simulation:
        run = await simulation.start("general", "Go.", tools=["show", "fail"])
        await question_of(simulation, run)
        await simulation.put_secret("token", 'one"0123456789')
        assert (await run.result()).final_text == '{"token":"***"} Error: ValueError: ***'
        assert len(of_kind(await all_events(run), "question_asked")) == 1


@pytest.mark.parametrize(
    ("name", "value", "why"),
    [
        ("a b", "0123456789", "a secret's name"),
        ("a", " short  ", "8 characters"),
        ("a", "x" * 20_000, "bytes"),
    ],
    ids=["name", "short", "long"],
)
async def test_a_wrong_name_or_value_is_refused(sqlite, name, value, why):
    async with embed(sqlite) as app:
        with pytest.raises(InvalidRequest, match=why):
            await app.put_secret(name, value)


async def test_without_a_key_putting_or_needing_a_secret_says_what_to_do(sqlite):
    async with embed(sqlite, key="") as app:
        with pytest.raises(WrongState, match=r"`runtree secret key`.*RUNTREE_SECRETS_KEY"):
            await app.put_secret("token", "one-0123456789")
        assert (await app.run(reader)).error.reason == "NO_SECRETS_KEY"


async def test_a_wrong_key_stops_the_server_and_loses_nothing_and_a_key_can_be_rotated(new_db):
    async with embed(db := new_db()) as app:
        await app.put_secret("token", "one-0123456789")
    for wrong, why in {OTHER_KEY: "lacks the key of 1", "": "lacks the key", "typo": "must be a key"}.items():
        with pytest.raises(SetupError, match=f"RUNTREE_SECRETS_KEY {why}"):
            await AsyncExitStack().enter_async_context(embed(db, wrong))
    async with embed(db, both := f"{OTHER_KEY}, {KEY}") as app:
        await app.put_secret("newer", "two-0123456789")
        with open_log(db) as log:
            assert [Secrets(log.db, Keys(both)).rotate() for _ in range(2)] == [1, 0]
        assert await read(app) == "one"
    async with embed(db, OTHER_KEY) as app:
        assert await read(app) == "one"


async def test_a_ciphertext_opens_only_in_its_own_row_and_unreadable_ones_can_be_dropped(new_db):
    async with embed(db := new_db()) as app:
        ann, bob = app.as_user("acme", "ann"), app.as_user("acme", "bob")
        await ann.put_secret("token", "ann-0123456789")
        sql(db, "INSERT INTO secrets SELECT tenant, 'bob', name, sealed, updated_at FROM secrets")
        assert (await bob.run(reader)).error.reason == "SECRET_UNREADABLE"
        with open_log(db) as log:
            with pytest.raises(WrongState):
                Secrets(log.db, Keys("")).drop_unreadable()
            assert Secrets(log.db, Keys(KEY)).drop_unreadable() == 1
        assert await read(ann) == "ann"


async def test_a_backup_has_the_secrets_under_the_key_of_its_day(sqlite, tmp_path):
    async with embed(sqlite) as app:
        await app.put_secret("token", "one-0123456789")
    shutil.copy(tmp_path / "runtree.db", tmp_path / "copy.db")
    async with embed(f"sqlite:///{tmp_path}/copy.db", f"{OTHER_KEY},{KEY}") as app:
        assert await read(app) == "one"


@asynccontextmanager
async def bare_worker(address, token):
    """Gives its stream, and a function that asks for a run's secret."""
    metadata = [("authorization", f"Bearer {token}")]
    async with grpc.aio.insecure_channel(address) as channel:
        stub = WorkerServiceStub(channel)
        hello = rpc.ServeAgentsRequest(agents=[{"name": "remote"}], capacity=1, protocol=3)
        stream = stub.ServeAgents(hello, metadata=metadata)
        own_id = (await stream.read()).worker_id

        async def get(run_id, worker_id=own_id, attempt=1):
            request = GetSecretRequest(worker_id=worker_id, run_id=run_id, attempt=attempt, name="token")
            try:
                return (await stub.GetSecret(request, metadata=metadata)).value
            except grpc.aio.AioRpcError as error:
                return error.code().name

        yield stream, own_id, get
        stream.cancel()


async def test_a_worker_gets_a_secret_only_while_it_holds_the_run(sqlite):
    scopes = ["read", "write", "work"]
    tokens = [
        {"sha256": sha256(name.encode()).hexdigest(), "tenant": name, "user": "ann", "scopes": scopes}
        for name in ("acme", "globex")
    ]
    refused = "FAILED_PRECONDITION"
    async with (
        embed(sqlite, listen="127.0.0.1:0", tokens=tokens, cleanup_seconds=0) as app,
        Client(app.address, token="acme") as ann,
        bare_worker(app.address, "acme") as (stream, holder_id, get),
    ):
        await ann.put_secret("token", "ann-0123456789")
        in_server, run = await ann.start("external"), await ann.start("remote")
        while not (await stream.read()).updates:
            pass
        assert await get(run.run_id) == "ann-0123456789"
        assert await get(run.run_id, attempt=2) == await get(in_server.run_id, attempt=0) == refused
        assert await get(in_server.run_id, "", 0) == refused
        async with bare_worker(app.address, "acme") as (*_, get_as_peer):
            assert await get_as_peer(run.run_id) == refused
        async with bare_worker(app.address, "globex") as (*_, get_as_rival):
            assert await get_as_rival(run.run_id) == await get_as_rival(run.run_id, holder_id) == refused
        await run.cancel()
        assert await get(run.run_id) == refused
