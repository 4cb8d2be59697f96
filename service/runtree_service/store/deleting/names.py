"""Blanks a deleted user's name in the events that stay. Nothing else ever changes an event."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

from runtree.v1.event_pb2 import RunEvent
from runtree.v1.store_pb2 import KeyClaimed, Original, TreePruned
from runtree_projections import read_models, usage
from runtree_service.domain.forks.forking import copies_stream
from runtree_service.domain.questions.blanking import Blanking, answers_of, blankings_stream
from runtree_service.store import prune, run_rows
from runtree_service.store.blobs.holds import Whose
from runtree_service.store.faults import unavailable
from runtree_service.store.log import Log
from runtree_service.store.mapper import Entry

POSITIONS_PER_LOOK, TOMBSTONES_PER_COMMIT = 20_000, 100
TOMBSTONE, COPY = "tree.pruned", "fork.original"
ANSWERS = ["run.question_closed", "run.unparked", COPY]


def blank(log: Log, whose: Whose, after: int) -> list[str]:
    """In the tombstones and answers of the next stretch of the log. Returns the trees that it changed."""
    at = log.db.position
    sql = (
        f"SELECT {at} AS at, originator_id, topic FROM events WHERE {at} > ? AND {at} <= ? AND topic = ANY(?)"
    )
    params = after, after + POSITIONS_PER_LOOK, [TOMBSTONE, *ANSWERS], whose.user.encode()
    rows = log.db.query(f"{sql} AND {log.db.state_contains}", *params)
    tombstones = (row["at"] for row in rows if row["topic"] == TOMBSTONE)
    while positions := list(islice(tombstones, TOMBSTONES_PER_COMMIT)):
        _blank_tombstones(log, whose, positions)
    trees = {
        row["originator_id"].removeprefix(copies_stream("")) for row in rows if row["topic"] != TOMBSTONE
    }
    return [changed for tree_id in trees for changed in _blank_answers(log, whose, tree_id)]


def _blank_tombstones(log: Log, whose: Whose, positions: Sequence[int]) -> None:
    """Only those that the read models have passed, or a batch on its way there could bring the name back."""
    at = log.db.position
    with log.db.transaction(read_models.NAME) as tx:
        if read_models.position(tx) < max(positions):
            raise unavailable("the read models are being built")
        for row in tx.query(f"SELECT {at} AS at, state FROM events WHERE {at} = ANY(?)", positions):
            old = TreePruned.FromString(row["state"])
            if any((line.tenant, line.user) == whose for line in old.usage):
                new = TreePruned(tree_id=old.tree_id, usage=usage.nameless(old.usage))
                tx.query(f"UPDATE events SET state = ? WHERE {at} = ?", new.SerializeToString(), row["at"])
                usage.refile(tx, old.usage, new.usage)


def _blank_answers(log: Log, whose: Whose, tree_id: str) -> list[str]:
    """With the tree's forks, which may quote an answer that they do not have."""
    db, at = log.db, log.db.position
    if not any(first.message.spawned.tenant == whose.tenant for first in log.read(tree_id, limit=1)):
        return []
    trees = [tree_id]
    for each in trees:
        trees += prune.forks_of(db, [each]).get(each, [])
    streams = [*trees, *map(copies_stream, trees)]
    having = (
        f"SELECT {at} AS at, topic, state FROM events WHERE originator_id = ANY(?) AND {db.state_contains}"
    )
    with db.transaction("log") as tx:
        stored = map(_parsed, tx.query(f"{having} AND topic = ANY(?)", streams, whose.user.encode(), ANSWERS))
        events = (
            event for each in stored for event in (each.events if isinstance(each, Original) else [each])
        )
        if not (answers := answers_of(whose.user, events)):
            return []
        blanking = Blanking(whose.user, answers)
        for needle in blanking.needles:
            for row in tx.query(having, streams, needle.encode()):
                blanking.apply(message := _parsed(row))
                if message != _parsed(row):
                    tx.query(
                        f"UPDATE events SET state = ? WHERE {at} = ?", message.SerializeToString(), row["at"]
                    )
        tx.query("DELETE FROM snapshots WHERE originator_id = ANY(?)", trees)
        for each in trees:
            run_rows.delete(tx, each)
            earlier = tx.query(
                "SELECT 1 FROM events WHERE originator_id = ?", stream := blankings_stream(each)
            )
            prune.leave(log, tx, [Entry(stream, len(earlier) + 1, KeyClaimed())])
    return trees


def _parsed(row: Any) -> RunEvent | Original:
    """In the shape that it was stored in."""
    return (Original if row["topic"] == COPY else RunEvent).FromString(row["state"])
