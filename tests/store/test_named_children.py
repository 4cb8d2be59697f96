"""A child that is spawned under a name remembers across its parent's turns."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from runtree import Status, agent
from tests.support.in_process import question_of, rests, serve
from tests.support.models import call, cast
from tests.support.provider import Provider
from tests.support.server import runtree

pytestmark = pytest.mark.slow

broken = set()


@agent
async def tally(ctx, prompt):
    """Remembers each prompt. With a slash, the rest goes on to a child of its own."""
    own, _, rest = prompt.partition("/")
    if own == "ask":
        await ctx.ask("May I?")
    ctx.update_state(seen=[*ctx.state.get("seen", []), own])
    below = [(await ctx.spawn("tally", rest, conversation="below")).final_text] if rest else []
    return "/".join([" ".join(ctx.state["seen"]), *below])


@agent
async def boss(ctx, prompt):
    """Hands each word to the child that its params name."""
    to, name = ctx.params.get("to", "tally"), ctx.params.get("name", "orders")
    if ctx.params.get("detach"):
        await ctx.spawn(to, prompt, conversation=name, mode="detach")
        return ""
    results = await ctx.spawn_many(to, prompt.split(), conversation=name) if prompt else []
    if prompt in broken:
        raise OSError("not yet")
    if ctx.params.get("stay"):
        await ctx.receive()
    return results[-1].final_text if results else ""


def lead(request):
    if request.body["messages"][-1]["role"] == "tool":
        return request.said("tool")[-1].splitlines()[-1]
    entry = {"agent": "clerk", "prompt": request.said("user")[-1], "conversation": "orders"}
    return call("spawn_agents", agents=[entry])


@pytest.fixture
def office(new_db, tmp_path):
    """Each use is a new server on the same store."""
    db = new_db()
    (tmp_path / "lead.md").write_text("---\nspawnable: clerk\n---\nlead")
    (tmp_path / "clerk.md").write_text("---\n---\nclerk")
    broken.clear()

    @asynccontextmanager
    async def opened():
        providers = {"loopback": {"base_url": provider.url}}
        async with serve(
            db, boss, tally, agents=str(tmp_path), model="loopback:fake", providers=providers
        ) as it:
            yield it

    opened.db = db
    with Provider(cast(lead=lead, clerk=lambda request: " ".join(request.said("user")))) as provider:
        yield opened


async def turn(client, prompt, who="boss", conversation="c", **params):
    result = await client.run(who, prompt, conversation=conversation, params=params, idempotency_ttl=0.01)
    return result.final_text


@pytest.mark.parametrize(("who", "params"), [("lead", {}), ("boss", {"to": "clerk"}), ("boss", {})])
async def test_a_named_child_remembers_across_turns_restarts_and_prunes(office, who, params):
    async with office() as client:
        assert await turn(client, "a", who, **params) == "a"
        assert await turn(client, "") == ""
        assert await turn(client, "other", name="returns") == "other"
        assert await turn(client, "apart", who, conversation="d", **params) == "apart"
        assert await turn(client, "b", who, **params) == "a b"
        live = await client.start("tally", "ask", conversation="c")
        await question_of(client, live)
    await asyncio.to_thread(runtree, "prune", "--db", office.db, "--older-than", "0s", check=True)
    async with office() as client:
        await client.handle(live.run_id).cancel()
        assert await turn(client, "c", who, **params) == "a b c"
        assert await turn(client, "anew", who, conversation="d", **params) == "anew"


async def test_a_named_child_remembers_its_own_named_children(office):
    async with office() as client:
        assert await turn(client, "a/x b/y") == "a b/x y"
        assert await turn(client, "c/z") == "a b c/x y z"


async def test_a_retry_reuses_named_children_with_their_memory_and_a_fork_leaves_no_trace(office):
    async with office() as client:
        await turn(client, "a/x")
        broken.add("b/y c/z")
        failed = await client.start("boss", "b/y c/z", conversation="c")
        assert (await failed.result()).status == Status.FAILED
        broken.clear()
        retry = await failed.fork()
        assert (await retry.result()).final_text == "a b c/x y z"
        assert (await retry.get()).result.reused.runs == 4
        assert (await (await retry.fork(at_sequence=3)).result()).final_text == "a b c/x y z"
        assert await turn(client, "d/w") == "a b c d/x y z w"


async def test_a_model_that_a_retry_took_whole_still_has_its_earlier_turns(office):
    async with office() as client:
        await turn(client, "a", to="lead")
        broken.add("b c")
        failed = await client.start("boss", "b c", conversation="c", params={"to": "lead"})
        await failed.result()
        broken.clear()
        await (await failed.fork()).result()
        assert await turn(client, "d", to="lead") == "a b c d"


async def test_a_named_child_waits_for_one_that_an_earlier_turn_left_at_work_and_says_so(office):
    async with office() as client:
        first = await client.start("boss", "ask", conversation="c", params={"detach": True})
        asked = await question_of(client, first)
        await rests(office.db, first)
        second = await client.start("boss", "skipped b", conversation="c", params={"stay": True})
        events = second.events(include_descendants=True)
        queued = await anext(event async for event in events if event.queued.question_id)
        assert (queued.run_id, queued.queued.question_id) == (f"{second.run_id}.1", asked.question_id)
        await client.handle(queued.run_id).cancel()
    async with office() as client:
        await client.answer(asked.question_id, "yes")
        await rests(office.db, second)
        await client.handle(second.run_id).send("go")
        assert (await client.handle(second.run_id).result()).final_text == "ask b"
