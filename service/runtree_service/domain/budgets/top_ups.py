"""A budget that says to ask: when it runs out, a person may raise it, and its runs wait meanwhile."""

import math

from runtree.v1 import talk_pb2 as pb
from runtree.v1.payload_pb2 import Payload
from runtree.v1.run_pb2 import Budget
from runtree.values import EXACT_BELOW, from_payload, to_payload
from runtree_service.domain.budgets import kept, usage
from runtree_service.domain.questions import questions
from runtree_service.domain.rules.rules import Rules
from runtree_service.domain.tree.run import Run
from runtree_service.domain.tree.tree import Tree

FIELDS = ("max_tokens", "max_cost_micros")
LEAST_FREE = 0.1


def is_awaited(run: Run) -> bool:
    """Whether a budget above the run has its question open."""
    return any(questions.open_ones(above, pb.QUESTION_KIND_BUDGET) for above in run.lineage())


def ask_for(tree: Tree, run: Run, needed: tuple[float, float], rules: Rules) -> bool:
    """Asks about the highest budget that has less left than these tokens and cost.

    False means that there is none, or that one of them cannot be raised, so that asking is no use.
    """
    short = [(above, fields) for above in run.lineage() if (fields := _lacking(run, above, needed))]
    if not (short and all(_may_ask(above, fields) for above, fields in short)):
        return False
    owner, fields = short[-1]
    budget, highest = usage.budget_of(owner), _highest(owner)
    if any(highest[field] <= getattr(budget, field) for field in fields):
        return False
    if not is_awaited(run):
        # The parts that are kept back will grow with the budget.
        free = max(math.prod(1 - kept.of(above).own.share for above in run.lineage()), LEAST_FREE)
        lefts, needs = ((tokens / free, cost / free) for tokens, cost in (kept.open_to(run, owner), needed))
        questions.raise_question(tree, owner, _question(owner, fields, lefts, needs, highest), rules)
    return True


def raised(run: Run, question: pb.Question, value: Payload) -> Budget:
    """The budget that an approval gives. Its value has passed the question's schema."""
    budget = Budget()
    budget.CopyFrom(usage.budget_of(run))
    for field, limit in (from_payload(value) or from_payload(question.arguments_payload)).items():
        setattr(budget, field, int(limit))  # JSON Schema counts 5.0 as an integer.
    return budget


def _lacking(run: Run, above: Run, needed: kept.Amounts) -> list[str]:
    lefts = kept.open_to(run, above)
    return [field for field, left, need in zip(FIELDS, lefts, needed, strict=True) if left < need]


def _may_ask(run: Run, fields: list[str]) -> bool:
    budget, ceiling = usage.budget_of(run), run.terms.budget_ceiling
    if run.terms.rehearsal:
        return False
    if run.ended or not budget.ask or any(getattr(ceiling, f) == getattr(budget, f) for f in fields):
        return False
    earlier = (
        each
        for each in run[questions.Questions].asked.values()
        if each.question.kind == pb.QUESTION_KIND_BUDGET
    )
    return all(each.answer is None or each.answer.verdict == pb.VERDICT_APPROVED for each in earlier)


def _highest(run: Run) -> dict[str, int]:
    ceilings = [run.terms.budget_ceiling, *(usage.budget_of(a) for a in run.lineage() if a is not run)]
    return {
        field: min([EXACT_BELOW - 1, *filter(None, (getattr(c, field) for c in ceilings))])
        for field in FIELDS
    }


def _change(field: str, now: int, to: int) -> str:
    if field == "max_tokens":
        return f"from {now:,} to {to:,} tokens"
    return f"from {_dollars(now)} to {_dollars(to)}"


def _dollars(micros: int) -> str:
    whole, part = divmod(micros, 10**6)
    return f"${whole:,}.{f'{part:06}'.rstrip('0'):0<2}"


def _question(
    run: Run, fields: list[str], lefts: kept.Amounts, needed: kept.Amounts, highest: dict[str, int]
) -> pb.Question:
    budget, first = usage.budget_of(run), run.terms.spec.budget
    proposal, properties = {}, {}
    for field, left, need in zip(FIELDS, lefts, needed, strict=True):
        if 0 < (now := getattr(budget, field)) < highest[field]:
            properties[field] = {
                "type": "integer",
                "minimum": now + (field in fields),
                "maximum": highest[field],
            }
        if field in fields:  # As much again as at first, on top of what it takes to go on.
            proposal[field] = min(
                now + max(int(-left), 0) + max(getattr(first, field), math.ceil(need)), highest[field]
            )
    schema = {"type": "object", "properties": properties, "required": fields, "additionalProperties": False}
    changes = " and ".join(_change(f, getattr(budget, f), to) for f, to in proposal.items())
    return pb.Question(
        kind=pb.QUESTION_KIND_BUDGET,
        text=f"The budget has run out. Raise it {changes}?",
        arguments_payload=to_payload(proposal, "budget"),
        schema_payload=to_payload(schema, "budget"),
    )
