"""A LangGraph node may have effects outside any step, so a rehearsal runs it only if it is marked."""

from typing import TypedDict

import pytest
from langchain_core.language_models import FakeListChatModel
from langgraph.graph import START, StateGraph

from runtree import agent, step, testing
from runtree.langgraph import durable


class State(TypedDict):
    text: str


@pytest.mark.parametrize(
    ("marked", "ran", "ended"),
    [
        ((), [], "the code of 'draft'"),
        (("draft",), ["draft"], "the code of 'send'"),
        (("draft", "send"), ["draft", "send"], "fetched new"),
    ],
)
async def test_a_node_comes_from_the_record_unless_it_calls_or_follows_a_model(marked, ran, ended):
    done, model = [], FakeListChatModel(responses=["old", "new"])

    def fetch(state):
        done.append("fetch")
        return {"text": "fetched"}

    async def draft(state):
        done.append("draft")
        return {"text": f"{state['text']} {(await model.ainvoke('Write.')).text}"}

    def send(state):
        done.append("send")
        return state

    nodes = [step(read_only=each.__name__ in marked)(each) for each in (fetch, draft, send)]
    graph = durable(StateGraph(State).add_sequence(nodes).add_edge(START, "fetch").compile())

    @agent
    async def writer(ctx, prompt):
        return (await graph.ainvoke({"text": ""}))["text"]

    async with testing.simulate(writer) as sim:
        run = await sim.start("writer")
        assert (await run.result()).final_text == "fetched old"
        done.clear()
        result = await (await run.fork(rehearsal=True)).result()
    assert ended in (result.error.message if result.error else result.final_text), result.error
    assert [*dict.fromkeys(done)] == ran  # The simulation replays a node that waits.
