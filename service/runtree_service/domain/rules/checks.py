"""Checks on single values. Each refusal names the field at fault."""

import gc
import hashlib
import json
import math
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from datetime import date
from typing import Any

from google.protobuf.duration_pb2 import Duration
from google.protobuf.json_format import MessageToDict

from runtree.errors import refusal
from runtree.runs import MAX_VALUE_BYTES
from runtree.v1.payload_pb2 import Payload
from runtree.v1.run_pb2 import RunSpec
from runtree.values import MAX_NESTING, as_doubles, plain

MAX_NAME_BYTES = 256
MAX_LABEL_BYTES = 1024
MAX_SECONDS = 10**9
SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def size(actual: int, limit: int, field: str) -> None:
    if actual > limit:
        raise refusal("TOO_LARGE", f"{actual:,} bytes is over the limit of {limit:,}", field)


def batch(count: int, limit: int, field: str) -> None:
    if count > limit:
        raise refusal("TOO_LARGE", f"{count:,} is over the limit of {limit:,} (max_batch)", field)


def name(text: str, field: str) -> None:
    size(len(text.encode()), MAX_NAME_BYTES, field)
    if "\0" in text:
        raise refusal("INVALID_FIELD", "must not contain a NUL character", field)


def labels(pairs: Mapping[str, str], field: str) -> None:
    for key, value in pairs.items():
        if not key:
            raise refusal("INVALID_FIELD", "a label needs a name", field)
        name(key, field)
        name(value, field)
    size(sum(len(f"{key}={value},".encode()) for key, value in pairs.items()), MAX_LABEL_BYTES, field)


def data(payload: Payload, limit: int, field: str) -> Any:
    """The data as Python has it, if it fits and every reader will see the same. None if it is not set."""
    size(len(payload.json.encode()), limit, field)
    try:
        python = json.loads(payload.json or "null", object_pairs_hook=without_repeats)
        return plain(python, field) if _may_be_flawed(payload.json, python) else python
    except RecursionError:
        raise refusal("TOO_LARGE", f"nested more than {MAX_NESTING} levels deep", field) from None
    except ValueError as error:
        raise refusal("INVALID_FIELD", f"is not JSON: {error}", field) from None


def _may_be_flawed(text: str, python: object) -> bool:
    """Whether `plain` could refuse it. That visits each item in Python, and this a whole level at once."""
    if "NaN" in text or SURROGATE.search(text):
        return True
    level = [python]
    for _ in range(MAX_NESTING):
        if math.inf in level or -math.inf in level:
            return True
        if not (level := gc.get_referents(*level)):  # The items of its lists, and the values of its dicts.
            return False
    return True


def mapping(payload: Payload, limit: int, field: str) -> dict[str, Any]:
    """The same, for a JSON object. Empty if it is not set."""
    python = data(payload, limit, field) if payload.json else {}
    if not isinstance(python, dict):
        raise refusal("INVALID_FIELD", "must be a JSON object", field)
    return python


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key[:100]!r} is there twice")
    return found


def duration(span: Duration, field: str) -> int:
    """In microseconds."""
    if not 0 <= span.seconds <= MAX_SECONDS or span.nanos < 0:
        raise refusal("INVALID_FIELD", f"must be between 0 and {MAX_SECONDS:,} seconds", field)
    return span.ToMicroseconds()


def digest(spec: RunSpec) -> bytes:
    """Of canonical JSON, since protobuf's bytes may differ between releases. Values count as their views."""
    try:
        fields = MessageToDict(spec)
        for name, key in (("params", "params"), ("output_schema", "outputSchema")):
            if fields.pop(f"{key}Payload", None):
                fields[key] = as_doubles(
                    data(getattr(spec, f"{name}_payload"), MAX_VALUE_BYTES, f"spec.{name}")
                )
        return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).digest()
    except ValueError:
        raise refusal("INVALID_FIELD", "holds a number that JSON cannot: NaN or infinity", "spec") from None


def day(text: str, field: str) -> str:
    with suppress(ValueError):
        if date.fromisoformat(text).isoformat() == text:
            return text
    raise refusal("INVALID_FIELD", f"must be a day as YYYY-MM-DD, not {text[:40]!r}", field)
