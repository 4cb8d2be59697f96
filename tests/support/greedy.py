"""Generated trees of model agents that never stop by themselves, and what the provider billed for each."""

import asyncio
import json
import random
import re
from dataclasses import dataclass

from runtree import Budget, Result
from tests.support.provider import Reply, tokens
from tests.support.waiting import all_events, of_kind

AGENTS = {
    "lead": "spawnable: [lead, learned, glutton]\nmax_iterations: 500",
    "learned": "spawnable: [lead, glutton]\nmax_iterations: 500",
    "glutton": "stateful: true\nmax_iterations: 500",
}
LONG_INSTRUCTIONS = " Mind the rules." * 600
MAX_OUTPUT_TOKENS = 600
TASK = re.compile(r"tree (\d+) at ([\d.]+)")


def settings(folder, provider):
    for name, front_matter in AGENTS.items():
        instructions = name + LONG_INSTRUCTIONS * (name == "learned")
        (folder / f"{name}.md").write_text(f"---\n{front_matter}\n---\n{instructions}")
    prices = {"input_price": 2, "output_price": 10, "max_output_tokens": MAX_OUTPUT_TOKENS}
    return {
        "agents": folder,
        "model": "fake",
        "providers": {"loopback": {"base_url": provider.url}},
        "models": {"fake": {"id": "loopback:fake", **prices}},
    }


def answer_of(seed, place="0"):
    return f"The answer of {place}." + " So it is." * random.Random(f"{seed} {place}").randint(1, 150)


def script(request):
    """Whoever has tools calls them."""
    seed, place = TASK.match(request.prompt).groups()
    if not request.tools:
        return answer_of(seed, place)
    rng = random.Random(f"{seed} {place} {request.turn}")
    words = "Let me see. " * rng.choice([0, 5, 40, 160])
    if "spawn_agents" not in request.tools:
        return Reply(words, [("update_state", {"state": {"turn": request.turn}})])
    agents = ["glutton"] * 3 + ["lead", "learned"] * (place.count(".") < 2)
    children = [
        {"agent": rng.choice(agents), "prompt": f"tree {seed} at {place}.{request.turn}{n}"}
        | ({"budget": {"max_tokens": rng.randint(1000, 9000)}} if rng.random() < 0.2 else {})
        for n in range(rng.randint(1, 6))
    ]
    mode = rng.choice(["wait"] * 4 + ["poll", "detach"] * (place == "0"))
    batch = {"agents": children, "mode": mode, "max_concurrency": rng.choice([0, 0, 2])}
    return Reply(words, [("spawn_agents", batch)])


@dataclass
class Outcome:
    seed: int
    budget: Budget
    result: Result
    billed: tuple  # Input tokens, output tokens and cost.
    closing_fits: bool  # Whether a whole closing turn, as the provider counts it, fits a quarter.

    @property
    def has_answer(self):
        is_for_budget = self.result.stop_reason in ("token_budget", "cost_budget")
        return is_for_budget and self.result.final_text == answer_of(self.seed)

    @property
    def share_spent(self):
        read, written, cost = self.billed
        limits = self.budget.max_tokens, self.budget.max_cost_micros
        return max(
            spent / limit for spent, limit in zip((read + written, cost), limits, strict=True) if limit
        )

    @property
    def equals_ledger(self):
        usage = self.result.total_usage
        return (usage.input_tokens, usage.output_tokens, usage.cost_micros) == self.billed


async def grow(client, provider, seed):
    rng = random.Random(seed)
    size = int(3000 * 20 ** rng.random())
    limits = {"max_tokens": size}, {"max_cost_micros": 3 * size}
    budget = Budget(**rng.choice([*limits, limits[0] | limits[1]]))
    agent = rng.choice(["lead", "lead", "learned"])
    run = await client.start(agent, f"tree {seed} at 0", budget=budget)
    events = await all_events(run, include_descendants=True)
    own = [request for request in list(provider.requests) if request.prompt.startswith(f"tree {seed} ")]
    read, written = sum(r.input_tokens for r in own), sum(r.output_tokens for r in own)
    fits = _closing_fits(agent, [event for event in events if event.run_id == run.run_id], seed, budget)
    return Outcome(seed, budget, await run.result(), (read, written, 2 * read + 10 * written), fits)


async def grow_all(client, provider, seeds, at_once=4):
    places = asyncio.Semaphore(at_once)

    async def one(seed):
        async with places:
            return await grow(client, provider, seed)

    return await asyncio.gather(*map(one, seeds))


def _closing_fits(agent, events, seed, budget):
    """In the provider's tokens. It counts only the words, so it errs towards fitting."""
    said = [LONG_INSTRUCTIONS * (agent == "learned")]
    said += [event.tool_finished.content + event.prompted.text for event in events]
    for event in of_kind(events, "model_responded"):
        reply = event.model_responded
        said += [reply.text * bool(reply.tool_calls), *(call.arguments for call in reply.tool_calls)]
    read, written = tokens(json.dumps("".join(said))), tokens(answer_of(seed))
    needs = (read + written, budget.max_tokens), (2 * read + 10 * written, budget.max_cost_micros)
    return all(4 * need <= limit for need, limit in needs if limit)
