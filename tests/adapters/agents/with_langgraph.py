"""The suite's agents, in LangChain."""

import asyncio
import functools

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.tools import ToolRuntime, tool
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI

from runtree import agent
from runtree.langgraph import durable
from tests.adapters.shop import use


@functools.cache
def build(url, api, model, shop):
    if api == "anthropic":
        llm = ChatAnthropic(model=model, base_url=url, api_key="dummy")
    else:
        llm = ChatOpenAI(model=model, base_url=url, api_key="dummy", use_responses_api=api != "openai-chat")

    @tool
    async def look_up(word: str) -> str:
        """Looks a word up."""
        return await asyncio.to_thread(use, shop, "look_up", word)

    @tool
    def refund(order: str, cents: int) -> str:
        """Refunds an order."""
        return use(shop, "refund", order, cents)

    @tool
    def ask_specialist(runtime: ToolRuntime) -> str:
        """Hands the prompt over."""
        prompt = [each for each in runtime.state["messages"] if each.type == "human"][-1]
        return specialist.invoke({"messages": prompt.text})["messages"][-1].text

    specialist = create_agent(llm, [look_up], system_prompt="You are the specialist.")
    approvals = HumanInTheLoopMiddleware({"refund": True}, edit_notice=None)
    return {
        "assistant": durable(
            create_agent(llm, [look_up, refund], system_prompt="Be brief.", middleware=[approvals])
        ),
        "delegator": durable(create_agent(llm, [ask_specialist], system_prompt="Hand it over.")),
    }


async def answer(name, prompt, params):
    graph = build(params["url"], params["api"], params["model"], params["shop"])[name]
    given = {"messages": [{"role": "user", "content": prompt}]}
    if not params.get("stream"):
        return str((await graph.ainvoke(given))["messages"][-1].text)
    stream = graph.astream(given, stream_mode=["messages", "values"])
    states = [chunk async for mode, chunk in stream if mode == "values"]
    return str(states[-1]["messages"][-1].text)


@agent
async def assistant(ctx, prompt):
    return await answer("assistant", prompt, ctx.params)


@agent
async def delegator(ctx, prompt):
    return await answer("delegator", prompt, ctx.params)


async def outside(prompt, params):
    return await answer("assistant", prompt, params)
