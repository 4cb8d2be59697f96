"""The table of schedules: which exist. Their definitions and slots are read from their own streams."""

from runtree.runs import ENDED
from runtree.v1.run_pb2 import RunStatus
from runtree_projections.batch import Batch
from runtree_projections.runs import RUNS
from runtree_projections.sql import Database, Sql, Transaction, unindexed
from runtree_projections.versions import versioned

TABLES = ("schedules",)
[SCHEDULES] = map(versioned, TABLES)
SCHEMA = f"""
CREATE TABLE {SCHEDULES} (
    tenant text COLLATE "C" NOT NULL,
    name text COLLATE "C" NOT NULL,
    user_name text COLLATE "C" NOT NULL,
    deleted bigint NOT NULL,
    position bigint NOT NULL,
    PRIMARY KEY (tenant, name)
);
CREATE INDEX {SCHEDULES}_by_change ON {SCHEDULES} (position);
CREATE INDEX {SCHEDULES}_in_use ON {SCHEDULES} (tenant, deleted, name)
"""
_UPDATE = (
    "ON CONFLICT (tenant, name) DO UPDATE "
    "SET user_name = excluded.user_name, deleted = excluded.deleted, position = excluded.position"
)


def write(tx: Transaction, batch: Batch) -> None:
    latest = {
        (event.defined.tenant, event.defined.schedule.name): (event.defined, at)
        for at, event in batch.schedules
    }
    rows = [(*key, defined.schedule.user, int(defined.deleted), at) for key, (defined, at) in latest.items()]
    tx.insert(SCHEDULES, "tenant, name, user_name, deleted, position", rows, _UPDATE)
    if batch.erased_schedules:
        tx.query(f"DELETE FROM {SCHEDULES} WHERE position = ANY(?)", batch.erased_schedules)


def count(db: Database, tenant: str, user: str) -> tuple[int, int]:
    """The tenant's, and of those the user's."""
    counts = "count(*) AS taken, count(*) FILTER (WHERE user_name = ?) AS own"
    [row] = db.query(f"SELECT {counts} FROM {SCHEDULES} WHERE tenant = ? AND deleted = 0", user, tenant)
    return row["taken"], row["own"]


def names(db: Database, tenant: str, user: str | None, after: str, most: int) -> list[str]:
    sql = Sql(f"SELECT name FROM {SCHEDULES} WHERE tenant = ? AND deleted = 0 AND name > ?", tenant, after)
    if user is not None:
        sql += Sql(" AND user_name = ?", user)
    return [row["name"] for row in (sql + Sql(" ORDER BY name LIMIT ?", most)).rows(db)]


def last_ends(db: Database, tenant: str, wanted: list[str]) -> dict[str, RunStatus.ValueType]:
    """Of their users' own runs: a name may have been another user's before. Retries do not count."""
    ended = ", ".join(str(int(status)) for status in ENDED)
    own = f"parent_run_id = '' AND forked_from = '' AND user_name = timed.user_name AND status IN ({ended})"
    last = Sql(f"SELECT status FROM {RUNS} WHERE tenant = ? AND schedule = timed.name", tenant)
    last += " AND schedule <> '' AND " + unindexed([Sql(own)]) + " ORDER BY spawn_position DESC LIMIT 1"
    source = Sql(f"FROM {SCHEDULES} AS timed WHERE tenant = ? AND name = ANY(?)", tenant, wanted)
    rows = ("SELECT name, (" + last + ") AS status " + source).rows(db)
    return {row["name"]: row["status"] for row in rows if row["status"]}


def run_statuses(db: Database, run_ids: list[str]) -> dict[str, RunStatus.ValueType]:
    rows = db.query(f"SELECT run_id, status FROM {RUNS} WHERE run_id = ANY(?)", run_ids)
    return {row["run_id"]: row["status"] for row in rows}


def changed(db: Database, after: int) -> list[tuple[str, str, int]]:
    """The tenant, name and position of each schedule defined or deleted after a position."""
    rows = db.query(
        f"SELECT tenant, name, position FROM {SCHEDULES} WHERE position > ? ORDER BY position", after
    )
    return [(row["tenant"], row["name"], row["position"]) for row in rows]
