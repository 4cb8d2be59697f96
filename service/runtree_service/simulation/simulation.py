"""The engine on a virtual clock."""

import asyncio
import math
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from contextvars import copy_context
from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar

from runtree.errors import Unavailable
from runtree.runs import current_run, tree_of
from runtree.tasks.threads import end_idle_threads
from runtree.v1 import run_service_pb2 as rpc
from runtree_service import bootstrap
from runtree_service.agents.folder import Folder
from runtree_service.api.engine import Engine
from runtree_service.doors.local import LocalDoor, closed
from runtree_service.doors.opening import open_doors
from runtree_service.embedding import LocalClient, Member, aborting_with_the_loop, gather, read_settings
from runtree_service.engine.tasks import Tasks
from runtree_service.engine.waiting import Bell
from runtree_service.settings import Settings
from runtree_service.simulation import models
from runtree_service.simulation.clock import VirtualClock
from runtree_service.simulation.director import Director
from runtree_service.simulation.serving import DEFAULTS

T = TypeVar("T")

# How long `advance` waits for work that records nothing; and how long if it is told not to, or at the end.
PATIENCE_SECONDS, MOMENT_SECONDS = 30, 0.2
STILL_AT_WORK = (
    "a step is still at work, so time cannot pass: to test one that hangs, give `while_at_work=True`"
)
# While a caller waits in one of these, time skips ahead.
WAITS = (rpc.StartRunRequest, rpc.WatchRunRequest, rpc.WaitForChildrenRequest)
FOR_EVER_SECONDS = 1e9


class _Door(LocalDoor):
    """It knows what the test waits for, and in which context it starts each run."""

    def __init__(self, director: Director) -> None:
        super().__init__(None)  # type: ignore[arg-type]  # Each engine brings its gate.
        self.failure: BaseException | None = None
        self.waiters = self.other_calls = 0
        self.has_waiters = Bell()
        self._director = director

    async def wait(self, request: Any, work: Callable[[], Awaitable[T]]) -> T:
        self.raise_failure()
        if not (own_run := current_run.get()):
            self._director.latest_context = copy_context()
            if key := getattr(request, "idempotency_key", ""):
                self._director.contexts.setdefault(key, self._director.latest_context)
        is_waiter, is_other = (
            isinstance(request, WAITS),
            not isinstance(request, (*WAITS, rpc.WatchRunsRequest)),
        )
        self.waiters, self.other_calls = self.waiters + is_waiter, self.other_calls + is_other
        self._director.steps_that_wait[tree_of(own_run or "")] += is_waiter
        self.has_waiters.ring()
        try:
            return await super().wait(request, work)
        finally:
            self.waiters, self.other_calls = self.waiters - is_waiter, self.other_calls - is_other
            self._director.steps_that_wait[tree_of(own_run or "")] -= is_waiter

    def raise_failure(self) -> None:
        if self.failure:
            raise self.failure


