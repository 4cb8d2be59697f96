"""What a node does besides returning: `ctx`, failures and embeddings. And what a saver would have kept."""

import asyncio
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from langchain_core.embeddings import Embeddings
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import OpenAIEmbeddings
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, RetryPolicy, interrupt

from runtree import Budget, Status, adapters, agent
from runtree.langgraph import durable
from runtree.testing import crash_everywhere, simulate
from tests.adapters.test_langgraph import (
    Notes,
    answer_after_a_crash,
    ask,
    chain,
    forget,  # noqa: F401
    next_question,
    ran,
    result_of,
    running,
    shout,
)

THREAD = {"configurable": {"thread_id": "1"}}
ctx = adapters.current


async def text_of(run):
    return "".join([event.output_delta.text async for event in run.events()])


def reporting(state):
    ran["reporting"] += 1
    ctx().update_state(node=ctx().uuid().hex)
    ctx().emit("node ")
    ctx().report_usage(input_tokens=5)
    return {"notes": [ctx().state["node"]]}


async def test_a_skipped_node_keeps_its_state_and_shifts_no_later_report_or_draw():
    graph = durable(chain(reporting))

    @agent
    async def runner(ctx, prompt):
        [note] = (await graph.ainvoke({"topic": ""}))["notes"]
        await ctx.ask(token := ctx.uuid().hex)
        ctx.emit("agent")
        ctx.update_state(agent=token)
        return note

    async with simulate(runner) as sim:
        question = await answer_after_a_crash(sim, run := await sim.start(runner), "yes")
        result = await result_of(sim, run)
        assert result.state == {"node": result.value, "agent": question.text}
        assert (await text_of(run), result.usage.input_tokens, ran["reporting"]) == ("node agent", 5, 1)


async def test_a_retry_has_the_state_of_the_nodes_that_it_skips():
    def flaky(state):
        ran["flaky"] += 1
        return {"notes": [ctx().state["node"], 1 / (ran["flaky"] - 1)]}

    async with simulate(runner := running(chain(reporting, flaky))) as sim:
        first = await result_of(sim, run := await sim.start(runner))
        result = await result_of(sim, await run.fork())
    assert (result.state, result.value) == (first.state, [first.state["node"]] * 2 + [1.0])


async def test_of_parallel_nodes_that_set_one_key_the_later_still_wins_on_replay():
    async def late(state):
        await asyncio.sleep(0.05)
        ctx().update_state(last="late")

    async def early(state):
        ctx().update_state(last="early")
        await ctx().step("wait", asyncio.sleep, 0.1)

    def read(state):
        return {"notes": [interrupt(ctx().state["last"]), ctx().state["last"]]}

    builder = (
        StateGraph(Notes).add_node(late).add_node(early).add_node(read).add_edge(["late", "early"], "read")
    )
    async with simulate(
        runner := running(builder.add_edge(START, "late").add_edge(START, "early").compile())
    ) as sim:
        question = await answer_after_a_crash(sim, run := await sim.start(runner), "yes")
        assert (await result_of(sim, run)).value == ["yes", question.text]


@agent
async def child(ctx, prompt):
    ran["child"] += 1
    return "born"


async def test_what_a_node_does_through_ctx_is_done_once_through_interrupts_and_crashes():
    async def node(state, runtime):
        token = f"{ctx().uuid()} {ctx().now()}"
        ctx().emit("once")
        await ctx().step("charge", lambda: ran.update(["charge", token]))
        born = (await ctx().spawn(child)).value
        return {"notes": [born, interrupt("Well?"), interrupt("Well?"), token]}

    async with simulate(runner := running(chain(node, ask)), child) as sim:
        run = await sim.start(runner)
        for answer in "abc":
            await answer_after_a_crash(sim, run, answer)
        born, a, b, token, c = (await result_of(sim, run)).value
        assert ([born, a, b, c], await text_of(run)) == (["born", "a", "b", "c"], "once")
    assert ran == {"charge": 1, token: 1, "child": 1}


@pytest.mark.slow
async def test_nodes_that_use_ctx_end_alike_wherever_they_crash():
    async def node(state):
        ctx().update_state({f"after {len(state['notes'])}": "x" * 10_000})
        return {"notes": [(await ctx().spawn(child)).value]}

    result = await crash_everywhere(running(chain(chain(node), node)), "", child)
    assert (result.value, sorted(result.state)) == (["born", "born"], ["after 0", "after 1"])


