"""Providers' batches. The intent to submit one is recorded first, and the provider's id for it afterwards.

Any replica gathers calls into a batch. One replica looks after it, for as long as its lease lasts.
"""

import secrets
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from runtree_service.store.batch_calls import LOCK, WAITING
from runtree_service.store.blobs.holds import Whose
from runtree_service.store.database import Database, Transaction

# Well within both providers' limits, since a batch is in memory while it is submitted.
MAX_CALLS, MAX_BYTES = 10_000, 64 * 2**20
LONGEST_GATHERING = 12  # In pauses, for calls that keep coming.
OPEN = f"FROM batch_calls WHERE status = {WAITING} AND batch = ?"


class Batch(NamedTuple):
    """As its replica has just found it."""

    id: str
    whose: Whose
    route: str
    provider_id: str
    age: float | None  # The seconds since it may have been submitted.
    misses: int  # How often the provider has since been found not to have it.
    replica: str


def has_work(db: Database) -> bool:
    return bool(db.query(f"SELECT 1 {OPEN} UNION ALL SELECT 1 FROM batches LIMIT 1", ""))


def has_any(db: Database, whose: Whose) -> bool:
    return bool(db.query("SELECT 1 FROM batches WHERE tenant = ? AND owner = ? LIMIT 1", *whose))


def gather(db: Database, pause: float) -> None:
    """Makes batches of the calls that no other has joined for so many seconds."""
    ripe = (
        f"SELECT tenant, owner, route {OPEN} GROUP BY tenant, owner, route "
        "HAVING max(queued_at) <= epoch() - ? OR min(queued_at) <= epoch() - ?"
    )
    for row in db.query(ripe, "", pause, pause * LONGEST_GATHERING):
        group = row["tenant"], row["owner"], row["route"]
        with db.patience(), db.transaction(LOCK) as tx:
            sql = f"SELECT id, size {OPEN} AND tenant = ? AND owner = ? AND route = ? ORDER BY queued_at"
            for call_ids in _portions(tx.query(sql, "", *group)):
                _make(tx, group, call_ids)


def split(db: Database, batch: Batch, call_ids: list[str]) -> None:
    """For one that the provider has refused as too large. It is left with no calls."""
    with db.patience(), db.transaction(LOCK) as tx:
        if tx.query("SELECT 1 FROM batches WHERE id = ? AND replica = ?", batch.id, batch.replica):
            for half in (call_ids[::2], call_ids[1::2]):
                _make(tx, (*batch.whose, batch.route), half)


def claim(db: Database, replica: str, busy: list[str], most: int, again_in: float) -> list[Batch]:
    """Those that are due, and this replica's or no live one's."""
    free = "(replica = ? OR replica NOT IN (SELECT id FROM replicas)) AND due_at <= epoch()"
    sql = (
        f"UPDATE batches SET replica = ?, due_at = epoch() + ? WHERE {free} AND id IN "
        f"(SELECT id FROM batches WHERE {free} AND NOT (id = ANY(?)) ORDER BY due_at LIMIT ?) "
        "RETURNING *, epoch() - submitted_at AS age"
    )
    with db.transaction("batch claims") as tx:
        rows = tx.query(sql, replica, again_in, replica, replica, busy, most)
    return [
        Batch(
            row["id"],
            Whose(row["tenant"], row["owner"]),
            row["route"],
            row["provider_id"],
            row["age"] if row["submitted_at"] else None,
            row["misses"],
            replica,
        )
        for row in rows
    ]


def open_calls(db: Database, batch: Batch) -> dict[str, bool]:
    """Whether each is still wanted."""
    return {row["id"]: bool(row["is_wanted"]) for row in db.query(f"SELECT id, is_wanted {OPEN}", batch.id)}


def intend(db: Database, batch: Batch) -> dict[str, str]:
    """The bodies to submit now, by their calls' ids. Only one caller ever gets any."""
    with db.time_for(MAX_BYTES):
        bodies = {row["id"]: row["content"] for row in db.query(f"SELECT id, content {OPEN}", batch.id)}
    sql = "UPDATE batches SET submitted_at = epoch() WHERE id = ? AND replica = ? AND submitted_at = 0"
    return bodies if db.query(f"{sql} RETURNING 1", batch.id, batch.replica) else {}


def note_miss(db: Database, batch: Batch) -> None:
    _update(db, batch, "misses = misses + 1")


def release(db: Database, batch: Batch) -> None:
    _update(db, batch, "replica = ''")


def record_id(db: Database, batch: Batch, provider_id: str) -> None:
    db.query("UPDATE batches SET provider_id = ? WHERE id = ? AND provider_id = ''", provider_id, batch.id)


def provider_ids(db: Database) -> set[str]:
    return {row["provider_id"] for row in db.query("SELECT provider_id FROM batches")}


def remove(db: Database, batch: Batch) -> None:
    db.query(f"DELETE FROM batches WHERE id = ? AND NOT EXISTS (SELECT 1 {OPEN})", batch.id, batch.id)


def _update(db: Database, batch: Batch, change: str) -> None:
    db.query(f"UPDATE batches SET {change} WHERE id = ? AND replica = ?", batch.id, batch.replica)


def _make(tx: Transaction, group: tuple[str, str, str], call_ids: list[str]) -> None:
    batch_id = secrets.token_hex(12)
    tx.insert("batches", "id, tenant, owner, route", [(batch_id, *group)])
    tx.query("UPDATE batch_calls SET batch = ? WHERE id = ANY(?)", batch_id, call_ids)


def _portions(calls: Sequence[Any]) -> Iterator[list[str]]:
    portion, size = list[str](), 0
    for call in calls:
        if portion and (len(portion) == MAX_CALLS or size + call["size"] > MAX_BYTES):
            yield portion
            portion, size = [], 0
        portion.append(call["id"])
        size += call["size"]
    if portion:
        yield portion
