"""Deleting trees by id and by filter, as a job, and pruning by `retention_days`."""

import asyncio
from contextlib import AsyncExitStack

import pytest

import runtree
from runtree import AccessDenied, Conflict, InvalidRequest, NotFound, Spec, Status, agent
from runtree.days import DAY_MICROS
from runtree.v1.run_service_pb2 import DeleteRunsRequest, RunFilter
from runtree.v1.run_service_pb2_grpc import RunServiceStub
from runtree_service import bootstrap
from runtree_service.doors.local import LocalDoor
from runtree_service.embedding import LocalClient, gather, read_settings
from runtree_service.engine.jobs import frame
from runtree_service.engine.retention import Retention
from runtree_service.simulation.clock import VirtualClock
from runtree_service.store.deleting import trees
from tests.support.in_process import rests
from tests.support.server import sql
from tests.support.traces_left import traces
from tests.support.waiting import events_until, eventually

ADMIN = ["read", "write", "read-tenant", "admin"]


@agent
async def echo(ctx, prompt):
    ctx.report_usage(cost_micros=5)
    return prompt


@agent
async def waiter(ctx, prompt):
    await ctx.receive()


@agent
async def tidy(ctx, prompt):
    await ctx.spawn(waiter, prompt, mode="detach")
    try:
        await ctx.receive()
    finally:
        await ctx.step("clean up", clean_up, ctx.deps)


async def clean_up(deps):
    deps.cleaning.set()
    await deps.may_end.wait()
    deps.cleaned += 1


class Deps:
    def __init__(self):
        self.cleaning, self.may_end, self.cleaned = asyncio.Event(), asyncio.Event(), 0


def embed(db, deps=None, **settings):
    return runtree.embed(echo, waiter, tidy, db=db, deps=deps, drain_seconds=0, **settings)


async def done(starting):
    result = await (await starting).result()
    assert result.status == Status.COMPLETED, result.error
    return result.structured


async def titles(client, **filters):
    return sorted([run.title async for run in client.list_runs(roots_only=True, **filters) if run.title])


async def test_a_tree_goes_with_its_forks_its_conversation_and_its_key_and_its_cost_stays(new_db):
    async with embed(db := new_db()) as client:
        first = await client.run(echo, "gone-1", conversation="gone-talk", idempotency_key="gone-key")
        second = await client.run(
            echo, "gone-2", conversation="gone-talk", labels={"gone-name": "gone-value"}
        )
        fork = await client.handle(second.run_id).fork(at_sequence=1)
        await (await fork.fork(at_sequence=1)).result()
        await fork.result()
        await client.run(echo, "stays", conversation="other")
        before = (await client.usage()).total

        would = await done(client.delete_runs(first.run_id, dry_run=True))
        assert (would["trees"], len(await titles(client))) == (4, 5)
        assert await done(client.delete_runs(first.run_id)) == {"trees": 4}
        assert await titles(client) == ["stays"]
        assert traces(db, "gone-", "stays").keys() == {"stays"}
        assert (await client.usage()).total == before
        assert [(row.user, row.usage.cost_micros) for row in (await client.usage("user")).rows][1:] == [
            ("default", 5)
        ]
        with pytest.raises(NotFound):
            await fork.get()

        assert await done(client.delete_runs(first.run_id, second.run_id)) == {"trees": 0}
        again = await client.start(echo, "new", conversation="gone-talk", idempotency_key="gone-key")
        assert (again.deduplicated, (await again.result()).final_text) == (False, "new")


async def test_deleting_a_fork_leaves_its_original(sqlite):
    async with embed(sqlite) as client:
        original = client.handle((await client.run(echo, "a" * 2000)).run_id)
        fork = await original.fork(at_sequence=1)
        assert await done(client.delete_runs(fork.run_id)) == {"trees": 1}
        assert (await original.result()).final_text == "a" * 2000


async def test_a_filter_takes_every_page_of_what_matched_when_it_was_given(sqlite, monkeypatch):
    monkeypatch.setattr(frame, "PAGE", 3)
    async with embed(sqlite, deps := Deps()) as client:
        for n in range(7):
            await client.run(echo, "old", labels={"team": "secret-team"}, conversation="talk" * (n % 2))
        await client.run(echo, "stays")
        await events_until(await client.start(tidy, "old", labels={"team": "secret-team"}), "receiving", 2)
        assert (await done(client.delete_runs(labels={"team": "secret-team"}, dry_run=True)))["trees"] == 8
        job = await client.delete_runs(labels={"team": "secret-team"})
        await deps.cleaning.wait()
        late = await client.run(echo, "late", labels={"team": "secret-team"})
        deps.may_end.set()
        assert ((await job.result()).structured, deps.cleaned) == ({"trees": 8}, 1)
        assert await titles(client) == ["late", "stays"]
        await done(client.delete_runs(late.run_id))
        assert not traces(sqlite, "secret-team")


