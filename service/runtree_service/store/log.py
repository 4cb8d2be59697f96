"""The eventsourcing application. It is synchronous: `Store` runs it off the event loop."""

from collections.abc import Iterable, Iterator
from dataclasses import astuple
from itertools import groupby
from operator import itemgetter
from typing import Any, cast

from eventsourcing.application import AggregateNotFoundError, Application
from eventsourcing.persistence import ApplicationRecorder, EventStore, StoredEvent
from eventsourcing.utils import Environment, EnvType

from runtree.v1.event_pb2 import MessageArrived, RunEvent
from runtree.v1.run_pb2 import Run
from runtree.v1.store_pb2 import KeyClaimed, TreeSnapshot
from runtree_projections import read_models
from runtree_projections.batch import TOPICS, Batch
from runtree_projections.runs import RUNS
from runtree_projections.sql import END
from runtree_service.domain.fold import fold
from runtree_service.domain.forks.forking import retry_stream
from runtree_service.domain.forks.originals import attach
from runtree_service.domain.questions.blanking import blankings_stream
from runtree_service.domain.snapshots import compact
from runtree_service.domain.streams.schedule import Timetable
from runtree_service.domain.tree.tree import Tree
from runtree_service.store import borrowed, originals, run_rows, segments
from runtree_service.store.database import Changes, Database
from runtree_service.store.mapper import Entry, ProtobufMapper

# A batch of the projection is bounded in events, in bytes, and in the positions that it looks through.
PROJECTION_EVENTS, PROJECTION_BYTES, PROJECTION_POSITIONS = 2000, 8 * 2**20, 50_000
ROW_BYTES = 200  # Reading a row takes about as long as reading so many bytes more.


