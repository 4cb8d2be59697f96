"""The sandbox's tools, and what a command cannot do. Each command here is small even if no limit holds."""

import asyncio
import json
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from runtree import testing
from runtree.errors import SetupError
from runtree_service.agents.sandbox import bubblewrap
from tests.support import sandbox
from tests.support.provider import Provider
from tests.support.sandbox import applied, bash, contents, do, edit, read, write

MIB = 2**20
LIMITS = {
    "max_sandbox_memory_bytes": 64 * MIB,
    "max_sandbox_file_bytes": 2 * MIB,
    "max_sandbox_processes": 16,
}
KEY = "-----BEGIN PRIVATE KEY-----\n" + "A" * 64


@pytest.fixture
def settings(tmp_path):
    with Provider(sandbox.obey) as provider:
        yield sandbox.settings(tmp_path, provider) | LIMITS


@pytest.fixture
def project(settings):
    (settings["workspace"] / "a.txt").write_text("one\ntwo\n")
    return settings["workspace"]


@pytest.fixture
async def client(settings, project):
    async with testing.serve(**settings) as connected:
        yield connected


async def test_each_tree_has_its_own_copy_and_the_original_never_changes(client, project):
    before = contents(project)
    _, results = await do(
        client,
        [write("/workspace/src/b.txt", "two more\n"), edit("a.txt", "one", "1"), bash("echo 3 >> a.txt")],
        [
            read("a.txt"),
            ("Glob", {"pattern": "/workspace/**"}),
            ("Grep", {"pattern": "two", "path": "/workspace"}),
        ],
        bash("cat src/b.txt; exit 3", description="Shows it"),
    )
    assert results[3:] == [
        "1\t1\n2\ttwo\n3\t3",
        "a.txt\nsrc/b.txt",
        "a.txt:2:two\nsrc/b.txt:1:two more",
        "two more\n[exit code 3]",
    ]
    assert (await do(client, bash("ls; cat a.txt")))[1] == ["a.txt\none\ntwo\n"]
    assert contents(project) == before


async def test_a_call_that_cannot_be_done_says_why_and_changes_nothing(client, project):
    (project / "binary").write_bytes(b"\xff\xfe")
    refused = {
        "is not in a.txt": edit("a.txt", "three", "3"),
        "2 times": edit("a.txt", "o", "0"),
        "must not be empty": edit("a.txt", "", "0"),
        "is not a file": edit("missing", "a", "b"),
        "UTF-8": edit("binary", "a", "b"),
        "a.txt is not a folder": write("a.txt/b", ""),
        ". is not a file": write(".", ""),
        "outside the workspace": write("../escaped", ""),
        "too long": write("n" * 300, ""),
        "lone surrogate": write("b", "\ud800"),
        "path may have no NUL": read("a\0"),
        "no NUL": bash("true\0"),
        "outlasts": bash("true", run_in_background=True),
    }
    run, results = await do(client, list(refused.values()))
    assert [result for why, result in zip(refused, results, strict=True) if why not in result] == []
    assert await run.diff() == b""


async def test_an_edit_keeps_a_files_line_ends_byte_order_mark_and_mode(client, project, tmp_path):
    (project / "a.txt").write_bytes(b"\xef\xbb\xbfone\r\ntwo\r\ntwo")
    (project / "a.txt").chmod(0o755)
    run, _ = await do(client, [edit("a.txt", "one\n", "1\n1\n"), edit("a.txt", "two", "2", replace_all=True)])
    after = contents(applied(await run.diff(), project, tmp_path / "patched"))
    assert after == {"a.txt": (b"\xef\xbb\xbf1\r\n1\r\n2\r\n2", 0o100)}


