"""A2A, through a2a-sdk's own client, and plain HTTP for what that would never send."""

import asyncio
import json
from contextlib import AsyncExitStack, aclosing

import pytest
from a2a.client import ClientConfig, create_client
from a2a.types import a2a_pb2 as a2a
from a2a.utils import errors

from tests.support.a2a import content, plain_client, raw, request, send, state, streamed
from tests.support.obedient import obey, orders
from tests.support.provider import Provider
from tests.support.server import AGENTS, Server, token_entry
from tests.support.talk import listed
from tests.support.waiting import eventually

MAX_STREAMS = 6
# Each one's token is their name.
PEOPLE = {
    "ann": ("acme", "read write approve"),
    "reader": ("acme", "read-tenant"),
    "writer": ("acme", "write"),
    "worker": ("acme", "work"),
    "rival": ("globex", "read-tenant write"),
    "lister": ("initech", "read write"),
    "leaver": ("hooli", "read write"),
}
TOKENS = "".join(token_entry(name, tenant, name, scopes) for name, (tenant, scopes) in PEOPLE.items())
INT = {"type": "integer"}


@pytest.fixture(scope="module")
def replicas(postgres):
    with Provider(obey) as provider:
        db, agents = postgres.new_database(), AGENTS.with_name("a2a_agents")
        options = {
            "config": provider.config + TOKENS,
            "http": "127.0.0.1:0",
            "max_tenant_streams": MAX_STREAMS,
        }
        with Server(db, agents, **options) as first, Server(db, agents, **options) as second:
            yield first, second
            assert '"error"' not in first.log + second.log


@pytest.fixture
async def connect():
    """Makes a2a-sdk's client from an agent's card."""
    async with AsyncExitStack() as stack:

        async def made(server, agent, token="ann", streaming=False):
            http = await stack.enter_async_context(plain_client(token))
            config = ClientConfig(httpx_client=http, streaming=streaming)
            return await create_client(f"{server.url}/a2a/{agent}", config)

        yield made


@pytest.fixture
async def post(replicas):
    """Sends a call, or any body, as it is."""
    async with plain_client(None) as http:

        async def posted(method=None, params=None, *, agent="echo", token="ann", body=None, **headers):
            call = {"jsonrpc": "2.0", "id": 7, "method": method, "params": params or {}}
            usual = {"Content-Type": "application/json", "Authorization": f"Bearer {token}"}
            headers = usual | {name.replace("_", "-"): value for name, value in headers.items()}
            content = json.dumps(call) if body is None else body
            return await http.post(f"{replicas[0].url}/a2a/{agent}/", content=content, headers=headers)

        yield posted


async def test_a_card_describes_its_agent_to_those_who_may_list_agents(replicas):
    url = f"{replicas[0].url}/a2a/typed/.well-known/agent-card.json"
    async with plain_client("reader") as http, plain_client(None) as stranger:
        response = await http.get(url)
        card = response.json()
        assert card["description"] == "Doubles a number."
        assert '"number"' in card["skills"][0]["description"]
        assert card["supportedInterfaces"][0]["url"] == f"{replicas[0].url}/a2a/typed"
        assert card["securitySchemes"] == {"token": {"httpAuthSecurityScheme": {"scheme": "Bearer"}}}
        assert "max-age" in response.headers["cache-control"]
        assert (await http.get(url, headers={"If-None-Match": response.headers["etag"]})).status_code == 304
        assert (await http.get(url.replace("typed", "nobody"))).status_code == 404
        assert (await stranger.get(url)).status_code == 401


async def test_a_task_is_a_run_with_text_and_data_in_and_out(replicas, connect):
    task = await send(await connect(replicas[0], "typed"), "twice", {"number": 21}, message_id="first")
    assert state(task) == "completed" and content(task.artifacts[0])[-1] == {"twice": 42}
    assert [(said.message_id, content(said)) for said in task.history] == [
        ("first", ["twice", {"number": 21}])
    ]
    far = await connect(replicas[1], "typed")
    assert await far.get_task(a2a.GetTaskRequest(id=task.id)) == task
    assert not (await far.get_task(a2a.GetTaskRequest(id=task.id, history_length=0))).history
    async with replicas[0].client(token="ann") as client:
        assert (await client.handle(task.id).get()).run.conversation == task.context_id
    with pytest.raises(errors.InvalidParamsError, match="number"):
        await send(far, "twice", {"number": "many"})
    echo, long = await connect(replicas[0], "echo"), "wörd " * 20_000
    assert content((await send(echo, long)).artifacts[0]) == [long]
    failed = await send(echo, "fail")
    assert state(failed) == "failed" and "no good" in content(failed.status.message)[0]


