"""Runtree as an MCP server, through the official client over HTTP and stdio."""

import asyncio
import itertools
import json
import subprocess
import sys
import uuid

import httpx2
import pytest
from mcp import MCPError

from tests.support.mcp_host import AGENTS, NEWEST, OLDER, User, accept, host
from tests.support.models import call, in_turn, last_result
from tests.support.provider import Provider
from tests.support.server import RUNTREE, Server, runtree, token_entry
from tests.support.talk import awaits_input, questions
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

TOKENS = {  # By name, which is also the token.
    "alice": ("acme", "read write"),
    "viewer": ("acme", "read-tenant"),
    "scraper": ("acme", "metrics"),
    "rival": ("globex", "read write read-tenant approve"),
}
CONFIG = "".join(token_entry(name, tenant, name, scopes) for name, (tenant, scopes) in TOKENS.items())
META = {"io.modelcontextprotocol/protocolVersion": NEWEST, "io.modelcontextprotocol/clientCapabilities": {}}
revisions = pytest.mark.parametrize("revision", [NEWEST, OLDER])
transports = pytest.mark.parametrize("transport", ["http", "stdio"])


@pytest.fixture(scope="module")
def provider():
    with Provider() as loopback:
        yield loopback


@pytest.fixture(scope="module")
def server(provider, tmp_path_factory):
    db = f"sqlite:///{tmp_path_factory.mktemp('mcp')}/runtree.db"
    with Server(db, AGENTS, config=provider.config + CONFIG, http="127.0.0.1:0") as shared:
        yield shared
        assert "Traceback" not in shared.log


@pytest.fixture
def alice(server):
    return lambda *args, **options: host(server, *args, token="alice", **options)


@pytest.fixture
async def client(server):
    async with server.client(token="alice") as connected:
        yield connected


@pytest.fixture
async def post(server):
    async def send(body, token="alice", path="/mcp", **headers):
        usual = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
        usual |= {"Authorization": f"Bearer {token}"} if token else {}
        content = json.dumps(body) if isinstance(body, dict) else body
        return await http.post(server.url + path, content=content, headers=usual | headers)

    async with httpx2.AsyncClient(trust_env=False, timeout=60) as http:
        yield send


def tool_call(revision, tool, **arguments):
    """A body and its headers."""
    params = {"name": tool, "arguments": arguments} | ({"_meta": META} if revision == NEWEST else {})
    headers = {"Mcp-Protocol-Version": revision, "Mcp-Method": "tools/call", "Mcp-Name": tool}
    return {"jsonrpc": "2.0", "id": 7, "method": "tools/call", "params": params}, headers


async def watchers_are(count, server):
    async def there():
        metrics = await http.get(f"{server.url}/metrics", headers={"Authorization": "Bearer scraper"})
        return f"\nruntree_watchers {count}.0\n" in metrics.text

    async with httpx2.AsyncClient(trust_env=False) as http:
        await eventually(there, 60)


@transports
@revisions
async def test_a_host_uses_every_tool_and_its_user_every_reply_to_a_form(alice, transport, revision):
    async with alice(transport, revision, user := User()) as it:
        names = [tool.name for tool in (await it.client.list_tools()).tools]
        assert names == ["list_agents", "start_run", "wait_run", "send_message", "cancel_run"]
        agents = {agent["name"]: agent for agent in (await it.call("list_agents"))["agents"]}
        assert agents["echo"] == {"name": "echo", "description": "Returns its prompt."}
        assert agents["double"]["input_schema"]["required"] == ["n"]
        assert (await it.wait(await it.start("double", params={"n": 4})))["structured"] == {"twice": 8}
        assert "[UNKNOWN_AGENT]" in await it.refused("start_run", agent="nobody")

        run_id = await it.start("listener")
        assert (await it.wait(run_id, timeout_seconds=0.05))["ended"] is False
        await it.call("send_message", run_id=run_id, text="héllo")
        assert (await it.wait(run_id))["final_text"] == "héllo"
        assert (await it.call("cancel_run", run_id=await it.start("listener")))["status"] == "cancelled"

        run_id = await it.start("asker", "Who? Where?")
        user.will(accept(answer="me"), "cancel")
        dismissed = await it.wait(run_id)
        assert [question["text"] for question in dismissed["questions"]] == ["Where?"]
        assert dismissed["next"].startswith("The user closed the form")
        user.will(accept(answer="here"), "decline")
        assert (await it.wait(run_id))["structured"] == ["me", "here"]
        assert (await it.wait(await it.start("asker", "Why?")))["final_text"] == "REFUSED"
        assert [form.message.split()[-1] for form in user.forms] == ["Who?", "Where?", "Where?", "Why?"]


