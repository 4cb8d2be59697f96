"""Searches, what their index costs, and bulk jobs. BENCH_SCALE=0.1 makes the stores a tenth as large."""

import asyncio
import os
import statistics
import sys
import tempfile
import time
from contextlib import aclosing, closing
from dataclasses import astuple
from functools import partial
from itertools import count

import psutil

from benchmarks.agents.workload import CHILDREN
from benchmarks.database import cpu_seconds
from benchmarks.growth import FLAT, LINEAR, completed, served
from benchmarks.harness import Row, alternate, expect, median_ms, repeated, seconds
from benchmarks.systems import TREES_AT_ONCE, parent_on, tree
from runtree.v1.event_pb2 import RunEvent
from runtree_service.store.log import Log
from runtree_service.store.mapper import Entry
from runtree_service.store.migrations import open_database
from tests.support.postgres import Postgres
from tests.support.server import sql
from tests.support.waiting import eventually

SCALE = float(os.environ.get("BENCH_SCALE", "1"))
SERVER = (
    "from runtree_service.engine.reading import search_index; {}; "
    "from runtree_service.cli.main import main; main()"
)


def copy_tree(db, tree_id, times):
    """Appends a real tree of one run again and again, each time under another id and with its own number."""
    with closing(open_database(db)) as database, database.patience():
        log = Log(database)
        events = [entry.message.SerializeToString() for entry in log.read(tree_id)]
        for start in range(0, times, 1000):
            rows = []
            for n in range(start, min(start + 1000, times)):
                new_id = f"{tree_id[:11]}{n:013x}"
                for stored in events:
                    stored = stored.replace(tree_id.encode(), new_id.encode())
                    event = RunEvent.FromString(stored.replace(b"A-ORIGIN", b"A-%06d" % n))
                    rows.append(astuple(log.mapper.to_stored_event(Entry(new_id, event.sequence, event))))
            with database.transaction("log") as tx:
                tx.insert("events", "originator_id, originator_version, topic, state", rows)


async def searches(new_db, name, database_processes=tuple):
    async def filled(it, db, runs):
        original = await completed(it.client, "child", "Please refund order A-ORIGIN")
        await asyncio.to_thread(copy_tree, db, original, runs - 1)

        async def find():
            expect([run.run_id async for run in it.client.list_runs(text="origin")], [original])

        print(name, runs, "first search, in seconds:", round(await seconds(find()), 1))
        return find

    sizes = int(10_000 * SCALE), int(100_000 * SCALE)
    async with served(small_db := new_db()) as few, served(large_db := new_db()) as many:
        finds = await asyncio.gather(filled(few, small_db, sizes[0]), filled(many, large_db, sizes[1]))
        stores = list(zip((few, many), finds, strict=True))
        turns = [[await it.cpu_ms(find, 10, database_processes()) for it, find in stores] for _ in range(9)]
    small, large = (statistics.median(taken) for taken in zip(*turns, strict=True))
    workload = f"A search for a rare word among {sizes[1]:,} runs on {name}: CPU"
    return Row(workload, "ms", large, small, f"{sizes[0]:,} runs", at_most=FLAT)


async def search(postgres):
    def backends():
        postmaster = psutil.Process(int((postgres.folder / "data/postmaster.pid").read_text().split()[0]))
        return [child for child in postmaster.children() if "127.0.0.1" in child.cmdline()[0]]

    with tempfile.TemporaryDirectory() as folder:
        yield await searches((f"sqlite:///{folder}/{n}.db" for n in count()).__next__, "SQLite")
    yield await searches(postgres.new_database, "PostgreSQL", backends)


async def indexing(postgres):
    trees = int(1200 * SCALE)  # Long enough for the index to be written meanwhile.

    async def cpu_ms(cluster, change, in_step):
        program = (sys.executable, "-c", SERVER.format(change), "serve")
        async with served(cluster.new_database(), program=program) as it:

            def used():
                return (
                    (sum(it.process.cpu_times()[:2]) + cpu_seconds(cluster)) * 1000 / trees / (CHILDREN + 1)
                )

            await in_step.wait()
            before = used()
            await repeated(partial(tree, partial(parent_on, it.client)), TREES_AT_ONCE, trees)
            await it.client.usage()  # The other read models catch up.
            paced = used() - before
            await in_step.wait()
            before = used()
            expect([run async for run in it.client.list_runs(text="absent")], [])
            return paced, paced + used() - before

    async def side_by_side():
        """At the same time, since a machine's speed drifts by more than the index costs."""
        in_step = asyncio.Barrier(2)
        (on, _), (off, whole) = await asyncio.gather(
            cpu_ms(postgres, "pass", in_step), cpu_ms(other, "search_index.GATHER_SECONDS = 1e9", in_step)
        )
        return {"on": on, "off": off, "whole": whole}

    with Postgres() as other:
        found = (await alternate(both=side_by_side))["both"]
    off = found["off"]
    yield Row("A run of the fan-out, with the index: CPU", "ms", found["on"], off, "without", at_most=1.05)
    yield Row("The same, once the index has caught up", "ms", found["whole"], off, "without")


async def bulk_jobs(db, trees):
    """For each job: its seconds, the server's peak memory, and another caller's latency during and before."""
    async with served(db, rest_after_seconds=1) as it:
        client = it.client

        async def now_and_then():
            await asyncio.sleep(0.05)
            return await seconds(completed(client, "child", "x")) * 1000

        async def measured(start, agent, expected):
            await client.usage()  # The read models catch up.
            calm = [await now_and_then() for _ in range(30)]
            began, busy, peak = time.perf_counter(), [], 0
            job = asyncio.create_task((await start(agent=agent)).result())
            while not job.done():
                busy.append(await now_and_then())
                peak = max(peak, it.megabytes)
            expect(job.result().structured["trees"], expected)
            return time.perf_counter() - began, peak, statistics.median(busy), statistics.median(calm)

        await median_ms(partial(completed, client, "child", "x"), 20)  # It warms up.
        failed = await client.run("fails_once", "the same for all")
        await asyncio.to_thread(copy_tree, db, failed.run_id, trees - 1)
        yield await measured(client.retry_runs, "fails_once", trees)
        yield await measured(client.delete_runs, "fails_once", 2 * trees)
        await repeated(partial(client.start, "eventful", "0"), 32, trees)
        await eventually(lambda: not sql(db, "SELECT 1 FROM trees WHERE wakes_at = 0 LIMIT 1"))
        yield await measured(client.cancel_runs, "eventful", trees)


async def compared(postgres, verbs):
    few, many = int(1000 * SCALE), int(10_000 * SCALE)
    figures = []
    for trees in (few, many):
        async with aclosing(bulk_jobs(postgres.new_database(), trees)) as jobs:
            figures.append([await anext(jobs) for _ in verbs])
    for verb, small, large in zip(verbs, *figures, strict=True):
        yield Row(f"A bulk {verb} of {many:,} trees", "s", large[0], small[0], f"{few:,}", at_most=LINEAR)
        yield Row("The same: peak memory", "MB", large[1], small[1], f"{few:,}", at_most=FLAT)
        yield Row("A one-step run meanwhile", "ms", large[2], large[3], "before", at_most=2)


def bulk(postgres):
    return compared(postgres, ["retry"])


def bulk_all(postgres):
    return compared(postgres, ["retry", "delete", "cancel"])
