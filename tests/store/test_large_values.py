"""Values of 64 KiB and more work wherever small ones do, and no event carries them."""

import asyncio
import json
import time
from unittest.mock import Mock

import pytest

from runtree import Conflict, InvalidRequest, Spec, Status, Unavailable, agent, testing
from runtree.replay import impasses
from runtree.v1 import run_service_pb2 as rpc
from runtree.v1.run_service_pb2_grpc import RunServiceStub
from runtree.values.file_ids import id_of
from runtree_service.engine.owning import live
from runtree_service.store.blobs import places
from tests.support import in_process
from tests.support.server import runtree, sql
from tests.support.waiting import all_events, events_until, of_kind

pytestmark = pytest.mark.slow


def large(word):
    return f"{word} é " * 20_000


def blobs(db):
    return sql(db, "SELECT count(*) FROM blobs")[0][0]


def largest_event(db):
    return sql(db, "SELECT max(length(state)) FROM events")[0][0]


@agent
async def echo(ctx, prompt):
    return {"params": ctx.params} if ctx.params else prompt


@agent
async def everywhere(ctx, prompt):
    stepped = await ctx.step("copy", lambda: prompt + "!")
    ctx.update_state(kept=stepped)
    text, data = await ctx.spawn("echo", stepped), await ctx.spawn("echo", params=ctx.params)
    await ctx.send(ctx.run_id, text.final_text, data=data.structured)
    message = await ctx.receive()
    return [message.text, message.data, await ctx.ask("More?")]


async def answer(sim, run):
    await sim.advance()
    async for question in sim.list_questions():
        await sim.answer(question.question_id, value=large("answer"))


async def test_large_values_pass_through_every_call_and_a_crash_at_every_commit():
    params = {"z": large("params"), "a": 2.0}
    result = await testing.crash_everywhere(
        everywhere, large("prompt"), echo, options={"params": params}, meanwhile=answer
    )
    assert result.value == [large("prompt") + "!", {"params": params}, large("answer")]
    assert result.state == {"kept": large("prompt") + "!"}


async def test_events_name_their_large_values_and_have_them_only_on_request(new_db):
    async with in_process.serve(db := new_db(), everywhere, echo) as client:
        run = await client.start(everywhere, large("prompt"), params={"z": large("params")})
        question = await in_process.question_of(client, run)
        await in_process.rests(db, run)
        for _ in range(2):
            await client.answer(question.question_id, value=large("answer"))
        assert (await run.result()).value[2] == large("answer")
        assert largest_event(db) < 2000

        events = await all_events(run, include_descendants=True)
        assert max(event.ByteSize() for event in events) < 2000
        spec = events[0].spawned.spec
        assert spec.prompt.endswith("[200,000 bytes in all: read prompt_blob]")
        assert (spec.prompt_blob.file_id, list(spec.params)) == (
            id_of(large("prompt").encode()),
            ["@omitted"],
        )
        assert {each.title async for each in client.list_runs()} == {large("prompt")[:80], ""}

        events = await all_events(run, include_values=True)
        assert events[0].spawned.spec.prompt == (await run.get()).spec.prompt == large("prompt")
        assert of_kind(events, "step_finished")[0].step_finished.value == b""
        [step] = of_kind(await all_events(run, include_step_values=True), "step_finished")
        assert json.loads(step.step_finished.value) == large("prompt") + "!"


