"""The store as the event loop sees it."""

import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import ParamSpec, TypeVar

from runtree.errors import RuntreeError, SetupError, Unavailable
from runtree_service.clock import Clock
from runtree_service.lanes import Threads
from runtree_service.store.blobs.blobs import Blobs
from runtree_service.store.database import Database
from runtree_service.store.faults import PASSING, Outage, internal
from runtree_service.store.faults import unavailable as unavailable
from runtree_service.store.inbox import Inbox
from runtree_service.store.lease import Lease
from runtree_service.store.log import Log
from runtree_service.store.writer import BATCH_BYTES, Writer

log = logging.getLogger("runtree.store")

P = ParamSpec("P")
T = TypeVar("T")


class Store:
    """One replica's parts of the store, and the threads that run their synchronous methods."""

    def __init__(
        self,
        db: Database,
        clock: Clock,
        lease_seconds: float,
        agents: Iterable[str],
        commit_bytes: int = BATCH_BYTES,
        on_commit: Callable[[float], None] = lambda seconds: None,
        blobs: str = "",
    ) -> None:
        self.db = db
        self.clock = clock
        self.log = Log(db)
        self.blobs = Blobs(db, blobs)
        self.inbox = Inbox(db)
        self.lease = Lease(db, clock, lease_seconds, agents)
        self.writer = Writer(self.log, self.lease, clock, commit_bytes, on_commit)
        # Not the loop's default threads, which agents' steps can fill.
        self._threads = Threads(4, "store")
        self._blob_threads = Threads(4, "blobs")  # A bucket that is away must not hold up the rest.
        self._closed = False
        self._calls = 0

    @property
    def is_busy(self) -> bool:
        return self._calls > 0 or self.writer.is_busy

    @property
    def available(self) -> bool:
        """Whether a commit can be expected to succeed."""
        return self.lease.live and self.lease.kept and self.writer.working

    def require_available(self) -> None:
        if not self.available:
            raise unavailable()

    async def call(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Runs a synchronous method in a thread. A passing fault is UNAVAILABLE, and any other INTERNAL."""
        deadline = self.clock.monotonic() + self.db.timeout

        def unless_late() -> T:
            if self.clock.monotonic() > deadline:  # Or each call in the queue would add its own wait.
                raise Outage("the store's threads are all busy")
            return function(*args, **kwargs)

        return await self._run(self._threads, unless_late)

    async def call_blobs(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """The same, for a method of `blobs` or of an upload."""
        return await self._run(self._blob_threads, partial(function, *args, **kwargs))

    async def sweep_blobs(self) -> None:
        with suppress(Unavailable):  # The next sweep finds the same.
            await self.call_blobs(self.blobs.sweep)

    async def _run(self, threads: Threads, work: Callable[[], T]) -> T:
        if self._closed:  # A handler can outlast a shutdown, and its caller should try another replica.
            raise unavailable("the server is shutting down")
        self._calls += 1
        try:
            return await threads.run(work)
        except (RuntreeError, SetupError):
            raise
        except PASSING as error:
            log.debug("a call to the store failed for now: %r", error)
            raise unavailable() from error
        except Exception as error:
            log.exception("a call to the store failed")
            raise internal(error) from error
        finally:
            self._calls -= 1

    def close(self) -> None:
        self._closed = True
        self.lease.stop()
        self._threads.close()
        self._blob_threads.close()
        self.writer.close()
        self.db.close()
