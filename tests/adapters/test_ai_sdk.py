"""What is particular to Vercel's AI SDK. The rest is in the suite."""

import asyncio
import difflib
import json

import pytest
import pytest_asyncio

from runtree import Status
from tests.adapters.stage import HERE, ROOMY, obediently, open_stage, retry_until_parked
from tests.adapters.test_suite import PROTOCOLS, model_calls, prompts, results, steps
from tests.support import typescript
from tests.support.hosts import Worker
from tests.support.models import figures
from tests.support.provider import Reply
from tests.support.waiting import all_events, eventually

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.slow]

EXAMPLE = typescript.ROOT / "examples/ai-sdk/src"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared_stage(project):
    async with open_stage(HERE / "ai_sdk_shapes.ts", project) as opened:
        yield opened


@pytest.fixture
def stage(shared_stage):
    shared_stage.reset()
    yield shared_stage
    assert shared_stage.provider.malformed == []


async def replayed(stage, run):
    """Crashes the engine as the run's last question is answered."""
    await stage.questions(run)
    await stage.sim.crash()
    return await stage.result(run, approving=True)


@pytest.mark.parametrize("model", PROTOCOLS)
async def test_a_stream_is_played_again_on_replay_though_the_instructions_differ(stage, model):
    result = await replayed(stage, await stage.start("Go a,b c", "reader", model))
    assert result.final_text == "Go A B C in 3 steps", result.error
    assert (len(stage.provider.requests), len(stage.shop.calls)) == (3, 3)


@pytest.mark.parametrize("model", ["gpt", "claude"])
async def test_a_stream_that_breaks_off_is_asked_for_again_in_each_protocol(stage, model):
    replies = iter([Reply("Half a", then="cut"), "Whole."])
    stage.provider.answer = lambda request: next(replies)
    assert (await stage.run("Go", "streaming", model)).final_text == "Whole."


async def test_a_failed_request_of_a_stream_fails_the_run(stage):
    stage.provider.answer = lambda r: Reply("Not you.", status=403) if results(r) else obediently(r)
    result = await stage.run("Go a", "streaming")
    assert (result.status, "Not you." in result.error.message) == (Status.FAILED, True)


@pytest.mark.parametrize("model", ["gpt", "claude"])
async def test_approved_and_refused_calls_carry_to_the_next_turn_in_each_protocol(stage, model):
    run = await stage.start("One a,$x", "configured", model, conversation=model)
    await stage.result(run, approving=True)
    assert (await stage.run("Two", "configured", model, conversation=model)).final_text == "Two"
    last = stage.provider.requests[-1]
    assert (prompts(last), "A" in "".join(results(last))) == (["One a,$x", "Two"], True)


async def test_two_agents_without_names_each_remember_their_own_messages(stage):
    for prompt in ("One", "Two"):
        await stage.run(prompt, "two", conversation="two")
    assert [prompts(request) for request in stage.provider.requests[2:]] == [
        ["Sort it. One", "Sort it. Two"],
        ["Answer it. One", "Answer it. Two"],
    ]


async def test_parallel_calls_get_their_own_replies_on_replay(stage):
    run = await stage.start("One held;Two b;Three c", "many")
    await eventually(lambda: len(stage.provider.requests) == 5)
    stage.shop.gate.set()
    assert (await replayed(stage, run)).final_text == "One HELD;Two B;Three C"
    assert len(stage.provider.requests) == 6


@pytest.mark.parametrize(
    ("before", "now", "said"),
    [
        ("a b", "a b", "a,b"),
        ("a b", "x b", "a,b"),
        ("a b", "a x", "a,x"),
        ("a a", "x x", "a,x"),
        ("a b", "b a", None),
        ("a b", "b", None),
        ("a", "b a", None),
        ("a b", "y x", None),
    ],
)
async def test_a_retry_parks_where_calls_with_one_prompt_may_have_changed_places(
    stage, tmp_path, before, now, said
):
    stage.provider.answer = lambda request: request.body["messages"][0]["content"]
    (judges := tmp_path / "judges").write_text(before)
    await stage.result(run := await stage.sim.start("panel", params=stage.params() | {"judges": str(judges)}))
    judges.write_text(now)
    if said:
        assert said in (await stage.result(await run.fork())).error.message
    else:
        assert "give each its own `name`" in await retry_until_parked(stage.sim, run)


async def test_structured_output_is_parsed(stage):
    stage.provider.answer = lambda request: '{"cents": 21}'
    assert (await stage.run("Go", "structured")).structured == {"doubled": 42}


async def test_a_model_that_prepare_step_chooses_is_recorded_and_metered(stage):
    result = await stage.result(run := await stage.start("Go a", "preparing", "house"))
    sent = [(request.body["model"], len(request.body["tools"])) for request in stage.provider.requests]
    assert (result.final_text, sent) == ("Go A", [("house", 2), ("azure", 1)])
    assert figures(result.usage)[:2] == stage.provider.ledger[:2]
    assert sum(step.model_call for step in steps(await all_events(run))) == 2


