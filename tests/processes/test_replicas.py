"""Several replicas on one PostgreSQL, and a database that goes away."""

import asyncio
import json
import resource
import signal
import threading
from contextlib import contextmanager

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from runtree import Client, Spec, Status, Unavailable
from tests.support.postgres import Postgres
from tests.support.provider import Provider
from tests.support.server import runtree, sql
from tests.support.waiting import all_events, events_until, eventually, of_kind, reaches, status

pytestmark = pytest.mark.slow


@pytest.fixture
def db(postgres):
    return postgres.new_database()


async def test_any_replica_serves_any_rpc(serve, db):
    async with serve(db).client() as owner, serve(db).client() as other:
        starts = await asyncio.gather(*(c.start("external", idempotency_key="k") for c in [owner, other] * 8))
        assert len({run.run_id for run in starts}) == 1
        run = other.handle((await owner.start("external")).run_id)
        watcher = asyncio.create_task(all_events(run))
        [waited] = (await run.spawn([Spec("echo", "hi")])).children
        assert waited.result.final_text == "hi"
        await run.spawn([Spec("sleeper")], mode="poll")
        await run.pause()
        await run.resume()
        poll = asyncio.create_task(run.poll())
        await reaches(run, Status.AWAITING_CHILDREN)
        await other.handle(f"{run.run_id}.2").cancel()
        assert [result.status for result in await poll] == [Status.CANCELLED]
        assert await run.finish("done") == await run.finish("done")
        assert await watcher == await all_events(owner.handle(run.run_id))
        assert [r async for r in other.list_runs()] == [r async for r in owner.list_runs()]


async def test_a_dead_replicas_trees_resume_elsewhere_within_ten_seconds_by_default(serve, db, effects):
    first, second = serve(db, lease_seconds=None), serve(db, lease_seconds=None)
    async with Client([first.address, second.address]) as client:
        run = await client.start("team", "ab", params=effects.params)
        watcher = asyncio.create_task(all_events(run))
        await eventually(lambda: len(effects.waiting()) == 2)
        first.kill()
        await eventually(lambda: len(effects.waiting()) == 4, seconds=10)
        effects.open()
        assert (await run.result()).final_text == "first, after a, after b"
        assert await watcher == await all_events(run)
    assert effects.seen().count("before a") == 1
    assert run.run_id in [
        json.loads(line).get("run_id") for line in second.log.splitlines() if line[0] == "{"
    ]


async def test_sigterm_hands_trees_over_without_waiting_for_the_lease(serve, db, effects):
    first, second = serve(db, lease_seconds=600), serve(db, lease_seconds=600)
    async with Client([first.address, second.address]) as client:
        run = await client.start("gated", "a", params=effects.params)
        await eventually(effects.waiting)
        assert first.terminate() == 0
        effects.open()
        assert (await run.result()).final_text == "after a"
        assert not of_kind(await all_events(run), "recovered")


async def test_a_frozen_replica_blocks_no_writer_and_can_write_nothing_when_it_wakes(serve, db, effects):
    frozen, other = serve(db), serve(db)
    async with frozen.client() as before, other.client() as client:
        run = client.handle((await before.start("gated", "a", params=effects.params)).run_id)
        busy = [await before.start("stepper", "300") for _ in range(8)]
        await eventually(effects.waiting)
        frozen.process.send_signal(signal.SIGSTOP)
        assert (await client.run("echo", "meanwhile")).final_text == "meanwhile"
        await eventually(lambda: len(effects.waiting()) == 2)
        effects.open()
        await run.result()
        events = await all_events(run)
        frozen.process.send_signal(signal.SIGCONT)
        assert (await before.run("echo", "back")).final_text == "back"
        assert await all_events(before.handle(run.run_id)) == events
        for stepper in busy:
            assert len(of_kind(await all_events(stepper), "step_finished")) == 300
    assert effects.seen().count("after a") == 1


async def test_a_step_that_blocks_for_three_leases_runs_once(serve, db, effects):
    busy, _ = serve(db, lease_seconds=1.5), serve(db, lease_seconds=1.5)
    async with busy.client() as client:
        assert (await client.run("blocker", "4.6", params=effects.params)).final_text == "unblocked"
    assert effects.seen() == ["block"]


async def test_a_replica_adopts_only_trees_whose_agents_it_has(serve, db, effects):
    first, bare, able = serve(db), serve(db, None), serve(db)
    async with Client([first.address, bare.address]) as client:
        runs = [await client.start("gated", str(n), params=effects.params) for n in range(4)]
        first.terminate()
        await eventually(lambda: able.log.count("resuming") == 4)
        assert "resuming" not in bare.log
        # With nobody able, it minds them, and passes them on when somebody is.
        able.terminate()
        assert (await runs[0].cancel()).status == Status.CANCELLED
        effects.open()
        able.start()
        assert [(await run.result()).final_text for run in runs[1:]] == ["after 1", "after 2", "after 3"]


async def health(server):
    async with grpc.aio.insecure_channel(server.address) as channel:
        answer = await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    return answer.status == answer.SERVING


async def test_while_the_database_is_away_calls_are_unavailable_and_then_work_resumes(
    serve, postgres, effects
):
    with Postgres() as cluster:
        server = serve(cluster.new_database())
        async with server.client() as client, server.client(retry_seconds=0) as impatient:
            run = await client.start("gated", "a", params=effects.params)
            watcher = asyncio.create_task(all_events(run))
            await eventually(effects.waiting)
            assert await health(server)
            cluster.stop("immediate")
            effects.open()
            await eventually(lambda: "cannot append" in server.log)
            await eventually(lambda: negated(health(server)))
            with pytest.raises(Unavailable, match="database"):
                await impatient.start("echo")
            assert "after a" not in effects.seen()
            cluster.start()
            assert (await run.result()).final_text == "after a"
            assert await watcher == await all_events(run)
            await eventually(lambda: health(server))
    assert len(effects.waiting()) == 1


