"""For any stream, cut into any pieces, the SDKs and pydantic-ai make the same of it merged as unmerged."""

import asyncio
import gzip
import json
from functools import cache
from itertools import pairwise

import anthropic
import httpx2
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic_ai.direct import model_request_stream
from pydantic_ai.messages import ModelRequest, PartDeltaEvent, PartStartEvent, TextPart, TextPartDelta

from runtree_service.agents.model import anthropic_api, openai_api
from runtree_service.agents.model.pacing import Pace, Paced
from runtree_service.settings.tables import ProviderTable
from tests.fuzz.inputs import damaged, fuzz, mostly, spoiled
from tests.support import wires
from tests.support.provider import Reply, Request

TEXTS = st.sampled_from(
    [
        *"aab é😀\n",
        "",
        "\n\n",
        " b",
        "\ud83d",
        "\ude00",
        '"\\',
        "\n\ndata: ",
        "<think>",
        "</think>",
        "</",
        "think>",
    ]
)


def chunk(delta, finish=None, **more):
    choice = {"index": 0, "delta": delta, "finish_reason": finish, "logprobs": more.pop("logprobs", None)}
    about = {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "fake"}
    return about | {"choices": [choice]} | more


def chat(text):
    call = {"index": 0, "id": "call", "type": "function", "function": {"name": "f", "arguments": "1"}}
    usage = {"prompt_tokens": 0, "completion_tokens": 1, "total_tokens": 1}
    logprobs = {"content": [{"token": "a", "logprob": -1, "top_logprobs": [], "bytes": None}]}
    others = [
        *(chunk({"content": text, name: "r"}) for name in ("reasoning", "reasoning_content", "refusal")),
        *(chunk({"content": text}, **{k: v}) for k, v in {"usage": usage, "logprobs": logprobs}.items()),
        *(chunk({"content": text}, "length"), chunk({"content": text}, model="other")),
        *(chunk({"content": text, "tool_calls": [call]}), chunk({"content": text}, error={"message": "no"})),
    ]
    return [], chunk({"content": text}), others, [chunk({}, "stop", usage=usage), "[DONE]"]


def responses(text):
    created, item, delta, _, _, call, arguments, *_, end = events_of(wires.responses)
    delta |= {"delta": text}
    others = [
        delta | {"item_id": "other"},
        delta | {"content_index": 1},
        delta | {"logprobs": [{"token": "a"}]},
    ]
    others += [call, arguments | {"delta": text}, delta | {"type": "response.refusal.delta"}]
    return [created, item], delta, others, [end]


def messages(text):
    start, block, delta, _, stop, call, arguments, *_, reason, end = events_of(wires.messages)
    delta |= {"delta": {"type": "text_delta", "text": text}}
    thought = delta | {"index": 2, "delta": {"type": "thinking_delta", "thinking": text}}
    others = [delta | {"index": 3}, thought, call, arguments, stop, {"type": "ping"}, {"type": "error"}]
    return [start, block], delta, others, [reason, end]


def events_of(wire):
    return list(wire(Request({}, {}, 9, 9), Reply("ab", [("f", {})]), "ab"))


@st.composite
def streams(draw, protocol):
    """Mostly text, and among it whatever else a provider may send, also twice in a row."""
    events, _, _, last = protocol("")
    for text in draw(st.lists(TEXTS, min_size=2, max_size=12)):
        _, plain, others, _ = protocol(text)
        event = draw(mostly(st.just(plain), mostly(st.sampled_from(others), spoiled(plain))))
        events += [event] * draw(st.sampled_from([1, 1, 2]))
    end, is_ascii = draw(st.sampled_from(["\n", "\n", "\r\n", "\r"])), draw(st.booleans())
    odd_lines = st.sampled_from([": ping\n", ": ping\n\n", "\n", "id: 1\n", "data: \n", "event: error\n"])
    body = ""
    for number, event in enumerate(events + last):
        if isinstance(event, dict) and "type" in event:
            body += f"event: {ascii(event['type'])[1:-1]}\n"
            event = event | {"sequence_number": number, "obfuscation": "x" * number}
        body += f"data: {event if event == '[DONE]' else json.dumps(event, ensure_ascii=is_ascii)}\n\n"
        body += draw(mostly(st.just(""), mostly(st.just(""), odd_lines)))
    data = body.replace("\n", end).encode(errors="backslashreplace")
    return draw(mostly(st.just(data), damaged(data)))


class Wire(httpx2.AsyncBaseTransport, httpx2.AsyncByteStream):
    """In place of the network, since a socket does not keep the cuts."""

    pieces, headers, breaks = (), (), False

    async def handle_async_request(self, request):
        return httpx2.Response(
            200, headers=[("content-type", "text/event-stream"), *self.headers], stream=self
        )

    async def __aiter__(self):
        for piece, then_waits in self.pieces:
            yield piece
            for _ in range(3 * then_waits):
                await asyncio.sleep(0)
        if self.breaks:
            raise httpx2.ReadError("cut")


@cache
def model(api, known, name, pace):
    client = httpx2.AsyncClient(transport=Paced(pace, WIRE) if pace else WIRE)
    options = {"base_url": "http://127.0.0.1:1", "api_key": "none", "max_retries": 0, "http_client": client}
    if api == "anthropic":
        return anthropic_api.model(name, anthropic.AsyncAnthropic(**options), ProviderTable(api=api), False)
    return openai_api.model(name, openai.AsyncOpenAI(**options), ProviderTable(api=api), False, known)


async def outcome(model):
    """The text as it was streamed, and then the response or the error."""
    text = ""
    try:
        async with model_request_stream(model, [ModelRequest.user_text_prompt("Go.")]) as stream:
            async for event in stream:
                match event:
                    case PartStartEvent(part=TextPart(content=str(more))):
                        text += more
                    case PartDeltaEvent(delta=TextPartDelta(content_delta=str(more))):
                        text += more
            response = stream.get()
    except Exception as error:
        return text, type(error)
    parts = [
        vars(part) | {"tool_call_id": None} for part in response.parts
    ]  # One that is missing is made up.
    return text, repr(vars(response) | dict.fromkeys(CLOCKED) | {"parts": parts})


CLOCKED = ("timestamp", "request_timestamp", "duration")
WIRE, PACE = Wire(), Pace()
MODELS = {
    "chat": (chat, "openai-chat", "", "fake"),
    "chat that drops leading blanks": (chat, "openai-chat", "ollama", "qwen3"),
    "openrouter": (chat, "openai-chat", "openrouter", "maker/fake"),
    "responses": (responses, "openai", "", "fake"),
    "messages": (messages, "anthropic", "", "fake"),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", MODELS)
@fuzz(12)
@given(data=st.data())
def test_merging_changes_nothing(name, data):
    protocol, *which = MODELS[name]
    body = data.draw(streams(protocol))
    WIRE.headers = data.draw(mostly(st.just([]), st.just([("content-encoding", "gzip")])))
    body = gzip.compress(body, data.draw(st.sampled_from([0, 6])), mtime=0) if WIRE.headers else body
    places = st.integers(0, len(body))
    WIRE.breaks, end = data.draw(mostly(st.just((False, len(body))), st.tuples(st.booleans(), places)))
    cuts = sorted([0, *data.draw(st.lists(places, max_size=4)), end])
    WIRE.pieces = [(body[a:b], data.draw(st.booleans())) for a, b in pairwise(cuts) if b <= end]
    assert asyncio.run(outcome(model(*which, PACE))) == asyncio.run(outcome(model(*which, None)))
    assert not PACE.writing
