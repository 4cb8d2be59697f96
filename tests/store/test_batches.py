"""Markdown agents' calls through a provider's batch API."""

import asyncio
import json
from contextlib import AsyncExitStack, asynccontextmanager
from hashlib import sha256
from pathlib import Path

import pytest

from runtree import Budget, Client, File, RuntreeError, testing
from runtree.v1.event_pb2 import HOLD_UP_BATCH
from runtree_service import bootstrap
from runtree_service.cli import render
from runtree_service.embedding import read_settings
from runtree_service.simulation.serving import DEFAULTS
from runtree_service.store import batch_calls, batches, cap_holds
from tests.support import in_process
from tests.support.batch_provider import MODELS, BatchProvider, Refusal
from tests.support.models import call, figures, rebuilt, spawn
from tests.support.provider import Reply
from tests.support.server import sql
from tests.support.waiting import all_events, events_until, eventually, of_kind

AGENTS = Path(__file__).parents[1] / "batch_agents"
MAKERS = ["chat", "messages"]
SCOPES = ["admin", "read", "write"]
ROOM_FOR_ONE = 3000  # Micros, for one reservation at a batch's price.
slow = pytest.mark.slow


def two_turns(request):
    said = json.dumps(request.body.get("messages") or request.body["input"])
    if "call_0" not in said:
        return call("update_state", state={"seen": True})
    return next((word.upper() for word in ("ant", "bee", "cat") if f'"{word}' in said), "Done.")


@pytest.fixture
def provider():
    with BatchProvider(two_turns) as provider:
        yield provider


def serve(db, provider, **settings):
    return in_process.serve(db, agents=AGENTS, **provider.settings(**settings))


async def leaves_nothing(db, provider):
    rows = "SELECT id FROM batches UNION ALL SELECT id FROM batch_calls"
    await eventually(lambda: not provider.kept and not sql(db, rows))


@pytest.fixture
def together(monkeypatch):
    """Makes the first batches wait until so many calls are there, however slow the machine is."""
    gather, wanted = batches.gather, []

    def when_all_are_there(db, pause):
        if wanted and len(db.query("SELECT 1 FROM batch_calls")) >= wanted[0]:
            wanted.clear()
        if not wanted:
            gather(db, pause)

    monkeypatch.setattr(batches, "gather", when_all_are_there)
    return wanted.append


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


async def test_siblings_share_a_batch_and_each_gets_its_own_result(new_db, provider, together):
    together(3)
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
async def test_only_the_requests_that_fail_or_expire_are_tried_again(sqlite, provider, together, model):
    replies = iter([Reply(status=500)])
    provider.script, provider.holds = lambda request: next(replies, "Done\u2028."), True
    together(3)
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
async def test_a_cancelled_batch_is_charged_for_the_requests_that_had_run(new_db, provider, together, model):
    provider.holds = True
    together(3)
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


async def test_a_batch_goes_on_while_any_of_its_calls_is_wanted(sqlite, provider, together):
    provider.holds, provider.script = True, lambda request: "Done."
    together(2)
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
async def test_a_batch_that_is_too_large_is_split(sqlite, provider, together, model, limit):
    provider.script, word = lambda request: "Done.", "x" * 10_000
    provider.limits = dict.fromkeys(provider.limits, (2, 10**9) if limit == "count" else (9, 28_000))
    together(3)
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


@asynccontextmanager
async def serve_users(db, users, **settings):
    """Gives a client for each token. A user's name is their token's first three letters."""
    tokens = [
        {"sha256": sha256(token.encode()).hexdigest(), "tenant": tenant, "user": token[:3], "scopes": SCOPES}
        for token, tenant in users.items()
    ]
    own = {"db": db, "listen": "127.0.0.1:0", "agents": AGENTS, "tokens": tokens, "rest_after_seconds": 0.05}
    async with bootstrap.serve(read_settings(DEFAULTS | own | settings)) as server, AsyncExitStack() as stack:
        yield {each: await stack.enter_async_context(Client(server.address, token=each)) for each in users}


async def test_users_and_tenants_share_no_batch_and_a_deleted_user_leaves_nothing(new_db, provider, together):
    settings, provider.holds = provider.settings(), True
    settings["providers"]["chat-api"]["api_key"] = "${secret:KEY}"
    together(3)
    async with serve_users(
        db := new_db(), {"ann": "acme", "bob": "acme", "ann2": "other"}, **settings
    ) as users:
        for name, client in users.items():
            await client.put_secret("KEY", f"sk-key-of-{name}")
            await client.start("clerk", f"private-{name}.", batch=True)
        await eventually(lambda: len(provider.batches) == 3)
        for batch in provider.batches:
            [body] = batch.bodies.values()
            assert f"private-{batch.key.removeprefix('sk-key-of-')}." in json.dumps(body)
        assert (await (await users["bob"].delete_user("bob")).result()).status == "completed"
        rows = str([sql(db, f"SELECT * FROM {table}") for table in ("batches", "batch_calls")])
        assert "private-ann" in rows and "bob" not in rows and "sk-key" not in rows
        assert {key for key, *_ in provider.files.values()} == {"sk-key-of-ann", "sk-key-of-ann2"}


