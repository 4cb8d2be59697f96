"""A graph's values as JSON data. Any other value, or a dict with a `$`, is `{"$": kind, "value": ...}`."""

import base64
import dataclasses
import functools
import json
import sys
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Any
from uuid import UUID, uuid4

from langchain_core.messages import BaseMessage
from langgraph.types import Send
from pydantic import BaseModel

from runtree.langgraph.frames import NotDurable

PLAIN = frozenset((str, int, float, bool, type(None)))
# For each class, how to get simpler data from a value, and the value from that.
FORMS: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    dict: (lambda value: [list(pair) for pair in value.items()], dict),
    tuple: (list, tuple),
    set: (lambda value: sorted(value, key=repr), set),
    frozenset: (lambda value: sorted(value, key=repr), frozenset),
    bytes: (lambda value: base64.b64encode(value).decode(), base64.b64decode),
    datetime: (datetime.isoformat, datetime.fromisoformat),
    date: (date.isoformat, date.fromisoformat),
    time: (time.isoformat, time.fromisoformat),
    timedelta: (lambda value: [value.days, value.seconds, value.microseconds], lambda data: timedelta(*data)),
    Decimal: (str, Decimal),
    UUID: (str, UUID),
    type(Path()): (str, Path),
    Send: (lambda send: [send.node, send.arg, send.timeout], lambda d: Send(d[0], d[1], timeout=d[2])),
}
READERS = {kind.__name__: read for kind, (_, read) in FORMS.items()}


def dump(value: Any) -> Any:
    """A message gets its id here, since one that a reducer gave it would differ on replay."""
    kind = type(value)
    if kind in PLAIN:
        return value
    if kind is list:
        return [dump(each) for each in value]
    if kind is dict and "$" not in value and all(type(key) is str for key in value):
        return {key: dump(each) for key, each in value.items()}
    if kind in FORMS:
        return {"$": kind.__name__, "value": dump(FORMS[kind][0](value))}
    if isinstance(value, BaseModel):
        parts = {**vars(value), **(value.model_extra or {})}
        if isinstance(value, BaseMessage):
            parts["id"] = value.id or str(uuid4())
    elif isinstance(value, Enum):
        parts = value.value
    elif isinstance(value, str):  # Such as a message's `text`.
        return str.__str__(value)
    elif dataclasses.is_dataclass(value):
        parts = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    else:
        raise NotDurable(
            f"a {kind.__name__} cannot be recorded: use JSON data, a dataclass or a pydantic model"
        )
    if _loaded(name := f"{kind.__module__}:{kind.__qualname__}") is not kind:
        raise NotDurable(f"a {kind.__name__} cannot be recorded: define its class at the top of a module")
    return {"$": name, "value": dump(parts)}


def load(data: Any) -> Any:
    if type(data) is list:
        return [load(each) for each in data]
    if type(data) is not dict:
        return data
    if "$" not in data:
        return {key: load(each) for key, each in data.items()}
    name, parts = data["$"], load(data["value"])
    if name in READERS:
        return READERS[name](parts)
    kind = _loaded(name)
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        return kind.model_construct(**parts)
    if isinstance(kind, type) and issubclass(kind, Enum):
        return kind(parts)
    if not (isinstance(kind, type) and dataclasses.is_dataclass(kind)):
        raise NotDurable(f"the run has recorded a {name}, and the program has not loaded that class")
    value = object.__new__(kind)
    for field, each in parts.items():
        object.__setattr__(value, field, each)
    return value


def gist(value: object) -> str:
    """What a call is known by. It leaves out messages' ids, and all but the class of an unknown object."""
    return json.dumps(_outline(value), sort_keys=True)


def _outline(value: Any) -> Any:
    if type(value) in PLAIN:
        return value
    if isinstance(value, BaseMessage):
        return [value.type, _outline(value.content), _outline(getattr(value, "tool_calls", None))]
    if isinstance(value, dict):
        return {str(key): _outline(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_outline(each) for each in value]
    if type(value) in FORMS:
        return _outline(FORMS[type(value)][0](value))
    if isinstance(value, BaseModel):
        return _outline(dict(value))
    if dataclasses.is_dataclass(value):
        return [_outline(getattr(value, field.name)) for field in dataclasses.fields(value)]
    return value.name if isinstance(value, Enum) else type(value).__name__


def _loaded(name: str) -> object:
    """Nothing is ever imported."""
    module, _, path = name.partition(":")
    parts = path.split(".")
    return functools.reduce(
        lambda at, part: getattr(at, "__dict__", {}).get(part), parts, sys.modules.get(module)
    )
