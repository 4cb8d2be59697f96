"""A function in place of every provider. It answers on the wire, so the meter and budgets work as ever."""

import asyncio
import inspect
import json
import math
import re
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from runtree.errors import refusal
from runtree.metered.stand_ins import StandIn
from runtree_service.agents.decisions.agent import asking
from runtree_service.agents.model_book import BUILT_IN
from runtree_service.api.auth import is_loopback
from runtree_service.settings import Settings
from runtree_service.settings.tables import ModelTable, ProviderTable
from runtree_service.simulation import decisions

if TYPE_CHECKING:
    import httpx2

HOST = "model.invalid"
DEFAULT = ModelTable(id="simulated:model", input_price=1, output_price=1, context_window=200_000)
BYTES_PER_TOKEN = 4
BUDGET_NOTE = re.compile(r"\n\n\[Budget left: [^\]]*\]\Z")  # Only `messages` has it.
INLINE_FILE, FILE_TOKENS = re.compile(r'"data:[\w/]+;base64,[\w+/=]*"'), 1500  # An image or a PDF.


@dataclass(frozen=True)
class ToolCall:
    """What a stand-in returns to call a tool. Return a list to call several."""

    name: str
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ModelRequest:
    """What a model agent asks. `messages` are as Chat Completions has them, without the instructions."""

    agent: str
    instructions: str
    messages: list[dict[str, Any]]
    tools: list[str]
    question: str = ""  # For a decision: the name of its question, and the data.
    data: Any = None

    @property
    def prompt(self) -> str:
        """The user's latest message."""
        return next(_text(each) for each in reversed(self.messages) if each["role"] == "user")

    @property
    def results(self) -> list[str]:
        """Of the tools that have been called since that message."""
        asked = max(n for n, each in enumerate(self.messages) if each["role"] == "user")
        return [_text(each) for each in self.messages[asked:] if each["role"] == "tool"]


Reply = str | int | dict[Any, Any] | ToolCall | Sequence[ToolCall]
Model = Callable[[ModelRequest], Reply | Awaitable[Reply]]


def redirect(settings: Settings) -> None:
    """Models keep their names and prices, and need no key."""
    here = ProviderTable(api="openai-chat", base_url=f"http://{HOST}/v1", batch_api=True)
    settings.providers = dict.fromkeys([*BUILT_IN, *settings.providers, "simulated"], here)
    settings.models = {"simulated": DEFAULT, **settings.models}


def stand_in_for(agent: str, model: Model | None, on_failure: Callable[[BaseException], None]) -> StandIn:
    async def answer(host: str, request: "httpx2.Request | None") -> "httpx2.Response | None":
        if is_loopback(host):
            return None
        try:
            if request is None or model is None or host != HOST:
                raise AssertionError(
                    f"the agent {agent!r} asked a model at {host}, and in a simulation no such request "
                    "leaves the machine: give simulate() a function as `model`, or override the agent's own"
                )
            return await _answer(agent, model, request)
        except asyncio.CancelledError:
            raise
        except BaseException as error:  # `pytest.fail` raises no Exception.
            on_failure(error)
            raise refusal("NO_MODEL", str(error)) from error

    return answer


async def _answer(agent: str, model: Model, request: "httpx2.Request") -> "httpx2.Response":
    import httpx2  # Slow to import, and most tests need no model.

    body = json.loads(await request.aread())
    given = [each for each in body["messages"] if each["role"] in ("system", "developer")]
    said = [each for each in body["messages"] if each not in given]
    tools = [each["function"]["name"] for each in body.get("tools", ())]
    asked = asking.get()
    about = (asked.name, asked.data) if asked else ()
    reply = model(ModelRequest(agent, "\n".join(map(_text, given)), said, tools, *about))
    reply = await reply if inspect.isawaitable(reply) else reply
    if asked:
        delta, logprobs = decisions.delta_for(asked.question, reply)
    else:
        delta, logprobs = _delta(reply, f"call_{len(said)}"), None
    if not body.get("stream"):  # For a batch.
        whole, billed = _chunks(body, delta, logprobs)
        whole["choices"][0]["message"] = whole["choices"][0].pop("delta")
        return httpx2.Response(200, json=billed | whole | {"object": "chat.completion"})
    events = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in _chunks(body, delta, logprobs))
    return httpx2.Response(
        200, headers={"content-type": "text/event-stream"}, text=f"{events}data: [DONE]\n\n"
    )


def _delta(reply: Any, prefix: str) -> dict[str, Any]:
    if isinstance(reply, str | dict):
        return {"content": reply if isinstance(reply, str) else json.dumps(reply)}
    calls = reply if isinstance(reply, list | tuple) else [reply]
    if not (calls and all(isinstance(call, ToolCall) for call in calls)):
        raise TypeError(
            f"the function in place of a model must return text, a dict or ToolCalls, not {reply!r}"
        )
    functions = ({"name": call.name, "arguments": json.dumps(call.arguments)} for call in calls)
    return {
        "tool_calls": [
            {"index": n, "id": f"{prefix}_{n}", "type": "function", "function": function}
            for n, function in enumerate(functions)
        ]
    }


def _chunks(body: dict[str, Any], delta: dict[str, Any], logprobs: object) -> Iterator[dict[str, Any]]:
    cap = body.get("max_tokens") or body.get("max_completion_tokens") or math.inf
    read, written = _tokens(body["messages"]), _tokens(delta.get("content", delta))
    reason = "length" if written > cap else "tool_calls" if "tool_calls" in delta else "stop"
    written = int(min(written, cap))
    head = {"id": "simulated", "object": "chat.completion.chunk", "created": 1, "model": body["model"]}
    choice = {"index": 0, "delta": {"role": "assistant", **delta}, "finish_reason": reason}
    yield head | {"choices": [choice | {"logprobs": logprobs}]}
    usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    yield head | {"choices": [], "usage": usage}


def _tokens(value: object) -> int:
    text, files = INLINE_FILE.subn("", json.dumps(value, ensure_ascii=False))
    return math.ceil(len(text.encode()) / BYTES_PER_TOKEN) + files * FILE_TOKENS


def _text(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    text = content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
    return BUDGET_NOTE.sub("", text)
