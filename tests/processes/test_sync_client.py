"""`SyncClient`, as scripts, notebooks and threaded web servers use it."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from runtree import Client, NotFound, Spec, Status, SyncClient
from runtree.client.handle import RunHandle
from runtree.client.sync_client import SyncRunHandle
from tests.support.server import Server
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def lone(tmp_path_factory):
    with Server(f"sqlite:///{tmp_path_factory.mktemp('sync')}/runtree.db", max_tenant_streams=20) as server:
        yield server


@pytest.fixture
def client(lone):
    with SyncClient(lone.address) as connected:
        yield connected


@pytest.mark.parametrize(("twin", "original"), [(SyncClient, Client), (SyncRunHandle, RunHandle)])
def test_it_has_every_method_of_the_async_client(twin, original):
    assert {n for n in dir(twin) if n[0] != "_"} == {n for n in dir(original) if n[0] != "_"}


def test_it_starts_steers_reads_and_forks_runs(client):
    parent = client.start("external", idempotency_key="k", labels={"by": "script"})
    assert client.start("external", idempotency_key="k", labels={"by": "script"}).deduplicated
    parent.spawn([Spec("echo", "a"), Spec("echo", "b")], mode="poll")
    assert [result.final_text for result in parent.poll()] == ["a", "b"]
    assert parent.finish("both").status == Status.COMPLETED
    assert [event.WhichOneof("kind") for event in client.handle(parent.run_id).events()][-1] == "completed"
    assert parent.run_id in [run.run_id for run in client.list_runs(labels={"by": "script"})]
    assert client.handle(client.run("broken").run_id).fork().result().status == Status.FAILED


def test_a_refusal_is_raised_with_its_type_from_a_call_and_from_a_stream(client):
    with pytest.raises(NotFound):
        client.run("nobody")
    with pytest.raises(NotFound):
        next(client.handle("nothing").events())


def test_threads_share_one(client):
    with ThreadPoolExecutor(8) as threads:
        answers = threads.map(lambda n: client.run("echo", str(n)).final_text, range(40))
        assert list(answers) == [str(n) for n in range(40)]


async def test_it_works_under_a_running_event_loop_as_in_a_notebook(client):
    assert client.run("echo", "cell").final_text == "cell"


def test_a_stream_that_is_left_early_is_closed(client):
    run = client.start("sleeper")
    for _ in range(60):  # Three times as many as may be open.
        assert next(run.events()).sequence == 1
    run.cancel()


async def test_it_waits_through_a_kill_of_the_server(serve, sqlite, effects):
    server = serve(sqlite)
    with SyncClient(server.address) as client, ThreadPoolExecutor() as threads:
        result = threads.submit(client.run, "gated", "x", params=effects.params)
        await eventually(effects.waiting)
        server.restart()
        effects.open()
        assert result.result().final_text == "after x"


def test_ctrl_c_ends_the_wait_and_not_the_run_and_the_script_exits_quietly(lone, client):
    script = f"""
import runtree, signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # Tests in a background job inherit it ignored.
run = runtree.SyncClient({lone.address!r}).start("sleeper")
try:
    print(run.run_id, flush=True)
    run.result()
except KeyboardInterrupt:
    print(run.get().run.agent)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=-1, stderr=-1, text=True) as process:
        run = client.handle(process.stdout.readline().strip())
        assert not run.get().run.stop_reason
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=30) == ("sleeper\n", "")
    assert run.cancel().status == Status.CANCELLED
