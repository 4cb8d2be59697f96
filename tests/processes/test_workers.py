"""Agents served by `runtree worker`, unchanged."""

import asyncio
import signal
from collections import Counter
from pathlib import Path

import grpc
import pytest

from runtree import Client, NotFound, Spec, Status, agent, testing
from runtree.runs import PROTOCOL
from runtree.v1 import worker_service_pb2 as rpc
from runtree.v1.worker_service_pb2_grpc import WorkerServiceStub
from tests.support.hosts import Worker
from tests.support.server import AGENTS, runtree
from tests.support.waiting import all_events, events_until, eventually, of_kind, reaches, status

SPLIT_AGENTS = Path(__file__).parents[1] / "split_agents"


@pytest.fixture
def work(launch):
    return lambda *servers, **options: launch(Worker(AGENTS, *servers, **options))


async def names(client):
    return {listed.name for listed in await client.list_agents()}


async def test_a_workers_agents_come_and_go_with_it_and_runs_queue_meanwhile(serve, new_db, work, effects):
    server = serve(new_db(), None, max_result_bytes=2**20)
    async with server.client() as client:
        with pytest.raises(NotFound):
            await client.run("echo")
        worker = work(server, capacity=1)
        assert {"echo", "external"} <= await names(client)
        effects.open()
        result = await client.run("team", "ab", params=effects.params)
        assert (result.final_text, result.total_usage.input_tokens) == ("first, after a, after b", 20)
        too_large = await client.run("stepper", "1", params={"bytes": 2**23})
        assert "8,388,610 bytes is over the limit" in too_large.error.message

        # Runs queue for a worker that is away.
        assert worker.terminate() == 0
        assert "echo" not in await names(client)
        queued = await client.start("echo", "later")
        assert await status(queued) == Status.QUEUED
        worker.start()
        assert (await queued.result()).final_text == "later"


async def test_a_dead_workers_runs_go_on_elsewhere_with_their_history(serve, new_db, work, effects):
    server = serve(new_db(), None)
    first = work(server)
    async with server.client() as client:
        run = await client.start("team", "abc", params=effects.params)
        await eventually(lambda: len(effects.waiting()) == 3)
        await events_until(run, "state_changed", 3)
        await events_until(run, "awaiting")
        work(server)
        first.kill()
        await eventually(lambda: len(effects.waiting()) == 6)
        effects.open()
        result, events = await run.result(), await all_events(run)
    assert (result.final_text, result.total_usage.input_tokens) == ("first, after a, after b, after c", 30)
    assert {line for line, count in Counter(effects.seen()).items() if count > 1} == set(effects.waiting())
    assert sorted(e.output_delta.text for e in of_kind(events, "output_delta")) == ["<a>", "<b>", "<c>"]
    assert Counter(e.claimed.attempt for e in of_kind(events, "claimed")) == {1: 5, 2: 4}


async def test_a_frozen_worker_loses_its_run_and_does_no_more_of_it(serve, sqlite, work, effects):
    server = serve(sqlite, None)
    frozen = work(server)
    async with server.client() as client:
        run = await client.start("gated", "a", params=effects.params)
        await eventually(effects.waiting)
        other = work(server)
        frozen.process.send_signal(signal.SIGSTOP)
        effects.open()
        assert (await run.result()).final_text == "after a"
        frozen.process.send_signal(signal.SIGCONT)
        other.kill()
        assert (await client.run("echo", "back")).final_text == "back"
        assert (await client.run("blocker", "4", params=effects.params)).final_text == "unblocked"
    assert (effects.seen().count("after a"), effects.seen().count("block")) == (1, 1)


async def test_capacity_pause_and_cancel_reach_a_worker(serve, sqlite, work, effects):
    server = serve(sqlite, None)
    work(server, capacity=1)
    async with server.client() as client:
        first, second = [await client.start("gated", name, params=effects.params) for name in "ab"]
        await eventually(effects.waiting)
        assert await status(second) == Status.QUEUED
        await first.cancel()
        await eventually(lambda: len(effects.waiting()) == 2)
        await second.pause()
        effects.open()
        await events_until(second, "step_finished", 2)
        await client.run("echo")
        assert not [line for line in effects.seen() if line.startswith("after")]
        await second.resume()
        assert (await second.result()).final_text == "after b"
    assert "after a" not in effects.seen()


