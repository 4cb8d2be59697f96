"""Finds each child in the original, and takes over whole those that completed with all below them."""

import bisect
import hashlib
import heapq
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from runtree.runs import add_usage, call_key
from runtree.v1 import event_pb2 as ev
from runtree.v1.run_pb2 import ChildStatus, RunSpec, Usage
from runtree.values import canonical
from runtree_service.domain.calls import calls
from runtree_service.domain.children import turns
from runtree_service.domain.forks import messages, originals, tally
from runtree_service.domain.forks.originals import PastRun
from runtree_service.domain.talk.transcript import Transcript
from runtree_service.domain.tree import labels, large
from runtree_service.domain.tree.run import Run
from runtree_service.domain.tree.tree import Tree

# What a reused run needs for its result and its transcript, and to be forked in its turn.
COPIED = frozenset(
    {
        *("announced", "collected", "child_finished", "step_finished", "state_changed", "remembered"),
        *("model_responded", "tool_finished", "prompted", "summarized"),
    }
)


Task = tuple[bytes, str | None]


@dataclass(slots=True)
class Unspawned:
    """For each original of a parent, its children by task, in the order spawned. Taken ones drop off."""

    queues: list[dict[Task, deque[str]]] | None = None


class Matcher:
    """For one spawn, which may yet be refused. A child is the one of the original with the same task."""

    def __init__(self, tree: Tree, parent: Run) -> None:
        self._tree_ids = [tree.id, *originals.tree_ids(parent)]
        self._left, self._taken = parent[Unspawned], originals.heirs(parent)
        self._in_batch: dict[tuple[int, Task], Iterator[str]] = {}  # How far this spawn is in each queue.
        self._matched, self._is_rehearsal = set[str](), parent.terms.rehearsal
        if self._left.queues is None:
            self._left.queues = [self._by_task(past) for past in originals.of(tree, parent.terms)]

    def match(self, child: ev.Spawned) -> None:
        self._match(child, self._keys(child.spec))

    def match_the_rest(self, children: list[ev.Spawned]) -> None:
        """For a rehearsal, whose models word their tasks anew: the next child of the same agent."""
        for child in children:
            if not child.original_run_ids:
                self._match(child, [(b"", child.spec.agent)])

    def _match(self, child: ev.Spawned, keys: list[Task]) -> None:
        taken = self._taken
        for n, queues in enumerate(self._left.queues or ()):
            for key in filter(queues.__contains__, keys):
                while queues[key] and queues[key][0] in taken:
                    queues[key].popleft()
                rest = self._in_batch.setdefault((n, key), iter(queues[key]))
                if found := next((i for i in rest if i not in taken and i not in self._matched), None):
                    self._matched.add(found)
                    child.original_run_ids.append(found)
                    break

    def _by_task(self, parent: PastRun) -> dict[Task, deque[str]]:
        """A child that failed is left out if its task was then given to another, which did it."""
        queues: dict[Task, deque[str]] = {}
        done_at: dict[Task, int] = {}
        for child in reversed(parent.children.values()):
            keys = self._keys(child.spec)
            if child.whole:
                done_at.setdefault(keys[0], child.outline[0].sequence)
            if self._is_rehearsal:
                keys.append((b"", child.spec.agent))
            if self._is_rehearsal or child.completed or done_at.get(keys[0], 0) < child.outline[-1].sequence:
                for key in keys:
                    queues.setdefault(key, deque()).appendleft(child.id)
        return queues

    def _keys(self, spec: RunSpec) -> list[Task]:
        """The same model is preferred, but not needed: changing it may have been the repair."""
        task = RunSpec(agent=spec.agent, conversation=spec.conversation, files=spec.files)
        task.instructions = spec.instructions
        task.output_schema_payload.json = canonical(spec.output_schema_payload) or "{}"
        data = task.SerializeToString(deterministic=True)
        for tree_id in self._tree_ids:
            data = data.replace(tree_id.encode(), b"")
        data += large.gist(spec, "prompt", self._tree_ids)
        digest = hashlib.sha256(data + large.gist(spec.params_payload, "json", self._tree_ids)).digest()
        return [(digest, spec.model), (digest, None)]


def take_from_original(tree: Tree, run: Run) -> None:
    """For a run that has just been spawned, in a fork or not."""
    if not run.is_forked:
        return
    if (past := whole_original(tree, run.terms)) and _may_begin(tree, run, past):
        take_whole(tree, run, past)
    elif run.terms.runner != ev.RUNNER_MODEL:
        messages.copy_all(tree, run)


def _may_begin(tree: Tree, run: Run, past: PastRun) -> bool:
    """A child whose previous turn is in another tree need not read it: the original has."""
    previous = run.terms.previous_run_id
    is_as_before = run.parent and previous and previous == past.outline[0].spawned.previous_run_id
    return run.clock_started_at is not None or bool(is_as_before)


def may_take_whole(tree: Tree, child: ev.Spawned) -> bool:
    """A turn behind one that has to run again is replayed too."""
    previous = tree.runs.get(child.previous_run_id)
    return whole_original(tree, child) is not None and (previous is None or tally.is_reused(previous))


