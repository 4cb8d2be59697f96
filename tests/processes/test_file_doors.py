"""UploadFile and ReadFile: over gRPC, HTTP and the command line, for whom, and when things break."""

import asyncio
import base64
import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import aclosing

import grpc
import httpx2
import pytest

from runtree import AccessDenied, File, InvalidRequest, NotFound, Unavailable, WrongState, embed
from runtree.client.files import RemoteShelf
from runtree.runs import PROTOCOL
from runtree.v1.file_pb2 import UploadFileRequest
from runtree.v1.run_service_pb2_grpc import RunServiceStub
from runtree.v1.worker_service_pb2 import ServeAgentsRequest
from runtree.v1.worker_service_pb2_grpc import WorkerServiceStub
from runtree.values import files
from tests.conftest import require
from tests.processes.test_docs import blocks
from tests.support.server import Server, runtree, sql, token_entry
from tests.support.waiting import events_until, eventually

MIB = 2**20
PEOPLE = {
    "ann": ("acme", "ann", "read write"),
    "bob": ("acme", "bob", "read write"),
    "board": ("acme", "board", "read-tenant"),
    "boss": ("acme", "boss", "approve"),
    "worker": ("acme", "fleet", "work"),
    "rival": ("globex", "ann", "read write read-tenant work"),
}
AGENTS = """
from runtree import File, agent

@agent
async def asks(ctx, prompt):
    return (await (await ctx.ask("Which file?")).read()).decode()

@agent
async def lists(ctx, prompt):
    return " ".join([f"{file.name}:{file.media_type}:{len(await file.read())}" for file in ctx.files])

@agent
async def waits(ctx, prompt):
    await ctx.step((await ctx.files[0].read()).decode(), lambda: 1)
    made = await ctx.step("make", lambda: File(b"x" * 3_000_000))
    await ctx.receive()
    return len(await made.read())
"""


@pytest.fixture(scope="module")
def agents(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("agents")).joinpath("readers.py").write_text(AGENTS)
    return folder


@pytest.fixture(scope="module")
def server(new_db, agents):
    config = "".join(token_entry(name, *who) for name, who in PEOPLE.items())
    with Server(new_db(), agents, config=config, http="127.0.0.1:0", lease_seconds=None) as running:
        yield running


@pytest.fixture
async def as_(server):
    clients = {name: server.client(token=name) for name in PEOPLE}
    yield clients
    for client in clients.values():
        await client.close()


@pytest.fixture
def web(server):
    with httpx2.Client(base_url=server.url, headers={"Authorization": "Bearer ann"}, trust_env=False) as http:
        yield http


async def read(chunks):
    return b"".join([chunk async for chunk in chunks])


def unfinished(server):
    """Uploads under way, and parts that belong to no file."""
    parts = "SELECT count(*) FROM blob_parts WHERE substr(name, 1, 32) NOT IN (SELECT key FROM blobs)"
    return sql(server.db, "SELECT count(*) FROM blobs WHERE id = ''")[0][0] + sql(server.db, parts)[0][0]


def holders(server, file):
    query = f"SELECT stream, version FROM blob_holds JOIN blobs USING (key) WHERE id = '{file.file_id}'"
    return set(sql(server.db, query))


async def test_nobody_reaches_anothers_file_by_its_id_or_through_a_run(as_):
    named, private = File(os.urandom(9)), await as_["ann"].upload_file(File(os.urandom(9)))
    run = await as_["ann"].start("external", files=[named])
    for other in ("bob", "rival"):
        own_run = await as_[other].start("external", f"see {named.file_id}")
        for run_id in ("", run.run_id, own_run.run_id):
            with pytest.raises(NotFound):
                await read(as_[other].read_file(named.file_id, run_id=run_id))
        with pytest.raises(NotFound, match="there is no file"):
            await as_[other].start("lists", files=[private])
    assert await read(as_["board"].read_file(named.file_id, run_id=run.run_id)) == await named.read()
    for file, run_id in ((private, run.run_id), (named, "")):
        with pytest.raises(NotFound):
            await read(as_["board"].read_file(file.file_id, run_id=run_id))
    with pytest.raises(AccessDenied):
        await read(as_["worker"].read_file(named.file_id, run_id=run.run_id))
    with pytest.raises(AccessDenied):
        await as_["worker"].upload_file(named)


