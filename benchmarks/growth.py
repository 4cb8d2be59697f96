"""Costs that must not grow faster than the work: each at one size, and at ten times that size."""

import asyncio
import statistics
import tempfile
import time
from contextlib import asynccontextmanager
from functools import partial
from itertools import count
from pathlib import Path

import grpc
import psutil

from benchmarks.agents.workload import CHILDREN
from benchmarks.harness import Row, expect, repeated, server
from benchmarks.systems import TREES_AT_ONCE
from runtree.v1 import run_service_pb2 as rpc
from runtree.v1.run_service_pb2_grpc import RunServiceStub
from runtree.v1.schedule_service_pb2 import CreateScheduleRequest
from runtree.v1.schedule_service_pb2_grpc import ScheduleServiceStub
from tests.support.server import RUNTREE, environment, sql

FLAT, LINEAR = 1.5, 15
IDLE_SECONDS = 6


class Served:
    """A server, the ways to call it, and what its process has used."""

    def __init__(self, running, client, channel):
        self.client, self.channel, self.stub = client, channel, RunServiceStub(channel)
        self.process = psutil.Process(running.process.pid)

    @property
    def megabytes(self):
        return self.process.memory_info().rss / 1e6

    async def cpu_ms(self, call, times, beside=()):
        """For each call, in the server and in the processes `beside` it."""
        # Linux's clock of a process's CPU. psutil's figure moves in steps of 10 ms.
        clocks = [~process.pid << 3 | 2 for process in (self.process, *beside)]
        before = sum(map(time.clock_gettime, clocks))
        await repeated(call, 1, times)
        return (sum(map(time.clock_gettime, clocks)) - before) * 1000 / times


@asynccontextmanager
async def served(db, **settings):
    with server(db, **settings) as running:
        async with running.client() as client, grpc.aio.insecure_channel(running.address) as channel:
            yield Served(running, client, channel)


async def completed(client, agent, prompt="", **options):
    result = await client.run(agent, prompt, **options)
    expect(result.error, None)
    return result.run_id


async def snapshots(new_db):
    async def written(rounds):
        async with served(db := new_db()) as it:
            before, file = it.process.io_counters().write_chars, Path(db.removeprefix("sqlite:///"))
            await completed(it.client, "chatty", str(rounds))
            await asyncio.sleep(1)  # A snapshot is written in the background.
            by_server, size = it.process.io_counters().write_chars - before, file.stat().st_size
            sql(db, "PRAGMA wal_checkpoint")  # Or a small store would not yet have paid for its second copy.
            return (by_server + file.stat().st_size - size) / 1e6

    small, large = await written(2), await written(20)
    yield Row("20 rounds of streaming: bytes written", "MB", large, small, "2 rounds", at_most=LINEAR)


async def finished_reads(new_db):
    async def cpu_ms(steps):
        async with served(new_db()) as it:
            tiny = it.client.handle(await completed(it.client, "bulky", f"{steps} 400000") + ".6")
            await asyncio.sleep(0.5)
            expect((await tiny.get()).result.final_text, "x")
            return await it.cpu_ms(tiny.get, 300)

    small, large = await cpu_ms(2), await cpu_ms(20)
    yield Row("GetRun in a finished tree of 40 MB: CPU", "ms", large, small, "4 MB", at_most=FLAT)


async def finished_memory(new_db):
    async with served(new_db()) as it:

        async def after(trees):
            await repeated(partial(completed, it.client, "bulky", "4 500000"), 1, trees)
            await asyncio.sleep(IDLE_SECONDS)
            return it.megabytes

        small, large = await after(2), await after(18)
    yield Row("After 20 trees of 10 MB: memory", "MB", large, small, "2 trees", at_most=FLAT)


async def stalled_watchers(new_db):
    async def megabytes(steps):
        async with served(db := new_db()) as it:
            run_id = await completed(it.client, "bulky", f"{steps} 4000")
            await asyncio.sleep(0.5)
        async with served(db) as it:
            request = rpc.WatchRunRequest(run_id=run_id, include_descendants=True)
            calls = [it.stub.WatchRun(request) for _ in range(20)]
            for call in calls:
                expect((await call.read()).event.sequence, 1)
            await asyncio.sleep(2)
            return it.megabytes

    small, large = await megabytes(100), await megabytes(1000)
    yield Row("20 stalled watchers of a 20 MB tree: memory", "MB", large, small, "2 MB", at_most=FLAT)


async def idle_watches(new_db):
    async with served(new_db()) as it:
        calls = []

        async def one_run():
            await asyncio.gather(completed(it.client, "child", "x"), asyncio.sleep(1 / 3))

        async def cpu_ms(streams):
            while len(calls) < streams:
                which = rpc.RunFilter(labels={"nobody": str(len(calls))})
                calls.append(it.stub.WatchRuns(rpc.WatchRunsRequest(filter=which)))
                await calls[-1].initial_metadata()
            await one_run()
            return await it.cpu_ms(one_run, 12)

        small, large = await cpu_ms(50), await cpu_ms(500)
        expect(any(call.done() for call in calls), False)
    yield Row("A run beside 500 idle WatchRuns: CPU", "ms", large, small, "50", at_most=FLAT)


