"""A run as a turn of a conversation: it begins when all earlier turns have ended."""

from dataclasses import dataclass, field

from runtree.v1.event_pb2 import Admitted, Queued, RunEvent
from runtree.v1.payload_pb2 import Payload
from runtree_service.domain import workspace
from runtree_service.domain.calls import memory
from runtree_service.domain.calls.state import State
from runtree_service.domain.tree.run import Run
from runtree_service.domain.tree.tree import Apply, Tree


@dataclass(slots=True)
class Turn:
    """What the run began with, or why it has not begun."""

    continues: str = ""
    state: Payload | None = None
    queued: Queued | None = None


@dataclass(slots=True)
class Conversations:
    """A parent's latest child in each of its conversations, in this turn of the parent or an earlier one."""

    latest: dict[str, str] = field(default_factory=dict)


@dataclass(slots=True)
class OtherTrees:
    """A slice of the root: the earlier turns that are in other trees. Its owner has to read those."""

    followers: dict[Run, None] = field(default_factory=dict)  # The runs whose previous turn is one.
    unread: set[str] = field(default_factory=set)
    ended: dict[str, Admitted | str] = field(default_factory=dict)  # No part of the fold: it is read again.


def handed_on(earlier: Run) -> Admitted | str:
    """What an ended turn leaves to the next. One that never began gives the id of the turn before it."""
    if earlier.clock_started_at is None:
        return earlier.terms.previous_run_id
    return Admitted(
        continues_run_id=earlier.id,
        state_payload=earlier[State].value,
        named_children=earlier[Conversations].latest,
        memory=memory.of(earlier),
        workspace_id=workspace.left_by(earlier),
    )


def look_back(tree: Tree, run: Run) -> Admitted | str:
    """What the run begins with, or else the id of the earlier turn that it has to wait for."""
    found: Admitted | str = run.terms.previous_run_id
    while isinstance(found, str) and found:
        if found in tree.runs and tree.runs[found].ended:
            found = handed_on(tree.runs[found])
        elif found not in tree.runs and found in tree.root[OtherTrees].ended:
            found = tree.root[OtherTrees].ended[found]
        else:
            return found
    return Admitted() if isinstance(found, str) else found


def admission(tree: Tree, run: Run) -> Admitted | None:
    found = look_back(tree, run)
    return None if isinstance(found, str) else found


def awaits_other_tree(tree: Tree) -> bool:
    return OtherTrees in tree.root.slices and bool(tree.root[OtherTrees].unread)


def queue_reason(run: Run) -> str:
    queued = run[Turn].queued if Turn in run.slices else None
    is_queued = run.queued_sequence or (run.clock_started_at is None and not run.ended)
    return queued.reason if queued and is_queued else ""


def _spawned(tree: Tree, run: Run, event: RunEvent) -> None:
    if run.parent and run.terms.spec.conversation:
        run.parent[Conversations].latest[run.terms.spec.conversation] = run.id
    if (previous := run.terms.previous_run_id) and previous not in tree.runs:
        tree.root[OtherTrees].followers[run] = None
        tree.root[OtherTrees].unread.add(previous)


def _queued(tree: Tree, run: Run, event: RunEvent) -> None:
    run[Turn].queued = event.queued


def _admitted(tree: Tree, run: Run, event: RunEvent) -> None:
    if event.admitted.continues_run_id:
        run[Turn].continues = event.admitted.continues_run_id
        run[Conversations].latest.update(event.admitted.named_children)
    if event.admitted.HasField("state_payload"):
        run[Turn].state = run[State].value = event.admitted.state_payload
    if (previous := run.terms.previous_run_id) and previous not in tree.runs:
        del tree.root[OtherTrees].followers[run]
        tree.root[OtherTrees].unread.discard(previous)


APPLY: dict[str, Apply] = {"spawned": _spawned, "queued": _queued, "admitted": _admitted}
