"""One run never harms another, on any host."""

import asyncio
from contextlib import suppress

import pytest

from runtree import Budget, Spec, Status
from tests.conftest import Effects
from tests.support.hosts import HOST_AGENTS, python_only
from tests.support.obedient import obey, orders
from tests.support.provider import Provider
from tests.support.server import runtree
from tests.support.waiting import all_events, events_until, eventually, kind, of_kind, status

pytestmark = pytest.mark.slow

PERMITS = 4


@pytest.fixture(scope="module")
def host(new_host):
    with new_host(
        max_concurrent_steps=PERMITS,
        max_tree_bytes=5_000_000,
        max_tree_large_bytes=5_000_000,
        max_result_bytes=2**20,
        lease_seconds=None,
    ) as shared:
        yield shared


@pytest.fixture
async def client(host):
    async with host.client(retry_seconds=1) as connected:
        yield connected
    assert host.alive


async def raise_everything(client, where):
    names = (await client.run("exceptions", max_wall_seconds=10)).structured
    runs = [client.run("raiser", name, params={"where": where}, max_wall_seconds=60) for name in names]
    return dict(zip(names, await asyncio.gather(*runs), strict=True))


async def test_runs_complete_fail_and_time_out(client):
    assert (await client.run("nest", "3")).final_text == "bottom"
    assert "no good" in str((await client.run("broken")).error)
    assert "over the limit" in str((await client.run("stepper", "1", params={"bytes": 2**21})).error)
    timed_out = await client.run("sleeper", max_wall_seconds=0.5)
    assert (timed_out.status, timed_out.final_text) == (Status.TIMED_OUT, "so far")


@pytest.mark.parametrize(
    "where",
    [
        "the agent",
        "a sync step",
        "an async step",
        "a gathered step",
        "a gathered task",
        "a task of a step",
        "a task group",
        "the answer",
        "a step's value",
    ],
)
async def test_whatever_is_raised_fails_that_run_at_once(client, where):
    results = await raise_everything(client, where)
    assert {name: result.status for name, result in results.items() if result.status != Status.FAILED} == {}


@pytest.mark.parametrize("where", ["a stray task", "a callback"])
async def test_what_is_raised_where_nobody_waits_hangs_and_stops_nothing(new_host, launch, where):
    async with launch(new_host()).client(retry_seconds=1) as client:
        results = await raise_everything(client, where)
    assert [name for name, result in results.items() if result.status == Status.TIMED_OUT] == []


def failing_line(host):
    """A Python traceback quotes the line, and a stack of Node's gives its number."""
    if host.kind != "typescript":
        return "# The failing line."
    above = (HOST_AGENTS / "typescript/raising.ts").read_text().partition("// The failing line.")[0]
    return f"raising.ts:{len(above.splitlines())}:"


@pytest.mark.parametrize("where", ["the agent", "a sync step", "a task group"])
async def test_a_failure_gives_the_failing_line(client, host, where):
    logged = len(host.runner.log)
    result = await client.run("raiser", "ValueError", params={"where": where})
    assert "host_agents/" in result.error.traceback
    assert failing_line(host) in result.error.traceback
    await eventually(lambda: failing_line(host) in host.runner.log[logged:], 5)


async def test_the_command_line_shows_the_failing_line(client, host):
    result = await client.run("raiser", "ValueError", params={"where": "a sync step"})
    assert failing_line(host) in runtree("show", result.run_id, "--server", host.server.address).stdout


@pytest.mark.parametrize(
    "how",
    [
        "step",
        "task",
        "task of a step",
        "task that carries on",
        *python_only("task that swallows cancels", "step that swallows cancels"),
    ],
)
async def test_a_runs_tasks_end_with_it(client, tmp_path, how):
    async def end_as(end):
        (tmp_path / end).mkdir()
        effects = Effects(tmp_path / end)
        run = await client.start("lingerer", how, params=effects.params | {"end": end}, max_wall_seconds=10)
        await events_until(run, "state_changed")
        result = await (run.cancel() if end == "cancelled" else run.result())
        expected = ["gone", "late", "gave up"] if how == "task that carries on" else ["gone"]
        await eventually(lambda: expected[-1] in effects.seen(), 10)
        assert (result.status, effects.seen()) == (end, expected)
        assert kind((await all_events(run))[-1]) == end

    await asyncio.gather(*map(end_as, ["completed", "failed", "cancelled"]))


async def test_a_timeout_aborts_the_step_in_flight_and_the_next_is_a_clean_up(client, effects):
    result = await client.run("stuck", params=effects.params, max_wall_seconds=1)
    assert (result.status, effects.seen()) == (Status.TIMED_OUT, ["aborted", "after"])


async def test_runs_that_fail_give_every_permit_back(client):
    for steps in [1] * PERMITS + [PERMITS * 3]:
        assert (await client.run("hasty", str(steps))).status == Status.FAILED
    assert (await client.run("crowd", str(PERMITS), max_wall_seconds=10)).structured == list(range(PERMITS))


@pytest.mark.parametrize("size", [50_000, 500_000])
async def test_a_tree_that_outgrows_its_bytes_is_refused(client, size):
    result = await client.run("stepper", "200", params={"bytes": size})
    assert (result.status, result.error and result.error.reason) == (Status.FAILED, "EVENT_LIMIT")


async def test_actions_take_effect_in_the_order_issued(client):
    for _ in range(3):
        assert (await client.run("orderly", "poll")).structured == ["a"]
    run = await client.start("orderly", "reports")
    expected = ["announced", "output_delta", "state_changed", "sleeping"]
    assert [kind(event) async for event in run.events() if kind(event) in expected] == expected


