"""Agents and tools that give the dashboard something to show."""

import asyncio
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Literal

from pydantic import BaseModel, Field

from runtree import RuntreeError, Spec, adapters, agent, step, tool


@tool(approval=True)
async def refund(order: str, amount: int, notify: bool = True) -> str:
    """Pays an order back."""
    return f"refunded {amount} on {order}"


@tool(approval=True, self_approval=False)
async def wire() -> str:
    return "wired"


@tool
async def read(page: int) -> str:
    return f"page {page}: " + "words " * 200


class Address(BaseModel):
    city: str
    floor: int | None = None


class Order(BaseModel):
    item: str = Field(description="What to send.")
    count: int = Field(gt=0)
    speed: Literal["slow", "fast"] = "slow"
    gift: bool = False
    to: Address
    notes: list[str] = []


@agent
async def order(ctx, job: Order):
    """Sends an order."""
    return job


@agent
async def relay(ctx, prompt):
    """Hands the rest of its prompt to the agent that its first word names."""
    return (await ctx.spawn(*prompt.split(" ", 1))).value


@agent
async def diarist(ctx, prompt):
    ctx.keep_back(0.5)
    async with adapters.remember("diary", SimpleNamespace(close=lambda messages, note: messages)) as memory:
        memory.save([prompt])


@agent
async def asker(ctx, prompt):
    return await asyncio.gather(*(ctx.ask(word, {"type": "integer"}) for word in prompt.split()))


@agent
async def listener(ctx, prompt):
    message = await ctx.receive(prompt)
    return {"text": message.text, "data": message.data}


@agent(spawn_policy={"hold_above_children": 1})
async def twice(ctx, prompt):
    if prompt:
        await ctx.receive()
    for _ in range(2):
        await ctx.spawn_many("echo", ["a", "b"])


@agent
async def hedger(ctx, prompt):
    ctx.emit("unsafe")
    return "safe"


@step(attempts=2)
def parse(name, fixed):
    if name == "bad" and not Path(fixed).exists():
        raise ValueError("no such column " + "x" * 1500 + " the end")
    return {"rows": 3}


@agent
async def loader(ctx, prompt):
    ctx.report_usage(input_tokens=100, cost_micros=250_000)
    await ctx.step("open", str.upper, prompt)
    return await ctx.step("parse", parse, prompt, ctx.params["fixed"])


@agent
async def importer(ctx, prompt):
    """A failure that it makes nothing of comes before the one that ends it."""
    await ctx.spawn("broken", "harmless")
    results = await ctx.spawn_many("loader", prompt.split(), params=ctx.params)
    return sum(result.value["rows"] for result in results)


@agent
async def spender(ctx, prompt):
    await asyncio.sleep(ctx.params.get("seconds", 0))
    ctx.report_usage(input_tokens=1, cost_micros=int(prompt))


@agent
async def medley(ctx, prompt):
    """Makes most kinds of event that code can, and returns while a child still runs."""
    ctx.label(stage="first")
    ctx.update_state(stage=1)
    hearing = await ctx.spawn("listener", mode="poll")
    await ctx.send(hearing.run_id, "hello")
    await asyncio.gather(ctx.step("a", str), ctx.step("b", asyncio.sleep, 0.01), ctx.sleep(0.01))
    with suppress(TimeoutError):
        await asyncio.wait_for(ctx.receive("never"), 0.05)
    with suppress(RuntreeError):
        await ctx.spawn_many("echo", [""] * 40, max_concurrency=40)
    client = ctx.http_client()

    async def own_call():
        body = {"model": "fake", "messages": [{"role": "user", "content": "hi"}], "stream": True}
        return (await client.post(f"{ctx.params['url']}/chat/completions", json=body)).status_code

    await ctx.step("own call", own_call)
    specs = [Spec("hedger"), Spec("nobody"), Spec("sleeper", max_wall_seconds=0.1), Spec("reader", "read")]
    await ctx.poll(await ctx.spawn_many(specs, mode="poll", max_concurrency=2))
    await ctx.spawn("loader", "bad", params={"fixed": "/nowhere"})
    await ctx.spawn("external", mode="poll")
    return "early"
