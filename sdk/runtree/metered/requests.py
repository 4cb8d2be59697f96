"""Knows a request by its path: what to reserve for it, and how to hold it to its grant."""

import json
import re
from typing import cast

import httpx2

from runtree.metered import records
from runtree.metered.bounds import Prompt, Unbounded
from runtree.metered.prefixes import Path, Prefixes
from runtree.metered.rules import RULES, Json, at
from runtree.v1.action_pb2 import Grant, Reserve

THINKING, SIGNED = RULES["thinking"], RULES["signed"]
UNNAMED = "unknown"


def is_free(request: httpx2.Request) -> bool:
    return bool(re.search(RULES["free_requests"], f"{request.method} {request.url.path.rstrip('/')}"))


def endpoint_of(request: httpx2.Request) -> Json:
    path = request.url.path.rstrip("/")
    for endpoint in RULES["endpoints"]:
        if request.method == "POST" and re.search(endpoint["path"], path):
            return cast(Json, endpoint)
    words = re.findall("(?:/[a-z_]{1,20}){0,2}$", path)[0]  # The rest of a path may hold a key.
    raise Unbounded(f"{request.method} ...{words} is not an endpoint that Runtree can meter")


class ModelRequest:
    """A request to a known endpoint. It raises `Unbounded` for any other, and for a body it cannot read."""

    def __init__(self, request: httpx2.Request, counts: dict[bytes, int], image_tokens: int = 0) -> None:
        self.endpoint = endpoint_of(request)
        self._request = request
        # Any change to its body would void its signature.
        self._is_signed = bool(
            re.search(SIGNED["authorization"], request.headers.get("authorization", ""))
        ) or any(name in request.headers for name in SIGNED["headers"])
        try:
            self._read(json.loads(request.content), counts, image_tokens)
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
            raise Unbounded(f"the body is not a valid request for {self.endpoint['name']}") from None

    def cap_under(self, grant: Grant) -> int:
        """The most that it can write, over all its choices. Zero if it has no cap."""
        granted = grant.max_output_tokens // self.choices * self.choices if self.endpoint["caps"] else 0
        return min(filter(None, (granted, self._own_cap)), default=0)

    def is_lowered_by(self, grant: Grant) -> bool:
        return self.cap_under(grant) != self._own_cap

    def under(self, grant: Grant, to_mark: Path = ()) -> httpx2.Request:
        """The request to send. It is the very same if nothing has to change."""
        changes = self._lowered(self.cap_under(grant) // self.choices) if self.is_lowered_by(grant) else {}
        if self.adds_usage:
            changes["stream_options.include_usage"] = True
        for side, most in (("prompt", grant.max_input_price), ("completion", grant.max_output_price)):
            own = at(self._body, path := f"provider.max_price.{side}")
            if most and not (isinstance(own, int | float) and own <= most):
                changes[path] = most
        if self._is_signed or not (changes or to_mark):
            return self._request
        body = self.prefixes.marked(self._body, to_mark) if to_mark else self._body
        for path, value in changes.items():
            body = _with(body, path, value)
        return self._like_it(self._request.url, body)

    def put_on_record(self) -> None:
        if self.endpoint["caps"]:  # Embeddings are no talk.
            for text in records.parts_of(self._body):
                self.reserve.parts.add(json=text)

    def for_counting(self) -> httpx2.Request:
        rule, url = self.endpoint["counting"], self._request.url
        body = {name: value for name, value in self._body.items() if name in rule["fields"]}
        request = self._like_it(url.copy_with(path=url.path.rstrip("/") + rule["path"]), body)
        request.headers.pop("idempotency-key", None)  # It stands for the request itself.
        return request

    def take_count(self, tokens: int | None) -> None:
        """None means that the provider has no count to give."""
        if tokens:
            self.prompt.foretold(tokens)
        self.reserve.input_tokens, self.reserve.has_documents = self.prompt.bound, self.prompt.has_documents
        self.reserve.can_count = False

    def _like_it(self, url: httpx2.URL, body: Json) -> httpx2.Request:
        old, headers = self._request, self._request.headers.copy()
        for name in ("content-length", "transfer-encoding"):
            headers.pop(name, None)
        content = json.dumps(body).encode()
        return httpx2.Request("POST", url, headers=headers, content=content, extensions=old.extensions)

    def _read(self, body: Json, counts: dict[bytes, int], image_tokens: int) -> None:
        endpoint, self._body = self.endpoint, body
        url = str(self._request.url.copy_with(userinfo=b"", query=None, fragment=None))
        in_path = re.search(RULES["model_in_path"], url)
        model = body.get("model") or (in_path[1] if in_path else UNNAMED)
        self.choices: int = max(body.get(endpoint.get("choices", "")) or 1, 1)
        self.streams = bool(body.get("stream"))
        self.adds_usage = bool(endpoint.get("asks_for_usage")) and self.streams and not self._is_signed
        self.adds_usage &= not at(body, "stream_options.include_usage")
        self._caps = {name: body[name] for name in endpoint["caps"] if body.get(name) is not None}
        is_capped = self._caps and min(self._caps.values()) >= 0  # To some servers, -1 is no limit.
        self._own_cap: int = max([1, *self._caps.values()]) * self.choices if is_capped else 0
        budgets = {path: at(body, path) for path in THINKING["paths"]}
        self._thinking = {path: tokens for path, tokens in budgets.items() if isinstance(tokens, int)}
        counted = (*endpoint["caps"], endpoint.get("choices"))
        self.prompt = Prompt(
            url, model, {k: v for k, v in body.items() if k not in counted}, counts, image_tokens
        )
        self.prefixes = Prefixes(self._request, body, endpoint["name"], model, self._is_signed)
        least = self.choices * (THINKING["least"] + 1 if self._thinking else 1)
        self.reserve = Reserve(
            api=endpoint["api"],
            model=model,
            url=url,
            input_tokens=self.prompt.bound,
            max_output_tokens=self._own_cap if endpoint["caps"] else 1,  # Zero would ask for the default.
            min_output_tokens=self._own_cap if self._is_signed else min(least, self._own_cap or least),
            doubts=self.prompt.doubts.values(),
            has_documents=self.prompt.has_documents,
        )
        if self.prompt.has_documents and "counting" in endpoint and not self._is_signed:
            self.reserve.can_count = bool(re.search(endpoint["counting"]["after"], url.rstrip("/")))
        if self._is_signed and not self.reserve.max_output_tokens:
            self.reserve.unbounded = f"a signed request cannot be given a cap: set `{self._usual_cap()}`"

    def _usual_cap(self) -> str:
        """OpenAI refuses the older name for some models. Others may ignore the newer, which is worse."""
        rule, reserve = RULES["takes_last_cap"], self.reserve
        is_openai = re.search(rule["model"], reserve.model) or re.search(rule["url"], reserve.url)
        return str(self.endpoint["caps"][-1 if is_openai else 0])

    def _lowered(self, cap: int) -> Json:
        changes: Json = {name: cap for name, own in self._caps.items() if not 0 <= own <= cap}
        changes = changes or {self._usual_cap(): cap}
        for path, tokens in self._thinking.items():  # Claude refuses a cap that is not above its thinking.
            if cap <= THINKING["least"]:
                changes[path.partition(".")[0]] = None
            elif tokens >= cap:  # The answer keeps its share.
                share = tokens * cap * self.choices // self._own_cap if self._own_cap else cap // 2
                changes[path] = min(max(share, THINKING["least"]), cap - 1)
        return changes


def _with(body: Json, path: str, value: object) -> Json:
    """A copy with that value, or without the field for None."""
    name, _, rest = path.partition(".")
    if rest:
        value = _with(body[name] if isinstance(body.get(name), dict) else {}, rest, value)
    return {k: v for k, v in body.items() if k != name} if value is None else body | {name: value}
