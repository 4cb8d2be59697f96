"""One run being carried out in this process."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, nullcontext
from functools import cached_property
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from runtree.admission.permits import HeldLimit, Permit, Permits
from runtree.admission.queues import QueueTime, Start, unlimited
from runtree.errors import RuntreeError
from runtree.replay import exceptions
from runtree.runs import tree_of
from runtree.tasks.scope import Scope
from runtree.v1.event_pb2 import HeldUp
from runtree.v1.payload_pb2 import Blob
from runtree_service.domain.calls import retries
from runtree_service.domain.calls.calls import Key
from runtree_service.domain.children.limits import key_of
from runtree_service.domain.lifecycle import attempts, lifecycle, wall
from runtree_service.domain.rules.rules import Rules
from runtree_service.domain.tree.run import Run
from runtree_service.domain.tree.tree import Tree
from runtree_service.engine.daily_caps import DailyCaps
from runtree_service.engine.garbage import GarbageCollector
from runtree_service.engine.limits import SharedLimits
from runtree_service.engine.owning.live import LiveTree
from runtree_service.engine.reading.past import PastRuns
from runtree_service.engine.reading.reader import Readers
from runtree_service.engine.running.crash_isolation import CrashIsolation
from runtree_service.engine.secrets import SecretFinder
from runtree_service.engine.user_files import UserFiles
from runtree_service.engine.values import Values, through_outages
from runtree_service.engine.waiting import Bell
from runtree_service.lanes import lane
from runtree_service.store.blobs import holds
from runtree_service.store.store import Store

log = logging.getLogger("runtree.engine")

P = ParamSpec("P")
T = TypeVar("T")

# Carries one run out, from its start or from where its log ends.
Runner = Callable[["Execution"], Awaitable[None]]


class Queue(Protocol):
    """Whatever else an attempt waits its turn for."""

    def take(self, tenant: str) -> AbstractAsyncContextManager[object]: ...


class Execution:
    """What a runner has of the engine: it decides, waits, and is admitted to each attempt."""

    def __init__(
        self,
        live: LiveTree,
        run: Run,
        rules: Rules,
        past: PastRuns,
        readers: Readers,
        caps: DailyCaps,
        permits: Permits,
        store: Store,
        isolation: CrashIsolation,
        limits: SharedLimits,
        secrets: SecretFinder,
        garbage: GarbageCollector,
    ) -> None:
        self.live = live
        self.run = run
        self.rules = rules
        self.caps = caps
        self.past = past
        self.readers = readers
        self.limits = limits
        self.secrets = secrets
        self.garbage = garbage
        self.scope = Scope(run.id)
        self.stopped = False
        self.on_wake: Callable[[], None] | None = None
        self.code_waits: Callable[[], bool] | None = None  # Code waits elsewhere, so its host has to say.
        self.code_may_leave: Callable[[], bool] | None = None
        self._permits = permits
        self.store = store
        self._isolation = isolation
        self.changed = Bell()
        self._uncounted_crash = self._waits_for_isolation = False

    def start(self, runner: Runner, crashed: bool) -> None:
        self._uncounted_crash = crashed
        self.scope.start(self._carry_out(runner))

    def decide(self, command: Callable[Concatenate[Tree, Run, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        if self.stopped:
            raise asyncio.CancelledError
        return self.live.decide(command, self.run, *args, **kwargs)

    async def until(self, condition: Callable[[], object]) -> None:
        """Waits for something that the run's own events bring about, and for those to be durable."""
        while not condition():
            await self.changed.wait()
        await self.live.committed()

    @asynccontextmanager
    async def attempt(
        self,
        key: Key,
        limit: str = "",
        own: Queue | None = None,
        cleans_up: Callable[[], bool] = bool,
        reserves: bool = False,
        read_only: bool = False,
    ) -> AsyncIterator[Permit]:
        """Around anything with an effect: a step, a model call, a tool call. A halted run holds no permit.

        One that `reserves` before it has any effect waits for the commit of that, and not for one more.
        """
        tenant = self.run.terms.tenant

        def may_start() -> bool:
            return not (attempts.is_halted(self.run, cleans_up()) or self.live.in_flight.draining)

        while True:
            while not may_start() or retries.is_backing_off(self.run, key):
                await self.changed.wait()
            if self._uncounted_crash and not self.run.done:
                await self._count_crash()
            may_queue = limit or own or not self._permits.has_room(tenant)
            async with (
                self._turn(tenant, limit, own, may_start)
                if may_queue
                else self._permits.take(tenant) as permit
            ):
                if permit is None or self.live.in_flight.draining:
                    continue
                with self.live.in_flight:
                    admitted = self.decide(attempts.admit, self.rules, key, cleans_up(), read_only)
                    if not (admitted and reserves):
                        await self.cleared(even_if_done=True)
                    if admitted and may_start():
                        permit.on_start()
                        yield permit
                        return

    @asynccontextmanager
    async def _turn(
        self, tenant: str, limit: str, own: Queue | None, wanted: Callable[[], bool]
    ) -> AsyncIterator[Permit | None]:
        """Waits in each queue. None means that the attempt was no longer wanted when its turn came."""
        with self._queue_time.waiting() as has_its_turn:
            async with own.take(tenant) if own else nullcontext(), AsyncExitStack() as held:

                async def take(is_wanted: Callable[[], bool] = lambda: True) -> Start | None:
                    key = key_of(limit, self.run.terms, self.rules)
                    return await held.enter_async_context(self.limits.hold(limit, key, is_wanted, tenant))

                start = await take(wanted) if limit else unlimited
                async with self._permits.take(tenant) if start else nullcontext() as permit:
                    has_its_turn()
                    if start and permit and limit:
                        permit.on_start, permit.limit = start, HeldLimit(held, take)
                    yield permit

    async def cleared(self, even_if_done: bool = False) -> None:
        """Returns once the run may act: its past is durable, and it is live and still this replica's."""
        try:
            await self.live.committed()
        except RuntreeError:
            raise asyncio.CancelledError from None
        await self.store.lease.until_live()
        if self.stopped or (self.run.done and not even_if_done):
            await asyncio.Future()  # Its task is about to be cancelled.

    async def read_values(self, blobs: Sequence[Blob], beside: int = 0) -> dict[str, bytes]:
        tenant, tree = self.run.terms.tenant, self.live.tree
        return await through_outages(lambda: Values(self.store).read(tenant, blobs, tree, beside))

    def fail(self, error: BaseException) -> None:
        """For what a runner did not expect. Whatever it is, it ends this run alone."""
        if not (self.stopped or self.run.ended):
            if not isinstance(error, RuntreeError):
                log.error("the runner failed", exc_info=error, extra={"run_id": self.run.id})
            described = exceptions.describe(error)
            described.ClearField("traceback")  # It would show only the server's own code.
            self.decide(lifecycle.fail, described, cleans_up=False)

    @property
    def files(self) -> UserFiles:
        whose = holds.Whose(self.run.terms.tenant, self.run.terms.user)
        return UserFiles(self.store, whose, holds.made_in(tree_of(self.run.id)))

    @property
    def only_waits(self) -> bool:
        """Whether it will do nothing more until its run has another event."""
        if self._waits_for_isolation or self.scope.has_step_tasks:
            return False
        if self.code_waits:
            return self.code_waits()
        # A runner that has several tasks waits for the others in its first.
        return self.changed.waiting == max(self.scope.task_count - 1, 1)

    def wake(self) -> None:
        self.changed.ring()
        if self.on_wake:
            self.on_wake()

    def stop(self) -> None:
        self.stopped = True
        self.on_wake = self.code_waits = self.code_may_leave = None
        self.scope.close()

    @cached_property
    def _queue_time(self) -> QueueTime:
        def tell(held_up: HeldUp) -> None:
            if not self.stopped:
                self.decide(wall.hold_up, held_up)

        return QueueTime(self.run.terms.spec.max_wall_seconds, tell)

    async def _carry_out(self, runner: Runner) -> None:
        lane.set(self.run.terms.tenant)
        try:
            # A run that only waits is not at work, so a crash counts against it only at its next attempt.
            if self._uncounted_crash and attempts.is_at_work(self.run):
                await self._count_crash()
                await self.cleared(even_if_done=True)  # If it is stopped meanwhile, it has to clean up.
                if not self.run.needs_host:
                    return
            await runner(self)
        except BaseException as error:
            self.fail(error)

    async def _count_crash(self) -> None:
        def count() -> None:
            if self._uncounted_crash and not self.stopped:
                self._uncounted_crash = self._waits_for_isolation = False
                self.decide(lifecycle.recover, self.rules)
                self.changed.ring()

        crashes = self.run.stalls + 1
        if self._isolation.must_wait(self.run, crashes):
            self._waits_for_isolation = True
            self._isolation.wait(self.run, crashes, count)
        else:
            count()
        while self._uncounted_crash and not self.run.done:
            await self.changed.wait()
        self._uncounted_crash = self._waits_for_isolation = False
