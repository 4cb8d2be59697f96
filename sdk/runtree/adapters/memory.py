"""Carries a framework's messages from one turn of a conversation to the next.

Each run of an agent begins with what the earlier turns left, and adds a stretch of its own.
"""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from runtree.adapters import summaries
from runtree.adapters.sections import in_step
from runtree.adapters.summaries import Dialect
from runtree.running.invoke import running
from runtree.v1.action_pb2 import Action
from runtree.v1.adapter_pb2 import Remembered

UNKNOWN_WINDOW, MIN_WINDOW = 32_768, 512
MAX_NAMESAKES = 16
# Each turn's start has a copy of every small change. Past this they are joined, and a large one is shared.
LOOSE_BYTES = 32 * 1024
NO_RESULT = (
    "That turn ended before this call's result was taken in, so it may or may not have had its effect."
)
NO_ANSWER = "[That turn ended here, with no answer.]"
REFUSALS = (400, 413, 422)
TOO_LONG = re.compile("context.(length|size|window)|too (long|large)", re.IGNORECASE)

_is_inside: ContextVar[bool] = ContextVar("is_inside_a_remembering_agent", default=False)


class Memory:
    """One run of an agent's. `earlier` has the messages of the earlier turns."""

    def __init__(self, history: "_History", dialect: Dialect) -> None:
        self.earlier = dialect.close(list(history.messages), NO_RESULT)
        self._history, self._dialect, self._stretch = history, dialect, history.new_stretch()

    def save(self, messages: Sequence[Any]) -> None:
        """Takes all that this run has added so far. Only what has changed is recorded."""
        self._history.write(self._stretch, list(messages))

    def replace(self, messages: Sequence[Any]) -> None:
        """For a framework that edits its history: these stand for all that has been remembered."""
        self._history.replace(list(messages))

    def _break_off(self, error: BaseException) -> None:
        dialect, own = self._dialect, self._history.saved.get(self._stretch, [])
        kept = list(own)
        while _is_refusal(error) and kept and dialect.role(kept[-1]) != "assistant":
            kept.pop()  # Or each later turn would be refused too.
        kept = dialect.close(kept, NO_RESULT) if kept else []
        is_open = kept and dialect.role(kept[-1]) != "assistant"
        self.save([*kept, dialect.say("assistant", NO_ANSWER)] if is_open else kept)
        self._history.learn(error, summaries.tokens(dialect, self.earlier + own))


def can_remember() -> bool:
    """Whether this is a turn of a conversation, outside any step and any remembering agent."""
    return running.get().journal.assignment.remembers and not (in_step() or _is_inside.get())


@asynccontextmanager
async def remember(
    name: str, dialect: Dialect, *, agent: object = None, has_history: bool = False
) -> AsyncIterator[Memory | None]:
    """Around a run of a framework's agent, and outside its section. None where there is nothing to carry.

    Several `agent` objects of one name are told apart by the order in which a turn first runs them.
    One whose first run in a turn `has_history` from its caller leaves the history to that caller.
    """
    journal = running.get().journal
    history = journal.kept(_Turn).history(name, agent, has_history) if can_remember() else None
    if history is None or history.is_the_callers:
        yield None
        return
    await history.prepare(dialect)
    memory, token = Memory(history, dialect), _is_inside.set(True)
    try:
        yield memory
    except BaseException as error:
        if not journal.scope.closed:
            memory._break_off(error)
        raise
    finally:
        _is_inside.reset(token)


class _History:
    """What one agent remembers."""

    def __init__(self, name: str, is_the_callers: bool) -> None:
        changes = [each for each in running.get().journal.assignment.memory if each.name == name]
        stretches: dict[int, list[Any]] = {}
        for change in changes:
            stretches.setdefault(change.stretch, [])[change.kept :] = json.loads(change.messages)
        self.name, self.is_the_callers = name, is_the_callers
        self.messages = [message for number in sorted(stretches) for message in stretches[number]]
        self.saved: dict[int, list[Any]] = {}  # This turn's stretches.
        self._stated = next((c.context_window for c in reversed(changes) if c.context_window), UNKNOWN_WINDOW)
        self._refused = min((c.refused_tokens for c in changes if c.refused_tokens), default=0)
        self._is_loose = sum(each.ByteSize() for each in changes if each.stretch) > LOOSE_BYTES
        self._stretches, self._changes = max(stretches, default=0), 0
        self._preparing, self._is_prepared = asyncio.Lock(), False
        if is_the_callers and self.messages:
            self.replace([])

    async def prepare(self, dialect: Dialect) -> None:
        async with self._preparing:
            if self._is_prepared:
                return
            window = min(self._stated, self._refused or self._stated)
            try:
                short = await summaries.shortened(self.name, dialect, self.messages, window)
            except Exception as error:
                self.learn(error, int(window * summaries.READ))
                raise
            if short is not self.messages or self._is_loose:
                self.replace(short)
            self._is_prepared = True

    def new_stretch(self) -> int:
        self._stretches += 1
        return self._stretches

    def write(self, stretch: int, messages: list[Any]) -> None:
        old, self.saved[stretch] = self.saved.get(stretch, []), messages
        shared = range(min(len(old), len(messages)))
        kept = next((n for n in shared if old[n] != messages[n]), len(shared))
        self._changes += 1  # Also if there is none, as messages with times may differ on replay.
        if not kept == len(old) == len(messages):
            self._send(Remembered(stretch=stretch, kept=kept), messages[kept:])

    def replace(self, messages: list[Any]) -> None:
        self.messages, self.saved, self._changes = messages, {}, self._changes + 1
        window = 0 if self._is_prepared else self._stated
        self._send(Remembered(context_window=window, refused_tokens=self._refused), messages)

    def learn(self, error: BaseException, tokens: int) -> None:
        """A refusal for size shows that the window is smaller than the server's settings say."""
        if _is_refusal(error) and TOO_LONG.search(str(error)):
            self._changes += 1
            self._refused = max(min(tokens, self._refused or tokens), MIN_WINDOW)
            self._send(Remembered(stretch=self.new_stretch(), refused_tokens=self._refused), [])

    def _send(self, change: Remembered, messages: list[Any]) -> None:
        journal, text = running.get().journal, json.dumps(messages, ensure_ascii=False, separators=(",", ":"))
        change.name, change.number = self.name, self._changes
        change.messages = journal.secrets.masked(text).encode(errors="backslashreplace").decode()
        journal.report(Action(remember=change))


@dataclass
class _Turn:
    """The histories that this turn has opened, and the agents of each name."""

    histories: dict[str, _History] = field(default_factory=dict)
    agents: dict[str, list[object]] = field(default_factory=dict)

    def history(self, name: str, agent: object, has_history: bool) -> _History | None:
        namesakes = self.agents.setdefault(name, [])
        place = next((n for n, each in enumerate(namesakes) if each is agent), len(namesakes))
        if place == MAX_NAMESAKES:
            return None
        if place == len(namesakes):
            namesakes.append(agent)
        if (key := f"{name[:50]} {place + 1}") not in self.histories:
            self.histories[key] = _History(key, has_history)
        return self.histories[key]


def _is_refusal(error: BaseException) -> bool:
    return getattr(error, "status_code", None) in REFUSALS
