"""Reads the trees that a fork may reuse. They stay where they are, and the fork's first commit names them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from runtree.v1 import store_pb2
from runtree.v1.event_pb2 import RunEvent
from runtree.v1.store_pb2 import Forked
from runtree_projections.runs import RUNS
from runtree_projections.sql import END
from runtree_service.domain.forks import chain
from runtree_service.domain.forks.forking import copies_stream, fork_stream, retry_stream
from runtree_service.domain.forks.originals import Original
from runtree_service.domain.forks.values import Lenders, place_of
from runtree_service.domain.lifecycle.continuing import as_own_tree
from runtree_service.domain.tree.tree import not_found
from runtree_service.store import borrowed, segments
from runtree_service.store.database import Database
from runtree_service.store.mapper import Entry, M, parse

# A bulk retry reads trees together up to this size, and so many bytes of the trees before those.
SMALL_EVENTS, SMALL_BYTES, EARLIER_BYTES = 5000, 256 * 1024, 4 * 2**20
NO_TEXT = "topic <> 'run.output_delta'"
# Of one segment. Its parameters are the tree and a version, twice.
WORK = (
    f"FROM events WHERE originator_id = ? AND originator_version <= ? AND {NO_TEXT} "
    f"AND originator_version >= {segments.START}"
)


def size(db: Database, tree_id: str, at_sequence: int) -> int:
    """The bytes that the tree has of its own, without streamed text. Nothing is read but lengths."""
    until = tree_id, at_sequence or END
    return int(db.query(f"SELECT sum(length(state)) AS size {WORK}", *until, *until)[0]["size"] or 0)


def for_new_fork(db: Database, tree_id: str, at_sequence: int) -> list[Original]:
    """Latest first. A retry also reuses what the trees before its original came to, and that one did not."""
    segments.require_unpruned(db, tree_id, at_sequence, "at_sequence")
    earlier = [] if at_sequence or segments.opening(db, tree_id) else _sources(db, tree_id)
    return chain.needed(_read(db, [Forked.Source(stream=tree_id, at_sequence=at_sequence), *earlier]))


def for_retries(
    db: Database, tree_ids: list[str], max_bytes: int
) -> tuple[set[str], dict[str, list[Original]]]:
    """Those that have a retry, and what `for_new_fork` would give for small ones that have ended."""
    own = "FROM events WHERE originator_id = value"
    sql = (
        f"SELECT value, (SELECT count(*) FROM events WHERE originator_id = '{retry_stream('')}' || value) "
        f"+ coalesce((SELECT retried FROM {RUNS} WHERE run_id = value), 0) AS retries, "
        "(SELECT count(*) FROM trees WHERE trees.id = value) AS live, "
        f"(SELECT max(originator_version) {own} AND {segments.CONTINUED}) AS continued, "
        f"(SELECT count(*) {own} AND originator_version = {SMALL_EVENTS}) AS is_long, "
        f"(SELECT sum(length(state)) {own} AND originator_version < {SMALL_EVENTS} AND {NO_TEXT}) AS size "
        "FROM unnest(?::text[]) AS value"
    )
    rows = db.query(sql, tree_ids)
    small = [
        row["value"]
        for row in rows
        if not (row["retries"] or row["live"] or row["continued"] or row["is_long"])
        and (row["size"] or 0) <= min(max_bytes, SMALL_BYTES)
    ]
    events = defaultdict[str, list[RunEvent]](list)
    sql = (
        f"SELECT originator_id, state FROM events WHERE originator_id = ANY(?) AND {NO_TEXT} "
        "ORDER BY originator_id, originator_version"
    )
    for row in db.query(sql, small) if small else ():
        events[row["originator_id"]].append(parse(RunEvent, row["state"]))
    found, room = dict[str, list[Original]](), EARLIER_BYTES
    for tree_id in filter(events.__contains__, small):
        if not events[tree_id][0].spawned.HasField("fork"):
            (lenders := Lenders()).add(tree_id, events[tree_id])
            found[tree_id] = [Original(events[tree_id], True, Forked.Source(stream=tree_id), lenders)]
        elif room > 0:
            found[tree_id] = for_new_fork(db, tree_id, 0)
            room -= sum(event.ByteSize() for original in found[tree_id] for event in original.events)
    return {row["value"] for row in rows if row["retries"]}, found


def reference(fork_id: str, found: Sequence[Original]) -> Entry:
    """To be committed with the fork's first events."""
    sources = [original.source for original in found]
    return Entry(fork_stream(sources[0].stream, fork_id), 1, Forked(sources=sources))


def of_fork(db: Database, fork_id: str) -> list[Original]:
    return _read(db, _sources(db, fork_id))


def _sources(db: Database, tree_id: str) -> Iterable[Forked.Source]:
    root = _stored(db, RunEvent, tree_id, 1)
    if root and (named := _stored(db, Forked, fork_stream(root.spawned.fork.run_id, tree_id), 1)):
        return named.sources
    sql = "SELECT originator_version AS copy FROM events WHERE originator_id = ? ORDER BY originator_version"
    stream = copies_stream(tree_id)
    return [Forked.Source(stream=stream, copy=row["copy"]) for row in db.query(sql, stream)]


def _read(db: Database, sources: Iterable[Forked.Source]) -> list[Original]:
    lenders = Lenders()
    found = [(_copy if source.copy else _tree)(db, source, lenders) for source in sources]
    borrowing = (event for original in found for event in original.events if event.HasField("borrowed"))
    for (tree_id, _), event in borrowed.lenders(
        db, [e for e in borrowing if place_of(e) not in lenders.events]
    ):
        lenders.add(tree_id, [event])
    return found


def _tree(db: Database, source: Forked.Source, lenders: Lenders) -> Original:
    tree_id, until = source.stream, source.at_sequence or END
    with db.time_for(size(db, tree_id, until)):
        rows = db.query(f"SELECT state {WORK} ORDER BY originator_version", tree_id, until, tree_id, until)
    if not rows:
        raise not_found(tree_id)
    events = [parse(RunEvent, row["state"]) for row in rows]
    if has_continued := events[0].HasField("continued"):
        events[:1] = segments.opening(db, tree_id, until)
    lenders.add(tree_id, events)
    if has_continued:
        events = as_own_tree(events)
    return Original(events, not source.at_sequence, source, lenders)


def _copy(db: Database, source: Forked.Source, lenders: Lenders) -> Original:
    with db.time_for(size(db, source.stream, 0)):
        if not (copy := _stored(db, store_pb2.Original, source.stream, source.copy)):
            raise not_found(source.stream.partition("/")[2])
    return Original(copy.events, copy.retried, source, lenders)


def _stored(db: Database, kind: type[M], stream: str, version: int) -> M | None:
    sql = "SELECT state FROM events WHERE originator_id = ? AND originator_version = ?"
    return next((parse(kind, row["state"]) for row in db.query(sql, stream, version)), None)
