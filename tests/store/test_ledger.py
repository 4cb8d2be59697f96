"""The three ways to call a model, under one meter, judged by the provider's ledger."""

import asyncio
import functools
import json
import os
import random
import threading
from contextlib import asynccontextmanager

import pytest
from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, TextPart
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai.usage import RequestUsage

from runtree import Budget, Spec, Status, agent, testing
from runtree.pydantic_ai import Durable
from runtree.worker import Worker
from runtree_service.agents import families
from runtree_service.agents.model.recollection import Recollection
from runtree_service.cli.trees import events_so_far
from tests.support import biller
from tests.support.biller import Plan
from tests.support.models import figures
from tests.support.provider import Provider
from tests.support.waiting import all_events, eventually, of_kind

WAYS = ["markdown", "durable", "client"]
PATHS = {"chat": "/chat/completions", "responses": "/responses", "messages": "/messages"}
APIS = {"chat": "openai-chat", "responses": "openai", "messages": "anthropic"}
MODELS = ["m", "m:online", "grok-4.7"]
# A Markdown agent has its fields in its file, which may not hold the others.
FILED = {"plain": {}, "sampled": {"top_k": 5}, "novel": {"novel": 1}}
FIELDS = [*FILED.values(), {"n_predict": 9000}, {"web_search_options": {}}]
ROOMY, COSTLY = Budget(max_tokens=1_000_000), Budget(max_cost_micros=1_000_000)
each_way = pytest.mark.parametrize("way", WAYS)
pytestmark = pytest.mark.filterwarnings("ignore:Cost .* could not")


@functools.cache
def assistant(url, api, model):
    if api == "messages":
        provider = AnthropicProvider(base_url=url.removesuffix("/v1"), api_key="dummy")
        return Agent(AnthropicModel(model, provider=provider), capabilities=[Durable()])
    kind = OpenAIChatModel if api == "chat" else OpenAIResponsesModel
    return Agent(
        kind(model, provider=OpenAIProvider(base_url=url, api_key="dummy")), capabilities=[Durable()]
    )


@agent
async def durable(ctx, prompt):
    url, api, model, fields = (ctx.params[name] for name in ("url", "api", "model", "fields"))
    settings = {"extra_body": fields, "max_retries": 1, **ctx.params.get("settings", {})}
    return (await assistant(url, api, model).run(prompt, model_settings=settings)).output


@agent
async def client(ctx, prompt):
    url, api, model, fields = (ctx.params[name] for name in ("url", "api", "model", "fields"))
    said = [{"role": "user", "content": prompt}]
    body = {"model": model, "input" if api == "responses" else "messages": said, "stream": True} | fields
    headers = ctx.params.get("headers", {}) | ({"anthropic-version": "1"} if api == "messages" else {})

    async def post():
        response = await ctx.http_client().post(url + PATHS[api], content=json.dumps(body), headers=headers)
        if response.is_error:
            raise ValueError(response.text)

    await ctx.step("post", post)


class Lab:
    """`plans` has what the model does with each request, and then the last again."""

    def __init__(self, runs, provider):
        self.runs, self.provider, self.plans = runs, provider, [Plan()]
        provider.script = lambda request: biller.answer(request, self._next_plan())

    def _next_plan(self):
        return self.plans.pop(0) if len(self.plans) > 1 else self.plans[0]

    def spec(self, way, prompt="Go.", api="chat", model="m", fields=None, seller=None, **params):
        if way == "markdown":
            name = next(name for name, filed in FILED.items() if filed == (fields or {}))
            return name, prompt, {"model": f"{seller or api}:{model}"}
        url = f"{self.provider.url}/{seller}" if seller else self.provider.url
        return (
            way,
            prompt,
            {"params": {"url": url, "api": api, "model": model, "fields": fields or {}} | params},
        )

    async def start(self, way, budget, **options):
        name, prompt, more = self.spec(way, **options)
        return await self.runs.start(name, prompt, budget=budget, **more)

    async def run(self, way, budget, **options):
        return await (await self.start(way, budget, **options)).result()


