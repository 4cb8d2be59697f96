"""MCP at /mcp. It keeps no sessions, so any replica can answer any request."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import Any

import anyio
import pydantic_core
from mcp.server.streamable_http import check_accept_headers
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.shared.dispatcher import as_request_id
from mcp.types import INTERNAL_ERROR, INVALID_REQUEST
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from runtree.errors import NotFound, RuntreeError, refusal
from runtree.runs import MAX_RESPONSE_BYTES
from runtree_service.api.gate import Gate
from runtree_service.domain.commands.access import READ, WRITE
from runtree_service.doors.heartbeats import Heartbeats
from runtree_service.doors.http.gateway import HTTP_STATUSES
from runtree_service.doors.http.parsing import check_values, read_body
from runtree_service.doors.mcp.catalog import RPCS
from runtree_service.doors.mcp.exchange import WITH_FORMS, Exchange
from runtree_service.doors.mcp.link import declares_forms, offers_forms
from runtree_service.doors.mcp.tools import Context, new_server
from runtree_service.settings import Settings

CHALLENGES = {"UNAUTHENTICATED": "Bearer", "FORBIDDEN": 'Bearer error="insufficient_scope"'}


@asynccontextmanager
async def open_door(gate: Gate, settings: Settings) -> AsyncIterator[ASGIApp]:
    library = StreamableHTTPSessionManager(new_server(_link), json_response=True, stateless=True)
    async with library.run():
        yield _Door(gate, library.handle_request, settings.heartbeat_seconds)


def refuse(scope: Scope, error: RuntreeError) -> ASGIApp:
    return _refusal(error, None, None)


def _refusal(error: RuntreeError, request_id: int | str | None, challenge: str | None) -> ASGIApp:
    status = 413 if error.reason == "TOO_LARGE" else HTTP_STATUSES.get(error.code, 500)
    status = 406 if error.field == "Accept" else status
    code = INVALID_REQUEST if status < 500 else INTERNAL_ERROR
    said = {"code": code, "message": str(error), "data": {"reason": error.reason}}
    headers = {"WWW-Authenticate": challenge} if challenge else None
    return JSONResponse({"jsonrpc": "2.0", "id": request_id, "error": said}, status, headers)


class _Door:
    def __init__(self, gate: Gate, library: ASGIApp, heartbeat: float) -> None:
        self._gate, self._library, self._heartbeat = gate, library, heartbeat
        # The body says which tool it is, so at first the scope of any will do.
        self._any_tool = replace(gate.methods["GetRun"], name="MCP", scopes=(READ, WRITE))
        self._shown: dict[str, asyncio.Future[str]] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, request_id = Request(scope, receive), None
        try:
            if scope["path"] not in ("/mcp", "/mcp/"):
                raise NotFound("NOT_FOUND", "MCP is at /mcp")
            caller = await self._gate.admit(self._any_tool, request.headers)
            caller = replace(caller, max_message_bytes=MAX_RESPONSE_BYTES)
            takes_json, takes_events = check_accept_headers(request)
            if request.method == "POST" and not takes_json:  # The library would not say.
                raise refusal("INVALID_FIELD", "must allow application/json", "Accept")
            check_values(body := await read_body(request))
            in_session = request.headers.get("mcp-session-id", "").startswith(WITH_FORMS)
            exchange = scope["exchange"] = Exchange(self._gate, caller, send, self._shown, in_session)
            match _peek(body):
                case {"method": "tools/call", "params": {"name": str(tool)}, **rest} if tool in RPCS:
                    request_id = as_request_id(rest.get("id"))
                    caller.require(*self._gate.methods[RPCS[tool]].scopes)
                case {"method": "initialize", "params": {"capabilities": {"elicitation": dict(modes)}}}:
                    exchange.new_session = offers_forms(modes)
                case {"id": str(form_id), **reply} if in_session and "method" not in reply:
                    await exchange.take_reply(form_id, reply.get("result"))
        except RuntreeError as error:
            await _refusal(error, request_id, CHALLENGES.get(error.reason))(scope, receive, send)
            return

        unread = asyncio.Queue[Message]()
        unread.put_nowait({"type": "http.request", "body": body})

        async def until_gone() -> None:
            await receive()
            both.cancel_scope.cancel()  # A host that has died must not leave its wait behind.

        heartbeats = Heartbeats(self._heartbeat if takes_events else None, exchange.beat)
        async with heartbeats, anyio.create_task_group() as both:
            both.start_soon(until_gone)
            await self._library(scope, unread.get, exchange.send_on)
            both.cancel_scope.cancel()


def _peek(body: bytes) -> Any:
    with suppress(ValueError):  # The library says what is wrong with it.
        return pydantic_core.from_json(body)


def _link(ctx: Context) -> Exchange:
    assert ctx.request
    exchange: Exchange = ctx.request.scope["exchange"]
    exchange.forms_declared |= declares_forms(ctx)
    return exchange
