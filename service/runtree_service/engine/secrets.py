"""Finds a run's secret, or sees to it that the run asks for it."""

from collections.abc import Awaitable, Callable

from runtree.v1.store_pb2 import SecretNews
from runtree_service.store.blobs.holds import Whose
from runtree_service.store.secrets import Secrets
from runtree_service.store.store import Store


class SecretFinder:
    """For runs in this process and in workers alike."""

    def __init__(self, store: Store, secrets: Secrets) -> None:
        self._store = store
        self._secrets = secrets

    async def look(self, whose: Whose, name: str) -> str | None:
        return await self._store.call(self._secrets.find, whose, name)

    async def find(
        self, whose: Whose, news: SecretNews, tell_run: Callable[[], Awaitable[bool]]
    ) -> str | None:
        """`tell_run` takes the news to the run, and says whether that has raised a question, durably.

        It then looks again: a PutSecret that came in between has found no question to close.
        """
        while True:
            value = await self.look(whose, news.name)
            news.is_there = value is not None
            if not await tell_run():
                return value
