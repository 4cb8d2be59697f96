"""Replicas and workers on one throwaway database, with a model provider, all on loopback."""

import asyncio
import json
import socket
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path

from runtree import Client
from tests.chaos.model import MAX_OUTPUT_TOKENS, Model
from tests.chaos.nodes import PATIENCE_SECONDS, Node
from tests.chaos.proxy import Proxy
from tests.support.forked import Forked
from tests.support.postgres import Postgres
from tests.support.provider import Provider
from tests.support.server import RUNTREE, environment, sql, token_entry

AGENTS = Path(__file__).parent / "agents"
SETUPS = ("postgres", "postgres", "sqlite")  # By the remainder of a seed.
REPLICAS, WORKERS = 3, 2
LEASE_SECONDS = 1.2
TENANT = "main"
# A daily cap can be reached only once, so each job that reaches one has a tenant of its own.
CAPPED_TENANTS = [f"capped-{number}" for number in range(48)]
CAP_MICROS = 130_000
# Longer than any job may take, so that no tree is pruned while its client is at work.
KEY_SECONDS = 2 * PATIENCE_SECONDS
SETTINGS = {
    "max_result_bytes": 2**20,
    "max_recoveries": 1000,  # So many, that any failed run is a violation.
    "max_model_attempts": 1000,
    "idempotency_ttl_seconds": KEY_SECONDS,
    "db_timeout_seconds": 3,
    "drain_seconds": 1,
    "rest_after_seconds": 0.5,
}


class Cluster:
    """`db` reaches the database past the proxies. `postgres` is None on SQLite."""

    def __init__(self, folder, db, postgres, addresses):
        self.folder, self.db, self.postgres, self.addresses = folder, db, postgres, addresses
        self.nodes = {}
        self.provider = None
        self.executions = folder / "executions.jsonl"
        self.executions.touch()
        self.database_up = asyncio.Event()
        self.database_up.set()
        self._read = 0

    def of_role(self, role):
        return [node for node in self.nodes.values() if node.role == role]

    def client(self, first=0, tenant=TENANT):
        """It tries that replica first, and never gives up."""
        first %= len(self.addresses)
        return Client(self.addresses[first:] + self.addresses[:first], token=tenant, retry_seconds=1e9)

    def at_work(self, name, until):
        self.nodes[name].busy_until = max(until, self.nodes[name].busy_until)

    def busy(self):
        """The nodes with a step, tool call or model call in flight."""
        with self.executions.open("rb") as file:
            file.seek(self._read)
            for line in file:
                if line.endswith(b"\n"):
                    self._read, note = self._read + len(line), json.loads(line)
                    self.at_work(note["node"], note["until"])
        return [node for node in self.nodes.values() if node.busy]

    def command(self, *words):
        log = self.folder / "commands.log"
        return Forked([RUNTREE, *words, "--db", self.db], environment(), self.folder, log, log)

    async def query(self, statement):
        return await asyncio.to_thread(sql, self.db, statement)

    async def boot(self, node):
        """Tries again, as a supervisor would: a replica does not start while the database is away."""
        async with asyncio.timeout(PATIENCE_SECONDS):
            while await self.database_up.wait() and not await node.start():
                await asyncio.sleep(0.2)


@asynccontextmanager
async def open_cluster(folder, setup="postgres", seed=0, lease_seconds=LEASE_SECONDS):
    async with AsyncExitStack() as stack:
        database_port, *ports = stack.enter_context(_reserved_ports(1 + REPLICAS))
        if setup == "sqlite":
            postgres, db, ports = None, f"sqlite:///{folder}/runtree.db", ports[:1]
        else:
            postgres = Postgres()
            postgres.port = database_port
            db = stack.enter_context(postgres).new_database()
        cluster = Cluster(folder, db, postgres, [f"127.0.0.1:{port}" for port in ports])
        cluster.provider = stack.enter_context(Provider(Model(seed, cluster.at_work)))
        _configure(folder, cluster.provider.url)
        settings = SETTINGS | ({"lease_seconds": lease_seconds} if lease_seconds else {})

        def add(role, number, arguments, proxies):
            name = f"{role}-{number}"
            env = {f"RUNTREE_{setting.upper()}": str(value) for setting, value in settings.items()}
            env |= {"CHAOS_NODE": name, "CHAOS_PREFIX": "far_" * (role == "worker")}
            env |= {"CHAOS_EXECUTIONS": str(cluster.executions), "RUNTREE_AGENTS": str(AGENTS)}
            cluster.nodes[name] = Node(role, name, arguments, env, folder, proxies)
            stack.callback(cluster.nodes[name].close)

        for number, address in enumerate(cluster.addresses):
            proxies = [await stack.enter_async_context(Proxy(database_port))] if postgres else []
            url = proxies[0].url(db) if postgres else db
            add("replica", number, ["serve", "--db", url, "--listen", address], proxies)
        for number in range(WORKERS):
            proxies = [await stack.enter_async_context(Proxy(p)) for p in ports[number:] + ports[:number]]
            servers = ",".join(f"127.0.0.1:{proxy.port}" for proxy in proxies)
            add("worker", number, ["worker", "--server", servers, "--token", TENANT], proxies)
        async with asyncio.TaskGroup() as boots:
            for node in cluster.nodes.values():
                boots.create_task(cluster.boot(node))
        for number in range(len(cluster.addresses)):
            await _until_it_knows_the_workers(cluster.client(number))
        yield cluster


async def _until_it_knows_the_workers(client):
    """A replica hears of another's workers a moment later, and refuses their agents until then."""
    async with client, asyncio.timeout(PATIENCE_SECONDS):
        while "far_chain" not in [agent.name for agent in await client.list_agents()]:
            await asyncio.sleep(0.1)


def _configure(folder, url):
    """Each tenant's token is its name."""
    prices = f"input_price = 2\noutput_price = 10\nmax_output_tokens = {MAX_OUTPUT_TOKENS}\n"
    config = (
        f'model = "fake"\n[providers.loopback]\nbase_url = "{url}"\napi_key_env = "CHAOS_NODE"\n'
        f'[models.fake]\nid = "loopback:fake"\n{prices}'
    ) + token_entry(TENANT, TENANT, "user", "read write work")
    config += "[limits.scarce]\nconcurrency = 1\n"
    config += f'[models.scarce]\nid = "loopback:scarce"\n{prices}limit = "scarce"\n'
    for tenant in CAPPED_TENANTS:
        config += token_entry(tenant, tenant, "user", "read write")
        config += f"[tenants.{tenant}]\nmax_cost_micros_per_day = {CAP_MICROS}\n"
    (folder / "runtree.toml").write_text(config)


@contextmanager
def _reserved_ports(count):
    """Below those that the system hands out, which another process could take during a restart.

    A socket on the first port of each block keeps other clusters out of it.
    """
    with socket.socket() as guard:
        for first in range(21_000, 30_000, 10):
            with suppress(OSError):
                guard.bind(("127.0.0.1", first))
                break
        yield list(range(first + 1, first + 1 + count))
