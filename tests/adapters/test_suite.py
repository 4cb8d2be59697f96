"""What every adapter does. One joins with a file `agents/with_NAME.py` or `.ts`, as its guide says."""

import itertools
import json
import uuid
from functools import partial

import pytest
import pytest_asyncio

from runtree import Budget, Spec, Status
from runtree.v1.talk_pb2 import QUESTION_KIND_TOOL
from runtree.values import from_payload
from runtree_service.agents.model.recollection import Recollection
from runtree_service.cli.trees import events_so_far
from tests.adapters.stage import FILES, SMALL_WINDOW, gist, obediently, open_stage
from tests.support.models import figures, rebuilt
from tests.support.provider import Reply, tokens
from tests.support.strict import FORBIDDEN, transcript
from tests.support.waiting import all_events, eventually, of_kind

pytestmark = pytest.mark.asyncio(loop_scope="module")

PROTOCOLS = ["azure", "gpt", "claude"]  # Chat Completions, Responses and Messages.
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(
    scope="module",
    params=[pytest.param(f, id=f.stem, marks=[pytest.mark.slow] * (f.suffix == ".ts")) for f in FILES],
)
def framework(request):
    return request.param, request.getfixturevalue("project") if request.param.suffix == ".ts" else None


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared_stage(framework):
    async with open_stage(*framework) as opened:
        yield opened


@pytest.fixture
def stage(shared_stage):
    shared_stage.reset()
    yield shared_stage
    shared_stage.shop.gate.set()
    assert [flaw for flaw, _ in shared_stage.provider.malformed] == []


@pytest.fixture
def turn(stage):
    """Starts a turn of a new conversation."""
    return partial(stage.start, conversation=uuid.uuid4().hex)


def steps(events):
    return [event.step_finished for event in of_kind(events, "step_finished")]


def prompts(request):
    return [each.texts[-1] for each in transcript(request) if each.role == "user"]


def results(request):
    return ["".join(each.texts) for each in transcript(request) if each.role == "tool"]


async def model_calls(stage, run):
    return [call async for call in Recollection(partial(events_so_far, stage.sim)).calls(run.run_id)]


async def test_outside_a_run_the_line_does_nothing(stage):
    assert await stage.outside("Go a,b") == "Go A B"
    assert (len(stage.provider.requests), sorted(stage.shop.calls)) == (2, ["look_up a", "look_up b"])


@both_ways
async def test_tools_run_in_parallel_and_the_log_says_which_steps_are_models_and_tools(stage, stream):
    run = await stage.start("Go held1,held2 c", stream=stream)
    await eventually(lambda: len(stage.shop.calls) == 2)
    stage.shop.gate.set()
    result, recorded = await stage.result(run), steps(await all_events(run))
    assert (result.final_text, figures(result.usage)[:2]) == ("Go C HELD1 HELD2", stage.provider.ledger[:2])
    assert sum(step.model_call for step in recorded) == len(stage.provider.requests) == 3
    used = sorted((step.tool, json.loads(step.tool_arguments)["word"]) for step in recorded if step.tool)
    assert used == [("look_up", "c"), ("look_up", "held1"), ("look_up", "held2")]


async def test_text_streams_before_its_reply_ends_and_a_cancel_ends_the_request(stage):
    stage.provider.answer = lambda request: Reply("So far", then="hang")
    run = await stage.start("Go", stream=True)

    async def has_text():
        return (await run.get()).result.final_text == "So far"

    await eventually(has_text)
    await run.cancel()
    result = await stage.result(run)
    assert (result.status, result.final_text, result.usage.estimated) == (Status.CANCELLED, "So far", True)
    await eventually(lambda: stage.provider.requests[0].aborted)


async def test_a_stream_that_breaks_off_is_taken_back_and_asked_for_again(stage):
    replies = iter([Reply("Half a", then="cut"), "Whole."])
    stage.provider.answer = lambda request: next(replies)
    result = await stage.result(run := await stage.start("Go", stream=True))
    assert (result.final_text, rebuilt(await all_events(run))) == ("Whole.", "Whole.")


@both_ways
@pytest.mark.parametrize("model", PROTOCOLS)
async def test_the_transcript_has_each_request_and_reply_and_stores_each_message_once(stage, model, stream):
    result = await stage.result(run := await stage.start("Unique a b", model=model, stream=stream))
    assert result.final_text == "Unique A B", result.error
    first, _, last = await model_calls(stage, run)
    assert (last.instructions, last.incomplete, last.reply["content"]) == ("Be brief.", "", "Unique A B")
    assert {tool["name"] for tool in last.tools} == {"look_up", "refund"}
    said = [(each["role"], each["content"]) for each in last.messages]
    assert said == [
        ("user", "Unique a b"),
        ("assistant", ""),
        ("tool", "A"),
        ("assistant", ""),
        ("tool", "B"),
    ]
    [asked] = first.reply["tool_calls"]
    assert (asked["name"], json.loads(asked["arguments"])) == ("look_up", {"word": "a"})
    assert last.messages[2]["tool_call_id"] == asked["id"]
    stored = "".join(event.reserved.request.parts for event in await all_events(run))
    assert (stored.count("Unique a b"), stored.count("Be brief.")) == (1, 1)


