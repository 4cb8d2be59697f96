"""The webhook's `run.ended`, and each tenant's own webhook."""

import json
from base64 import b64encode

import pytest

import runtree
from runtree import Spec, agent
from runtree.errors import SetupError
from runtree_service.doors.webhook import read_keys, sign
from tests.support.receiver import SECRET, Receiver
from tests.support.server import sql
from tests.support.waiting import eventually

OWN_SECRET = b64encode(b"another secret, for one tenant").decode()
BOTH = ["question.asked", "run.ended"]


@agent
async def work(ctx, prompt):
    ctx.label(depth=str(ctx.run_id.count(".")))
    match prompt:
        case "parent":
            await ctx.spawn_many([Spec("work")])
            return "é" * 100_000
        case "fail":
            raise ValueError("no stock")
        case "ask":
            await ctx.ask("Go on?")
    return "done"


@pytest.fixture
def receiver(monkeypatch):
    monkeypatch.setenv("RUNTREE_WEBHOOK_SECRET", SECRET)
    monkeypatch.setenv("ACME_HOOK", OWN_SECRET)
    with Receiver() as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        yield server


def told(receiver):
    return [json.loads(body) for _, _, body in receiver.posts]


async def test_only_roots_that_end_from_now_on_are_posted_in_a_small_body_until_it_is_taken(receiver, new_db):
    db, hook = new_db(), {"url": receiver.url, "retry_seconds": 0.05}
    async with runtree.embed(work, db=db, webhook=hook) as client:
        old = await client.run("work")
    receiver.script = lambda _: 500
    async with runtree.embed(work, db=db, webhook=hook | {"events": BOTH}) as client:
        await (await client.delete_runs(old.run_id)).result()
        parent = await client.run("work", "parent", labels={"order": "7"})
        await (await client.handle(parent.run_id).fork(rehearsal=True)).result()
        failed = await client.run("work", "fail")
        await eventually(lambda: len({headers["webhook-id"] for _, headers, _ in receiver.posts}) >= 2)
    receiver.script, receiver.posts = lambda _: 204, []
    sql(db, "UPDATE deliveries SET due_at = 0")
    async with runtree.embed(work, db=db, webhook=hook | {"events": BOTH}):
        await eventually(lambda: not sql(db, "SELECT 1 FROM deliveries"))
    runs = {each["data"]["rootRunId"]: each["data"]["run"] for each in told(receiver)}
    assert runs.keys() == {parent.run_id, failed.run_id}
    assert {each["type"] for each in told(receiver)} == {"run.ended"}
    assert max(len(body) for _, _, body in receiver.posts) < 30_000
    large, error = runs[parent.run_id], runs[failed.run_id]["error"]
    assert (large["status"], large["labels"], large["truncated"]) == (
        "RUN_STATUS_COMPLETED",
        {"order": "7", "depth": "0"},
        True,
    )
    assert large["finalText"].startswith("éé") and "no stock" in error["message"]


@pytest.mark.parametrize("off", ["the event", "the webhook"])
async def test_runs_that_ended_while_it_was_off_are_not_posted_when_it_is_on_again(receiver, new_db, off):
    db, on, posted = new_db(), {"url": receiver.url, "events": BOTH}, []
    for hook in (on, {"url": receiver.url} if off == "the event" else {}, on):
        async with runtree.embed(work, db=db, webhook=hook) as client:
            run_id = (await client.run("work")).run_id
            if hook is on:
                posted.append(run_id)
                await eventually(lambda: posted[-1] in str(told(receiver)))
                await eventually(lambda: not sql(db, "SELECT 1 FROM deliveries"))
    assert {each["data"]["rootRunId"] for each in told(receiver)} == set(posted)


@pytest.mark.parametrize("is_shared", [True, False])
async def test_a_tenants_events_go_only_to_its_own_address_under_its_own_secret(receiver, sqlite, is_shared):
    own = {"url": f"{receiver.url}/acme", "secret_env": "ACME_HOOK", "events": BOTH}
    shared = {"url": f"{receiver.url}/all"} if is_shared else {}
    async with runtree.embed(work, db=sqlite, webhook=shared, tenants={"acme": {"webhook": own}}) as engine:
        for tenant in ("globex", "acme"):
            await engine.as_user(tenant, "carol").run("work")
            await engine.as_user(tenant, "carol").start("work", "ask")
        await eventually(lambda: len(receiver.posts) >= 2 + is_shared)
    posts = [
        (post[0], each["data"]["tenant"], each["type"])
        for post, each in zip(receiver.posts, told(receiver), strict=True)
    ]
    expected = [("/acme", "acme", name) for name in BOTH] + [("/all", "globex", "question.asked")] * is_shared
    assert sorted(posts) == expected
    for path, headers, body in receiver.posts:
        keys = read_keys(OWN_SECRET if path == "/acme" else SECRET)
        assert headers["webhook-signature"] == sign(
            keys, headers["webhook-id"], headers["webhook-timestamp"], body
        )


async def test_a_tenants_webhook_without_its_secret_stops_the_start(receiver, sqlite):
    tenants = {"acme": {"webhook": {"url": receiver.url, "secret_env": "NOT_SET"}}}
    with pytest.raises(SetupError, match="needs NOT_SET"):
        async with runtree.embed(work, db=sqlite, tenants=tenants):
            pass
