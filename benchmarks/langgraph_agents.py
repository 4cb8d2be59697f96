"""A LangChain agent that calls a tool five times in turn, and then answers. Its model is a function."""

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult

from runtree import agent
from runtree.langgraph import durable

TOOL_CALLS = 5


class Scripted(BaseChatModel):
    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, *args, **options):
        text = messages[-1].content
        call = {"name": "extend", "args": {"text": text}, "id": f"call-{len(messages)}"}
        reply = AIMessage(text) if len(messages) > 2 * TOOL_CALLS else AIMessage("", tool_calls=[call])
        return ChatResult(generations=[ChatGeneration(message=reply)])

    async def _agenerate(self, messages, *args, **options):
        return self._generate(messages)


async def extend(text: str) -> str:
    """Adds a plus."""
    return text + "+"


def runner(graph, **options):
    async def run_agent(tag):
        state = await graph.ainvoke(
            {"messages": [("user", tag)]}, {"configurable": {"thread_id": tag}}, **options
        )
        return state["messages"][-1].content

    return run_agent


def build(checkpointer=None):
    return create_agent(Scripted(), [extend], checkpointer=checkpointer)


def five_tools():
    run_agent = runner(durable(build()))

    @agent
    async def five_tools(ctx, prompt):
        return await run_agent(prompt)

    return five_tools
