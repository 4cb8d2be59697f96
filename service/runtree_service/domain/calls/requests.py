"""What steps send to models. A request repeats most of the one before it, so a run stores each part once."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from runtree.runs import PART_DIGEST_BYTES
from runtree.v1.adapter_pb2 import RecordedRequest, RequestPart
from runtree.v1.event_pb2 import RunEvent
from runtree_service.domain.rules.rules import Rules
from runtree_service.domain.tree.run import Run
from runtree_service.domain.tree.tree import Apply, Tree

MAX_PARTS = 20_000


@dataclass(slots=True)
class Parts:
    """The number of each that is on record, by its digest."""

    numbers: dict[bytes, int] = field(default_factory=dict)


def to_record(run: Run, parts: Sequence[RequestPart], rules: Rules) -> RecordedRequest | None:
    """None for a request that cannot be recorded. That is no reason to refuse the call."""
    if not 0 < len(parts) <= MAX_PARTS:
        return None
    known, new, lines, ranges = run[Parts].numbers, dict[bytes, int](), list[str](), list[int]()
    for part in parts:
        if (number := known.get(digest := part.digest, new.get(digest))) is None:
            if len(digest) != PART_DIGEST_BYTES or "\n" in part.json:
                return None
            number = new[digest] = len(known) + len(new)
            lines.append(f"{part.json}\n")
        if ranges and ranges[-2] + ranges[-1] == number:
            ranges[-1] += 1
        else:
            ranges += [number, 1]
    recorded = RecordedRequest(ranges=ranges, digests=b"".join(new), parts="".join(lines))
    return recorded if recorded.ByteSize() <= rules.limits.max_result_bytes else None


def _reserved(tree: Tree, run: Run, event: RunEvent) -> None:
    digests = event.reserved.request.digests
    for start in range(0, len(digests), PART_DIGEST_BYTES):
        numbers = run[Parts].numbers
        numbers[digests[start : start + PART_DIGEST_BYTES]] = len(numbers)


APPLY: dict[str, Apply] = {"reserved": _reserved}
