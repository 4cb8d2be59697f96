"""Models that spawn and collect children with tools."""

import json
import re
import threading

import pytest

from runtree import Spec, Status
from runtree_service.agents.model.tidy import NO_REPLY
from tests.support.models import (
    SMALL_WINDOW,
    asked_by,
    call,
    cast,
    figures,
    in_turn,
    last_result,
    rebuilt,
    spawn,
    write_agents,
)
from tests.support.provider import Reply, tokens
from tests.support.waiting import all_events, eventually, of_kind, reaches

pytest_plugins = ["tests.support.models"]


def header(run, number, status="completed"):
    return f"[agent=helper run={run.run_id}.{number} status={status}]"


def dialogue(request):
    return [(message["role"], message["content"]) for message in request.body["messages"][1:]]


async def test_a_model_spawns_polls_and_streams_its_answer(runs, provider):
    polling = Reply("Collecting.", calls=[("poll_agents", {})])
    provider.script = cast(lead=in_turn(spawn("one", "two", mode="poll"), polling, last_result))
    run = await runs.start("lead", "go")
    events, result = await all_events(run, include_descendants=False), await run.result()
    assert result.final_text == rebuilt(events) == f"{header(run, 1)}\nONE\n\n{header(run, 2)}\nTWO"
    assert figures(result.total_usage) == provider.ledger


async def test_spawnable_grants_the_tools_and_a_child_starts_with_a_fresh_context(runs, provider):
    provider.script = cast(lead=in_turn(spawn("one"), "Done."))
    await runs.run("lead", "A secret.")
    lead, child, _ = provider.requests
    assert (lead.tools, child.tools) == (
        ["spawn_agents", "poll_agents", "cancel_agents", "message_agent"],
        [],
    )
    assert dialogue(child) == [("user", "one")]
    description = lead.body["tools"][0]["function"]["description"]
    assert all(words in description for words in ("independent", "Synthesise", "partial", "helper: Helps."))


async def test_a_refused_entry_says_how_to_fix_it_and_the_others_run(runs, provider):
    entries = [
        {"agent": "wary", "prompt": "go"},
        {"agent": "typed", "prompt": "go", "params": {"n": "x"}},
        {"agent": "helper", "prompt": "go", "params": {"n": float("inf")}},
        {"agent": "helper", "prompt": "fine", "tools": None},
    ]
    provider.script = cast(lead=in_turn(call("spawn_agents", agents=entries), last_result))
    run = await runs.start("lead", "go")
    forbidden, mistyped, not_json, fine = (await run.result()).final_text.split("\n\n")
    assert forbidden.startswith("[refused] agents[0]: agent: lead may spawn only clerk, fresh, helper")
    assert mistyped.startswith("[refused] agents[1]: params") and "integer" in mistyped
    assert not_json.startswith("[refused] agents[2]: params")
    assert (fine, len(provider.requests)) == (f"{header(run, 1)}\nFINE", 3)


async def test_malformed_calls_get_ordinary_results_each_paired_with_its_call(runs, provider):
    calls = [("spawn_agents", '{"agents": ['), ("spawn_agents", {}), ("poll_agents", {"run_ids": ["nobody"]})]
    provider.script = in_turn(Reply(calls=calls), "Sorry.")
    assert (await runs.run("lead", "go")).status == Status.COMPLETED
    results = {m["tool_call_id"]: m["content"] for m in provider.requests[1].body["messages"][-3:]}
    assert "not JSON" in results["call_0"]
    assert "'agents' is a required property" in results["call_1"]
    assert "'nobody' is not a child" in results["call_2"]


async def test_entries_with_one_key_are_one_child(runs, provider):
    twins = [{"agent": "helper", "prompt": "one", "idempotency_key": "k"}] * 2
    provider.script = cast(lead=in_turn(call("spawn_agents", agents=twins), last_result))
    run = await runs.start("lead", "go")
    assert (await run.result()).final_text.split("\n\n") == [f"{header(run, 1)}\nONE"] * 2
    assert len(asked_by(provider, "helper")) == 1


