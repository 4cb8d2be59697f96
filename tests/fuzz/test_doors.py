"""Whatever a request holds, its door answers soon, and says what is wrong without failing itself."""

import http.client
import json
import re
import struct
from contextlib import closing, suppress
from urllib.parse import quote, urlencode

import pytest
from google.protobuf import json_format
from google.protobuf.message_factory import GetMessageClass
from hypothesis import given
from hypothesis import strategies as st

from runtree import SyncClient
from runtree.v1 import agent_service_pb2, run_service_pb2, schedule_service_pb2
from runtree_service.doors.http.gateway import ROUTES
from tests.fuzz.inputs import (
    RUN_IDS,
    bodies,
    damaged,
    documents,
    fuzz,
    mostly,
    numbers,
    objects,
    texts,
    values,
)
from tests.support.mcp_host import AGENTS, NEWEST, OLDER
from tests.support.server import Server

RPCS = {
    rpc.name: rpc
    for module in (run_service_pb2, agent_service_pb2, schedule_service_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for rpc in service.methods
    if not rpc.client_streaming
}
# How each protocol says that the server itself failed.
FAILED = re.compile(
    rb'"code": ?("INTERNAL"|"internal"|"unknown"|-32603|0\b)|grpc-status: ?(2|13)\b|\[INTERNAL\]'
)
# Connect prescribes a server's codes for an unknown encoding, a bad frame, and the caller's own timeout.
PRESCRIBED = re.compile(rb"unimplemented|protocol error: |deadline_exceeded")
WAITING = ("SpawnChildren", "PollChildren")  # Rightly for ever, if a child is `external`.
ODD_HEADERS = ["", "0", "-1", "1e9", "9" * 5000, "\xff\xb2", "end", "gzip", "identity", "*/*", "a=b; c", "1S"]


class House:
    """A server, with runs and a schedule for requests to name."""

    def __init__(self, server, client):
        self._server, self._client = server, client
        ended = client.start("echo", "hi")
        ended.result()
        self._ended = ended.run_id
        schedule = {"name": "nightly", "cron": "0 0 1 1 *", "spec": {"agent": "echo"}}
        body = json.dumps({"schedule": schedule}).encode()
        assert self.send("POST", "/runtree.v1.ScheduleService/CreateSchedule", {}, body) == 200

    def real(self, data):
        """New runs each time, so that an example does not depend on those before it."""
        if b"LIVE_RUN" in data:
            data = data.replace(b"LIVE_RUN", self._client.start("external").run_id.encode())
        if b"QUESTION" in data:
            asked = (event for event in self._client.start("asker", "Why?").events())
            event = next(event for event in asked if event.HasField("question_asked"))
            data = data.replace(b"QUESTION", f"{event.run_id}-q1".encode())
        return data.replace(b"ENDED_RUN", self._ended.encode())

    def send(self, verb, path, headers, body=b""):
        logged = len(self._server.log)
        with closing(http.client.HTTPConnection(self._server.env["RUNTREE_HTTP"], timeout=20)) as connection:
            headers = {"Content-Type": "application/json", **headers}
            connection.request(verb, self.real(path.encode()).decode(), body, headers)
            response = connection.getresponse()
            # A stream that is accepted may go on for ever.
            is_stream = re.search(r"stream|connect\+|grpc", response.getheader("content-type", ""))
            answer = response.read1() if is_stream and not response.getheader("runtree-stream") else b""
            answer = answer if is_stream else response.read()
        assert "Traceback" not in (log := self._server.log[logged:]), log
        assert (response.status < 500 and not FAILED.search(answer)) or PRESCRIBED.search(answer), answer
        assert response.status < 400 or answer, f"{response.status} with no word of why"
        return response.status


@pytest.fixture(scope="module")
def house(new_db):
    with (
        Server(new_db(), AGENTS, http="127.0.0.1:0", lease_seconds=None) as server,
        SyncClient(server.address) as client,
    ):
        yield House(server, client)


def headers(*names):
    odd = st.dictionaries(
        st.sampled_from([*names, "Content-Type", "traceparent"]), st.sampled_from(ODD_HEADERS)
    )
    return mostly(st.just({}), odd)


def flat(document, prefix=""):
    """As query parameters."""
    for name, value in document.items():
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, dict):
                yield from flat(item, f"{prefix}{name}.")
            else:
                yield prefix + name, item if isinstance(item, str) else json.dumps(item)


