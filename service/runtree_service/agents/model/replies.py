"""Children's answers, written for a parent model and cut to fit its context window."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from google.protobuf.json_format import MessageToDict

from runtree.agents.results import STATUSES
from runtree.v1.event_pb2 import Image
from runtree.v1.run_pb2 import RUN_STATUS_COMPLETED, RunResult
from runtree.values import from_payload
from runtree_service.agents.model import at_hand
from runtree_service.domain import views
from runtree_service.domain.tree.run import Run

# A header with the note that marks a cut, in bytes.
TEXT_OVERHEAD, OBJECT_OVERHEAD = 260, 640
MIN_ROOM = 256
TOOLS_CHARS = 200  # For the tools in a header.


@dataclass(frozen=True)
class ReplyLimits:
    """In bytes: for one reply, and for all of them together."""

    each: int
    total: int


@dataclass
class ToolResult:
    """What a model is told in answer to a tool call."""

    content: str
    shown: list[str] = field(default_factory=list)  # The children whose answers it gives.
    images: list[Image] = field(default_factory=list)
    workspace_id: str = ""  # This and the rest are from a tool of the sandbox.
    changed_paths: list[str] = field(default_factory=list)
    is_error: bool = False


def tell(
    entries: Sequence[Run | str], room: ReplyLimits, as_object: bool = False, offset: int = 0
) -> ToolResult:
    """Each entry is a child, or why its position was refused."""
    at_hand.require(entry.result for entry in entries if isinstance(entry, Run) and entry.result)
    overhead = OBJECT_OVERHEAD if as_object else TEXT_OVERHEAD
    texts = [_body(entry, as_object, offset) for entry in entries]
    count = len(entries)
    listed = [] if as_object else [_tools(e.result) for e in entries if isinstance(e, Run) and e.result]
    room = ReplyLimits(room.each, max(room.total - sum(map(len, listed)), room.total // 2))
    if sum(_bytes(text) + overhead // 3 for text in texts) > room.total:
        count = min(count, max(1, room.total // (2 * overhead)))
    limit = min(room.each, fair_share([_bytes(text) for text in texts[:count]], room.total, overhead))
    write = _as_object if as_object else _as_text
    blocks = [write(entry, limit, offset) for entry in entries[:count]]
    if count < len(entries):
        rest = f"{len(entries) - count} more did not fit: call poll_agents for them."
        blocks.append(json.dumps({"note": rest}) if as_object else f"[{rest}]")
    shown = [entry.id for entry in entries[:count] if isinstance(entry, Run) and entry.ended]
    return ToolResult(f"[{', '.join(blocks)}]" if as_object else "\n\n".join(blocks), shown)


def cut(text: str, limit: int) -> str:
    return text.encode()[:limit].decode(errors="ignore")


def _bytes(text: str) -> int:
    return len(text.encode())


def fair_share(sizes: list[int], total: int, overhead: int) -> int:
    """The largest limit under which all fit: short replies leave their room to long ones."""
    if sum(sizes) + len(sizes) * overhead // 3 <= total:
        return max(sizes, default=0)
    total -= len(sizes) * overhead
    for done, size in enumerate(sorted(sizes)):
        if size * (len(sizes) - done) > total:
            return max(total // (len(sizes) - done), 64)
        total -= size
    return max(sizes)


def _body(entry: Run | str, as_object: bool, offset: int) -> str:
    if isinstance(entry, str) or entry.result is None:
        return entry if isinstance(entry, str) else ""
    result = at_hand.whole(entry.result)
    if not as_object:
        return views.reply(result)[offset:]
    data = views.reply(result)[offset:] if offset else _fields(result)
    return json.dumps(data, ensure_ascii=False)


def _page(result: RunResult, limit: int, offset: int) -> tuple[str, str]:
    whole = views.reply(at_hand.whole(result))
    page = cut(whole[offset:], limit)
    end = offset + len(page)
    if end >= len(whole):
        return page, ""
    how = json.dumps({"run_ids": [result.run_id], "offset": end})
    return page, f"cut at character {end} of {len(whole)}: read on with poll_agents {how}"


def _as_text(entry: Run | str, limit: int, offset: int) -> str:
    if isinstance(entry, str):
        return f"[refused] {cut(entry, limit)}"
    header = f"[agent={entry.terms.spec.agent} run={entry.id} status={STATUSES[entry.status]}"
    if entry.result is None:
        return header + "]"
    if entry.result.stop_reason != "finished":
        header += f" stop_reason={entry.result.stop_reason}"
    if entry.status != RUN_STATUS_COMPLETED:
        header += " partial"
    page, note = _page(entry.result, limit, offset)
    return f"{header}{_tools(entry.result)}]\n{page}" + (f"\n[{note}]" if note else "")


def _tools(result: RunResult) -> str:
    """The most used first. A child's model may have made a name up, so it cannot end the header."""
    counts = sorted(result.tools_called.items(), key=lambda each: (-each[1], each[0]))
    listed = ",".join(f"{re.sub(r'[^a-zA-Z0-9_.-]', '_', name)}:{count}" for name, count in counts)
    if len(listed) > TOOLS_CHARS:
        listed = listed[:TOOLS_CHARS].rpartition(",")[0] + ",..."
    return listed and f" tools={listed}"


def _as_object(entry: Run | str, limit: int, offset: int) -> str:
    if isinstance(entry, str):
        return json.dumps({"status": "refused", "error": cut(entry, limit)})
    if entry.result is None:
        return json.dumps(
            {"run_id": entry.id, "agent": entry.terms.spec.agent, "status": STATUSES[entry.status]}
        )
    if not offset and _bytes(whole := _body(entry, True, 0)) <= limit:
        return whole
    page, note = _page(entry.result, limit, offset)
    if (escaped := _bytes(json.dumps(page, ensure_ascii=False))) > limit:
        page, note = _page(entry.result, limit * _bytes(page) // escaped, offset)
    fields = {
        name: value
        for name, value in _fields(at_hand.whole(entry.result)).items()
        if name not in ("structured", "state")
    }
    note = note or "structured is written out in final_text, and state is left out"
    return json.dumps(fields | {"final_text": page, "cut": note}, ensure_ascii=False)


def _fields(result: RunResult) -> dict[str, Any]:
    usages = {
        name: {field.name: value for field, value in getattr(result, name).ListFields()}
        for name in ("usage", "total_usage")
    }
    return {
        "run_id": result.run_id,
        "agent": result.agent,
        "status": STATUSES[result.status],
        "stop_reason": result.stop_reason,
        "unread_messages": result.unread_messages,
        "final_text": result.final_text,
        "structured": from_payload(result.structured_payload),
        "state": from_payload(result.state_payload) or {},
        "error": {name: text for name, text in MessageToDict(result.error).items() if name != "traceback"}
        or None,
        "tool_calls": result.tool_calls,
        "tools_called": dict(sorted(result.tools_called.items())),
        "wall_ms": result.wall_ms,
        **usages,
    }
