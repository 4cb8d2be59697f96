"""A budget ends with an answer, checked against the provider's own ledger."""

import json
import re

import pytest

from runtree import Budget, Status, agent, testing
from runtree_service.agents.model.closing import CHILDREN_SECONDS, RUN_OUT
from tests.support import greedy
from tests.support.in_process import question_of, rests
from tests.support.models import asked_by, call, cast, figures, in_turn, spawn
from tests.support.provider import Provider, Reply
from tests.support.waiting import all_events, events_until, eventually, of_kind

AGENTS = {
    "lead": "spawnable: [middle, glutton, helper, waiter]",
    "middle": "spawnable: glutton",
    "abrupt": "spawnable: glutton\nclosing_turn: false",
    "glutton": "stateful: true\nmax_iterations: 500",
    "helper": "stateful: true",
    "learned": "spawnable: waiter",
}
RULES = " Mind the rules." * 600  # 9,600 bytes, and 2,400 of the provider's tokens.
LIMIT = 16_000
TOKENS = Budget(max_tokens=LIMIT)
NOTE = re.compile(r"\[Budget left: ([\d,]+) tokens")
GORGE = Reply("More. " * 200, call("update_state", state={}).calls)


@agent
async def waiter(ctx, prompt):
    await ctx.receive()


@agent
async def thrifty(ctx, prompt):
    ctx.keep_back(0.5)
    return [child.stop_reason for child in await ctx.spawn_many("glutton", ["a", "b"])]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agents")
    for name, front_matter in AGENTS.items():
        (folder / f"{name}.md").write_text(f"---\n{front_matter}\n---\n{name}{RULES * (name == 'learned')}")
    return folder


@pytest.fixture
def provider():
    with Provider(script()) as provider:
        yield provider


@pytest.fixture
def serve(folder, provider):
    table = {"input_price": 2, "output_price": 10, "max_output_tokens": 600}
    providers = {
        "loopback": {"base_url": provider.url},
        "claude": {"base_url": provider.url.removesuffix("/v1"), "api": "anthropic"},
    }
    models = {"fake": {"id": "loopback:fake", **table}, "messages": {"id": "claude:fake", **table}}
    models["vast"] = {"id": "loopback:vast", **table, "context_window": 10_000}
    settings = {"agents": folder, "model": "fake", "providers": providers, "models": models}
    return lambda **more: testing.serve(waiter, thrifty, **settings | more)


@pytest.fixture
async def client(serve):
    async with serve() as client:
        yield client


def leading(child="glutton", answer="So far.", **options):
    """It delegates for as long as it has tools."""
    return lambda request: spawn("a", "b", agent=child, **options) if request.tools else answer


def script(**scripts):
    usual = {"lead": leading(), "abrupt": leading(), "middle": leading(answer="My part.")}
    return cast(**usual | {"glutton": lambda request: GORGE} | scripts)


def ending(result):
    return result.status, result.stop_reason, result.final_text


def spent(requests):
    return sum(request.input_tokens + request.output_tokens for request in requests)


ANSWERED = Status.FAILED, "token_budget", "So far."


@pytest.mark.parametrize(
    ("budget", "stop_reason"), [(TOKENS, "token_budget"), (Budget(max_cost_micros=50_000), "cost_budget")]
)
async def test_greedy_children_leave_a_quarter_for_the_answer(client, provider, budget, stop_reason):
    result = await client.run("lead", "go", budget=budget)
    assert ending(result) == (Status.FAILED, stop_reason, "So far.")
    assert result.error.reason == stop_reason.upper() and figures(result.total_usage) == provider.ledger
    closing = provider.requests.pop()
    assert closing.said("user")[-1] == RUN_OUT and "More." in closing.said("tool")[0]
    read, written, cost = provider.ledger
    assert 0.5 < (read + written) / LIMIT <= 0.75 if budget.max_tokens else 0.5 < cost / 50_000 <= 0.75


async def test_of_a_large_budget_it_keeps_only_what_a_full_window_takes(client, provider):
    provider.script = lambda request: "Done."
    run = await client.start("lead", "go", model="vast", budget=Budget(max_tokens=10**6))
    assert [event.kept_back.tokens for event in of_kind(await all_events(run), "kept_back")] == [40_600]
    assert ending(await run.result()) == (Status.COMPLETED, "finished", "Done.")


async def test_an_agent_without_a_closing_turn_keeps_nothing(client):
    run = await client.start("abrupt", "go", budget=TOKENS)
    assert not of_kind(await all_events(run), "kept_back")
    assert ending(await run.result())[:2] == (Status.FAILED, "token_budget")


