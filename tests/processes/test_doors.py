"""Every door gets the same bad calls, and gives its own protocol's error."""

import json
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import grpc
import httpx2
import pytest

from runtree import SyncClient
from runtree.v1.run_service_pb2 import CancelRunRequest
from tests.support.server import Server, environment, token_entry

MCP_REVISION = "2025-11-25"
TOKENS = {"owner": ("acme", "read write"), "scraper": ("acme", "metrics"), "rival": ("globex", "read write")}


def json_rpc(method, **params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


def mcp_error(answer):
    return answer["error"]["code"] if "error" in answer else answer["result"]["isError"] and "isError"


# How each cancels a run: its path, headers and body. Then where its answer has the error.
DOORS = {
    "v1": (lambda run: (f"/v1/runs/{run}/cancel", {}, {}), lambda answer: answer["error"]["code"]),
    "connect": (
        lambda run: ("/runtree.v1.RunService/CancelRun", {}, {"runId": run}),
        lambda answer: answer["code"],
    ),
    "mcp": (
        lambda run: (
            "/mcp",
            {"Accept": "application/json, text/event-stream", "Mcp-Protocol-Version": MCP_REVISION},
            json_rpc("tools/call", name="cancel_run", arguments={"run_id": run}),
        ),
        mcp_error,
    ),
    "a2a": (
        lambda run: ("/a2a/external", {"A2A-Version": "1.0"}, json_rpc("CancelTask", id=run)),
        lambda answer: answer["error"]["code"],
    ),
}
# What is wrong with a call, then the error of gRPC, and the status and error of each door above.
BAD_CALLS = {
    "no token": (
        {"token": ""},
        "UNAUTHENTICATED",
        [(401, "UNAUTHENTICATED"), (401, "unauthenticated"), (401, -32600), (401, -32000)],
    ),
    "a missing scope": (
        {"token": "scraper"},
        "PERMISSION_DENIED",
        [(403, "PERMISSION_DENIED"), (403, "permission_denied"), (403, -32600), (403, -32000)],
    ),
    "another tenant's run": (
        {"token": "rival"},
        "NOT_FOUND",
        [(404, "NOT_FOUND"), (404, "not_found"), (200, "isError"), (200, -32001)],
    ),
    "a foreign origin": (
        {"headers": {"Origin": "https://other.example"}},
        None,  # No page can speak gRPC.
        [(403, "PERMISSION_DENIED"), (403, "permission_denied"), (403, -32600), (403, -32000)],
    ),
    "an oversized body": (
        {"body": b'{"a": "' + b"x" * 72_000_000 + b'"}'},
        "RESOURCE_EXHAUSTED",
        [(400, "INVALID_ARGUMENT"), (429, "resource_exhausted"), (413, -32600), (413, -32600)],
    ),
    **{
        name: (
            {"body": body},
            "INVALID_ARGUMENT",
            [(400, "INVALID_ARGUMENT"), (400, "invalid_argument"), (400, -32700), (200, -32700)],
        )
        for name, body in {
            "a body that is cut short": b'{"runId": "',
            "a body that is not UTF-8": b'{"\xff\xfe": 1}',
            "a body that is nested too deeply": b'{"a":' * 50_000 + b"1" + b"}" * 50_000,
        }.items()
    },
}


@pytest.fixture(scope="module")
def house(tmp_path_factory):
    config = "".join(token_entry(name, tenant, name, scopes) for name, (tenant, scopes) in TOKENS.items())
    db = f"sqlite:///{tmp_path_factory.mktemp('doors')}/runtree.db"
    with Server(db, http="127.0.0.1:0", config=config) as server:
        with SyncClient(server.address, token="owner") as server.owner:
            yield server
        assert "Traceback" not in server.log


def knock(server, door, run_id, token="owner", headers=None, body=None):
    path, own_headers, message = DOORS[door][0](run_id)
    headers = {"Content-Type": "application/json", **own_headers, **(headers or {})}
    headers |= {"Authorization": f"Bearer {token}"} if token else {}
    content = body or json.dumps(message)
    return httpx2.post(server.url + path, headers=headers, content=content, trust_env=False, timeout=20)


def over_grpc(server, run_id, token="owner", body=None):
    with grpc.insecure_channel(server.address) as channel, pytest.raises(grpc.RpcError) as raised:
        request = body or CancelRunRequest(run_id=run_id).SerializeToString()
        metadata = [("authorization", f"Bearer {token}")] if token else []
        channel.unary_unary("/runtree.v1.RunService/CancelRun")(request, metadata=metadata, timeout=20)
    return raised.value.code().name


@pytest.mark.parametrize("name", BAD_CALLS)
def test_a_bad_call_gets_its_protocols_error_and_changes_nothing(house, name):
    (flaw, grpc_error, errors), run = BAD_CALLS[name], house.owner.start("external")
    answers = {door: knock(house, door, run.run_id, **flaw) for door in DOORS}
    assert [(a.status_code, DOORS[door][1](a.json())) for door, a in answers.items()] == errors
    assert grpc_error is None or over_grpc(house, run.run_id, **flaw) == grpc_error
    assert not run.get().run.HasField("end_time")


@pytest.mark.parametrize("door", DOORS)
def test_the_same_call_without_a_flaw_works(house, door):
    run = house.owner.start("external")
    assert knock(house, door, run.run_id).status_code == 200
    assert run.get().run.stop_reason == "cancelled"


@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize(("token", "sent"), [("wrong", 0), ("owner", 72_000_000)])
def test_a_refusal_does_not_wait_for_the_rest_of_the_body(house, door, token, sent):
    (path, headers, _), address = DOORS[door][0]("x"), urlsplit(house.url)
    headers |= {"Host": address.netloc, "Authorization": f"Bearer {token}", "Content-Length": 10**9}
    head = "".join(f"{k}: {v}\r\n" for k, v in (headers | {"Content-Type": "application/json"}).items())
    with socket.create_connection((address.hostname, address.port), timeout=20) as connection:
        connection.sendall(f"POST {path} HTTP/1.1\r\n{head}\r\n".encode() + b" " * sent)
        assert connection.recv(4096).startswith(b"HTTP/1.1 4")


def test_doors_that_are_not_used_are_not_loaded(sqlite):
    script = f"""
import asyncio, sys
def loaded():
    return [name for name in ("a2a", "connectrpc", "mcp", "starlette") if name in sys.modules]
import runtree
from runtree_service.cli import main
print(loaded())
from runtree_service import bootstrap, settings
async def serve():
    async with bootstrap.serve(settings.Settings(db={sqlite!r}, listen="127.0.0.1:0", http="127.0.0.1:0")):
        print(loaded())
asyncio.run(serve())
"""
    done = subprocess.run([sys.executable, "-c", script], env=environment(), capture_output=True, text=True)
    assert done.stdout == "[]\n['starlette']\n", done.stderr
