"""What a run has spent. A budget binds it with all its descendants."""

import math
from dataclasses import dataclass, field

from runtree.errors import refusal
from runtree.runs import add_usage
from runtree.v1.event_pb2 import RunEvent
from runtree.v1.run_pb2 import Budget, Usage
from runtree_service.domain.tree.run import Run
from runtree_service.domain.tree.tree import Apply, Tree

# Keeps the sum of a whole tree's reports within 64 bits.
MAX_REPORTED = 10**12


@dataclass(slots=True)
class Spent:
    """By the run itself, and with its descendants. It has its own `budget` once that has been raised."""

    own: Usage = field(default_factory=Usage)
    total: Usage = field(default_factory=Usage)
    budget: Budget | None = None


def budget_of(run: Run) -> Budget:
    first = run.terms.spec.budget
    return (first.ask and run[Spent].budget) or first


def left_of(run: Run) -> tuple[float, float]:
    """The tokens and cost that the run's own budget still allows."""
    budget = budget_of(run)
    if not (budget.max_tokens or budget.max_cost_micros):
        return math.inf, math.inf
    spent = run[Spent].total
    return (
        (budget.max_tokens or math.inf) - spent.input_tokens - spent.output_tokens,
        (budget.max_cost_micros or math.inf) - spent.cost_micros,
    )


def remaining(run: Run) -> tuple[float, float]:
    """The same under the tightest budgets above it."""
    tokens = cost = math.inf
    for above in run.lineage() if run.under_budget else ():
        if above.terms.spec.HasField("budget"):
            own_tokens, own_cost = left_of(above)
            tokens, cost = min(tokens, own_tokens), min(cost, own_cost)
    return tokens, cost


def overspent(run: Run) -> str:
    """The stop reason that names a budget which has been passed, or ""."""
    tokens, cost = remaining(run)
    return "token_budget" if tokens < 0 else "cost_budget" if cost < 0 else ""


def is_limited(run: Run) -> bool:
    return min(remaining(run)) < math.inf


def check_amounts(usage: Usage) -> None:
    if not all(0 <= amount <= MAX_REPORTED for _, amount in usage.ListFields()):
        raise refusal("INVALID_FIELD", f"must be between 0 and {MAX_REPORTED:,}", "usage")


def report(tree: Tree, run: Run, usage: Usage, number: int, step: int, capped: bool = False) -> None:
    """For code, which tells what it spent only afterwards."""
    check_amounts(usage)
    usage.plain_cost_micros = usage.cost_micros
    has_tokens = usage.input_tokens or usage.output_tokens
    if has_tokens and not usage.cost_micros and (capped or remaining(run)[1] < math.inf):
        usage.cost_incomplete = True  # A cost limit cannot count these tokens, and the result must say so.
    tree.record(run, report=number, call=step, usage_reported=usage)


def _spawned(tree: Tree, run: Run, event: RunEvent) -> None:
    if parent := run.parent:
        run.under_budget, run.under_asking_budget = parent.under_budget, parent.under_asking_budget
    if (spec := run.terms.spec).HasField("budget"):
        run.under_budget = True
        run.under_asking_budget |= spec.budget.ask


def _reported(tree: Tree, run: Run, event: RunEvent) -> None:
    add_usage(run[Spent].own, event.usage_reported)
    for above in run.lineage():
        add_usage(above[Spent].total, event.usage_reported)


def _question_closed(tree: Tree, run: Run, event: RunEvent) -> None:
    if event.question_closed.HasField("budget"):
        run[Spent].budget = event.question_closed.budget


APPLY: dict[str, Apply] = {
    "spawned": _spawned,
    "usage_reported": _reported,
    "question_closed": _question_closed,
}
