"""Siblings that share long instructions, against the provider's ledger."""

import threading

import pytest

from runtree import Budget, Spec, Status, testing
from tests.support import caches
from tests.support.provider import Provider, Reply
from tests.support.waiting import all_events, eventually, of_kind

SONNET, COUNT = "claude-sonnet-4-5", 6
HANDBOOK = "Follow the handbook. " * 1000
CONFIG = """
[providers]
anthropic = {{ base_url = "{root}" }}
off = {{ base_url = "{off}", api = "anthropic", prompt_caching = false }}
"""

pytestmark = pytest.mark.filterwarnings("ignore:Model .* is deprecated")


@pytest.fixture(scope="module")
def providers():
    with Provider() as known, Provider() as off, Provider() as unknown:
        yield {"known": known, "off": off, "unknown": unknown}


@pytest.fixture
def provider(providers):
    for each in providers.values():
        each.script, each.requests, each.cache, each.can_answer_whole = lambda _: "Done.", [], {}, True
    return providers["known"]


@pytest.fixture(scope="module")
def host(new_host, providers):
    root, off = (providers[name].url.removesuffix("/v1") for name in ("known", "off"))
    with new_host(config=CONFIG.format(root=root, off=off)) as started:
        yield started


async def fan_out(client, provider, stream=True, count=COUNT, at_once=0, **options):
    def spec(n):
        messages = [{"role": "user", "content": f"Case {n}."}]
        body = {"model": SONNET, "max_tokens": 50, "system": HANDBOOK, "messages": messages, "stream": stream}
        return Spec("sender", "", params={"url": f"{provider.url}/messages", "body": body})

    root = await client.start("external", **options)
    await root.spawn([spec(n) for n in range(count)], mode="poll", max_concurrency=at_once)
    return root


async def finished(root):
    assert {result.status for result in await root.poll()} == {Status.COMPLETED}
    return (await root.finish()).total_usage


def writers(provider):
    return sum(request.cache_write_tokens > 1000 for request in provider.requests)


def readers(provider):
    return sum(request.cached_tokens > 1000 for request in provider.requests)


@pytest.mark.slow
@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
@pytest.mark.parametrize("budget", [None, Budget(max_cost_micros=150_000)], ids=["free", "one at a time"])
async def test_code_writes_a_shared_prefix_once_and_is_charged_as_the_ledger_has_it(
    host, provider, stream, budget
):
    async with host.client() as client:
        await finished(await fan_out(client, provider, stream, count=1))  # It also loads the prices.
        assert provider.requests.pop().body["system"] == HANDBOOK
        used = await finished(await fan_out(client, provider, stream, budget=budget))
    assert writers(provider) == 1 and readers(provider) >= COUNT - 3  # Two may come too early to be known.
    assert used.cost_micros == sum(map(caches.cost, provider.requests)) < used.plain_cost_micros


@pytest.mark.slow
@pytest.mark.parametrize(("count", "marked"), [(3, 0), (4, 1)])
async def test_siblings_in_turn_write_a_prefix_only_if_one_is_left_to_read_it(host, provider, count, marked):
    async with host.client() as client:
        used = await finished(await fan_out(client, provider, count=count, at_once=1))
    assert writers(provider) == readers(provider) == marked and used.cost_micros <= used.plain_cost_micros


@pytest.mark.slow
@pytest.mark.parametrize("name", ["off", "unknown"])
async def test_a_provider_that_is_not_known_to_cache_gets_all_at_once_and_unchanged(
    host, provider, providers, name
):
    other, together = providers[name], threading.Barrier(COUNT)
    other.script = lambda request: str(together.wait(30))
    async with host.client() as client:
        await finished(await fan_out(client, other))
    assert [request.body["system"] for request in other.requests] == [HANDBOOK] * COUNT


@pytest.mark.slow
async def test_a_first_call_that_stays_silent_does_not_hold_the_others(host, provider):
    together = threading.Barrier(COUNT)
    provider.script = lambda request: str(together.wait(60))
    async with host.client() as client:
        used = await finished(await fan_out(client, provider))
    assert used.cost_micros == sum(map(caches.cost, provider.requests))


