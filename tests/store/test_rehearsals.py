"""A rehearsal makes the model calls anew, takes the rest from the record, and has no effect."""

import asyncio
import itertools
import json
from contextlib import asynccontextmanager, suppress

import pytest

from runtree import (
    AccessDenied,
    Budget,
    InvalidRequest,
    Status,
    WrongState,
    adapters,
    agent,
    step,
    testing,
    tool,
)
from runtree.testing import ToolCall
from tests.support import sandbox
from tests.support.provider import Provider
from tests.support.waiting import all_events, eventually, of_kind

DAY = 86_400
done = []


@pytest.fixture(autouse=True)
def nothing_done():
    done.clear()


def pay(cents):
    done.append(f"pay {cents}")
    return f"paid {cents}"


@step(read_only=True)
def look(what):
    done.append(f"look {what}")
    return f"saw {what}"


@step(read_only=True)
async def delegate():
    with suppress(Exception):  # As a framework does, to tell its model.
        await adapters.tool_call("pay", {}, lambda: pay(1))


@tool(approval=True)
def refund(order: int, cents: int) -> str:
    return pay(cents)


@tool(read_only=True)
def find(order: int) -> str:
    return look(order)


@asynccontextmanager
async def desk(folder, replies, *members, **settings):
    """A model agent whose replies are the list's, by turn."""
    (folder / "desk.md").write_text("---\ntools: find, refund, ask_user\nspawnable: desk\n---\nHelp.")

    def model(request):
        mine = replies[request.prompt[0]] if isinstance(replies, dict) else replies
        turn = sum(each["role"] == "assistant" for each in request.messages)
        said = [each["content"] for each in request.messages if each["role"] in ("tool", "user")]
        return mine[turn] if turn < len(mine) else " | ".join(said)

    async with testing.simulate(find, refund, *members, model=model, agents=folder, **settings) as sim:
        yield sim


async def answered(client, run, value=None, **how):
    async def asked():
        return [question async for question in client.list_questions(run.run_id)]

    await client.answer((await eventually(asked))[0].question_id, value, **how)
    return await run.result()


async def rehearsed(run, **options):
    done.clear()
    return await (await run.fork(rehearsal=True, **options)).result()


async def test_model_calls_are_new_and_tools_come_from_the_record_by_name_and_arguments(tmp_path, new_db):
    replies = [ToolCall("find", {"order": 1}), ToolCall("refund", {"order": 1, "cents": 5})]
    async with desk(tmp_path, replies, db=new_db()) as sim:
        await answered(sim, run := await sim.start("desk", "Hi"))
        replies[:] = [
            ToolCall("refund", {"cents": 5, "order": 1}),
            *(ToolCall("find", {"order": n}) for n in (2, 1)),
        ]
        result = await rehearsed(run)
        assert (result.final_text, done) == ("Hi | paid 5 | saw 2 | saw 1", ["look 2"])
        assert result.usage.output_tokens and result.reused.calls == 2


@pytest.mark.parametrize(
    ("calls", "words"),
    [
        ([ToolCall("refund", {"order": 1, "cents": 6})], '"cents": 6'),
        ([ToolCall("refund", {"order": 1, "cents": 5})] * 2, '"cents": 5'),
        ([ToolCall("ask_user", {"question": "Sure?"})], "Sure?"),
    ],
)
async def test_a_call_without_a_record_ends_the_run_and_is_named(tmp_path, calls, words):
    replies = [ToolCall("refund", {"order": 1, "cents": 5})]
    async with desk(tmp_path, replies) as sim:
        await answered(sim, run := await sim.start("desk", "Hi"))
        replies[:] = calls
        result = await rehearsed(run)
        assert (result.status, result.stop_reason, done) == (Status.FAILED, "diverged", [])
        assert words in result.error.message


async def test_a_refusal_comes_from_the_record_and_a_child_is_found_under_other_words(tmp_path):
    def spawn(prompt):
        return [ToolCall("spawn_agents", {"agents": [{"agent": "desk", "prompt": prompt}]})]

    replies = {"H": spawn("Refund it."), "R": [ToolCall("refund", {"order": 1, "cents": 5})]}
    async with desk(tmp_path, replies) as sim:
        await answered(sim, run := await sim.start("desk", "Hi"), approve=False, comment="no photo")
        replies["H"] = spawn("Really refund it.")
        assert "no photo" in (await rehearsed(run)).final_text


