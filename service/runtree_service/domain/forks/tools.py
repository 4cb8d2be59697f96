"""Finds a model's tool call in the original: the same tool and arguments, at the same occurrence."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from runtree.runs import call_key
from runtree.v1.event_pb2 import RunEvent, ToolCall, ToolFinished
from runtree_service.domain import workspace
from runtree_service.domain.forks import originals
from runtree_service.domain.forks.originals import PastRun
from runtree_service.domain.talk.transcript import UNKNOWN_OUTCOME, Transcript
from runtree_service.domain.tree.run import Run
from runtree_service.domain.tree.tree import Tree


class Earlier(NamedTuple):
    """What became of the call before, and the key that it has in any case."""

    result: ToolFinished | None = None  # One that succeeded, or that the model made good by calling again.
    key: str = ""
    outcome_unknown: bool = False


Identity = tuple[str, bytes]  # A tool, and a hash of its arguments.


class ToolCalls:
    """A run's tool calls, read from its events as they come."""

    def __init__(self) -> None:
        self.alike: dict[Identity, list[str]] = {}
        self.occurrences: dict[str, int] = {}  # By id, from 0.
        self.events: dict[str, list[RunEvent]] = {}  # By id.
        self.events_seen = 0

    @classmethod
    def of(cls, past: PastRun) -> "ToolCalls":
        calls = cls()
        calls.read(past.with_values(e) if e.HasField("model_responded") else e for e in past.outline)
        return calls

    def read(self, events: Iterable[RunEvent]) -> None:
        for event in events:
            self.events_seen += 1
            for call in event.model_responded.tool_calls:
                alike = self.alike.setdefault(_identity(call), [])
                self.occurrences[call.id] = len(alike)
                alike.append(call.id)
            if (
                call_id := event.tool_started.id
                or event.tool_finished.id
                or event.attempt_failed.tool_call_id
                or event.question_asked.tool_call_id
            ):
                self.events.setdefault(call_id, []).append(event)

    def fate(self, past: PastRun, identity: Identity, occurrence: int) -> Earlier:
        if occurrence >= len(alike := self.alike.get(identity, [])):
            return Earlier()
        kinds, key, end = Counter[str | None](), past.old_key(alike[occurrence]), None
        for event in self.events.get(alike[occurrence], ()):
            kinds[event.WhichOneof("kind")] += 1
            key = (past.retried and event.tool_started.key) or key
            end = event if event.HasField("tool_finished") else end
        if end is None:
            return Earlier(None, key, past.retried and kinds["tool_started"] > kinds["attempt_failed"])
        result = past.with_values(end).tool_finished
        later = (alike[n] for n in range(occurrence + 1, len(alike)))
        # What the sandbox refused then, it might now do to files that have moved on.
        if (
            not result.is_error
            or result.workspace_id
            or any(self._succeeded_after(each, end.sequence) for each in later)
        ):
            return Earlier(result)
        # Format 1 says it only in words.
        return Earlier(None, key, result.outcome_unknown or result.content == UNKNOWN_OUTCOME)

    def recorded(self, past: PastRun, identity: Identity, occurrence: int) -> ToolFinished | None:
        """What the tool or a person said to the call. A call that reached neither has no record."""
        for call_id in self.alike.get(identity, [])[occurrence : occurrence + 1]:
            events = self.events.get(call_id, [])
            if events and events[-1].HasField("tool_finished"):
                result = past.with_values(events[-1]).tool_finished
                return result if len(events) > 1 or not result.is_error else None
        return None

    def _succeeded_after(self, call_id: str, sequence: int) -> bool:
        events = [event for event in self.events.get(call_id, ()) if event.sequence > sequence]
        return any(event.HasField("tool_started") for event in events) and any(
            event.HasField("tool_finished") and not event.tool_finished.is_error for event in events
        )


class PastToolCalls(dict[PastRun, ToolCalls]):
    """Those of each original of a run."""

    def __missing__(self, past: PastRun) -> ToolCalls:
        calls = self[past] = ToolCalls.of(past)
        return calls


def earlier(tree: Tree, run: Run, call: ToolCall) -> Earlier:
    own = run[ToolCalls]
    own.read(run[Transcript].events[own.events_seen :])
    identity, occurrence = _identity(call), own.occurrences[call.id]
    pasts = originals.of(tree, run.terms)
    if run.terms.rehearsal:
        results = (run[PastToolCalls][past].recorded(past, identity, occurrence) for past in pasts)
        return Earlier(next((each for each in results if each is not None), None))
    found = [run[PastToolCalls][past].fate(past, identity, occurrence) for past in pasts]
    key = next(filter(None, (each.key for each in reversed(found))), "")
    if run.terms.key_prefix and not key:
        key = f"{run.terms.key_prefix}/{call_key('', f'the tool {call.name}', _parsed(call), occurrence + 1)}"
    result = next((each.result for each in found if each.result is not None), None)
    return Earlier(result, key, result is None and any(each.outcome_unknown for each in found))


def is_reused_turn(run: Run) -> bool:
    """Whether the model's latest reply is the original's, so that all before it is as it was."""
    return next(e.reused for e in reversed(run[Transcript].events) if e.HasField("model_responded"))


def stands_in_sandbox(tree: Tree, run: Run, result: ToolFinished) -> bool:
    """A new reply gets today's files. But it does not repeat an edit while they are still the original's."""
    is_untouched = workspace.version_of(tree) == tree.root.terms.fork.workspace_id
    return is_reused_turn(run) or (is_untouched and bool(result.changed_paths))


def _identity(call: ToolCall) -> Identity:
    return call.name, hashlib.sha256(_parsed(call)).digest()


def _parsed(call: ToolCall) -> bytes:
    try:
        text = json.dumps(json.loads(call.arguments), sort_keys=True)
    except (ValueError, RecursionError):
        text = call.arguments
    return text.encode(errors="surrogatepass")