async def test_a_runs_reader_reads_its_large_values_and_the_files_that_they_name(as_):
    inner = File(os.urandom(9))
    run = await as_["ann"].start("external", params={"inner": inner, "padding": "x" * 70_000})
    blob = (await events_until(run, "spawned"))[0].spawned.spec.params_payload.blob
    value = json.loads(await read(as_["board"].read_file(blob.file_id, run_id=run.run_id)))
    assert (
        await read(as_["board"].read_file(value["inner"]["@file"], run_id=run.run_id)) == await inner.read()
    )


async def test_a_file_that_is_damaged_never_arrives_whole(server, as_, web):
    file = await as_["ann"].upload_file(File(os.urandom(3 * MIB)))
    [(key,)] = sql(server.db, f"SELECT key FROM blobs WHERE id = '{file.file_id}'")
    sql(server.db, f"UPDATE blob_parts SET data = substr(data, 2) WHERE name = '{key}.1'")
    with pytest.raises(WrongState, match="missing or changed"):
        await file.read()
    with pytest.raises(httpx2.TransportError):
        web.get(f"/v1/files/{file.file_id}")


@pytest.mark.slow
async def test_an_upload_and_a_download_go_on_through_a_kill(serve, sqlite):
    class Interrupted(File):
        async def stream(self):
            async for chunk in super().stream():
                yield chunk
                if not kills and unfinished(server):
                    kills.append(await asyncio.to_thread(server.restart))

    server, data, kills, got = serve(sqlite), os.urandom(40 * MIB), [], b""
    async with server.client() as client:
        async for chunk in (await client.upload_file(Interrupted(data))).stream():
            if not got:
                kills.append(await asyncio.to_thread(server.restart))
            got += chunk
    assert (len(kills), got == data) == (2, True)


async def test_a_worker_has_a_users_files_only_while_it_holds_their_run(as_):
    def line(who):
        hello = ServeAgentsRequest(agents=[{"name": "remote"}], capacity=1, protocol=PROTOCOL)
        return aclosing(as_[who]._connection.stream(WorkerServiceStub, lambda: ("ServeAgents", hello)))

    async def is_refused(who, run_id, worker_id):
        shelf = RemoteShelf(as_[who]._connection, run_id, worker_id)
        for attempt in (read(shelf.chunks(given.file_id)), shelf.keep(File(b"planted"))):
            with pytest.raises(WrongState) as refused:
                await attempt
            assert refused.value.reason == "CLAIM_LOST"

    given, made = File(os.urandom(9)), File(os.urandom(9))
    async with line("worker") as news, line("rival") as rivals:
        ours, theirs = (await anext(news)).worker_id, (await anext(rivals)).worker_id
        run, other = [await as_["ann"].start(name, files=[given]) for name in ("remote", "external")]
        await events_until(run, "claimed")
        shelf = RemoteShelf(as_["worker"]._connection, run.run_id, ours)
        await shelf.keep(made)
        assert await read(shelf.chunks(given.file_id)) == await given.read()
        assert await read(as_["ann"].read_file(made.file_id)) == await made.read()
        await is_refused("worker", other.run_id, ours)
        await is_refused("rival", run.run_id, theirs)
        await is_refused("rival", run.run_id, ours)
    await events_until(run, "released")
    await is_refused("worker", run.run_id, ours)


async def test_an_approvers_file_is_copied_to_the_runs_user(as_):
    run, hers = await as_["ann"].start("asks"), await as_["ann"].upload_file(File(os.urandom(9)))
    await events_until(run, "question_asked")
    with pytest.raises(NotFound, match="there is no file"):
        await as_["boss"].answer(f"{run.run_id}-q1", hers)
    await as_["boss"].answer(f"{run.run_id}-q1", File(b"signed"))
    assert (await run.result()).value == "signed"


async def test_only_an_explicit_upload_lasts_and_a_schedule_holds_its_files(server, as_):
    kept, passing, nightly = (File(os.urandom(9)) for _ in range(3))
    await as_["ann"].upload_file(kept)
    await as_["ann"].start("external", files=[passing])
    await as_["ann"].create_schedule("nightly", "@yearly", "lists", files=[nightly])
    assert holders(server, kept) == {("upload/", -1)}
    assert ("upload/", -1) not in holders(server, passing)
    events = set(sql(server.db, "SELECT originator_id, originator_version FROM events"))
    assert holders(server, nightly) & events
    slot = await as_["ann"].trigger_schedule("nightly")
    assert (await as_["ann"].handle(slot.run_id).result()).value == ":application/octet-stream:9"