@pytest.fixture
def open_lab(tmp_path):
    for name, fields in FILED.items():
        (tmp_path / f"{name}.md").write_text(f"---\nrequest_fields: {json.dumps(fields)}\n---\nAnswer.")

    @asynccontextmanager
    async def opened(*agents, **settings):
        with Provider() as provider:
            providers = {name: {"api": api, "base_url": provider.url} for name, api in APIS.items()}
            providers["messages"]["base_url"] = provider.url.removesuffix("/v1")
            providers |= {name: {"base_url": f"{provider.url}/{name}"} for name in ("openrouter", "azure")}
            providers["openai-chat"] = {"base_url": f"{provider.url}/openai-chat"}
            priced = {"input_price": 2, "output_price": 10, "max_output_tokens": 1000}
            models = {f"{p}-{n}": {"id": f"{p}:{m}", **priced} for p in APIS for n, m in enumerate(MODELS)}
            models["routed"] = {"id": "openrouter:a/b", **priced}
            settings |= {"providers": providers, "models": models, "max_model_attempts": 2}
            async with testing.serve(*agents or (durable, client), agents=tmp_path, **settings) as runs:
                yield Lab(runs, provider)
        assistant.cache_clear()

    return opened


@pytest.fixture
async def lab(open_lab):
    async with open_lab() as opened:
        yield opened


def generated_plan(rng):
    ending = rng.choice(["whole"] * 8 + list(biller.ENDINGS))
    sizes = rng.choice([1, 30, 700, 5000]), rng.choice([0, 0, 300, 5000])
    return Plan(*sizes, ending, running=rng.random() < 0.3, hides_cut=rng.random() < 0.3)


def generated_request(rng, way):
    api = rng.choice(list(APIS))
    fields = rng.choice([{}] * 6 + (list(FILED.values()) if way == "markdown" else FIELDS))
    if way == "client":
        own = {"max_output_tokens" if api == "responses" else "max_tokens": 900}
        fields = fields | rng.choice([{}, own, own | ({"n": 3} if api == "chat" else {})])
    prompt = rng.choice(["a", "猫", '"\n']) * rng.choice([1, 50, 600])
    return {"prompt": prompt, "api": api, "model": rng.choice(["m"] * 8 + MODELS), "fields": fields}


@each_way
async def test_whatever_is_asked_and_however_it_ends_the_ledger_never_passes_the_budget(lab, way):
    reached = set()
    for seed in range(int(os.environ.get("LEDGER_SEEDS", 10))):
        rng, lab.provider.requests = random.Random(seed), []
        lab.plans = [generated_plan(rng) for _ in range(20)]
        tokens = rng.choice([600, 3000, 9000])
        budget = rng.choice([Budget(max_tokens=tokens), Budget(max_cost_micros=6 * tokens)])
        root = await lab.runs.start("external", budget=budget)
        for _ in range(5):
            name, prompt, more = lab.spec(way, **generated_request(rng, way))
            await root.spawn([Spec(name, prompt, **more)], mode="poll")
        results = await root.poll()
        usage, (read, written, cost) = (await root.finish()).total_usage, lab.provider.ledger
        counted = usage.input_tokens + usage.output_tokens
        assert read + written <= counted <= (budget.max_tokens or counted), seed
        assert cost <= usage.cost_micros <= (budget.max_cost_micros or usage.cost_micros), seed
        assert usage.estimated or figures(usage) == (read, written, cost), seed
        reached |= {result.stop_reason for result in results} | {usage.estimated}
        reached |= {"UNMETERED" for result in results if "UNMETERED" in repr(result.error)}
    assert reached >= {"finished", "token_budget", "cost_budget", "UNMETERED", True, False}


@each_way
async def test_running_totals_and_reasoning_that_only_the_total_shows_are_counted_once(lab, way):
    lab.plans = [Plan(writes=20, thinks=900, running=True)]
    assert figures((await lab.run(way, ROOMY)).usage) == lab.provider.ledger


