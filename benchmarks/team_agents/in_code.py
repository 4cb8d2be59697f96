from runtree import agent


@agent
async def echo(ctx, prompt):
    return prompt


@agent
async def in_code(ctx, prompt):
    items = ctx.params["items"]
    prompts = [f"Item {item} of {len(items)}" for item in items]
    return ",".join(result.value for result in await ctx.spawn_many(echo, prompts, max_concurrency=10))
