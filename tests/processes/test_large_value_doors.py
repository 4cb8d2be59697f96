"""Large values through the doors that speak JSON."""

import json

import httpx2
import pytest

from tests.support import a2a
from tests.support.server import Server, runtree

AGENTS = """
from runtree import agent

@agent
async def text(ctx, prompt):
    return "x" * int(prompt)

@agent
async def data(ctx, prompt):
    ctx.update_state(kept="x" * int(prompt))
    return ctx.state["kept"].split()
"""
LARGE, OVER_A_MESSAGE = 100_000, 5_000_000


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("agents")).joinpath("large.py").write_text(AGENTS)
    with Server(f"sqlite:///{tmp_path_factory.mktemp('db')}/test.db", folder, http="127.0.0.1:0") as running:
        yield running


@pytest.fixture
def web(server):
    headers = {"A2A-Version": "1.0", "Accept": "application/json"}
    with httpx2.Client(base_url=server.url, headers=headers, timeout=30, trust_env=False) as http:
        yield http


def call(web, path, method, params):
    return web.post(path, json={"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).json()[
        "result"
    ]


def task(web, agent, size):
    return call(web, f"/a2a/{agent}", "SendMessage", a2a.raw({"text": str(size)}))["task"]


@pytest.mark.parametrize("size", [LARGE, OVER_A_MESSAGE])
def test_a2a_and_mcp_give_a_large_answer_whole(web, size):
    for agent, part, field, answer in (
        ("text", "text", "final_text", "x" * size),
        ("data", "data", "structured", ["x" * size]),
    ):
        done = task(web, agent, size)
        assert done["artifacts"][0]["parts"] == [{part: answer}]
        report = call(web, "/mcp", "tools/call", {"name": "wait_run", "arguments": {"run_id": done["id"]}})
        assert report["structuredContent"][field] == answer


def test_over_http_a_value_that_is_left_out_names_its_blob(web):
    run_id = task(web, "data", OVER_A_MESSAGE)["id"]
    result = web.get(f"/v1/runs/{run_id}").json()["result"]
    assert (result["truncated"], list(result["structured"])) == (True, ["@omitted"])
    assert web.get(f"/v1/files/{result['structuredPayload']['blob']['fileId']}").json() == [
        "x" * OVER_A_MESSAGE
    ]
    whole = web.get(f"/v1/runs/{run_id}", headers={"Runtree-Max-Message-Bytes": "20000000"}).json()["result"]
    assert whole["structured"] == ["x" * OVER_A_MESSAGE]


def test_a_watch_in_json_goes_on_past_a_large_value(server, web):
    run_id = task(web, "data", LARGE)["id"]
    lines = web.get(f"/v1/runs/{run_id}/events").text.splitlines()
    told = [line.removeprefix("data: ") for line in lines if line.startswith("data: ")]
    assert json.loads(told[-1])["result"]["structured"] == ["x" * LARGE]
    printed = runtree("watch", run_id, "--json", "--server", server.address).stdout.splitlines()
    assert json.loads(printed[-1])["structured"] == ["x" * LARGE]