@pytest.mark.parametrize("method", ["SendMessage", "SendStreamingMessage"])
async def test_data_keeps_its_order_and_its_long_numbers(replicas, method):
    params = raw({"data": {"zoe": 2.0, "number": 2**63 + 1}})
    async with plain_client("ann") as http:
        call = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        said = (await http.post(f"{replicas[0].url}/a2a/typed", json=call)).text.replace(" ", "")
    assert f'"data":{{"zoe":2,"number":{2**63 + 1}}}' in said
    assert f'"data":{{"twice":{2**64 + 2}}}' in said


async def test_a_resend_rejoins_at_any_replica_and_a_context_is_a_conversation(replicas, connect):
    near, far = [await connect(replica, "counter") for replica in replicas]
    first, *again = await asyncio.gather(*(send(c, "a", message_id="once") for c in (near, far, near)))
    assert again == [first, first] and content(first.artifacts[0]) == ["turn 1"]
    with pytest.raises(errors.InvalidParamsError, match="different"):
        await send(far, "b", message_id="once")
    second = await send(far, "b", context_id=first.context_id)
    assert (second.context_id, content(second.artifacts[0])) == (first.context_id, ["turn 2"])
    assert content((await send(far, "c")).artifacts[0]) == ["turn 1"]


@pytest.mark.parametrize("answer", ["one two three", "another answer"])
async def test_a_stream_has_the_text_as_it_comes_and_ends_with_the_answer(replicas, connect, answer):
    client = await connect(replicas[0], "listener", streaming=True)
    stream = client.send_message(request("one "))
    seen = [await anext(stream) for _ in range(3)]
    assert streamed(seen) == ("one ", ["submitted", "working"])
    task = await send(
        await connect(replicas[1], "listener"), "two ", {"answer": answer}, task_id=seen[0].task.id
    )
    seen += [response async for response in stream]
    assert streamed(seen[:4])[0] == "one two "
    assert streamed(seen) == (answer, ["submitted", "working", "completed"])
    assert seen[-2].artifact_update.last_chunk and content(task.artifacts[0]) == [answer]


async def test_a_task_that_continues_as_new_completes_once_at_its_real_end(replicas, connect):
    client = await connect(replicas[0], "continuer", streaming=True)
    seen = [response async for response in client.send_message(request("first"))]
    assert streamed(seen) == ("the end", ["submitted", "working", "completed"])


async def test_a_retried_steps_text_replaces_that_of_its_failed_attempt(replicas, connect):
    client = await connect(replicas[0], "stammerer", streaming=True)
    seen = [response async for response in client.send_message(request(""))]
    assert (streamed(seen[:3])[0], streamed(seen)[0]) == ("wrong", "right")
    assert content((await client.get_task(a2a.GetTaskRequest(id=seen[0].task.id))).artifacts[0]) == ["right"]


async def test_a_stream_is_resubscribed_after_a_kill_with_nothing_lost_or_doubled(
    serve, sqlite, connect, effects
):
    server = serve(sqlite, http="127.0.0.1:0")
    client = await connect(server, "gated", streaming=True)
    async with aclosing(client.send_message(request("x", effects.params))) as stream:
        seen = [await anext(stream) for _ in range(3)]
        await eventually(effects.waiting)
        server.restart()
    subscribe = a2a.SubscribeToTaskRequest(id=seen[0].task.id)
    stream = client.subscribe(subscribe)
    again = [await anext(stream)]
    assert streamed(again) == ("<x>", ["working"]) and streamed(seen)[0] == "<x>"
    effects.open()
    assert streamed(again + [response async for response in stream]) == ("after x", ["working", "completed"])
    assert effects.seen().count("before x") == 1
    with pytest.raises(errors.UnsupportedOperationError, match="ended"):
        await anext(client.subscribe(subscribe))