@slow
async def test_a_resting_tree_keeps_its_room_under_the_daily_cap(new_db, provider, monkeypatch):
    provider.script, provider.holds, write, held = lambda request: "Done.", True, cap_holds.write, []
    monkeypatch.setattr(cap_holds, "write", lambda *args: held.append(write(*args)) or held[-1])
    settings = provider.settings(tenants={"acme": {"max_cost_micros_per_day": ROOM_FOR_ONE}})
    async with serve_users(db := new_db(), {"ann": "acme"}, **settings) as users:
        first = await users["ann"].start("clerk", batch=True)
        await in_process.rests(db, first)
        rounds, second = len(held), await users["ann"].start("clerk", batch=True)
        await eventually(lambda: len(held) > rounds + 1)
        assert sql(db, "SELECT tree_id FROM batch_calls") == [(first.run_id,)]
        provider.holds = False
        assert [(await run.result()).final_text for run in (first, second)] == ["Done."] * 2


@slow
async def test_replicas_share_batches_and_take_each_others_over(postgres, provider, together):
    provider.holds, db = True, postgres.new_database()
    together(3)
    async with serve(db, provider) as first, serve(db, provider) as second:
        runs = [await first.start("fan", "ant bee"), await second.start("fan", "cat")]
        await eventually(lambda: sql(db, "SELECT 1 FROM batches WHERE provider_id <> ''"))
    async with serve(db, provider) as third, serve(db, provider):
        provider.holds = False
        results = [await third.handle(run.run_id).result() for run in runs]
        assert [result.final_text for result in results] == ["ANT BEE", "CAT"]
        assert (len(provider.batches[0].bodies), len(provider.requests)) == (3, 6)
        assert sum(result.total_usage.cost_micros for result in results) == provider.ledger[2]
        await leaves_nothing(db, provider)


async def crash_at(provider, db, model, arm):
    """Whether it came to the crash."""
    provider.requests.clear()
    loop, crashes, budget = asyncio.get_running_loop(), [], Budget(max_cost_micros=9000)
    async with testing.simulate(agents=AGENTS, db=db, **provider.settings(model=model)) as simulation:

        def crash():
            crashes.append(simulation._kill())
            simulation._tasks.start(simulation._restart())

        def crash_from_thread():
            async def on_loop():
                crash()

            asyncio.run_coroutine_threadsafe(on_loop(), loop).result()

        arm(simulation, crash, crash_from_thread)
        result = await simulation.run("fan", "ant bee", budget=budget)
        assert (result.final_text, len(provider.requests)) == ("ANT BEE", 4)
        assert figures(result.total_usage) == provider.ledger and provider.ledger[2] <= 9000
        assert [rebuilt(await all_events(simulation.handle(f"{result.run_id}.1")))] == ["ANT"]
        await leaves_nothing(db, provider)
    return bool(crashes)


def nth(number, act):
    calls = iter(range(1, 10**9))
    return lambda *_: next(calls) == number and act()


@slow
async def test_a_crash_at_any_commit_pays_for_no_request_twice(provider, tmp_path):
    for commit in range(1, 100):

        def arm(simulation, crash, _, commit=commit):
            simulation._director.before_commit = nth(commit, crash)

        if not await crash_at(provider, f"sqlite:///{tmp_path}/{commit}.db", "chat", arm):
            break
    assert 8 < commit < 99


ROW_WRITES = [(batch_calls, name) for name in ("add", "finish", "remove")]
ROW_WRITES += [(batches, name) for name in ("intend", "record_id", "remove")]


@slow
@pytest.mark.parametrize("model", MAKERS)
@pytest.mark.parametrize(
    ("module", "name"), ROW_WRITES, ids=lambda each: getattr(each, "__name__", each).rpartition(".")[2]
)
async def test_a_crash_around_a_batchs_own_records_pays_for_no_request_twice(
    provider, sqlite, monkeypatch, model, module, name
):
    write, is_first = getattr(module, name), iter([True])

    def arm(simulation, _, crash):
        def cut_off(*args):
            if not next(is_first, False):
                return write(*args)
            if name in ("intend", "finish"):  # The others are cut off before they happen.
                write(*args)
            crash()
            raise TimeoutError

        monkeypatch.setattr(module, name, cut_off)

    assert await crash_at(provider, sqlite, model, arm)
