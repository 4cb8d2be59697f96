"""Limits that replicas and workers share."""

import asyncio
import signal
import threading
import time
from contextlib import ExitStack

import pytest

from runtree import Status, testing, tool
from tests.support.load import HOSTS, LOAD, load_worker, most_at_once, noted, started
from tests.support.provider import Provider, Reply
from tests.support.server import Server, runtree
from tests.support.waiting import all_events, events_until, eventually, of_kind

ALL_HOSTS = [*HOSTS, "steps_ts"]
CONFIG = """
[limits]
one = { concurrency = 1 }
three = { concurrency = 3 }
paced = { per_second = 20 }
"""


def under(limit, effects, policy=None, **params):
    return effects.params | {"policy": {"limit": limit} | (policy or {})} | params


@pytest.fixture(scope="module")
def lone(tmp_path_factory, twins):
    db = f"sqlite:///{tmp_path_factory.mktemp('db')}/runtree.db"
    with Server(db, LOAD, config=CONFIG, max_concurrent_steps=2) as server, ExitStack() as stack:
        for agents, suffix in [(LOAD, "_w"), (twins, "_ts")]:
            worker = load_worker(server, agents=agents, suffix=suffix, capacity=3)
            worker.command += ["--max-concurrent-steps", "2"]
            stack.enter_context(worker)
        yield server


@pytest.fixture
async def client(lone):
    async with lone.client() as connected:
        yield connected


@pytest.mark.parametrize("steps", ALL_HOSTS)
async def test_calls_wait_in_order_and_take_no_permit_or_capacity_meanwhile(client, steps, effects):
    first = await client.start(steps, "first", params=under("one", effects, gate="gate"))
    await eventually(lambda: started(effects))
    runs = []
    for n in range(6):
        runs.append(await client.start(steps, str(n), params=under("one", effects)))
        assert (await client.run(steps, "free", params=effects.params)).final_text == "free"
    await runs.pop(0).cancel()  # The one that is asking, and one behind it.
    await runs.pop(2).cancel()
    effects.open()
    assert [(await run.result()).final_text for run in [first, *runs]] == ["first", "1", "2", "4", "5"]
    assert [name for name in started(effects) if name[0].isdigit()] == ["1.0.0", "2.0.0", "4.0.0", "5.0.0"]


@pytest.mark.parametrize("steps", ALL_HOSTS)
async def test_a_limit_comes_back_however_its_call_ends(client, steps, effects):
    stuck = under("one", effects, gate="never")
    cancelled = await client.start(steps, "a", params=stuck)
    await eventually(lambda: started(effects))
    await cancelled.cancel()
    assert (await client.run(steps, "b", params=stuck, max_wall_seconds=0.7)).status == Status.TIMED_OUT
    late = await client.run(steps, "c", params=under("one", effects, {"timeout": 0.05}, gate="never"))
    assert "no result within" in late.error.message
    flaky = await client.start(steps, "d", params=under("one", effects, {"attempts": 99}, fails=True))
    await events_until(flaky, "attempt_failed")
    assert (await client.run(steps, "e", params=under("one", effects))).final_text == "e"
    await flaky.cancel()
    assert {name[0] for name in started(effects)} == set("abcde")


@pytest.mark.parametrize("steps", ALL_HOSTS)
async def test_a_run_that_is_paused_while_it_waits_does_not_start_or_hold_up_others(client, steps, effects):
    await client.start(steps, "first", params=under("one", effects, gate="gate"))
    await eventually(lambda: started(effects))
    paused = await client.start(steps, "paused", params=under("one", effects))
    await client.run(steps, "free", params=effects.params)
    await paused.pause()
    effects.open()
    await client.run(steps, "next", params=under("one", effects))
    assert "paused.0.0" not in started(effects)
    await paused.resume()
    assert (await paused.result()).final_text == "paused"


@pytest.mark.parametrize("steps", ALL_HOSTS)
async def test_calls_that_waited_for_permits_do_not_all_start_at_once(client, steps, effects):
    await client.start(steps, "hog", params=effects.params | {"width": 2, "gate": "gate"})
    await eventually(lambda: len(started(effects)) == 2)
    run = await client.start(steps, "paced", params=under("paced", effects, width=20))
    await asyncio.sleep(1)  # Long enough for the limit to have let all of them through.
    effects.open()
    await run.result()
    times = [effect.time for effect in noted(effects, "start")[2:]]
    assert times[-1] - times[0] > 0.6