async def test_a_retry_reuses_large_values_with_no_copy_and_a_prune_takes_them_with_the_last_tree(new_db):
    made = Mock(return_value=None)

    @agent
    async def flaky(ctx, prompt):
        value = await ctx.step("make", lambda: made() or large("step"))
        child = await ctx.spawn("worker", value + ctx.run_id, params={"b": value, "a": 1})
        await ctx.step("check", lambda: 1 / (made.call_count > 2 or made() or 0))
        return child.final_text

    @agent
    async def worker(ctx, prompt):
        return await ctx.step("work", lambda: made() or large("work"))

    async with in_process.serve(db := new_db(), flaky, worker) as client:
        run = await client.start(flaky, large("prompt"), idempotency_key="k", idempotency_ttl=0.001)
        assert (await run.result()).status == Status.FAILED
        before = blobs(db)
        assert (await (await run.fork()).result()).final_text == large("work")
        assert (made.call_count, blobs(db)) == (3, before + 1)  # The child's prompt has the retry's id.
    sql(db, "DELETE FROM events WHERE topic = 'key.claimed'")
    assert (
        "pruned 2 trees"
        in (await asyncio.to_thread(runtree, "prune", "--db", db, "--older-than", "0s")).stdout
    )
    assert sql(db, "SELECT count(*) FROM blob_parts") == [(0,)]


async def test_large_state_and_input_carry_over_to_a_new_segment_and_to_the_next_turn():
    @agent
    async def counter(ctx, prompt):
        ctx.update_state(seen=ctx.state.get("seen", "") + prompt)
        if len(ctx.state["seen"]) < 3 * len(prompt):
            await ctx.continue_as_new(None if ctx.state["seen"] == prompt else prompt.upper())
        return ctx.state["seen"]

    async with testing.simulate(counter) as sim:
        first = await sim.run(counter, large("a"), conversation="c")
        assert first.value == 2 * large("a") + large("a").upper()
        assert (await sim.run(counter, "!", conversation="c")).value == first.value + "!"


async def test_a_model_is_shown_large_prompts_messages_and_answers_of_children_and_earlier_turns(tmp_path):
    (tmp_path / "lead.md").write_text("---\nname: lead\ndescription: Leads.\nspawnable: [wordy]\n---\nLead.")
    seen = []

    @agent
    async def wordy(ctx, prompt):
        return large("child") + "the end"

    def model(request):
        seen.append(json.dumps(request.messages, ensure_ascii=False))
        if request.prompt == "again" or request.results:
            return "x" * 70_000
        return testing.ToolCall("spawn_agents", {"agents": [{"agent": "wordy", "prompt": "go"}]})

    models = {"wide": {"id": "openai-chat:wide", "context_window": 2_000_000, "max_output_tokens": 100_000}}
    async with testing.simulate(wordy, agents=tmp_path, model=model, models=models) as sim:
        run = await sim.start("lead", large("prompt"), conversation="c", model="wide")
        await run.send(large("message"))
        with pytest.raises(InvalidRequest, match="over the limit of 524,288"):
            await run.send("x" * 2**20)
        assert (await run.result()).final_text == "x" * 70_000
        await sim.crash()
        again = await sim.start("lead", "again", conversation="c", model="wide")
        assert (await again.result()).value
        call = of_kind(await all_events(again), "model_requested")[0]
        assert not (await again.model_call(call.sequence)).incomplete
    wanted = (large("prompt"), large("message"), large("child") + "the end")
    assert [text.strip() in seen[-1] for text in wanted] == [True] * 3


async def test_plain_grpc_gets_what_fits_4_mib_and_is_told_of_the_rest(sqlite):
    async with testing.serve(echo, db=sqlite) as client:
        channel = (await client._connection._channels()).for_call(0, ()).grpc
        stub = RunServiceStub(channel)

        async def result_of(prompt):
            request = rpc.StartRunRequest(spec={"agent": "echo", "prompt": prompt}, result_only=True)
            return [message async for message in stub.StartRun(request)][-1].result

        fits, over = await result_of("x" * 3_000_000), await result_of("y" * 5_000_000)
        assert (fits.final_text, fits.truncated, fits.HasField("final_text_blob")) == (
            "x" * 3_000_000,
            False,
            False,
        )
        assert (over.truncated, over.final_text_blob.size, over.ByteSize() < 1000) == (True, 5_000_000, True)
        assert (await client.handle(over.run_id).result()).value == "y" * 5_000_000

        forged = rpc.CreateRunRequest(spec={"agent": "echo", "prompt_blob": over.final_text_blob})
        with pytest.raises(InvalidRequest, match="prompt_blob: is only for responses"):
            await client._connection.call(RunServiceStub, "CreateRun", forged)


