"""gRPC in front of the gate, with health and reflection."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, suppress
from functools import partial
from typing import Any, NoReturn

import grpc
from google.protobuf import descriptor_pool, text_format
from google.protobuf.descriptor import FileDescriptor
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.rpc import error_details_pb2
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2

from runtree.client.connection import HEARTBEAT, OPENED
from runtree.errors import RuntreeError, SetupError, refusal
from runtree.runs import MAX_ACTION_BYTES, MAX_REQUEST_BYTES
from runtree.values.files import MAX_BYTES as MAX_FILE_BYTES
from runtree_service import files
from runtree_service.api.auth import MAX_HEADER_BYTES
from runtree_service.api.gate import UPLOAD, Gate, Method
from runtree_service.api.sizes import MAX_MESSAGE_BYTES
from runtree_service.api.streams import Connection, connection
from runtree_service.doors.heartbeats import Heartbeats
from runtree_service.doors.statuses import to_status
from runtree_service.settings import Settings

Context = grpc.aio.ServicerContext[Any, Any]

OPTIONS = [
    # Quiet streams stay open: clients may ping, and the server's own pings find those that vanished.
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.max_connection_idle_ms", 75_000),  # It holds a file. A load balancer's usual 60 s come first.
    # gRPC cancels calls at random once 1,000 wait to be picked up, as after a restart.
    ("grpc.server.max_pending_requests", 20_000),
    ("grpc.server.max_pending_requests_hard_limit", 30_000),
    ("grpc.server_max_unrequested_time_in_server", 3600),  # And those that have waited for 30 s.
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    ("grpc.max_metadata_size", MAX_HEADER_BYTES),
    ("grpc.absolute_max_metadata_size", MAX_HEADER_BYTES),  # Between the two, it refuses calls at random.
]
# There is no such method. Health would not do: a method that is registered by name has its own queue.
PROBE = "/runtree.Probe/Probe"
REFLECTION_V1 = "grpc.reflection.v1.ServerReflection"


class GrpcServer:
    def __init__(self, gate: Gate, settings: Settings, tls: tuple[bytes, bytes] | None, shared: bool) -> None:
        address, heartbeat = settings.listen, settings.heartbeat_seconds
        own = [
            ("grpc.so_reuseport", int(shared)),  # By default, a second server would silently share the port.
            ("grpc.max_allowed_incoming_connections", files.most_connections()),
        ]
        self._server = grpc.aio.server(options=[*OPTIONS, *own])
        self._health: Any = health.aio.HealthServicer()
        self._services = sorted({method.service for method in gate.methods.values()})
        for service in self._services:
            handlers = {
                m.name: _handler(gate, m, heartbeat) for m in gate.methods.values() if m.service == service
            }
            self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, handlers)])
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        names = [*self._services, health.SERVICE_NAME, reflection.SERVICE_NAME]
        self._server.add_generic_rpc_handlers(_reflection(names))
        try:
            port = (
                self._server.add_secure_port(address, grpc.ssl_server_credentials([tls]))
                if tls
                else self._server.add_insecure_port(address)
            )
        except RuntimeError:
            raise SetupError(
                f"cannot listen on {address}: is it in use, or not an address of this machine?"
            ) from None
        self.address = f"{address.rpartition(':')[0]}:{port}"
        # A port of its own needs no certificate, and leads to this process alone.
        own_port = self._server.add_insecure_port("127.0.0.1:0")
        self._to_itself = grpc.aio.insecure_channel(f"127.0.0.1:{own_port}", [("grpc.enable_http_proxy", 0)])

    async def start(self) -> None:
        await self._server.start()

    async def stop(self) -> None:
        await self._health.enter_graceful_shutdown()
        await self._server.stop(grace=0.2)
        await self._to_itself.close()

    async def probe(self) -> None:
        """Returns once the calls that came before it have been picked up."""
        with suppress(grpc.RpcError, grpc.aio.UsageError):
            probe: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = self._to_itself.unary_unary(PROBE)
            await probe(b"")

    async def report_health(self, healthy: Callable[[], bool]) -> None:
        while True:
            now, statuses = healthy(), health_pb2.HealthCheckResponse
            for service in ("", *self._services):
                await self._health.set(service, statuses.SERVING if now else statuses.NOT_SERVING)
            while healthy() == now:
                await asyncio.sleep(0.25)


def _reflection(services: list[str]) -> list[grpc.GenericRpcHandler]:
    """The library has only v1alpha, from which v1 differs in nothing but its name."""
    pool = _with_json_names(services)
    file = pool.FindFileByName(reflection_pb2.DESCRIPTOR.name).serialized_pb
    text = text_format.MessageToString(FileDescriptorProto.FromString(file))
    pool.Add(text_format.Parse(text.replace("v1alpha", "v1"), FileDescriptorProto()))
    servicer: Any = reflection.aio.ReflectionServicer([*services, REFLECTION_V1], pool)
    handler: grpc.RpcMethodHandler[Any, Any] = grpc.stream_stream_rpc_method_handler(
        servicer.ServerReflectionInfo,
        reflection_pb2.ServerReflectionRequest.FromString,
        reflection_pb2.ServerReflectionResponse.SerializeToString,
    )
    return [
        grpc.method_handlers_generic_handler(name, {"ServerReflectionInfo": handler})
        for name in (REFLECTION_V1, reflection.SERVICE_NAME)
    ]


def _with_json_names(services: list[str]) -> descriptor_pool.DescriptorPool:
    """Python's generated descriptors leave these out, and grpcurl then strays from protobuf's JSON."""
    pool, added = descriptor_pool.DescriptorPool(), set()

    def add(file: FileDescriptor) -> None:
        if file.name not in added:
            added.add(file.name)
            for dependency in file.dependencies:
                add(dependency)
            proto = FileDescriptorProto.FromString(file.serialized_pb)
            messages = list(proto.message_type)
            for message in messages:
                messages += message.nested_type
                for field in message.field:
                    field.json_name = re.sub("_(.)", lambda match: match[1].upper(), field.name)
            pool.Add(proto)

    for service in services:
        add(descriptor_pool.Default().FindServiceByName(service).file)
    add(error_details_pb2.DESCRIPTOR)  # So that an error's details can be read too.
    return pool


def _handler(gate: Gate, method: Method, heartbeat: float) -> "grpc.RpcMethodHandler[Any, Any]":
    if method.streams:
        return grpc.unary_stream_rpc_method_handler(partial(_stream, gate, method, heartbeat))
    if method.name == UPLOAD:
        return grpc.stream_unary_rpc_method_handler(partial(_upload, gate, method))
    if method.in_parts:
        return grpc.stream_unary_rpc_method_handler(partial(_in_parts, gate, method))
    return grpc.unary_unary_rpc_method_handler(partial(_unary, gate, method))


async def _unary(gate: Gate, method: Method, data: bytes, context: Context) -> bytes:
    try:
        caller = await gate.admit(method, _headers(context))
        return (await gate.call(method, method.parse(data), caller)).SerializeToString()
    except RuntreeError as error:
        await _abort(context, error)


async def _in_parts(gate: Gate, method: Method, parts: AsyncIterator[bytes], context: Context) -> bytes:
    try:
        caller, data = await gate.admit(method, _headers(context)), bytearray()
        async for part in parts:
            data += part  # Protobuf merges messages that follow each other.
            if len(data) > MAX_ACTION_BYTES + MAX_MESSAGE_BYTES:
                raise refusal("TOO_LARGE", f"the request is over the limit of {MAX_ACTION_BYTES:,} bytes")
        return (await gate.call(method, method.parse(bytes(data)), caller)).SerializeToString()
    except RuntreeError as error:
        await _abort(context, error)


async def _upload(gate: Gate, method: Method, parts: AsyncIterator[bytes], context: Context) -> bytes:
    connection.set(Connection("gRPC", context.peer()))
    left = 0
    try:
        caller, left = await gate.admit(method, _headers(context)), MAX_FILE_BYTES
        return (await gate.upload((method.parse(part) async for part in parts), caller)).SerializeToString()
    except RuntreeError as error:
        # A client that is still writing may see only that its write failed, and not why.
        while left > 0 and error.reason != "TOO_LARGE" and (part := await anext(parts, None)):
            left -= len(part)
        await _abort(context, error)


async def _stream(gate: Gate, method: Method, heartbeat: float, data: bytes, context: Context) -> None:
    connection.set(Connection("gRPC", context.peer()))
    headers, has_begun = _headers(context), False

    async def beat() -> None:
        nonlocal has_begun
        has_begun = True
        await context.write(b"")

    try:
        caller = await gate.admit(method, headers)
        async with (
            aclosing(gate.stream(method, method.parse(data), caller)) as responses,
            Heartbeats(heartbeat if HEARTBEAT in headers.items() else None, beat) as turn,
        ):
            async for response in responses:
                async with turn:
                    if response is not None:
                        await context.write(response.SerializeToString())
                    elif not has_begun:
                        await context.send_initial_metadata([OPENED])
    except RuntreeError as error:
        await _abort(context, error)


def _headers(context: Context) -> dict[str, str]:
    return {key: str(value) for key, value in context.invocation_metadata() or ()}


async def _abort(context: Context, error: RuntreeError) -> NoReturn:
    status = to_status(error)
    details = ("grpc-status-details-bin", status.SerializeToString())
    await context.abort(grpc.StatusCode[error.code], status.message, (details,))
