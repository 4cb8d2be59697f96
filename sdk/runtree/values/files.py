"""A file as a value. In JSON it is a small object with its id, and its bytes travel apart."""

import asyncio
import hashlib
import os
import re
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple, Self

from runtree.errors import RuntreeError, refusal
from runtree.v1 import file_pb2 as pb
from runtree.values import file_ids

KEY = "@file"
MAX_BYTES, CHUNK_BYTES = 2**30, 2**20
MAX_NAME_CHARS = 255
UNKNOWN_TYPE = "application/octet-stream"
# Not the system's table, since a replay on another machine must come to the same.
MEDIA_TYPES = {
    "csv": "text/csv",
    "gif": "image/gif",
    "html": "text/html",
    "jpeg": "image/jpeg",
    "jpg": "image/jpeg",
    "json": "application/json",
    "md": "text/markdown",
    "pdf": "application/pdf",
    "png": "image/png",
    "txt": "text/plain",
    "webp": "image/webp",
    "xml": "application/xml",
    "zip": "application/zip",
}

_FIELDS = {KEY: str, "name": str, "media_type": str, "size": int | float}
_MEDIA_TYPE = re.compile(r"[\w.+-]{1,100}/[\w.+-]{1,100}(;[ -~]{1,100})?", re.ASCII)
_UNPRINTABLE = re.compile("[\0-\x1f\x7f-\x9f\ud800-\udfff]")


class Source(NamedTuple):
    """Where stored files are read from, by their ids."""

    chunks: Callable[[str], AsyncGenerator[bytes]]
    loop: asyncio.AbstractEventLoop


class Tray:
    """While it is entered, it collects the files that become JSON, and gives its source to those read."""

    __slots__ = ("_token", "files", "source")

    def __init__(self, source: Source | None = None) -> None:
        self.source = source
        self.files: dict[str, File] = {}

    def __enter__(self) -> Self:
        self._token = current_tray.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        current_tray.reset(self._token)


current_tray: ContextVar[Tray | None] = ContextVar("tray", default=None)


class File:
    """Bytes or a `Path`, of up to 1 GiB. It is stored when a run first gets or records it.

    A path is read now, for the file's id, and again when it is stored. `name` defaults to the path's, and
    `media_type` goes by the name's ending.
    """

    __slots__ = ("_data", "file_id", "media_type", "name", "size")
    _data: bytes | Path | Source | None

    def __init__(self, data: bytes | os.PathLike[str], name: str = "", media_type: str = "") -> None:
        if isinstance(data, os.PathLike):
            self._data = path = Path(data).absolute()
            self.file_id, self.size = _measure(path)
            name = name or _UNPRINTABLE.sub("?", path.name)
        elif isinstance(data, bytes | bytearray | memoryview):
            self._data = data = bytes(data)
            self.size = check_size(len(data))
            self.file_id = file_ids.id_of(data)
        else:  # Text may come from anybody, and must never be taken for a path.
            raise TypeError(
                f"a File takes bytes or a Path, not a {type(data).__name__}: use text.encode() or Path(name)"
            )
        self.name, self.media_type = name, checked_type(name, media_type)

    async def read(self) -> bytes:
        """All of it, in memory."""
        return b"".join([chunk async for chunk in self.stream()])

    def read_sync(self) -> bytes:
        """`read`, for a sync step or a `SyncClient`."""
        if not isinstance(self._data, Source):
            return b"".join(map(self._chunk_at, range(0, self.size, CHUNK_BYTES)))
        if asyncio._get_running_loop() is self._data.loop or not self._data.loop.is_running():
            raise RuntimeError("read_sync is for a sync step or a SyncClient: here, use `await file.read()`")
        return asyncio.run_coroutine_threadsafe(self.read(), self._data.loop).result()

    async def stream(self) -> AsyncGenerator[bytes]:
        """A megabyte or two at a time."""
        if isinstance(self._data, Source):
            async with aclosing(self._data.chunks(self.file_id)) as chunks:
                async for chunk in chunks:
                    yield chunk
            return
        for start in range(0, self.size, CHUNK_BYTES):
            is_on_disk = isinstance(self._data, Path)
            yield await asyncio.to_thread(self._chunk_at, start) if is_on_disk else self._chunk_at(start)

    @property
    def is_local(self) -> bool:
        """It was made here, and did not come from a server."""
        return isinstance(self._data, bytes | Path)

    def to_json(self) -> dict[str, Any]:
        if (tray := current_tray.get()) and (self.is_local or self.file_id not in tray.files):
            tray.files[self.file_id] = self
        return {KEY: self.file_id, "name": self.name, "media_type": self.media_type, "size": self.size}

    def to_proto(self) -> pb.File:
        self.to_json()
        return pb.File(file_id=self.file_id, name=self.name, media_type=self.media_type, size=self.size)

    @classmethod
    def from_proto(cls, proto: pb.File) -> Self:
        return cls._stored(proto.file_id, proto.name, proto.media_type, proto.size)

    @classmethod
    def _stored(cls, file_id: str, name: str, media_type: str, size: int) -> Self:
        file, tray = object.__new__(cls), current_tray.get() or Tray()
        file.file_id, file.name, file.media_type, file.size = file_id, name, media_type, size
        file._data = tray.files[file_id]._data if file_id in tray.files else tray.source
        return file

    def _chunk_at(self, start: int) -> bytes:
        if isinstance(self._data, bytes):
            return self._data[start : start + CHUNK_BYTES]
        if not isinstance(self._data, Path):
            raise RuntimeError(f"{self!r} came through no client or run: use client.read_file(file.file_id)")
        try:
            with self._data.open("rb") as opened:
                opened.seek(start)
                if os.fstat(opened.fileno()).st_size == self.size:
                    return opened.read(CHUNK_BYTES)
        except OSError as error:
            raise _unreadable(self._data, f"{error.strerror}: keep it until the file is stored") from None
        raise _unreadable(self._data, "it has changed since the File was made")

    def _as_argument(self) -> tuple[str, str, str]:
        """What a step that is given it is known by."""
        return self.file_id, self.name, self.media_type

    def __eq__(self, other: object) -> bool:
        return isinstance(other, File) and self._as_argument() == other._as_argument()

    def __hash__(self) -> int:
        return hash(self._as_argument())

    def __repr__(self) -> str:
        return f"File({self.file_id}, name={self.name!r}, media_type={self.media_type!r}, size={self.size})"

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @classmethod
    def __get_pydantic_core_schema__(cls, source: object, handler: object) -> Any:
        from pydantic_core import PydanticSerializationUnexpectedValue, core_schema

        def validate(given: object) -> File:
            if not isinstance(file := revived(given) if isinstance(given, dict) else given, File):
                raise ValueError(f"must be a runtree.File, or an object with {KEY}")
            return file

        def write(file: object) -> dict[str, Any]:
            if not isinstance(file, File):  # A union then tries its next choice.
                raise PydanticSerializationUnexpectedValue("expected a File")
            return file.to_json()

        writing = core_schema.plain_serializer_function_ser_schema(write, when_used="json")
        return core_schema.no_info_plain_validator_function(validate, serialization=writing)

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: object, handler: object) -> dict[str, Any]:
        properties = {
            KEY: {"type": "string", "pattern": f"^{file_ids.PATTERN}$"},
            "name": {"type": "string"},
            "media_type": {"type": "string"},
            "size": {"type": "integer"},
        }
        closed = {"required": list(properties), "additionalProperties": False}
        return {"type": "object", "description": "A stored file.", "properties": properties, **closed}


