"""An agent that calls a tool five times in turn, and then answers. Its model is a function."""

from pydantic_ai import Agent, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from runtree import agent
from runtree.pydantic_ai import Durable

TOOL_CALLS = 5


async def respond(messages, info):
    text = messages[-1].parts[-1].content
    done = len(messages) > 2 * TOOL_CALLS
    return ModelResponse(parts=[TextPart(text) if done else ToolCallPart("extend", {"text": text})])


async def extend(text: str) -> str:
    return text + "+"


def build(tool, *durability):
    return Agent(FunctionModel(respond), name="five_tools", tools=[tool], capabilities=durability)


built = build(extend, Durable())


@agent
async def five_tools(ctx, prompt):
    return (await built.run(prompt)).output
