"""The server as the host of an @agent function."""

from collections import defaultdict, deque
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing
from datetime import UTC, datetime, timedelta
from functools import cached_property, partial

from runtree.admission.permits import Permit, Permits
from runtree.agents.definitions import CodeAgent
from runtree.replay import files
from runtree.replay.calls import Call, Wait
from runtree.replay.journal import Journal
from runtree.running.invoke import invoke
from runtree.v1.action_pb2 import Action, Grant
from runtree.values.files import Tray
from runtree_service import schemas
from runtree_service.agents import secrets
from runtree_service.agents.own_timers import OwnTimers
from runtree_service.domain import tracing, views
from runtree_service.domain.commands import actions, metering
from runtree_service.domain.forks.calls import original_calls
from runtree_service.domain.lifecycle import attempts
from runtree_service.domain.tree import large
from runtree_service.engine.limits import unknown_limit
from runtree_service.engine.running.delivery import Deliveries
from runtree_service.engine.running.execution import Execution
from runtree_service.engine.tasks import Tasks
from runtree_service.engine.user_files import may_name_files
from runtree_service.engine.values import through_outages
from runtree_service.engine.waiting import Bell

EPOCH = datetime.fromtimestamp(0, UTC)


async def run_code(agent: CodeAgent, execution: Execution, places: Permits | None = None) -> None:
    """`places` are those of the model that each of its steps calls."""
    run, host = execution.run, _Host(execution, places)
    if slots := large.left_out(assignment := views.assignment(run)):
        values = await execution.read_values([slot.blob for slot in slots])
        large.fill(large.left_out(assignment := views.assignment(run)), values)  # It may be stopping by now.
        del values
    if execution.rules.tracing:
        assignment.traceparent = tracing.of_steps(run, execution.rules)
    originals = original_calls(execution.live.tree, run)
    journal = Journal(assignment, views.recorded_calls(run), originals, host, execution.scope)
    deliveries = Deliveries(execution, journal.receive)

    def is_busy() -> bool:
        return bool(own_timers.seen or host.backlog is not None or deliveries.is_reading)

    def waits() -> bool:
        """Whether replay would bring the code to just where it is, and only the log can move it on."""
        if execution.scope.closed:
            return True  # It is parked, or has returned.
        if is_busy() or attempts.is_at_work(run):
            return False
        return run.paused or journal.is_quiet

    def may_leave() -> bool:
        has_steps = execution.scope.has_step_tasks or journal.has_steps_at_work
        return not (is_busy() or execution.scope.closed or has_steps) and journal.is_quiet

    # The execution forgets these when it stops. So no cycle is left, and the run's code is freed at once.
    execution.on_wake, execution.code_waits, execution.code_may_leave = deliveries.deliver, waits, may_leave
    with OwnTimers() as own_timers, closing(deliveries):
        if run.paused:
            await execution.until(lambda: not run.paused)
        deliveries.deliver()
        await invoke(agent, journal)


class _Place:
    """One step's, which it gives up while it waits for room in a budget."""

    def __init__(self, places: Permits) -> None:
        self._places = places

    def take(self, tenant: str) -> Permit:
        self.permit = self._places.take(tenant)
        return self.permit


class _Host:
    tray: Tray

    def __init__(self, execution: Execution, places: Permits | None) -> None:
        self._places = defaultdict[int, _Place](partial(_Place, places)) if places else None
        self.backlog: deque[Action] | None = None  # Behind an action that waits for I/O or a schema.
        self.shelf: files.Shelf = execution.files
        self._execution = execution
        self._tenant = execution.run.terms.tenant
        self._has_schema = execution.run.terms.spec.HasField("output_schema_payload")

    @cached_property
    def _backlog_done(self) -> Bell:
        return Bell()

    @cached_property
    def _tasks(self) -> Tasks:
        """Not the run's own, which end with its code."""
        return Tasks()

    def send(self, action: Action) -> None:
        if self.backlog is not None:
            self.backlog.append(action)
        elif files.unstored(self.tray, action) or may_name_files(action):
            self._hold_back(action)
        elif action.HasField("step") or (action.HasField("finish") and not self._has_schema):
            self._act(action)  # The commonest actions, which meet no schema.
        elif action.HasField("spawn") and self._execution.past.unread(self._tenant, action.spawn):
            self._hold_back(action)
        else:
            try:
                schemas.Decision().attempt(self._act, action)
            except schemas.Deferred:
                self._hold_back(action)

    def _hold_back(self, action: Action) -> None:
        self.backlog = deque([action])
        self._tasks.start(self._work_off(self.backlog))

    def attempt(self, step: Call) -> AbstractAsyncContextManager[Permit]:
        if step.limit or self._places is not None or self.backlog is not None:
            return self._attempt_in_turn(step)
        reserves = step.about is not None and step.about.model_call
        return self._execution.attempt(step.number, cleans_up=lambda: step.cleans_up, reserves=reserves)

    @asynccontextmanager
    async def _attempt_in_turn(self, step: Call) -> AsyncIterator[Permit]:
        while self.backlog is not None:
            await self._backlog_done.wait()
        refusal = unknown_limit(step.limit, self._execution.limits.tables)
        limit = "" if refusal else step.limit
        place = None if self._places is None else self._places[step.number]
        async with self._execution.attempt(
            step.number, limit, place, cleans_up=lambda: step.cleans_up
        ) as permit:
            permit.refusal = refusal
            yield permit

    def now(self) -> datetime:
        return EPOCH + timedelta(microseconds=self._execution.live.clock.now())

    def reconsider(self) -> None:
        self._execution.changed.ring()

    async def find_secret(self, name: str, during: int) -> str | Wait:
        return await secrets.find(self._execution, name, during)

    async def reserve(self, action: Action, permit: Permit) -> Grant:
        execution = self._execution
        await execution.rules.models.prepare(action.reserve)
        permits = [self._places[action.during].permit, permit] if self._places else [permit]
        while True:
            live = execution.live
            await execution.caps.hold(
                live, metering.to_hold(live.tree, execution.run, action, execution.rules)
            )
            grant = execution.decide(metering.reserve, action, execution.rules)
            if grant.granted or grant.HasField("error"):
                for each in permits:
                    await each.hold()
                await execution.cleared()
                return grant
            for each in permits:
                each.give_up()
            await execution.caps.wait(live)

    async def _work_off(self, backlog: deque[Action]) -> None:
        with self._execution.live.in_flight:  # A step's record may be in it.
            while backlog:
                action = backlog.popleft()
                await self._store_files(action)
                await self._execution.past.read(self._tenant, action.spawn)
                await schemas.patiently(self._act, action)
        self.backlog = None
        self._backlog_done.ring()

    async def _store_files(self, action: Action) -> None:
        execution = self._execution
        await files.store(self.tray, action, self.shelf, lambda: not execution.stopped)

        async def check() -> None:
            if not execution.stopped:
                await execution.files.check_action(action)

        await through_outages(check)

    def _act(self, action: Action) -> None:
        execution = self._execution
        if not execution.stopped:
            try:
                execution.decide(actions.act, action, execution.rules, execution.past.known(self._tenant))
            except Exception as error:
                execution.fail(error)
            if execution.on_wake:
                execution.on_wake()
