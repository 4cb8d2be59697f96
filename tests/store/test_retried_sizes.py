"""What a retry counts, stores and reads, and what a prune leaves for it."""

import asyncio
import sys
from collections import Counter

import pytest

from benchmarks.agents import retried
from runtree import InvalidRequest, NotFound, agent
from runtree_service.domain.forks import chain
from runtree_service.store import originals, prune
from runtree_service.store.log import Log
from runtree_service.store.migrations import open_database
from tests.support.in_process import rests, serve
from tests.support.server import sql
from tests.support.waiting import all_events, of_kind

pytestmark = pytest.mark.slow

DONE, BROKEN = [], set()
NEVER = 2**62


@pytest.fixture(autouse=True)
def _from_scratch():
    DONE.clear()
    BROKEN.clear()


def work(name, size=0):
    if name in BROKEN:
        raise ConnectionError(f"{name} is away")
    DONE.append(name)
    return str(name).ljust(size, "x")


def stored_bytes(db):
    return sql(db, "SELECT coalesce(sum(length(state)), 0) FROM events WHERE topic <> 'tree.pruned'")[0][0]


def pruned(db, dry_run=False):
    """Of the trees that have ended, however lately."""
    store = open_database(db)
    try:
        return prune.Pruner(Log(store), NEVER, dry_run).trees(NEVER, NEVER)
    finally:
        store.close()


@agent
async def stepper(ctx, steps):
    for n in range(int(steps)):
        await ctx.step("work", work, n)


@agent
async def echo(ctx, prompt):
    return prompt + await ctx.step("work", work, prompt[:5], 20_000)


@agent
async def bulky(ctx, prompt):
    """Has a large value of each kind, and gives their lengths."""
    message = await ctx.receive()
    ctx.state["kept"] = "s" * 20_000
    values = [await ctx.step("work", work, n, 20_000) for n in range(5)]
    children = await ctx.spawn_many(echo, [letter * 20_000 for letter in "ab"])
    await ctx.step("last", work, "last")
    if prompt:
        await ctx.receive()
    return [len(text) for text in (message.text, *values, *(child.final_text for child in children))]


LENGTHS = [20_000] * 6 + [40_000] * 2


async def failed_bulky(client, prompt=""):
    BROKEN.add("last")
    run = await client.start(bulky, prompt)
    await run.send("m" * 20_000)
    assert (await run.result()).status == "failed"
    return run


@pytest.mark.parametrize("fails_at", [0, 30, 59])
async def test_what_fits_the_limits_in_one_go_fits_when_it_is_retried(sqlite, fails_at):
    async with serve(sqlite, stepper) as client:
        events = await all_events(await client.start(stepper, "60"))
    size = sum(event.ByteSize() for event in events)
    BROKEN.add(fails_at)
    # The slack is for a step that happens to be slow, and so is put on record.
    async with serve(sqlite, stepper, max_tree_events=len(events) + 5, max_tree_bytes=size + 1000) as client:
        await (run := await client.start(stepper, "60")).result()
        assert "is away" in str((await (await run.fork()).result()).error)
        BROKEN.clear()
        assert (await (await run.fork()).result()).error is None


async def test_retries_cannot_take_a_tree_past_its_limit_for_ever(sqlite):
    async with serve(sqlite, stepper, max_tree_events=20) as client:
        await (run := await client.start(stepper, "1000")).result()
        for _ in range(6):
            assert (await (await run.fork()).result()).error.reason == "EVENT_LIMIT"
    assert len(DONE) == len(set(DONE)) <= 40


async def test_messages_that_were_read_in_time_do_not_fill_a_retrys_mailbox(sqlite):
    async with serve(sqlite, retried.many) as client:
        run_id = (await retried.failed_tree(client, "messages", 10)).run_id
    async with serve(sqlite, retried.many, max_unread_messages=2) as client:
        assert (await (await client.handle(run_id).fork()).result()).error is None


@pytest.mark.parametrize("shape", ["children", "steps", "branches", "messages", "questions", "reports"])
async def test_the_work_of_a_retry_grows_as_its_original_does(sqlite, shape):
    async def lines_run(count):
        def trace(frame, event, _):
            if any(part in frame.f_code.co_filename for part in ("/forks/", "/mailbox.py", "/replay/")):
                lines[frame.f_code] += 1
                return trace
            return None

        run, lines = await retried.failed_tree(client, shape, count), Counter()
        sys.settrace(trace)
        try:
            assert (await (await run.fork()).result()).error is None
        finally:
            sys.settrace(None)
        return lines

    async with serve(sqlite, retried.many, retried.leaf) as client:
        few, many = await lines_run(6), await lines_run(60)
    assert many and [code.co_qualname for code in many if many[code] > 20 * max(few[code], 30)] == []


