"""Deletes the old segments of live runs that have continued as new."""

from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import astuple
from typing import Any

from runtree.v1.event_pb2 import RunEvent
from runtree.v1.store_pb2 import SegmentsPruned, UsageLine
from runtree_projections import usage
from runtree_projections.sql import END
from runtree_service.domain.forks.forking import fork_stream
from runtree_service.domain.talk.mailbox import key_prefix, keys_prefix
from runtree_service.domain.tree.tree import micros
from runtree_service.store import segments
from runtree_service.store.database import Database, Transaction
from runtree_service.store.log import Log
from runtree_service.store.mapper import Entry

# Writers wait while a batch is deleted. A batch ends with the segment in which it has so many.
EVENTS_PER_BATCH = 5000
SEGMENTS_PER_READ = 100


def spent(db: Database | Transaction, tree_id: str, after: int, until: int = END) -> list[UsageLine]:
    """What a stretch of a tree's events spent. `after` must be where a segment begins, or 0."""
    opening = "SELECT state FROM events WHERE originator_id = ? AND originator_version = ANY(?)"
    events = _parsed(db.query(f"{opening} ORDER BY originator_version", tree_id, [1, after]) if after else ())
    return usage.lines_of_tree(events + _about_usage(db, tree_id, after, until))


def prune(log: Log, tree_id: str, before: int, dry_run: bool) -> int:
    db, earlier = log.db, segments.pruned(log.db, tree_id)
    cuts: list[RunEvent] = []
    for event in _continued_before(db, tree_id, before):
        is_in_last_batch = len(cuts) > 1 and cuts[-1].sequence - cuts[-2].sequence < EVENTS_PER_BATCH
        cuts[len(cuts) - is_in_last_batch :] = [event]
    if not cuts or _is_forked(db, tree_id):
        return 0
    count = max(cuts[-1].continued.count - earlier.count, 0)
    if dry_run or (count and not _leave_tombstone(log, cuts[-1], earlier)):
        return count * dry_run
    for cut in cuts:  # Even with none to count, as an earlier prune may have been cut short.
        _delete_before(db, cut)
    sql = "DELETE FROM events WHERE originator_id > ? AND originator_id < ? AND substr(originator_id, ?) <= ?"
    prefix, last = keys_prefix(tree_id), f"{cuts[-1].sequence:019}"
    for digit in "0123456789abcdef":  # In parts, as above.
        with db.transaction("log") as tx:
            tx.query(sql, prefix + digit, prefix + digit + "~", len(key_prefix(tree_id, "", "")) + 1, last)
    return count


def _continued_before(db: Database, tree_id: str, before: int) -> Iterator[RunEvent]:
    sql = (
        "SELECT state FROM events WHERE originator_id = ? AND originator_version > ? "
        f"AND {segments.CONTINUED} ORDER BY originator_version LIMIT ?"
    )
    after = 0
    while events := _parsed(db.query(sql, tree_id, after, SEGMENTS_PER_READ)):
        for event in events:
            if micros(event.time) >= before:
                return
            yield event
        after = events[-1].sequence


def _leave_tombstone(log: Log, cut: RunEvent, earlier: SegmentsPruned) -> bool:
    """It comes first, and from then on nothing reads the segments. False if they have to stay."""
    db, tree_id, stream = log.db, cut.run_id, segments.pruned_stream(cut.run_id)
    tombstone = SegmentsPruned(
        tree_id=tree_id,
        before_sequence=cut.sequence,
        count=cut.continued.count,
        children=cut.continued.children,
    )
    gone = spent(db, tree_id, earlier.before_sequence, cut.sequence)
    tombstone.usage.extend(usage.merged([*copy(earlier).usage, *gone]))
    latest = segments.opening(db, tree_id)[-1].sequence
    tombstone.later_usage.extend(spent(db, tree_id, cut.sequence, latest))
    # No append is open under this lock, so the tombstone has all that was spent before its position.
    with db.transaction("log") as tx:
        if _is_forked(tx, tree_id) or segments.pruned(tx, tree_id) != earlier:
            return False
        if not tx.query("SELECT 1 FROM trees WHERE id = ?", tree_id):  # Another prune may take it whole.
            return False
        tombstone.later_usage.extend(spent(tx, tree_id, latest))
        row = astuple(log.mapper.to_stored_event(Entry(stream, cut.sequence, tombstone)))
        tx.insert("events", "originator_id, originator_version, topic, state", [row])
        for table, name in (("events", stream), ("snapshots", tree_id)):
            sql = f"DELETE FROM {table} WHERE originator_id = ? AND originator_version < ?"
            tx.query(sql, name, cut.sequence)
    return True


def _delete_before(db: Database, cut: RunEvent) -> None:
    """Leaves what a fold of the next segment reads."""
    sql = (
        "DELETE FROM events WHERE originator_id = ? AND originator_version < ? "
        "AND NOT (originator_version = ANY(?))"
    )
    with db.transaction("log") as tx:
        tx.query(sql, cut.run_id, cut.sequence, [1, *cut.continued.unread_sequences])


def _is_forked(db: Database | Transaction, tree_id: str) -> bool:
    prefix = fork_stream(tree_id, "")
    return bool(
        db.query("SELECT 1 FROM events WHERE originator_id > ? AND originator_id < ?", prefix, prefix + "~")
    )


def _about_usage(db: Database | Transaction, tree_id: str, after: int, until: int) -> list[RunEvent]:
    sql = (
        "SELECT state FROM events WHERE originator_id = ? AND originator_version > ? "
        "AND originator_version <= ? AND topic = ANY(?) ORDER BY originator_version"
    )
    return _parsed(
        db.query(sql, tree_id, after, until, ["run.spawned", "run.usage_reported", "run.labelled"])
    )


def _parsed(rows: Iterable[Any]) -> list[RunEvent]:
    return [RunEvent.FromString(row["state"]) for row in rows]
