"""Keeps the read models current, and answers from them."""

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Concatenate, ParamSpec, TypeVar

from runtree.v1.run_service_pb2 import ListRunsResponse, RunFilter
from runtree_projections import read_models, totals
from runtree_projections.sql import Database
from runtree_service.domain.commands.access import Caller
from runtree_service.engine.reading.search_index import SearchIndex
from runtree_service.engine.tasks import repeat
from runtree_service.engine.waiting import Bell
from runtree_service.lanes import REPLICA, in_lane
from runtree_service.store.store import Store

P = ParamSpec("P")
T = TypeVar("T")

# Under load, events gather for this long, so that a run's row is written once or twice.
BATCH_SECONDS = 0.2
# And for so many times as long as the last batch took, up to a limit. Whoever asks does not wait for that.
BUSY_FACTOR, BUSY_SECONDS = 10, 0.8
PATIENCE_SECONDS = 1


class Projector:
    """Feeds the log to the read models a batch at a time, and builds them again if a part goes missing."""

    def __init__(self, store: Store, log_grew: Bell) -> None:
        self.log_grew = log_grew
        self.position = 0
        self.search_index = SearchIndex(store)
        self._store = store
        self.moved = Bell()
        self._lock = asyncio.Lock()
        self._passes = 0
        self._behind_since = math.inf

    async def run(self) -> None:
        await repeat(self._keep_up, self.log_grew, every=2, rest=BATCH_SECONDS)

    async def _keep_up(self) -> None:
        """While another replica moves the read models, this one only follows, and repeats no work."""
        store = self._store
        if store.lease.peers and (position := await store.call(read_models.repair, store.db)) > self.position:
            self.position = position
            self.moved.ring()
            self.log_grew.ring()  # So that it takes over if the other stops short.
        else:
            began = store.clock.monotonic()
            await self.catch_up()
            if not store.lease.peers:  # They would take the rest for a stop.
                await asyncio.sleep(min((store.clock.monotonic() - began) * BUSY_FACTOR, BUSY_SECONDS))

    async def catch_up(self) -> None:
        """Afterwards, the read models reflect all that was committed before the call."""
        passes = self._passes
        async with self._lock:
            if self._passes > passes + 1:  # A whole pass began and ended while this one waited.
                return
            with in_lane(REPLICA):  # Other tenants wait for the lock.
                await self._pass()

    async def _pass(self) -> None:
        self._behind_since = min(self._behind_since, self._store.clock.monotonic())
        head, position = await self._store.call(self._store.log.head), -1
        while position < head:
            # A call for each batch: a long build then holds no thread, and a shutdown need not wait.
            position = await self._store.call(self._store.log.project_batch, head)
            if position != self.position:
                self.position = position
                self.moved.ring()
        self._passes += 1
        self._behind_since = math.inf

    async def read(
        self, query: Callable[Concatenate[Database, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Answers a query from read models that are whole, and reflect all that was committed before."""
        while True:
            await self.catch_up()
            answer = await self.ask(partial(query, self._store.db, *args, **kwargs), self.position)
            if answer is not None:
                return answer

    async def page(
        self, caller: Caller, which: RunFilter, size: int, before: int, with_total: bool = False
    ) -> ListRunsResponse:
        return await self.find(caller.tenant, user_of(caller, which), which, size, before, with_total)

    async def find(
        self,
        tenant: str,
        user: str | None,
        which: RunFilter,
        size: int,
        before: int,
        with_total: bool = False,
    ) -> ListRunsResponse:
        """A user of None reads the whole tenant."""
        if not which.text:
            return await self.read(totals.page, tenant, user, which, size, before, with_total)
        query = partial(totals.page, self._store.db, tenant, user, which, size, before, with_total)
        while True:
            indexed = await self.search_index.catch_up_for(tenant, user, which)
            await self.catch_up()
            if page := await self.ask(partial(self.search_index.if_whole, query, indexed), self.position):
                page.position = min(page.position, indexed)
                return page

    async def read_soon(
        self, query: Callable[Concatenate[Database, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T | None:
        """Like `read`, but it makes do with what the read models have rather than wait long."""
        if self._store.clock.monotonic() - self._behind_since < PATIENCE_SECONDS:
            with suppress(TimeoutError):
                async with asyncio.timeout(PATIENCE_SECONDS):
                    await self.catch_up()
        return await self.ask(partial(query, self._store.db, *args, **kwargs))

    async def ask(self, query: Callable[[], T], at_least: int = 0) -> T | None:
        """Without catching up. None if the read models have to be built again."""
        return await self._store.call(read_models.ask, self._store.db, query, at_least)


def user_of(caller: Caller, which: RunFilter) -> str | None:
    return caller.user if which.mine else caller.only_user
