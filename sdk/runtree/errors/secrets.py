"""Keeps the secrets that a run has been given out of all that it records.

The TypeScript SDK's known-secrets.ts is its twin.
"""

import json
import re
from contextvars import ContextVar
from urllib.parse import quote, quote_plus

MASK = "***"
NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")
# So much of a secret's start is masked even if the rest has yet to come.
TELLING_CHARS = 8


class KnownSecrets:
    """One run's. It is false until it has one."""

    __slots__ = ("names",)

    def __init__(self) -> None:
        self.names: dict[
            str, str
        ] = {}  # By each spelling of a value. Longest first, as one may hold another.

    def __bool__(self) -> bool:
        return bool(self.names)

    def add(self, name: str, value: str) -> None:
        if value.strip() not in self.names:
            names = dict.fromkeys(sorted(_spellings(value.strip())), name) | self.names
            self.names = dict(sorted(names.items(), key=lambda item: -len(item[0])))  # Threads read it.

    def masked(self, text: str) -> str:
        for spelling in self.names:
            text = text.replace(spelling, MASK)
        return text

    def named(self, text: str) -> str:
        """Text that stays the same when a secret is replaced."""
        for spelling, name in self.names.items():
            text = text.replace(spelling, f"${{secret:{name}}}")
        return text

    def name_in(self, data: bytes) -> str:
        return next((name for spelling, name in self.names.items() if spelling.encode() in data), "")


known_secrets: ContextVar[KnownSecrets] = ContextVar("known_secrets")


class MaskedStream:
    """Masks text that comes in pieces, by keeping back an end that may be the start of a secret."""

    def __init__(self, secrets: KnownSecrets) -> None:
        self._secrets = secrets
        self._text = ""
        self._given = 0  # So much of it was flushed, and is kept only to recognise the rest.

    def add(self, piece: str) -> None:
        self._text += piece

    @property
    def is_in_doubt(self) -> bool:
        return self._doubt_begins() < len(self._text)

    def take(self, flush: bool = False) -> str:
        text, doubt = self._text, self._doubt_begins()
        spans = [span for spelling in self._secrets.names for span in _spans(spelling, text)]
        if flush and len(text) - doubt >= TELLING_CHARS:
            spans.append((doubt, len(text)))
        end, at, pieces = len(text) if flush else doubt, self._given, []
        for start, stop in sorted(spans, key=lambda span: (span[0], -span[1])):
            if stop > at and start < end:
                pieces += [text[at:start], MASK]
                at = stop
        pieces.append(text[at:end])
        self._text, self._given = text[doubt:], max(at, end) - doubt
        return "".join(pieces)

    def _doubt_begins(self) -> int:
        text = self._text
        begins = len(text)
        for spelling in self._secrets.names:
            at = text.find(spelling[0], max(len(text) - len(spelling) + 1, 0))
            while 0 <= at < begins and not spelling.startswith(text[at:]):
                at = text.find(spelling[0], at + 1)
            begins = min(begins, at) if at >= 0 else begins
        return begins


def _spans(spelling: str, text: str) -> list[tuple[int, int]]:
    spans, at = [], 0
    while (start := text.find(spelling, at)) >= 0:
        spans.append((start, at := start + len(spelling)))
    return spans


def _spellings(value: str) -> set[str]:
    """As it stands in a URL, a repr or JSON, and each of those in JSON again. A plain token has one."""
    in_repr = repr(f'{value}"')[1:-2]  # With both kinds of quote, a repr escapes one.
    found = {value, quote(value), quote(value, safe=""), quote_plus(value), in_repr, repr(value)[1:-1]}
    found.add(repr(value.encode())[2:-1])
    for _ in range(2):
        in_json = {json.dumps(each, ensure_ascii=only)[1:-1] for each in found for only in (True, False)}
        found |= in_json | {json.dumps(value)[1:-1].replace("/", "\\/")}
    return found
