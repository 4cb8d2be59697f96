"""Whatever needs a person is a question. `answers.py` has what each kind of answer brings about."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from runtree.errors import refusal
from runtree.v1 import event_pb2 as ev
from runtree.v1 import talk_pb2 as pb
from runtree.v1.action_pb2 import Ask
from runtree_service import schemas
from runtree_service.domain.calls import calls
from runtree_service.domain.rules import checks
from runtree_service.domain.rules.rules import Rules
from runtree_service.domain.tree.run import Run
from runtree_service.domain.tree.tree import Apply, Tree

# Code asks these as calls of its own.
CALL_KINDS = (pb.QUESTION_KIND_ASK, pb.QUESTION_KIND_TOOL)


@dataclass(slots=True, eq=False)
class Asked:
    """A question, with the call that waits for it, if one does."""

    question: pb.Question
    call: int
    answer: pb.Answer | None = None


@dataclass(slots=True)
class Questions:
    """A run's own questions, by id, and how many are open in it and below it."""

    asked: dict[str, Asked] = field(default_factory=dict)
    open: dict[str, Asked] = field(default_factory=dict)
    open_by_kind: defaultdict[int, dict[str, Asked]] = field(default_factory=lambda: defaultdict(dict))
    by_call: dict[int, Asked] = field(default_factory=dict)  # Those that code asks.
    by_tool_call: dict[tuple[str, int], Asked] = field(default_factory=dict)  # And by kind.
    by_secret: dict[str, Asked] = field(default_factory=dict)  # The latest for each name.
    open_below: int = 0
    earlier: int = 0  # How many it had before it last continued as new.


def count(run: Run) -> int:
    return run[Questions].earlier + len(run[Questions].asked)


def question_id(run: Run, number: int) -> str:
    return f"{run.id}-q{number}"


def next_id(run: Run) -> str:
    return question_id(run, count(run) + 1)


def number_of(question_id: str) -> int:
    """0 if it is no question's id."""
    digits = question_id.partition("-q")[2]
    return int(digits) if digits.isdecimal() and len(digits) < 19 else 0


def run_of(question_id: str) -> str:
    return question_id.partition("-")[0]


def find(run: Run, question_id: str) -> Asked:
    if question_id not in run[Questions].asked:
        raise unknown(question_id)
    return run[Questions].asked[question_id]


def unknown(question_id: str) -> Exception:
    return refusal("QUESTION_NOT_FOUND", f"there is no question {question_id[:100]!r}", "question_id")


def open_ones(run: Run, kind: pb.QuestionKind.ValueType | None = None) -> list[Asked]:
    """Of this kind, or of any."""
    if not run.awaiting_input:
        return []
    return list((run[Questions].open if kind is None else run[Questions].open_by_kind[kind]).values())


def open_for_call(run: Run, number: int) -> list[Asked]:
    asked = run[Questions].by_call.get(number) if run.awaiting_input else None
    return [asked] if asked and asked.answer is None else []


def concerned(run: Run, event: ev.RunEvent) -> Iterable[Run]:
    """The runs that a question holds up, as it is asked or closed. One about a budget holds all below."""
    asked = find(run, event.question_asked.question_id or event.question_closed.answer.question_id)
    return run.subtree() if asked.question.kind == pb.QUESTION_KIND_BUDGET else [run]


def raise_question(
    tree: Tree, run: Run, question: pb.Question, rules: Rules, timeout: int | None = None, **call: Any
) -> Asked:
    if run.terms.rehearsal:
        raise refusal("DIVERGED", f"it would have asked a person: {question.text}")
    question.question_id = next_id(run)
    question.run_id, question.agent, question.user = run.id, run.terms.spec.agent, run.terms.user
    question.agents_above[:] = [above.terms.spec.agent for above in run.lineage()][:0:-1]
    if timeout is None:
        timeout = round(rules.limits.question_timeout_seconds * 1e6)
    question.deadline.FromMicroseconds(tree.now + timeout)
    tree.record(run, **call, question_asked=question)
    return run[Questions].asked[question.question_id]


def ask(tree: Tree, run: Run, /, request: Ask, rules: Rules, tool_call_id: str = "", **call: Any) -> Asked:
    """For an agent that wants a value."""
    run.require_live()
    tree.require_room(rules.limits)
    if not request.text.strip():
        raise refusal("INVALID_FIELD", "a question needs words", "text")
    checks.size(len(request.text.encode()), rules.limits.max_text_bytes, "text")
    question = pb.Question(kind=pb.QUESTION_KIND_ASK, text=request.text, tool_call_id=tool_call_id)
    if request.HasField("schema_payload"):
        schemas.check(
            checks.mapping(request.schema_payload, rules.limits.max_schema_bytes, "schema"), "schema"
        )
        question.schema_payload.CopyFrom(request.schema_payload)
    timeout = checks.duration(request.timeout, "timeout") if request.HasField("timeout") else None
    return raise_question(tree, run, question, rules, timeout, **call)


def reuse(tree: Tree, run: Run, /, question: pb.Question, answer: pb.Answer, **call: Any) -> None:
    """For a fork: an ask that has its answer from the original."""
    asked, closed = pb.Question(), ev.QuestionClosed(answer=answer)
    asked.CopyFrom(question)
    asked.run_id = run.id
    asked.question_id = closed.answer.question_id = next_id(run)
    tree.record(run, **call, reused=True, question_asked=asked)
    tree.record(run, call=call["call"], reused=True, question_closed=closed)


def close(tree: Tree, run: Run, asked: Asked, answer: pb.Answer, **effects: Any) -> None:
    answer.question_id = asked.question.question_id
    answers_call = asked.question.kind in CALL_KINDS and answer.verdict != pb.VERDICT_WITHDRAWN
    closed = ev.QuestionClosed(answer=answer, **effects)
    tree.record(run, call=asked.call if answers_call else 0, question_closed=closed)


def withdraw(tree: Tree, run: Run, questions: list[Asked]) -> None:
    for asked in questions:
        close(tree, run, asked, pb.Answer(verdict=pb.VERDICT_WITHDRAWN))


def withdraw_those_of_code(tree: Tree, run: Run) -> None:
    """For when its code is over, and the run is not."""
    for kind in (*CALL_KINDS, pb.QUESTION_KIND_SECRET):
        withdraw(tree, run, open_ones(run, kind))


def _count(run: Run, change: int) -> None:
    run.inputs_awaited += change
    for above in run.lineage():
        above[Questions].open_below += change


def _asked(tree: Tree, run: Run, event: ev.RunEvent) -> None:
    own, question = run[Questions], event.question_asked
    asked = own.asked[question.question_id] = own.open[question.question_id] = Asked(question, event.call)
    own.open_by_kind[question.kind][question.question_id] = asked
    if question.tool_call_id:
        own.by_tool_call[question.tool_call_id, question.kind] = asked
    elif question.kind in CALL_KINDS:
        own.by_call[event.call] = asked
        calls.waiting(tree, run, event)
    elif question.secret:
        own.by_secret[question.secret] = asked
    _count(run, 1)


def _closed(tree: Tree, run: Run, event: ev.RunEvent) -> None:
    answer = event.question_closed.answer
    asked = run[Questions].open.pop(answer.question_id)
    asked.answer = answer
    del run[Questions].open_by_kind[asked.question.kind][answer.question_id]
    if event.call:
        calls.answered(tree, run, event)
    _count(run, -1)


APPLY: dict[str, Apply] = {"question_asked": _asked, "question_closed": _closed}