async def test_a_worker_takes_runs_through_any_replica_and_outlives_one(serve, postgres, work, effects):
    db = postgres.new_database()
    owner, near = serve(db, None), serve(db, None)
    work(near, owner)
    async with Client(owner.address) as client:
        await names(client)
        fan = {"children": [{"agent": "echo", "prompt": str(n)} for n in range(30)]}
        assert [row[1] for row in (await client.run("fan", params=fan)).structured] == list(
            map(str, range(30))
        )
        run = await client.start("gated", "a", params=effects.params)
        await eventually(effects.waiting)
        near.kill()
        await eventually(lambda: len(effects.waiting()) == 2)
        effects.open()
        assert (await run.result()).final_text == "after a"
    assert effects.seen().count("before a") == 1


async def test_only_the_latest_claim_may_write(serve, sqlite):
    server = serve(sqlite, None, lease_seconds=60)
    hello = rpc.ServeAgentsRequest(agents=[{"name": "raw"}], capacity=1, protocol=PROTOCOL)
    async with grpc.aio.insecure_channel(server.address) as channel, server.client() as client:
        stub = WorkerServiceStub(channel)

        async def finish(worker_id, attempt, text):
            runs = [{"run_id": run.run_id, "attempt": attempt, "actions": [{"finish": {"final_text": text}}]}]
            return list((await stub.Act(rpc.ActRequest(worker_id=worker_id, runs=runs))).lost_run_ids)

        old = stub.ServeAgents(hello)
        old_id = (await old.read()).worker_id
        parent = await client.start("external")
        run = client.handle((await parent.spawn([Spec("raw", "task")], mode="poll")).children[0].child_run_id)
        assert (await old.read()).updates[0].assigned.prompt == "task"
        old.cancel()
        await reaches(run, Status.QUEUED)
        new = stub.ServeAgents(hello)
        new_id = (await new.read()).worker_id
        assert (await new.read()).updates[0].attempt == 2
        with pytest.raises(grpc.aio.AioRpcError, match="lease has run out"):
            await finish(old_id, 1, "stale")
        assert await finish(new_id, 1, "stale") == [run.run_id]
        assert await finish(new_id, 2, "fresh") == []
        assert (await new.read()).updates[0].dropped
        assert (await parent.poll())[0].final_text == "fresh"


def test_a_worker_cannot_take_the_name_of_one_of_the_servers_agents(serve, sqlite):
    done = runtree("worker", "--agents", AGENTS, "--server", serve(sqlite).address)
    assert (done.returncode, "the server has its own agent" in done.stderr) == (2, True)


async def test_agents_can_be_unit_tested_in_process(monkeypatch):
    @agent
    async def double(ctx, prompt):
        return prompt * 2

    @agent
    async def both(ctx, prompt):
        return [result.final_text for result in await ctx.spawn_many("double", ["a", "b", "c"])]

    monkeypatch.setenv("RUNTREE_MAX_DEPTH", "0")
    async with testing.serve(both, double, max_children=2) as client:
        assert "may have 2 live children" in str((await asyncio.wait_for(client.run("both"), 30)).error)


async def test_a_restart_fails_no_parent_of_a_workers_agent_and_strands_no_queued_run(
    serve, new_db, launch, effects
):
    server = serve(new_db(), SPLIT_AGENTS / "server")
    worker = launch(Worker(SPLIT_AGENTS / "worker", server))
    params = effects.params | {"gate": "gate"}
    async with server.client() as client:
        parents = [await client.start("caller", str(n), params=params) for n in range(50)]
        await eventually(lambda: len(effects.waiting()) == 50)
        assert worker.terminate() == 0
        queued = await client.start("quick", max_wall_seconds=2)
        assert server.terminate() == 0
        effects.open()
        server.start()
        assert (await asyncio.wait_for(queued.result(), 15)).status == Status.TIMED_OUT
        worker.start()
        results = [await parent.result() for parent in parents]
    assert [result.error or result.final_text for result in results] == [str(n) for n in range(50)]


async def test_a_worker_of_another_protocol_is_refused_and_told_why(serve, sqlite):
    async with grpc.aio.insecure_channel(serve(sqlite, None).address) as channel:
        for protocol in (0, PROTOCOL - 1, PROTOCOL + 1):
            hello = rpc.ServeAgentsRequest(agents=[{"name": "raw"}], capacity=1, protocol=protocol)
            with pytest.raises(grpc.RpcError, match=f"speaks protocol {protocol or 1}, and this server 3"):
                await WorkerServiceStub(channel).ServeAgents(hello).read()
