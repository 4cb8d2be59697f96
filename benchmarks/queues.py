"""How long one user's run takes while another has many queued under the same limit."""

import os

from benchmarks.harness import ROOT, Row, expect, median_ms, repeated, server
from tests.support.server import sql, token_entry
from tests.support.waiting import eventually

QUEUED = int(os.environ.get("QUEUED_RUNS", "10000"))  # Within the default max_tenant_trees.
CONFIG = "".join(token_entry(user, "acme", user, "read write") for user in ("loud", "quiet"))
CONFIG += '[limits.reports]\nconcurrency = 1\nper = "user"\n'


async def queues(postgres):
    """Once, not three times."""
    db = postgres.new_database()
    with server(db, ROOT / "benchmarks/queued_agents", config=CONFIG) as running:
        async with (
            running.client(token="loud", retry_seconds=300) as loud,
            running.client(token="quiet") as quiet,
        ):

            async def one():
                expect((await quiet.run("report")).final_text, "done")

            await one()
            alone = await median_ms(one)
            await repeated(lambda: loud.start("report", "hold"), 32, QUEUED + 1)
            await eventually(
                lambda: sql(db, "SELECT count(*) FROM run_queues WHERE stage = 0") == [(QUEUED,)]
            )
            behind = await median_ms(one)
            [(in_memory,)] = sql(db, "SELECT count(*) FROM trees WHERE wakes_at = 0")
    yield Row(
        f"A run, beside another user's {QUEUED:,} queued", "ms", behind, alone, "with none", at_most=1.5
    )
    yield Row("Those of them that are in memory", "trees", in_memory, 500, at_most=1)
