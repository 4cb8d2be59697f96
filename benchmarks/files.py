"""What moving one large file adds to the server's memory."""

import hashlib
import os
import tempfile
from pathlib import Path

import httpx2

from benchmarks.harness import Row, expect, server
from runtree import File

MEBIBYTES = int(os.environ.get("FILE_MEBIBYTES", 1024))


async def over_grpc(running, file):
    async with running.client() as client:
        return await _id_of((await client.upload_file(file)).stream())


async def over_http(running, file):
    async with httpx2.AsyncClient(base_url=running.url, timeout=600, trust_env=False) as http:
        stored = (await http.post("/v1/files", content=file.stream())).json()["file"]
        async with http.stream("GET", f"/v1/files/{stored['fileId']}") as response:
            return await _id_of(response.aiter_bytes())


async def _id_of(chunks):
    digest = hashlib.sha256()
    async for chunk in chunks:
        digest.update(chunk)
    return f"file_{digest.hexdigest()}"


def _megabytes(running, figure):
    status = Path(f"/proc/{running.process.pid}/status").read_text()
    return int(status.partition(f"{figure}:")[2].split()[0]) * 1024 / 1e6


async def files(postgres):
    """Each once, on a new server: its peak memory, less what it had before."""
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "large")).open("wb") as opened:
            for _ in range(MEBIBYTES):
                opened.write(os.urandom(2**20))
        file = File(path)
        for door, move in (("gRPC", over_grpc), ("HTTP", over_http)):
            stores = {"SQLite": f"sqlite:///{folder}/{door}.db", "PostgreSQL": postgres.new_database()}
            for store, db in stores.items():
                with server(db, http="127.0.0.1:0") as running:
                    before = _megabytes(running, "VmRSS")
                    expect(await move(running, file), file.file_id)
                    added = _megabytes(running, "VmHWM") - before
                workload = f"Uploading and reading {MEBIBYTES:,} MiB over {door}, on {store}: memory added"
                yield Row(workload, "MB", added, 100, at_most=1)
