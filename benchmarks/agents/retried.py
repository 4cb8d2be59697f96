"""Agents that do so many things of one kind, and then fail so many times."""

import asyncio
from collections import Counter

from runtree import agent

_failures = Counter()


async def same(value):
    return value


async def fail_so_often(key, times):
    _failures[key] += 1
    if _failures[key] <= times:
        raise ValueError("a typo")


@agent
async def leaf(ctx, prompt):
    return prompt


async def children(ctx, count):
    for n in range(count):
        await ctx.spawn(leaf, str(n))


async def steps(ctx, count):
    for n in range(count):
        await ctx.step("same", same, n)


async def branches(ctx, count):
    async def branch(n):
        await ctx.step("first", same, n)
        await ctx.step("second", same, n)

    await asyncio.gather(*map(branch, range(count)))


async def messages(ctx, count):
    """Each from outside is followed by one from a run, which a retry sends anew."""
    for _ in range(count):
        await ctx.receive()
        await ctx.send(ctx.run_id, "a note", topic="notes")
        await ctx.receive(topic="notes")


async def questions(ctx, count):
    for n in range(count):
        await ctx.spawn(leaf, str(n))
        await ctx.ask(f"Go on after {n}?")


async def reports(ctx, count):
    for _ in range(count):
        await ctx.receive(timeout=0)
        ctx.report_usage(input_tokens=1)


async def megabytes(ctx, count):
    for n in range(count * 20):
        await ctx.step("pad", lambda n=n: same(str(n).ljust(50_000)))


SHAPES = {
    each.__name__: each for each in (children, steps, branches, messages, questions, reports, megabytes)
}


@agent
async def many(ctx, prompt):
    shape, count, failures = prompt.split()
    await SHAPES[shape](ctx, int(count))
    await ctx.step("last", lambda: fail_so_often(ctx.step_key, int(failures)))


async def failed_tree(client, shape, count, failures=1):
    """Runs `many` to its first failure, and gives it the messages and answers that it waits for."""
    run = await client.start("many", f"{shape} {count} {failures}")
    for _ in range(count if shape == "messages" else 0):
        await run.send("hello")
    async for event in run.events():
        if event.HasField("question_asked"):
            await client.answer(event.question_asked.question_id, "yes")
    assert "a typo" in str((await run.result()).error)
    return run
