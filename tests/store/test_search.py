"""Searching runs for words."""

import asyncio
from contextlib import aclosing

import pytest

import runtree
from runtree import InvalidRequest, Unavailable, adapters, agent, tool
from runtree_projections import search, words
from runtree_service.doors import local
from runtree_service.engine.reading import search_index
from runtree_service.store.searching import indexing
from tests.store.test_deleting import done
from tests.store.test_deleting_users import prune, rebuild
from tests.stored.samples import restored
from tests.support.provider import Provider, Reply
from tests.support.server import sql
from tests.support.traces_left import traces
from tests.support.waiting import events_until, eventually

PROMPTS = {
    "order": "Refund order A-10293, please.",
    "other order": "A refund of B-10293 and A-102930",
    "email": "Write to Ann.Lee+shop@example.com",
    "other email": "Ann Lee asks about shop@example.com",
    "url": "See https://example.org/orders/77?ref=a_b#top",
    "accents": "Cafe\u0301 STRASSE in Łódź, \uff21\uff22\uff23",
    "cjk": "请为订单A-555退款 注文をキャンセル 주문을 취소",
    "other cjk": "单订",
    "scripts": "ЖИЛЬЁ किताब",
    "syntax": "NOT near 100% 'sure'\0!",
    "long": "f" * 5000,
}
FINDS = {
    "A-10293": ["order"],
    "10293": ["order", "other order"],
    "please REFUND": ["order"],
    "refund absent": [],
    "refun": [],
    "refun*": [],
    "ann.lee+shop@example.com": ["email"],
    "https://example.org/orders/77?ref=a_b": ["url"],
    "example.org": ["url"],
    "café straße lodz abc": ["accents"],
    "订单 a-555": ["cjk"],
    "订单": ["cjk"],
    "キャンセル 주문": ["cjk"],
    "жильё किताब": ["scripts"],
    "कताब": [],
    'NOT "near" (100%) sure:* & | !': ["syntax"],
    "refund OR sure": [],
    "f" * 201: [],
    "f" * 128: ["long"],
}


@agent
async def quiet(ctx, prompt):
    return "ok"


@agent
async def answers(ctx, prompt):
    await ctx.step("private", lambda: "stepword")
    await ctx.spawn(quiet, "childword " + "filler " * 200)
    await ctx.spawn(quiet, "filler " * 15_000 + "deepword " + "filler " * 15_000 + "beyondword")
    if prompt == "fail":
        raise ValueError("errorword")
    return {"said": "first\nanswerwörd"}


@agent
async def listens(ctx, prompt):
    await ctx.receive("next")
    await ctx.continue_as_new("secondword")


@agent
async def adapted(ctx, prompt):
    await adapters.tool_call("look_up", {"order": "C-1"}, lambda: {"status": "shipped"})


@tool
def track(parcel: str):
    """Tracks a parcel."""
    return "in Rotterdam"


def embed(db, **settings):
    return runtree.embed(quiet, answers, listens, adapted, track, db=db, drain_seconds=0, **settings)


async def found(client, text, **filters):
    return sorted([run.run_id async for run in client.list_runs(text=text, **filters)])


async def test_both_databases_find_what_people_search_for_and_search_text_stays_text(new_db):
    async with embed(new_db()) as client:
        names = {(await client.run(quiet, prompt)).run_id: name for name, prompt in PROMPTS.items()}
        assert {text: sorted(map(names.get, await found(client, text))) for text in FINDS} == FINDS
        for text in ("%", "  ", "a\0", "a" * 257, " ".join(map(str, range(33)))):
            with pytest.raises(InvalidRequest):
                await found(client, text)


async def test_inputs_answers_errors_and_large_and_borrowed_values_are_found_also_after_a_rebuild(
    new_db, monkeypatch
):
    async with embed(db := new_db()) as client:
        good = (await client.run(answers, "promptword", params={"a": ["paramword"]})).run_id
        bad = (await client.run(answers, "fail")).run_id
        retry = (await (await client.handle(bad).fork()).result()).run_id
        wanted = {
            "promptword paramword answerword": [good],
            "promptword-a": [],
            "errorword": [bad, retry],
            "childword": [f"{root}.1" for root in (good, bad, retry)],
            "deepword": [f"{root}.2" for root in (good, bad, retry)],
            "beyondword": [],
            "stepword": [],
        }
        assert {text: await found(client, text) for text in wanted} == wanted
        monkeypatch.setattr(indexing, "BATCH_EVENTS", 2)
        await asyncio.to_thread(rebuild, db)
        assert {text: await found(client, text) for text in wanted} == wanted


