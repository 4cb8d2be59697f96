"""What large values cost those who do not read them."""

import asyncio
from contextlib import aclosing

from benchmarks.growth import FLAT, served
from benchmarks.harness import Row, alternate, expect
from tests.support.server import sql
from tests.support.waiting import events_until, eventually

SMALL, LARGE = 64_000, 20_000_000
WAKES = 10


async def costs(postgres, size, where):
    """The server's CPU, in a tree that rests after ten steps."""
    async with served(db := postgres.new_database(), rest_after_seconds=0.002) as it:
        run = await it.client.start("hoarder", params={"size": size, "where": where})
        last = (await events_until(run, "receiving"))[-1].sequence

        async def rests():
            return await asyncio.to_thread(sql, db, "SELECT 1 FROM trees WHERE wakes_at > 0")

        async def watch():
            async with aclosing(run.events(include_descendants=True)) as events:
                async for event in events:
                    if event.sequence == last:
                        return

        async def wake():
            await run.send()
            await eventually(rests)

        await eventually(rests)
        figures = {"watch": await it.cpu_ms(watch, 30), "get": await it.cpu_ms(run.get, 100)}
        figures["wake"] = await it.cpu_ms(wake, WAKES)
        await run.send("over")
        expect((await run.result()).value, WAKES)
        return figures


async def values(postgres):
    found = await alternate(
        small=lambda: costs(postgres, SMALL, "children"), large=lambda: costs(postgres, LARGE, "children")
    )
    for name, what in (("watch", "A watcher"), ("get", "GetRun"), ("wake", "A wake")):
        workload = f"{what}, in a tree whose children's steps return 20 MB each: CPU"
        yield Row(workload, "ms", found["large"][name], found["small"][name], "64 KB", at_most=FLAT)
    small, large = [(await costs(postgres, size, "root"))["wake"] for size in (SMALL, LARGE)]
    workload = "A wake that replays those ten steps: CPU"
    yield Row(workload, "ms", large, small, "64 KB", at_most=LARGE / SMALL)
