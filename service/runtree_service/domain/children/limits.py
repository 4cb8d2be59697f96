"""A run under the shared limits: which key it counts under, and its wait for a place under its agent's."""

import json
from collections.abc import Iterator
from hashlib import sha256

from runtree.runs import ENDS
from runtree.v1 import event_pb2 as ev
from runtree.v1.run_pb2 import SPAWN_MODE_DETACH, Error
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
    place = child.limit, child.limit_key
    return any((run.terms.limit, run.terms.limit_key) == place for run in _outlasting(child, parent))


def holders_above(run: Run) -> list[str]:
    """The ancestors that keep their places until this run has ended."""
    return [each.id for each in _outlasting(run.terms, run.parent) if each.terms.limit] if run.parent else []


def deadlock(run: Run) -> Error:
    why = (
        f"it needs a place under the limit {run.terms.limit!r}, whose runs wait for children that need "
        "its ancestors' places: nest limits in one order, or raise one"
    )
    return Error(reason="LIMIT_DEADLOCK", message=why)


def _outlasting(child: ev.Spawned, parent: Run) -> Iterator[Run]:
    for run in parent.lineage():
        if child.mode == SPAWN_MODE_DETACH:
            return
        yield run
        child = run.terms


def enqueue(tree: Tree, run: Run) -> None:
    limit, place = run.terms.limit, (run.terms.limit, run.terms.limit_key)
    reason = f"it needs a place under the limit {limit!r}"
    for above in run.parent.lineage() if run.parent else ():
        if (above.terms.limit, above.terms.limit_key) == place and not above.ended:
            reason += f", and its ancestor {above.id} keeps one until it ends"
            break
    tree.record(run, queued=ev.Queued(reason=reason, limit=limit))


def _queued(tree: Tree, run: Run, event: ev.RunEvent) -> None:
    if event.queued.limit:
        run.queued_sequence = event.sequence


def _left_queue(tree: Tree, run: Run, event: ev.RunEvent) -> None:
    run.queued_sequence = 0


APPLY: dict[str, Apply] = {"queued": _queued, **dict.fromkeys(("dequeued", *ENDS), _left_queue)}
