"""Limits for each user, tenant or label, and the queue of an agent that names a limit."""

import asyncio
import tomllib
from contextlib import AsyncExitStack

import pytest

import runtree
from runtree import Spec, Status, ToolContext, agent, step, testing, tool
from runtree.errors import SetupError
from runtree_service.engine import limits
from runtree_service.store import run_queues
from tests.support.in_process import rests
from tests.support.provider import Provider, Reply
from tests.support.server import sql
from tests.support.waiting import all_events, eventually, kind, reaches, status

ONE = {"concurrency": 1}


def embed(db, *agents, **tables):
    return runtree.embed(*agents, db=db, limits=tables, rest_after_seconds=0.05, lease_seconds=2)


def rows(db, table):
    return asyncio.to_thread(sql, db, f"SELECT * FROM {table}")


async def emptied(db, *tables):
    async def are_empty():
        return not any([await rows(db, table) for table in tables])

    await eventually(are_empty)


@agent(limit="desk")
async def clerk(ctx, prompt):
    await ctx.receive()
    return prompt


async def running(*runs):
    for run in runs:
        await reaches(run, Status.RUNNING)


async def queued(*runs):
    assert [await status(run) for run in runs] == [Status.QUEUED] * len(runs)


@pytest.mark.parametrize(
    ("per", "beside"),
    [
        ("user", {"bob", "other tenant"}),
        ("tenant", {"other tenant"}),
        ("label:repo", {"docs", "other tenant"}),
    ],
)
async def test_each_key_has_the_whole_limit_and_an_idle_one_leaves_nothing(new_db, monkeypatch, per, beside):
    monkeypatch.setattr(limits, "TIDY_SECONDS", 0.1)
    db, begun, go = new_db(), set(), asyncio.Event()

    @step(limit="api")
    async def call(name):
        begun.add(name)
        await go.wait()

    @agent
    async def caller(ctx, prompt):
        await ctx.step("call", call, prompt)

    async with embed(db, caller, api={"concurrency": 1, "per_second": 100, "per": per}) as engine:

        def start(name, tenant="acme", user="alice", repo="secret-plans"):
            return engine.as_user(tenant, user).start("caller", name, labels={"repo": repo})

        runs = [await start("first")]
        await eventually(lambda: begun)
        runs += [await start("same"), await start("bob", user="bob"), await start("docs", repo="docs")]
        runs.append(await start("other tenant", tenant="globex"))
        await eventually(lambda: begun >= beside)
        assert begun == {"first", *beside}
        stored = str(await rows(db, "limit_shares") + await rows(db, "limit_paces"))
        assert "api" in stored and not any(word in stored for word in ("alice", "secret-plans"))
        go.set()
        assert {(await run.result()).status for run in runs} == {Status.COMPLETED}
        await emptied(db, "limit_shares", "limit_paces")


async def test_queued_runs_rest_say_why_keep_their_order_through_a_restart_and_can_be_cancelled(new_db):
    db, desk = new_db(), ONE | {"per": "user"}
    async with embed(db, clerk, desk=desk) as engine:
        alice = engine.as_user("acme", "alice")
        first, *others = [await alice.start("clerk", str(n)) for n in range(4)]
        await running(first, await engine.as_user("acme", "bob").start("clerk"))
        for run in (first, *others):
            await rests(db, run)
        await queued(*others)
        reason = "it needs a place under the limit 'desk'"
        assert (await others[0].get()).run.queue_reason == reason
        assert {run.queue_reason async for run in alice.list_runs()} == {"", reason}
        assert "alice" not in str(await rows(db, "run_queues"))
    async with embed(db, clerk, desk=desk) as engine:
        alice = engine.as_user("acme", "alice")
        first, second, third, fourth = (alice.handle(run.run_id) for run in (first, *others))
        await second.cancel()
        await first.send("go")
        await running(third)
        await queued(fourth)
        assert (await third.get()).run.queue_reason == ""
        await third.cancel()
        await running(fourth)
        await fourth.send("go")
        assert [kind(event) for event in await all_events(fourth)][:4] == [
            "spawned",
            "queued",
            "dequeued",
            "started",
        ]
        assert [kind(event) for event in await all_events(second)] == ["spawned", "queued", "cancelled"]
        assert {run.queue_reason async for run in alice.list_runs()} == {""}


