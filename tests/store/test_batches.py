"""Markdown agents' calls through a provider's batch API."""

import json

import pytest

from runtree import Budget, File, RuntreeError, testing
from runtree.v1.event_pb2 import HOLD_UP_BATCH
from runtree_service.cli import render
from tests.support import in_process
from tests.support.batch_provider import MODELS, BatchProvider, Refusal
from tests.support.batching import AGENTS, MAKERS, ROOM_FOR_ONE, leaves_nothing, serve, together, two_turns
from tests.support.models import figures, rebuilt, spawn
from tests.support.provider import Reply
from tests.support.server import sql
from tests.support.waiting import all_events, events_until, eventually, of_kind

slow = pytest.mark.slow


@pytest.fixture
def provider():
    with BatchProvider(two_turns) as provider:
        yield provider


@pytest.mark.parametrize("model", MODELS)
async def test_a_batched_run_costs_half_and_rests_while_it_waits(sqlite, provider, model):
    provider.holds = True
    async with serve(sqlite, provider) as client:
        run = await client.start("clerk", "ant", model=model, batch=True)
        await in_process.rests(sqlite, run)
        found = (await run.get()).run
        assert render.waits(found) == "awaiting a provider's batch"
        assert [each.awaiting_batch async for each in client.list_runs()] == [True]
        provider.holds = False
        result = await run.result()
        assert (result.final_text, result.state) == ("ANT", {"seen": True})
        assert figures(result.usage) == provider.ledger
        assert result.usage.plain_cost_micros == provider.plain_cost
        assert result.usage.cost_micros <= provider.plain_cost / 2 + 1
        events = await all_events(run)
        assert [e.held_up.cause for e in of_kind(events, "held_up")].count(HOLD_UP_BATCH) >= 1
        assert (rebuilt(events), len(provider.requests)) == ("ANT", 2)
        assert not (await run.get()).run.awaiting_batch
        assert "cache_control" not in json.dumps([request.body for request in provider.requests])
        await leaves_nothing(sqlite, provider)


async def test_siblings_share_a_batch_and_each_gets_its_own_result(new_db, provider, monkeypatch):
    together(monkeypatch, 3)
    async with serve(db := new_db(), provider) as client:
        result = await client.run("fan", "ant bee cat")
        assert (result.final_text, len(provider.batches[0].bodies)) == ("ANT BEE CAT", 3)
        assert figures(result.total_usage) == provider.ledger
        await leaves_nothing(db, provider)


async def test_an_agent_file_puts_its_run_and_all_below_in_batches(sqlite, provider):
    provider.script = lambda r: spawn("x", agent="clerk") if r.prompt == "go" and r.turn == 1 else "Done."
    async with serve(sqlite, provider) as client:
        assert (await client.run("nightly", "go")).final_text == "Done."
    assert ["x-batch" in request.headers for request in provider.requests] == [True] * 3


async def test_a_model_with_no_batch_api_is_refused_at_the_start_by_name(sqlite, provider):
    async with serve(
        sqlite, provider, providers={"local": {"base_url": provider.url}}, models={}, model="local:llama"
    ) as client:
        for agent, options in (("clerk", {"batch": True}), ("nightly", {})):
            with pytest.raises(RuntreeError, match="local:llama has no batch API") as refused:
                await client.start(agent, **options)
            assert refused.value.field == "spec.batch"
    assert not provider.requests


@pytest.mark.parametrize("model", MAKERS)
@slow
async def test_only_the_requests_that_fail_or_expire_are_tried_again(sqlite, provider, monkeypatch, model):
    replies = iter([Reply(status=500)])
    provider.script, provider.holds = lambda request: next(replies, "Done\u2028."), True
    together(monkeypatch, 3)
    async with serve(sqlite, provider, model=model) as client:
        run = await client.start("fan", "ant bee cat")
        [first] = await eventually(lambda: provider.batches)
        provider.run(first, 2)
        provider.end(first, "expired")
        provider.holds = False
        result = await run.result()
    assert result.final_text == " ".join(["Done\u2028."] * 3)
    assert sum(len(batch.bodies) for batch in provider.batches) == 5
    assert figures(result.total_usage) == provider.ledger


