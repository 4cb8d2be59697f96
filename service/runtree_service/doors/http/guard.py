"""Keeps other sites' pages away from the HTTP port."""

import ipaddress
from collections.abc import Awaitable, Callable

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from runtree.errors import RuntreeError, refusal
from runtree_service.api.auth import is_loopback
from runtree_service.settings import Settings

POLICY = [
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src 'self' data:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # No text can become HTML or a script, but for the addresses of the dashboard's own workers.
    "require-trusted-types-for 'script'",
    "trusted-types workers",
]
HEADERS = {
    "Content-Security-Policy": "; ".join(POLICY),
    "X-DNS-Prefetch-Control": "off",  # Or a link in an answer is looked up before anybody follows it.
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
# Open to any Host, since a probe sends what it likes, and learns nothing of the runs.
HEALTH_PATH = "/healthz"

Refuse = Callable[[Scope, RuntreeError], Awaitable[ASGIApp]]


class Guard:
    def __init__(self, app: ASGIApp, refuse: Refuse, settings: Settings, has_auth: bool) -> None:
        self._app = app
        self._refuse = refuse
        self._origins = settings.http_origins
        self._has_auth = has_auth
        self._insecure = settings.insecure

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                for name, value in HEADERS.items():
                    MutableHeaders(scope=message).setdefault(name, value)
            await send(message)

        why = "" if scope["path"] == HEALTH_PATH else self._objection(Headers(scope=scope))
        app = await self._refuse(scope, refusal("FORBIDDEN", why)) if why else self._app
        await app(scope, receive, send_with_headers)

    def _objection(self, headers: Headers) -> str:
        host, origin = headers.get("host", ""), headers.get("origin")
        if not (self._has_auth or self._is_ours(host)):
            return f"the host {host!r} is not this machine: list its origin in http_origins"
        if origin not in (None, f"http://{host}", f"https://{host}", *self._origins):
            return f"the origin {origin!r} is not in http_origins"
        return ""

    def _is_ours(self, host: str) -> bool:
        """Another site can point its own name at this machine, and so pass for the same origin."""
        name = host if host.endswith("]") else host.rsplit(":", 1)[0]
        if is_loopback(name) or any(origin.partition("://")[2] == host for origin in self._origins):
            return True
        try:
            return self._insecure and bool(ipaddress.ip_address(name.strip("[]")))
        except ValueError:
            return False