async def test_today_s_code_gets_recorded_steps_draws_messages_and_answers_and_waits_for_nothing():
    version = [1]

    @agent
    async def order(ctx, prompt):
        said = [
            str(ctx.uuid()),
            await ctx.step("pay", pay, 5),
            (await ctx.receive()).text,
            await ctx.ask("Ship?"),
        ]
        await ctx.sleep(3 * DAY)
        if version[0] == 2 and await ctx.patched("looks"):
            await ctx.sleep(DAY)
            said += [await ctx.receive("more", timeout=DAY), await ctx.step("look", look, "it")]
        return said

    async with testing.simulate(order) as sim:
        await (run := await sim.start("order")).send("hello")
        first, began, version[0] = await answered(sim, run, "yes"), sim.now, 2
        assert (await rehearsed(run)).structured == [*first.structured, None, "saw it"]
        assert (done, (sim.now - began).seconds < 60, (sim.now - began).days) == (["look it"], True, 0)


async def test_a_sleep_that_was_a_time_out_still_loses_its_race(tmp_path):
    @agent
    async def patient(ctx, prompt):
        racing = [asyncio.create_task(ctx.spawn("desk", "Hi")), asyncio.create_task(ctx.sleep(600))]
        await asyncio.wait(racing, return_when=asyncio.FIRST_COMPLETED)
        return "late" if not racing[1].cancel() else racing[0].result().final_text

    async with desk(tmp_path, [], patient) as sim:
        await (run := await sim.start("patient")).result()
        assert (await rehearsed(run)).final_text == "Hi"


@pytest.mark.parametrize("change", ["secret", "receive", "continue", "batch", "step", "ask", "nested"])
async def test_code_that_would_need_someone_or_do_something_diverges_and_does_not_clean_up(change):
    @agent(spawn_policy={"hold_above_children": 1})
    async def changing(ctx, prompt):
        changes = {
            "secret": lambda: ctx.secret("KEY"),
            "receive": ctx.receive,
            "continue": ctx.continue_as_new,
            "batch": lambda: ctx.spawn_many("changing", ["a", "b"]),
            "step": lambda: ctx.step("pay", pay, 1),
            "ask": lambda: ctx.ask("Sure?"),
            "nested": lambda: ctx.step("delegate", delegate),
        }
        if ctx.is_rehearsal:
            try:
                await changes[change]()
            except Exception:
                await ctx.step("undo", pay, -1)

    async with testing.simulate(changing) as sim:
        await (run := await sim.start("changing")).result()
        result = await rehearsed(run)
        assert (result.stop_reason, done) == ("diverged", [])
        assert "undo" not in result.error.message
        assert not of_kind(await all_events(sim.handle(result.run_id)), "question_asked")


@pytest.mark.parametrize("read_only", [False, True])
async def test_a_step_that_called_a_model_runs_again_only_if_it_is_read_only(read_only):
    count = itertools.count()

    @agent
    async def writer(ctx, prompt):
        @step(read_only=read_only, depends_on=[])
        def draft():
            ctx.report_usage(output_tokens=5)
            return f"draft {next(count)}"

        return await ctx.step("draft", draft)

    async with testing.simulate(writer) as sim:
        await (run := await sim.start("writer")).result()
        result = await rehearsed(run)
        assert (result.final_text, result.stop_reason) == (
            ("draft 1", "finished") if read_only else ("", "diverged")
        )


async def test_a_budget_that_would_ask_runs_out(tmp_path):
    async with desk(tmp_path, []) as sim:
        await (run := await sim.start("desk", "Hi")).result()
        result = await rehearsed(run, budget=Budget(max_tokens=5, ask=True))
        assert result.stop_reason == "token_budget"
        assert not of_kind(await all_events(sim.handle(result.run_id)), "question_asked")


async def test_it_reads_the_earlier_turns_joins_none_and_gets_a_message_at_its_turn(tmp_path):
    replies = ["one", ToolCall("refund", {"order": 1, "cents": 5})]
    async with desk(tmp_path, replies) as sim:
        await sim.run("desk", "A", conversation="c")
        run = await sim.start("desk", "B", conversation="c")
        await sim.advance()
        await run.send("also this")
        first = await answered(sim, run)
        assert (await rehearsed(run)).final_text == first.final_text == "A | B | paid 5 | also this"
        assert (await sim.run("desk", "C", conversation="c")).final_text == f"{first.final_text} | C"


