"""The runs that wait for a place under their agent's limit, or have one.

A row belongs to no replica, so it outlasts a crash, a rest and a move. Trees' owners keep it in step with
the log, and any replica gives out places.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from runtree_service.store.database import Database
from runtree_service.store.limits import Grant, Pace

# A row's stages. A place is granted here first, and taken once the run's log says so.
# A run that could never get one is refused.
WAITING, GRANTED, TAKEN, REFUSED = 0, 1, 2, 3
PLACED = f"stage IN ({GRANTED}, {TAKEN})"
BATCH = 500


class Queue(NamedTuple):
    """A limit has one for each key."""

    name: str
    key: str


class Waiter(NamedTuple):
    """A run that joins a queue."""

    run_id: str
    tree_id: str
    name: str
    key: str
    holders: str  # Their ids, with spaces between.
    sequence: int


def write(db: Database, joined: Sequence[Waiter], taken: list[str], left: list[str]) -> set[Queue]:
    """Each may be repeated. Returns the queues that have changed."""
    changed = {Queue(waiter.name, waiter.key) for waiter in joined}
    for start in range(0, len(joined), BATCH):
        batch = joined[start : start + BATCH]
        rows = ", ".join(["(?, ?, ?, ?, ?, ?)"] * len(batch))
        db.query(
            "INSERT INTO run_queues SELECT column1, column2, column3, column4, column5, "
            f"events.{db.position}, {WAITING} FROM (VALUES {rows}) AS waiter, events "
            "WHERE originator_id = column2 AND originator_version = column6 ON CONFLICT DO NOTHING",
            *(value for waiter in batch for value in waiter),
        )
    if taken:
        db.query(f"UPDATE run_queues SET stage = {TAKEN} WHERE run_id = ANY(?)", taken)
    if left:
        gone = db.query("DELETE FROM run_queues WHERE run_id = ANY(?) RETURNING name, key", left)
        changed |= {Queue(row["name"], row["key"]) for row in gone}
    return changed


def grant(db: Database, queue: Queue, concurrency: int | None, per_second: float | None) -> Grant:
    """Gives the free places to the runs that were queued first."""
    name, which = f"{queue.name}/runs/{queue.key}", "FROM run_queues WHERE name = ? AND key = ? AND"
    with db.transaction(f"limit {name}") as tx:
        [found] = tx.query(f"SELECT count(*) AS held, epoch() AS now {which} {PLACED}", *queue)
        pace = Pace(tx, name, per_second, found["now"])
        room = pace.allows(concurrency - found["held"] if concurrency else BATCH)
        first = f"SELECT run_id {which} stage = {WAITING} ORDER BY position LIMIT ?"
        sql = f"UPDATE run_queues SET stage = {GRANTED} WHERE run_id IN ({first}) RETURNING 1"
        return pace.take(len(tx.query(sql, *queue, room)))


def answered(db: Database, replica: str) -> dict[str, int]:
    """The stages of the runs that have yet to hear, in order, if their trees rest or are this replica's."""
    sql = (
        "SELECT run_id, stage FROM run_queues JOIN trees ON trees.id = tree_id "
        f"WHERE stage IN ({GRANTED}, {REFUSED}) AND (owner = ? OR wakes_at > 0) ORDER BY position"
    )
    return {row["run_id"]: row["stage"] for row in db.query(sql, replica)}


def placed(db: Database, tree_ids: list[str]) -> list[str]:
    sql = f"SELECT run_id FROM run_queues WHERE tree_id = ANY(?) AND {PLACED} ORDER BY position"
    return [row["run_id"] for row in db.query(sql, tree_ids)]


def survey(db: Database) -> dict[Queue, int]:
    """How many places are held in each queue where runs wait. It frees those that ended trees have left."""
    is_live = "EXISTS (SELECT 1 FROM trees WHERE trees.id = tree_id)"
    if db.query(f"SELECT 1 FROM run_queues WHERE stage > {WAITING} AND NOT {is_live} LIMIT 1"):
        db.query(f"DELETE FROM run_queues WHERE NOT {is_live}")
    sql = (
        f"SELECT name, key, count(*) FILTER (WHERE {PLACED}) AS held FROM run_queues "
        f"GROUP BY name, key HAVING min(stage) = {WAITING}"
    )
    return {Queue(row["name"], row["key"]): row["held"] for row in db.query(sql)}


def break_circle(db: Database, is_full: Callable[[Queue, int], bool]) -> bool:
    """Where queues' holders all wait for each other through descendants, refuses the latest of those."""
    nested = (
        "SELECT holders, name, key, min(position) AS first FROM run_queues "
        f"WHERE stage = {WAITING} AND holders <> '' GROUP BY holders, name, key ORDER BY first DESC"
    )
    if not db.query(nested):
        return False
    with db.transaction("run queues") as tx:
        waits = [(row["holders"], Queue(row["name"], row["key"])) for row in tx.query(nested)]
        holders = defaultdict[Queue, set[str]](set)
        for row in tx.query(f"SELECT run_id, name, key FROM run_queues WHERE {PLACED}"):
            holders[Queue(row["name"], row["key"])].add(row["run_id"])
        waits = [(above, queue) for above, queue in waits if is_full(queue, len(holders[queue]))]
        for above, queue in _in_circles(waits, holders)[:1]:
            which = f"stage = {WAITING} AND holders = ? AND name = ? AND key = ?"
            tx.query(f"UPDATE run_queues SET stage = {REFUSED} WHERE {which}", above, *queue)
            return True
    return False


def _in_circles(waits: list[tuple[str, Queue]], holders: dict[Queue, set[str]]) -> list[tuple[str, Queue]]:
    """Drops each wait for a queue that can move, and each that holds up no other, until none is left."""
    while True:
        blocked = {run_id for above, _ in waits for run_id in above.split()}
        stuck = {queue for queue in {queue for _, queue in waits} if holders[queue] <= blocked}
        needed = {run_id for queue in stuck for run_id in holders[queue]}
        left = [
            (above, queue) for above, queue in waits if queue in stuck and needed.intersection(above.split())
        ]
        if left == waits:
            return left
        waits = left
