"""An agent whose runs queue, for each user apart."""

from runtree import agent


@agent(limit="reports")
async def report(ctx, prompt):
    if prompt == "hold":
        await ctx.receive()
    return "done"
