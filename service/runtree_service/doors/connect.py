"""Connect in front of the gate: every RPC but the worker's, for curl and browsers."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from connectrpc.code import Code
from connectrpc.errors import ConnectError, ErrorDetail
from connectrpc.method import IdempotencyLevel, MethodInfo, StreamType
from connectrpc.request import RequestContext
from connectrpc.server import ConnectASGIApplication, Endpoint
from google.protobuf import any_pb2
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import Message
from google.rpc import error_details_pb2
from protobuf import wkt
from starlette import types
from starlette.datastructures import Headers
from starlette.responses import JSONResponse

from runtree.client.connection import HEARTBEAT, OPENED
from runtree.errors import RuntreeError
from runtree.runs import MAX_REQUEST_BYTES
from runtree_service.api.gate import UPLOAD, WORKER_SERVICE, Gate, Method
from runtree_service.domain.commands.access import Caller
from runtree_service.doors.heartbeats import Heartbeats
from runtree_service.doors.http.gateway import HTTP_STATUSES
from runtree_service.doors.http.parsing import Parser
from runtree_service.doors.protojson import to_protobuf_json
from runtree_service.doors.statuses import to_headers, to_status
from runtree_service.settings import Settings

UNARY_TYPES = ("application/json", "application/proto")
STREAM_TYPES = ("application/connect+json", "application/connect+proto")
GRPC_WEB_TYPES = ("application/grpc-web", "application/grpc-web+proto", "application/grpc-web+json")


def open_door(gate: Gate, settings: Settings) -> nullcontext[types.ASGIApp]:
    return nullcontext(_Door(gate, settings.heartbeat_seconds))


def refuse(scope: types.Scope, error: RuntreeError) -> types.ASGIApp:
    return _plain_error(HTTP_STATUSES[error.code], error.code.lower(), str(error))


@dataclass
class _Call:
    """What the library has no place for, from a request's arrival to its handler."""

    method: Method
    is_json: bool
    caller: Caller | None = None
    opening: bool = False  # The next message is there only to make the library send the headers.
    is_streaming: bool = False  # It has sent the headers, and not yet the end.


_call: ContextVar[_Call] = ContextVar("call")


