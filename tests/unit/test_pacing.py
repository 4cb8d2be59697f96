"""A stream over a real socket, which the test writes to: when its text is merged, and when it rests."""

import asyncio
import json
import socket
import struct

import httpx2
import pytest

from runtree_service.agents.model.pacing import LONGEST_REST, Pace, Paced

FORMS = {
    "chat": lambda text: {"id": "c", "choices": [{"index": 0, "delta": {"content": text}}], "usage": None},
    "responses": lambda text: {"type": "response.output_text.delta", "delta": text, "logprobs": []},
    "messages": lambda text: {"type": "content_block_delta", "delta": {"type": "text_delta", "text": text}},
}
CHAT = FORMS["chat"]


class Stream:
    """Both ends."""

    def __init__(self, response, reader, writer):
        self.response, self.reader, self.writer = response, reader, writer
        self._batches = response.aiter_bytes()

    def send(self, *events):
        texts = (f"data: {json.dumps(event)}\n\n" for event in events)
        self.writer.write("".join(f"{len(text):x}\r\n{text}\r\n" for text in texts).encode())

    async def batch(self):
        return [
            json.loads(event.removeprefix(b"data:"))
            for event in (await anext(self._batches)).splitlines()[::2]
        ]

    async def echo(self, *events):
        self.send(*events)
        return await self.batch()


class Slow(Pace):
    rest = 3600


@pytest.fixture
async def connect():
    accepted, writers = asyncio.Queue(), []

    async def accept(reader, writer):
        writers.append(writer)
        await reader.readuntil(b"\r\n\r\n")
        writer.write(
            b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
        )
        accepted.put_nowait((reader, writer))

    async def connect(pace, timeout=10):
        client = httpx2.AsyncClient(transport=Paced(pace, wire))
        url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        response = await client.send(client.build_request("GET", url, timeout=timeout), stream=True)
        return Stream(response, *await accepted.get())

    listener = await asyncio.start_server(accept, "127.0.0.1")
    async with httpx2.AsyncHTTPTransport(trust_env=False) as wire:
        yield connect
    for each in (listener, *writers):
        each.close()


def crowded():
    pace = Pace()
    pace.writing.update(range(1000))
    return pace


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
async def test_text_that_arrives_together_is_one_event_and_the_rest_keeps_its_place(connect, form):
    stream, other = await connect(Pace()), form("c") | {"usage": {"completion_tokens": 1}}
    await stream.echo(form("first"))
    sent = [form("a"), form(" "), form("b"), other, other, form("d"), form("e")]
    assert await stream.echo(*sent) == [form("a b"), other, other, form("de")]


def test_a_few_streams_rest_less_than_a_token_takes_and_many_no_longer_than_the_limit():
    few = Pace()
    few.writing.update(range(3))
    assert few.rest < 1 / 50
    assert crowded().rest == LONGEST_REST


async def test_nothing_up_to_the_first_token_waits_and_a_cancel_ends_a_rest(connect):
    stream = await connect(pace := Slow())
    for event in ({"type": "ping"}, CHAT(""), CHAT("\n"), CHAT("first")):
        assert await stream.echo(event) == [event]
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(stream.echo(CHAT("second")), 0.05)
    assert await stream.reader.read() == b""  # The provider sees it leave.
    assert not pace.writing
    assert asyncio.all_tasks() == {asyncio.current_task()}


async def test_what_comes_during_a_rest_is_merged_and_waits_for_nothing_more(connect):
    stream = await connect(crowded())
    await stream.echo(CHAT("a"))
    for text in "bcd":
        stream.send(CHAT(text))
        for _ in range(10):  # Or the socket would join them.
            await asyncio.sleep(0)
    assert await stream.batch() == [CHAT("bcd")]
    assert await stream.echo(CHAT("alone")) == [CHAT("alone")]


@pytest.mark.parametrize(
    ("end", "error"),
    [("close", httpx2.RemoteProtocolError), ("reset", httpx2.ReadError), ("silence", httpx2.ReadTimeout)],
)
async def test_a_stream_that_breaks_during_a_rest_gives_all_its_text_before_its_error(connect, end, error):
    stream = await connect(pace := crowded(), timeout=0.2)
    await stream.echo(CHAT("a"))
    for text in "bc":
        stream.send(CHAT(text))
        for _ in range(10):
            await asyncio.sleep(0)
    if end == "reset":
        linger = struct.pack("ii", 1, 0)
        stream.writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
    if end != "silence":
        stream.writer.close()
    assert await stream.batch() == [CHAT("bc")]
    with pytest.raises(error):
        await stream.batch()
    assert stream.response.is_closed
    assert len(pace.writing) == 1000
