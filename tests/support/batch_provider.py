"""The loopback provider, with OpenAI's and Anthropic's batch APIs as their SDKs and docs describe them."""

import json
import math
import re
import threading
import time
import uuid
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email.parser import BytesParser
from http.client import HTTPConnection
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

from tests.support.provider import Provider, _Handler

# The most requests, and the most bytes.
LIMITS = {"openai": (50_000, 200 * 10**6), "anthropic": (100_000, 256 * 10**6)}
ENDPOINTS = ("/v1/responses", "/v1/chat/completions")
ERROR_TYPES = {400: "invalid_request_error", 429: "rate_limit_error", 529: "overloaded_error"}
MODELS = {"chat": "openai-chat", "responses": "openai", "messages": "anthropic"}


class Refusal(Exception):
    """With a status and a message."""


@dataclass(eq=False)
class Batch:
    id: str
    maker: str
    key: str
    path: str
    bodies: dict  # By custom_id.
    headers: dict
    extra: dict = field(default_factory=dict)
    created: float = field(default_factory=time.time)
    answers: dict = field(default_factory=dict)  # Of those that have run: a status and a body.
    is_cancelling: bool = False
    end: str = ""  # "completed", "expired", "cancelled" or "failed".
    is_deleted: bool = False


class BatchProvider(Provider):
    """A batch runs when it is first asked about, unless `holds`: then the test calls `run` and `end`."""

    def __init__(self, *args):
        super().__init__(*args)
        self._http.RequestHandlerClass, self.can_answer_whole = _BatchHandler, True
        self.batches, self.files, self.limits = [], {}, dict(LIMITS)
        self.holds, self.page_size = False, math.inf
        self.before = self.after = lambda action: None  # They may raise a Refusal.
        self.lock = threading.RLock()

    def settings(self, **more):
        """For a model of each protocol, at the usual prices."""
        urls = {api: self.url.removesuffix("/v1" * (api == "anthropic")) for api in MODELS.values()}
        priced = {"input_price": 2, "output_price": 10, "max_output_tokens": 100}
        return {
            "providers": {
                f"{n}-api": {"api": a, "base_url": urls[a], "batch_api": True} for n, a in MODELS.items()
            },
            "models": {name: {"id": f"{name}-api:fake", **priced} for name in MODELS},
            "model": "chat",
            "batch_gather_seconds": 0,
            "batch_poll_seconds": 0.03,
        } | more

    @property
    def ledger(self):
        read, written, _ = super().ledger
        each = (math.ceil(_cost([r]) / (2 if "x-batch" in r.headers else 1)) for r in self.requests)
        return read, written, sum(each)

    @property
    def plain_cost(self):
        return _cost(self.requests)

    @property
    def kept(self):
        """What it still has of the batches' content."""
        return [*self.files, *(b.id for b in self.batches if b.maker == "anthropic" and not b.is_deleted)]

    @property
    def waiting(self):
        return sum(len(batch.bodies) for batch in self.batches if not batch.end)

    def run(self, batch, count=None):
        """Has the model answer so many of its requests, the last first."""
        with self.lock:
            for name in [name for name in reversed(batch.bodies) if name not in batch.answers][:count]:
                if (body := batch.bodies[name]).get("stream") or "stream_options" in body:
                    batch.answers[name] = 400, {"error": {"message": "a batch cannot stream"}}
                    continue
                line = HTTPConnection(*self._http.server_address)
                line.request("POST", batch.path, json.dumps(body), batch.headers | {"x-batch": batch.id})
                response = line.getresponse()
                batch.answers[name] = response.status, json.loads(response.read())
                line.close()

    def end(self, batch, how="completed"):
        with self.lock:
            if batch.end:
                return
            if how == "completed":
                self.run(batch)
            files = {"output_file_id": [], "error_file_id": []}
            for name in reversed(batch.bodies) if batch.maker == "openai" else ():
                status, body = batch.answers.get(name, (0, None))
                response = {"status_code": status, "request_id": "req_1", "body": body} if status else None
                error = None if status else {"code": f"batch_{how}", "message": "It was not executed."}
                line = {"id": "batch_req_1", "custom_id": name, "response": response, "error": error}
                files["output_file_id" if status == 200 else "error_file_id"].append(line)
            for kind, lines in files.items():
                if lines:
                    batch.extra[kind] = self.add_file(batch.key, kind, "batch_output", _jsonl(lines))["id"]
            batch.end = how

    def add_file(self, key, name, purpose, data):
        file = {"id": f"file-{uuid.uuid4().hex}", "object": "file", "filename": name, "purpose": purpose}
        file |= {"bytes": len(data), "created_at": int(time.time()), "status": "processed"}
        self.files[file["id"]] = key, file, data
        return file