@both_ways
async def test_the_calls_after_a_handoff_are_recorded_too(stage, stream):
    result = await stage.result(run := await stage.start("Go a,b", "delegator", stream=stream))
    recorded = steps(await all_events(run))
    assert result.final_text == "Go A B", result.error
    assert sum(step.model_call for step in recorded) == len(stage.provider.requests)
    assert sum(step.tool == "look_up" for step in recorded) == len(stage.shop.calls) == 2


@both_ways
async def test_an_approval_is_a_question_that_may_be_approved_edited_or_refused(stage, stream):
    run = await stage.start("Go $x,$y,$z", stream=stream)
    for _ in range(3):  # A framework may ask for all at once, or in turn.
        question = (await eventually(partial(stage.open_questions, run)))[0]
        arguments = from_payload(question.arguments_payload)
        assert (question.kind, question.tool, arguments["cents"]) == (QUESTION_KIND_TOOL, "refund", 5)
        assert not any(call.startswith(f"refund {arguments['order']}") for call in stage.shop.calls)
        edited = {"order": "y", "cents": 7} if arguments["order"] == "y" else None
        refuses = arguments["order"] == "z"
        answer = partial(stage.sim.answer, question.question_id, approve=not refuses)
        await (answer(edited) if edited else answer(comment="Too late." * refuses))
    assert "Too late." in (await stage.result(run)).final_text
    assert sorted(stage.shop.calls) == ["refund x 5", "refund y 7"]


async def test_a_cancel_withdraws_an_approval_and_starts_no_more_calls(stage):
    asking, working = await stage.start("Go $x"), await stage.start("Go held b")
    await stage.questions(asking)
    await eventually(lambda: stage.shop.calls)
    for run in (asking, working):
        await run.cancel()
        result = await stage.result(run)
        assert (result.status, result.cleanup_skipped) == (Status.CANCELLED, False)
    assert await stage.open_questions(asking) == []
    assert (stage.shop.calls, len(stage.provider.requests)) == (["look_up held"], 2)


@both_ways
async def test_a_budget_is_hard(stage, stream):
    greedy = Reply("x" * 2000, calls=[("look_up", {"word": "more"})])
    # In a stream, a framework may take any text for the final answer.
    stage.provider.answer = lambda request: "x" * 40_000 if stream else greedy
    result = await stage.run("Go", stream=stream, budget=Budget(max_tokens=5000))
    assert (result.status, result.stop_reason) == (Status.FAILED, "token_budget")
    assert 1000 < sum(stage.provider.ledger[:2]) <= 5000


@both_ways
async def test_a_reply_that_a_budget_cuts_is_asked_for_again_once_a_person_raises_it(stage, stream):
    stage.provider.answer = lambda request: "x" * 12_000
    run = await stage.start("Go", stream=stream, budget=Budget(max_tokens=3000, ask=True))
    [question] = await stage.questions(run)
    await stage.sim.answer(question.question_id, {"max_tokens": 50_000}, approve=True)
    assert (await stage.result(run)).final_text == "x" * 12_000


async def test_a_retry_pays_only_for_what_failed_and_its_transcript_has_it_all(stage):
    stage.provider.answer = lambda r: Reply("no", status=403) if len(results(r)) == 2 else obediently(r)
    run = await stage.start("Go a b")
    assert (await stage.result(run)).status == Status.FAILED
    stage.reset()
    retry = await run.fork()
    assert (await stage.result(retry)).final_text == "Go A B"
    assert (len(stage.provider.requests), stage.shop.calls) == (1, [])
    shown = [(len(call.messages), call.reused_from) for call in await model_calls(stage, retry)]
    assert shown == [(1, run.run_id), (3, run.run_id), (5, "")]


@both_ways
async def test_messages_carry_to_the_next_turn_and_stay_out_of_the_state(stage, turn, stream):
    for prompt in ("One a", "Two b", "Three"):
        result = await stage.result(await turn(prompt, stream=stream))
    last = stage.provider.requests[-1]
    assert (prompts(last), results(last)) == (["One a", "Two b", "Three"], ["A", "B"])
    assert (result.final_text, result.state or {}, json.dumps(last.body).count("Be brief.")) == (
        "Three",
        {},
        1,
    )
    await stage.run("Alone")
    assert prompts(stage.provider.requests[-1]) == ["Alone"]


async def test_the_next_turn_knows_what_a_cancelled_one_did(stage, turn):
    run = await turn("One a held")
    await eventually(lambda: "look_up held" in stage.shop.calls)
    await run.cancel()
    assert (await stage.result(await turn("Two"))).final_text == "Two"
    last = stage.provider.requests[-1]
    assert (prompts(last), results(last)[0]) == (["One a held", "Two"], "A")
    assert "may or may not" in results(last)[1]


