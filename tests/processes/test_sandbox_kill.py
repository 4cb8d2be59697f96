"""What a server that is killed leaves of its commands."""

import json

import pytest

from tests.support import sandbox
from tests.support.provider import Provider
from tests.support.waiting import eventually


@pytest.mark.slow
async def test_a_command_does_not_outlive_a_server_that_is_killed(serve, sqlite, tmp_path):
    marker = f"waiter-{tmp_path}"
    with Provider(sandbox.obey) as provider:
        folders = sandbox.settings(tmp_path, provider)
        options = {"config": provider.config, "workspace": folders["workspace"], "sandbox": True}
        server = serve(sqlite, folders["agents"], env={"TMPDIR": str(tmp_path), "PYTHONUTF8": "1"}, **options)
        async with server.client() as client:
            await client.start("coder", json.dumps([sandbox.bash(f"exec -a {marker} sleep 40")]))
        await eventually(lambda: sandbox.is_running(marker))
        server.kill()
        await eventually(lambda: not sandbox.is_running(marker), seconds=15)
