"""What is particular to the TypeScript worker. The tests that use `new_host` cover the rest."""

import asyncio
import signal
import subprocess

import pytest

from runtree import Status
from tests.support.hosts import Host, Worker
from tests.support.load import load_worker, noted, started
from tests.support.server import runtree
from tests.support.text import rebuilt
from tests.support.waiting import all_events, events_until, eventually, of_kind

MISTAKES = {
    "map": "value.found: a value of type Map cannot be stored",
    "rounded": "structured.n: a whole number this large is rounded: use a bigint",
    "nan": "state.n[0]: NaN is not a JSON number",
    "circle": "nested more than 24 levels",
    "surrogate": "text: is not valid Unicode at character 1",
    "huge answer": "over the limit of 1,048,576",
    "huge step": "over the limit of 1,048,576",
    "unfit step": "value.n: Invalid input",
    "nested call": "a step cannot spawn",
    "promise as step": "a step needs a function",
    "milliseconds": "give an object with any of seconds",
    "unknown option": "unknown option retries",
    "no attempts": "attempts must be a whole number from 1",
    "half a token": "inputTokens must be a whole number",
    "negative concurrency": "max_concurrency",
    "odd label": "labels",
    "no tools": "an empty list would allow every tool",
    "failed child": "is failed, so it has no value: ValueError: no good",
}


@pytest.fixture(scope="module")
def host(twins, tmp_path_factory):
    with Host(
        "typescript", f"sqlite:///{tmp_path_factory.mktemp('db')}/runtree.db", twins, max_result_bytes=2**20
    ) as started:
        yield started


@pytest.fixture
async def client(host):
    async with host.client() as connected:
        yield connected


async def test_a_mistake_fails_its_own_run_with_its_cause_and_disturbs_no_other(client, effects):
    bystander = await client.start("hanging", params=effects.params)
    results = await asyncio.gather(*(client.run("mistaken", name, max_wall_seconds=20) for name in MISTAKES))
    errors = dict(zip(MISTAKES, (str(result.error) for result in results), strict=True))
    assert {name: error for name, error in errors.items() if MISTAKES[name] not in error} == {}
    effects.open("fixed")
    assert len(of_kind(await all_events(bystander), "claimed")) == 1


async def test_a_loop_of_calls_that_are_cancelled_at_once_blocks_no_other_run(client):
    run = await client.start("spinner")
    await events_until(run, "call_cancelled")
    assert (await client.run("echo", "meanwhile")).final_text == "meanwhile"
    assert (await run.cancel()).status == Status.CANCELLED


async def test_an_error_that_nobody_catches_is_logged_with_its_run(host, client):
    for where in ("a stray task", "a callback"):
        result = await client.run("raiser", "text", params={"where": where})
        assert result.status == Status.COMPLETED
        assert f"nothing caught this in run {result.run_id}" in host.runner.log


async def test_a_steps_error_keeps_its_code_its_cause_and_what_was_no_error(client, effects):
    async def facts(name):
        return (await client.run("catcher", name, params=effects.params | {"read": ["code"]})).structured[1]

    effects.open()
    absent, caused, text = await asyncio.gather(*map(facts, ["ENOENT", "caused", "text"]))
    assert (absent["code"], text["str"]) == ("ENOENT", "just text")
    assert (caused["classes"], caused["cause"]) == (["TypeError"], {"code": 7, "message": "far"})


async def test_an_attempt_that_outlives_its_timeout_writes_no_text(client, effects):
    run = await client.start("heedless", params=effects.params)
    assert (rebuilt(await all_events(run)), effects.seen()) == ("kept", ["late"])


@pytest.mark.parametrize("shape", ["branches", "pool"])
async def test_closures_that_come_in_another_order_in_a_fork_keep_their_own_values(client, effects, shape):
    run = await client.start("closures", shape, params=effects.params)
    events = await all_events(run)
    effects.open("fixed")
    forks = await asyncio.gather(*(run.fork(at_sequence=n) for n in range(1, len(events))))
    results = [await fork.result() for fork in forks]
    assert [result.structured for result in results] == [[[n, n] for n in range(8)]] * len(forks)
    assert any(result.reused.calls for result in results)


async def test_it_signs_in_over_tls_and_exits_if_it_is_refused(twins, serve, launch, sqlite, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", cert], check=True, capture_output=True)
    made = [
        runtree("token", "--tenant", "t", "--user", "u", f"--scope={scope}", "--scope=read")
        for scope in ("work", "write")
    ]
    work, write = (each.stderr.split()[-1] for each in made)
    server = serve(sqlite, None, config="".join(each.stdout for each in made), tls_cert=cert, tls_key=key)

    def worker(token):
        return Worker(twins, server, env={"RUNTREE_TOKEN": token, "RUNTREE_TLS": str(cert)})

    for token, reason in [("", "UNAUTHENTICATED"), (write, "FORBIDDEN")]:
        refused = worker(token)
        with pytest.raises(RuntimeError, match=f"(?s)AccessDenied.*{reason}"):
            launch(refused)
        assert refused.process.poll() == 1
    launch(worker(work))
    async with server.client(token=write, tls=cert.read_bytes()) as client:
        assert (await client.run("echo", "private")).final_text == "private"


async def test_after_a_freeze_it_starts_no_step_of_a_run_that_has_moved_on(
    twins, serve, launch, sqlite, effects
):
    server = serve(sqlite, None, lease_seconds=1)
    frozen = launch(load_worker(server, agents=twins))
    async with server.client() as client:
        run = await client.start("steps_w", "x", params=effects.params | {"gate": "gate", "count": 2})
        await eventually(lambda: started(effects))
        frozen.process.send_signal(signal.SIGSTOP)
        effects.open()
        launch(load_worker(server, agents=twins))
        assert (await run.result()).final_text == "x"
    frozen.process.send_signal(signal.SIGCONT)
    await eventually(lambda: frozen.log.count("serving") > 1)
    assert [effect.name for effect in noted(effects, "start") if effect.pid == frozen.process.pid] == [
        "x.0.0"
    ]
