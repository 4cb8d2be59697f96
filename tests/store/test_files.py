"""Files as values, in the server, embedded and in a Python worker."""

import asyncio
import json
import os
import time
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest
from pydantic import BaseModel

import runtree
from runtree import (
    File,
    InvalidRequest,
    NotFound,
    Spec,
    SyncClient,
    ToolContext,
    agent,
    step,
    testing,
    tool,
    worker,
)
from runtree.values import files
from runtree_service.store.blobs.blobs import Blobs, Upload
from runtree_service.store.blobs.places import Table
from runtree_service.store.faults import unavailable
from runtree_service.store.maintenance import open_log
from tests.support.waiting import eventually

LARGE = os.urandom(5 * 2**20 + 3)
UNKNOWN = {"@file": "file_" + "0" * 64, "name": "a.txt", "media_type": "text/plain", "size": 1}


class Job(BaseModel):
    source: File
    extra: dict[str, Any] = {}


@dataclass
class Report:
    pages: list[File]
    either: File | str


@step
def shout(source: File) -> File:
    return File(source.read_sync().upper(), name=f"loud-{source.name}")


@agent
async def convert(ctx, job: Job) -> Report:
    loud = await ctx.step("shout", shout, job.source)
    return Report([loud, job.extra["cover"]], File(b"made outside a step"))


@agent
async def joins(ctx, prompt):
    return {"joined": File(b"+".join(await asyncio.gather(*(file.read() for file in ctx.files))))}


@agent
async def passes_on(ctx, prompt):
    ctx.update_state(draft=File(b"draft"))
    first = await ctx.state["draft"].read()
    child = await ctx.spawn(joins, files=[File(first), File(LARGE), *ctx.files])
    letter, answer = (await ctx.receive()).data["letter"], await ctx.ask("Which?")
    return [child.value["joined"], File(await letter.read() + await answer.read())]


@agent
async def forges(ctx, prompt):
    reasons = []
    for call in (ctx.spawn(joins, params={"a": UNKNOWN}), ctx.send(ctx.run_id, data=[UNKNOWN])):
        try:
            await call
        except NotFound as error:
            reasons.append(error.reason)
    return reasons


@agent
async def loses_its_path(ctx, path):
    def make():
        Path(path).write_bytes(b"soon gone")
        file = File(Path(path))
        Path(path).unlink()
        return file

    with pytest.raises(InvalidRequest, match="keep it until the file is stored"):
        await ctx.step("make", make)
    return make()


@agent
async def makes(ctx, prompt):
    made = await ctx.step("make", lambda: File(LARGE))
    branches = [ctx.spawn(joins, files=[File(bytes([n]))]) for n in range(2)]
    parts = [child.value["joined"] for child in await asyncio.gather(*branches)]
    if ctx.deps and not ctx.deps["is_fixed"]:
        raise ValueError("not yet")
    return [len(await made.read()), *[(await part.read()).hex() for part in parts]]


AGENTS = (convert, joins, passes_on, forges, loses_its_path, makes)


@pytest.fixture(params=["server", "embedded", "worker"])
async def client(request, sqlite):
    async with AsyncExitStack() as stack:
        if request.param == "embedded":
            yield await stack.enter_async_context(runtree.embed(*AGENTS, db=sqlite))
        elif request.param == "server":
            yield await stack.enter_async_context(testing.serve(*AGENTS))
        else:
            connected = await stack.enter_async_context(testing.serve())
            serving = asyncio.create_task(worker.serve(*AGENTS, server=connected._connection._addresses[0]))

            async def serves():
                return "joins" in [known.name for known in await connected.list_agents()]

            await eventually(serves)
            yield connected
            serving.cancel()
            with suppress(asyncio.CancelledError):
                await serving


@pytest.fixture
def written(monkeypatch):
    """The size of each upload that reached the store."""
    sizes, close = [], Upload.close
    monkeypatch.setattr(Upload, "close", lambda upload: (sizes.append(upload.size), close(upload)))
    return sizes


async def question_of(client, run):
    async for event in run.events():
        if event.HasField("question_asked"):
            return (await anext(client.list_questions(run.run_id))).question_id
    raise AssertionError((await run.result()).error)


async def test_a_file_is_a_value_in_typed_inputs_steps_and_results(client, tmp_path):
    (path := tmp_path / "résumé 1.TXT").write_bytes(b"hello")
    report = (await client.run(convert, Job(source=File(path), extra={"cover": File(b"")}))).value
    loud, cover = report.pages
    assert (loud.name, loud.media_type, loud.size) == ("loud-résumé 1.TXT", "text/plain", 5)
    assert [await file.read() for file in (loud, cover, report.either)] == [
        b"HELLO",
        b"",
        b"made outside a step",
    ]
    with pytest.raises(InvalidRequest, match="source"):
        await client.run("convert", params={"source": "a.txt"})