async def test_an_outside_parent_gets_whole_results_and_may_repeat_its_finish():
    async with testing.simulate(echo) as sim:
        parent, texts = await sim.start("external"), [letter * 3_000_000 for letter in "ab"]
        spawned = await parent.spawn([Spec("echo", text) for text in texts])
        assert [child.result.final_text for child in spawned.children] == texts
        for _ in range(2):
            result = await parent.finish(large("text"), structured={"a": large("data")})
        assert (result.final_text, result.structured) == (large("text"), {"a": large("data")})


async def test_a_message_with_a_key_is_known_again_by_its_large_values():
    @agent
    async def deaf(ctx, prompt):
        await ctx.sleep(10)

    async with testing.simulate(deaf) as sim:
        run = await sim.start(deaf)
        sent = [await run.send(large("a"), data=[large("b")], idempotency_key="k") for _ in range(2)]
        assert [each.deduplicated for each in sent] == [False, True]
        with pytest.raises(Conflict, match="sent a different message"):
            await run.send(large("a") + "!", data=[large("b")], idempotency_key="k")


async def test_while_the_blobs_are_away_only_trees_with_large_values_wait_and_nothing_is_lost(
    sqlite, tmp_path, monkeypatch
):
    folder, away, made = tmp_path / "blobs", tmp_path / "away", []
    monkeypatch.setattr(live, "COMMIT_SECONDS", 0.3)

    @agent
    async def maker(ctx, prompt):
        await ctx.receive()
        return len(await ctx.step("make", lambda: made.append(1) or large("step")))

    async with in_process.serve(sqlite, maker, echo, blobs=str(folder)) as client:
        client._connection.retry_seconds = 0
        run, done = await client.start(maker), await client.run(echo, large("done"))
        folder.rename(away)
        await run.send()
        for call in (client.start(echo, large("new"), idempotency_key="k"), client.handle(done.run_id).get()):
            with pytest.raises(Unavailable, match="the folder that holds files and large values"):
                await call
        assert (await client.run(echo, "small")).value == "small"
        client._connection.retry_seconds = 30
        away.rename(folder)
        assert ((await run.result()).value, made) == (len(large("step")), [1])
        assert (await client.run(echo, large("new"), idempotency_key="k")).value == large("new")


async def test_a_replay_that_waits_for_a_value_is_not_taken_for_stuck(tmp_path, monkeypatch):
    monkeypatch.setattr(impasses, "STUCK_SECONDS", 0.01)
    get = places.Table.get
    monkeypatch.setattr(places.Table, "get", lambda *args: time.sleep(0.2) or get(*args))

    @agent
    async def racer(ctx, prompt):
        loser = asyncio.create_task(ctx.sleep(100))
        value = await ctx.step("make", lambda: large("step"))
        loser.cancel()
        await ctx.receive()
        return len(value)

    async with testing.simulate(racer) as sim:
        await events_until(run := await sim.start(racer), "receiving")
        await sim.crash()
        await run.send()
        assert (await run.result()).value == len(large("step"))


async def test_a_run_whose_value_is_lost_fails_and_says_so(tmp_path):
    @agent
    async def keeper(ctx, prompt):
        await ctx.step("make", lambda: large("step"))
        await ctx.receive()

    async with testing.simulate(keeper, blobs=str(tmp_path)) as sim:
        run = await sim.start(keeper)
        await sim.advance()
        for part in tmp_path.iterdir():
            part.unlink()
        await sim.crash()
        assert (await run.result()).error.reason == "FILE_DAMAGED"