@pytest.fixture
def serve(provider, tmp_path, monkeypatch):
    """For Markdown agents. They wait as long as it takes, so a deadlock shows."""
    monkeypatch.setattr("runtree.metered.warming.WAIT_SECONDS", 200)
    (tmp_path / "clerk.md").write_text(f"---\n---\n{HANDBOOK}")

    def serve(api="anthropic", name=SONNET, table=None, **settings):
        url = provider.url.removesuffix("/v1" if api == "anthropic" else "")
        models = {"chosen": {"id": f"{api}:{name}", "max_output_tokens": 50} | (table or {})}
        return testing.serve(
            agents=tmp_path, providers={api: {"base_url": url}}, models=models, model="chosen", **settings
        )

    return serve


async def clerks(client):
    root = await client.start("external")
    await root.spawn([Spec("clerk", f"Case {n}.") for n in range(COUNT)], mode="poll")
    return root


async def test_markdown_agents_follow_once_the_first_begins_to_answer_and_long_before_it_ends(
    serve, provider
):
    together = threading.Barrier(COUNT)
    provider.script = lambda request: Reply("Done.", once_begun=lambda: together.wait(60))
    async with serve() as client:
        used = await finished(await clerks(client))
    assert (writers(provider), readers(provider)) == (1, COUNT - 1)
    assert used.cost_micros == sum(map(caches.cost, provider.requests)) < 0.35 * used.plain_cost_micros


async def test_siblings_share_a_long_prompt_though_each_is_told_another_budget(serve, provider, tmp_path):
    (tmp_path / "voter.md").write_text("---\n---\nVote.")
    async with serve() as client:
        root = await client.start("external", budget=Budget(max_tokens=10**6))
        await root.spawn([Spec("voter", HANDBOOK)] * 3, mode="poll", max_concurrency=1)
        await finished(root)
    assert len({request.body["messages"][0]["content"][-1]["text"] for request in provider.requests}) == 3
    assert (writers(provider), readers(provider)) == (1, 2)


@pytest.mark.parametrize("api", ["openai", "openai-chat"])
@pytest.mark.parametrize("name", [caches.UNMARKED_GPT, caches.MARKED_GPT])
async def test_openais_models_get_a_mark_only_if_they_need_one(serve, provider, api, name):
    async with serve(api, name) as client:
        used = await finished(await clerks(client))
    assert readers(provider) >= COUNT - (3 if name == caches.MARKED_GPT else 1)
    assert used.cached_tokens == sum(request.cached_tokens for request in provider.requests)
    assert len(provider.requests) == COUNT  # None was refused.


@pytest.mark.parametrize(
    "settings",
    [
        {"table": {"max_concurrency": 2}},
        {"table": {"limit": "few"}, "limits": {"few": {"concurrency": 1}}},
        {"max_concurrent_steps": 1},
    ],
    ids=["the model's permits", "a shared limit", "the server's permits"],
)
async def test_calls_that_wait_for_the_first_never_keep_it_from_its_turn(serve, provider, settings):
    async with serve(**settings) as client:
        await finished(await clerks(client))
    assert (writers(provider), readers(provider)) == (1, COUNT - 1)


async def test_calls_under_a_limit_with_a_pace_do_not_gather(serve, provider):
    together = threading.Barrier(COUNT)
    provider.script = lambda request: str(together.wait(60))
    async with serve(table={"limit": "paced"}, limits={"paced": {"per_second": 100}}) as client:
        await finished(await clerks(client))
    assert writers(provider) == COUNT


async def test_calls_that_are_cancelled_while_they_wait_cost_nothing(serve, provider):
    cancelled = threading.Event()
    provider.script = lambda request: str(cancelled.wait(60))
    async with serve() as client:
        root = await clerks(client)
        await eventually(lambda: provider.requests)
        await root.cancel()
        events = await all_events(root)
        cancelled.set()
    assert len(of_kind(events, "usage_reported")) == len(provider.requests) == 1
