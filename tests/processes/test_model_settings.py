"""Caching, reasoning, settings and fallbacks, as a run meets them."""

import math

import pytest

from runtree import Budget, Status
from runtree_service.cli import render
from tests.support.models import KEY, MAX_ATTEMPTS, call, figures, in_turn, rebuilt, spawn
from tests.support.provider import Reply
from tests.support.waiting import all_events, of_kind

pytest_plugins = ["tests.support.models"]

SONNET, OPUS = "anthropic:claude-sonnet-4-5", "anthropic:claude-opus-5-5"
NOTE = call("update_state", state={"seen": 1})
DOWN = Reply("down", status=503)


def asked(provider):
    return [request.body["model"] for request in provider.requests]


async def test_a_conversation_with_claude_is_cached_and_priced_so(runs, provider):
    provider.script = in_turn(NOTE, NOTE, NOTE, "Done.")
    usage = (await runs.run("clerk", "word " * 4000, model=SONNET)).usage
    first, *later = requests = provider.requests
    assert all(request.cached_tokens >= first.input_tokens for request in later)
    assert usage.cached_tokens == sum(request.cached_tokens for request in requests)
    assert usage.cache_write_tokens == sum(request.cache_write_tokens for request in requests)
    assert usage.cost_micros == sum(
        math.ceil((30 * r.cached_tokens + 375 * r.cache_write_tokens + 1500 * r.output_tokens) / 100)
        for r in requests
    )
    assert usage.plain_cost_micros == sum(3 * r.input_tokens + 15 * r.output_tokens for r in requests)
    assert render.spent(usage).endswith(f" (plain ${usage.plain_cost_micros / 1e6:.4f})")


@pytest.mark.parametrize("model", [OPUS, "openai:gpt-5", "openai-chat:o3"])
async def test_a_model_that_reasons_has_room_for_it_and_its_usage_shows_it(runs, provider, model):
    provider.script = lambda request: Reply("Forty-two.", thinks=6000)
    result = await runs.run("helper", "go", model=model)
    assert (result.final_text, result.usage.reasoning_tokens) == ("Forty-two.", 6000)


@pytest.mark.parametrize("model", [OPUS, "keyless:house-claude"])
async def test_thinking_goes_back_only_after_what_it_is_bound_to(runs, provider, model):
    inline = spawn("help", mode="inline")
    script = [Reply(calls=NOTE.calls, thinks=9), Reply(calls=inline.calls, thinks=9), Reply("Hi.", thinks=9)]
    provider.script = in_turn(*script, Reply(calls=NOTE.calls, thinks=9), "Done.")
    assert (await runs.run("thinker", "go", model=model)).final_text == "Done."
    assert [request.refusal for request in provider.requests] == [""] * 5
    assert [str(request.body).count("'signature'") for request in provider.requests] == [0, 1, 0, 1, 2]


@pytest.mark.parametrize(
    ("model", "empty"), [("messages", Reply()), ("messages", Reply(" \n", thinks=5)), ("chat", Reply())]
)
async def test_after_an_empty_reply_the_model_is_asked_again(runs, provider, model, empty):
    provider.script = in_turn(empty, "Here it is.")
    result = await runs.run("helper", "go", model=model)
    assert (result.final_text, figures(result.usage)) == ("Here it is.", provider.ledger)


async def test_a_model_that_only_gives_empty_replies_fails_the_run(runs, provider):
    provider.script = lambda request: ""
    result = await runs.run("helper", "go")
    assert (result.error.message, len(provider.requests)) == ("the model's reply was empty", 3)


async def test_a_wait_that_would_pass_the_wall_limit_fails_the_run_at_once(runs, provider):
    provider.script = lambda request: Reply(status=429, headers={"Retry-After": "86400"})
    result = await runs.run("helper", "go", max_wall_seconds=60)
    assert (result.status, len(provider.requests)) == (Status.FAILED, 1)
    assert "a wait of 86400 s" in result.error.message


async def test_the_model_sees_an_output_schema_in_its_authors_order(runs, provider):
    provider.script = lambda request: '{"why": 1, "verdict": 2}'
    schema = {"properties": {"why": {}, "verdict": {}}, "required": ["why", "verdict"]}
    await runs.run("reasoned", "go")
    await runs.run("helper", "go", output_schema=schema)
    from_file, from_spec = (request.said("system")[0] for request in provider.requests)
    assert '{"reasoning": {}, "answer": {}}' in from_file
    assert '{"why": {}, "verdict": {}}' in from_spec


async def test_a_fallback_has_its_own_reservation_price_and_key(runs, provider):
    provider.script = in_turn(Reply("The first br", then="cut"), "Spare.")
    run = await runs.start("helper", "go", model="backed")
    events, spare = await all_events(run), provider.requests[1]
    assert rebuilt(events) == (await run.result()).final_text == "Spare."
    reserved = of_kind(events, "model_requested")[1].model_requested.reserved
    assert (reserved.output_tokens, reserved.cost_micros) == (spare.cap, reserved.input_tokens * 5 + 4000)
    broken, whole = of_kind(events, "usage_reported")
    assert (broken.model, whole.model) == ("loopback:backed", "keyless:spare")
    assert whole.usage_reported.cost_micros == 4 * spare.input_tokens + 20 * spare.output_tokens
    assert KEY not in str(spare.headers)


async def test_an_agents_settings_outrank_its_models_and_its_fields_stay_with_their_provider(runs, provider):
    provider.script = in_turn("Plain.", DOWN, "Spare.")
    await runs.run("helper", "go", model="backed")
    await runs.run("tuned", "go", model="backed")
    plain, tuned, spare = (request.body for request in provider.requests)
    assert (plain["temperature"], plain["max_tokens"]) == (0.5, 4096)
    assert (tuned["temperature"], tuned["reasoning_effort"], tuned["top_p"]) == (0.25, "high", 0.9)
    assert tuned["max_tokens"] > 4096
    assert (spare["output_config"], spare["max_tokens"], "top_p" in spare) == ({"effort": "high"}, 200, False)


@pytest.mark.parametrize(
    "refusal", [Reply(status=401), Reply(status=429, headers={"Retry-After": "600"})], ids=["never", "later"]
)
async def test_only_the_models_that_may_answer_by_then_are_asked_again(runs, provider, refusal):
    provider.script = in_turn(refusal, DOWN, NOTE, "Done.")
    assert (await runs.run("clerk", "go", model="backed")).final_text == "Done."
    assert asked(provider) == ["backed", "spare", "spare", "backed"]


async def test_a_fallback_without_a_price_is_not_asked_under_a_cost_budget(runs, provider):
    provider.script = lambda request: DOWN
    result = await runs.run("hopeful", "go", budget=Budget(max_cost_micros=10**6))
    assert asked(provider) == ["fake"] * MAX_ATTEMPTS
    assert "down" in result.error.message and "a price for loopback:unpriced" in result.error.message
