"""What it costs to read, or to command, a tree that is not in this replica's memory: in events folded."""

import asyncio
import gc
import threading
from contextlib import AsyncExitStack, aclosing

import pytest

from runtree import Spec, agent, testing
from runtree.errors import NotFound, RuntreeError
from runtree_service.domain.tree.tree import Tree
from runtree_service.engine.owning import idle_trees
from runtree_service.engine.reading import copies, feed
from runtree_service.store.log import Log
from tests.support.in_process import question_of, rests, serve
from tests.support.server import sql
from tests.support.waiting import all_events, eventually, kind

pytestmark = pytest.mark.slow

WAITERS = 30


@agent
async def ballast(ctx, prompt):
    for _ in range(0, copies.LARGE_BYTES, 60_000):  # A larger value would not stay in its event.
        await ctx.step("fill", lambda: "x" * 60_000)
    return "full"


@agent
async def listener(ctx, prompt):
    ctx.emit("listening")
    return (await ctx.receive()).text


@agent
async def asker(ctx, prompt):
    return await ctx.ask("Which?")


@agent
async def large(ctx, prompt):
    await ctx.spawn(ballast, "")
    await ctx.spawn(listener, "", mode="detach")
    return (await ctx.receive()).text


AGENTS = ballast, listener, asker, large


@pytest.fixture
def folded(monkeypatch):
    """Each event that is folded from the log, by anyone."""
    seen, fold = [], Tree.fold

    def counting(tree, events):
        events = list(events)
        seen.extend(events)
        return fold(tree, events)

    monkeypatch.setattr(Tree, "fold", counting)
    monkeypatch.setattr(idle_trees, "QUICK_WAKE_SECONDS", 10)
    return seen


@pytest.fixture
def waiting(monkeypatch):
    """Counts the readers that wait for news of any tree."""
    channels, init = [], feed.Channel.__init__
    monkeypatch.setattr(feed.Channel, "__init__", lambda it, *args: channels.append(it) or init(it, *args))
    return lambda: sum(channel.bell.waiting for channel in channels)


def in_memory(run):
    gc.collect()
    return sum(type(each) is Tree and each.id == run.run_id for each in gc.get_objects())


async def has_current_rows(db, run):
    head = f"SELECT max(originator_version) FROM events WHERE originator_id = '{run.run_id}'"
    query = f"SELECT 1 FROM run_rows WHERE run_id = '{run.run_id}' AND tree_version = ({head})"
    await eventually(lambda: asyncio.to_thread(sql, db, query))


async def resting_tree(client, db):
    run = await client.start(large, "")
    await rests(db, run)
    await has_current_rows(db, run)
    return run


async def test_a_resting_tree_is_read_and_awaited_without_a_fold_or_a_copy(new_db, folded, waiting):
    async with serve(db := new_db(), *AGENTS) as client:
        run = await client.start(large, "")
        early = asyncio.create_task(run.result())  # It has seen the tree in memory.
        await rests(db, run)
        await has_current_rows(db, run)
        results = asyncio.gather(early, *(run.result() for _ in range(WAITERS)))
        watched = asyncio.create_task(all_events(run))
        await eventually(lambda: waiting() == WAITERS + 2)
        runs = [client.handle(run.run_id + path) for path in ("", ".1", ".2")]
        stored = [await each.get(include_descendants=True) for each in runs]
        assert folded == []
        await eventually(lambda: not in_memory(run))

        for each, found in zip(runs, stored, strict=True):
            from_log = await each.get(include_descendants=True, as_of_sequence=found.sequence)
            from_log.result.wall_ms = found.result.wall_ms
            assert found == from_log
        assert stored[2].result.final_text == "listening"

        await run.send("root")
        assert {result.final_text for result in await results} == {"root"}
        await rests(db, run)
        await has_current_rows(db, run)
        assert (await run.get()).result.final_text == "root" and not watched.done()
        late = asyncio.create_task(all_events(run))
        await eventually(lambda: waiting() == 2)
        await runs[2].send("child")
        assert await watched == await late == await all_events(run)
        assert [kind(event) for event in watched.result()[-2:]] == ["completed", "child_finished"]


async def test_readers_of_a_tree_whose_rows_are_gone_share_one_fold_which_writes_them(
    sqlite, folded, waiting
):
    async with serve(sqlite, *AGENTS) as client:
        run = await resting_tree(client, sqlite)
        await eventually(lambda: not in_memory(run))
        sql(sqlite, "DELETE FROM run_rows")
        found = await asyncio.gather(*(run.get() for _ in range(WAITERS)))
        assert len(folded) == found[0].sequence
        await has_current_rows(sqlite, run)
        await eventually(lambda: not in_memory(run))