@pytest.mark.parametrize("model", MAKERS)
async def test_a_cancelled_batch_is_charged_for_the_requests_that_had_run(
    new_db, provider, monkeypatch, model
):
    provider.holds = True
    together(monkeypatch, 3)
    async with serve(db := new_db(), provider, model=model) as client:
        run = await client.start("fan", "ant bee cat")
        [batch] = await eventually(lambda: provider.batches)
        provider.run(batch, 2)
        await in_process.rests(db, run)
        await run.cancel()
        result = await run.result()
        assert (result.status, batch.end, len(provider.requests)) == ("cancelled", "cancelled", 2)
        assert figures(result.total_usage) == provider.ledger and not result.total_usage.estimated
        await leaves_nothing(db, provider)


async def test_a_batch_goes_on_while_any_of_its_calls_is_wanted(sqlite, provider, monkeypatch):
    provider.holds, provider.script = True, lambda request: "Done."
    together(monkeypatch, 2)
    async with serve(sqlite, provider) as client:
        kept, dropped = [await client.start("clerk", word, batch=True) for word in ("ant", "bee")]
        [batch] = await eventually(lambda: provider.batches)
        await dropped.cancel()
        await eventually(lambda: sql(sqlite, "SELECT 1 FROM batch_calls WHERE NOT is_wanted"))
        looks = []
        provider.after = looks.append
        await eventually(lambda: len(looks) > 2)
        provider.end(batch)
        results = [await kept.result(), await dropped.result()]
    assert ([each.status for each in results], batch.is_cancelling) == (["completed", "cancelled"], False)
    assert sum(each.usage.cost_micros for each in results) == provider.ledger[2]


async def test_a_call_that_is_cancelled_before_its_batch_is_never_sent(sqlite, provider):
    async with serve(sqlite, provider, batch_gather_seconds=3600) as client:
        run = await client.start("clerk", "ant", batch=True)
        await events_until(run, "held_up")
        await run.cancel()
        assert not (await run.result()).usage.ByteSize()
        await leaves_nothing(sqlite, provider)
    assert not provider.batches


@pytest.mark.parametrize(("model", "limit"), [("chat", "count"), ("chat", "bytes"), ("messages", "bytes")])
@slow
async def test_a_batch_that_is_too_large_is_split(sqlite, provider, monkeypatch, model, limit):
    provider.script, word = lambda request: "Done.", "x" * 10_000
    provider.limits = dict.fromkeys(provider.limits, (2, 10**9) if limit == "count" else (9, 28_000))
    together(monkeypatch, 3)
    async with serve(sqlite, provider, model=model, max_model_attempts=1) as client:
        assert (await client.run("fan", f"{word} {word} {word}")).final_text == "Done. Done. Done."
        await leaves_nothing(sqlite, provider)
    assert len(provider.requests) == 3


@pytest.mark.parametrize("model", MAKERS)
@pytest.mark.parametrize("has_arrived", [True, pytest.param(False, marks=slow)])
async def test_a_submission_with_no_answer_is_looked_for_before_it_is_repeated(
    sqlite, provider, model, has_arrived
):
    provider.script, provider.page_size, failed = lambda request: "Done.", 1, []

    def fail_once(action):
        if action.startswith("create") and not failed:
            failed.append(action)
            for batch in provider.batches[:] * 2:  # Somebody else's, of the same size, and newer.
                other = type(batch)(
                    f"other_{len(provider.batches)}", batch.maker, batch.key, "", {"theirs": {}}, {}
                )
                other.end = "expired"
                provider.batches.append(other)
            raise Refusal(504, "the gateway gave up")

    setattr(provider, "after" if has_arrived else "before", fail_once)
    async with serve(sqlite, provider, model=model) as client:
        result = await client.run("clerk", batch=True)
        assert (result.final_text, len(provider.requests)) == ("Done.", 1)
        assert len([batch for batch in provider.batches if batch.id.startswith("batch")]) == 1
        await eventually(lambda: all(each.startswith("other") for each in provider.kept))


@slow
async def test_an_unnamed_batch_that_may_be_ours_is_awaited_however_long_it_takes(sqlite, provider):
    provider.script, provider.holds, actions = lambda request: "Done.", True, []

    def lose_the_answer(action):
        actions.append(action)
        if action == "create":
            raise Refusal(504, "the gateway gave up")

    provider.after = lose_the_answer
    async with serve(sqlite, provider, model="messages") as client:
        run = await client.start("clerk", batch=True)
        await eventually(lambda: actions.count("list") > 15)
        provider.holds = False
        assert ((await run.result()).final_text, len(provider.batches)) == ("Done.", 1)


