"""The suite's agents, in pydantic-ai."""

import asyncio
import functools

from pydantic_ai import Agent, RunContext, Tool
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from runtree import agent
from runtree.pydantic_ai import Durable
from tests.adapters.shop import use


@functools.cache
def build(url, api, model, shop):
    if api == "anthropic":
        llm = AnthropicModel(model, provider=AnthropicProvider(base_url=url, api_key="dummy"))
    else:
        kind = OpenAIChatModel if api == "openai-chat" else OpenAIResponsesModel
        llm = kind(model, provider=OpenAIProvider(base_url=url, api_key="dummy"))

    async def look_up(word: str) -> str:
        return await asyncio.to_thread(use, shop, "look_up", word)

    def refund(order: str, cents: int) -> str:
        return use(shop, "refund", order, cents)

    async def ask_specialist(run: RunContext) -> str:
        return (await specialist.run(run.prompt)).output

    def define(instructions, *tools):
        return Agent(llm, instructions=instructions, tools=tools, capabilities=[Durable()])

    specialist = define("You are the specialist.", look_up)
    return {
        "assistant": define("Be brief.", look_up, Tool(refund, requires_approval=True)),
        "delegator": define("Hand it over.", Tool(ask_specialist, durable=False)),
    }


async def answer(name, prompt, params):
    built = build(params["url"], params["api"], params["model"], params["shop"])[name]
    if not params.get("stream"):
        return (await built.run(prompt)).output
    async with built.run_stream(prompt) as result:
        return await result.get_output()


@agent
async def assistant(ctx, prompt):
    return await answer("assistant", prompt, ctx.params)


@agent
async def delegator(ctx, prompt):
    return await answer("delegator", prompt, ctx.params)


async def outside(prompt, params):
    return await answer("assistant", prompt, params)