async def test_watchers_that_are_behind_together_share_each_page(sqlite, folded, waiting, monkeypatch):
    async with serve(sqlite, *AGENTS) as client:
        run, page, read, all_here = await resting_tree(client, sqlite), Log.page, [], threading.Event()
        monkeypatch.setattr(feed, "WINDOW", 1)
        monkeypatch.setattr(feed, "PAGE", 4)
        monkeypatch.setattr(Log, "page", lambda *args: all_here.wait(30) and (read.append(1) or page(*args)))
        passes, arrived = feed.Channel.passes, []
        monkeypatch.setattr(feed.Channel, "passes", lambda *args: arrived.append(1) or passes(*args))
        watchers = [asyncio.create_task(all_events(run)) for _ in range(WAITERS)]
        await eventually(lambda: len(arrived) == WAITERS)
        all_here.set()
        await eventually(lambda: waiting() == WAITERS)
        assert len(read) < WAITERS  # Each would need several.
        await run.cancel(include_detached=True)
        assert len({len(events) for events in await asyncio.gather(*watchers)}) == 1


async def test_lists_go_on_while_many_large_trees_are_folded(sqlite, folded, monkeypatch):
    async with serve(sqlite, *AGENTS) as client:
        run, tree, folding, go_on = await resting_tree(client, sqlite), Log.tree, [], threading.Event()
        sequence = (await run.get()).sequence
        monkeypatch.setattr(Log, "tree", lambda *args: folding.append(1) or (go_on.wait(30) and tree(*args)))
        reads = asyncio.gather(*(run.get(as_of_sequence=sequence) for _ in range(8)))
        await eventually(lambda: len(folding) >= copies.LARGE_AT_ONCE)
        assert len([each async for each in client.list_runs()]) == 3
        assert len(folding) == copies.LARGE_AT_ONCE
        go_on.set()
        await reads


async def test_a_large_tree_that_has_ended_refuses_and_answers_without_a_fold(new_db, folded):
    async with serve(db := new_db(), *AGENTS) as client:
        run = await client.start("external")
        await run.spawn([Spec(ballast, "")])
        first = await run.send("hello", idempotency_key="k")
        ended = await run.finish("done")
        await has_current_rows(db, run)
        await eventually(lambda: not in_memory(run))
        folded.clear()
        for call in (lambda: run.send("late"), run.pause):
            with pytest.raises(RuntreeError, match="has already ended") as refused:
                await call()
            assert refused.value.reason == "RUN_ENDED"
        with pytest.raises(NotFound):
            await client.handle(f"{run.run_id}.9").send("late")
        await run.resume()
        assert (await run.cancel()).final_text == ended.final_text
        assert folded == []

        again = await run.send("hello", idempotency_key="k")
        assert (again.sequence, again.deduplicated) == (first.sequence, True)
        assert (await run.finish("done")).final_text == "done"
        assert len(folded) == (await run.get()).sequence

        sql(db, f"DELETE FROM events WHERE originator_id = '{run.run_id}' AND originator_version > 1")
        with pytest.raises(NotFound):  # As if a prune came just after the check of its caller.
            await client.handle(f"{run.run_id}.1").get()


@pytest.fixture
async def replicas(postgres):
    db = postgres.new_database()
    async with AsyncExitStack() as stack:
        yield [await stack.enter_async_context(testing.serve(*AGENTS, db=db)) for _ in range(2)]


async def test_no_command_folds_the_tree_on_a_replica_that_is_not_its_owner(replicas, folded):
    owner, other = replicas
    run = other.handle((await owner.start("external")).run_id)
    await run.spawn([Spec(ballast, ""), Spec(asker, ""), Spec(listener, "")], mode="poll")
    full, asking, listening = (f"{run.run_id}.{n}" for n in (1, 2, 3))
    await other.answer((await question_of(other, run)).question_id, "this")
    assert [(await owner.handle(each).result()).final_text for each in (full, asking)] == ["full", "this"]
    assert [result.final_text for result in await run.poll([full, asking])] == ["full", "this"]
    await run.send("hello")
    await run.pause()
    await run.resume()
    assert (await other.handle(listening).cancel()).status == "cancelled"
    assert (await run.finish("done")).final_text == "done"
    assert folded == []


async def test_waiters_on_another_replica_fold_each_event_once(replicas, folded, waiting):
    owner, other = replicas
    run = await owner.start("external")
    there = other.handle(run.run_id)
    results = asyncio.gather(*(there.result() for _ in range(WAITERS)))
    await eventually(lambda: waiting() == WAITERS)
    for _ in range(3):
        await run.spawn([Spec(ballast, "")])
        assert (await there.get()).sequence == (await run.get()).sequence
    async with aclosing(there.events()) as events:
        await anext(events)
    await run.finish("done")
    assert {result.final_text for result in await results} == {"done"}
    assert [event.sequence for event in folded] == list(range(1, len(folded) + 1))


async def test_copies_that_nobody_watches_make_room_and_all_go_once_unread(replicas, monkeypatch, waiting):
    owner, other = replicas
    monkeypatch.setattr(copies, "SPARE_BYTES", 1)
    monkeypatch.setattr(copies, "KEPT_SECONDS", 60)
    watched, old, new = [other.handle((await owner.start("external")).run_id) for _ in range(3)]
    result = asyncio.create_task(watched.result())
    await eventually(waiting)
    for run in (old, new):
        await run.get()
    await eventually(lambda: [in_memory(run) for run in (watched, old, new)] == [2, 1, 2])
    monkeypatch.setattr(copies, "KEPT_SECONDS", 0)
    await eventually(lambda: [in_memory(run) for run in (watched, new)] == [1, 1])
    await watched.finish("done")
    assert (await result).final_text == "done"