def test_over_http_a_file_is_a_body_and_never_a_page(web):
    page = b"<script>alert(1)</script>" + os.urandom(3 * MIB)
    file = web.post("/v1/files?name=a.html", content=page, headers={"Content-Type": "text/html"}).json()[
        "file"
    ]
    assert (file["mediaType"], int(file["size"])) == ("text/html", len(page))
    got = web.get(f"/v1/files/{file['fileId']}", params={"name": 'a".html\r\nX: y'})
    assert (got.content, got.headers["content-type"]) == (page, "application/octet-stream")
    assert got.headers["content-disposition"] == "attachment; filename*=UTF-8''a%22.html%0D%0AX%3A%20y"
    assert (got.headers["x-content-type-options"], "sandbox" in got.headers["content-security-policy"]) == (
        "nosniff",
        True,
    )
    assert web.get(f"/v1/files/{file['fileId']}?offset={2 * MIB + 1}").content == page[2 * MIB + 1 :]
    assert web.get(f"/v1/files/{file['fileId']}", headers={"Authorization": "Bearer bob"}).status_code == 404
    assert web.post("/v1/runs", json={"spec": {"agent": "lists", "files": [file]}}).is_success
    empty = web.post("/v1/files").json()["file"]
    assert web.get(f"/v1/files/{empty['fileId']}").content == b""
    assert "not a form" in web.post("/v1/files", files={"file": b"x"}).text
    assert web.post("/v1/files", content=b"x", headers={"Origin": "http://other.example"}).status_code == 403


async def test_an_upload_that_is_too_large_or_cut_off_over_http_leaves_nothing(server):
    def begin(length):
        host, port = server.url.removeprefix("http://").rstrip("/").split(":")
        line = socket.create_connection((host, int(port)), timeout=20)
        head = f"POST /v1/files HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer ann\r\nContent-Length: {length}"
        line.sendall(head.encode() + b"\r\n\r\n")
        return line

    before = sql(server.db, "SELECT key FROM blobs")
    with begin(files.MAX_BYTES + 1) as line:
        assert line.recv(20).startswith(b"HTTP/1.1 400")
    with begin(9 * MIB) as line:
        line.sendall(os.urandom(5 * MIB))
        await eventually(lambda: unfinished(server))
    await eventually(lambda: not unfinished(server))
    assert sorted(sql(server.db, "SELECT key FROM blobs")) == sorted(before)


async def test_an_upload_that_is_cut_off_or_changed_over_grpc_leaves_nothing(server, as_, tmp_path):
    before = sql(server.db, "SELECT key FROM blobs")
    async with grpc.aio.insecure_channel(server.address) as channel:
        call = RunServiceStub(channel).UploadFile(metadata=[("authorization", "Bearer ann")])
        for _ in range(3):
            await call.write(UploadFileRequest(data=os.urandom(MIB)))
        await eventually(lambda: unfinished(server))
        call.cancel()
        await eventually(lambda: not unfinished(server))
    (path := tmp_path / "log.txt").write_bytes(b"first")
    file = File(path)
    for changed in (b"other", b"longer"):
        path.write_bytes(changed)
        with pytest.raises(InvalidRequest, match="has changed"):
            await as_["ann"].upload_file(file)
    assert sorted(sql(server.db, "SELECT key FROM blobs")) == sorted(before)


async def test_the_server_refuses_a_stream_once_it_passes_the_limit(monkeypatch, sqlite):
    file = File(os.urandom(12 * MIB))
    monkeypatch.setattr(files, "MAX_BYTES", 3 * MIB)
    async with embed(db=sqlite) as client:
        with pytest.raises(InvalidRequest, match="over the limit"):
            await client.upload_file(file)
        with pytest.raises(NotFound):
            await read(client.read_file(file.file_id))


