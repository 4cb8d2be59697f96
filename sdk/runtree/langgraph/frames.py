"""Where in a durable graph the code is, and how LangChain's methods are diverted there."""

import asyncio
import functools
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

T = TypeVar("T")
Path = tuple[object, ...]


class NotDurable(TypeError):
    """The graph uses something that Runtree could not replay."""


@dataclass
class Frame:
    """One pass through a graph, a node or a tool.

    After an interrupt, LangGraph runs code again from its top. That pass gets the first one's `outcomes`.
    """

    path: Path = ()
    outcomes: dict[Path, asyncio.Future[Any]] = field(default_factory=dict)
    counts: Counter[object] = field(default_factory=Counter)

    def next_path(self, what: object) -> Path:
        self.counts[what] += 1
        return (*self.path, what, self.counts[what])

    async def once(self, what: object, work: Callable[[Path], Awaitable[T]]) -> T:
        path = self.next_path(what)
        if (earlier := self.outcomes.get(path)) and not earlier.cancelled():
            found: T = await asyncio.shield(earlier)
            return found
        outcome = self.outcomes[path] = asyncio.get_running_loop().create_future()
        try:
            outcome.set_result(value := await work(path))
        except Exception as error:
            outcome.set_exception(error)
            outcome.exception()  # Or asyncio would log that nobody has seen it.
            raise
        finally:
            outcome.cancel()
        return value


frame: ContextVar[Frame | None] = ContextVar("langgraph_frame", default=None)


def here() -> Frame:
    return frame.get() or Frame()


@contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def divert(kind: type, name: str, to: Callable[..., Any], when: Callable[[Any], object]) -> None:
    """LangChain has no hook that can stand in for a call which a node makes, so its methods are wrapped."""
    original = getattr(kind, name)

    @functools.wraps(original)
    def method(self: object, *args: Any, **kwargs: Any) -> Any:
        return (to if when(self) else original)(self, *args, **kwargs)

    @functools.wraps(original)
    async def async_method(self: object, *args: Any, **kwargs: Any) -> Any:
        return await method(self, *args, **kwargs)

    setattr(kind, name, async_method if asyncio.iscoroutinefunction(original) else method)
