"""A run: who it is, and where it stands in its life."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from runtree.errors import RuntreeError, refusal
from runtree.v1 import run_pb2 as pb
from runtree.v1.event_pb2 import NewInput, Parked, RunEnd, Spawned, Stopping

Slice = TypeVar("Slice")


def already_over(run_id: str, how: str) -> RuntreeError:
    return refusal("RUN_ENDED", f"run {run_id} has already {how}")


class Slices(dict[type, Any]):
    """Each is made at its first use."""

    def __missing__(self, kind: type) -> Any:
        made = self[kind] = kind()
        return made


@dataclass(slots=True, eq=False)
class Run:
    """Each concept keeps its own state in a slice, such as `run[Calls]`."""

    id: str
    parent: Run | None
    terms: Spawned
    spawned_at: int  # Times are microseconds since the epoch.
    first_sequence: int = 0
    is_forked: bool = False  # It has an original whose work it may reuse, or is in a rehearsal.
    clock_started_at: int | None = None
    started_at: int | None = None
    ended_at: int | None = None
    children: list[Run] = field(default_factory=list)

    paused: bool = False
    parked: Parked | None = None
    between_workers: bool = False
    queued_sequence: int = 0  # While it waits for its agent's limit, the event that says so.
    awaits_children: bool = False
    awaits_batch: bool = False  # A provider's.
    inputs_awaited: int = 0  # Open questions, and waits for a message.
    under_budget: bool = False  # Its own, or an ancestor's.
    under_asking_budget: bool = False
    reports: int = 0  # How many its code has made. Replay skips that many.
    stalls: int = 0  # Recoveries since it last made progress.
    back_at_work_at: int = 0

    returned: RunEnd | None = None
    receipt: pb.RunResult | None = None  # The run as it stood when it returned.
    stopping: Stopping | None = None
    cleaning: bool = False  # It is stopping, and its code may still run steps.
    result: pb.RunResult | None = (
        None  # From when it stops. Parents get the one of its end, so replays agree.
    )
    last_sequence: int = 0  # Of its end, once it has one.
    slices: Slices = field(default_factory=Slices)

    continuing: NewInput | None = None  # Its code is over, and it waits to continue as new.
    segment: int = 0  # How many times it has done so.
    continued_at: int = 0
    earlier_children: int = 0  # Those of its earlier segments.

    def __getitem__(self, kind: type[Slice]) -> Slice:
        found: Slice = self.slices[kind]
        return found

    @property
    def ended(self) -> bool:
        return self.ended_at is not None

    @property
    def done(self) -> bool:
        """Its outcome is decided, though the run may still wait for children, or clean up."""
        return self.result is not None or self.returned is not None

    @property
    def needs_host(self) -> bool:
        return self.cleaning or (self.result is None and self.returned is None and self.continuing is None)

    @property
    def awaiting_input(self) -> bool:
        return self.inputs_awaited > 0

    @property
    def status(self) -> pb.RunStatus.ValueType:
        if self.result is not None:
            return self.result.status
        if self.paused or self.parked:
            return pb.RUN_STATUS_PAUSED
        if self.started_at is None or self.between_workers:
            return pb.RUN_STATUS_QUEUED
        if self.returned is not None or self.awaits_children or (self.continuing and self.children):
            return pb.RUN_STATUS_AWAITING_CHILDREN
        return pb.RUN_STATUS_RUNNING

    @property
    def depth(self) -> int:
        return self.id.count(".")

    @property
    def detached(self) -> bool:
        return self.terms.mode == pb.SPAWN_MODE_DETACH

    def require_live(self) -> None:
        if self.done:
            raise already_over(self.id, "ended" if self.result else "returned")

    def child(self, child_id: str) -> Run:
        return self.children[int(child_id.rpartition(".")[2]) - self.earlier_children - 1]

    def restart(self, terms: Spawned, sequence: int) -> None:
        """For a root that continues as new. It stays the same object, which the engine knows it by."""
        self.terms, self.first_sequence, self.children, self.slices = terms, sequence, [], Slices()
        self.continuing = self.parked = None
        self.is_forked = self.awaits_children = False
        self.inputs_awaited = self.reports = self.stalls = 0

    def lineage(self) -> Iterator[Run]:
        """Itself, then its ancestors."""
        run: Run | None = self
        while run:
            yield run
            run = run.parent

    def subtree(self) -> Iterator[Run]:
        """Itself, then its descendants, each after its parent."""
        yield self
        for child in self.children:
            yield from child.subtree()
