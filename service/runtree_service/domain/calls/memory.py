"""What frameworks' agents remember from turn to turn. It goes along as the state does, but in no result."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field

from runtree.runs import MAX_VALUE_BYTES
from runtree.v1.adapter_pb2 import Remembered
from runtree.v1.event_pb2 import RunEvent
from runtree_service.domain.rules import checks
from runtree_service.domain.rules.rules import Rules
from runtree_service.domain.tree.run import Run
from runtree_service.domain.tree.tree import Apply, Tree


@dataclass(slots=True)
class Memory:
    """Only a turn of a conversation has one."""

    inherited: Sequence[Remembered] = ()
    changes: dict[str, list[Remembered]] = field(default_factory=dict)  # By name, with those inherited.
    numbers: dict[str, int] = field(default_factory=dict)  # Of the run's own latest change.
    context_window: int = 0


def is_turn(run: Run) -> bool:
    """Or a fork of one. A run from format 1 or 2 began without a memory, and has to go on so."""
    return bool(run.terms.key_prefix and (run.terms.spec.conversation or run.terms.fork.conversation))


def of(run: Run) -> list[Remembered]:
    return [each for changes in run[Memory].changes.values() for each in changes] if is_turn(run) else []


def remember(tree: Tree, run: Run, change: Remembered, rules: Rules) -> None:
    if not is_turn(run) or change.number <= run[Memory].numbers.get(change.name, 0):
        return
    if not run.cleaning:
        tree.require_room(rules.limits)
    checks.name(change.name, "remember.name")
    checks.size(change.ByteSize(), MAX_VALUE_BYTES, "the conversation's messages")
    change = copy(change)
    change.ClearField("messages_blob")
    change.context_window = change.context_window or run[Memory].context_window
    tree.record(run, remembered=change)


def _add(memory: Memory, change: Remembered) -> None:
    if not change.stretch:
        memory.changes.pop(change.name, None)
    memory.changes.setdefault(change.name, []).append(change)


def _inherited(tree: Tree, run: Run, event: RunEvent) -> None:
    for change in (changes := event.admitted.memory or event.continued.memory):
        run[Memory].inherited = changes
        _add(run[Memory], change)


def _remembered(tree: Tree, run: Run, event: RunEvent) -> None:
    _add(run[Memory], event.remembered)
    run[Memory].numbers[event.remembered.name] = event.remembered.number


def _reserved(tree: Tree, run: Run, event: RunEvent) -> None:
    if is_turn(run):
        run[Memory].context_window = event.reserved.context_window


APPLY: dict[str, Apply] = {
    "remembered": _remembered,
    "reserved": _reserved,
    **dict.fromkeys(("admitted", "continued"), _inherited),
}
