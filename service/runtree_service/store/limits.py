"""Shares a limit out between replicas."""

import json
import math
from typing import NamedTuple

from runtree_service.store.database import Database, Transaction

# A replica that has not looked for this long is stalled, and the others' calls go ahead of its own.
STALLED_SECONDS = 2
# A pace makes up for starts that were late by up to this much.
SLACK_SECONDS = 0.05


class Share(NamedTuple):
    """A replica's calls under one limit."""

    held: int
    waiting: list[float]  # When each began to wait, oldest first.


class Grant(NamedTuple):
    """How many of the waiting calls may start, and when the pace allows another."""

    calls: int = 0
    next_in: float | None = None


class Pace:
    """A limit's `per_second`, within a transaction that has the limit's lock."""

    def __init__(self, tx: Transaction, name: str, per_second: float | None, now: float) -> None:
        self._tx, self._name, self._per_second = tx, name, per_second
        self._now = self._due = now
        if per_second:
            paces = tx.query("SELECT due FROM limit_paces WHERE name = ?", name)
            # Never more than one interval off, in case the rate was raised or the clock set back.
            self._due = min(max([now - SLACK_SECONDS, *(row["due"] for row in paces)]), now + 1 / per_second)

    def allows(self, wanted: int) -> int:
        if self._per_second:
            wanted = min(wanted, math.floor((self._now - self._due) * self._per_second) + 1)
        return max(wanted, 0)

    def take(self, starts: int) -> Grant:
        if self._per_second:
            self._due += starts / self._per_second
            sql = "INSERT INTO limit_paces VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET due = excluded.due"
            self._tx.query(sql, self._name, self._due)
        return Grant(starts, self._due - self._now if self._due > self._now else None)


def settle(
    db: Database, replica: str, name: str, share: Share, concurrency: int | None, per_second: float | None
) -> Grant:
    """Replaces the replica's whole share, so the next call repairs one whose answer was lost."""
    with db.transaction(f"limit {name}") as tx:
        alive = tx.query("SELECT epoch() AS now FROM replicas WHERE id = ? AND expires_at > epoch()", replica)
        if not alive:
            return Grant()
        now, rows = alive[0]["now"], tx.query("SELECT * FROM limit_shares WHERE name = ?", name)
        others = [row for row in rows if row["replica"] != replica]
        queue = [(since, replica) for since in share.waiting]
        for row in others:
            if row["seen_at"] > now - STALLED_SECONDS:
                queue += [(since, row["replica"]) for since in json.loads(row["waiting"])]
        room = len(queue)
        if concurrency:
            room = min(room, concurrency - share.held - sum(row["held"] for row in others))
        pace = Pace(tx, name, per_second, now)
        calls = sum(whose == replica for _, whose in sorted(queue)[: pace.allows(room)])
        grant = pace.take(calls)
        after = (share.held + calls, json.dumps(share.waiting[calls:]))
        if share.held or share.waiting:
            tx.query(
                "INSERT INTO limit_shares VALUES (?, ?, ?, ?, ?) ON CONFLICT (name, replica) DO UPDATE "
                "SET held = excluded.held, waiting = excluded.waiting, seen_at = excluded.seen_at",
                *(name, replica, *after, now),
            )
        else:
            tx.query("DELETE FROM limit_shares WHERE name = ? AND replica = ?", name, replica)
        before = [(row["held"], row["waiting"]) for row in rows if row["replica"] == replica]
    if before != [after] and len(queue) > len(share.waiting):
        db.hint("limits")
    return grant


def forget_paces(db: Database) -> None:
    """Those that no longer hold anything back, so that an idle key leaves no row."""
    db.query("DELETE FROM limit_paces WHERE due < epoch() - ?", SLACK_SECONDS)
