"""The tools that a model run has. An MCP server with a secret in its headers lists them for each user."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from runtree.agents.definitions import ToolContext
from runtree.agents.policies import backoff
from runtree.errors import Declined, RuntreeError
from runtree_service.agents import grants, secrets
from runtree_service.agents.markdown import ModelAgent
from runtree_service.agents.tools.tool import ListTools, Tool, ToolError
from runtree_service.engine.running.execution import Execution

LIST_ATTEMPTS = 3


async def of(execution: Execution, agent: ModelAgent, tools: Mapping[str, Tool]) -> dict[str, Tool]:
    terms, own = execution.run.terms, dict[str, Tool]()
    for granted in (tools[name] for name in terms.granted_tools if name in tools):
        if granted.list_tools is None:
            own[granted.name] = granted.for_run(execution) if granted.for_run else granted
            continue
        for tool in await _listed(execution, granted.list_tools):
            if tool.name not in tools and grants.allows(agent, tool.name):
                approval = tool.approval or grants.restricts(terms.approval_tools, tool.name)
                own.setdefault(tool.name, replace(tool, approval=approval))
    return own


async def _listed(execution: Execution, list_tools: ListTools) -> list[Tool]:
    """A user who refuses the secret goes without them."""
    run, failures = execution.run, 0
    get_secret = partial(secrets.get, execution)
    context = ToolContext(run.id, run.terms.tenant, run.terms.user, {}, "", get_secret=get_secret)
    while True:
        try:
            return await list_tools(context)
        except Declined:
            return []
        except ToolError as error:
            if (failures := failures + 1) == LIST_ATTEMPTS:
                raise RuntreeError("TOOL_ERROR", str(error)) from None
        await asyncio.sleep(backoff(failures))