async def test_an_empty_filter_deletes_nothing(sqlite):
    unknown = RunFilter.FromString(RunFilter(agent="echo").SerializeToString() + b"\xf8\x7f\x01")
    async with embed(sqlite) as client:
        run = await client.run(echo, "stays")
        for filters in (
            {},
            {"agent": ""},
            {"roots_only": True, "mine": True},
            {"agent": "echo", "labels": {}},
        ):
            with pytest.raises(InvalidRequest):
                await client.delete_runs(**filters)
        for fields in (
            {"filter": {}},
            {"filter": {"usage": {}}},
            {"filter": {"usage": {"spenders": True}}},
            {"filter": unknown},
            {"filter": {"parent_run_id": run.run_id}},
            {"filter": {}, "user": "default"},
            {"run_ids": [""]},
            {"run_ids": [f"{run.run_id}.1"]},
            {"run_ids": [run.run_id] * 1001},
            {"user": "a\0"},
        ):
            with pytest.raises(InvalidRequest):
                await client._connection.call(RunServiceStub, "DeleteRuns", DeleteRunsRequest(**fields))
        with pytest.raises(NotFound):
            await client.delete_runs(run.run_id, "0" * 24)
        assert [each.run_id async for each in client.list_runs()] == [run.run_id]


async def test_other_users_runs_need_admin_and_other_tenants_are_out_of_reach(sqlite):
    async with embed(sqlite) as client:
        ann, bob = client.as_user("t", "ann"), client.as_user("t", "bob")
        board = client.as_user("t", "board", ["read-tenant", "write"])
        admin, blind = client.as_user("t", "root", ADMIN), client.as_user("t", "root", ["read", "admin"])
        rival = client.as_user("rival", "ann", ADMIN)
        hers = await ann.run(echo, "hers")
        await bob.run(echo, "his")
        for denied in (bob.delete_user("ann"), bob.delete_runs(user="ann"), board.delete_runs(hers.run_id)):
            with pytest.raises(AccessDenied):
                await denied
        for stranger in (bob, rival):
            with pytest.raises(NotFound):
                await stranger.delete_runs(hers.run_id)
        for caller in (board, blind, rival):
            assert await done(caller.delete_runs(agent="echo")) == {"trees": 0}
        await done(job := asyncio.ensure_future(rival.delete_user("ann")))
        with pytest.raises(NotFound):
            await admin.handle(job.result().run_id).get()
        assert await done(bob.delete_runs(agent="echo")) == {"trees": 1}
        assert await titles(admin) == ["hers"]
        assert await done(admin.delete_runs(agent="echo")) == {"trees": 1}


async def test_a_job_cannot_be_started_by_name_and_no_allow_list_blocks_it(sqlite):
    async with embed(sqlite, tenants={"default": {"agents": ["external"]}}) as client:
        parent = await client.start("external")
        job = await client.delete_runs(agent="echo", idempotency_key="once")
        await job.result()
        name = (await job.get()).run.agent
        for forged in (client.start(name), job.fork(), job.fork(at_sequence=1)):
            with pytest.raises(runtree.RuntreeError, match="there is no agent"):
                await forged
        assert (await parent.spawn([Spec(name)])).children[0].error.reason == "UNKNOWN_AGENT"
        assert (await client.delete_runs(agent="echo", idempotency_key="once")).run_id == job.run_id
        with pytest.raises(Conflict):
            await client.delete_runs(agent="external", idempotency_key="once")


async def test_a_job_that_is_stopped_deletes_no_more_and_forgets_its_filter(sqlite):
    async with embed(sqlite, deps := Deps()) as client:
        await events_until(run := await client.start(tidy, "stays"), "receiving", 2)
        job = await client.delete_runs(agent="tidy")
        await deps.cleaning.wait()
        assert (await job.cancel()).status == Status.CANCELLED
        deps.may_end.set()
        assert (await run.result()).status == Status.CANCELLED
        await eventually(lambda: not sql(sqlite, "SELECT 1 FROM events WHERE topic = 'job.order'"))
        assert await titles(client) == ["stays"]