async def test_the_copy_leaves_out_what_read_refuses(client, project, tmp_path):
    (tmp_path / "outside").write_text("outside")
    (project / ".git").mkdir()
    for name, text in {".env": "A=1", "notes.md": KEY, ".git/history": "A=1", ".env.example": "A="}.items():
        (project / name).write_text(text)
    for name, target in {"out": tmp_path / "outside", "env": ".env", "in": project / "a.txt"}.items():
        (project / name).symlink_to(target)
    assert (await do(client, bash("ls -A; cat in")))[1] == [".env.example\na.txt\nin\none\ntwo\n"]


async def test_a_command_has_none_of_the_servers_files_variables_or_network(client, tmp_path, monkeypatch):
    monkeypatch.setenv("OF_THE_SERVER", "hidden")
    with tempfile.NamedTemporaryFile("w") as file, socket.create_server(("127.0.0.1", 0)) as listener:
        os.chmod(file.name, 0o666)
        print("hidden", file=file, flush=True)
        _, (reading, connecting, variables) = await do(
            client,
            bash(f"cat {file.name}"),
            bash(f"echo hello > /dev/tcp/127.0.0.1/{listener.getsockname()[1]}"),
            bash("env"),
        )
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert "No such file" in reading and "Connection refused" in connecting
    assert "HOME=/tmp" in variables and "hidden" not in variables


async def test_the_server_follows_no_link_that_a_command_has_made(client, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "file").write_text("a.txt\n")
    run, (_, *results, listed, _, _) = await do(
        client,
        bash(f"ln -s {outside} folder; ln -s {outside}/file file; ln -s {outside}/file .gitignore"),
        [
            read("file"),
            read("folder/file"),
            write("file", ""),
            write("folder/new", ""),
            edit("file", "a", "b"),
        ],
        ("Glob", {"pattern": "**"}),
        bash("rm folder file; mkdir folder; echo new | tee file folder/file"),
        read("file"),
    )
    assert all("outside the workspace" in result for result in results) and listed == "a.txt"
    assert contents(outside) == {"file": (b"a.txt\n", 0)} and b"a.txt" not in await run.diff()


HOLD = "/usr/bin/python3 -c 'import time; x = b\"x\" * ({} << 20); time.sleep(20)'"
FORK = "import os, time\nfor n in range(40):\n if not os.fork(): time.sleep(20); os._exit(0)"
EXCESSES = {
    "time": (bash("touch made; sleep 20", timeout=200), "did not end within 0.2 s, so it changed no file"),
    "memory": (bash(HOLD.format(100)), "MemoryError"),
    "memory together": (
        bash(f"for n in 1 2 3; do {HOLD.format(30)} & done; wait"),
        "max_sandbox_memory_bytes",
    ),
    "uncounted memory": (bash("/usr/bin/python3 -c 'import os; os.memfd_create(\"x\")'"), "not implemented"),
    "folder": (bash("for n in 1 2 3 4; do head -c 1M /dev/zero > $n; done"), "filled its 2,097,152 bytes"),
    "tmp": (bash("touch made; for n in 1 2 3 4; do head -c 1M /dev/zero > /tmp/$n; done"), "filled its"),
    "sparse files": (bash("truncate -s 1M 1 2 3 4"), "wrote over"),
    "processes": (bash(f"/usr/bin/python3 -c '{FORK}'"), "Resource temporarily unavailable"),
    "output": (bash("head -c 20M /dev/zero | tr '\\0' x"), "printed over 16 MiB"),
}


async def test_a_command_that_passes_a_limit_fails_alone(client):
    async def fails(call, why):
        run, (result, after) = await do(client, call, bash("ls"))
        assert why in result and after == "a.txt\n" and await run.diff() == b""

    beside = do(client, bash("echo fine > b; cat b"))
    (_, results), *_ = await asyncio.gather(beside, *(fails(*each) for each in EXCESSES.values()))
    assert results == ["fine\n"]


