"""Which outcomes a run's code may be given next, in the server and in a worker alike."""

from collections import deque
from collections.abc import Callable

from runtree.errors import RuntreeError
from runtree.v1.action_pb2 import Outcome
from runtree_service.domain import views
from runtree_service.domain.calls import calls, retries
from runtree_service.domain.calls.calls import Calls
from runtree_service.domain.tree import large
from runtree_service.domain.tree.run import Run
from runtree_service.engine.running.execution import Execution
from runtree_service.engine.tasks import Tasks


def outcomes_after(delivered: int, run: Run, durable: int) -> tuple[list[Outcome], int]:
    """In log order, with the count to go on from. A paused run gets none, so its code stops where it is."""
    news, outcomes = run[Calls].news, []
    while delivered < len(news) and not run.paused:
        call, event = news[delivered]
        # A step's record may share the run's next commit, since the next attempt waits for that.
        if event.sequence > durable and not event.HasField("step_finished"):
            break
        delivered += 1
        if event.HasField("stopping"):
            outcomes.append(Outcome(stop=True))
        elif event is call.answer:
            outcomes += [views.outcome(run, call)] * (call.cancelled is None)
        elif not (calls.is_over(run, call.number) or retries.is_backing_off(run, call.number)):
            outcomes.append(Outcome(call=call.number, due=event.attempt_due))
    return outcomes, delivered


class Deliveries:
    """Hands code in this process its outcomes. While a large value is read, those behind it wait."""

    __slots__ = ("_count", "_execution", "_receive", "_tasks", "_waiting")

    def __init__(self, execution: Execution, receive: Callable[..., None]) -> None:
        self._execution, self._receive = execution, receive
        self._count = 0
        self._waiting: deque[Outcome] | None = None
        self._tasks: Tasks | None = None

    @property
    def is_reading(self) -> bool:
        return bool(self._waiting)

    def deliver(self) -> None:
        run = self._execution.run
        if self._count == len(run[Calls].news):
            return
        outcomes, self._count = outcomes_after(self._count, run, self._execution.live.durable)
        if self._waiting:
            self._waiting += outcomes
        elif any(map(large.left_out, outcomes)):
            self._waiting, self._tasks = deque(outcomes), Tasks()
            self._tasks.start(self._read(self._waiting))
        else:
            self._receive(*outcomes)

    def close(self) -> None:
        if self._tasks:
            self._tasks.cancel()

    async def _read(self, waiting: deque[Outcome]) -> None:
        """One at a time, so that a replay never has all its values in memory."""
        try:
            while waiting:
                if slots := large.left_out(waiting[0]):
                    large.fill(slots, await self._execution.read_values([slot.blob for slot in slots]))
                self._receive(waiting.popleft())
        except RuntreeError as error:
            self._execution.fail(error)
