"""A user is deleted while their runs work, and nothing that they filled in is left."""

import asyncio
import itertools
import time
from contextlib import AsyncExitStack, closing, suppress
from functools import partial
from unittest.mock import Mock

import pytest
from cryptography.fernet import Fernet

import runtree
from runtree import AccessDenied, Declined, File, Spec, Status, agent, tool
from runtree_projections import read_models, search
from runtree_service.engine import commands
from runtree_service.engine.jobs import deletions
from runtree_service.engine.jobs.frame import Job
from runtree_service.engine.owning import snapshots
from runtree_service.store.log import Log
from runtree_service.store.migrations import open_database
from runtree_service.store.prune import Pruner
from runtree_service.store.sqlite import SQLite
from tests.support.in_process import question_of, rests
from tests.support.provider import Provider, Reply
from tests.support.receiver import SECRET, Receiver
from tests.support.server import sql
from tests.support.traces_left import traces
from tests.support.waiting import all_events, events_until, eventually

MARK = "zq7mark"
USER = f"{MARK}@example.com"
STAFF = ["read", "write", "read-tenant", "approve", "admin"]


def marked(what):
    return f"{MARK}-{what}"


@tool(approval=True)
def refund(order: str):
    """Refunds an order."""
    return f"refunded {order}"


def model(request):
    said = request.said("user")[-1]
    return (
        f"done: {said}"
        if request.said("tool") or not request.tools
        else Reply(calls=[("refund", {"order": said})])
    )


@agent
async def spender(ctx, prompt):
    ctx.report_usage(cost_micros=ctx.params.get("cost", 100))
    return prompt


@agent
async def worker(ctx, prompt):
    ctx.update_state({prompt: prompt})
    ctx.emit(prompt)
    ctx.report_usage(cost_micros=100)
    await ctx.step(prompt, lambda: prompt * 200)
    await ctx.step("large", lambda: prompt * 20_000)
    await ctx.step("file", lambda: File(prompt.encode() * 99, name=prompt))
    await ctx.spawn_many(spender, [prompt] * 2, labels={prompt: prompt})
    raise ValueError(prompt)


@agent
async def busy(ctx, prompt):
    await ctx.spawn(listener, prompt, mode="detach")
    try:
        while True:
            ctx.emit(prompt)
            await ctx.step("work", asyncio.sleep, 0.05, prompt)
    finally:
        await ctx.step("clean up", ctx.deps, prompt)


@agent
async def listener(ctx, prompt):
    ctx.report_usage(cost_micros=100)
    await ctx.receive()
    await ctx.continue_as_new()


@agent
async def lacking(ctx, prompt):
    await ctx.secret(prompt)


@agent
async def asker(ctx, prompt):
    try:
        answer = await ctx.ask(prompt)
    except Declined:
        if prompt == "fail":
            raise
        answer = "no"
    await ctx.receive()
    return (
        answer if answer == "no" else f"{len(answer['text'])} {await ctx.step('read', read, answer['file'])}"
    )


async def read(file):
    return (await file.read()).decode()


