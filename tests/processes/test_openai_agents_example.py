"""The OpenAI Agents SDK example, run with its own settings against the loopback provider."""

import asyncio
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from runtree import Budget
from tests.support.gateway import Gateway
from tests.support.models import call, figures
from tests.support.provider import Provider
from tests.support.server import RUNTREE
from tests.support.waiting import eventually

EXAMPLE = Path(__file__).parents[2] / "examples/openai-agents"
THE_LINE = "from runtree.openai_agents import Runner"


def counting(request):
    counted = request.body["input"][-1].get("output")
    return f"It has {counted} words." if counted else call("count_words", text="to be or not to be")


def variables(gateway):
    return {"OPENAI_BASE_URL": gateway.url, "OPENAI_API_KEY": "dummy", "OPENAI_AGENTS_DISABLE_TRACING": "1"}


async def test_the_agent_repeats_no_recorded_call_after_a_crash_and_is_stopped_by_a_small_budget(
    launch, serve, sqlite
):
    crashed = threading.Event()

    def script(request):
        if "Hold on." in str(request.body["input"]) and request.body["input"][1:]:
            crashed.wait(60)
        return counting(request)

    provider = launch(Provider(script))
    program = (RUNTREE, "serve", "--config", EXAMPLE / "runtree.toml")
    server = serve(sqlite, None, program=program, env=variables(launch(Gateway(provider))))
    async with server.client() as client:
        result = await client.run("assistant", "How many words?", budget=Budget(max_tokens=5000))
        stopped = await client.run("assistant", "How many words?", budget=Budget(max_tokens=500))
        ledger, requests = provider.ledger, len(provider.requests)
        run = await client.start("assistant", "Hold on.", budget=Budget(max_tokens=50_000))
        await eventually(lambda: provider.requests[requests + 1 :])
        server.restart()
        crashed.set()
        resumed = await run.result()
    assert resumed.final_text == "It has 6 words.", resumed.error
    assert [len(request.body["input"]) for request in provider.requests[requests:]] == [1, 3, 3]
    assert result.final_text == "It has 6 words.", result.error
    assert figures(result.total_usage)[:2] == ledger[:2]
    assert (stopped.stop_reason, requests) == ("token_budget", 2)


@pytest.mark.slow
async def test_with_that_one_line_changed_back_it_is_a_plain_program(launch, tmp_path):
    source = (EXAMPLE / "agents/assistant.py").read_text()
    plain = source.replace(THE_LINE, "from agents import Runner").partition("@agent")[0]
    plain = plain.replace("from runtree import agent", "")
    assert THE_LINE in source and "runtree" not in plain
    command = [sys.executable, "-c", f"{plain}import asyncio; print(asyncio.run(answer('How many?')))"]
    env = os.environ | variables(launch(Gateway(launch(Provider(counting)))))
    said = await asyncio.to_thread(subprocess.check_output, command, env=env, cwd=tmp_path, text=True)
    assert said == "It has 6 words.\n"
