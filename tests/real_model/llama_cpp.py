"""A real model behind llama.cpp, on all three protocols. `make test-model` installs both, and runs this."""

import json
import re

import httpx2
import pytest
from anthropic import AsyncAnthropic
from openai import AsyncOpenAI
from pydantic_ai import Agent
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from runtree import Budget, Spec, Status, agent, testing, tool
from runtree.metered.prefixes import CACHING
from runtree.pydantic_ai import Durable
from tests.support.llama import llama_server
from tests.support.models import rebuilt
from tests.support.waiting import all_events, of_kind

PROTOCOLS = ["openai-chat", "openai", "anthropic"]
CAP, BUDGET = 48, 340
FRANCE, ORDER = "What is the capital of France?", "What is the status of order 42?"
STORY = "Write a story of 1,000 words."
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
STATUS = {"type": "object", "properties": {"status": {"enum": ["lost", "shipped"]}}, "required": ["status"]}
AGENTS = {
    "asker": "---\n---\nYou answer in one short sentence.",
    "writer": "---\n---\n",
    "clerk": "---\ntools: order_status\n---\n",
}

pytestmark = pytest.mark.timeout(600)


class Llama:
    """The server, and its own count of the tokens that it has read and written."""

    def __init__(self, url):
        self.url = url
        self._before = (0, 0)

    def base_url(self, protocol):
        return self.url if protocol == "anthropic" else f"{self.url}/v1"

    def counted(self):
        """Since the last time. It leaves out input that came from its cache."""
        metrics = httpx2.get(f"{self.url}/metrics", timeout=60).text
        names = ("prompt_tokens_total", "tokens_predicted_total")
        totals = [int(re.search(rf"^llamacpp:{name} (\d+)", metrics, re.MULTILINE)[1]) for name in names]
        new, self._before = tuple(now - then for now, then in zip(totals, self._before, strict=True)), totals
        return new

    def agrees_with(self, *results):
        usages = [result.total_usage for result in results]
        read = sum(usage.input_tokens - usage.cached_tokens for usage in usages)
        assert (read, sum(usage.output_tokens for usage in usages)) == self.counted()
        assert read and not any(usage.estimated for usage in usages)


@pytest.fixture(scope="module")
def started():
    with llama_server() as url:
        yield Llama(url)


@pytest.fixture
def llama(started):
    started.counted()
    return started


@pytest.fixture(params=PROTOCOLS)
def protocol(request):
    return request.param


@pytest.fixture
def looked_up():
    return []


@pytest.fixture
def order_status(looked_up):
    async def order_status(order_id: int = 0) -> str:
        """Gives the status of an order."""
        looked_up.append(order_id)
        return "shipped"

    return order_status


@pytest.fixture
def serve(llama, protocol, order_status, tmp_path):
    """Runtree is not told the size of the window."""
    for name, text in AGENTS.items():
        (tmp_path / f"{name}.md").write_text(text)
    return lambda *members, **table: testing.serve(
        tool(order_status),
        *members,
        agents=tmp_path,
        model="local",
        providers={"llama": {"api": protocol, "base_url": llama.base_url(protocol)}},
        models={"local": {"id": "llama:smollm2", "max_output_tokens": CAP, **table}},
    )


def spent(result):
    return result.total_usage.input_tokens + result.total_usage.output_tokens


async def test_text_is_streamed_within_its_reservation(serve, llama):
    async with serve() as client:
        run = await client.start("asker", FRANCE)
        events, result = await all_events(run), await run.result()
    assert result.status == Status.COMPLETED and "Paris" in result.final_text
    assert rebuilt(events) == result.final_text
    [requested] = of_kind(events, "model_requested")
    assert result.usage.input_tokens <= requested.model_requested.reserved.input_tokens
    llama.agrees_with(result)


async def test_a_tool_gets_its_arguments_and_the_model_its_result(serve, llama, looked_up):
    async with serve() as client:
        result = await client.run("clerk", ORDER)
    assert looked_up == [42] and "shipped" in result.final_text
    llama.agrees_with(result)


async def test_an_answer_fits_its_schema(serve, llama, protocol):
    # Over Anthropic's protocol this server enforces no schema, and the model may fail even to copy an answer.
    prompt = 'Repeat this exactly: {"city": "Paris"}' if protocol == "anthropic" else FRANCE
    async with serve() as client:
        result = await client.run("asker", prompt, output_schema=CITY)
    if protocol == "anthropic" and result.error:
        assert result.error.reason in ("SCHEMA_MISMATCH", "REPLY_CUT") and result.structured is None
    else:
        assert result.structured == {"city": "Paris"}, result.error
    llama.agrees_with(result)


@pytest.mark.parametrize("protocol", ["openai-chat"])
async def test_a_schema_does_not_stop_a_tool_call(serve, llama, looked_up):
    async with serve() as client:
        result = await client.run("clerk", ORDER, output_schema=STATUS)
    assert (looked_up, result.structured) == ([42], {"status": "shipped"}), result.error
    llama.agrees_with(result)


async def test_a_reply_that_a_tight_budget_cuts_is_no_success(serve, llama):
    async with serve(max_output_tokens=1000) as client:
        result = await client.run("writer", STORY, budget=Budget(max_tokens=BUDGET))
    assert (result.status, result.stop_reason) == (Status.FAILED, "token_budget"), result.error
    assert result.final_text and spent(result) <= BUDGET
    llama.agrees_with(result)


async def test_a_conversation_remembers(serve, llama):
    async with serve() as client:
        first = await client.run("asker", "My dog is called Biscuit.", conversation="pets")
        second = await client.run("asker", "What is my dog called?", conversation="pets")
    assert second.status == Status.COMPLETED and "Biscuit" in second.final_text, second
    llama.agrees_with(first, second)