def prune(db):
    with closing(open_database(db)) as database:
        pruner = Pruner(Log(database), time.time_ns() // 1000, dry_run=False)
        return pruner.trees(2**62, 0), pruner.segments(2**62)


def has_term(db, word):
    """In any of FTS5's segments, which store only what a term does not share with the one before it."""
    ending = search.terms(word)[3:].encode()
    return any(ending in block for (block,) in sql(db, f"SELECT block FROM {search.FTS}_data"))


def rebuild(db):
    with closing(open_database(db)) as database:
        read_models.clear(database)
        Log(database).project()


@pytest.fixture
async def replica(monkeypatch, launch):
    """Starts one, with a model and a webhook. Its `deps` is what a clean-up calls."""
    provider, receiver = launch(Provider(model)), launch(Receiver())
    monkeypatch.setenv("RUNTREE_WEBHOOK_SECRET", SECRET)
    monkeypatch.setattr(snapshots, "SNAPSHOT_AFTER_DELTAS", 1)
    monkeypatch.setattr(snapshots, "BYTES_PER_DELTA", 2**30)
    monkeypatch.setattr(commands, "FORWARD_SECONDS", 4)
    receiver.script = lambda text: 500
    settings = {
        "model": "fake",
        "providers": {"loopback": {"base_url": provider.url}},
        "models": {"fake": {"id": "loopback:fake", "input_price": 2, "output_price": 10}},
        "webhook": {"url": f"http://127.0.0.1:{receiver.server_port}/"},
        "rest_after_seconds": 0.2,
        "secrets_key": Fernet.generate_key().decode(),
    }
    members = refund, spender, worker, busy, listener, lacking, asker
    async with AsyncExitStack() as stack:
        yield lambda db, **more: stack.enter_async_context(runtree.embed(*members, db=db, **settings | more))


async def fill_in_everything(db, user, staff):
    """Returns a run that stays at work."""
    labels = {marked("label"): marked("value")}
    await user.run(spender, marked("pruned"), labels=labels, idempotency_ttl=0.001)
    looping = await user.start(listener, marked("segments"), labels=labels)
    await looping.send(marked("text"), data={marked("k"): marked("v")}, idempotency_key=marked("message"))
    await events_until(looping, "continued")
    assert await asyncio.to_thread(prune, db) == (1, 1)
    await looping.send(marked("text"), idempotency_key=marked("kept"))
    await looping.send(marked("unread"), topic=marked("topic"))

    file = File(marked("upload").encode() * 99, name=marked("file"), media_type=f"text/{MARK}")
    await user.upload_file(File(marked("kept").encode()))
    options = {"params": {marked("param"): file}, "labels": labels, "idempotency_key": marked("key")}
    failed = await user.start(worker, marked("prompt"), output_schema={"title": marked("schema")}, **options)
    assert marked("prompt") in (await failed.result()).error.message
    await (await failed.fork(idempotency_key=marked("retry"))).result()
    await (await failed.fork(at_sequence=4)).result()

    turn = await user.start("general", marked("turn"), tools=["refund"], conversation=marked("talk"))
    await user.answer(
        (await question_of(user, turn)).question_id, {"order": marked("edit")}, comment=marked("why")
    )
    await turn.result()
    for text in ("asking", "queued"):
        turn = await user.start("general", marked(text), tools=["refund"], conversation=marked("talk"))

    outside = await user.start("external", marked("outside"))
    await outside.spawn([Spec(spender, marked("child") * 2000)] * 12, request_id=marked("request"))
    await outside.finish(error=marked("error"))
    await user.put_secret(f"{MARK}_name", marked("secret"))
    await user.put_secret("everybodys", "the tenant's", for_tenant=True)
    await question_of(user, await user.start(lacking, f"{MARK}_missing"))
    await user.run(spender, marked("large prompt") * 9000)
    await rests(db, await user.start(asker, marked("question")))

    await user.create_schedule("shared", "@yearly", spender, marked("namesake"))
    await user.delete_schedule("shared")
    await staff.create_schedule("shared", "@yearly", spender, "theirs")
    await user.create_schedule(marked("old"), "@yearly", spender, marked("old") * 9000)
    await user.delete_schedule(marked("old"))
    await user.create_schedule(marked("often"), "* * * * * *", spender, marked("slot"), labels=labels)
    await user.trigger_schedule(marked("often"))
    await (await user.delete_runs(labels={marked("filter"): marked("filter")})).result()

    working = await user.start(busy, marked("busy"))
    await eventually(lambda: sql(db, f"SELECT 1 FROM snapshots WHERE originator_id = '{working.run_id}'"))
    for table in ("run_rows", "deliveries", "blobs"):
        await eventually(lambda table=table: sql(db, f"SELECT 1 FROM {table}"))
    return working


async def answer_for_another(user, other):
    """Returns the other's runs: two that completed, one that failed of the refusal, and two live ones."""
    runs = [await other.start("general", f"order {n}", tools=["refund"]) for n in (1, 2)]
    runs += [await other.start(asker, prompt) for prompt in ("fail", "refused", "approved")]
    for run, approve in zip(runs, (True, False, False, False, True), strict=True):
        value = {"text": "y" * 70_000, "file": File(b"given")} if run is runs[-1] else None
        question = await question_of(other, run)
        await user.answer(question.question_id, value, approve=approve, comment=marked("comment"))
    await asyncio.gather(*(run.result() for run in runs[:3]))
    await (await runs[1].fork()).result()
    return runs


async def nothing_is_left(db, first, second, elsewhere):
    user, other = first.as_user("t", USER, STAFF), second.as_user("t", "other")
    staff = second.as_user("t", "staff", STAFF)
    namesake = await second.as_user("u", "stranger").run(spender, "another tenant's")
    working = await fill_in_everything(db, user, staff)
    theirs = await answer_for_another(user, other)
    await second.as_user("t", USER).handle(working.run_id).send(marked("inbox"), topic="none")
    lengths = [len(await all_events(run)) for run in theirs[:3]]
    spent = (await staff.usage()).total.cost_micros
    assert traces(db, MARK, elsewhere=elsewhere())
    # The index has the mark as a word, and SQLite's has that word's checksum.
    assert {run.user async for run in staff.list_runs(text=MARK)} == {USER, "other"}
    assert db.startswith("postgres") or has_term(db, MARK)

    would = (await (await staff.delete_user(USER, dry_run=True)).result()).structured
    result = await (await second.as_user("t", USER).delete_user(USER, idempotency_key=marked("job"))).result()
    assert result.status == Status.COMPLETED, result.error
    assert result.structured["trees"] > would["trees"] >= 12
    assert {counts[name] for counts in (result.structured, would) for name in ("schedules", "secrets")} == {1}
    assert [secret.name for secret in await staff.list_secrets(for_tenant=True)] == ["everybodys"]
    assert traces(db, MARK, elsewhere=elsewhere()) == {}
    assert db.startswith("postgres") or not has_term(db, MARK)
    assert [run async for run in staff.list_runs(text=MARK)] == []
    assert theirs[2].run_id in [run.run_id async for run in staff.list_runs(text="somebody refused")]
    usage = await staff.usage("user")
    assert [row.user for row in usage.rows] == ["", "other"]
    assert usage.total.cost_micros >= spent

    await asyncio.to_thread(rebuild, db)
    assert await staff.usage("user") == usage
    assert [len(await all_events(run)) for run in theirs[:3]] == lengths
    assert (await theirs[2].result()).error.message == "somebody refused"
    for run in theirs[3:]:
        await run.send()
    assert [(await run.result()).final_text for run in theirs[3:]] == ["no", "70000 given"]
    assert (await staff.get_schedule("shared")).spec.prompt == "theirs"
    assert [each.name async for each in staff.list_schedules()] == ["shared"]
    assert (await second.as_user("u", "stranger").handle(namesake.run_id).result()).final_text
    assert traces(db, MARK, elsewhere=elsewhere()) == {}


def starting_more(clients):
    """A clean-up during which the user starts another run."""

    async def clean_up(prompt):
        await clients[0].as_user("t", USER).start(listener, prompt)

    return clean_up


async def test_no_mark_of_a_deleted_user_is_left_in_sqlite(sqlite, replica):
    clients = []
    clients.append(await replica(sqlite, deps=starting_more(clients)))
    await nothing_is_left(sqlite, *clients * 2, list)


@pytest.mark.slow
async def test_no_mark_is_left_in_postgres_or_the_bucket_behind_two_replicas(
    postgres, bucket, replica, monkeypatch
):
    for name, value in bucket.env.items():
        monkeypatch.setenv(name, value)
    db, clients = postgres.new_database(), []
    clients += [await replica(db, deps=starting_more(clients), blobs=bucket.url) for _ in range(2)]
    await nothing_is_left(db, *clients, lambda: bucket.objects().values())
    assert sorted(map(len, bucket.objects().values()))[0] == len(b"given")


async def test_a_deletion_waits_for_blobs_that_are_away_and_only_an_admin_can_stop_it(
    sqlite, replica, tmp_path
):
    client = await replica(sqlite, blobs=str(folder := tmp_path / "blobs"))
    user = client.as_user("t", USER)
    await user.upload_file(File(MARK.encode()))
    away = folder.rename(tmp_path / "away")
    job = await user.delete_user(USER)

    async def is_waiting():
        return "is not answering" in (await job.get()).result.state_payload.json

    await eventually(is_waiting)
    with pytest.raises(AccessDenied):
        await job.cancel()
    away.rename(folder)
    assert (await job.result()).structured == {"trees": 0, "schedules": 0, "files": 1, "secrets": 0}
    assert not list(folder.iterdir())


async def test_the_daily_cap_still_counts_what_a_deleted_user_spent(sqlite, replica):
    async with runtree.embed(spender, db=sqlite) as client:
        await client.as_user("t", USER).run(spender, params={"cost": 10**6})
        await (await client.as_user("t", USER).delete_user(USER)).result()
    await asyncio.to_thread(rebuild, sqlite)
    client = await replica(sqlite, tenants={name: {"max_cost_micros_per_day": 10**6} for name in "tu"})
    results = [await client.as_user(name, "other").run("general", "hello") for name in "tu"]
    assert [result.stop_reason for result in results] == ["daily_cap", "finished"]


async def test_a_live_run_forgets_who_answered_and_namesakes_keep_their_names(new_db):
    at_work, may_end, db = [], asyncio.Event(), new_db()

    async def work():
        at_work.append(1)
        await may_end.wait()

    @agent
    async def asks_twice(ctx, prompt):
        with suppress(Declined):
            await ctx.ask("One?")
        await ctx.step("work", work)
        await ctx.ask("Two?")

    async def refused_by(tenant, *users):
        run = await client.as_user(tenant, "other").start(asks_twice)
        for count, user in enumerate(users, 1):
            asked = (await events_until(run, "question_asked", count))[-1].question_asked
            await client.as_user(tenant, user, STAFF).answer(asked.question_id, approve=False)
        return run

    async def says(words):
        with pytest.raises(runtree.RuntreeError) as refused:
            await client.as_user("t", "other").answer(f"{live.run_id}-q1", "late")
        return words in refused.value.message

    async with runtree.embed(asks_twice, spender, db=db) as client:
        stranger = client.as_user("u", "al")
        await stranger.run(spender, idempotency_ttl=0.001)
        await stranger.create_schedule("yearly", "@yearly", spender)
        await eventually(lambda: prune(db)[0])
        live = await refused_by("t", "al")
        await eventually(lambda: at_work)
        await (await client.as_user("t", "al").delete_user("al")).result()
        may_end.set()
        await eventually(lambda: says("somebody refused"))
        assert at_work == [1]

        runs = [await refused_by("t", "al", "sal"), await refused_by("u", "al", "al")]
        await asyncio.gather(*(run.result() for run in runs))
        await (await client.as_user("t", "al").delete_user("al")).result()
        assert [(await run.result()).error.message for run in runs] == ["sal refused", "al refused"]
        assert (await stranger.usage()).total.cost_micros == 100
        assert (await stranger.get_schedule("yearly")).user == "al"


@pytest.mark.slow
async def test_a_deletion_that_crashes_after_any_of_its_steps_still_leaves_nothing(sqlite, monkeypatch):
    in_store, left, crashed = Job.in_store, [0], asyncio.Event()

    async def crashing(*args):
        answer = await in_store(*args)
        left[0] -= 1
        if not left[0]:
            client._engine.abort()
            crashed.set()
            await asyncio.Future()
        return answer

    async def give_a_user_something_of_each_kind(user, other):
        await user.start("external", MARK, conversation=MARK)
        await (await user.start("external", MARK, conversation=MARK)).fork(at_sequence=1)
        await user.create_schedule(MARK, "@yearly", spender)
        await user.upload_file(File(MARK.encode()))
        run = await other.start(asker, "fail")
        await user.answer((await question_of(other, run)).question_id, approve=False)
        await run.result()

    monkeypatch.setattr(Job, "in_store", crashing)
    for steps in itertools.count(1):
        async with runtree.embed(spender, asker, db=sqlite, drain_seconds=0) as client:
            user = client.as_user("t", USER, STAFF)
            await give_a_user_something_of_each_kind(user, client.as_user("t", "other"))
            crashed.clear()
            left[0], job = steps, await user.delete_user(USER)
            waits = [asyncio.ensure_future(each) for each in (crashed.wait(), job.result())]
            for wait in (await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED))[1]:
                wait.cancel()
        async with runtree.embed(spender, asker, db=sqlite) as client:
            result = await client.as_user("t", USER).handle(job.run_id).result()
            assert (steps, result.status, traces(sqlite, MARK)) == (steps, Status.COMPLETED, {})
        if not crashed.is_set():
            break
    assert steps > 15


async def test_deletions_cannot_keep_sqlite_writing_its_file_anew(sqlite, monkeypatch):
    compacted = Mock()
    monkeypatch.setattr(SQLite, "compact", compacted)
    monkeypatch.setattr(deletions, "COMPACTING_SHARE_OF_TIME", 1e-12)

    async def waits(job):
        return "written anew" in (await job.get()).result.state_payload.json

    async with runtree.embed(spender, db=sqlite) as app:
        await (await app.as_user("t", "ann").delete_user("ann")).result()
        jobs = [await app.as_user("t", name).delete_user(name) for name in ("bob", "cy")]
        for job in jobs:
            await eventually(partial(waits, job))
        assert compacted.call_count == 1

        monkeypatch.setattr(deletions, "COMPACTING_SHARE_OF_TIME", 1)
        assert [(await job.result()).status for job in jobs] == [Status.COMPLETED] * 2
        assert compacted.call_count == 2
