"""An agent that pins a text, and cancels a child."""

import uuid

from runtree import agent


@agent
async def pinner(ctx, prompt):
    first = ctx.pin("run", uuid.uuid4().hex)
    children = await ctx.spawn_many("until_told", ["a", "b"], mode="poll")
    await ctx.send(children[0].run_id)
    await ctx.poll(children[:1])
    await ctx.cancel(children)
    own = await ctx.spawn_many("pinner.own", ["c"], instructions="Hum.")
    await ctx.receive()
    return [first, *(result.status for result in await ctx.poll(children)), own[0].error.reason]


@agent
async def until_told(ctx, prompt):
    await ctx.receive()
