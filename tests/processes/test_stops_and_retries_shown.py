"""What commands, MCP, A2A and telemetry make of runs that are parked, cleaning up or retried."""

import re
import uuid

import grpc
import pytest
from a2a.client import ClientConfig, create_client
from a2a.types import a2a_pb2 as a2a
from a2a.utils.errors import TaskNotCancelableError

from runtree import Status
from runtree.v1.run_service_pb2 import FinishRunRequest
from runtree.v1.run_service_pb2_grpc import RunServiceStub
from runtree_service.api.sizes import MAX_ERROR_CHARS
from tests.support.a2a import plain_client, send, state
from tests.support.collector import Collector
from tests.support.mcp_host import User, accept, host
from tests.support.metrics import scrape, shows
from tests.support.server import Server, runtree, sql
from tests.support.terminal import Terminal
from tests.support.waiting import events_until, eventually, reaches

CODE = """
import asyncio, os, uuid
from runtree import agent

async def until(path):
    while not os.path.exists(path):
        await asyncio.sleep(0.02)

@agent
async def renter(ctx, gate):
    try:
        await ctx.receive()
    finally:
        await ctx.step("stop", until, gate)

@agent
async def mailer(ctx, prompt):
    await ctx.step("mail", str, uuid.uuid4())
    await ctx.receive()
    return "mailed"

@agent
async def reader(ctx, path):
    return await ctx.step("read", lambda: open(path).read())
"""


@pytest.fixture(scope="module")
def collector():
    with Collector() as loopback:
        yield loopback


@pytest.fixture(scope="module")
def server(tmp_path_factory, collector):
    (folder := tmp_path_factory.mktemp("shown")).joinpath("team.py").write_text(CODE)
    options = {"http": "127.0.0.1:0", "rest_after_seconds": 0.2, "env": collector.env}
    with Server(f"sqlite:///{folder}/runtree.db", folder, **options) as shared:
        yield shared


@pytest.fixture
async def client(server):
    async with server.client() as connected:
        yield connected


@pytest.fixture
def cli(server):
    return lambda *args, **options: runtree(*args, env={"RUNTREE_SERVER": server.address}, **options)


async def rests(server):
    await eventually(lambda: sql(server.db, "SELECT wakes_at > 1 FROM trees") == [(1,)])


async def parked(server, client):
    run = await client.start("mailer")
    await events_until(run, "receiving")
    await rests(server)
    await run.send()
    await reaches(run, Status.PAUSED)
    return run


async def test_a_parked_run_is_shown_and_answered_by_commands_but_never_over_mcp(server, client, cli):
    run = await parked(server, client)
    question = f"{run.run_id}-q1"
    async with host(server, user=(user := User(accept(approve=True)))) as it:
        report = await it.wait(run.run_id, timeout_seconds=0.05)
        assert (report["questions"], user.forms) == ([], []) and "It is parked" in report["next"]
        for reply in (accept(approve=True), {"action": "decline"}):
            arguments = {"run_id": run.run_id, "timeout_seconds": 0}
            result = await it.client.call_tool("wait_run", arguments, input_responses={question: reply})
            assert "was not taken" in result.structured_content["next"]
    assert re.match(rf"question {question}, .*: mailer needs an admin\n.*'mail'", cli("questions").stdout)
    assert f"runtree answer {question} --approve" in cli("show", run.run_id).stdout
    assert "stays parked" in cli("resume", run.run_id).stderr
    assert cli("answer", question, "--approve").stdout == f"{question} approved by default\n"
    watched = cli("watch", run.run_id).stdout
    assert " parked the code no longer matches" in watched and " unparked approved by default" in watched
    assert watched.endswith("\nmailed\n")


async def test_run_says_that_it_is_parked_and_that_its_clean_up_was_skipped(server, client, cli):
    run = await parked(server, client)
    await run.cancel()
    assert "clean-up was skipped" in cli("watch", run.run_id).stderr
    assert re.search(r"\nclean-up +skipped", cli("show", run.run_id).stdout)
    with Terminal("run", "mailer", env={"RUNTREE_SERVER": server.address}) as terminal:
        terminal.shows("waiting for a message")
        await rests(server)
        run = client.handle((await anext(client.list_runs())).run_id)
        await run.send()
        terminal.shows(f"run {run.run_id} is parked")
    await run.cancel()


