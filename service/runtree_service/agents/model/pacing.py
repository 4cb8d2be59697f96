"""Hands a provider's SDK all of a stream that has arrived in one batch, with its text merged."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import cast

import httpx2

from runtree_service.agents.model.merging import Merger

# A batch costs about as much whatever its length, so a replica's streams share so many a second.
BATCHES_PER_SECOND, LONGEST_REST = 200, 1 / 3
# After a batch of this size more is probably waiting, and a rest would only slow the stream down.
LARGE_BYTES = 32 * 1024
# After a rest, the time to take from the socket what waits there.
READ_SECONDS = 0.002


class Pace:
    """Shared by a replica's streams. The more of them write text, the longer each rests between reads."""

    def __init__(self) -> None:
        self.writing: set[object] = set()
        self._next_read = 0.0

    @property
    def rest(self) -> float:
        return min(len(self.writing) / BATCHES_PER_SECOND, LONGEST_REST)

    def next_read(self) -> float:
        """One time for all streams, so that their text shares a commit."""
        if self._next_read <= (now := time.monotonic()):
            self._next_read = now + self.rest
        return self._next_read


class Paced(httpx2.AsyncBaseTransport):
    """It stands below the meter, which then reads batches too."""

    def __init__(self, pace: Pace, wire: httpx2.AsyncBaseTransport) -> None:
        self._pace, self._wire = pace, wire

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        response = await self._wire.handle_async_request(request)
        if response.is_success and response.headers.get("content-type", "").startswith("text/event-stream"):
            batches = _Batches(cast(httpx2.AsyncByteStream, response.stream))
            wire = httpx2.Response(200, headers=response.headers, stream=batches, request=request)
            response.headers.pop("content-encoding", None)  # `wire` decodes it.
            response.stream = _Merged(wire, batches, self._pace)
        return response


class _Merged(httpx2.AsyncByteStream):
    """What the meter reads, and then the SDK."""

    def __init__(self, wire: httpx2.Response, batches: "_Batches", pace: Pace) -> None:
        self._wire, self._batches, self._pace = wire, batches, pace

    async def aclose(self) -> None:
        self._pace.writing.discard(self)
        await self._wire.aclose()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        merger = Merger()
        async with aclosing(self._wire.aiter_bytes()) as batches:
            async for batch in batches:
                merged = merger.merge(batch)
                if merger.has_text:
                    self._pace.writing.add(self)
                    self._batches.next_read = self._pace.next_read() if len(batch) < LARGE_BYTES else 0
                yield merged


class _Batches(httpx2.AsyncByteStream):
    """The client gives one HTTP chunk at a time, and cannot say if more have arrived.

    So a task gathers them, and a batch is what it has by the time that it must wait for the network.
    """

    def __init__(self, chunks: httpx2.AsyncByteStream) -> None:
        self.next_read: float | None = None  # Until the first token, which must wait for nothing.
        self._chunks = chunks
        self._gathered: list[bytes] = []
        self._ready = asyncio.Event()
        self._gathering = asyncio.create_task(self._gather())
        self._gathering.add_done_callback(lambda _: self._ready.set())

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while self._gathered or not self._gathering.done():
            if not self._gathering.done():
                await self._ready.wait()
            self._ready.clear()
            batch, self._gathered = b"".join(self._gathered), []
            yield batch
        self._gathering.result()  # An error comes after all that arrived before it.

    async def aclose(self) -> None:
        if not self._gathering.cancelling():  # A second time would cut its clean-up short.
            self._gathering.cancel()
        await asyncio.gather(self._gathering, return_exceptions=True)
        await self._chunks.aclose()

    async def _gather(self) -> None:
        async with aclosing(cast(AsyncGenerator[bytes], aiter(self._chunks))) as chunks:
            async for chunk in chunks:
                self._gathered.append(chunk)
                if len(self._gathered) == 1:
                    await self._begin_batch()

    async def _begin_batch(self) -> None:
        if self.next_read is None:
            self._ready.set()
            await asyncio.sleep(0)
        elif (rest := self.next_read - time.monotonic()) > 0:
            await asyncio.sleep(rest)  # What comes meanwhile waits in the socket, at no cost.
            asyncio.get_running_loop().call_later(READ_SECONDS, self._ready.set)
        else:
            self._ready.set()
