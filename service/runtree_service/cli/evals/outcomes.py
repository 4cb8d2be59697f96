"""How a tree came out, be it a recorded one, its rehearsal or a scorer's."""

from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

from runtree import Budget, RunHandle
from runtree.runs import lineage
from runtree.v1.event_pb2 import RunEnd
from runtree.v1.run_pb2 import Usage
from runtree.values import from_payload

LIMITS = {"token_budget": "max_tokens", "cost_budget": "max_cost_micros"}
# These come of the eval's own set-up, and say nothing of the change.
UNFAIR = ("UNMETERED", "UNPRICED_MODEL", "NO_MODEL")


@dataclass
class Outcome:
    """Tokens and cost include those of work that was taken from the record."""

    status: str = ""
    stop_reason: str = ""
    error: str = ""
    answer: str = ""
    structured: Any = None
    tool_calls: list[dict[str, str]] = field(default_factory=list)
    tokens: int = 0
    cost_micros: int = 0
    score: float | None = None


@dataclass
class Ended:
    """An outcome, and what decides whether it counts."""

    run_id: str
    outcome: Outcome = field(default_factory=Outcome)
    spent: Usage = field(default_factory=Usage)
    diverged: str = ""
    unfair: str = ""
    was_stopped: bool = False  # By a cancel or a time limit, either of which an interruption can bring.
    budgets: dict[str, Budget] = field(default_factory=dict)  # By run.
    exhausted: list[tuple[str, str]] = field(default_factory=list)  # Runs, each with the limit that it met.

    def ran_out_of_share(self, own: Budget) -> bool:
        """Whether what stopped a run was the eval's budget, and not one that it would have had anyway."""
        given = self.budgets[self.run_id]
        return any(
            not any(
                0 < getattr(budget, limit) <= getattr(given, limit)
                for budget in (own, *(self.budgets[i] for i in lineage(run_id) if i != self.run_id))
            )
            and getattr(given, limit)
            for run_id, limit in self.exhausted
        )


async def follow(run: RunHandle) -> Ended:
    """Waits for the whole tree. Once a run has diverged, the rest is not worth its cost."""
    ended = Ended(run.run_id)
    outcome = ended.outcome
    async with aclosing(run.events(include_descendants=True)) as events:
        async for event in events:
            called = [(call.name, call.arguments) for call in event.model_responded.tool_calls]
            called += [(step.tool, step.tool_arguments) for step in [event.step_finished] if step.tool]
            outcome.tool_calls += [{"name": name, "arguments": arguments} for name, arguments in called]
            if event.HasField("spawned"):
                ended.budgets[event.run_id] = event.spawned.spec.budget
            ended.was_stopped |= event.cancelled.stop_reason == "cancelled" or event.HasField("timed_out")
            end = event.stopping.end if event.HasField("stopping") else event.failed
            if end.stop_reason == "diverged" and not ended.diverged:
                ended.diverged = end.error.message
                await run.cancel(include_detached=True)
            _note(ended, event.run_id, end)
    result, found = await run.result(), await run.get()
    outcome.status, outcome.stop_reason = result.status.value, result.stop_reason
    outcome.answer, outcome.error = result.final_text, str(result.error or "")
    outcome.structured = from_payload(found.result.structured_payload)
    ended.spent = found.run.total_usage
    for usage in (ended.spent, result.reused.saved):
        outcome.tokens += usage.input_tokens + usage.output_tokens
        outcome.cost_micros += usage.cost_micros
    return ended


def _note(ended: Ended, run_id: str, end: RunEnd) -> None:
    if end.stop_reason in LIMITS:
        ended.exhausted.append((run_id, LIMITS[end.stop_reason]))
    if end.error.reason in UNFAIR:
        ended.unfair = end.error.message
