"""Labels that a run's code gives it midway. Its terms keep the first ones, which a replay has to see."""

from collections.abc import Mapping
from dataclasses import dataclass

from runtree.v1.event_pb2 import RunEvent
from runtree.v1.label_pb2 import Labelled
from runtree_service.domain.rules import checks
from runtree_service.domain.rules.rules import Rules
from runtree_service.domain.tree.run import Run
from runtree_service.domain.tree.tree import Apply, Tree


@dataclass(slots=True)
class Labels:
    """Only a run that has been labelled has this slice."""

    current: Mapping[str, str]
    number: int


def of(run: Run) -> Mapping[str, str]:
    return run[Labels].current if Labels in run.slices else run.terms.spec.labels


def label(tree: Tree, run: Run, given: Labelled, rules: Rules) -> None:
    """They have a count of their own, so a deploy that adds one shifts no other report."""
    is_replayed = Labels in run.slices and 0 < given.number < run[Labels].number
    if is_replayed or not _changes(run, given):
        return
    run.require_live()
    tree.require_room(rules.limits)
    checks.labels({**of(run), **given.labels}, "labels")
    record(tree, run, given)


def record(tree: Tree, run: Run, given: Labelled, reused: bool = False) -> None:
    labelled = Labelled(labels=_changes(run, given), number=given.number, previous=of(run))
    tree.record(run, reused=reused, labelled=labelled)


def _changes(run: Run, given: Labelled) -> dict[str, str]:
    return {name: value for name, value in given.labels.items() if of(run).get(name) != value}


def _labelled(tree: Tree, run: Run, event: RunEvent) -> None:
    number = event.labelled.number or (run[Labels].number if Labels in run.slices else 0)
    run.slices[Labels] = Labels({**of(run), **event.labelled.labels}, number)


APPLY: dict[str, Apply] = {"labelled": _labelled}
