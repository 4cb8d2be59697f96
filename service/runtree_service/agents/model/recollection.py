"""Rebuilds a run's model calls from the log, with the code that made them, and checks each by its hash."""

import json
from bisect import bisect_right
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from operator import attrgetter

from pydantic_ai import messages as m

from runtree.errors import NotFound, refusal
from runtree.runs import tree_of
from runtree.v1.event_pb2 import ModelInput, ModelSetup, RunEvent
from runtree.v1.model_call_pb2 import GetModelCallResponse, ModelMessage
from runtree_service.agents.model import history, inputs, step_calls, summaries, thoughts
from runtree_service.agents.model.inputs import UNCUT, Plain
from runtree_service.agents.model.memory import Memory, Said
from runtree_service.agents.model.step_calls import StepCall
from runtree_service.domain.fold import fold
from runtree_service.domain.tree.tree import Tree, not_found

EventsOf = Callable[[str], Awaitable[list[RunEvent]]]

OLDER = "the run is from before instructions and tools were recorded"
PRUNED = "it was reused from a tree that has been pruned"
TOO_LARGE = "its instructions and tools were too large to record"
DIFFERENT = "its messages are not those that were sent, as after a prune of earlier turns"


@dataclass
class ModelCall:
    """One attempt. With neither a reply nor an error, it is still under way."""

    sequence: int
    model: str
    summary: bool = False
    by_step: bool = False
    reused_from: str = ""  # The run that really made it.
    incomplete: str = ""  # Why this is not all that was sent.
    instructions: str = ""
    tools: list[Plain] = field(default_factory=list)
    messages: list[Plain] = field(default_factory=list)
    reply: Plain | None = None
    error: str = ""


