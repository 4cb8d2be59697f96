"""`runtree.adapters` by itself, and what only `Durable()` has to get right."""

import asyncio
import json
import threading
from functools import partial

import pytest
from openai import AsyncOpenAI, OpenAI
from pydantic_ai import Agent, BinaryContent, DeferredToolResults, ModelResponse, TextPart, Tool, ToolCallPart
from pydantic_ai.capabilities import HandleDeferredToolCalls
from pydantic_ai.messages import ModelMessagesTypeAdapter
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from runtree import Budget, Status, adapters, agent, step
from runtree.pydantic_ai import Durable
from runtree.testing import crash_everywhere, simulate
from runtree_service.agents.model.recollection import Recollection
from runtree_service.cli.trees import events_so_far
from tests.adapters.stage import HERE, open_stage
from tests.support.models import rebuilt
from tests.support.provider import Provider, Reply
from tests.support.waiting import all_events, eventually

ROOMY = Budget(max_tokens=1_000_000)


@pytest.fixture
def provider():
    with Provider() as started:
        yield started


async def calls_of(sim, run):
    return [call async for call in Recollection(partial(events_so_far, sim)).calls(run.run_id)]


async def chat(client, text):
    async def send():
        async with adapters.Meter(client, "fake"):
            messages, pieces = [{"role": "user", "content": text}], []
            async for chunk in await client.chat.completions.create(
                model="fake", messages=messages, stream=True
            ):
                pieces.append((chunk.choices and chunk.choices[0].delta.content) or "")
                adapters.write(pieces[-1])
        return "".join(pieces)

    return await adapters.model_call("chat", send)


def echoing(**options):
    """An agent that answers with all the prompts that it is sent."""

    def respond(messages, info):
        parts = (part for message in messages for part in message.parts)
        said = [part.content for part in parts if part.part_kind in ("user-prompt", "system-prompt")]
        return ModelResponse([TextPart(" ".join(said))])

    return Agent(
        FunctionModel(respond), capabilities=[Durable(remember=options.pop("remember", True))], **options
    )


async def turns(code, *prompts):
    async with simulate(code) as sim:
        return [(await sim.run(code, prompt, conversation="c")).value for prompt in prompts]


@pytest.mark.slow
async def test_sync_nodes_in_threads_keep_their_own_records_through_any_crash():
    def node(name):
        with adapters.section("a node", {"name": name}):
            first = adapters.from_thread(partial(adapters.tool_call, "echo", {}, lambda: name))
            return first + adapters.from_thread(partial(adapters.step, "mark", lambda: "!"))

    @agent
    async def graph(ctx, prompt):
        return await asyncio.gather(*(adapters.in_thread(partial(node, name)) for name in "ab"))

    assert (await crash_everywhere(graph)).structured == ["a!", "b!"]
    assert adapters.current() is None


async def test_a_thread_makes_no_call_once_its_run_is_cancelled():
    cancelled, seen = threading.Event(), []

    def node():
        seen.append("began")
        cancelled.wait(30)
        try:
            adapters.from_thread(partial(adapters.tool_call, "refund", {}, lambda: seen.append("refunded")))
        except asyncio.CancelledError:
            seen.append("stopped")

    @agent
    async def graph(ctx, prompt):
        try:
            with adapters.section("a node", {}):
                await adapters.in_thread(node)
        finally:
            cancelled.set()
            await ctx.step("linger", eventually, lambda: seen[1:] != [], 5)

    async with simulate(graph) as sim:
        run = await sim.start(graph)
        await eventually(lambda: seen)
        await run.cancel()
        await eventually(lambda: seen[1:])
    assert seen == ["began", "stopped"]


async def test_a_tool_has_the_policy_of_its_function_and_an_interrupt_is_a_question():
    tries = []

    @step(attempts=2)
    def shaky():
        tries.append(1)
        return 1 / (len(tries) - 1)

    @agent
    async def graph(ctx, prompt):
        return [
            await adapters.tool_call("shaky", {}, shaky, function=shaky),
            await adapters.interrupt({"n": 1}),
        ]

    async with simulate(graph) as sim:
        run = await sim.start(graph)
        await sim.advance(5)
        question = await anext(sim.list_questions())
        await sim.answer(question.question_id, "go")
        assert (question.text, (await run.result()).structured) == ('{"n": 1}', [1.0, "go"])


