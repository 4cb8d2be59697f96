"""Tools from a real MCP server on HTTP, in the test's own process."""

import asyncio
import base64
import json
from contextlib import AsyncExitStack
from functools import partial

import mcp
import pytest
import uvicorn
from mcp.server.lowlevel import Server
from mcp.types import CallToolResult, ListToolsResult
from starlette.responses import JSONResponse

from runtree.errors import SetupError
from runtree_service import schemas
from runtree_service.agents.folder import Folder
from runtree_service.agents.tools.output import Illustrated
from runtree_service.agents.tools.registry import open_tools
from runtree_service.agents.tools.tool import ToolError
from runtree_service.settings import Settings
from tests.support.postgres import free_port
from tests.support.waiting import eventually

NAME = {"type": "object", "properties": {"name": {"type": "string", "pattern": r"^\p{L}+$"}}}


class Shop:
    """Each tool gives the result that its arguments spell out. `refuse` may answer a request first."""

    def __init__(self):
        self.names, self.calls, self.sessions = ["echo"], [], set()
        self.refuse = lambda headers: 0
        self.folder, self.stack, self.port = Folder(), AsyncExitStack(), free_port()
        self._app = Server("shop", on_list_tools=self._list, on_call_tool=self._call).streamable_http_app()

    async def tools(self, *servers, **table):
        table["url"] = f"http://127.0.0.1:{self.port}/mcp"
        return await open_tools(self.folder, Settings(mcp=dict.fromkeys(servers or "x", table)), self.stack)

    async def __call__(self, scope, receive, send):
        headers = dict(scope.get("headers", ()))
        if session := headers.get(b"mcp-session-id"):
            self.sessions.add(session)
        if status := self.refuse(headers):
            error = {"jsonrpc": "2.0", "id": None, "error": {"code": -32000, "message": "No good"}}
            return await JSONResponse(error, status)(scope, receive, send)
        return await self._app(scope, receive, send)

    async def _list(self, *_):
        return ListToolsResult(
            tools=[{"name": n, "inputSchema": NAME, "outputSchema": NAME} for n in self.names]
        )

    async def _call(self, _, params):
        self.calls.append(params.name)
        return CallToolResult.model_validate({"content": []} | params.arguments)


@pytest.fixture
async def shop(monkeypatch):
    monkeypatch.setattr(mcp, "Client", partial(mcp.Client, mode="legacy"))  # The one with sessions.
    shop = Shop()
    server = uvicorn.Server(uvicorn.Config(shop, port=shop.port, log_config=None, interface="asgi3"))
    serving = asyncio.create_task(server.serve())
    await eventually(lambda: server.started)
    async with shop.stack:
        yield shop
    server.should_exit = True
    await serving


def call(tool, *content, **result):
    blocks = [{"type": "text", "text": each} if isinstance(each, str) else each for each in content]
    return tool.call({"content": blocks, **result}, None)


def blob(kind, data):
    resource = {"uri": "file:///a", "mimeType": kind, "blob": base64.b64encode(data).decode()}
    return {"type": "resource", "resource": resource}


async def test_the_model_gets_all_of_a_result_and_nothing_twice(shop):
    echo, order = (await shop.tools())["mcp__x__echo"], {"name": "Zoë"}
    schemas.validate(order, echo.schema, "arguments")
    assert await call(echo, "Found 1.", structuredContent=order) == 'Found 1.\n{"name": "Zoë"}'
    assert await call(echo, structuredContent=order) == '{"name": "Zoë"}'
    for texts, data in [
        ([json.dumps(order, indent=2)], order),
        (["7"], {"result": "7"}),
        (["1", "2"], {"result": [1, 2]}),
    ]:
        assert await call(echo, *texts, structuredContent=data) == "\n".join(texts)
    with pytest.raises(ToolError, match=r"(?s)Refused.*Zoë"):
        await call(echo, "Refused", structuredContent=order, isError=True)
    link = {"type": "resource_link", "uri": "file:///q3.csv", "name": "q3", "description": "Sales"}
    assert await call(echo, link, blob("text/csv", b"a,b")) == "[resource at file:///q3.csv (q3; Sales)]\na,b"
    assert "file:///a (application/pdf)" in await call(echo, blob("application/pdf", b"%PDF"))
    large = b"x" * 1_500_000
    image = {"type": "image", "mimeType": "image/png", "data": base64.b64encode(large).decode()}
    shown = await call(echo, "Look", image, blob("image/gif", b"GIF"))
    assert shown == Illustrated("Look\n[image 1]\n[image 2]", [large, b"GIF"])


