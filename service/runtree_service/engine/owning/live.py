"""A tree that this replica owns: it takes commands, commits their events, and only then tells of them."""

import asyncio
import json
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Concatenate, ParamSpec, TypeVar

from runtree.admission.in_flight import InFlight
from runtree.errors import RuntreeError
from runtree.v1.event_pb2 import RUNNER_CODE, RUNNER_JOB, RUNNER_MODEL, RunEvent, Spawned
from runtree.v1.store_pb2 import CommandReply
from runtree_service.clock import Clock, Timer
from runtree_service.domain.forks.originals import as_stored
from runtree_service.domain.rules.rules import carrier_of
from runtree_service.domain.tree.tree import Tree
from runtree_service.engine.owning.timers import Alarm, TextPace
from runtree_service.engine.owning.unstored import Storing
from runtree_service.engine.values import Values
from runtree_service.engine.waiting import Bell
from runtree_service.store.database import Changes, Refused
from runtree_service.store.mapper import Entry
from runtree_service.store.store import unavailable
from runtree_service.store.writer import Append, Writer

log = logging.getLogger("runtree.engine")

P = ParamSpec("P")
T = TypeVar("T")

IN_PROCESS = (RUNNER_CODE, RUNNER_MODEL, RUNNER_JOB)
# A step's record waits this long to share the run's next commit, unless someone needs it sooner.
STEP_SECONDS = 0.002
# So does what comes just before or after it.
STEP_KINDS = frozenset(
    {"steps_requested", "step_finished", "reservation_ended", "usage_reported", "remembered", "drawn"}
)
# How long a caller waits for a commit before it is told to try again.
COMMIT_SECONDS = 10
# A larger backlog goes in several commits. One command's events always stay together.
APPEND_BYTES = 8 * 1024 * 1024


class Listener:
    """Hears what happens to each tree that this replica owns."""

    def adopted(self, live: "LiveTree", crashed: bool) -> None:
        """The tree was read from the log. `crashed` is false if its last owner handed it over."""

    def committed(self, live: "LiveTree", events: Sequence[RunEvent]) -> None:
        """The tree in memory may already be ahead of these events."""

    def dropped(self, live: "LiveTree") -> None:
        """The tree has ended, goes to rest, or is about to be another replica's. It may be said twice."""

    def rested(self, live: "LiveTree") -> None:
        """Follows `dropped` for a tree that goes to rest. The log has all that is in memory."""


