"""A worker as one run's host."""

import asyncio
import contextvars
import time
from collections import deque
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractContextManager, AsyncExitStack, asynccontextmanager, nullcontext
from datetime import UTC, datetime
from functools import partial
from typing import Protocol

from runtree.admission.in_flight import InFlight
from runtree.admission.permits import HeldLimit, Permit, Permits
from runtree.admission.queues import QueueTime, Start, unlimited
from runtree.agents.definitions import CodeAgent
from runtree.errors import AccessDenied, RuntreeError, Unavailable, refusal
from runtree.replay import files
from runtree.replay.calls import Call, Wait
from runtree.replay.journal import Journal
from runtree.running.invoke import invoke
from runtree.runs import MAX_ACTION_BYTES
from runtree.tasks.scope import Scope
from runtree.v1.action_pb2 import Action, Grant
from runtree.v1.event_pb2 import HeldUp
from runtree.v1.run_service_pb2 import FinishRunRequest
from runtree.v1.secret_pb2 import GetSecretRequest, GetSecretResponse
from runtree.v1.worker_service_pb2 import ActResponse, RecordedCall, RunUpdate
from runtree.values.files import Tray
from runtree.worker.limits import RemoteLimits

# An admission that came with the run's news is as good as an answer for this long.
ADMISSION_SECONDS = 0.1
# How often a step asks again for room in a budget.
FIRST_POLL_SECONDS, MAX_POLL_SECONDS = 0.02, 0.5

# The response to the request that an action went in.
Answer = asyncio.Future[ActResponse]


class Outlet(Protocol):
    """What a run needs of its line to the server."""

    valid_until: float
    limits: RemoteLimits

    def waiting(self, run: "WorkerHost") -> AbstractContextManager[None]: ...

    async def get_secret(self, request: GetSecretRequest) -> GetSecretResponse: ...

    def post(self, run: "WorkerHost", action: Action, answer: Answer | None = None) -> None: ...


