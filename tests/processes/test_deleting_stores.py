"""`runtree delete` on real servers and on stores of earlier formats, and backing up with blobs."""

import pytest

from runtree import File
from tests.stored.samples import HERE, dump, restored
from tests.support.clock import ClockFile
from tests.support.provider import Provider, Reply
from tests.support.server import runtree, sql
from tests.support.traces_left import traces

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("version", ["1", "2"])
async def test_nothing_is_left_of_the_user_of_a_stored_format(serve, new_db, tmp_path, version):
    db, clock = restored(new_db(), version), ClockFile(tmp_path, "2027-01-04 09:10")
    marks = ["déjà vu", "What is a tree?", "hourly", "looked up tree"] + ["Which one?", "a typo"] * (
        version == "2"
    )
    assert traces(db, *marks).keys() == set(marks)
    with Provider(lambda request: Reply(then="hang")) as provider:
        server = serve(db, HERE / "agents", config=provider.config, **clock.options)
        if version == "2":  # Its retry has a copy of it, and left no reference.
            async with server.client() as client:
                _, original = [run async for run in client.list_runs(agent="mended")]
            assert (
                runtree("delete", original.run_id, "--server", server.address).stdout == "deleted 2 trees\n"
            )
        deleted = runtree("delete", "--user", "default", "--server", server.address)
    assert deleted.stdout.endswith(" trees, 1 schedule, 0 files, 0 secrets\n"), deleted.stderr
    server.kill()
    assert runtree("projections", "rebuild", "--db", db).returncode == 0
    assert traces(db, *marks) == {}
    assert len(sql(db, "SELECT 1 FROM events WHERE topic = 'run.spawned'")) == 1  # The job.
    assert not sql(db, "SELECT 1 FROM events WHERE topic LIKE 'conversation%' OR topic LIKE 'fork%'")


async def test_the_command_counts_refuses_an_empty_filter_and_holds_through_a_kill(serve, sqlite):
    server = serve(sqlite)

    def delete(*words):
        return runtree("delete", *words, "--server", server.address)

    async with server.client() as client:
        runs = [await client.start("external", labels={"team": "a"}) for _ in range(30)]
        kept = await client.start("external", labels={"team": "b"})
        for words in ([], ["--agent", ""], ["--user", ""], ["--label", "team=a", "--conversation", ""]):
            assert delete(*words).returncode == 2
        *shown, total = delete("--label", "team=a", "--dry-run").stdout.splitlines()
        assert (set(shown), total) == ({run.run_id for run in runs}, "would delete 30 trees")
        job = await client.delete_runs(labels={"team": "a"})
        server.restart()
        assert (await job.result()).status == "completed"
        assert [run.run_id async for run in client.list_runs(agent="external")] == [kept.run_id]


@pytest.fixture(params=["folder", "s3"])
def blobs(request, tmp_path):
    """The settings that name it, and functions that read all its objects and write one."""
    if request.param == "s3":
        bucket = request.getfixturevalue("bucket")
        return {"blobs": bucket.url, "env": bucket.env}, bucket.objects, bucket.store.put
    (folder := tmp_path / "blobs").mkdir()
    return (
        {"blobs": folder, "env": {}},
        lambda: {part.name: part.read_bytes() for part in folder.iterdir()},
        lambda name, data: (folder / name).write_bytes(data),
    )


async def test_a_backup_has_every_file_whatever_is_stored_or_deleted_meanwhile(
    serve, new_db, blobs, tmp_path
):
    (settings, objects, put), db = blobs, new_db()
    server, files = serve(db, **settings), [File(word.encode()) for word in ("early", "between", "late")]
    async with server.client() as client:
        early = await client.start("external", params={"file": files[0]})
        backup = objects()
        await client.start("external", params={"file": files[1]})
        (tmp_path / ("sqlite.sql" if db.startswith("sqlite") else "postgres.sql")).write_text(dump(db))
        await (await client.delete_runs(early.run_id)).result()
        await client.upload_file(files[2])
        assert sorted(objects().values()) == [b"between", b"late"]
        backup |= objects()
    server.kill()

    db = restored(new_db(), tmp_path)
    for name, data in {**backup, "notes.txt": b"not a blob"}.items():
        put(name, data)
    env = settings["env"] | {"RUNTREE_BLOBS": str(settings["blobs"])}
    assert runtree("prune", "--stray-blobs", "--db", db, env=env).stdout == "removed 1 parts of stray blobs\n"
    async with serve(db, **settings).client() as client:
        for file in files[:2]:
            assert [piece async for piece in client.read_file(file.file_id)] == [await file.read()]
        await (await client.delete_user("default")).result()
    assert list(objects()) == ["notes.txt"]
