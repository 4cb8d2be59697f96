"""One MCP server, shared by all runs, or by all of one user's."""

import asyncio
import logging
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import mcp
from mcp import types
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from runtree.agents.definitions import ToolContext
from runtree.agents.policies import Policy
from runtree.errors import SetupError
from runtree_service.agents.tools import mcp_results
from runtree_service.agents.tools.mcp_connection import CONNECT_SECONDS, Connection, cause, masked
from runtree_service.agents.tools.output import Output
from runtree_service.agents.tools.tool import OutcomeUnknown, Tool, ToolError
from runtree_service.settings.tables import McpTable

log = logging.getLogger("runtree.agent")

UNFIT = re.compile(r"[^A-Za-z0-9_-]")  # Providers take no other characters in a tool's name.


@asynccontextmanager
async def mcp_tools(name: str, table: McpTable) -> AsyncIterator[list[Tool]]:
    server = Server(name, table, {})
    try:
        try:
            tools = await server.list_tools()
        except ToolError as error:
            raise SetupError(str(error)) from None
        yield tools
    finally:
        await server.close()


class Server:
    """Makes a new connection whenever the last one is of no more use."""

    def __init__(self, name: str, table: McpTable, secrets: Mapping[str, str]) -> None:
        self.secrets = secrets
        self._name = name
        self._table = table
        self._connections: list[Connection] = []

    async def list_tools(self) -> list[Tool]:
        listed, cursor, connection = list[types.Tool](), None, self._connection()
        try:
            async with asyncio.timeout(2 * CONNECT_SECONDS), connection.client() as client:
                while True:
                    page = await client.list_tools(cursor=cursor)
                    listed += page.tools
                    if not (cursor := page.next_cursor):
                        break
        except (mcp.MCPError, TimeoutError) as error:
            why = masked(cause(error) + connection.denial, self._table)
            raise ToolError(f"the MCP server {self._name} does not list its tools: {why}") from None
        for glob in self._table.approval:  # A misspelt name would leave the real tool unguarded.
            if glob != "*" and not any(self._matches(glob, tool) for tool in listed):
                lacking = f"mcp.{self._name}.approval: the server has no tool {glob!r}"
                if not self.secrets:
                    raise ToolError(lacking)
                log.warning("%s for one of its users", lacking)  # Others may have it.
        # Of two that come to one name the first stays, which must not depend on the server's order.
        listed.sort(key=lambda tool: tool.name if UNFIT.search(tool.name) else "")
        return [self._tool(tool) for tool in listed]

    async def close(self) -> None:
        for connection in self._connections:
            connection.hang_up()
        await asyncio.gather(*(each.holder for each in self._connections), return_exceptions=True)

    def _tool(self, tool: types.Tool) -> Tool:
        table, hints = self._table, tool.annotations
        is_safe = bool(hints and (hints.read_only_hint or hints.idempotent_hint))
        return Tool(
            self._full_name(tool),
            tool.description or "",
            tool.input_schema,
            partial(self.call, tool.name),
            safe_to_repeat=is_safe or tool.name in (*table.safe_to_repeat, *table.read_only),
            approval=any(self._matches(glob, tool) for glob in table.approval),
            policy=Policy(timeout=table.timeout_seconds, limit=table.limit),
            listed_as=tool.name,
            read_only=tool.name in table.read_only,
        )

    def _full_name(self, tool: types.Tool) -> str:
        return UNFIT.sub("_", f"mcp__{self._name}__{tool.name}")

    def _matches(self, glob: str, tool: types.Tool) -> bool:
        names = (tool.name, UNFIT.sub("_", tool.name), self._full_name(tool))
        return glob in names or any(fnmatchcase(name, glob) for name in names)

    async def call(self, tool: str, arguments: dict[str, Any], _: ToolContext) -> Output:
        try:
            result = await self._send(tool, arguments) or await self._send(tool, arguments)
            if result is None:
                raise ToolError(f"the MCP server {self._name} keeps ending its session")
            return mcp_results.output(result)
        except ToolError as error:
            raise type(error)(masked(str(error), self._table)) from None

    async def _send(self, tool: str, arguments: dict[str, Any]) -> types.CallToolResult | None:
        """None if the call has to be sent again, on a new connection."""
        connection = self._connection()
        try:
            async with connection.client() as client:
                return await client.call_tool(tool, arguments)
        except ConnectionClosedError:
            message = f"the MCP server {self._name} went away, so the call's outcome is unknown"
            raise OutcomeUnknown(message) from None
        except mcp.MCPError as error:
            if isinstance(error, SessionNotFoundError) and not connection.is_usable:
                return None  # It restarted, and did not take the call.
            raise ToolError(error.message + connection.denial) from None

    def _connection(self) -> Connection:
        if not (self._connections and self._connections[-1].is_usable):
            self._connections = [each for each in self._connections if not each.holder.done()]
            self._connections.append(Connection(self._name, self._table, self.secrets))
        return self._connections[-1]
