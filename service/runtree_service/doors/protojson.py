"""Messages as protobuf's JSON, even those with values that it has no spelling for."""

import copy
import json
import math
import re
from collections.abc import Iterator
from typing import Any

from google.protobuf import json_format
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.duration_pb2 import Duration
from google.protobuf.message import Message
from google.protobuf.struct_pb2 import Value
from google.protobuf.timestamp_pb2 import Timestamp

from runtree import values
from runtree.values import structs


def to_json(message: Message) -> str:
    return json.dumps(to_dict(message), separators=(",", ":"))


def to_dict(message: Message) -> dict[str, Any]:
    """For readers of plain JSON: each value is there once and exactly, in the place of its view.

    One that was left out keeps its payload, which names its blob.
    """
    if structs.slots(message):
        for slot in structs.slots(message := copy.deepcopy(message)):
            if slot.payload.json:
                slot.clear_view()
    fields = _as_protobuf_has_it(message)
    for holder, view, _ in _views(fields, message.DESCRIPTOR):
        name = f"{view.json_name}Payload"
        if "blob" not in holder.get(name, ()) and (payload := holder.pop(name, None)):
            holder[view.json_name] = values.from_json(payload["json"])
    return fields


def keep_values_exact(fields: dict[str, Any], kind: Any) -> None:
    """For writers of plain JSON, before protobuf parses it: moves each value into its payload."""
    for holder, view, path in _views(fields, kind):
        if holder.keys().isdisjoint({view.name + structs.SUFFIX, f"{view.json_name}Payload"}):
            name = view.name if view.name in holder else view.json_name
            if holder.get(name) is not None:
                holder[view.name + structs.SUFFIX] = {"json": values.to_json(holder.pop(name), path)}


def to_protobuf_json(message: Message) -> str:
    """For protobuf's own readers, with both views and payloads."""
    return json.dumps(_as_protobuf_has_it(message), separators=(",", ":"))


def _views(fields: Any, kind: Any, path: str = "") -> Iterator[tuple[dict[str, Any], FieldDescriptor, str]]:
    """Each place in a message's JSON where a view may be."""
    if isinstance(fields, list):
        for item in fields:
            yield from _views(item, kind, path)
    elif isinstance(fields, dict) and structs.has_views(kind):
        for name in structs.view_names(kind):
            yield fields, kind.fields_by_name[name], path + name
        for name, item in fields.items():
            if field := kind.fields_by_name.get(name) or kind.fields_by_camelcase_name.get(name):
                yield from _views(item, field.message_type, f"{path}{field.name}.")


def _as_protobuf_has_it(message: Message) -> dict[str, Any]:
    try:
        return json_format.MessageToDict(message)
    except (ValueError, json_format.Error):
        repaired = copy.deepcopy(message)
        _repair(repaired)
        return json_format.MessageToDict(repaired)


def visible_json(data: object) -> str:
    """For a person, with escapes for whatever is invisible or turns text around."""
    text = json.dumps(data, ensure_ascii=False)
    return re.sub(r"[^ -~]", lambda c: c[0] if c[0].isprintable() else json.dumps(c[0])[1:-1], text)


def _repair(message: Message) -> None:
    """NaN and the infinities become text, and a time out of range is left out."""
    if isinstance(message, Value) and not math.isfinite(message.number_value):
        message.string_value = json.dumps(message.number_value)
    for field, value in message.ListFields():
        if field.message_type:
            is_map = field.message_type.GetOptions().map_entry
            for item in list(value.values() if is_map else value if field.is_repeated else [value]):
                if isinstance(item, Timestamp | Duration) and not _in_range(item):
                    value.remove(item) if field.is_repeated else message.ClearField(field.name)
                elif isinstance(item, Message):
                    _repair(item)


def _in_range(time: Timestamp | Duration) -> bool:
    try:
        time.ToJsonString()
    except ValueError:
        return False
    return True
