"""Model calls on their way through a provider's batch API.

A call is in its run's log before it has a row, and its row goes only once the log has its outcome.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import NamedTuple, Self

from runtree.v1.action_pb2 import Settle
from runtree.v1.run_pb2 import Usage
from runtree_service.store.blobs.holds import Whose
from runtree_service.store.database import Database

LOCK = "batches"
WAITING, UNSENT = 0, 1  # The statuses that are not HTTP's.
FREE = Settle(usage=Usage())


class Call(NamedTuple):
    """Which one, and whose."""

    id: str
    tree_id: str
    run_id: str


@dataclass(frozen=True)
class Route:
    """What the calls of a batch must share."""

    model: str
    path: str
    headers: dict[str, str]

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls(**json.loads(text))

    def __str__(self) -> str:
        return json.dumps(asdict(self), sort_keys=True)


class Result(NamedTuple):
    """As the provider would have answered the call by itself."""

    status: int
    bill: Settle
    reply: str


def add(db: Database, replica: str, call: Call, whose: Whose, route: Route, body: str) -> None:
    """Only for the tree's owner. Calls share a batch if they have the same user and route."""
    sql = (
        "INSERT INTO batch_calls (id, tree_id, run_id, tenant, owner, route, size, content, queued_at) "
        "SELECT ?, ?, ?, ?, ?, ?, ?, ?, epoch() FROM trees WHERE id = ? AND owner = ? ON CONFLICT DO NOTHING"
    )
    with db.time_for(size := len(body.encode())):
        db.query(sql, *call, *whose, str(route), size, body, call.tree_id, replica)


def result(db: Database, call: Call) -> Result | None:
    """None while it waits. A call with no row gets one that says so, and can then never be added."""
    sql = "SELECT status, bill, CASE WHEN status = 0 THEN '' ELSE content END AS reply FROM batch_calls"
    while not (rows := db.query(f"{sql} WHERE id = ?", call.id)):
        withdraw(db, [call])
    [row] = rows
    bill = Settle.FromString(bytes.fromhex(row["bill"]))
    return None if row["status"] == WAITING else Result(row["status"], bill, row["reply"])


def withdraw(db: Database, calls: Sequence[Call]) -> None:
    """Those that are in no batch yet end at once."""
    with db.transaction(LOCK) as tx:
        tx.insert("batch_calls", "id, tree_id, run_id", calls, "ON CONFLICT DO NOTHING")
        ids = [call.id for call in calls]
        tx.query("UPDATE batch_calls SET is_wanted = false WHERE id = ANY(?)", ids)
        sql = f"UPDATE batch_calls SET status = {UNSENT}, bill = ?, content = '' WHERE id = ANY(?)"
        tx.query(f"{sql} AND status = {WAITING} AND batch = ''", FREE.SerializeToString().hex(), ids)


def finish(db: Database, results: Mapping[str, Result]) -> None:
    """A call keeps its first result."""
    sql = (
        "UPDATE batch_calls SET status = ?, bill = ?, content = CASE WHEN is_wanted THEN ? ELSE '' END "
        f"WHERE id = ? AND status = {WAITING}"
    )
    with db.patience(), db.transaction(LOCK) as tx:
        for call_id, (status, bill, reply) in results.items():
            tx.query(sql, status, bill.SerializeToString().hex(), reply, call_id)
    db.hint("batch_results")


def finished(db: Database, replica: str) -> list[tuple[Call, bool]]:
    """Those that are for this replica to deliver, each with whether its tree has yet to end."""
    sql = (
        "SELECT batch_calls.id, tree_id, run_id, trees.id AS live FROM batch_calls "
        f"LEFT JOIN trees ON trees.id = tree_id WHERE status > {WAITING} "
        "AND (trees.id IS NULL OR trees.owner = ? OR wakes_at > 0)"
    )
    return [(Call(r["id"], r["tree_id"], r["run_id"]), bool(r["live"])) for r in db.query(sql, replica)]


def remove(db: Database, call_ids: list[str]) -> None:
    with db.transaction(LOCK) as tx:
        tx.query("DELETE FROM batch_calls WHERE id = ANY(?)", call_ids)
