"""One user's files, as the event loop sees them."""

import json
import threading
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

from google.protobuf.message import Message

from runtree.errors import RuntreeError, Unavailable, refusal
from runtree.v1 import file_pb2 as pb
from runtree.v1.action_pb2 import Action
from runtree.v1.payload_pb2 import Payload
from runtree.v1.run_pb2 import RunSpec
from runtree.values import file_ids, files
from runtree.values.files import File
from runtree_service.store.blobs.blobs import Stored, Upload, not_found
from runtree_service.store.blobs.holds import TEMPORARY, Holder, Whose
from runtree_service.store.store import Store

T = TypeVar("T")

MAX_SPEC_FILES = 1000


class UserFiles:
    """`holder` keeps what is written or checked here, until an event names it."""

    __slots__ = ("_holder", "_store", "_whose")

    def __init__(self, store: Store, whose: Whose, holder: Holder = TEMPORARY) -> None:
        self._store, self._whose, self._holder = store, whose, holder

    async def find(self, file_id: str) -> Stored:
        return await self._store.call(self._store.blobs.find, self._whose, file_id)

    async def chunks(self, file_id: str, offset: int = 0) -> AsyncGenerator[bytes]:
        """What is skipped is read too, since only the whole can be checked."""
        parts = self._store.blobs.parts(await self.find(file_id))
        while part := await self._store.call_blobs(next, parts, b""):
            if offset < len(part):
                yield part[offset:]
            offset = max(offset - len(part), 0)

    async def read(self, file: pb.File) -> bytes:
        """All of it, which is never more than its caller has made room for."""
        if (size := (await self.find(file.file_id)).size) != file.size:
            raise refusal("INVALID_FIELD", f"the size of {file.file_id} must be given as {size}", "files")
        return await self.get(file.file_id)

    async def get(self, file_id: str) -> bytes:
        return await self._store.call_blobs(self._store.blobs.read, self._whose, file_id)

    async def put(self, data: bytes) -> str:
        """Returns its id. It holds the files that it names."""
        return await self._store.call_blobs(self._store.blobs.put, self._whose, self._holder, data)

    async def hold(self, file_id: str) -> bool:
        """False if the user has no such file, or only a damaged one, which a write would replace."""
        return await self._store.call_blobs(self._store.blobs.hold_whole, self._whose, self._holder, file_id)

    async def keep(self, file: File) -> None:
        if not await self.hold(file.file_id):
            await self.write(file.stream(), file.file_id)

    async def write(self, chunks: AsyncIterable[bytes], expected_id: str = "") -> tuple[str, int]:
        """Returns the file's id and size. Nothing is left of one that is refused or cut off."""
        store, in_turn, gathered = self._store, threading.Lock(), bytearray()

        async def call(method: Callable[..., T], *args: object) -> T:
            def alone() -> T:
                with in_turn:  # A write that was cancelled is still at work in its thread.
                    return method(*args)

            return await store.call_blobs(alone)

        upload = await store.call(Upload, store.blobs, self._whose)
        try:
            async for chunk in chunks:
                files.check_size(upload.size + len(gathered) + len(chunk))
                gathered += chunk
                if len(gathered) >= files.CHUNK_BYTES:
                    await call(upload.write, gathered)
                    gathered = bytearray()
            await call(upload.write, gathered)
            if expected_id not in ("", upload.id):
                why = f"the {upload.size:,} bytes that came are not those of {expected_id[:100]}"
                raise refusal("INVALID_FIELD", f"{why}: the file was cut short, or has changed", "data")
            return await call(upload.finish, self._holder), upload.size
        finally:
            with suppress(RuntreeError):
                await call(upload.close)

    async def check(self, request: Message) -> None:
        """Refuses a file that the user does not have. Those of a spec get their real sizes, in place."""
        if named := await self._store.call(lambda: list(named_in(request))):
            await self._store.call(self._check, named)

    async def check_action(self, action: Action) -> None:
        """The refusal goes with the action, to be recorded as the call's answer."""
        try:
            if may_name_files(action) and not action.HasField("refusal"):
                await self.check(action.spawn if action.HasField("spawn") else action.send)
        except Unavailable:
            raise
        except RuntreeError as error:
            action.refusal.CopyFrom(error.to_proto())

    def _check(self, named: list[tuple[str, pb.File | File]]) -> None:
        blobs, ids = self._store.blobs, {file.file_id for _, file in named if file_ids.is_id(file.file_id)}
        blobs.hold(self._whose, self._holder, ids)
        sizes = blobs.sizes(self._whose, ids)
        for field, file in named:
            if (size := sizes.get(file.file_id)) is None:
                raise refusal("FILE_NOT_FOUND", not_found(file.file_id).message, field)
            media_type = files.checked_type(file.name, file.media_type, f"{field}.")
            if isinstance(file, pb.File):
                file.size, file.media_type = size, media_type
            elif file.size != size:
                raise refusal("INVALID_FIELD", f"the size of {file.file_id} must be given as {size}", field)


def may_name_files(request: Any) -> bool:
    """Quick, since few requests do. Of actions, only a spawn and a send count."""
    if isinstance(request, Action) and request.WhichOneof("kind") not in ("spawn", "send"):
        return False
    if files.KEY.encode() in request.SerializeToString():
        return True
    inner = getattr(request, "schedule", None) or getattr(request, "spawn", None) or request
    return any(each.spec.files for each in getattr(inner, "children", [inner]) if hasattr(each, "spec"))


def named_in(message: Message, path: str = "") -> Iterator[tuple[str, pb.File | File]]:
    """Each file of a request, with its field."""
    if isinstance(message, RunSpec) and len(message.files) > MAX_SPEC_FILES:
        raise refusal("TOO_LARGE", f"a run may be given {MAX_SPEC_FILES:,} files", f"{path}files")
    for field, value in message.ListFields():
        for i, item in enumerate(value if field.is_repeated else [value]):
            name = path + field.name.removesuffix("_payload") + (f"[{i}]" if field.is_repeated else "")
            if isinstance(item, pb.File):
                yield name, item
            elif isinstance(item, Payload):
                yield from ((name, file) for file in in_json(item.json))
            elif isinstance(item, Message):
                yield from named_in(item, f"{name}.")


def in_json(text: str) -> list[File]:
    found: list[File] = []

    def note(data: dict[str, Any]) -> dict[str, Any]:
        if isinstance(file := files.revived(data), File):
            found.append(file)
        return data

    if files.KEY in text:
        with suppress(ValueError, RecursionError):  # The domain says what is wrong with it.
            json.loads(text, object_hook=note)
    return found
