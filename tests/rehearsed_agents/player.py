"""Plays a script that is read from a file, so that a test can change the code under a recorded tree."""

import asyncio
import json
from contextlib import suppress
from pathlib import Path

from runtree import RuntreeError, StepError, adapters, agent, step


def write(folder, what):
    with (Path(folder) / "effects").open("a") as effects:
        print(what, file=effects)
    return what


def fail(folder, what):
    raise ValueError(write(folder, what))


@step(read_only=True)
def read(folder, what):
    return write(folder, f"read {what}")


@agent
async def player(ctx, prompt):
    folder = ctx.params["folder"]
    script = json.loads((Path(folder) / "scripts.json").read_text())[prompt]

    async def play(kind, what):
        match kind:
            case "write" | "read" | "fail":
                return await ctx.step(kind, globals()[kind], folder, what)
            case "tool":
                call_id = f"{ctx.is_rehearsal}"
                return await adapters.tool_call(
                    "put", {"what": what}, lambda: write(folder, what), call_id=call_id
                )
            case "approve":
                return (await adapters.approve("put", {"what": what})).approved
            case "ask":
                return await ctx.ask(what)
            case "sleep":
                return await ctx.sleep(86_400 * ctx.is_rehearsal)
            case "secret":
                return bool(await ctx.secret(what)) if ctx.is_rehearsal else None
            case "clerk":
                return (await ctx.spawn("clerk", what)).final_text
            case "child":
                return (await ctx.spawn("player", what, params=ctx.params)).final_text
            case "detach":
                await ctx.spawn("player", what, params=ctx.params, mode="detach")
            case "together":
                return await asyncio.gather(*(play(*each) for each in what), return_exceptions=True)
        return None

    said = []
    try:
        for each in script:
            with suppress(RuntreeError, StepError):
                said.append(await play(*each))
    finally:
        await ctx.step("tidy", write, folder, f"tidy {len(script)}")
    return str(said)