@fuzz(25)
@given(st.data(), st.sampled_from(ROUTES), headers("Last-Event-ID", "Idempotency-Key"))
def test_v1(house, data, route, odd_headers):
    verb, path, rpc = route
    document = data.draw(documents(RPCS[rpc].input_type))
    name = document.pop("runId", document.pop("name", ""))
    path = re.sub("{.*}", quote(name, safe="", errors="surrogatepass") or "a", path)
    if data.draw(st.booleans()):
        house.send(verb, path, odd_headers, house.real(data.draw(bodies(document))))
    else:
        more = data.draw(mostly(st.just({}), documents(RPCS[rpc].input_type) | objects))
        query = urlencode([*flat(document), *flat(more)], errors="surrogatepass")
        house.send(verb, f"{path}?{query}"[:30_000], odd_headers)


CONNECT_HEADERS = headers(
    *("Connect-Timeout-Ms", "Connect-Protocol-Version", "Grpc-Timeout", "Accept-Encoding"),
    *("Content-Encoding", "Connect-Content-Encoding", "Grpc-Encoding"),
)


@fuzz(50)
@given(st.data(), st.sampled_from(sorted(RPCS)), st.sampled_from(["json", "proto"]), CONNECT_HEADERS)
def test_connect(house, data, name, codec, odd_headers):
    rpc = RPCS[name]
    document = data.draw(documents(rpc.input_type))
    if codec == "json":
        body = house.real(data.draw(bodies(document)))
    else:
        message, text = GetMessageClass(rpc.input_type)(), house.real(json.dumps(document).encode())
        with suppress(Exception):  # It keeps the fields before the one that it cannot hold.
            json_format.Parse(text, message)
        body = message.SerializeToString()
        body = data.draw(mostly(st.just(body), damaged(body)))
    protocol = data.draw(mostly(st.just("connect+" if rpc.server_streaming else ""), st.just("grpc-web+")))
    if protocol:
        body = struct.pack(">BI", data.draw(mostly(st.just(0), st.integers(0, 255))), len(body)) + body
        body = data.draw(mostly(st.just(body), damaged(body) | st.just(body * 2)))
    path = f"/{rpc.containing_service.full_name}/{name}"
    verb = data.draw(mostly(st.just("POST"), st.sampled_from(["GET", "PUT"])))
    patience = {"Connect-Timeout-Ms": "200", "Grpc-Timeout": "200m"} if name in WAITING else {}
    house.send(verb, path, {"Content-Type": f"application/{protocol}{codec}"} | odd_headers | patience, body)


def some(required=None, **optional):
    return st.fixed_dictionaries(required or {}, optional=optional)


def named(*usual):
    return mostly(st.sampled_from(usual), texts)


def json_rpc(method, params):
    return some({"jsonrpc": st.just("2.0"), "id": st.just(1), "method": st.just(method), "params": params})


def tool(name, arguments, **more):
    return json_rpc("tools/call", some({"name": st.just(name), "arguments": arguments}, **more))