async def test_replicas_share_an_agents_places(postgres):
    db, at_once, seen = postgres.new_database(), set(), []

    async def work(name):
        at_once.add(name)
        seen.append(len(at_once))
        await eventually(lambda: max(seen) >= 2)
        await asyncio.sleep(0.02)
        at_once.remove(name)

    @agent(limit="desk")
    async def busy(ctx, prompt):
        await ctx.step("work", work, prompt)

    async with AsyncExitStack() as stack:
        both = [await stack.enter_async_context(embed(db, busy, desk={"concurrency": 2})) for _ in range(2)]
        results = await asyncio.gather(*(both[n % 2].run("busy", str(n)) for n in range(12)))
        assert ({result.status for result in results}, max(seen)) == ({Status.COMPLETED}, 2)
        await emptied(db, "run_queues")


async def test_what_a_crash_left_unwritten_is_made_good_from_the_log(sqlite):
    async with runtree.embed(clerk, db=sqlite, limits={"desk": ONE}) as client:
        ended = await client.start("clerk")
        await running(ended)
        [place] = await rows(sqlite, "run_queues")
        waiting = await client.start("clerk")
        await queued(waiting)
    sql(sqlite, "DELETE FROM run_queues WHERE stage = 0")  # It was queued, and its row was yet to come.
    sql(sqlite, f"INSERT INTO run_queues VALUES {('gone', 'gone', *place[2:])}")  # Its row was yet to go.
    async with embed(sqlite, clerk, desk=ONE) as client:
        await client.handle(ended.run_id).cancel()
        await running(client.handle(waiting.run_id))


async def test_a_limit_that_is_taken_out_of_the_settings_lets_its_runs_in_one_at_a_time(sqlite):
    async with embed(sqlite, clerk, desk=ONE) as client:
        first, second = await client.start("clerk"), await client.start("clerk")
        await rests(sqlite, second)
    async with embed(sqlite, agent(clerk.function)) as client:
        await client.handle(first.run_id).cancel()
        await running(client.handle(second.run_id))


async def test_a_queue_takes_none_of_the_default_wall_limit_and_per_second_paces_it():
    @agent(limit="desk")
    async def quick(ctx, prompt):
        return ctx.now().timestamp()

    paced = {"desk": {"per_second": 2}}
    async with testing.serve(quick, limits=paced, default_wall_seconds=0.9) as client:
        results = await asyncio.gather(*(client.run("quick") for _ in range(4)))
    times = sorted(result.structured for result in results)
    assert {result.status for result in results} == {Status.COMPLETED}
    assert times[-1] - times[0] > 0.9


async def test_children_run_in_their_ancestors_place_and_a_retry_queues_only_what_runs_again(sqlite):
    fails = [True]

    @step(limit="desk")
    def work():
        assert not (fails and fails.pop())

    @agent(limit="desk")
    async def nest(ctx, depth):
        if depth != "0":
            await ctx.spawn_many([Spec("nest", str(int(depth) - 1))] * 2)
        if depth == "2":
            await ctx.step("work", work)

    async with embed(sqlite, nest, desk=ONE) as client:
        results = await asyncio.gather(client.run("nest", "2"), client.run("nest", "1"))
        assert [result.status for result in results] == [Status.FAILED, Status.COMPLETED]
        retry = await client.handle(results[0].run_id).fork()
        assert (await retry.result()).status == Status.COMPLETED
        assert [kind(event) for event in await all_events(retry)].count("queued") == 1
        await emptied(sqlite, "run_queues")


async def test_a_batch_of_children_waits_for_its_limit_in_order(sqlite):
    order = []

    @agent(limit="desk")
    async def child(ctx, prompt):
        await ctx.step("note", lambda: order.append(prompt))

    @agent
    async def parent(ctx, prompt):
        await ctx.spawn_many([Spec("child", str(n)) for n in range(8)], max_concurrency=4)

    async with embed(sqlite, parent, child, desk=ONE) as client:
        assert (await client.run("parent")).status == Status.COMPLETED
    assert order == list("01234567")


