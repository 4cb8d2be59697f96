"""One agent with five tool calls: plain, with Runtree's adapter, and durable in its framework's own way.

`python -m benchmarks.durable CONTENDER [DATABASE]` measures one of them, and prints its figures as JSON.
Each runs in that one process, so its CPU time is all but the database's.
"""

import asyncio
import json
import sys
import time
import uuid
from contextlib import asynccontextmanager
from functools import partial

import runtree
from benchmarks.harness import Row, alternate, expect, in_own_process, median_ms, per_second

RUNS_AT_ONCE, LOAD_SECONDS = 32, 8
# Each framework's contenders: the plain agent, ours, and the peer with its name.
FRAMEWORKS = {
    "A pydantic-ai agent": ("pydantic_plain", "pydantic_runtree", "pydantic_dbos", "DBOS"),
    "A LangChain agent": (
        "langgraph_plain",
        "langgraph_runtree",
        "langgraph_checkpointer",
        "LangGraph's checkpointer",
    ),
}


async def measure(contender, url):
    runs = 0

    async def one():
        nonlocal runs
        tag, runs = uuid.uuid4().hex, runs + 1
        expect(await run_agent(tag), tag + "+++++")

    async with contender(url) as run_agent:
        await one()
        single_ms = await median_ms(one)
        runs, began = 0, time.process_time()
        runs_per_s = await per_second(one, RUNS_AT_ONCE, LOAD_SECONDS)
        cpu_ms = (time.process_time() - began) * 1000 / runs
    return {"single_ms": single_ms, "runs_per_s": runs_per_s, "cpu_ms": cpu_ms}


@asynccontextmanager
async def embedded(agent, url):
    async def run_agent(tag):
        return (await client.run(agent, tag)).final_text

    async with runtree.embed(agent, db=url) as client:
        yield run_agent


@asynccontextmanager
async def pydantic_plain(url):
    from benchmarks.pydantic_agents.five_tools import build, extend

    built = build(extend)

    async def run_agent(tag):
        return (await built.run(tag)).output

    yield run_agent


def pydantic_runtree(url):
    from benchmarks.pydantic_agents.five_tools import five_tools

    return embedded(five_tools, url)


@asynccontextmanager
async def pydantic_dbos(url):
    """With no queue. Its integration records a tool call only if the tool is a step."""
    from dbos import DBOS
    from pydantic_ai.durable_exec.dbos import DBOSDurability

    from benchmarks.pydantic_agents.five_tools import build, extend

    DBOS(config={"name": "durable", "system_database_url": url, "log_level": "ERROR"})
    built = build(DBOS.step()(extend), DBOSDurability())

    @DBOS.workflow()
    async def run_agent(tag):
        return (await built.run(tag)).output

    DBOS.launch()
    yield run_agent


@asynccontextmanager
async def langgraph_plain(url):
    from benchmarks.langgraph_agents import build, runner

    yield runner(build())


def langgraph_runtree(url):
    from benchmarks.langgraph_agents import five_tools

    return embedded(five_tools(), url)


@asynccontextmanager
async def langgraph_checkpointer(url):
    from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver

    from benchmarks.langgraph_agents import build, runner

    async with AsyncPostgresSaver.from_conn_string(url) as saver:
        await saver.setup()
        yield runner(build(saver), durability="sync")


async def durable(postgres):
    def measured(contender):
        return in_own_process("benchmarks.durable", contender, postgres.new_database())

    for agent, (*contenders, peer) in FRAMEWORKS.items():
        found = await alternate(**{name: partial(measured, name) for name in contenders})
        plain, ours, theirs = (found[name] for name in contenders)
        added = [each["cpu_ms"] - plain["cpu_ms"] for each in (ours, theirs)]
        yield Row(f"{agent} with five tool calls", "runs/s", ours["runs_per_s"], theirs["runs_per_s"], peer)
        yield Row(f"{agent}, CPU added to the plain agent's", "ms", *added, peer, at_most=0.5)
        yield Row(f"{agent}, one at a time", "ms", ours["single_ms"], theirs["single_ms"], peer, at_most=1)


if __name__ == "__main__":
    name, url = [*sys.argv[1:], ""][:2]
    print(json.dumps(asyncio.run(measure(globals()[name], url))), flush=True)
