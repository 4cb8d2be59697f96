"""What a fan-out costs through a provider's batch API, by the provider's own ledger."""

import asyncio
import json
import os
from contextlib import suppress

from benchmarks.harness import ROOT, Row, expect
from runtree import testing
from tests.support.batch_provider import BatchProvider
from tests.support.models import call, figures
from tests.support.server import sql
from tests.support.waiting import eventually

AGENTS, TURNS = int(os.environ.get("BATCHED_AGENTS", "200")), 3


def three_turns(request):
    turn = json.dumps(request.body["messages"]).count('"assistant"') + 1
    return "Done." if turn == TURNS else call("update_state", state={"turn": turn})


async def batches(postgres):
    """Once for each provider: a bill does not vary."""
    for model, maker in (("chat", "OpenAI"), ("messages", "Anthropic")):
        plain, _ = await _fan_out(postgres.new_database(), model, "plain_fan")
        cost, in_memory = await _fan_out(postgres.new_database(), model, "fan")
        name = f"{AGENTS} agents of {TURNS} turns in batches, {maker}"
        yield Row(name, "micros", cost, plain, "without", at_most=0.55)
        yield Row("Their trees in memory while they wait", "trees", in_memory, 1, at_most=0.5)


async def _fan_out(db, model, agent):
    """The ledger's cost, and the most trees that were in memory at the end of a batch."""
    with BatchProvider(three_turns) as provider:
        settings = provider.settings(model=model, batch_gather_seconds=2, batch_poll_seconds=0.5)
        settings |= {"max_children": AGENTS, "rest_after_seconds": 0.1, "agents": ROOT / "tests/batch_agents"}
        provider.holds, in_memory = True, 0
        async with testing.serve(db=db, **settings) as client:
            run = await client.start(agent, " ".join(f"task{n}" for n in range(AGENTS)))
            for _ in range(TURNS if agent == "fan" else 0):
                await eventually(lambda: provider.waiting == AGENTS, 300)
                in_memory = max(in_memory, await _awake(db))
                for batch in provider.batches[:]:
                    await asyncio.to_thread(provider.end, batch)
            result = await run.result()
        expect((result.final_text.split(), len(provider.requests)), (["Done."] * AGENTS, AGENTS * TURNS))
        expect(figures(result.total_usage), provider.ledger)
        return provider.ledger[2], in_memory


async def _awake(db):
    """Once they have had a minute to come to rest."""

    def count():
        return sql(db, "SELECT count(*) FROM trees WHERE wakes_at = 0")[0][0]

    with suppress(AssertionError):
        await eventually(lambda: not count(), 60)
    return count()
