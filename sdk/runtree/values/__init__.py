"""Python data to and from exact JSON, refusing whatever would change on the way."""

import dataclasses
import json
import math
import sys
from collections.abc import Mapping
from typing import Any

from google.protobuf.struct_pb2 import Struct, Value

from runtree.errors import refusal
from runtree.v1.payload_pb2 import Payload
from runtree.values import files

# From here on, a double cannot tell a whole number from its neighbours.
EXACT_BELOW = 2**53
# For the sake of views: protobuf stops at 100 nested messages, and one JSON object takes three.
MAX_NESTING = 24

_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
_decode = json.JSONDecoder().decode
_decode_files = json.JSONDecoder(object_hook=files.revived).decode


def to_payload(data: object, field: str) -> Payload:
    """A refusal names `field`, or the part of it that is at fault."""
    return Payload(json=to_json(data, field))


def object_payload(data: object, field: str) -> Payload:
    """For params, state and schemas, which are JSON objects."""
    payload = to_payload(data, field)
    if not payload.json.startswith("{"):
        raise refusal("INVALID_FIELD", f"must be a mapping, not a {type(data).__name__}", field)
    return payload


def from_payload(payload: Payload) -> Any:
    """None if the field is not set."""
    if not payload.json and payload.HasField("blob"):
        raise refusal(
            "TOO_LARGE", f"the value has {payload.blob.size:,} bytes, and was left out: read its blob"
        )
    return from_json(payload.json) if payload.json else None


def to_json(data: object, field: str) -> str:
    return write(plain(data, field))


def from_json(text: str | bytes) -> Any:
    return _decode(text if isinstance(text, str) else text.decode())


def with_files(text: str | bytes) -> Any:
    """JSON as users' code gets it, where a file is a `File`. None if there is no text."""
    text = text if isinstance(text, str) else text.decode()
    return (_decode_files if files.KEY in text else _decode)(text) if text else None


def write(data: Any) -> str:
    """For data that is plain already."""
    return _encode(data)


def plain(data: object, field: str, depth: int = 0) -> Any:
    """`data` as JSON's dicts, lists and scalars. Dataclasses and pydantic models become dicts."""
    if data is None:
        return None
    if isinstance(data, str):
        return data if data.isascii() else check_text(data, field)
    if isinstance(data, int | float):
        return data if -EXACT_BELOW < data < EXACT_BELOW else _check_number(data, field)
    if depth >= MAX_NESTING:
        raise refusal("TOO_LARGE", f"nested more than {MAX_NESTING} levels deep", field)
    if isinstance(data, Mapping):
        return {_key(key, field): plain(item, f"{field}.{key}", depth + 1) for key, item in data.items()}
    if isinstance(data, list | tuple):
        return [plain(item, f"{field}[{i}]", depth + 1) for i, item in enumerate(data)]
    if isinstance(data, files.File):
        return data.to_json()
    if hasattr(data, "model_dump"):
        from runtree.values.models import dump_model  # It loads pydantic, which whoever has a model has done.

        return plain(dump_model(data, field), field, depth)
    if dataclasses.is_dataclass(data):
        return plain({f.name: getattr(data, f.name) for f in dataclasses.fields(data)}, field, depth)
    if hasattr(data, "get_secret_value"):
        raise refusal("INVALID_FIELD", "a secret is never stored: get it where it is used", field)
    raise refusal("INVALID_FIELD", f"a {type(data).__name__} cannot be stored as JSON", field)


def is_plain(data: object, depth: int = 0) -> bool:
    """Whether JSON can hold it with no conversion, but for tuples."""
    if isinstance(data, dict):
        return all(isinstance(key, str) for key in data) and is_plain(list(data.values()), depth)
    if isinstance(data, list | tuple):
        return depth < MAX_NESTING and all(is_plain(item, depth + 1) for item in data)
    return data is None or isinstance(data, str | int | float)


def canonical(payload: Payload) -> str:
    """Text that is the same for a value, for its view, and with its keys in any order."""
    return json.dumps(as_doubles(from_payload(payload)), sort_keys=True) if payload.json else ""


def as_doubles(data: Any) -> Any:
    """With each whole number as a float, if that holds it."""
    if isinstance(data, dict):
        return {key: as_doubles(item) for key, item in data.items()}
    if isinstance(data, list):
        return [as_doubles(item) for item in data]
    return float(data) if type(data) is int and abs(data) < EXACT_BELOW else data


def from_struct(view: Struct | Value) -> Any:
    """Reads a view, which has neither an order of keys nor whole floats."""
    if isinstance(view, Struct):  # Protobuf's map order differs between processes.
        return {key: from_struct(view.fields[key]) for key in sorted(view.fields)}
    match kind := view.WhichOneof("kind"):
        case "struct_value":
            return from_struct(view.struct_value)
        case "list_value":
            return [from_struct(item) for item in view.list_value.values]
        case "number_value":
            return as_integers(view.number_value)
        case "string_value" | "bool_value":
            return getattr(view, kind)
        case _:
            return None


def as_integers(data: Any) -> Any:
    """For JSON that was written from a view, where `2.0` may have been 2."""
    if isinstance(data, dict):
        return {key: as_integers(item) for key, item in data.items()}
    if isinstance(data, list):
        return [as_integers(item) for item in data]
    return int(data) if isinstance(data, float) and data.is_integer() and abs(data) < EXACT_BELOW else data


def check_text(text: str, field: str) -> str:
    if not isinstance(text, str):
        raise refusal("INVALID_FIELD", f"must be text, not a {type(text).__name__}", field)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise refusal("INVALID_FIELD", f"is not valid Unicode at character {error.start}", field) from None
    return text


def _key(key: object, field: str) -> str:
    if not isinstance(key, str):
        raise refusal("INVALID_FIELD", f"the key {key!r} is not a string", field)
    return check_text(key, field)


def _check_number(number: int | float, field: str) -> int | float:
    digits = sys.int_info.default_max_str_digits  # Python reads no longer number.
    if isinstance(number, float) and not math.isfinite(number):
        raise refusal("INVALID_FIELD", f"{number} is not a JSON number", field)
    if isinstance(number, int) and number.bit_length() > 3 * digits and abs(number) >= 10**digits:
        raise refusal("TOO_LARGE", f"a whole number may have at most {digits:,} digits", field)
    return number
