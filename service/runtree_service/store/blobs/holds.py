"""A blob stays for as long as something holds it. Every change to that is made under one lock.

A holder is an event, and takes its hold before it is appended. If it is not there a day later, the hold
goes. So a holder that no event can be is a temporary one.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from runtree_service.store.database import Database, Transaction

LOCK = "blobs"
GRACE_SECONDS = 86_400
LASTING = -1  # In place of a version, for a hold that stays until it is released.


class Whose(NamedTuple):
    tenant: str
    user: str


class Holder(NamedTuple):
    stream: str
    version: int


UPLOAD, TEMPORARY = Holder("upload/", LASTING), Holder("upload/", 0)


def made_in(tree_id: str) -> Holder:
    """For a file that a run's code has made, until an event names it."""
    return Holder(tree_id, 0)


def inside(key: str) -> Holder:
    """For a file that a large value names."""
    return Holder(f"blob/{key}", LASTING)


def take(tx: Transaction, whose: Whose, holder: Holder, ids: Collection[str]) -> dict[str, str]:
    """Under the lock. Returns the keys of those that are there."""
    which = "FROM blobs WHERE tenant = ? AND owner = ? AND id = ANY(?)"
    sql = (
        f"INSERT INTO blob_holds SELECT ?, ?, key, epoch() {which} "
        "ON CONFLICT (stream, version, key) DO UPDATE SET since = excluded.since"
    )
    tx.query(sql, *holder, *whose, list(ids))
    return {row["id"]: row["key"] for row in tx.query(f"SELECT id, key {which}", *whose, list(ids))}


def move(tx: Transaction, key: str, new_key: str) -> None:
    """Under the lock, to a blob that takes another's place."""
    tx.query("UPDATE blob_holds SET key = ? WHERE key = ?", new_key, key)
    tx.query("UPDATE blob_holds SET stream = ? WHERE stream = ?", inside(new_key).stream, inside(key).stream)


def release(tx: Transaction, streams: Sequence[str]) -> None:
    """With the deletion of these streams. A file that was uploaded only for them goes too."""
    theirs = "SELECT key FROM blob_holds WHERE stream = ANY(?)"
    nested = f"SELECT key FROM blob_holds WHERE stream IN (SELECT 'blob/' || key FROM ({theirs}) AS theirs)"
    for keys in (nested, theirs):
        sql = f"DELETE FROM blob_holds WHERE stream = ? AND version = ? AND key IN ({keys})"
        tx.query(sql, *TEMPORARY, list(streams))
    tx.query("DELETE FROM blob_holds WHERE stream = ANY(?)", list(streams))


def release_uploads(db: Database, tenant: str, before: float) -> None:
    """Those that a run names stay with that run. The time is in seconds since the epoch."""
    sql = (
        "DELETE FROM blob_holds WHERE stream = ? AND since < ? "
        "AND key IN (SELECT key FROM blobs WHERE tenant = ?)"
    )
    db.query(sql, UPLOAD.stream, before, tenant)


def expire(db: Database) -> None:
    """Also the holds of events that a prune took from a live stream, and of old definitions of schedules."""
    db.query(
        "DELETE FROM blob_holds WHERE stream > 'schedule/' AND stream < 'schedule/~' AND EXISTS (SELECT 1 "
        "FROM events WHERE originator_id = stream AND originator_version > version AND topic = ?)",
        "schedule.defined",
    )
    db.query(
        "DELETE FROM blob_holds WHERE version >= 0 AND since < epoch() - ? AND NOT EXISTS "
        "(SELECT 1 FROM events WHERE originator_id = stream AND originator_version = version)",
        GRACE_SECONDS,
    )