async def test_a_detached_spawn_issued_just_before_the_end_starts(client):
    result = await client.run("orderly", "detach")
    assert (await client.handle(f"{result.run_id}.1").result()).final_text == "a"


async def waiting_child(root, wait, steps, effects):
    spec = Spec("waiter", wait, params=effects.params | {"steps": steps})
    [child] = (await root.spawn([spec], mode="poll")).children
    await events_until(root, "awaiting" if wait == "poll" else "spawned", 1 if wait == "poll" else 3)
    await eventually(lambda: wait != "step" or effects.waiting())
    return child.child_run_id


@pytest.mark.parametrize("steps", [1, 20])
@pytest.mark.parametrize("wait", ["spawn", "poll", "step"])
async def test_no_step_starts_after_a_sibling_has_used_up_the_budget(client, effects, wait, steps):
    root = await client.start("external", budget=Budget(max_tokens=100))
    run_id = await waiting_child(root, wait, steps, effects)
    await root.spawn([Spec("spender", params={"usage": {"input_tokens": 1000}})])
    await client.handle(f"{run_id}.1").finish()
    effects.open()
    result = await client.handle(run_id).result()
    assert (result.stop_reason, effects.seen().count("after")) == ("token_budget", 0)


@pytest.mark.parametrize("steps", [1, 20])
@pytest.mark.parametrize("wait", ["spawn", "poll", "step"])
async def test_no_step_starts_while_its_run_is_paused(client, effects, wait, steps):
    run = client.handle(await waiting_child(await client.start("external"), wait, steps, effects))
    await run.pause()
    await client.handle(f"{run.run_id}.1").finish()
    effects.open()
    await client.run("nest", "1")  # Enough commits for a step to have started.
    assert "after" not in effects.seen()
    await run.resume()
    assert ((await run.result()).status, effects.seen().count("after")) == (Status.COMPLETED, steps)


@pytest.mark.parametrize(
    ("usage", "reason"), [({"input_tokens": 101}, "token_budget"), ({"cost_micros": 101}, "cost_budget")]
)
async def test_no_step_starts_after_a_report_that_overspends(client, effects, usage, reason):
    budget = Budget(max_tokens=100, max_cost_micros=100)
    result = await client.run("spender", "after", params=effects.params | {"usage": usage}, budget=budget)
    await client.run("echo")
    assert (result.stop_reason, effects.seen()) == (reason, [])


async def test_tokens_without_a_cost_are_flagged_under_a_cost_budget(client):
    async def flagged(**usage):
        children = [{"agent": "spender", "params": {"usage": usage}}]
        result = await client.run("fan", params={"children": children}, budget=Budget(max_cost_micros=100))
        return result.total_usage.cost_incomplete

    assert await flagged(input_tokens=5_000_000, output_tokens=1_000_000)
    assert await flagged(output_tokens=1)
    assert not await flagged(input_tokens=5, cost_micros=1)


async def test_only_the_run_that_kills_its_process_reaches_the_recovery_limit(new_host, launch, effects):
    host = launch(new_host())
    async with host.client() as client:
        asleep = await client.start("sleeper")
        await events_until(asleep, "sleeping")
        innocent = [await client.start("napper", params=effects.params) for _ in range(3)]
        await eventually(lambda: len(effects.waiting()) == 3)
        culprit = await client.start("culprit", params=effects.params)
        results = asyncio.gather(*(run.result() for run in [culprit, *innocent]))
        while await eventually(lambda: not host.alive or results.done(), 60) and not results.done():
            assert effects.seen().count("kill") <= 5
            effects.open()
            with suppress(RuntimeError):  # It may die again before it says that it is ready.
                await asyncio.to_thread(host.crash)
        outcomes = [result.error.reason if result.error else result.final_text for result in await results]
        assert outcomes == ["RECOVERY_LIMIT", "rested", "rested", "rested"]
        assert await status(asleep) == Status.RUNNING


async def test_recoveries_with_progress_between_them_fail_nothing_and_keep_the_state(
    new_host, launch, effects
):
    host = launch(new_host(max_recoveries=2))
    async with host.client() as client:
        run = await client.start("climber", "abc", params=effects.params)
        for name in "abc":
            await eventually(lambda name=name: f"waiting {name}" in effects.seen())
            host.crash()
            effects.open(name)
        result = await run.result()
    assert (result.status, result.state) == (Status.COMPLETED, {"passed": "abc"})


TOOLS = """
from raising import throw, throw_later
from runtree import tool

@tool
def at_once(name: str) -> str:
    throw(name)

@tool
async def later(name: str) -> str:
    await throw_later(name)
"""


async def test_whatever_a_tool_raises_is_its_result(serve, sqlite, tmp_path):
    (tmp_path / "raising.py").write_text((HOST_AGENTS / "raising.py").read_text())
    (tmp_path / "tools.py").write_text(TOOLS)
    (tmp_path / "clumsy.md").write_text("---\ntools: at_once, later\n---\nYou work.")
    with Provider(obey) as provider:
        async with serve(sqlite, tmp_path, config=provider.config).client(retry_seconds=1) as client:
            names = (await client.run("exceptions")).structured
            calls = [(tool, {"name": name}) for tool in ("at_once", "later") for name in names]
            run = await client.start("clumsy", orders(*calls), max_wall_seconds=30)
            finished = of_kind(await all_events(run), "tool_finished")
            assert (await run.result()).status == Status.COMPLETED
    assert [event.tool_finished.is_error for event in finished] == [True] * len(calls)
