"""What siblings that share long instructions pay, by the stand-in provider's ledger."""

import os
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import Row, alternate, expect, server
from runtree import Spec
from tests.support import caches as ledger
from tests.support.provider import Provider
from tests.support.server import RUNTREE

SIBLINGS = int(os.environ.get("SIBLINGS", "32"))
MODEL, FIRST_TOKEN_SECONDS = "claude-sonnet-4-5", 0.5
TEXTS = {"long": "Follow the handbook. " * 3810, "short": "Follow the handbook."}  # 20,000 tokens, and 5.
CONFIG = 'model = "anthropic:claude-sonnet-4-5"\n[providers.anthropic]\nbase_url = "{url}"\n'
# A server whose meter finds no prefixes. `prompt_caching = false` would take Markdown agents' own marks too.
WITHOUT = (
    *(sys.executable, "-c"),
    "from runtree.metered.prefixes import CACHING; CACHING['endpoints'] = [];"
    f"import runpy; runpy.run_path({RUNTREE!r}, run_name='__main__')",
    "serve",
)
CODE = """
from anthropic import AsyncAnthropic
from runtree import agent

@agent
async def code(ctx, prompt):
    async def ask():
        claude = AsyncAnthropic(base_url=ctx.params["url"], api_key="dummy", http_client=ctx.http_client())
        options = {"system": ctx.params["system"], "messages": [{"role": "user", "content": prompt}]}
        async with claude.messages.stream(model=ctx.params["model"], max_tokens=100, **options) as reply:
            return await reply.get_final_text()

    return await ctx.step("ask", ask)
"""


async def caches(postgres):
    with Provider() as provider, tempfile.TemporaryDirectory() as folder:
        url, agents = provider.url.removesuffix("/v1"), Path(folder)
        (agents / "code.py").write_text(CODE)
        for name, text in TEXTS.items():
            (agents / f"{name}.md").write_text(f"---\n---\n{text}")
        config = CONFIG.format(url=url)
        with (
            server(postgres.new_database(), agents, config=config) as warming,
            server(postgres.new_database(), agents, config=config, program=WITHOUT) as without,
        ):
            params = {"url": url, "model": MODEL, "system": TEXTS["long"]}
            for name, agent, given in [("Markdown agents", "long", {}), ("Code", "code", params)]:
                found = await _compare(warming, without, provider, agent, given)
                title = f"{name}: {SIBLINGS} siblings that share 20,000 tokens, input cost"
                yield Row(title, "cents", *(each["cents"] for each in found), "without warming", at_most=0.2)
            found = await _compare(warming, without, provider, "short", {})
            title = f"Until the last of {SIBLINGS} siblings with short prompts has asked"
            yield Row(title, "ms", *(each["ms"] for each in found), "without warming", at_most=1.25)


async def _compare(warming, without, provider, agent, params):
    contenders = {
        "warming": lambda: _fan_out(warming, provider, agent, params),
        "without": lambda: _fan_out(without, provider, agent, params),
    }
    for first in contenders.values():  # It loads the provider's SDK.
        await first()
    return (await alternate(**contenders)).values()


async def _fan_out(running, provider, agent, params):
    arrivals = []

    def answer(request):
        arrivals.append(time.monotonic())
        time.sleep(FIRST_TOKEN_SECONDS)
        return "Done."

    provider.script, provider.requests, provider.cache = answer, [], {}
    async with running.client() as client:
        root, began = await client.start("external"), time.monotonic()
        await root.spawn([Spec(agent, f"Case {n}.", params=params) for n in range(SIBLINGS)], mode="poll")
        results = await root.poll()
        await root.finish()
    for n, result in enumerate(results):
        [request] = [each for each in provider.requests if f"Case {n}." in str(each.body["messages"])]
        expect((result.final_text, result.usage.cost_micros), ("Done.", ledger.cost(request)))
    cents = sum(ledger.cost(request, output=False) for request in provider.requests) / 10_000
    return {"cents": cents, "ms": (max(arrivals) - began) * 1000}