@pytest.mark.parametrize("status", [400, 404, 410])
async def test_a_forgotten_session_costs_none_of_many_calls_and_repeats_none(shop, status):
    echo = (await shop.tools())["mcp__x__echo"]
    [old] = shop.sessions
    shop.refuse = lambda headers: status * (headers.get(b"mcp-session-id") == old)
    assert await asyncio.gather(*(call(echo, word) for word in "abcdefgh")) == list("abcdefgh")
    assert (len(shop.calls), len(shop.sessions)) == (8, 2)


@pytest.mark.parametrize("status", [401, 500])
async def test_after_any_other_refusal_of_a_session_the_next_call_has_a_new_one(shop, status):
    echo = (await shop.tools())["mcp__x__echo"]
    [old] = shop.sessions
    shop.refuse = lambda headers: status * (headers.get(b"mcp-session-id") == old)
    with pytest.raises(ToolError, match="No good"):
        await call(echo, "a")
    assert await call(echo, "b") == "b"


async def test_a_call_that_is_refused_for_its_own_sake_keeps_the_session(shop):
    echo = (await shop.tools())["mcp__x__echo"]
    shop.refuse = lambda headers: 400 * (int(headers.get(b"content-length", 0)) > 1000)
    with pytest.raises(ToolError, match="No good"):
        await call(echo, "a" * 1000)
    assert (await call(echo, "b"), len(shop.sessions)) == ("b", 1)


async def test_of_tools_that_come_to_one_name_the_one_that_is_spelled_so_stays(shop):
    shop.names = ["get.item", "get_item", "get/item", "b__c", "c", "c"]
    tools = await shop.tools("x", "x__b")
    await call(tools["mcp__x__get_item"])
    await call(tools["mcp__x__b__c"])
    assert shop.calls == ["get_item", "b__c"]
    assert (
        "mcp.x: the tool 'get.item' is left out: the name 'mcp__x__get_item' is taken" in shop.folder.warnings
    )
    assert len(tools) + len(shop.folder.warnings) == 12


async def test_approval_takes_globs_and_refuses_one_that_guards_nothing(shop):
    shop.names = ["delete_note", "delete.all", "read"]
    tools = await shop.tools(approval=["delete_*"])
    assert [name for name, tool in tools.items() if not tool.approval] == ["mcp__x__read"]
    with pytest.raises(SetupError, match="no tool 'drop_"):
        await shop.tools(approval=["drop_*"])


async def test_an_error_loses_the_credentials_that_the_server_was_given(shop, monkeypatch):
    monkeypatch.setenv("SHOP_PASS", "0123456789abc")
    echo = (await shop.tools(headers={"X-Shop": "Pass $SHOP_PASS"}))["mcp__x__echo"]
    with pytest.raises(ToolError) as raised:
        await call(echo, "0123456789abc is not for redis://:pw@cache", isError=True)
    assert str(raised.value) == "*** is not for redis://:***@cache"


async def test_only_the_tools_that_the_settings_name_are_read_only(shop):
    shop.names = ["find", "pay"]
    tools = await shop.tools(read_only=["find"])
    assert {name: tool.read_only for name, tool in tools.items()} == {
        "mcp__x__find": True,
        "mcp__x__pay": False,
    }
