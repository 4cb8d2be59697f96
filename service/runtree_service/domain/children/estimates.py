"""What a batch of children is expected to take."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from runtree.agents.decisions import BRIEF_TOKENS, DECIDER, SAMPLES
from runtree.v1.event_pb2 import RUNNER_MODEL, Spawned
from runtree.v1.run_pb2 import Estimate
from runtree_service.domain.budgets import usage
from runtree_service.domain.rules.rules import Rules, carrier_of
from runtree_service.domain.tree.run import Run

_INT64_MAX = 2**63 - 1
_CHARS_PER_TOKEN, _WORDING_TOKENS = 3, 50


class Spend(NamedTuple):
    """Of one run with its descendants. Infinity is unknown."""

    wall_seconds: float
    tokens: float
    cost_micros: float


# The mean of each agent's recent completed runs.
History = Mapping[str, Spend]


def estimate(
    parent: Run, children: Sequence[Spawned], concurrency: int, rules: Rules, past: History
) -> Estimate:
    if not children:
        return Estimate()
    expected = [_expected(child, rules, past) for child in children]
    each = [spend for spend, _ in expected]
    tokens_left, cost_left = usage.remaining(parent)
    tokens, _ = _total([spend.tokens for spend in each], tokens_left)
    cost, cost_incomplete = _total([spend.cost_micros for spend in each], cost_left)
    waves = math.ceil(len(each) / (concurrency or len(each)))
    return Estimate(
        children=len(each),
        wall_seconds=waves * max(spend.wall_seconds for spend in each),
        tokens=tokens,
        cost_micros=cost,
        upper_bound=any(is_bound for _, is_bound in expected),
        cost_incomplete=cost_incomplete,
    )


def _expected(child: Spawned, rules: Rules, past: History) -> tuple[Spend, bool]:
    """What one child should take, and whether its limits had to stand in for its past."""
    mean = past.get(child.spec.agent)
    if mean and mean.cost_micros < math.inf:
        return mean, False
    bound = _upper_bound(child, rules)
    if child.spec.agent == DECIDER and child.spec.params_payload.json:
        return Spend(*map(min, bound, _of_decision(child, rules))), False
    if mean is None:
        return bound, True
    # A past run on a model without a price must not hide the cost of this one.
    return mean._replace(cost_micros=bound.cost_micros), bound.cost_micros < math.inf


def _of_decision(child: Spawned, rules: Rules) -> Spend:
    """From its size, as if each question had to be sampled."""
    text, cost = child.spec.params_payload.json, rules.models.facts(child.spec.model).cost
    params = json.loads(text)
    calls = len(params["questions"]) * int(params.get("samples", SAMPLES))
    read, written = calls * (len(text) // _CHARS_PER_TOKEN + _WORDING_TOKENS), calls * BRIEF_TOKENS
    return Spend(math.inf, read + written, float(cost(read, written)) if cost else math.inf)


def _total(amounts: list[float], left: float) -> tuple[int, bool]:
    """The sum, which budgets cap, and whether unknown amounts had to be left out of it."""
    total = min(sum(amounts), max(left, 0))
    known = total if total < math.inf else sum(filter(math.isfinite, amounts))
    return min(math.ceil(known), _INT64_MAX), total == math.inf


def _upper_bound(child: Spawned, rules: Rules) -> Spend:
    spec = child.spec
    tokens, cost = spec.budget.max_tokens or math.inf, spec.budget.max_cost_micros or math.inf
    if child.runner == RUNNER_MODEL and not child.spawnable:
        model, calls = rules.models.facts(spec.model), rules.agents[carrier_of(spec)].max_model_calls
        tokens = min(tokens, calls * (model.context_window + model.max_output_tokens))
        if model.cost:
            written = min(int(tokens), calls * model.max_output_tokens)
            cost = min(cost, float(model.cost(int(tokens) - written, written)))
    return Spend(spec.max_wall_seconds, tokens, cost)
