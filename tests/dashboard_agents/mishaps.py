"""Agents that end badly, each in its own way."""

import asyncio
from contextlib import suppress

from runtree import Budget, agent


def jam():
    raise ValueError("jammed")


@agent
async def forgiving(ctx, prompt):
    """Two children fail alike, and so does a step. Its prompt says what it makes of that."""
    children = await ctx.spawn_many("broken", ["alike", "alike"])
    with suppress(ValueError):
        await ctx.step("print", jam)
    if prompt == "second":
        return children[1].value
    raise ValueError(f"jammed for a reason of its own, after {children[0].error}")


@agent
async def plodder(ctx, prompt):
    await ctx.step("quick", str)
    await ctx.step("slow", asyncio.sleep, float(prompt))


@agent
async def deserter(ctx, prompt):
    await ctx.spawn("sleeper", mode="detach")
    raise ValueError("left")


@agent
async def stingy(ctx, prompt):
    return (await ctx.spawn("relay", "spender 500", budget=Budget(max_cost_micros=100))).value


@agent
async def consulter(ctx, prompt):
    client = ctx.http_client()

    async def consult():
        body = {"model": "fake", "messages": [{"role": "user", "content": prompt}]}
        return (await client.post(f"{ctx.params['url']}/chat/completions", json=body)).status_code

    await ctx.step("consult", consult)
    ctx.label(stage="consulted")
