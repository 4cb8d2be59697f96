"""The meter, on the recorded exchanges that TypeScript's meter passes too."""

import asyncio
import json
import uuid
from contextlib import suppress
from pathlib import Path

import httpx2
import pytest

from runtree import RuntreeError
from runtree.metered import transport
from runtree.metered.accounts import charging
from runtree.v1.action_pb2 import Doubt
from runtree.v1.run_pb2 import Usage
from tests.support.metering import Books

RECORDED = (Path(__file__).parents[1] / "support/exchanges.json").read_text()
EXCHANGES = json.loads(RECORDED.replace('"LONG"', json.dumps("a" * 9000)))["exchanges"]
FAILURES = {"connect": httpx2.ConnectError, "read": httpx2.ReadError}
CHAT = "http://127.0.0.1:1/v1/chat/completions"


def metered(answer):
    client = httpx2.AsyncClient(transport=httpx2.MockTransport(answer))
    transport.install(client)
    return client


def framed(events, line_end):
    datas = (each if isinstance(each, str) else json.dumps(each) for each in events)
    return [f"data: {data}{line_end * 2}".encode() for data in datas]


async def play(exchange, line_end="\n", size=10_000, run_id=""):
    """The books, the bodies before and after the meter, and what the caller read."""
    request, reply, sent, read = exchange["request"], exchange.get("reply", {}), [], bytearray()

    async def chunks():
        stream = b"".join(framed(reply["events"], line_end))
        for start in range(0, len(stream), size):
            yield stream[start : start + size]
        if reply.get("breaks"):
            raise httpx2.ReadError("it broke")

    def answer(arrived):
        assert int(arrived.headers["content-length"]) == len(arrived.content)
        if count and arrived.url != url:
            books.counted.append({"path": arrived.url.raw_path.decode(), "body": json.loads(arrived.content)})
            return httpx2.Response(count.get("status", 200), text=count["text"])
        sent.append(arrived.content)
        if failure := exchange.get("failure"):
            raise FAILURES[failure](failure)
        if "events" in reply:
            return httpx2.Response(200, headers={"content-type": "text/event-stream"}, content=chunks())
        return httpx2.Response(reply.get("status", 200), json=reply.get("json", {}))

    content = (request.get("content") or json.dumps(request["body"], indent=1)).encode()
    url, count = f"http://127.0.0.1:1{request['path']}", exchange.get("count")
    books = Books(trusts_counts=bool(count), **exchange.get("grant", {}))
    books.run_id = run_id
    with charging(books), suppress(httpx2.TransportError, RuntreeError):
        async with metered(answer).stream(
            "POST", url, content=content, headers=request.get("headers")
        ) as got:
            async for piece in got.aiter_bytes():
                read += piece
    return books, content, *(sent or [b""]), bytes(read)


def check_reserve(books, expected):
    if expected is None:
        assert books.reserves == []
        return
    [reserve] = books.reserves
    for doubt in reserve.doubts:
        assert doubt.why
        doubt.ClearField("why")
    expected = dict(expected)
    assert (why := expected.pop("unbounded", "")) in reserve.unbounded and bool(why) == bool(
        reserve.unbounded
    )
    if "doubts" in expected:
        assert list(reserve.doubts) == [Doubt(**each) for each in expected.pop("doubts")]
    assert {name: getattr(reserve, name) for name in expected} == expected


@pytest.mark.parametrize("exchange", EXCHANGES, ids=lambda exchange: exchange["name"])
async def test_a_recorded_exchange_is_reserved_rewritten_and_charged_as_recorded(exchange):
    for each in in_its_tree(exchange):
        played = await play(each, run_id=each.get("run", ""))
    check(exchange, *played)


def in_its_tree(exchange):
    """What has to be played for it, which ends with itself."""
    if not exchange.get("shared"):
        return [exchange]
    tree, text = uuid.uuid4().hex, json.dumps(exchange)
    return [json.loads(text.replace("RUN", own)) | {"run": f"{tree}.{own}"} for own in ("1", "2", "RUN")]


