"""The rows of resting trees. Such a tree has no owner, and needs none until its row says so."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from runtree_service.store.database import Database

NEVER = 2**62
# Users with fewer resting trees are not counted one by one. There may be millions of them.
FEW_TREES = 10


class Tally(NamedTuple):
    """What a resting tree counts for, in limits and metrics."""

    tenant: str
    statuses: str  # Its unfinished runs by status, as JSON.


class Rest(NamedTuple):
    """One tree's."""

    tree_id: str
    version: int
    wakes_at: int
    parked: int  # How many of its runs are.
    user: str
    tally: Tally


def write(db: Database, replica: str, rests: Sequence[Rest], now: int) -> None:
    """The version keeps a statement that lands late from setting the time of a tree that has moved on."""
    rows = ", ".join(["(?, ?, ?, ?, ?, ?, ?)"] * len(rests))
    sql = (
        "UPDATE trees SET owner = NULL, handed_over = true, rested_at = ?, "
        "wakes_at = rest.column3, parked = rest.column4, user_name = rest.column5, "
        "tenant = rest.column6, statuses = rest.column7 "
        f"FROM (VALUES {rows}) AS rest WHERE id = rest.column1 AND owner = ? "
        "AND rest.column2 = (SELECT max(originator_version) FROM events WHERE originator_id = rest.column1)"
    )
    db.query(sql, now, *(value for *fields, tally in rests for value in (*fields, *tally)), replica)


def needs(db: Database, tree_id: str) -> frozenset[str] | None:
    """The agents that a tree needs, if it rests."""
    for row in db.query("SELECT needs FROM trees WHERE id = ? AND wakes_at > 0", tree_id):
        return frozenset(json.loads(row["needs"]))
    return None


def make_due(db: Database, tree_id: str) -> None:
    """Leaves it to whichever replica can run the tree to wake it now."""
    if db.query("UPDATE trees SET wakes_at = 1 WHERE id = ? AND wakes_at > 1 RETURNING id", tree_id):
        db.hint("trees")


def wake_parked(db: Database, tenant: str = "") -> None:
    """For when new code has come, on a replica or on one of a tenant's workers."""
    sql = "UPDATE trees SET wakes_at = 1 WHERE parked > 0 AND wakes_at > 1 AND ? IN ('', tenant) RETURNING id"
    if db.query(sql, tenant):
        db.hint("trees")


def wake_rested_after(db: Database, time: int) -> None:
    """For when the clock has gone back."""
    if db.query("SELECT 1 FROM trees WHERE wakes_at > 1 AND rested_at > ? LIMIT 1", time):
        db.query("UPDATE trees SET wakes_at = 1 WHERE wakes_at > 1 AND rested_at > ?", time)


def count(db: Database) -> tuple[Counter[Tally], Counter[tuple[str, str]]]:
    """All of them by their tally, and by tenant and user."""
    sql = "SELECT tenant, {0}, count(*) AS trees FROM trees WHERE wakes_at > 0 GROUP BY tenant, {0}"
    tallies = db.query(sql.format("statuses"))
    users = db.query(sql.format("user_name") + " HAVING count(*) >= ?", FEW_TREES) if tallies else []
    return (
        Counter({Tally(row["tenant"], row["statuses"]): row["trees"] for row in tallies}),
        Counter({(row["tenant"], row["user_name"]): row["trees"] for row in users}),
    )
