"""Stores a live tree's large values ahead of its commits. A bucket that is away holds up no other tree."""

from collections.abc import Callable

from runtree.errors import RuntreeError, Unavailable
from runtree_service.domain.tree.tree import Tree
from runtree_service.engine.tasks import Tasks
from runtree_service.engine.values import Values, through_outages


class Storing:
    """Of all that the tree has recorded so far. `then` gets the error, if that cannot be stored."""

    def __init__(self, values: Values, tree: Tree, then: Callable[[RuntreeError | None], None]) -> None:
        self.outage: Unavailable | None = None  # Why it takes long.
        self._values, self._tree, self._then = values, tree, then
        self._tasks = Tasks()
        self._tasks.start(self._store(len(tree.unstored)))

    def cancel(self) -> None:
        self._tasks.cancel()

    async def _store(self, count: int) -> None:
        try:
            for _ in range(count):
                await through_outages(self._store_first)
        except RuntreeError as error:
            return self._then(error)
        return self._then(None)

    async def _store_first(self) -> None:
        try:
            await self._values.store(self._tree, self._tree.unstored[0])
        except Unavailable as error:
            self.outage = error
            raise
        del self._tree.unstored[0]