async def test_a_chain_of_retries_stores_each_large_value_once_and_shows_it_whole(new_db):
    async with serve(db := new_db(), bulky, echo, max_batch_bytes=400_000) as client:
        run = await failed_bulky(client)
        first = stored_bytes(db)
        for _ in range(9):
            assert (await (await run.fork()).result()).status == "failed"
        BROKEN.clear()
        retry = await run.fork()
        assert (await retry.result()).value == LENGTHS
        assert stored_bytes(db) < 1.5 * first and len(DONE) == len(set(DONE))
    async with serve(db, bulky, echo) as client:
        events = await all_events(retry := client.handle(retry.run_id), include_descendants=True)
        assert [len(e.step_finished.value) for e in of_kind(events, "step_finished")][:7] == [20_002] * 7
        assert not any(event.HasField("borrowed") for event in events)
        for _ in range(2):  # From a fold, and then from the row that this has written.
            child = await client.handle(f"{retry.run_id}.2").get()
            assert (child.spec.prompt, len(child.result.final_text)) == ("b" * 20_000, 40_000)
        assert [each.title async for each in client.list_runs(parent_run_id=retry.run_id)] == [
            "b" * 80,
            "a" * 80,
        ]
        fork = await retry.fork(at_sequence=len(events))
        assert (await fork.result()).value == LENGTHS and len(DONE) == len(set(DONE))


async def test_a_page_of_a_retrys_events_is_bounded_by_their_whole_size(sqlite):
    async with serve(sqlite, bulky, echo) as client:
        await (retry := await (await failed_bulky(client)).fork()).result()
    log = Log(store := open_database(sqlite))
    page = log.page(retry.run_id, 0, 1000, 70_000)
    store.close()
    assert 60_000 < sum(entry.message.ByteSize() for entry in page) < 70_000


async def test_an_effect_of_any_retry_is_kept_however_many_fail_earlier_after_it(sqlite, monkeypatch):
    monkeypatch.setattr(chain, "LATEST", 2)
    async with serve(sqlite, stepper) as client:
        BROKEN.add(1)
        await (run := await client.start(stepper, "4")).result()
        BROKEN.remove(1)
        BROKEN.add(3)
        await (await run.fork()).result()

    @agent(name="stepper")
    async def badly_deployed(ctx, steps):
        raise NameError

    async with serve(sqlite, badly_deployed) as client:
        for _ in range(8):
            await (await client.handle(run.run_id).fork()).result()
    BROKEN.clear()
    async with serve(sqlite, stepper) as client:
        [spawned] = of_kind(await all_events(await client.handle(run.run_id).fork()), "spawned")
    assert DONE == [0, 1, 2, 3]
    assert len(spawned.spawned.original_run_ids) == 4  # The latest two, the one that got on, and the first.


async def test_a_tree_over_the_limit_is_refused_unread(new_db, monkeypatch):
    async with serve(db := new_db(), bulky, echo) as client:
        run = await failed_bulky(client)
    async with serve(db, bulky, echo, max_batch_bytes=100_000) as client:
        monkeypatch.delattr(Log, "tree")
        monkeypatch.delattr(originals, "for_new_fork")
        for options in ({}, {"at_sequence": 20}):
            with pytest.raises(InvalidRequest, match=r"takes up to 100,000 \(max_batch_bytes\)"):
                await client.handle(run.run_id).fork(**options)


async def test_a_prune_keeps_originals_while_a_retry_needs_them_and_then_takes_all(new_db, monkeypatch):
    monkeypatch.setattr(prune, "TREES_PER_BATCH", 2)
    async with serve(db := new_db(), bulky, echo) as client:
        run = await failed_bulky(client, "then wait")
        for _ in range(3):
            await (await run.fork()).result()
        BROKEN.clear()
        await rests(db, retry := await run.fork())
        assert await asyncio.to_thread(pruned, db) == 0
        await retry.send("go on")
        assert (await retry.result()).value == LENGTHS
    assert (pruned(db, dry_run=True), pruned(db), stored_bytes(db)) == (5, 5, 0)


async def test_a_retry_is_refused_if_a_prune_takes_its_original_before_it_is_committed(new_db, monkeypatch):
    def read_then_prune(*args, read=originals.for_new_fork):
        found = read(*args)
        assert pruned(db) == 1
        return found

    async with serve(db := new_db(), bulky, echo) as client:
        run = await failed_bulky(client)
        monkeypatch.setattr(originals, "for_new_fork", read_then_prune)
        with pytest.raises(NotFound):
            await run.fork()
    assert stored_bytes(db) == 0


async def test_a_prune_leaves_a_tree_that_is_retried_just_before_it_would_go(new_db, monkeypatch):
    def retry_first(log, tree_ids, spent_by=prune.spent_by):
        retries.append(asyncio.run_coroutine_threadsafe(run.fork(), loop).result())
        return spent_by(log, tree_ids)

    retries, loop = [], asyncio.get_running_loop()
    async with serve(db := new_db(), bulky, echo) as client:
        run = await failed_bulky(client, "then wait")
        BROKEN.clear()
        monkeypatch.setattr(prune, "spent_by", retry_first)
        assert await asyncio.to_thread(pruned, db) == 0
        await rests(db, retries[0])
        await retries[0].send("go on")
        assert (await retries[0].result()).value == LENGTHS
