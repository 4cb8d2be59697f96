"""The services for browsers, in protobuf's JSON, with watches as server-sent events."""

import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from functools import partial
from typing import Any

from google.protobuf.message import Message
from sse_starlette import EventSourceResponse
from starlette.background import BackgroundTask
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from runtree.errors import RuntreeError
from runtree.v1.run_service_pb2 import WatchRunResponse, WatchRunsResponse
from runtree_service.api.gate import Gate, Method
from runtree_service.doors.http.parsing import Parser
from runtree_service.doors.protojson import to_dict, to_json
from runtree_service.doors.statuses import to_headers
from runtree_service.settings import Settings

ROUTES = [
    ("GET", "/v1/agents", "ListAgents"),
    ("POST", "/v1/runs", "CreateRun"),
    ("GET", "/v1/runs", "ListRuns"),
    ("GET", "/v1/runs/events", "WatchRuns"),
    ("GET", "/v1/runs/{run_id}", "GetRun"),
    ("GET", "/v1/runs/{run_id}/events", "WatchRun"),
    ("POST", "/v1/runs/{run_id}/cancel", "CancelRun"),
    ("POST", "/v1/runs/{run_id}/pause", "PauseRun"),
    ("POST", "/v1/runs/{run_id}/resume", "ResumeRun"),
    ("GET", "/v1/schedules", "ListSchedules"),
    ("GET", "/v1/schedules/{name}", "GetSchedule"),
    ("GET", "/v1/schedules/{name}/slots", "ListSlots"),
]
HTTP_STATUSES = {
    "INVALID_ARGUMENT": 400,
    "FAILED_PRECONDITION": 400,
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "ALREADY_EXISTS": 409,
    "RESOURCE_EXHAUSTED": 429,
    "UNAVAILABLE": 503,
}
# The id of a run's result. EventSource reconnects after every stream, until it gets a 204.
END = "end"


def routes(gate: Gate, settings: Settings) -> list[Route]:
    handle = partial(_handle, gate, Parser(), settings.heartbeat_seconds)
    return [Route(path, partial(handle, gate.methods[name]), methods=[verb]) for verb, path, name in ROUTES]


def error_response(error: RuntreeError) -> Response:
    return JSONResponse(_error(error), HTTP_STATUSES.get(error.code, 500), to_headers(error))


async def _handle(gate: Gate, parser: Parser, heartbeat: float, method: Method, request: Request) -> Response:
    try:
        caller = await gate.admit(method, request.headers)
        if method.name == "WatchRun" and request.headers.get("last-event-id") == END:
            return Response(status_code=204)
        message = await parser.message(method, request)
        if not method.streams:
            return Response(to_json(await gate.call(method, message, caller)), media_type="application/json")
        stream = gate.stream(method, message, caller)
        await anext(stream)  # Up to its acceptance, so that a refusal still gets its HTTP status.
        closing = BackgroundTask(partial(_close, stream))
        return EventSourceResponse(_events(stream), ping=heartbeat, background=closing)
    except RuntreeError as error:
        return error_response(error)


async def _events(stream: AsyncGenerator[Message | None]) -> AsyncIterator[dict[str, Any]]:
    yield {"retry": 1000}
    async with aclosing(stream):
        try:
            async for message in stream:
                if isinstance(message, WatchRunsResponse):
                    yield {"id": str(message.position), "data": to_json(message)}
                elif isinstance(message, WatchRunResponse):
                    last = message.page.events[-1] if message.HasField("page") else message.event
                    yield {"id": str(last.sequence or END), "data": to_json(message)}
        except RuntreeError as error:
            yield {"event": "failure", "data": json.dumps(_error(error))}


async def _close(stream: AsyncGenerator[Message | None]) -> None:
    await stream.aclose()


def _error(error: RuntreeError) -> dict[str, Any]:
    return {"error": {"code": error.code, **to_dict(error.to_proto())}}
