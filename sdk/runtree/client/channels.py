"""gRPC's channels to one or more replicas."""

from collections.abc import Collection, Sequence
from types import ModuleType
from typing import Any

import grpc

from runtree.runs import MAX_RESPONSE_BYTES

OPTIONS = [
    # Pings find a replica that froze or vanished under a quiet stream.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_receive_message_length", MAX_RESPONSE_BYTES),
]
# Load balancers allow 100 or 128 calls on a connection, and gRPC queues the rest until one of those ends.
MAX_STREAMS = 96
# A connection stays on one of a server's processes. So a client opens another once each has this many calls
# and streams in flight, and up to so many.
BUSY, MAX_SPREAD = 2, 16


def open_channel(flavour: ModuleType, address: str, tls: bool | bytes) -> Any:
    """`flavour` is `grpc` or `grpc.aio`."""
    if not tls:
        return flavour.insecure_channel(address, OPTIONS)
    return flavour.secure_channel(
        address, grpc.ssl_channel_credentials(None if tls is True else tls), OPTIONS
    )


class Channel:
    def __init__(self, address: str, tls: bool | bytes) -> None:
        self.grpc = open_channel(grpc.aio, address, tls)
        self.calls = self.streams = 0  # Those in flight.
        self._stubs: dict[type, Any] = {}

    @property
    def load(self) -> int:
        return self.calls + self.streams

    def method(self, stub: type, name: str) -> Any:
        if stub not in self._stubs:
            self._stubs[stub] = stub(self.grpc)
        return getattr(self._stubs[stub], name)


class Channels:
    """One event loop's channels, by replica. gRPC ties each to the loop that made it."""

    def __init__(self, addresses: Sequence[str], tls: bool | bytes, spread: int) -> None:
        self._addresses, self._tls, self._spread = addresses, tls, spread
        self._channels = [[Channel(address, tls)] for address in addresses]
        self._closed = False

    def for_call(self, replica: int, failed: Collection[Channel]) -> Channel:
        return self._choose(replica, self._channels[replica][: self._spread], failed)

    def for_stream(self, replica: int, failed: Collection[Channel]) -> Channel:
        with_room = self.with_room(replica)
        return self._choose(replica, with_room, failed) if with_room else self._add(replica)

    def with_room(self, replica: int) -> list[Channel]:
        return [channel for channel in self._channels[replica] if channel.streams < MAX_STREAMS]

    def _choose(self, replica: int, among: list[Channel], failed: Collection[Channel]) -> Channel:
        """The first that is not busy, or else the least busy. A retry prefers one that has not failed it."""
        best = min(among, key=lambda channel: (channel in failed, max(channel.load, BUSY - 1)))
        may_add = not failed and len(self._channels[replica]) < self._spread
        return self._add(replica) if may_add and best.load >= BUSY else best

    def _add(self, replica: int) -> Channel:
        channels = self._channels[replica]
        if not self._closed:
            channels.append(Channel(self._addresses[replica], self._tls))
        return channels[-1]

    async def close(self) -> None:
        self._closed = True
        for channels in self._channels:
            for channel in channels:
                await channel.grpc.close()
