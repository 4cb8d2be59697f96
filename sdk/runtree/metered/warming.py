"""Of a tree's calls that share a long prefix, one goes first, so that the others read it from the cache.

They wait before they reserve, so a call that is stopped meanwhile has cost nothing.
"""

import asyncio
import math
from collections import OrderedDict
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from runtree.metered.prefixes import CACHING, Path, Prefix
from runtree.runs import tree_of
from runtree.v1.action_pb2 import Grant

WAIT_SECONDS, WARM_SECONDS = CACHING["wait_seconds"], CACHING["warm_seconds"]
# With nobody waiting to read it, a prefix counts as shared only once so many other runs have sent it.
EARLIER_RUNS = CACHING["earlier_runs"]


@dataclass(slots=True)
class _Lead:
    """One call's turn to write a prefix."""

    until: float
    over: asyncio.Event = field(default_factory=asyncio.Event)
    has_failed: bool = False
    readable_at: float = math.inf  # A guess, for a reply that is not streamed.


@dataclass(slots=True)
class _Entry:
    """What is known of one prefix in one tree."""

    seen_at: float = 0
    warm_until: float = 0
    lead: _Lead | None = None
    waiting: int = 0
    runs: set[str] = field(default_factory=set)  # The first that sent it.
    was_marked: bool = False  # By the meter.

    def is_warm(self, now: float) -> bool:
        return now < self.warm_until or (self.lead is not None and self.lead.readable_at <= now)


_Entries = OrderedDict[tuple[str, bytes], _Entry]
_entries: WeakKeyDictionary[asyncio.AbstractEventLoop, _Entries] = WeakKeyDictionary()


class Warming:
    """One request's part in it: `wait`, `depart`, and then `begin` if the model answers, and `end`."""

    def __init__(self, run_id: str, prefixes: list[Prefix]) -> None:
        self._run_id, self._now = run_id, asyncio.get_running_loop().time
        self._entries = {prefix: self._entry(prefix) for prefix in prefixes} if run_id else {}
        self._leads: dict[Prefix, _Lead] = {}
        self._cached: list[Prefix] = []  # What the provider has, once it answers.
        self._sent_at = 0.0

    async def wait(self) -> None:
        """Follows another call, or else takes the lead."""
        deadline = self._now() + WAIT_SECONDS
        while cold := self._cold():
            leads = (self._entries[prefix].lead for prefix in reversed(cold))
            if not (lead := next((each for each in leads if each and each.until > self._now()), None)):
                for prefix in cold:
                    self._entries[prefix].lead = self._leads[prefix] = _Lead(self._now() + WAIT_SECONDS)
                return
            self._count_waiting(1)
            try:
                async with asyncio.timeout_at(min(deadline, lead.until)):
                    await lead.over.wait()
            except TimeoutError:
                return
            finally:
                self._count_waiting(-1)
            if lead.has_failed:
                return

    def depart(self, grant: Grant, streams: bool) -> Path:
        """For a request that is about to be sent. Gives the block to mark, if there is one."""
        if not (grant.caches and self._entries):
            self.end()
            return ()
        chosen, self._sent_at = self._choose(grant.has_follower), self._now()
        self._cached = [prefix for prefix in self._entries if prefix == chosen or not prefix.to_mark]
        for prefix, entry in self._entries.items():
            entry.was_marked |= prefix == chosen and bool(prefix.to_mark)
            if len(entry.runs) < EARLIER_RUNS:
                entry.runs.add(self._run_id)
        for prefix, lead in list(self._leads.items()):
            if prefix not in self._cached:
                self._give_up(prefix)
            elif not streams:
                lead.readable_at = self._sent_at + WAIT_SECONDS / 2
        return chosen.to_mark if chosen else ()

    def begin(self) -> None:
        """The model has begun to answer."""
        for prefix in self._cached:
            entry = self._entries[prefix]
            entry.warm_until = max(entry.warm_until, self._sent_at + WARM_SECONDS)
        self.end(has_failed=False)

    def end(self, has_failed: bool = True) -> None:
        """After a failure, those that wait are all sent as they came."""
        self._cached = []
        for prefix in list(self._leads):
            self._give_up(prefix, has_failed)

    def _choose(self, has_follower: bool) -> Prefix | None:
        """The prefix whose writing saves the most, or else the longest that a mark has written."""
        warm = self._warm()
        # A mark makes a call dearer, unless the call writes that much anyway.
        written = max((prefix.size for prefix in self._entries if not prefix.to_mark), default=0)

        def saving(prefix: Prefix) -> int:
            entry = self._entries[prefix]
            is_shared = len(entry.runs - {self._run_id}) >= EARLIER_RUNS
            readers = entry.waiting or (is_shared and (has_follower or prefix.size <= written))
            return readers * (prefix.size - (warm[-1].size if warm else 0))

        led = [prefix for prefix, lead in self._leads.items() if self._entries[prefix].lead is lead]
        if (best := max(led, key=saving, default=None)) and saving(best) > 0:
            return best
        return next((prefix for prefix in reversed(warm) if self._entries[prefix].was_marked), None)

    def _warm(self) -> list[Prefix]:
        return [prefix for prefix, entry in self._entries.items() if entry.is_warm(self._now())]

    def _cold(self) -> list[Prefix]:
        """Those with enough beyond the cache to be worth a wait."""
        least = warm[-1].size + CACHING["least_more_bytes"] if (warm := self._warm()) else 0
        return [prefix for prefix in self._entries if prefix.size >= least]

    def _count_waiting(self, change: int) -> None:
        for entry in self._entries.values():
            entry.waiting += change

    def _give_up(self, prefix: Prefix, has_failed: bool = False) -> None:
        entry, lead = self._entries[prefix], self._leads.pop(prefix)
        if entry.lead is lead:
            entry.lead = None
        lead.has_failed = has_failed
        lead.over.set()

    def _entry(self, prefix: Prefix) -> _Entry:
        entries, now = _entries.setdefault(asyncio.get_running_loop(), OrderedDict()), self._now()
        while entries and next(iter(entries.values())).seen_at + WARM_SECONDS < now:
            entries.popitem(last=False)
        entry = entries.setdefault(key := (tree_of(self._run_id), prefix.digest), _Entry())
        entries.move_to_end(key)
        entry.seen_at = now
        return entry
