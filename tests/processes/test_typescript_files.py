"""Files in a TypeScript worker. The client's are among its scenarios."""

import pytest

from runtree import File
from tests.support.hosts import Host
from tests.support.server import sql
from tests.support.waiting import events_until


@pytest.fixture(scope="module")
def host(twins, tmp_path_factory):
    with Host("typescript", f"sqlite:///{tmp_path_factory.mktemp('db')}/runtree.db", twins) as started:
        yield started


async def test_files_are_values_through_a_crash_and_a_retry(host, effects):
    async with host.client() as client:
        run = await client.start(
            "handles files", files=[File(b"a" * 2_200_000), File(b"b")], params=effects.params
        )
        await events_until(run, "question_asked")
        host.crash()
        await client.answer(f"{run.run_id}-q1", File(b"letter"))
        assert "not yet" in (await run.result()).error.message
        blobs = len(sql(host.server.db, "SELECT key FROM blobs"))
        effects.open("fixed")
        result = await (await run.fork()).result()
        joined, letter, size = result.value
        assert await joined.read() == b"draft+" + b"A" * 2_200_000 + b"+B"
        assert (await letter.read(), await result.state["draft"].read(), size) == (
            b"own letter",
            b"draft",
            5 * 2**20,
        )
        assert (effects.seen(), result.reused.runs) == (["made"], 3)
        assert len(sql(host.server.db, "SELECT key FROM blobs")) == blobs + 1


async def test_a_spawn_is_refused_a_file_that_is_not_there_or_not_ready(host):
    async with host.client() as client:
        unknown, blob = (await client.run("names an unknown file")).value
    assert ("there is no file" in unknown, "return it from a step first" in blob) == (True, True)