async def test_a_meter_takes_back_a_broken_reply_and_ends_a_cut_one(provider):
    @agent
    async def asker(ctx, prompt):
        async with AsyncOpenAI(base_url=provider.url, api_key="dummy") as client:
            return await chat(client, prompt)

    replies = iter([Reply("Half a", then="cut"), "Whole.", "x" * 9000])
    provider.script = lambda request: next(replies)
    async with simulate(asker) as sim:
        events = await all_events(run := await sim.start(asker, "Go.", budget=ROOMY))
        assert ((await run.result()).final_text, rebuilt(events)) == ("Whole.", "Whole.")
        assert (await sim.run(asker, "Go.", budget=Budget(max_tokens=1500))).stop_reason == "token_budget"


async def test_a_client_that_the_meter_cannot_see_is_refused_only_under_a_budget(provider):
    sent = []

    async def send():
        async with adapters.Meter(OpenAI(base_url=provider.url, api_key="dummy"), "fake"):
            sent.append(1)

    @agent
    async def asker(ctx, prompt):
        await adapters.model_call("chat", send)

    async with simulate(asker) as sim:
        assert ((await sim.run(asker, budget=ROOMY)).error.reason, sent) == ("UNMETERED", [])
        result = await sim.run(asker)
    assert (result.status, result.usage.cost_incomplete, sent) == (Status.COMPLETED, True, [1])


