"""A provider's batch from the command line, through a real kill -9."""

import json

import pytest

from tests.support.batch_provider import BatchProvider
from tests.support.batching import AGENTS
from tests.support.server import Server, runtree
from tests.support.waiting import eventually


@pytest.mark.slow
async def test_the_command_shows_a_batched_run_waiting_and_a_kill_pays_nothing_twice(sqlite):
    with BatchProvider() as provider:
        config = provider.config.replace("[models.", "batch_api = true\n[models.")
        provider.holds = True
        with Server(sqlite, AGENTS, config=config, batch_gather_seconds=0, batch_poll_seconds=0.1) as server:

            def cli(*args):
                return runtree(*args, env={"RUNTREE_SERVER": server.address}).stdout

            run_id = cli("run", "clerk", "Hi.", "--batch", "--detach").strip()
            await eventually(lambda: provider.batches)
            server.restart()
            await eventually(lambda: "awaiting a provider's batch" in cli("show", run_id))
            provider.holds = False
            assert "waits for a provider's batch" in cli("watch", run_id)
            result = json.loads(cli("show", run_id, "--json"))["result"]
    assert (result["finalText"], len(provider.requests)) == ("Hello.", 1)
    assert int(result["usage"]["costMicros"]) == provider.ledger[2]