def revived(data: dict[str, Any]) -> File | dict[str, Any]:
    """A JSON object, as the file that it stands for if it does."""
    if KEY not in data or not all(isinstance(item, _FIELDS.get(key, ())) for key, item in data.items()):
        return data
    if not (file_ids.is_id(data[KEY]) and 0 <= (size := data.get("size", 0)) <= MAX_BYTES):
        return data
    name = data.get("name", "")
    return File._stored(data[KEY], name, data.get("media_type") or _type_by(name), int(size))


def check_size(size: int) -> int:
    if size > MAX_BYTES:
        raise refusal("TOO_LARGE", f"the file is over the limit of {MAX_BYTES:,} bytes", "data")
    return size


def checked_type(name: str, media_type: str, path: str = "") -> str:
    """Checks both, and gives the type. `path` leads to them in a request."""
    if not isinstance(name, str) or len(name) > MAX_NAME_CHARS or _UNPRINTABLE.search(name):
        raise refusal(
            "INVALID_FIELD", f"must be one line of up to {MAX_NAME_CHARS} characters", f"{path}name"
        )
    if media_type and not (isinstance(media_type, str) and _MEDIA_TYPE.fullmatch(media_type)):
        why = f"must be like application/pdf, not {media_type!r:.100}"
        raise refusal("INVALID_FIELD", why, f"{path}media_type")
    return media_type or _type_by(name)


def _type_by(name: str) -> str:
    _, dot, ending = name.lower().rpartition(".")
    return MEDIA_TYPES.get(dot and ending, UNKNOWN_TYPE)


def _measure(path: Path) -> tuple[str, int]:
    if path.exists() and not path.is_file():  # A pipe could not be read twice.
        raise _unreadable(path, "it is not a regular file")
    try:
        size = check_size(path.stat().st_size)
        with path.open("rb") as opened:
            return file_ids.PREFIX + hashlib.file_digest(opened, "sha256").hexdigest(), size
    except OSError as error:
        raise _unreadable(path, error.strerror) from None


def _unreadable(path: Path, why: str | None) -> RuntreeError:
    return refusal("INVALID_FIELD", f"cannot read {path}: {why}", "data")
