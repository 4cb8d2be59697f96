"""A schedule: a stream whose next version claims a slot, so that each slot has one record."""

import hashlib
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice, takewhile
from typing import Any

from google.protobuf.timestamp_pb2 import Timestamp

from runtree.errors import refusal
from runtree.v1 import schedule_pb2 as pb
from runtree.v1.event_pb2 import Spawned
from runtree.v1.store_pb2 import ScheduleCursor, ScheduleDefined, ScheduleEvent, SlotsQueued
from runtree_service.domain.children import terms
from runtree_service.domain.rules import checks
from runtree_service.domain.rules.rules import MIB, Rules
from runtree_service.domain.streams import cron
from runtree_service.domain.tree.tree import micros

NAME = re.compile(r"\w[\w.-]{0,63}")
MAX_CATCH_UP = 100
DEFAULT_WALL_SECONDS = 86_400
# A slot that is noticed later than this, or after the next one is due, counts as caught up.
ON_TIME_MICROS = 30_000_000
MISSED_PER_APPEND = 500
# A schedule waits for a clock that has gone back by up to this much, so that no slot comes twice.
CORRECTION_MICROS = 3 * 3600 * 10**6


def schedule_stream(tenant: str, name: str) -> str:
    return "schedule/" + hashlib.sha256(json.dumps([tenant, name]).encode()).hexdigest()[:40]


def creations_stream(tenant: str) -> str:
    return "schedules/" + hashlib.sha256(tenant.encode()).hexdigest()[:40]


