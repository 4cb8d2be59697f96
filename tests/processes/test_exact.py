"""A run never completes with an answer that its code could not have given in one go, on any host.

The runs of `deployed` share one crash, after which their code has changed.
"""

import asyncio
from datetime import UTC, datetime
from uuid import UUID

import pytest

from runtree import InvalidRequest, Status, WrongState
from runtree.v1.talk_pb2 import QUESTION_KIND_MISMATCH
from tests.conftest import Effects
from tests.support.waiting import all_events, events_until, eventually, of_kind, reaches

# For each agent and prompt, the event after which it is ready for the crash.
READY = {
    **dict.fromkeys([("refunding", ""), ("inserting", "")], "question_asked"),
    **dict.fromkeys([("charging", edit) for edit in ("patched", "unpatched", "amount")], "steps_requested"),
    ("dawdling", ""): "steps_requested",
    **dict.fromkeys([("mailing", "approved"), ("mailing", "refused"), ("scratching", "")], "receiving"),
    **dict.fromkeys([("refunding", "then waits"), ("twins", ""), ("everyday", "")], "receiving"),
    **dict.fromkeys([("objects", "reordered"), ("objects", ""), ("drawing", "")], "receiving"),
}


@pytest.fixture(scope="module")
def host(new_host):
    # A lease that lapses on a busy machine would run the open steps once more.
    with new_host(log_level="error", lease_seconds=6) as started:
        yield started


@pytest.fixture
async def client(host):
    async with host.client() as connected:
        yield connected


@pytest.fixture(scope="module")
def deployed_runs(host, tmp_path_factory):
    async def begin(client, agent, prompt):
        effects = Effects(tmp_path_factory.mktemp(agent))
        run = await client.start(agent, prompt, params=effects.params)
        if prompt == "then waits":
            await client.answer((await question_of(client, run)).question_id)
        await events_until(run, READY[agent, prompt])
        if agent == "charging":
            await eventually(effects.seen)
        return run.run_id, effects

    async def begin_all():
        async with host.client() as client:
            return await asyncio.gather(*(begin(client, *case) for case in READY))

    runs = asyncio.run(begin_all())
    host.runner.kill()
    for _, effects in runs:
        effects.open("changed")
    host.runner.start()
    return dict(zip(READY, runs, strict=True))


@pytest.fixture
def deployed(deployed_runs, client):
    def find(agent, prompt=""):
        run_id, effects = deployed_runs[agent, prompt]
        return client.handle(run_id), effects

    return find


async def question_of(client, run, words=""):
    async def find():
        return [each async for each in client.list_questions(run.run_id) if words in each.text]

    [question] = await eventually(find)
    return question


async def parked(client, run):
    question = await question_of(client, run, "parked")
    assert question.kind == QUESTION_KIND_MISMATCH
    await reaches(run, Status.PAUSED)
    return question


def names(effects):
    return [line.split()[0] for line in effects.seen()]


async def test_a_question_whose_words_have_changed_is_asked_again(client, deployed):
    run, effects = deployed("refunding")
    new = await question_of(client, run, "Refund 5000?")
    with pytest.raises(WrongState, match="no longer waits"):
        await client.answer(new.question_id.replace("-q2", "-q1"))
    assert effects.seen() == []
    await client.answer(new.question_id)
    assert (await run.result()).final_text == "refund-5000"


async def test_a_yes_that_was_given_before_the_deploy_is_not_carried_over(client, deployed):
    run, effects = deployed("refunding", "then waits")
    await run.send("go")
    new = await question_of(client, run, "Refund 5000?")
    assert names(effects) == ["logged"]
    await client.answer(new.question_id)
    await run.result()
    assert names(effects) == ["logged", "refund-5000"]


async def test_a_changed_argument_parks_the_run_and_a_refusal_fails_it(client, deployed):
    run, effects = deployed("mailing", "refused")
    question = await parked(client, run)
    assert "the step 'mail'" in question.text and " changed (at exact." in question.text
    await client.answer(question.question_id, approve=False)
    result = await run.result()
    assert (result.status, result.error.reason, len(effects.seen())) == ("failed", "REPLAY_MISMATCH", 1)