async def test_an_object_result_gives_the_fields_of_the_run_result(runs, provider):
    provider.script = cast(
        lead=in_turn(spawn("count", agent="clerk", result="object"), last_result),
        clerk=in_turn(call("update_state", state={"n": 1}), "Counted."),
    )
    run = await runs.start("lead", "go")
    [told] = json.loads((await run.result()).final_text)
    child = await runs.handle(f"{run.run_id}.1").result()
    usage = dict(zip(("input_tokens", "output_tokens", "cost_micros"), figures(child.usage), strict=True))
    usage["plain_cost_micros"] = usage["cost_micros"]
    expected = vars(child) | {"usage": usage, "total_usage": usage}
    assert told == {
        name: value
        for name, value in expected.items()
        if name not in ("truncated", "reused", "cleanup_skipped", "_shape")
    }
    assert (told["final_text"], told["state"], told["tool_calls"]) == ("Counted.", {"n": 1}, 1)


async def test_a_parent_that_answers_early_gets_the_unseen_answers_and_another_turn(runs, provider):
    gate = threading.Event()
    provider.script = cast(
        lead=in_turn(
            spawn("quick", "slow", mode="poll"),
            call("poll_agents", return_when="any"),
            "Too early.",
            lambda request: request.said("user")[-1],
        ),
        helper=lambda request: (request.prompt == "quick" or gate.wait(30)) and request.prompt.upper(),
    )
    run = await runs.start("lead", "go")
    await eventually(lambda: len(asked_by(provider, "lead")) == 3)
    await reaches(run, Status.AWAITING_CHILDREN)
    gate.set()
    result = await run.result()
    assert result.final_text.endswith(f"{header(run, 2)}\nSLOW") and "QUICK" not in result.final_text
    assert (result.stop_reason, len(asked_by(provider, "lead"))) == ("finished", 4)


async def test_a_parent_leaves_a_detached_child_behind_and_is_billed_for_it(runs, provider):
    gate = threading.Event()
    provider.script = cast(
        lead=in_turn(spawn("later", mode="detach"), "Done."), helper=lambda request: gate.wait(30) and "Late."
    )
    run = await runs.start("lead", "go")
    assert (await run.result()).final_text == "Done."
    gate.set()
    assert (await runs.handle(f"{run.run_id}.1").result()).final_text == "Late."
    assert figures((await run.result()).total_usage) == provider.ledger


async def test_a_model_takes_a_snapshot_then_cancels_a_child_and_gets_its_partial_text(runs, provider):
    streamed = threading.Event()

    def cancel(request):
        streamed.wait(30)
        return call("cancel_agents", run_ids=re.findall(r"run=(\S+)", last_result(request)))

    provider.script = cast(
        lead=in_turn(
            spawn("ramble", mode="poll"), call("poll_agents", timeout_seconds=0), cancel, last_result
        ),
        helper=lambda request: Reply("Well, so", then="hang"),
    )
    run = await runs.start("lead", "go")

    async def child_has_text():
        return asked_by(provider, "helper") and (await runs.handle(f"{run.run_id}.1").get()).result.final_text

    await eventually(child_has_text)
    streamed.set()
    partial = header(run, 1, "cancelled stop_reason=cancelled partial")
    assert (await run.result()).final_text == f"{partial}\nWell, so"
    assert asked_by(provider, "lead")[-1].said("tool")[1] == header(run, 1, "running")
    await eventually(lambda: asked_by(provider, "helper")[0].aborted)


@pytest.mark.parametrize("result", ["text", "object"])
async def test_a_long_reply_is_marked_as_cut_and_can_be_paged_back_whole(runs, provider, result):
    reply, pages = "".join(f'{n} "é"\n' for n in range(800)), []

    def lead(request):
        if request.turn == 1:
            return spawn("write", result=result)
        if result == "text":
            page, _, note = last_result(request).partition("\n")[2].partition("\n[cut at")
        else:
            [told] = json.loads(last_result(request))
            page, note = told["final_text"], told.get("cut", "")
        pages.append(page)
        more = re.search(r"poll_agents (\{.*\})", note)
        return call("poll_agents", **json.loads(more[1]), result=result) if more else "Read it."

    provider.script = cast(lead=lead, helper=lambda request: reply)
    run = await runs.start("lead", "go", model="small")
    assert (await run.result()).stop_reason == "finished"
    assert "".join(pages) == reply == (await runs.handle(f"{run.run_id}.1").result()).final_text
    assert 1 < len(pages) <= 3 and max(map(tokens, pages)) <= SMALL_WINDOW / 4


