"""A model agent's call in a provider's batch. It stays open through a crash, a rest and its run's stop."""

from dataclasses import dataclass
from fractions import Fraction

from runtree.v1 import event_pb2 as ev
from runtree_service.domain.tree.run import Run
from runtree_service.domain.tree.tree import Apply, Tree

TIER, PRICE = "batch", Fraction(1, 2)


@dataclass(slots=True)
class Batched:
    """Only a run with an open call has this slice."""

    call: ev.ModelRequested


@dataclass(slots=True)
class InBatches:
    """On a root: how many the tree has."""

    calls: int = 0


def is_wanted(terms: ev.Spawned) -> bool:
    """A rehearsal's time is short, and counts its waits."""
    return terms.spec.batch and terms.runner == ev.RUNNER_MODEL and not terms.rehearsal


def of(run: Run) -> ev.ModelRequested | None:
    return run[Batched].call if Batched in run.slices else None


def new_id(tree: Tree) -> str:
    """For the call that the tree's next event opens."""
    return f"{tree.id}-{tree.version + 1}"


def was_made(tree: Tree, call_id: str) -> bool:
    """False for a tree in memory that is behind its log."""
    return int(call_id.rpartition("-")[2]) <= tree.version


def _requested(tree: Tree, run: Run, event: ev.RunEvent) -> None:
    if event.model_requested.HasField("batch"):
        run.slices[Batched] = Batched(event.model_requested)
        tree.root[InBatches].calls += 1


def _closed(tree: Tree, run: Run, event: ev.RunEvent) -> None:
    if run.slices.pop(Batched, None):
        tree.root[InBatches].calls -= 1


def _held_up(tree: Tree, run: Run, event: ev.RunEvent) -> None:
    run.awaits_batch = event.held_up.cause == ev.HOLD_UP_BATCH


APPLY: dict[str, Apply] = {
    "model_requested": _requested,
    "held_up": _held_up,
    **dict.fromkeys(("model_responded", "model_failed"), _closed),
}
