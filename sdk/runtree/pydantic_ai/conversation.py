"""Gives a run of an agent the messages of the conversation's earlier turns, and keeps its own."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any, Literal

from pydantic_ai import ModelRequestNode, RunContext
from pydantic_ai import messages as m
from pydantic_ai.models import Model, ModelRequestParameters

from runtree import adapters
from runtree.pydantic_ai.model import metered


class Turn:
    """One run of an agent, in a conversation."""

    def __init__(self, memory: adapters.Memory, ctx: RunContext[Any]) -> None:
        self._memory, self._ctx, self._count = memory, ctx, 0

    async def recall(self) -> None:
        """The system prompts are today's, as in a run that has no history."""
        ctx = self._ctx
        if ctx.messages or not (earlier := _load(self._memory.earlier)):
            return
        assert ctx.agent and isinstance(ctx.model, Model)
        system = await ctx.agent.system_prompt_parts(deps=ctx.deps, model=ctx.model, prompt=ctx.prompt)
        ctx.messages[:] = [m.ModelRequest(system), *earlier] if system else earlier

    def reach(self, ctx: RunContext[Any], node: object) -> None:
        """A request joins the history only as it is sent, and it may have tools' results."""
        self._ctx = ctx
        self._save([*self._own(), node.request] if isinstance(node, ModelRequestNode) else self._own())

    def end(self) -> None:
        if len(own := self._own()) >= self._count:
            self._save(own)

    def _own(self) -> list[m.ModelMessage]:
        return [message for message in self._ctx.messages if message.run_id == self._ctx.run_id]

    def _save(self, messages: list[m.ModelMessage]) -> None:
        self._count = len(messages)
        if messages and getattr(messages[-1], "finish_reason", None) == "content_filter":
            messages = messages[:-2]  # With what it answers, or the filter would stop each later turn too.
        self._memory.save(_dump(messages))


@asynccontextmanager
async def turn(name: str, ctx: RunContext[Any], stream: bool) -> AsyncIterator[Turn | None]:
    dialect = _Dialect(ctx, stream)
    async with adapters.remember(name, dialect, agent=ctx.agent, has_history=bool(ctx.messages)) as memory:
        own = Turn(memory, ctx) if memory else None
        try:
            yield own
        finally:
            if own:
                own.end()


class _Dialect:
    def __init__(self, ctx: RunContext[Any], stream: bool) -> None:
        self._model, self._stream = ctx.model, stream

    def role(self, message: Any) -> Literal["user", "assistant", "tool"]:
        if message["kind"] == "response":
            return "assistant"
        return "user" if all(part["part_kind"] == "user-prompt" for part in message["parts"]) else "tool"

    def text(self, message: Any) -> str:
        fields = ("tool_name", "args", "content")
        return "\n".join(
            " ".join(_words(part[f]) for f in fields if part.get(f)) for part in message["parts"]
        )

    def say(self, role: Literal["user", "assistant"], text: str) -> Any:
        is_user = role == "user"
        return _dump(
            [m.ModelRequest.user_text_prompt(text) if is_user else m.ModelResponse([m.TextPart(text)])]
        )[0]

    def close(self, messages: list[Any], note: str) -> list[Any]:
        closed = _dump(m.repair_messages(_load(messages)))
        for part in (part for message in closed for part in message["parts"]):
            if part.get("outcome") == "interrupted":
                part["content"] = note
        return closed

    async def complete(self, instructions: str, text: str) -> str:
        assert isinstance(self._model, Model)
        request = m.ModelRequest([m.SystemPromptPart(instructions), m.UserPromptPart(text)])
        reply = await metered(self._model, self._stream).request([request], None, ModelRequestParameters())
        return reply.text or ""


def _words(content: Any) -> str:
    if isinstance(content, list):
        return " ".join(map(_words, content))
    return (
        f"[{content['media_type']}]"
        if isinstance(content, dict) and "media_type" in content
        else str(content)
    )


def _dump(messages: Sequence[m.ModelMessage]) -> list[Any]:
    """Without what belongs to one run, or to the agent's definition."""
    kept: list[m.ModelMessage] = []
    for message in messages:
        if isinstance(message, m.ModelRequest):
            parts = [part for part in message.parts if not isinstance(part, m.SystemPromptPart)]
            message = replace(message, parts=parts, instructions=None)
        if message.parts:
            kept.append(replace(message, run_id=None))
    return list(m.ModelMessagesTypeAdapter.dump_python(kept, mode="json", fallback=str))


def _load(messages: list[Any]) -> list[m.ModelMessage]:
    return m.ModelMessagesTypeAdapter.validate_python(messages)