async def test_an_agent_in_a_tool_is_a_part_of_its_step_and_under_the_budget(stage):
    result = await replayed(stage, run := await stage.start("Go a", "nesting"))
    assert (result.final_text, figures(result.usage)[:2]) == ("Go A", stage.provider.ledger[:2])
    assert (len(stage.provider.requests), stage.shop.calls) == (4, ["look_up a"])
    assert [step.name for step in steps(await all_events(run))] == ["agent", "ask_specialist", "agent"]


async def test_an_agent_in_a_tools_step_cannot_skip_an_approval(stage):
    result = await stage.result(await stage.start("Go $x", "nesting"), approving=True)
    assert ("refund needs approval" in result.final_text, stage.shop.calls) == (True, [])


async def test_tool_approval_comes_before_needs_approval(stage):
    run = await stage.start("Go a,$x", "configured")
    [question] = await stage.questions(run)
    assert (question.tool, stage.shop.calls) == ("look_up", [])
    assert (await stage.result(run, approving=True)).status == Status.COMPLETED
    assert stage.shop.calls == ["look_up a"]


async def test_a_providers_own_fetch_sends_the_capped_request_which_is_charged_once(stage):
    result = await stage.run("Go", "own_fetch")
    assert (result.structured, figures(result.usage)[:2]) == ({"caps": [True]}, stage.provider.ledger[:2])


async def test_a_providers_error_keeps_its_class_and_loses_the_key(stage):
    stage.provider.answer = lambda request: Reply("a-dummy-key is wrong", status=401)
    result = await stage.result(run := await stage.start("Go", "catching"))
    assert result.final_text == "401 [key] is wrong"
    assert "a-dummy-key" not in str(await all_events(run))


async def test_the_transcript_shows_a_request_through_the_metered_fetch(stage):
    await stage.result(run := await stage.start("Go", "fetching"))
    [call] = await model_calls(stage, run)
    assert (call.messages[0]["content"], call.reply["content"]) == ("Go", "They looked things up.")


async def test_a_request_is_tried_again_after_an_outage(stage):
    replies = iter([Reply("busy", status=503), '{"cents": 1}'])
    stage.provider.answer = lambda request: next(replies)
    assert (await stage.run("Go", "structured")).structured == {"doubled": 2}


@pytest.mark.parametrize(
    ("agent", "reason", "named"),
    [
        ("gateway", "UNMETERED", "not an endpoint"),
        ("wrapped", "UNMETERED", "cannot see the requests of azure"),
        ("searching", "AGENT_ERROR", "the provider runs the tool web"),
    ],
)
async def test_what_cannot_be_bounded_or_recorded_is_refused_by_name(stage, agent, reason, named):
    error = (await stage.run("Go", agent)).error
    assert (error.reason, stage.provider.requests) == (reason, [])
    assert named in error.message


async def test_with_no_budget_a_model_that_the_meter_cannot_see_goes_ahead(stage):
    result = await stage.run("Go a", "wrapped", budget=None)
    assert (result.final_text, result.usage.cost_incomplete) == ("Go A", True)


async def test_the_example_differs_from_its_plain_form_by_one_line_and_asks_before_it_refunds(stage, project):
    plain, durable = ((EXAMPLE / name).read_text().splitlines() for name in ("plain.ts", "durable.ts"))
    added = [line for line in difflib.ndiff(plain, durable) if line[0] == "+" and "import" not in line]
    assert (len(added), len(durable)) == (1, len(plain) + 1)
    refund = Reply(calls=[("refund", {"order": "1001", "cents": 1800})])
    replies = iter([Reply(calls=[("look_up", {"order": "1001"})]), refund, "Done."])
    stage.provider.answer = lambda request: next(replies)
    program = typescript.bundle(EXAMPLE / "worker.ts", project / "suite-ai_sdk_shapes", "--sourcemap")
    env = {"OPENAI_BASE_URL": stage.params("gpt")["url"], "OPENAI_API_KEY": "dummy", "MODEL": "gpt"}
    worker = Worker(program, stage.sim, env=env | {"RUNTREE_SERVER": stage.sim.address})
    await asyncio.to_thread(worker.start)
    try:
        run = await stage.sim.start("support", "Refund 1001.", budget=ROOMY)
        [question] = await stage.questions(run)
        assert (question.tool, (await stage.result(run, approving=True)).final_text) == ("refund", "Done.")
    finally:
        await asyncio.to_thread(worker.__exit__, None, None, None)
    assert "Refunded 1800 cents" in json.dumps(stage.provider.requests[-1].body)
