"""A stretch of the log, as the read models take it."""

from collections import defaultdict
from collections.abc import Iterable

from runtree.v1.event_pb2 import RunEvent
from runtree.v1.store_pb2 import ScheduleEvent, SchedulesErased, SegmentsPruned, TreePruned
from runtree_projections import summaries

_KINDS = {f"run.{kind}": kind for kind in sorted(summaries.KINDS)}
# No read model needs any other.
TOPICS = ["tree.pruned", "segments.pruned", "schedule.defined", "schedules.erased", *_KINDS]


class Batch:
    """Made from stored events' positions, topics and bytes. Sorted once, so no model looks through all."""

    def __init__(self, stored: Iterable[tuple[int, str, bytes]]) -> None:
        self.run_events: list[tuple[int, RunEvent]] = []
        self.of_kind: defaultdict[str, list[tuple[int, RunEvent]]] = defaultdict(list)
        self.schedules: list[tuple[int, ScheduleEvent]] = []
        self.erased_schedules: list[int] = []  # The positions of their definitions.
        self.tombstones: list[TreePruned] = []
        self.pruned_segments: list[tuple[int, SegmentsPruned]] = []
        for position, topic, state in stored:
            if kind := _KINDS.get(topic):
                entry = position, RunEvent.FromString(state)
                self.run_events.append(entry)
                self.of_kind[kind].append(entry)
            elif topic == "tree.pruned":
                self.tombstones.append(TreePruned.FromString(state))
            elif topic == "segments.pruned":
                self.pruned_segments.append((position, SegmentsPruned.FromString(state)))
            elif topic == "schedules.erased":
                self.erased_schedules += SchedulesErased.FromString(state).positions
            else:
                self.schedules.append((position, ScheduleEvent.FromString(state)))