class _Door:
    def __init__(self, gate: Gate, heartbeat: float) -> None:
        self._gate, self._parser, self._heartbeat = gate, Parser(), heartbeat
        self._methods = {
            f"/{method.service}/{method.name}": method
            for method in gate.methods.values()
            if method.service != WORKER_SERVICE and method.name != UPLOAD
        }
        self._app: Any = _Application(
            service=None,
            endpoints=lambda _: {path: self._endpoint(method) for path, method in self._methods.items()},
            interceptors=[self],
            read_max_bytes=MAX_REQUEST_BYTES,
            codecs=[
                _Codec("json", lambda m: to_protobuf_json(m).encode()),
                _Codec("proto", lambda m: m.SerializeToString()),
            ],
        )

    async def __call__(self, scope: types.Scope, receive: types.Receive, send: types.Send) -> None:
        method = self._methods.get(scope["path"])
        given = Headers(scope=scope)
        kind = given.get("content-type", "").partition(";")[0].strip().lower()
        # The library answers these three with no word of why.
        if method is None:
            why = f"there is no RPC {scope['path'][:200]!r} on this port"
            why += ": POST the file to /v1/files" if scope["path"].endswith(f"/{UPLOAD}") else ""
            await _plain_error(404, "unimplemented", why)(scope, receive, send)
            return
        if scope["method"] != "POST":
            refusal = _plain_error(405, "invalid_argument", f"{method.name} takes only POST", Allow="POST")
            await refusal(scope, receive, send)
            return
        kinds = STREAM_TYPES if method.streams else UNARY_TYPES
        if kind not in kinds + GRPC_WEB_TYPES:
            why = f"{method.name} takes the Content-Type {' or '.join(kinds)}"
            await _plain_error(415, "invalid_argument", why)(scope, receive, send)
            return

        async def send_on(message: types.Message) -> None:
            if call.opening and message["type"] == "http.response.body":
                call.opening = False
            else:
                async with turn:
                    await send(message)
            call.is_streaming = message.get("more_body", False)

        async def beat() -> None:
            if call.is_streaming:
                empty = b"{}" if call.is_json else b""
                envelope = len(empty).to_bytes(5) + empty  # No flags, the length and the message.
                await send({"type": "http.response.body", "body": envelope, "more_body": True})

        _call.set(call := _Call(method, kind.endswith("json")))
        headers = [(name, value.decode("latin-1").encode()) for name, value in scope["headers"]]  # As UTF-8.
        wants_beats = method.streams and HEARTBEAT in given.items()
        async with Heartbeats(self._heartbeat if wants_beats else None, beat) as turn:
            await self._app({**scope, "headers": headers}, receive, send_on)

    async def on_start(self, ctx: RequestContext[Any, Any]) -> None:
        """Comes before the body is read."""
        call = _call.get()
        with _translating(ctx):
            call.caller = await self._gate.admit(call.method, ctx.request_headers)

    async def on_end(self, token: None, ctx: RequestContext[Any, Any], error: Exception | None, /) -> None:
        pass

    def _endpoint(self, method: Method) -> Any:
        info = MethodInfo(
            name=method.name,
            service_name=method.service,
            input=bytes,
            output=Message,
            idempotency_level=IdempotencyLevel.UNKNOWN,
            stream_type=StreamType.SERVER_STREAM if method.streams else StreamType.UNARY,
        )
        return (
            Endpoint.server_stream(info, self._stream)
            if method.streams
            else Endpoint.unary(info, self._unary)
        )

    async def _unary(self, body: bytes, ctx: RequestContext[Any, Any]) -> Message:
        with _translating(ctx):
            return await self._gate.call(*await self._arguments(body))

    async def _stream(self, body: bytes, ctx: RequestContext[Any, Any]) -> AsyncIterator[Message]:
        ctx.response_headers.add("x-accel-buffering", "no")  # Or nginx holds messages back.
        with _translating(ctx):
            async with aclosing(self._gate.stream(*await self._arguments(body))) as responses:
                async for response in responses:
                    if response is None:
                        ctx.response_headers.add(*OPENED)
                        _call.get().opening = True
                    yield Empty() if response is None else response

    async def _arguments(self, body: bytes) -> tuple[Method, Message, Caller]:
        call = _call.get()
        assert call.caller
        request = await self._parser.json(call.method, body) if call.is_json else call.method.parse(body)
        return call.method, request, call.caller


class _Application(ConnectASGIApplication[None]):
    path = "/"


class _Codec:
    """Leaves a request as bytes, since a large one must not be parsed on the event loop."""

    def __init__(self, name: str, encode: Callable[[Message], bytes]) -> None:
        self._name, self._encode = name, encode

    def name(self) -> str:
        return self._name

    def encode(self, message: Message) -> bytes:
        return self._encode(message)

    def decode(self, data: bytes | bytearray, message_class: type[Any]) -> Any:
        return bytes(data)


class _Detail(ErrorDetail):
    """Also gives its fields as JSON, so that a user of curl can read the reason."""

    def __init__(self, packed: any_pb2.Any) -> None:
        super().__init__(wkt.Any(type_url=packed.type_url, value=packed.value))
        self._json = to_protobuf_json(
            getattr(error_details_pb2, packed.TypeName().split(".")[-1]).FromString(packed.value)
        )

    def value(self, *_: Any) -> Any:
        return wkt.Struct.from_json(self._json)


@contextmanager
def _translating(ctx: RequestContext[Any, Any]) -> Iterator[None]:
    try:
        yield
    except RuntreeError as error:
        status = to_status(error)
        for name, value in to_headers(error).items():
            ctx.response_headers.add(name, value)
        raise ConnectError(Code[error.code], status.message, map(_Detail, status.details)) from None


def _plain_error(status: int, code: str, message: str, **headers: str) -> types.ASGIApp:
    return JSONResponse({"code": code, "message": message}, status, headers)
