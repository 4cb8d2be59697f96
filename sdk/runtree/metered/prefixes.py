"""The beginnings of a request that a provider could cache, and how to mark the end of one."""

import re
from collections.abc import Iterator
from hashlib import sha256
from itertools import islice
from typing import Any, NamedTuple

import httpx2

from runtree.metered.bounds import compact
from runtree.metered.rules import RULES, Json, at

CACHING = RULES["caching"]
LONGER_LIFE = re.compile(CACHING["longer_life"].encode())

Path = tuple[str | int, ...]


class Prefix(NamedTuple):
    """All of a request up to the end of one block."""

    digest: bytes
    size: int  # In bytes.
    to_mark: Path  # The block that needs a mark. Empty if the provider caches the prefix as it is.


class Prefixes:
    """`found` has the long ones, from the shortest on. With no rule for marks, the provider needs none."""

    def __init__(self, request: httpx2.Request, body: Json, endpoint: str, model: str, is_signed: bool):
        rules = (each for each in CACHING["marks"] if each["endpoint"] == endpoint)
        self._rule: Json = next((each for each in rules if re.search(each["model"], model)), {})
        self.found: list[Prefix] = []
        least = next(each["bytes"] for each in CACHING["least"] if re.search(each["model"], model))
        if len(request.content) >= least and endpoint in CACHING["endpoints"]:
            keys = [request.headers.get(name) for name in CACHING["headers"]]
            setting = [str(request.url), model, keys, [body.get(name) for name in CACHING["fields"]]]
            may_mark = bool(self._rule) and not is_signed and self._has_room(request.content, body)
            self.found = [each for each in self._find(body, setting, may_mark) if each.size >= least]

    def marked(self, value: Any, path: Path) -> Any:
        """A copy of a body, with a mark on that block. A string is short for one block of text."""
        if path:
            copy = value.copy()
            copy[path[0]] = self.marked(value[path[0]], path[1:])
            return copy
        mark = {self._rule["name"]: self._rule["value"]}
        return [self._as_block(value) | mark] if isinstance(value, str) else value | mark

    def _has_room(self, content: bytes, body: Json) -> bool:
        """A mark may not come before one with a longer life."""
        return (
            content.count(f'"{self._rule["name"]}"'.encode()) < self._rule["most"]
            and not LONGER_LIFE.search(content)
            and not any(at(body, path) == value for path, value in CACHING["own_marks_only"].items())
        )

    def _find(self, body: Json, setting: object, may_mark: bool) -> Iterator[Prefix]:
        name, digest, size = self._rule.get("name", ""), sha256(compact(setting)), 0
        blocks = list(islice(_blocks(body), CACHING["blocks"] + 1))
        for number, (path, head, given) in enumerate(blocks[: CACHING["blocks"]], 1):
            block = self._as_block(given)
            digest.update(text := compact([head, {k: v for k, v in block.items() if k != name}]))
            size += len(text)
            # A mark on the whole request stands for one on its last block.
            if not self._rule or block.get(name) or (body.get(name) and number == len(blocks)):
                yield Prefix(digest.digest(), size, ())
            elif may_mark and path and self._takes_mark(path, head, block):
                yield Prefix(digest.digest(), size, path)

    def _as_block(self, given: Any) -> Json:
        return given if isinstance(given, dict) else {"type": self._rule.get("text"), "text": given}

    def _takes_mark(self, path: Path, head: Any, block: Json) -> bool:
        kind, text = "tool" if path[0] == "tools" else block.get("type"), block.get("text", "none")
        is_blank = not (isinstance(text, str) and text.strip())
        return kind in self._rule["on"] and not is_blank and at(head, "role") not in self._rule["not_from"]


def _blocks(body: Json) -> Iterator[tuple[Path, Any, Any]]:
    """In the order that a model reads them: where each is, what else comes with it, and the block itself."""
    if isinstance(tools := body.get("tools"), list) and tools:
        yield ("tools", len(tools) - 1), tools[:-1], tools[-1]
    if instructions := body.get("instructions"):
        yield (), "instructions", instructions  # It can only be a string.
    if system := body.get("system"):
        yield from _parts(("system",), "system", system)
    name = "messages" if "messages" in body else "input"
    for number, item in enumerate(items if isinstance(items := body.get(name), list) else [items]):
        if isinstance(items, list) and isinstance(item, dict) and (content := item.get("content")):
            head = {k: v for k, v in item.items() if k != "content"}
            yield from _parts((name, number, "content"), head, content)
        else:
            yield (), None, item


def _parts(path: Path, head: Any, content: Any) -> Iterator[tuple[Path, Any, Any]]:
    if not isinstance(content, list):
        yield path, head, content
        return
    for number, part in enumerate(content):
        yield (*path, number) if isinstance(part, dict) else (), head, part