@each_way
async def test_what_has_no_bound_is_refused_by_name_unless_the_operator_vouches_for_it(open_lab, way):
    async with open_lab(vouch_for=["novel"]) as lab:
        for model in MODELS[1:]:
            result = await lab.run(way, ROOMY, model=model)
            assert (f"`{model}`" in result.error.message, lab.provider.requests) == (True, [])
        assert (await lab.run(way, ROOMY, fields={"novel": 1})).status == Status.COMPLETED
        assert (await lab.run(way, None, model=MODELS[1])).usage.input_tokens > biller.SEARCH


@each_way
@pytest.mark.parametrize("api", APIS)
async def test_a_reply_that_fills_its_lowered_cap_is_no_success_whatever_it_says(lab, way, api):
    lab.plans = [Plan(writes=5000, hides_cut=True)]
    result = await lab.run(way, Budget(max_tokens=900), api=api)
    assert (result.status, result.stop_reason) == (Status.FAILED, "token_budget")


@each_way
async def test_a_gateway_that_gives_up_costs_the_whole_reservation(lab, way):
    lab.plans = [Plan(ending=524), Plan()]
    usage = (await lab.run(way, ROOMY)).usage
    assert usage.estimated and usage.output_tokens >= 1000


@each_way
async def test_a_router_is_held_to_the_listed_price_and_charged_what_it_says(lab, way):
    lab.plans = [Plan(told={"usage": {"cost": 0.000321}})]
    result = await lab.run(way, COSTLY, seller="openrouter", model="a/b")
    assert lab.provider.requests[0].body["provider"] == {"max_price": {"prompt": 2, "completion": 10}}
    assert result.usage.cost_micros == 321


@each_way
@pytest.mark.parametrize(
    ("seller", "model", "told", "prices"),
    [
        ("azure", "gpt-4.1-mini", {"model": "gpt-4.1-2025-04-14"}, (2, 8)),
        ("openai-chat", "gpt-5", {"service_tier": "default"}, (1.25, 10)),
        ("openai-chat", "gpt-5", {"service_tier": "flex"}, (0.625, 5)),
        ("openai-chat", "gpt-5", {"service_tier": "priority"}, (2.5, 20)),
    ],
)
async def test_a_call_is_priced_by_the_model_and_tier_of_its_reply(lab, way, seller, model, told, prices):
    lab.plans = [Plan(told=told)]
    usage = (await lab.run(way, COSTLY, seller=seller, model=model)).usage
    assert 0 <= usage.cost_micros - usage.input_tokens * prices[0] - usage.output_tokens * prices[1] < 1


async def test_after_one_dearer_reply_the_tree_reserves_at_that_price(lab):
    told = {"model": "gpt-4.1"}
    lab.plans = [Plan(told=told), Plan(writes=50_000, told=told)]
    root = await lab.runs.start("external", budget=Budget(max_cost_micros=10_000))
    for _ in range(2):
        name, prompt, more = lab.spec("client", seller="azure", model="gpt-4.1-nano")
        await root.spawn([Spec(name, prompt, **more)])
    read, written, _ = lab.provider.ledger
    assert 8000 < 2 * read + 8 * written == (await root.finish()).total_usage.cost_micros <= 10_000


async def test_a_deployment_stands_for_a_model_of_null(lab):
    lab.plans = [Plan(told={"model": "gpt-4.1"})]
    for deployment, budget in (("prod", ROOMY), ("gpt-4.1", COSTLY)):
        usage = (await lab.run("client", budget, seller=f"azure/deployments/{deployment}", model=None)).usage
        assert usage.cost_micros == 2 * lab.provider.requests[-1].input_tokens + 8 * 10


async def test_a_dearer_tier_is_refused_only_where_cost_is_limited(lab):
    dearer = {"fields": {"service_tier": "priority"}}
    assert (await lab.run("client", ROOMY, **dearer)).status == Status.COMPLETED
    assert "`service_tier`" in (await lab.run("client", COSTLY, **dearer)).error.message


