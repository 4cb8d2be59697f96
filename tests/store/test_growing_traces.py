"""Spans of steps and tool calls, as a collector gets them from an embedded engine."""

import asyncio
import tomllib

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider

import runtree
from runtree import adapters, agent, step, tool
from tests.support.collector import Collector
from tests.support.in_process import rests
from tests.support.provider import Provider, Reply
from tests.support.waiting import all_events, eventually, of_kind

TRACER = TracerProvider().get_tracer("app")


@pytest.fixture
def collector(monkeypatch):
    with Collector() as running:
        for name, value in running.env.items():
            monkeypatch.setenv(name, value)
        yield running


def own_span():
    """Its trace and its parent."""
    with TRACER.start_as_current_span("query") as span:
        return [f"{span.context.trace_id:032x}", f"{span.parent.span_id:016x}"]


async def test_finished_steps_are_sent_while_the_run_waits_and_none_again_after_a_move(collector, sqlite):
    tries = []

    @step(attempts=2, depends_on=[])
    async def flaky():
        tries.append(own_span())
        raise ValueError("for your eyes only")

    @agent
    async def order(ctx, prompt):
        inside = await ctx.step("look up", own_span)
        await asyncio.gather(ctx.step("charge", flaky), return_exceptions=True)
        await ctx.receive()
        return [inside, await ctx.step("look up", own_span)]

    async with runtree.embed(order, db=sqlite, rest_after_seconds=0.05) as client:
        run = await client.start("order")
        first, charge = await collector.trace(run.run_id, 2)
        await rests(sqlite, run)
    async with runtree.embed(order, db=sqlite) as client:
        await client.handle(run.run_id).send("go")
        result = await client.handle(run.run_id).result()
    _, _, last, root = collector.spans
    assert [span.name for span in collector.spans] == [
        "step look up",
        "step charge",
        "step look up",
        "invoke_agent order",
    ]
    assert result.structured == [[root.trace, first.id], [root.trace, last.id]]
    assert tries == [[root.trace, charge.id]] * 2
    assert {first.parent, charge.parent, last.parent} == {root.id} and first.id != last.id
    assert root.start <= first.start < first.end <= charge.end and (first.failed, charge.failed) == (
        False,
        True,
    )
    assert b"for your eyes only" not in b"".join(collector.bodies)


async def test_a_cancelled_step_has_one_span_and_a_retry_none_for_what_it_reuses(collector, sqlite):
    waits = [3600, 0]

    @agent
    async def order(ctx, prompt):
        await ctx.step("quick", str)
        await ctx.step("slow", lambda: asyncio.sleep(waits.pop(0)))

    async with runtree.embed(order, db=sqlite) as client:
        run = await client.start("order")
        await eventually(lambda: len(waits) == 1 and collector.spans)
        await run.cancel()
        await run.result()
        retry = await run.fork()
        await retry.result()
    assert [span.name for span in collector.of(run.run_id)] == [
        "step quick",
        "step slow",
        "invoke_agent order",
    ]
    assert [span.name for span in collector.of(retry.run_id)] == ["step slow", "invoke_agent order"]


async def test_a_tool_runs_in_its_span_and_a_steps_model_call_nests_under_the_step(
    collector, sqlite, tmp_path
):
    inside, replies = [], iter([Reply(calls=[("lookup", {})]), Reply("Found."), Reply("Hello.")])

    @tool
    def lookup() -> str:
        inside.append(own_span())
        return "it"

    @agent
    async def direct(ctx, url):
        body = {"model": "fake", "max_tokens": 50, "messages": [{"role": "user", "content": "Hi"}]}

        async def ask():
            return (await ctx.http_client().post(f"{url}/chat/completions", json=body)).status_code

        return await ctx.step("ask", ask)

    (tmp_path / "finder.md").write_text("---\ntools: lookup\n---\nFind it.")
    with Provider(lambda request: next(replies)) as provider:
        settings = tomllib.loads(provider.config)
        async with runtree.embed(lookup, direct, db=sqlite, agents=tmp_path, **settings) as client:
            await client.run("finder", "Where?")
            asked = await client.run("direct", settings["providers"]["loopback"]["base_url"])
    [call] = [span for span in collector.spans if span.name == "execute_tool lookup"]
    assert inside == [[call.trace, call.id]]
    chat, ask, _ = collector.of(asked.run_id)
    assert (chat.name, chat.parent, ask.name) == ("chat fake", ask.id, "step ask")
    assert chat.attributes["gen_ai.usage.output_tokens"] == asked.usage.output_tokens > 0


async def test_an_adapters_tool_call_is_a_tools_span(collector, sqlite):
    @agent
    async def framework(ctx, prompt):
        return await adapters.tool_call("lookup", {}, own_span, call_id="call_1")

    async with runtree.embed(framework, db=sqlite) as client:
        result = await client.run("framework")
    call, _ = collector.spans
    assert (call.name, call.attributes["gen_ai.tool.call.id"]) == ("execute_tool lookup", "call_1")
    assert result.structured == [call.trace, call.id]


async def test_with_traces_off_a_step_has_no_span_but_is_timed(sqlite):
    @agent
    async def order(ctx, prompt):
        return await ctx.step("look", lambda: trace.get_current_span().get_span_context().is_valid)

    async with runtree.embed(order, db=sqlite) as client:
        run = await client.start("order")
        [finished] = of_kind(await all_events(run), "step_finished")
        assert ((await run.result()).structured, finished.step_finished.HasField("elapsed")) == (False, True)