@pytest.mark.python_only
async def test_a_mismatch_names_the_argument(client, deployed):
    assert "`folder` has changed" in (await parked(client, deployed("scratching")[0])).text


async def test_steps_that_both_changed_cannot_be_approved_as_neither_record_is_sure(client, deployed):
    run, effects = deployed("twins")
    question = await parked(client, run)
    with pytest.raises(InvalidRequest, match="no one recorded outcome"):
        await client.answer(question.question_id)
    assert sorted(names(effects)) == ["old-a", "old-b"]


async def test_a_step_that_is_added_before_an_open_question_parks_the_run(client, deployed):
    run, effects = deployed("inserting")
    question = await parked(client, run)
    assert "was a question, and is now the step 'audit'" in question.text
    assert (question.deadline.ToDatetime(UTC) - datetime.now(UTC)).days == 6
    assert effects.seen() == []


async def test_a_step_that_was_cut_off_keeps_its_key_when_a_patch_is_added_before_it(deployed):
    run, effects = deployed("charging", "patched")
    effects.open()
    assert (await run.result()).final_text == "charged"
    first, again = effects.seen()
    assert first == again


@pytest.mark.parametrize("case", [("charging", "unpatched"), ("charging", "amount"), ("dawdling", "")])
async def test_a_step_that_was_cut_off_and_does_not_come_back_the_same_parks_the_run(client, deployed, case):
    run, effects = deployed(*case)
    assert "which was cut off" in (await parked(client, run)).text
    assert len(effects.seen()) <= 1


async def test_names_bodies_defaults_globals_and_lengths_of_time_do_not_count(deployed):
    run, effects = deployed("everyday")
    await run.send("go")
    assert ((await run.result()).structured, names(effects)) == ([*"abcd"], [*"abc"])


async def test_calls_that_differ_only_in_objects_never_get_each_others_values(client, deployed):
    run, _ = deployed("objects")
    await run.send("go")
    assert (await run.result()).structured == [[0, 0], [1, 10], [2, 20]]
    assert "in another order" in (await parked(client, deployed("objects", "reordered")[0])).text


async def test_times_and_random_values_stay_through_a_crash_and_a_retry_in_any_order(deployed):
    run, effects = deployed("drawing")
    first = (await run.get()).result.state_payload
    await run.send("go")
    failed = await run.result()
    assert "last broke" in str(failed.error)
    effects.open("fixed")
    retry = await run.fork()
    began, ended, *drawn = answer = (await retry.result()).structured
    assert (failed.state, (await retry.get()).result.state_payload) == ({"answer": answer}, first)
    assert datetime.fromisoformat(began) < datetime.fromisoformat(ended) < datetime.now(UTC)
    assert len({UUID(each[n]) for each in drawn for n in (1, 4)}) == 6
    assert len({each[2] for each in drawn if 0 <= each[2] < 1}) == 3
    assert len(effects.seen()) == 3 + 2


async def test_an_approval_keeps_the_recorded_outcome_also_through_the_next_crash(host, client, deployed):
    run, effects = deployed("mailing", "approved")
    question = await parked(client, run)
    assert (await client.answer(question.question_id)) == await client.answer(question.question_id)
    await run.send("one")
    await events_until(run, "receiving", 2)
    host.crash()
    await run.send("two")
    assert ((await run.result()).status, len(effects.seen())) == ("completed", 1)
    assert len(of_kind(await all_events(run), "unparked")) == 1


@pytest.mark.parametrize(("parts", "is_asked_again"), [("good bad", True), ("good fine", False)])
async def test_a_retry_keeps_a_yes_only_if_all_before_it_is_unchanged(client, effects, parts, is_asked_again):
    run = await client.start("drafting", parts, params=effects.params)
    await client.answer((await question_of(client, run)).question_id)
    await run.result()
    effects.open("fixed")
    retry = await run.fork()
    asked = (await events_until(retry, "question_asked"))[-1]
    assert asked.reused != is_asked_again
    if is_asked_again:
        assert "send:good+bad" not in names(effects)
        await client.answer(asked.question_asked.question_id)
    assert (await retry.result()).final_text == f"send:{parts.replace(' ', '+')}"


