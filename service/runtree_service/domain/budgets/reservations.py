"""A model call sets its worst case aside, in every budget above it, before it is sent."""

import math
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

from runtree.v1.event_pb2 import ReservationEnded, RunEvent
from runtree.v1.run_pb2 import Error, Usage
from runtree_service.domain.budgets import kept
from runtree_service.domain.calls import batched
from runtree_service.domain.rules.rules import ModelFacts
from runtree_service.domain.tree.run import Run
from runtree_service.domain.tree.tree import Apply, Tree

# OpenAI's Responses API takes no smaller output cap.
MIN_OUTPUT_TOKENS = 16


class Reservation(NamedTuple):
    """A step's has the step's number. A model agent's has none, and no id either."""

    usage: Usage
    model: str
    step: int
    since: int = 0


@dataclass(slots=True)
class Reserved:
    """The run's own reservations by id, and the sums with its descendants'."""

    own: dict[str, Reservation] = field(default_factory=dict)
    tokens: int = 0
    cost: int = 0


def worst_case(
    run: Run, input_tokens: int, model: ModelFacts, left_today: float = math.inf
) -> tuple[Usage | None, str]:
    """What a call must reserve, and the budget that lowered its output cap, if one did.

    The cap ignores what others have reserved: most of that comes back, so waiting for it
    is better than cutting a reply short. None means that no wait could make the call fit.
    """
    tokens_left, cost_left = kept.spendable(run)
    cost_left, cost_limit = min((cost_left, "cost_budget"), (left_today, "daily_cap"))
    cap, tightest = model.max_output_tokens, ""
    if tokens_left - input_tokens < cap:
        cap, tightest = int(tokens_left - input_tokens), "token_budget"
    if cost_left < math.inf:
        if not model.cost:
            return None, cost_limit
        reading = model.cost(input_tokens, 0)
        per_token = model.cost(input_tokens, 1) - reading
        if reading + per_token * max(cap, 0) > cost_left:
            cap, tightest = ((Fraction(cost_left) - reading) // per_token if per_token else 0), cost_limit
    if tightest and cap < least_output(model):
        return None, tightest
    cost = math.ceil(model.cost(input_tokens, cap)) if model.cost else 0
    worst = Usage(
        input_tokens=input_tokens, output_tokens=cap, cost_micros=cost, cost_incomplete=not model.cost
    )
    return worst, tightest


def least_output(model: ModelFacts) -> int:
    return max(MIN_OUTPUT_TOKENS, model.min_output_tokens)


def fits(run: Run, wanted: Usage) -> bool:
    for above in run.lineage():
        (tokens, cost), reserved = kept.open_to(run, above), above[Reserved]
        if wanted.input_tokens + wanted.output_tokens > tokens - reserved.tokens:
            return False
        if wanted.cost_micros > cost - reserved.cost:
            return False
    return True


def charge(tree: Tree, run: Run, reservation: Reservation, used: Usage | None) -> None:
    """An attempt whose cost nobody knows is charged all that it reserved."""
    if used is None:
        used = Usage(estimated=True, plain_cost_micros=reservation.usage.cost_micros)
        used.MergeFrom(reservation.usage)
    tree.record(run, call=reservation.step, model=reservation.model, usage_reported=used)


def end(
    tree: Tree, run: Run, reservation_id: str, used: Usage | None, model: str = "", reply: str = ""
) -> None:
    """For a step's. `model` is the one that answered."""
    if reservation := run[Reserved].own.get(reservation_id):
        ended = ReservationEnded(id=reservation_id, reply=reply)
        tree.record(run, call=reservation.step, reservation_ended=ended)
        if used is None or used.ByteSize():
            charge(tree, run, reservation._replace(model=model or reservation.model), used)


def end_for_step(tree: Tree, run: Run, step: int) -> None:
    for reservation_id, reservation in list(run[Reserved].own.items()) if Reserved in run.slices else ():
        if reservation.step == step:
            end(tree, run, reservation_id, None)


def abandon(tree: Tree, run: Run, error: Error) -> None:
    """Ends every model call that the run has open, but one in a batch: its provider will say what it cost."""
    for reservation_id, reservation in list(run[Reserved].own.items()) if Reserved in run.slices else ():
        if reservation_id:
            end(tree, run, reservation_id, None)
        elif not batched.of(run):
            tree.record(run, model_failed=error)
            charge(tree, run, reservation, None)


def _add(run: Run, amount: Usage, sign: int) -> None:
    for above in run.lineage():
        above[Reserved].tokens += sign * (amount.input_tokens + amount.output_tokens)
        above[Reserved].cost += sign * amount.cost_micros


def _ended(tree: Tree, run: Run, event: RunEvent) -> None:
    if reservation := run[Reserved].own.pop(event.reservation_ended.id, None):
        _add(run, reservation.usage, -1)


def _reserved(tree: Tree, run: Run, event: RunEvent) -> None:
    made = event.reserved
    run[Reserved].own[made.id] = Reservation(made.usage, made.model, event.call, tree.now)
    _add(run, made.usage, 1)


def _model_requested(tree: Tree, run: Run, event: RunEvent) -> None:
    _ended(tree, run, event)
    made = event.model_requested
    run[Reserved].own[""] = Reservation(made.reserved, made.model, 0, tree.now)
    _add(run, made.reserved, 1)


APPLY: dict[str, Apply] = {
    "reserved": _reserved,
    "model_requested": _model_requested,
    **dict.fromkeys(("reservation_ended", "model_failed", "model_responded", "summarized"), _ended),
}
