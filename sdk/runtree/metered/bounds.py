"""The most input that a request can be billed for, and what in it nobody can vouch for unseen."""

import hashlib
import json
import re
from collections.abc import Iterator
from typing import Any

from runtree.metered.rules import RULES, Json, at, is_set
from runtree.v1.action_pb2 import Doubt
from runtree.v1.run_pb2 import Usage

OVERHEAD, CONTENT = RULES["overhead"], RULES["content"]
BOUNDED = frozenset(RULES["fields"]["bounded"])
REASONS = {name: why for why, names in RULES["fields"]["unbounded"].items() for name in names}
MAX_DOUBTS, MAX_NAME = 32, 100
TOOL_FIELDS = ("tools", "tool_choice", "parallel_tool_calls")
SAME_COUNT = (None, "auto", "none", {"type": "auto"}, {"type": "none"})  # Of `tool_choice`.
ANY_TOOLS = b"any tools"
# Marks for a provider's cache move from one request to the next, and change no count.
CACHE_MARK = re.compile(rb',"cache_control":\{[^{}]*\}|"cache_control":\{[^{}]*\},')


class Unbounded(Exception):
    """Says why a request cannot be metered at all."""


class Prompt:
    """A request's input. `counts` has the provider's own counts of the run's earlier requests.

    `image_tokens` is the most that one image costs, from a caller that knows their sizes.
    """

    def __init__(
        self, url: str, model: str, body: Json, counts: dict[bytes, int], image_tokens: int = 0
    ) -> None:
        self.doubts = {each.name: each for each in doubts_of_model(model, body)}
        self._counts, self._image_tokens = counts, image_tokens
        self.has_documents = False  # That `bound` leaves out.
        self._is_stored = body.get("store") is not False
        rest = dict(body)
        items = rest.pop("messages" if "messages" in rest else "input", [])
        for name, value in rest.items():
            if name not in BOUNDED and is_set(value):
                self._doubt(name, REASONS.get(name, "is a field that Runtree does not know"))
        self._check_prices(rest)
        self._check_tools(rest.get("tools"))
        has_preamble = any(at(rest, path) for path in OVERHEAD["preamble_for"])
        # No tokenizer makes more tokens than there are bytes. JSON's syntax covers each message's framing.
        self.bound = len(compact(rest)) + self._correction(rest.get("system"))
        self.bound += OVERHEAD["request"] + OVERHEAD["preamble"] * has_preamble
        tools, choice, _ = (rest.pop(name, None) for name in TOOL_FIELDS)
        offer = compact([tools, None if choice in SAME_COUNT else choice])
        self._offer = hashlib.sha256(CACHE_MARK.sub(b"", offer)).digest() if tools else b""
        digest = hashlib.sha256(compact(url) + CACHE_MARK.sub(b"", compact(rest)))
        for item in items if isinstance(items, list) else [items]:
            self.bound += len(text := compact(item)) + self._correction(item)
            digest.update(b"\n" + CACHE_MARK.sub(b"", text))
            if (key := digest.digest() + self._offer) in counts:  # So only what is new has the loose bound.
                self._start_from(counts[key])
            # A closing turn goes without its tools, and so reads no more than it did with them.
            elif (count := counts.get(key + ANY_TOOLS)) and (
                self.has_documents or count + OVERHEAD["request"] < self.bound
            ):
                self._start_from(count)
        self._digest = digest.digest()

    def counted(self, usage: Usage) -> None:
        """Reasoning comes back as a summary or a signature, but is read again in full."""
        for offer in (self._offer, ANY_TOOLS) if self._offer else (b"",):
            self._counts[self._digest + offer] = usage.input_tokens + usage.reasoning_tokens

    def foretold(self, tokens: int) -> None:
        """For the provider's count of a request that is yet to be sent."""
        self._counts[self._digest + self._offer] = tokens
        self._start_from(tokens)

    def _start_from(self, counted: int) -> None:
        self.bound, self.has_documents = counted + OVERHEAD["request"], False

    def _doubt(self, name: str, why: str, only_price: bool = False) -> None:
        self.doubts.setdefault(name, doubt(name, why, only_price))
        if len(self.doubts) > MAX_DOUBTS:
            raise Unbounded(f"it has over {MAX_DOUBTS} fields, tools or contents that Runtree does not know")

    def _check_tools(self, tools: Any) -> None:
        for tool in tools or ():
            self._check_prices(tool)
            if (kind := tool.get("type") or "function") == "namespace":
                self._check_tools(tool.get("tools"))
            elif kind not in RULES["tools"]:
                self._doubt(kind, "is a tool that the provider defines or runs")

    def _check_prices(self, part: Json) -> None:
        for path, standard in RULES["standard_prices"].items():
            value = at(part, path)
            if any(each not in (None, *standard) for each in (value if isinstance(value, list) else [value])):
                self._doubt(path, "asks for a price above the standard one", only_price=True)

    def _correction(self, part: Any) -> int:
        """What its images can cost, less their bytes and those of its PDFs. A tool's arguments are text."""
        if isinstance(part, list):
            return sum(map(self._correction, part))
        if not isinstance(part, dict):
            return 0
        if "cache_control" in part:
            self._check_prices(part)
        kind = part.get("type") or ("item_reference" if "id" in part and "role" not in part else "message")
        if kind in CONTENT["images"]:  # An image costs by its pixels, and is scaled down first.
            return int(self._image_tokens or CONTENT["images"][kind]) - len(self._inline_image(part))
        if pdf := _inline_pdf(kind, part):
            self.has_documents = True
            return -len(pdf)
        if kind == "document" and at(part, "source.type") in ("text", "content"):
            return self._correction(part["source"])
        if (
            kind == "reasoning"
            and self._is_stored
            and not (part.get("encrypted_content") or part.get("content"))
        ):
            self._doubt(kind, "without its `encrypted_content` is input that the provider keeps")
        if part.get("audio") or kind not in CONTENT["text"]:
            self._doubt("audio" if part.get("audio") else kind, "is content whose size is not known")
        return self._correction([part.get("content"), part.get("output")])

    def _inline_image(self, part: Json) -> str:
        source = part.get("source") or part.get("image_url") or {}
        if at(source, "type") == "base64":
            return str(source["data"])
        url = source.get("url", "") if isinstance(source, dict) else source
        if url.startswith("data:image/"):
            return str(url)
        # Some providers take a video or a PDF in its place.
        self._doubt("image_url", "by URL or id could be anything: send the image inline")
        return ""


def _inline_pdf(kind: str, part: Json) -> str:
    rule = CONTENT["pdfs"].get(kind)
    if not rule or any(at(part, path) != value for path, value in rule.get("with", {}).items()):
        return ""
    data = at(part, rule["data"])
    return data if isinstance(data, str) and data.startswith(rule.get("begins", "")) else ""


def doubts_of_model(model: str, body: Json) -> Iterator[Doubt]:
    for rule in RULES["models"]:
        is_spared = any(at(body, path) == value for path, value in rule.get("unless", {}).items())
        applies = "with" not in rule or is_set(body.get(rule["with"]))
        if re.search(rule["match"], model.lower()) and applies and not is_spared:
            yield doubt(model, rule["why"])
            return


def doubt(name: str, why: str, only_price: bool = False) -> Doubt:
    return Doubt(name=name[:MAX_NAME].encode(errors="replace").decode(), why=why, only_price=only_price)


def compact(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="surrogatepass")
