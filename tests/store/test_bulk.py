"""Retrying and cancelling many trees, as jobs."""

import asyncio
from collections import Counter
from contextlib import AsyncExitStack, aclosing, closing
from itertools import count

import pytest

import runtree
from runtree import AccessDenied, InvalidRequest, LimitExceeded, Status, agent, testing
from runtree_service.engine.jobs import frame
from runtree_service.store import originals, resting_trees
from runtree_service.store.migrations import open_database
from tests.store.test_deleting import ADMIN, done
from tests.support import server
from tests.support.in_process import rests
from tests.support.waiting import all_events, events_until, eventually, kind


class Provider:
    def __init__(self):
        self.is_down, self.calls, self.open = True, Counter(), asyncio.Event()
        self.open.set()

    async def call(self, name):
        self.calls[name] += 1
        await self.open.wait()
        if self.is_down:
            raise ConnectionError("down")


@agent
async def caller(ctx, prompt):
    await ctx.step("call", ctx.deps.call, f"{ctx.user} {prompt}")


@agent
async def waiter(ctx, prompt):
    if prompt == "leave":
        await ctx.spawn(waiter, mode="detach")
    else:
        await ctx.receive()


@agent(limit="desk")
async def clerk(ctx, prompt):
    await ctx.receive()


def embed(db, deps=None, **settings):
    settings["limits"] = {"desk": {"concurrency": 1}}
    return runtree.embed(caller, waiter, clerk, db=db, deps=deps, drain_seconds=0, **settings)


async def ids(client, **filters):
    return sorted([run.run_id async for run in client.list_runs(**filters)])


async def outage(client, count):
    return [(await client.run(caller, str(n))).run_id for n in range(count)]


async def until_all_end(client):
    async def none_is_live():
        return not await ids(client, statuses=["queued", "running"])

    await eventually(none_is_live)


async def test_jobs_that_race_retry_each_tree_once_as_its_user_and_chase_no_retry(new_db, monkeypatch):
    monkeypatch.setattr(frame, "PAGE", 2)
    async with embed(new_db(), provider := Provider()) as client:
        admin, ann = client.as_user("t", "root", ADMIN), client.as_user("t", "ann")
        failed = [*await outage(ann, 3), *await outage(client.as_user("t", "bob"), 2)]
        await (await ann.start(waiter)).cancel()
        reason = (await admin.handle(failed[0]).get()).run.error_reason
        assert await ids(admin, error_reason=reason, retried=False) == failed
        assert await ids(admin, error_reason="OTHER") == await ids(admin, retried=True) == []
        would = await done(admin.retry_runs(error_reason=reason, dry_run=True))
        assert (sorted(would["run_ids"]), set(provider.calls.values())) == (failed, {1})
        assert (await done(ann.retry_runs(agent="caller", dry_run=True)))["trees"] == 3
        assert (await done(ann.retry_runs(agent="waiter", dry_run=True)))["trees"] == 0
        with pytest.raises(AccessDenied):
            await ann.retry_runs(user="bob")

        provider.open.clear()  # So that no retry has failed before the second job is asked for.
        jobs = await asyncio.gather(admin.retry_runs(agent="caller"), admin.retry_runs(*failed))
        provider.open.set()
        counts = [(await job.result()).structured for job in jobs]
        assert [sum(each[name] for each in counts) for name in ("trees", "already_retried")] == [5, 5]
        await until_all_end(admin)
        assert provider.calls == dict.fromkeys(["ann 0", "ann 1", "ann 2", "bob 0", "bob 1"], 2)
        assert await ids(admin, retried=True) == failed
        assert (await done(admin.retry_runs(*failed)))["already_retried"] == 5


@pytest.mark.parametrize(
    ("settings", "options"), [({"max_tenant_trees": 3}, {}), ({}, {"max_concurrency": 2})]
)
async def test_a_bulk_retry_waits_for_room_and_goes_on_after_a_restart(sqlite, settings, options):
    async with embed(sqlite, provider := Provider(), **settings) as client:
        await outage(client, 5)
        provider.is_down = False
        provider.open.clear()
        job = await client.retry_runs(agent="caller", **options)
        await eventually(lambda: provider.calls.total() == 7)
        await asyncio.sleep(0.3)  # Time in which it would start the rest.
        assert len(await ids(client, retried=True)) == 2
    provider.open.set()
    async with embed(sqlite, provider, **settings) as client:
        counts = (await client.handle(job.run_id).result()).structured
        await until_all_end(client)
        assert counts["not_retried"] == 0
        assert len(await ids(client, agent="caller", statuses=["completed"])) == 5


@pytest.mark.parametrize("small_bytes", [0, originals.SMALL_BYTES])
async def test_trees_and_their_retries_reuse_their_work_whether_read_together_or_alone(
    new_db, monkeypatch, small_bytes
):
    monkeypatch.setattr(originals, "SMALL_BYTES", small_bytes)
    provider, shop = Provider(), Provider()
    shop.is_down = False

    @agent
    async def buyer(ctx, prompt):
        await ctx.step("buy", shop.call, prompt)
        receipt = await ctx.step("receipt", str, prompt * 2000)
        await ctx.step("call", provider.call, prompt)
        return receipt

    async with runtree.embed(buyer, db=new_db()) as client:
        for name in "abc":
            await client.run(buyer, name)
        for retried in (0, 3):
            provider.is_down = not retried
            counts = await done(client.retry_runs(agent="buyer"))
            assert counts == {"trees": 3, "already_retried": retried, "not_retried": 0}
            await until_all_end(client)
        retries = await ids(client, agent="buyer", statuses=["completed"])
        answers = [(await client.handle(each).result()).final_text for each in retries]
        assert (sorted(answers), shop.calls) == ([name * 2000 for name in "abc"], Counter("abc"))


