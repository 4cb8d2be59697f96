"""Budgets and caps over a tree of models, checked against the provider's own ledger."""

import threading

import pytest

from runtree import Budget, RuntreeError, Spec, Status
from tests.support.models import MAX_DEPTH, MAX_TREE_RUNS, call, figures, spawn
from tests.support.provider import Reply
from tests.support.waiting import all_events, eventually, kind, of_kind

pytest_plugins = ["tests.support.models"]

each_budget = pytest.mark.parametrize(
    ("limit", "stop_reason"), [("max_tokens", "token_budget"), ("max_cost_micros", "cost_budget")]
)


def billed(provider, limit):
    read, written, cost = provider.ledger
    return read + written if limit == "max_tokens" else cost


async def breed(runs, provider, children, **options):
    """Runs a model that always spawns. Gives the result, the tree's run ids and the reasons of refusals."""
    provider.script = lambda request: spawn(*["go"] * children, agent="breeder")
    run = await runs.start("breeder", "go", **options)
    events, result = await all_events(run), await run.result()
    assert figures(result.total_usage) == provider.ledger
    refusals = {child.error.reason for event in events for child in event.announced.children} - {""}
    return result, [event.run_id for event in of_kind(events, "spawned")], refusals


async def test_depth_alone_stops_a_model_that_always_spawns(runs, provider):
    _, run_ids, refusals = await breed(runs, provider, 1)
    assert (len(run_ids), refusals) == (MAX_DEPTH + 1, {"DEPTH_LIMIT"})


async def test_tree_size_alone_stops_a_model_that_always_spawns(runs, provider):
    _, run_ids, refusals = await breed(runs, provider, 8)
    assert (len(run_ids), refusals) == (MAX_TREE_RUNS, {"TREE_LIMIT"})


@each_budget
async def test_a_budget_alone_stops_a_model_that_always_spawns(runs, provider, limit, stop_reason):
    amount = 16_000 if limit == "max_tokens" else 34_000
    _, run_ids, refusals = await breed(runs, provider, 1, budget=Budget(**{limit: amount}))
    result = await runs.handle(run_ids[-1]).result()
    assert (result.status, result.stop_reason, refusals) == (Status.FAILED, stop_reason, set())
    assert len(run_ids) > 2 and billed(provider, limit) <= amount


@each_budget
async def test_32_parallel_children_use_most_of_a_budget_and_never_pass_it(
    runs, provider, limit, stop_reason
):
    amount = 30_000 if limit == "max_tokens" else 200_000
    provider.script = lambda request: Reply("word " * 400, calls=call("update_state", state={}).calls)
    root = await runs.start("external", budget=Budget(**{limit: amount}))
    spawned = await root.spawn([Spec("clerk", "Never stop.")] * 32)
    assert {child.result.stop_reason for child in spawned.children} == {stop_reason}
    assert amount / 2 <= billed(provider, limit) <= amount
    assert figures((await root.finish()).total_usage) == provider.ledger
    print(f"used {billed(provider, limit)} of {amount}")


async def test_children_that_each_write_all_they_may_cannot_overshoot_together(runs, provider):
    provider.script = lambda request: "word " * 5000
    root = await runs.start("external", budget=Budget(max_tokens=20_000))
    await root.spawn([Spec("helper", "go")] * 32)
    assert 19_000 <= billed(provider, "max_tokens") <= 20_000
    assert figures((await root.finish()).total_usage) == provider.ledger


async def test_a_call_that_does_not_fit_waits_for_room_and_holds_no_place(runs, provider):
    gate = threading.Event()
    provider.script = lambda request: (request.prompt == "other" or gate.wait(30)) and "Short."
    root = await runs.start("external", budget=Budget(max_tokens=5000))  # Room for one reservation.
    await root.spawn([Spec("helper", "go", model="narrow")] * 4, mode="poll")
    await eventually(lambda: provider.requests)
    # The model takes two calls at once, so this one would be stuck if those that wait held a place.
    assert (await runs.run("helper", "other", model="narrow")).final_text == "Short."
    assert len(provider.requests) == 2
    gate.set()
    assert [result.final_text for result in await root.poll()] == ["Short."] * 4
    await root.finish()
    calls = [kind(event) for event in await all_events(root) if kind(event).startswith("model_")]
    assert calls == ["model_requested", "model_responded"] * 4


