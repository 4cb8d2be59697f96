"""Reads what the meter has recorded, in any of the three protocols, as plain messages."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from runtree_service.agents.model.inputs import Plain

CALLS = ("tool_use", "function_call", "custom_tool_call")
RESULTS = ("tool_result", "function_call_output", "custom_tool_call_output")
THOUGHTS = ("thinking", "redacted_thinking", "reasoning")
SYSTEM = ("system", "developer")


def request(parts: Iterable[Plain]) -> dict[str, Any]:
    """The fields of a call."""
    tools, items = list[Plain](), list[Plain]()
    for part in parts:
        if "tools" in part and "type" not in part:
            tools += map(_tool, part["tools"])
        else:
            items.append(part)
    said = messages(items)
    head = next((n for n, each in enumerate(said) if each["role"] != "system"), len(said))
    instructions = "\n\n".join(each["content"] for each in said[:head])
    return {"instructions": instructions, "tools": tools, "messages": said[head:]}


def messages(items: Iterable[Plain]) -> list[Plain]:
    """An assistant's items in a row are one message, and each result of a tool is one of its own."""
    said: list[Plain] = []
    for item in items:
        for n, piece in enumerate(_pieces(item)):
            is_same = said and said[-1]["role"] == piece["role"] != "tool"
            if is_same and (n or piece["role"] == "assistant"):
                _join(said[-1], piece)
            else:
                said.append({"content": "", **piece})
    return said


def _pieces(item: Plain) -> Iterator[Plain]:
    if not (role := item.get("role")):
        yield _block(item, "assistant")
        return
    role, content = "system" if role in SYSTEM else str(role), item.get("content")
    if role == "tool":
        yield {"role": role, "content": _text(content), "tool_call_id": str(item.get("tool_call_id", ""))}
        return
    if thinking := item.get("reasoning_content") or item.get("reasoning"):
        yield {"role": role, "thinking": _text(thinking)}
    for block in content if isinstance(content, list) else [{"text": content or item.get("refusal") or ""}]:
        yield _block(block, role)
    for call in item.get("tool_calls") or ():
        yield _block(
            {**(call.get("function") or call["custom"]), "id": call.get("id"), "type": CALLS[0]}, role
        )


def _block(block: Plain, role: str) -> Plain:
    kind, call_id = block.get("type"), block.get("call_id") or block.get("tool_use_id") or block.get("id")
    if kind in CALLS:
        given = block.get("arguments") or block.get("partial_json") or block.get("input") or {}
        arguments = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        call = {"id": str(call_id or ""), "name": str(block.get("name", "")), "arguments": arguments}
        return {"role": "assistant", "tool_calls": [call]}
    if kind in RESULTS:
        content = _text(block.get("content") or block.get("output"))
        return {"role": "tool", "content": content, "tool_call_id": str(call_id or "")}
    if kind in THOUGHTS:
        thinking = _text(block.get("thinking") or block.get("summary") or block.get("content"))
        return {"role": "assistant"} | ({"thinking": thinking} if thinking else {})
    return {"role": role, "content": _text(block)}


def _join(message: Plain, piece: Plain) -> None:
    for key in ("content", "thinking"):
        if piece.get(key):
            message[key] = "\n".join(filter(None, [message.get(key), piece[key]]))
    if "tool_calls" in piece:
        message["tool_calls"] = [*message.get("tool_calls", ()), *piece["tool_calls"]]


def _text(content: Any) -> str:
    """What is not text, such as an image, shows as its kind."""
    if isinstance(content, list):
        return "\n".join(map(_text, content))
    if isinstance(content, dict):
        return _text(content.get("text", content.get("refusal", f"[{content.get('type')}]")))
    return str(content or "")


def _tool(offered: Plain) -> Plain:
    tool = offered.get("function") or offered.get("custom") or offered
    return {
        "name": str(tool.get("name") or offered.get("type")),
        "description": str(tool.get("description") or ""),
        "parameters": tool.get("parameters") or tool.get("input_schema") or {},
    }
