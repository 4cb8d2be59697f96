"""Large values for the code that writes a model's messages, which cannot wait for them to be read."""

from collections.abc import Awaitable, Callable, Iterable
from contextvars import ContextVar
from copy import copy
from functools import partial
from typing import TypeVar

from google.protobuf.message import Message

from runtree.v1.payload_pb2 import Blob
from runtree_service.domain.tree import large
from runtree_service.engine.running.execution import Execution

M = TypeVar("M", bound=Message)
T = TypeVar("T")

_loaded: ContextVar[dict[str, bytes] | None] = ContextVar("loaded", default=None)


class NotLoaded(Exception):
    def __init__(self, blobs: list[Blob]) -> None:
        self.blobs = blobs


def whole(message: M) -> M:
    """With its large values. Call it only below `having`."""
    if not large.left_out(message):
        return message
    large.fill(large.left_out(filled := copy(message)), require([message]))
    return filled


def require(messages: Iterable[Message]) -> dict[str, bytes]:
    loaded, blobs = _loaded.get() or {}, (slot.blob for each in messages for slot in large.left_out(each))
    if missing := [blob for blob in blobs if blob.file_id not in loaded]:
        raise NotLoaded(missing)
    return loaded


async def having(execution: Execution, work: Callable[[], Awaitable[T]]) -> T:
    """Whenever `work` lacks a value, that is read and it starts again. Values are kept until it ends."""
    loaded = dict(_loaded.get() or {})
    token = _loaded.set(loaded)
    try:
        while True:
            try:
                return await work()
            except NotLoaded as lacking:
                loaded |= await execution.read_values(lacking.blobs, beside=sum(map(len, loaded.values())))
    finally:
        _loaded.reset(token)


async def with_values(execution: Execution, write: Callable[..., T], *args: object) -> T:
    """The same, for a plain function."""
    return await having(execution, partial(_call, write, args))


async def _call(write: Callable[..., T], args: tuple[object, ...]) -> T:
    return write(*args)
