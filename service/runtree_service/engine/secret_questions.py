"""Closes the questions of runs whose secret has come."""

import asyncio
from contextlib import suppress
from functools import partial

from runtree.errors import NotFound, Unavailable
from runtree.v1.store_pb2 import Command, SecretNews
from runtree_service.engine.commands import Commands
from runtree_service.engine.reading.projector import Projector
from runtree_service.engine.tasks import Tasks
from runtree_service.engine.waiting import Bell
from runtree_service.store.blobs.holds import Whose
from runtree_service.store.database import Database
from runtree_service.store.secrets import met_needs

BATCH = 100
SWEEP_SECONDS = 5


class SecretQuestions:
    """PutSecret closes one batch. A sweep does the rest, and whatever a crash has left undone."""

    def __init__(self, commands: Commands, projector: Projector, db: Database) -> None:
        self._db = db
        self._commands = commands
        self._projector = projector
        self._more = Bell()

    def start(self, tasks: Tasks) -> None:
        tasks.repeat(self._sweep, self._more, every=SWEEP_SECONDS)

    async def close(self, whose: Whose | None = None) -> None:
        needs = await self._projector.read(met_needs, BATCH, whose)
        closed = await asyncio.gather(*(self._close(*need) for need in needs))
        if len(needs) == BATCH and any(closed):
            self._more.ring()

    async def _sweep(self) -> None:
        """Mostly there is nothing to do, and then it does not hurry the read models."""
        if await self._projector.ask(partial(met_needs, self._db, 1)):
            await self.close()

    async def _close(self, run_id: str, name: str) -> bool:
        with suppress(NotFound, Unavailable):  # It is gone, or the next sweep finds it.
            await self._commands.send(Command(run_id=run_id, secret=SecretNews(name=name, is_there=True)))
            return True
        return False