def check(exchange, books, content, sent, read):
    check_reserve(books, exchange.get("reserve", {}))
    if count := exchange.get("count"):
        body = {name: exchange["request"]["body"][name] for name in count["fields"]}
        assert books.counted == [{"path": count["path"], "body": body}]
        assert books.reserves or (sent, read) == (b"", count["text"].encode())
    if changes := exchange.get("sent"):
        body = json.loads(content) | changes
        assert json.loads(sent) == {k: v for k, v in body.items() if changes.get(k, 0) is not None}
    elif changes is not None:
        assert sent == content
    if expected := dict(exchange.get("settle", {})):
        [settle], usage = books.settles, expected.pop("usage")
        assert (settle.usage if settle.HasField("usage") else None) == (
            usage if usage is None else Usage(**usage)
        )
        assert {name: getattr(settle, name) for name in expected} == expected
    assert books.was_asked_for_more == exchange.get("cut", False)
    if "passed" in exchange:
        events = framed(exchange["reply"]["events"], "\n")
        assert read == b"".join(events[at] for at in exchange["passed"])


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
async def test_a_stream_is_read_alike_wherever_its_chunks_are_cut(line_end):
    for exchange in (each for each in EXCHANGES if "events" in each.get("reply", {})):
        whole, *_, read = await play(exchange)
        for size in (1, 7):
            books, *_, in_pieces = await play(exchange, line_end, size)
            assert (books.settles, in_pieces.split()) == (whole.settles, read.split()), exchange["name"]


async def test_what_the_provider_has_counted_is_reserved_at_that_count_while_nothing_before_it_changes():
    report = {"prompt_tokens": 10_000, "completion_tokens": 1, "total_tokens": 10_501}
    client, books = metered(lambda _: httpx2.Response(200, json={"usage": report})), Books()

    async def bound(*parts, **more):
        messages = [{"role": "user", "content": [part]} for part in parts]
        with charging(books):
            await client.post(CHAT, json={"model": "m", "messages": messages} | more)
        return books.reserves[-1].input_tokens

    first, second = ({"type": "text", "text": text} for text in ("a" * 40_000, "b" * 1000))
    await bound(first | {"cache_control": {"type": "ephemeral"}}, max_tokens=5)
    assert 11_500 < await bound(first, second, max_tokens=9) < 11_800  # With its reasoning.
    assert await bound(second, first) > 41_000
    assert await bound(first, second, system="x") > 41_000
    assert await bound(first, second, model="other") > 41_000


async def test_a_client_with_the_meter_is_left_alone_while_nobody_is_charged():
    client = metered(lambda request: httpx2.Response(200, content=request.content))
    transport.install(client)
    assert (await client.post(CHAT, content=b'{"stream": true}')).content == b'{"stream": true}'
    with charging(books := Books()):
        await client.post(CHAT, json={})
    assert len(books.reserves) == 1


@pytest.mark.parametrize(("scheme", "is_free"), [("https", True), ("http", False)])
async def test_a_cancelled_request_is_free_only_if_it_was_still_connecting(scheme, is_free):
    accepted = asyncio.Queue()
    async with await asyncio.start_server(lambda *ends: accepted.put_nowait(ends), "127.0.0.1") as mute:
        async with httpx2.AsyncClient(trust_env=False, verify=False) as client:
            transport.install(client)
            url = f"{scheme}://127.0.0.1:{mute.sockets[0].getsockname()[1]}/responses"
            with charging(books := Books()):
                asking = asyncio.create_task(client.post(url, json={}))
            reader, writer = await accepted.get()
            await (reader.read(1) if is_free else reader.readuntil(b"{}"))
            asking.cancel()
            await asyncio.wait([asking])
        writer.close()
    assert [settle.HasField("usage") for settle in books.settles] == [is_free]