@revisions
async def test_a_host_without_forms_is_told_how_a_person_answers(alice, server, client, revision):
    async with alice("http", revision) as it:
        run_id = await it.start("above", "Who?")
        await awaits_input(client.handle(run_id))
        assert "send_message" in (await it.wait(run_id, timeout_seconds=0))["next"]
        waiting = asyncio.create_task(it.wait(run_id))
        await watchers_are(1, server)
        await it.call("send_message", run_id=run_id, text="go")
        [question] = (await waiting)["questions"]

        await it.call("send_message", run_id=f"{run_id}.1", text="a model's answer")
        waiting = asyncio.create_task(it.wait(run_id, known_questions=[question["question_id"]]))
        await watchers_are(1, server)
        words = question["command"].partition("#")[0].replace("VALUE", "me").split()[1:]
        assert runtree(*words, "--server", server.address, "--token", "alice").returncode == 0
        assert (await waiting)["structured"] == ["me"]


FLAT = {"type": "object", "properties": {"n": {"type": "integer"}, "ok": {"type": "boolean"}}}


@pytest.mark.parametrize(
    ("schema", "fields", "wrong", "right", "value"),
    [
        ({"type": "integer", "multipleOf": 2}, {"answer": "integer"}, {"answer": 3}, {"answer": 4}, 4),
        ({"enum": ["a", "b"]}, {"answer": "string"}, {}, {"answer": "b"}, "b"),
        ({"type": ["array", "null"]}, {"answer": "string"}, {"answer": "[1"}, {"answer": "[1]"}, [1]),
        (FLAT | {"required": ["n"]}, {"n": "integer", "ok": "boolean"}, {"ok": True}, {"n": 1}, {"n": 1}),
    ],
)
@revisions
async def test_a_form_follows_the_schema_and_a_wrong_answer_leaves_the_question_open(
    alice, revision, schema, fields, wrong, right, value
):
    async with alice("http", revision, user := User(accept(**wrong), accept(**right))) as it:
        run_id = await it.start("asker", "What?", params={"schema": schema})
        assert "answer was not taken" in (await it.wait(run_id))["next"]
        assert (await it.wait(run_id))["structured"] == [value]
    assert {name: f["type"] for name, f in user.forms[0].requested_schema["properties"].items()} == fields


@revisions
async def test_a_long_series_of_questions_is_answered_over_several_calls(alice, revision):
    async with alice("http", revision, User(*(accept(answer=str(n)) for n in range(12)))) as it:
        run_id = await it.start("asker", "Next? " * 12)
        await it.wait(run_id)
        assert (await it.wait(run_id))["structured"] == [str(n) for n in range(12)]


async def test_a_tool_is_approved_only_in_so_many_words_with_all_its_arguments_shown(alice, provider):
    provider.script = in_turn(*[call("pay", cents=9, note="x" * 400 + "\u202eend"), last_result] * 2)
    user = User(accept(), accept(approve=True), accept(approve=False, comment="too much"))
    async with alice(user=user) as it:
        run_id = await it.start("cashier", "pay")
        assert "approve: must be true or false" in (await it.wait(run_id))["next"]
        assert user.forms[0].message.endswith('\\u202eend"}')
        assert (await it.wait(run_id))["final_text"] == "paid 9"
        assert "too much" in (await it.wait(await it.start("cashier", "pay")))["final_text"]

        provider.script = in_turn(call("wire"), last_result)
        [question] = (await it.wait(await it.start("cashier", "wire")))["questions"]
        assert (question["needs_other_user"], len(user.forms)) == (True, 3)


