"""Folds of the trees that this replica does not own. All readers of a tree share one."""

import asyncio
from collections.abc import Callable, Container
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeVar

from runtree.admission.permits import Permits
from runtree_service.domain.fold import fold
from runtree_service.domain.tree.tree import Tree
from runtree_service.engine.garbage import GarbageCollector
from runtree_service.engine.owning.idle_trees import seconds_to_fold
from runtree_service.engine.owning.live import Listener, LiveTree
from runtree_service.engine.tasks import Tasks
from runtree_service.engine.waiting import Bell
from runtree_service.lanes import lane
from runtree_service.store import run_rows
from runtree_service.store.inbox import TreeState
from runtree_service.store.store import Store, unavailable

T = TypeVar("T")

LARGE_EVENTS, LARGE_BYTES = 500, 256 * 1024
# So many of the store's threads may work on large trees. The others stay free for lists and leases.
LARGE_AT_ONCE = 2
# A copy that nobody reads is kept for so many times as long as it takes to make, or for so many seconds.
KEPT_FOLDS, KEPT_SECONDS = 50, 3
# The room for copies that nobody watches, and what an event takes of it beside its own bytes.
SPARE_BYTES, EVENT_BYTES = 64 * 2**20, 1000


def is_large(tree: Tree) -> bool:
    """Any other is about as quick to fold as to look up."""
    return tree.version - tree.forgotten >= LARGE_EVENTS or tree.bytes >= LARGE_BYTES


@dataclass(eq=False)
class Copy:
    """One tree's. Threads change it, so only the task that waits for them may show it."""

    tree: Tree
    read_at: float
    asked: list[tuple[Callable[[Tree], Any], asyncio.Future[Any]]] = field(default_factory=list)
    serving: bool = False
    blankings: int = 0
    writing: asyncio.Event | None = None  # Its rows are being written, and it must not change.


class Copies(Listener):
    """Also writes a large tree's rows as it ends or rests. If that was missed, its next fold does."""

    def __init__(self, store: Store, garbage: GarbageCollector, tasks: Tasks) -> None:
        self._store = store
        self._garbage = garbage
        self._tasks = tasks
        self._copies: dict[str, Copy] = {}
        self._large_turns = Permits(LARGE_AT_ONCE)
        self._grown = Bell()

    def start(self, watched: Container[str]) -> None:
        self._tasks.repeat(lambda: self._tidy(watched), self._grown, every=1, rest=0.01)

    def has(self, tree_id: str) -> bool:
        return tree_id in self._copies and self._copies[tree_id].tree.version > 0

    async def read(self, tree_id: str, view: Callable[[Tree], T]) -> T:
        """Shows all that was committed before the call. The view must keep nothing that events change."""
        copy = self._copies.get(tree_id) or self._keep(fold(tree_id))
        answer: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        copy.asked.append((view, answer))
        if not copy.serving:
            copy.serving = True
            self._tasks.start(self._serve(copy))
        return await answer

    async def as_of(self, tree_id: str, version: int) -> Tree:
        """A fold of the caller's own."""
        store = self._store
        async with self._turn(await store.call(store.log.size, tree_id, 0, version)):
            tree = await store.call(store.log.tree, tree_id, version)
        self._garbage.expect(tree)
        return tree

    def adopted(self, live: LiveTree, crashed: bool) -> None:
        if copy := self._copies.get(live.tree.id):
            self._drop(copy)

    def dropped(self, live: LiveTree) -> None:
        if not (live.lost or live.tree.live) and live.durable == live.tree.version:
            self.rested(live)

    def rested(self, live: LiveTree) -> None:
        if is_large(live.tree):
            self._write_rows(self._keep(live.tree))

    def _keep(self, tree: Tree) -> Copy:
        copy = self._copies[tree.id] = Copy(tree, self._store.clock.monotonic())
        return copy

    def _drop(self, copy: Copy) -> None:
        if self._copies.get(copy.tree.id) is copy:
            del self._copies[copy.tree.id]
            self._garbage.expect(copy.tree)

    def _turn(self, size: int) -> AbstractAsyncContextManager[object]:
        return self._large_turns.take(lane.get()) if size >= LARGE_BYTES else nullcontext()

    async def _serve(self, copy: Copy) -> None:
        """Reads the log once for all who have asked meanwhile."""
        while copy.asked:
            asked, copy.asked, failure = copy.asked, [], None
            try:
                await self._catch_up(copy)
            except BaseException as error:
                failure = (
                    error if isinstance(error, Exception) else unavailable("the server is shutting down")
                )
                asked, copy.asked = asked + copy.asked, []
                self._drop(copy)  # It may be half changed.
            for view, answer in asked:
                if not answer.done():
                    _answer(answer, view, failure or copy.tree)
        copy.serving, copy.read_at = False, self._store.clock.monotonic()

    async def _catch_up(self, copy: Copy) -> None:
        store, tree = self._store, copy.tree
        size, blankings = await store.call(store.log.news, tree)
        is_outdated, copy.blankings = tree.version and blankings != copy.blankings, blankings
        if size is None or is_outdated:  # It was pruned, or a deleted user's name was taken out of it.
            self._garbage.expect(tree)
            copy.tree = fold(tree.id)
            await self._catch_up(copy)
            return
        if not size:
            return
        if copy.writing:
            await copy.writing.wait()
        is_new = not tree.version
        async with self._turn(size):
            if is_new and size >= LARGE_BYTES:  # It may have a snapshot.
                copy.tree = await store.call(store.log.tree, tree.id)
            else:
                await store.call(store.log.catch_up, tree, size)
        if is_new and is_large(copy.tree):
            self._grown.ring()
            if await store.call(store.inbox.tree_state, tree.id) is not TreeState.AWAKE:
                self._write_rows(copy)

    def _write_rows(self, copy: Copy) -> None:
        store, tree, written = self._store, copy.tree, asyncio.Event()

        async def write() -> None:
            try:
                async with self._turn(LARGE_BYTES):
                    if await store.call(run_rows.write, store.db, tree):
                        self._drop(copy)  # Most readers can do without it now.
            finally:
                copy.writing = None
                written.set()

        copy.writing = written
        self._tasks.start(write())

    async def _tidy(self, watched: Container[str]) -> None:
        """The copy that was read last stays however large it is, or each call in a row would fold it."""
        now, room = self._store.clock.monotonic(), SPARE_BYTES
        idle = [copy for copy in self._copies.values() if not (copy.serving or copy.writing)]
        for copy in sorted(idle, key=lambda copy: -copy.read_at):
            tree = copy.tree
            if now - copy.read_at > max(KEPT_SECONDS, KEPT_FOLDS * seconds_to_fold(tree)):
                self._drop(copy)
            elif tree.id not in watched:
                size = min(tree.bytes + (tree.version - tree.forgotten) * EVENT_BYTES, SPARE_BYTES)
                if size > room:
                    self._drop(copy)
                else:
                    room -= size


def _answer(answer: asyncio.Future[T], view: Callable[[Tree], T], found: Tree | Exception) -> None:
    if isinstance(found, Exception):
        return answer.set_exception(found)
    try:
        return answer.set_result(view(found))
    except BaseException as error:  # Whatever it is, it is the reader's.
        return answer.set_exception(error)
