"""Committed events on their way to watchers.

Watchers of a tree share one window of recent events and hold only a cursor each. One that falls
behind the window reads the store, so it blocks nobody and keeps one page at most.
"""

import asyncio
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from weakref import WeakValueDictionary

from runtree.v1.event_pb2 import RunEvent
from runtree_projections.sql import END
from runtree_service.domain.tree.tree import not_found
from runtree_service.engine.owning.live import Listener, LiveTree
from runtree_service.engine.reading.copies import is_large
from runtree_service.engine.waiting import Bell
from runtree_service.store.store import Store

WINDOW, PAGE = 1024, 256
WINDOW_BYTES, PAGE_BYTES = 4 * 1024 * 1024, 1024 * 1024


class Page(list[RunEvent]):
    """Events from the store. The first of many watchers reads them for all, and they go with the last."""

    def __init__(self) -> None:
        self.reading = asyncio.Lock()


class Channel:
    """One watched tree."""

    def __init__(self, tree_id: str, store: Store) -> None:
        self.head = 0
        self.bell = Bell()
        self.watchers = 0
        self.streamed = False  # Until then, its watchers only wait for a result, and need no window.
        self.left: LiveTree | None = None  # A small tree that was dropped here, to spare a read of the log.
        self._tree_id = tree_id
        self._store = store
        self._window: list[RunEvent] = []
        self._sizes: list[int] = []
        self._pages: WeakValueDictionary[int, Page] | None = None  # By the sequence before. Most need none.

    def announce(self, head: int) -> None:
        if head > self.head:
            self.head = head
            self.bell.ring()

    def publish(self, events: Sequence[RunEvent]) -> None:
        last = self._window[-1].sequence if self._window else -1
        if events[0].sequence > last + 1:
            self._window, self._sizes, last = [], [], events[0].sequence - 1
        news = events[last + 1 - events[0].sequence :][-WINDOW:]
        self._window += news
        self._sizes += (event.ByteSize() for event in news)
        excess = max(len(self._window) - WINDOW, 0)
        size = sum(self._sizes[excess:])
        while size > WINDOW_BYTES:
            size, excess = size - self._sizes[excess], excess + 1
        del self._window[:excess], self._sizes[:excess]
        self.announce(events[-1].sequence)

    async def passes(self, sequence: int) -> None:
        while self.head <= sequence:
            await self.bell.wait()

    async def after(self, sequence: int) -> list[RunEvent]:
        """The next events, waiting until there is one."""
        await self.passes(sequence)
        if events := self._recent(sequence):
            return events
        if self._pages is None:
            self._pages = WeakValueDictionary()
        page = self._pages.setdefault(sequence, Page())
        async with page.reading:
            if not page:
                page += await self._read(sequence)
        return page

    def _recent(self, sequence: int) -> list[RunEvent]:
        start = sequence + 1 - self._window[0].sequence if self._window else -1
        return self._window[start : start + PAGE] if start >= 0 else []

    async def _read(self, sequence: int) -> list[RunEvent]:
        entries = await self._store.call(self._store.log.page, self._tree_id, sequence, PAGE, PAGE_BYTES)
        if not entries:
            raise not_found(self._tree_id)  # It was pruned.
        events = [entry.message for entry in entries]
        if events[-1].sequence - events[0].sequence < len(events):  # Pruned segments leave gaps.
            self.publish(events)
        return events


class Feed(Listener):
    """The channels of all watched trees."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._channels: dict[str, Channel] = {}

    def __contains__(self, tree_id: object) -> bool:
        return tree_id in self._channels

    @contextmanager
    def open(self, tree_id: str) -> Iterator[Channel]:
        channel = self._channels.get(tree_id) or self._channels.setdefault(
            tree_id, Channel(tree_id, self._store)
        )
        channel.watchers += 1
        try:
            yield channel
        finally:
            channel.watchers -= 1
            if not channel.watchers:
                del self._channels[tree_id]

    def committed(self, live: LiveTree, events: Sequence[RunEvent]) -> None:
        if (channel := self._channels.get(live.tree.id)) and channel.streamed:
            channel.publish(events)
        elif channel:
            channel.announce(events[-1].sequence)

    def adopted(self, live: LiveTree, crashed: bool) -> None:
        # `tail` leaves owned trees alone, and may have missed the old owner's last events.
        self.announce(live.tree.id, live.durable)

    def dropped(self, live: LiveTree) -> None:
        if live.tree.id in self._channels and not (live.lost or live.tree.live or is_large(live.tree)):
            self._channels[live.tree.id].left = live

    def announce(self, tree_id: str, head: int) -> None:
        if tree_id in self._channels:
            self._channels[tree_id].announce(head)

    async def tail(self, owned: Container[str]) -> None:
        """Looks for news of the watched trees that other replicas write."""
        if elsewhere := [tree_id for tree_id in self._channels if tree_id not in owned]:
            for tree_id, head in (await self._store.call(self._store.log.heads, elsewhere)).items():
                self.announce(tree_id, head or END)  # With none it is gone, and its watchers must look.
