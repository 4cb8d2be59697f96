"""A tenant's daily cap, as one tree meets it. Across trees, `engine/daily_caps.py` holds the room."""

import math
from dataclasses import dataclass

from runtree.days import day_of
from runtree.v1.run_pb2 import Usage
from runtree_service.domain.budgets import kept, reservations
from runtree_service.domain.rules.rules import ModelFacts, Rules
from runtree_service.domain.rules.tenants import DailyCap
from runtree_service.domain.tree.run import Run
from runtree_service.domain.tree.tree import Tree


@dataclass(slots=True)
class Spare:
    """On a root: cost that the store holds for the tree, and that no call has taken. It is in no event."""

    cost: int = 0


def of(run: Run, rules: Rules) -> DailyCap | None:
    return rules.tenant(run.terms.tenant).cap


def worst_case(
    tree: Tree, run: Run, input_tokens: int, model: ModelFacts, rules: Rules
) -> tuple[Usage | None, str]:
    """As under budgets alone, but also within what the cap has left."""
    left = max(left_today(tree, rules) - withheld(tree, run, rules), 0)
    return reservations.worst_case(run, input_tokens, model, left)


def left_today(tree: Tree, rules: Rules) -> float:
    cap = of(tree.root, rules)
    return max(cap.left(day_of(tree.now)), 0) if cap else math.inf


def withheld(tree: Tree, run: Run, rules: Rules) -> int:
    """What the tree keeps back from this run. The store has to have room for that beside the run's call."""
    left = left_today(tree, rules)
    return 0 if left == math.inf else int(left - max(kept.open_to(run, tree.root, (math.inf, left))[1], 0))


def take(tree: Tree, run: Run, cost: int, rules: Rules) -> bool:
    """False means that the store does not hold so much for the tree."""
    if of(tree.root, rules):
        if cost and cost + withheld(tree, run, rules) > tree.root[Spare].cost:
            return False
        tree.root[Spare].cost -= cost
    return True


def count(tree: Tree, run: Run, reported: Usage, rules: Rules) -> bool:
    """Counts what code reports, before the engine reads it in the log. False if that passes the cap."""
    if not (reported.cost_micros and (cap := of(run, rules))):
        return True
    today = day_of(tree.now)
    cap.spent, cap.day = cap.limit - cap.left(today) + reported.cost_micros, max(cap.day, today)
    return cap.spent <= cap.limit
