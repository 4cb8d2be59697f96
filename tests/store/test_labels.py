"""Labels that a run's code gives it midway."""

import asyncio
from contextlib import aclosing

import runtree
from runtree import agent
from tests.store.test_bulk import ids
from tests.store.test_deleting_users import prune, rebuild
from tests.support.waiting import events_until


@agent
async def child(ctx, prompt):
    ctx.label(own="yes")
    return dict(ctx.labels)


@agent
async def billed(ctx, prompt):
    ctx.report_usage(cost_micros=1)
    ctx.label(customer=(await ctx.receive()).text)
    ctx.report_usage(cost_micros=10)
    if ctx.labels["customer"] != "last":
        await ctx.continue_as_new()


@agent
async def failing(ctx, prompt):
    ctx.label(stage="late")
    await ctx.spawn(child)
    raise ValueError


def embed(db):
    return runtree.embed(child, billed, failing, db=db, drain_seconds=0)


async def by_customer(client):
    return {
        row.label_value: row.usage.cost_micros for row in (await client.usage("label", label="customer")).rows
    }


async def test_usage_counts_under_a_label_from_then_on_through_segments_prunes_and_rebuilds(new_db):
    async with embed(db := new_db()) as client:
        run = await client.start(billed, idempotency_ttl=0.001)
        await run.send("acme")
        await run.send("zeta")
        await events_until(run, "usage_reported", 5)

        async def stays(wanted):
            assert await by_customer(client) == wanted
            await asyncio.to_thread(prune, db)
            await asyncio.to_thread(rebuild, db)
            assert await by_customer(client) == wanted

        await stays(spent := {"": 1, "acme": 11, "zeta": 11})
        assert [await ids(client, labels={"customer": name}) for name in ("acme", "zeta")] == [
            [],
            [run.run_id],
        ]
        await run.send("last")
        await run.result()
        await stays(spent | {"last": 10})
        assert await ids(client) == []


async def test_a_watch_gains_a_run_with_its_label_and_drops_it_when_that_changes(new_db):
    async with embed(new_db()) as client:
        run = await client.start(billed)
        async with aclosing(client.watch_runs(labels={"customer": "acme"})) as news:
            await run.send("acme")
            assert [each.run_id for each in (await anext(news)).runs] == [run.run_id]
            await run.send("zeta")
            while not (changes := await anext(news)).removed_run_ids:
                pass
            assert (changes.removed_run_ids, changes.runs) == ([run.run_id], [])


async def test_a_retry_has_the_labels_also_on_a_child_that_it_reuses(sqlite):
    async with embed(sqlite) as client:
        retry = await (await client.handle((await client.run(failing)).run_id).fork()).result()
        reused = (await client.handle(f"{retry.run_id}.1").get()).run
        assert (reused.reused, dict(reused.labels)) == (True, {"stage": "late", "own": "yes"})
        assert len(await ids(client, labels={"stage": "late"})) == 4
