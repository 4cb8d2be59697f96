"""A run continues as new in the same way on every host."""

import asyncio
from functools import partial

import pytest

from runtree import Status
from tests.support.hosts import HOST_AGENTS, Worker
from tests.support.server import runtree
from tests.support.waiting import all_events, events_until, eventually, of_kind


@pytest.fixture(scope="module")
def host(new_host):
    with new_host(log_level="error", max_prompt_bytes=500_000) as started:
        yield started


@pytest.fixture
async def client(host):
    async with host.client() as connected:
        yield connected


async def test_a_run_goes_on_with_its_new_input_its_state_and_new_step_keys(client):
    run = await client.start("accumulator", ">")
    for text in [*"abcdefgh", "stop"]:
        await run.send(text)
    result = await run.result()
    assert (result.run_id, result.final_text) == (run.run_id, ">abcdefgh")
    assert len(set(result.state["keys"])) == 8


async def test_a_typed_agent_continues_with_params_and_its_children_keep_their_numbers(client):
    run = await client.start("sums_down", params={"left": 4})
    assert (await run.result()).value == 10
    children = [(await client.handle(f"{run.run_id}.{n}").result()).value for n in (1, 2, 3, 4)]
    assert children == ["4", "3", "2", "1"]


@pytest.mark.parametrize(
    ("how", "why"),
    [
        ("in a step", "a step cannot continue as new"),
        ("in a child", "let the parent spawn this agent again"),
        ("caught", "the agent returned after ctx.continue"),
        ("too large", "spec.prompt"),
    ],
)
async def test_a_mistake_fails_the_run_and_says_why(client, how, why):
    result = await client.run("continues_wrongly", how)
    assert result.status == Status.FAILED
    assert why in str(result.error)


async def test_a_run_that_is_stopping_ends_all_the_same(client):
    run = await client.start("continues_wrongly", "when stopped")
    await events_until(run, "receiving")
    await run.cancel()
    result = await run.result()
    assert (result.status, result.cleanup_skipped) == (Status.CANCELLED, False)
    assert not of_kind(await all_events(run), "continuing")


async def test_a_crash_among_the_new_starts_loses_and_repeats_nothing(host, client):
    run, texts = await client.start("accumulator"), [f"{n}," for n in range(40)]
    await run.pause()
    for text in [*texts, "stop"]:
        await run.send(text)
    await run.resume()
    await events_until(run, "continued", 3)
    await asyncio.to_thread(host.crash)
    assert (await run.result()).final_text == "".join(texts)
    assert [e.continued.count for e in of_kind(await all_events(run), "continued")] == list(range(1, 41))


async def test_a_worker_follows_it_from_another_replica_and_the_cli_shows_its_real_end(
    serve, launch, postgres
):
    owner, other = serve(db := postgres.new_database(), None), serve(db, None)
    launch(Worker(HOST_AGENTS, other, capacity=1))
    async with owner.client() as client:
        await eventually(client.list_agents)
        run = await client.start("sums_down", params={"left": 12})
        shown = await asyncio.to_thread(runtree, "watch", run.run_id, "--server", other.address)
        assert ((await run.result()).value, shown.stdout.split()[-1]) == (78, "78")


async def test_the_prune_command_keeps_a_segment_for_as_long_as_a_key(serve, sqlite):
    async with serve(sqlite, HOST_AGENTS).client() as client:
        run = await client.start("accumulator")
        await run.send("a", idempotency_key="k")
        await events_until(run, "continued")
        prune = partial(asyncio.to_thread, runtree, "prune", "--db", sqlite, "--older-than", "0s")
        assert "segments" not in (await prune()).stdout
        assert (await run.send("a", idempotency_key="k")).deduplicated
        assert "1 segments" in (await prune(env={"RUNTREE_IDEMPOTENCY_TTL_SECONDS": "0.001"})).stdout
        await run.send("stop")
        assert (await run.result()).final_text == "a"
