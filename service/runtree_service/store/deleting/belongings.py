"""What a user has beside their trees."""

import uuid

from runtree.v1.store_pb2 import ScheduleEvent, SchedulesErased
from runtree_service.store import prune, secrets
from runtree_service.store.blobs.blobs import Blobs
from runtree_service.store.blobs.holds import Whose
from runtree_service.store.database import Database, Transaction
from runtree_service.store.log import Log
from runtree_service.store.mapper import Entry

DEFINITIONS = "FROM events WHERE topic = 'schedule.defined'"


def schedules(log: Log, whose: Whose, dry_run: bool) -> int:
    """Also those that they had deleted, whose events were still there. Returns how many were in use."""
    db, count = log.db, 0
    sql = f"SELECT originator_id, state {DEFINITIONS} AND originator_id > ? AND originator_id < ? AND "
    rows = db.query(sql + db.state_contains, "schedule/", "schedule/~", whose.user.encode())
    for stream in {row["originator_id"] for row in rows if _is_of(whose, row["state"])}:
        # A slot that is being fired is then refused, with its run, as it no longer follows its stream.
        with db.transaction("log") as tx:
            count += _erase_schedule(log, tx, stream, whose, dry_run)
    return count


def _erase_schedule(log: Log, tx: Transaction, stream: str, whose: Whose, dry_run: bool) -> bool:
    sql = f"SELECT originator_version, state {DEFINITIONS} AND originator_id = ? ORDER BY 1 DESC LIMIT 1"
    for row in tx.query(sql, stream):
        last, is_theirs = ScheduleEvent.FromString(row["state"]), _is_of(whose, row["state"])
        if not dry_run:
            # If another user has the name by now, their schedule stays.
            sql = "DELETE FROM events WHERE originator_id = ? AND (? OR originator_version < ?) RETURNING "
            sql += f"{log.db.position} AS at, topic"
            gone = tx.query(sql, stream, is_theirs, last.cursor.created_at)
            erased = SchedulesErased(
                positions=[each["at"] for each in gone if each["topic"] == "schedule.defined"]
            )
            prune.leave(log, tx, [Entry(f"erased/{uuid.uuid4().hex}", 1, erased)])
        return is_theirs and not last.defined.deleted
    return False


def _is_of(whose: Whose, stored: bytes) -> bool:
    defined = ScheduleEvent.FromString(stored).defined
    return (defined.tenant, defined.schedule.user) == whose


def count(db: Database, whose: Whose) -> dict[str, int]:
    sql = "SELECT count(*) AS count FROM {} WHERE tenant = ? AND owner = ?"
    tables = {"files": sql.format("blobs") + " AND id <> ''", "secrets": sql.format("secrets")}
    return {name: db.query(query, *whose)[0]["count"] for name, query in tables.items()}


def delete_files_and_secrets(blobs: Blobs, whose: Whose) -> None:
    """The next sweep takes the files' bytes."""
    blobs.doom_all_of(whose)
    with blobs.db.transaction("secrets") as tx:
        secrets.delete_all_of(tx, whose)