@pytest.mark.parametrize(
    ("mode", "result", "count"), [("wait", "text", 30), ("wait", "object", 30), ("inline", "text", 8)]
)
async def test_the_replies_of_a_batch_never_overflow_the_window(runs, provider, mode, result, count):
    batch = spawn(*["100000"] * count, agent="long", mode=mode, result=result)
    provider.script = in_turn(batch, last_result)
    await runs.run("lead", "go", model="small")
    request = provider.requests[-1]
    assert request.input_tokens + request.cap <= SMALL_WINDOW
    assert "of 100000: read on with poll_agents" in last_result(request)


async def test_answers_that_did_not_fit_come_with_the_next_poll(runs, provider):
    provider.script = in_turn(spawn(*["5000"] * 24, agent="long"), call("poll_agents"), "Done.")
    run = await runs.start("lead", "go", model="small")
    await run.result()
    first, second = provider.requests[-1].said("tool")
    assert "more did not fit: call poll_agents" in first
    assert re.findall(r"run=(\S+)", first + second) == [f"{run.run_id}.{n}" for n in range(1, 25)]


async def test_inline_children_continue_the_parents_conversation_one_at_a_time(runs, provider):
    provider.script = cast(lead=in_turn(spawn("one", "two", mode="inline"), "Done."))
    result = await runs.run("lead", "go")
    _, first, second, lead = provider.requests
    shared = list(zip(["user", "assistant"] * 3, ["go", NO_REPLY, "one", "ONE", "two", "TWO"], strict=True))
    assert (dialogue(first), dialogue(second), dialogue(lead)[:6]) == (shared[:3], shared[:5], shared)
    assert [role for role, _ in dialogue(lead)[6:]] == ["user", "assistant", "tool"]
    assert figures(result.total_usage) == provider.ledger


async def test_code_and_external_parents_spawn_inline_too(runs, provider):
    provider.script = cast()
    assert (await runs.run("relay", "one two")).structured == ["ONE", "TWO"]
    root = await runs.start("external", "one two")
    for prompt in ("one", "two"):
        await root.spawn([Spec("helper", prompt)], mode="inline")
    await root.finish()
    continued = [
        ("user", "one two"),
        ("assistant", NO_REPLY),
        ("user", "one"),
        ("assistant", "ONE"),
        ("user", "two"),
    ]
    assert [dialogue(request) for request in provider.requests[1::2]] == [continued, continued]


async def test_a_parent_out_of_turns_gets_its_childrens_answers_in_the_closing_turn(runs, provider):
    def breeder(request):
        if request.prompt == "leaf":
            return "The leaf's answer."
        return spawn("leaf", agent="breeder", mode="poll") if request.tools else request.said("user")[-1]

    provider.script = breeder
    run = await runs.start("breeder", "go")
    result = await run.result()
    assert result.stop_reason == "max_iterations" and "The leaf's answer." in result.final_text
    assert len(of_kind(await all_events(run), "spawned")) == 2


async def test_a_child_that_times_out_is_reported_to_the_model_as_partial(runs, provider):
    hurried = [{"agent": "helper", "prompt": "go", "max_wall_seconds": 0.05}]
    provider.script = cast(
        lead=in_turn(call("spawn_agents", agents=hurried), last_result), helper=lambda _: Reply(then="hang")
    )
    run = await runs.start("lead", "go")
    assert (await run.result()).final_text.startswith(
        header(run, 1, "timed_out stop_reason=wall_limit partial")
    )


async def test_a_cut_reply_leaves_the_childs_structured_answer_and_state_whole(runs, provider):
    notes = {"notes": "word " * 2000}
    provider.script = cast(
        archivist=in_turn(spawn("go", agent="scribe", result="object"), last_result),
        scribe=in_turn(call("update_state", state=notes), json.dumps(notes)),
    )
    run = await runs.start("archivist", "go")
    await run.result()
    child = await runs.handle(f"{run.run_id}.1").result()
    assert notes["notes"] not in last_result(provider.requests[-1])
    assert child.structured == child.state == notes


async def test_the_share_of_the_window_that_a_reply_may_fill_is_a_setting(serve, sqlite, tmp_path, provider):
    provider.script = in_turn(spawn("5000", agent="long"), last_result)
    server = serve(sqlite, write_agents(tmp_path), config=provider.config, reply_share=0.01)
    async with server.client() as client:
        told = (await client.run("lead", "go")).final_text
    assert "of 5000: read on" in told and told.count("x") / 4 <= 0.01 * 32_768
