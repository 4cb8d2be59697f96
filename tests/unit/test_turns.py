"""The queues that tenants share."""

import asyncio
import threading
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from runtree import InvalidRequest, Unavailable
from runtree.admission.queues import LimitQueues
from runtree.v1.event_pb2 import RunEvent
from runtree.v1.run_service_pb2 import SpawnChildrenRequest
from runtree_service import schemas
from runtree_service.api.pressure import MAX_UNCOMMITTED, Pressure
from runtree_service.clock import Clock
from runtree_service.domain.commands import spawning
from runtree_service.engine.tasks import Tasks
from runtree_service.lanes import Threads, in_lane
from runtree_service.schemas import patience, timing
from tests.support.domain import World


async def test_tenants_take_turns_at_threads_and_work_that_was_cancelled_is_skipped():
    threads, done, free = Threads(1, "test"), [], threading.Event()
    work = [threads.run(free.wait)]
    for name in "aaaabbc":
        with in_lane(name):
            work.append(threads.run(done.append, name))
    work.pop(1).cancel()
    await asyncio.sleep(0)
    free.set()
    await asyncio.gather(*work)
    threads.close()
    assert "".join(done) == "bcabaa"


async def test_tenants_take_turns_at_a_shared_limit_and_a_backlog_is_no_older_than_a_newcomer():
    asked, order = [], []

    @asynccontextmanager
    async def ask(since):
        asked.append(since)
        await asyncio.sleep(0)
        yield 1

    async def call(tenant):
        async with queues.hold(("api", ""), ask, lambda: True, tenant):
            order.append(tenant)

    queues = LimitQueues()
    await asyncio.gather(*map(call, "aaaaab"))
    assert ("".join(order), asked) == ("aabaaa", sorted(asked))


@pytest.mark.parametrize(
    ("starts", "events", "refused"),
    [
        ({"a": 4000, "b": 16}, {}, "a"),
        ({"a": 400, "b": 300, "c": 16}, {}, "ab"),
        ({"b": 16}, {"a": 5000}, ""),  # Its schedules or its fan-outs.
        ({"a": 16}, {}, "a"),
        (dict.fromkeys("abc", 50), {}, "abc"),
    ],
)
async def test_a_full_replica_refuses_the_starts_of_the_tenants_that_keep_it_busy(starts, events, refused):
    pressure, seen = Pressure(1, lambda: MAX_UNCOMMITTED, Clock(), Tasks()), set()
    for tenant, count in events.items():
        root = SimpleNamespace(terms=SimpleNamespace(tenant=tenant))
        pressure.committed(SimpleNamespace(tree=SimpleNamespace(root=root)), [RunEvent()] * count)
    for tenant in (tenant for tenant, count in starts.items() for _ in range(count)):
        try:
            await pressure.admit(tenant, None)
        except Unavailable:
            seen.add(tenant)
    assert seen == set(refused)


async def test_a_batch_waits_once_for_all_its_costly_schemas_and_is_decided_as_without_the_wait(monkeypatch):
    monkeypatch.setattr(timing, "LOOP_SECONDS", 0)
    monkeypatch.setattr(patience, "LEAST_SECONDS", 0)
    world, request, tries = World("code"), SpawnChildrenRequest(), []
    for n in range(40):
        kind = "string" if n % 2 else "text"
        spec = request.children.add(idempotency_key=str(n % 30)).spec
        spec.agent, spec.output_schema_payload.json = "code", f'{{"type": "{kind}", "title": "{n % 30}"}}'

    def plan():
        tries.append(1)
        return spawning.plan(world.tree, world.root, request, world.rules, {})

    schemas._flaw.cache_clear()
    waited = await schemas.patiently(plan)
    assert (len(tries), len(waited.children)) == (2, 15)
    assert waited == plan()


def test_one_tenants_slow_schemas_use_up_no_other_tenants_time(monkeypatch):
    monkeypatch.setattr(timing, "allowance", timing.Allowance(0.4))
    schema = {"pattern": r"^(a|aa)+\1$"}
    with in_lane("a"):
        for _ in range(3):
            with pytest.raises(InvalidRequest, match="takes too long"):
                schemas.validate("a" * 60 + "!", schema, "value")

    def granted(tenant):
        with timing.allowance.of(tenant).spend("1", '{"pattern": "^(a|aa)+\\\\1$"}', 0.4, pauses=False):
            return timing.job.get().left()

    assert granted("a") < 0.01 < 0.1 < granted("b")
