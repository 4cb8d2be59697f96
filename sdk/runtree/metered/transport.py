"""The meter. Each request on the wire, a retry or a redirect too, is reserved, capped and settled."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any

import httpx2

from runtree.errors import RuntreeError
from runtree.metered import counting, replies
from runtree.metered.accounts import FREE, Account, current_account
from runtree.metered.bounds import Unbounded
from runtree.metered.prefixes import CACHING
from runtree.metered.requests import UNNAMED, ModelRequest, endpoint_of, is_free
from runtree.metered.stand_ins import stand_in
from runtree.metered.warming import Warming
from runtree.v1.action_pb2 import Grant, Reserve, Settle
from runtree.v1.run_pb2 import Usage

NEVER_SENT = (
    httpx2.ConnectError,
    httpx2.ConnectTimeout,
    httpx2.LocalProtocolError,
    httpx2.PoolTimeout,
    httpx2.ProxyError,
    httpx2.UnsupportedProtocol,
)
Wire = httpx2.AsyncBaseTransport


def install(client: httpx2.AsyncClient, below: Callable[[Wire], Wire] = lambda wire: wire) -> None:
    """Puts the meter into a client, under its auth and hooks and above its proxies and connections.

    httpx has no public way to do that. Requests that are sent with no `current_account` pass untouched.
    """
    if not isinstance(client._transport_for_url(client.base_url), Meter):
        choose = client._transport_for_url
        client._transport_for_url = lambda url: Meter(below(choose(url)))  # type: ignore[method-assign]


class _Exit(Wire):
    """The last place before a request leaves."""

    def __init__(self, wire: Wire) -> None:
        self._wire = wire

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        answer = stand_in.get()
        response = await answer(request.url.host, request) if answer else None
        return response or await self._wire.handle_async_request(request)


class Meter(Wire):
    """Stands before the transport that really sends."""

    def __init__(self, wire: Wire) -> None:
        self._wire: Wire = _Exit(wire)

    def account(self) -> Account | None:
        return current_account.get()

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        account = None
        try:
            if is_free(request) or (account := self.account()) is None or account.has_reserved:
                return await self._wire.handle_async_request(request)
            return await self._meter(request, account)
        except RuntreeError as error:
            if account:
                account.refusal = error
            return _refusal(error)

    async def _meter(self, request: httpx2.Request, account: Account) -> httpx2.Response:
        account.refusal, account.is_broken = None, False
        try:
            endpoint_of(request)  # First, so that an upload is not read into memory.
            await request.aread()
            asked = ModelRequest(request, account.counts, account.image_tokens)
        except Unbounded as why:
            unknown = Reserve(api=UNNAMED, model=UNNAMED, max_output_tokens=1, unbounded=str(why))
            grant = await account.reserve(unknown)
            account.settle(Settle(id=grant.id, usage=Usage(cost_incomplete=True)))
            return await self._wire.handle_async_request(request)
        if account.keeps_record:
            asked.put_on_record()
        warming = Warming(account.run_id, asked.prefixes.found)
        await warming.wait()
        try:
            response = await self._send(asked, account, warming)
        except BaseException:
            warming.end()
            raise
        if not response.is_success:
            warming.end()
        return response

    async def _send(self, asked: ModelRequest, account: Account, warming: Warming) -> httpx2.Response:
        while True:
            try:
                grant = await account.reserve(asked.reserve)
            except RuntreeError as error:
                if error.reason != "COUNT_FIRST":
                    raise
                response = await counting.count(asked, self._wire)
            else:
                response = await _Call(asked, account, grant, warming).send(self._wire)
            if response:
                return response


class _Call:
    """One request with its grant, until it is settled."""

    def __init__(self, asked: ModelRequest, account: Account, grant: Grant, warming: Warming) -> None:
        self._asked, self._account, self._grant, self._warming = asked, account, grant, warming
        self._tally = replies.Tally(asked)
        self._guards_cut = account.refuses_cut_replies and asked.is_lowered_by(grant)
        self._is_open = True
        self._has_left: bool | None = None  # A transport of the user's own may never tell.

    async def send(self, wire: Wire) -> httpx2.Response | None:
        """None means that the budget cut the reply short, and now has room for a whole one."""
        try:
            response = await self._ask(wire)
        except BaseException as error:
            is_unsent = self._has_left is False or isinstance(error, (RuntreeError, *NEVER_SENT))
            self._settle(FREE if is_unsent else Settle())
            raise
        if not response.is_success:
            self._settle(replies.of_status(response.status_code))
            return response
        kind = response.headers.get("content-type", "")
        body: httpx2.AsyncByteStream
        if "event-stream" in kind or (self._asked.streams and "json" not in kind):
            body = _Stream(self._events(response), response, self._settle, self._account.reads_ahead)
        elif await self._read_whole(response):
            body = httpx2.ByteStream(response.content)
        else:
            return None
        headers = response.headers.copy()
        for name in ("content-encoding", "content-length"):  # The body is passed on decoded.
            headers.pop(name, None)
        return httpx2.Response(
            response.status_code, headers=headers, stream=body, extensions=response.extensions
        )

    async def _ask(self, wire: Wire) -> httpx2.Response:
        """A refusal is free, so if the meter's own mark may be its cause, the request goes again without."""
        to_mark = self._warming.depart(self._grant, self._asked.streams)
        while True:
            self._has_left, request = None, self._traced(self._asked.under(self._grant, to_mark))
            response = await wire.handle_async_request(request)
            response.request = request
            if not (to_mark and response.status_code in CACHING["refused"]):
                return response
            self._warming.end()
            self._has_left, to_mark = False, ()
            await response.aclose()

    def _traced(self, request: httpx2.Request) -> httpx2.Request:
        """Whatever ends a request while it still connects, a cancel too, it has cost nothing."""
        theirs = request.extensions.get("trace")

        async def trace(event: str, info: dict[str, Any]) -> None:
            is_ours = "request" in info and info["request"].method != b"CONNECT"
            self._has_left = self._has_left or (is_ours and event.endswith("send_request_body.started"))
            if theirs:
                await theirs(event, info)

        extensions = {**request.extensions, "trace": trace}
        return httpx2.Request(
            "POST", request.url, headers=request.headers, stream=request.stream, extensions=extensions
        )

    async def _read_whole(self, response: httpx2.Response) -> bool:
        try:
            self._tally.whole(await response.aread())
            self._warming.begin()
        finally:
            self._settle()
            await response.aclose()
        if is_cut := self._guards_cut and self._is_cut():
            await self._account.make_room(self._asked.reserve, self._grant)
        return not is_cut

    async def _events(self, response: httpx2.Response) -> AsyncIterator[bytes]:
        tally, held = self._tally, list[bytes]()
        try:
            async for events in replies.whole_events(response.aiter_bytes()):
                tally.keep(events)
                if not held and tally.can_skip(events):
                    yield events
                    continue
                passed: list[bytes] = []
                for event in replies.each_event(events):
                    if tally.can_skip(event) or not (tally.event(event) and self._asked.adds_usage):
                        (held if self._guards_cut and tally.is_ending else passed).append(event)
                if tally.has_begun:
                    self._warming.begin()
                if tally.over:  # At once, as the step may end before the connection does.
                    self._settle()
                if passed:
                    yield b"".join(passed)
                if held and tally.over:
                    yield await self._unless_cut(held)
            tally.end()
        finally:
            self._account.is_broken = not tally.over
            self._settle()
        if held:
            yield await self._unless_cut(held)

    async def _unless_cut(self, ending: list[bytes]) -> bytes:
        """A stream that has been read in part cannot be replaced, so it breaks off."""
        if self._is_cut():
            await self._account.make_room(self._asked.reserve, self._grant)
            raise RuntreeError("REPLY_CUT", "the budget cut the reply short, and has room now: ask again")
        events = b"".join(ending)
        ending.clear()
        return events

    def _is_cut(self) -> bool:
        return self._tally.is_cut(self._asked.cap_under(self._grant))

    def _settle(self, known: Settle | None = None) -> None:
        """Only the first time counts."""
        if self._is_open:
            self._warming.end()
            self._is_open, settle = False, Settle(id=self._grant.id)
            settle.MergeFrom(self._tally.settle() if known is None else known)
            if settle.usage.input_tokens:
                self._asked.prompt.counted(settle.usage)
            self._account.is_cut = self._is_cut()
            self._account.settle(settle)


