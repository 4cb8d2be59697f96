"""What runs keep back for their own last calls. It is withheld from all others, in every budget above."""

import math
from dataclasses import dataclass, field

from runtree.runs import ENDS
from runtree.v1.event_pb2 import RUNNER_MODEL, RunEvent
from runtree.v1.kept_pb2 import KeptBack
from runtree_service.domain.budgets import usage
from runtree_service.domain.tree.run import Run
from runtree_service.domain.tree.tree import Apply, Tree

Amounts = tuple[float, float]  # Tokens and cost.
STOP_REASONS = ("token_budget", "cost_budget")  # In the same order.


@dataclass(slots=True)
class Kept:
    """The run's own part, and the sums with its descendants'."""

    own: KeptBack = field(default_factory=KeptBack)
    total: Amounts = (0, 0)
    closing_for: str = ""  # The stop reason, once a model agent has come to its closing turn.
    closing_under: str = ""  # The run whose budget had run out by then.


NOTHING = Kept()


def of(run: Run) -> Kept:
    found: Kept = run.slices.get(Kept, NOTHING)
    return found


def own(run: Run) -> Amounts:
    return of(run).own.tokens, of(run).own.cost_micros


def is_for_closing(run: Run) -> bool:
    return run.terms.runner == RUNNER_MODEL and of(run).own.share > 0


def open_to(run: Run, above: Run, left: Amounts | None = None) -> Amounts:
    """How much the run may spend of what is left in the budget of `above`.

    Calls that were in flight can leave less than all parts together. Then a run's comes before those below.
    """
    left = left or usage.left_of(above)
    if Kept not in above.slices:
        return left
    mine = own(run) if of(run).closing_for or run.terms.runner != RUNNER_MODEL else (0, 0)
    tokens, cost = (
        min(free + below, max(free + part, part)) if part else free
        for free, below, part in zip(less(left, above[Kept].total), of(run).total, mine, strict=True)
    )
    return tokens, cost


def spendable(run: Run) -> Amounts:
    """The same under the tightest budgets above it."""
    tokens = cost = math.inf
    for above in run.lineage() if run.under_budget else ():
        if above.terms.spec.HasField("budget"):
            open_tokens, open_cost = open_to(run, above)
            tokens, cost = min(tokens, open_tokens), min(cost, open_cost)
    return tokens, cost


def overspent(run: Run) -> str:
    """As `usage.overspent`, but a run that spends must also leave what its ancestors keep."""
    if not run.under_budget:
        return ""
    if (passed := usage.overspent(run)) or not run[usage.Spent].own.ByteSize():
        return passed
    tokens: float = 0
    cost: float = 0
    for above in run.parent.lineage() if run.parent else ():
        tokens, cost = tokens + own(above)[0], cost + own(above)[1]
        tokens_left, cost_left = usage.left_of(above)
        if tokens_left < tokens or cost_left < cost:
            return "token_budget" if tokens_left < tokens else "cost_budget"
    return ""


def whose_ran_out(run: Run, stop_reason: str) -> str:
    """The run whose budget has been passed, or else leaves least. Empty if no budget is the reason."""
    if stop_reason not in STOP_REASONS:
        return ""
    if stop_reason == of(run).closing_for:
        return of(run).closing_under
    n = STOP_REASONS.index(stop_reason)
    return min(run.lineage(), key=lambda above: (usage.left_of(above)[n] >= 0, open_to(run, above)[n])).id


def less(amounts: Amounts, taken: Amounts) -> Amounts:
    return amounts[0] - taken[0], amounts[1] - taken[1]


def _replace(run: Run, part: KeptBack) -> None:
    released = less(own(run), (part.tokens, part.cost_micros))
    run[Kept].own = part
    for above in run.lineage():
        above[Kept].total = less(above[Kept].total, released)


def _kept_back(tree: Tree, run: Run, event: RunEvent) -> None:
    _replace(run, event.kept_back)


def _prompted(tree: Tree, run: Run, event: RunEvent) -> None:
    if event.prompted.stop_reason:
        run[Kept].closing_for = event.prompted.stop_reason
        run[Kept].closing_under = event.prompted.budget_run_id


def _done(tree: Tree, run: Run, event: RunEvent) -> None:
    if Kept in run.slices:
        _replace(run, KeptBack())


APPLY: dict[str, Apply] = {
    "kept_back": _kept_back,
    "prompted": _prompted,
    **dict.fromkeys(("returned", "stopping", *ENDS), _done),
}
