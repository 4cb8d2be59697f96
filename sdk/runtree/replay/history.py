"""The calls that a log holds. A record goes to the call with its key, once, and to no other."""

from collections import deque
from collections.abc import Sequence
from functools import cached_property
from types import MappingProxyType
from typing import Any

from runtree.replay.arguments import NO_LOOKS, PART_BYTES
from runtree.replay.calls import Call
from runtree.runs import PATCH
from runtree.v1.worker_service_pb2 import RecordedCall

_NOTHING: Any = MappingProxyType({})


class Swapped(Exception):
    """Calls that have the same arguments, but for objects that do not count, have changed places."""


class History:
    """A run's own log, or in a fork that of its original."""

    def __init__(self, recorded: Sequence[RecordedCall]) -> None:
        self._taken = {record.call for record in recorded}
        self.records: dict[int, RecordedCall]
        self.unmatched: dict[int, RecordedCall]
        self._by_key: dict[str, RecordedCall]
        # Those without a key, and those with looks, by their label and digest.
        self._old: dict[tuple[str, bytes], deque[RecordedCall]]
        self._with_looks: dict[tuple[str, bytes], deque[RecordedCall]]
        if not recorded:  # As for most runs, which then need no index.
            self.records = self.unmatched = self._by_key = self._old = self._with_looks = _NOTHING
            self.approved: Sequence[RecordedCall] = ()
            return
        self.records = {record.call: record for record in sorted(recorded, key=lambda record: record.call)}
        self.unmatched = {n: record for n, record in self.records.items() if not record.cancelled.superseded}
        self._by_key = {record.call_key: record for record in self.unmatched.values() if record.call_key}
        self._old, self._with_looks = {}, {}
        for record in self.unmatched.values():
            if not (record.call_key and record.call_digest.startswith(NO_LOOKS)):
                alike = self._with_looks if record.call_key else self._old
                alike.setdefault((record.call_label, record.call_digest), deque()).append(record)
        # The labels and digests of calls and of records that were matched although their looks differ.
        self._odd_calls: set[tuple[str, bytes]] = set()
        self._odd_records: set[tuple[str, bytes]] = set()
        self.approved = [record for record in self.unmatched.values() if record.approved_arguments]
        self._highest = max(self.records, default=0)

    def match(self, call: Call) -> RecordedCall | None:
        record = self._by_key.get(call.key) or self._by_key.get(call.former_key)
        if record and record.call in self.unmatched:
            has_other_looks = record.call_digest[:PART_BYTES] != call.arguments.looks
            if has_other_looks and self._is_swapped(call, record):
                raise Swapped
            return self.unmatched.pop(record.call)
        return self._match_old(call) if self._old and call.old_digest else None

    def find(self, key: str) -> RecordedCall | None:
        """The record that a call with this key would get."""
        record = self._by_key.get(key)
        return record if record and record.call in self.unmatched else None

    def lacks_outcome(self, key: str) -> bool:
        return not ((record := self._by_key.get(key)) and record.answered)

    def with_parts(self, label: str, parts: bytes) -> RecordedCall | None:
        """The first unmatched record with these arguments, whatever its key."""
        return self._first(self._by_parts, label, parts)

    @cached_property
    def _by_parts(self) -> dict[tuple[str, bytes], deque[RecordedCall]]:
        found: dict[tuple[str, bytes], deque[RecordedCall]] = {}
        for record in self.unmatched.values():
            if record.call_key:
                found.setdefault((record.call_label, record.call_digest[PART_BYTES:]), deque()).append(record)
        return found

    def has(self, label: str) -> bool:
        return any(record.call_label == label for record in self.records.values())

    def new_number(self, call: Call) -> int:
        """Its position, if that is free. So a step that formats 1 and 2 had in flight gets its key again."""
        number = call.position
        while number in self._taken:
            number += 1
        self._taken.add(number)
        return number

    def _is_swapped(self, call: Call, record: RecordedCall) -> bool:
        """Not if all calls now look as the last did, as with today's date. Replay has no effect meanwhile."""
        self._odd_calls.add(now := (call.label, call.digest))
        self._odd_records.add(then := (call.label, record.call_digest))
        return now in self._odd_records or then in self._odd_calls

    def _match_old(self, call: Call) -> RecordedCall | None:
        in_place = self.unmatched.get(call.position)
        if in_place and not in_place.call_digest and in_place.call_label == call.label:
            return self.unmatched.pop(call.position)  # Format 1 knows a call only by its place.
        assert call.old_digest
        call.old = call.old or call.old_digest()
        record = self._first(self._old, call.label, call.old.hash)
        # A gap is a step that was in flight, which must not take the record of a later one like it.
        is_gap = call.position < self._highest and call.position not in self.records
        return None if record is None or is_gap else self.unmatched.pop(record.call)

    def _first(
        self, alike: dict[tuple[str, bytes], deque[RecordedCall]], label: str, digest: bytes
    ) -> RecordedCall | None:
        records = alike.get((label, digest))
        while records and records[0].call not in self.unmatched:
            records.popleft()
        return records[0] if records else None


class Originals(History):
    """A fork makes its calls in the order that the original saw their outcomes, so that races end alike."""

    def __init__(self, recorded: Sequence[RecordedCall]) -> None:
        super().__init__(recorded)
        self._turns = {record.call: n for n, record in enumerate(each for each in recorded if each.answered)}

    @property
    def has_more_to_reuse(self) -> bool:
        return any(record.answered for record in self.unmatched.values())

    def _is_swapped(self, call: Call, record: RecordedCall) -> bool:
        """A fork acts on what it reuses, so it cannot wait to see who takes the call's own record."""
        return bool(self._first(self._with_looks, call.label, call.digest))

    def has_passed(self, patch: str) -> bool:
        """Whether the original did more from here on, without this patch."""
        return self.has_more_to_reuse and not self.has(patch)

    def whose_turn(self, calls: Sequence[Call]) -> list[Call]:
        """The first, and those of its sort that followed it at once. None if none of them can be reused."""
        turns = {self._turns[c.twin.call]: c for c in calls if c.twin and c.twin.answered and not c.record}
        found: list[Call] = []
        turn = min(turns, default=0)
        while (call := turns.get(turn)) and (not found or bool(call.attempt) == bool(found[0].attempt)):
            found.append(call)
            turn += 1
        return found


def may_be_dropped(record: RecordedCall) -> bool:
    """The code never had an outcome of it that it could have acted on, or it only marks a patch."""
    return record.HasField("cancelled") or record.call_label.startswith(PATCH)
