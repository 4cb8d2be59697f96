"""The shapes of graph that people write, and what `durable` refuses."""

import asyncio
import dataclasses
import operator
import runpy
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, TypedDict

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.language_models import BaseChatModel, FakeListLLM
from langchain_core.messages import AIMessage, RemoveMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.types import Command, Send, interrupt
from pydantic import BaseModel

from runtree import Budget, Status, agent
from runtree.langgraph import NotDurable, durable, values
from runtree.testing import crash_everywhere, simulate
from tests.support.provider import Provider, Reply
from tests.support.waiting import eventually

EXAMPLE = Path(__file__).parents[2] / "examples/langgraph/agents/weather.py"
ran = Counter()


class Notes(TypedDict):
    topic: str
    notes: Annotated[list, operator.add]


class Joke(BaseModel):
    words: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Stamp:
    at: datetime
    joke: Joke


class Shouting(BaseChatModel):
    """It answers in capitals, or else asks for `pay` with the text after a dollar sign."""

    @property
    def _llm_type(self):
        return "shouting"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, *args, **options):
        ran[f"model {(text := messages[-1].text)}"] += 1
        calls = [{"name": "pay", "args": {"cents": text[1:]}, "id": "1"}] * text.startswith("$")
        return ChatResult(generations=[ChatGeneration(message=AIMessage(text.upper(), tool_calls=calls))])


model = Shouting()


@pytest.fixture(autouse=True)
def forget():
    ran.clear()


def chain(*nodes, state=Notes, **options):
    named = [(f"node{number}", node) for number, node in enumerate(nodes)]
    return StateGraph(state).add_sequence(named).add_edge(START, "node0").compile(**options)


def running(graph, config=None):
    graph = durable(graph)

    @agent
    async def runner(ctx, prompt):
        state = await graph.ainvoke({"topic": prompt, "messages": [("user", prompt)]}, config)
        return state.get("notes") or [each.content for each in state["messages"]]

    return runner


async def next_question(sim, run):
    async def asked():
        found = await run.get()
        assert not (found.run.park_reason or found.result.error.message)
        return [each async for each in sim.list_questions(run.run_id)]

    return (await eventually(asked))[0]


async def answer_after_a_crash(sim, run, *answer, **options):
    question = await next_question(sim, run)
    await sim.crash()
    await sim.answer(question.question_id, *answer, **options)
    return question


async def result_of(sim, run):
    """Waiting for a live run would let the simulation skip ahead."""

    async def has_ended():
        found = (await run.get()).run
        assert not found.park_reason
        return found.HasField("end_time")

    await eventually(has_ended)
    return await run.result()


def shout(state):
    ran[f"shout {state['topic']}"] += 1
    return {"notes": [model.invoke(state["topic"]).text]}


def ask(state):
    return {"notes": [interrupt("Well?")]}


def map_reduce(last):
    def fan_out(state):
        ran["edge"] += 1
        return [Send("shout", {"topic": word}) for word in state["topic"].split()]

    def leave(state):
        ran["leave"] += 1
        return Command(graph=Command.PARENT, goto="last", update={"notes": ["left"]})

    builder = StateGraph(Notes).add_node(shout).add_node("inner", chain(leave)).add_node("last", last)
    return (
        builder.add_conditional_edges(START, fan_out)
        .add_edge("shout", "inner")
        .add_edge("last", END)
        .compile()
    )


async def test_finished_nodes_edges_and_subgraphs_do_not_run_again_after_a_crash():
    async with simulate(runner := running(map_reduce(ask))) as sim:
        await answer_after_a_crash(sim, run := await sim.start(runner, "a b"), "yes")
        assert (await result_of(sim, run)).value == ["A", "B", "left", "yes"]
    assert ran == dict.fromkeys(["edge", "shout a", "shout b", "model a", "model b", "leave"], 1)


@pytest.mark.slow
async def test_a_graph_ends_alike_wherever_it_crashes():
    result = await crash_everywhere(running(map_reduce(lambda state: {"notes": ["x" * 20_000]})), "a b")
    assert result.value == ["A", "B", "left", "x" * 20_000]


async def test_a_node_that_asks_twice_repeats_no_model_call_and_no_subgraph():
    inner = chain(shout)

    async def review(state):
        draft = (await model.ainvoke("draft")).text
        notes = (await inner.ainvoke({"topic": "inner"}))["notes"]
        return {"notes": [draft, *notes, interrupt({"draft": draft}), interrupt("Sure?")]}

    runner = running(chain(review, checkpointer=InMemorySaver()), {"configurable": {"thread_id": "1"}})
    async with simulate(runner) as sim:
        run = await sim.start(runner)
        asked = [(await answer_after_a_crash(sim, run, answer)).text for answer in ("one", "two")]
        assert (await result_of(sim, run)).value == ["DRAFT", "INNER", "one", "two"]
    assert (asked, set(ran.values())) == (['{"draft": "DRAFT"}', "Sure?"], {1})


@pytest.mark.parametrize("topic", ["a", "a" * 100_000], ids=["small", "large"])
async def test_a_retry_runs_only_the_node_that_failed_and_survives_a_crash(topic):
    def flaky(state):
        ran["flaky"] += 1
        return {"notes": [1 / (ran["flaky"] - 1)]}

    async with simulate(runner := running(chain(shout, flaky, ask))) as sim:
        run = await sim.start(runner, topic)
        assert (await result_of(sim, run)).status == Status.FAILED
        await answer_after_a_crash(sim, retry := await run.fork(), "yes")
        assert (await result_of(sim, retry)).value == [topic.upper(), 1.0, "yes"]
    assert list(ran.values()) == [1, 1, 2]


