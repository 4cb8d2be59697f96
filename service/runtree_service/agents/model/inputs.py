"""What a model is sent, in a form that is the same for every provider."""

import json
from collections.abc import Sequence
from copy import copy
from hashlib import blake2b
from typing import Any

from pydantic_ai import messages as m
from pydantic_ai.tools import ToolDefinition

from runtree.v1.event_pb2 import ModelInput, ModelSetup
from runtree_service.agents.model import budget_notes, excerpts, history, images, tidy
from runtree_service.domain.tree.run import Run

Plain = dict[str, Any]

UNCUT = 2**40


def messages(run: Run, earlier_turns: Sequence[m.ModelMessage], origin: ModelInput) -> list[m.ModelMessage]:
    """Those of a call that is no summary, for making it and for recalling it."""
    size = origin.reply_bytes or UNCUT
    shown = history.own(run, size) if origin.trial else history.of(run, earlier_turns, size)
    if origin.without_images:
        shown = images.without(shown, images.UNSEEN)
    if origin.HasField("excerpts"):
        shown = excerpts.of(shown, origin.excerpts, history.prompt(run))
    return budget_notes.added(tidy.tidied(shown), origin.budget_note) if origin.tidied else shown


def to_record(
    messages: Sequence[m.ModelMessage], tools: Sequence[ToolDefinition], origin: ModelInput
) -> ModelInput:
    parts = (part for message in messages for part in message.parts)
    instructions = "".join(part.content for part in parts if isinstance(part, m.SystemPromptPart))
    offered = json.dumps(
        [
            {"name": t.name, "description": t.description, "parameters": t.parameters_json_schema}
            for t in tools
        ]
    )
    record = ModelInput(
        setup=ModelSetup(instructions=instructions, tools=offered),
        setup_digest=digest([instructions, offered]),
        messages_digest=digest(plain(messages)),
    )
    record.MergeFrom(origin)
    return record


def origin_of(record: ModelInput) -> ModelInput:
    origin = copy(record)
    for added in ("setup", "setup_digest", "messages_digest"):
        origin.ClearField(added)
    return origin


def digest(data: object) -> str:
    return blake2b(json.dumps(data).encode(), digest_size=12).hexdigest()


def plain(messages: Sequence[m.ModelMessage]) -> list[Plain]:
    """All but the instructions."""
    said: list[Plain] = []
    for message in messages:
        if isinstance(message, m.ModelResponse):
            said.append(_reply(message))
        for part in message.parts:
            if isinstance(part, m.UserPromptPart):
                said.append({"role": "user", "content": part.content})
            elif isinstance(part, m.ToolReturnPart):
                said.append({"role": "tool", "content": _in_words(part), "tool_call_id": part.tool_call_id})
    return said


def _in_words(result: m.ToolReturnPart) -> str:
    items = result.content if isinstance(result.content, list) else [result.content]
    return "\n".join(
        f"[{item.media_type}, {len(item.data):,} bytes]" if isinstance(item, m.BinaryContent) else str(item)
        for item in items
    )


def _reply(response: m.ModelResponse) -> Plain:
    calls = [
        {"id": c.tool_call_id, "name": c.tool_name, "arguments": c.args_as_json_str()}
        for c in response.tool_calls
    ]
    extras = {"thinking": response.thinking, "tool_calls": calls}
    return {"role": "assistant", "content": response.text or ""} | {k: v for k, v in extras.items() if v}