class Simulation(LocalClient):
    """A `Client` that can also pass time, and crash its engine."""

    _door: _Door

    def __init__(self, settings: Settings, folder: Folder, model: models.Model | None, listens: bool) -> None:
        self.address = ""
        self._settings, self._folder, self._listens = settings, folder, listens
        self._clock, self._tasks, self._stack = VirtualClock(), Tasks(), AsyncExitStack()
        self._advancing, self._restarting = asyncio.Lock(), asyncio.Lock()
        self._director = Director(
            lambda run: models.stand_in_for(run.terms.spec.agent, model, self._fail), self._fail
        )
        super().__init__(_Door(self._director))

    @property
    def now(self) -> datetime:
        return datetime.fromtimestamp(self._clock.now() / 1e6, UTC)

    async def advance(self, seconds: float | timedelta = 0, *, while_at_work: bool = False) -> None:
        """Passes time. Whatever falls due happens in its order, and runs go on as far as they can."""
        seconds = seconds.total_seconds() if isinstance(seconds, timedelta) else seconds
        if not 0 <= seconds < math.inf:
            raise ValueError(f"time can only go on, by a finite number of seconds, not {seconds!r}")
        async with self._advancing:
            await self._settle(while_at_work)
            end = self._clock.now() + round(seconds * 1e6)
            while self._clock.now() < end:
                self._clock.jump_to(min(end, self._clock.next_alarm or end))
                await self._settle(while_at_work)

    async def crash(self) -> None:
        """Kills the engine where it stands, and starts another on the same store."""
        if self._door.is_closed:
            raise closed()
        self._kill()
        await self._restart()
        self._door.raise_failure()

    async def _start(self) -> None:
        opening = bootstrap.open_engine(self._settings, self._clock, self._folder, False, self._director)
        self._engine: Engine = await self._stack.enter_async_context(opening)
        if self._listens:
            server = await self._stack.enter_async_context(open_doors(self._engine))
            self.address = self._settings.listen = server.address
        await self._engine.start()
        self._door.gate = self._engine.gate

    def _kill(self) -> None:
        self._engine.abort()
        self._clock.cancel_alarms()
        self._door.calls.interrupt(Unavailable("UNAVAILABLE", "the engine has crashed"))

    async def _restart(self) -> None:
        async with self._restarting:
            try:
                await self._stack.aclose()
                await self._start()
            except Exception as error:
                self._fail(error)

    async def _stop(self) -> None:
        self._door.close()
        await self._tasks.stop()
        await self._stack.aclose()
        self._clock.cancel_alarms()

    async def _settle(self, while_at_work: bool) -> None:
        async def settle() -> None:
            async with self._restarting:
                is_still = await self._director.settle(MOMENT_SECONDS if while_at_work else PATIENCE_SECONDS)
            if not (is_still or while_at_work):
                raise AssertionError(STILL_AT_WORK)

        while True:
            with suppress(Unavailable):  # It has crashed meanwhile.
                return await self._door.wait(None, settle)

    async def _skip_ahead(self) -> None:
        door, clock = self._door, self._clock
        while True:
            while not door.waiters:
                await door.has_waiters.wait()
            await self._director.settle()
            is_busy = door.other_calls or self._advancing.locked() or self._restarting.locked()
            if door.waiters and clock.next_alarm and not is_busy:
                clock.jump_to(clock.next_alarm)
            else:
                await door.has_waiters.wait(timeout=0.01)

    def _fail(self, error: BaseException) -> None:
        if not self._door.failure:
            self._door.failure = error
            self._door.calls.interrupt(error)


@asynccontextmanager
async def simulate(
    *members: Member, model: models.Model | str | None = None, deps: Any = None, **settings: Any
) -> AsyncIterator[Simulation]:
    """Like `serve`, but on a virtual clock, and with every run replayed at each of its waits.

    `model` is a function that answers for every provider. A member replaces an earlier one of its name.
    """
    function, named = (None, model) if isinstance(model, str) else (model, "simulated" if model else "")
    async with AsyncExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="runtree-"))
        own = {"db": f"sqlite:///{scratch}/test.db", "model": named or ""}
        chosen = read_settings(DEFAULTS | own | settings)
        chosen.allow_any_tenant()
        chosen.rest_after_seconds = FOR_EVER_SECONDS  # A tree at rest would have no alarm to skip to.
        if function:
            models.redirect(chosen)
        folder = _last_of_each_name(gather(members, chosen, deps))
        simulation = Simulation(chosen, folder, function, "listen" in settings)
        stack.callback(end_idle_threads)
        stack.push_async_callback(simulation._stop)
        await simulation._start()
        stack.enter_context(aborting_with_the_loop(simulation._kill, simulation._door.close))
        simulation._tasks.start(simulation._skip_ahead())
        yield simulation
        if not simulation._door.is_closed:
            await simulation._settle(while_at_work=True)  # Runs that still wait are replayed too.
        simulation._door.raise_failure()


def _last_of_each_name(folder: Folder) -> Folder:
    folder.agents = list({agent.name: (source, agent) for source, agent in folder.agents}.values())
    folder.tools = list({tool.function.__name__: (source, tool) for source, tool in folder.tools}.values())
    folder.lifespans = [] if folder.deps is not None else folder.lifespans[-1:]
    return folder