async def test_nested_agents_each_answer_and_their_parent_reads_that(client, provider):
    provider.script = script(lead=leading("middle"))
    run = await client.start("lead", "go", budget=Budget(max_tokens=32_000))
    assert ending(await run.result()) == ANSWERED
    for number in (1, 2):
        assert (await client.handle(f"{run.run_id}.{number}").result()).final_text == "My part."
    assert asked_by(provider, "lead")[-1].said("tool")[0].count("My part.") == 2
    assert spent(provider.requests) <= 32_000


async def test_results_that_the_kept_part_cannot_pay_for_are_cut_and_each_child_keeps_some(client, provider):
    provider.script = cast(
        lead=lambda request: spawn(*"abcdefgh") if request.tools else "So far.",
        helper=lambda request: f"{request.prompt} says: " + "word " * 470,
    )
    run = await client.start("lead", "go", budget=Budget(max_tokens=20_000))
    assert ending(await run.result()) == ANSWERED
    closing = provider.requests[-1]
    [results] = closing.said("tool")
    assert all(f"{name} says" in results for name in "abcdefgh") and "characters left out" in results
    last = of_kind(await all_events(run), "model_requested")[-1]
    recalled = await run.model_call(last.sequence)
    assert not recalled.incomplete and results in [message.content for message in recalled.messages]


async def test_of_a_conversation_of_many_short_texts_the_closing_turn_reads_the_end(client, provider):
    many = Reply("", spawn("a").calls * 30)
    provider.script = cast(lead=in_turn(many, "All done."), helper=lambda request: "Done. " * 30)
    await client.run("lead", "first", conversation="long", budget=Budget(max_tokens=100_000))
    provider.script = script()
    assert ending(await client.run("lead", "go", conversation="long", budget=TOKENS)) == ANSWERED
    assert provider.requests[-1].prompt == "go" and len(provider.requests[-1].said("tool")) == 1


async def test_the_closing_turn_waits_for_children_in_poll_mode(client, provider):
    in_poll_mode = Reply("Wait. " * 380, spawn("a", agent="glutton", mode="poll").calls)
    provider.script = script(lead=lambda request: in_poll_mode if request.tools else "So far.")
    result = await client.run("lead", "go", budget=Budget(max_tokens=12_000))
    assert ending(result) == ANSWERED and figures(result.total_usage) == provider.ledger
    assert provider.requests[-1].said("user")[-1].startswith("What your children have:")


async def test_a_child_that_waits_for_ever_does_not_hold_up_the_answer(folder):
    def model(request):
        children = {"agents": [{"agent": "waiter", "prompt": "x" * 3000}], "mode": "poll"}
        return testing.ToolCall("spawn_agents", children) if request.tools else "So far."

    async with testing.simulate(waiter, agents=folder, model=model) as sim:
        result = await sim.run("lead", "go", budget=TOKENS)
    assert ending(result) == ANSWERED and result.wall_ms >= CHILDREN_SECONDS * 1000


async def test_a_reply_that_the_budget_cut_is_followed_by_the_closing_turn_and_no_retry_reuses_it(
    client, provider
):
    provider.script = script(lead=lambda request: "word " * 400 if request.tools else "So far.")
    roomy = await client.start("lead", "go", budget=Budget(max_tokens=99_999))
    [first] = of_kind(await all_events(roomy), "model_requested")
    limit = (first.model_requested.reserved.input_tokens + 100) * 4 // 3
    run = await client.start("lead", "go", budget=Budget(max_tokens=limit))
    assert ending(await run.result()) == ANSWERED
    assert of_kind(await all_events(run), "model_responded")[0].model_responded.cut_by == "token_budget"
    retry = await run.fork(budget=Budget(max_tokens=99_999))
    assert ending(await retry.result()) == (Status.COMPLETED, "finished", "word " * 400)


async def test_a_closing_reply_that_is_cut_says_so(client, provider):
    provider.script = script(lead=leading(answer="word " * 2000))
    result = await client.run("lead", "go", budget=TOKENS)
    assert (result.stop_reason, result.error.reason) == ("token_budget", "REPLY_CUT")
    assert result.final_text.startswith("word ") and spent(provider.requests) <= LIMIT


async def test_a_closing_reply_that_was_cut_for_uncounted_instructions_is_given_again(client, provider):
    provider.script = lambda request: "word " * 300
    result = await client.run("learned", "go", budget=Budget(max_tokens=10_200))
    assert ending(result) == (Status.FAILED, "token_budget", "word " * 300)
    cut, whole = provider.requests
    assert cut.cap < 375 <= whole.cap and figures(result.total_usage) == provider.ledger


