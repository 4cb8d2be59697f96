"""What is known of a passage while its code runs."""

from collections import Counter
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from runtree.replay.calls import Call
from runtree.v1.action_pb2 import Action


@dataclass(eq=False)
class Passage:
    """Its code may run from its top several times. Each pass then gets the `results` of those before."""

    key: str
    section: str
    made: list[Call | str] = field(default_factory=list)  # Its calls, and the keys of those it has skipped.
    state: dict[str, tuple[int, Any]] = field(default_factory=dict)  # What it has set, with its version.
    held: list[Action] = field(default_factory=list)  # Its reports that replay is holding back.
    results: dict[object, Any] = field(default_factory=dict)
    counts: Counter[object] = field(default_factory=Counter)  # In this pass.

    def count(self, what: object) -> int:
        self.counts[what] += 1
        return self.counts[what]

    def is_first_time(self, what: object) -> bool:
        is_new = (occurrence := (what, self.count(what))) not in self.results
        self.results[occurrence] = None
        return is_new


passages: ContextVar[tuple[Passage, ...]] = ContextVar("passages", default=())


def innermost() -> Passage | None:
    return around[-1] if (around := passages.get()) else None
