"""A run that lacks a secret. The log only ever has its name."""

from runtree.agents.talk import refusal_in_words
from runtree.errors import refusal
from runtree.v1 import talk_pb2 as pb
from runtree.v1.store_pb2 import SecretNews
from runtree_service.domain.calls.calls import Calls
from runtree_service.domain.questions import questions
from runtree_service.domain.questions.questions import Asked, Questions
from runtree_service.domain.rules.rules import Rules
from runtree_service.domain.tree.run import Run
from runtree_service.domain.tree.tree import Tree

DECLINED = {pb.VERDICT_REFUSED: "REFUSED", pb.VERDICT_EXPIRED: "NO_ANSWER"}


def need(tree: Tree, run: Run, news: SecretNews, rules: Rules) -> bool:
    """Whether it has raised a question. A refusal stands, so that replay meets it again."""
    name = news.name
    latest = run[Questions].by_secret.get(name) if Questions in run.slices else None
    if latest and latest.answer and latest.answer.verdict in DECLINED:
        why = f"the secret {name!r} was not given: {refusal_in_words(latest.answer)}"
        raise refusal(DECLINED[latest.answer.verdict], why)
    if news.is_there:
        provide(tree, run, name)
    if news.is_there or run.done or awaited(run, name):
        return False
    tree.require_room(rules.limits)
    question = pb.Question(kind=pb.QUESTION_KIND_SECRET, secret=name, during=news.during)
    question.text = f"The secret {name} is needed. Store it as a secret, and never send it as an answer."
    questions.raise_question(tree, run, question, rules)
    return True


def provide(tree: Tree, run: Run, name: str) -> None:
    if asked := awaited(run, name):
        questions.close(tree, run, asked, pb.Answer(verdict=pb.VERDICT_APPROVED))


def awaited(run: Run, name: str) -> Asked | None:
    waiting = questions.open_ones(run, pb.QUESTION_KIND_SECRET)
    return next((asked for asked in waiting if asked.question.secret == name), None)


def holds_up_a_step(run: Run) -> bool:
    waiting = questions.open_ones(run, pb.QUESTION_KIND_SECRET)
    return any(asked.question.during in run[Calls].working for asked in waiting)
