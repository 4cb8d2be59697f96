"""An MCP server with a secret in its headers, where each user has their own session and tools."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import Context
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from runtree.agents.definitions import ToolContext
from runtree.agents.policies import Policy
from runtree_service.agents.tools.mcp import UNFIT, Server
from runtree_service.agents.tools.output import Output
from runtree_service.agents.tools.tool import Tool
from runtree_service.settings.tables import McpTable

log = logging.getLogger("runtree.agent")

# So that no session outlasts its secret, or its user, for long.
IDLE_SECONDS = 600

# A tenant, a user, and the values of their secrets.
Key = tuple[str, ...]


@asynccontextmanager
async def tools_of_users(name: str, table: McpTable) -> AsyncIterator[list[Tool]]:
    """Gives the one tool `mcp__NAME__*`, by which they are granted."""
    sessions = _Sessions(name, table)
    whole = UNFIT.sub("_", f"mcp__{name}__") + "*"
    try:
        call, policy = partial(sessions.call, ""), Policy(limit=table.limit)
        yield [Tool(whole, "", {}, call, policy=policy, listed_as=name, list_tools=sessions.list_tools)]
    finally:
        await sessions.close()


@dataclass
class _Session:
    server: Server
    users: int = 0  # Calls and listings that are under way.
    tools: list[Tool] | None = None
    listing: asyncio.Lock = field(default_factory=asyncio.Lock)


class _Sessions:
    def __init__(self, name: str, table: McpTable) -> None:
        self._name = name
        self._table = table
        self._open: dict[Key, _Session] = {}
        self._idle: dict[Key, asyncio.TimerHandle] = {}  # The longest idle first.
        self._closing: set[asyncio.Task[None]] = set()

    async def list_tools(self, context: ToolContext) -> list[Tool]:
        async with self._session(context) as session, session.listing:
            if session.tools is None:
                listed = await session.server.list_tools()
                session.tools = [self._for_any_session(tool) for tool in listed if self._is_usable(tool)]
            return session.tools

    async def call(self, tool: str, arguments: dict[str, Any], context: ToolContext) -> Output:
        async with self._session(context) as session:
            return await session.server.call(tool, arguments, context)

    async def close(self) -> None:
        for key in list(self._open):
            self._end(key)
        await asyncio.gather(*self._closing)

    def _for_any_session(self, tool: Tool) -> Tool:
        """A run outlasts a session, as when its secret is replaced."""
        return replace(tool, call=partial(self.call, tool.listed_as or ""), secrets=self._table.secrets)

    def _is_usable(self, tool: Tool) -> bool:
        if flaw := tool.flaw:
            log.warning("mcp.%s: the tool %r is left out: %s", self._name, tool.name, flaw)
        return not flaw

    @asynccontextmanager
    async def _session(self, context: ToolContext) -> AsyncIterator[_Session]:
        secrets = {name: (await context.secret(name)).get_secret_value() for name in self._table.secrets}
        key = (context.tenant, context.user, *secrets.values())
        if key not in self._open:
            self._open[key] = _Session(Server(self._name, self._table, secrets))
        if timer := self._idle.pop(key, None):
            timer.cancel()
        session = self._open[key]
        session.users += 1
        try:
            yield session
        finally:
            session.users -= 1
            if not session.users and key in self._open:
                loop = asyncio.get_running_loop()
                self._idle[key] = loop.call_later(IDLE_SECONDS, self._end, key, context=Context())
            if len(self._idle) > self._table.max_sessions:
                self._end(next(iter(self._idle)))

    def _end(self, key: Key) -> None:
        if timer := self._idle.pop(key, None):
            timer.cancel()
        # A fresh context, or it would end with the run that happens to be at work.
        closing = asyncio.create_task(self._open.pop(key).server.close(), context=Context())
        self._closing.add(closing)
        closing.add_done_callback(self._closing.discard)
