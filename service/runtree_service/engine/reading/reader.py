"""Reads one tree, wherever it lives, and never shows what is not yet durable."""

import re
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from typing import NamedTuple, TypeVar

from runtree.errors import NotFound, RuntreeError, refusal
from runtree.runs import ENDS, child_number, tree_of
from runtree.v1.event_pb2 import Continued, RunEvent, Spawned
from runtree.v1.run_pb2 import RunResult
from runtree.v1.run_service_pb2 import GetRunResponse
from runtree_service.domain import views
from runtree_service.domain.commands.access import Caller
from runtree_service.domain.tree.tree import Tree, not_found
from runtree_service.engine.owning.live import LiveTree
from runtree_service.engine.reading.copies import Copies, is_large
from runtree_service.engine.reading.feed import Channel, Feed
from runtree_service.store import run_rows, segments
from runtree_service.store.run_rows import RunRow
from runtree_service.store.store import Store

T = TypeVar("T")

RUN_ID = re.compile(r"[0-9a-f]{24}(\.[0-9]{1,9}){0,32}")
# A question from any depth shows in the streams of all the runs above it.
QUESTION_KINDS = ("question_asked", "question_closed")


class Scope(NamedTuple):
    """The tree's version, how many of the watched runs were live then, and the last event of the others."""

    version: int
    live: int
    last: int
    first: int  # For a child, the sequence of its spawn.


class Readers:
    """Makes a reader for each request."""

    def __init__(self, owned: Mapping[str, LiveTree], store: Store, feed: Feed, copies: Copies) -> None:
        self._sources = (owned, store, feed, copies)

    def of(self, run_id: str) -> "Reader":
        if not run_id:
            raise refusal("INVALID_FIELD", "is required", "run_id")
        if not RUN_ID.fullmatch(run_id):
            raise not_found(run_id)
        return Reader(run_id, *self._sources)


