"""Connect, through curl and through bare HTTP. TypeScript's tests have its client in a browser."""

import gzip
import json
import os
import struct
import subprocess

import httpx2
import pytest

from runtree.v1 import agent_service_pb2, run_service_pb2, schedule_service_pb2
from tests.processes.test_docs import blocks
from tests.support.server import Server
from tests.support.waiting import eventually

RUNS = "/runtree.v1.RunService"
STREAM = {"Content-Type": "application/connect+json"}
END = 2


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    server = Server(f"sqlite:///{tmp_path_factory.mktemp('connect')}/runtree.db", http="127.0.0.1:0")
    with server, httpx2.Client(base_url=server.url, trust_env=False, timeout=30) as client:
        client.server = server
        yield client


def frame(message):
    data = json.dumps(message).encode()
    return struct.pack(">BI", 0, len(data)) + data


def frames(data):
    """As (flags, message)."""
    while data:
        flags, size = struct.unpack_from(">BI", data)
        yield flags, json.loads(data[5 : 5 + size])
        data = data[5 + size :]


def test_the_http_pages_calls_print_what_it_says(web):
    script = "set -eo pipefail\n" + blocks("docs/reference/http.md", "sh")[0]
    env = os.environ | {"URL": web.server.url, "no_proxy": "*"}
    done = subprocess.run(["bash", "-c", script], env=env, capture_output=True, text=True)
    assert done.stdout == blocks("docs/reference/http.md", "text")[0], done.stderr


def test_curl_starts_a_run_as_a_stream_and_rejoins_it_by_key(web):
    def start(**more):
        request = frame({"spec": {"agent": "nest", "prompt": "1"}, "idempotencyKey": "curl", **more})
        command = ["curl", "-s", "--noproxy", "*", f"{web.server.url}{RUNS}/StartRun", "--data-binary", "@-"]
        command += ["-H", "Content-Type: application/connect+json"]
        return list(frames(subprocess.run(command, input=request, capture_output=True, check=True).stdout))

    (_, accepted), *events, (_, result), end = start()
    assert (result["result"]["finalText"], end) == ("bottom", (END, {}))
    (_, again), *rest, _, _ = start(afterSequence=2)
    assert again["accepted"]["runId"] == accepted["accepted"]["runId"]
    assert rest == [event for event in events if int(event[1]["event"]["sequence"]) > 2]


def test_every_rpc_is_served_but_the_workers(web):
    for module in (agent_service_pb2, run_service_pb2, schedule_service_pb2):
        [service] = module.DESCRIPTOR.services_by_name.values()
        for rpc in service.methods:
            path, unknown = f"/{service.full_name}/{rpc.name}", {"colour": "red"}
            if rpc.client_streaming:
                assert "/v1/files" in web.post(path, json=unknown).json()["message"]
                continue
            if rpc.server_streaming:
                [(_, end)] = frames(web.post(path, content=frame(unknown), headers=STREAM).content)
                error = end["error"]
            else:
                error = web.post(path, json=unknown).json()
            assert (error["code"], rpc.input_type.full_name in error["message"]) == ("invalid_argument", True)
    assert web.post("/runtree.v1.WorkerService/Act", json={}).json()["code"] == "unimplemented"


def test_binary_and_compressed_requests_work_and_one_that_inflates_past_the_limit_is_refused(web):
    def create(body):
        headers = {"Content-Type": "application/proto", "Content-Encoding": "gzip"}
        return web.post(f"{RUNS}/CreateRun", content=gzip.compress(body), headers=headers)

    request = run_service_pb2.CreateRunRequest(spec={"agent": "echo"})
    assert run_service_pb2.CreateRunResponse.FromString(create(request.SerializeToString()).content).run_id
    assert create(b"\0" * 72_000_000).json()["code"] == "resource_exhausted"


def test_a_wrong_content_type_is_told_the_right_one(web):
    form = web.post(f"{RUNS}/GetRun", data={"run_id": "x"})
    assert (form.status_code, "application/json" in form.json()["message"]) == (415, True)
    assert "application/connect+json" in web.post(f"{RUNS}/WatchRun", json={}).json()["message"]


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (b"", {}),
        (b"\0\0\0", {}),
        (frame({"runId": "x"})[:-3], {}),
        (frame({"runId": "x"}) * 2, {}),
        (b"\1" + frame({"runId": "x"})[1:], {}),
        (b"\1" + frame({"runId": "x"})[1:], {"Connect-Content-Encoding": "gzip"}),
        (b"\0\xff\xff\xff\xff{}", {}),
        (frame({"runId": "x"}), {"Connect-Timeout-Ms": "soon"}),
        (frame({"runId": "x"}), {"X-Name": b"\xe9"}),
    ],
)
def test_a_broken_stream_request_gets_an_error_and_no_500(web, body, headers):
    response = web.post(f"{RUNS}/WatchRun", content=body, headers=STREAM | headers)
    assert response.status_code < 500
    error = next(frames(response.content))[1]["error"] if response.is_success else response.json()
    assert error["code"] != "unknown" and error["message"]


@pytest.mark.parametrize(
    "headers", [{"Content-Encoding": "gzip"}, {"Content-Encoding": "new"}, {"Connect-Protocol-Version": "7"}]
)
def test_a_broken_unary_request_gets_an_error_and_no_500(web, headers):
    response = web.post(f"{RUNS}/GetRun", json={}, headers=headers)
    assert response.status_code != 500 and response.json()["message"]


async def test_a_quiet_watch_is_accepted_at_once_and_ends_when_its_caller_leaves(web):
    def open_streams():
        lines = web.get("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith("runtree_watchers"))

    run_id = web.post(f"{RUNS}/CreateRun", json={"spec": {"agent": "external"}}).json()["runId"]
    request = frame({"runId": run_id, "resultOnly": True})
    with web.stream("POST", f"{RUNS}/WatchRun", content=request, headers=STREAM) as response:
        assert (response.headers["Runtree-Stream"], open_streams()) == ("open", 1)
    await eventually(lambda: not open_streams())