@pytest.mark.parametrize("options", [{"agent": "clerk"}, {"agent": "waiter", "conversation": "c"}])
async def test_a_bulk_cancel_lets_no_queued_run_or_later_turn_begin(sqlite, options):
    async with embed(sqlite, rest_after_seconds=0.05, lease_seconds=2) as client:
        first, *queued = [await client.start(**options) for _ in range(4)]
        await rests(sqlite, first)
        assert await done(client.cancel_runs(agent=options["agent"])) == {"trees": 4}
        for run in queued:
            assert "started" not in map(kind, await all_events(run))


async def test_one_user_leaves_the_last_of_a_tenants_trees_to_others_and_can_cancel_their_own(
    new_db, monkeypatch
):
    monkeypatch.setattr(resting_trees, "FEW_TREES", 2)
    async with embed(db := new_db(), max_tenant_trees=10, rest_after_seconds=0.05, lease_seconds=2) as client:
        for run in [await client.as_user("t", "ann").start(clerk) for _ in range(9)]:
            await rests(db, run)
        with closing(open_database(db)) as database:
            assert resting_trees.count(database)[1] == {("t", "ann"): 9}
        ann, bob = client.as_user("t", "ann"), client.as_user("t", "bob")
        with pytest.raises(LimitExceeded, match="the rest are for users with under 1"):
            await ann.start(clerk)
        last = await bob.start(waiter)
        with pytest.raises(LimitExceeded, match="has 10 unfinished trees"):
            await client.as_user("t", "cat").start(clerk)
        await last.cancel()
        assert await done(ann.cancel_runs(agent="clerk")) == {"trees": 9}


async def test_a_watch_drops_a_run_once_it_is_retried(sqlite):
    async with embed(sqlite, Provider()) as client:
        [failed] = await outage(client, 1)
        async with aclosing(client.watch_runs(retried=False)) as news:
            assert [run.run_id for run in (await anext(news)).runs] == [failed]
            await client.handle(failed).fork()
            assert (await anext(news)).removed_run_ids == [failed]


async def test_a_bulk_cancel_takes_the_live_roots_that_match_and_detached_runs_only_if_asked(new_db):
    async with embed(new_db()) as client:
        runs = [await client.start(waiter, prompt) for prompt in ("stop it", "stop it", "stays")]
        left = client.handle((await client.run(waiter, "leave")).run_id + ".1")
        await events_until(left, "receiving")
        assert (await done(client.cancel_runs(text="stop", dry_run=True)))["trees"] == 2
        assert await done(client.cancel_runs(text="stop")) == {"trees": 2}
        assert {(await run.result()).status for run in runs[:2]} == {Status.CANCELLED}
        assert await done(client.cancel_runs(runs[0].run_id, left.run_id[:-2])) == {"trees": 0}
        assert await done(client.cancel_runs(text="leave", include_detached=True)) == {"trees": 1}
        assert (await left.result()).status == Status.CANCELLED
        assert (await runs[2].get()).run.stop_reason == ""


async def test_one_user_leaves_the_last_of_a_tenants_schedules_and_streams_to_others(sqlite):
    async with (
        embed(sqlite, max_tenant_schedules=10, max_tenant_streams=10) as client,
        AsyncExitStack() as stack,
    ):
        ann, bob = client.as_user("t", "ann"), client.as_user("t", "bob")
        names = map(str, count())
        for user in (ann, bob):  # A watch is silent until a run matches.
            await user.start(waiter)

        async def schedule(user):
            await user.create_schedule(next(names), "0 0 1 1 *", waiter)

        async def stream(user):
            await anext(await stack.enter_async_context(aclosing(user.watch_runs())))

        for take in (schedule, stream):
            for _ in range(9):
                await take(ann)
            with pytest.raises(LimitExceeded, match="the rest are for users"):
                await take(ann)
            await take(bob)


async def test_a_job_with_no_filter_is_refused(sqlite):
    async with embed(sqlite) as client:
        for start in (client.retry_runs, client.cancel_runs, client.delete_runs):
            for filters in (
                {},
                {"text": ""},
                {"text": "?"},
                {"retried": False},
                {"agent": "a", "retried": None},
            ):
                with pytest.raises(InvalidRequest):
                    await start(**filters)


@pytest.mark.slow
async def test_the_commands_take_filters_and_report_what_they_could_not_retry():
    async with testing.serve(caller, waiter, deps=Provider()) as client:

        async def run(*args):
            ran = await asyncio.to_thread(server.runtree, *args, "--server", client._connection._addresses[0])
            return ran.returncode, ran.stdout, ran.stderr

        [failed], live = await outage(client, 1), await client.start(waiter, "order A-7")
        assert live.run_id in (await run("list", "--search", "a-7", "--since", "1h"))[1]
        assert [(await run(verb))[0] for verb in ("retry", "cancel")] == [2, 2]
        code, said, warned = await run("retry", "--status", "failed", "--status", "running", "--not-retried")
        assert (code, said) == (1, "retried 1 tree\n")
        assert f"cannot retry {live.run_id} [TREE_LIVE]" in warned
        assert await ids(client, retried=True) == [failed]
        assert (await run("cancel", "--agent", "waiter"))[:2] == (0, "cancelled 1 tree\n")
