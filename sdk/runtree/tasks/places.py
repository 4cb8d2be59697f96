"""Where a branch stands in its run's code, in terms that hold on replay and in a retry."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from runtree.runs import call_key

Parameters = list[tuple[str, Any]]
Digest = Callable[[Parameters], bytes]

# Naming waits for a draw, which most branches never make, but arguments must not be kept for ever.
MAX_UNNAMED = 100


class Place:
    """A branch is told from its siblings by its arguments, or else by the order in which they were begun."""

    __slots__ = ("_counts", "_name", "_parent", "_unnamed", "after", "after_old", "drawn", "seed", "time")

    def __init__(self, parent: "Place | None", work: object) -> None:
        self._parent = parent
        self._name = ""
        self._unnamed: list[tuple[Place, Parameters]] = []
        self._counts: Counter[object] | None = None
        # Its last call, and the last that the original of its fork made too.
        self.after = self.after_old = b""
        self.seed, self.drawn = "", 0  # Of its random values since that call.
        self.time = ""  # The last that it drew.
        frame = getattr(work, "cr_frame", None)
        # The methods of `ctx` draw nothing.
        if parent and frame and not frame.f_globals.get("__name__", "").startswith("runtree.running.context"):
            # Lists and the like are often shared, and filled in the order that branches run.
            given = [each for each in frame.f_locals.items() if each[0] not in frame.f_code.co_freevars]
            parent._unnamed.append((self, [it for it in given if not isinstance(it[1], list | set | dict)]))

    def pass_call(self, call: bytes, is_old: bool, digest: Digest) -> None:
        self.after, self.after_old, self.seed = call, call if is_old else self.after_old, ""
        if self._parent and len(self._parent._unnamed) > MAX_UNNAMED:
            self.name(digest)

    def keys_of_draw(self, label: str, digest: Digest) -> tuple[str, str]:
        """Its key, and the one that it had before a deploy added the calls that the original lacks."""
        name, has_moved = self.name(digest), self.after != self.after_old
        key = call_key(name, label, self.after, self._count((label, self.after)))
        if not has_moved:
            return key, ""
        earlier = self._counts[label, self.after_old] if self._counts else 0
        return key, call_key(
            name, label, self.after_old, earlier + self._count((label, self.after_old, "since"))
        )

    def name(self, digest: Digest) -> str:
        """Siblings are named together, since a retry may have them draw in another order."""
        if (parent := self._parent) and not self._name:
            within, unnamed, parent._unnamed = parent.name(digest), parent._unnamed, []
            for sibling, parameters in unnamed:
                known = digest(parameters)
                sibling._name = call_key(within, "a branch", known, parent._count(known))
        return self._name

    def _count(self, what: object) -> int:
        counts = self._counts = self._counts or Counter()
        counts[what] += 1
        return counts[what]
