"""Gathers calls into batches, and gives each batch of this replica's its turn."""

import asyncio
from collections.abc import Awaitable, Callable

from runtree_service.engine.secrets import SecretFinder
from runtree_service.engine.tasks import Tasks
from runtree_service.engine.waiting import Bell
from runtree_service.settings import Settings
from runtree_service.store import batches
from runtree_service.store.batches import Batch
from runtree_service.store.store import Store

AT_ONCE = 4
LOOK_SECONDS, REST_SECONDS = 1, 0.02


class Courier:
    """It loads no provider's SDK until there is a batch."""

    def __init__(
        self,
        settings: Settings,
        store: Store,
        secrets: SecretFinder,
        tasks: Tasks,
        results: Bell,
        calls: Bell,
    ) -> None:
        self._settings, self._store, self._secrets = settings, store, secrets
        self._tasks, self._results, self._calls = tasks, results, calls
        self._busy: set[str] = set()
        self._tend: Callable[[Batch], Awaitable[None]] | None = None

    def start(self) -> None:
        self._tasks.repeat(self._work, self._calls, self._settings.batch_poll_seconds)

    async def _work(self) -> None:
        store, poll = self._store, self._settings.batch_poll_seconds
        while await store.call(batches.has_work, store.db):
            await store.call(batches.gather, store.db, self._settings.batch_gather_seconds)
            if self._tend is None:
                self._tend = await asyncio.to_thread(self._load)
            room, rung = AT_ONCE - len(self._busy), self._calls.rung
            due = await store.call(batches.claim, store.db, store.lease.id, list(self._busy), room, poll)
            for batch in due:
                self._busy.add(batch.id)
                self._tasks.start(self._take_turn(batch, is_crowded=len(due) == room))
            await asyncio.sleep(REST_SECONDS)
            await self._calls.wait(rung, min(poll, LOOK_SECONDS))

    def _load(self) -> Callable[[Batch], Awaitable[None]]:
        from runtree_service.agents.batches.tending import Tender  # Slow to import.

        return Tender(self._settings, self._store, self._secrets, self._results).tend

    async def _take_turn(self, batch: Batch, is_crowded: bool) -> None:
        assert self._tend
        try:
            await self._tend(batch)
        finally:
            self._busy.remove(batch.id)
            if is_crowded:
                self._calls.ring()
