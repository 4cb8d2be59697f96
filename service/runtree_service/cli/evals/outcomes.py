"""How a tree came out, be it a recorded one, its rehearsal or a scorer's."""

import re
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

from runtree import Budget, RunHandle
from runtree.runs import lineage
from runtree.v1.event_pb2 import RUNNER_EXTERNAL, RUNNER_WORKER, Continued, RunEnd
from runtree.v1.run_pb2 import Error, Usage
from runtree.v1.talk_pb2 import Question
from runtree.values import from_payload
from runtree_service.domain.lifecycle.effects import LACKS_SECRET

LIMITS = {"token_budget": "max_tokens", "cost_budget": "max_cost_micros"}
# These come of the eval's own set-up, and say nothing of the change.
UNFAIR = ("UNMETERED", "UNPRICED_MODEL", "NO_MODEL")
# So does a provider that is down, or refuses the key or the model. The record has only its SDK's words.
OUTAGE = re.compile(
    r"(?:status_code|Error code): (?:40[1-48]|429|5\d\d)\b"
    "|Connection error|Request timed out|the stream broke off"
)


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
    was_cut_off: bool = False  # Then it has paid for calls whose replies it never had.
    from_outside: dict[str, int] = field(
        default_factory=dict
    )  # Agents that no server ran, and their runners.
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


async def follow(run: RunHandle, is_copy: bool = False) -> Ended:
    """Waits for the whole tree. Once a run has diverged or asked, the rest is not worth its cost."""
    ended = Ended(run.run_id)
    outcome, earlier = ended.outcome, Continued()
    metered = set[tuple[str, int]]()  # The steps that have called a model.
    async with aclosing(run.events(include_descendants=True)) as events:
        async for event in events:
            called = [(call.name, call.arguments) for call in event.model_responded.tool_calls]
            called += [(step.tool, step.tool_arguments) for step in [event.step_finished] if step.tool]
            outcome.tool_calls += [{"name": name, "arguments": arguments} for name, arguments in called]
            if event.HasField("spawned"):
                ended.budgets[event.run_id] = event.spawned.spec.budget
            if event.spawned.runner in (RUNNER_WORKER, RUNNER_EXTERNAL):
                ended.from_outside[event.spawned.spec.agent] = event.spawned.runner
            if event.HasField("continued"):  # A rehearsal is of the last start, so only that is compared.
                earlier, outcome.tool_calls = event.continued, []
                ended.from_outside.clear()  # Without the root's own agent, a rehearsal does not start.
            if event.HasField("reserved") or event.step_finished.model_call:
                metered.add((event.run_id, event.call))
            if (event.run_id, event.call) in metered:
                _note_outage(ended, event.step_finished.error)
            if event.HasField("question_asked") and not (is_copy or event.reused):
                ended.unfair = _unanswerable(event.question_asked)
                await run.cancel(include_detached=True)
            ended.was_cut_off |= event.HasField("recovered") or event.model_failed.reason == "INTERRUPTED"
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
    for usage, before in ((ended.spent, earlier.total_usage), (result.reused.saved, earlier.reused.saved)):
        outcome.tokens += tokens(usage) - tokens(before)
        outcome.cost_micros += usage.cost_micros - before.cost_micros
    return ended


def tokens(usage: Usage) -> int:
    return usage.input_tokens + usage.output_tokens


def _note(ended: Ended, run_id: str, end: RunEnd) -> None:
    if end.stop_reason in LIMITS:
        ended.exhausted.append((run_id, LIMITS[end.stop_reason]))
    if end.error.reason in UNFAIR:
        ended.unfair = end.error.message
    if end.error.reason == "MODEL_ERROR":
        _note_outage(ended, end.error)
    if end.stop_reason == "diverged" and end.error.message.startswith(LACKS_SECRET):
        ended.unfair = _lacks(end.error.message.removeprefix(LACKS_SECRET))


def _note_outage(ended: Ended, error: Error) -> None:
    if OUTAGE.search(error.message):
        ended.unfair = f"the model's provider gave no reply: {error.message}"


def _unanswerable(question: Question) -> str:
    return (
        _lacks(question.secret)
        if question.secret
        else "it asked a question, and an eval has nobody to answer"
    )


def _lacks(secret: str) -> str:
    return f"it needs the secret {secret}, and an eval has no secrets"