async def test_input_required_is_an_ask_at_any_depth_and_a_resent_answer_answers_no_other(replicas, connect):
    near, far = [await connect(replica, "manager") for replica in replicas]
    task = await send(near, "Apples? Pears?", {"schema": INT}, message_id="fruit")
    assert (state(task), content(task.status.message)) == ("input_required", ["Apples?", {"schema": INT}])
    watching = (await connect(replicas[1], "manager", streaming=True)).subscribe(
        a2a.SubscribeToTaskRequest(id=task.id)
    )
    seen = [await anext(watching)]
    for wrong in ({"text": "many"}, {"text": "3", "context_id": "another"}):
        with pytest.raises(errors.InvalidParamsError):
            await send(far, task_id=task.id, **wrong)
    for client in (far, near):
        asked = await send(client, "3", task_id=task.id, message_id="three\n%")
        assert (state(asked), content(asked.status.message)[0]) == ("input_required", "Pears?")
    assert (await send(far, "Apples? Pears?", {"schema": INT}, message_id="fruit")) == asked
    done = await send(near, "Few.", 4, task_id=task.id, context_id=task.context_id, message_id="four")
    assert (state(done), content(done.artifacts[0])) == ("completed", ["[3, 4]"])
    assert [content(said)[0] for said in done.history] == ["Apples? Pears?", "Apples?", 3, "Pears?", 4]
    assert await send(far, "Few.", 4, task_id=task.id, message_id="four") == done
    with pytest.raises(errors.UnsupportedOperationError, match="ended"):
        await send(far, "5", task_id=task.id)
    states = streamed(seen + [response async for response in watching])[1]
    assert states == ["input_required", "working", "input_required", "working", "completed"]


async def test_a_streamed_send_ends_at_an_ask_and_text_answers_as_text(replicas, connect):
    client = await connect(replicas[0], "asker", streaming=True)
    seen = [response async for response in client.send_message(request("Name?"))]
    assert streamed(seen)[1] == ["submitted", "working", "input_required"]
    seen = [response async for response in client.send_message(request("007", task_id=seen[0].task.id))]
    assert streamed(seen) == ("['007']", ["working", "completed"])


async def test_an_agent_cannot_answer_an_approval_even_with_the_scope_to_approve(replicas, connect, effects):
    client = await connect(replicas[0], "cashier")
    task = await send(client, orders(("pay", effects.params)))
    assert state(task) == "auth_required"
    for answer in ({"text": "yes"}, {"data": True}, {"data": {"approve": True}}, {"data": effects.params}):
        assert state(await send(client, task_id=task.id, **answer)) == "auth_required"
    async with replicas[1].client(token="ann") as person:
        [question] = await listed(person, task.id)
        assert question.question_id in content(task.status.message)[0] and not effects.seen()
        await person.answer(question.question_id)
        await person.handle(task.id).result()
    assert state(await client.get_task(a2a.GetTaskRequest(id=task.id))) == "completed"
    assert effects.seen() == ["paid"]


async def test_a_task_is_cancelled_once(replicas, connect):
    near, far = [await connect(replica, "listener") for replica in replicas]
    task = await send(near, "so far", wait=False)
    assert state(task) == "submitted"
    assert state(await far.cancel_task(a2a.CancelTaskRequest(id=task.id))) == "canceled"
    with pytest.raises(errors.TaskNotCancelableError):
        await near.cancel_task(a2a.CancelTaskRequest(id=task.id))


