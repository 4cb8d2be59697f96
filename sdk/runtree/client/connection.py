"""Calls to one or more replicas, with retries and typed errors."""

import asyncio
import random
import sys
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any

import grpc
from google.rpc.error_details_pb2 import BadRequest, ErrorInfo, RetryInfo
from grpc_status import rpc_status

from runtree.client.channels import Channel, Channels
from runtree.client.tokens import Metadata, Token, authorization
from runtree.errors import REASONS, RuntreeError, Unavailable, refusal
from runtree.runs import MAX_RESPONSE_BYTES, ROOM_HEADER

# The header with which a server accepts a watch, which may then stay silent for long.
OPENED = ("runtree-stream", "open")
# Asks for an empty message now and then, so that no load balancer cuts a quiet stream.
HEARTBEAT = ("runtree-heartbeat", "on")
ROOM = (ROOM_HEADER, str(MAX_RESPONSE_BYTES))
# A server that is shutting down cancels its calls.
RETRIED = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
# gRPC's words for a call that was cut by a proxy or amid a write, which it does not give one of those codes.
CUT = ("RST_STREAM", "Stream removed", "Internal error from Core")
# The server's words for a stream that it would take on a connection that already has one.
TOO_MANY_CONNECTIONS = "connections open"


class Connection:
    """Connects at the first call in each event loop, and again after `close`.

    Concurrent calls to a replica are spread over up to `spread` channels.
    """

    def __init__(
        self, addresses: Sequence[str], token: Token, tls: bool | bytes, retry_seconds: float, spread: int = 1
    ) -> None:
        self.retry_seconds = retry_seconds
        self._addresses, self._tls, self._spread = addresses, tls, spread
        self._token = token
        self._by_loop: dict[asyncio.AbstractEventLoop, Channels] = {}
        self._current = 0

    async def close(self) -> None:
        """Closes this loop's channels, and those of loops that are gone."""
        if channels := self._by_loop.pop(asyncio.get_running_loop(), None):
            await channels.close()
        await self._close_abandoned()

    async def call(self, stub: type, method: str, request: object) -> Any:
        """A unary call. It is retried, so the request must be safe to repeat."""
        channels, failing_since = await self._channels(), None
        failed: set[Channel] = set()
        while True:
            metadata, used = await self._metadata(), self._current
            channel = channels.for_call(used, failed)
            channel.calls += 1
            try:
                return await channel.method(stub, method)(request, metadata=metadata)
            except grpc.aio.AioRpcError as error:
                failed.add(channel)
                failing_since = await self._back_off(error, used, failing_since)
            finally:
                channel.calls -= 1

    async def stream(self, stub: type, resume: Callable[[], tuple[str, object]]) -> AsyncGenerator[Any]:
        """A stream that outlives broken connections. `resume` gives each try its method and request."""
        channels, failing_since = await self._channels(), None
        failed: set[Channel] = set()
        while True:
            metadata, used = await self._metadata(), self._current
            channel, (method, request) = channels.for_stream(used, failed), resume()
            call = channel.method(stub, method)(request, metadata=(*metadata, HEARTBEAT))
            channel.streams += 1
            try:
                async for message in call:
                    failing_since = None
                    if message.ListFields():
                        yield message
                return
            except grpc.aio.AioRpcError as error:
                if OPENED in tuple(error.initial_metadata() or ()):
                    failing_since = None
                if failing_since is None and not _is_crowded(error):
                    failed.clear()
                failed.add(channel)
                if _is_crowded(error) and not failed.issuperset(channels.with_room(used)):
                    continue
                failing_since = await self._back_off(error, used, failing_since)
            finally:
                channel.streams -= 1
                call.cancel()  # Otherwise the server keeps a stream that its reader has left.

    async def _channels(self) -> Channels:
        loop = asyncio.get_running_loop()
        if loop not in self._by_loop:
            self._by_loop[loop] = Channels(self._addresses, self._tls, self._spread)
            await self._close_abandoned()
        return self._by_loop[loop]

    async def _close_abandoned(self) -> None:
        for loop in list(self._by_loop):
            if loop.is_closed() and (channels := self._by_loop.pop(loop, None)):
                await channels.close()

    async def _metadata(self) -> Metadata:
        return (*await authorization(self._token), *trace_headers(), ROOM)

    async def _back_off(self, error: grpc.aio.AioRpcError, used: int, since: float | None) -> float:
        typed = _typed(error)
        if error.code() not in RETRIED and not _was_cut(error):
            raise typed from None
        asked = typed.retry_after if isinstance(typed, Unavailable) else 0
        since = since or time.monotonic()
        waited = time.monotonic() - since
        if waited >= self.retry_seconds:
            message = f"no answer from {', '.join(self._addresses)}: {error.details()}"
            raise (typed if asked else Unavailable("UNAVAILABLE", message)) from None
        self._current = (used + 1) % len(self._addresses)
        pause = asked * random.uniform(1.0, 1.2) or min(0.05 + waited / 4, 1.0) * random.uniform(0.5, 1.0)
        await asyncio.sleep(pause)
        return since


def _was_cut(error: grpc.aio.AioRpcError) -> bool:
    is_vague = error.code() in (grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN)
    return is_vague and any(words in (error.details() or "") for words in CUT)


def _is_crowded(error: grpc.aio.AioRpcError) -> bool:
    is_limit = error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    return is_limit and TOO_MANY_CONNECTIONS in (error.details() or "")


def trace_headers() -> Metadata:
    """The caller's trace, if its program uses OpenTelemetry."""
    if "opentelemetry.trace" not in sys.modules:
        return ()
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    headers: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(headers)
    return tuple(headers.items())


def _typed(error: grpc.aio.AioRpcError) -> RuntreeError:
    status = rpc_status.from_call(error)  # type: ignore[arg-type]
    info, bad, retry = ErrorInfo(), BadRequest(), RetryInfo()
    for detail in status.details if status else ():
        _ = detail.Unpack(info) or detail.Unpack(bad) or detail.Unpack(retry)
    for violation in bad.field_violations:
        return refusal(info.reason, violation.description, violation.field)
    code = error.code().name
    kind = next((kind for kind in REASONS.values() if kind.code == code), RuntreeError)
    typed = kind(info.reason or code, error.details() or code)
    if isinstance(typed, Unavailable):
        typed.retry_after = retry.retry_delay.ToMicroseconds() / 1e6
    return typed
