"""pydantic-ai agents with Durable(), on both Python hosts, judged by the provider's ledger."""

import asyncio
import itertools
import threading
from collections import Counter
from pathlib import Path

import pytest
from pydantic_ai import Agent

from runtree import Budget, Status, agent
from runtree.pydantic_ai import Durable
from runtree.testing import serve
from tests.support.models import call, figures, in_turn, last_result, rebuilt
from tests.support.provider import Provider, Reply
from tests.support.waiting import all_events, events_until, eventually, of_kind

pytestmark = [pytest.mark.python_only, pytest.mark.slow]

AGENTS = Path(__file__).parents[1] / "pydantic_agents"
KEY = "sk-durable-5f0c1d7e"
ROOMY = Budget(max_tokens=1_000_000)
AT_ONCE = {"retry-after-ms": "1"}
GREEDY = {"tokens": Budget(max_tokens=30_000), "cost": Budget(max_cost_micros=250_000)}


@pytest.fixture(scope="module")
def loopback():
    with Provider() as provider:
        yield provider


@pytest.fixture(scope="module")
def host(new_host, loopback):
    with new_host(agents=AGENTS, config=loopback.config, max_children=32) as running:
        yield running


@pytest.fixture
def provider(loopback):
    loopback.script, loopback.requests = lambda request: "Hello.", []
    return loopback


@pytest.fixture
async def start(host, provider, effects):
    async with host.client() as client:

        async def started(prompt="Go.", agent="asker", budget=ROOMY, **params):
            params |= {"url": provider.url, **effects.params}
            return await client.start(agent, prompt, params=params, budget=budget)

        yield started


@pytest.fixture
def ask(start):
    async def asked(*args, **options):
        return await (await start(*args, **options)).result()

    return asked


def looking_up(*words, **more):
    return Reply(calls=[("look_up", {"word": word, **more}) for word in words])


def greedily(request):
    return Reply("x" * 2000, calls=[("more", {})])


def spent(provider, name):
    """In the unit of the greedy tree of that name."""
    its = [request for request in provider.requests if request.prompt.startswith(name)]
    read, written = sum(r.input_tokens for r in its), sum(r.output_tokens for r in its)
    return read + written if name == "tokens" else 2 * read + 10 * written


def limit(name):
    return GREEDY[name].max_tokens or GREEDY[name].max_cost_micros


@pytest.mark.parametrize("streamed", [False, True])
async def test_text_streams_tools_are_steps_and_usage_equals_the_ledger(start, provider, streamed):
    answer = "A long answer, in many pieces."
    provider.script = in_turn(looking_up("a", "b"), answer)
    run = await start(streamed=streamed, settings={"first_event_timeout": 60})
    events, result = await all_events(run), await run.result()
    assert (result.final_text, rebuilt(events)) == (answer, answer)
    assert provider.requests[1].said("tool") == ["A", "B"]
    assert len(of_kind(events, "step_finished")) == 4
    assert (figures(result.usage), result.usage.estimated) == (provider.ledger, False)


async def test_text_reaches_a_watcher_before_the_reply_ends_and_a_cancel_is_charged_in_full(start, provider):
    provider.script = lambda request: Reply("So far", then="hang")
    run = await start()
    reserved = of_kind(await events_until(run, "output_delta"), "reserved")[0].reserved.usage
    await run.cancel()
    result = await run.result()
    assert (result.final_text, figures(result.usage)) == ("So far", figures(reserved))
    await eventually(lambda: provider.requests[0].aborted)


async def test_without_a_budget_a_request_gets_no_cap_and_is_still_counted(ask, provider):
    provider.script = lambda request: request.body.update(max_tokens=9, sent=list(request.body)) or "Hello."
    result = await ask(budget=None)
    assert not {"max_tokens", "max_completion_tokens"} & set(provider.requests[0].body["sent"])
    assert figures(result.usage) == provider.ledger


async def test_32_greedy_children_use_most_of_a_budget_and_no_more(ask, provider):
    provider.script = greedily
    results = await asyncio.gather(*(ask(name, "crowd", budget) for name, budget in GREEDY.items()))
    for name in GREEDY:
        assert 0.8 * limit(name) <= spent(provider, name) <= limit(name)
    assert sum(result.total_usage.cost_micros for result in results) == provider.ledger[2]


