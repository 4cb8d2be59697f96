"""Bulk jobs through `kill -9`, and on two replicas."""

import asyncio

import pytest

from tests.support.server import sql
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

TREES = 45  # A job takes them in three goes.
AGENT = """
from runtree import agent

@agent
async def shaky(ctx, prompt):
    if (await ctx.step("key", lambda: ctx.run_id)) == ctx.run_id:
        raise ValueError("only a retry, which reuses that step, gets past this")
    while True:
        await ctx.sleep(0.5 if prompt == "busy" else 3600)
"""


async def runs(client, **filters):
    return [run async for run in client.list_runs(agent="shaky", **filters)]


async def test_bulk_jobs_take_each_tree_once_when_their_replica_is_killed(serve, new_db, tmp_path):
    (tmp_path / "agents").mkdir()
    (tmp_path / "agents/shaky.py").write_text(AGENT)
    db = new_db()

    def start():
        return serve(db, tmp_path / "agents", rest_after_seconds=0.1)

    def count(where):
        return sql(db, f"SELECT count(*) FROM events WHERE {where}")[0][0]

    async def interrupted(verb, sign, more_than=0, **options):
        """Kills the job's replica once it has begun. On PostgreSQL, the other one takes over."""
        async with replicas[0].client() as client:
            job = await getattr(client, verb)(agent="shaky", **options)
            await eventually(lambda: count(sign) > more_than)
        replicas.pop(0).kill()
        replicas.append(start())
        return job.run_id

    replicas = [start() for _ in range(1 if db.startswith("sqlite") else 2)]
    async with replicas[-1].client() as client:
        failed = await asyncio.gather(*(client.run("shaky") for _ in range(TREES)))
        failed.append(await client.run("shaky", "busy"))

    # The first retry never rests, so this job waits in the middle of a page.
    job_id = await interrupted("retry_runs", "originator_id LIKE 'retry/%'", max_concurrency=1)
    async with replicas[-1].client() as client:
        rival = await client.retry_runs(agent="shaky", max_concurrency=1000)
        assert (await rival.result()).structured["not_retried"] == 0
        await client.handle((await client.handle(failed[-1].run_id).get()).run.retried_by).cancel()
        assert (await client.handle(job_id).result()).status == "completed"
        originals = [run.forked_from for run in await runs(client) if run.forked_from]
        assert sorted(originals) == sorted(result.run_id for result in failed)

    job_id = await interrupted("cancel_runs", "topic = 'run.cancelled'", more_than=1)
    async with replicas[-1].client() as client:
        assert (await client.handle(job_id).result()).status == "completed"

        async def all_are_cancelled():
            return len(await runs(client, statuses=["cancelled"])) == len(failed)

        await eventually(all_are_cancelled)

    job_id = await interrupted("delete_runs", "topic = 'tree.pruned'")
    async with replicas[-1].client() as client:
        assert (await client.handle(job_id).result()).status == "completed"
        assert await runs(client) == []
    assert count("topic = 'tree.pruned'") == 2 * len(failed)
