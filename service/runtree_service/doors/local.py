"""The door for callers in the engine's own process and event loop. It uses no socket."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import replace
from typing import Any, TypeVar

from runtree.client.connection import trace_headers
from runtree.errors import Unavailable, WrongState
from runtree.runs import MAX_RESPONSE_BYTES
from runtree_service.api.gate import UPLOAD, Gate
from runtree_service.domain.commands.access import Caller
from runtree_service.doors.interruptions import Interruptions
from runtree_service.lanes import in_lane

T = TypeVar("T")

RETRY_SECONDS, PAUSE_SECONDS = 30, 0.05
OTHER_LOOP = (
    "an embedded client works only on the event loop that opened it: from a thread, "
    "use asyncio.run_coroutine_threadsafe with that loop"
)


def closed() -> WrongState:
    return WrongState("CLOSED", "Runtree has stopped: use its client inside the `async with` that opened it")


class LocalDoor:
    """Shared by the clients of all users."""

    def __init__(self, gate: Gate) -> None:
        self.gate = gate
        self.loop = asyncio.get_running_loop()
        self.is_closed = False
        self.calls = Interruptions()

    def close(self) -> None:
        self.is_closed = True
        self.calls.interrupt(closed())

    async def wait(self, request: Any, work: Callable[[], Awaitable[T]]) -> T:
        """Around each call, and each wait for a stream's next message."""
        if self.is_closed:
            raise closed()
        if asyncio.get_running_loop() is not self.loop:
            raise WrongState("OTHER_LOOP", OTHER_LOOP)
        return await self.calls.wait(work())


class LocalConnection:
    """Stands in for a client's `Connection`, and tries again as that does."""

    def __init__(self, door: LocalDoor, caller: Caller) -> None:
        self._door, self._caller = door, replace(caller, max_message_bytes=MAX_RESPONSE_BYTES)

    async def close(self) -> None:
        """It holds nothing."""

    async def call(self, stub: type, method: str, request: Any) -> Any:
        async def call() -> Any:
            gate = self._door.gate
            if method == UPLOAD:
                return await gate.upload(aiter(request), self._admitted(method))
            return await gate.call(gate.methods[method], request, self._admitted(method))

        failing_since = None
        while True:
            try:
                with in_lane(self._caller.tenant):
                    return await self._door.wait(request, call)
            except Unavailable as error:
                failing_since = await _back_off(error, failing_since)

    async def stream(self, stub: type, resume: Callable[[], tuple[str, Any]]) -> AsyncGenerator[Any]:
        failing_since = None
        while True:
            method, request = resume()
            try:
                async with aclosing(self._responses(method, request)) as responses:
                    while True:
                        with in_lane(self._caller.tenant):  # Not around the yield: the task is the app's.
                            response = await self._door.wait(request, responses.__anext__)
                        failing_since = None
                        if response is not None:
                            yield response
            except StopAsyncIteration:
                return
            except Unavailable as error:
                failing_since = await _back_off(error, failing_since)

    async def _responses(self, method: str, request: Any) -> AsyncGenerator[Any]:
        gate = self._door.gate
        async with aclosing(gate.stream(gate.methods[method], request, self._admitted(method))) as responses:
            async for response in responses:
                yield response
                if gate is not self._door.gate:
                    raise Unavailable("UNAVAILABLE", "the engine has been restarted")

    def _admitted(self, method: str) -> Caller:
        gate, traceparent = self._door.gate, dict(trace_headers()).get("traceparent")
        gate.require_open_to(gate.methods[method], self._caller)
        return replace(self._caller, traceparent=traceparent) if traceparent else self._caller


async def _back_off(error: Unavailable, since: float | None) -> float:
    since = since or time.monotonic()
    if (waited := time.monotonic() - since) >= RETRY_SECONDS:
        raise error
    await asyncio.sleep(error.retry_after or min(waited / 4 + PAUSE_SECONDS * bool(waited > 0.001), 1))
    return since
