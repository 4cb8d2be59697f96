"""The one check before any attempt at a step, a tool call or a model call, in the server or a worker."""

import math

from runtree.errors import RuntreeError
from runtree.v1.run_pb2 import Usage
from runtree_service.domain.budgets import caps, kept, reservations, top_ups
from runtree_service.domain.calls import text
from runtree_service.domain.calls.calls import Calls, Key
from runtree_service.domain.calls.retries import Retries
from runtree_service.domain.lifecycle import effects, lifecycle
from runtree_service.domain.questions import secrets
from runtree_service.domain.rules.rules import ModelFacts, Rules
from runtree_service.domain.tree.run import Run
from runtree_service.domain.tree.tree import Tree


class RunOut(RuntreeError):
    """A model agent's call does not fit, and its loop is to decide what follows."""

    def __init__(self, stop_reason: str) -> None:
        super().__init__(stop_reason.upper(), "the call does not fit")
        self.stop_reason = stop_reason


def admit(
    tree: Tree, run: Run, rules: Rules, key: Key = 0, cleans_up: bool = False, read_only: bool = False
) -> bool:
    """False means that the run is halted, or is over: perhaps by this very check."""
    if not is_halted(run):
        enforce_limits(tree, run, rules)
    if is_halted(run, cleans_up) or not effects.permit(tree, run, key, read_only):
        return False
    if not run.done:
        text.withdraw(tree, run, key if isinstance(key, int) else 0)
    return True


def is_halted(run: Run, cleans_up: bool = False) -> bool:
    """`cleans_up` says that its code knows that it is stopping. No limit holds a clean-up back."""
    if run.done:
        return not (cleans_up and run.cleaning)
    return run.paused or (run.under_asking_budget and top_ups.is_awaited(run))


def is_at_work(run: Run) -> bool:
    """As opposed to only waiting. Then a crash of its host may be its own doing."""
    made = run[Calls]
    if is_halted(run) or run.parked or made.asks_again or run.continuing or run.awaits_batch:
        return False
    waits = made.waits or run.inputs_awaited or (Retries in run.slices and run[Retries].backing_off)
    return not waits or (bool(made.working) and not secrets.holds_up_a_step(run))


def would_admit(tree: Tree, run: Run, rules: Rules) -> bool:
    """Whether `admit` would now say yes to any step, and record nothing."""
    if run.terms.rehearsal:
        return False
    return not (is_halted(run) or tree.is_full(rules.limits) or kept.overspent(run) or run[text.Text].writers)


def enforce_limits(tree: Tree, run: Run, rules: Rules) -> None:
    """Fails a run that may do no more, unless a person can raise its budget."""
    try:
        tree.require_room(rules.limits)
    except RuntreeError as error:
        lifecycle.fail(tree, run, error.to_proto())
    if (
        run.result is None
        and (budget := kept.overspent(run))
        and not top_ups.ask_for(tree, run, (0, 0), rules)
    ):
        lifecycle.exhaust(tree, run, budget)


def find_room(tree: Tree, run: Run, input_tokens: int, model: ModelFacts, rules: Rules) -> Usage | None:
    """What a model call may reserve now. None means that it waits for room or a person, or was stopped."""
    if run.under_asking_budget and top_ups.is_awaited(run):
        return None
    reserved, tightest = caps.worst_case(tree, run, input_tokens, model, rules)
    if reserved is not None:
        return (
            reserved
            if reservations.fits(run, reserved) and caps.take(tree, run, reserved.cost_micros, rules)
            else None
        )
    needed = _price(input_tokens, reservations.least_output(model), model)
    if tightest == "daily_cap" or kept.of(run).closing_for or not top_ups.ask_for(tree, run, needed, rules):
        run_out(tree, run, tightest)
    return None


def run_out(tree: Tree, run: Run, stop_reason: str) -> None:
    """Ends the run, unless it has kept something back for a closing turn."""
    if kept.is_for_closing(run):
        raise RunOut(stop_reason)
    lifecycle.exhaust(tree, run, stop_reason)


def ask_for_whole_reply(tree: Tree, run: Run, input_tokens: int, model: ModelFacts, rules: Rules) -> bool:
    """After a budget cut a reply short. False means that it cannot be raised."""
    needed = _price(input_tokens, model.max_output_tokens, model)
    has_room = all(left >= need for left, need in zip(kept.spendable(run), needed, strict=True))
    return run.under_asking_budget and (has_room or top_ups.ask_for(tree, run, needed, rules))


def _price(input_tokens: int, output_tokens: int, model: ModelFacts) -> tuple[int, int]:
    return input_tokens + output_tokens, math.ceil(
        model.cost(input_tokens, output_tokens)
    ) if model.cost else 0
