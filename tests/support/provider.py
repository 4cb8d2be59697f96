"""The one fake: a model provider on loopback, which keeps its own ledger."""

import io
import json
import math
import select
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support import caches, documents, makers
from tests.support.wires import WIRES, as_whole, cached_input

# A server's runtree.toml, for a model that costs 2 micros per input token and 10 per output token.
CONFIG = """
model = "fake"
[providers.loopback]
base_url = "{url}"
[models.fake]
id = "loopback:fake"
input_price = 2
output_price = 10
"""
NO_CAP = 10**6
TOO_LONG = "the request exceeds the context window"


def tokens(text):
    return math.ceil(len(text) / 4)


@dataclass
class Reply:
    text: str = ""
    calls: list = field(default_factory=list)  # Of (tool name, arguments).
    status: int = 200
    headers: dict = field(default_factory=dict)
    then: str = "finish"  # After the text: "finish", "cut" the stream, or "hang" until the client leaves.
    reason: str = ""  # Why it says that it finished, if not for the usual reason.
    tells_usage: bool = True
    thinks: int = 0  # Tokens of reasoning, which come first and count against the cap.
    events: list | None = None  # The whole stream, for one that is out of the ordinary.
    ids: list = field(default_factory=list)  # Of the calls, if not `call_0` and so on.
    once_begun: Callable = lambda: None  # Is called when its first words have been written.
    logprobs: list = field(default_factory=list)  # For each token: itself, and tokens' probabilities there.

    def call_id(self, n):
        return self.ids[n] if self.ids else f"call_{n}"


@dataclass
class Request:
    body: dict
    headers: dict
    input_tokens: int = 0  # What the ledger billed.
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    aborted: bool = False
    model: str = ""  # As the reply names it.
    pdfs: list = field(default_factory=list)  # The subject of each.
    pdf_tokens: int = 0
    refusal: str = ""  # Why the provider did not even ask its script.

    def said(self, role):
        """Without the notes of what a budget has left."""
        said = [message.get("content") or "" for message in self.body["messages"] if message["role"] == role]
        return [each.partition("\n\n[Budget left: ")[0] if isinstance(each, str) else each for each in said]

    @property
    def prompt(self):
        return self.said("user")[0]

    @property
    def cap(self):
        names = ("max_tokens", "max_completion_tokens", "max_output_tokens")
        return next((self.body[name] for name in names if name in self.body), NO_CAP)

    @property
    def turn(self):
        return len(self.said("assistant")) + 1

    @property
    def tools(self):
        return [tool["function"]["name"] for tool in self.body.get("tools", [])]


class Provider:
    """`script` takes a Request, in a thread, and gives a Reply or just text. The path picks the format."""

    def __init__(self, script=lambda request: "Hello."):
        self.script = script
        self.requests = []
        self.counts = []  # Requests that only asked for their tokens to be counted.
        self.cache = {}
        self.window = math.inf  # In tokens.
        self.can_answer_whole = False  # Otherwise it streams, also when it is not asked to.
        self._http = _Http(("127.0.0.1", 0), _Handler)
        self._http.provider = self
        self.url = f"http://127.0.0.1:{self._http.server_port}/v1"
        self.config = CONFIG.format(url=self.url)

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._http.shutdown()
        self._http.server_close()

    @property
    def ledger(self):
        """Input tokens, output tokens and cost."""
        read, written = (
            sum(r.input_tokens for r in self.requests),
            sum(r.output_tokens for r in self.requests),
        )
        cache_writes = sum(math.ceil(r.cache_write_tokens / 2) for r in self.requests)  # A quarter more.
        return read, written, 2 * read + 10 * written + cache_writes