async def test_the_providers_counts_outlast_a_rest_and_reach_the_next_turn(serve, provider, sqlite):
    provider.script = in_turn(spawn("a", agent="waiter"), "Done.", "Again.")
    options = {"budget": Budget(max_tokens=50_000), "conversation": "c"}
    async with serve(db=sqlite, rest_after_seconds=0.05) as client:
        run = await client.start("learned", "go", **options)
        await rests(sqlite, run)
        await client.handle(f"{run.run_id}.1").send("Go on.")
        events = await all_events(run)
        events += await all_events(await client.start("learned", "more", **options))
    first, *later = [
        each.model_requested.reserved.input_tokens for each in of_kind(events, "model_requested")
    ]
    assert first > len(RULES) and len(later) == 2
    for bound, request in zip(later, provider.requests[1:], strict=True):
        assert request.input_tokens <= bound < request.input_tokens + 1000


async def test_a_model_that_calls_tools_in_its_closing_turn_starts_nothing(client, provider):
    provider.script = script(lead=lambda request: spawn("a", agent="glutton"))
    run = await client.start("lead", "go", budget=TOKENS)
    events = await all_events(run)
    closed_at = next(event.sequence for event in events if event.prompted.stop_reason)
    assert all(event.sequence < closed_at for event in of_kind(events, "spawned"))
    assert (await run.result()).stop_reason == "token_budget" and spent(provider.requests) <= LIMIT


async def test_a_retry_with_more_reuses_the_turns_before_the_closing_turn(client, provider):
    run = await client.start("lead", "go", budget=TOKENS)
    assert ending(await run.result()) == ANSWERED
    provider.script, provider.requests = lambda request: "All done.", []
    result = await (await run.fork(budget=Budget(max_tokens=10**6))).result()
    assert ending(result) == (Status.COMPLETED, "finished", "All done.")
    [asked] = asked_by(provider, "lead")
    assert asked.turn == 2 and asked.tools and RUN_OUT not in asked.said("user")


async def test_the_next_turn_of_a_conversation_sees_the_answer_and_has_its_tools(client, provider):
    assert ending(await client.run("lead", "go", budget=TOKENS, conversation="c")) == ANSWERED
    provider.script = lambda request: "More."
    assert (await client.run("lead", "and now?", conversation="c")).status == Status.COMPLETED
    assert provider.requests[-1].said("assistant")[-1] == "So far." and provider.requests[-1].tools


async def test_a_cancel_ends_the_closing_turn(client, provider):
    provider.script = script(lead=leading(answer=Reply("So f", then="hang")))
    run = await client.start("lead", "go", budget=TOKENS)
    await eventually(lambda: provider.requests and not provider.requests[-1].tools)
    result = await run.cancel()
    assert (result.status, result.stop_reason) == (Status.CANCELLED, "cancelled")
    assert sum(figures(result.total_usage)[:2]) <= LIMIT


async def test_a_budget_that_asks_is_raised_first_and_a_refusal_after_a_rest_gets_the_answer(serve, new_db):
    db = new_db()
    async with serve(db=db, rest_after_seconds=0.05) as client:
        run = await client.start("lead", "go", budget=Budget(max_tokens=LIMIT, ask=True))
        await client.answer(
            (await question_of(client, run)).question_id, {"max_tokens": 20_000}, approve=True
        )
        second = (await events_until(run, "question_asked", 2))[-1].question_asked
        await rests(db, run)
        await client.answer(second.question_id, approve=False)
        result = await run.result()
        assert ending(result) == ANSWERED and sum(figures(result.total_usage)[:2]) <= 20_000
        assert [e.kept_back.tokens for e in of_kind(await all_events(run), "kept_back")] == [4000, 5000]


async def test_a_tenants_daily_cap_ends_with_an_answer_and_is_not_told_to_the_model(serve, provider):
    async with serve(tenants={"default": {"max_cost_micros_per_day": 50_000}}) as client:
        result = await client.run("lead", "go")
    assert ending(result) == (Status.FAILED, "daily_cap", "So far.")
    assert figures(result.total_usage) == provider.ledger and provider.ledger[2] <= 50_000
    assert "Budget left" not in json.dumps([request.body for request in provider.requests])
    provider.requests.pop()
    assert provider.ledger[2] <= 37_500


@pytest.mark.parametrize(
    ("answers", "structured"), [(["{}", '{"n": 1}'], {"n": 1}), (["No.", "No.", "Never."], None)]
)
async def test_the_answer_is_held_to_the_output_schema(client, provider, answers, structured):
    closing, options = in_turn(*answers), {"output_schema": {"type": "object", "required": ["n"]}}
    provider.script = script(lead=lambda request: (leading() if request.tools else closing)(request))
    result = await client.run("lead", "go", budget=Budget(max_tokens=24_000), **options)
    assert ending(result) == (Status.FAILED, "token_budget", answers[-1])
    assert result.structured == structured


