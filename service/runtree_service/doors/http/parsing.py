"""Turns an HTTP request's body, query, path and headers into a message, or refuses it."""

import json
from typing import Any

from google.protobuf import json_format
from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError, Message
from starlette.requests import ClientDisconnect, Request

from runtree.errors import RuntreeError, refusal
from runtree.runs import MAX_REQUEST_BYTES
from runtree_service.api.gate import Method
from runtree_service.domain.rules.checks import without_repeats
from runtree_service.doors.protojson import keep_values_exact
from runtree_service.lanes import Threads

MAX_BODY_BYTES = 4 * 1024 * 1024  # Of MCP and A2A, whose libraries parse on the event loop.
# Protobuf takes long over each. More go in a payload, which is one string.
MAX_BODY_VALUES = 140_000
QUICK_BODY_BYTES = 16 * 1024

Query = list[tuple[str, str]]


class Parser:
    """Protobuf parses JSON slowly, so large bodies take turns on a thread."""

    def __init__(self) -> None:
        self._thread = Threads(1, "parser")

    async def message(self, method: Method, request: Request) -> Message:
        return await self.json(method, await read_body(request, MAX_REQUEST_BYTES), request)

    async def json(self, method: Method, body: bytes, request: Request | None = None) -> Message:
        """With a `request` to /v1, its query, path and headers give fields too, and values stay exact."""
        if len(body) <= QUICK_BODY_BYTES:
            return _parse(method, request, body)
        return await self._thread.run(_parse, method, request, body)


async def read_body(request: Request, limit: int = MAX_BODY_BYTES) -> bytes:
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise refusal("TOO_LARGE", f"the request is over the limit of {limit:,} bytes")
    except ClientDisconnect:
        raise refusal("INVALID_FIELD", "the request's body was cut off") from None
    return bytes(body)


def check_values(body: bytes) -> None:
    if _count_values(body) > MAX_BODY_VALUES:
        raise refusal("TOO_LARGE", f"the request is over the limit of {MAX_BODY_VALUES:,} JSON values")


def from_url(method: Method, request: Request, query: Query) -> Message:
    """For a request whose body is no message."""
    return _parse(method, request, b"", query)


def _parse(method: Method, request: Request | None, body: bytes, query: Query | None = None) -> Message:
    check_values(body)
    if body and not body.lstrip().startswith(b"{"):
        raise refusal("INVALID_FIELD", "the body must be a JSON object")
    message, fields = method.request(), dict[str, Any]()
    try:
        given = json.loads(body.decode() or "{}", object_pairs_hook=without_repeats)
        if request:
            keep_values_exact(given, message.DESCRIPTOR)
        json_format.ParseDict(given, message)
        if request:
            for name, value in request.query_params.multi_items() if query is None else query:
                _set(fields, message.DESCRIPTOR, name, value)  # type: ignore[arg-type]
            json_format.ParseDict(fields, message)
            json_format.ParseDict(_overrides(method, request), message)
        # JSON can nest deeper than protobuf can read back, and gRPC's door would refuse that too.
        return method.request.FromString(message.SerializeToString())
    except RuntreeError:
        raise
    except (DecodeError, RecursionError):
        raise refusal("INVALID_FIELD", "the request is nested too deeply") from None
    except Exception as error:  # On odd shapes, json_format raises more than ParseError.
        raise refusal("INVALID_FIELD", f"not a {message.DESCRIPTOR.name}: {error}") from None


def _count_values(body: bytes) -> int:
    """Roughly, and without parsing: by the commas and brackets outside strings."""
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    outside = b"".join(unescaped.split(b'"', 4 * MAX_BODY_VALUES)[::2])  # More quotes are too many values.
    return max(outside.count(b","), outside.count(b"[") + outside.count(b"{"))


def _overrides(method: Method, request: Request) -> dict[str, Any]:
    overrides = dict(request.path_params)
    if method.name == "CreateRun" and "idempotency-key" in request.headers:
        overrides["idempotency_key"] = request.headers["idempotency-key"]
    if method.name.startswith("Watch") and (last := request.headers.get("last-event-id")):
        overrides["after_sequence" if method.name == "WatchRun" else "after_position"] = last
    return overrides


def _set(fields: dict[str, Any], kind: Descriptor, path: str, value: str) -> None:
    """One query parameter, such as `filter.statuses` or `filter.labels.team`."""
    name, _, rest = path.partition(".")
    field = kind.fields_by_name.get(name) or kind.fields_by_camelcase_name.get(name)
    if field is None or (rest and not field.message_type):
        raise refusal("INVALID_FIELD", f"{kind.name} has no field {path!r}")
    if field.message_type and field.name in fields and isinstance(fields[field.name], dict) != bool(rest):
        raise refusal("INVALID_FIELD", "is given both whole and in parts", field.name)
    if rest and field.is_repeated:
        fields.setdefault(field.name, {})[rest] = value
    elif rest and field.message_type:
        _set(fields.setdefault(field.name, {}), field.message_type, rest, value)
    elif field.message_type and not field.message_type.full_name.startswith("google."):
        raise refusal("INVALID_FIELD", f"name a part of it, as in {name}.NAME=VALUE", field.name)
    elif field.is_repeated:
        fields.setdefault(field.name, []).append(value)
    else:
        is_flag = field.type == FieldDescriptor.TYPE_BOOL
        fields[field.name] = {"true": True, "false": False}.get(value, value) if is_flag else value