class _Http(ThreadingHTTPServer):
    request_queue_size = 256


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        sent = self.rfile.read(length := int(self.headers["Content-Length"]))
        if len(sent) < length:  # The caller died.
            return
        body = json.loads(sent)
        request = Request(body, {name.lower(): value for name, value in self.headers.items()})
        self._request, request.model = request, body.get("model")
        path = self.path.partition("?")[0]
        if path.startswith("/v1/messages") and length > documents.CLAUDE_REQUEST_BYTES:
            self._answer(request, Reply("request_too_large: Request exceeds the maximum size", status=413))
            return
        try:
            request.pdfs, request.pdf_tokens = documents.take(body)
        except documents.Refused as why:
            request.refusal = str(why)
        if path in documents.COUNTING:
            self._count(request, *documents.COUNTING[path])
            return
        self.server.provider.requests.append(request)
        room = self.server.provider.window - request.pdf_tokens
        request.refusal = request.refusal or _refusal(body, room) or makers.refusal(body)
        request.refusal = request.refusal or caches.refusal(body)
        self._cache = caches.Lookup(self.server.provider.cache, request, path == "/v1/messages")
        reply = (
            Reply(request.refusal, status=400) if request.refusal else self.server.provider.script(request)
        )
        reply = Reply(reply) if isinstance(reply, str) else reply
        try:
            self._answer(request, reply)
        except OSError:
            request.aborted = True

    def _count(self, request, fields, share):
        self.server.provider.counts.append(request)
        if extra := request.body.keys() - set(fields.split()):
            request.refusal = f"{min(extra)}: Extra inputs are not permitted"
        if request.refusal:
            self._answer(request, Reply(request.refusal, status=400))
            return
        self.send_response(200)
        self.end_headers()
        count = int(share * (tokens(json.dumps(request.body)) + request.pdf_tokens))
        self.wfile.write(json.dumps({"input_tokens": count}).encode())

    def _answer(self, request, reply):
        self.send_response(reply.status)
        is_whole = self.server.provider.can_answer_whole and not request.body.get("stream")
        kind = "text/event-stream" if reply.status == 200 and not is_whole else "application/json"
        for name, value in {"Content-Type": kind, **reply.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if reply.status != 200:
            self.wfile.write(json.dumps({"error": {"message": reply.text or "refused"}}).encode())
        elif is_whole:
            wire, self.wfile = self.wfile, io.BytesIO()
            self._stream(request, reply)
            stream, self.wfile = self.wfile.getvalue().decode(), wire
            wire.write(json.dumps(as_whole(self.path.partition("?")[0], stream)).encode())
        else:
            self._stream(request, reply)

    def _stream(self, request, reply):
        if reply.events is not None:
            for event in reply.events:
                name = f"event: {event['type']}\n" if "type" in event else ""
                self.wfile.write(f"{name}data: {json.dumps(event)}\n\n".encode())
            return
        if wire := WIRES.get(self.path.partition("?")[0]):
            self._answer_in(wire, request, reply)
            return
        text = _write(request, reply)
        calls = [
            {
                "index": n,
                "id": reply.call_id(n),
                "type": "function",
                "function": {"name": name, "arguments": _json(args)},
            }
            for n, (name, args) in enumerate(reply.calls)
        ]
        request.input_tokens = tokens(json.dumps([request.body["messages"], request.body.get("tools")]))
        request.input_tokens += request.pdf_tokens
        self._cache.begin()
        if logprobs := makers.logprobs(request.body, reply):
            self._chunk({"content": ""}, logprobs={"content": logprobs, "refusal": None})
        step = max(8, len(text) // 50)
        for start in range(0, len(text), step):
            self._chunk({"content": text[start : start + step]})
        reply.once_begun()
        if reply.then == "hang":
            request.aborted = bool(select.select([self.connection], [], [], 60)[0])
        if reply.then == "finish":
            finish = "length" if text != reply.text else "tool_calls" if calls else "stop"
            usage = {"prompt_tokens": request.input_tokens, "completion_tokens": request.output_tokens}
            usage["total_tokens"] = sum(usage.values())
            usage["completion_tokens_details"] = {"reasoning_tokens": request.reasoning_tokens}
            if request.cached_tokens or request.cache_write_tokens:
                usage["prompt_tokens_details"] = cached_input(request)
            usage = usage if reply.tells_usage else None
            self._chunk({"tool_calls": calls} if calls else {}, reply.reason or finish, usage)
            self.wfile.write(b"data: [DONE]\n\n")

    def _answer_in(self, wire, request, reply):
        text = _write(request, reply)
        request.input_tokens = tokens(json.dumps(request.body)) + request.pdf_tokens
        self._cache.begin()
        for number, event in enumerate(wire(request, reply, text)):
            data = json.dumps(event | {"sequence_number": number})
            self.wfile.write(f"event: {event['type']}\ndata: {data}\n\n".encode())
            if number == 1:
                reply.once_begun()

    def _chunk(self, delta, finish=None, usage=None, **more):
        choice = {"index": 0, "delta": {"role": "assistant", **delta}, "finish_reason": finish, **more}
        chunk = {
            "id": "c",
            "object": "chat.completion.chunk",
            "created": 1,
            "model": self._request.model,
            "choices": [choice],
        }
        self.wfile.write(f"data: {json.dumps(chunk | {'usage': usage})}\n\n".encode())


def _write(request, reply):
    """Bills the output, and gives as much of the text as the cap allows."""
    request.reasoning_tokens = min(reply.thinks, request.cap)
    text = reply.text[: (request.cap - request.reasoning_tokens) * 4]
    request.output_tokens = min(reply.thinks + tokens(text + "".join(map(str, reply.calls))), request.cap)
    return text


def _refusal(body, window):
    """As real providers do, it takes only a history that fits, with each call's result right after it."""
    messages, unanswered = body.get("messages") or body["input"], set()
    for step, call_id in [*(each for message in messages for each in _steps(message)), ("speech", "")]:
        if step == "call":
            unanswered.add(call_id)
        elif step == "result" and call_id in unanswered:
            unanswered.remove(call_id)
        elif step == "result":
            return f"the tool result {call_id} follows no call"
        elif unanswered:
            return f"the tool call {min(unanswered)} has no result"
    return TOO_LONG if tokens(json.dumps([messages, body.get("tools")])) > window else ""


def _steps(message):
    """What a message does, in any of the three formats."""
    content = message.get("content")
    for part in content if isinstance(content, list) and message["role"] != "tool" else [message]:
        if part.get("type") in ("tool_use", "function_call"):
            yield "call", part.get("call_id") or part["id"]
        elif answers := part.get("tool_call_id") or part.get("tool_use_id") or part.get("call_id"):
            yield "result", answers
        else:
            yield "speech", ""
    yield from (("call", call["id"]) for call in message.get("tool_calls") or ())


def _json(arguments):
    return arguments if isinstance(arguments, str) else json.dumps(arguments)
