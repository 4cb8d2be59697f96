"""Stores the large values that a tree has taken out of its events, and puts them back for their readers."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from typing import TypeVar

from runtree.errors import Unavailable, refusal
from runtree.v1.payload_pb2 import Blob
from runtree_service.domain.tree import large
from runtree_service.domain.tree.large import Slot, Unstored
from runtree_service.domain.tree.tree import Tree
from runtree_service.store.blobs.holds import Holder, Whose
from runtree_service.store.store import Store

T = TypeVar("T")

# Of one outcome, or of one message to a model. Protobuf ends at twice as much.
MAX_BYTES_AT_ONCE = 2**30
FIRST_PAUSE_SECONDS, MAX_PAUSE_SECONDS = 0.1, 2


class Values:
    def __init__(self, store: Store) -> None:
        self._store = store

    async def store(self, tree: Tree, unstored: Unstored) -> None:
        blobs, terms = self._store.blobs, tree.root.terms
        whose, holder = Whose(terms.tenant, terms.user), Holder(tree.id, unstored.sequence)
        for data in unstored.values.values():
            await self._store.call_blobs(blobs.put, whose, holder, data)
        if others := unstored.file_ids - unstored.values.keys():
            await self._store.call_blobs(blobs.hold, whose, holder, others)

    async def read(
        self, tenant: str, blobs: Iterable[Blob], tree: Tree | None = None, beside: int = 0
    ) -> dict[str, bytes]:
        """By their ids. `tree` is for those that may not be stored yet. `beside` is the bytes read so far."""
        wanted = list(blobs)
        if (size := beside + sum(blob.size for blob in wanted)) > MAX_BYTES_AT_ONCE:
            why = f"{size:,} bytes of values are over the limit of {MAX_BYTES_AT_ONCE:,} at once"
            raise refusal("TOO_LARGE", f"{why}: spawn in poll mode, and poll fewer children at a time")
        found = tree.values_at_hand() if tree else {}
        for blob in wanted:
            if blob.file_id not in found:
                whose = Whose(tenant, blob.user)
                found[blob.file_id] = await self._store.call_blobs(
                    self._store.blobs.read, whose, blob.file_id
                )
        return {blob.file_id: found[blob.file_id] for blob in wanted}

    async def fill(self, tenant: str, slots: Sequence[Slot], tree: Tree | None = None) -> None:
        large.fill(slots, await self.read(tenant, (slot.blob for slot in slots), tree))


async def through_outages(work: Callable[[], Awaitable[T]]) -> T:
    """For a run, which an outage of the database or the bucket costs only time."""
    pause = FIRST_PAUSE_SECONDS
    while True:
        with suppress(Unavailable):
            return await work()
        await asyncio.sleep(pause)
        pause = min(2 * pause, MAX_PAUSE_SECONDS)