async def test_a_signed_request_goes_as_it_is_or_not_at_all(lab):
    signed = {"headers": {"authorization": "AWS4-HMAC-SHA256 dummy"}, "fields": {"max_tokens": 900}}
    assert (await lab.run("client", ROOMY, **signed)).status == Status.COMPLETED
    assert (await lab.run("client", Budget(max_tokens=900), **signed)).stop_reason == "token_budget"
    [request] = lab.provider.requests
    assert "stream_options" not in request.body


@pytest.mark.parametrize("tokens", [1_000_000, 6000])
async def test_claude_thinks_under_a_budget_that_has_room_for_it(lab, tokens):
    settings = {"anthropic_thinking": {"type": "enabled", "budget_tokens": 10_000}}
    result = await lab.run("durable", Budget(max_tokens=tokens), api="messages", settings=settings)
    assert result.status == Status.COMPLETED, result.error
    assert (lab.provider.requests[0].body["thinking"]["budget_tokens"] == 10_000) == (tokens > 6000)


async def test_a_request_that_pydantic_ai_refuses_to_send_is_free(lab):
    result = await lab.run("durable", ROOMY, settings={"extra_body": 1, "extra_headers": {"a": "猫"}})
    assert (result.status, lab.provider.requests, figures(result.usage)) == (Status.FAILED, [], (0, 0, 0))


async def test_a_model_without_http_is_capped_and_counted_or_refused_by_name(open_lab):
    def model(messages, info):
        usage = RequestUsage(input_tokens=7, output_tokens=min(info.model_settings["max_tokens"], 500))
        return ModelResponse([TextPart("So.")], usage=usage)

    local = Agent(FunctionModel(model), capabilities=[Durable()])

    @agent
    async def asker(ctx, prompt):
        return (await local.run(prompt, model_settings=ctx.params)).output

    async with open_lab(asker) as lab:
        whole = await lab.runs.run("asker", "Go.", params={"temperature": 0}, budget=ROOMY)
        cut = await lab.runs.run("asker", "Go.", budget=Budget(max_tokens=600))
        refused = await lab.runs.run("asker", "Go.", params={"function_cached_content": "a"}, budget=ROOMY)
    assert (figures(whole.usage), cut.stop_reason) == ((7, 500, 0), "token_budget")
    assert (refused.error.reason, "`cached_content`" in refused.error.message) == ("UNMETERED", True)


@pytest.mark.parametrize("in_worker", [False, True])
async def test_a_models_first_look_up_leaves_the_event_loop_free(open_lab, monkeypatch, in_worker):
    threads, profile_of = set(), families.profile_of
    monkeypatch.setattr(
        families, "profile_of", lambda name: threads.add(threading.current_thread()) or profile_of(name)
    )
    async with open_lab(durable if in_worker else client) as lab:
        worker, done = Worker([client], lab.runs._connection._addresses, 1, "", False), asyncio.Event()
        working = asyncio.create_task(worker.run(done) if in_worker else done.wait())

        async def is_served():
            return "client" in [each.name for each in await lab.runs.list_agents()]

        await eventually(is_served)
        result = await lab.run("client", ROOMY, model="gpt-4.1")
        done.set()
        await working
        await worker.leave()
    assert result.status == Status.COMPLETED
    assert threads and threading.main_thread() not in threads


async def test_a_steps_model_calls_are_in_the_transcript(lab):
    lab.plans = [Plan(ending=429), Plan(writes=3)]
    run = await lab.start("durable", ROOMY)
    refused, answered = of_kind(await all_events(run), "reserved")
    calls = [
        each async for each in Recollection(functools.partial(events_so_far, lab.runs)).calls(run.run_id)
    ]
    assert [(call.sequence, call.reply) for call in calls] == [
        (refused.sequence, None),
        (answered.sequence, {"role": "assistant", "content": "xxx"}),
    ]
    assert "cost nothing" in calls[0].error
    assert (calls[1].messages, calls[1].incomplete) == ([{"role": "user", "content": "Go."}], "")