async def test_what_a_retry_would_lose_is_refused_in_a_node():
    calls = {
        "ctx.send": lambda: ctx().send(ctx().run_id),
        "ctx.receive": lambda: ctx().receive(),
        "ctx.poll": lambda: ctx().poll(),
        "a poll spawn": lambda: ctx().spawn(child, mode="poll"),
        "a detach spawn": lambda: ctx().spawn(child, mode="detach"),
    }

    async def node(state):
        await calls[state["topic"]]()

    async with simulate(runner := running(chain(node)), child) as sim:
        for name in calls:
            assert f"cannot use {name}" in (await result_of(sim, await sim.start(runner, name))).error.message


async def test_a_store_in_memory_may_be_read_but_not_changed():
    (store := InMemoryStore()).put(("facts",), "a", {"text": "seeded"})

    async def node(state):
        assert (await store.aget(("facts",), "a")).value == {"text": "seeded"}
        await store.aput(("facts",), "b", {})

    async with simulate(runner := running(chain(node))) as sim:
        assert (
            "this change to an InMemoryStore" in (await result_of(sim, await sim.start(runner))).error.message
        )
    assert store.get(("facts",), "b") is None


def failing(times, **policy):
    def node(state, runtime):
        ran["attempt"] += 1
        if ran["attempt"] <= times:
            error = ConnectionError("down")
            error.socket = object()  # The policy reads it, and no record can hold it.
            raise error
        return {"notes": [runtime.execution_info.node_attempt]}

    policy = RetryPolicy(retry_on=lambda error: hasattr(error, "socket"), **policy)
    builder = StateGraph(Notes).add_node(node, retry_policy=policy).add_node(ask)
    return running(builder.add_edge(START, "node").add_edge("node", "ask").compile())


async def test_a_retry_policy_makes_no_attempt_again_after_a_crash():
    async with simulate(runner := failing(2, initial_interval=60)) as sim:
        run = await sim.start(runner)
        await sim.advance(100)
        await sim.crash()
        await sim.advance()
        assert ran["attempt"] == 2
        await sim.advance(100)
        await answer_after_a_crash(sim, run, "yes")
        assert ((await result_of(sim, run)).value, ran["attempt"]) == ([3, "yes"], 3)


async def test_a_retry_policy_gives_up_and_a_retry_of_the_tree_has_its_attempts_anew():
    async with simulate(runner := failing(3, max_attempts=2)) as sim:
        run = await sim.start(runner)
        await sim.advance(10)
        assert ((await run.result()).error.message, ran["attempt"]) == ("ConnectionError: down", 2)
        retry = await run.fork()
        await sim.advance(10)
        await sim.answer((await next_question(sim, retry)).question_id, "yes")
        assert (await result_of(sim, retry)).value == [2, "yes"]


async def test_a_node_whose_error_the_agent_has_caught_does_not_run_again():
    def down(state):
        ran["down"] += 1
        ctx().update_state(tried=True)
        raise ConnectionError("down")

    graph = durable(chain(down))

    @agent
    async def runner(ctx, prompt):
        try:
            await graph.ainvoke({"topic": ""})
        except ConnectionError as error:
            return [str(error), await ctx.ask("Well?"), ctx.state]

    async with simulate(runner) as sim:
        await answer_after_a_crash(sim, run := await sim.start(runner), "yes")
        assert ((await result_of(sim, run)).value, ran["down"]) == (["down", "yes", {"tried": True}], 1)


def echo(state):
    return {"messages": [("ai", "ok")]}


async def test_a_thread_that_the_saver_would_remember_is_refused_but_not_to_its_own_retry():
    def flaky(state):
        ran["flaky"] += 1
        return {"notes": [1 / (ran["flaky"] - 1)]}

    async with simulate(runner := running(chain(flaky, checkpointer=InMemorySaver()), THREAD)) as sim:
        assert (await result_of(sim, first := await sim.start(runner))).status == Status.FAILED
        assert "'1' has been used before" in (await result_of(sim, await sim.start(runner))).error.message
        assert (await result_of(sim, await first.fork())).value == [1.0]


