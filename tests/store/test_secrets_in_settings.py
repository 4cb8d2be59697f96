"""`${secret:NAME}` in an MCP server's headers, and as a provider's key."""

import json
from contextlib import asynccontextmanager

import pytest
from cryptography.fernet import Fernet

import runtree
from runtree import SetupError
from runtree_service.agents.tools import mcp_users
from runtree_service.embedding import read_settings
from tests.support.in_process import question_of, rests
from tests.support.mcp_accounts import accounts
from tests.support.obedient import answers, obey, orders, told
from tests.support.provider import Provider, Reply
from tests.support.waiting import all_events

KEY = Fernet.generate_key().decode()
# What looks like a variable in a secret must be sent as it is.
TOKENS = {"ann-0123456789": "ann", "bob-$HOME-456789": "bob", "ann-9876543210": "ann"}
WHOAMI, DELETE = ("mcp__crm__whoami", {}), ("mcp__crm__delete_all", {})
AGENTS = {
    "clerk": "tools: mcp__crm",
    "narrow": "tools: mcp__crm__whoami",
    "barred": "tools: mcp__crm__*\ndisallowed_tools: mcp__crm__delete_*",
    "guarded": "tools: mcp__crm\napproval: mcp__crm__delete_all",
}


@pytest.fixture
def crm(sqlite, tmp_path):
    @asynccontextmanager
    async def open_all(**table):
        for name, rules in AGENTS.items():
            (tmp_path / f"{name}.md").write_text(f"---\n{rules}\n---\n")
        with Provider(obey) as model:
            settings = {
                "providers": {"local": {"base_url": model.url}},
                "model": "local:m",
                "agents": tmp_path,
            }
            async with accounts(TOKENS) as (url, requests):
                mcp = {"crm": {"url": url, "headers": {"Authorization": "Bearer ${secret:crm}"}, **table}}
                settings |= {"db": sqlite, "mcp": mcp, "secrets_key": KEY, "rest_after_seconds": 0.05}
                async with runtree.embed(**settings) as app:
                    app.ann, app.bob = app.as_user("acme", "ann"), app.as_user("acme", "bob")
                    await app.ann.put_secret("crm", "ann-0123456789")
                    yield app, model, requests

    return open_all


async def test_each_user_has_their_own_session_and_tools_and_their_token_is_masked(crm, sqlite):
    async with crm() as (app, model, requests):
        assert await told(app.ann, "clerk", WHOAMI, DELETE) == ["ann with Bearer ***", "deleted"]
        run = await app.bob.start("clerk", orders(WHOAMI, DELETE))
        assert (await question_of(app.bob, run)).secret == "crm"
        await rests(sqlite, run)
        await app.bob.put_secret("crm", "bob-$HOME-456789")
        whoami, delete = answers(await run.result())
        assert (whoami, delete[:23]) == ("bob with Bearer ***", "Error: you may not call")
        assert model.requests[-1].tools == ["mcp__crm__whoami"]
    assert len(set(requests)) == len({connection for _, connection in requests})
    assert "456789" not in json.dumps([request.body for request in model.requests])


async def test_an_agent_files_rules_hold_for_each_users_own_tools(crm):
    async with crm() as (app, model, _):
        for name in ("narrow", "barred"):
            await app.ann.run(name, "Hello.")
            assert model.requests[-1].tools == ["mcp__crm__whoami"]
        assert await told(app.ann, "general", DELETE, tools=["mcp__crm__*"]) == ["deleted"]
        run = await app.ann.start("guarded", orders(DELETE))
        assert (await question_of(app.ann, run)).tool == "mcp__crm__delete_all"


@pytest.mark.slow
async def test_a_refusal_goes_without_the_server_and_a_wrong_token_fails_until_it_is_replaced(crm):
    async with crm() as (app, model, _):
        run = await app.bob.start("clerk", "Hello.")
        await app.bob.answer((await question_of(app.bob, run)).question_id, approve=False)
        assert (answers(await run.result()), model.requests[-1].tools) == ([], [])
        await app.bob.put_secret("crm", "bob-is-mistaken")
        run = await app.bob.start("clerk", orders(WHOAMI))
        error = (await run.result()).error
        assert error.reason == "TOOL_ERROR"
        assert error.message.endswith("(HTTP 401, so it refuses the credentials: put the secret crm again)")
        await app.bob.put_secret("crm", "bob-$HOME-456789")
        assert answers(await (await run.fork()).result()) == ["bob with Bearer ***"]