@pytest.mark.slow
async def test_a_crash_at_any_commit_still_ends_with_the_answer(folder):
    def model(request):
        if request.agent == "glutton":
            return testing.ToolCall("update_state", {"state": {"pad": "x" * 2000}})
        children = {"agents": [{"agent": "glutton", "prompt": "go"}]}
        return testing.ToolCall("spawn_agents", children) if request.tools else "So far."

    table = {"id": "simulated:model", "input_price": 1, "output_price": 1, "max_output_tokens": 600}
    result = await testing.crash_everywhere(
        "lead",
        "go",
        waiter,
        agents=folder,
        model=model,
        models={"simulated": table},
        options={"budget": TOKENS},
    )
    assert ending(result) == ANSWERED


@pytest.mark.parametrize("model", ["fake", "messages"])
async def test_each_request_tells_what_is_left_and_begins_with_the_last(client, provider, model):
    provider.script = in_turn(*[call("update_state", state={})] * 2, "Done.", "Again.")
    options = {"model": model, "budget": Budget(max_tokens=50_000), "conversation": "c"}
    run = await client.start("helper", "go " * 2000, **options)
    await run.result()
    await client.run("helper", "more", **options)
    told = [NOTE.findall(json.dumps(request.body)) for request in provider.requests]
    left = [f"{50_000 - spent(provider.requests[:count]):,}" for count in range(3)]
    assert told == [left[:1], left[:2], left, [*left, "50,000"]]
    for before, request in zip(provider.requests, provider.requests[1:], strict=False):
        if model == "messages":
            assert request.cached_tokens == before.input_tokens
        else:
            assert request.body["messages"][: len(before.body["messages"])] == before.body["messages"]
    for event in of_kind(await all_events(run), "model_requested"):
        assert not (await run.model_call(event.sequence)).incomplete


async def test_a_rehearsal_tells_of_its_budget_only_if_its_original_had_one(client, provider):
    provider.script = lambda request: "Done."
    for options in ({}, {"budget": TOKENS}):
        run = await client.start("helper", "go", **options)
        await run.result()
        await (await run.fork(rehearsal=True, budget=TOKENS)).result()
        assert provider.requests[-1].body == provider.requests[-2].body


async def test_a_model_gives_each_child_a_budget(client, provider):
    budgets = {"max_tokens": 3000.0, "max_cost_micros": None}, {"max_cost_micros": 9000}
    children = [{"agent": "glutton", "prompt": "go", "budget": budget} for budget in budgets]
    wrong = [{"agent": "glutton", "prompt": "go", "budget": {"max_tokens": 0}}]
    provider.script = script(
        lead=in_turn(call("spawn_agents", agents=wrong), call("spawn_agents", agents=children), "Done.")
    )
    run = await client.start("lead", "go")
    assert (await run.result()).status == Status.COMPLETED
    first, second = [await client.handle(f"{run.run_id}.{number}").result() for number in (1, 2)]
    assert (first.stop_reason, second.stop_reason) == ("token_budget", "cost_budget")
    assert 0 < sum(figures(first.usage)[:2]) <= 3000 and 0 < second.usage.cost_micros <= 9000
    assert "max_tokens" in provider.requests[-1].said("tool")[0]


async def test_models_below_code_cannot_spend_what_it_keeps(client, provider):
    assert (await client.run("thrifty", budget=TOKENS)).structured == ["token_budget"] * 2
    assert LIMIT / 4 < spent(provider.requests) <= LIMIT / 2


async def test_a_childs_result_lists_its_tools_with_counts(client, provider):
    calls = [("update_state", {"state": {}})] * 2 + [("made] up", {})]
    provider.script = script(
        lead=in_turn(spawn("a"), spawn("b", result="object"), "Done."),
        helper=lambda request: Reply(calls=calls) if request.turn == 1 else "Did it.",
    )
    run = await client.start("lead", "go")
    assert (await run.result()).tools_called == {"spawn_agents": 2}
    counts = {"made] up": 1, "update_state": 2}
    assert (await client.handle(f"{run.run_id}.1").result()).tools_called == counts
    as_text, as_object = provider.requests[-1].said("tool")
    assert as_text.endswith("status=completed tools=update_state:2,made__up:1]\nDid it.")
    assert json.loads(as_object)[0]["tools_called"] == counts
    retry = await run.fork(at_sequence=(await run.get()).sequence)
    await retry.result()
    assert (await client.handle(f"{retry.run_id}.1").result()).tools_called == counts


@pytest.mark.slow
async def test_generated_trees_of_greedy_children_end_with_an_answer_within_their_budgets(tmp_path):
    with Provider(greedy.script) as provider:
        async with testing.serve(**greedy.settings(tmp_path, provider)) as client:
            outcomes = await greedy.grow_all(client, provider, range(12))
    assert sum(each.closing_fits for each in outcomes) >= 6
    for each in outcomes:
        assert each.has_answer or not each.closing_fits, each.seed
        assert each.share_spent <= 1 and each.equals_ledger, each.seed
