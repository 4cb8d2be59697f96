"""Gives each call its key: from its label, its arguments, and which occurrence of those it is."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from runtree.replay.arguments import NO_LOOKS, PART_BYTES, Arguments
from runtree.replay.calls import Call
from runtree.runs import call_key


class _Section(NamedTuple):
    key: str
    part: bytes  # Of its input, whichever occurrence it is.
    looks: bytes


_section: ContextVar[_Section | None] = ContextVar("section", default=None)


class Keys:
    """For one run."""

    def __init__(self) -> None:
        self._counts: dict[tuple[str, str, bytes], int] = {}

    @property
    def section_key(self) -> str:
        return section.key if (section := _section.get()) else ""

    def give(self, call: Call) -> None:
        call.key, call.arguments = self._next(call.label, call.arguments)

    @contextmanager
    def section(self, label: str, input: Arguments) -> Iterator[None]:
        """For a framework's agent, or one of its branches. Calls within are counted apart from all others."""
        key, known = self._next(label, input)
        part = bytes.fromhex(call_key("", label, known.parts, 0))[:PART_BYTES]
        token = _section.set(_Section(key, part, known.looks))
        try:
            yield
        finally:
            _section.reset(token)

    def _next(self, label: str, arguments: Arguments) -> tuple[str, Arguments]:
        section = _section.get()
        alike = (self.section_key, label, arguments.digest)
        occurrence = self._counts[alike] = self._counts.get(alike, 0) + 1
        if section:
            looks = section.looks if arguments.looks == NO_LOOKS else arguments.looks
            names, parts = ("input", *arguments.names), section.part + arguments.parts
            arguments = arguments._replace(names=names, parts=parts, looks=looks)
        return call_key(*alike, occurrence), arguments
