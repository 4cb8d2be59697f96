"""Puts a transcript in a shape that every provider and chat template takes.

What it does to a message depends only on those before it, so a provider's cache stays warm.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from pydantic_ai import messages as m

from runtree.runs import SUMMARY_HEADING
from runtree_service.agents.model.history import said

EMPTY = "[empty]"
# What stands between two messages of one side. None may suggest that anything was done.
NO_REPLY, AFTER_SUMMARY, GO_ON = "[no reply yet]", "Understood.", "Go on."
NOT_IN_A_NAME, MAX_NAME = re.compile(r"[^a-zA-Z0-9_-]"), 64


def tidied(messages: Sequence[m.ModelMessage]) -> list[m.ModelMessage]:
    """The two sides take turns, nothing is blank, and each tool call is well formed."""
    sent: list[m.ModelMessage] = []
    for message in messages:
        if isinstance(message, m.ModelResponse):
            if not (message.tool_calls or (message.text or "").strip()):
                continue
            if sent and isinstance(sent[-1], m.ModelResponse):
                sent.append(said(GO_ON))
            sent.append(replace(message, parts=[_written(p) for p in message.parts if not _is_blank(p)]))
        else:
            if sent and isinstance(sent[-1], m.ModelRequest):  # Mistral also wants one after a tool's result.
                is_summary = _is_summary(sent[-1]) or _is_summary(message)
                sent.append(m.ModelResponse([m.TextPart(AFTER_SUMMARY if is_summary else NO_REPLY)]))
            sent.append(replace(message, parts=[*map(_told, message.parts)]))
    return sent


def _is_summary(request: m.ModelRequest) -> bool:
    return any(
        isinstance(p, m.UserPromptPart) and str(p.content).startswith(SUMMARY_HEADING) for p in request.parts
    )


def _is_blank(part: m.ModelResponsePart) -> bool:
    return isinstance(part, m.TextPart) and not part.content.strip()


def _written(part: m.ModelResponsePart) -> m.ModelResponsePart:
    """Providers refuse to be sent a malformed call, even one that their own model made."""
    if not isinstance(part, m.ToolCallPart):
        return part
    arguments: Any = part.args
    if isinstance(arguments, str) and not _is_object(arguments):
        arguments = json.dumps({"malformed": arguments} if arguments.strip() else {}, ensure_ascii=False)
    return replace(cast("m.ToolCallPart[Any]", part), tool_name=_name(part.tool_name), args=arguments)


def _told(part: m.ModelRequestPart) -> m.ModelRequestPart:
    if isinstance(part, m.UserPromptPart) and isinstance(part.content, str):
        return replace(part, content=_filled(part.content))
    if isinstance(part, m.ToolReturnPart):
        text, *images = part.content_items()
        content = [_filled(str(text)), *images] if images else _filled(str(text))
        result = cast("m.ToolReturnPart[Any, Any]", part)
        return replace(result, tool_name=_name(part.tool_name), content=content)
    return part


def _filled(text: str) -> str:
    return text if text.strip() else EMPTY


def _name(name: str) -> str:
    return NOT_IN_A_NAME.sub("_", name)[:MAX_NAME] or "_"


def _is_object(text: str) -> bool:
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()  # Python reads more than JSON has.
    except (ValueError, RecursionError):
        return False
    return isinstance(value, dict)
