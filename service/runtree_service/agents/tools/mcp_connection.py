"""One connection to an MCP server, from its opening to its end."""

import asyncio
import os
import shutil
import sys
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from contextvars import Context
from string import Template
from typing import Any

import anyio
import httpx2
import mcp
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import MCP_SESSION_ID, streamable_http_client
from mcp.shared.exceptions import SessionNotFoundError
from mcp.types import METHOD_NOT_FOUND

from runtree.errors import masking
from runtree_service.agents.tools import tether
from runtree_service.agents.tools.tool import ToolError
from runtree_service.settings.tables import SECRET, McpTable

CONNECT_SECONDS = 30


class Connection:
    """A task of its own holds it, so that cancelling a run cancels only that run's call."""

    def __init__(self, name: str, table: McpTable, secrets: Mapping[str, str]) -> None:
        self._secrets = secrets
        self._name = name
        self._table = table
        self._client: asyncio.Future[mcp.Client] = asyncio.get_running_loop().create_future()
        self._hang_up = asyncio.Event()
        self._has_session = self._is_lost = False
        self._users = 0
        self.denial = ""  # To add to an error, if the last response turned the credentials down.
        # A fresh context, or the connection would end with the run that first needed it.
        self.holder = asyncio.create_task(self._hold(), context=Context())

    @property
    def is_usable(self) -> bool:
        return not (self._is_lost or self._hang_up.is_set())

    def hang_up(self) -> None:
        self._hang_up.set()

    @asynccontextmanager
    async def client(self) -> AsyncIterator[mcp.Client]:
        """A lost session is kept until its last call has heard whether the server took it."""
        self._users += 1
        try:
            client = await asyncio.shield(self._client)
            try:
                yield client
            except mcp.MCPError:
                if self._has_session and self.is_usable and await _is_forgotten(client):
                    self._is_lost = True
                raise
        finally:
            self._users -= 1
            if self._is_lost and not self._users:
                self.hang_up()

    async def _hold(self) -> None:
        try:
            async with (
                asyncio.timeout(CONNECT_SECONDS) as connecting,
                # The library's check of results takes only Python's patterns, and has no time limit.
                mcp.Client(self._transport(), validate_tool_results=False) as connected,
            ):
                self._client.set_result(connected)
                connecting.reschedule(None)
                await self._hang_up.wait()
        except Exception as error:
            if not self._client.done():
                message = f"cannot connect to the MCP server {self._name}: {cause(error)}{self.denial}"
                self._client.set_exception(ToolError(masked(message, self._table)))
        finally:
            self.hang_up()

    @asynccontextmanager
    async def _transport(self) -> AsyncIterator[tuple[Any, Any]]:
        """Hangs up when the server does, so that one that died while idle costs no call."""
        async with AsyncExitStack() as stack:
            incoming, outgoing = await stack.enter_async_context(await self._open(stack))
            relay, relayed = anyio.create_memory_object_stream[Any]()

            async def pass_on() -> None:
                with relay, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                    async for message in incoming:
                        await relay.send(message)
                    self.hang_up()

            stack.callback(asyncio.create_task(pass_on()).cancel)
            yield relayed, outgoing

    async def _open(self, stack: AsyncExitStack) -> Any:
        table = self._table
        if table.command:
            env = _expanded(table.env)
            program = (
                os.path.join(table.cwd or "", table.command) if os.sep in table.command else table.command
            )
            if not shutil.which(program, path=env.get("PATH")):
                raise ToolError(f"there is no program {table.command!r}")
            args = ["-I", "-S", tether.__file__, table.command, *table.args]
            return stdio_client(
                mcp.StdioServerParameters(command=sys.executable, args=args, env=env, cwd=table.cwd)
            )
        http = httpx2.AsyncClient(
            headers={name: self._header(name, text) for name, text in table.headers.items()},
            timeout=httpx2.Timeout(30, read=None),
            event_hooks={"response": [self._note_session]},
        )
        await stack.enter_async_context(http)
        return streamable_http_client(
            str(table.url), http_client=http, max_sse_event_size=table.max_event_bytes
        )

    def _header(self, name: str, template: str) -> str:
        """A secret's own text is never expanded, or a user could have the server's variables sent."""
        parts = SECRET.split(template)
        parts[::2] = [_expanded({name: part})[name] for part in parts[::2]]
        parts[1::2] = [self._secrets[secret].strip() for secret in parts[1::2]]
        if not all(value.isascii() and value.isprintable() for value in parts[1::2]):
            raise ToolError(f"the secret in its header {name} has characters that a header cannot hold")
        return "".join(parts)

    async def _note_session(self, response: httpx2.Response) -> None:
        hint = f": put the secret {' or '.join(self._secrets)} again" if self._secrets else ""
        if response.request.method == "POST":
            is_denied = response.status_code in (401, 403)
            self.denial = f" (HTTP {response.status_code}, so it refuses the credentials{hint})" * is_denied
        if MCP_SESSION_ID in response.request.headers:
            self._has_session = True
            if response.status_code in (400, 410):  # What many servers send for the protocol's 404.
                response.status_code = 404


async def _is_forgotten(client: mcp.Client) -> bool:
    """A call can fail for reasons of its own, and a session may hold state. So a ping decides."""
    try:
        await client.session.send_ping()
    except mcp.MCPError as error:
        return isinstance(error, SessionNotFoundError) or error.code != METHOD_NOT_FOUND
    return False


def _expanded(values: dict[str, str]) -> dict[str, str]:
    templates = {name: Template(value) for name, value in values.items()}
    for name, template in templates.items():
        if unset := [variable for variable in template.get_identifiers() if variable not in os.environ]:
            raise ToolError(f"{name} needs ${unset[0]}, which is not set")
    return {name: template.safe_substitute(os.environ) for name, template in templates.items()}


def masked(text: str, table: McpTable) -> str:
    """An error's text, also without the credentials that the settings give the server."""
    env, headers = (
        {name: Template(value).safe_substitute(os.environ) for name, value in values.items()}
        for values in (table.env, table.headers)
    )
    given = [value.split()[-1] for value in headers.values() if value.strip()]  # Without "Bearer".
    given += [os.environ.get(name, "") for name in table.variables]
    secrets = [value for value in given if len(value) >= masking.MIN_SECRET_CHARS]
    return masking.masked(masking.without([*secrets, *masking.secrets_among(env)], text))


def cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return "it does not answer" if isinstance(error, TimeoutError) else str(error) or type(error).__name__
