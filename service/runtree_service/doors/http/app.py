"""The dashboard and every door but gRPC, as one ASGI app."""

import logging
from collections.abc import Awaitable, Callable
from pathlib import Path

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Receive, Scope, Send

from runtree.errors import RuntreeError
from runtree_service.api.engine import Engine
from runtree_service.api.streams import Connection, connection
from runtree_service.domain.commands import access
from runtree_service.doors.http import files, gateway, mounts
from runtree_service.doors.http.guard import HEALTH_PATH, Guard

log = logging.getLogger("runtree.http")

# What another origin's page may send, and read, if http_origins has it.
REQUEST_HEADERS = [
    "Authorization",
    "Idempotency-Key",
    "Last-Event-ID",
    "traceparent",
    "Runtree-Heartbeat",
    "Runtree-Max-Message-Bytes",
    "Connect-Protocol-Version",
    "Connect-Timeout-Ms",
    "X-User-Agent",
    "X-Grpc-Web",
    "Grpc-Timeout",
    "A2A-Version",
    "A2A-Extensions",
    "Mcp-Protocol-Version",
    "Mcp-Session-Id",
    "Mcp-Method",
    "Mcp-Name",
]
RESPONSE_HEADERS = ["Retry-After", "Mcp-Session-Id", "WWW-Authenticate", "Runtree-Stream"]


class HttpApp:
    def __init__(self, engine: Engine, metrics: Callable[[], Awaitable[bytes]], has_auth: bool) -> None:
        gate, auth, settings = engine.gate, engine.auth, engine.settings

        async def health(request: Request) -> Response:
            return PlainTextResponse(*(("SERVING\n", 200) if engine.healthy() else ("NOT_SERVING\n", 503)))

        async def scrape(request: Request) -> Response:
            try:
                (await auth.caller(request.headers.get("authorization", ""))).require(access.METRICS)
            except RuntreeError as error:
                return gateway.error_response(error)
            return Response(await metrics(), media_type=CONTENT_TYPE_LATEST)

        dashboard = StaticFiles(directory=Path(__file__).with_name("dashboard"), html=True)
        self._pages = Starlette(
            routes=[
                *gateway.routes(gate, settings),
                *files.routes(gate),
                Route(HEALTH_PATH, health),
                Route("/metrics", scrape),
                Mount("/", dashboard),
            ],
            exception_handlers={Exception: _failed},
        )
        self._mounts = {start: mounts.Mount(name, gate, settings) for start, name in mounts.MODULES.items()}
        app = CORSMiddleware(
            self._route,
            settings.http_origins,
            ["GET", "POST", "DELETE"],
            REQUEST_HEADERS,
            expose_headers=RESPONSE_HEADERS,
        )
        self._guarded = Guard(app, self._refuse, settings, has_auth)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._guarded(scope, receive, send)

    async def close(self) -> None:
        for mount in self._mounts.values():
            await mount.close()

    def _mount(self, scope: Scope) -> mounts.Mount | None:
        return next((mount for start, mount in self._mounts.items() if scope["path"].startswith(start)), None)

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        earlier = connection.set(Connection("HTTP", scope.get("client")))
        try:
            await (self._mount(scope) or self._pages)(scope, receive, send)
        except Exception:
            log.exception("%s %r failed", scope["method"], scope["path"])
        finally:
            connection.reset(earlier)

    async def _refuse(self, scope: Scope, error: RuntreeError) -> ASGIApp:
        mount = self._mount(scope)
        return (await mount.door()).refuse(scope, error) if mount else gateway.error_response(error)


async def _failed(request: Request, error: Exception) -> Response:
    return gateway.error_response(RuntreeError("INTERNAL", "the server failed: its log has the cause"))
