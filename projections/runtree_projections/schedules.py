"""The table of schedules: which exist. Their definitions and slots are read from their own streams."""

from runtree_projections.batch import Batch
from runtree_projections.sql import Database, Sql, Transaction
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


def changed(db: Database, after: int) -> list[tuple[str, str, int]]:
    """The tenant, name and position of each schedule defined or deleted after a position."""
    rows = db.query(
        f"SELECT tenant, name, position FROM {SCHEDULES} WHERE position > ? ORDER BY position", after
    )
    return [(row["tenant"], row["name"], row["position"]) for row in rows]
