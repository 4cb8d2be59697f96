"""Starts, wakes and stops this process's runs, as their events are committed."""

import logging
from collections.abc import Mapping, Sequence

from runtree.admission.permits import Permits
from runtree.runs import ENDS
from runtree.v1.event_pb2 import HOLD_UP_NO_HOST, RUNNER_JOB, HeldUp, RunEvent
from runtree.v1.run_pb2 import Error
from runtree_service.domain.budgets import reservations
from runtree_service.domain.lifecycle import wall
from runtree_service.domain.lifecycle.wall import Times
from runtree_service.domain.questions import questions
from runtree_service.domain.rules.rules import Rules, carrier_of
from runtree_service.domain.tree.run import Run
from runtree_service.engine.daily_caps import DailyCaps
from runtree_service.engine.garbage import GarbageCollector
from runtree_service.engine.limits import SharedLimits
from runtree_service.engine.owning.live import IN_PROCESS, Listener, LiveTree
from runtree_service.engine.reading.past import PastRuns
from runtree_service.engine.reading.reader import Readers
from runtree_service.engine.running.crash_isolation import CrashIsolation
from runtree_service.engine.running.execution import Execution, Runner
from runtree_service.engine.secrets import SecretFinder
from runtree_service.store.store import Store

log = logging.getLogger("runtree.engine")

INTERRUPTED = Error(reason="INTERRUPTED", message="the server stopped during the call")


class Launcher(Listener):
    """Has one execution for each started run of a code or model agent."""

    def __init__(
        self,
        runners: Mapping[str, Runner],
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
        self._runners = runners
        self._rules = rules
        self._for_each = (rules, past, readers, caps, permits, store, isolation, limits, secrets, garbage)
        self._executions: dict[Run, Execution] = {}

    def adopted(self, live: LiveTree, crashed: bool) -> None:
        for run in [run for run in live.tree.runs.values() if run.started_at is not None]:
            if run.terms.runner in IN_PROCESS:  # A worker's calls go on.
                live.decide(reservations.abandon, run, INTERRUPTED)
            self._launch(live, run, crashed)

    def committed(self, live: LiveTree, events: Sequence[RunEvent]) -> None:
        changed: dict[Run, None] = {}
        verbose = log.isEnabledFor(logging.DEBUG)
        for event, kind in zip(events, live.last_kinds, strict=True):
            run = live.tree.runs[event.run_id]
            if verbose and (kind == "started" or kind in ENDS):
                log.debug("%s", kind, extra={"run_id": run.id})
            if kind in ("started", "continued"):
                self._launch(live, run, crashed=False)
            elif kind in ENDS or (kind in ("stopping", "cleaned_up", "continuing") and not run.cleaning):
                self._stop(run)
            elif kind == "unparked" and event.unparked.HasField("answer"):
                self._stop(run)
                self._launch(live, run, crashed=False)
            elif kind == "question_closed":
                changed |= dict.fromkeys(questions.concerned(run, event))
            elif kind != "output_delta":
                changed[run] = None
        for run in changed:
            if run in self._executions:
                self._executions[run].wake()

    def dropped(self, live: LiveTree) -> None:
        for run in live.tree.runs.values():
            self._stop(run)

    def agents_wait(self, live: LiveTree) -> bool:
        """Whether each agent that the tree has begun here is running and only waits, or has been parked."""
        return all(
            run in self._executions and self._executions[run].only_waits
            for run in live.tree.runs.values()
            if run.started_at is not None and run.needs_host and run.terms.runner in IN_PROCESS
        )

    def replay(self, live: LiveTree, run: Run) -> bool:
        """Starts its code again from the top, as after a rest, if that would cut no work short."""
        execution = self._executions.get(run)
        if run.done or not (execution and execution.code_may_leave and execution.code_may_leave()):
            return False
        self._stop(run)
        self._launch(live, run, crashed=False)
        return True

    def _launch(self, live: LiveTree, run: Run, crashed: bool) -> None:
        if not live.staying or live.in_flight.draining:
            return
        if not run.needs_host or run in self._executions or run.terms.runner not in IN_PROCESS:
            return
        name = carrier_of(run.terms.spec)
        agent = self._rules.agents.get(name)
        if run.terms.runner == RUNNER_JOB or (agent and agent.runner == run.terms.runner):
            if run[Times].held_up and not run.awaits_batch:
                live.decide(wall.hold_up, run, HeldUp())
            execution = self._executions[run] = Execution(live, run, *self._for_each)
            execution.start(self._runners[name], crashed)
        else:
            live.decide(wall.hold_up, run, HeldUp(cause=HOLD_UP_NO_HOST))
            log.warning(
                "no agent %r here: the run waits for a server that has it", name, extra={"run_id": run.id}
            )

    def _stop(self, run: Run) -> None:
        if execution := self._executions.pop(run, None):
            execution.stop()
