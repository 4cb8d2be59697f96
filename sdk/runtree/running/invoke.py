"""Runs an agent's function for one run, in the server and in a worker alike."""

import asyncio
import logging
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

from runtree.agents.definitions import CodeAgent
from runtree.errors import InvalidRequest
from runtree.errors.causes import cause_of
from runtree.errors.secrets import known_secrets
from runtree.metered.accounts import current_journal
from runtree.replay import exceptions
from runtree.replay.arguments import code_of
from runtree.replay.journal import Journal
from runtree.running import continuing
from runtree.running.context import Context
from runtree.running.defaults import load_input
from runtree.tasks.branches import current_branch, drive
from runtree.v1.action_pb2 import Action
from runtree.v1.run_service_pb2 import FinishRunRequest
from runtree.values import check_text, to_payload
from runtree.values.secrets import refuse_secrets

log = logging.getLogger("runtree.agent")


class Running(NamedTuple):
    """The run that the current task belongs to, for adapters that nobody hands a `ctx`."""

    ctx: Context
    journal: Journal


running: ContextVar[Running] = ContextVar("running")


async def invoke(agent: CodeAgent, journal: Journal) -> None:
    """As the first task of the journal's scope. Ends by sending the run's finish, unless that was closed."""
    scope = journal.scope
    journal.begin(getattr(code_of(agent.function), "__globals__", {"__name__": agent.name}))
    branch = current_branch.get()
    assert branch
    branch.work, branch.evicts = (work := _call(agent, journal)), True
    try:
        last = await drive(scope, branch, work)
        if journal.secrets:
            refuse_secrets(journal.secrets, last.SerializeToString(), "what the agent returns")
    except BaseException as exception:  # Even sys.exit() fails only its own run.
        if scope.closed:
            return
        error = exceptions.describe(exception)
        last = Action(finish=FinishRunRequest(error=error, cause=cause_of(exception)))
        if not (scope.stopping and isinstance(exception, asyncio.CancelledError)):
            log.warning("agent %s raised:\n%s", agent.name, error.traceback or error.message)
    with suppress(asyncio.CancelledError):  # As when it is parked meanwhile. Then its finish is not sent.
        await journal.wind_down(returned=not last.finish.HasField("error"))
    journal.finish(last)


async def _call(agent: CodeAgent, journal: Journal) -> Action:
    ctx = Context(journal, agent.deps)
    running.set(Running(ctx, journal))
    current_journal.set(journal)
    known_secrets.set(journal.secrets)
    prompt = journal.assignment.assigned.prompt
    given = await load_input(agent.takes, ctx.params, journal) if agent.takes else prompt
    try:
        answer = await agent.function(ctx, given)
    except (continuing.ContinueAsNew, BaseExceptionGroup) as raised:
        if (asked := continuing.asked_in(raised)) is None:
            raise
        # These would keep the whole segment in a cycle, until a garbage collection.
        raised.__traceback__ = asked.__traceback__ = None
        return Action(continue_as_new=continuing.new_input(agent, asked.given))
    if ctx.is_continuing:
        raise RuntimeError(continuing.CAUGHT)
    return Action(finish=(_typed_finish if agent.takes else _untyped_finish)(agent, answer))


def _typed_finish(agent: CodeAgent, answer: object) -> FinishRunRequest:
    finish = _finish(data := agent.gives.dump(answer, "structured"))
    if data == "":  # Or it could not be told from None.
        finish.structured_payload.CopyFrom(to_payload("", "structured"))
    return finish


def _untyped_finish(agent: CodeAgent, answer: object) -> FinishRunRequest:
    """Its answer is not held to its annotation, which only serves for what JSON lacks, such as bytes."""
    try:
        return _finish(answer)
    except InvalidRequest:
        if agent.gives.hint in (Any, str):
            raise
    return _finish(agent.gives.dump(answer, "structured"))


def _finish(answer: object) -> FinishRunRequest:
    if answer is None:
        return FinishRunRequest()
    if isinstance(answer, str):
        return FinishRunRequest(final_text=check_text(answer, "final_text"))
    return FinishRunRequest(structured_payload=to_payload(answer, "structured"))
