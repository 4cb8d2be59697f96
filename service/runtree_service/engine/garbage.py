"""Frees large trees that nobody needs. They are cycles, and Python's collector counts objects, not bytes."""

import asyncio
import gc
import time

from runtree_service.domain.tree.tree import Tree
from runtree_service.engine.owning.live import Listener, LiveTree
from runtree_service.engine.waiting import Bell

COLLECT_BYTES = 16 * 2**20
SHARE_OF_TIME = 0.02
LINGER_SECONDS = 5


class GarbageCollector(Listener):
    """Collects garbage whenever so many bytes of trees have been dropped, or folded for a read."""

    def __init__(self) -> None:
        self._bytes = 0
        self._due = Bell()

    def dropped(self, live: LiveTree) -> None:
        self.expect(live.tree)

    def expect(self, tree: Tree) -> None:
        self.expect_bytes(tree.bytes)

    def expect_bytes(self, size: int) -> None:
        self._bytes += size
        if self._bytes >= COLLECT_BYTES:
            self._due.ring()

    async def run(self) -> None:
        while True:
            if self._bytes < COLLECT_BYTES:
                await self._due.wait()
            await self._collect()
            if self._bytes < COLLECT_BYTES:  # Once more, for the trees that were still being read.
                await self._due.wait(timeout=LINGER_SECONDS)
                if self._bytes < COLLECT_BYTES:
                    await self._collect()

    async def _collect(self) -> None:
        self._bytes, began = 0, time.thread_time()
        gc.collect()
        await asyncio.sleep((time.thread_time() - began) / SHARE_OF_TIME)