def key_prefix(tree: Tree, child: ev.Spawned, run_id: str) -> str:
    """A retried run keeps its original's, whatever its number. All begin with the chain's first tree."""
    for past in originals.of(tree, child):
        if past.retried:
            return past.key_prefix or past.id
    first = tree.root.terms.key_prefix or tree.id
    return run_id if first == tree.id else f"{first}.{call_key('', run_id, b'', 1)}"


def whole_original(tree: Tree, terms: ev.Spawned) -> PastRun | None:
    pasts = [] if terms.rehearsal else originals.of(tree, terms)
    return next((past for past in pasts if past.whole and _has_same_params(tree, terms, past)), None)


def _has_same_params(tree: Tree, terms: ev.Spawned, past: PastRun) -> bool:
    """To the letter: keys in another order make it the same run, but one that has to be replayed."""
    now, then = (str(large.identity(spec.params_payload, exact=True)) for spec in (terms.spec, past.spec))
    for tree_id in (tree.id, *originals.tree_ids(tree.root)):
        now, then = now.replace(tree_id, ""), then.replace(tree_id, "")
    return now == then or not past.key_prefix  # Formats 1 and 2 kept no order.


def take_whole(tree: Tree, top: Run, past: PastRun) -> None:
    """Records, for a run that has just been spawned, what it and its descendants did in the original."""
    below = {each.id: each for each in past.subtree()}
    old, new = list[int](), list[int]()  # The sequences of the events copied so far.

    def renamed(run_id: str) -> str:
        return top.id + run_id.removeprefix(past.id) if run_id in below else run_id

    for event in heapq.merge(*(each.events() for each in below.values()), key=lambda event: event.sequence):
        kind = str(event.WhichOneof("kind"))
        if kind == "spawned":
            run = (
                top
                if event.run_id == past.id
                else _spawn(tree, tree.runs[renamed(event.parent_run_id)], event)
            )
            if run.started_at is None and run.clock_started_at is not None:
                tree.record(run, reused=True, started=ev.Started())
        elif kind == "admitted" and (run := tree.runs[renamed(event.run_id)]).clock_started_at is None:
            tree.record(run, reused=True, admitted=turns.admission(tree, run) or event.admitted)
            tree.record(run, reused=True, started=ev.Started())
        elif kind == "completed":
            _complete(tree, tree.runs[renamed(event.run_id)], below[event.run_id], event, top)
        elif kind == "labelled":
            labels.record(tree, tree.runs[renamed(event.run_id)], event.labelled, reused=True)
        elif kind in COPIED:
            copy = ev.RunEvent()
            copy.CopyFrom(event)
            _rename_runs(copy, renamed)
            if through := copy.summarized.through_sequence:
                copy.summarized.through_sequence = new[bisect.bisect_right(old, through) - 1]
            call = calls.identity(event)
            fields = {kind: getattr(copy, kind)}
            if kind == "state_changed":
                fields["state_changed_payload"] = event.state_changed_payload
            tree.record(tree.runs[renamed(event.run_id)], reused=True, **call, **fields)
            old.append(event.sequence)
            new.append(tree.version)


def _spawn(tree: Tree, parent: Run, event: ev.RunEvent) -> Run:
    terms = ev.Spawned()
    terms.CopyFrom(event.spawned)
    previous = terms.previous_run_id and parent[turns.Conversations].latest.get(terms.spec.conversation, "")
    terms.held, terms.previous_run_id, terms.schedule = bool(previous), previous, ""
    terms.original_run_ids[:] = [event.run_id]
    return tree.record_spawned(parent, terms)


def _complete(tree: Tree, run: Run, past: PastRun, event: ev.RunEvent, top: Run) -> None:
    spent = Usage()
    for each in past.outline:
        add_usage(spent, originals.spent_in(each))
    tally.save(tree, run, spent)
    if run.terms.runner == ev.RUNNER_MODEL:  # A model's stream always ends as its answer.
        replies = (each for each in reversed(run[Transcript].events) if each.HasField("model_responded"))
        is_large = event.completed.HasField("final_text_blob")
        tree.record_text(run, next(replies).model_responded.text if is_large else event.completed.final_text)
    tree.record(run, reused=True, completed=event.completed)
    if run is top and run.parent:
        tree.record(run.parent, child_finished=ChildStatus(child_run_id=run.id, status=run.status))


def _rename_runs(event: ev.RunEvent, renamed: Callable[[str], str]) -> None:
    match event.WhichOneof("kind"):
        case "announced":
            event.announced.held = False
            for child in event.announced.children:
                child.child_run_id = renamed(child.child_run_id)
        case "child_finished":
            event.child_finished.child_run_id = renamed(event.child_finished.child_run_id)
        case "tool_finished":
            event.tool_finished.shown_run_ids[:] = map(renamed, list(event.tool_finished.shown_run_ids))
        case "prompted":
            event.prompted.shown_run_ids[:] = map(renamed, list(event.prompted.shown_run_ids))
            event.prompted.ClearField("message_sequences")
