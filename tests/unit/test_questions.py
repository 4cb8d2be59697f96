"""The rules of questions: asks, approvals, held fan-outs, and budgets that ask."""

from dataclasses import replace

import pytest

from runtree.v1 import run_pb2 as pb
from runtree.v1 import talk_pb2 as talk
from runtree.v1.event_pb2 import ToolCall
from runtree.values import from_payload, to_payload
from runtree_service.domain import views
from runtree_service.domain.budgets.usage import budget_of
from runtree_service.domain.children import holds
from runtree_service.domain.lifecycle import attempts
from runtree_service.domain.questions import approvals
from runtree_service.domain.questions.questions import Questions
from tests.support.domain import DAY, World
from tests.support.metering import request_model

AMOUNT = {"type": "object", "properties": {"amount": {"type": "integer"}}, "required": ["amount"]}


@pytest.fixture
def world():
    return World("code", policy={"hold_above_children": 2})


def ask(world, run, **fields):
    outcome = world.call(run, ask={"text": "How many?", **fields})
    return list(run[Questions].open.values())[-1].question, outcome


def reconfigure(world, agent, **fields):
    world.rules.agents[agent] = replace(world.rules.agents[agent], **fields)


def test_an_answer_must_match_the_schema_and_reaches_only_its_own_call(world):
    _, other = ask(world, world.root)
    question, outcome = ask(world, world.root, schema_payload=to_payload({"type": "integer"}, "schema"))
    for wrong in ("three", None, 1.5):
        with world.refuses("SCHEMA_MISMATCH", "value"):
            world.answer(question, wrong)
    world.answer(question, 3, user="ann")
    assert (from_payload(outcome().answer.value_payload), outcome().answer.user, other()) == (3, "ann", None)


@pytest.mark.parametrize(
    "fields",
    [{"text": " "}, {"schema_payload": to_payload({"type": "whole"}, "")}, {"timeout": {"seconds": -1}}],
)
def test_a_bad_question_is_refused_to_the_code_and_asks_nobody(world, fields):
    outcome = world.call(world.root, ask={"text": "?"} | fields)
    assert (outcome().error.field, world.questions()) == (next(iter(fields)).removesuffix("_payload"), [])


def test_the_first_answer_wins_and_only_the_same_one_succeeds_again_even_after_the_run(world):
    question, _ = ask(world, world.root)
    first = world.answer(question, 3, user="ann")
    world.act(world.root, finish={})
    assert world.answer(question, 3, user="bob") == first
    for other in ({"value": 4}, {"approve": False}, {"value": 3, "comment": "surely"}):
        with world.refuses("ALREADY_ANSWERED", "'ann' approved"):
            world.answer(question, **other)
    with world.refuses("QUESTION_NOT_FOUND"):
        world.answer(talk.Question(run_id="t", question_id="t-q2"))


@pytest.mark.parametrize(("fields", "seconds"), [({}, 7 * DAY), ({"timeout": {"seconds": 5}}, 5)])
def test_no_answer_by_the_deadline_is_a_refusal(world, fields, seconds):
    question, outcome = ask(world, world.root, **fields)
    world.wait(seconds - 1)
    assert outcome() is None
    world.wait(1)
    assert (outcome().answer.verdict, world.root.ended) == (talk.VERDICT_EXPIRED, False)
    with world.refuses("QUESTION_CLOSED", "deadline"):
        world.answer(question, 3)


@pytest.mark.parametrize("how", ["its call is cancelled", "it finishes", "it returns", "its parent ends"])
def test_a_question_counts_in_every_run_above_it_and_ends_with_its_run(world, how):
    [child] = world.spawn(world.root, {})
    [asker] = world.spawn(child, {})
    question, _ = ask(world, asker)

    def shown():
        return [(s.open_questions, s.awaiting_input) for s in map(views.summary, (world.root, child, asker))]

    assert shown() == [(1, False), (1, False), (1, True)]
    if how == "it returns":
        world.spawn(asker, {}, mode="poll")
    if how == "its call is cancelled":
        world.act(asker, call=1, cancel={})
    elif how == "its parent ends":
        world.command(child, cancel={})
    else:
        world.act(asker, finish={})
    assert shown() == [(0, False)] * 3
    with world.refuses("QUESTION_CLOSED", "no longer waits"):
        world.answer(question, 3)


def test_a_tool_is_approved_as_it_was_shown_or_with_edits_that_match_its_schema():
    world = World("model")
    plain, edited = (
        approvals.request(world.tree, world.root, call, {"amount": 90}, AMOUNT, False, False, world.rules)
        for call in (ToolCall(id="1.1", name="refund"), ToolCall(id="1.2", name="refund"))
    )
    for wrong in ({"amount": "all"}, {}, [50]):
        with world.refuses("SCHEMA_MISMATCH"):
            world.answer(edited.question, wrong)
    with world.refuses("INVALID_FIELD", "approve"):
        world.answer(edited.question, {"amount": 50}, approve=None)
    with world.refuses("TOO_LARGE", "comment"):
        world.answer(edited.question, comment="x" * 20_000)
    world.answer(edited.question, {"amount": 50})
    world.answer(plain.question)
    assert [approvals.approved_arguments(asked.question, asked.answer) for asked in (plain, edited)] == [
        {"amount": 90},
        {"amount": 50},
    ]


def test_no_descendant_can_drop_an_approval_that_an_agents_file_demands(world):
    reconfigure(world, "worker", approval=("refund",))
    reconfigure(world, "model", approval=("delete",))
    [guarded] = world.spawn(world.root, {"agent": "worker"})
    [between] = world.spawn(guarded, {}, mode="detach")
    [below] = world.spawn(between, {"agent": "model"})
    assert (world.root.terms.approval_tools, below.terms.approval_tools) == ([], ["delete", "refund"])