async def test_a_kill_passes_no_budget_and_repeats_no_recorded_call(host, start, provider, effects):
    killed, greedy_requests = threading.Event(), itertools.count()

    def script(request):
        if request.prompt == "Go.":
            turns = [looking_up("typo"), looking_up("a", "b"), looking_up("c", gate="gate")]
            return turns[request.turn - 1] if request.turn <= 3 else " ".join(request.said("tool")[1:])
        if next(greedy_requests) >= 20 and not killed.is_set():
            held.append(request)
            return Reply("x" * 2000, then="hang")
        return greedily(request)

    held, provider.script = [], script
    pair = await start(agent="for_two_users")
    await eventually(lambda: {"ann:c", "bob:c"} <= set(effects.seen()))
    crowds = [await start(name, "crowd", budget) for name, budget in GREEDY.items()]
    await eventually(lambda: {request.prompt.split()[0] for request in held} == set(GREEDY))
    host.runner.kill()
    killed.set()
    effects.open()
    if host.kind == "worker":
        host.server.restart()
    host.runner.start()

    assert (await pair.result()).structured == ["ann:A ann:B ann:C", "bob:A bob:B bob:C"]
    assert Counter(r.turn for r in provider.requests if r.prompt == "Go.") == dict.fromkeys((1, 2, 3, 4), 2)
    assert {what for what, times in Counter(effects.seen()).items() if times > 1} == {"ann:c", "bob:c"}
    for name, crowd in zip(GREEDY, crowds, strict=True):
        usage = (await crowd.result()).total_usage
        counted = usage.input_tokens + usage.output_tokens if name == "tokens" else usage.cost_micros
        assert usage.estimated and spent(provider, name) <= counted <= limit(name)


async def test_a_retry_of_the_tree_pays_only_for_what_failed(start, provider, effects):
    provider.script = in_turn(looking_up("typo"), looking_up("a", "b"), Reply(status=400), last_result)
    run = await start()
    assert (await run.result()).status == Status.FAILED
    provider.requests.clear()
    result = await (await run.fork()).result()
    assert (result.final_text, len(provider.requests)) == ("B", 1)
    assert "no such word" in provider.requests[0].said("tool")[0]
    assert (figures(result.usage), sorted(effects.seen())) == (provider.ledger, ["a", "b", "typo"])


async def test_each_try_has_its_own_reservation_and_a_broken_reply_is_taken_back(start, provider):
    provider.script = in_turn(Reply(status=503, headers=AT_ONCE), Reply("Half a", then="cut"), "Whole.")
    run = await start()
    events, result = await all_events(run), await run.result()
    assert (result.final_text, rebuilt(events)) == ("Whole.", "Whole.")
    assert len(of_kind(events, "reserved")) == len(provider.requests) == 3
    assert [e.usage_reported.estimated for e in of_kind(events, "usage_reported")] == [True, False]


async def test_an_agents_code_catches_the_providers_error_by_its_class(ask, provider):
    provider.script = lambda request: Reply(status=429, headers=AT_ONCE)
    result = await ask(settings={"max_retries": 1})
    assert (result.final_text, len(provider.requests), figures(result.usage)) == (
        "caught a 429",
        2,
        (0, 0, 0),
    )


@pytest.mark.parametrize("streamed", [False, True])
async def test_each_model_of_a_fallback_is_reserved_under_its_own_name(start, provider, streamed):
    provider.script = lambda request: Reply(status=400) if request.body["model"] == "first" else "Second."
    run = await start(kind="fallback", streamed=streamed)
    events, result = await all_events(run), await run.result()
    assert [e.reserved.model for e in of_kind(events, "reserved")] == ["openai:first", "loopback:fake"]
    assert (result.final_text, figures(result.usage)) == ("Second.", provider.ledger)


async def test_a_reply_that_a_budget_cuts_fails_the_run_and_is_not_reused(start, provider):
    provider.script = lambda request: "x" * 8000
    run = await start(budget=Budget(max_tokens=2500))
    result = await run.result()
    assert (result.status, result.stop_reason) == (Status.FAILED, "token_budget")
    assert 0 < len(result.final_text) < 8000
    assert len((await (await run.fork(budget=ROOMY)).result()).final_text) == 8000