class Log(Application[str]):
    """Reads streams, folds them, and feeds the read models. Only the writer appends."""

    def __init__(self, db: Database) -> None:
        self.db = db
        super().__init__()

    def construct_env(self, name: str, env: EnvType | None = None) -> Environment:
        # Not the process's environment: the library's own variables must not reconfigure the store.
        return Environment(name, {"IS_SNAPSHOTTING_ENABLED": "y"})

    def construct_mapper(self) -> ProtobufMapper:
        return ProtobufMapper()

    def construct_recorder(self) -> ApplicationRecorder:
        return self.db.event_recorder()

    def construct_snapshot_store(self) -> EventStore[str]:
        return EventStore(self.mapper, self.db.snapshot_recorder())

    def read(self, stream: str, **bounds: Any) -> list[Entry]:
        """Takes the event store's `gt`, `lte`, `desc` and `limit`."""
        return borrowed.restore_entries(self.db, self._stored(stream, **bounds))

    def page(self, stream: str, after: int, max_events: int, max_bytes: int) -> list[Entry]:
        """The next events that fit both bounds, but at least one if there is any."""
        which = "originator_id = ? AND originator_version > ?"
        sql = (
            f"SELECT originator_version, topic, state FROM events WHERE {which} AND originator_version <= "
            f"(SELECT last FROM ({fitting('originator_version', which)}) AS fit) ORDER BY originator_version"
        )
        with self.db.time_for(max_bytes):
            rows = self.db.query(sql, stream, after, max_bytes, stream, after, max(max_events, 1))
        stored = (StoredEvent(stream, row["originator_version"], row["topic"], row["state"]) for row in rows)
        entries = [cast(Entry, self.mapper.to_domain_event(event)) for event in stored]
        return borrowed.restore_entries(self.db, entries, max_bytes)

    def rehearse(self, replica: str) -> None:
        """Goes through an append and keeps nothing of it, to learn whether one could succeed."""
        entries, changes = [Entry("rehearsal/", 1, KeyClaimed())], Changes(needs={"rehearsal/": "[]"})
        self.events.put(entries, replica=replica, changes=changes, rehearsal=True)

    def holds(self, entries: list[Entry]) -> bool:
        """Whether all of these are stored. Each stream's entries must be together and in order."""
        streams = (list(group) for _, group in groupby(entries, lambda entry: entry.originator_id))
        return all(
            self._stored(own[0].originator_id, gt=own[0].originator_version - 1, limit=len(own)) == own
            for own in streams
        )

    def tree(self, tree_id: str, version: int | None = None) -> Tree:
        """The tree, now or as of a version. One that does not exist has no runs."""
        return fold(tree_id, borrowed.restore(self.db, self._history(tree_id, version)))

    def tree_to_own(self, tree_id: str) -> Tree:
        """With what only its owner needs."""
        tree = self.tree(tree_id)
        if tree.runs and tree.root.terms.HasField("fork") and not tree.root.segment:
            attach(tree, originals.of_fork(self.db, tree_id))
        return tree

    def retry_of(self, tree_id: str) -> str:
        """The next tree in its chain of retries, if any. Of format 2's, only the read model knows."""
        for entry in self.read(retry_stream(tree_id)):
            return str(entry.message.run_id)
        rows = self.db.query(f"SELECT summary FROM {RUNS} WHERE run_id = ?", tree_id)
        return Run.FromString(rows[0]["summary"]).retried_by if rows else ""

    def size(self, stream: str, after: int = 0, until: int = END) -> int:
        """What it takes to fold these events, in bytes. A new fold begins at their last segment."""
        size = f"sum(length(state) + {ROW_BYTES})"
        which = "originator_id = ? AND originator_version > ? AND originator_version <= ?"
        sql, params = f"SELECT {size} AS size FROM events WHERE {which}", [stream, after, until]
        if not after:
            sql, params = f"{sql} AND originator_version >= {segments.START}", [*params, stream, until]
        return int(self.db.query(sql, *params)[0]["size"] or 0)

    def news(self, tree: Tree) -> tuple[int | None, int]:
        """The size of what was appended since the tree was read, or None if it is gone. And its blankings."""
        heads = self.heads([tree.id, blanked := blankings_stream(tree.id)])
        head = heads[tree.id]
        size = None if head < tree.version else self.size(tree.id, tree.version) if head > tree.version else 0
        return size, heads[blanked]

    def catch_up(self, tree: Tree, size: int) -> None:
        with self.db.time_for(size):
            if not tree.version:
                tree.fold(borrowed.restore(self.db, segments.opening(self.db, tree.id)))
            tree.fold(entry.message for entry in self.read(tree.id, gt=tree.version))

    def has_message(self, tree_id: str, key: str) -> bool:
        """Whether a message may have come with this idempotency key. The database reads only the messages."""
        sql = (
            f"SELECT 1 FROM events WHERE originator_id = ? AND topic = ? AND {self.db.state_contains} LIMIT 1"
        )
        field = MessageArrived(idempotency_key=key).SerializeToString()
        return bool(key and self.db.query(sql, tree_id, "run.message_arrived", field))

    def schedule(self, stream: str) -> Timetable:
        for _, version, last in self.read(stream, desc=True, limit=1):
            at = last.cursor.defined_at
            defining = last if at == version else self.read(stream, gt=at - 1, lte=at)[0].message
            return Timetable(stream, version, last.cursor, defining.defined)
        return Timetable(stream)

    def heads(self, streams: list[str]) -> dict[str, int]:
        head = "SELECT coalesce(max(originator_version), 0) FROM events WHERE originator_id = value"
        rows = self.db.query(f"SELECT value, ({head}) AS head FROM unnest(?::text[]) AS value", streams)
        return {row["value"]: row["head"] for row in rows}

    def snapshot(self, tree_id: str) -> None:
        if events := compact(self._history(tree_id, None)):
            version = events[-1].sequence
            stored = self.mapper.to_stored_event(Entry(tree_id, version, TreeSnapshot(events=events)))
            with self.db.time_for(len(stored.state)), self.db.transaction(f"snapshot {tree_id}") as tx:
                if run_rows.lock_tree(tx, tree_id):
                    columns = "originator_id, originator_version, topic, state"
                    tx.insert("snapshots", columns, [astuple(stored)], "ON CONFLICT DO NOTHING")
                    sql = "DELETE FROM snapshots WHERE originator_id = ? AND originator_version < ?"
                    tx.query(sql, tree_id, version)

    def time(self) -> float:
        """By the database's clock, in seconds since the epoch."""
        return float(self.db.query("SELECT epoch() AS now")[0]["now"])

    def head(self) -> int:
        """Where whoever reads by position must stop. Beyond it, an earlier event may yet appear."""
        return self.db.horizon()

    def project(self) -> int:
        """Brings the read models up to the present end of the log, and returns that position."""
        with self.db.patience():
            head = self.head()
            while self.project_batch(head) < head:
                pass
        return head

    def project_batch(self, head: int) -> int:
        """Moves the read models one batch towards a position, and returns where they then are."""
        start = read_models.repair(self.db)
        if start >= head:
            return start
        stop, at = min(head, start + PROJECTION_POSITIONS), self.db.position
        which = f"{at} > ? AND {at} <= ? AND topic = ANY(?)"
        [fit] = self.db.query(fitting(at, which), PROJECTION_BYTES, start, stop, TOPICS, PROJECTION_EVENTS)
        if fit["last"] != fit["last_seen"] or fit["seen"] == PROJECTION_EVENTS:
            stop = fit["last"]
        sql = f"SELECT {at} AS at, topic, state FROM events WHERE {which} ORDER BY {at}"
        stored = map(itemgetter("at", "topic", "state"), self.db.query(sql, start, stop, TOPICS))
        return read_models.project(self.db, start, stop, Batch(stored))

    def _stored(self, stream: str, **bounds: Any) -> list[Entry]:
        return cast(list[Entry], list(self.events.get(stream, **bounds)))

    def _history(self, tree_id: str, version: int | None) -> list[RunEvent]:
        size = self.size(tree_id, 0, version or END)
        if opening := segments.opening(self.db, tree_id, version or END):
            start = opening[-1].sequence
            sql = "SELECT 1 FROM snapshots WHERE originator_id = ? AND originator_version BETWEEN ? AND ?"
            if not self.db.query(sql, tree_id, start, version or END):
                with self.db.time_for(size):
                    return [*opening, *_unpack(self._stored(tree_id, gt=start, lte=version))]
        try:
            collect: Any = lambda _, entries: list(_unpack(entries)) or None  # noqa: E731
            with self.db.time_for(size):
                history: Any = self.repository.get(tree_id, version=version, projector_func=collect)
        except AggregateNotFoundError:
            return []
        return cast(list[RunEvent], history)


def fitting(order: str, which: str) -> str:
    """SQL for the last event that fits in so many bytes, from lengths alone. The first always fits.

    Its parameters are the bytes, those of `which`, and the most events to look at.
    """
    sizes = f"SELECT {order} AS at, length(state) AS size FROM events WHERE {which} ORDER BY {order} LIMIT ?"
    totals = f"SELECT at, size, sum(size) OVER (ORDER BY at) AS total FROM ({sizes}) AS sizes"
    return (
        "SELECT max(at) FILTER (WHERE total <= ? OR total = size) AS last, "
        f"max(at) AS last_seen, count(*) AS seen FROM ({totals}) AS totals"
    )


def _unpack(entries: Iterable[Entry]) -> Iterator[RunEvent]:
    for entry in entries:
        if isinstance(entry.message, TreeSnapshot):
            yield from entry.message.events
        else:
            yield entry.message