def stamp(time: int) -> Timestamp:
    return Timestamp(seconds=time // 1_000_000, nanos=time % 1_000_000 * 1000)


@dataclass
class Timetable:
    """A schedule as read from its stream. Commands add to `pending`, which is appended whole."""

    stream: str
    version: int = 0
    cursor: ScheduleCursor = field(default_factory=ScheduleCursor)
    defined: ScheduleDefined = field(default_factory=lambda: ScheduleDefined(deleted=True))
    pending: list[ScheduleEvent] = field(default_factory=list)

    @property
    def schedule(self) -> pb.Schedule:
        return self.defined.schedule

    @property
    def active(self) -> bool:
        return not (self.defined.deleted or self.schedule.paused)

    def upcoming(self, after: int = 0) -> Iterator[int]:
        after = max(after, micros(self.cursor.time))
        return (
            cron.times_after(self.schedule.cron, self.schedule.time_zone, after) if self.active else iter(())
        )

    def create(self, tenant: str, schedule: pb.Schedule, now: int) -> None:
        if not self.defined.deleted:
            raise refusal(
                "SCHEDULE_EXISTS", f"there is already a schedule {schedule.name!r}", "schedule.name"
            )
        self.define(tenant, schedule, now)

    def define(self, tenant: str, schedule: pb.Schedule, now: int, deleted: bool = False) -> None:
        old, new = self.schedule, schedule
        if self.defined.deleted:
            self.cursor = ScheduleCursor(created_at=self.version + 1)
        if not self.active or deleted or new.paused or (old.cron, old.time_zone) != (new.cron, new.time_zone):
            self._miss(len(self.cursor.backlog))
            self.cursor.time.CopyFrom(stamp(max(now, micros(self.cursor.time))))
        self.defined = ScheduleDefined(tenant=tenant, schedule=schedule, deleted=deleted)
        self.cursor.defined_at = self.version + len(self.pending) + 1
        self._record(defined=self.defined)

    def follow_back(self, now: int) -> bool:
        """Goes on from now, if the clock has been corrected by more than it would wait."""
        if not self.active or micros(self.cursor.time) <= now + CORRECTION_MICROS:
            return False
        self._miss(len(self.cursor.backlog))
        self.cursor.time.CopyFrom(stamp(now))
        self._record(queued=SlotsQueued())
        return True

    def take_due(self, now: int, busy: bool) -> pb.Slot | None:
        """Records what was missed or must be skipped, and returns the slot to fire now, if any."""
        keep, backlog = self.schedule.catch_up_max, self.cursor.backlog
        due = list(islice(takewhile(lambda time: time <= now, self.upcoming()), MISSED_PER_APPEND + keep + 2))
        forbid = self.schedule.concurrency_policy == pb.CONCURRENCY_POLICY_FORBID
        if len(due) > MISSED_PER_APPEND + keep + 1:  # A long downtime is worked off in pieces.
            self._miss(len(backlog))
            for time in due[:MISSED_PER_APPEND]:
                self.cursor.time.CopyFrom(stamp(time))
                self.record(pb.Slot(time=stamp(time), outcome=pb.SLOT_OUTCOME_MISSED))
            return None
        if due:
            fresh = now - due[-1] <= ON_TIME_MICROS
            self.cursor.time.CopyFrom(stamp(due[-1]))
            if fresh and len(due) == 1 and forbid and (busy or backlog):
                self.record(pb.Slot(time=stamp(due[0]), outcome=pb.SLOT_OUTCOME_SKIPPED))
            else:
                backlog.extend(map(stamp, due))
                if not (fresh and len(due) == 1):
                    self._miss(len(backlog) - max(keep, fresh))
        if backlog and self.active and not (forbid and busy):
            return pb.Slot(time=backlog.pop(0))
        if due and not self.pending:
            self._record(queued=SlotsQueued())
        return None

    def record(self, slot: pb.Slot) -> None:
        if slot.run_id:
            self.cursor.last_run_id = slot.run_id
        self._record(slot=slot)

    def _miss(self, count: int) -> None:
        oldest = [micros(time) for time in self.cursor.backlog[: max(count, 0)]]
        del self.cursor.backlog[: len(oldest)]
        for time in oldest:
            self.record(pb.Slot(time=stamp(time), outcome=pb.SLOT_OUTCOME_MISSED))

    def _record(self, **event: Any) -> None:
        self.pending.append(ScheduleEvent(cursor=self.cursor, **event))


def checked(asked: pb.Schedule, tenant: str, user: str, rules: Rules, now: int) -> pb.Schedule:
    """The schedule with its defaults, if it could fire."""
    if not NAME.fullmatch(asked.name):
        raise refusal("INVALID_FIELD", "must be 1 to 64 letters, digits, '.', '_' or '-'", "schedule.name")
    if asked.concurrency_policy not in pb.ConcurrencyPolicy.values():
        raise refusal("INVALID_FIELD", "must be forbid, allow or replace", "schedule.concurrency_policy")
    if asked.catch_up_max > MAX_CATCH_UP:
        raise refusal("INVALID_FIELD", f"must be at most {MAX_CATCH_UP}", "schedule.catch_up_max")
    checks.name(asked.cron, "schedule.cron")
    checks.name(asked.time_zone, "schedule.time_zone")
    schedule = pb.Schedule(time_zone="UTC", concurrency_policy=pb.CONCURRENCY_POLICY_FORBID, catch_up_max=1)
    schedule.MergeFrom(asked)
    schedule.user = user
    del schedule.next_fire_times[:]
    if next(cron.times_after(schedule.cron, schedule.time_zone, now), None) is None:
        raise refusal("INVALID_FIELD", "never fires", "schedule.cron")
    checks.size(schedule.spec.ByteSize(), MIB, "schedule.spec")  # Lists of schedules have it.
    root_terms(schedule, tenant, rules)
    return schedule


def root_terms(schedule: pb.Schedule, tenant: str, rules: Rules) -> Spawned:
    root = terms.for_root(schedule.spec, rules, tenant, schedule.user)
    if root.wall_stops:
        is_set = "max_wall_seconds" in rules.limits.model_fields_set
        root.spec.max_wall_seconds = min(math.inf if is_set else DEFAULT_WALL_SECONDS, root.max_life_seconds)
    root.schedule = schedule.name
    return root
