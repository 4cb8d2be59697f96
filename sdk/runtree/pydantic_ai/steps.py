"""Runs each of pydantic-ai's units of work as a step."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from pydantic_ai import FunctionToolset
from pydantic_ai import durable_exec as units
from pydantic_ai.exceptions import ModelAPIError, ModelHTTPError

from runtree import adapters
from runtree.pydantic_ai import identity, model, old_digests

Body = Callable[[], Awaitable[object]]
Function = Callable[..., Any] | None


class Steps(units.JournalCallableOperationBackend[Function]):
    """A unit's configuration is the function of its tool, which @step may have marked."""

    def __init__(self, agent_name: str, default_model_id: str | None) -> None:
        config = units.RoleBasedOperationConfig[Function](
            model=None, event=None, capability=None, tool=None, resolve_tool=_function_of_tool
        )
        super().__init__(agent_name=agent_name, default_model_id=default_model_id, config=config)
        self._agent_name = agent_name

    async def execute(
        self,
        *,
        operation_id: units.DurableOperationId,
        name: str,
        body: Body,
        cache_key: tuple[Any, ...],
        config: Function,
    ) -> object:
        known = identity.of_unit(operation_id, cache_key)
        known["old_digest"] = old_digests.of_unit(self._agent_name, operation_id, cache_key)
        if isinstance(operation_id, units.ToolsetCallToolId):
            tool, arguments, call_id = identity.as_asked(cache_key)
            return await adapters.tool_call(
                tool, arguments, body, call_id=call_id, function=config, name=name, **known
            )
        if isinstance(operation_id, units.ModelCompactMessagesId):
            body = partial(_compact, cache_key[1].model, body)
        if _asks_an_mcp_server(operation_id):
            return await adapters.step(name, body, read_only=True, reads=name, **known)
        if not isinstance(operation_id, units.ModelRequestId):
            return await adapters.step(name, body, **known)
        retries = (cache_key[2] or {}).get("max_retries", adapters.DEFAULT_RETRIES)
        try:
            return await adapters.model_call(name, body, retries=retries, **known)
        except ModelAPIError as error:
            if hasattr(error, "status_code") and not isinstance(error, ModelHTTPError):
                # Its class went by the name of its category, and so came back as only that.
                error.__class__ = type(type(error).__name__, (type(error), ModelHTTPError), {})
            raise


def _asks_an_mcp_server(operation_id: units.DurableOperationId) -> bool:
    """For its tools or its instructions."""
    if isinstance(operation_id, units.ToolsetGetToolsId):
        return operation_id.toolset_kind == "mcp"
    return isinstance(operation_id, units.ToolsetGetInstructionsId)


async def _compact(compacting: Any, body: Body) -> object:
    await model.refuse_under_budget(compacting, "the provider's compaction takes no output cap")
    return await body()


def _function_of_tool(operation_id: units.DurableOperationId, tool: Any, name: str) -> Function:
    toolset = getattr(tool, "toolset", None)
    if isinstance(operation_id, units.ToolsetCallToolId) and isinstance(toolset, FunctionToolset):
        found = toolset.tools.get(tool.original_name or name)
        return found.function if found else None
    return None
