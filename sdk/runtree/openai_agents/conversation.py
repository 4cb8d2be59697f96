"""In a conversation, a run of the framework's gets a session that holds the earlier turns."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Literal

import agents
from pydantic_core import to_jsonable_python

from runtree import adapters
from runtree.openai_agents.models import Models

ASKERS = ("user", "system", "developer")


class Turn:
    """One run's session. It is of no effect unless it `is_wanted`."""

    session_settings = None

    def __init__(self, agent: agents.Agent[Any], given: Any, models: Models, may_remember: bool) -> None:
        self.is_wanted = may_remember and adapters.can_remember()
        self._agent, self._dialect = agent, _Dialect(models)
        self.session_id = agent.name
        given = agents.ItemHelpers.input_to_new_input_list(given)
        # So much of the input is a history that the caller has passed.
        self._passed = max(
            (n + 1 for n, each in enumerate(given) if each.get("role") not in ASKERS), default=0
        )
        self._items: list[Any] = []
        self._memory: adapters.Memory | None = None
        self._is_open, self._failure = asyncio.Event(), list[Exception]()

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        if not self.is_wanted:
            yield
            return
        agent, has_history = self._agent, bool(self._passed)
        async with adapters.remember(
            agent.name, self._dialect, agent=agent, has_history=has_history
        ) as memory:
            self._memory = memory
            self._is_open.set()
            try:
                yield
            except agents.InputGuardrailTripwireTriggered:
                await self.clear_session()  # Or the guardrail would stop each later turn too.
                raise

    async def follow(self, result: agents.RunResultStreaming, loop: asyncio.Task[Any]) -> None:
        """Stays open around a streamed run, which has begun and waits for its history."""
        try:
            async with self.open():
                try:
                    await loop
                finally:
                    if any(each.output.tripwire_triggered for each in result.input_guardrail_results):
                        await self.clear_session()
        except Exception as error:
            if not self._is_open.is_set():  # The stream ends only by a failure in the framework's own task.
                self._failure.append(error)
                self._is_open.set()
                await loop
            raise

    def note_calls(self, reply: agents.ModelResponse) -> None:
        """The framework adds calls only with their results, but a turn may end before those."""
        if self._memory and any(item.type == "function_call" for item in reply.output):
            self._save([*self._items, *reply.to_input_items()])

    async def get_items(self, limit: int | None = None) -> list[Any]:
        await self._is_open.wait()
        if self._failure:
            raise self._failure[0]
        items = [*(self._memory.earlier if self._memory and not self._passed else ()), *self._items]
        return items if limit is None else items[max(len(items) - limit, 0) :]

    async def add_items(self, items: list[Any]) -> None:
        self._items += items
        self._save(self._items)

    async def pop_item(self) -> Any:
        item = self._items.pop() if self._items else None
        self._save(self._items)
        return item

    async def clear_session(self) -> None:
        self._items = []
        self._save([])

    def _save(self, items: list[Any]) -> None:
        if self._memory:
            self._memory.save(to_jsonable_python(items[self._passed :]))


class _Dialect:
    """The input items of the Responses API."""

    def __init__(self, models: Models) -> None:
        self._models = models

    def role(self, message: Any) -> Literal["user", "assistant", "tool"]:
        if message.get("role") in ASKERS:
            return "user"
        return "tool" if message.get("type") == "function_call_output" else "assistant"

    def text(self, message: Any) -> str:
        return " ".join(
            _words(message[f]) for f in ("name", "arguments", "content", "output") if message.get(f)
        )

    def say(self, role: Literal["user", "assistant"], text: str) -> Any:
        return {"role": role, "content": text}

    def close(self, messages: list[Any], note: str) -> list[Any]:
        closed: list[Any] = []
        unanswered: list[str] = []
        for message in [*messages, None]:
            if message is None or self.role(message) == "user":
                closed += [{"type": "function_call_output", "call_id": c, "output": note} for c in unanswered]
                unanswered = []
            elif message.get("type") == "function_call":
                unanswered.append(message["call_id"])
            elif self.role(message) == "tool" and message["call_id"] in unanswered:
                unanswered.remove(message["call_id"])
            closed.append(message)
        return closed[:-1]

    async def complete(self, instructions: str, text: str) -> str:
        return await self._models.complete(instructions, text)


def _words(content: Any) -> str:
    if isinstance(content, list):
        return " ".join(
            part.get("text") or part.get("refusal") or f"[{part.get('type')}]" for part in content
        )
    return str(content)