class LiveTree:
    """The one writer of a tree."""

    def __init__(
        self,
        tree: Tree,
        writer: Writer,
        clock: Clock,
        deltas_per_second: float,
        listeners: Sequence[Listener],
        values: Values,
    ) -> None:
        self.tree = tree
        self.durable = tree.version
        self.last_kinds: Sequence[str | None] = ()  # Of the last commit's events, for its listeners.
        self.commits = Bell()
        self.in_flight = InFlight()  # Its steps, tool calls and model calls in this process.
        self.lost = False  # What is in memory may now differ from the log.
        self.failure: BaseException | None = None  # Why the store did not take its last append.
        self.needs = _agents_for(run.terms for run in tree.runs.values())
        self.answering: set[str] = set()  # Inbox commands whose replies are not yet committed.
        self._writer = writer
        self._values = values
        self._storing: Storing | None = None
        self.clock = clock
        self._listeners = listeners
        self._companions: list[Entry] = []
        self._replies: dict[str, str] = {}
        self._cuts: list[tuple[int, int]] = []  # The versions and sizes at which a backlog is split.
        self._bytes_at_cut = self._bytes_taken = tree.bytes_ever
        self._taken: tuple[list[RunEvent], dict[str, str]] = ([], {})
        self._committing = self._leaving = False
        self._step_timer: Timer | None = None
        self._alarm = Alarm(clock, self.catch_up)
        self._text_pace = TextPace(clock, deltas_per_second, self._flush_text)

    def decide(self, command: Callable[Concatenate[Tree, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Runs a domain command. Tell nobody its answer before `committed()`."""
        self._require_not_lost()
        try:
            self.tree.advance(self.clock.now())
            return command(self.tree, *args, **kwargs)
        finally:
            self._follow_up()

    def catch_up(self) -> None:
        """Meets the deadlines that have passed, and sets the alarm for the next."""
        self.decide(lambda tree: None)

    async def committed(self) -> None:
        """Waits until all that has been decided so far is durable."""
        version = self.tree.version
        while self.durable < version:
            self._require_not_lost()
            self._commit()
            await self.commits.wait()

    async def committed_soon(self) -> None:
        """The same, for a caller who should rather try again than wait out an outage."""
        if self.durable < self.tree.version:
            try:
                async with asyncio.timeout(COMMIT_SECONDS):
                    await self.committed()
            except TimeoutError:
                raise (self._storing and self._storing.outage) or unavailable() from None

    def append_with(self, entries: Sequence[Entry]) -> None:
        """Other streams' events, which stand or fall with the tree's next commit."""
        self._companions += entries

    def reply(self, command_id: str, reply: CommandReply) -> None:
        self.answering.add(command_id)
        self._replies[command_id] = reply.SerializeToString().hex()
        self._follow_up()

    @property
    def staying(self) -> bool:
        return not (self._leaving or self.lost)

    @property
    def idle(self) -> bool:
        """Nothing is in flight, and the log has all that is in memory."""
        busy = self.in_flight or self.in_flight.draining or self.answering or self.tree.drafts
        return self.staying and self.durable == self.tree.version and not busy

    async def hand_over(self) -> None:
        """Stops the agents, and commits what they have done. Drain first, to cut no call short."""
        self._leaving = True
        self.tell(lambda listener: listener.dropped(self))
        if not self.lost:
            self._flush_text()
            await self.committed()
        self.close(lost=True)

    def rest(self) -> None:
        self.close(lost=True)
        self.tell(lambda listener: listener.rested(self))

    def close(self, lost: bool) -> None:
        self.lost = lost
        self._alarm.close()
        self._text_pace.close()
        if self._storing:
            self._storing.cancel()
        if self._step_timer:
            self._step_timer.cancel()
        self.commits.ring()
        self.tell(lambda listener: listener.dropped(self))

    def tell(self, news: Callable[[Listener], None]) -> None:
        for listener in self._listeners:
            try:
                news(listener)
            except Exception:  # The others must still hear it.
                log.exception("%s failed", type(listener).__name__, extra={"run_id": self.tree.id})

    def _require_not_lost(self) -> None:
        if isinstance(self.failure, RuntreeError):
            raise RuntreeError(self.failure.reason, self.failure.message)
        if self.lost:
            raise unavailable("the run is moving to another replica")

    def _follow_up(self) -> None:
        tree = self.tree
        if tree.bytes_ever - self._bytes_at_cut > APPEND_BYTES:
            self._cut()
        if not self._committing:
            if self._replies or not all(event.WhichOneof("kind") in STEP_KINDS for event in tree.pending):
                self._commit()
            elif tree.pending and not self._step_timer:
                self._step_timer = asyncio.get_running_loop().call_later(STEP_SECONDS, self._commit)
        if tree.drafts:
            self._text_pace.set()
        if tree.live and tree.deadlines:
            self._alarm.set(tree.deadlines[0][0])

    def _flush_text(self) -> int:
        streaming = len(self.tree.drafts)
        self.decide(Tree.flush_drafts)
        return streaming

    def _commit(self) -> None:
        if self._step_timer:
            self._step_timer.cancel()
            self._step_timer = None
        if self._committing:
            return
        self._committing = True
        if self.tree.unstored:
            self._cut()  # So that these events need not wait for later values too.
            self._storing = Storing(self._values, self.tree, self._append)
        else:
            self._append()

    def _cut(self) -> None:
        if not self._cuts or self._cuts[-1][0] < self.tree.version:
            self._cuts.append((self.tree.version, self.tree.bytes_ever))
            self._bytes_at_cut = self.tree.bytes_ever

    def _append(self, failure: RuntreeError | None = None) -> None:
        self._storing = None
        if failure:
            self._fail(failure)
        else:
            self._writer.append(self._take).add_done_callback(self._appended)

    def _fail(self, failure: BaseException) -> None:
        self.failure = failure
        self.close(lost=True)

    def _take(self) -> Append:
        tree, replies = self.tree, dict[str, str]()
        version, taken = self._cuts[0] if self._cuts else (tree.version, tree.bytes_ever)
        # A large value may have come since this was queued. Then the next commit stores it first.
        if self.lost or (tree.unstored and tree.unstored[0].sequence <= version):
            return Append([])
        del self._cuts[:1]
        count = version - self.durable
        if tree.beside:
            due = [tree.beside.pop(sequence) for sequence in list(tree.beside) if sequence <= version]
            self._companions += (Entry(stream, 1, first) for each in due for stream, first in each.items())
        size = taken - self._bytes_taken + sum(entry.message.ByteSize() for entry in self._companions)
        self._bytes_taken = taken
        events, tree.pending = tree.pending[:count], tree.pending[count:]
        if not tree.pending:
            replies, self._replies, self._bytes_at_cut = self._replies, {}, tree.bytes_ever
        entries = [Entry(tree.id, each.sequence, each) for each in as_stored(tree, events)] + self._companions
        self._taken, self._companions = (events, replies), []
        changes = Changes(owned=[tree.id] if self.durable else [], replies=replies)
        spawned = (event.spawned for event in events if event.HasField("spawned"))
        more = _agents_for(spawned) - self.needs
        self.needs |= more
        if not (tree.live or tree.pending):
            changes.ended.append(tree.id)
        elif more or not self.durable:
            changes.needs[tree.id] = json.dumps(sorted(self.needs))
            changes.tenants[tree.id] = tree.root.terms.tenant
        return Append(entries, changes, size)

    def _appended(self, append: asyncio.Future[None]) -> None:
        failure, self._committing = append.exception(), False
        if self.lost:
            return
        if failure:
            self._fail(failure)
            return
        (events, replies), self._taken = self._taken, ([], {})
        self.answering -= replies.keys()
        if events:
            self.durable = events[-1].sequence
            self.last_kinds = [event.WhichOneof("kind") for event in events]
            self.tell(lambda listener: listener.committed(self, events))
        self.commits.ring()
        if self.tree.live or self.tree.pending:
            self._follow_up()
        else:
            self.close(lost=False)

    @property
    def lost_its_claim(self) -> bool:
        """Another tree got the key or slot that this one was to be committed with."""
        return isinstance(self.failure, Refused) and self.tree.id not in self.failure.streams


def _agents_for(runs: Iterable[Spawned]) -> set[str]:
    return {carrier_of(terms.spec) for terms in runs if terms.runner in IN_PROCESS}
