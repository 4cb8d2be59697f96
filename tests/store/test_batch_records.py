"""Runtree's records of providers' batches: across users, replicas and crashes."""

import asyncio
import json
from contextlib import AsyncExitStack, asynccontextmanager
from hashlib import sha256

import pytest

from runtree import Budget, Client, testing
from runtree_service import bootstrap
from runtree_service.embedding import read_settings
from runtree_service.simulation.serving import DEFAULTS
from runtree_service.store import batch_calls, batches, cap_holds
from tests.support import in_process
from tests.support.batch_provider import BatchProvider
from tests.support.batching import AGENTS, MAKERS, ROOM_FOR_ONE, leaves_nothing, serve, together, two_turns
from tests.support.models import figures, rebuilt
from tests.support.server import sql
from tests.support.waiting import all_events, eventually

slow = pytest.mark.slow
SCOPES = ["admin", "read", "write"]


@pytest.fixture
def provider():
    with BatchProvider(two_turns) as provider:
        yield provider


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


async def test_users_and_tenants_share_no_batch_and_a_deletion_leaves_nothing(new_db, provider, monkeypatch):
    settings, provider.holds = provider.settings(), True
    settings["providers"]["chat-api"]["api_key"] = "${secret:KEY}"
    together(monkeypatch, 3)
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
async def test_replicas_share_batches_and_take_each_others_over(postgres, provider, monkeypatch):
    provider.holds, db = True, postgres.new_database()
    together(monkeypatch, 3)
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
