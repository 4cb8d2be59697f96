"""`interrupt()` is a question. As in LangGraph, the code around it then runs again, and gets the answer."""

import dataclasses
import itertools
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.errors import GraphInterrupt

from runtree import adapters
from runtree.langgraph.frames import Frame, NotDurable, Path, frame, here, setting

# LangGraph has no public names for these entries of a task's config.
SCRATCHPAD, CALL, READ = "__pregel_scratchpad", "__pregel_call", "__pregel_read"


async def one_pass(
    path: Path, config: RunnableConfig, answers: list[Any], work: Callable[[RunnableConfig], Awaitable[Any]]
) -> Any:
    """Runs `work` with a config in which each `interrupt()` finds the next of the answers."""
    entries = {**config["configurable"], CALL: _refuse_task}
    entries[SCRATCHPAD] = dataclasses.replace(
        entries[SCRATCHPAD], resume=list(answers), interrupt_counter=itertools.count().__next__
    )
    config = {**config, "configurable": entries}
    with setting(frame, Frame(path, here().outcomes)), setting(var_child_runnable_config, config):
        return await work(config)


async def answering(
    path: Path, config: RunnableConfig, work: Callable[[RunnableConfig], Awaitable[Any]]
) -> Any:
    answers: list[Any] = []
    while True:
        try:
            return await one_pass(path, config, answers, work)
        except GraphInterrupt as raised:
            question = question_in(raised)
        with adapters.section("an interrupt", {}):  # Or a later pass would get an earlier one's answer.
            answers.append(await ask(*question))
        adapters.from_the_top()


def question_in(raised: GraphInterrupt) -> list[Any]:
    [first, *_] = raised.args[0]
    return [first.value, first.response_schema]


async def ask(value: Any, schema: Any) -> Any:
    """The first two shapes are those of LangChain's HumanInTheLoopMiddleware."""
    match value:
        case {"action_requests": [*actions], "review_configs": [*reviews]}:
            pairs = zip(actions, reviews, strict=True)
            return {"decisions": [await _decide(each, review["allowed_decisions"]) for each, review in pairs]}
        case {"type": "tool_approval", "name": _, "args": _}:
            return await _decide(value, [])
    return await adapters.interrupt(value, schema)


async def _decide(action: dict[str, Any], allowed: list[str]) -> dict[str, Any]:
    if allowed == ["respond"]:  # The person stands in for the tool.
        return {"type": "respond", "message": await adapters.interrupt({action["name"]: action["args"]})}
    schema = {"const": action["args"]} if allowed and "edit" not in allowed else None
    said = await adapters.approve(action["name"], action["args"], schema)
    if not said.approved:
        return {"type": "reject", "message": said.message}
    if said.edited or (allowed and "approve" not in allowed):
        return {"type": "edit", "edited_action": {"name": action["name"], "args": said.arguments}}
    return {"type": "approve"}


def _refuse_task(*args: object, **kwargs: object) -> NoReturn:
    raise NotDurable("LangGraph's @task cannot be recorded: make it a node or a tool")
