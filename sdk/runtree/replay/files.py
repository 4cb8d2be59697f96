"""A run's files: those that its code makes are stored before an action names them."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from functools import partial
from typing import Protocol

from runtree.errors import LimitExceeded, RuntreeError, Unavailable
from runtree.replay import exceptions
from runtree.tasks.scope import contain, current_step
from runtree.v1.action_pb2 import Action
from runtree.values import file_ids
from runtree.values.files import File, Source, Tray

log = logging.getLogger("runtree.agent")

# A run waits these out, as it does a database that is away.
PASSING = (Unavailable, LimitExceeded)
RETRY_SECONDS = 1.0

# Goes around a wait outside steps. It is weak, so that a run's code is freed as soon as it ends.
Reading = Callable[[], Callable[[], AbstractAsyncContextManager[None]] | None]


class Shelf(Protocol):
    """The files of a run's user."""

    def chunks(self, file_id: str, offset: int = 0) -> AsyncGenerator[bytes]: ...

    async def keep(self, file: File) -> None:
        """Stores it, unless the user has it."""


def tray_for(shelf: Shelf, reading: Reading) -> Tray:
    return Tray(Source(partial(_read, shelf, reading), asyncio.get_running_loop()))


def unstored(tray: Tray, action: Action) -> list[File]:
    """Those that the code has made, and that this action names."""
    if not tray.files:
        return []
    named = file_ids.named_in(action.SerializeToString()) & tray.files.keys()
    return [file for file_id in named if (file := tray.files[file_id]).is_local]


async def store(tray: Tray, action: Action, shelf: Shelf, is_wanted: Callable[[], bool]) -> None:
    """Where that cannot be done, as when a path has gone, the action is changed to say so."""
    while (files := unstored(tray, action)) and is_wanted():
        try:
            for file in files:
                await shelf.keep(file)
                tray.files.pop(file.file_id, None)
        except PASSING as error:
            await _wait_out(error)
        except RuntreeError as error:
            if action.HasField("step"):
                action.step.ClearField("value")
                exceptions.record(error, action.step)
            else:
                action.refusal.CopyFrom(error.to_proto())
            return


async def _read(shelf: Shelf, reading: Reading, file_id: str) -> AsyncGenerator[bytes]:
    """A file never changes, so code may read one outside a step. It then gets no outcome meanwhile,
    or the order of its calls would depend on how long the read took."""
    chunks, offset = shelf.chunks(file_id), 0

    async def next_chunk() -> bytes | None:
        nonlocal chunks
        while True:
            try:
                return await anext(chunks, None)
            except PASSING as error:
                await _wait_out(error)
                chunks = shelf.chunks(file_id, offset)

    try:
        while True:
            if current_step.get():
                chunk = await next_chunk()
            else:
                async with (
                    reading() or nullcontext
                )():  # Contained, or gRPC's tasks would count as branches.
                    chunk, raised = await contain(next_chunk, is_async=True)
                if raised:
                    raise raised
            if chunk is None:
                return
            offset += len(chunk)
            yield chunk
    finally:
        with suppress(RuntimeError):  # It is still at work, in a task that has been cancelled.
            await chunks.aclose()


async def _wait_out(error: RuntreeError) -> None:
    log.debug("a run waits for a file: %s", error)
    await asyncio.sleep(RETRY_SECONDS)
