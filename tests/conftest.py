import gc
import os
import signal
from contextlib import ExitStack

import grpc
import pytest

from runtree.v1.run_service_pb2_grpc import RunServiceStub
from tests.support import minio, nginx, pgbouncer
from tests.support import postgres as pg
from tests.support.hosts import HOST_AGENTS, Host
from tests.support.server import Server

pytest_plugins = ["tests.support.typescript"]

# The fixtures of Node, Chromium, nginx, PgBouncer and MinIO.
SLOW_PARTS = {"project", "browser", "balance", "pooler", "bucket"}

# A shell's background job ignores Ctrl-C, and so would every process that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)
# LangChain would otherwise send traces to LangSmith, if the shell says so.
os.environ.update(LANGSMITH_TRACING="false", LANGSMITH_TRACING_V2="false", LANGCHAIN_TRACING_V2="false")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The providers' SDKs make a million objects, which each full collection would walk."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)  # Before -m selects.
def pytest_collection_modifyitems(config, items):
    def in_typescript(item):
        return hasattr(item, "callspec") and item.callspec.params.get("new_host") == "typescript"

    def is_foreign(item):
        return in_typescript(item) and item.get_closest_marker("python_only")

    for item in items:
        if in_typescript(item) or not SLOW_PARTS.isdisjoint(item.fixturenames):
            item.add_marker("slow")
    config.hook.pytest_deselected(items=list(filter(is_foreign, items)))
    items[:] = [item for item in items if not is_foreign(item)]


def require(present, what):
    """A missing program skips its tests loudly, and in CI fails them."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            f"{what} IS NOT INSTALLED, so this is untested"
        )


@pytest.fixture(scope="session")
def postgres():
    require(pg.binaries(), "PostgreSQL (initdb)")
    with pg.Postgres() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def pooler(postgres):
    require(pgbouncer.binary(), "PgBouncer")
    with pgbouncer.PgBouncer(postgres) as running:
        yield running


@pytest.fixture(scope="session")
def s3():
    require(minio.BINARY.exists(), "MinIO (make .tools/minio)")
    with minio.Minio() as running, minio.Relay(running.folder / "socket") as relay:
        yield relay


@pytest.fixture
def bucket(s3):
    return minio.Bucket(s3)


@pytest.fixture(scope="session", params=["sqlite", "postgres"])
def new_db(request, tmp_path_factory):
    """Makes the URL of an empty store. Whatever uses it runs on both stores."""
    if request.param == "postgres":
        return request.getfixturevalue("postgres").new_database
    return lambda: f"sqlite:///{tmp_path_factory.mktemp('db')}/runtree.db"


@pytest.fixture
def sqlite(tmp_path):
    return f"sqlite:///{tmp_path}/runtree.db"


@pytest.fixture
def launch():
    """Starts processes of the test's own, and kills them afterwards."""
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def serve(launch):
    return lambda *args, **options: launch(Server(*args, **options))


@pytest.fixture
def balance(launch):
    """Puts nginx before some servers."""
    require(nginx.binary(), "nginx")
    return lambda *servers, **options: launch(nginx.Nginx(*servers, **options))


@pytest.fixture(scope="module", params=["server", "worker", "typescript"])
def new_host(request, tmp_path_factory):
    """Makes a Host with these settings, to be entered. Whatever uses it runs on all three hosts."""
    agents = request.getfixturevalue("twins") if request.param == "typescript" else HOST_AGENTS
    return lambda agents=agents, **settings: Host(
        request.param, f"sqlite:///{tmp_path_factory.mktemp('db')}/runtree.db", agents, **settings
    )


@pytest.fixture(scope="session")
def twins(project, worker_id):
    """A program that serves the TypeScript twins of tests/host_agents, with the packed package."""
    from tests.support.typescript import PACKAGE, bundle

    (modules := project / f"twins-{worker_id}/node_modules").mkdir(parents=True)
    for name in ("zod", "openai", "@anthropic-ai"):
        (modules / name).symlink_to(PACKAGE / "node_modules" / name)
    return bundle(HOST_AGENTS / "typescript/main.ts", modules.parent, "--sourcemap")


@pytest.fixture(scope="session")
def server(new_db):
    """A server with the agents of tests/agents and default limits, shared by tests that do it no harm."""
    with Server(new_db(), lease_seconds=None) as shared:
        yield shared


@pytest.fixture
async def client(server):
    async with server.client() as connected:
        yield connected


@pytest.fixture
async def stub(server):
    """Plain gRPC, as another language has it."""
    async with grpc.aio.insecure_channel(server.address) as channel:
        yield RunServiceStub(channel)


class Effects:
    """A folder through which the test sees what steps did, and lets them go on."""

    def __init__(self, folder):
        self.folder = folder
        self.params = {"effects": str(folder)}

    def seen(self):
        log = self.folder / "effects"
        return log.read_text().splitlines() if log.exists() else []

    def waiting(self):
        return [line for line in self.seen() if line.startswith("waiting")]

    def open(self, gate="gate"):
        (self.folder / gate).touch()


@pytest.fixture
def effects(tmp_path):
    return Effects(tmp_path)