@pytest.mark.parametrize("steps", ALL_HOSTS)
async def test_an_unknown_limit_is_the_steps_recorded_error(client, steps, effects):
    run = await client.start(steps, params=under("nope", effects, {"attempts": 3}))
    assert (await run.result()).final_text.startswith("UNKNOWN_LIMIT: there is no limit 'nope'")
    assert len(of_kind(await all_events(run), "step_finished")) == 1
    assert not effects.seen()


@pytest.mark.parametrize(
    ("code", "config", "error"),
    [
        ("@step(limit='x')\ndef f(): ...", "", "the step 'f': there is no limit 'x'"),
        ("@tool(limit='x')\ndef f(): ...", "", "the tool 'f': there is no limit 'x'"),
        ("", "[models.m]\nid = 'openai:m'\nlimit = 'x'", "models.m.limit: there is no limit 'x'"),
        ("", "[limits.x]", "give concurrency, per_second or both"),
    ],
)
def test_check_refuses_a_limit_that_is_unknown_or_empty(tmp_path, code, config, error):
    (tmp_path / "a.py").write_text(f"from runtree import step, tool\n{code}")
    (tmp_path / "runtree.toml").write_text(config)
    done = runtree("check", "--agents", ".", cwd=tmp_path)
    assert (done.returncode != 0, error in done.stderr) == (True, True), done.stderr


async def test_a_model_and_a_tool_share_one_limit():
    at_once, lock = [0], threading.Lock()

    def busy():
        with lock:
            at_once.append(at_once[-1] + 1)
        time.sleep(0.03)
        with lock:
            at_once.append(at_once[-1] - 1)

    @tool(limit="two")
    def look():
        busy()

    def script(request):
        busy()
        return Reply(calls=[("look", {})] * 2) if request.turn == 1 else "done"

    with Provider(script) as provider:
        settings = {
            "model": "fake",
            "providers": {"loopback": {"base_url": provider.url}},
            "models": {"fake": {"id": "loopback:fake", "limit": "two"}},
            "limits": {"two": {"concurrency": 2}},
        }
        async with testing.serve(look, **settings) as client:
            results = await asyncio.gather(*(client.run("general", "go", tools=["look"]) for _ in range(6)))
    assert [result.final_text for result in results] == ["done"] * 6
    assert (len(at_once) // 2, max(at_once)) == (24, 2)


async def test_three_replicas_and_a_worker_keep_one_limit_also_as_they_die(serve, launch, postgres, effects):
    db = postgres.new_database()
    replicas = [serve(db, LOAD, config=CONFIG) for _ in range(3)]
    worker = launch(load_worker(replicas[0]))
    hosts = [*((replica, "steps") for replica in replicas), (replicas[1], "steps_w")]

    async def run(replica, steps, params):
        async with replica.client() as client, replicas[0].client() as survivor:
            result = await survivor.handle((await client.start(steps, "x", params=params)).run_id).result()
        assert result.final_text == "x"

    async def everywhere(params):
        (effects.folder / "effects").write_text("")
        await asyncio.gather(*(run(*host, params) for host in hosts))
        return noted(effects)

    seen = await everywhere(under("three", effects, width=4, count=3, seconds=0.05))
    assert (len(seen), most_at_once(seen), len({effect.pid for effect in seen})) == (96, 3, 4)

    seen = await everywhere(under("paced", effects, width=12))
    times = sorted(effect.time for effect in seen if effect.what == "start")
    assert len(times) == 48
    assert min(later - first for first, later in zip(times, times[30:], strict=False)) > 1

    # Each of these holds the whole limit when it goes, and another host is waiting.
    for victim, host, how in [(worker, hosts[3], signal.SIGSTOP), (replicas[2], hosts[2], signal.SIGKILL)]:
        (effects.folder / "effects").write_text("")
        async with host[0].client() as client:
            await client.start(host[1], "held", params=under("three", effects, width=3, gate=how.name))
        await eventually(lambda: len(started(effects)) == 3)
        waiting = asyncio.create_task(run(*hosts[1], under("three", effects, width=6, seconds=1)))
        await run(*hosts[1], effects.params | {"count": 0})
        assert len(started(effects)) == 3
        victim.process.send_signal(how)
        effects.open(how.name)
        await waiting
        assert most_at_once([effect for effect in noted(effects) if effect.pid != victim.process.pid]) == 3
