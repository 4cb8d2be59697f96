"""Carries a graph's `messages` to a conversation's next turn."""

import json
from collections.abc import Callable
from typing import Any, Literal

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage

from runtree import adapters
from runtree.langgraph import models, values
from runtree.langgraph.frames import NotDurable

ROLES: dict[str, Literal["assistant", "tool"]] = {
    "ai": "assistant",
    "AIMessageChunk": "assistant",
    "tool": "tool",
}


class Dialect:
    def __init__(self, find_model: Callable[[], BaseChatModel | None]) -> None:
        self._find_model = find_model

    def role(self, message: Any) -> Literal["user", "assistant", "tool"]:
        return ROLES.get(message["value"]["type"], "user")

    def text(self, message: Any) -> str:
        loaded = values.load(message)
        calls = (f"{call['name']}({json.dumps(call['args'])})" for call in getattr(loaded, "tool_calls", ()))
        return " ".join([loaded.text, *calls])

    def say(self, role: Literal["user", "assistant"], text: str) -> Any:
        return _without_id((HumanMessage if role == "user" else AIMessage)(text))

    def close(self, messages: list[Any], note: str) -> list[Any]:
        closed: list[Any] = []
        waiting: list[str] = []
        for message in [*messages, None]:
            fields = message["value"] if message else {}
            if "tool_call_id" in fields:
                waiting = [each for each in waiting if each != fields["tool_call_id"]]
            else:
                closed += [_without_id(ToolMessage(note, tool_call_id=each)) for each in waiting]
                waiting = [call["id"] for call in fields.get("tool_calls", ())]
            closed.append(message)
        return closed[:-1]

    async def complete(self, instructions: str, text: str) -> str:
        if not (model := self._find_model()):
            raise NotDurable(
                "this conversation needs a summary: give a model as durable(graph, summarizer=...)"
            )
        result = await models.request(model, [SystemMessage(instructions), HumanMessage(text)])
        return str(result.generations[0][0].text)


class Keeper:
    """Saves what one run of a graph does to its messages. System messages are each turn's own."""

    def __init__(self, memory: adapters.Memory) -> None:
        self._memory = memory
        self._earlier: list[BaseMessage] = values.load(memory.earlier)

    def begin(self, given: list[BaseMessage]) -> list[BaseMessage]:
        start = next((n for n, each in enumerate(given) if each.type != "system"), len(given))
        for number, message in enumerate(self._earlier):
            message.id = message.id or f"earlier-{len(self._earlier)}-{number}"
        return [*given[:start], *self._earlier, *given[start:]]

    def save(self, messages: list[BaseMessage]) -> None:
        said = [each for each in messages if each.type != "system"]
        if said[: len(self._earlier)] == self._earlier:
            self._memory.save(values.dump(said[len(self._earlier) :]))
        else:
            self._earlier = said
            self._memory.replace(values.dump(said))


def _without_id(message: BaseMessage) -> Any:
    """A random one would differ on replay, so it gets one from its place, when a turn begins."""
    data = values.dump(message)
    data["value"]["id"] = None
    return data