async def test_the_tool_calls_of_a_model_and_of_an_adapter_are_found(new_db, launch):
    provider = launch(
        Provider(lambda r: "done" if r.said("tool") else Reply(calls=[("track", {"parcel": "P-9"})]))
    )
    models = {"fake": {"id": "loopback:fake"}}
    async with embed(
        new_db(), model="fake", models=models, providers={"loopback": {"base_url": provider.url}}
    ) as client:
        model, adapter = await client.run("general", "where", tools=["track"]), await client.run(adapted)
        assert await found(client, "track p-9 rotterdam") == [model.run_id]
        assert await found(client, "look_up C-1 shipped") == [adapter.run_id]


async def test_a_search_finds_only_what_the_caller_may_read(sqlite):
    async with embed(sqlite) as client:
        callers = [client.as_user(*who) for who in (("t", "ann"), ("t", "bob"), ("u", "ann"))]
        runs = [(await caller.run(quiet, "shared")).run_id for caller in callers]
        assert [await found(caller, "shared") for caller in callers] == [[run] for run in runs]
        assert await found(client.as_user("t", "board", ["read-tenant"]), "shared") == runs[:2]


async def test_while_the_blobs_are_away_only_those_who_could_find_an_unread_value_cannot_search(
    new_db, tmp_path, monkeypatch
):
    monkeypatch.setattr(search_index, "GATHER_SECONDS", 1e9)
    monkeypatch.setattr(local, "RETRY_SECONDS", 0)
    folder, away = tmp_path / "blobs", tmp_path / "away"
    async with embed(db := new_db(), blobs=str(folder)) as client:
        ann, bob, rival = (client.as_user(*who) for who in (("t", "ann"), ("t", "bob"), ("u", "ann")))
        board = client.as_user("t", "board", ["read-tenant"])
        large, doomed = [(await ann.run(quiet, "filler " * 15_000 + "word")).run_id for _ in range(2)]
        small = [(await caller.run(quiet, "word")).run_id for caller in (bob, rival)]
        folder.rename(away)
        assert await found(bob, "word") + await found(rival, "word") == small
        assert await found(board, "word", user="bob") == small[:1]
        for caller in (ann, board):
            with pytest.raises(Unavailable, match="the folder that holds"):
                await found(caller, "word")
        away.rename(folder)
        await done(ann.delete_runs(doomed))
        assert sql(db, f"SELECT words_of FROM {search.UNREAD}") == [(large,)]
        assert await found(ann, "word") == [large]


async def test_a_watch_hears_of_a_run_when_it_gets_the_words(new_db):
    async with embed(new_db()) as client:
        first = await client.run(quiet, "wanted")
        await events_until(run := await client.start(listens), "receiving")
        async with aclosing(client.watch_runs(text="wanted")) as news:
            assert [each.run_id for each in (await anext(news)).runs] == [first.run_id]
            await client.run(quiet, "other")
            await run.send("the wanted one", topic="unread")
            assert [each.run_id for each in (await anext(news)).runs] == [run.run_id]


async def test_what_is_deleted_or_pruned_is_forgotten(new_db):
    async with embed(db := new_db()) as client:
        stays = await client.start(listens, "stays")
        await stays.send("segmentword", topic="next")
        await events_until(stays, "continued")
        await client.run(quiet, "Prunedword", idempotency_ttl=0.001)
        await client.run(quiet, "Deletedword")
        assert await found(client, "segmentword secondword") == [stays.run_id]
        assert await done(client.delete_runs(text="deletedword")) == {"trees": 1}
        assert not traces(db, "deletedword")
        assert await asyncio.to_thread(prune, db) == (1, 1)
        assert [await found(client, word) for word in ("prunedword", "segmentword")] == [[], []]
        assert await found(client, "secondword") == [stays.run_id]
        assert not sql(db, f"SELECT 1 FROM {search.WORDS} WHERE words LIKE '%prunedword%'")


async def test_the_index_catches_up_with_nobody_searching(sqlite, monkeypatch):
    monkeypatch.setattr(search_index, "GATHER_SECONDS", 0.01)
    async with embed(sqlite) as client:
        await client.run(quiet, "unasked")
        await client.run(quiet, "large" + "!" * 70_000)
        await eventually(lambda: len(traces(sqlite, "| unasked ", "| large ")) == 2)


@pytest.mark.parametrize("sample", ["1", "2"])
async def test_a_store_of_an_older_format_becomes_searchable(new_db, sample):
    async with embed(db := restored(new_db(), sample)) as client:
        await client.usage()
        [(tenant,), *_] = sql(db, "SELECT tenant FROM runs_v3")
        reader = client.as_user(tenant, "reader", ["read-tenant"])
        runs = [run async for run in reader.list_runs() if words.of(run.title) and len(run.title) < 80]
        assert runs
        for run in runs[:10]:
            assert run.run_id in await found(reader, run.title)