async def test_a_request_is_recorded_without_a_files_bytes_or_a_key(provider, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", token := "tok-5f0c1d7e9a2b4c")
    model = OpenAIChatModel("fake", provider=OpenAIProvider(base_url=provider.url, api_key="dummy"))
    looker = Agent(model, instructions=f"Use {token}.", capabilities=[Durable()])

    @agent
    async def asker(ctx, prompt):
        await looker.run(["Look.", BinaryContent(b"\x89PNG" + b"pixels" * 50, media_type="image/png")])

    async with simulate(asker) as sim:
        run = await sim.start(asker)
        stored = b"".join(event.SerializeToString() for event in await all_events(run))
        [call] = await calls_of(sim, run)
    assert (call.instructions, call.messages[0]["content"]) == ("Use ***.", "Look.\n[image_url]")
    assert (token.encode() in stored, b"base64" in stored) == (False, False)


async def test_a_run_that_is_replayed_between_calls_stores_each_message_once(provider):
    @agent
    async def talker(ctx, prompt):
        messages = []
        for number in range(4):
            messages.append({"role": "user", "content": f"message {number} {'x' * 70_000 * (number == 1)}"})
            body = {"model": "fake", "messages": messages, "stream": True}

            async def post(body):
                await ctx.http_client().post(f"{provider.url}/chat/completions", json=body)

            await ctx.step("post", post, body)
            await ctx.sleep(1)

    async with simulate(talker) as sim:
        await (run := await sim.start(talker)).result()
        stored = "".join(event.reserved.request.parts for event in await events_so_far(sim, run.run_id))
        calls = await calls_of(sim, run)
    assert [stored.count(f"message {number}") for number in range(4)] == [1] * 4
    assert [(len(call.messages), call.reply["content"]) for call in calls] == [
        (n + 1, "Hello.") for n in range(4)
    ]


async def test_a_history_that_the_program_carries_is_not_doubled_and_can_be_cleared():
    echo = echoing()

    @agent
    async def by_hand(ctx, prompt):
        history = ModelMessagesTypeAdapter.validate_python(ctx.state.get("history", []))
        result = await echo.run(prompt, message_history=[] if prompt == "anew" else history)
        ctx.update_state(history=json.loads(result.all_messages_json()))
        return result.output

    assert await turns(by_hand, "a", "b", "anew", "c") == ["a", "a b", "anew", "anew c"]


async def test_each_agent_remembers_all_its_own_runs_under_its_own_system_prompt():
    router, writer, forgetful = (
        echoing(system_prompt="R"),
        echoing(system_prompt="W"),
        echoing(remember=False),
    )

    @agent
    async def desk(ctx, prompt):
        runs = [router.run(prompt), writer.run(f"{prompt}1"), writer.run(f"{prompt}2"), forgetful.run(prompt)]
        return [result.output for result in await asyncio.gather(*runs)]

    assert await turns(desk, "a", "b") == [
        ["R a", "W a1", "W a2", "a"],
        ["R a b", "W a1 a2 b1", "W a1 a2 b2", "b"],
    ]


async def test_memory_outlasts_continuing_as_new_and_is_a_named_childs_too():
    echo = echoing()

    @agent
    async def child(ctx, prompt):
        return (await echo.run(prompt)).output

    @agent
    async def parent(ctx, prompt):
        own = (await echo.run(prompt)).output
        if prompt == "a":
            await ctx.continue_as_new("b")
        return [own, (await ctx.spawn(child, prompt.upper(), conversation="kid")).final_text]

    async with simulate(parent, child) as sim:
        answers = [(await sim.run(parent, prompt, conversation="c")).value for prompt in "ac"]
    assert answers == [["a b", "B"], ["a b c", "B C"]]


async def test_a_large_memory_is_stored_outside_the_events():
    echo = echoing()

    @agent
    async def talker(ctx, prompt):
        return len((await echo.run(prompt * 40_000)).output)

    model = {"id": "openai:function:respond:", "context_window": 10**6, "input_price": 1, "output_price": 1}
    async with simulate(talker, models={"roomy": model}) as sim:
        runs = [await sim.start(talker, prompt, conversation="c") for prompt in "abc"]
        assert [(await run.result()).value for run in runs] == [40_000, 80_001, 120_002]
        assert max(event.admitted.ByteSize() for event in await all_events(runs[-1])) < 64 * 1024


async def test_an_approval_that_the_program_handles_is_no_question():
    def respond(messages, info):
        return ModelResponse(
            [TextPart(messages[-1].parts[0].content) if messages[1:] else ToolCallPart("pay")]
        )

    def deny(ctx, requests):
        return DeferredToolResults(approvals={call.tool_call_id: False for call in requests.approvals})

    pay = Tool(lambda: "paid", name="pay", requires_approval=True)
    payer = Agent(
        FunctionModel(respond), tools=[pay], capabilities=[Durable(), HandleDeferredToolCalls(deny)]
    )

    @agent
    async def shop(ctx, prompt):
        return (await payer.run("Pay.")).output

    async with simulate(shop) as sim:
        events = await all_events(run := await sim.start(shop))
        assert (await run.result()).final_text == "The tool call was denied."
        assert [call.messages[-1]["role"] for call in await calls_of(sim, run)] == ["user", "tool"]
    assert not any(event.HasField("question_asked") for event in events)


async def test_an_approval_shows_the_tools_defaults():
    schema = {
        "type": "object",
        "properties": {"order": {}, "cents": {"default": 500}, "note": {"default": ""}},
    }

    @agent
    async def shop(ctx, prompt):
        said = await adapters.approve("refund", {"order": "x", "note": "late"}, schema)
        return [said.approved, said.edited]

    async with simulate(shop) as sim:
        run = await sim.start(shop)
        await sim.advance(1)
        question = await anext(sim.list_questions())
        shown = json.loads(question.arguments_payload.json)
        await sim.answer(question.question_id, shown, approve=True)
        assert (await run.result()).structured == [True, False]
    assert shown == {"order": "x", "note": "late", "cents": 500}


async def test_a_secret_is_masked_in_the_record_of_a_request(provider):
    @agent
    async def asker(ctx, prompt):
        key = (await ctx.secret("shop")).get_secret_value()
        async with AsyncOpenAI(base_url=provider.url, api_key="dummy") as client:
            return await chat(client, f"Use {key}.")

    async with simulate(asker) as sim:
        await sim.put_secret("shop", 'quiet "words" 4711')
        run = await sim.start(asker)
        stored = b"".join(event.SerializeToString() for event in await all_events(run))
        [call] = await calls_of(sim, run)
    assert "4711" in json.dumps(provider.requests[0].body)
    assert (call.messages[0]["content"], b"words" in stored) == ("Use ***.", False)


@pytest.mark.slow
async def test_a_refusal_for_length_shrinks_the_window_for_good():
    """The settings give this model no window, and it has a small one."""
    async with open_stage(HERE / "agents/with_pydantic_ai.py") as stage:
        ends = [await stage.run(f"{n}{'w' * 900}", model="llama", conversation="c") for n in range(12)]
    assert [result.status for result in ends].count(Status.FAILED) == 1
