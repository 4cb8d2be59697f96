"""The aggregate: a root run and its descendants, as the fold of one stream of events."""

import heapq
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from runtree.days import micros as micros
from runtree.errors import RuntreeError, refusal
from runtree.runs import child_number
from runtree.v1.event_pb2 import OutputDelta, RunEvent, Spawned
from runtree.values.file_ids import PREFIX_BYTES, named_in
from runtree_service.domain.rules.rules import Limits
from runtree_service.domain.tree import large
from runtree_service.domain.tree.run import Run

DELTA_CHARS = 16 * 1024
# A tree's clock waits for one that is up to so many microseconds behind it, and follows any other back.
SKEW = 2_000_000
# What a fork records only because it is one, beside what it reuses. It looks each step up before it runs it.
FORK_KINDS = frozenset({"spawned", "steps_requested", "attempt_due", "usage_saved"})
# Those may fill so many times a tree's limits. So what fitted once fits again, and yet no fork is unbounded.
FORK_ALLOWANCE = 4

# How one concept applies one kind of event. It checks no rule and records nothing.
Apply = Callable[["Tree", Run, RunEvent], None]
# What to do at a deadline, given the run and the number that it was set with.
Expire = Callable[["Tree", Run, int], None]


class UnknownEvent(RuntreeError):
    """A later release wrote to the tree, so this one cannot know its state."""

    code = "UNAVAILABLE"


class Deadline(NamedTuple):
    """`number` tells a run's apart: a call's own, 0 for the wall limit, and below 0 for a fixed date."""

    time: int
    run_id: str
    number: int
    set_at: int
    expire: Expire


@dataclass(slots=True)
class Draft:
    """Streamed text that is not yet in an event."""

    step: int
    report: int = 0
    pieces: list[str] = field(default_factory=list)


def not_found(run_id: str) -> RuntreeError:
    return refusal("RUN_NOT_FOUND", f"there is no run {run_id[:100]!r}", "run_id")