@slow
async def test_a_budget_that_runs_out_in_batches_ends_with_an_answer(sqlite, provider):
    def script(request):
        if "budget has run out" in json.dumps(request.body["messages"][-1]):
            return "What I have."
        if request.said("system")[0].startswith("nightly"):
            return spawn("x", agent="clerk")
        return Reply("x" * 300, calls=[("update_state", {"state": {}})])

    provider.script = script
    async with serve(sqlite, provider) as client:
        result = await client.run("nightly", budget=Budget(max_cost_micros=12_000))
    assert (result.stop_reason, result.final_text) == ("cost_budget", "What I have.")
    assert figures(result.total_usage) == provider.ledger and provider.ledger[2] <= 12_000


async def test_a_batch_that_the_provider_has_lost_is_charged_in_full_and_not_repeated(sqlite, provider):
    provider.holds = True
    async with serve(sqlite, provider) as client:
        run = await client.start("clerk", batch=True)
        await eventually(lambda: sql(sqlite, "SELECT 1 FROM batches WHERE provider_id <> ''"))
        provider.batches[0].is_deleted = True
        result = await run.result()
    assert "its batch is lost" in str(result.error) and result.usage.estimated
    assert len(provider.batches) == 1


async def test_a_refused_key_fails_the_run_at_no_cost(sqlite, provider):
    def refuse(action):
        if action == "create":
            raise Refusal(401, "invalid x-api-key")

    provider.before = refuse
    async with serve(sqlite, provider, model="messages") as client:
        result = await client.run("clerk", batch=True)
        assert "invalid x-api-key" in str(result.error) and not result.usage.ByteSize()
        await leaves_nothing(sqlite, provider)


async def test_a_request_that_is_always_refused_ends_its_run(sqlite, provider):
    provider.script = lambda request: Reply("no such field", status=400)
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    async with serve(sqlite, provider) as client:
        result = await client.run("general", "Count.", batch=True, output_schema=schema)
    assert "no such field" in str(result.error)
    assert ["response_format" in request.body for request in provider.requests] == [True, False]


@slow
async def test_a_fallback_with_a_batch_api_takes_over_through_a_rest(sqlite, provider):
    provider.script = lambda r: "Spare." if "anthropic-version" in r.headers else Reply(status=500)
    settings, provider.holds = provider.settings(), True
    settings["providers"]["local"] = {"base_url": provider.url}
    settings["models"]["chat"]["fallback_models"] = ["local:llama", "messages"]
    async with serve(sqlite, provider, **settings) as client:
        run = await client.start("clerk", batch=True)
        for number in (1, 2):
            await eventually(lambda number=number: len(provider.batches) == number)
            await in_process.rests(sqlite, run)
            provider.end(provider.batches[-1])
        assert (await run.result()).final_text == "Spare."
    assert len(provider.requests) == 2


@slow
async def test_a_message_and_a_pause_wait_for_the_reply_and_files_are_sent_once(sqlite, provider):
    provider.script, provider.holds = lambda request: request.said("user")[-1][-5:], True
    async with serve(sqlite, provider) as client:
        run = await client.start("clerk", "first", batch=True, files=[File(b"the notes", name="a.txt")])
        await in_process.rests(sqlite, run)
        await run.send("later", interrupt=True)
        await run.pause()
        provider.holds = False
        await events_until(run, "model_responded")
        await run.resume()
        assert (await run.result()).final_text == "later"
    assert ["the notes" in request.prompt for request in provider.requests] == [True, True]


async def test_time_in_a_batch_or_behind_one_does_not_use_up_the_default_wall_limit(provider):
    provider.script, provider.holds = lambda request: "Done.", True
    async with testing.simulate(agents=AGENTS, **provider.settings()) as simulation:
        run = await simulation.start("fan", "ant bee", budget=Budget(max_cost_micros=ROOM_FOR_ONE))
        await eventually(lambda: provider.batches)
        await events_until(run, "held_up", 2)
        await simulation.advance(20 * 3600, while_at_work=True)
        assert provider.waiting == 1
        provider.holds = False
        assert (await run.result()).final_text == "Done. Done."


@slow
async def test_a_tree_rests_while_some_of_its_calls_wait_for_room_behind_a_batch(sqlite, provider):
    provider.holds = True
    async with serve(sqlite, provider) as client:
        run = await client.start("fan", "ant bee", budget=Budget(max_cost_micros=ROOM_FOR_ONE))
        await in_process.rests(sqlite, run)
        provider.holds = False
        assert (await run.result()).final_text == "ANT BEE"


async def test_a_simulated_model_answers_a_batched_agent_at_once():
    async with testing.simulate(agents=AGENTS, model=lambda request: "Done.") as simulation:
        assert (await simulation.run("nightly")).final_text == "Done."
