"""Where one host's calls wait for the shared limits, in the server and in a worker alike."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager, contextmanager

from runtree.admission.permits import Permits
from runtree.runs import NOTICEABLE
from runtree.v1.event_pb2 import HOLD_UP_QUEUE, HeldUp

# Takes when the call came to the front. Holds the limit, and gives its `ask_ahead`.
Ask = Callable[[float], AbstractAsyncContextManager[int]]
Start = Callable[[], None]


class _Queue:
    def __init__(self) -> None:
        self.front = Permits(1)
        self.calls = 0
        self._width = 1

    def widen(self, width: int) -> None:
        if self._width < width:
            self.front.add(width - self._width)
            self._width = width


class LimitQueues:
    """Only the calls at the front of a queue ask for the limit, and they stay there until they start.

    So a long queue costs the store nothing, and calls that have the limit but wait for a permit cannot
    pile up and then start all at once. Tenants come to the front in turns, and no host's backlog goes
    ahead of another host's call.
    """

    def __init__(self) -> None:
        self._queues: defaultdict[tuple[str, str], _Queue] = defaultdict(_Queue)

    @asynccontextmanager
    async def hold(
        self, name_and_key: tuple[str, str], ask: Ask, wanted: Callable[[], bool], tenant: str = ""
    ) -> AsyncIterator[Start | None]:
        """Gives what to call as the call starts, or None if it was no longer wanted at its turn."""
        queue = self._queues[name_and_key]
        queue.calls += 1
        try:
            async with queue.front.take(tenant) as at_front:
                if wanted():
                    async with ask(time.time()) as width:
                        queue.widen(width)
                        yield at_front.give_up
                else:
                    yield None
        finally:
            queue.calls -= 1
            if not queue.calls:
                del self._queues[name_and_key]


def unlimited() -> None:
    """The `Start` of a call that does not wait."""


class QueueTime:
    """Keeps the time that a run's calls wait for limits and permits out of its default wall limit.

    The log hears of it only when enough has added up to matter.
    """

    def __init__(self, wall_seconds: float, tell: Callable[[HeldUp], object]) -> None:
        self._enough = wall_seconds * NOTICEABLE
        self._tell = tell
        self._waiting = 0
        self._untold = self._since = 0.0
        self._timer: asyncio.TimerHandle | None = None

    @contextmanager
    def waiting(self) -> Iterator[Callable[[], None]]:
        """Gives what to call when the wait is over."""
        self._begin()
        with ExitStack() as wait:
            wait.callback(self._end)
            yield wait.close

    def _begin(self) -> None:
        self._waiting += 1
        if self._waiting == 1:
            loop = asyncio.get_running_loop()
            self._since = loop.time()
            self._timer = loop.call_later(self._enough - self._untold, self._is_enough)

    def _end(self) -> None:
        self._waiting -= 1
        if self._waiting:
            return
        if self._timer:
            self._timer.cancel()
            self._untold += asyncio.get_running_loop().time() - self._since
        else:
            self._tell(HeldUp())

    def _is_enough(self) -> None:
        held_up = HeldUp(cause=HOLD_UP_QUEUE)
        waited = self._untold + asyncio.get_running_loop().time() - self._since
        held_up.uncounted.FromMicroseconds(round(waited * 1e6))
        self._timer, self._untold = None, 0
        self._tell(held_up)
