"""Makes steps of function tools and handoffs, and questions of approvals."""

import inspect
import json
from copy import copy
from typing import Any

import agents
from agents.tool import (
    invoke_function_tool,
    maybe_invoke_function_tool_failure_error_function,
    set_function_tool_failure_error_function,
)
from agents.tool_context import ToolContext
from agents.util._approvals import evaluate_function_tool_approval

from runtree import RuntreeError, adapters
from runtree.openai_agents import refusals, values

NO_OBJECT = "The call was not made: its arguments are not a JSON object."
# The model is not told of these in place of a result: they end the framework's run.
FATAL = (RuntreeError, refusals.NotDurable, agents.ToolTimeoutError)


def is_recorded(tool: agents.Tool) -> bool:
    return isinstance(getattr(tool, "on_invoke_tool", None), _Invoker)


def recorded(tool: agents.Tool) -> agents.Tool:
    if not isinstance(tool, agents.FunctionTool):
        refusals.check_hosted(tool)
        return tool
    if is_recorded(tool):  # The framework is trying a request again.
        return tool
    own, invoker = copy(tool), _Invoker(tool)
    own.on_invoke_tool, own.needs_approval, own.timeout_seconds = invoker, False, None
    if tool.needs_approval is not False:  # First, so that the tool's own guardrails see edited arguments.
        asking = agents.ToolInputGuardrail[Any](invoker.ask, "approval")
        own.tool_input_guardrails = [asking, *(tool.tool_input_guardrails or ())]
    return own


class _Invoker:
    def __init__(self, tool: agents.FunctionTool) -> None:
        self._tool = tool

    async def ask(self, data: agents.ToolInputGuardrailData) -> agents.ToolGuardrailFunctionOutput:
        tool, call = self._tool, data.context
        # The framework's own rule, which also asks if validation would change what a callback has judged.
        rule = await evaluate_function_tool_approval(tool, call, call.tool_arguments, call.tool_call_id)
        if rule.outcome == "invoke":
            return agents.ToolGuardrailFunctionOutput.allow()
        if not isinstance(arguments := _parsed(call.tool_arguments), dict):
            return agents.ToolGuardrailFunctionOutput.reject_content(NO_OBJECT)
        with adapters.section("an approval", {"tool": tool.name, "id": call.tool_call_id}):
            said = await adapters.approve(tool.qualified_name, arguments, tool.params_json_schema)
        if not said.approved:
            return agents.ToolGuardrailFunctionOutput.reject_content(said.message)
        call.tool_arguments = json.dumps(said.arguments)
        return agents.ToolGuardrailFunctionOutput.allow()

    async def __call__(self, call: ToolContext[Any], as_asked: str) -> Any:
        """A failure is put into words outside the step, so that it is recorded and tried again as one."""
        tool = self._tool
        await _require_enabled(tool, call)
        raising = set_function_tool_failure_error_function(copy(tool), None)
        try:
            return await (_run_agent if tool._is_agent_tool else _run_function)(raising, call)
        except FATAL:
            raise
        except Exception as error:
            if not hasattr(tool.on_invoke_tool, "__agents_bind_function_tool__"):
                raise  # A FunctionTool that is made by hand has no such words.
            words = await maybe_invoke_function_tool_failure_error_function(
                function_tool=tool, context=call, error=error
            )
            if words is None:
                raise
            return words


async def _require_enabled(tool: agents.FunctionTool, call: ToolContext[Any]) -> None:
    """The framework asks again before a call, but not of a tool's copy."""
    verdict = tool.is_enabled(call, call.agent) if callable(tool.is_enabled) and call.agent else True
    if not (await verdict if inspect.isawaitable(verdict) else verdict):
        raise agents.ModelBehaviorError(f"the tool {tool.name} has been disabled")


async def _run_agent(tool: agents.FunctionTool, call: ToolContext[Any]) -> Any:
    """It is no step, so that the agent's own calls are."""
    with adapters.section("an agent as a tool", {"tool": tool.name, "id": call.tool_call_id}):
        return await invoke_function_tool(function_tool=tool, context=call, arguments=call.tool_arguments)


async def _run_function(tool: agents.FunctionTool, call: ToolContext[Any]) -> Any:
    function = getattr(tool, "__wrapped__", None)

    async def run() -> dict[str, Any]:
        output = await invoke_function_tool(function_tool=tool, context=call, arguments=call.tool_arguments)
        kept = values.dump_output(output, function, call, has_schema=tool.output_json_schema is not None)
        return kept | ({"custom_data": call._custom_data} if call._custom_data else {})

    if adapters.in_step():
        return await invoke_function_tool(function_tool=tool, context=call, arguments=call.tool_arguments)
    name, arguments = tool.qualified_name, _parsed(call.tool_arguments)
    record = await values.keeping_changes(
        call.context,
        run,
        lambda body: adapters.tool_call(name, arguments, body, call_id=call.tool_call_id, function=function),
    )
    call._custom_data = record.get("custom_data")
    return values.load_output(record, function)


def recorded_handoff(handoff: agents.Handoff[Any, Any]) -> agents.Handoff[Any, Any]:
    """So that `on_handoff` runs once. One that is made by hand may choose any agent, and so runs again."""
    target = handoff._agent_ref and handoff._agent_ref()
    if target is None or adapters.in_step():
        return handoff

    async def invoke(context: agents.RunContextWrapper[Any], arguments: str) -> Any:
        async def run() -> dict[str, Any]:
            if await handoff.on_invoke_handoff(context, arguments) is not target:
                raise refusals.refuse(f"{handoff.tool_name}, which changes its agent,", "build a Handoff")
            return {}

        name, given = handoff.tool_name, _parsed(arguments)
        await values.keeping_changes(context.context, run, lambda body: adapters.tool_call(name, given, body))
        return target

    own = copy(handoff)
    own.on_invoke_handoff = invoke
    return own


def _parsed(arguments: str) -> object:
    try:
        return json.loads(arguments or "{}")
    except ValueError:
        return arguments
