"""Reserves and settles every model call: a model agent's own, and those that a step makes."""

import math
from dataclasses import dataclass, field, replace
from fractions import Fraction
from itertools import chain
from typing import NamedTuple

from runtree.errors import RuntreeError, refusal
from runtree.v1.action_pb2 import Action, Grant, Reserve, Settle
from runtree.v1.event_pb2 import (
    BatchRequest,
    ModelInput,
    ModelRequested,
    ModelResponded,
    Reserved,
    Summarized,
)
from runtree.v1.run_pb2 import Error, Usage
from runtree_service.domain.budgets import caps, reservations, top_ups, usage
from runtree_service.domain.calls import batched, calls, requests, text
from runtree_service.domain.children.family import Family
from runtree_service.domain.lifecycle import attempts, effects, lifecycle
from runtree_service.domain.rules import checks
from runtree_service.domain.rules.rules import ModelFacts, Rules
from runtree_service.domain.talk.transcript import Setups
from runtree_service.domain.tree.run import Run
from runtree_service.domain.tree.tree import Tree


class OwnCall(NamedTuple):
    """What a model agent knows of its call, and a step does not."""

    model: str
    facts: ModelFacts
    sent: ModelInput | None = None
    is_fallback: bool = False  # It is refused where it cannot fit, since another model may yet answer.
    batch: BatchRequest | None = None


@dataclass(slots=True)
class Surcharges:
    """On a root: how many times its worst case each model has really cost. It is in no event."""

    by_model: dict[str, Fraction] = field(default_factory=dict)


def reserve(tree: Tree, run: Run, action: Action, rules: Rules, own: OwnCall | None = None) -> Grant:
    """Not granted, with no error, means that it has to wait, or that the run was stopped."""
    request = action.reserve
    try:
        model, facts, read = _checked(tree, run, action, rules, own)
    except RuntreeError as error:
        effects.heed(tree, run, error.to_proto())
        return Grant(id=request.id, error=error.to_proto())
    known = None if own else run[reservations.Reserved].own.get(request.id)
    worst, lowered_by = known.usage if known else None, ""
    # A pause lets steps in flight finish, so only a budget's question holds this one up.
    if worst is None and not run.done:
        attempts.enforce_limits(tree, run, rules)
        lowered_by = caps.worst_case(tree, run, read, facts, rules)[1]
        if lowered_by and request.whole and not run.done:
            _ask_for_whole(tree, run, read, facts, lowered_by, rules)
        elif not run.done and (worst := attempts.find_room(tree, run, read, facts, rules)):
            made = Reserved(id=request.id, model=model, usage=worst, context_window=facts.context_window)
            _record(tree, run, action, made, own, lowered_by, rules)
    if worst is None:
        return Grant(id=request.id)
    grant = Grant(id=request.id, granted=True, lowered_by=lowered_by)
    grant.max_output_tokens = worst.output_tokens * _is_limited(run, rules)
    grant.caches = rules.models.caches(model, "" if own else request.url, request.limit)
    grant.has_follower = grant.caches and _has_follower(run)
    if facts.listed_prices and _limits_cost(run, rules):
        grant.max_input_price, grant.max_output_price = map(float, facts.listed_prices(read))
    return grant


def must_wait(tree: Tree, run: Run, action: Action, rules: Rules, own: OwnCall) -> bool:
    """Whether `reserve` would now only wait for other calls' reservations."""
    worst = _worst_case(tree, run, action, rules, own)
    return worst is not None and not reservations.fits(run, worst)


def to_hold(tree: Tree, run: Run, action: Action, rules: Rules, own: OwnCall | None = None) -> int:
    """What the store must hold under the tenant's cap, before `reserve` can grant this."""
    if not caps.of(run, rules) or run.done or action.reserve.id in run[reservations.Reserved].own:
        return 0
    worst = _worst_case(tree, run, action, rules, own)
    if not (worst and worst.cost_micros and reservations.fits(run, worst)):
        return 0
    return worst.cost_micros + caps.withheld(tree, run, rules)


