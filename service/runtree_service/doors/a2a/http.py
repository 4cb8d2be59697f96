"""Admits a request under /a2a/, and hands it to the library's dispatcher."""

import asyncio
import logging
from collections.abc import AsyncIterator, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from typing import Any

from a2a.server.context import ServerCallContext
from a2a.server.routes.common import ServerCallContextBuilder
from a2a.server.routes.jsonrpc_dispatcher import JsonRpcDispatcher
from a2a.utils.errors import InvalidRequestError
from sse_starlette import EventSourceResponse
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from runtree.errors import RuntreeError
from runtree_service.api.gate import Gate
from runtree_service.api.streams import connection
from runtree_service.domain.commands.access import READ, WRITE
from runtree_service.doors.a2a import data
from runtree_service.doors.a2a.card import card_response, root_of
from runtree_service.doors.a2a.errors import error_response, refusal_response
from runtree_service.doors.a2a.handler import Handler
from runtree_service.doors.a2a.request import RpcRequest
from runtree_service.doors.a2a.tasks import Tasks
from runtree_service.doors.heartbeats import Heartbeats
from runtree_service.lanes import Threads
from runtree_service.settings import Settings

CARD_PATH = "/.well-known/agent-card.json"
VERSION = "A2A-Version"
MAX_VERSION_CHARS = 100  # The library fails on a number of thousands of digits.


@asynccontextmanager
async def open_door(gate: Gate, settings: Settings) -> AsyncIterator[ASGIApp]:
    """The library logs each bad call, with the caller's text. An app's own use of it stays as it is."""

    def is_anothers(_: logging.LogRecord) -> bool:
        return connection.get() is None

    loggers = [
        logging.getLogger(name) for name in [*logging.root.manager.loggerDict] if name.startswith("a2a.")
    ]
    for logger in loggers:
        logger.addFilter(is_anothers)
    try:
        yield _Door(gate, settings.heartbeat_seconds)
    finally:
        for logger in loggers:
            logger.removeFilter(is_anothers)


def refuse(scope: Scope, error: RuntreeError) -> ASGIApp:
    return refusal_response(error)


class _Door:
    def __init__(self, gate: Gate, heartbeat: float) -> None:
        self._gate, self._thread, self._heartbeat = gate, Threads(1, "a2a"), heartbeat
        # The method is in the body, so either scope admits a caller. `Tasks` requires the right one.
        self._any_method = replace(gate.methods["GetRun"], name="A2A", scopes=(READ, WRITE))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        padding = _Padding(send)
        async with AsyncExitStack() as exits:
            try:
                response = await self._respond(RpcRequest(scope, receive), padding, exits)
            except RuntreeError as error:
                response = refusal_response(error)
            if isinstance(response, EventSourceResponse):
                response.ping_interval = self._heartbeat
            await response(scope, receive, padding.send_on)

    async def _respond(self, request: RpcRequest, padding: "_Padding", exits: AsyncExitStack) -> Response:
        path = request.scope["path"].removeprefix("/a2a/")
        agent = path.removesuffix(CARD_PATH).rstrip("/")
        verbs = ("GET", "HEAD") if path.endswith(CARD_PATH) else ("POST",)
        if request.method not in verbs or not agent:
            why = f"POST to /a2a/AGENT, or GET /a2a/AGENT{CARD_PATH}"
            response = error_response(InvalidRequestError(why), 405 if agent else 404)
            response.headers["Allow"] = ", ".join(verbs)
            return response
        if request.method != "POST":
            return await card_response(self._gate, agent, request)
        caller = await self._gate.admit(self._any_method, request.headers)
        if unreadable := await request.read(self._thread):
            return unreadable
        handler = Handler(Tasks(self._gate, caller, agent, exits), root_of(request))
        dispatcher = JsonRpcDispatcher(handler, _Context(caller.tenant))
        dispatcher.METHOD_TO_MODEL = request.models
        may_block = (await request.json()).get("method") == "SendMessage"
        async with Heartbeats(self._heartbeat if may_block else None, padding.beat):
            response = await _unless_left(dispatcher.handle_requests(request), request.receive)
        return refusal_response(handler.refusal, request.id) if handler.refusal else data.unpacked(response)


class _Padding:
    """JSON may begin with any number of spaces. After the first, an error too has the status 200."""

    def __init__(self, send: Send) -> None:
        self._send, self._has_begun = send, False

    async def beat(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            headers = [(b"content-type", b"application/json"), (b"x-accel-buffering", b"no")]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._send({"type": "http.response.body", "body": b" ", "more_body": True})

    async def send_on(self, message: Message) -> None:
        if not (self._has_begun and message["type"] == "http.response.start"):
            await self._send(message)


class _Context(ServerCallContextBuilder):
    def __init__(self, tenant: str) -> None:
        self._tenant = tenant

    def build(self, request: Request) -> ServerCallContext:
        version = request.headers.get(VERSION) or request.query_params.get(VERSION)
        version = version and version[:MAX_VERSION_CHARS]
        return ServerCallContext(state={"headers": {VERSION: version}}, tenant=self._tenant)


async def _unless_left(answer: Coroutine[Any, Any, Response], receive: Receive) -> Response:
    """A blocking send may wait for days, and must not hold a stream for a caller who has gone."""
    answering, leaving = asyncio.ensure_future(answer), asyncio.ensure_future(receive())
    leaving.add_done_callback(lambda _: answering.cancel())
    try:
        return await answering
    except asyncio.CancelledError:
        if not leaving.done():
            raise
        return Response(status_code=204)
    finally:
        leaving.cancel()
