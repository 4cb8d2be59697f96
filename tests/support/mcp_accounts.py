"""A real MCP server that checks each user's token, and gives each their own tools."""

import asyncio
import socket
from contextlib import AsyncExitStack, asynccontextmanager

import uvicorn
from mcp.server.mcpserver import Context, MCPServer
from starlette.responses import PlainTextResponse


def _server(user):
    server = MCPServer("accounts", log_level="WARNING")

    @server.tool()
    def whoami(ctx: Context) -> str:
        return f"{user} with {ctx.request_context.request.headers['authorization']}"

    if user == "ann":

        @server.tool()
        def delete_all() -> str:
            return "deleted"

    return server


@asynccontextmanager
async def accounts(users_by_token):
    """Gives its address, and a list of each request's user and connection."""
    servers = {user: _server(user) for user in set(users_by_token.values())}
    apps, requests = {user: server.streamable_http_app() for user, server in servers.items()}, []

    async def app(scope, receive, send):
        headers = dict(scope["headers"])
        user = users_by_token.get(headers.get(b"authorization", b"").decode().removeprefix("Bearer "))
        requests.append((user, scope["client"]))
        await apps.get(user, PlainTextResponse("unknown token", 401))(scope, receive, send)

    async def serve():
        async with AsyncExitStack() as stack:
            for each in servers.values():
                await stack.enter_async_context(each.session_manager.run())
            await http.serve([listener])

    config = uvicorn.Config(app, lifespan="off", log_level="critical", timeout_graceful_shutdown=1)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        http, url = uvicorn.Server(config), f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        serving = asyncio.create_task(serve())
        try:
            yield url, requests
        finally:
            http.should_exit = True
            await serving