@each_budget
async def test_the_output_cap_is_clamped_to_what_remains(runs, provider, limit, stop_reason):
    provider.script = lambda request: "word " * 2000
    result = await runs.run("helper", "go", budget=Budget(**{limit: 1000}))
    assert (result.status, result.stop_reason, result.error.reason) == (
        Status.FAILED,
        stop_reason,
        "REPLY_CUT",
    )
    assert result.final_text.startswith("word ") and 400 <= billed(provider, limit) <= 1000


async def test_a_childs_own_budget_stops_it_before_any_call_and_spares_its_sibling(runs, provider):
    root = await runs.start("external", budget=Budget(max_tokens=100_000))
    spawned = await root.spawn([Spec("helper", "poor", budget=Budget(max_tokens=50)), Spec("helper", "rich")])
    await root.finish()
    assert [child.result.stop_reason for child in spawned.children] == ["token_budget", "finished"]
    assert [request.prompt for request in provider.requests] == ["rich"]


async def test_a_reply_without_usage_is_charged_its_reservation(runs, provider):
    provider.script = lambda request: Reply("Free?", tells_usage=False)
    run = await runs.start("helper", "go", model="terse")
    [attempt], usage = of_kind(await all_events(run), "model_requested"), (await run.result()).usage
    assert usage.estimated and figures(usage) == figures(attempt.model_requested.reserved)


async def test_a_cost_budget_refuses_an_unpriced_model_anywhere_below_it(runs, provider):
    budget = Budget(max_cost_micros=10**6)
    with pytest.raises(RuntreeError, match="needs a price for loopback:unpriced"):
        await runs.start("helper", "go", model="loopback:unpriced", budget=budget)
    root = await runs.start("external", budget=budget)
    [child] = (await root.spawn([Spec("helper", "go", model="loopback:unpriced")])).children
    await root.finish()
    assert (child.error.reason, provider.requests) == ("UNPRICED_MODEL", [])


async def test_a_total_that_lacks_a_price_is_marked_incomplete(runs, provider):
    root = await runs.start("external")
    spawned = await root.spawn([Spec("helper", "go"), Spec("helper", "go", model="loopback:unpriced")])
    priced, unpriced = (child.result.usage for child in spawned.children)
    total = (await root.finish()).total_usage
    assert (priced.cost_incomplete, unpriced.cost_incomplete, total.cost_incomplete) == (False, True, True)
    assert figures(total) == (*provider.ledger[:2], priced.cost_micros)


async def test_a_well_known_model_has_its_published_price(runs, provider):
    result = await runs.run("helper", "go", model="openai:gpt-4.1", budget=Budget(max_cost_micros=10**6))
    read, written, _ = provider.ledger
    assert figures(result.usage) == (read, written, 2 * read + 8 * written)


async def test_a_budget_in_the_middle_of_a_tree_binds_only_what_is_below_it(runs, provider):
    provider.script = lambda request: "word " * 5000 if request.prompt == "below" else "Short."
    root = await runs.start("external", budget=Budget(max_tokens=10**6))
    [middle] = (await root.spawn([Spec("external", budget=Budget(max_tokens=3000))], mode="poll")).children
    await runs.handle(middle.child_run_id).spawn([Spec("helper", "below")] * 3, mode="detach")
    await runs.handle(middle.child_run_id).finish()
    await all_events(runs.handle(middle.child_run_id))
    assert 2500 <= billed(provider, "max_tokens") <= 3000
    [beside] = (await root.spawn([Spec("helper", "beside")])).children
    await root.finish()
    assert beside.result.final_text == "Short."
