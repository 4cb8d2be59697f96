"""Moves files to and from a server, for a client and for a worker."""

import asyncio
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing, suppress
from functools import partial

from runtree.client.connection import Connection
from runtree.errors import NotFound, RuntreeError
from runtree.v1.file_pb2 import ReadFileRequest, UploadFileRequest
from runtree.v1.run_service_pb2_grpc import RunServiceStub
from runtree.values.files import File, Source, Tray

UPLOADS_AT_ONCE = 4


class FileMethods:
    """A part of `Client`."""

    _connection: Connection

    async def upload_file(self, file: File) -> File:
        """Stores a file for good. One that is only passed to a run needs no call, and goes with its runs."""
        await upload(self._connection, file, UploadFileRequest())
        proto = file.to_proto()
        with reading(self._connection):
            return File.from_proto(proto)

    async def read_file(self, file_id: str, *, run_id: str = "") -> AsyncGenerator[bytes]:
        """The bytes of a file of yours, or of one that this run's tree names, a piece at a time."""
        async with aclosing(chunks(self._connection, file_id, run_id=run_id)) as pieces:
            async for piece in pieces:
                yield piece


class RemoteShelf:
    """A run's files, for the worker that holds it. With no `worker_id`, for a client that reads it."""

    def __init__(self, connection: Connection, run_id: str, worker_id: str = "") -> None:
        self._connection, self._run_id, self._worker_id = connection, run_id, worker_id

    def chunks(self, file_id: str, offset: int = 0) -> AsyncGenerator[bytes]:
        return chunks(self._connection, file_id, offset, self._run_id, self._worker_id)

    async def keep(self, file: File) -> None:
        await upload(
            self._connection, file, UploadFileRequest(run_id=self._run_id, worker_id=self._worker_id)
        )


def reading(connection: Connection, run_id: str = "") -> Tray:
    """For the files in a run's values."""
    return Tray(Source(partial(chunks, connection, run_id=run_id), asyncio.get_running_loop()))


async def chunks(
    connection: Connection, file_id: str, offset: int = 0, run_id: str = "", worker_id: str = ""
) -> AsyncGenerator[bytes]:
    request = ReadFileRequest(file_id=file_id, offset=offset, run_id=run_id, worker_id=worker_id)
    async with aclosing(connection.stream(RunServiceStub, lambda: ("ReadFile", request))) as pieces:
        async for piece in pieces:
            request.offset += len(data := piece.data)
            yield data


async def upload_local(connection: Connection, files: Iterable[File]) -> None:
    """Before a request that names them."""
    local = list({file.file_id: file for file in files if file.is_local}.values())
    first = UploadFileRequest(temporary=True)
    for start in range(0, len(local), UPLOADS_AT_ONCE):
        await asyncio.gather(*(upload(connection, f, first) for f in local[start : start + UPLOADS_AT_ONCE]))


async def upload(connection: Connection, file: File, options: UploadFileRequest) -> None:
    """Sends no bytes if the user has them already."""
    first = UploadFileRequest(file_id=file.file_id)
    first.MergeFrom(options)
    with suppress(NotFound):
        await connection.call(RunServiceStub, "UploadFile", _Pieces(first))
        return
    pieces = _Pieces(first, file)
    try:
        await connection.call(RunServiceStub, "UploadFile", pieces)
    except RuntreeError as error:
        raise pieces.failure or error from None


class _Pieces:
    """An upload's messages, from the top at each try."""

    def __init__(self, first: UploadFileRequest, file: File | None = None) -> None:
        self.failure: Exception | None = None
        self._first, self._file = first, file

    async def __aiter__(self) -> AsyncGenerator[UploadFileRequest]:
        yield self._first
        if self._file:
            try:
                async for chunk in self._file.stream():
                    yield UploadFileRequest(data=chunk)
            except Exception as error:  # gRPC would hide it. The server refuses what is cut short.
                self.failure = error
