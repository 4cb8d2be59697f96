"""`ctx.decide` on every host, and `runtree calibrate` against a server."""

import json
import re
import shutil

import pytest

from runtree.agents.decisions import DECIDER
from tests.support.hosts import HOST_AGENTS
from tests.support.in_process import question_of
from tests.support.provider import Provider, Reply
from tests.support.server import Server, runtree

pytestmark = pytest.mark.slow


def triaging(request):
    shares = {"Yes": 0.9, "No": 0.1} if "urgent" in request.prompt else {"A": 0.6, "B": 0.4}
    return Reply(first := next(iter(shares)), logprobs=[(first, shares)])


async def test_every_host_decides_with_the_servers_model_and_outlasts_a_crash(new_host):
    with Provider(triaging) as provider, new_host(log_level="error") as host:
        (host.server.folder / "runtree.toml").write_text(provider.config)
        host.server.restart()
        async with host.client() as client:
            run = await client.start("triage", "It is broken.")
            question = await question_of(client, run)
            host.crash()
            await client.answer(question.question_id, "bugs")
            expected = [[True, 0.9, "logprobs", False], ["bugs", 0.6, "logprobs", True]]
            assert (await run.result()).structured == expected
            run = await client.start("triage", "It is broken.")
            await client.answer((await question_of(client, run)).question_id, approve=False)
            assert (await run.result()).final_text == "REFUSED"


async def test_a_decision_that_waits_for_a_person_passes_the_check_before_a_deploy(sqlite, tmp_path):
    (agents := tmp_path / "agents").mkdir()
    shutil.copy(HOST_AGENTS / "deciding.py", agents)
    with Provider(triaging) as provider, Server(sqlite, agents, config=provider.config) as server:
        async with server.client() as client:
            await question_of(client, await client.start("triage", "It is broken."))
        done = runtree("check", "--replay", "--agents", agents, "--server", server.address)
    assert done.stdout == "none of 2 live runs would break\n", done.stderr


def says_yes(confidence):
    return lambda _: Reply("Yes", logprobs=[("Yes", {"Yes": confidence, "No": 1 - confidence})])


@pytest.mark.timeout(300)
async def test_calibrate_fits_on_one_half_and_what_it_prints_is_used(sqlite, tmp_path):
    (question := tmp_path / "even.yaml").write_text("question: >\n  Is it so?\n")
    rows = [f"case {n},{'no' if n % 4 == 0 else 'yes'}" for n in range(80)]
    (cases := tmp_path / "cases.csv").write_text("\n".join(["data,answer", *rows, *rows[:2]]))
    with Provider(says_yes(0.999)) as provider, Server(sqlite, None, config=provider.config) as server:

        def calibrate(*options):
            return runtree("calibrate", question, cases, "--server", server.address, *options)

        report = json.loads(calibrate("--json").stdout)
        assert (report["fitted"] + report["held_out"], report["left_out"]) == (82, 0)
        assert len(provider.requests) == 80 and report["cost_micros"] == provider.ledger[2]
        assert report["before"]["accuracy"] == report["after"]["accuracy"]
        assert report["after"]["calibration_error"] < 0.15 < report["before"]["calibration_error"]

        cases.write_text("\n".join(["data,answer", *rows[:2], *reversed(rows)]))
        [printed] = re.findall(r'^calibration: "(.*)"$', calibrate().stdout, re.MULTILINE)
        assert printed == report["calibration"]
        async with server.client() as client:
            questions = {"any name": {"question": "Is it so?", "calibration": printed}}
            result = await client.run(DECIDER, params={"data": "new", "questions": questions})
        decision = result.structured["any name"]
        assert decision["calibrated"] and 0.6 < decision["confidence"] < 0.9

        limit, spent = report["cost_micros"] * 3 // 4, provider.ledger[2]
        done = calibrate("--json", "--max-cost-micros", limit)
        assert "the budget ran out after" in done.stderr and json.loads(done.stdout)["left_out"] >= 20
        assert provider.ledger[2] - spent <= limit
        done = calibrate("--max-tokens", 1)
        assert done.returncode == 2 and "after 0 of 80 cases, and 40 are needed" in done.stderr

        provider.script = says_yes(report["after"]["accuracy"])  # Just right for the held-out cases.
        done = calibrate()
        assert done.returncode == 1 and "there is no calibration" in done.stdout

        provider.script, sent = lambda _: Reply("bad key", status=401), len(provider.requests)
        done = calibrate()
        assert done.returncode == 2 and re.search(r"cases\.csv:\d+: .*bad key", done.stderr)
        assert len(provider.requests) < sent + 40