async def test_a_mounted_app_moves_files_as_its_user(sqlite):
    async with embed(db=sqlite, caller=lambda request: ("acme", request.cookies["user"])) as client:
        transport = httpx2.ASGITransport(client.asgi, root_path="/runtree")
        async with httpx2.AsyncClient(transport=transport, base_url="http://app/runtree") as http:
            stored = await http.post("/v1/files", content=b"hers", headers={"Cookie": "user=ann"})
            path = f"/v1/files/{stored.json()['file']['fileId']}"
            assert (await http.get(path, headers={"Cookie": "user=ann"})).content == b"hers"
            assert (await http.get(path, headers={"Cookie": "user=bob"})).status_code == 404


@pytest.mark.slow
def test_commands_and_grpcurl_move_files(server, tmp_path):
    def run(*words):
        return runtree(*words, "--server", server.address, "--token", "ann")

    (path := tmp_path / "my report.PDF").write_bytes(data := os.urandom(MIB + 1))
    assert run("run", "lists", "--file", path).stdout == f"my report.PDF:application/pdf:{len(data)}\n"
    file_id, copy = run("file", "upload", path).stdout.strip(), tmp_path / "copy"
    assert (run("file", "read", file_id, "-o", copy).returncode, copy.read_bytes()) == (0, data)
    assert "FILE_NOT_FOUND" in run("file", "read", "file_0", "-o", copy).stderr
    assert (copy.read_bytes(), len(os.listdir(tmp_path))) == (data, 2)
    assert "No such file" in run("run", "lists", "--file", tmp_path / "missing").stderr
    require(shutil.which("grpcurl"), "grpcurl")
    pieces = " ".join(json.dumps({"data": base64.b64encode(part).decode()}) for part in (b"gr", b"pc"))
    command = ["grpcurl", "-plaintext", "-H", "authorization: Bearer ann", "-d", pieces, server.address]
    said = subprocess.check_output([*command, "runtree.v1.RunService/UploadFile"])
    assert json.loads(said)["file"]["fileId"] == File(b"grpc").file_id


@pytest.mark.slow
def test_the_guides_examples_print_what_it_says(serve, sqlite, tmp_path):
    require(shutil.which("curl") and shutil.which("jq"), "curl or jq")
    (shout, caller), [script] = (blocks("docs/guides/files.md", kind) for kind in ("python", "sh"))
    (tmp_path / "shout.py").write_text(shout)
    server = serve(sqlite, tmp_path, http="127.0.0.1:0")
    caller = caller.replace("127.0.0.1:50051", server.address)
    assert [subprocess.check_output([sys.executable, "-c", caller], text=True)] == blocks(
        "docs/guides/files.md", "text"
    )
    env = os.environ | {"URL": server.url.rstrip("/")}
    assert subprocess.check_output(["bash", "-c", script], env=env, cwd=tmp_path) == b"DEAR READER"
    printed = runtree("run", "shout", "--file", tmp_path / "letter.txt", "--server", server.address).stdout
    assert json.loads(printed)["name"] == "loud-letter.txt"


async def test_a_bucket_that_is_away_gets_a_clear_error_and_a_run_waits_for_it(bucket, serve, sqlite, agents):
    server = serve(sqlite, agents, blobs=bucket.url, env=bucket.env, http="127.0.0.1:0")
    async with server.client(retry_seconds=0) as client:
        stored, large = await client.upload_file(File(b"kept")), File(os.urandom(20 * MIB))
        with bucket.away():
            for attempt in (client.upload_file(large), stored.read()):
                with pytest.raises(Unavailable, match="the bucket that holds files"):
                    await attempt
            got = await asyncio.to_thread(
                httpx2.get, f"{server.url}/v1/files/{stored.file_id}", trust_env=False, timeout=30
            )
            assert got.status_code == 503
            run = await client.start("waits", files=[stored])
            failures = server.log.count("bucket of blobs failed")
            await eventually(lambda: server.log.count("bucket of blobs failed") > failures)
        await events_until(run, "receiving")
    checked = runtree("check", "--replay", "--agents", agents, "--server", server.address)
    assert "none of 1 live run would break" in checked.stdout, checked.stderr
    objects = bucket.objects()
    server.restart()
    async with server.client() as client:
        await client.handle(run.run_id).send()
        assert (await client.handle(run.run_id).result()).value == 3_000_000
    assert bucket.objects() == objects
