"""Large values. An event is recorded with a `Blob` in their place, so no fold or watcher carries them."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from google.protobuf.message import Message

from runtree.runs import TITLE_CHARS
from runtree.v1.event_pb2 import RunEvent
from runtree.v1.payload_pb2 import Blob, Payload
from runtree.v1.run_pb2 import RunSpec
from runtree.values import canonical, file_ids

MIN_BYTES = 64 * 1024
SUFFIX = "_blob"
# The rules read these, so they stay in their events.
KEPT_PAYLOADS = ("arguments_payload", "schema_payload", "output_schema_payload")


class Slot(NamedTuple):
    """A field that may be large, and the field for its blob."""

    message: Any
    name: str

    @property
    def blob_name(self) -> str:
        return "blob" if isinstance(self.message, Payload) else self.name + SUFFIX

    @property
    def blob(self) -> Blob:
        found: Blob = getattr(self.message, self.blob_name)
        return found

    @property
    def data(self) -> bytes:
        value = getattr(self.message, self.name)
        return value if isinstance(value, bytes) else str(value).encode()

    def fill(self, data: bytes) -> None:
        is_bytes = isinstance(getattr(self.message, self.name), bytes)
        setattr(self.message, self.name, data if is_bytes else data.decode())
        self.message.ClearField(self.blob_name)


class Unstored(NamedTuple):
    """What has to be stored, and held, before an event is appended."""

    sequence: int
    values: dict[str, bytes]
    file_ids: set[str]


def take_out(event: RunEvent, user: str, tree_ids: Sequence[str]) -> dict[str, bytes]:
    """Replaces its large values, and returns them by their ids."""
    values = {}
    for slot in list(_slots(event)):
        if len(data := slot.data) >= MIN_BYTES:
            blob = Blob(file_id=file_ids.id_of(data), size=len(data), user=user)
            blob.beginning = data[: 4 * TITLE_CHARS].decode(errors="ignore")[:TITLE_CHARS]
            if event.HasField("spawned"):
                blob.gist = gist(slot.message, slot.name, tree_ids)
            slot.message.ClearField(slot.name)
            slot.blob.CopyFrom(blob)
            values[blob.file_id] = data
            event.large_bytes += len(data)
    return values


def left_out(message: Message) -> list[Slot]:
    """Those that have a blob, at any depth. Most messages have none, and must find that out fast."""
    if file_ids.PREFIX_BYTES not in message.SerializeToString():
        return []
    return [slot for slot in _slots(message) if slot.message.HasField(slot.blob_name)]


def fill(slots: Iterable[Slot], values: Mapping[str, bytes]) -> None:
    for slot in slots:
        slot.fill(values[slot.blob.file_id])


def copy_text(source: Any, target: Any, name: str) -> None:
    """With its blob, if it has one. A payload's goes wherever the payload does."""
    target.ClearField(name + SUFFIX)
    if source.HasField(name + SUFFIX):
        target.ClearField(name)
        getattr(target, name + SUFFIX).CopyFrom(getattr(source, name + SUFFIX))
    else:
        setattr(target, name, getattr(source, name))


def identity(message: Any, name: str = "json", exact: bool = False) -> str | bytes:
    """For comparing values, of which only one may have been taken out. Large ones count to the letter."""
    slot = Slot(message, name)
    if message.HasField(slot.blob_name):
        return slot.blob.file_id
    if len(data := slot.data) >= MIN_BYTES:
        return file_ids.id_of(data)
    return canonical(message) if isinstance(message, Payload) and not exact else getattr(message, name)


def gist(message: RunSpec | Payload, name: str, tree_ids: Iterable[str]) -> bytes:
    """What a fork knows a child's prompt or params by: keys in any order, and no id of these trees."""
    if (slot := Slot(message, name)).blob.gist:
        return slot.blob.gist
    text = (canonical(message) or "{}") if isinstance(message, Payload) else message.prompt
    for tree_id in tree_ids:
        text = text.replace(tree_id, "")
    return hashlib.sha256(text.encode()).digest()


def _slots(message: Any) -> Iterator[Slot]:
    if isinstance(message, Payload):
        yield Slot(message, "json")
        return
    for name in message.DESCRIPTOR.fields_by_name:
        if name.endswith(SUFFIX):
            yield Slot(message, name.removesuffix(SUFFIX))
    for field, value in message.ListFields():
        kind = field.message_type
        is_ours = kind and kind.file.package == "runtree.v1" and not kind.GetOptions().map_entry
        if is_ours and field.name not in KEPT_PAYLOADS:
            for each in value if field.is_repeated else [value]:
                yield from _slots(each)
