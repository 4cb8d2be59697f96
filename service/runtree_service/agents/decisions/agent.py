"""The built-in agent that makes every decision. It is ordinary code on `ctx`, with a model as its `deps`."""

import asyncio
import json
import logging
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol, TypedDict

from runtree.agents.decisions import DECIDER
from runtree.agents.policies import step
from runtree.errors import RuntreeError, refusal
from runtree.running.context import Context
from runtree.running.decorators import agent
from runtree_service.agents.decisions import figures
from runtree_service.agents.decisions.questions import INSTRUCTIONS, Order, Question, read_order

log = logging.getLogger("runtree")


class Reply(TypedDict):
    """As it is recorded."""

    text: str
    tokens: list[dict[str, Any]]  # With their log-probabilities, if it has any.
    has_reasoned: bool
    setup: str  # The model as the provider names it, and how it was asked.


class Model(Protocol):
    """The model of one run."""

    id: str
    secret: str  # The name of the one that is its key, if each user has their own.
    limit: str
    attempts: int

    async def reply(self, instructions: str, prompt: str, logprobs: bool, brief: bool) -> Reply: ...


class Passing(RuntreeError):
    """A failure that another attempt may not meet."""


class Unreadable(Exception):
    """A sample that is none of the options. It fails its step, so that a retry asks again."""


class Asking(NamedTuple):
    """The question that a model's request is for."""

    name: str
    data: Any
    question: Question


asking: ContextVar[Asking | None] = ContextVar("asking", default=None)  # For the test kit.


@agent(name=DECIDER, input_schema=Order.model_json_schema())
async def decider(ctx: Context, prompt: str) -> dict[str, Any]:
    """Answers questions about some data with probabilities: yes or no, a choice, or a score."""
    order = read_order(ctx.params)
    if ctx.deps.secret:  # First, so that a wait for it holds none of the model's places.
        await ctx.secret(ctx.deps.secret)
    answers = await asyncio.gather(*(_decide(ctx, order, name) for name in order.questions))
    return dict(zip(order.questions, answers, strict=True))


async def _decide(ctx: Context, order: Order, name: str) -> dict[str, Any]:
    question = order.questions[name]
    asked = Asking(name, order.data, question)
    least = order.min_confidence if question.min_confidence is None else question.min_confidence
    first = await _ask(ctx, asked, 0, brief=True)
    # What follows reasoning is as good as certain, whichever way the reasoning went.
    found = None if first["has_reasoned"] else figures.from_logprobs(question, first["text"], first["tokens"])
    count = 0 if found else order.samples
    if count:
        is_brief = not first["has_reasoned"]
        texts = [first["text"]] * is_brief
        texts += await asyncio.gather(
            *(_sample(ctx, asked, n + 1, is_brief) for n in range(count - is_brief))
        )
        found = figures.from_samples(question, texts)
        if not (found or least):
            said = next(text for text in texts if figures.option_in(question, text) is None)
            why = f"most replies of {ctx.deps.id} were none of the options, such as {said[:200]!r}"
            raise RuntreeError("NO_DECISION", f"{name}: {why}")
    basis = figures.digest(json.dumps([INSTRUCTIONS, question.for_model(""), first["setup"], count]))
    shares = found or [1 / len(question.options)] * len(question.options)
    if temperature := found and _temperature(question, basis, name):
        shares = figures.scaled(shares, temperature)
    place = shares.index(max(shares))
    if by_person := not found or max(shares) < least:
        place = question.values.index(await ctx.ask(question.for_person(order.data), question.answer_schema))
    return {
        "value": question.values[place],
        "confidence": max(shares),
        "probabilities": dict(zip(question.options, shares, strict=True)),
        "mean": sum(p * n for p, n in zip(shares, question.values, strict=True)) if question.scale else None,
        "source": "samples" if count else "logprobs",
        "calibrated": bool(temperature),
        "by_person": by_person,
        "model": ctx.deps.id,
        "basis": basis,
    }


async def _sample(ctx: Context, asked: Asking, number: int, brief: bool) -> str:
    try:
        return (await _ask(ctx, asked, number, brief))["text"]
    except Unreadable as reply:
        return str(reply)


async def _ask(ctx: Context, asked: Asking, number: int, brief: bool) -> Reply:
    """Only the first request for a question, whose number is 0, is for log-probabilities."""
    model: Model = ctx.deps
    question = asked.question

    @step(
        read_only=True,
        attempts=model.attempts,
        retry_on=Passing,
        limit=model.limit,
        depends_on=["model_id", "prompt", "number"],
    )
    async def ask(model_id: str, prompt: str, number: int) -> Any:
        asking.set(asked)
        reply = await model.reply(INSTRUCTIONS, prompt, not number and question.has_one_token_labels, brief)
        if number and figures.option_in(question, reply["text"]) is None:
            raise Unreadable(reply["text"])
        return reply

    try:
        reply: Reply = await ctx.step(asked.name, ask, model.id, question.for_model(asked.data), number)
    except RuntreeError as error:  # Or the run would fail with STEP_ERROR.
        raise refusal(error.reason, error.message, error.field) from None
    return reply


def _temperature(question: Question, basis: str, name: str) -> float | None:
    if not question.calibration:
        return None
    temperature = float(question.calibration.partition("@")[0])
    if temperature and figures.calibration(temperature, basis) == question.calibration:
        return temperature
    log.warning("the calibration of %r is not used: it is for another question, model or source", name)
    return None
