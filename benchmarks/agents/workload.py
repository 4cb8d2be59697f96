"""The benchmarks' agents."""

import asyncio
import os

from runtree import Spec, agent

CHILDREN = 10


async def identity(text):
    return text


async def hold():
    """Never returns on a replica that is about to hand its trees over."""
    if os.environ.get("HOLD_RUNS"):
        await asyncio.Future()


@agent
async def child(ctx, prompt):
    return await ctx.step("identity", identity, prompt)


@agent
async def parent(ctx, tag):
    children = await ctx.spawn_many("child", [f"{tag}-{n}" for n in range(CHILDREN)], mode="poll")
    return [result.final_text for result in await ctx.poll(children)]


@agent
async def spender(ctx, children):
    ctx.report_usage(input_tokens=10, output_tokens=2, cost_micros=1)
    if children:
        await ctx.spawn_many("spender", [""] * int(children))


@agent
async def wide(ctx, runs):
    results = await ctx.spawn_many("child", ["1"] * (int(runs) - 1), max_concurrency=32)
    ctx.emit("held")
    await ctx.step("hold", hold)
    return str(1 + sum(int(result.final_text) for result in results))


@agent
async def long(ctx, steps):
    done = sum([await ctx.step("identity", identity, 1) for _ in range(int(steps))])
    ctx.emit("held")
    await ctx.step("hold", hold)
    return str(done)


@agent
async def sleeper(ctx, prompt):
    await ctx.sleep(3000)


_failed = set()


@agent
async def fails_once(ctx, tree):
    if tree not in _failed:
        _failed.add(tree)
        raise ValueError("a typo")
    return await ctx.step("identity", identity, "1")


@agent
async def one_bad_leaf(ctx, runs):
    specs = [Spec("fails_once", runs), *(Spec("child", "1") for _ in range(int(runs) - 2))]
    return str(1 + sum(int(r.final_text or 0) for r in await ctx.spawn_many(specs, max_concurrency=32)))


@agent
async def busy(ctx, steps):
    for n in range(int(steps)):
        await ctx.step("identity", identity, n)


@agent
async def crowd(ctx, prompt):
    runs, steps = prompt.split()
    for left in range(int(runs) - 1, 0, -1000):
        await ctx.spawn_many("busy", [steps] * min(left, 1000), max_concurrency=32)


@agent
async def listener(ctx, prompt):
    return (await ctx.receive()).text


@agent
async def pair(ctx, prompt):
    await ctx.spawn_many("child", ["1", "2"])
