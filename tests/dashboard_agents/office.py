"""Agents that need people: for forms, files, secrets and chats."""

import asyncio
from datetime import date, datetime

from pydantic import BaseModel, SecretStr

from runtree import File, agent, tool


@tool(approval=True)
async def book(day: date, note: str = "as usual", room: str | None = None, seats: int | None = 2) -> str:
    return repr((day.isoformat(), note, room, seats))


@tool(approval=True)
async def archive(note: str, scan: File, account: int, batch: int, more: dict) -> str:
    return repr((note, account, batch, more))


@agent
async def orator(ctx, prompt):
    """Streams a large text, and returns one of the same size that ends in its prompt."""
    ctx.keep_back(0.25)
    ctx.emit("word " * 14_000 + "same")
    return "word " * 14_000 + prompt


class Claim(BaseModel):
    receipt: File
    others: list[File] = []
    at: datetime


class Proof(BaseModel):
    scan: File
    pin: SecretStr


@agent
async def claim(ctx, job: Claim):
    """Takes an expense claim."""
    proof = await ctx.ask("Send the proof.", Proof.model_json_schema())
    files = [job.receipt, *job.others, proof["scan"]]
    return [job.at.isoformat(), *[f"{file.name} {(await file.read()).decode()}" for file in files]]


@agent
async def keyholder(ctx, prompt):
    return len((await ctx.secret(prompt)).get_secret_value())


@agent
async def parrot(ctx, prompt):
    ctx.emit(f"You said {await ctx.ask('Ready?')!r}.")
    while True:
        ctx.emit(f"Heard {(await ctx.receive('chat')).text}.")


@agent(spawn_policy={"hold_above_children": 1})
async def splitter(ctx, prompt):
    await asyncio.gather(*(ctx.spawn_many("echo", [f"{word} 1", f"{word} 2"]) for word in prompt.split()))