async def test_a_failed_turn_is_remembered_and_its_retry_takes_its_place(stage, turn):
    await stage.result(await turn("One"))
    stage.provider.answer = lambda r: Reply("no", status=403) if results(r) else obediently(r)
    failed = await turn("Two a")
    assert (await stage.result(failed)).status == Status.FAILED
    stage.provider.answer = obediently
    assert (await stage.result(await failed.fork())).final_text == "Two A"
    stage.provider.answer = lambda r: Reply("no", status=403) if "B" in results(r) else obediently(r)
    assert (await stage.result(await turn("Three b"))).status == Status.FAILED
    stage.provider.answer = obediently
    await stage.result(await turn("Four"))
    last = stage.provider.requests[-1]
    assert (prompts(last), results(last)) == (["One", "Two a", "Three b", "Four"], ["A", "B"])


async def test_what_the_provider_refused_does_not_end_the_conversation(stage, turn):
    ends = [(await stage.result(await turn(prompt))).status for prompt in ("One", FORBIDDEN, "Three")]
    assert ends == [Status.COMPLETED, Status.FAILED, Status.COMPLETED]
    assert prompts(stage.provider.requests[-1]) == ["One", "Three"]


async def test_a_long_conversation_is_summarised_under_the_budget(stage, turn):
    spent = 0
    for number in range(5):
        result = await stage.result(run := await turn(f"{number}{'w' * 500}", model="house"))
        assert (result.final_text[:1], rebuilt(await all_events(run)) in ("", result.final_text)) == (
            str(number),
            True,
        )
        spent += result.usage.input_tokens
    requests = stage.provider.requests
    assert (len(requests), spent) == (6, stage.provider.ledger[0])
    assert max(tokens(json.dumps(request.body)) for request in requests) < SMALL_WINDOW
    assert "They looked things up." in prompts(requests[-1])[0]


@pytest.mark.parametrize(
    ("agent", "prompt", "stream", "answer"),
    [
        pytest.param("assistant", "Go a,b $x", False, "Go A B X=5", id="an approval"),
        pytest.param("delegator", "Go a,b", True, "Go A B", id="a streamed handoff"),
    ],
)
@pytest.mark.slow
@pytest.mark.timeout(600)
async def test_a_crash_at_any_commit_repeats_no_recorded_call(stage, agent, prompt, stream, answer):
    for commit in itertools.count(1):
        stage.reset()
        turn = partial(stage.start, agent=agent, stream=stream, conversation=uuid.uuid4().hex)
        crash = stage.crash_before_commit(commit)
        result = await stage.result(run := await turn(prompt), approving=True)
        stage.crash_before_commit(0)
        assert result.final_text == answer, (commit, result.error)
        if not crash:
            break
        durable, requests, calls = crash
        events = await all_events(run)
        later = steps(event for event in events if event.sequence > durable.get(run.run_id, 0))
        assert len(set(map(gist, stage.provider.requests[requests:]))) <= sum(s.model_call for s in later), (
            commit
        )
        assert len(set(stage.shop.calls[calls:])) <= sum(bool(step.tool) for step in later), commit
        assert sum(step.model_call for step in steps(events)) == len(set(map(gist, stage.provider.requests)))
        stage.provider.requests = []
        await stage.result(await turn("Next"))
        remembered = stage.provider.requests[0]
        assert prompts(remembered) == [prompt, "Next"], commit
        assert [each.texts for each in transcript(remembered)][-2] == [answer], commit
    assert commit > 8


@both_ways
async def test_a_rehearsal_asks_the_model_anew_and_takes_tools_and_approvals_from_the_record(stage, stream):
    def rehearse_as(prompt):
        def answer(request):
            reply = obediently(request, prompt)
            if isinstance(reply, Reply):
                reply.ids = [f"call_{uuid.uuid4().hex[:8]}" for _ in reply.calls]
            return reply

        stage.reset()
        stage.provider.answer = answer
        return run.fork(rehearsal=True)

    run = await stage.start("Go a,b $o", stream=stream)
    await stage.result(run, approving=True)
    result = await stage.result(await rehearse_as("Anew $o b a"))
    assert (result.final_text, len(stage.provider.requests), stage.shop.calls) == ("Anew A B O=5", 4, [])
    for prompt, words in {"Go c": "look_up", "Go a a": "look_up", "Go $p": "refund"}.items():
        result = await stage.result(await rehearse_as(prompt))
        assert (result.stop_reason, words in result.error.message, stage.shop.calls) == ("diverged", True, [])


async def test_siblings_that_share_a_long_prefix_read_it_from_the_cache(stage):
    stage.provider.answer = lambda request: "Done."
    root = await stage.sim.start("external")
    specs = [Spec("assistant", "word " * 2000, params=stage.params("claude", stream=True))] * 5
    await root.spawn(specs, mode="poll")
    results = [await stage.result(stage.sim.handle(f"{root.run_id}.{n + 1}")) for n in range(len(specs))]
    await root.finish()
    assert sum(result.usage.cached_tokens > 2000 for result in results) >= 2  # Two may come too early.