async def test_a_reply_that_a_budget_cuts_is_asked_for_again_once_a_person_raises_it(host, start, provider):
    provider.script = lambda request: "x" * 8000
    run = await start(budget=Budget(max_tokens=2500, ask=True))
    await events_until(run, "question_asked")
    async with host.client() as client:
        [question] = [each async for each in client.list_questions(run.run_id)]
        await client.answer(question.question_id, {"max_tokens": 20_000})
    events = await all_events(run)
    assert ((await run.result()).final_text, rebuilt(events)) == ("x" * 8000, "x" * 8000)


async def test_only_a_cap_that_the_agent_set_cuts_a_reply_quietly(ask, provider):
    provider.script = lambda request: "x" * 4 * (request.cap + 1)
    assert (await ask(settings={"max_tokens": 20})).final_text == "x" * 80
    assert (await ask()).error.reason == "REPLY_CUT"


@pytest.mark.parametrize(
    ("params", "reason", "cause"),
    [
        ({"kind": "searching"}, "UNMETERED", "web_search"),
        ({"file": "document"}, "UNMETERED", "its context_window"),
        ({"settings": {"extra_body": {"n_predict": 8}}}, "UNMETERED", "`n_predict`"),
        ({"settings": {"service_tier": "priority"}}, "UNMETERED", "`service_tier`"),
        ({"kind": "unpriced"}, "UNPRICED_MODEL", "unpriced"),
    ],
)
async def test_a_request_with_no_bound_is_refused_with_the_reason(ask, provider, params, reason, cause):
    error = (await ask(budget=GREEDY["cost"], **params)).error
    assert (error.reason, cause in error.message, provider.requests) == (reason, True, [])


async def test_an_image_is_reserved_at_its_dearest_until_the_provider_has_counted_it(start, provider):
    provider.script = in_turn(looking_up("a"), "A cat.")
    events = await all_events(await start(file="image"))
    first, second = (event.reserved.usage.input_tokens for event in of_kind(events, "reserved"))
    assert first > 48_169
    assert provider.requests[1].input_tokens < second < 1000


async def test_a_tool_may_retry_ask_a_model_or_leave_its_step_to_spawn(ask, provider):
    def script(request):
        if request.prompt != "Go.":
            return request.prompt.upper()
        tools = [call("shaky"), call("consult"), call("hand_over")]
        return tools[request.turn - 1] if request.turn <= 3 else " ".join(request.said("tool"))

    provider.script = script
    result = await ask()
    assert (result.final_text, figures(result.total_usage)) == ("2 NESTED CHILD", provider.ledger)


async def test_a_key_that_the_provider_quotes_reaches_no_event_and_no_log(host, start, provider):
    provider.script = lambda r: Reply(f"bad {r.headers['authorization']}", status=401, headers={"x-key": KEY})
    run = await start()
    events = await all_events(run)
    assert "bad Bearer [key]" in (await run.result()).error.message
    assert not any(KEY.encode() in event.SerializeToString() for event in events)
    assert KEY not in host.server.log + host.runner.log


@pytest.mark.parametrize("model", ["anthropic:claude-sonnet-5-5", "openai:gpt-4.1"])
async def test_other_formats_are_capped_and_a_broken_stream_is_charged_in_full(provider, monkeypatch, model):
    for maker, url in (("OPENAI", provider.url), ("ANTHROPIC", provider.url.removesuffix("/v1"))):
        monkeypatch.setenv(f"{maker}_BASE_URL", url)
        monkeypatch.setenv(f"{maker}_API_KEY", KEY)
    built = Agent(model, output_type=[list[int], str], capabilities=[Durable()])

    @agent
    async def counter(ctx, prompt):
        return (await built.run(prompt)).output

    provider.script = in_turn(Reply("Let me", then="cut"), call("final_result", response=[1, 2]))
    async with serve(counter) as client:
        run = await client.start("counter", "Count.", budget=Budget(max_cost_micros=500_000))
        events, result = await all_events(run), await run.result()
    broken, whole = (event.usage_reported for event in of_kind(events, "usage_reported"))
    first, second = provider.requests
    assert (result.structured, broken.estimated, broken.output_tokens) == ([1, 2], True, first.cap)
    assert (whole.input_tokens, whole.output_tokens) == (second.input_tokens, second.output_tokens)
