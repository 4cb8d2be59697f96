from runtree import agent


@agent
async def fan(ctx, prompt):
    results = await ctx.spawn_many("clerk", prompt.split(), batch=True)
    return " ".join(result.final_text for result in results)


@agent
async def plain_fan(ctx, prompt):
    return " ".join(result.final_text for result in await ctx.spawn_many("clerk", prompt.split()))
