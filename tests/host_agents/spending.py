"""Agents that call a model through the providers' own SDKs."""

import asyncio
import importlib

from runtree import agent

KEY = "dummy-secret-key"
kept = {}


async def sdk(ctx, http=None):
    """Imported late, since few tests need them, and in a thread, since that takes longer than a lease."""
    is_anthropic, url = ctx.params.get("api") == "messages", ctx.params["url"]
    module = await asyncio.to_thread(importlib.import_module, "anthropic" if is_anthropic else "openai")
    options = {"api_key": KEY, "default_query": {"key": KEY}, "http_client": http or ctx.http_client()}
    if is_anthropic:
        return module.AsyncAnthropic(base_url=url.removesuffix("/v1"), **options)
    return module.AsyncOpenAI(base_url=url, **options)


async def create(ctx, client, prompt):
    messages, api = [{"role": "user", "content": prompt}], ctx.params.get("api", "chat")
    options = {"model": "fake", "stream": ctx.params.get("stream", False), **ctx.params.get("options", {})}
    if api == "messages":
        return await client.messages.create(messages=messages, **{"max_tokens": 1000} | options)
    if api == "responses":
        return await client.responses.create(input=messages, **options)
    return await client.chat.completions.create(messages=messages, **options)


async def say(ctx, client, prompt):
    reply = await create(ctx, client, prompt)
    return [each.to_dict() async for each in reply] if ctx.params.get("stream") else reply.to_dict()


@agent
async def asker(ctx, prompt):
    return await ctx.step("ask", say, ctx, await sdk(ctx), prompt)


@agent
async def glutton(ctx, prompt):
    client = await sdk(ctx)

    async def eat():
        await say(ctx, client, prompt)

    while True:
        await ctx.step("eat", eat)


@agent
async def quitter(ctx, prompt):
    async def peek():
        async with await create(ctx, await sdk(ctx), prompt) as stream:
            await anext(stream)

    await ctx.step("peek", peek)


@agent
async def hoarder(ctx, prompt):
    """Opens three streams before it reads any."""

    async def hoard():
        streams = [await create(ctx, await sdk(ctx), prompt) for _ in range(3)]
        return [len([chunk async for chunk in stream]) for stream in streams]

    return await ctx.step("hoard", hoard)


@agent
async def poster(ctx, prompt):
    async def post():
        method, path = prompt.split()
        body = ctx.params.get("body")
        return (await ctx.http_client().request(method, ctx.params["url"] + path, json=body)).json()

    return await ctx.step("post", post)


@agent
async def borrower(ctx, prompt):
    """Uses the client of the first run that made one."""
    if prompt == "makes one":
        kept.setdefault("client", ctx.http_client())
    return await ctx.step("ask", say, ctx, await sdk(ctx, kept["client"]), prompt)


@agent
async def stepless(ctx, prompt):
    client = await sdk(ctx)
    if prompt == "thread":
        return await ctx.step("ask", lambda: asyncio.run(say(ctx, client, prompt)))
    return await say(ctx, client, prompt)


@agent
async def sender(ctx, prompt):
    async def send():
        response = await ctx.http_client().post(ctx.params["url"], json=ctx.params["body"], timeout=60)
        response.raise_for_status()

    await ctx.step("send", send)
