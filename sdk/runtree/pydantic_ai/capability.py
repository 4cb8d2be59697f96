"""The capability, which hands pydantic-ai the steps and the metered model."""

import copy
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

from pydantic_ai import (
    AgentRunResult,
    DeferredToolRequests,
    DeferredToolResults,
    RunContext,
    ToolCallPart,
    UserPromptNode,
)
from pydantic_ai.agent import AbstractAgent, EventStreamHandler
from pydantic_ai.capabilities import AbstractCapability, WrapRunHandler
from pydantic_ai.durable_exec import JSON_CODEC, BaseDurabilityCapability, DurabilityEngineSpec
from pydantic_ai.models import Model
from pydantic_ai.tools import AgentDepsT

from runtree import adapters
from runtree.pydantic_ai import approvals, conversation, identity, old_digests, steps
from runtree.pydantic_ai.model import metered


class Durable(BaseDurabilityCapability[AgentDepsT]):
    """Add it to an Agent's `capabilities`. Inside an @agent, each model request is then a step under the
    tree's budgets, and each tool call a step. Outside one it does nothing.

    `models` names the instances, besides the agent's own, that a run may be given.
    `stream=False` is for a provider that cannot stream: watchers then get each reply whole.
    `remember=False` keeps the agent's messages out of a conversation's later turns.
    """

    engine_spec = DurabilityEngineSpec(
        engine_name="Runtree",
        durable_unit_noun="step",
        durable_container_noun="run",
        codec=JSON_CODEC,
        # So that replay connects to no MCP server whose answers are on record.
        toolset_lifecycles={
            "function": "enter-always",
            "mcp": "enter-in-durable-unit",
            "dynamic": "enter-never",
        },
        unsupported_runtime_toolset_kinds=frozenset({"function", "mcp", "dynamic"}),
    )

    def __init__(
        self,
        *,
        models: Mapping[str, Model] | None = None,
        event_stream_handler: EventStreamHandler[AgentDepsT] | None = None,
        name: str | None = None,
        stream: bool = True,
        remember: bool = True,
    ) -> None:
        super().__init__(models=models, event_stream_handler=event_stream_handler, name=name)
        self._stream, self._remember = stream, remember

    def for_agent(self, agent: AbstractAgent[AgentDepsT, Any]) -> AbstractCapability[AgentDepsT]:
        named = copy.copy(self)
        named.name = self.name or agent.name or "agent"  # Inputs tell runs apart, so names may repeat.
        return BaseDurabilityCapability.for_agent(named, agent)

    @property
    def _registered_models(self) -> dict[str, Model]:
        """With the instance that a test has given to `Agent.override`, which has no public trace."""
        override = getattr(self.agent, "_override_model", None)
        model = getattr(override and override.get(), "value", None)
        return super()._registered_models | ({"override": model} if isinstance(model, Model) else {})

    @property
    def in_durable_context(self) -> bool:
        return adapters.current() is not None and not adapters.in_step()

    @property
    def in_durable_unit(self) -> bool:
        return adapters.in_step()

    def get_durable_operation_backend(self) -> steps.Steps:
        return steps.Steps(self.name, self.default_model_id)

    def get_wrapper_model(self, model: Model) -> Model | None:
        """Also for an agent that runs wholly inside a step, as one that a tool calls does."""
        return metered(model, self._stream) if adapters.current() else None

    async def wrap_run(self, ctx: RunContext[AgentDepsT], *, handler: WrapRunHandler) -> AgentRunResult[Any]:
        if not self.in_durable_context:
            return await handler()
        turn = conversation.turn(self.name, ctx, self._stream) if self._remember else nullcontext()
        async with turn as own:
            with identity.agent_run(self.name, ctx, own), old_digests.agent_run(self.name, ctx):
                if own:
                    await own.recall()
                return await super().wrap_run(ctx, handler=handler)

    async def before_node_run(self, ctx: RunContext[AgentDepsT], *, node: Any) -> Any:
        if self.in_durable_context and isinstance(node, UserPromptNode) and node.deferred_tool_results:
            identity.resume_with(ctx, node.deferred_tool_results)
        if turn := identity.turn_of(ctx):
            turn.reach(ctx, node)
        return await super().before_node_run(ctx, node=node)

    def _handles_deferred_tool_calls(self, ctx: RunContext[AgentDepsT]) -> bool:
        """pydantic-ai asks, since `run_stream` ends at a deferred call only if nothing would handle it."""
        return self.in_durable_context and not approvals.are_an_output(ctx)

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[AgentDepsT], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        return await approvals.ask(ctx, requests) if self._handles_deferred_tool_calls(ctx) else None

    async def wrap_tool_validate(
        self, ctx: RunContext[AgentDepsT], *, call: ToolCallPart, **rest: Any
    ) -> Any:
        with identity.tool_call(ctx, call) if self.in_durable_context else nullcontext():
            return await super().wrap_tool_validate(ctx, call=call, **rest)

    async def wrap_tool_execute(self, ctx: RunContext[AgentDepsT], *, call: ToolCallPart, **rest: Any) -> Any:
        with identity.tool_call(ctx, call, rest["args"]) if self.in_durable_context else nullcontext():
            return await super().wrap_tool_execute(ctx, call=call, **rest)

    async def durable_sleep(self, seconds: float) -> None:
        ctx = adapters.current()
        assert ctx
        await ctx.sleep(max(seconds, 0))
