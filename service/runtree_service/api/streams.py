"""Bounds the open streams, and the connections that they keep open."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import NamedTuple, NoReturn

from runtree.admission.fairness import Places
from runtree.errors import refusal
from runtree_service import files
from runtree_service.api.refusals import RefusalLog
from runtree_service.domain.rules.tenants import why_no_room
from runtree_service.lanes import workers_of

# A tenant's workers may have so many, or `max_tenant_streams` if that is more. Each limited step holds one.
WORKER_STREAMS = 10_000
# Of a port's connections, watchers have this share. The rest are for workers, other calls and health checks.
WATCHERS_SHARE = 0.75
# A tenant gets so many connections even when the others have taken all that watchers have.
SURE_CONNECTIONS = 2


class Connection(NamedTuple):
    """Where a call came in."""

    port: str
    peer: Hashable


connection: ContextVar[Connection | None] = ContextVar("connection", default=None)  # Its door sets it.


class Streams:
    """Workers' are counted apart from watchers', so that waiting for a run never keeps it from running."""

    def __init__(self, counts: Counter[str], max_tenant_streams: int, tenant_share: float) -> None:
        self._counts = counts  # By lane.
        self._by_user: Counter[tuple[str, str]] = Counter()
        self._most = max_tenant_streams
        for_watchers = int(files.most_connections() * WATCHERS_SHARE)
        self._ports: defaultdict[str, Places] = defaultdict(lambda: Places(for_watchers, tenant_share))
        self._by_connection: Counter[tuple[str, Connection]] = Counter()
        self._refusals = RefusalLog()

    @contextmanager
    def open(self, tenant: str, user: str, is_workers: bool) -> Iterator[None]:
        lane, via = workers_of(tenant) if is_workers else tenant, connection.get()
        most = max(self._most, WORKER_STREAMS) if is_workers else self._most
        what = "workers' streams" if is_workers else "streams"
        own = 0 if is_workers else self._by_user[lane, user]  # Workers serve the whole tenant.
        if why := why_no_room(f"open {what}", "max_tenant_streams", most, self._counts[lane], own):
            self._refuse(tenant, what, why)
        with self._keeping(tenant, via) if via and not is_workers else nullcontext():
            self._counts[lane] += 1
            self._by_user[lane, user] += 1
            try:
                yield
            finally:
                self._counts[lane] -= 1
                self._by_user[lane, user] -= 1
                if not self._by_user[lane, user]:
                    del self._by_user[lane, user]

    @contextmanager
    def _keeping(self, tenant: str, via: Connection) -> Iterator[None]:
        places, key = self._ports[via.port], (tenant, via)
        if key not in self._by_connection:
            if (held := places.held[tenant]) >= SURE_CONNECTIONS and not places.has_room(tenant):
                self._refuse(
                    tenant,
                    f"{via.port} streams",
                    f"the tenant's streams keep {held:,} {via.port} connections open, "
                    "which is its share of the server's open files (ulimit -n)",
                )
            places.count(tenant, 1)
        self._by_connection[key] += 1
        try:
            yield
        finally:
            self._by_connection[key] -= 1
            if not self._by_connection[key]:
                del self._by_connection[key]
                places.count(tenant, -1)

    def _refuse(self, tenant: str, what: str, why: str) -> NoReturn:
        raise self._refusals.note(tenant, what, refusal("TENANT_LIMIT", why))
