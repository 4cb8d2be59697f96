"""Stands inside a simulated engine: it replays runs at their waits, and knows when only timers are left."""

import asyncio
import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import Context

from runtree.errors import Unavailable, from_proto
from runtree.metered.stand_ins import StandIn, stand_in
from runtree.v1.event_pb2 import RUNNER_WORKER, RunEvent
from runtree_service.bootstrap import Insider, Insides
from runtree_service.domain.calls.calls import Calls
from runtree_service.domain.lifecycle import attempts
from runtree_service.domain.tree.run import Run
from runtree_service.engine.owning.live import LiveTree
from runtree_service.engine.running.execution import Execution, Runner
from runtree_service.lanes import lane

# The events that begin a wait, and those that end one: at its beginning a run may not be ready for a replay.
WAITS = frozenset({"sleeping", "receiving", "question_asked", "awaiting", "attempt_failed"}) | {
    *("woke", "received", "question_closed", "collected", "attempt_due")
}
# A run is replayed at each wait until it has made so many calls, and then whenever it has made twice as many.
EACH_WAIT = 200
# The engine is at rest if it stays so for this many turns of the event loop.
STILL_TURNS = 10
POLL_SECONDS = 0.001


class Parked(AssertionError):
    """A run's code did something else when it was replayed."""


class Director(Insider):
    """It outlasts the engines that it is put in."""

    def __init__(self, models: Callable[[Run], StandIn], on_failure: Callable[[BaseException], None]) -> None:
        self.contexts: dict[str, Context] = {}  # The test's, by the key of the start that it made there.
        self.latest_context = Context()
        self.commits = 0
        self.before_commit: Callable[[], None] = lambda: None
        self._models, self._on_failure = models, on_failure
        self.steps_that_wait: Counter[str] = Counter()  # For other runs' results, by their own tree.
        self._replayed: Counter[str] = Counter()  # How many calls each run had made then.

    def enter(self, insides: Insides) -> None:
        self._insides = insides
        insides.store.writer.before_commit = lambda: self.before_commit()

    def around(self, runner: Runner) -> Runner:
        async def run(execution: Execution) -> None:
            key = execution.live.tree.root.terms.idempotency_key
            for variable, value in self.contexts.get(key, self.latest_context).items():
                if variable is not lane:
                    variable.set(value)
            stand_in.set(self._models(execution.run))
            await runner(execution)

        return run

    def committed(self, live: LiveTree, events: Sequence[RunEvent]) -> None:
        self.commits += 1
        waiting: dict[Run, None] = {}
        for event, kind in zip(events, live.last_kinds, strict=True):
            run = live.tree.runs[event.run_id]
            if kind == "parked":
                self._on_failure(_parked(run, event))
            elif kind in WAITS:
                waiting[run] = None
        for run in waiting:
            calls, then = len(run[Calls].numbered), self._replayed[run.id]
            if calls >= (then + 1 if then < EACH_WAIT else 2 * then) and self._insides.launcher.replay(
                live, run
            ):
                self._replayed[run.id] = calls

    async def settle(self, patience: float = math.inf) -> bool:
        """Waits until only timers are left. False if it gave up, after so many seconds without a commit."""
        loop, still, commits, since = asyncio.get_running_loop(), 0, -1, 0.0
        while still < STILL_TURNS:
            if commits != self.commits:
                commits, since = self.commits, loop.time()
            if loop.time() > since + patience:
                return False
            still = still + 1 if self._is_at_rest() else 0
            if still == 1 and self._has_queued_runs():
                with suppress(Unavailable):  # It has crashed meanwhile.
                    await self._insides.queues.survey()
            await asyncio.sleep(0 if still else POLL_SECONDS)
        return True

    def _is_at_rest(self) -> bool:
        insides = self._insides
        if insides.store.is_busy or not insides.store.available:
            return False
        if insides.queues.is_busy and self._has_queued_runs():
            return False
        return all(map(self._only_waits, insides.owner.trees.values()))

    def _has_queued_runs(self) -> bool:
        trees = self._insides.owner.trees.values()
        return any(run.queued_sequence for live in trees for run in live.tree.runs.values())

    def _only_waits(self, live: LiveTree) -> bool:
        if steps := self.steps_that_wait[live.tree.id]:
            return steps >= len(live.in_flight)
        if any(run.awaits_batch and not run.ended for run in live.tree.runs.values()):
            return False  # Its provider goes by the real time.
        return live.idle and self._insides.launcher.agents_wait(live) and not _workers_work(live)


def _workers_work(live: LiveTree) -> bool:
    runs = live.tree.runs.values() if live.tree.has_worker_runs else ()
    return any(
        run.terms.runner == RUNNER_WORKER and not run.done and attempts.is_at_work(run) for run in runs
    )


def _parked(run: Run, event: RunEvent) -> Parked:
    error = event.parked.error
    return Parked(
        f"the agent {run.terms.spec.agent!r} does something else when it is replayed, so in production "
        f"its run would be parked: {from_proto(error)}\n{error.traceback}".strip()
    )
