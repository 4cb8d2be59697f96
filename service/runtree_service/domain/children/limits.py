"""A run under the shared limits: which key it counts under, and its wait for a place under its agent's."""

import json
from hashlib import sha256

from runtree.runs import ENDS
from runtree.v1 import event_pb2 as ev
from runtree.v1.run_pb2 import SPAWN_MODE_DETACH
from runtree_service.domain.rules.rules import Rules
from runtree_service.domain.tree.run import Run
from runtree_service.domain.tree.tree import Apply, Tree


def key_of(limit: str, terms: ev.Spawned, rules: Rules) -> str:
    """A hash, since the store keeps it apart from the tree. Runs that lack the label share one key."""
    if not (per := rules.shared_limits.get(limit)):
        return ""
    label = terms.spec.labels.get(per.removeprefix("label:"))
    value = {"tenant": "", "user": terms.user}.get(per, label)
    return sha256(json.dumps([limit, terms.tenant, value]).encode()).hexdigest()[:32]


def keys_of(terms: ev.Spawned, rules: Rules) -> dict[str, str]:
    return {limit: key_of(limit, terms, rules) for limit, per in rules.shared_limits.items() if per}


def shares_place(child: ev.Spawned, parent: Run) -> bool:
    """With an ancestor that has to outlast it, and would otherwise wait for it while holding it up."""
    below = child
    for run in parent.lineage():
        if below.mode == SPAWN_MODE_DETACH:
            break
        if (run.terms.limit, run.terms.limit_key) == (child.limit, child.limit_key):
            return True
        below = run.terms
    return False


def holder_above(run: Run) -> str:
    """The nearest ancestor that has a place, if any does."""
    ancestors = run.parent.lineage() if run.parent else ()
    return next((each.id for each in ancestors if each.terms.limit and not each.ended), "")


def enqueue(tree: Tree, run: Run) -> None:
    limit = run.terms.limit
    tree.record(run, queued=ev.Queued(reason=f"it needs a place under the limit {limit!r}", limit=limit))


def _queued(tree: Tree, run: Run, event: ev.RunEvent) -> None:
    if event.queued.limit:
        run.queued_sequence = event.sequence


def _left_queue(tree: Tree, run: Run, event: ev.RunEvent) -> None:
    run.queued_sequence = 0


APPLY: dict[str, Apply] = {"queued": _queued, **dict.fromkeys(("dequeued", *ENDS), _left_queue)}
