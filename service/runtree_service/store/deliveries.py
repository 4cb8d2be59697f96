"""The events that the webhook has yet to deliver. All replicas work on this one queue."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from runtree.agents.talk import mismatch_question
from runtree.runs import ENDS
from runtree.v1.event_pb2 import RUNNER_JOB, RunEvent, Spawned
from runtree_service.store.log import PROJECTION_POSITIONS, Log
from runtree_service.store.mapper import parse


class Kind(NamedTuple):
    """What the webhook can tell of. Each has its own position in the log."""

    name: str
    tracked_as: str
    topics: tuple[str, ...]


ASKED = Kind("question.asked", "webhook", ("run.question_asked", "run.parked"))
ENDED = Kind("run.ended", "webhook_ended", tuple(f"run.{kind}" for kind in sorted(ENDS)))
# In `tracking` once a replica has run that posts no ends.
ENDS_OFF = "webhook_ended_off"


class Delivery(NamedTuple):
    """One attempt to tell of an event."""

    attempt: int
    kind: Kind
    event: RunEvent
    root: Spawned


class Deliveries:
    """An event is known here by its position in the log."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._db = log.db

    def position(self, kind: Kind) -> int | None:
        """How far into the log its events have been queued. None if no webhook has ever wanted them."""
        sql = "SELECT notification_id FROM tracking WHERE application_name = ?"
        return next((int(row["notification_id"]) for row in self._db.query(sql, kind.tracked_as)), None)

    def begin(self, kind: Kind, position: int) -> None:
        self._db.query("INSERT INTO tracking VALUES (?, ?) ON CONFLICT DO NOTHING", kind.tracked_as, position)

    def switch_ends(self, is_on: bool) -> None:
        """As a replica starts. Switched on again, ends begin anew, without those from while they were off.

        Switching off only leaves a mark, since replicas with the old settings may go on for a while.
        """
        if self.position(ENDED) is None:
            return
        with self._db.transaction(ENDED.tracked_as) as tx:
            forget = "DELETE FROM tracking WHERE application_name = ? RETURNING 1"
            if not is_on:
                tx.query("INSERT INTO tracking VALUES (?, 0) ON CONFLICT DO NOTHING", ENDS_OFF)
            elif tx.query(forget, ENDS_OFF):
                tx.query(forget, ENDED.tracked_as)

    def collect(self, kind: Kind, start: int, head: int, wants: Callable[[str], object]) -> int:
        """Queues one batch, for the tenants that want it, unless another replica did. Returns its end."""
        stop, at = min(head, start + PROJECTION_POSITIONS), self._db.position
        columns = f"{at} AS position, originator_id, substr(state, 1, 64) AS beginning"
        sql = f"SELECT {columns} FROM events WHERE {at} > ? AND {at} <= ? AND topic = ANY(?)"
        root_of, rows = functools.cache(self._root), []
        for row in self._db.query(sql, start, stop, list(kind.topics)):
            # An event begins with its run's id, so children's ends need not be read.
            of_root = RunEvent(run_id=row["originator_id"]).SerializeToString()
            if kind is ENDED and not bytes(row["beginning"]).startswith(of_root):
                continue
            root = root_of(row["originator_id"])
            if root and root.runner != RUNNER_JOB and not root.rehearsal and wants(root.tenant):
                rows.append((row["position"], root.tenant, 0, 0))
        move = "UPDATE tracking SET notification_id = ? WHERE application_name = ? AND notification_id = ?"
        with self._db.transaction(kind.tracked_as) as tx:
            if tx.query(f"{move} RETURNING 1", stop, kind.tracked_as, start):
                tx.insert("deliveries", "position, tenant, attempts, due_at", rows, "ON CONFLICT DO NOTHING")
        return stop

    def due(self, limit: int) -> list[tuple[str, int]]:
        """So many of each tenant's. New ones first, so that those which keep failing hold up no others."""
        place = "row_number() OVER (PARTITION BY tenant ORDER BY attempts, position) AS place"
        due = f"SELECT tenant, position, {place} FROM deliveries WHERE due_at <= epoch()"
        rows = self._db.query(
            f"SELECT * FROM ({due}) AS due WHERE place <= ? ORDER BY place, position", limit
        )
        return [(row["tenant"], row["position"]) for row in rows]

    def claim(self, position: int, seconds: float) -> Delivery | None:
        """Keeps other replicas off it for so long. None if one was quicker, or there is nothing to tell."""
        sql = (
            "UPDATE deliveries SET attempts = attempts + 1, due_at = epoch() + ? "
            "WHERE position = ? AND due_at <= epoch() RETURNING attempts"
        )
        for row in self._db.query(sql, seconds, position):
            for note in self._log.recorder.select_notifications(position, 1, position):
                if root := self._root(str(note.originator_id)):
                    event = parse(RunEvent, note.state)
                    if event.WhichOneof("kind") in ENDS:
                        root.spec.labels.update(self._later_labels(event.run_id))
                        return Delivery(row["attempts"], ENDED, event, root)
                    if event.parked.question_id:
                        event.question_asked.CopyFrom(mismatch_question(event, root.user))
                    # A run that format 2 parked has no question, and one that a fork reuses has its answer.
                    if event.HasField("question_asked") and not event.reused:
                        return Delivery(row["attempts"], ASKED, event, root)
            self.remove(position)
        return None

    def postpone(self, position: int, seconds: float) -> None:
        self._db.query("UPDATE deliveries SET due_at = epoch() + ? WHERE position = ?", seconds, position)

    def remove(self, position: int) -> None:
        self._db.query("DELETE FROM deliveries WHERE position = ?", position)

    def _later_labels(self, tree_id: str) -> dict[str, str]:
        """The root's, if its code has labelled it. The last event that says so has them all."""
        of_root = RunEvent(run_id=tree_id).SerializeToString()
        sql = (
            "SELECT state FROM events WHERE originator_id = ? AND topic = ANY(?) "
            f"AND substr(state, 1, {len(of_root)}) = ? ORDER BY originator_version DESC LIMIT 1"
        )
        for row in self._db.query(sql, tree_id, ["run.labelled", "run.continued"], of_root):
            event = RunEvent.FromString(row["state"])
            return {**event.labelled.previous, **event.labelled.labels, **event.continued.labels}
        return {}

    def _root(self, tree_id: str) -> Spawned | None:
        """None if the tree was pruned."""
        return next((first.message.spawned for first in self._log.read(tree_id, limit=1)), None)