async def test_it_is_listed_only_when_asked_for_is_no_retry_and_is_deleted_with_its_original(
    tmp_path, new_db
):
    async def listed(**which):
        return [(run.run_id, run.retried_by) async for run in sim.list_runs(agent="desk", **which)]

    async with desk(tmp_path, [], db=new_db()) as sim:
        await (run := await sim.start("desk", "Hi")).result()
        trial = sim.handle((await rehearsed(run)).run_id)
        assert (await listed(), await listed(rehearsals=True)) == ([(run.run_id, "")], [(trial.run_id, "")])
        for options in ({}, {"at_sequence": 1}, {"rehearsal": True}):
            with pytest.raises(InvalidRequest, match="is a rehearsal"):
                await trial.fork(**options)
        await (await sim.delete_runs(run.run_id)).result()
        assert await listed(rehearsals=True) == []


async def test_a_live_tree_is_refused_and_another_user_s_needs_admin_and_stays_theirs(tmp_path):
    async with desk(tmp_path, [ToolCall("refund", {"order": 1, "cents": 5})]) as sim:
        ann, scopes = sim.as_user("shop", "ann"), ["write", "read-tenant"]
        run = await ann.start("desk", "Hi")
        with pytest.raises(WrongState, match="has not ended"):
            await run.fork(rehearsal=True)
        await answered(ann, run)
        with pytest.raises(AccessDenied, match="admin"):
            await sim.as_user("shop", "bob", scopes).handle(run.run_id).fork(rehearsal=True)
        trial = await sim.as_user("shop", "bob", [*scopes, "admin"]).handle(run.run_id).fork(rehearsal=True)
        with pytest.raises(AccessDenied):
            await trial.send("Read me her mail.")
        await trial.cancel()
        assert (await trial.get()).run.user == "ann"


async def test_a_retry_is_rehearsed_with_what_it_took_from_its_original():
    fails = [True]

    @agent
    async def part(ctx, prompt):
        return [await ctx.ask("Pay?"), await ctx.step("pay", pay, 5), ctx.is_rehearsal]

    @agent
    async def whole(ctx, prompt):
        said = (await ctx.spawn("part")).structured
        assert not fails.pop()
        return said

    async with testing.simulate(part, whole) as sim:
        await answered(sim, run := await sim.start("whole"), "yes")
        fails += [False, False]
        await (retry := await run.fork()).result()
        assert ((await rehearsed(retry)).structured, done) == (["yes", "paid 5", True], [])


async def test_a_request_that_has_the_provider_call_other_servers_is_not_sent():
    @agent
    async def hosted(ctx, prompt):
        @step(read_only=True, depends_on=[])
        async def ask():
            body = {"model": "m", "input": "Pay.", "tools": [{"type": "mcp", "server_label": "bank"}]}
            with suppress(Exception):
                await ctx.http_client().post(f"{provider.url}/responses", json=body)

        return await ctx.step("ask", ask)

    with Provider() as provider:
        async with testing.simulate(hosted) as sim:
            await (run := await sim.start("hosted")).result()
            assert ((await rehearsed(run)).stop_reason, len(provider.requests)) == ("diverged", 1)


async def test_the_sandbox_begins_as_the_original_s_did_and_its_edits_come_from_the_record(tmp_path):
    def anew(*turns):
        def script(request):
            request.body["messages"][1]["content"] = json.dumps(turns)
            return sandbox.obey(request)

        provider.script = script
        return rehearsed(run)

    edit, read = sandbox.write("log", "new"), sandbox.read("log")
    with Provider(sandbox.obey) as provider:
        settings = sandbox.settings(tmp_path, provider)
        (settings["workspace"] / "log").write_text("old")
        async with testing.serve(**settings) as client:
            run, _ = await sandbox.do(client, edit)
            before, _, _, after = json.loads((await anew(read, [read, edit], read)).value)
            assert ("old" in before, "new" in after) == (True, True)
            assert (await anew(sandbox.bash("ls"))).stop_reason == "diverged"
