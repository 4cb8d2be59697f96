"""Agents that keep a part of their budget back."""

from runtree import agent


@agent
async def keeper(ctx, prompt):
    ctx.keep_back(0.9)
    ctx.keep_back(float(prompt))
    child = await ctx.spawn("overspender")
    await ctx.receive()
    ctx.report_usage(input_tokens=200)
    idle = await ctx.spawn("idler")
    return [child.stop_reason, child.usage.input_tokens, child.tools_called, idle.stop_reason]


@agent
async def overspender(ctx, prompt):
    while True:
        ctx.report_usage(input_tokens=100)
        await ctx.step("work", str)


@agent
async def idler(ctx, prompt):
    await ctx.step("work", str)
