"""Agents that make large trees."""

from runtree import Spec, agent


async def filler(size):
    return "x" * size


async def fill(ctx, size):
    """In steps that are small enough to stay in their events."""
    for start in range(0, size, 50_000):
        await ctx.step("fill", filler, min(size - start, 50_000))


@agent
async def filling(ctx, prompt):
    steps, size = map(int, prompt.split())
    for _ in range(steps):
        await fill(ctx, size)


@agent
async def hoarder(ctx, prompt):
    """Ten steps with different values, its own or its children's. Then it counts its messages."""
    size = ctx.params["size"]
    if prompt:
        return len(await ctx.step("fill", filler, size))
    if ctx.params["where"] == "children":
        await ctx.spawn_many([Spec("hoarder", "child", params={"size": size + n}) for n in range(10)])
    else:
        for n in range(10):
            await ctx.step("fill", filler, size + n)
    count = 0
    while not (await ctx.receive()).text:
        count += 1
    return count


@agent
async def bulky(ctx, prompt):
    """Five children with such steps, and a tiny sixth."""
    await ctx.spawn_many([*[Spec("filling", prompt)] * 5, Spec("child", "x")])


@agent
async def chatty(ctx, rounds):
    for _ in range(int(rounds)):
        await fill(ctx, 500_000)
        for n in range(1000):
            ctx.emit("word ")
            ctx.update_state(n=n)


@agent
async def wordy(ctx, prompt):
    return "x" * 500_000