async def listings(it, runs):
    """Fills the store, and gives a call for each filter. The rare run is oldest, so a scan finds it last."""
    rare = await completed(it.client, "spender", "0", labels={"rare": "yes"})
    tree = partial(completed, it.client, "parent", "x", labels={"common": "yes"})
    await repeated(tree, TREES_AT_ONCE, runs // (CHILDREN + 1))
    filters = {
        "rare label": {"labels": {"rare": "yes"}},
        "rare label among roots": {"labels": {"rare": "yes"}, "roots_only": True},
        "common label": {"labels": {"common": "yes"}},
        "common label, rare agent": {"labels": {"common": "yes"}, "agent": "spender"},
        "rare agent": {"agent": "spender"},
        "rare user": {"user": "nobody"},
        "rare statuses": {"statuses": ["RUN_STATUS_FAILED", "RUN_STATUS_PAUSED"]},
        "mixed statuses": {"statuses": ["RUN_STATUS_FAILED", "RUN_STATUS_COMPLETED"]},
        "id prefix": {"run_id_prefix": rare[:-2]},
        "forks": {"forked_from": rare},
        "conversations": {"has_conversation": True},
        "questions": {"has_questions": True},
        "spending": {"usage": {"agent": "spender"}},
        "spawned before": {"spawned_before": (await it.client.handle(rare).get()).run.end_time},
        "spawned after": {"spawned_after": {"seconds": int(time.time()) + 3600}},
    }
    requests = {label: rpc.ListRunsRequest(filter=which, page_size=10) for label, which in filters.items()}
    return {label: partial(it.stub.ListRuns, request) for label, request in requests.items()}


async def lists(new_db, name, database_processes=tuple):
    """The filter that grows most stands for all. The stores take turns, so that noise falls on both."""
    async with served(new_db()) as few, served(new_db()) as many:
        stores, found = [(few, await listings(few, 1000)), (many, await listings(many, 10_000))], {}
        for label in stores[0][1]:
            beside = database_processes()
            turns = [[await it.cpu_ms(calls[label], 8, beside) for it, calls in stores] for _ in range(7)]
            found[label] = [statistics.median(taken) for taken in zip(*turns, strict=True)]
            print(name, label, [round(ms, 2) for ms in found[label]])
    small, large = max(found.values(), key=lambda pair: pair[1] / pair[0])
    workload = f"ListRuns among 10,000 runs on {name}, worst of {len(found)} filters: CPU"
    yield Row(workload, "ms", large, small, "1,000 runs", at_most=FLAT)


async def rebuild(new_db):
    db = new_db()

    async def peak(more_runs):
        async with served(db) as it:
            await repeated(partial(completed, it.client, "wordy"), 4, more_runs)
        command = psutil.Popen([RUNTREE, "projections", "rebuild", "--db", db], env=environment(), stdout=2)
        most = 0
        while command.poll() is None:
            most = max(most, command.memory_info().rss)
            await asyncio.sleep(0.002)
        expect(command.returncode, 0)
        return most / 1e6

    small, large = await peak(20), await peak(180)
    yield Row("Rebuilding from 200 answers of 0.5 MB: peak memory", "MB", large, small, "20", at_most=FLAT)


async def schedules(new_db):
    async with served(new_db(), max_tenant_schedules=3000) as it:
        stub, numbers = ScheduleServiceStub(it.channel), count()

        def create():
            schedule = {"name": f"s{next(numbers)}", "cron": "0 0 1 1 *", "spec": {"agent": "child"}}
            return stub.CreateSchedule(CreateScheduleRequest(schedule=schedule))

        small = await it.cpu_ms(create, 200)
        await repeated(create, 1, 1600)
        large = await it.cpu_ms(create, 200)
    yield Row("Creating a tenant's 2,000th schedule: CPU", "ms", large, small, "the first 200", at_most=FLAT)


async def growth(postgres):
    def backends():
        postmaster = psutil.Process(int((postgres.folder / "data/postmaster.pid").read_text().split()[0]))
        return [child for child in postmaster.children() if "127.0.0.1" in child.cmdline()[0]]

    with tempfile.TemporaryDirectory() as folder:
        new_db = (f"sqlite:///{folder}/{n}.db" for n in count()).__next__
        for rows in (
            snapshots(new_db),
            finished_reads(new_db),
            finished_memory(new_db),
            stalled_watchers(new_db),
            idle_watches(new_db),
            lists(new_db, "SQLite"),
            lists(postgres.new_database, "PostgreSQL", backends),
            rebuild(new_db),
            schedules(new_db),
        ):
            async for row in rows:
                yield row
