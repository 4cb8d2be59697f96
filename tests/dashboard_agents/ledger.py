"""Agents whose spend is hard to attribute."""

from runtree import agent


@agent
async def overnight(ctx, prompt):
    """Spends before and after a message, by itself and through a child."""
    ctx.report_usage(cost_micros=1_000_000)
    await ctx.spawn("spender", "2000000")
    await ctx.receive()
    ctx.label(team="late")
    ctx.report_usage(cost_micros=4_000_000)
    await ctx.spawn("spender", "8000000")


@agent
async def renewing(ctx, prompt):
    """Its child is in a segment that a prune can take."""
    if prompt:
        await ctx.spawn("spender", prompt)
        await ctx.continue_as_new("")
    await ctx.receive()


@agent
async def spoiled(ctx, prompt):
    """A retry reuses its child."""
    await ctx.spawn("spender", prompt)
    raise ValueError("spoiled")
