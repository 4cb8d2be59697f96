"""This replica's part in the shared limits: its own calls, and those of its workers."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from functools import partial

from runtree.admission.queues import LimitQueues, Start
from runtree.errors import RuntreeError, refusal
from runtree_service.clock import Timer
from runtree_service.engine.capacity import LimitTable
from runtree_service.engine.tasks import Tasks
from runtree_service.engine.waiting import Bell
from runtree_service.store import limits
from runtree_service.store.store import Store

POLL_SECONDS, TIDY_SECONDS = 0.5, 30
MAX_AHEAD, AHEAD_SECONDS = 64, 0.25


def unknown_limit(name: str, known: Mapping[str, LimitTable]) -> RuntreeError | None:
    if not name or name in known:
        return None
    return refusal("UNKNOWN_LIMIT", f"there is no limit {name!r}: add it under [limits] in runtree.toml")


@dataclass
class _Calls:
    """Those under one key of one limit."""

    held: int = 0
    waiting: dict[asyncio.Future[None], float] = field(default_factory=dict)  # Each with when it began.
    has_changed: bool = False  # Since it was last settled with the store.
    settled_under: str = ""  # The lease.
    settled_at: float = 0
    timer: Timer | None = None


class SharedLimits:
    """Settles each limit with the store in rounds, each for all the calls that have come and gone."""

    def __init__(self, tables: Mapping[str, LimitTable], store: Store, changed: Bell) -> None:
        self.tables = tables
        self._queues = LimitQueues()
        self.changed = changed  # Other replicas ring it too.
        self._store = store
        self._calls: dict[tuple[str, str], _Calls] = {}
        self._draining = False

    def start(self, tasks: Tasks) -> None:
        if self.tables:
            tasks.repeat(self._settle_all, self.changed, every=POLL_SECONDS)
            tasks.repeat(lambda: self._store.call(limits.forget_paces, self._store.db), Bell(), TIDY_SECONDS)

    async def drain(self) -> None:
        """Lets no more calls in, and returns when none holds a limit."""
        self._draining = True
        for calls in self._calls.values():
            self._note_change(calls)
        while any(calls.held for calls in self._calls.values()):
            await self.changed.wait()

    def ask_ahead(self, name: str) -> int:
        """How many of a host's calls may be between asking and starting."""
        table = self.tables[name]
        paced = math.ceil(table.per_second * AHEAD_SECONDS) if table.per_second else MAX_AHEAD
        return min(table.concurrency or MAX_AHEAD, paced, MAX_AHEAD)

    @contextmanager
    def turn(self, name: str, key: str, since: float) -> Iterator[asyncio.Future[None]]:
        """The limit is held from when the future is done to the end of the block."""
        calls = self._calls.setdefault((name, key), _Calls())
        turn = asyncio.get_running_loop().create_future()
        calls.waiting[turn] = min(since, self._store.clock.now() / 1e6)
        self._note_change(calls)
        try:
            yield turn
        finally:
            if calls.waiting.pop(turn, None) is None:
                calls.held -= 1
            self._note_change(calls)

    def hold(
        self, name: str, key: str, wanted: Callable[[], bool], tenant: str
    ) -> AbstractAsyncContextManager[Start | None]:
        """For a call in this process."""
        return self._queues.hold((name, key), partial(self._ask, name, key), wanted, tenant)

    @asynccontextmanager
    async def _ask(self, name: str, key: str, since: float) -> AsyncIterator[int]:
        with self.turn(name, key, since) as turn:
            await asyncio.shield(turn)
            yield self.ask_ahead(name)

    def _note_change(self, calls: _Calls) -> None:
        calls.has_changed = True
        self.changed.ring()

    async def _settle_all(self) -> None:
        for (name, key), calls in list(self._calls.items()):
            if self._needs_settling(self.tables[name], calls):
                await self._settle(name, key, calls)
            if not (calls.held or calls.waiting or calls.has_changed):
                del self._calls[name, key]

    def _needs_settling(self, table: LimitTable, calls: _Calls) -> bool:
        """So that a round costs little for the many keys that cannot move."""
        if calls.has_changed or calls.settled_under != self._store.lease.id:
            return True
        if not calls.waiting or calls.held >= (table.concurrency or math.inf):
            return False
        return not calls.timer or self._store.clock.monotonic() > calls.settled_at + POLL_SECONDS

    async def _settle(self, name: str, key: str, calls: _Calls) -> None:
        store, table, replica = self._store, self.tables[name], self._store.lease.id
        share = limits.Share(calls.held, [calls.waiting[turn] for turn in self._next(calls)])
        calls.has_changed, calls.settled_under = False, ""
        grant = await store.call(
            limits.settle, store.db, replica, f"{name}/{key}", share, table.concurrency, table.per_second
        )
        if replica != store.lease.id or not store.lease.live:
            calls.has_changed = True
            return
        calls.settled_under, calls.settled_at = replica, store.clock.monotonic()
        for turn in self._next(calls)[: grant.calls]:
            del calls.waiting[turn]
            calls.held += 1
            turn.set_result(None)
        if calls.timer:
            calls.timer.cancel()
            calls.timer = None
        if calls.waiting and grant.next_in:
            loop = asyncio.get_running_loop()
            calls.timer = loop.call_later(grant.next_in + 0.001, self._note_change, calls)

    def _next(self, calls: _Calls) -> list[asyncio.Future[None]]:
        return [] if self._draining else sorted(calls.waiting, key=calls.waiting.__getitem__)
