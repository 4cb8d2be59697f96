"""A branch is a task of a run's code, outside steps: one that can make calls."""

import asyncio
import functools
import re
import sys
import types
from collections.abc import Coroutine, Generator
from contextvars import ContextVar
from typing import Any, Protocol

from runtree.tasks.places import Place

INSTALLED = re.compile("/(site|dist)-packages/")
OWN_PACKAGES = ("runtree", "runtree_service")


class Evicted(BaseException):
    """Unwinds code whose run leaves this process, to rest or to move. The run goes on, so it is no cancel."""


class Branch:
    __slots__ = ("evicts", "is_over", "is_shielded", "parent", "place", "site", "was_stopped", "work")

    def __init__(
        self, parent: "Branch | None", work: object = None, site: tuple[str, int] | None = None
    ) -> None:
        self.parent = parent
        self.work = work
        self.site = site  # The line of the agent's code that began it, perhaps through a library.
        self.is_over = False
        self.is_shielded: bool = parent is not None and (parent.is_shielded or _is_shield_calling())
        self.evicts = False  # Its code is the agent's own, and not a library's.
        self.was_stopped: bool = parent is not None and parent.was_stopped  # The run's stop has reached it.
        self.place: Place = Place(parent.place if parent else None, work)

    @property
    def is_stray(self) -> bool:
        return self.parent is not None and (self.parent.is_over or self.parent.parent is None)


current_branch: ContextVar[Branch | None] = ContextVar("branch", default=None)


class Watcher(Protocol):
    """What `drive` needs of a scope."""

    closed: bool
    stopping: bool
    activity: int


@types.coroutine
def drive(scope: Watcher, branch: Branch, work: Coroutine[Any, Any, Any]) -> Generator[Any, Any, Any]:
    """Awaits a coroutine, and counts each time that it runs. In a closed scope, a cancel is `Evicted`."""
    thrown: BaseException | None = None
    while True:
        scope.activity += 1
        try:
            awaited = work.send(None) if thrown is None else work.throw(thrown)
        except StopIteration as stop:
            return stop.value
        finally:
            thrown = None  # Or it and this frame would keep each other.
        try:
            yield awaited
        except asyncio.CancelledError as cancel:
            branch.was_stopped |= scope.stopping
            if not (branch.evicts and scope.closed):
                thrown = cancel
            elif _has_result(awaited) and (task := asyncio.current_task()):
                task.cancel()  # It may have been handed a lock, which only its next await would give back.
            else:
                thrown = Evicted()
        except BaseException as raised:
            thrown = raised


def _has_result(awaited: Any) -> bool:
    return asyncio.isfuture(awaited) and awaited.done() and not (awaited.cancelled() or awaited.exception())


def caller() -> types.FrameType | None:
    """The frame that called this function's caller, or that had asyncio call it."""
    frame: types.FrameType | None = sys._getframe(2)
    while frame and frame.f_globals.get("__package__") == "asyncio":
        frame = frame.f_back
    return frame


def _is_shield_calling() -> bool:
    frame: types.FrameType | None = sys._getframe(3)  # Above the branch and the task factory.
    while frame and frame.f_globals.get("__package__") == "asyncio":
        if frame.f_code is asyncio.shield.__code__:
            return True
        frame = frame.f_back
    return False


def is_library(frame: types.FrameType | None, home: dict[str, Any]) -> bool:
    """An agent may be installed too. `home` is the globals of its module."""
    if not (frame and INSTALLED.search(frame.f_code.co_filename)):
        return False
    return _package(frame.f_globals) not in (*OWN_PACKAGES, _package(home))


def site_of_call(home: dict[str, Any]) -> tuple[str, int] | None:
    """The line of the agent's code that makes the present call, or else that began its branch."""
    branch = current_branch.get()
    return line_on_stack(home) or (branch.site if branch else None)


def line_on_stack(home: dict[str, Any]) -> tuple[str, int] | None:
    """The innermost line of the agent's own code in the present task."""
    frame: types.FrameType | None = sys._getframe(1)
    package = _package(home)
    while frame and frame.f_code is not drive.__code__:
        if _is_agents_own(frame.f_code.co_filename, frame.f_globals.get("__name__", ""), package):
            return frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back
    return None


@functools.lru_cache(maxsize=4096)  # A framework's stack is deep, and is walked for each of its tasks.
def _is_agents_own(file: str, module: object, home_package: str) -> bool:
    if (package := str(module).partition(".")[0]) in (*OWN_PACKAGES, "asyncio", "contextlib"):
        return False
    return package == home_package or not INSTALLED.search(file)


def _package(module_globals: dict[str, Any]) -> str:
    return str(module_globals.get("__name__", "")).partition(".")[0]
