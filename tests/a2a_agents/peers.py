"""Agents for other agents to call."""

from pathlib import Path

from pydantic import BaseModel

from runtree import File, agent, step, tool


@agent
async def echo(ctx, prompt):
    if prompt == "fail":
        raise ValueError("no good")
    return prompt


class Doubling(BaseModel):
    number: int


@agent
async def typed(ctx, params: Doubling):
    """Doubles a number."""
    return {"twice": params.number * 2}


@agent
async def counter(ctx, prompt):
    ctx.update_state(turns=ctx.state.get("turns", 0) + 1)
    return f"turn {ctx.state['turns']}"


@agent
async def listener(ctx, prompt):
    ctx.emit(prompt)
    message = await ctx.receive()
    ctx.emit(message.text)
    return message.data["answer"]


@agent
async def stammerer(ctx, prompt):
    tries = ["wrong", "right"]

    @step(attempts=2)
    async def say():
        ctx.emit(tries.pop(0))
        if tries:
            raise ValueError("again")

    await ctx.step("say", say)
    return await ctx.ask("Heard?")


@agent
async def asker(ctx, prompt):
    """Asks each word, one after the other."""
    return repr([await ctx.ask(word, ctx.params.get("schema")) for word in prompt.split()])


@agent
async def manager(ctx, prompt):
    return (await ctx.spawn("asker", prompt, params=ctx.params)).final_text


@tool(approval=True)
def pay(effects: str) -> str:
    with Path(effects, "effects").open("a") as log:
        print("paid", file=log)
    return "paid"


@agent
async def continuer(ctx, prompt):
    ctx.emit(prompt)
    return "the end" if prompt == "last" else await ctx.continue_as_new("last")


@agent
async def doubler(ctx, prompt):
    """Gives back each of its files twice as long, or else the one that it asks for."""
    files = ctx.files or [await ctx.ask("Which file?", {"type": "object"})]
    return {"files": [File(await file.read() * 2, f"twice-{file.name}", file.media_type) for file in files]}
