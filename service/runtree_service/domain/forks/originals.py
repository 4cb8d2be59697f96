"""The trees that a fork may reuse, by run. Only its owner reads them: they are no part of its fold."""

import bisect
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from runtree.runs import add_usage, call_key, lineage, tree_of
from runtree.v1.event_pb2 import CallCancelled, Parked, RunEvent, Spawned, StepsRequested
from runtree.v1.run_pb2 import RunSpec, Usage
from runtree.v1.store_pb2 import Forked
from runtree.v1.talk_pb2 import VERDICT_APPROVED
from runtree_service.domain.forks.values import Lenders
from runtree_service.domain.tree.run import Run
from runtree_service.domain.tree.tree import Tree

ANSWERS = (
    *("step_finished", "woke", "received", "message_sent", "question_closed"),
    *("polled", "collected", "refused"),
)


@dataclass
class Original:
    """A tree as it is stored, without its streamed text. The originals of one fork share their lenders."""

    events: Sequence[RunEvent]
    retried: bool = False  # Then calls which run again keep their keys.
    source: Forked.Source = field(default_factory=Forked.Source)
    lenders: Lenders = field(default_factory=Lenders)

    @cached_property
    def runs(self) -> dict[str, "PastRun"]:
        runs: dict[str, PastRun] = {}
        for event in self.events:
            if event.HasField("spawned"):
                run = runs[event.run_id] = PastRun(event, self.retried, self.lenders)
                if event.parent_run_id:
                    runs[event.parent_run_id].children[run.id] = run
            else:
                runs[event.run_id].outline.append(event)
                runs[event.run_id].completed |= event.HasField("completed")
                if (sender := event.message_arrived.message.sender) in runs:
                    for run_id in set(lineage(sender)) ^ set(lineage(event.run_id)):
                        runs[run_id].talked = True
        return runs


@dataclass(slots=True, eq=False)
class PastCall:
    """A numbered call of the original. Its events are from the run's outline."""

    run: "PastRun"
    number: int
    label: str
    digest: bytes
    key: str  # Its identity. Empty if it is from format 1 or 2.
    opened: RunEvent
    step_key: str  # Empty unless it is to be inherited.
    answer: RunEvent | None = None
    cancelled: CallCancelled | None = None
    spent: Usage = field(default_factory=Usage)
    reserved: bool = False  # It is a step that made a model call through the meter.
    was_made_good: bool = False  # It failed, and the code then made the same call again, with success.

    @property
    def seen(self) -> RunEvent | None:
        """Its outcome, if the code got it."""
        return None if self.cancelled else self.answer

    @property
    def stands(self) -> bool:
        """Whether a retry keeps its outcome. A failure that was made good would have its effect twice."""
        return self.succeeded or self.was_made_good

    @property
    def called_a_model(self) -> bool:
        return self.reserved or bool(self.spent.input_tokens or self.spent.output_tokens)

    @property
    def succeeded(self) -> bool:
        answer = self.answer
        return answer is not None and not (
            answer.step_finished.HasField("error") or answer.HasField("refused")
        )