class Recollection:
    """`events_of` gives all the events of a tree, by its id."""

    def __init__(self, events_of: EventsOf) -> None:
        self._events_of = events_of
        self._memory = Memory()
        self._originals: dict[str, list[ModelCall]] = {}  # Retries of retries all name the same ones.

    async def calls(self, run_id: str, only: int = 0) -> AsyncIterator[ModelCall]:
        """With `only`, no call but the one at that sequence gets its messages."""
        events = await self._events_of(tree_of(run_id))
        own = [event for event in events if event.run_id == run_id]
        if not own:
            raise not_found(run_id)
        async for call in self._by_the_model_loop(events, own, only):
            yield call
        for sequence, maker, made in await self._by_steps(own):
            request = made.request() if only in (0, sequence) else {}
            call = ModelCall(sequence, made.model, by_step=True, reused_from=maker, **request)
            yield replace(call, reply=made.reply, error=made.error)

    async def _by_steps(self, own: list[RunEvent]) -> list[tuple[int, str, StepCall]]:
        """Each with its sequence in this run, and the run that made it if it is reused."""
        calls, originals = step_calls.of(own), dict[str, tuple[str, list[StepCall]]]()
        for run_id in own[0].spawned.original_run_ids if any(call.is_reused for call in calls) else ():
            with suppress(NotFound):
                theirs = [event for event in await self._events_of(tree_of(run_id)) if event.run_id == run_id]
                for call in step_calls.of(theirs):
                    if call.key and call.reply and not call.is_reused:
                        maker, made = originals.setdefault(call.key, (run_id, []))
                        made += [call] * (maker == run_id)
        found = []
        for call in calls:
            unknown = "", [call] * bool(call.reply or not call.is_reused)
            maker, made = originals.get(call.key, unknown) if call.is_reused else unknown
            found += [(call.sequence, maker, each) for each in made]
        return found

    async def _by_the_model_loop(
        self, events: list[RunEvent], own: list[RunEvent], only: int
    ) -> AsyncIterator[ModelCall]:
        run_id = own[0].run_id
        sent = (event.model_requested.input for event in events)
        setups = {each.setup_digest: each.setup for each in sent if each.HasField("setup")}
        terms, tree = own[0].spawned, fold(tree_of(run_id))
        originals = await self._answered(list(terms.original_run_ids))
        call, summary = None, ""

        def as_of(sequence: int) -> Tree:
            start, stop = (
                bisect_right(events, at, key=attrgetter("sequence")) for at in (tree.version, sequence)
            )
            return tree.fold(events[start:stop])

        for event in own:
            if event.HasField("model_requested"):
                if call:
                    yield call
                given = event.model_requested.input
                call = ModelCall(event.sequence, event.model_requested.model, given.HasField("summary"))
                if only in (0, event.sequence):
                    then = as_of(given.as_of_sequence or event.sequence)
                    messages = await self._messages(then, run_id, given, summary)
                    _complete(call, messages, given, setups.get(given.setup_digest))
            elif event.HasField("model_failed") and call:
                call.error = event.model_failed.message
            elif reply := _reply(event):
                summary = event.summarized.text or summary  # A filtered one has none.
                if call and not event.reused:
                    call.reply = reply
                    continue
                if call:
                    yield call
                if same := originals.get(inputs.digest(reply)):
                    call = replace(same.popleft(), sequence=event.sequence)
                    continue
                call = ModelCall(event.sequence, terms.spec.model, event.HasField("summarized"), reply=reply)
                call.reused_from, call.incomplete = terms.original_run_ids[0], PRUNED
                if not call.summary and only in (0, event.sequence):
                    then = as_of(event.sequence - 1)
                    messages = await self._messages(then, run_id, ModelInput(tidied=True), "")
                    call.messages = inputs.plain(messages)
        if call:
            yield call

    async def _answered(self, run_ids: list[str]) -> dict[str, deque[ModelCall]]:
        """These runs' calls, by their replies."""
        calls: dict[str, deque[ModelCall]] = {}
        for run_id in run_ids:
            if run_id not in self._originals:
                with suppress(NotFound):
                    self._originals[run_id] = [call async for call in self.calls(run_id) if not call.by_step]
            for call in self._originals.get(run_id, ()):
                call.reused_from = call.reused_from or run_id
                calls.setdefault(inputs.digest(call.reply), deque()).append(call)
        return calls

    async def _messages(
        self, tree: Tree, run_id: str, given: ModelInput, summary: str
    ) -> list[m.ModelMessage]:
        run, reply_bytes = tree.run(run_id), given.reply_bytes or UNCUT
        before = await self._memory.before(tree, run, self._read, reply_bytes)
        if not given.HasField("summary"):
            return inputs.messages(run, before, given)
        piece = given.summary
        text = summaries.source(run, before, reply_bytes, piece.through_sequence)
        return summaries.messages(summary if piece.start else "", text, piece)

    async def _read(self, run_id: str, view: Callable[[Tree], Said]) -> Said:
        return view(fold(tree_of(run_id), await self._events_of(tree_of(run_id))))


async def recall(events_of: EventsOf, run_id: str, sequence: int) -> GetModelCallResponse:
    async for call in Recollection(events_of).calls(run_id, only=sequence):
        if call.sequence == sequence:
            return GetModelCallResponse(
                setup=ModelSetup(instructions=call.instructions, tools=json.dumps(call.tools)),
                messages=[ModelMessage(**message) for message in call.messages],
                reply=ModelMessage(**call.reply) if call.reply else None,
                incomplete=call.incomplete,
            )
    raise refusal("INVALID_FIELD", f"run {run_id} has no model call at event {sequence}", "sequence")


def _complete(
    call: ModelCall, messages: list[m.ModelMessage], given: ModelInput, setup: ModelSetup | None
) -> None:
    """The hash is of the messages before they were given ids that this model takes."""
    sent = thoughts.sendable(messages, [], call.model, is_bound=False)[0] if given.tidied else messages
    call.messages = inputs.plain(sent)
    if setup is None:
        call.incomplete = TOO_LARGE if given.setup_digest else OLDER
        return
    call.instructions, call.tools = setup.instructions, json.loads(setup.tools)
    if inputs.digest(inputs.plain(messages)) != given.messages_digest:
        call.incomplete = DIFFERENT


def _reply(event: RunEvent) -> Plain | None:
    if event.HasField("summarized"):
        return {"role": "assistant", "content": event.summarized.text.partition(summaries.ENDING)[0]}
    if event.HasField("model_responded"):
        return inputs.plain([history.response_of(event.model_responded)])[0]
    return None