async def test_a_budget_stops_a_run_or_is_raised_by_the_user(alice):
    async with alice(user=User(accept(approve=True))) as it:
        stopped = await it.wait(await it.start("spender", budget={"max_tokens": 50.0}))
        assert (stopped["stop_reason"], stopped["usage"]["input_tokens"]) == ("token_budget", 60)
        raised = await it.wait(await it.start("spender", budget={"max_tokens": 50, "ask": True}))
        assert raised["final_text"] == "done"


@transports
async def test_a_form_still_counts_after_its_call_has_returned(alice, client, transport):
    async with alice(transport, OLDER, user := User()) as it:
        run = await client.start("asker", "Who?")
        await questions(client, run)
        assert "has not answered yet" in (await it.wait(run.run_id, timeout_seconds=0.2))["next"]
        user.will(accept(answer="late"))
        assert (await run.result()).structured == ["late"]


async def test_an_answer_from_elsewhere_ends_the_wait_for_a_form(alice, client):
    async with alice("http", OLDER, user := User()) as it:
        run = await client.start("asker", "Who?")
        waiting = asyncio.create_task(it.wait(run.run_id))
        await eventually(lambda: user.forms)
        await client.answer((await questions(client, run))[0].question_id, "another")
        assert (await waiting)["structured"] == ["another"]


@revisions
async def test_any_replica_answers_any_request(postgres, serve, revision):
    db = postgres.new_database()
    replicas = [serve(db, AGENTS, http="127.0.0.1:0") for _ in range(2)]
    ports = itertools.cycle(httpx2.URL(replica.url).port for replica in replicas)

    async def balance(request):
        if request.method == "POST":
            request.url = request.url.copy_with(port=next(ports))

    user = User(accept(answer="me"))
    async with host(replicas[0], "http", revision, user, event_hooks={"request": [balance]}) as it:
        assert (await it.wait(await it.start("asker", "Who?")))["structured"] == ["me"]


@revisions
async def test_a_host_that_dies_in_mid_wait_leaves_nothing_and_finds_its_run(alice, server, post, revision):
    start = {"agent": "listener", "idempotency_key": uuid.uuid4().hex}
    async with alice() as it:
        run_id = await it.start(**start)
    body, headers = tool_call(revision, "wait_run", run_id=run_id)

    waiting = asyncio.create_task(post(body, **headers))
    await watchers_are(1, server)
    waiting.cancel()  # Which drops the connection.
    await watchers_are(0, server)

    async with alice("http", revision) as it:
        assert await it.call("start_run", **start) == {"run_id": run_id, "deduplicated": True}
        await it.call("send_message", run_id=run_id, text="back")
        assert (await it.wait(run_id))["final_text"] == "back"


async def test_the_command_ends_with_its_host_even_in_mid_wait(server, client):
    run = await client.start("listener")
    command = [RUNTREE, "mcp", "--server", server.address, "--token", "alice"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True) as process:
        print(json.dumps(tool_call(NEWEST, "wait_run", run_id=run.run_id)[0]), file=process.stdin, flush=True)
        await watchers_are(1, server)
        process.stdin.close()
        assert process.wait(20) == 0
    await watchers_are(0, server)
    assert (await run.get()).run.awaiting_input


async def test_a_server_kill_costs_a_host_no_wait_on_stdio_and_no_session_on_http(serve, sqlite):
    server = serve(sqlite, AGENTS, http="127.0.0.1:0")
    user = User(accept(answer="me"))
    async with host(server, "stdio") as near, host(server, "http", OLDER, user) as far:
        run_id = await far.start("above", "Who?")
        waiting = asyncio.create_task(near.wait(run_id, known_questions=[f"{run_id}.1-q1"]))
        await watchers_are(1, server)
        await asyncio.to_thread(server.restart)
        await far.call("send_message", run_id=run_id, text="go")
        assert (await far.wait(run_id))["structured"] == (await waiting)["structured"] == ["me"]


