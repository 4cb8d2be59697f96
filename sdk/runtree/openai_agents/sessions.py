"""Makes steps of a session's reads and writes, so that replay sees the history as it was."""

import inspect
from copy import deepcopy
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import agents

from runtree import adapters

# Each rehearsed run's copies of its sessions, by their ids.
_copies: WeakKeyDictionary[object, dict[str, list[Any]]] = WeakKeyDictionary()


def recorded(session: agents.Session) -> "RecordedSession":
    ctx = adapters.current()
    if ctx and ctx.is_rehearsal:
        return RehearsedSession(session, _copies.setdefault(ctx, {}))
    return RecordedSession(session)


class RecordedSession:
    """`wrapper` is the run's context, which the framework gives to a session that takes it."""

    def __init__(self, session: agents.Session) -> None:
        self._session = session
        self.session_id = session.session_id
        self.session_settings = getattr(session, "session_settings", None)

    async def get_items(self, limit: int | None = None, *, wrapper: object = None) -> Any:
        read, what = self._method("get_items", wrapper, limit), f"{limit} items of {self.session_id}"
        return await adapters.step("read session", read, reads=what)

    async def add_items(self, items: list[Any], *, wrapper: object = None) -> None:
        session, add = self._session, self._method("add_items", wrapper, items)
        is_in_memory = isinstance(session, agents.SQLiteSession) and str(session.db_path) == ":memory:"

        async def add_once() -> int:
            # A crash may have come between the write and its record.
            if await self._method("get_items", wrapper, len(items))() != items:
                await add()
            return await self._count() if is_in_memory else 0

        count = await adapters.step("write session", add_once)
        if is_in_memory and await self._count() < count:  # Replay began with an empty one.
            await add()

    async def pop_item(self, *, wrapper: object = None) -> Any:
        return await adapters.step("pop from session", self._method("pop_item", wrapper))

    async def clear_session(self, *, wrapper: object = None) -> None:
        await adapters.step("clear session", self._method("clear_session", wrapper))

    async def _count(self) -> int:
        return len(await self._session.get_items(2**31))

    def _method(self, name: str, wrapper: object, *args: object) -> Any:
        method = getattr(self._session, name)
        takes_wrapper = "wrapper" in inspect.signature(method).parameters
        return partial(method, *args, wrapper=wrapper) if takes_wrapper else partial(method, *args)


class RehearsedSession(RecordedSession):
    """Begins with what the original first read, and keeps its changes in memory."""

    def __init__(self, session: agents.Session, copies: dict[str, list[Any]]) -> None:
        super().__init__(session)
        self._copies = copies

    async def get_items(self, limit: int | None = None, *, wrapper: object = None) -> Any:
        items = await self._copy(limit, wrapper)
        limit = getattr(self.session_settings, "limit", None) if limit is None else limit
        return deepcopy(items if limit is None else items[max(len(items) - limit, 0) :])

    async def add_items(self, items: list[Any], *, wrapper: object = None) -> None:
        (await self._copy(None, wrapper)).extend(deepcopy(items))

    async def pop_item(self, *, wrapper: object = None) -> Any:
        items = await self._copy(None, wrapper)
        return items.pop() if items else None

    async def clear_session(self, *, wrapper: object = None) -> None:
        self._copies[self.session_id] = []

    async def _copy(self, limit: int | None, wrapper: object) -> list[Any]:
        if self.session_id not in self._copies:
            first = await super().get_items(limit, wrapper=wrapper)
            self._copies.setdefault(self.session_id, list(first))
        return self._copies[self.session_id]
