"""Decides how much a run keeps back: a share of its own budget, or of its even part of one above it."""

import math

from runtree.errors import refusal
from runtree.v1.kept_pb2 import KeptBack
from runtree_service.domain.budgets import caps, kept, usage
from runtree_service.domain.children.family import Family
from runtree_service.domain.rules.rules import Rules
from runtree_service.domain.tree.run import Run
from runtree_service.domain.tree.tree import Tree


def keep_back(tree: Tree, run: Run, asked: KeptBack, rules: Rules) -> None:
    """Safe to repeat, as a replay and a model agent that resumes both do."""
    if not 0 <= asked.share <= 1:
        raise refusal("INVALID_FIELD", f"must be between 0 and 1, not {asked.share:g}", "share")
    before = kept.of(run).own
    is_repeat = asked.number < before.number or (asked.number, asked.share) == (before.number, before.share)
    if not is_repeat and (usage.is_limited(run) or caps.of(run, rules)):
        run.require_live()
        tree.require_room(rules.limits)
        tree.record(run, kept_back=_worked_out(tree, run, asked, rules))


def keep_up(tree: Tree, raised: Run, rules: Rules) -> None:
    """The parts grow with a budget that a person has raised."""
    for run in raised.subtree():
        if (before := kept.of(run).own).share:
            now = _worked_out(tree, run, before, rules)
            now.tokens, now.cost_micros = (
                max(now.tokens, before.tokens),
                max(now.cost_micros, before.cost_micros),
            )
            if now != before:
                tree.record(run, kept_back=now)


def _worked_out(tree: Tree, run: Run, asked: KeptBack, rules: Rules) -> KeptBack:
    spent, most = run[usage.Spent].total, asked.most
    tokens_left, cost_left = _even_part(tree, run, rules)

    def part(left: float, used: int, limit: int) -> int:
        if left == math.inf:
            return 0
        return int(max(min(asked.share * (left + used), left, limit or math.inf), 0))

    return KeptBack(
        share=asked.share,
        number=asked.number,
        most=most if asked.HasField("most") else None,
        tokens=part(tokens_left, spent.input_tokens + spent.output_tokens, most.max_tokens),
        cost_micros=part(cost_left, spent.cost_micros, most.max_cost_micros),
    )


def _even_part(tree: Tree, run: Run, rules: Rules) -> kept.Amounts:
    """What would be left to the run if each parent above it divided evenly among its live children."""
    tokens, cost, parts = math.inf, math.inf, 1
    for above in run.lineage():
        tokens_left, cost_left = usage.left_of(above)
        if above.parent is None:
            cost_left = min(cost_left, caps.left_today(tree, rules))
        by_others = kept.less(kept.of(above).total, kept.of(run).total)
        tokens_left, cost_left = kept.less((tokens_left, cost_left), by_others)
        tokens, cost = min(tokens, tokens_left / parts), min(cost, cost_left / parts)
        parts *= max(len(above.parent[Family].active), 1) if above.parent else 1
    return tokens, cost
