"""Tells a model what is left of its budget, in a line at the very end of its request.

The reply keeps that line, and later requests have it in the same place. So each request still begins with
the last, which a provider's cache, signed thinking and the meter's counts all need. It is no event of the
transcript, so a retry finds its turns whatever its budget.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic_ai import messages as m

from runtree_service.agents.model.attachments import WORDS
from runtree_service.domain.budgets import kept
from runtree_service.domain.forks import originals
from runtree_service.domain.tree.run import Run
from runtree_service.domain.tree.tree import Tree

TOLD = "runtree_budget_note"  # A key of a reply's metadata.
OPENING = "\n\n[Budget left: "
LONG_CHARS = 1024  # A shorter prompt is not worth a block of its own.


def for_now(tree: Tree, run: Run) -> str:
    """A tenant's daily cap is not told, since it shows what other users spend."""
    if not run.under_budget or kept.of(run).closing_for or _is_only_for_rehearsal(tree, run):
        return ""
    tokens, cost = (max(each, 0) for each in kept.spendable(run))
    amounts = [f"{tokens:,.0f} tokens"] if tokens < math.inf else []
    amounts += [f"{cost:,.0f} micros (${cost / 1e6:,.4f})"] if cost < math.inf else []
    return f"{OPENING}{' and '.join(amounts)}]" if amounts else ""


def remember(response: m.ModelResponse, note: str) -> None:
    if note:
        response.metadata = {**(response.metadata or {}), TOLD: note}


def added(messages: Sequence[m.ModelMessage], newest: str) -> list[m.ModelMessage]:
    """`messages` take turns, and end with a request."""
    notes = [*((after.metadata or {}).get(TOLD, "") for after in messages[1:]), newest]
    return [
        _with_note(message, note) if note and isinstance(message, m.ModelRequest) else message
        for message, note in zip(messages, notes, strict=False)
    ]


def set_apart(messages: Sequence[m.ModelMessage], marks: bool) -> list[m.ModelMessage]:
    """Caches match whole blocks, so siblings share a long prompt only if their notes are no part of it."""

    def split(part: Any, is_newest: bool) -> Any:
        if not (isinstance(part, m.UserPromptPart) and isinstance(part.content, str)):
            return part
        prompt, opening, rest = part.content.rpartition(OPENING)
        is_worth = len(prompt) >= LONG_CHARS and prompt.strip()
        mark = [m.CachePoint()] if marks and is_newest else []
        return replace(part, content=[prompt, *mark, opening + rest]) if is_worth else part

    sent: Sequence[Any] = messages
    return [replace(each, parts=[split(p, each is sent[-1]) for p in each.parts]) for each in sent]


def _with_note(request: m.ModelRequest, note: str) -> m.ModelRequest:
    last: Any = request.parts[-1]
    text, *images = last.content if isinstance(last.content, list) else [last.content]
    last = replace(last, content=[text + note, *images] if images else text + note)
    metadata = request.metadata and request.metadata | {WORDS: request.metadata[WORDS] + note}
    return replace(request, parts=[*request.parts[:-1], last], metadata=metadata)


def _is_only_for_rehearsal(tree: Tree, run: Run) -> bool:
    """An eval's budget must not change what a model is asked."""
    if not run.terms.rehearsal or any(a.parent and a.terms.spec.HasField("budget") for a in run.lineage()):
        return False
    return not any(past.spec.HasField("budget") for past in originals.of(tree, tree.root.terms))