class WorkerHost:
    """One claim of one run."""

    def __init__(self, line: Outlet, permits: Permits, shelf: files.Shelf, run_id: str, claim: int) -> None:
        self.run_id, self.claim = run_id, claim
        self.in_flight = InFlight()
        self.shelf, self.tray = shelf, Tray()
        self._backlog: deque[tuple[Action, Answer | None]] = deque()  # Its first waits for files.
        self._storing: asyncio.Task[None] | None = None
        self._line = line
        self._permits = permits
        self._scope = Scope(run_id)
        self._recorded: list[RecordedCall] = []
        self._originals: list[RecordedCall] = []
        self._journal: Journal | None = None
        self._admitted_until = 0.0
        self._unheard = False  # It has sent something that the server's latest news may not reflect.
        self._resumed = asyncio.Event()

    def hear(self, update: RunUpdate, agents: Mapping[str, CodeAgent]) -> None:
        fresh = update.admitted and not self._unheard
        self._admitted_until = time.monotonic() + ADMISSION_SECONDS if fresh else 0
        match update.WhichOneof("kind"):
            case "recorded":
                self._recorded.append(update.recorded)
            case "original":
                self._originals.append(update.original)
            case "assigned":
                self._queue_time = QueueTime(update.assigned.max_wall_seconds, self._held_up)
                self._journal = Journal(update, self._recorded, self._originals, self, self._scope)
                self._scope.start(invoke(agents[update.assigned.agent], self._journal))
            case "outcome":
                assert self._journal
                self._journal.receive(update.outcome)
            case "resumed":
                self.reconsider()

    def send(self, action: Action) -> None:
        kind = action.WhichOneof("kind")
        if (size := action.ByteSize()) > MAX_ACTION_BYTES:
            error = refusal("TOO_LARGE", f"a worker cannot send {size:,} bytes at once")
            action = Action(finish=FinishRunRequest(error=error.to_proto()))
        if kind != "text":
            # A lone branch now waits for its call's outcome, which will reflect all that it has sent.
            self._unheard = self._scope.has_branches or not action.call or kind == "cancel"
            self._admitted_until = 0
        self._post(action)

    @asynccontextmanager
    async def attempt(self, step: Call) -> AsyncIterator[Permit]:
        limit = step.limit
        while True:
            resumed, refused = self._resumed, None
            start: Start = unlimited
            async with AsyncExitStack() as held, AsyncExitStack() as permitted:
                may_queue = limit or not self._permits.has_room("")
                with self._queue_time.waiting() if may_queue else nullcontext():
                    try:
                        start = await self._hold(limit, held) if limit else unlimited
                    except RuntreeError as error:
                        refused = error
                    permit = await permitted.enter_async_context(self._permits.take())
                permit.refusal = refused
                if limit and not refused:
                    permit.limit = HeldLimit(held, partial(self._hold, limit, held, has_begun=True))
                if not self.in_flight.draining and await self._is_admitted(step.number, step.cleans_up):
                    # After a freeze, another worker may have the run: wait until the server says otherwise.
                    while time.monotonic() > self._line.valid_until:
                        await asyncio.sleep(0.02)
                    if not self.in_flight.draining:
                        start()
                        with self.in_flight:
                            yield permit
                        return
            # The server refuses a clean-up that it is asked for together with an ordinary step.
            await (asyncio.sleep(FIRST_POLL_SECONDS) if step.cleans_up else resumed.wait())

    def now(self) -> datetime:
        return datetime.now(UTC)

    def reconsider(self) -> None:
        self._resumed.set()
        self._resumed = asyncio.Event()

    def stop(self) -> None:
        self._scope.close()
        if self._storing:
            self._storing.cancel()

    def _held_up(self, held_up: HeldUp) -> None:
        if not self._scope.closed:
            self.send(Action(held_up=held_up))

    async def _hold(self, limit: str, held: AsyncExitStack, has_begun: bool = False) -> Start:
        with self._line.waiting(self):
            assert self._journal
            key = self._journal.assignment.limit_keys.get(limit, "")
            hold = self._line.limits.hold(
                limit, key, self.run_id, lambda: has_begun or not self.in_flight.draining
            )
            start = await held.enter_async_context(hold)
        self._admitted_until = 0  # The run may have been paused meanwhile.
        return start or unlimited  # A run that is draining starts nothing.

    async def _is_admitted(self, step: int, cleans_up: bool) -> bool:
        if time.monotonic() < self._admitted_until:
            return True
        response = await self._ask(Action(cleanup_attempt=step) if cleans_up else Action(attempt=step))
        return self.run_id not in (*response.lost_run_ids, *response.halted_run_ids)

    async def reserve(self, action: Action, permit: Permit) -> Grant:
        pause = FIRST_POLL_SECONDS
        while True:
            grants = (await self._ask(action)).grants
            grant = next((grant for grant in grants if grant.id == action.reserve.id), Grant())
            if grant.granted or grant.HasField("error"):
                await permit.hold()
                return grant
            permit.give_up()
            await asyncio.sleep(pause)
            pause = min(2 * pause, MAX_POLL_SECONDS)

    async def find_secret(self, name: str, during: int) -> str | Wait:
        request = GetSecretRequest(run_id=self.run_id, attempt=self.claim, name=name, during=during)
        resumed = self._resumed

        async def wait() -> None:
            with self._line.waiting(self):
                await resumed.wait()

        while True:
            try:
                return (await self._line.get_secret(request)).value or wait
            except RuntreeError as error:
                # The code must not see what is about the worker. If that lasts, the run is dropped.
                if not (isinstance(error, Unavailable | AccessDenied) or error.reason == "CLAIM_LOST"):
                    raise
            await asyncio.sleep(MAX_POLL_SECONDS)

    async def _ask(self, action: Action) -> ActResponse:
        answer: Answer = asyncio.get_running_loop().create_future()
        self._post(action, answer)
        return await answer

    def _post(self, action: Action, answer: Answer | None = None) -> None:
        if not (self._backlog or files.unstored(self.tray, action)):
            return self._line.post(self, action, answer)
        self._backlog.append((action, answer))
        if len(self._backlog) == 1:  # Not in a task of the run's own, which end with its code.
            self._storing = asyncio.create_task(self._work_off(), context=contextvars.Context())
        return None

    async def _work_off(self) -> None:
        with self.in_flight:  # A step's record may be in it.
            while self._backlog:
                await files.store(self.tray, self._backlog[0][0], self.shelf, lambda: True)
                self._line.post(self, *self._backlog.popleft())
