"""An ordinary LangGraph graph. `graph = durable(graph)` is all that was added to it."""

import os

from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

from runtree import Context, agent
from runtree.langgraph import durable

CELSIUS = {"Lisbon": 19, "Oslo": 2, "Tokyo": 11}


@tool
def temperature(city: str) -> str:
    """Today's temperature in a city, in degrees Celsius."""
    return str(CELSIUS.get(city, f"Only these are known: {', '.join(CELSIUS)}."))


model = ChatOpenAI(model=os.environ.get("WEATHER_MODEL", "gpt-4.1")).bind_tools([temperature])


def forecaster(state: MessagesState) -> dict:
    return {"messages": [model.invoke([("system", "Answer in one sentence."), *state["messages"]])]}


builder = StateGraph(MessagesState)
builder.add_node(forecaster)
builder.add_node("tools", ToolNode([temperature]))
builder.add_edge(START, "forecaster")
builder.add_conditional_edges("forecaster", tools_condition)
builder.add_edge("tools", "forecaster")
graph = builder.compile()
graph = durable(graph)


@agent
async def weather(ctx: Context, prompt: str) -> str:
    """Answers a question about the weather."""
    state = await graph.ainvoke({"messages": [("user", prompt)]})
    return state["messages"][-1].text