def settle(tree: Tree, run: Run, request: Settle, rules: Rules) -> None:
    """For a step's call."""
    if reservation := run[reservations.Reserved].own.get(request.id) if request.id else None:
        model, used = _bill(tree, reservation.model, request, rules)
        fits = request.ByteSize() <= rules.limits.max_result_bytes
        reservations.end(tree, run, request.id, used, model, request.reply if fits else "")


def settle_own(
    tree: Tree, run: Run, request: Settle, outcome: ModelResponded | Summarized | Error, rules: Rules
) -> None:
    """For a model agent's call, which ends with its outcome."""
    if not batched.of(run):  # That one outlasts its run's stop.
        run.require_live()
    reservation = run[reservations.Reserved].own[""]
    model, used = _bill(tree, reservation.model, request, rules)
    if isinstance(outcome, Error):
        tree.record(run, model_failed=outcome)
    elif isinstance(outcome, Summarized):
        tree.record(run, summarized=outcome)
    else:
        text.clear_if_stale(tree, run)
        tree.record(run, model_responded=outcome)
    if used is None or used.ByteSize():
        reservations.charge(tree, run, reservation._replace(model=model), used)


def _has_follower(run: Run) -> bool:
    family = run.parent[Family] if run.parent else Family()
    return any(
        sibling.terms.spec.agent == run.terms.spec.agent
        and not (sibling.done or sibling[reservations.Reserved].own or sibling[usage.Spent].own.ByteSize())
        for sibling in chain(*(batch.queue or () for batch in family.backlog), family.active)
    )


def _bill(tree: Tree, asked: str, request: Settle, rules: Rules) -> tuple[str, Usage | None]:
    if not request.usage.ByteSize():
        return asked, Usage() if request.HasField("usage") else None
    usage.check_amounts(request.usage)
    checks.name(request.model, "settle.model")
    model, cost = rules.models.bill(asked, request)
    used = Usage()
    used.CopyFrom(request.usage)
    used.cost_micros, used.cost_incomplete = cost or 0, cost is None
    used.plain_cost_micros = used.cost_micros + _saving(model, request, rules)
    most = rules.models.facts(asked).cost
    if most and 0 < (expected := most(used.input_tokens, used.output_tokens)) < used.cost_micros - 1:
        known = tree.root[Surcharges].by_model
        known[asked] = max(known.get(asked, Fraction(1)), used.cost_micros / expected)
    return model, used


def _saving(model: str, request: Settle, rules: Rules) -> int:
    """At the listed prices, also where the provider names the cost itself. A cache write makes it less."""
    if not (request.usage.cached_tokens or request.usage.cache_write_tokens or request.tier == batched.TIER):
        return 0
    listed = Settle(usage=request.usage, tier=request.tier)
    listed.usage.cost_micros = 0
    paid = rules.models.bill(model, listed)[1] or 0
    listed.usage.cached_tokens = listed.usage.cache_write_tokens = 0
    listed.tier = "" if listed.tier == batched.TIER else listed.tier
    return max((rules.models.bill(model, listed)[1] or 0) - paid, -(request.usage.cost_micros or paid))


def _record(
    tree: Tree, run: Run, action: Action, made: Reserved, own: OwnCall | None, lowered_by: str, rules: Rules
) -> None:
    if own is None:
        if recorded := requests.to_record(run, action.reserve.parts, rules):
            made.request.CopyFrom(recorded)
        tree.record(run, call=action.during, reserved=made)
        return
    requested, sent = ModelRequested(model=made.model, reserved=made.usage, input=own.sent), own.sent
    if sent and (
        sent.setup_digest in tree.root[Setups].digests or sent.setup.ByteSize() > rules.limits.max_turn_bytes
    ):
        requested.input.ClearField("setup")
    if own.batch:
        requested.batch.CopyFrom(own.batch)
        requested.batch.id, requested.batch.lowered_by = batched.new_id(tree), lowered_by
    tree.record(run, model_requested=requested)


def _ask_for_whole(tree: Tree, run: Run, read: int, facts: ModelFacts, lowered_by: str, rules: Rules) -> None:
    is_asked = run.under_asking_budget and top_ups.is_awaited(run)
    if lowered_by == "daily_cap" or not (
        is_asked or attempts.ask_for_whole_reply(tree, run, read, facts, rules)
    ):
        lifecycle.exhaust(tree, run, lowered_by)


