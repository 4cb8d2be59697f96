"""Agents under keyed limits, and one that tells which span it is in."""

import asyncio

from opentelemetry import trace

from runtree import agent, step


@step(limit="api")
async def call(seconds):
    await asyncio.sleep(seconds)


@agent
async def caller(ctx, seconds):
    await ctx.step("call", call, float(seconds))


@agent(limit="desk")
async def clerk(ctx, prompt):
    await ctx.receive()


@agent
async def traced(ctx, prompt):
    def where():
        span = trace.get_current_span().get_span_context()
        return f"{span.trace_id:032x} {span.span_id:016x}"

    return await ctx.step("where", where)
