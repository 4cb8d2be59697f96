"""A2A's parts to and from text, data and files."""

from collections.abc import Iterable

from a2a.types import a2a_pb2 as a2a
from a2a.utils.errors import ContentTypeNotSupportedError
from google.protobuf.struct_pb2 import Value

from runtree.errors import refusal
from runtree.runs import MAX_VALUE_BYTES
from runtree.v1 import file_pb2 as pb
from runtree.v1.payload_pb2 import Payload
from runtree.values.files import File, checked_type
from runtree.values.structs import refuse_rounded
from runtree_service.domain.rules import checks
from runtree_service.engine.user_files import in_json

MEDIA_TYPES = ("text/plain", "application/json", "application/pdf", "image/*", "*/*")
MAX_PARTS = 1000


def read(message: a2a.Message) -> tuple[str, Payload | None, list[a2a.Part]]:
    """The text parts as lines, the one data part, and the parts that are files."""
    for field in ("message_id", "role", "parts"):
        if not getattr(message, field):
            raise refusal("INVALID_FIELD", "is required", f"message.{field}")
    if len(message.parts) > MAX_PARTS:
        raise refusal("TOO_LARGE", f"is over the limit of {MAX_PARTS:,} parts", "message.parts")
    for part in message.parts:
        if part.WhichOneof("content") is None:
            raise refusal("INVALID_FIELD", "a part needs text, data or raw bytes", "message.parts")
        if part.HasField("url"):
            raise ContentTypeNotSupportedError("Runtree fetches no URL: send the file's bytes as `raw`")
        if part.HasField("raw"):
            checked_type(part.filename, part.media_type, "message.parts.")
        elif not _is_supported(part.media_type):
            raise ContentTypeNotSupportedError("a part of this media type must be a file, with `raw`")
    text = "\n".join(part.text for part in message.parts if part.HasField("text"))
    data = [Payload(json=part.data.string_value) for part in message.parts if part.HasField("data")]
    if len(data) > 1:
        raise refusal("INVALID_FIELD", "only one part may be data", "message.parts")
    for payload in data:
        refuse_rounded(checks.data(payload, MAX_VALUE_BYTES, "message.parts"), "message.parts")
    return text, data[0] if data else None, [part for part in message.parts if part.HasField("raw")]


def write(text: str, data: Payload | None = None, files: Iterable[pb.File] = ()) -> list[a2a.Part]:
    """At least one part, as A2A demands. The files in the data follow it, for `Files` to fill in."""
    json = data.json if data else ""
    written = [a2a.Part(text=text)] * bool(text) + [a2a.Part(data=Value(string_value=json))] * bool(json)
    named: list[pb.File | File] = [*files, *dict.fromkeys(in_json(json))]
    written += [a2a.Part(url=file.file_id, filename=file.name, media_type=file.media_type) for file in named]
    return written or [a2a.Part(text="")]


def _is_supported(media_type: str) -> bool:
    kind = media_type.partition(";")[0].strip().lower()
    return not kind or kind.startswith("text/") or kind.endswith(("/json", "+json"))