async def test_a_file_is_a_value_in_spawns_state_messages_and_answers(client):
    run = await client.start(passes_on, files=[File(b"given")])
    await run.send(data={"letter": File(b"dear ")})
    await client.answer(await question_of(client, run), File(b"reader"))
    result = await run.result()
    joined, letter = result.value
    assert await joined.read() == b"draft+" + LARGE + b"+given"
    assert (await letter.read(), await result.state["draft"].read()) == (b"dear reader", b"draft")
    assert max([len(chunk) async for chunk in joined.stream()]) <= 2 * 2**20


async def test_what_names_a_file_that_the_user_lacks_is_refused(client):
    assert (await client.run(forges)).value == ["FILE_NOT_FOUND"] * 2
    run, unknown = await client.start("external"), files.revived(UNKNOWN)
    for refused in (
        client.start(joins, files=[unknown]),
        client.run(joins, params={"a": [UNKNOWN]}),
        client.create_schedule("nightly", "@daily", joins, files=[unknown]),
        run.spawn([Spec(joins, files=[unknown])]),
        run.send(data=UNKNOWN),
        run.finish(structured=UNKNOWN),
        client.answer(f"{run.run_id}-q1", UNKNOWN),
    ):
        with pytest.raises(NotFound, match="there is no file"):
            await refused


async def test_a_path_that_goes_before_it_is_stored_fails_its_step_or_run(client, tmp_path):
    result = await client.run(loses_its_path, str(tmp_path / "gone"))
    assert (result.status, result.error.reason) == ("failed", "INVALID_FIELD")
    assert "cannot read" in result.error.message


async def test_a_run_waits_for_the_place_of_its_files_and_loses_nothing(client, monkeypatch):
    monkeypatch.setattr("runtree.replay.files.RETRY_SECONDS", 0.01)
    calls = {"put": 0, "get": 0}
    reals = {name: getattr(Table, name) for name in calls}
    for name in calls:

        def flaky(table, *args, name=name):
            calls[name] += 1
            if calls[name] in (2, 7):
                raise unavailable("the bucket is away")
            return reals[name](table, *args)

        monkeypatch.setattr(Table, name, flaky)
    assert (await client.run(makes)).value == [len(LARGE), "00", "01"]
    assert min(calls.values()) > 7


async def test_a_size_that_is_claimed_is_never_trusted():
    async with testing.serve(joins) as client:
        claim = (await client.upload_file(File(b"four"))).to_json() | {"size": 1}
        with pytest.raises(InvalidRequest, match="must be given as 4"):
            await client.start(joins, params={"a": claim})
        run = await client.start(joins, files=[files.revived(claim)])
        assert (await anext(run.events())).spawned.spec.files[0].size == 4


async def test_neither_a_second_start_nor_replay_nor_a_retry_uploads_again(written):
    deps = {"is_fixed": False}
    async with testing.simulate(makes, joins, deps=deps) as sim:
        failed = await sim.run(makes, files=[File(b"given")])
        assert (failed.status, sorted(written)) == ("failed", [1, 1, 5, len(LARGE)])
        deps["is_fixed"] = True
        retried = await (await sim.handle(failed.run_id).fork()).result()
        assert (retried.value, retried.reused.runs) == ([len(LARGE), "00", "01"], 2)
        await sim.start(joins, files=[File(b"given")])
        assert len(written) == 4


@pytest.mark.slow
async def test_files_hold_through_a_crash_at_every_commit():
    @agent
    async def small(ctx, prompt):
        async def branch(file):
            return await ctx.step("shout", shout, File(await file.read()))

        ctx.update_state(draft=File(b"draft"))
        child = await ctx.spawn(joins, files=await asyncio.gather(*map(branch, ctx.files)))
        return (await child.value["joined"].read()).decode()

    options = {"files": [File(b"a"), File(b"b")]}
    assert (await testing.crash_everywhere(small, "", joins, options=options)).value == "A+B"


async def test_a_run_does_not_rest_or_hear_outcomes_while_it_reads_outside_a_step(monkeypatch):
    get, order = Table.get, []

    @agent
    async def reads(ctx, prompt):
        async def read():
            order.append(await ctx.files[0].read())

        async def sleep():
            await ctx.sleep(0)
            order.append("slept")

        await asyncio.gather(sleep(), read())

    monkeypatch.setattr(Table, "get", lambda *args: (time.sleep(0.3), get(*args))[1])
    async with testing.serve(reads, rest_after_seconds=0.05) as client:
        assert (await client.run(reads, files=[File(b"read")])).status == "completed"
    assert order == [b"read", "slept"]


