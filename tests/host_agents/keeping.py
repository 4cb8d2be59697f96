"""Agents that use secrets. What steps were given, they note in the folder that params name."""

import asyncio
import json
from urllib.parse import quote

from basics import gate, note

from runtree import Declined, agent, step


@agent
async def keyholder(ctx, name):
    """Uses a secret before and after a message, as an argument and as text."""
    secret = await ctx.secret(name)
    header = f"Bearer {secret.get_secret_value()}"

    def use(when, secret, headers):
        note(ctx, f"{when} {secret.get_secret_value()} {headers['authorization']}")

    await ctx.step("use", use, "before", secret, {"authorization": header})
    await ctx.receive()
    await ctx.step("use", use, "after", secret, {"authorization": header})
    return f"it prints as {secret}"


@agent
async def key_in_step(ctx, name):
    async def use():
        note(ctx, "began")
        note(ctx, (await ctx.secret(name)).get_secret_value())

    await ctx.step("use", use)


@agent
async def key_under_limit(ctx, name):
    async def use():
        await asyncio.gather(ctx.secret(name), ctx.secret(name))
        note(ctx, f"{name} began")
        await gate(ctx)
        note(ctx, f"{name} ended")

    await ctx.step("use", step(limit="one")(use))


@agent
async def key_optional(ctx, name):
    try:
        await ctx.secret(name)
        got = "it"
    except Declined as declined:
        got = declined.reason
    await ctx.receive(got)
    return got


@agent
async def key_in_branch(ctx, name):
    """One branch needs the secret, and the other goes on without."""

    async def needy():
        await ctx.secret(name)
        await ctx.step("needy", note, ctx, "needy")
        await ctx.receive("needy")

    async def free():
        await ctx.step("free", note, ctx, "free")
        await ctx.receive("free")
        await ctx.step("heard", note, ctx, "heard")

    await asyncio.gather(needy(), free())


@agent
async def key_spiller(ctx, how):
    secret = await ctx.secret("spilt")
    value = secret.get_secret_value()

    def fail():
        raise ValueError(f"refused {quote(value, safe='')} and {json.dumps(value)}")

    def write():
        for char in f"<{value}> ":
            ctx.emit(char)
        ctx.emit(value[:2])

    match how:
        case "step":
            await ctx.step("leak", lambda: {"config": json.dumps({"token": value})})
        case "state":
            ctx.update_state(token=value)
        case "spawn":
            await ctx.spawn("key_spiller", f"use {value}")
        case "send":
            await ctx.send(ctx.run_id, data=[value])
        case "ask":
            await ctx.ask(f"Is it {value}?")
        case "continue":
            await ctx.continue_as_new(value)
        case "object":
            return {"token": secret}
        case "raise":
            raise ValueError(f"{'x' * 1970}{value}")
        case "raise in step":
            await ctx.step("leak", fail)
        case "emit":
            write()
            await ctx.step("write", write)
            ctx.emit(f" {value[:12]}")
            await ctx.sleep(0)
            ctx.emit(f"{value[12:]}!")
            return "done"
    return [value]
