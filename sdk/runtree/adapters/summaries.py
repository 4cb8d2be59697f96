"""Shortens what a framework's agent remembers, when that nears its model's window."""

import json
from functools import partial
from typing import Any, Literal, Protocol

from runtree.adapters.calls import model_call
from runtree.errors import RuntreeError
from runtree.runs import MAX_VALUE_BYTES, SUMMARY_HEADING, SUMMARY_INSTRUCTIONS

Role = Literal["user", "assistant", "tool"]

BYTES_PER_TOKEN = 3  # Prose has about four.
# Shares of the window: a history that is too long, its end that stays as it is, a summary, one call's input.
FULL, KEPT, SUMMARY, READ = 0.6, 0.15, 0.15, 0.7
# Files hardly count as text, but have to be stored.
FULL_BYTES = MAX_VALUE_BYTES // 4


class Dialect(Protocol):
    """A framework's messages, each of which is JSON data."""

    def role(self, message: Any) -> Role:
        """A history can be cut before a user's message, so one that has a tool's result is the tool's."""

    def text(self, message: Any) -> str:
        """Its words, with its tool calls and results."""

    def say(self, role: Literal["user", "assistant"], text: str) -> Any:
        """A new message."""

    def close(self, messages: list[Any], note: str) -> list[Any]:
        """The same, with `note` as the result of each tool call that has none."""

    async def complete(self, instructions: str, text: str) -> str:
        """Asks the agent's model, with no tools, under a `Meter`."""


def tokens(dialect: Dialect, messages: list[Any]) -> int:
    return sum(len(_bytes(dialect.text(message))) for message in messages) // BYTES_PER_TOKEN


async def shortened(name: str, dialect: Dialect, messages: list[Any], window: int) -> list[Any]:
    """The very same list, if it fits."""
    if _share(dialect, messages, window) <= FULL:
        return messages
    cut, share = len(messages), 0.0
    for at in reversed(range(len(messages))):
        if (share := share + _share(dialect, [messages[at]], window)) > KEPT:
            break
        cut = at if dialect.role(messages[at]) == "user" else cut
    text = _bytes("\n".join(f"{dialect.role(each)}: {dialect.text(each)}" for each in messages[:cut]))
    summary, size = "", int(window * READ * BYTES_PER_TOKEN)
    for start in range(0, len(text), size):
        so_far = summary and f"{SUMMARY_HEADING}{summary}\n\n"
        ask = partial(
            _summarise, dialect, so_far + text[start : start + size].decode(errors="ignore"), window
        )
        summary = await model_call("summary", ask, streams=False, known_by={"memory": name})
    return [
        dialect.say("user", SUMMARY_HEADING + summary),
        dialect.say("assistant", "Noted."),
        *messages[cut:],
    ]


async def _summarise(dialect: Dialect, text: str, window: int) -> str:
    most = int(window * SUMMARY)
    instructions = f"{SUMMARY_INSTRUCTIONS} Use at most {min(most // 3, 1500)} words."
    if not (summary := (await dialect.complete(instructions, text)).strip()):
        raise RuntreeError("MODEL_ERROR", "the model gave an empty summary of the conversation")
    return _bytes(summary)[: most * BYTES_PER_TOKEN].decode(errors="ignore")


def _share(dialect: Dialect, messages: list[Any], window: int) -> float:
    return max(tokens(dialect, messages) / window, FULL * len(json.dumps(messages)) / FULL_BYTES)


def _bytes(text: str) -> bytes:
    return text.encode(errors="replace")