async def test_other_files_make_another_start():
    async with testing.serve(joins) as client:
        await client.run(joins, files=[File(b"a")], idempotency_key="k")
        assert (await client.start(joins, files=[File(b"a")], idempotency_key="k")).deduplicated
        with pytest.raises(runtree.Conflict):
            await client.start(joins, files=[File(b"b")], idempotency_key="k")


async def test_a_retry_runs_a_child_again_if_its_files_differ():
    @agent
    async def lead(ctx, prompt):
        child = await ctx.spawn(joins, files=[File(ctx.deps["text"])])
        assert await child.value["joined"].read() == b"right"
        return "right"

    async with testing.simulate(lead, joins, deps=(deps := {"text": b"wrong"})) as sim:
        failed = await sim.run(lead)
        deps["text"] = b"right"
        assert (await (await sim.handle(failed.run_id).fork()).result()).value == "right"


async def test_a_sync_client_moves_files():
    def use(address):
        with SyncClient(address) as client:
            stored = client.upload_file(File(b"a"))
            joined = client.run(joins, files=[stored, File(b"b")]).value["joined"]
            return joined.read_sync(), b"".join(client.read_file(stored.file_id))

    async with testing.serve(joins) as client:
        assert await asyncio.to_thread(use, client._connection._addresses[0]) == (b"a+b", b"a")


def test_a_file_refuses_what_it_cannot_be(tmp_path):
    with pytest.raises(TypeError, match="bytes or a Path"):
        File("/etc/hostname")
    with (huge := tmp_path / "huge").open("wb") as opened:
        opened.truncate(files.MAX_BYTES + 1)
    for make, why in (
        (lambda: File(huge), "over the limit of 1,073,741,824"),
        (lambda: File(tmp_path / "missing"), "No such file"),
        (lambda: File(tmp_path), "not a regular file"),
        (lambda: File(b"", name="a\nb"), "one line"),
        (lambda: File(b"", media_type="text/html\r\nX: y"), "like application/pdf"),
    ):
        with pytest.raises(InvalidRequest, match=why):
            make()
    assert files.revived(other := {"@file": "notes.txt"}) is other


async def test_a_models_tool_reads_its_runs_files_and_what_it_returns_is_stored(tmp_path):
    (tmp_path / "clerk.md").write_text("---\ntools: unpack\nreads_files: false\n---\nWork.")

    @tool
    def unpack(context: ToolContext) -> list[File]:
        """Unpacks the run's files."""
        return [File(file.read_sync().upper(), name="out.txt") for file in context.files]

    def model(request):
        return request.results[0] if request.results else testing.ToolCall("unpack", {})

    async with testing.simulate(unpack, agents=tmp_path, model=model) as sim:
        result = await sim.run("clerk", files=[File(b"packed", name="in.zip")])
        [told] = json.loads(result.final_text)
        assert [chunk async for chunk in sim.read_file(told["@file"], run_id=result.run_id)] == [b"PACKED"]


async def test_passing_a_damaged_file_again_heals_it(client, monkeypatch):
    get, lost = Table.get, []
    monkeypatch.setattr(Table, "get", lambda table, name: None if name in lost else get(table, name))
    put = Table.put
    with monkeypatch.context() as losing:
        losing.setattr(Table, "put", lambda table, name, data: (lost.append(name), put(table, name, data)))
        first = await client.run(joins, files=[File(b"a"), File(b"b")])
        assert first.error.reason == "FILE_DAMAGED"
        stored = await client.upload_file(File(b"a+b"))
    assert (await client.run(joins, files=[File(b"a"), File(b"b")])).value["joined"] == stored
    assert await stored.read() == b"a+b"


async def test_a_schedule_lets_go_of_its_files_when_it_is_changed_or_deleted(new_db):
    old, new = File(b"old"), File(b"new")

    def left_after_a_day():
        with open_log(url) as log:
            log.db.query("UPDATE blob_holds SET since = since - 86401")
            Blobs(log.db).sweep()
            return {row["id"] for row in log.db.query("SELECT id FROM blobs")}

    async with testing.serve(joins, db=(url := new_db())) as client:
        await client.create_schedule("nightly", "@yearly", joins, files=[old])
        await client.pause_schedule("nightly")
        assert left_after_a_day() == {old.file_id}
        await client.update_schedule("nightly", "@yearly", joins, files=[new])
        assert left_after_a_day() == {new.file_id}
        await client.delete_schedule("nightly")
        assert left_after_a_day() == set()
