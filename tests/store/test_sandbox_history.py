"""A tree's files through crashes, rests, forks, turns and deletions."""

import asyncio
import json
import tempfile

import pytest

from runtree import agent, testing, tool
from runtree_service.store.blobs.blobs import Blobs
from runtree_service.store.migrations import open_database
from tests.support import sandbox
from tests.support.in_process import question_of, rests
from tests.support.provider import Provider
from tests.support.sandbox import bash, do, edit, is_running, read, write
from tests.support.server import sql
from tests.support.waiting import events_until, eventually

pytestmark = pytest.mark.slow

SHOW = bash("cat log")


def append(line):
    return bash(f"echo {line} >> log")


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture
def settings(tmp_path, scratch, sqlite):
    with Provider(sandbox.obey) as provider:
        found = sandbox.settings(tmp_path, provider) | {"db": sqlite}
        (found["workspace"] / "log").write_text("0\n")
        yield found


def copies(scratch):
    return list(scratch.glob("runtree-sandbox-*/*/log"))


async def child(ctx, *turns):
    return json.loads((await ctx.spawn("coder", json.dumps(turns))).value)


async def test_another_replica_gets_the_files_as_they_were_whatever_its_own_workspace_has(
    settings, new_db, scratch
):
    @agent
    async def lead(ctx, prompt):
        await child(ctx, append(1))
        await ctx.receive()
        return await child(ctx, bash("cat *"))

    settings |= {"db": new_db(), "rest_after_seconds": 0.05}
    (other := settings["workspace"] / "other").write_text("as it was\n")
    async with testing.serve(lead, **settings) as client:
        run = await client.start("lead")
        await events_until(run, "receiving")
        await rests(settings["db"], run)
        await eventually(lambda: not copies(scratch))
    other.write_text("changed\n")
    async with testing.serve(lead, **settings) as client:
        assert (await do(client, bash("cat *")))[1] == ["0\nchanged\n"]
        await (run := client.handle(run.run_id)).send()
        assert (await run.result()).value == ["0\n1\nas it was\n"]
        await eventually(lambda: not copies(scratch))


async def test_a_command_that_a_crash_or_a_cancel_cuts_off_leaves_no_change_and_no_process(
    settings, tmp_path
):
    (gates := tmp_path / "gates").mkdir()
    marker = f"waiter-{tmp_path}"
    waits = bash(f"echo 1 >> log; [ -e {gates}/open ] || (exec -a {marker} sleep 30)")
    async with testing.simulate(**settings, sandbox_folders=[gates]) as sim:
        cancelled = await sim.start("coder", json.dumps([waits]))
        await eventually(lambda: is_running(marker))
        await cancelled.cancel()
        await eventually(lambda: not is_running(marker))
        assert await cancelled.diff() == b""

        leaves = bash(f"(exec -a {marker} sleep 30) &")
        run = await sim.start("coder", json.dumps([waits, leaves, SHOW]))
        await eventually(lambda: is_running(marker))
        (gates / "open").touch()
        await sim.crash()
        assert json.loads((await run.result()).value)[-1] == "0\n1\n" and not is_running(marker)


async def test_a_fork_has_the_files_of_its_event(settings):
    async with testing.serve(**settings) as client:
        run, results = await do(client, append("$RANDOM$RANDOM"), append("$RANDOM$RANDOM"), SHOW)
        first, *_ = [event async for event in run.events() if event.tool_finished.changed_paths == ["log"]]
        (settings["workspace"] / "log").write_text("changed\n")
        fork = await run.fork(at_sequence=first.sequence)
        then, now = results[-1].split(), json.loads((await fork.result()).value)[-1].split()
        assert now[:2] == then[:2] and now[2] != then[2] and len(now) == 3
        assert await fork.diff(as_of_sequence=1) == await run.diff(as_of_sequence=first.sequence) != b""


async def test_a_retry_has_the_edits_of_all_that_it_reuses_once(settings):
    failures = [RuntimeError(), RuntimeError()]

    @agent
    async def lead(ctx, prompt):
        await asyncio.gather(child(ctx, append(1), append(1)), child(ctx, append(1)))
        if failures:
            raise failures.pop()
        return await child(ctx, SHOW)

    async with testing.serve(lead, **settings) as client:
        run = await client.start("lead")
        for _ in range(2):
            await run.result()
            run = await run.fork()
        assert (await run.result()).value == ["0\n1\n1\n1\n"]


async def test_a_retry_does_not_make_an_edit_that_was_refused_before(settings):
    (settings["agents"] / "coder.md").write_text(sandbox.CODER.replace("max_it", "approval: Read\nmax_it"))
    async with testing.serve(**settings) as client:
        run = await client.start("coder", json.dumps([edit("log", "1", "wrong"), append(1), read("log")]))
        await question_of(client, run)
        await run.cancel()
        retry = await run.fork()
        await client.answer((await question_of(client, retry)).question_id)
        assert json.loads((await retry.result()).value)[-1] == "1\t0\n2\t1"


async def test_a_retry_that_asks_its_model_anew_shows_it_the_files_as_they_are(settings):
    failures = [RuntimeError()]

    @tool
    def flaky() -> str:
        """Fails once."""
        if failures:
            raise failures.pop()
        return "fine"

    (settings["agents"] / "coder.md").write_text(sandbox.CODER.replace("Bash", "Bash, flaky"))
    async with testing.serve(flaky, **settings) as client:
        run = await client.start("coder", json.dumps([("flaky", {}), SHOW, append(1), SHOW]))
        *_, last = [event.sequence async for event in run.events() if event.HasField("tool_finished")]
        fork = await run.fork(at_sequence=last)
        assert json.loads((await fork.result()).value) == ["fine", "0\n1\n", "[no output]", "0\n1\n"]


async def test_the_files_go_on_to_a_conversations_next_turn_and_past_continue_as_new(settings):
    @agent
    async def looping(ctx, prompt):
        results = await child(ctx, append(prompt), SHOW)
        return results[-1] if prompt == "3" else await ctx.continue_as_new(str(int(prompt) + 1))

    async with testing.serve(looping, **settings) as client:
        await do(client, append(1), conversation="c")
        await do(client, conversation="c")
        assert (await do(client, append(2), SHOW, conversation="c"))[1][-1] == "0\n1\n2\n"

        run = await client.start("looping", "1")
        assert (await run.result()).value == "0\n1\n2\n3\n"
        *_, last = [event.sequence async for event in run.events() if event.HasField("continued")]
        assert (await (await run.fork(at_sequence=last)).result()).value == "0\n1\n2\n3\n"


async def test_a_workspace_is_stored_once_and_goes_with_the_last_tree_that_has_it(settings, new_db, scratch):
    def stored():
        database = open_database(db)
        database.query("UPDATE blob_holds SET since = 0")  # So that only events hold anything.
        Blobs(database).sweep()
        database.close()
        return sql(db, "SELECT coalesce(sum(size), 0) FROM blobs")[0][0]

    (settings["workspace"] / "large").write_text("x" * 100_000)
    async with testing.serve(**settings | {"db": (db := new_db())}) as client:
        unused, _ = await do(client)
        assert (
            stored() == 0 and await unused.diff() == b"" and not list(scratch.glob("runtree-sandbox-*/*/*"))
        )
        runs = [(await do(client, write("log", f"{n}\n")))[0] for n in (1, 2)]
        assert 100_000 < stored() < 102_000
        await (await client.delete_runs(runs[0].run_id)).result()
        assert stored() > 100_000 and b"-0\n+2\n" in await runs[1].diff()
        await (await client.delete_runs(runs[1].run_id)).result()
        assert stored() == 0
