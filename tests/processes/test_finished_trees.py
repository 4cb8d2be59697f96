"""A large finished tree is read a run at a time."""

import pytest

from runtree import Spec
from runtree.errors import NotFound
from tests.support.server import runtree, sql, token_entry
from tests.support.waiting import eventually


async def test_a_run_reads_the_same_from_its_row_as_from_the_log(serve, new_db):
    server = serve(new_db())
    async with server.client() as client:
        root = await client.start("external", idempotency_ttl=0.01)
        large = Spec("stepper", "6", params={"bytes": 50_000, "answer_bytes": 100_000})
        await root.spawn([Spec("nest", "1"), Spec("broken"), large, *[Spec("echo", "hi")] * 8])
        await root.finish(structured={"a": 1})
        run_ids = [root.run_id + path for path in ("", ".1", ".1.1", ".2", ".3")]

        def recorded():
            return len(sql(server.db, "SELECT 1 FROM run_rows")) == 13

        await eventually(recorded)
        for run in map(client.handle, run_ids):
            for below in (False, True):
                ended = await run.get(include_descendants=below)
                assert ended == await run.get(include_descendants=below, as_of_sequence=ended.sequence)
            assert (await run.result()).final_text == ended.result.final_text

        child = client.handle(run_ids[1])
        watched = [event async for event in child.events(include_descendants=True)]
        sql(server.db, "DELETE FROM run_rows")
        assert [event async for event in child.events(include_descendants=True)] == watched
        await eventually(recorded)

        sql(server.db, "UPDATE events SET state = 'no fold can read this' WHERE topic = 'run.step_finished'")
        assert (await client.handle(run_ids[-1]).get()).result.final_text == "x" * 100_000
        with pytest.raises(NotFound):
            await client.handle(f"{root.run_id}.99").get()
        assert runtree("prune", "--db", server.db).returncode == 0
        assert sql(server.db, "SELECT 1 FROM run_rows") == []
        with pytest.raises(NotFound):
            await child.get()


async def test_a_row_is_shown_only_to_those_who_may_read_its_run(serve, sqlite):
    tokens = {
        "own": ("t", "ann", "read write"),
        "peer": ("t", "bob", "read"),
        "far": ("u", "ann", "read-tenant"),
    }
    server = serve(sqlite, config="".join(token_entry(token, *who) for token, who in tokens.items()))
    async with server.client(token="own") as client:
        run_id = (await client.run("stepper", "6", params={"bytes": 50_000})).run_id
        await eventually(lambda: sql(sqlite, "SELECT 1 FROM run_rows"))
        assert (await client.handle(run_id).get()).run.user == "ann"
    for token in ("peer", "far"):
        async with server.client(token=token) as client:
            for read in (client.handle(run_id).get, client.handle(run_id).result):
                with pytest.raises(NotFound):
                    await read()