async def test_bad_arguments_are_named_to_the_model(alice):
    async with alice() as it:
        for arguments, named in [
            ({}, "'agent' is a required"),
            ({"agent": 1}, "arguments.agent"),
            ({"agent": "echo", "budget": {"tokens": 5}}, "'tokens' was unexpected"),
            ({"agent": "echo", "budget": {"max_tokens": 10**30}}, "budget.max_tokens"),
            ({"agent": "echo", "params": {"id": json.loads("[" * 30 + "]" * 30)}}, "params.id"),
            ({"agent": "double"}, "[SCHEMA_MISMATCH]"),
        ]:
            assert named in await it.refused("start_run", **arguments)
        assert "[RUN_NOT_FOUND]" in await it.refused("wait_run", run_id="\0")
        with pytest.raises(MCPError, match="there is no tool 'answer_question'"):
            await it.client.call_tool("answer_question")


@revisions
async def test_a_bad_call_gets_its_status_and_a_json_rpc_error(post, revision):
    body, headers = tool_call(revision, "start_run", agent="echo")
    lone_surrogate = tool_call(revision, "start_run", agent="\ud800")[0]
    for sent, options, status, challenge in [
        (body, {"token": ""}, 401, "Bearer"),
        (b"x" * 5_000_000, {"token": "unknown"}, 401, "Bearer"),
        (b"{", {"token": "scraper"}, 403, 'Bearer error="insufficient_scope"'),
        (body, {"token": "viewer"}, 403, 'Bearer error="insufficient_scope"'),
        (body, {"Origin": "https://elsewhere.example"}, 403, None),
        (body, {"path": "/mcpx"}, 404, None),
        (b"x" * 5_000_000, {}, 413, None),
        (b"[" + b"0," * 200_000 + b"0]", {}, 413, None),
        *(
            (bad, {}, 400, None)
            for bad in [b"", b"{", b"\xff", b"[]", b"[" * 9000, {"id": 1}, lone_surrogate]
        ),
    ]:
        response = await post(sent, **options, **headers)
        assert (response.status_code, response.headers.get("www-authenticate")) == (status, challenge)
        assert response.json()["error"]["code"] in (-32600, -32700)


async def test_a_host_that_asks_for_notifications_is_told_that_there_are_none(post):
    params = {"notifications": {"toolsListChanged": True}, "_meta": META}
    body = {"jsonrpc": "2.0", "id": 1, "method": "subscriptions/listen", "params": params}
    response = await post(body, **{"Mcp-Protocol-Version": NEWEST, "Mcp-Method": body["method"]})
    assert (response.status_code, response.json()["error"]["code"]) == (404, -32601)


@transports
async def test_another_tenants_run_is_not_there(server, client, transport):
    run = await client.start("listener")
    async with host(server, transport, token="rival") as rival:
        for tool, more in [("wait_run", {}), ("cancel_run", {}), ("send_message", {"text": "hi"})]:
            assert "[RUN_NOT_FOUND]" in await rival.refused(tool, run_id=run.run_id, **more)


@revisions
async def test_a_form_gives_nobody_more_rights(server, client, post, revision):
    run = await client.start("asker", "Who?")
    [question] = await questions(client, run)
    async with host(server, "http", revision, User("decline"), token="viewer") as viewer:
        assert "lacks the scope" in (await viewer.wait(run.run_id))["next"]
    reply = {"jsonrpc": "2.0", "id": f"{question.question_id}/0", "result": {"action": "decline"}}
    assert (await post(reply, "rival", **{"Mcp-Session-Id": "forms-0"})).status_code == 202
    assert await questions(client, run) == [question]


def test_the_commands_start_without_mcp():
    code = "import sys, runtree_service.cli.main, runtree_service.doors.http.server; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split()
    assert "runtree_service.cli.mcp" in loaded
    assert [name for name in loaded if name.startswith(("mcp", "runtree_service.doors.mcp"))] == []
