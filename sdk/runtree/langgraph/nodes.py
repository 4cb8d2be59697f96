"""Each node, and each conditional edge, is a passage: once it has finished, its result stands for it."""

import dataclasses
from collections.abc import Collection, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from uuid import uuid4

from langchain_core.messages import convert_to_messages
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.runnables.config import run_in_executor
from langgraph.errors import GraphBubbleUp, ParentCommand
from langgraph.pregel import Pregel
from langgraph.types import Command, Overwrite, RetryPolicy

from runtree import adapters
from runtree.langgraph import interrupts, tools, values
from runtree.langgraph.conversation import Keeper
from runtree.langgraph.frames import Path, here
from runtree.langgraph.retries import retrying


@dataclass
class Progress:
    """One run of a graph.

    Each result has a random mark, and a node is known by the marks of the rounds before its own. So a retry
    never reuses a result that followed from one which has changed.
    """

    keeper: Keeper | None = None
    round: int | None = None
    marks: int = 0
    marks_before: int = 0
    config: RunnableConfig = field(default_factory=RunnableConfig)

    def enter(self, config: RunnableConfig) -> None:
        if (number := config["metadata"]["langgraph_step"]) != self.round:
            self.round, self.marks_before, self.config = number, self.marks, config
            self.save()

    def save(self) -> None:
        if self.keeper and self.config:
            self.keeper.save(self.config["configurable"][interrupts.READ]("messages", False) or [])


progress: ContextVar[Progress] = ContextVar("langgraph_progress")


class Recorded(Runnable[Any, Any]):
    """`message_keys` are the keys of the state that `add_messages` reduces."""

    def __init__(
        self,
        name: str,
        inner: Runnable[Any, Any],
        message_keys: Collection[str],
        policies: Sequence[RetryPolicy],
        waits: bool,
    ) -> None:
        self._policies = policies
        self.name, self._label, self._inner, self._message_keys = name, name, inner, message_keys
        self._waits = waits and not (isinstance(inner, Pregel) or is_the_frameworks(inner))
        function = getattr(inner, "func", None) or getattr(inner, "afunc", None)
        self._read_only = not self._waits or adapters.is_read_only(function)
        self._is_sync = getattr(getattr(inner, "afunc", None), "func", None) is run_in_executor

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return adapters.from_thread(partial(self.ainvoke, input, config))

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        assert config
        run = progress.get()
        run.enter(config)
        known_by = {"place": str(config["metadata"]["langgraph_path"]), "after": f"{run.marks_before:x}"}

        async def body(path: Path, config: RunnableConfig) -> object:
            if self._waits:
                await adapters.step(f"begin {self._label}", tools.nothing, read_only=True)
            result = await interrupts.answering(path, config, partial(self._work, input))
            return [uuid4().hex[:12], values.dump(with_messages(result, self._message_keys))]

        async def record(path: Path) -> Any:
            whole = partial(retrying, self._policies, body) if self._policies else body
            with adapters.section(self._label, known_by):
                return await adapters.passage(
                    self._label,
                    partial(whole, path, config),
                    read_only=self._read_only,
                    signals=(GraphBubbleUp,),
                )

        mark, result = await here().once((self._label, *known_by.values()), record)
        run.marks ^= int(mark, 16)
        return values.load(result)

    async def _work(self, input: Any, config: RunnableConfig) -> Any:
        try:
            if self._is_sync:
                return await adapters.in_thread(partial(self._inner.invoke, input, config))
            return await self._inner.ainvoke(input, config)
        except ParentCommand as raised:  # It names this node by an id that replay would not give it.
            if (command := raised.args[0]).graph != config["configurable"]["checkpoint_ns"]:
                raise
            return dataclasses.replace(command, graph=None)


def is_the_frameworks(runnable: object) -> bool:
    """Such as `ToolNode`. It has no effects but through models and tools."""
    function = getattr(runnable, "func", None) or getattr(runnable, "afunc", None)
    return (getattr(function, "__module__", None) or "").startswith(
        ("langchain.agents.", "langgraph.prebuilt.")
    )


def with_messages(update: Any, keys: Collection[str]) -> Any:
    """Makes messages of the text, pairs and dicts that stand for them, so that they can be given ids."""
    if isinstance(update, Command):
        return dataclasses.replace(update, update=with_messages(update.update, keys))
    if isinstance(update, list):
        return [with_messages(each, keys) if isinstance(each, Command) else each for each in update]
    if not isinstance(update, dict):
        return update
    return update | {key: _messages(update[key]) for key in keys if update.get(key) is not None}


def _messages(given: Any) -> Any:
    if isinstance(given, Overwrite):
        return Overwrite(_messages(given.value))
    return convert_to_messages(given if isinstance(given, list) else [given])
