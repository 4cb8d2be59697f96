"""Cuts a transcript down for a closing turn that cannot pay for all of it."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic_ai import messages as m

from runtree.v1.kept_pb2 import Excerpts
from runtree_service.agents.model import attachments, images
from runtree_service.agents.model.replies import fair_share

MIN_CHARS, MARK_CHARS = 200, 40
# Where a child's answer begins, so that each child keeps some of its own.
NEXT_CHILD = re.compile(r'(?=\n\n\[agent=|, \{"run_id": )')
NO_IMAGES = "\n[its images are left out]"


def of(messages: Sequence[m.ModelMessage], how: Excerpts, prompt: m.ModelMessage) -> list[m.ModelMessage]:
    """The run's `prompt` stays whole. Images and files go last."""
    task = [_text_of(part) for part in prompt.parts]
    replies = [at for at, message in enumerate(messages) if isinstance(message, m.ModelResponse)]
    start = replies[-1] if (how.only_new or how.only_ends) and replies else 0
    rest: Sequence[Any] = messages[start:]
    if how.chars <= MIN_CHARS and replies:  # Without a reply, it has yet to read its files.
        rest = attachments.only_listed(images.without(rest, NO_IMAGES))
    cut = (replace(each, parts=[_part(part, how.chars, task) for part in each.parts]) for each in rest)
    return [*([prompt] if how.only_ends and start else messages[:start]), *cut]


def longest(messages: Sequence[m.ModelMessage]) -> int:
    return max(len(_text_of(part)) for message in messages for part in message.parts)


def _text_of(part: Any) -> str:
    """Instructions have none, and nor has thinking, which may be signed."""
    if isinstance(part, m.ToolCallPart):
        return part.args_as_json_str()
    if isinstance(part, m.ToolReturnPart):
        return str(part.content_items()[0])
    return str(part.content) if isinstance(part, m.TextPart | m.UserPromptPart) else ""


def _part(part: Any, chars: int, task: list[str]) -> Any:
    if len(text := _text_of(part)) <= chars + MARK_CHARS or text in task:
        return part
    pieces = NEXT_CHILD.split(text)
    each = fair_share([*map(len, pieces)], chars, overhead=0)
    text = "".join(_excerpt(piece, each) for piece in pieces) if each >= MIN_CHARS else _excerpt(text, chars)
    if isinstance(part, m.ToolCallPart):
        return replace(part, args=json.dumps({"excerpt": text}, ensure_ascii=False))
    return replace(part, content=[text, *part.content[1:]] if isinstance(part.content, list) else text)


def _excerpt(text: str, chars: int) -> str:
    if len(text) <= chars + MARK_CHARS:
        return text
    half = chars // 2
    return f"{text[:half]}[... {len(text) - 2 * half:,} characters left out ...]{text[-half:]}"
