"""The built-in agent that makes every decision. It is ordinary code on `ctx`, with a model as its `deps`."""

import asyncio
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
    model: str
    setup: str  # The model as the provider names it, and how it was asked.


class Model(Protocol):
    """The model of one run."""

    limit: str
    attempts: int

    async def reply(self, instructions: str, prompt: str, logprobs: bool, brief: bool) -> Reply: ...


class Passing(RuntreeError):
    """A failure that another attempt may not meet."""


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
    answers = await asyncio.gather(*(_decide(ctx, order, name) for name in order.questions))
    return dict(zip(order.questions, answers, strict=True))


async def _decide(ctx: Context, order: Order, name: str) -> dict[str, Any]:
    question = order.questions[name]
    least = order.min_confidence if question.min_confidence is None else question.min_confidence
    first = await _ask(ctx, order, name, 0, question.has_one_token_labels, True)
    source, count = "logprobs", 1
    # What follows reasoning is as good as certain, whichever way the reasoning went.
    found = None if first["has_reasoned"] else figures.from_logprobs(question, first["text"], first["tokens"])
    if found is None:
        source, count, is_brief = "samples", order.samples, not first["has_reasoned"]
        replies = [first] * is_brief
        more = (_ask(ctx, order, name, 1 + n, False, is_brief) for n in range(count - len(replies)))
        replies += await asyncio.gather(*more)
        found = figures.from_samples(question, [reply["text"] for reply in replies])
        if found is None and not least:
            said = next(each["text"] for each in replies if figures.option_in(question, each["text"]) is None)
            why = f"most replies of {first['model']} were none of the options, such as {said[:200]!r}"
            raise RuntreeError("NO_DECISION", f"{name}: {why}")
    basis = figures.digest(repr((INSTRUCTIONS, question.for_model(""), first["setup"], source, count)))
    temperature = _temperature(question, basis, name) if found else None
    even = [1 / len(question.options)] * len(question.options)
    shares = figures.scaled(found, temperature) if found and temperature else found or even
    value = question.values[shares.index(max(shares))]
    if by_person := not found or max(shares) < least:
        value = await ctx.ask(question.for_person(order.data), question.answer_schema)
    return {
        "value": question.values[question.values.index(value)],  # A person's 4.0 is 4.
        "confidence": max(shares),
        "probabilities": dict(zip(question.options, shares, strict=True)),
        "mean": sum(p * n for p, n in zip(shares, question.values, strict=True)) if question.scale else None,
        "source": source,
        "calibrated": temperature is not None,
        "by_person": by_person,
        "model": first["model"],
        "basis": basis,
    }


async def _ask(ctx: Context, order: Order, name: str, number: int, logprobs: bool, brief: bool) -> Reply:
    model: Model = ctx.deps
    question = order.questions[name]

    @step(
        read_only=True,
        attempts=model.attempts,
        retry_on=Passing,
        limit=model.limit,
        depends_on=["name", "prompt", "number", "brief"],
    )
    async def ask(prompt: str, number: int) -> Any:
        asking.set(Asking(name, order.data, question))
        return await model.reply(INSTRUCTIONS, prompt, logprobs, brief)

    try:
        reply: Reply = await ctx.step(name, ask, question.for_model(order.data), number)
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
