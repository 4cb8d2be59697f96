"""Keeps the index of words current, with the time that runs leave. Whoever searches brings it up first."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from runtree.errors import Unavailable
from runtree.v1.run_service_pb2 import RunFilter
from runtree_projections import search
from runtree_projections.sql import MissingTable
from runtree_service.engine.tasks import repeat
from runtree_service.engine.waiting import Bell
from runtree_service.lanes import REPLICA, in_lane
from runtree_service.store.searching import large_values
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
        """Afterwards, it has all that was committed before, but for large values. Returns that position."""
        head = await self._store.call(self._store.log.head)
        while await self._batch(head) < head:
            pass
        return head

    async def catch_up_for(self, tenant: str, user: str | None, which: RunFilter) -> int:
        """With the large values that this search could find, so only their readers depend on a bucket."""
        head = await self.catch_up()
        while await self._read_large(tenant, (which.user or None) if user is None else user, head):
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
        target = await self._store.call(self._store.log.head)

        async def is_behind() -> bool:
            return await self._batch(target) < target

        await self._paced(is_behind)
        with suppress(Unavailable):  # They stay unread until the next time.
            await self._paced(lambda: self._read_large(None, None, target))

    async def _paced(self, batch: Callable[[], Awaitable[bool]]) -> None:
        """A batch says whether there may be more."""
        lease, clock, has_more = self._store.lease, self._store.clock, True
        while has_more and all(lease.id < peer for peer in lease.peers):
            began = clock.monotonic()
            has_more = await batch()
            await self._rest(clock.monotonic() - began)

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
                return await store.call(index_batch, store.log, head)

    async def _read_large(self, tenant: str | None, user: str | None, until: int) -> bool:
        store = self._store
        if events := await store.call(
            search.unread, store.db, tenant, user, until, large_values.BATCH_EVENTS
        ):
            await store.call_blobs(large_values.index, store.log, store.blobs, events)
        return bool(events)
