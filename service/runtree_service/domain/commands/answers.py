"""Answering a question, and what the answer brings about."""

from runtree.agents.talk import refusal_in_words
from runtree.errors import refusal
from runtree.v1 import talk_pb2 as pb
from runtree.v1.event_pb2 import RunEvent
from runtree.v1.run_pb2 import Error
from runtree.v1.run_service_pb2 import AnswerQuestionRequest
from runtree.values import from_payload
from runtree_service import schemas
from runtree_service.domain.budgets import kept, top_ups, usage
from runtree_service.domain.children import holds
from runtree_service.domain.children.family import Family
from runtree_service.domain.commands import keeping
from runtree_service.domain.lifecycle import lifecycle, parking
from runtree_service.domain.questions import questions
from runtree_service.domain.questions.questions import Asked
from runtree_service.domain.rules import checks
from runtree_service.domain.rules.rules import Rules
from runtree_service.domain.tree import large
from runtree_service.domain.tree.run import Run
from runtree_service.domain.tree.tree import Apply, Tree, micros

MAX_COMMENT_BYTES = 16 * 1024


def answer(tree: Tree, run: Run, request: AnswerQuestionRequest, user: str, rules: Rules) -> pb.Answer:
    asked = questions.find(run, request.question_id)
    given = _given(asked.question, request, user, rules)
    if asked.answer is None:
        _check_value(asked.question, given)
        checks.name(request.request_id, "request_id")
        given.request_id = request.request_id
        if asked.question.kind == pb.QUESTION_KIND_MISMATCH:
            parking.answer(tree, run, given)
        else:
            _settle(tree, run, asked, given)
        if asked.question.kind == pb.QUESTION_KIND_BUDGET and given.verdict == pb.VERDICT_APPROVED:
            keeping.keep_up(tree, run, rules)
        return given
    first = asked.answer
    if first.verdict in (pb.VERDICT_EXPIRED, pb.VERDICT_WITHDRAWN):
        why = (
            "its deadline has passed"
            if first.verdict == pb.VERDICT_EXPIRED
            else "its run no longer waits for it"
        )
        raise refusal("QUESTION_CLOSED", f"it is too late to answer: {why}", "question_id")
    if _gist(first) != _gist(given):
        verb = "approved" if first.verdict == pb.VERDICT_APPROVED else "refused"
        raise refusal(
            "ALREADY_ANSWERED",
            f"it has another answer: {repr(first.user) if first.user else 'somebody'} {verb} it",
            "question_id",
        )
    return first


def approves(request: AnswerQuestionRequest) -> bool:
    return request.approve if request.HasField("approve") else bool(request.value_payload.json)


def resume(tree: Tree, run: Run, user: str, unless_held: bool = False) -> None:
    """ResumeRun approves every batch that the run holds."""
    for asked in questions.open_ones(run, pb.QUESTION_KIND_FAN_OUT):
        if unless_held:
            raise refusal("BATCH_HELD", f"run {run.id} holds a batch: answer its question first")
        questions.close(tree, run, asked, pb.Answer(verdict=pb.VERDICT_APPROVED, user=user))
    lifecycle.resume(tree, run)


def _given(question: pb.Question, request: AnswerQuestionRequest, user: str, rules: Rules) -> pb.Answer:
    checks.size(len(request.comment.encode()), MAX_COMMENT_BYTES, "comment")
    is_ask, payload = question.kind == pb.QUESTION_KIND_ASK, request.value_payload
    if payload.json and not (is_ask or question.secret or request.HasField("approve")):
        raise refusal("INVALID_FIELD", "say whether you approve", "approve")
    if not approves(request):
        return pb.Answer(verdict=pb.VERDICT_REFUSED, comment=request.comment, user=user)
    data = checks.data(
        payload, rules.limits.max_params_bytes if is_ask else rules.limits.max_schema_bytes, "value"
    )
    value = payload if payload.json and (is_ask or data is not None) else None
    return pb.Answer(verdict=pb.VERDICT_APPROVED, value_payload=value, comment=request.comment, user=user)


def _gist(answer: pb.Answer) -> object:
    return answer.verdict, large.identity(answer.value_payload), answer.comment


def _check_value(question: pb.Question, given: pb.Answer) -> None:
    if question.kind == pb.QUESTION_KIND_SECRET and given.verdict == pb.VERDICT_APPROVED:
        how = f"store the secret with PutSecret, or `runtree secret put {question.secret}`"
        raise refusal("INVALID_FIELD", f"this question takes no value and no approval: {how}", "value")
    is_ask = question.kind == pb.QUESTION_KIND_ASK
    if given.verdict != pb.VERDICT_APPROVED or not (is_ask or given.HasField("value_payload")):
        return
    if question.kind in (pb.QUESTION_KIND_FAN_OUT, pb.QUESTION_KIND_MISMATCH):
        raise refusal("INVALID_FIELD", "this is approved or refused whole, with no value", "value")
    value = from_payload(given.value_payload)
    if not (is_ask or isinstance(value, dict)):
        raise refusal("SCHEMA_MISMATCH", "must be an object", "value")
    if question.HasField("schema_payload"):
        schemas.validate(value, from_payload(question.schema_payload), "value")


def _settle(tree: Tree, run: Run, asked: Asked, given: pb.Answer) -> None:
    kind, approved = asked.question.kind, given.verdict == pb.VERDICT_APPROVED
    raises_budget = approved and kind == pb.QUESTION_KIND_BUDGET
    budget = top_ups.raised(run, asked.question, given.value_payload) if raises_budget else None
    questions.close(tree, run, asked, given, budget=budget)
    if kind == pb.QUESTION_KIND_BUDGET and not approved:
        _stop_overspenders(tree, run)
    elif kind == pb.QUESTION_KIND_FAN_OUT:
        if not approved:
            error = Error(reason="REFUSED", message=refusal_in_words(given))
            lifecycle.refuse(tree, list(run[Family].batches[asked.call].queue or ()), error)
        holds.resume_if_decided(tree, run)
        lifecycle.settle(tree, run)


def _stop_overspenders(tree: Tree, run: Run) -> None:
    """Runs that spent fail, as they would have with no question. Others do at their next attempt."""
    for each in list(run.subtree()):
        if not each.done and each[usage.Spent].own.ByteSize() and (budget := kept.overspent(each)):
            lifecycle.exhaust(tree, each, budget)


def _expire(tree: Tree, run: Run, number: int) -> None:
    asked = questions.find(run, questions.question_id(run, -number))
    if asked.answer is None:
        _settle(tree, run, asked, pb.Answer(verdict=pb.VERDICT_EXPIRED))


def _asked(tree: Tree, run: Run, event: RunEvent) -> None:
    # Negative, to stay apart from the deadlines of calls.
    tree.set_deadline(micros(event.question_asked.deadline), run, -questions.count(run), _expire)


APPLY: dict[str, Apply] = {"question_asked": _asked}
