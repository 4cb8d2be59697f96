"""UploadFile and ReadFile as plain HTTP, where the body is the file."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from functools import partial
from typing import Any
from urllib.parse import quote

from starlette.background import BackgroundTask
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from runtree.errors import RuntreeError, refusal
from runtree.v1.file_pb2 import UploadFileRequest
from runtree.values import files
from runtree_service.api.gate import UPLOAD, Gate
from runtree_service.doors.http.gateway import error_response
from runtree_service.doors.http.parsing import from_url
from runtree_service.doors.protojson import to_json

# What curl and browsers send when they are told nothing.
VAGUE_TYPES = ("application/x-www-form-urlencoded", files.UNKNOWN_TYPE)


def routes(gate: Gate) -> list[Route]:
    return [
        Route("/v1/files", partial(_upload, gate), methods=["POST"]),
        Route("/v1/files/{file_id}", partial(_download, gate), methods=["GET"]),
    ]


async def _upload(gate: Gate, request: Request) -> Response:
    method, kind = gate.methods[UPLOAD], request.headers.get("content-type", "")
    try:
        caller = await gate.admit(method, request.headers)
        first: Any = from_url(method, request, request.query_params.multi_items())
        if kind.lower().startswith("multipart/form-data"):
            raise refusal("INVALID_FIELD", "send the file itself as the body, not a form: use curl -T")
        if not first.media_type and kind.partition(";")[0] not in VAGUE_TYPES:
            first.media_type = kind
        files.check_size(int(request.headers.get("content-length", 0)))
        async with aclosing(_pieces(first, request)) as pieces:
            return Response(to_json(await gate.upload(pieces, caller)), media_type="application/json")
    except RuntreeError as error:
        return error_response(error)


async def _pieces(first: UploadFileRequest, request: Request) -> AsyncGenerator[UploadFileRequest]:
    yield first
    try:
        async for chunk in request.stream():
            if chunk:
                yield UploadFileRequest(data=chunk)
    except ClientDisconnect:
        raise refusal("INVALID_FIELD", "the request's body was cut off") from None


async def _download(gate: Gate, request: Request) -> Response:
    method, query = gate.methods["ReadFile"], request.query_params
    try:
        caller = await gate.admit(method, request.headers)
        asked: Any = from_url(method, request, [pair for pair in query.multi_items() if pair[0] != "name"])
        pieces: AsyncGenerator[Any] = gate.stream(method, asked, caller)
        first = await anext(pieces, None)  # So that a refusal still gets its HTTP status.
    except RuntreeError as error:
        return error_response(error)

    async def body() -> AsyncIterator[bytes]:
        """A fault from here on breaks the connection, short of the length that was promised."""
        async with aclosing(pieces):
            if first:
                yield first.data
            async for piece in pieces:
                yield piece.data

    async def close() -> None:
        await pieces.aclose()

    name = quote(query.get("name", asked.file_id)[: files.MAX_NAME_CHARS], safe="", errors="replace")
    headers = {
        "Content-Length": str(first.size - asked.offset if first else 0),
        # Anybody may have made it, so no browser is to show it or run it.
        "Content-Disposition": f"attachment; filename*=UTF-8''{name}",
        "Content-Security-Policy": "default-src 'none'; sandbox",
        "Cache-Control": "no-store",
        "X-Accel-Buffering": "no",  # Or nginx copies it to its disk.
    }
    return StreamingResponse(body(), 200, headers, files.UNKNOWN_TYPE, BackgroundTask(close))
