"""For a framework's sync code, such as a sync node that calls a model."""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from runtree.adapters.sections import open_sections
from runtree.running.invoke import running
from runtree.tasks.threads import in_step_thread

T = TypeVar("T")


async def in_thread(function: Callable[[], T]) -> T:
    """The event loop's own threads are too few for code that may wait for a person."""
    return await in_step_thread(function)


def from_thread(work: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Awaits `work()` on the run's event loop, for a thread that has the context of the run's code.

    A thread cannot be stopped. So once a section around it has ended, this raises `CancelledError`.
    """
    scope, sections = running.get().journal.scope, open_sections.get()
    if asyncio._get_running_loop() is scope.loop:
        raise RuntimeError("a sync call would block the run's event loop: use the framework's async method")
    outcome: Future[T] = Future()

    def start() -> None:
        if scope.closed or not all(each.is_open for each in sections):
            return outcome.set_exception(asyncio.CancelledError())
        task = asyncio.create_task(_awaited(work))
        for each in sections:
            each.thread_tasks.add(task)
        return task.add_done_callback(finish)

    def finish(task: asyncio.Task[T]) -> None:
        for each in sections:
            each.thread_tasks.discard(task)
        try:
            outcome.set_result(task.result())
        except BaseException as raised:
            outcome.set_exception(raised)

    scope.loop.call_soon_threadsafe(start)
    return outcome.result()


async def _awaited(work: Callable[[], Coroutine[Any, Any, T]]) -> T:
    return await work()
