"""What the sandbox costs in a large workspace."""

import asyncio
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.harness import Row, expect
from runtree import testing
from runtree.days import micros
from tests.support import sandbox as support
from tests.support.provider import Provider

FILES, FILE_BYTES, TRIES = int(os.environ.get("SANDBOX_FILES", 10_000)), 4000, 7


def fill(project):
    for number in range(FILES):
        (folder := project / str(number // 50)).mkdir(exist_ok=True)
        (folder / f"{number}.py").write_text(os.urandom(FILE_BYTES // 2).hex())


def timed_ms(work):
    start = time.perf_counter()
    work()
    return (time.perf_counter() - start) * 1000


async def calls_ms(client, *calls):
    """From each call's start to its result, in a new tree."""
    run, results = await support.do(client, *calls)
    expect(set(results), {"[no output]"})
    events = [e async for e in run.events() if e.WhichOneof("kind") in ("tool_started", "tool_finished")]
    times = [micros(event.time) / 1000 for event in events]
    return [end - start for start, end in zip(times[::2], times[1::2], strict=True)]


async def sandbox(postgres):
    nothing, edits = support.bash("true"), [support.bash("echo '#' >> 0/0.py")] * TRIES
    with tempfile.TemporaryDirectory() as scratch, Provider(support.obey) as provider:
        settings = support.settings(Path(scratch), provider)
        fill(project := settings["workspace"])
        copy = statistics.median(
            timed_ms(lambda n=n: shutil.copytree(project, f"{scratch}/{n}")) for n in range(3)
        )
        read = statistics.median(
            timed_ms(lambda: [file.read_bytes() for file in project.glob("*/*")]) for _ in range(3)
        )
        await asyncio.sleep(1)  # Files that are newer are read again for each tree.
        async with testing.serve(db=postgres.new_database(), **settings) as client:
            [first] = await calls_ms(client, nothing)
            later = statistics.median([(await calls_ms(client, nothing))[0] for _ in range(TRIES)])
            edit = statistics.median((await calls_ms(client, nothing, *edits))[1:])
    workspace = f"a workspace of {FILES:,} files"
    yield Row(
        f"Storing and copying {workspace}, for a user's first tree", "ms", first, copy, "copytree", at_most=10
    )
    yield Row(f"Copying {workspace}, for each later tree", "ms", later, copy, "copytree", at_most=1)
    yield Row(
        f"A command that edits one file in {workspace}, recorded",
        "ms",
        edit,
        read,
        "reading each file",
        at_most=1,
    )
