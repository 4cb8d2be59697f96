"""examples/coding on real servers, with the loopback provider as its model."""

import asyncio
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.conftest import require
from tests.support.models import call, last_result, spawn
from tests.support.provider import Provider
from tests.support.sandbox import applied, contents
from tests.support.server import RUNTREE, runtree
from tests.support.waiting import eventually

EXAMPLE = Path(__file__).parents[2] / "examples/coding"
FIXES = {
    "prices.py": ("* percent", "* (100 - percent)"),
    "stock.py": (" > ", " >= "),
    "postage.py": ("items // per_parcel", "-(-items // per_parcel)"),
}


class Model:
    """Each fixer waits once it has made its edit."""

    def __init__(self):
        self.edited, self.go_on = set(), threading.Event()

    def __call__(self, request):
        if "spawn_agents" in request.tools:
            if request.turn == 2:
                assert "failures=3" in last_result(request)
                return spawn(*FIXES, agent="fixer")
            return last_result(request) if request.turn == 4 else call("Bash", command="python3 -m unittest")
        module = request.prompt
        if request.turn == 1:
            return call("Edit", file_path=module, old_string=FIXES[module][0], new_string=FIXES[module][1])
        if request.turn == 2:
            self.edited.add(module)
            self.go_on.wait(30)
            return call("Bash", command=f"python3 -m unittest test_{module}")
        return last_result(request)


@pytest.mark.slow
async def test_three_children_fix_a_project_through_a_kill_and_the_diff_applies(serve, postgres, tmp_path):
    require(shutil.which("bwrap"), "bubblewrap")
    project, db = EXAMPLE / "project", postgres.new_database()
    before = contents(project)
    (scratch := tmp_path / "scratch").mkdir()
    with Provider(model := Model()) as provider:
        program = (RUNTREE, "serve", "--config", EXAMPLE / "runtree.toml", "--model", "openai-chat:gpt-4.1")
        env = {"OPENAI_BASE_URL": provider.url, "TMPDIR": str(scratch), "PYTHONUTF8": "1"}
        first = serve(db, None, program=program, env=env)
        async with first.client() as client:
            run = await client.start("lead", "Make the tests pass.")
        await eventually(lambda: len(model.edited) == 3)
        first.kill()
        [left] = scratch.glob("runtree-sandbox-*")
        model.go_on.set()
        second = serve(db, None, program=program, env=env)
        assert not left.exists()
        async with second.client() as client:
            run = client.handle(run.run_id)
            assert (await run.result()).value.endswith("OK\n")
            events = [event async for event in run.events(include_descendants=True)]
            edit, *_ = [event for event in events if event.tool_finished.changed_paths]
            fork = await run.fork(at_sequence=edit.sequence)
            assert (await fork.diff(as_of_sequence=1)).count(b"diff --git") == 1
            assert (await fork.result()).value.endswith("OK\n")
    patch = (await asyncio.to_thread(runtree, "diff", run.run_id, "--server", second.address)).stdout
    fixed = applied(patch.encode(), project, tmp_path / "fixed")
    await asyncio.to_thread(subprocess.run, [sys.executable, "-m", "unittest"], cwd=fixed, check=True)
    assert patch.count("diff --git") == 3 and contents(project) == before
