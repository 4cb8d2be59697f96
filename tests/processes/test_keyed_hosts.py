"""Keyed limits, an agent's queue and a step's span, in the server and in both kinds of worker."""

import asyncio
from pathlib import Path

import grpc
import pytest

from runtree import Status
from runtree.runs import PROTOCOL
from runtree.v1 import worker_service_pb2 as rpc
from runtree.v1.worker_service_pb2_grpc import WorkerServiceStub
from tests.support.collector import Collector
from tests.support.hosts import Host
from tests.support.server import sql
from tests.support.typescript import bundle
from tests.support.waiting import eventually, reaches, status

pytest_plugins = ["tests.support.typescript"]
pytestmark = pytest.mark.slow

AGENTS = Path(__file__).parents[1] / "keyed_agents"
LIMITS = "".join(f"[limits.{name}]\nconcurrency = 1\nper = 'label:repo'\n" for name in ("api", "desk"))
A, B = {"repo": "a"}, {"repo": "b"}


@pytest.fixture(scope="module")
def collector():
    with Collector() as running:
        yield running


@pytest.fixture(scope="module", params=["server", "worker", "typescript"])
def host(request, collector, tmp_path_factory):
    agents, db = AGENTS, f"sqlite:///{tmp_path_factory.mktemp('db')}/runtree.db"
    if request.param == "typescript":
        (folder := request.getfixturevalue("project") / "keyed").mkdir(exist_ok=True)
        agents = bundle(AGENTS / "typescript/main.ts", folder)
    with Host(request.param, db, agents, env=collector.env, config=LIMITS) as running:
        yield running


async def test_one_keys_steps_hold_up_no_others(host):
    async with host.client() as client:
        long = await client.start("caller", "3600", labels=A)
        await eventually(lambda: sql(host.server.db, "SELECT 1 FROM limit_shares WHERE held = 1"))
        behind = [await client.start("caller", "0", labels=A) for _ in range(3)]
        assert (await client.run("caller", "0", labels=B)).status == Status.COMPLETED
        assert Status.COMPLETED not in [await status(run) for run in behind]
        await long.cancel()
        assert {(await run.result()).status for run in behind} == {Status.COMPLETED}


async def test_a_worker_cannot_use_the_key_of_a_run_that_it_does_not_hold(host):
    serving = rpc.ServeAgentsRequest(agents=[rpc.WorkerAgent(name="other")], capacity=1, protocol=PROTOCOL)
    async with host.client() as client, grpc.aio.insecure_channel(host.server.address) as channel:
        run, stub = await client.start("external", labels=A), WorkerServiceStub(channel)
        worker = await (line := stub.ServeAgents(serving)).read()
        for run_id, why in ((run.run_id, "not this worker's"), ("", "needs the step's run")):
            with pytest.raises(grpc.aio.AioRpcError, match=why):
                await stub.HoldLimit(
                    rpc.HoldLimitRequest(worker_id=worker.worker_id, name="api", run_id=run_id)
                ).read()
        line.cancel()


async def test_a_step_runs_in_its_span(host, collector):
    async with host.client() as client:
        result = await client.run("traced")
    step, run = await collector.trace(result.run_id, 2)
    assert (step.name, step.parent, result.final_text) == ("step where", run.id, f"{step.trace} {step.id}")
    assert step.start < step.end


async def test_an_agents_runs_keep_their_places_and_their_order_through_kill_9(host):
    async with host.client() as client:
        first, second, third = [await client.start("clerk", labels=A) for _ in range(3)]
        await reaches(first, Status.RUNNING)
        await asyncio.to_thread(host.crash)
        await reaches(await client.start("clerk", labels=B), Status.RUNNING)
        assert [await status(run) for run in (second, third)] == [Status.QUEUED] * 2
        await first.send("go")
        await reaches(second, Status.RUNNING)
        assert (await third.get()).run.queue_reason