def _worst_case(tree: Tree, run: Run, action: Action, rules: Rules, own: OwnCall | None) -> Usage | None:
    try:
        _, facts, read = _checked(tree, run, action, rules, own)
    except RuntreeError:  # `reserve` will say why.
        return None
    return caps.worst_case(tree, run, read, facts, rules)[0]


def _checked(
    tree: Tree, run: Run, action: Action, rules: Rules, own: OwnCall | None
) -> tuple[str, ModelFacts, int]:
    """The model, its facts as they hold for this request, and the most that it can read."""
    request, read = action.reserve, action.reserve.input_tokens
    model = own.model if own else _model_of_step(run, action, rules)
    facts = own.facts if own else rules.models.facts(model)
    effects.refuse_at_provider(run, request)
    if _is_limited(run, rules):
        _require_bounds(run, request, model, facts, rules)
        if request.has_documents:
            read = _bound_with_documents(run, request, model, facts, rules)
    most, least = facts.cost, max(request.min_output_tokens, facts.min_output_tokens)
    if most and (times := tree.root[Surcharges].by_model.get(model)):
        facts = replace(facts, cost=lambda read, written: most(read, written) * times)
    cap = max(request.max_output_tokens or facts.max_output_tokens, least)
    facts = replace(facts, max_output_tokens=cap, min_output_tokens=least)
    if own and own.is_fallback and not caps.worst_case(tree, run, read, facts, rules)[0]:
        raise refusal("NO_ROOM", "it has no room under the budget")
    return model, facts, read


def _model_of_step(run: Run, action: Action, rules: Rules) -> str:
    request: Reserve = action.reserve
    for name in ("id", "api", "model"):
        checks.name(getattr(request, name), f"reserve.{name}")
    for cap in (request.max_output_tokens, request.min_output_tokens):
        usage.check_amounts(Usage(input_tokens=request.input_tokens, output_tokens=cap))
    if not (request.id and action.during) or calls.is_over(run, action.during):
        raise refusal("INVALID_FIELD", "needs an id, and a step that is still at work", "reserve")
    return rules.models.identify(request.api, request.model, request.url)


def _require_bounds(run: Run, request: Reserve, model: str, facts: ModelFacts, rules: Rules) -> None:
    limits_cost = _limits_cost(run, rules)
    doubts = (each for each in request.doubts if limits_cost or not each.only_price)
    doubt = next((each for each in doubts if each.name not in facts.vouched), None)
    if why := request.unbounded[:300] or (doubt and f"`{doubt.name[:100]}` {doubt.why[:200]}"):
        advice = "" if request.unbounded else ". The setting vouch_for can let it through"
        raise refusal(
            "UNMETERED", f"under a budget or a daily cap, a request needs an upper bound: {why}{advice}"
        )
    if limits_cost and not facts.cost:
        limit = "a daily cap" if caps.of(run, rules) else "a cost budget"
        raise refusal("UNPRICED_MODEL", f"{limit} needs a price for {model}: give it one in runtree.toml")


def _bound_with_documents(run: Run, request: Reserve, model: str, facts: ModelFacts, rules: Rules) -> int:
    if request.can_count and rules.models.counts_documents(request.url):
        raise refusal("COUNT_FIRST", "ask the provider to count the request's tokens, and reserve those")
    needs = "under a budget or a daily cap, a PDF needs an upper bound"
    if facts.listed_prices and _limits_cost(run, rules) and "file" not in facts.vouched:
        why = "OpenRouter may bill a `file` by the page. The setting vouch_for can let it through"
        raise refusal("UNMETERED", f"{needs}: {why}")
    if not facts.max_input_tokens:
        raise refusal("UNMETERED", f"{needs}: give {model} its context_window in runtree.toml")
    return facts.max_input_tokens


def _is_limited(run: Run, rules: Rules) -> bool:
    return usage.is_limited(run) or caps.of(run, rules) is not None


def _limits_cost(run: Run, rules: Rules) -> bool:
    return usage.remaining(run)[1] < math.inf or caps.of(run, rules) is not None
