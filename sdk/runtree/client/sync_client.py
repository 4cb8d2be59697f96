"""`Client` for code that has no event loop: each call is made by a `Client` on a thread in the background."""

import asyncio
import functools
import os
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator, Sequence
from contextlib import suppress
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from runtree.agents.results import Out, Result
from runtree.client.client import Client
from runtree.client.handle import RunHandle
from runtree.client.tokens import Token

P = ParamSpec("P")
T = TypeVar("T")

_loops: dict[int, asyncio.AbstractEventLoop] = {}  # By process, since a fork has no threads.
_starting = threading.Lock()


def _wait(call: Coroutine[Any, Any, T]) -> T:
    with _starting:
        if os.getpid() not in _loops:
            loop = _loops[os.getpid()] = asyncio.new_event_loop()
            threading.Thread(target=loop.run_forever, name="runtree", daemon=True).start()
    future = asyncio.run_coroutine_threadsafe(call, _loops[os.getpid()])
    try:
        while not future.done():  # A wait with no end would miss a Ctrl-C that another thread caught.
            with suppress(TimeoutError):
                future.exception(timeout=0.5)
        return future.result()
    finally:
        future.cancel()  # Ctrl-C ends the wait, and not the run.


def _blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    @functools.wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return _wait(method(self._async, *args, **kwargs))

    return call


def _handing(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, RunHandle[T]]],
) -> "Callable[Concatenate[Any, P], SyncRunHandle[T]]":
    @functools.wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> "SyncRunHandle[T]":
        return SyncRunHandle(_wait(method(self._async, *args, **kwargs)))

    return call


def _iterating(
    method: Callable[Concatenate[Any, P], AsyncGenerator[T]],
) -> Callable[Concatenate[Any, P], Iterator[T]]:
    @functools.wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        items = method(self._async, *args, **kwargs)  # If it is left early, its loop closes it.

        async def take() -> T | None:
            return await anext(items, None)

        while (item := _wait(take())) is not None:
            yield item

    return call


class SyncClient:
    """`Client` without `await`, for scripts, notebooks and Django. Threads may share one."""

    def __init__(
        self,
        address: str | Sequence[str] = "127.0.0.1:50051",
        *,
        token: Token = "",
        tls: bool | bytes = False,
        retry_seconds: float = 30,
    ) -> None:
        self._async = Client(address, token=token, tls=tls, retry_seconds=retry_seconds)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def handle(self, run_id: str) -> "SyncRunHandle":
        return SyncRunHandle(self._async.handle(run_id))

    close = _blocking(Client.close)
    run = _blocking(Client.run)
    start = _handing(Client.start)
    list_runs = _iterating(Client.list_runs)
    watch_runs = _iterating(Client.watch_runs)
    retry_runs = _handing(Client.retry_runs)
    cancel_runs = _handing(Client.cancel_runs)
    delete_runs = _handing(Client.delete_runs)
    delete_user = _handing(Client.delete_user)
    list_questions = _iterating(Client.list_questions)
    usage = _blocking(Client.usage)
    answer = _blocking(Client.answer)
    put_secret = _blocking(Client.put_secret)
    list_secrets = _blocking(Client.list_secrets)
    delete_secret = _blocking(Client.delete_secret)
    list_agents = _blocking(Client.list_agents)
    caller = _blocking(Client.caller)
    upload_file = _blocking(Client.upload_file)
    read_file = _iterating(Client.read_file)
    create_schedule = _blocking(Client.create_schedule)
    update_schedule = _blocking(Client.update_schedule)
    get_schedule = _blocking(Client.get_schedule)
    list_schedules = _iterating(Client.list_schedules)
    pause_schedule = _blocking(Client.pause_schedule)
    resume_schedule = _blocking(Client.resume_schedule)
    trigger_schedule = _blocking(Client.trigger_schedule)
    delete_schedule = _blocking(Client.delete_schedule)
    list_slots = _iterating(Client.list_slots)


class SyncRunHandle(Generic[Out]):
    """`RunHandle` without `await`."""

    def __init__(self, handle: RunHandle[Out]) -> None:
        self._async = handle
        self.run_id, self.deduplicated = handle.run_id, handle.deduplicated

    def result(self) -> Result[Out]:
        """Waits for the run's end."""
        return _wait(self._async.result())

    events = _iterating(RunHandle.events)
    get = _blocking(RunHandle.get)
    model_call = _blocking(RunHandle.model_call)
    diff = _blocking(RunHandle.diff)
    cancel = _blocking(RunHandle.cancel)
    pause = _blocking(RunHandle.pause)
    resume = _blocking(RunHandle.resume)
    fork = _handing(RunHandle.fork)
    send = _blocking(RunHandle.send)
    spawn = _blocking(RunHandle.spawn)
    poll = _blocking(RunHandle.poll)
    finish = _blocking(RunHandle.finish)