@pytest.mark.slow
async def test_the_longest_idle_session_is_closed_to_make_room(crm, monkeypatch):
    closed, close = [], mcp_users.Server.close
    monkeypatch.setattr(mcp_users.Server, "close", lambda it: closed.append(it.secrets["crm"]) or close(it))
    async with crm(max_sessions=1) as (app, *_):
        for token in ("ann-0123456789", "ann-0123456789", "ann-9876543210"):
            await app.ann.put_secret("crm", token)
            assert await told(app.ann, "clerk", WHOAMI) == ["ann with Bearer ***"]
        assert closed == ["ann-0123456789"]


@pytest.mark.parametrize(
    "api", ["openai-chat", *(pytest.param(it, marks=pytest.mark.slow) for it in ("openai", "anthropic"))]
)
async def test_each_user_pays_with_their_own_key_and_a_provider_that_quotes_it_is_masked(
    sqlite, api, monkeypatch
):
    def key_of(request):
        return request.headers.get("x-api-key") or request.headers["authorization"].removeprefix("Bearer ")

    def script(request):
        status = 401 if key_of(request).startswith("bad") else 200
        return Reply(f"your key is {key_of(request)}.", status=status, headers={"Set-Cookie": "session=1"})

    monkeypatch.setenv("OPENAI_API_KEY", "the-servers-own")
    monkeypatch.setenv("OPENAI_ORG_ID", "the-servers-own")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "the-servers-own")
    with Provider(script) as model:
        url = model.url.removesuffix("/v1") if api == "anthropic" else model.url
        providers = {api: {"base_url": url, "api_key": "${secret:llm}"}}
        async with runtree.embed(db=sqlite, secrets_key=KEY, providers=providers, model=f"{api}:m") as app:
            for name in ("ann", "bob", "bad"):
                run = await (user := app.as_user("acme", name)).start("general", "Hello.")
                await question_of(user, run)
                await user.put_secret("llm", f"{name}-0123456789")
                result, events = await run.result(), await all_events(run)
                assert "your key is ***." in (result.error.message if name == "bad" else result.final_text)
                assert "0123456789" not in repr(events) + "".join(e.output_delta.text for e in events)
    assert [key_of(request) for request in model.requests] == [
        f"{n}-0123456789" for n in ("ann", "bob", "bad")
    ]
    assert not any("cookie" in each.headers or "the-servers-own" in repr(each) for each in model.requests)


async def test_a_fallback_whose_key_the_user_lacks_is_passed_over(sqlite):
    with Provider(lambda request: Reply(status=401)) as model:
        providers = {
            "own": {"base_url": model.url},
            "paid": {"base_url": model.url, "api_key": "${secret:llm}"},
        }
        models = {"first": {"id": "own:m", "fallback_models": ["paid:m"]}}
        async with runtree.embed(db=sqlite, secrets_key=KEY, providers=providers, models=models) as app:
            error = (await app.run("general", "Hello.", model="first")).error
    assert error.message.endswith("paid:m was passed over: it needs the secret llm")


@pytest.mark.parametrize(
    "wrong",
    [
        {"providers": {"openai": {"api_key": "sk-0123456789"}}},
        {"providers": {"openai": {"api_key": "${secret:a}", "api_key_env": "A"}}},
        {"mcp": {"a": {"command": "a", "env": {"A": "${secret:a}"}}}},
        {"mcp": {"a": {"url": "http://127.0.0.1/${secret:a}"}}},
        {"mcp": {"a": {"url": "http://127.0.0.1", "headers": {"A": "${secret: a}"}}}},
    ],
)
def test_a_secret_where_it_would_not_work_is_refused(wrong):
    with pytest.raises(SetupError, match=r"api_key|only in the headers") as refused:
        read_settings(wrong)
    assert "0123456789" not in str(refused.value)
