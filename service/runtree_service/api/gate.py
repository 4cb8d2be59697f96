"""What every call passes through, whichever door brought it."""

import logging
import re
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import aclosing, contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from runtree.errors import RuntreeError, refusal
from runtree.runs import MAX_RESPONSE_BYTES, ROOM_HEADER
from runtree_service.api.large_values import put_back, taken_in
from runtree_service.api.pressure import Pressure
from runtree_service.api.sizes import add_views
from runtree_service.api.streams import Streams
from runtree_service.domain.commands.access import Caller
from runtree_service.domain.tree import large
from runtree_service.engine.values import Values
from runtree_service.errors import internal
from runtree_service.lanes import lane, workers_of

log = logging.getLogger("runtree.api")

MAX_TRACEPARENT_CHARS = 128
STARTS = frozenset({"StartRun", "CreateRun", "ForkRun"})
UPLOAD = "UploadFile"  # Its handler takes the stream of its requests, and a door calls `upload`.
WORKER_SERVICE = "runtree.v1.WorkerService"

Authenticate = Callable[[str], Awaitable[Caller]]
Handler = TypeVar("Handler", bound=Callable[..., Any])


def needs(*scopes: str) -> Callable[[Handler], Handler]:
    """A handler's caller must have one of these. No server starts with a handler that does not say."""

    def declare(handler: Handler) -> Handler:
        vars(handler)["scopes"] = scopes
        return handler

    return declare


@dataclass(frozen=True)
class Method:
    """One RPC. Its handler takes the request and the caller."""

    service: str
    name: str
    request: type[Message]
    streams: bool
    in_parts: bool  # Its request comes as a stream of messages, which merge into one.
    scopes: tuple[str, ...]
    handle: Callable[[Any, Caller], Any]

    def parse(self, data: bytes) -> Message:
        try:
            return self.request.FromString(data)
        except DecodeError:
            raise refusal(
                "INVALID_FIELD", "the request is not valid protobuf, or is nested too deeply"
            ) from None


class Gate:
    """A door calls `admit` before it reads a request's body, and then `call` or `stream`."""

    def __init__(
        self,
        apis: Mapping[ServiceDescriptor, Sequence[object]],
        authenticate: Authenticate,
        require_available: Callable[[], None],
        streams: Counter[str],
        max_tenant_streams: int,
        pressure: Pressure,
        tenant_share: float,
        check_files: Callable[[Message, Caller], Awaitable[None]],
        values: Values,
    ) -> None:
        self.pressure = pressure
        self.methods = {
            rpc.name: _method(rpc, parts) for service, parts in apis.items() for rpc in service.methods
        }
        self._values = values
        self._authenticate = authenticate
        self._check_files = check_files
        self._require_available = require_available
        self._streams = Streams(streams, max_tenant_streams, tenant_share)

    async def admit(self, method: Method, headers: Mapping[str, str]) -> Caller:
        with _hiding_bugs(method):
            caller = await self._authenticate(headers.get("authorization", ""))
        self.require_open_to(method, caller)
        lane.set(workers_of(caller.tenant) if method.service == WORKER_SERVICE else caller.tenant)
        if room := headers.get(ROOM_HEADER):
            caller = _with_room(caller, room)
        if traceparent := headers.get("traceparent"):
            return replace(caller, traceparent=traceparent[:MAX_TRACEPARENT_CHARS])
        return caller

    def require_open_to(self, method: Method, caller: Caller) -> None:
        """In place of `admit`, for a door that knows its caller."""
        caller.require(*method.scopes)
        self._require_available()

    async def call(self, method: Method, request: Message, caller: Caller) -> Message:
        if method.name in STARTS:
            await self.pressure.admit(caller.tenant, _key(request, caller))
        with _hiding_bugs(method):
            response: Message = await method.handle(await self._taken(method, request, caller), caller)
            return await self._shown(method, request, response, caller)

    async def stream(
        self, method: Method, request: Message, caller: Caller
    ) -> AsyncGenerator[Message | None]:
        """A handler yields None once the call is accepted, if it may then stay silent."""
        if method.name in STARTS and not getattr(request, "after_sequence", 0):  # That one only rejoins.
            await self.pressure.admit(caller.tenant, _key(request, caller))
        with (
            self._streams.open(caller.tenant, caller.user, method.service == WORKER_SERVICE),
            _hiding_bugs(method),
        ):
            async with aclosing(
                method.handle(await self._taken(method, request, caller), caller)
            ) as responses:
                async for response in responses:
                    yield None if response is None else await self._shown(method, request, response, caller)

    async def _shown(self, method: Method, request: Message, response: Message, caller: Caller) -> Message:
        if method.service != WORKER_SERVICE:  # Workers read payloads.
            if slots := large.left_out(response):
                await put_back(self._values, slots, request, response, caller)
            add_views(response)
        return response

    async def upload(self, requests: AsyncIterator[Any], caller: Caller) -> Message:
        with (
            self._streams.open(caller.tenant, caller.user, is_workers=False),
            _hiding_bugs(method := self.methods[UPLOAD]),
        ):
            response: Message = await method.handle(requests, caller)
            return response

    async def _taken(self, method: Method, request: Message, caller: Caller) -> Message:
        taken_in(request)
        if method.service != WORKER_SERVICE:  # A worker's files are those of each run's user.
            await self._check_files(request, caller)
        return request


def _with_room(caller: Caller, header: str) -> Caller:
    if not re.fullmatch("[0-9]{1,12}", header):
        raise refusal("INVALID_FIELD", "must be a number of bytes", ROOM_HEADER)
    return replace(caller, max_message_bytes=min(int(header), MAX_RESPONSE_BYTES))


def _key(start: Any, caller: Caller) -> tuple[str, str, str] | None:
    return (caller.tenant, caller.user, key) if (key := start.idempotency_key) else None


def _method(rpc: MethodDescriptor, parts: Sequence[object]) -> Method:
    name = re.sub("(?<!^)(?=[A-Z])", "_", rpc.name).lower()
    [handler] = [getattr(part, name) for part in parts if hasattr(part, name)]
    request = GetMessageClass(rpc.input_type)
    service, streams = rpc.containing_service.full_name, rpc.server_streaming
    return Method(service, rpc.name, request, streams, rpc.client_streaming, handler.scopes, handler)


@contextmanager
def _hiding_bugs(method: Method) -> Iterator[None]:
    try:
        yield
    except RuntreeError:
        raise
    except Exception:
        log.exception("%s failed", method.name)
        raise internal() from None
