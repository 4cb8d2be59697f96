"""Reads the files of a request, for as long as it is on its way."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from pydantic_ai.messages import ModelMessage

from runtree.admission.permits import Permits
from runtree.errors import RuntreeError, refusal
from runtree.v1.file_pb2 import File
from runtree_service.agents.model import attachments, file_contents
from runtree_service.agents.model.file_contents import Shown, Unreadable
from runtree_service.engine.running.execution import Execution
from runtree_service.settings import Settings

# A replica's requests have two of the largest loads of files in memory, or so many small ones.
PLACES, LARGEST_LOADS = 100, 2
DECODING_AT_ONCE = 2  # An image is far larger once it is decoded.


class FileLoader:
    """Shared by a replica's runs."""

    def __init__(self, settings: Settings) -> None:
        self.limit = settings.max_request_file_bytes
        self._edge = settings.max_image_edge
        self._places, self._gathering = Permits(PLACES), Permits(1)
        self._decoding = Permits(DECODING_AT_ONCE)

    def check_size(self, files: Sequence[File]) -> None:
        if (size := sum(file.size for file in files)) > self.limit:
            why = f"{size:,} bytes are more than max_request_file_bytes lets a model read at once"
            raise refusal("TOO_LARGE", f"{why}, which is {self.limit:,}: split them among runs", "spec.files")

    @asynccontextmanager
    async def room(self, size: int, tenant: str) -> AsyncIterator[None]:
        async with AsyncExitStack() as held:
            async with self._gathering.take(tenant):  # Or two could each hold a part, and wait for the rest.
                for _ in range(min(size * PLACES // LARGEST_LOADS // self.limit + 1, PLACES)):
                    await held.enter_async_context(self._places.take(tenant))
            yield

    async def load(self, execution: Execution, messages: Sequence[ModelMessage]) -> dict[str, Shown]:
        """By their ids. Only the run's own raise: an earlier turn's must not end a conversation."""
        own = [file.file_id for file in execution.run.terms.spec.files]
        loaded = {}
        for file_id, file in {file.file_id: file for file in attachments.of(messages)}.items():
            try:
                data = await execution.files.read(file)
                async with self._decoding.take(execution.run.terms.tenant):
                    loaded[file_id] = await asyncio.to_thread(
                        file_contents.shown, data, file.media_type, self._edge
                    )
            except Unreadable as why:
                if file_id in own:
                    field = f"spec.files[{own.index(file_id)}]"
                    raise refusal("FILE_UNREADABLE", f"{file.name or file_id} {why}", field) from None
                loaded[file_id] = Shown(f"[It is left out, as it {why}.]")
            except RuntreeError as error:
                if file_id in own or error.reason not in ("FILE_NOT_FOUND", "FILE_DAMAGED"):
                    raise
                loaded[file_id] = Shown("[It is left out, as it is no longer stored.]")
        return loaded


@dataclass(frozen=True)
class Load:
    """The queue for a call with files: for a place at its model, and then for room in memory."""

    permits: Permits
    loader: FileLoader
    size: int

    @asynccontextmanager
    async def take(self, tenant: str) -> AsyncIterator[None]:
        async with self.permits.take(tenant), self.loader.room(self.size, tenant):
            yield
