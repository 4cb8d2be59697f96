"""Where a framework's code stands: in which run, and in which part of its own work."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from runtree.running.context import Context
from runtree.running.invoke import running
from runtree.tasks.scope import current_step


@dataclass(eq=False)
class Section:
    """A part of a framework's work, whose calls are counted apart."""

    looks: bytes  # A hash of its unseen objects.
    is_open: bool = True
    thread_tasks: set[asyncio.Task[Any]] = field(default_factory=set)


open_sections: ContextVar[tuple[Section, ...]] = ContextVar("open_sections", default=())


def current() -> Context | None:
    """The run that this task or thread belongs to, if any."""
    return found.ctx if (found := running.get(None)) else None


def in_step() -> bool:
    """There, calls are a part of that step, and nobody can be asked."""
    return bool(current_step.get())


def is_replaying() -> bool:
    """Whether the code has yet to reach calls that are on record."""
    return bool(running.get().journal.history.unmatched)


@contextmanager
def section(label: str, known_by: Mapping[str, object], unseen: Sequence[object] = ()) -> Iterator[Section]:
    """Calls within are counted apart from all others, so sections may run in any order.

    `unseen` objects do not count. Sections that differ only in those park the run if they change places.
    """
    journal = running.get().journal
    known = journal.digester.of_values(known_by.items(), unseen)
    own = Section(known.looks)
    token = open_sections.set((*open_sections.get(), own))
    try:
        with journal.keys.section(label, known):
            yield own
    finally:
        own.is_open = False
        for task in tuple(own.thread_tasks):
            task.get_loop().call_soon_threadsafe(task.cancel)
        open_sections.reset(token)