async def test_a_run_that_cleans_up_has_not_ended_and_is_counted_once(
    server, client, cli, collector, tmp_path
):
    before = scrape(server)["runs_ended_total_cancelled"]
    run = await client.start("renter", str(gate := tmp_path / "gate"))
    await events_until(run, "receiving")
    assert "It is cleaning up" in cli("cancel", run.run_id).stderr
    assert re.search(r"\nclean-up +under way", cli("show", run.run_id).stdout)
    await shows(server, runs_running=1, runs_ended_total_cancelled=before)
    async with host(server) as it:
        reports = [
            await it.call("cancel_run", run_id=run.run_id),
            await it.wait(run.run_id, timeout_seconds=0),
        ]
        assert [(report["status"], report["ended"]) for report in reports] == [("cancelled", False)] * 2
        gate.touch()
        assert (await it.wait(run.run_id))["ended"] is True
    await shows(server, runs_running=0, runs_ended_total_cancelled=before + 1)
    await eventually(lambda: len(collector.of(run.run_id)) > 1)
    assert sorted(span.name.startswith("step ") for span in collector.of(run.run_id)) == [False, True]
    assert " stopping cancelled (cancelled); its code cleans up" in cli("watch", run.run_id).stdout


async def test_an_a2a_task_has_one_final_state_and_does_not_wait_for_clean_up(server, client, tmp_path):
    async with plain_client(None) as http:
        peer = await create_client(
            f"{server.url}/a2a/renter", ClientConfig(httpx_client=http, streaming=False)
        )
        task = await send(peer, str(gate := tmp_path / "gate"), wait=False)
        await events_until(client.handle(task.id), "receiving")
        cancelled = await peer.cancel_task(a2a.CancelTaskRequest(id=task.id))
        assert (state(cancelled), cancelled.status.message.parts[0].text) == ("canceled", "cancelled")
        with pytest.raises(TaskNotCancelableError):
            await peer.cancel_task(a2a.CancelTaskRequest(id=task.id))
        gate.touch()
        await client.handle(task.id).result()
        assert (await peer.get_task(a2a.GetTaskRequest(id=task.id))).status == cancelled.status


def test_retries_say_what_they_retried_and_a_chat_shows_the_turn_once(server, cli, tmp_path):
    name, file = uuid.uuid4().hex, tmp_path / "text"
    cli("chat", "reader", "--conversation", name, input=f"{file}\n")
    first = cli("list", "--conversation", name).stdout.splitlines()[1].split()[0]
    second = re.match(rf"started (\w+), a retry of {first}\n", cli("retry", first).stderr)[1]
    file.write_text("found")
    later = rf"(\w+), a retry of {second}, which comes after {first} in its chain of retries\n"
    third = re.match(f"started {later}", cli("retry", first).stderr)[1]
    assert re.match(f"rejoined {later}", cli("retry", first).stderr)[1] == third
    assert re.search(rf"\nretried by +{second}\n", cli("show", first).stdout)
    assert cli("list", "--conversation", name).stdout.count("(retried)") == 2
    with Terminal("chat", "reader", env={"RUNTREE_SERVER": server.address}) as terminal:
        terminal.shows(rf"\Acontinuing conversation {name}\n> [^>]+\nfound\n>$")


def test_a_token_can_have_the_scope_admin(cli):
    assert 'scopes = ["admin"]' in cli("token", "--scope", "admin").stdout


@pytest.mark.parametrize("shrinks", [False, True])
async def test_a_huge_error_is_cut_and_no_part_of_a_secret_at_the_cut_shows(server, client, shrinks):
    head = ("Bearer " + "a" * MAX_ERROR_CHARS if shrinks else "oh " * MAX_ERROR_CHARS)[: MAX_ERROR_CHARS - 20]
    text = f"{head} db://me:hunter2hunter2hunter2@host " + "cookie:'://a:" * 300_000
    run = await client.start("external")
    with grpc.insecure_channel(server.address) as channel:
        request = FinishRunRequest(run_id=run.run_id, error={"message": text})
        first, again = (RunServiceStub(channel).FinishRun(request).result for _ in "12")
    assert first == again
    assert "hunter" not in first.error.message and first.error.message.endswith("[cut]")
    assert shrinks or first.error.message.startswith("oh oh")