async def test_a_conversation_that_overflows_the_window_is_summarised(serve, llama):
    long = "The sky is blue and the grass is green. " * 105 + FRANCE  # Two of these do not fit.
    async with serve() as client:
        first = await client.run("asker", long, conversation="long")
        run = await client.start("asker", long, conversation="long")
        events, second = await all_events(run), await run.result()
    assert (first.status, second.status) == (Status.COMPLETED, Status.COMPLETED), (first, second)
    assert of_kind(events, "summarized") and "Paris" in second.final_text
    llama.agrees_with(first, second)


async def test_a_decision_has_the_models_own_probabilities(serve, llama, protocol):
    @agent
    async def judge(ctx, prompt):
        found = (await ctx.decide(prompt, {"happy": "Is the customer happy?"}, samples=5))["happy"]
        return found.source, found.probabilities

    async with serve(judge) as client:
        results = [await client.run("judge", text) for text in ("I love this lamp.", "The lamp is awful.")]
    (source, pleased), (_, annoyed) = (result.value for result in results)
    assert sum(pleased.values()) == pytest.approx(1)
    assert source == ("logprobs" if protocol == "openai-chat" else "samples")
    assert source == "samples" or 1 > pleased["yes"] > annoyed["yes"] > 0
    llama.agrees_with(*results)


def sdk(llama, protocol, **options):
    kind = AsyncAnthropic if protocol == "anthropic" else AsyncOpenAI
    return kind(base_url=llama.base_url(protocol), api_key="none", max_retries=0, **options)


def durable(llama, protocol, cap, tools=()):
    client = sdk(llama, protocol)
    if protocol == "anthropic":
        model = AnthropicModel("smollm2", provider=AnthropicProvider(anthropic_client=client))
    else:
        kind = OpenAIResponsesModel if protocol == "openai" else OpenAIChatModel
        model = kind("smollm2", provider=OpenAIProvider(openai_client=client))
    assistant = Agent(model, tools=tools, model_settings={"max_tokens": cap}, capabilities=[Durable()])

    @agent
    async def own(ctx, prompt):
        return (await assistant.run(prompt)).output

    return own


def on_http_client(llama, protocol, cap, stream=False):
    @agent
    async def own(ctx, prompt):
        client = sdk(llama, protocol, http_client=ctx.http_client())
        messages = [{"role": "user", "content": prompt}]

        async def ask():
            if protocol == "openai":
                create, fields = client.responses.create, {"input": messages, "max_output_tokens": cap}
            else:
                api = client.messages if protocol == "anthropic" else client.chat.completions
                create, fields = api.create, {"messages": messages, "max_tokens": cap}
            reply = await create(model="smollm2", stream=stream, **fields)
            pieces = [piece async for piece in reply] if stream else [reply]
            return json.dumps([piece.to_dict(mode="json", warnings=False) for piece in pieces])

        return await ctx.step("ask", ask)

    return own


async def test_a_durable_agent_calls_its_tool(serve, llama, protocol, order_status, looked_up):
    async with serve(durable(llama, protocol, CAP, [order_status])) as client:
        result = await client.run("own", ORDER, budget=Budget(max_tokens=10_000))
    assert looked_up == [42] and "shipped" in result.final_text, result.error
    llama.agrees_with(result)


@pytest.mark.parametrize("stream", [False, True])
async def test_the_http_client_counts_as_the_server_does(serve, llama, protocol, stream):
    async with serve(on_http_client(llama, protocol, CAP, stream)) as client:
        result = await client.run("own", FRANCE, budget=Budget(max_tokens=10_000))
    assert "Paris" in result.final_text, result.error
    llama.agrees_with(result)


@pytest.mark.parametrize("path", [durable, on_http_client])
async def test_a_tight_budget_holds_for_code_too(serve, llama, protocol, path):
    async with serve(path(llama, protocol, 1000)) as client:
        result = await client.run("own", STORY, budget=Budget(max_tokens=BUDGET))
    assert (result.status, result.stop_reason) == (Status.FAILED, "token_budget"), result.error
    assert spent(result) <= BUDGET
    llama.agrees_with(result)


async def test_a_sibling_waits_while_the_first_is_read_and_then_finds_it_cached(llama, tmp_path, monkeypatch):
    # This model reads slowly, and its window is small.
    monkeypatch.setattr("runtree.metered.warming.WAIT_SECONDS", 200)
    monkeypatch.setitem(CACHING, "least", [{"model": "", "bytes": 1000}])
    (tmp_path / "clerk.md").write_text("---\n---\n" + "You answer in one short sentence. " * 40)
    providers = {"llama": {"base_url": llama.base_url("openai-chat"), "prompt_caching": True}}
    models = {"local": {"id": "llama:smollm2", "max_output_tokens": 16}}
    async with testing.serve(agents=tmp_path, model="local", providers=providers, models=models) as client:
        root = await client.start("external")
        await root.spawn([Spec("clerk", prompt) for prompt in (FRANCE, ORDER)], mode="poll")
        results = await root.poll()
        await root.finish()
        events = await all_events(root)
    asked, followed = (event.time.ToMicroseconds() for event in of_kind(events, "model_requested"))
    answered = of_kind(events, "output_delta")[0].time.ToMicroseconds()
    assert followed > (asked + answered) / 2
    first, second = sorted((result.usage for result in results), key=lambda usage: usage.cached_tokens)
    assert first.cached_tokens < 20 and second.cached_tokens > 0.9 * second.input_tokens
    llama.agrees_with(*results)