class Reader:
    """Shows the tree in memory if this replica owns it, and else the copy that all readers share.

    `read` and `until` give the whole tree. The other methods make do with the run's row, if it has one.
    """

    def __init__(
        self, run_id: str, owned: Mapping[str, LiveTree], store: Store, feed: Feed, copies: Copies
    ) -> None:
        self.run_id = run_id
        self._tree_id = tree_of(run_id)
        self._owned = owned
        self._store = store
        self._feed = feed
        self._copies = copies
        self._live = owned.get(self._tree_id)  # Kept past the tree's end, to spare a read of the log.

    async def read(self, view: Callable[[Tree], T]) -> T:
        """Shows the segment that has the run, which is the latest unless its root has continued as new."""
        try:
            return await self.read_latest(view)
        except NotFound:
            if earlier := await self.earlier():
                return view(earlier)
            raise

    async def earlier(self, question: int = 0) -> Tree | None:
        """The tree at the end of the earlier segment that has the run, or else this question of the root."""
        child, store = child_number(self.run_id), self._store

        def is_past(carried: Continued) -> bool:
            return carried.children >= child if child else carried.questions >= question

        end = (child or question) and await store.call(
            segments.end_of_first, store.db, self._tree_id, is_past
        )
        return await self._copies.as_of(self._tree_id, end) if end else None

    async def read_latest(self, view: Callable[[Tree], T]) -> T:
        if live := self._in_memory():
            answer = view(live.tree)
            try:
                if answer is not None:
                    await live.committed_soon()
                return answer
            except RuntreeError:
                if not live.lost:
                    raise
        return await self._copies.read(self._tree_id, view)

    async def root(self) -> Spawned:
        """The root's terms. All runs of a tree have its tenant and user."""
        if live := self._in_memory():
            return live.tree.root.terms
        for entry in await self._store.call(self._store.log.read, self._tree_id, limit=1):
            terms: Spawned = entry.message.spawned
            return terms
        raise not_found(self.run_id)

    async def require_own(self, caller: Caller) -> None:
        """That the caller may change the tree. Whoever takes the command sees whether it has the run."""
        caller.require_may_change(await self.root(), self.run_id)

    async def check(self, caller: Caller, sequence: int = 0, field: str = "") -> None:
        """That the caller may read the run, and that its tree has come as far as a sequence."""
        caller.require_may_read(await self.root(), self.run_id)
        if self.run_id == self._tree_id and not sequence:
            return
        version = (await self._scope(descendants=False)).version
        if not 0 <= sequence <= version:
            raise refusal("INVALID_FIELD", f"the tree has events 1 to {version}, not {sequence}", field)

    async def get(self, caller: Caller, descendants: bool, as_of: int) -> GetRunResponse:
        def view(tree: Tree) -> GetRunResponse:
            return views.in_full(tree, tree.run(self.run_id), descendants)

        if as_of:
            return view(await self.as_of(caller, as_of))
        caller.require_may_read(await self.root(), self.run_id)
        store, row = self._store, await self.row()
        stored = await store.call(run_rows.in_full, store.db, row, descendants) if row else None
        found = stored or await self.read(view)
        if self.run_id == self._tree_id and found.run.HasField("end_time"):
            found.run.retried_by = await store.call(store.log.retry_of, self.run_id)
        return found

    async def as_of(self, caller: Caller, sequence: int) -> Tree:
        store = self._store
        await self.check(caller, sequence, "as_of_sequence")
        await store.call(segments.require_unpruned, store.db, self._tree_id, sequence, "as_of_sequence")
        return await self._copies.as_of(self._tree_id, sequence)

    async def row(self) -> RunRow | None:
        if self._in_memory():
            return None
        return await self._store.call(run_rows.find, self._store.db, self.run_id)

    async def ended_at(self) -> int | None:
        if row := await self.row():
            return row.summary.end_time.ToMicroseconds() if row.last_sequence else None
        return await self.read(lambda tree: tree.run(self.run_id).ended_at)

    async def result(self, descendants: bool) -> RunResult:
        """Waits for the run's end, and for its descendants' if asked."""

        def view(tree: Tree) -> RunResult | None:
            run = tree.run(self.run_id)
            if not run.ended or (descendants and views.unended(tree, run)):
                return None
            return views.result(run, tree.now)

        store = self._store
        with self._feed.open(self._tree_id) as channel:
            while True:
                rung, row = channel.bell.rung, None if self._copies.has(self._tree_id) else await self.row()
                if row and (not row.last_sequence or (descendants and row.unended)):
                    await channel.passes(row.tree_version)
                elif found := await (store.call(run_rows.result, store.db, row) if row else self.read(view)):
                    return found
                elif not row:
                    await self._wait(channel, rung)

    async def until(self, view: Callable[[Tree], T | None]) -> T:
        """Waits until the view gives something."""
        with self._feed.open(self._tree_id) as channel:
            while True:
                rung = channel.bell.rung
                if (answer := await self.read(view)) is not None:
                    return answer
                await self._wait(channel, rung)

    def look_again(self) -> None:
        """For when the view of an `until` has changed, and not the tree."""
        with self._feed.open(self._tree_id) as channel:
            channel.bell.ring()

    async def events(self, after: int, descendants: bool) -> AsyncGenerator[RunEvent]:
        """The run's events, and its descendants' if asked, until all of those runs have ended."""
        async with aclosing(self.pages(after, descendants)) as pages:
            async for page in pages:
                for event in page:
                    yield event

    async def pages(self, after: int, descendants: bool) -> AsyncGenerator[list[RunEvent]]:
        """The same, with those that are ready together in one list."""
        with self._feed.open(self._tree_id) as channel:
            channel.streamed = True
            version, live, last, first = await self._scope(descendants)
            channel.announce(version)
            self._let_go()
            if self.run_id != self._tree_id:
                after = max(after, first - 1)
            prefix, may_skip = self.run_id + ".", not after
            while live or after < last:
                page: list[RunEvent] = []
                for event in await channel.after(after):
                    if event.sequence > after + 1 and not may_skip:
                        yield page
                        why = f"the events after {after} have been pruned: watch from 0 for the rest"
                        raise refusal("EVENTS_PRUNED", why, "after_sequence")
                    if may_skip:  # A prune leaves only these before the oldest segment.
                        may_skip = event.sequence == 1 or event.HasField("message_arrived")
                    after = event.sequence
                    shows = descendants or event.WhichOneof("kind") in QUESTION_KINDS
                    if event.run_id != self.run_id and not (shows and event.run_id.startswith(prefix)):
                        continue
                    if after > version:
                        if not live:
                            break
                        live += self._change_in_live(event, descendants)
                    elif after > last and not live:
                        break
                    page.append(event)
                yield page
            self._live = self._live or channel.left

    def _in_memory(self) -> LiveTree | None:
        live = self._owned.get(self._tree_id) or self._live
        self._live = None if live and live.lost else live
        return self._live

    async def _wait(self, channel: Channel, rung: int) -> None:
        self._let_go()
        await channel.bell.wait(rung)
        self._live = self._live or channel.left

    def _let_go(self) -> None:
        """A wait may last for good, so it keeps no tree that is large, or may grow so or go to rest."""
        if self._live and (self._live.tree.live or is_large(self._live.tree)):
            self._live = None

    async def _scope(self, descendants: bool) -> Scope:
        def of(tree: Tree) -> Scope:
            top = tree.run(self.run_id)
            if descendants:
                return Scope(
                    tree.version, views.unended(tree, top), views.last_below(top), top.first_sequence
                )
            return Scope(tree.version, not top.ended, top.last_sequence, top.first_sequence)

        if not (row := await self.row()):
            return await self.read(of)
        if descendants:
            return Scope(row.tree_version, row.unended, row.last_below, row.first_sequence)
        return Scope(row.tree_version, not row.last_sequence, row.last_sequence, row.first_sequence)

    def _change_in_live(self, event: RunEvent, descendants: bool) -> int:
        kind = event.WhichOneof("kind")
        if kind == "spawned":
            return 1
        return -((kind == "child_finished" and descendants) or (kind in ENDS and event.run_id == self.run_id))
