"""The suite's agents, in the OpenAI Agents SDK."""

import asyncio
import functools

import agents
from agents import Agent, OpenAIChatCompletionsModel, OpenAIResponsesModel, function_tool
from openai import AsyncOpenAI

from runtree import agent
from runtree.openai_agents import Runner
from tests.adapters.shop import use

agents.set_tracing_disabled(True)


@functools.cache
def build(url, api, model, shop):
    # The framework has no client for Anthropic's API, and reaches Claude through Chat Completions.
    client = AsyncOpenAI(base_url=f"{url}/v1" if api == "anthropic" else url, api_key="dummy")
    llm = (OpenAIResponsesModel if api == "openai" else OpenAIChatCompletionsModel)(model, client)

    @function_tool
    async def look_up(word: str) -> str:
        return await asyncio.to_thread(use, shop, "look_up", word)

    @function_tool(needs_approval=True)
    def refund(order: str, cents: int) -> str:
        return use(shop, "refund", order, cents)

    specialist = Agent("specialist", model=llm, instructions="You are the specialist.", tools=[look_up])
    return {
        "assistant": Agent("assistant", model=llm, instructions="Be brief.", tools=[look_up, refund]),
        "delegator": Agent("delegator", model=llm, instructions="Hand it over.", handoffs=[specialist]),
    }


async def answer(name, prompt, params):
    built = build(params["url"], params["api"], params["model"], params["shop"])[name]
    if not params.get("stream"):
        return (await Runner.run(built, prompt)).final_output
    result = Runner.run_streamed(built, prompt)
    async for _ in result.stream_events():
        pass
    return result.final_output


@agent
async def assistant(ctx, prompt):
    return await answer("assistant", prompt, ctx.params)


@agent
async def delegator(ctx, prompt):
    return await answer("delegator", prompt, ctx.params)


async def outside(prompt, params):
    return await answer("assistant", prompt, params)
