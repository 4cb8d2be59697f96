"""Gathers every tool that this server has."""

from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import replace

from pydantic import PydanticUserError

from runtree.errors import SetupError
from runtree_service.agents.folder import Folder
from runtree_service.agents.projects import servers
from runtree_service.agents.tools.files import file_tools
from runtree_service.agents.tools.skill import skill_tool
from runtree_service.agents.tools.tool import Tool, from_function
from runtree_service.domain.rules.rules import SPAWN_TOOLS
from runtree_service.settings import Settings


async def open_tools(
    folder: Folder, settings: Settings, stack: AsyncExitStack, sandboxed: Sequence[Tool] = ()
) -> dict[str, Tool]:
    """MCP servers stay up until `stack` closes."""
    found = [("sandbox", tool) for tool in sandboxed]
    if settings.workspace and not sandboxed:
        readers = file_tools(settings.workspace, settings.workspace_allow, settings.own_files())
        found += [("workspace", replace(tool, read_only=True)) for tool in readers]
    if folder.skills.offered():
        found.append(("the skills", replace(skill_tool(folder.skills, settings), read_only=True)))
    for source, declared in folder.tools:
        try:
            tool = from_function(declared.function, declared.safe_to_repeat, deps=declared.deps)
            found.append(
                (
                    source,
                    replace(
                        tool,
                        approval=declared.approval,
                        self_approval=declared.self_approval,
                        policy=declared.policy,
                        read_only=declared.policy.read_only,
                    ),
                )
            )
        except (TypeError, NameError, PydanticUserError) as error:
            line = declared.function.__code__.co_firstlineno
            raise SetupError(f"{source}:{line}: {str(error).splitlines()[0]}") from None
    for name, table in servers.tables(folder.homes, settings, folder.warnings.append).items():
        from runtree_service.agents.tools import mcp, mcp_users  # Slow to import.

        opening = (mcp_users.tools_of_users if table.secrets else mcp.mcp_tools)(name, table)
        found += [(f"mcp.{name}", tool) for tool in await stack.enter_async_context(opening)]
    tools: dict[str, Tool] = {}
    for source, tool in found:
        is_taken = tool.name in (*tools, *SPAWN_TOOLS, "update_state")
        if is_taken and tool.listed_as is None:  # Its author can rename it, unlike an MCP server's.
            raise SetupError(f"{source}: the tool name {tool.name!r} is taken")
        if is_taken:
            folder.warnings.append(
                f"{source}: the tool {tool.listed_as!r} is left out: the name {tool.name!r} is taken"
            )
        elif flaw := tool.flaw:
            folder.warnings.append(f"{source}: the tool {tool.name!r} is left out: {flaw}")
        else:
            tools[tool.name] = tool
    return tools