async def test_a_job_goes_on_after_a_restart_with_the_trees_that_it_had_cancelled(new_db):
    db, deps = new_db(), Deps()
    async with embed(db, deps, rest_after_seconds=0.05) as client:
        await rests(db, await client.start(tidy, "live"))
        job = await client.delete_runs(statuses=["running"])
        await deps.cleaning.wait()
    deps.may_end.set()
    async with embed(db, deps) as client:
        assert (await client.handle(job.run_id).result()).structured == {"trees": 1}
        assert await titles(client) == []


async def test_a_fork_that_starts_during_a_deletion_goes_too(sqlite, monkeypatch):
    loop, remove, forks = asyncio.get_running_loop(), trees.remove, []

    def fork_first(*args):
        if not forks:
            forks.append(asyncio.run_coroutine_threadsafe(run.fork(at_sequence=1), loop).result())
        return remove(*args)

    monkeypatch.setattr(trees, "remove", fork_first)
    async with embed(sqlite) as client:
        run = await client.start(waiter, "gone")
        assert await done(client.delete_runs(run.run_id)) == {"trees": 2}
        assert await titles(client) == []


async def test_a_watcher_on_another_replica_ends_though_it_missed_the_last_events(postgres, monkeypatch):
    db, deleted = postgres.new_database(), asyncio.Event()
    async with embed(db) as owner, embed(db) as other:
        run = await owner.start("external")
        tail = bootstrap.Feed.tail
        monkeypatch.setattr(
            bootstrap.Feed, "tail", lambda *args: tail(*args) if deleted.is_set() else deleted.wait()
        )
        watched = other.handle(run.run_id)
        await anext(events := watched.events())
        waits = asyncio.gather(watched.result(), events_to_the_end(events), return_exceptions=True)
        await done(owner.delete_runs(run.run_id))
        deleted.set()
        assert [type(each) for each in await asyncio.wait_for(waits, 20)] == [NotFound, NotFound]


async def events_to_the_end(events):
    return [event async for event in events]


async def test_retention_prunes_by_itself_for_the_tenants_that_have_it(new_db):
    db, clock = new_db(), VirtualClock()

    async def opened(**settings):
        chosen = read_settings({"db": db, **settings})
        chosen.allow_any_tenant()
        engine = await stack.enter_async_context(
            bootstrap.open_engine(chosen, clock, gather([echo, waiter], chosen, None))
        )
        return LocalClient(LocalDoor(engine.gate))

    async def after(days, kept):
        async def is_so():
            return [name for name in "abc" if await titles(client.as_user(name, "u"), agent="echo")] == kept

        clock.jump_to(clock.now() + days * DAY_MICROS)
        await eventually(is_so)

    async with AsyncExitStack() as stack:
        client = await opened(tenants={"a": {"retention_days": 2}})
        for name in "abc":
            await client.as_user(name, "u").run(echo, name)
        await client.as_user("a", "u").start(waiter, "live")
        await client.as_user("a", "u").upload_file(runtree.File(b"a's"))
        await client.as_user("b", "u").upload_file(runtree.File(b"b's"))
        await after(3, ["b", "c"])
        await eventually(lambda: sql(db, "SELECT tenant FROM blobs") == [("b",)])
    async with AsyncExitStack() as stack:
        client = await opened(retention_days=10, tenants={"c": {"retention_days": 30}})
        await after(8, ["c"])
        await after(20, [])
        assert await titles(client.as_user("a", "u")) == ["live"]


async def test_one_replica_at_a_time_prunes(postgres, monkeypatch):
    db, clock, pruned = postgres.new_database(), VirtualClock(), []
    monkeypatch.setattr(Retention, "_prune", lambda self, now, stop: pruned.append((now, self._store.lease)))
    settings = read_settings({"db": db, "retention_days": 1, "lease_seconds": 2})
    async with bootstrap.open_engine(settings, clock), bootstrap.open_engine(settings, clock):
        await eventually(lambda: pruned and pruned[0][1].peers)
        for _ in range(2):
            clock.jump_to(later := clock.now() + 3601 * 10**6)
            await eventually(lambda later=later: pruned[-1][0] >= later)
        assert len({lease for _, lease in pruned[-2:]}) == 1
        assert pruned[-1][0] - pruned[-2][0] > 3600 * 10**6
