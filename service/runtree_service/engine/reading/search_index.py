"""Keeps the index of words current, with the time that runs leave. Whoever searches brings it up first."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from runtree_projections import search
from runtree_projections.sql import MissingTable
from runtree_service.engine.tasks import repeat
from runtree_service.engine.waiting import Bell
from runtree_service.lanes import REPLICA, in_lane
from runtree_service.store.searching.indexing import index_batch
from runtree_service.store.store import Store

T = TypeVar("T")

GATHER_SECONDS = 5
# While the log grows, indexing takes at most this share of the time.
BUSY_SHARE = 0.03
# It counts as growing from so many events a second.
BUSY_EVENTS = 500


class SearchIndex:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = asyncio.Lock()

    async def run(self, log_moved: Bell) -> None:
        await asyncio.sleep(GATHER_SECONDS)
        await repeat(self._keep_up, log_moved, every=60, rest=GATHER_SECONDS)

    async def catch_up(self) -> int:
        """Afterwards, it has all that was committed before the call. Returns that position."""
        head = await self._store.call(self._store.log.head)
        while await self._batch(head) < head:
            pass
        return head

    def if_whole(self, query: Callable[[], T], at_least: int) -> T | None:
        """In a thread of the store. None if the index has been dropped meanwhile."""
        try:
            answer = query()
        except MissingTable:
            return None
        return answer if search.position(self._store.db) >= at_least else None

    async def _keep_up(self) -> None:
        """The live replica with the lowest id does it."""
        store, clock = self._store, self._store.clock
        target = await store.call(store.log.head)
        while all(store.lease.id < peer for peer in store.lease.peers):
            began = clock.monotonic()
            is_done = await self._batch(target) >= target
            took = clock.monotonic() - began
            await self._rest(took)
            if is_done:
                return

    async def _rest(self, took: float) -> None:
        """For as long as the batch took, and then for as long as the log keeps growing, up to its share."""
        store, left = self._store, took / BUSY_SHARE - took
        head, seconds = await store.call(store.log.head), took
        while left > 0:
            await asyncio.sleep(seconds)
            before, head, left = head, await store.call(store.log.head), left - seconds
            if head - before < BUSY_EVENTS * seconds:
                return
            seconds = min(left, 1)

    async def _batch(self, head: int) -> int:
        store = self._store
        async with self._lock:
            with in_lane(REPLICA):  # Other tenants wait for the lock.
                return await store.call_blobs(index_batch, store.log, store.blobs, head)