def test_an_answer_decides_one_held_batch_and_the_run_goes_on_after_the_last(world):
    refused, approved = (world.spawn(world.root, {}, {}, {}) for _ in range(2))
    first, second = world.questions()
    assert (first.kind, first.text) == (talk.QUESTION_KIND_FAN_OUT, "Start 3 children (code)?")
    with world.refuses("INVALID_FIELD", "whole"):
        world.answer(second, {"children": 2})
    world.answer(second)
    assert [child.status for child in approved] == [pb.RUN_STATUS_RUNNING] * 3
    assert (world.root.status, refused[0].status) == (pb.RUN_STATUS_PAUSED, pb.RUN_STATUS_QUEUED)
    world.answer(first, approve=False, comment="too many")
    ends = {(child.started_at, child.result.stop_reason, child.result.error.message) for child in refused}
    assert ends == {(None, "refused", "user refused: too many")}
    assert world.root.status == pb.RUN_STATUS_AWAITING_CHILDREN


def test_resuming_approves_every_held_batch_and_nothing_else(world):
    asked, _ = ask(world, world.root)
    children = [child for _ in range(2) for child in world.spawn(world.root, {}, {}, {})]
    held = world.questions()[1]
    world.command(world.root, resume={}, user="ann")
    assert ({child.status for child in children}, world.questions()) == ({pb.RUN_STATUS_RUNNING}, [asked])
    assert world.answer(held).user == "ann"


def test_approving_a_batch_does_not_resume_a_run_that_a_person_had_paused(world):
    world.command(world.root, pause={})
    children = world.spawn(world.root, {}, {}, {})
    world.answer(*world.questions())
    assert (world.root.status, children[0].status) == (pb.RUN_STATUS_PAUSED, pb.RUN_STATUS_RUNNING)


def test_a_held_batch_that_nobody_answers_is_refused():
    world = World("code", {"max_wall_seconds": 30 * DAY}, {"hold_above_children": 1})
    children = world.spawn(world.root, {}, {})
    world.wait(7 * DAY)
    assert ({c.result.stop_reason for c in children}, world.root.status) == (
        {"refused"},
        pb.RUN_STATUS_RUNNING,
    )


def test_a_batch_that_was_held_in_the_first_format_gets_its_question_once(world, monkeypatch):
    with monkeypatch.context() as as_format_1:
        as_format_1.setattr(holds, "ask_about_held", lambda *_: None)
        children = world.spawn(world.root, {}, {}, {})
    assert world.questions() == []
    for _ in range(2):
        holds.ask_about_held(world.tree, world.root, world.rules)
    world.answer(*world.questions())
    assert children[0].status == pb.RUN_STATUS_RUNNING


def asking(tokens):
    return {"budget": {"max_tokens": tokens, "ask": True}}


def spend(world, run, tokens):
    world.act(run, usage={"input_tokens": tokens})


def may_work(world, run):
    return attempts.admit(world.tree, run, world.rules)


def test_a_budget_that_asks_halts_all_below_it_with_one_question_until_it_is_raised():
    world = World("code", asking(100))
    left, right = world.spawn(world.root, {}, {})
    spend(world, left, 110)
    spend(world, right, 10)
    [question] = world.questions()
    assert (question.run_id, from_payload(question.arguments_payload)) == ("t", {"max_tokens": 210})
    assert [may_work(world, run) for run in (world.root, left, right)] == [False] * 3
    world.answer(question)
    assert (budget_of(world.root).max_tokens, may_work(world, right)) == (210, True)
    spend(world, left, 100)
    world.answer(*world.questions(), {"max_tokens": 1000})
    assert views.summary(world.root).budget.max_tokens == 1000


@pytest.mark.parametrize("ceiling", ["the budget above", "its agent's file"])
def test_a_budget_is_raised_only_within_its_ceiling_and_then_fails_as_any_other(ceiling):
    world = World("code", {"budget": {"max_tokens": 500}} if ceiling == "the budget above" else {})
    if ceiling == "its agent's file":
        reconfigure(world, "code", budget=pb.Budget(max_tokens=500))
    [child] = world.spawn(world.root, asking(100))
    spend(world, child, 110)
    [question] = world.questions()
    for wrong in (
        {"max_tokens": 501},
        {"max_tokens": 100},
        {"max_tokens": 0},
        {"max_tokens": 200, "ask": False},
    ):
        with world.refuses("SCHEMA_MISMATCH"):
            world.answer(question, wrong)
    world.answer(question, {"max_tokens": 500})
    spend(world, child, 400)
    assert (child.result.stop_reason, world.questions()) == ("token_budget", [])


def test_a_raise_that_is_refused_fails_those_that_spent_and_is_not_asked_for_again():
    world = World("code", asking(100))
    spender, idler = world.spawn(world.root, {}, {})
    spend(world, spender, 110)
    world.answer(*world.questions(), approve=False)
    assert (spender.result.stop_reason, idler.ended) == ("token_budget", False)
    assert (may_work(world, idler), idler.result.stop_reason, world.questions()) == (
        False,
        "token_budget",
        [],
    )


def test_a_model_call_that_would_not_fit_asks_before_anything_is_spent():
    world = World("model", asking(50))

    def reserved():
        return request_model(world, world.root, 200)

    assert not reserved()
    world.answer(*world.questions())
    assert reserved()
