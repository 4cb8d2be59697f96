"""A2A's parts to and from text and data."""

from a2a.types import a2a_pb2 as a2a
from a2a.utils.errors import ContentTypeNotSupportedError
from google.protobuf.struct_pb2 import Value

from runtree.errors import refusal
from runtree.runs import MAX_VALUE_BYTES
from runtree.v1.payload_pb2 import Payload
from runtree.values.structs import refuse_rounded
from runtree_service.domain.rules import checks

MEDIA_TYPES = ("text/plain", "application/json")
MAX_PARTS = 1000


def read(message: a2a.Message) -> tuple[str, Payload | None]:
    """The text parts as lines, and the one data part."""
    for field in ("message_id", "role", "parts"):
        if not getattr(message, field):
            raise refusal("INVALID_FIELD", "is required", f"message.{field}")
    if len(message.parts) > MAX_PARTS:
        raise refusal("TOO_LARGE", f"is over the limit of {MAX_PARTS:,} parts", "message.parts")
    for part in message.parts:
        if part.WhichOneof("content") is None:
            raise refusal("INVALID_FIELD", "a part needs text or data", "message.parts")
        if part.HasField("raw") or part.HasField("url") or not _is_supported(part.media_type):
            raise ContentTypeNotSupportedError("only text and JSON data are supported, and no files")
    text = "\n".join(part.text for part in message.parts if part.HasField("text"))
    data = [Payload(json=part.data.string_value) for part in message.parts if part.HasField("data")]
    if len(data) > 1:
        raise refusal("INVALID_FIELD", "only one part may be data", "message.parts")
    for payload in data:
        refuse_rounded(checks.data(payload, MAX_VALUE_BYTES, "message.parts"), "message.parts")
    return text, data[0] if data else None


def write(text: str, data: Payload | None = None) -> list[a2a.Part]:
    """At least one part, as A2A demands."""
    if data is None or not data.json:
        return [a2a.Part(text=text)]
    return [a2a.Part(text=text)] * bool(text) + [a2a.Part(data=Value(string_value=data.json))]


def _is_supported(media_type: str) -> bool:
    kind = media_type.partition(";")[0].strip().lower()
    return not kind or kind.startswith("text/") or kind.endswith(("/json", "+json"))