class PastRun:
    """A run of the original. Large values are filled in as they are needed, so a chain has each once."""

    def __init__(self, spawned: RunEvent, retried: bool, lenders: Lenders) -> None:
        self.id = spawned.run_id
        self.key_prefix = spawned.spawned.key_prefix
        self.retried = retried
        self.outline = [spawned]  # Its own events, some without their large values.
        self.children: dict[str, PastRun] = {}
        self.completed = False
        self.superseded: set[str] = set()  # Keys of earlier originals' calls, for which it has its own.
        self.talked = False  # A message went between its subtree and another run.
        self.with_values = lenders.whole  # For an event of the outline.

    @property
    def spec(self) -> RunSpec:
        return self.with_values(self.outline[0]).spawned.spec

    def events(self) -> Iterator[RunEvent]:
        return map(self.with_values, self.outline)

    def at(self, sequence: int) -> RunEvent:
        index = bisect.bisect_left(self.outline, sequence, key=lambda event: event.sequence)
        return self.with_values(self.outline[index])

    @cached_property
    def arrivals(self) -> list[RunEvent]:
        """From the outline."""
        return [event for event in self.outline if event.HasField("message_arrived")]

    @cached_property
    def whole(self) -> bool:
        """It completed, so did all below it, and no message from or to the rest of the tree had a part."""
        return not self.talked and all(run.completed for run in self.subtree())

    @cached_property
    def calls(self) -> dict[int, PastCall]:
        calls: dict[int, PastCall] = {}
        for event in self.outline:
            naming: list[RunEvent | StepsRequested.Step] = [*event.steps_requested.steps, event]
            for named in naming:
                if named.call_label and named.call not in calls:
                    identity = named.call, named.call_label, named.call_digest, named.call_key
                    calls[named.call] = PastCall(self, *identity, event, self.old_key(named.call))
                    self.superseded.add(named.original_key)
        for event in self.outline:  # A step may spend before it is on record.
            if call := calls.get(event.call):
                add_usage(call.spent, spent_in(event))
                call.reserved |= event.HasField("reserved")
                call.step_key = (self.retried and event.attempt_due.key) or call.step_key
                call.cancelled = event.call_cancelled if event.HasField("call_cancelled") else call.cancelled
                call.answer = event if event.WhichOneof("kind") in ANSWERS else call.answer
        latest = {
            (call.label, call.digest): call.opened.sequence for call in calls.values() if call.succeeded
        }
        for call in calls.values():
            if call.key and call.seen and call.seen.step_finished.HasField("error"):
                call.was_made_good = latest.get((call.label, call.digest), 0) > call.seen.sequence
        return dict(sorted(calls.items()))

    @cached_property
    def approved_arguments(self) -> dict[str, list[str]]:
        """By the key of each call whose record an admin has kept."""
        found, parked = dict[str, list[str]](), Parked()
        for event in self.outline:
            parked = event.parked if event.HasField("parked") else parked
            if event.unparked.answer.verdict == VERDICT_APPROVED:
                found.setdefault(self.calls[parked.call].key, []).extend(parked.arguments)
        return found

    @cached_property
    def by_key(self) -> dict[str, PastCall]:
        """A call from format 1 or 2 gets a key here, from its digest or else its place."""
        found, counts = {}, Counter[tuple[str, bytes]]()
        for call in self.calls.values():
            counts[alike := (call.label, call.digest)] += 1
            key = call.key or call_key("", *alike, counts[alike] if call.digest else call.number)
            if not (call.cancelled and call.cancelled.superseded):
                found[key] = call
        return found

    def old_key(self, call: int | str) -> str:
        """The key that formats 1 and 2 gave a step or a tool call, if a retry is to keep it."""
        return f"{self.id}/{call}" if self.retried and not self.key_prefix else ""

    def subtree(self) -> list["PastRun"]:
        return [self, *(below for child in self.children.values() for below in child.subtree())]


@dataclass(slots=True)
class Originals:
    """A slice of the fork's root."""

    runs: dict[str, PastRun] = field(default_factory=dict)
    lenders: Lenders = field(default_factory=Lenders)


@dataclass(slots=True)
class Heirs:
    """A parent's children, by their ids in the originals."""

    ids: dict[str, str] = field(default_factory=dict)
    children_seen: int = 0


def attach(tree: Tree, originals: Iterable[Original]) -> None:
    for original in originals:
        tree.root[Originals].runs.update(original.runs)
        tree.root[Originals].lenders = original.lenders


def as_stored(tree: Tree, events: list[RunEvent]) -> Iterable[RunEvent]:
    """A fork's events leave out the large values that an original has."""
    is_fork = events and Originals in tree.root.slices
    return map(tree.root[Originals].lenders.as_stored, events) if is_fork else events


def of(tree: Tree, terms: Spawned) -> list[PastRun]:
    """The same run in each original that has it, latest first."""
    runs = tree.root[Originals].runs if terms.original_run_ids else {}
    return [runs[run_id] for run_id in terms.original_run_ids if run_id in runs]


def tree_ids(run: Run) -> list[str]:
    """Of all the trees that the run's own is a fork of."""
    *_, root = run.lineage()
    return [root.terms.fork.run_id, *root.terms.fork.earlier_run_ids] if root.terms.HasField("fork") else []


def counterpart(run: Run, run_id: str) -> str:
    """Today's id of a run that a model knows by its id in an original."""
    if tree_of(run_id) not in tree_ids(run):
        return run_id
    return heirs(run).get(run_id) or tree_of(run.id) + run_id.removeprefix(tree_of(run_id))


def heirs(parent: Run) -> dict[str, str]:
    known = parent[Heirs]
    for child in parent.children[known.children_seen :]:
        known.ids |= dict.fromkeys(child.terms.original_run_ids, child.id)
    known.children_seen = len(parent.children)
    return known.ids


def spent_in(event: RunEvent) -> Usage:
    """The original may be a fork that had itself saved it."""
    return event.usage_saved if event.HasField("usage_saved") else event.usage_reported