FORM = some({"action": named("accept", "decline", "cancel")}, content=some(answer=values, approve=values))
MCP_CALLS = st.one_of(
    tool("list_agents", some()),
    tool(
        "start_run",
        some(
            {"agent": named("echo", "double")},
            prompt=texts,
            params=objects,
            budget=some(max_tokens=numbers, ask=st.booleans()),
            idempotency_key=texts,
        ),
    ),
    tool(
        "wait_run",
        some({"run_id": named("ENDED_RUN")}, timeout_seconds=numbers, known_questions=st.lists(texts)),
        requestState=texts,
        inputResponses=st.dictionaries(named("QUESTION"), FORM, max_size=1),
    ),
    tool(
        "send_message", some({"run_id": named(*RUN_IDS), "text": texts}, topic=texts, idempotency_key=texts)
    ),
    tool("cancel_run", some({"run_id": named(*RUN_IDS)})),
    json_rpc("tools/list", some(cursor=texts)),
    json_rpc("server/discover", some()),
    json_rpc(
        "initialize",
        some(
            {
                "protocolVersion": named(OLDER, NEWEST),
                "capabilities": some(elicitation=some(form=values)),
                "clientInfo": some({"name": texts, "version": texts}),
            }
        ),
    ),
    some({"jsonrpc": st.just("2.0"), "id": named("QUESTION/1"), "result": FORM}),
)
MCP_HEADERS = headers("Accept", "Mcp-Protocol-Version", "Mcp-Session-Id", "Mcp-Method", "Mcp-Name")


@fuzz(25)
@given(st.data(), MCP_CALLS, st.sampled_from([OLDER, NEWEST]), MCP_HEADERS)
def test_mcp(house, data, call, revision, odd_headers):
    usual = {"Accept": "application/json, text/event-stream", "Mcp-Protocol-Version": revision}
    if revision == NEWEST and "params" in call:
        usual |= {"Mcp-Method": call["method"], "Mcp-Name": call["params"].get("name", "")}
        meta = {"protocolVersion": NEWEST, "clientCapabilities": {"elicitation": {}}}
        meta = {f"io.modelcontextprotocol/{name}": value for name, value in meta.items()}
        call = call | {"params": call["params"] | {"_meta": meta}}
    else:
        usual["Mcp-Session-Id"] = "forms-1"
    house.send("POST", "/mcp", usual | odd_headers, house.real(data.draw(bodies(call))))


PARTS = st.lists(some({"text": texts}, mediaType=texts) | some({"data": objects | values}), max_size=2)
MESSAGE = some(
    {"messageId": st.uuids().map(str) | texts, "role": st.just("ROLE_USER"), "parts": PARTS},
    contextId=texts,
    taskId=named("ENDED_RUN"),
    metadata=objects,
)
SENDING = some(
    {"message": MESSAGE}, configuration=some(historyLength=numbers, returnImmediately=st.booleans())
)
TASK = some({"id": named("ENDED_RUN")}, historyLength=numbers)
LISTING = some(
    contextId=texts,
    status=st.sampled_from(["TASK_STATE_COMPLETED", "TASK_STATE_INPUT_REQUIRED", 99]),
    pageSize=numbers,
    pageToken=named("1-" + "a" * 24),
    statusTimestampAfter=named("0001-01-01T00:00:00Z", "9999-12-31T00:00:00Z"),
)
A2A_CALLS = st.one_of(
    *(json_rpc(method, SENDING) for method in ("SendMessage", "SendStreamingMessage")),
    *(json_rpc(method, TASK) for method in ("GetTask", "CancelTask", "SubscribeToTask")),
    *(json_rpc(method, objects) for method in ("GetExtendedAgentCard", "GetTaskPushNotificationConfig")),
    json_rpc("ListTasks", LISTING),
)


@fuzz(25)
@given(st.data(), A2A_CALLS, named("echo", "double"), headers("A2A-Version", "A2A-Extensions"))
def test_a2a(house, data, call, agent, odd_headers):
    path = "/a2a/" + quote(agent, errors="surrogatepass")
    if data.draw(mostly(st.just(True), st.just(False))):
        house.send("POST", path, {"A2A-Version": "1.0"} | odd_headers, house.real(data.draw(bodies(call))))
    else:
        house.send("GET", f"{path}/.well-known/agent-card.json", odd_headers)