class Tree:
    """Commands call `record`, which applies the event at once and keeps it for the store."""

    def __init__(self, tree_id: str, appliers: Mapping[str, Sequence[Apply]]) -> None:
        self.id = tree_id
        self.version = 0
        self.forgotten = 0  # The events before its root last continued as new. No other count has them.
        self.bytes = 0
        self.bytes_ever = 0  # This one never goes down.
        self.work_events = self.work_bytes = 0  # The same as `version` and `bytes`, without streamed text.
        self.large_bytes = 0
        self.now = 0
        self.runs: dict[str, Run] = {}
        self.live = 0
        self.has_worker_runs = False
        self.deadlines: list[Deadline] = []  # A heap.
        self.waits_moved_at = 0  # The version at which the clock last went back under a wait.
        self.pending: list[RunEvent] = []  # Recorded, and not yet taken for the store.
        self.unstored: list[large.Unstored] = []  # The blobs that pending events name.
        self.beside: dict[int, dict[str, Any]] = {}  # By sequence, new streams to be committed with it.
        self.drafts: dict[Run, Draft] = {}
        self._appliers = appliers
        self._fork_events = self._fork_bytes = 0

    def __del__(self) -> None:
        """So its runs are freed with it, and not by the garbage collector. Keep no run without its tree."""
        for run in self.runs.values():
            run.parent = None

    @property
    def root(self) -> Run:
        return self.runs[self.id]

    def run(self, run_id: str) -> Run:
        if run_id not in self.runs:
            raise not_found(run_id)
        return self.runs[run_id]

    def has_forgotten(self, run_id: str) -> bool:
        """Whether the id is that of a descendant in an earlier segment."""
        return 0 < child_number(run_id) <= self.root.earlier_children if self.runs else False

    def forget_before(self, sequence: int) -> None:
        """Keeps only the root."""
        self.runs, self.live, self.forgotten = {self.id: self.root}, 1, sequence - 1
        self.bytes = self.work_events = self.work_bytes = self._fork_events = self._fork_bytes = 0
        self.large_bytes = 0
        self.deadlines.clear()

    def fold(self, events: Iterable[RunEvent]) -> "Tree":
        for event in events:
            if (now := micros(event.time)) < self.now - SKEW:
                self._go_back(now)
            self.now = now
            self._count(self._apply(event), event)
        return self

    def record(self, run: Run, **fields: Any) -> None:
        if run in self.drafts:
            self.flush_draft(run)
        self._record(run.id, run.parent, fields)

    def record_spawned(self, parent: Run | None, terms: Spawned) -> Run:
        run_id = f"{parent.id}.{parent.earlier_children + len(parent.children) + 1}" if parent else self.id
        self._record(run_id, parent, {"spawned": terms})
        return self.runs[run_id]

    def record_text(self, run: Run, text: str) -> None:
        self.flush_draft(run)
        self.drafts[run] = Draft(0, 0, [text])
        self.flush_draft(run)

    def flush_drafts(self) -> None:
        for run in list(self.drafts):
            self.flush_draft(run)

    def flush_draft(self, run: Run) -> None:
        if draft := self.drafts.pop(run, None):
            text = "".join(draft.pieces)
            for start in range(0, len(text), DELTA_CHARS):
                delta = OutputDelta(text=text[start : start + DELTA_CHARS])
                self.record(run, output_delta=delta, report=draft.report, call=draft.step)

    def values_at_hand(self) -> dict[str, bytes]:
        return {file_id: data for each in self.unstored for file_id, data in each.values.items()}

    def set_deadline(self, time: int, run: Run, number: int, expire: Expire) -> None:
        heapq.heappush(self.deadlines, Deadline(time, run.id, number, self.now, expire))

    def advance(self, now: int) -> None:
        """Moves the tree's clock on. It comes before every command, so nothing acts past its deadline."""
        if now < self.now - SKEW:
            self._go_back(now)
        self.now = max(self.now, now)
        while self.deadlines and self.deadlines[0][0] <= self.now:
            _, run_id, number, _, expire = heapq.heappop(self.deadlines)
            if not self.runs[run_id].ended:
                expire(self, self.runs[run_id], number)

    def is_full(self, limits: Limits) -> bool:
        return (
            self.work_events >= limits.max_tree_events
            or self.work_bytes >= limits.max_tree_bytes
            or self.large_bytes >= limits.max_tree_large_bytes
        )

    def require_room(self, limits: Limits) -> None:
        if self.work_events >= limits.max_tree_events:
            raise refusal("EVENT_LIMIT", f"the tree has {limits.max_tree_events:,} events (max_tree_events)")
        if self.work_bytes >= limits.max_tree_bytes:
            raise refusal("EVENT_LIMIT", f"the tree has {limits.max_tree_bytes:,} bytes (max_tree_bytes)")
        if self.large_bytes >= (limit := limits.max_tree_large_bytes):
            raise refusal(
                "EVENT_LIMIT", f"the tree has {limit:,} bytes of large values (max_tree_large_bytes)"
            )

    def _go_back(self, now: int) -> None:
        """A wait that began at a time which is now to come keeps the length that it had left."""
        by, self.now = self.now - now, now
        for index, each in enumerate(self.deadlines):
            if each.set_at > now and each.number >= 0:
                self.deadlines[index] = each._replace(time=each.time - by, set_at=each.set_at - by)
                if each.number:
                    self.waits_moved_at = self.version
        heapq.heapify(self.deadlines)

    def _record(self, run_id: str, parent: Run | None, fields: dict[str, Any]) -> None:
        event = RunEvent(run_id=run_id, sequence=self.version + 1, **fields)
        if parent:
            event.parent_run_id = parent.id
        time = event.time
        time.seconds, time.nanos = divmod(self.now * 1000, 1_000_000_000)
        if len(stored := event.SerializeToString()) >= large.MIN_BYTES or PREFIX_BYTES in stored:
            self._set_aside(event)
        run = self._apply(event)
        event.status = run.status
        if run.inputs_awaited:
            event.awaiting_input = True
        self._count(run, event)
        self.pending.append(event)

    def _set_aside(self, event: RunEvent) -> None:
        root = self.root.terms if self.runs else event.spawned
        values = large.take_out(
            event, root.user, list(filter(None, [self.id, root.fork.run_id, *root.fork.earlier_run_ids]))
        )
        if named := named_in(event.SerializeToString()):
            self.unstored.append(large.Unstored(event.sequence, values, named))

    def _count(self, run: Run, event: RunEvent) -> None:
        size = event.ByteSize()
        self.bytes += size
        self.bytes_ever += size
        self.large_bytes += event.large_bytes
        if run.is_forked and (event.reused or event.WhichOneof("kind") in FORK_KINDS):
            self._fork_events += 1
            self._fork_bytes += size
            self.work_events = max(self.work_events, self._fork_events // FORK_ALLOWANCE)
            self.work_bytes = max(self.work_bytes, self._fork_bytes // FORK_ALLOWANCE)
        elif not event.HasField("output_delta"):
            self.work_events += 1
            self.work_bytes += size

    def _apply(self, event: RunEvent) -> Run:
        kind = event.WhichOneof("kind")
        if kind is None:
            message = f"event {event.sequence} of the tree {self.id} needs a later release of Runtree"
            raise UnknownEvent("UNAVAILABLE", message)
        self.version = event.sequence
        if kind == "spawned":
            parent = self.runs.get(event.parent_run_id)
            run = self.runs[event.run_id] = Run(event.run_id, parent, event.spawned, self.now, self.version)
            run.is_forked = bool(run.terms.original_run_ids) or run.terms.rehearsal
        else:
            run = self.runs[event.run_id]
        if event.report > run.reports:
            run.reports = event.report
        for apply in self._appliers[kind]:
            apply(self, run, event)
        return run
