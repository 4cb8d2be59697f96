"""kill -9, and what a restart makes of the log."""

import asyncio
from collections import Counter

import pytest

from runtree import Spec, Status
from tests.support.server import sql
from tests.support.waiting import all_events, events_until, eventually, of_kind, status

pytestmark = pytest.mark.slow


async def test_a_tree_killed_midway_finishes_with_nothing_repeated_or_lost(serve, new_db, effects):
    server = serve(new_db())
    async with server.client() as client:
        run = await client.start("team", "abc", params=effects.params, idempotency_key="k")
        watcher = asyncio.create_task(all_events(run))
        await eventually(lambda: len(effects.waiting()) == 3)
        acknowledged = await events_until(run, "awaiting")
        server.restart()
        await eventually(lambda: len(effects.waiting()) == 6)
        effects.open()
        result = await client.run("team", "abc", params=effects.params, idempotency_key="k")
        events = await all_events(run)
        assert await watcher == events
    assert (result.run_id, result.final_text) == (run.run_id, "first, after a, after b, after c")
    assert events[: len(acknowledged)] == acknowledged
    # Only the steps in flight ran again, each under the key that it had before.
    assert {line: count for line, count in Counter(effects.seen()).items() if count > 1} == dict.fromkeys(
        effects.waiting(), 2
    )
    assert len(set(effects.waiting())) == 3
    assert result.total_usage.input_tokens == 30
    assert sorted(e.output_delta.text for e in of_kind(events, "output_delta")) == ["<a>", "<b>", "<c>"]
    assert len(of_kind(events, "state_changed")) == 3


async def test_every_start_that_was_acknowledged_survives_a_kill_under_load(serve, new_db):
    server = serve(new_db())
    acknowledged = []

    async def keep_starting(client):
        while len(acknowledged) < 200:
            acknowledged.append(await client.start("nest", "1"))

    async with server.client() as client:
        load = asyncio.gather(*(keep_starting(client) for _ in range(16)))
        await eventually(lambda: len(acknowledged) > 50)
        server.restart()
        await load
        assert {(await run.result()).final_text for run in acknowledged} == {"bottom"}
        stored = [run.run_id async for run in client.list_runs(roots_only=True)]
    assert sorted(stored) == sorted(run.run_id for run in acknowledged)


async def test_pauses_sleeps_and_wall_limits_hold_through_downtime(serve, new_db, effects):
    server = serve(new_db())
    async with server.client() as client:
        paused = await client.start("gated", "p", params=effects.params)
        await eventually(effects.waiting)
        await paused.pause()
        asleep = await client.start("sleeper", "1")
        late = await client.start("sleeper", max_wall_seconds=1)
        await events_until(late, "sleeping")
        server.restart()
        assert (await asleep.result()).final_text == "rested"
        assert len(of_kind(await all_events(asleep), "sleeping")) == 1
        result = await late.result()
        assert (result.status, result.final_text) == (Status.TIMED_OUT, "so far")
        assert (await status(paused), len(effects.waiting())) == (Status.PAUSED, 1)
        effects.open()
        await paused.resume()
        assert (await paused.result()).final_text == "after p"


async def test_a_parent_driven_from_outside_collects_after_a_crash(serve, new_db, effects):
    server = serve(new_db())
    async with server.client() as client:
        run = await client.start("external")
        spawn = asyncio.create_task(run.spawn([Spec("gated", "a", params=effects.params)]))
        await eventually(effects.waiting)
        server.restart()
        effects.open()
        assert [child.result.final_text for child in (await spawn).children] == ["after a"]
        assert len((await run.get(include_descendants=True)).descendants) == 1


async def test_a_run_whose_agent_is_missing_waits_for_it_and_can_be_cancelled(serve, sqlite, effects):
    server = serve(sqlite)
    async with server.client() as client:
        kept = await client.start("gated", "kept", params=effects.params)
        dropped = await client.start("sleeper")
        agents = server.env.pop("RUNTREE_AGENTS")
        server.restart()
        assert (await dropped.cancel()).status == Status.CANCELLED
        effects.open()
        server.env["RUNTREE_AGENTS"] = agents
        server.restart()
        assert (await kept.result()).final_text == "after kept"


async def test_a_tree_resumes_from_a_snapshot_without_reading_its_deltas(serve, new_db):
    server = serve(new_db())
    async with server.client() as client:
        run = await client.start("talker", "1500", params={"unmerged": True, "then_sleep": 3600})
        events = await events_until(run, "sleeping")
        [(version,)] = await eventually(lambda: sql(server.db, "SELECT originator_version FROM snapshots"))
        assert len(of_kind(events, "output_delta")) == 1500
        assert (await run.get(as_of_sequence=500)).sequence == 500
        server.kill()
        sql(
            server.db,
            f"DELETE FROM events WHERE topic = 'run.output_delta' AND originator_version < {version}",
        )
        server.start()
        assert (await run.cancel()).final_text == "".join(f"{n} " for n in range(1500))
