"""Credentials in errors reach neither the store, nor a watcher, nor a log."""

from pathlib import Path

import pytest

from runtree.v1.run_pb2 import Error
from runtree.v1.run_service_pb2 import FinishRunRequest
from tests.support.hosts import Worker
from tests.support.obedient import answers, obey, orders
from tests.support.provider import Provider
from tests.support.server import sql
from tests.support.typescript import bundle
from tests.support.waiting import all_events, kind

pytestmark = pytest.mark.slow

LEAKY_AGENTS = Path(__file__).parents[1] / "leaky_agents"
SECRETS = {"SHOP_TOKEN": "tok/hush+0123456789"}
MASKED = "postgresql://app:***@db/shop refused *** with {"


def stored(db):
    rows = sql(db, "SELECT * FROM events")
    return str([[bytes(cell) if isinstance(cell, memoryview) else cell for cell in row] for row in rows])


@pytest.mark.parametrize("host", ["server", "worker", "typescript"])
async def test_the_errors_of_attempts_steps_and_runs_are_masked_by_their_host(
    request, serve, launch, new_db, host
):
    if host == "server":
        runner = server = serve(new_db(), LEAKY_AGENTS, env=SECRETS)
    else:
        server, agents = serve(new_db(), None), LEAKY_AGENTS
        if host == "typescript":
            (folder := request.getfixturevalue("project") / server.folder.name).mkdir()
            agents = bundle(LEAKY_AGENTS / "leaky.ts", folder)
        runner = launch(Worker(agents, server, env=SECRETS))
    async with server.client() as client:
        events = await all_events(await client.start("leaky"))
    assert len({kind(event) for event in events if MASKED in str(event)}) == 3
    assert "text/csv" in str(
        next(event.step_finished.exception for event in events if kind(event) == "step_finished")
    )
    for place in (stored(server.db), str(events), runner.log):
        assert MASKED in place
        assert "hush" not in place


async def test_the_error_that_an_external_caller_reports_is_masked(server, client, stub, monkeypatch):
    monkeypatch.setenv("CALLERS_TOKEN", "hush-of-the-caller")
    by_sdk, by_grpc = await client.start("external"), await client.start("external")
    assert (await by_sdk.finish(error="refused hush-of-the-caller")).error.message == "refused ***"
    error = Error(message="redis://:hush@cache", field="password=hush", traceback="X-Api-Key: hush")
    await stub.FinishRun(FinishRunRequest(run_id=by_grpc.run_id, error=error))
    assert (await by_grpc.result()).error.message == "redis://:***@cache"
    assert "hush" not in stored(server.db)


async def test_a_model_gets_no_credential_from_a_tools_error_or_from_the_workspace(serve, sqlite, tmp_path):
    for name, text in {".env": "API_KEY=hush", "app.py": "API_KEY", "test.env": "API_KEY=dummy"}.items():
        (tmp_path / name).write_text(text)
    calls = [("look_up", {}), ("Grep", {"pattern": "API_KEY"}), ("Read", {"file_path": "runtree.db"})]
    with Provider(obey) as model:
        settings = {"workspace": tmp_path, "workspace_allow": '["test.env"]'}
        server = serve(sqlite, LEAKY_AGENTS, config=model.config, env=SECRETS, **settings)
        async with server.client() as client:
            run = await client.start("general", orders(*calls), tools=[name for name, _ in calls])
            _, found, refused = answers(await run.result())
    assert found == "app.py:1:API_KEY\ntest.env:1:API_KEY=dummy"
    assert "one of Runtree's own files" in refused
    for place in (stored(sqlite), str(model.requests[-1].body), server.log):
        assert MASKED in place
        assert "hush" not in place