async def test_a_thread_that_was_used_outside_a_run_is_refused():
    (graph := chain(echo, state=MessagesState, checkpointer=InMemorySaver())).invoke({"messages": []}, THREAD)
    async with simulate(runner := running(graph, THREAD)) as sim:
        assert "used before" in (await result_of(sim, await sim.start(runner))).error.message


async def test_a_conversation_stands_in_for_a_thread_unless_other_keys_would_be_lost():
    class Summarised(MessagesState):
        summary: str

    async def second_turn(state):
        async with simulate(
            runner := running(chain(echo, state=state, checkpointer=InMemorySaver()), THREAD)
        ) as sim:
            assert (await sim.run(runner, "a", conversation="c")).value == ["a", "ok"]
            return await sim.run(runner, "b", conversation="c")

    assert (await second_turn(MessagesState)).value == ["a", "ok", "b", "ok"]
    assert "not summary" in (await second_turn(Summarised)).error.message


async def test_what_needs_checkpoints_is_refused_by_name():
    plain, saved = durable(chain(shout)), durable(chain(shout, checkpointer=InMemorySaver()))
    remembering = durable(chain(chain(shout, checkpointer=True)))

    async def twice():
        for _ in range(2):
            await saved.ainvoke({"topic": "a"}, THREAD)

    calls = {
        "a second call": twice,
        "get_state": lambda: saved.aget_state(THREAD),
        "update_state": lambda: saved.aupdate_state(THREAD, {}),
        "None": lambda: plain.ainvoke(None),
        "Command": lambda: plain.ainvoke(Command(resume="yes")),
        "interrupt_after": lambda: plain.ainvoke({"topic": "a"}, interrupt_after=["node0"]),
        "checkpointer=True": lambda: remembering.ainvoke({"topic": "a"}),
    }

    @agent
    async def runner(ctx, prompt):
        await calls[prompt]()

    async with simulate(runner) as sim:
        for name in calls:
            message = (await result_of(sim, await sim.start(runner, name))).error.message
            assert message.startswith("NotDurable") and name in message


class _Embedder(BaseHTTPRequestHandler):
    def do_POST(self):
        texts = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["input"]
        ran.update(texts)
        data = [{"index": n, "embedding": [len(text), 1.0]} for n, text in enumerate(texts)]
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        usage = {"prompt_tokens": len(texts), "total_tokens": len(texts)}
        self.wfile.write(json.dumps({"data": data, "usage": usage}).encode())


@pytest.fixture
def openai_embeddings():
    with HTTPServer(("127.0.0.1", 0), _Embedder) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        yield OpenAIEmbeddings(base_url=url, api_key="dummy", check_embedding_ctx_length=False, chunk_size=1)
        server.shutdown()


async def test_embeddings_are_recorded_and_held_to_the_budget(openai_embeddings):
    def search(state):
        store = InMemoryVectorStore.from_texts(["a", "bbbbb"], openai_embeddings)
        return {"notes": [store.similarity_search(state["topic"], 1)[0].page_content, interrupt("Well?")]}

    async with simulate(runner := running(chain(search))) as sim:
        run = await sim.start(runner, "cccc", budget=Budget(max_tokens=5000))
        await answer_after_a_crash(sim, run, "yes")
        result = await result_of(sim, run)
        assert (result.value, result.usage.input_tokens) == (["bbbbb", "yes"], 3)
        assert ran == {"a": 1, "bbbbb": 1, "cccc": 1}
        result = await result_of(
            sim, await sim.start(runner, long := "d" * 50_000, budget=Budget(max_tokens=5000))
        )
        assert (result.stop_reason, ran[long]) == ("token_budget", 0)


async def test_embeddings_that_cannot_be_metered_are_recorded_and_refused_under_a_budget():
    async def node(state):
        return {"notes": [await Local().aembed_query("a"), interrupt("Well?")]}

    runner = running(chain(node))

    class Local(Embeddings):
        def embed_documents(self, texts):
            ran.update(texts)
            return [[0.5] for _ in texts]

        def embed_query(self, text):
            return self.embed_documents([text])[0]

    async with simulate(runner) as sim:
        await answer_after_a_crash(sim, run := await sim.start(runner), "yes")
        assert (await result_of(sim, run)).value == [[0.5], "yes"]
        result = await result_of(sim, await sim.start(runner, budget=Budget(max_tokens=1000)))
    assert (result.error.reason, ran) == ("UNMETERED", {"a": 1})