CHANGES = r"""
sed -i 's/^5$/five/; s/^90$/ninety/' long; sed -i '3d; 6000s/$/!/' longer; printf end >> a.txt
mv folder moved; rm -r again; mkdir again; echo new > again/new; rm empty; touch nothing; chmod +x script
printf '\0\1\377' >> binary; printf '\0' > 'a "b" é'; echo x > 'with space'; printf '\351\r\n' > $'\377\n'
rm link; echo plain > link; rm plain; ln -s a.txt plain; rm -r was_folder; echo file > was_folder
rm was_file; mkdir was_file; echo inner > was_file/inner; ln -s nowhere dangling; : > emptied; touch same
"""


async def test_the_diff_is_a_patch_that_gives_the_same_files_as_the_commands(client, project, tmp_path):
    texts = dict.fromkeys(["folder/x", "again/old", "was_folder/x", "was_file", "script", "plain"], "text\n")
    texts |= {"empty": "", "binary": "\0" * 300, "emptied": "a\n", "same": "a\n", ".gitignore": "cache/\n"}
    texts |= {name: "".join(f"{n}\n" for n in range(most)) for name, most in (("long", 99), ("longer", 7000))}
    for name, text in texts.items():
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).write_text(text)
    (project / "link").symlink_to("a.txt")
    shutil.copytree(project, expected := tmp_path / "expected", symlinks=True)
    subprocess.run(["bash", "-ec", CHANGES], cwd=expected, check=True)
    listing = "find . -printf '%p %y %l\\n' -type f -exec cksum {} + | sort"
    unwanted = bash("mkdir cache .git; touch cache/x .git/x")
    run, (first, second, _) = await do(client, bash(f"set -e{CHANGES}{listing}"), bash(listing), unwanted)
    assert first == second and "./moved/x" in first
    assert contents(applied(await run.diff(), project, tmp_path / "patched")) == contents(expected)


async def test_recording_an_edit_reads_only_the_file_that_changed(client, project, monkeypatch):
    for number in range(20):
        (project / str(number)).write_text("text")
    reads, read_bytes = [], Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: reads.append(path.name) or read_bytes(path))
    await do(client, bash("true"), conversation="c")
    assert "7" in reads
    reads.clear()
    await do(client, bash("cat * > /dev/null; echo more >> 7"), conversation="c")
    assert reads == ["7"]


async def test_parallel_children_take_turns(client):
    count = json.dumps([bash("n=$(cat count); sleep 0.05; echo $((n + 1)) > count")] * 2)
    spawn = "spawn_agents", {"agents": [{"agent": "coder", "prompt": count}] * 3}
    assert (await do(client, write("count", "0"), spawn, bash("cat count")))[1][-1] == "6\n"


async def test_commands_can_read_skills_and_named_folders_but_no_skills_credentials(settings, tmp_path):
    (skill := settings["agents"] / "skills/greet").mkdir(0o700, parents=True)
    for name, text in {"SKILL.md": "Greets.", "run.sh": "echo ran", ".env": "A=1", ".mcp.json": "{}"}.items():
        (skill / name).write_text(text)
    (programs := tmp_path / "tools/bin").mkdir(parents=True)
    (programs / "tool").write_text("#!/bin/sh\necho tool")
    (programs / "tool").chmod(0o755)
    async with testing.serve(**settings, sandbox_folders=[programs.parent]) as client:
        _, [output] = await do(client, bash("cd /skills/greet; ls -A; sh run.sh; tool; touch new"))
    assert output.startswith("SKILL.md\nrun.sh\nran\ntool\n") and "Read-only file system" in output


async def test_a_server_that_cannot_isolate_does_not_start(settings, tmp_path, monkeypatch):
    async def refusal(**changed):
        with pytest.raises(SetupError) as refused:
            async with testing.serve(**settings | changed):
                pass
        return str(refused.value)

    assert "needs the setting workspace" in await refusal(workspace=None)
    assert "must not be in it" in await refusal(sandbox_folders=[tmp_path])
    monkeypatch.setattr(bubblewrap, "PATH", str(Path(tmp_path, "no-programs")))
    assert "cannot isolate commands here" in await refusal()
