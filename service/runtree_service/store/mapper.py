"""Events are stored as the API's own protobuf messages, under topics that name no Python class."""

from typing import Any, NamedTuple, TypeVar

from eventsourcing.persistence import JSONTranscoder, Mapper, StoredEvent
from google.protobuf.message import Message

from runtree.runs import plain_cost
from runtree.v1.event_pb2 import RunEvent
from runtree.v1.store_pb2 import (
    Forked,
    JobOrder,
    KeyClaimed,
    MessageKept,
    Original,
    RetryClaimed,
    ScheduleEvent,
    SchedulesErased,
    SegmentsPruned,
    TreePruned,
    TreeSnapshot,
    TurnClaimed,
)
from runtree.values.structs import has_views, lift, view_names

# A message with a `kind` is stored under its prefix and that kind, as in "run.spawned".
TOPICS: dict[type[Message], str] = {
    RunEvent: "run.",
    ScheduleEvent: "schedule.",
    KeyClaimed: "key.claimed",
    RetryClaimed: "retry.claimed",
    TurnClaimed: "conversation.turn",
    Forked: "fork.started",
    Original: "fork.original",
    JobOrder: "job.order",
    SchedulesErased: "schedules.erased",
    TreePruned: "tree.pruned",
    SegmentsPruned: "segments.pruned",
    MessageKept: "message.kept",
    TreeSnapshot: "tree.snapshot",
}
_MESSAGES = {topic: kind for kind, topic in TOPICS.items()}
# Most events can hold no value, and are read with no search for one.
_VALUELESS = {
    TOPICS[RunEvent] + kind.name
    for kind in RunEvent.DESCRIPTOR.oneofs_by_name["kind"].fields
    if not (has_views(kind.message_type) or kind.name in view_names(RunEvent.DESCRIPTOR))
}
_USAGE = {TOPICS[RunEvent] + kind: kind for kind in ("usage_reported", "usage_saved")}

M = TypeVar("M", bound=Message)


def parse(kind: type[M], stored: bytes) -> M:
    """A stored message in today's shape. Formats 1 and 2 held values as views."""
    return lift(kind.FromString(stored))


class Entry(NamedTuple):
    """A message at its place in a stream. This is eventsourcing's shape for a domain event."""

    originator_id: str
    originator_version: int
    message: Any


class ProtobufMapper(Mapper[str]):
    def __init__(self) -> None:
        super().__init__(JSONTranscoder())

    def to_stored_event(self, domain_event: Any) -> StoredEvent:
        stream, version, message = domain_event
        topic = TOPICS[type(message)]
        if topic[-1] == ".":
            topic += message.WhichOneof("kind")
        return StoredEvent(stream, version, topic, message.SerializeToString())

    def to_domain_event(self, stored_event: StoredEvent) -> Entry:
        topic = stored_event.topic
        kind = _MESSAGES.get(topic) or _MESSAGES[topic[: topic.index(".") + 1]]
        state = stored_event.state
        message = kind.FromString(state) if topic in _VALUELESS else parse(kind, state)
        if topic in _USAGE and (used := getattr(message, _USAGE[topic])).cost_micros:
            used.plain_cost_micros = plain_cost(used)
        return Entry(str(stored_event.originator_id), stored_event.originator_version, message)
