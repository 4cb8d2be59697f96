"""A model that calls the tools that its prompt lists, and a workspace for it."""

import json
import os
import shutil
import stat
import subprocess
from pathlib import Path

from tests.conftest import require
from tests.support.provider import Reply

CODER = """---
description: Does as it is told.
tools: Read, Glob, Grep, Write, Edit, Bash
spawnable: coder
max_iterations: 100
---
Do as you are told.
"""


def obey(request):
    """Each turn is a call or a list of them. The answer is the list of their results."""
    messages = request.body["messages"]
    asked = max(n for n, each in enumerate(messages) if each["role"] == "user")
    since, turns = messages[asked:], json.loads(messages[asked]["content"])
    if (done := sum(each["role"] == "assistant" for each in since)) == len(turns):
        return json.dumps([each["content"] for each in since if each["role"] == "tool"])
    turn = turns[done]
    return Reply(calls=[tuple(call) for call in ([turn] if isinstance(turn[0], str) else turn)])


def bash(command, **more):
    return "Bash", {"command": command, **more}


def write(path, content):
    return "Write", {"file_path": path, "content": content}


def edit(path, old, new, **more):
    return "Edit", {"file_path": path, "old_string": old, "new_string": new, **more}


def read(path):
    return "Read", {"file_path": path}


def settings(folder, provider):
    """For the agent `coder`, and the workspace `project` in that folder."""
    require(shutil.which("bwrap"), "bubblewrap")
    for name in ("agents", "project"):
        (folder / name).mkdir(exist_ok=True)
    (folder / "agents/coder.md").write_text(CODER)
    return {
        "agents": folder / "agents",
        "workspace": folder / "project",
        "sandbox": True,
        "model": "fake",
        "providers": {"loopback": {"base_url": provider.url}},
        "models": {"fake": {"id": "loopback:fake", "context_window": 200_000, "max_output_tokens": 20_000}},
    }


async def do(client, *turns, **options):
    """The run, and its tools' results."""
    run = await client.start("coder", json.dumps(turns), **options)
    return run, json.loads((await run.result()).value)


def contents(folder):
    def of(path):
        return (
            os.readlink(path)
            if path.is_symlink()
            else (path.read_bytes(), path.stat().st_mode & stat.S_IXUSR)
        )

    return {str(p.relative_to(folder)): of(p) for p in folder.rglob("*") if p.is_symlink() or p.is_file()}


def applied(patch, original, folder):
    shutil.copytree(original, folder, symlinks=True)
    env = os.environ | {"GIT_CEILING_DIRECTORIES": str(folder.parent)}
    subprocess.run(["git", "apply", "--whitespace=nowarn"], input=patch, cwd=folder, env=env, check=True)
    return folder


def is_running(marker):
    def has_it(process):
        try:
            return (process / "cmdline").read_bytes().startswith(marker.encode())
        except OSError:
            return False

    return any(map(has_it, Path("/proc").glob("[0-9]*")))