async def test_of_children_that_need_each_others_parents_places_one_batch_fails_and_says_why(new_db):
    def crossing(name, other):
        @agent(name=name, limit=name)
        async def run(ctx, prompt):
            if not prompt:
                return None
            await ctx.receive()
            results = await ctx.spawn_many([Spec(other)] * 2)
            return [result.error.reason if result.error else "ran" for result in results]

        return run

    async with embed(new_db(), crossing("a", "b"), crossing("b", "a"), a=ONE, b=ONE) as client:
        runs = [await client.start(name, "parent") for name in "ab"]
        await running(*runs)
        for run in runs:
            await run.send("go")
        outcomes = sorted([(await run.result()).structured for run in runs])
        assert outcomes == [["LIMIT_DEADLOCK"] * 2, ["ran"] * 2]


def test_a_wait_behind_a_circle_or_for_a_place_that_will_come_free_is_no_part_of_it():
    a, b, c, d = (run_queues.Queue(name, "") for name in "abcd")
    holders = {a: {"A"}, b: {"B"}, c: {"C"}, d: {"D", "free"}}
    circle, others = [("A", b), ("B", a)], [("C", a), ("D", c), ("A", d)]
    assert run_queues._in_circles(others + circle, holders) == circle
    assert run_queues._in_circles(others + circle[:1], holders) == []


async def test_a_detached_child_waits_for_its_parents_place_and_says_so():
    @agent(limit="desk")
    async def boss(ctx, prompt):
        if prompt == "delegate":
            await ctx.spawn("boss", mode="detach")
            await ctx.sleep(60)

    async with testing.simulate(boss, limits={"desk": ONE}) as client:
        run = await client.start("boss", "delegate")
        events = await all_events(run)
        kinds = [kind(event) for event in events]
        assert [each for each in kinds if each in ("dequeued", "completed")] == ["dequeued", "completed"] * 2
        assert (
            f"{run.run_id} keeps one"
            in [event for event in events if kind(event) == "queued"][1].queued.reason
        )


async def test_a_simulation_does_not_take_a_queue_for_a_wait():
    @agent(limit="desk")
    async def napper(ctx, prompt):
        began = ctx.now().timestamp()
        await ctx.sleep(3600)
        return began

    async with testing.simulate(napper, limits={"desk": ONE | {"per_second": 5}}) as sim:
        runs = [await sim.start("napper") for _ in range(3)]
        times = [(await run.result()).structured for run in runs]
    assert [round((time - times[0]) / 3600) for time in times] == [0, 1, 2]


async def test_a_rehearsal_takes_no_place(sqlite):
    async with embed(sqlite, clerk, desk=ONE) as client:
        past = await client.start("clerk")
        await past.send("go")
        await past.result()
        await running(await client.start("clerk"))
        rehearsal = await past.fork(rehearsal=True)
        assert (await rehearsal.result()).status == Status.COMPLETED
        assert "queued" not in map(kind, await all_events(rehearsal))


async def test_an_agent_file_must_name_a_limit_that_exists(tmp_path):
    (tmp_path / "writer.md").write_text("---\nlimit: dsk\n---\nWrite.")
    with pytest.raises(SetupError, match=r"writer.*there is no limit 'dsk'"):
        async with testing.serve(agents=tmp_path, limits={"desk": ONE}):
            pass


async def test_an_agent_files_runs_queue_and_its_model_and_tools_count_under_the_users_key(sqlite, tmp_path):
    (tmp_path / "writer.md").write_text("---\nlimit: desk\ntools: lookup\n---\nWrite.")
    begun, go = [], asyncio.Event()

    @tool(limit="desk")
    async def lookup(ctx: ToolContext) -> str:
        begun.append(ctx.user)
        await go.wait()
        return "it"

    def reply(request):
        return Reply("Done.") if request.said("tool") else Reply(calls=[("lookup", {})])

    with Provider(reply) as provider:
        settings = tomllib.loads(provider.config) | {"limits": {"desk": ONE | {"per": "user"}}}
        for model in settings["models"].values():
            model["limit"] = "desk"
        async with runtree.embed(lookup, db=sqlite, agents=tmp_path, **settings) as engine:
            runs = [await engine.as_user("acme", user).start("writer", "Go") for user in "aab"]
            await eventually(lambda: sorted(begun) == ["a", "b"])
            await queued(runs[1])
            go.set()
            assert [(await run.result()).final_text for run in runs] == ["Done."] * 3