async def negated(answer):
    return not await answer


@contextmanager
def no_space(server):
    if server.db.startswith("sqlite"):
        limits = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (1, limits[1]))
        yield
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, limits)
    else:
        body = "BEGIN RAISE disk_full; END"
        sql(server.db, f"CREATE FUNCTION no_space() RETURNS trigger LANGUAGE plpgsql AS '{body}'")
        sql(server.db, "CREATE TRIGGER no_space BEFORE INSERT ON events EXECUTE FUNCTION no_space()")
        yield
        sql(server.db, "DROP TRIGGER no_space ON events")


async def test_while_the_store_is_full_calls_are_unavailable_and_nothing_is_lost(serve, new_db, effects):
    server = serve(new_db())
    async with server.client() as client, server.client(retry_seconds=0) as impatient:
        run = await client.start("gated", "a", params=effects.params)
        await eventually(effects.waiting)
        with no_space(server):
            effects.open()
            await eventually(lambda: negated(health(server)))
            with pytest.raises(Unavailable):
                await impatient.start("echo")
        assert (await run.result()).final_text == "after a"
    assert len(effects.waiting()) == 1


async def test_replicas_that_start_together_on_an_empty_database_all_come_up(serve, db):
    servers = await asyncio.gather(*(asyncio.to_thread(serve, db) for _ in range(3)))
    assert [await health(server) for server in servers] == [True] * 3
    assert sql(db, "SELECT version FROM format") == [(3,)]


def test_libpq_options_in_the_url_reach_the_connection(db):
    done = runtree("serve", "--db", f"{db}?sslmode=require", "--listen", "127.0.0.1:0")
    assert "server does not support SSL" in done.stderr


async def test_prune_removes_whole_finished_trees_whose_keys_have_expired(serve, new_db):
    server = serve(new_db())

    def prune(*flags):
        return runtree("prune", "--db", server.db, *flags).stdout

    async with server.client() as client:
        expired = await client.run(
            "nest", "2", idempotency_key="old", idempotency_ttl=0.01, labels={"a": "b"}
        )
        kept = await client.run("echo", idempotency_key="kept")
        unfinished = await client.start("external", idempotency_ttl=0.01)
        await unfinished.spawn([Spec("sleeper")], mode="detach")
        await events_until(unfinished, "sleeping")
        await unfinished.finish()
        schedule = ("--server", server.address)
        runtree("schedule", "create", "s", "@yearly", "echo", "--concurrency-policy", "allow", *schedule)
        for _ in range(2):
            runtree("schedule", "trigger", "s", *schedule)

        assert prune("--older-than", "1h") == "pruned 0 trees and 0 slot records\n"
        assert prune("--older-than", "0s", "--dry-run") == "would prune 3 trees and 1 slot records\n"
        assert prune() == "pruned 1 trees and 0 slot records\n"
        assert prune("--older-than", "0s") == "pruned 2 trees and 1 slot records\n"
        listed = [run async for run in client.list_runs()]
        assert {run.run_id for run in listed} == {kept.run_id, unfinished.run_id, f"{unfinished.run_id}.1"}
        assert "there is no run" in runtree("show", expired.run_id, *schedule).stderr
        assert sql(server.db, "SELECT count(*) FROM events WHERE topic = 'tree.pruned'") == [(3,)]
        assert sql(server.db, "SELECT count(*) FROM events WHERE originator_id LIKE 'key/%'") == [(2,)]
        runtree("projections", "rebuild", "--db", server.db)
        assert [run async for run in client.list_runs()] == listed
        assert not (await client.start("echo", idempotency_key="old")).deduplicated
        assert "fired" in runtree("schedule", "trigger", "s", *schedule).stdout


async def test_a_replica_frozen_amid_its_writes_blocks_no_writer_though_it_keeps_its_lease(serve, db):
    frozen, other = serve(db, lease_seconds=600), serve(db, lease_seconds=600)
    async with frozen.client() as before, other.client() as client:
        busy = [await before.start("stepper", "90000") for _ in range(8)]
        for _ in range(12):
            await before.run("echo")
            frozen.process.send_signal(signal.SIGSTOP)
            assert (await client.run("echo", "meanwhile")).final_text == "meanwhile"
            frozen.process.send_signal(signal.SIGCONT)
        assert [await status(run) for run in busy] == [Status.RUNNING] * 8


async def test_a_model_call_that_outlasts_the_lease_is_made_once(serve, db):
    answer = threading.Event()
    with Provider(lambda request: answer.wait(60) and "At last.") as provider:
        busy, _ = serve(db, config=provider.config), serve(db, None)
        async with busy.client() as client:
            run = await client.start("general", "go")
            await eventually(lambda: provider.requests)
            await client.run("sleeper", "3")
            answer.set()
            assert ((await run.result()).final_text, len(provider.requests)) == ("At last.", 1)


async def test_prune_takes_a_trees_snapshots_with_it(serve, new_db):
    server = serve(new_db())
    async with server.client() as client:
        params = {"unmerged": True, "then_sleep": 3600}
        run = await client.start("talker", "1000", params=params, idempotency_ttl=0.01)
        await eventually(lambda: sql(server.db, "SELECT 1 FROM snapshots"))
        await run.cancel()
    assert sql(server.db, "SELECT 1 FROM snapshots")
    runtree("prune", "--db", server.db)
    assert sql(server.db, "SELECT 1 FROM snapshots") == []
