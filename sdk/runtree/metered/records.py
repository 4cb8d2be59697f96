"""What is recorded of a step's request and its reply: the protocol's own messages, with only known keys.

So no file's bytes and no credentials get through. The server makes sense of them when they are read.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from runtree.metered.rules import RULES, Json

WORDS, NAMES, DATA, NESTED = (
    frozenset(RULES["record"][kind]) for kind in ("words", "names", "data", "nested")
)
WHOLE = WORDS | NAMES | DATA
# What a server may send in place of what its protocol says.
MALFORMED = (AttributeError, LookupError, RecursionError, TypeError)


def parts_of(body: Json) -> Iterator[str]:
    if tools := body.get("tools"):
        yield _json({"tools": _kept(tools)})
    if instructions := body.get("system") or body.get("instructions"):
        yield _json({"role": "system", "content": _kept(instructions)})
    items = body.get("messages") or body.get("input") or []
    for item in items if isinstance(items, list) else [{"role": "user", "content": items}]:
        yield _json(_kept(item))


class Reply:
    """Put together from a stream's events, or taken from a whole response."""

    def __init__(self) -> None:
        self._message: Json = {}
        self._items: list[Any] = []  # Those of the Responses API.

    def add(self, event: Json) -> None:
        with suppress(*MALFORMED):
            if (kind := event.get("type")) == "response.output_item.done":
                self._items.append(_kept(event["item"]))
            elif kind in ("content_block_start", "content_block_delta"):
                block = event.get("content_block") or event["delta"]
                _merge(self._message, {"content": [block | {"index": event["index"]}]})
            elif kind == "message":
                _merge(self._message, event)
            elif output := (event.get("response") or event).get("output"):
                self._items = _kept(output)
            elif not (choice := event["choices"][0]).get("index"):
                _merge(self._message, choice.get("delta") or choice["message"])

    def as_json(self) -> str:
        """An array of messages or items."""
        return _json(self._items or [_joined(self._message) | {"role": "assistant"}])


class _Text(list[str]):
    """In pieces."""


class _Items(dict[object, Json]):
    """By their index."""


def _merge(into: Json, delta: Json) -> None:
    for key, value in delta.items():
        if isinstance(value, str) and (key in WORDS or key in NESTED):
            into.setdefault(key, _Text()).append(value)
        elif key in NESTED and isinstance(value, list):
            items = into.setdefault(key, _Items())
            for item in value:
                _merge(items.setdefault(item.get("index", len(items)), {}), item)
        elif key in NESTED and isinstance(value, dict):
            _merge(into.setdefault(key, {}), value)
        elif key in WHOLE and not into.get(key):
            into[key] = value


def _joined(value: Any) -> Any:
    if isinstance(value, _Text):
        return "".join(value)
    if isinstance(value, _Items):
        return [_joined(item) for item in value.values()]
    return {key: _joined(item) for key, item in value.items()} if isinstance(value, dict) else value


def _kept(value: Any) -> Any:
    if isinstance(value, list):
        return [_kept(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {k: _kept(v) if k in NESTED else v for k, v in value.items() if k in NESTED or k in WHOLE}


_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def _json(value: object) -> str:
    return _encode(value).encode(errors="backslashreplace").decode()