async def test_a_tree_has_one_chain_of_retries(client, effects):
    run = await client.start("emailing", params=effects.params)
    await run.result()
    second = await run.fork()
    await second.result()
    effects.open("fixed")
    raced = await asyncio.gather(run.fork(), run.fork(), second.fork())
    [third] = [each for each in raced if not each.deduplicated]
    await third.send("go")
    await third.result()
    assert {each.run_id for each in (*raced, await run.fork())} == {third.run_id}

    assert names(effects) == ["first"] * 3 + ["email"]
    assert {line.split()[1].partition("/")[0] for line in effects.seen()} == {run.run_id}
    assert len(set(effects.seen())) == 2
    chain = {run.run_id: second.run_id, second.run_id: third.run_id, third.run_id: ""}
    assert {i: (await client.handle(i).get()).run.retried_by for i in chain} == chain
    assert {each.run_id: each.retried_by async for each in client.list_runs(agent="emailing")} == chain


async def test_a_retry_gets_messages_in_their_order_and_applies_none_twice(client, effects):
    run = await client.start("applying", params=effects.params)
    await eventually(effects.seen)
    await run.pause()
    for text in "abc":
        await run.send(text)
    await run.resume()
    assert "b broke" in str((await run.result()).error)
    before = names(effects)
    effects.open("fixed")
    assert (await (await run.fork()).result()).structured == [*"abc"]
    assert names(effects) == [*before, "b", "c"]


async def test_in_a_retry_runs_that_talked_to_each_other_do_so_anew(client, effects):
    run = await client.start("hearing", params=effects.params)
    await events_until(run, "received")
    await run.send("from the user")
    await run.result()
    effects.open("fixed")
    result = await (await run.fork()).result()
    assert (result.structured, result.unread_messages) == (["new", "from the user"], 0)


async def test_in_a_retry_reused_steps_end_in_the_order_that_they_did(client, effects):
    run = await client.start("finishing_in_turn", params=effects.params)
    await run.result()
    effects.open("fixed")
    await (await run.fork()).result()
    assert names(effects) == ["quick0,quick1,quick2,slow0", "last", "last"]


async def test_a_retried_turn_takes_its_place_unless_a_later_one_has_begun(client, effects):
    async def turn(prompt, conversation):
        run = await client.start("counting_turns", prompt, params=effects.params, conversation=conversation)
        return run, (await run.result()).structured

    await turn("first", "in place")
    (in_place, _), (overtaken, _) = await turn("bad", "in place"), await turn("bad", "overtaken")
    await turn("later", "overtaken")
    effects.open("fixed")
    for run in (in_place, overtaken):
        assert (await (await run.fork()).result()).status == "completed"
    assert (await turn("last", "in place"))[1] == ["first", "bad", "last"]
    assert (await turn("last", "overtaken"))[1] == ["later", "last"]


async def test_a_batch_past_a_cap_raises_and_starts_nothing(client):
    run = await client.start("crowding", "40")
    said = (await run.result()).final_text
    assert "8 of 40 children would be refused" in said and "max_concurrency" in said
    assert len(of_kind(await all_events(run), "spawned")) == 1


async def test_a_retry_reuses_nothing_that_was_made_from_keys_in_another_order(client, effects):
    run = await client.start("publishing", params=effects.params)
    await run.result()
    effects.open("fixed")
    assert (await (await run.fork()).result()).structured == [["adam", "zoe"]] * 2


@pytest.mark.python_only
async def test_what_a_thread_draws_outside_steps_stays_too(client, effects):
    run = await client.start("drawing_in_a_thread", params=effects.params)
    await run.result()
    await (await run.fork()).result()
    first, again = effects.seen()
    assert first == again