def _cost(requests):
    return Provider.ledger.fget(SimpleNamespace(requests=requests))[2]


def _jsonl(lines):
    return "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines).encode()


ROUTES = {
    "POST /v1/files": "upload",
    "GET /v1/files": "list_files",
    "GET /v1/files/([^/]+)/content": "download",
    "DELETE /v1/files/([^/]+)": "delete_file",
    "POST /v1/batches": "create_from_file",
    "POST /v1/messages/batches": "create",
    "GET /v1(?:/messages)?/batches": "list",
    "GET /v1(?:/messages)?/batches/([^/]+)": "retrieve",
    "POST /v1(?:/messages)?/batches/([^/]+)/cancel": "cancel",
    "GET /v1/messages/batches/([^/]+)/results": "results",
    "DELETE /v1/messages/batches/([^/]+)": "delete",
}


class _BatchHandler(_Handler):
    def do_POST(self):
        url, self.provider = urlsplit(self.path), self.server.provider
        matches = (
            (re.fullmatch(route, f"{self.command} {url.path}"), each) for route, each in ROUTES.items()
        )
        found, action = next((each for each in matches if each[0]), (None, ""))
        if not found:
            return super().do_POST()
        self.sent = self.rfile.read(length := int(self.headers["Content-Length"] or 0))
        if len(self.sent) < length:
            return None
        self.maker, self.query = (
            "anthropic" if "/messages" in url.path else "openai",
            dict(parse_qsl(url.query)),
        )
        self.key = self.headers["X-Api-Key"] or self.headers["Authorization"].removeprefix("Bearer ")
        try:
            with self.provider.lock:
                self.provider.before(action)
                status, answer = 200, getattr(self, f"_{action}")(*found.groups())
                self.provider.after(action)
        except Refusal as refusal:
            status, answer = refusal.args[0], _error(*refusal.args)
        data = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        try:
            self.send_response(status)
            self.send_header("Content-Type", f"application/{'binary' if data is answer else 'json'}")
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            return self.wfile.write(data)
        except OSError:  # The caller died.
            return None

    do_GET = do_DELETE = do_POST

    def _upload(self):
        form = BytesParser().parsebytes(
            f"Content-Type: {self.headers['Content-Type']}\r\n\r\n".encode() + self.sent
        )
        parts = {part.get_param("name", header="content-disposition"): part for part in form.get_payload()}
        name, data = parts["file"].get_filename(), parts["file"].get_payload(decode=True)
        _require(parts["purpose"].get_payload() == "batch" and name.endswith(".jsonl"), "it is no batch file")
        _require(len(data) <= self.provider.limits["openai"][1], "the file is too large", 413)
        return self.provider.add_file(self.key, name, "batch", data)

    def _file(self, file_id):
        key, *found = self.provider.files.get(file_id, [None])
        _require(key == self.key, "there is no such file", 404)
        return found

    def _list_files(self):
        own = [file for key, file, _ in self.provider.files.values() if key == self.key]
        return self._page([file for file in own if file["purpose"] == self.query["purpose"]], 10_000)

    def _download(self, file_id):
        return self._file(file_id)[1]

    def _delete_file(self, file_id):
        self._file(file_id)
        del self.provider.files[file_id]
        return {"id": file_id, "object": "file", "deleted": True}

    def _create_from_file(self):
        asked = json.loads(self.sent)
        _require(
            asked["completion_window"] == "24h" and asked["endpoint"] in ENDPOINTS, "it is not supported"
        )
        lines = [json.loads(line) for line in self._file(asked["input_file_id"])[1].splitlines()]
        batch = self._add(asked["endpoint"], {line["custom_id"]: line["body"] for line in lines}, asked)
        faults = {  # It finds these only once the batch exists.
            "duplicate_custom_id": len(batch.bodies) < len(lines),
            "invalid_url": any((line["method"], line["url"]) != ("POST", batch.path) for line in lines),
            "mismatched_model": len({body["model"] for body in batch.bodies.values()}) != 1,
            "request_limit_exceeded": len(lines) > self.provider.limits["openai"][0],
        }
        view = self._view(batch) | {"status": "validating"}
        if errors := [{"code": code, "message": "It is invalid."} for code, is_so in faults.items() if is_so]:
            batch.end, batch.extra["errors"] = "failed", {"object": "list", "data": errors}
        return view

    def _create(self):
        most, size = self.provider.limits["anthropic"]
        requests = json.loads(self.sent)["requests"]
        bodies = {request["custom_id"]: request["params"] for request in requests}
        _require(len(self.sent) <= size, "Request exceeds the maximum size", 413)
        _require(0 < len(bodies) == len(requests) <= most, "requests: too many, or not unique")
        _require(all(re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", name) for name in bodies), "custom_id is invalid")
        return self._view(self._add("/v1/messages", bodies, {}))

    def _add(self, path, bodies, extra):
        headers = {
            name: value for name, value in self.headers.items() if name.lower().startswith("anthropic-")
        }
        batch = Batch(f"batch_{uuid.uuid4().hex}", self.maker, self.key, path, bodies, headers, extra)
        self.provider.batches.append(batch)
        return batch

    def _own(self):
        return [
            b
            for b in self.provider.batches
            if (b.maker, b.key, b.is_deleted) == (self.maker, self.key, False)
        ]

    def _batch(self, batch_id):
        found = [batch for batch in self._own() if batch.id == batch_id]
        _require(found, "there is no such batch", 404)
        return found[0]

    def _go_on(self, batch):
        if batch.is_cancelling or not self.provider.holds:
            self.provider.end(batch, "cancelled" if batch.is_cancelling else "completed")
        return self._view(batch)

    def _list(self):
        return self._page(list(map(self._go_on, self._own())), 100 if self.maker == "openai" else 1000)

    def _retrieve(self, batch_id):
        return self._go_on(self._batch(batch_id))

    def _cancel(self, batch_id):
        _require(
            not (batch := self._batch(batch_id)).end, "it has ended", 409 if self.maker == "openai" else 400
        )
        batch.is_cancelling = True
        return self._view(batch)

    def _results(self, batch_id):
        _require((batch := self._batch(batch_id)).end, "it has not ended")
        return _jsonl({"custom_id": name, "result": _result(batch, name)} for name in reversed(batch.bodies))

    def _delete(self, batch_id):
        _require((batch := self._batch(batch_id)).end, "it has not ended")
        batch.is_deleted = True
        return {"id": batch_id, "type": "message_batch_deleted"}

    def _page(self, oldest_first, most):
        _require(1 <= (limit := int(self.query.get("limit", 20))) <= most, "limit is out of range")
        items, after = oldest_first[::-1], self.query.get("after" if self.maker == "openai" else "after_id")
        ids = [item["id"] for item in items]
        _require(after is None or after in ids, "there is no such cursor", 404)
        rest = items[ids.index(after) + 1 :] if after else items
        page = rest[: min(limit, self.provider.page_size)]
        ends = {"first_id": page[0]["id"], "last_id": page[-1]["id"]} if page else {}
        return {"object": "list", "data": page, "has_more": len(page) < len(rest), **ends}

    def _view(self, batch):
        if batch.maker == "openai":
            status = batch.end or ("cancelling" if batch.is_cancelling else "in_progress")
            return {
                "id": batch.id,
                "object": "batch",
                "created_at": int(batch.created),
                "status": status,
            } | batch.extra
        counts = dict.fromkeys(("processing", "succeeded", "errored", "canceled", "expired"), 0)
        for name in batch.bodies:
            counts[_result(batch, name)["type"] if batch.end else "processing"] += 1
        return {
            "id": batch.id,
            "type": "message_batch",
            "created_at": datetime.fromtimestamp(batch.created, UTC).isoformat(),
            "expires_at": datetime.fromtimestamp(batch.created + 86_400, UTC).isoformat(),
            "processing_status": "ended"
            if batch.end
            else "canceling"
            if batch.is_cancelling
            else "in_progress",
            "request_counts": counts,
            "results_url": f"{self.provider.url}/messages/batches/{batch.id}/results" if batch.end else None,
        }


def _result(batch, name):
    status, body = batch.answers.get(name, (0, None))
    if status == 200:
        return {"type": "succeeded", "message": body | {"usage": body["usage"] | {"service_tier": "batch"}}}
    if status:
        return {"type": "errored", "error": _error(status, body["error"]["message"])}
    return {"type": "expired" if batch.end == "expired" else "canceled"}


def _error(status, message):
    return {"type": "error", "error": {"type": ERROR_TYPES.get(status, "api_error"), "message": message}}


def _require(condition, message, status=400):
    if not condition:
        raise Refusal(status, message)
