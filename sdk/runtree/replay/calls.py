"""A call as the code makes it, and where a run's actions go."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from datetime import datetime
from typing import Protocol

from runtree.admission.permits import Permit
from runtree.replay.arguments import NO_ARGUMENTS, PART_BYTES, Arguments, Named
from runtree.replay.files import Shelf
from runtree.replay.old_digests import OldDigest
from runtree.tasks.branches import Branch
from runtree.v1.action_pb2 import Action, Grant, Outcome
from runtree.v1.event_pb2 import StepFinished
from runtree.v1.worker_service_pb2 import RecordedCall
from runtree.values import canonical, from_json
from runtree.values.files import Tray

QUESTION = "a question"

Wait = Callable[[], Awaitable[object]]


class Host(Protocol):
    """Where a run's actions go: the server itself, or a worker's line to it."""

    shelf: Shelf
    tray: Tray  # The journal sets it. The host stores the files in it before an action that names them.

    def send(self, action: Action) -> None: ...

    def attempt(self, step: "Call") -> AbstractAsyncContextManager[Permit]:
        """Entered once the step is admitted, and all that came before it is durable."""

    def now(self) -> datetime: ...

    def reconsider(self) -> None:
        """A step that waits to be admitted has turned out to be a clean-up."""

    async def find_secret(self, name: str, during: int) -> str | Wait:
        """Its value, or else what to wait for before looking again."""

    async def reserve(self, action: Action, permit: Permit) -> Grant:
        """Returns once it is granted and durable, or refused."""


@dataclass(slots=True, eq=False)
class Call:
    """It is a step if it has an `attempt`, and else it has an `action`."""

    label: str  # Its kind and name.
    arguments: Arguments = NO_ARGUMENTS
    action: Action | None = None
    # Makes one attempt, and gives the action that records it: `step`, or `retry`.
    attempt: Callable[["Call"], Awaitable[Action]] | None = None
    limit: str = ""
    reads_its_key: bool = False
    read_only: bool = False
    about: StepFinished | None = None  # What the record of a framework's model or tool call says of it.
    # Other ways in which it may be on record: as format 2 knew it, and as it was without `depends_on`.
    old_digest: Callable[[], OldDigest] | None = None
    all_arguments: Callable[[], Arguments] | None = None
    former_key: str = ""  # Of a draw, if calls have been added before it.

    # The journal sets the rest.
    key: str = ""
    branch: Branch | None = None
    cleans_up: bool = False  # It may run although its run is stopping.
    position: int = 0  # Counts the code's calls from 1.
    issued_at: float = 0
    wake: asyncio.Future[Outcome | None] | None = None  # None tells a step to run.
    site: tuple[str, int] | None = None  # Its file and line, if replay has no record of it.
    old: OldDigest | None = None
    number: int = 0
    record: RecordedCall | None = None
    twin: RecordedCall | None = None  # In the original of a fork.
    kept_digest: bytes = b""  # Its twin's, with that one's key, if they differ in what does not count.
    is_on_record: bool = False
    failures: int = 0
    step_key: str = ""  # If it has inherited one.
    permit: Permit | None = None  # Of its latest attempt.

    @property
    def digest(self) -> bytes:
        """As the log keeps it."""
        return self.kept_digest or self.arguments.looks + self.arguments.parts

    @property
    def recorded_key(self) -> str:
        """It differs from `key` if the call has kept its record through a change that does not count."""
        return (self.record and self.record.call_key) or self.key

    @property
    def landmark(self) -> bytes:
        """What the draws after it are known by. Not its key, which equal calls of two branches may swap."""
        return self.label.encode() + (self.record.call_digest if self.record else self.digest)[PART_BYTES:]

    @property
    def receives(self) -> bool:
        return self.action is not None and self.action.HasField("receive")

    def wake_with(self, outcome: Outcome | None) -> bool:
        """False if the code has cancelled it meanwhile."""
        if is_waiting := self.wake is not None and not self.wake.done():
            assert self.wake
            self.wake.set_result(outcome)
        return is_waiting

    def name(self, action: Action) -> Action:
        """Makes an action this call's."""
        action.call, action.call_label, action.call_digest = self.number, self.label, self.digest
        action.call_key = self.key
        if self.twin:
            action.original_key = self.twin.original_key
        return action


def arguments_of(action: Action) -> list[Named]:
    """What makes it the call that it is. Timeouts, lengths of sleeps, budgets and labels do not."""
    match action.WhichOneof("kind"):
        case "spawn":
            specs = [child.spec for child in action.spawn.children]
            schemas = [canonical(spec.output_schema_payload) for spec in specs]
            keys = [child.idempotency_key for child in action.spawn.children]
            options = [(s.agent, s.model, s.conversation, *s.tools) for s in specs]
            files = [[(each.file_id, each.name, each.media_type) for each in spec.files] for spec in specs]
            instructions = [spec.instructions for spec in specs]
            return [
                ("prompt", repr([spec.prompt for spec in specs])),
                ("params", repr([canonical(spec.params_payload) for spec in specs])),
                ("options", repr((schemas, keys, options))),
                *([("files", repr(files))] if any(files) else []),  # Older records have no such part.
                *([("instructions", repr(instructions))] if any(instructions) else []),
            ]
        case "cancel_children":
            return [("children", repr(tuple(action.cancel_children.child_run_ids)))]
        case "poll":
            return [("children", repr((*action.poll.child_run_ids, action.poll.return_when)))]
        case "send":
            send = action.send
            data = canonical(send.data_payload)
            return [("run_id", send.run_id), ("text", send.text), ("data", data), ("topic", send.topic)]
        case "receive":
            return [("topic", action.receive.topic)]
        case "ask" if action.ask.tool:
            return [("tool", action.ask.tool), ("arguments", from_json(action.ask.tool_arguments))]
        case "ask":
            return [("text", action.ask.text), ("schema", canonical(action.ask.schema_payload))]
    return []


def request(steps: list[Call]) -> Action:
    action = Action()
    for step in steps:
        step.is_on_record = True
        action.request.steps.add(
            call=step.number,
            call_label=step.label,
            call_digest=step.digest,
            call_key=step.key,
            original_key=step.twin.original_key if step.twin else "",
            opaque=step.arguments.opaque,
            read_only=step.read_only,
            about=step.about,
        )
    return action