async def test_tasks_are_listed_by_their_latest_change_with_filters_and_pages(replicas, connect, post):
    client = await connect(replicas[0], "asker", "lister")
    await send(await connect(replicas[0], "manager", "lister"), "Its child is no task?")
    ended_last, waiting = await send(client, "First?"), await send(client, "Second?")
    ended = [await send(client, "", context_id="shared") for _ in range(2)]
    await send(client, "Yes.", task_id=ended_last.id)

    async def ids(**filters):
        page = await client.list_tasks(a2a.ListTasksRequest(**filters))
        return [task.id for task in page.tasks], page

    first, page = await ids(page_size=3)
    rest, last = await ids(page_size=3, page_token=page.next_page_token)
    assert first + rest == [ended_last.id, ended[1].id, ended[0].id, waiting.id]
    assert (page.total_size, last.total_size, last.next_page_token) == (4, 4, "")
    assert not (page.tasks[0].artifacts or page.tasks[0].history)
    assert (await ids(context_id="shared"))[0] == first[1:]
    assert (await ids(status=a2a.TASK_STATE_COMPLETED))[0] == first
    assert (await ids(status=a2a.TASK_STATE_INPUT_REQUIRED))[0] == rest
    for none in (a2a.TASK_STATE_WORKING, a2a.TASK_STATE_AUTH_REQUIRED, a2a.TASK_STATE_REJECTED):
        assert (await ids(status=none))[0] == []
    assert (await ids(status_timestamp_after=page.tasks[1].status.timestamp))[0] == first[:2]
    [full] = (await ids(page_size=1, include_artifacts=True, history_length=1))[1].tasks
    assert (content(full.artifacts[0]), [content(said) for said in full.history]) == (
        ["['Yes.']"],
        [["Yes."]],
    )
    nothing = {"tasks": [], "nextPageToken": "", "pageSize": 50, "totalSize": 0}
    assert (await post("ListTasks", agent="asker", token="rival")).json()["result"] == nothing


async def test_a_task_behind_one_that_needs_a_person_says_so_and_then_goes_on(replicas, connect):
    asker, echo = await connect(replicas[0], "asker"), await connect(replicas[1], "echo")
    first = await send(asker, "Well?", context_id="held-up")
    second = await send(echo, "Next.", context_id="held-up")
    [why] = content(second.status.message)
    assert (state(second), f"{first.id} needs an answer" in why) == ("auth_required", True)
    listed = await echo.list_tasks(a2a.ListTasksRequest(status=a2a.TASK_STATE_AUTH_REQUIRED))
    assert [task.id for task in listed.tasks] == [second.id]
    await send(asker, "Yes.", task_id=first.id)

    async def has_completed():
        return state(await echo.get_task(a2a.GetTaskRequest(id=second.id))) == "completed"

    await eventually(has_completed)


async def test_a_caller_who_leaves_gives_up_its_stream_and_stops_nothing(replicas, connect, post):
    async def has_room():
        return (await post("SendMessage", raw(), token="leaver")).status_code != 429

    async def waiting():
        return (await client.list_tasks(a2a.ListTasksRequest(context_id="left"))).tasks

    client = await connect(replicas[0], "listener", "leaver")
    streaming = await connect(replicas[0], "listener", "leaver", streaming=True)
    streams = [streaming.send_message(request("")) for _ in range(MAX_STREAMS)]
    for stream in streams:
        await anext(stream)
    assert not await has_room()
    await streams.pop().aclose()
    await eventually(has_room)
    blocked = asyncio.create_task(send(client, "", context_id="left"))
    await eventually(waiting)
    assert not await has_room()
    blocked.cancel()
    await eventually(has_room)
    assert [state(task) for task in await waiting()] == ["working"]
    for stream in streams:
        await stream.aclose()


async def test_each_call_needs_its_scope_and_sees_only_its_own_tenants_and_agents_tasks(post):
    task = (await post("SendMessage", raw(), agent="asker", token="writer")).json()["result"]["task"]
    named, message = {"id": task["id"]}, raw(taskId=task["id"])
    reads = [("GetTask", named), ("SubscribeToTask", named)]
    writes = [("CancelTask", named), ("SendMessage", message), ("SendStreamingMessage", message)]
    for token, agent, calls, status, code in [
        ("nobody", "asker", reads + writes, 401, -32000),
        ("worker", "asker", reads + writes, 403, -32000),
        ("writer", "asker", [*reads, ("ListTasks", {}), ("SendMessage", message)], 403, -32000),
        ("reader", "asker", [*writes, ("SendMessage", raw())], 403, -32000),
        ("rival", "asker", reads + writes, 200, -32001),
        ("reader", "echo", reads, 200, -32001),
        ("ann", "nobody", [("SendMessage", raw())], 404, -32000),
    ]:
        for call in calls:
            response = await post(*call, agent=agent, token=token)
            assert (response.status_code, response.json()["error"]["code"]) == (status, code), (token, call)
    assert (await post("GetTask", named, agent="asker", token="reader")).json()["result"] == task
    assert "history" not in (await post("CancelTask", named, agent="asker", token="writer")).json()["result"]


