"""Finds what a reply was billed, and whether its cap cut it short."""

import json
import math
import re
from collections.abc import AsyncIterator, Iterator
from typing import Any

from runtree.metered.records import Reply
from runtree.metered.requests import ModelRequest
from runtree.metered.rules import RULES, Json, at, first
from runtree.v1.action_pb2 import Settle
from runtree.v1.run_pb2 import Usage

REPLY, USAGE = RULES["reply"], RULES["usage"]
LINE_END = re.compile(rb"\r\n|\n|\r")
EVENT_END = re.compile(rb"(?>\r\n|\n|\r){2}")
# Once a reply has begun, events without any of these hold only content, and need no parsing.
TELLING = re.compile(REPLY["telling"].encode())
MAX_NAME = 200


def of_status(status: int) -> Settle:
    """For a status other than success. With some, the model may have worked while a gateway gave up."""
    return Settle(usage=None if status in RULES["perhaps_billed"] else Usage())


class Tally:
    """Follows one reply. Its usage counts only once it is `over`: until then it may be a running total."""

    def __init__(self, asked: ModelRequest) -> None:
        self.over = False
        self._reply = Reply() if asked.reserve.parts else None
        self._asked = asked
        self._report: Json = {}
        self._model = self._tier = ""
        self._reasons: dict[str, str] = {}  # Why each choice ended, by its index.
        self._accepted = self._begun = self._failed = self._free = False

    @property
    def is_ending(self) -> bool:
        """From here on, a reader could take the reply for whole."""
        return self.over or len(self._reasons) >= self._asked.choices

    @property
    def has_begun(self) -> bool:
        """The model is writing, so it has read all of its input."""
        return self._begun and not self._failed

    def whole(self, body: bytes) -> None:
        self._note(response := _parse(body))
        self.over = True
        if self._reply:
            self._reply.add(response)

    def keep(self, events: bytes) -> None:
        """For the record, which needs those that can be skipped too."""
        if self._reply:
            for event in each_event(events):
                self._reply.add(_parse(_data(event)))

    def can_skip(self, events: bytes) -> bool:
        return self._begun and not TELLING.search(events)

    def event(self, raw: bytes) -> bool:
        """Returns whether the event holds nothing but usage."""
        if self.over or not (data := _data(raw)):
            return False
        self._note(event := _parse(data))
        kind = event.get("type")
        if event.get("error") or kind in ("error", "response.failed"):
            self._failed = True
            self.over = self._free = self._is_turned_away(event)
        self._accepted |= kind not in ("ping", "keepalive")
        self._begun |= kind not in REPLY["prelude"]
        self.over |= kind in REPLY["last"] or (data == b"[DONE]" and not self._failed)
        return bool(event.get("usage")) and not (event.get("choices") or event.get("error"))

    def end(self) -> None:
        """The stream has ended without breaking. Not every server says [DONE]."""
        self.over |= self.is_ending and not self._failed

    def settle(self) -> Settle:
        """It has no usage if that is not known."""
        usage = self._usage() if self.over else None
        if self._free and not (usage and usage.output_tokens > 1):  # Claude's first event says 1.
            return Settle(usage=Usage())
        settle = Settle(usage=usage, model=self._model, tier=self._tier) if usage else Settle()
        if self._reply and self.over and not self._failed:
            settle.reply = self._reply.as_json()
        return settle

    def is_cut(self, cap: int) -> bool:
        """Some servers use the whole cap and say that they finished, a few bytes of a character later."""
        usage = self._usage()
        counts = (usage.output_tokens, first(self._report, USAGE["output"]) or 0) if usage and cap else ()
        is_full = any(0 <= count - cap <= REPLY["past_cap"] for count in counts)
        return is_full or any(reason.lower() in REPLY["cut_reasons"] for reason in self._reasons.values())

    def _note(self, event: Json) -> None:
        for holder in (*(_object(event.get(name)) for name in REPLY["holders"]), event):
            self._add(_object(holder.get("usage")))
            self._model = _name(first(holder, REPLY["model"])) or self._model
            tiers = (_name(at(holder, path)) for path in REPLY["tier"])
            if named := list(filter(None, tiers)):
                self._tier = next((tier for tier in named if tier not in REPLY["plain_tiers"]), "")
            if reason := _name(first(holder, REPLY["reason"])):
                self._reasons["0"] = reason
        choices = event.get("choices")
        for choice in map(_object, choices if isinstance(choices, list) else ()):
            if reason := _name(choice.get("finish_reason")):
                self._reasons[str(choice.get("index") or 0)] = reason

    def _add(self, report: Json) -> None:
        """Each figure is a total so far. Only a chat's report that leaves out the input is an addition."""
        if self._report.get("prompt_tokens") and not report.get("prompt_tokens"):
            counts = (each.get("completion_tokens") for each in (self._report, report))
            report = {"completion_tokens": sum(count for count in counts if isinstance(count, int))}
        self._report |= {name: value for name, value in report.items() if value is not None}

    def _is_turned_away(self, event: Json) -> bool:
        """Whether an error stands in place of the model's work."""
        error = _object(event.get("error") or at(event, "response.error") or event)
        if self._begun or error.get("code") in RULES["perhaps_billed"]:
            return False
        words = f"{error.get('type')} {error.get('code')}"
        return not self._accepted or bool(re.search(REPLY["turned_away"], words))

    def _usage(self) -> Usage | None:
        read, written, total, cached, cache_write, reasoning = (
            first(self._report, USAGE[name])
            for name in ("input", "output", "total", "cached", "cache_write", "reasoning")
        )
        figures = [
            read,
            total if written is None else written,
            *(n or 0 for n in (total, cached, cache_write, reasoning)),
        ]
        if not all(isinstance(n, int) and 0 <= n <= USAGE["most"] for n in figures):
            return None
        usage = Usage(cached_tokens=cached, cache_write_tokens=cache_write, reasoning_tokens=reasoning)
        in_cache = usage.cached_tokens + usage.cache_write_tokens
        usage.input_tokens = read + in_cache * self._asked.endpoint.get("counts_cache_apart", False)
        # Gemini and Grok bill reasoning as output, but count it only in the total.
        usage.output_tokens = max(written or 0, (total or 0) - usage.input_tokens)
        usage.reasoning_tokens = max(usage.reasoning_tokens, usage.output_tokens - (written or 0))
        usage.cost_micros = math.ceil(sum(self._costs()) - 1e-6)  # Less a float's noise.
        # A gateway that does not know reports zeros.
        return usage if max(in_cache, 1) <= usage.input_tokens <= USAGE["most"] else None

    def _costs(self) -> Iterator[float]:
        for rule in USAGE["costs"]:
            amount, applies = at(self._report, rule["path"]), "if" not in rule or self._report.get(rule["if"])
            if (
                applies
                and isinstance(amount, int | float)
                and 0 < amount < USAGE["most"] / 4 / rule["micros"]
            ):
                yield amount * rule["micros"]


async def whole_events(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """The same bytes, in pieces that end where an event does."""
    buffer = bytearray()
    async for chunk in chunks:
        if not buffer and chunk.endswith(b"\n\n"):
            yield chunk
            continue
        searched = max(len(buffer) - 3, 0)
        buffer += chunk
        if end := max((found.end() for found in EVENT_END.finditer(buffer, searched)), default=0):
            yield bytes(buffer[:end])
            del buffer[:end]
    if buffer:
        yield bytes(buffer)


def each_event(events: bytes) -> Iterator[bytes]:
    start = 0
    for found in EVENT_END.finditer(events):
        yield events[start : (start := found.end())]
    if start < len(events):
        yield events[start:]


def _data(event: bytes) -> bytes:
    return b"\n".join(line[5:] for line in LINE_END.split(event) if line.startswith(b"data:")).strip()


def _parse(data: bytes) -> Json:
    try:
        return _object(json.loads(data))
    except (RecursionError, ValueError):
        return {}


def _object(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def _name(value: Any) -> str:
    return value if isinstance(value, str) and value.isprintable() and len(value) <= MAX_NAME else ""
