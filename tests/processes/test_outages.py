"""An outage costs only time: a silent database, no memory, a lost table."""

import asyncio
import re
import resource
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from runtree_projections.runs import RUNS
from tests.chaos.proxy import Proxy
from tests.processes.test_replicas import health
from tests.support.server import Server, runtree, sql
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

BULKY = """
import asyncio, pathlib
from runtree import agent

@agent
async def bulky(ctx, prompt):
    value = "x" * 60_000  # A larger one would be no part of its commit.

    async def work(n):
        pathlib.Path(prompt, f"began-{ctx.run_id}-{n}").touch()
        while not pathlib.Path(prompt, f"gate-{ctx.run_id}").exists():
            await asyncio.sleep(0.5)
        return value

    values = await asyncio.gather(*(ctx.step("work", work, n) for n in range(17)))
    pathlib.Path(prompt, f"ended-{ctx.run_id}").touch()
    return str(sum(map(len, values)))
"""


async def test_work_resumes_and_the_server_stops_though_its_connections_go_silent(postgres, effects):
    async with Proxy(postgres.port) as proxy:
        server = Server(proxy.url(postgres.new_database()), db_timeout_seconds=2)
        try:
            await asyncio.to_thread(server.start)
            async with server.client() as client:
                run = await client.start("gated", "a", params=effects.params)
                await eventually(effects.waiting)
                proxy.silence()
                effects.open()
                assert (await asyncio.wait_for(run.result(), 30)).final_text == "after a"
                assert len([run async for run in client.list_runs()]) == len(effects.waiting()) == 1
            await eventually(lambda: health(server))
            proxy.silence()
            assert await asyncio.to_thread(server.terminate) == 0
        finally:
            server.__exit__()


async def test_commits_resume_after_memory_ran_out(serve, sqlite, tmp_path):
    (agents := tmp_path / "agents").mkdir()
    (agents / "bulky.py").write_text(BULKY)
    # A commit that timed out would have the writer go on in small batches, which may fit.
    patient = {"lease_seconds": 600, "db_timeout_seconds": 300}
    server = serve(sqlite, agents, max_commit_bytes=2**28, max_concurrent_steps=2000, **patient)
    pid, unlimited = server.process.pid, resource.RLIM_INFINITY
    async with server.client() as client:
        runs = [await client.start("bulky", str(tmp_path)) for _ in range(60)]
        await eventually(lambda: len(list(tmp_path.glob("began-*"))) == 17 * len(runs))
        with closing(sqlite3.connect(sqlite.removeprefix("sqlite:///"))) as other:
            other.execute("BEGIN IMMEDIATE")
            # The first run holds up the writer, so that the others' values are left for one later batch.
            (tmp_path / f"gate-{runs[0].run_id}").touch()
            await eventually((tmp_path / f"ended-{runs[0].run_id}").exists)
            for run in runs:
                (tmp_path / f"gate-{run.run_id}").touch()
            await eventually(lambda: len(list(tmp_path.glob("ended-*"))) == len(runs))
            used = int(re.search(r"VmData:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024
            resource.prlimit(pid, resource.RLIMIT_DATA, (used + 20 * 2**20, unlimited))
        await eventually(lambda: re.search("MemoryError|EncodeError", server.log))
        resource.prlimit(pid, resource.RLIMIT_DATA, (unlimited, unlimited))
        assert {(await run.result()).value for run in runs} == {"1020000"}
    await eventually(lambda: health(server))


async def test_a_server_that_starts_without_a_read_model_builds_it(serve, new_db):
    server = serve(new_db())
    async with server.client() as client:
        done = await client.run("echo")
        assert server.terminate() == 0
        sql(server.db, f"DROP TABLE {RUNS}")
        server.start()
        assert [run.run_id async for run in client.list_runs()] == [done.run_id]
    assert "Traceback" not in server.log


async def test_a_server_that_fails_while_it_adopts_trees_stops_like_any_other(serve, sqlite):
    server = serve(sqlite, None)
    async with server.client() as client:
        run = await client.start("external")
        assert server.terminate() == 0
        sql(sqlite, "CREATE TRIGGER no BEFORE UPDATE ON trees BEGIN SELECT RAISE(ABORT, 'no claims'); END")
        with pytest.raises(RuntimeError, match="no claims"):
            server.start()
        assert sql(sqlite, "SELECT id FROM replicas") == []
        sql(sqlite, "DROP TRIGGER no")
        server.start()
        assert (await run.finish("done")).final_text == "done"


async def test_an_outage_under_an_operators_command_is_one_clear_line(serve, postgres):
    server = serve(db := postgres.new_database(), None)
    async with server.client() as client:
        await (await client.start("external", idempotency_ttl=0.001)).finish()
    server.kill()
    sql(db, f"ALTER DATABASE {db.rpartition('/')[2]} SET default_transaction_read_only = on")
    for command in (["prune", "--older-than", "0s"], ["projections", "rebuild"]):
        said = runtree(*command, "--db", db).stderr
        assert re.fullmatch(r"error: the database failed \(.*read-only transaction\): try again\n", said)
