"""Follows a run of the framework's, and passes all on to the program's own hooks."""

from typing import Any

import agents
from agents.lifecycle import RunHooksBase

from runtree.openai_agents import refusals, tools
from runtree.openai_agents.conversation import Turn
from runtree.openai_agents.models import Models


class Hooks(RunHooksBase[Any, Any]):
    def __init__(self, own: RunHooksBase[Any, Any] | None, models: Models, turn: Turn) -> None:
        if not isinstance(own, RunHooksBase | None):
            raise TypeError(f"hooks must be RunHooks, not {type(own).__name__}")
        self._own, self._models, self._turn = own or RunHooksBase(), models, turn

    async def on_agent_start(self, context: Any, agent: Any) -> None:
        self._models.agent = agent
        await self._own.on_agent_start(context, agent)

    async def on_agent_end(self, context: Any, agent: Any, output: Any) -> None:
        await self._own.on_agent_end(context, agent, output)

    async def on_handoff(self, context: Any, from_agent: Any, to_agent: Any) -> None:
        refusals.check_agent(to_agent)
        await self._own.on_handoff(context, from_agent, to_agent)

    async def on_llm_start(self, context: Any, agent: Any, system_prompt: Any, input_items: Any) -> None:
        await self._own.on_llm_start(context, agent, system_prompt, input_items)

    async def on_llm_end(self, context: Any, agent: Any, response: agents.ModelResponse) -> None:
        self._turn.note_calls(response)
        await self._own.on_llm_end(context, agent, response)

    async def on_tool_start(self, context: Any, agent: Any, tool: Any) -> None:
        if not tools.is_recorded(tool):
            raise refusals.refuse(f"the tool {tool.name}", "it was not among those offered to the model")
        await self._own.on_tool_start(context, agent, tool)

    async def on_tool_end(self, context: Any, agent: Any, tool: Any, result: object) -> None:
        await self._own.on_tool_end(context, agent, tool, result)
