"""Makes questions of the approvals that the program does not see to itself."""

import asyncio
from typing import Any

from pydantic_ai import (
    DeferredToolRequests,
    DeferredToolResults,
    RunContext,
    ToolApproved,
    ToolCallPart,
    ToolDenied,
)

from runtree import adapters
from runtree.pydantic_ai import identity


def are_an_output(ctx: RunContext[Any]) -> bool:
    """Whether the run's output types have `DeferredToolRequests`. Nothing public tells that."""
    submitter: Any = ctx._output_submitter
    return submitter is None or bool(submitter.ctx.deps.output_schema.allows_deferred_tools)


async def ask(ctx: RunContext[Any], requests: DeferredToolRequests) -> DeferredToolResults:
    results = DeferredToolResults()

    async def decide(call: ToolCallPart) -> None:
        schema = tool.parameters_json_schema if (tool := ctx.tools.get(call.tool_name)) else None
        with identity.tool_call(ctx, call):
            said = await adapters.approve(call.tool_name, call.args_as_dict(), schema)
        approved = ToolApproved(override_args=said.arguments if said.edited else None)
        results.approvals[call.tool_call_id] = approved if said.approved else ToolDenied(said.message)

    await asyncio.gather(*map(decide, requests.approvals))
    return results
