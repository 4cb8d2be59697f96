"""The examples that need a model, run with their own settings against the loopback provider."""

import json
import re
import shutil
import threading
from pathlib import Path

import pytest

from runtree import Budget, Status
from runtree.testing import serve as serve_here
from tests.support.models import call, figures, in_turn, last_result, spawn
from tests.support.provider import Provider, Reply
from tests.support.server import RUNTREE, runtree
from tests.support.terminal import Terminal
from tests.support.waiting import all_events, events_until, of_kind, status

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def provider():
    with Provider() as loopback:
        yield loopback


@pytest.fixture
def example(serve, sqlite, provider):
    def start(name):
        config = EXAMPLES / name / "runtree.toml"
        program = (RUNTREE, "serve", "--config", config, "--model", "openai-chat:gpt-4.1")
        return serve(sqlite, None, program=program, env={"OPENAI_BASE_URL": provider.url}).client()

    return start


async def test_five_reviews_run_in_parallel_and_the_lead_sums_them_up(example, provider):
    all_five = threading.Barrier(5, timeout=30)

    def script(request):
        if "spawn_agents" not in request.tools:
            if request.turn == 1:
                all_five.wait()
                return call("Read", file_path=request.prompt, limit=1)
            return f"It opens with {last_result(request)}"
        match request.turn:
            case 1:
                return call("Glob", pattern="**/[a-e]*.py")
            case 2:
                return spawn(*last_result(request).split()[:5], agent="reviewer", mode="poll")
            case 3:
                return call("poll_agents")
        return f"Summary of\n{last_result(request)}"

    provider.script = script
    async with example("code-review") as client:
        result = await client.run("lead", "Review the error handling.")
    assert len(re.findall(r'tools=Read:1\]\nIt opens with .*"""', result.final_text)) == 5
    assert figures(result.total_usage)[:2] == provider.ledger[:2]


async def test_the_scan_announces_its_cost_runs_ten_at_a_time_and_marks_timeouts(example, provider):
    files = [f"file{n}.py" for n in range(50)]
    slow, too_long = files[-3:-1], files[-1]
    provider.script = lambda r: Reply("line 3 swal", then="hang") if r.prompt.split()[1] in slow else "clean"
    async with example("strict-scan") as client:
        seconds = dict.fromkeys(slow, 2) | {too_long: 301}
        run = await client.start("scan", "\n".join(files), params={"seconds": seconds})
        estimate = of_kind(await events_until(run, "paused"), "announced")[0].announced.estimate
        assert (await status(run), provider.requests) == (Status.PAUSED, [])
        await run.resume()
        events, result = await all_events(run), await run.result()
    assert (estimate.children, estimate.upper_bound, estimate.cost_incomplete) == (49, True, False)
    assert 0 < result.total_usage.cost_micros < estimate.cost_micros
    live = [0]
    for event in events:
        live.append(live[-1] + event.HasField("admitted") - event.HasField("child_finished"))
    assert max(live) == 10
    *report, refused = result.final_text.splitlines()
    assert report == [
        "Scanned 47 of 50 files in full.",
        *(f"{file}: clean" for file in files[:47]),
        *(f"{file}: [partial: timed out] line 3 swal" for file in slow),
    ]
    assert "at most 300 seconds" in refused


def test_a_refund_in_the_support_chat_waits_for_a_second_person(serve, sqlite, provider, tmp_path):
    config, tokens = shutil.copytree(EXAMPLES / "support", tmp_path / "support") / "runtree.toml", {}
    for user, scopes in {"carol": "", "sam": "approve", "audit": "read-tenant write"}.items():
        made = runtree("token", "--user", user, *(f"--scope={scope}" for scope in scopes.split()))
        config.write_text(config.read_text() + made.stdout)
        tokens[user] = made.stderr.split()[-1]
    program = (RUNTREE, "serve", "--config", config, "--model", "openai-chat:gpt-4.1")
    server = serve(sqlite, None, program=program, env={"OPENAI_BASE_URL": provider.url})
    carol, sam, audit = ({"RUNTREE_SERVER": server.address, "RUNTREE_TOKEN": t} for t in tokens.values())
    provider.script = in_turn(
        "Shall I refund it?",
        lambda request: spawn(request.prompt, agent="billing"),  # From the turn before.
        lambda request: call("refund", order=int(request.prompt.split()[1]), cents=4200, reason="broken"),
        last_result,
        last_result,
        call("find_order", order=1001),
        last_result,
    )
    first = runtree("chat", "support", env=carol, input="Order 1001 came broken.\n")
    assert first.stdout == "Shall I refund it?\n"
    with Terminal("chat", "support", env=carol) as chat:
        chat.shows(r"\n>$")
        chat.type("Yes, please.\n")
        chat.shows("billing wants to call refund.*someone other than.*waiting for that answer")
        question = json.loads(runtree("questions", "--json", env=sam).stdout)["questionId"]
        assert "FORBIDDEN" in runtree("answer", question, "--approve", env=carol).stderr
        # Someone who may read Carol's turn does not land in it.
        assert runtree("chat", "support", env=audit, input="").stderr.startswith("new conversation")
        server.restart()
        half = '{"order": 1001, "cents": 2100, "reason": "only the lid"}'
        assert runtree("answer", question, "--approve", half, env=sam).returncode == 0
        chat.shows(r"by sam\n.*Refunded 2100 cents of order 1001.\n>$")
        chat.type("How much came back?\n")
        chat.shows(r'"refunded_cents": ?2100')


async def test_a_pydantic_ai_agent_with_one_line_added_is_recorded_and_held_to_its_budget(
    provider, monkeypatch
):
    monkeypatch.setenv("OPENAI_BASE_URL", provider.url)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-loopback")
    provider.script = in_turn(call("temperature", city="Lisboa"), call("temperature", city="Lisbon"), "Mild.")
    async with serve_here(agents=EXAMPLES / "pydantic-ai/agents") as client:
        run = await client.start("weather", "How is Lisbon?", budget=Budget(max_cost_micros=50_000))
        events, result = await all_events(run), await run.result()
        refused = await client.run("weather", "How is Oslo?", budget=Budget(max_tokens=100))
    assert (result.final_text, len(of_kind(events, "step_finished"))) == ("Mild.", 5)
    assert provider.requests[-1].body["input"][-1]["output"] == "19"
    assert (refused.stop_reason, figures(result.usage)[:2]) == ("token_budget", provider.ledger[:2])
