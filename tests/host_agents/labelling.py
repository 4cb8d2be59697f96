"""Agents that label their runs."""

from runtree import agent


@agent
async def labeller(ctx, prompt):
    seen = [ctx.labels.get("stage", "none")]
    for stage in ("one", "two", "three"):
        ctx.label(stage=stage)
        await ctx.spawn("labelled_child")
    await ctx.receive()
    ctx.label(last=prompt)
    return [*seen, ctx.labels["stage"]]


@agent
async def labelled_child(ctx, prompt):
    return ctx.labels["stage"]