class _Stream(httpx2.AsyncByteStream):
    """It can read ahead of a caller, whose next request may wait for the room that this one holds."""

    def __init__(
        self, pieces: AsyncIterator[bytes], response: httpx2.Response, settle: Callable[[], None], ahead: bool
    ) -> None:
        self._response, self._settle = response, settle
        self._read: asyncio.Queue[bytes | Exception | None] = asyncio.Queue()
        self._reading = asyncio.create_task(self._read_ahead(pieces)) if ahead else None
        self._pieces = self._hand_on() if ahead else pieces

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._pieces  # OpenAI's SDK asks twice, to read on past the last event.

    async def aclose(self) -> None:
        self._settle()
        if self._reading and self._reading.cancel():
            self._read.put_nowait(httpx2.ReadError("the response was closed"))
            await asyncio.wait([self._reading])
        await self._response.aclose()

    async def _read_ahead(self, pieces: AsyncIterator[bytes]) -> None:
        end: Exception | None = httpx2.ReadError("the run has ended")
        try:
            async for piece in pieces:
                self._read.put_nowait(piece)
            end = None
        except Exception as error:
            end = error
        finally:
            self._read.put_nowait(end)

    async def _hand_on(self) -> AsyncIterator[bytes]:
        while (piece := await self._read.get()) is not None:
            if isinstance(piece, Exception):
                raise piece
            yield piece


def _refusal(error: RuntreeError) -> httpx2.Response:
    """As a provider would refuse. An SDK may take an exception for a connection error, and retry it."""
    body = {"type": "invalid_request_error", "code": error.reason, "message": f"{error.reason}: {error}"}
    return httpx2.Response(400, headers={"x-should-retry": "false"}, json={"type": "error", "error": body})
