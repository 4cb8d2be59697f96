"""The files of a task on their way out. A view only names them, each in a part with its id as the URL."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any, TypeVar

from a2a.types import a2a_pb2 as a2a

from runtree.errors import NotFound
from runtree.v1.file_pb2 import ReadFileRequest

Told = TypeVar("Told", bound=a2a.Task | a2a.TaskStatusUpdateEvent | a2a.TaskArtifactUpdateEvent)

MAX_INLINE_BYTES = 8 * 2**20  # In one answer.


class Files:
    """For one request. `root` is the address of the server's HTTP API."""

    def __init__(self, root: str, read: Callable[[ReadFileRequest], AsyncGenerator[Any]]) -> None:
        self._root, self._read = root, read

    def link(self, task: a2a.Task) -> None:
        """Each file gets the address at which a caller's token reads it."""
        for parts in [each.parts for each in task.artifacts] + [each.parts for each in task.history]:
            for part in parts:
                self._link(part, task.id)

    async def sent(self, told: Told) -> Told:
        """The same, but an answer's files come inline as far as there is room."""
        if isinstance(told, a2a.Task):
            await self._inline([part for artifact in told.artifacts for part in artifact.parts], told.id)
            self.link(told)
        elif isinstance(told, a2a.TaskArtifactUpdateEvent):
            await self._inline(list(told.artifact.parts), told.task_id)
            for part in told.artifact.parts:
                self._link(part, told.task_id)
        return told

    def _link(self, part: a2a.Part, task_id: str) -> None:
        if part.HasField("url"):
            part.url = f"{self._root}/v1/files/{part.url}?run_id={task_id}"

    async def _inline(self, parts: list[a2a.Part], task_id: str) -> None:
        room = MAX_INLINE_BYTES
        for part in (part for part in parts if part.HasField("url")):
            data = await self._bytes(ReadFileRequest(file_id=part.url, run_id=task_id), room)
            if data is not None:
                part.raw, room = data, room - len(data)

    async def _bytes(self, request: ReadFileRequest, room: int) -> bytes | None:
        pieces = []
        try:
            async with aclosing(self._read(request)) as responses:
                async for response in responses:
                    if response and response.size > room:
                        return None
                    pieces.append(response.data if response else b"")
        except NotFound:  # A model's answer can name anything. The rest of it must still get through.
            return None
        return b"".join(pieces)
