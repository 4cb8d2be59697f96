"""Tells when a run's code has done all that it can without another outcome."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from runtree.tasks.scope import Scope

# An outcome wakes a chain of tasks, with callbacks between them. The next outcome waits until no branch has
# run for this many turns of the event loop, so that branches see the same order whether outcomes are
# seconds apart (live) or all at hand (replay).
QUIET_TURNS = 8
# A branch that polls with `asyncio.sleep(0)` is never quiet.
MAX_TURNS = 1000


class Quiet:
    """Calls back once after each stir."""

    __slots__ = (
        "_activity",
        "_callback",
        "_in_line",
        "_is_turning",
        "_reads",
        "_scope",
        "_still_for",
        "_turns",
        "is_pending",
    )

    def __init__(self, scope: Scope) -> None:
        self.is_pending = False
        self._scope = scope
        self._callback: Callable[[], None] | None = None
        self._activity = self._still_for = self._turns = self._reads = 0
        self._is_turning = False
        self._in_line: asyncio.Lock | None = None

    def stir(self, callback: Callable[[], None]) -> None:
        if not self._is_turning:
            self._is_turning = True
            self._scope.loop.call_soon(self._turn)
        self.is_pending, self._callback, self._still_for, self._turns = True, callback, 0, 0

    @asynccontextmanager
    async def put_off(self, callback: Callable[[], None]) -> AsyncIterator[None]:
        """Around a wait that is a part of the code's own work. Such waits end in the order begun."""
        self._in_line = self._in_line or asyncio.Lock()
        self._reads += 1
        self.stir(callback)
        try:
            async with self._in_line:
                yield
        finally:
            self._reads -= 1
            self.stir(callback)

    def _turn(self) -> None:
        scope = self._scope
        self._still_for = self._still_for + 1 if scope.activity == self._activity else 0
        self._activity, self._turns = scope.activity, self._turns + 1
        if scope.has_branches and self._still_for < QUIET_TURNS and self._turns < MAX_TURNS:
            scope.loop.call_soon(self._turn)
            return
        self._is_turning = False
        if self._reads:
            return
        callback, self._callback, self.is_pending = self._callback, None, False
        assert callback
        callback()
