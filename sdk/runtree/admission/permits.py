"""Bounds how much runs at once."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack
from functools import partial

from runtree.admission.fairness import Places, Turns


class HeldLimit:
    """An attempt's hold on a shared limit, which is all that is in `held`.

    `take` puts it there again, and gives what to call as the attempt goes on.
    """

    def __init__(
        self, held: AsyncExitStack, take: Callable[[], Awaitable[Callable[[], None] | None]]
    ) -> None:
        self._held, self._take = held, take
        self._is_held = True
        self._in_turn = asyncio.Lock()  # Or two tasks of one attempt would wait for each other's hold.

    async def give_up(self) -> None:
        self._is_held = False
        await self._held.aclose()

    async def hold(self, then: Callable[[], Awaitable[None]]) -> None:
        async with self._in_turn:
            start = None if self._is_held else await self._take()
            self._is_held = True
            await then()
            if start:
                start()


class Permit:
    """One attempt's. It is held inside `async with`, where it can be given up for a wait and taken again."""

    __slots__ = ("_acquire", "_ended", "_held", "_release", "limit", "on_start", "refusal")

    def __init__(self, acquire: Callable[[], Awaitable[None]], release: Callable[[], None]) -> None:
        self._acquire, self._release = acquire, release
        self._held = self._ended = False
        self.limit: HeldLimit | None = None
        self.on_start: Callable[[], None] = lambda: None  # Tells its shared limit, if it has one.
        self.refusal: Exception | None = None  # The attempt is to fail with this, and not run.

    async def __aenter__(self) -> "Permit":
        await self.hold()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._ended = True
        self.give_up()

    async def hold(self) -> None:
        if not (self._held or self._ended):
            await self._acquire()
            if self._held or self._ended:  # Another task of the same attempt got there first.
                self._release()
            else:
                self._held = True

    def give_up(self) -> None:
        if self._held:
            self._held = False
            self._release()

    async def step_aside(self, wait: Callable[[], Awaitable[object]]) -> None:
        """For a wait that may take days. Others have the attempt's shared limit meanwhile, too."""
        self.give_up()
        if self.limit:
            await self.limit.give_up()
        await wait()
        await (self.limit.hold(then=self.hold) if self.limit else self.hold())
        if self.limit and self._ended:  # This task has outlived its attempt.
            await self.limit.give_up()


class Permits:
    """So many places, for which tenants wait in turns."""

    def __init__(self, count: int, share: float = 1, limits: Mapping[str, int] | None = None) -> None:
        self._places = Places(count, share, limits)
        self._turns: Turns[asyncio.Future[None]] = Turns()
        self.has_room = self._places.has_room

    @property
    def waiting(self) -> int:
        return len(self._turns)

    def take(self, tenant: str = "") -> Permit:
        return Permit(partial(self._acquire, tenant), partial(self._release, tenant))

    def add(self, count: int) -> None:
        self._places.free += count
        self._serve()

    async def _acquire(self, tenant: str) -> None:
        if self.has_room(tenant):
            self._places.count(tenant, 1)
            return
        turn = asyncio.get_running_loop().create_future()
        self._turns.put(tenant, turn)
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self._release(tenant)
            raise

    def _release(self, tenant: str) -> None:
        self._places.count(tenant, -1)
        self._serve()

    def _serve(self) -> None:
        while self._places.free and (served := self._turns.take(self.has_room)):
            tenant, turn = served
            if not turn.cancelled():
                self._places.count(tenant, 1)
                turn.set_result(None)
