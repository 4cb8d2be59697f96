"""A payload's view: the Struct or Value beside it, for whoever reads protobuf and not JSON.

Views exist only at the API and in old records. `lift` turns them into payloads, and `fill` makes them.
"""

import copy
import functools
from typing import Any, NamedTuple, TypeVar

from google.protobuf.descriptor import Descriptor
from google.protobuf.message import Message
from google.protobuf.struct_pb2 import NULL_VALUE, Struct, Value

from runtree.errors import refusal
from runtree.values import EXACT_BELOW, from_json, from_struct, write

SUFFIX = "_payload"
OMITTED = "@omitted"
MAX_VIEW_CHARS = 2 * 2**20  # A longer payload leaves its view no room in a message.

M = TypeVar("M", bound=Message)


class Slot(NamedTuple):
    """A view and its payload, in one message. `path` names them in a refusal."""

    message: Any
    name: str
    path: str

    @property
    def view(self) -> Any:
        return getattr(self.message, self.name)

    @property
    def payload(self) -> Any:
        return getattr(self.message, self.name + SUFFIX)

    def show(self, value: Value) -> None:
        self.view.CopyFrom(value if isinstance(self.view, Value) else value.struct_value)

    def clear_view(self) -> None:
        """One that is its message's kind stays, empty, to say which kind that is."""
        if self.message.HasField(self.name):
            is_kind = self.message.DESCRIPTOR.fields_by_name[self.name].containing_oneof
            self.view.Clear() if is_kind else self.message.ClearField(self.name)


def lift(message: M) -> M:
    """Moves each view into its payload, in place. Keys are then sorted, and whole numbers have no `.0`."""
    for slot in slots(message):
        _lift(slot)
    return message


def lift_request(request: M) -> M:
    """As `lift`, but refuses a view that may not be what its sender meant."""
    for slot in slots(request):
        if slot.message.HasField(slot.name):
            if slot.payload.json:
                _check_agreement(slot)
            else:
                refuse_rounded(from_struct(slot.view), slot.path)
        _lift(slot)
    return request


def fill(message: Message) -> bool:
    """Gives each payload its view, in place. Returns whether there was one."""
    for slot in (found := slots(message)):
        if slot.payload.HasField("blob") or len(text := slot.payload.json) > MAX_VIEW_CHARS:
            slot.show(_note(slot))
        elif text:
            slot.show(view_of(text))
    return bool(found)


def omit_views(message: Message, max_bytes: int) -> None:
    """Replaces the largest views with a note, until the message fits."""
    excess = message.ByteSize() - max_bytes
    for slot in sorted(slots(message), key=lambda slot: -slot.view.ByteSize()) if excess > 0 else ():
        note = _note(slot)
        if excess > 0 and (saved := slot.view.ByteSize() - note.ByteSize()) > 0:
            slot.show(note)
            excess -= saved


def with_views_only(message: M) -> M:
    """As formats 1 and 2 had it, whose digests are of these bytes."""
    if not slots(message):
        return message
    fill(message := copy.deepcopy(message))
    for slot in slots(message):
        slot.message.ClearField(slot.name + SUFFIX)
    return message


def to_view(data: Any) -> Value:
    """A whole number that a double would round becomes text, as in protobuf's JSON for int64."""
    value = Value()
    _set(value, data)
    return value


@functools.lru_cache(maxsize=8)  # Every watcher of a run needs the same one.
def view_of(text: str) -> Value:
    """The result is shared, so copy it."""
    return to_view(from_json(text))


def refuse_rounded(data: Any, field: str) -> None:
    """A double in this range is most likely a 64-bit id that its sender has already rounded."""
    if isinstance(data, dict):
        for key, item in data.items():
            refuse_rounded(item, f"{field}.{key}")
    elif isinstance(data, list):
        for i, item in enumerate(data):
            refuse_rounded(item, f"{field}[{i}]")
    elif isinstance(data, float) and EXACT_BELOW <= abs(data) <= 2**64:
        why = "a whole number this large would be rounded: send it in a payload, or as text"
        raise refusal("INVALID_FIELD", why, field)


def slots(message: Any, path: str = "") -> list[Slot]:
    """Those with a view or a payload, at any depth. Most messages have none, and must find that out fast."""
    views, single, kinds, repeated = _plan(message.DESCRIPTOR)
    found = []
    for name, payload in views:
        if message.HasField(payload) or message.HasField(name):
            found.append(Slot(message, name, path + name))
    for name in single:
        if message.HasField(name):
            found += slots(getattr(message, name), f"{path}{name}.")
    for oneof, names in kinds:
        if (name := message.WhichOneof(oneof)) in names:
            found += slots(getattr(message, name), f"{path}{name}.")
    for name in repeated:
        for i, item in enumerate(getattr(message, name)):
            found += slots(item, f"{path}{name}[{i}].")
    return found


def view_names(kind: Descriptor) -> list[str]:
    return [field.name for field in kind.fields if field.name + SUFFIX in kind.fields_by_name]


@functools.cache
def has_views(kind: Descriptor | None) -> bool:
    """In it or below it. None of Runtree's messages holds its own kind."""
    if kind is None or kind.file.package != "runtree.v1":
        return False
    return bool(view_names(kind)) or any(has_views(field.message_type) for field in kind.fields)


class _Plan(NamedTuple):
    """A kind of message's own views, and its fields that lead to more."""

    views: list[tuple[str, str]]
    single: list[str]
    kinds: list[tuple[str, set[str]]]
    repeated: list[str]


@functools.cache
def _plan(kind: Descriptor) -> _Plan:
    leading = [field for field in kind.fields if has_views(field.message_type)]
    kinds = [(oneof.name, {f.name for f in oneof.fields if f in leading}) for oneof in kind.oneofs]
    return _Plan(
        [(name, name + SUFFIX) for name in view_names(kind)],
        [field.name for field in leading if not (field.is_repeated or field.containing_oneof)],
        [(oneof, names) for oneof, names in kinds if names],
        [field.name for field in leading if field.is_repeated],
    )


def _note(slot: Slot) -> Value:
    return to_view({OMITTED: f"too large for this message: read {slot.name}{SUFFIX}"})


def _lift(slot: Slot) -> None:
    if not (slot.payload.json or slot.payload.HasField("blob")):
        if slot.message.HasField(slot.name) and (
            isinstance(slot.view, Struct) or slot.view.WhichOneof("kind")
        ):
            slot.payload.json = write(from_struct(slot.view))
        else:
            slot.message.ClearField(slot.name + SUFFIX)
    slot.clear_view()


def _check_agreement(slot: Slot) -> None:
    try:
        agree = write(from_struct(view_of(slot.payload.json))) == write(from_struct(slot.view))
    except (ValueError, RecursionError):
        agree = False
    if not agree:
        raise refusal("INVALID_FIELD", f"differs from {slot.name}{SUFFIX}: give only one of them", slot.path)


def _set(value: Value, data: Any) -> None:
    if data is None:
        value.null_value = NULL_VALUE
    elif isinstance(data, bool):
        value.bool_value = data
    elif isinstance(data, dict):
        value.struct_value.SetInParent()
        for key, item in data.items():
            _set(value.struct_value.fields[key], item)
    elif isinstance(data, list):
        value.list_value.SetInParent()
        add = value.list_value.values.add
        for item in data:
            _set(add(), item)
    elif isinstance(data, str) or (isinstance(data, int) and abs(data) >= EXACT_BELOW):
        value.string_value = str(data)
    else:
        value.number_value = data
