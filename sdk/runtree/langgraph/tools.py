"""Each tool call is a step. A tool that runs a graph or a model is a passage, whose calls are steps."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

from langchain_core.runnables import RunnableConfig, ensure_config
from langchain_core.tools import BaseTool, StructuredTool, Tool
from langgraph.errors import GraphBubbleUp, GraphInterrupt
from pydantic import ValidationError
from pydantic_core import PydanticCustomError

from runtree import adapters
from runtree.langgraph import interrupts, values
from runtree.langgraph.frames import Path, divert, frame, here, setting
from runtree.langgraph.reach import reached_from

Work = Callable[[RunnableConfig], Awaitable[Any]]

_run, _arun = BaseTool.run, BaseTool.arun
# The name of the tool whose step the code is in.
stepping: ContextVar[str] = ContextVar("langgraph_tool", default="")


async def arun(tool: BaseTool, tool_input: Any, *args: Any, **kwargs: Any) -> Any:
    config, call_id = ensure_config(kwargs.pop("config", None)), kwargs.get("tool_call_id") or ""
    own: Any = tool._run if type(tool)._arun is BaseTool._arun else tool._arun
    function = getattr(tool, "coroutine", None) or getattr(tool, "func", None) or own
    is_sync = function in (getattr(tool, "func", None), tool._run)
    # Without what is injected, such as the state.
    arguments = tool._filter_injected_args(tool_input) if isinstance(tool_input, dict) else tool_input
    known_by = {"arguments": (gist := values.gist(arguments)), "id": call_id}
    record = partial(adapters.tool_call, tool.name, arguments, call_id=call_id, known_by=known_by)

    is_rehearsal = bool((ctx := adapters.current()) and ctx.is_rehearsal)

    async def work(config: RunnableConfig) -> object:
        run = partial(_run if is_sync else _arun, tool, tool_input, *args, config=config, **kwargs)
        try:
            return {"result": values.dump(await (adapters.in_thread(run) if is_sync else run()))}
        except ValidationError as error:  # It has no subclasses, so a step could not raise it again.
            return {"invalid": [error.title, [[e["type"], list(e["loc"]), e["msg"]] for e in error.errors()]]}

    async def as_step(path: Path) -> Any:
        answers: list[Any] = []
        attempt = partial(_attempt, tool.name, path, config, answers, work)
        while "question" in (outcome := await record(attempt, function=function)):
            answers.append(await interrupts.ask(*values.load(outcome["question"])))
        return outcome

    async def as_passage(path: Path) -> Any:
        async def body() -> object:
            await adapters.step(f"begin {tool.name}", nothing, read_only=True)
            return await interrupts.answering(path, config, work)

        outcome = await adapters.passage(
            tool.name, body, read_only=adapters.is_read_only(function), signals=(GraphBubbleUp,)
        )
        return outcome if is_rehearsal else await record(lambda: outcome)

    async def call(path: Path) -> Any:
        with adapters.section(f"the tool {tool.name}", known_by):
            return await (as_passage if next(reached_from(function), None) else as_step)(path)

    outcome = await here().once((tool.name, call_id, gist), call)
    if "invalid" in outcome:
        title, errors = outcome["invalid"]
        details: Any = [
            {"type": PydanticCustomError(kind, text), "loc": tuple(at), "input": arguments}
            for kind, at, text in errors
        ]
        raise ValidationError.from_exception_data(title, details)
    return values.load(_answering(call_id, outcome["result"]) if is_rehearsal else outcome["result"])


def _answering(call_id: str, data: Any) -> Any:
    """A rehearsal has the result from a call with another id."""
    if isinstance(data, list):
        return [_answering(call_id, each) for each in data]
    if isinstance(data, dict):
        is_reply = data.get("type") == "tool" and "tool_call_id" in data
        return (
            data | {"tool_call_id": call_id}
            if is_reply
            else {k: _answering(call_id, v) for k, v in data.items()}
        )
    return data


async def nothing() -> None:
    """As a step, it holds code with effects back until all that led to it is durable."""


async def _attempt(name: str, path: Path, config: RunnableConfig, answers: list[Any], work: Work) -> Any:
    """Its outcomes are its own, so that another attempt does not get this one's."""
    try:
        with setting(stepping, name), setting(frame, None):
            return await interrupts.one_pass(path, config, answers, work)
    except GraphInterrupt as raised:
        return {"question": values.dump(interrupts.question_in(raised))}


def _run_from_thread(tool: BaseTool, *args: Any, **kwargs: Any) -> Any:
    return adapters.from_thread(partial(arun, tool, *args, **kwargs))


def _is_recorded(tool: BaseTool) -> bool:
    return bool(frame.get()) and not adapters.in_step()


def install() -> None:
    divert(BaseTool, "arun", arun, _is_recorded)
    divert(BaseTool, "run", _run_from_thread, _is_recorded)
    for kind in (StructuredTool, Tool):  # They would wait in one of the event loop's few threads.
        divert(kind, "ainvoke", BaseTool.ainvoke, _is_recorded)
