"""What replay knows pydantic-ai's work by: where it stands in an agent's run, and not what it says.

A run of the agent is a section, known by its input, and so is each tool call. Within one, units are known
by their order. So instructions, tools' descriptions and settings may change, and threads may race.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from pydantic_ai import DeferredToolResults, ModelMessage, RunContext, SystemPromptPart, ToolCallPart
from pydantic_ai import durable_exec as units
from pydantic_ai.models import ModelRequestParameters
from pydantic_core import to_jsonable_python

from runtree import adapters
from runtree.pydantic_ai import content
from runtree.pydantic_ai.conversation import Turn

KNOWN_BY_ORDER = (
    units.ModelRequestId,
    units.ModelCountTokensId,
    units.ModelCompactMessagesId,
    units.ModelCancelSuspendedResponseId,
    units.ToolsetGetToolsId,
    units.ToolsetGetInstructionsId,
    units.ToolsetValidateToolArgumentsId,
)


@dataclass(eq=False)
class _AgentRun:
    depth: int  # How many others were open around it. One task may have several, with `iter`.
    section: adapters.Section
    turn: Turn | None
    deferred_results: str = ""  # They are input too, but are shown to a capability only later.


# By pydantic-ai's own id, which is random.
_open: ContextVar[Mapping[str | None, _AgentRun]] = ContextVar("agent_runs", default=MappingProxyType({}))
# The tool call that is under way, and its validated arguments.
_asked: ContextVar[tuple[ToolCallPart | None, object]] = ContextVar("tool_call", default=(None, None))


@contextmanager
def agent_run(name: str, ctx: RunContext[Any], turn: Turn | None) -> Iterator[None]:
    """Runs that differ only in their deps park, rather than swap answers, if they change places."""
    given = {"prompt": content.gist(ctx.prompt), "message_history": content.gist(ctx.messages)}
    with adapters.section(f"a run of {name}", given, unseen=[ctx.deps]) as section:
        token = _open.set({**_open.get(), ctx.run_id: _AgentRun(len(_open.get()), section, turn)})
        try:
            yield
        finally:
            _open.reset(token)


def turn_of(ctx: RunContext[Any]) -> Turn | None:
    return run.turn if (run := _open.get().get(ctx.run_id)) else None


def resume_with(ctx: RunContext[Any], results: DeferredToolResults) -> None:
    if run := _open.get().get(ctx.run_id):
        run.deferred_results = content.gist(results)


@contextmanager
def tool_call(ctx: RunContext[Any], call: ToolCallPart, validated: object = None) -> Iterator[None]:
    """As the recorded reply has it, before defaults are filled in. Some providers use an id again."""
    asked = content.as_json([call.tool_call_id, call.tool_name, call.args])
    token = _asked.set((call, validated))
    try:
        with adapters.section("a tool call", _of_run(ctx) | {"tool call": asked}):
            yield
    finally:
        _asked.reset(token)


def as_asked(given: tuple[Any, ...]) -> tuple[str, object, str]:
    """A tool's name, its arguments before defaults are filled in, and the call's id."""
    name, arguments, ctx = given[:3]
    if (call := _asked.get()[0]) and _is_as_asked(arguments):
        return name, call.args_as_dict(), call.tool_call_id
    return name, to_jsonable_python(arguments, bytes_mode="base64", fallback=str), ctx.tool_call_id or ""


def of_unit(operation: units.DurableOperationId, given: tuple[Any, ...]) -> adapters.Identity:
    """`given` is the unit's cache key."""
    ctx = next((each for each in given if isinstance(each, RunContext)), None)
    values = _of_run(ctx) if ctx else {}
    if isinstance(operation, units.ToolsetCallToolId):
        # A toolset may make other calls than the one it got, and then only their arguments tell them apart.
        name, arguments = given[:2]
        values |= {"tool": name, "arguments": _is_as_asked(arguments) or content.as_json(arguments)}
    elif isinstance(operation, units.EventStreamHandlerId):
        values["event"] = f"{type(given[0]).__name__} {getattr(given[0], 'tool_call_id', '')}"
    elif not isinstance(operation, KNOWN_BY_ORDER):
        # Those of a capability's operation. A workspace's has the id of its run in place of a context.
        values["arguments"] = content.gist(given if ctx else given[:-1])
    run, unseen = ctx and _open.get().get(ctx.run_id), []
    if run and isinstance(operation, units.ModelRequestId):
        # As with a panel of judges, only these could show that runs with one input have changed places.
        unseen = [(run.section.looks, operation.model_name, _fixed_instructions(given[1], given[3]))]
    return {"known_by": values, "unseen": unseen}


def _is_as_asked(arguments: object) -> bool:
    validated = _asked.get()[1]
    return arguments is validated or content.as_json(arguments) == content.as_json(validated)


def _of_run(ctx: RunContext[Any]) -> dict[str, object]:
    if run := _open.get().get(ctx.run_id):
        return {"agent run": run.depth, "deferred_tool_results": run.deferred_results}
    return {"prompt": content.gist(ctx.prompt)}  # Another capability is at work before the run or after it.


def _fixed_instructions(messages: list[ModelMessage], parameters: ModelRequestParameters) -> list[str]:
    system = [part.content for part in messages[0].parts if isinstance(part, SystemPromptPart)]
    return system + [part.content for part in parameters.instruction_parts or () if not part.dynamic]
