"""A framework's approvals and interrupts, as questions."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from runtree.adapters.calls import arguments_as_json
from runtree.agents.talk import refusal_in_words
from runtree.replay.calls import QUESTION
from runtree.running.invoke import running
from runtree.v1.action_pb2 import Action, Ask
from runtree.v1.talk_pb2 import VERDICT_APPROVED
from runtree.values import from_payload


@dataclass(frozen=True)
class Approval:
    """What a person said to a tool call. `arguments` are those to run it with, which may be `edited`."""

    approved: bool
    arguments: dict[str, Any]
    edited: bool = False
    message: str = ""  # For the model: why the call was not made, or else the person's comment.
    user: str = ""


async def approve(
    tool: str, arguments: Mapping[str, Any], schema: Mapping[str, Any] | None = None
) -> Approval:
    """Asks whether a tool may be called. It shows `schema`'s defaults, and an edit has to match that."""
    shown = dict(arguments)
    for name, rule in (schema or {}).get("properties", {}).items():
        if isinstance(rule, Mapping) and "default" in rule:
            shown.setdefault(name, rule["default"])
    ask = Ask(tool=tool, tool_arguments=arguments_as_json(shown))
    if schema:
        ask.schema_payload.json = arguments_as_json(dict(schema))
    answer = (await running.get().ctx._call(QUESTION, Action(ask=ask))).answer
    if answer.verdict != VERDICT_APPROVED:
        message = f"The call was not made: {refusal_in_words(answer)}"
        return Approval(False, dict(arguments), message=message, user=answer.user)
    given = from_payload(answer.value_payload) if answer.HasField("value_payload") else shown
    edited = given != shown
    return Approval(True, given if edited else dict(arguments), edited, answer.comment, answer.user)


async def interrupt(value: object, schema: Mapping[str, Any] | None = None) -> Any:
    """Asks with whatever the framework's code gave, and returns the answer. A refusal raises `Declined`."""
    is_words = isinstance(value, str) and value.strip()
    text = str(value) if is_words else json.dumps(value, ensure_ascii=False, default=str)
    return await running.get().ctx.ask(text, schema)