async def test_messages_keep_their_ids_so_a_recorded_removal_still_applies():
    def forget_two(state):
        return {"messages": [RemoveMessage(each.id) for each in state["messages"][:2]]}

    nodes = [
        lambda state: {"messages": ["b", "c"]},
        forget_two,
        lambda state: {"messages": interrupt("Well?")},
    ]
    async with simulate(runner := running(chain(*nodes, state=MessagesState))) as sim:
        await answer_after_a_crash(sim, run := await sim.start(runner, "a"), "d")
        assert (await result_of(sim, run)).value == ["c", "d"]


async def test_a_tool_may_interrupt_and_the_model_is_told_of_wrong_arguments():
    @tool
    def pay(cents: int) -> str:
        """Pays."""
        return f"paid {cents} to {interrupt('To whom?')}"

    async with simulate(runner := running(create_agent(model, [pay]))) as sim:
        await answer_after_a_crash(sim, run := await sim.start(runner, "$5"), "me")
        assert (await result_of(sim, run)).value[-1] == "PAID 5 TO ME"
        assert "valid integer" in (await result_of(sim, await sim.start(runner, "$five"))).value[-2]


@pytest.mark.parametrize("mode", ["per_call", "batched"])
async def test_the_middleware_asks_for_an_approval_in_either_mode(mode):
    @tool
    def pay(cents: int) -> str:
        """Pays."""
        return f"paid {cents}"

    asking = HumanInTheLoopMiddleware({"pay": True}, interrupt_mode=mode)
    async with simulate(runner := running(create_agent(model, [pay], middleware=[asking]))) as sim:
        question = await answer_after_a_crash(
            sim, run := await sim.start(runner, "$5"), {"cents": 7}, approve=True
        )
        assert (question.tool, "PAID 7" in (await result_of(sim, run)).value[-1]) == ("pay", True)


async def test_the_sync_methods_work_in_a_thread():
    graph = durable(chain(shout))

    @agent
    async def runner(ctx, prompt):
        whole = await asyncio.to_thread(graph.invoke, {"topic": "a"})
        return [whole["notes"], *await asyncio.to_thread(list, graph.stream({"topic": "b"}))]

    async with simulate(runner) as sim:
        assert (await result_of(sim, await sim.start(runner))).value == [["A"], {"node0": {"notes": ["B"]}}]


async def test_a_model_that_cannot_be_metered_is_refused_under_a_budget():
    async with simulate(runner := running(chain(shout))) as sim:
        result = await result_of(sim, await sim.start(runner, "a", budget=Budget(max_tokens=1000)))
    assert (result.error.reason, ran["model a"]) == ("UNMETERED", 0)


@tool
def builds_a_graph() -> str:
    """Its graph cannot be found beforehand."""
    return chain(lambda state: {}).invoke({"topic": ""})


@pytest.mark.parametrize(
    ("graph", "name"),
    [
        (chain(shout, interrupt_before=["node0"]), "interrupt_before"),
        (chain(shout, checkpointer=BaseCheckpointSaver()), "BaseCheckpointSaver"),
        (chain(lambda state: task(shout)(state).result()), "@task"),
        (chain(lambda state: FakeListLLM(responses=["a"]).invoke("a")), "FakeListLLM"),
        (chain(lambda state: {"notes": [asyncio.Lock()]}), "a Lock"),
        (chain(lambda state: builds_a_graph.invoke({})), "builds_a_graph"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
async def test_what_cannot_be_replayed_is_refused_by_name(graph, name):
    async with simulate(runner := running(graph)) as sim:
        error = (await result_of(sim, await sim.start(runner))).error
    assert "NotDurable" in error.message and name in error.message


def test_the_functional_api_is_refused():
    with pytest.raises(NotDurable, match="@entrypoint"):
        durable(entrypoint()(shout))


def test_values_come_back_as_they_were_and_data_cannot_pose_as_a_class():
    forged = {"$": f"{__name__}:Joke", "value": {"words": []}}
    value = [Stamp(datetime.now(UTC), Joke(words=("a",))), {1: {b"\xff"}}, Send("node", forged), forged]
    assert values.load(values.dump(value)) == value
    with pytest.raises(NotDurable, match="has not loaded"):
        values.load({"$": "os:system", "value": {}})


async def test_the_example_differs_from_its_plain_form_by_one_line(monkeypatch, tmp_path):
    (plain := tmp_path / "plain.py").write_text(
        EXAMPLE.read_text().replace("\ngraph = durable(graph)\n", "\n")
    )
    asks = Reply(calls=[("temperature", {"city": "Oslo"})])
    with Provider() as provider:
        provider.can_answer_whole = True
        provider.script = lambda request: "Cold." if request.body["messages"][-1]["content"] == "2" else asks
        monkeypatch.setenv("OPENAI_BASE_URL", provider.url)
        monkeypatch.setenv("OPENAI_API_KEY", "sk-loopback")
        for file, is_metered in [(plain, False), (EXAMPLE, True)]:
            async with simulate(weather := runpy.run_path(str(file))["weather"]) as sim:
                result = await result_of(sim, await sim.start(weather, "How is Oslo?"))
            assert (result.final_text, result.usage.input_tokens > 0) == ("Cold.", is_metered), result.error