async def test_a_stranger_is_refused_before_its_body_is_read(replicas):
    reader, writer = await asyncio.open_connection(*replicas[0].url.removeprefix("http://").split(":"))
    writer.write(b"POST /a2a/echo HTTP/1.1\r\nHost: here\r\nContent-Length: 1000\r\n\r\n")
    head = await reader.readuntil(b"\r\n\r\n")
    writer.close()
    assert b" 401 " in head and b"www-authenticate: Bearer" in head


async def test_bad_calls_get_the_specifications_errors(post):
    deep = json.loads('{"a":' * 40 + "1" + "}" * 40)
    push = {"taskId": "t", "id": "c", "url": "http://127.0.0.1:9"}
    calls = {
        -32001: [
            ("GetTask", {"id": "none"}),
            ("CancelTask", {"id": "0" * 24}),
            ("SendMessage", raw(taskId="x")),
        ],
        -32003: [
            *((f"{verb}TaskPushNotificationConfig", push) for verb in ("Create", "Get", "Delete")),
            ("ListTaskPushNotificationConfigs", push),
            ("SendMessage", raw() | {"configuration": {"taskPushNotificationConfig": push}}),
        ],
        -32004: [("GetExtendedAgentCard", {})],
        -32005: [
            ("SendMessage", raw({"text": "x", "mediaType": "image/png"})),
            ("SendStreamingMessage", raw({"url": "http://127.0.0.1:9/file"})),
        ],
        -32601: [("message/send", raw())],
        -32602: [
            *((method, {}) for method in ("SendMessage", "GetTask", "CancelTask", "SubscribeToTask")),
            *(("SendMessage", raw(**{name: None})) for name in ("messageId", "role", "parts")),
            *(("SendMessage", raw(part)) for part in ({}, {"text": 1}, {"data": [1]}, {"data": deep})),
            ("SendMessage", raw({"data": {}}, {"data": {}})),
            *(("SendMessage", raw(*[part] * 2000)) for part in ({"text": "many"}, {"text": 1})),
            ("SendMessage", raw(messageId="x" * 300)),
            ("SendMessage", raw(contextId="\0")),
            ("SendMessage", raw() | {"tenant": "globex"}),
            ("GetTask", {"id": "none", "historyLength": -1}),
            *(("ListTasks", bad) for bad in ({"pageSize": 0}, {"pageSize": 101}, {"pageToken": "x"})),
        ],
    }
    for code, call in [(wanted, each) for wanted, some in calls.items() for each in some]:
        response = await post(*call)
        assert (response.status_code, response.json()["id"]) == (200, 7), call
        assert response.json()["error"]["code"] == code, (call, response.text)
    for options, status, code in [
        *(({"body": body}, 200, -32700) for body in ("", "{", b"\xff", "[" * 9000, '"\\ud800"', "NaN")),
        *(({"body": body}, 200, -32600) for body in ("[]", "1", "null", '{"id": 1, "method": "GetTask"}')),
        ({"body": " " * 34_000_000}, 413, -32600),
        ({"body": json.dumps([0] * 200_000)}, 413, -32600),
        ({"Content_Type": "text/plain"}, 415, -32005),
        ({"A2A_Version": "99.0"}, 200, -32009),
        ({"A2A_Version": ""}, 200, -32009),
        ({"Origin": "https://other.example"}, 403, -32000),
    ]:
        response = await post("SendMessage", raw(), **options)
        assert (response.status_code, response.json()["error"]["code"]) == (status, code), str(options)[:80]
