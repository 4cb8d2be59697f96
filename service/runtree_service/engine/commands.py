"""Takes a command to the replica that owns its tree."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

from google.protobuf.message import Message

from runtree.errors import NotFound, RuntreeError, Unavailable, from_proto
from runtree.runs import tree_of
from runtree.v1.run_service_pb2 import CancelRunResponse, ResumeRunResponse
from runtree.v1.store_pb2 import Command, CommandReply
from runtree_service import schemas
from runtree_service.domain.commands import claims, commands
from runtree_service.domain.commands.responses import response_to
from runtree_service.domain.lifecycle import lifecycle
from runtree_service.domain.questions import questions
from runtree_service.domain.rules.rules import Rules
from runtree_service.domain.tree.run import already_over
from runtree_service.domain.tree.tree import Tree
from runtree_service.engine.continuing import recall_message
from runtree_service.engine.daily_caps import DailyCaps
from runtree_service.engine.owning.live import LiveTree
from runtree_service.engine.owning.owner import Owner
from runtree_service.engine.reading.past import PastRuns
from runtree_service.engine.reading.reader import Readers
from runtree_service.engine.tasks import Tasks
from runtree_service.engine.waiting import Bell
from runtree_service.errors import internal
from runtree_service.lanes import in_lane, workers_of
from runtree_service.store import run_rows
from runtree_service.store.inbox import TreeState
from runtree_service.store.run_rows import RunRow
from runtree_service.store.store import Store, unavailable

log = logging.getLogger("runtree.engine")

# Long enough to outlast a takeover.
FORWARD_SECONDS = 20
# A larger response does not go through the inbox.
RESPONSE_BYTES = 4 * 2**20


class Commands:
    """Decides those for this replica's trees, and sends the others through the inbox."""

    def __init__(
        self,
        owner: Owner,
        store: Store,
        readers: Readers,
        past: PastRuns,
        caps: DailyCaps,
        rules: Rules,
        wake: Callable[[str], Awaitable[None]],
        hand_over_soon: Callable[[LiveTree], None],
        replies: Bell,
        tasks: Tasks,
    ) -> None:
        self._replies = replies
        self._owner = owner
        self._store = store
        self._readers = readers
        self._past = past
        self._caps = caps
        self._rules = rules
        self._wake = wake
        self._hand_over_soon = hand_over_soon
        self._tasks = tasks
        self._deciding: set[str] = set()  # Inbox commands.

    async def send(self, command: Command) -> CommandReply:
        """Has the tree's owner decide, and returns once the outcome is durable."""
        decision = schemas.Decision()
        try:
            return await decision.complete(lambda: self._send(command, decision))
        except NotFound:
            question = questions.number_of(command.answer.question_id)
            if not (tree := await self._readers.of(command.run_id).earlier(question)):
                raise
        # All that an earlier segment has is over, so this records nothing.
        return self._with_response(commands.handle(tree, command, self._rules, {}), tree, command)

    async def _send(self, command: Command, decision: schemas.Decision) -> CommandReply:
        store = self._store
        store.require_available()
        if not (live := await self._prepare(command)):
            state = await store.call(store.inbox.tree_state, tree_of(command.run_id))
            if state is TreeState.RESTING:
                await self._wake(tree_of(command.run_id))
            if not (live := await self._prepare(command)):
                return await self._forward(command, state)
        reply = decision.attempt(self._decide, live, command)
        await live.committed_soon()
        return _unless_refused(reply)

    async def answer_inbox(self) -> None:
        """Each command has a task, so that one which waits holds up no other."""
        trees, store = self._owner.trees, self._store
        # A reply that commits during the query can still look unanswered in its result.
        busy = self._deciding.union(*(live.answering for live in trees.values() if live.answering))
        for command_id, command in await store.call(store.inbox.unanswered, store.lease.id):
            if command_id not in busy and (live := trees.get(tree_of(command.run_id))):
                self._deciding.add(command_id)
                tenant = live.tree.root.terms.tenant
                with in_lane(workers_of(tenant) if command.worker_id else tenant):
                    self._tasks.start(self._answer(command_id, command))

    async def _answer(self, command_id: str, command: Command) -> None:
        async def answer() -> None:
            if live := await self._prepare(command):
                reply = decision.attempt(self._decide, live, command)
                live.reply(command_id, self._with_response(reply, live.tree, command))

        decision = schemas.Decision()
        try:
            await decision.complete(answer)
        finally:
            self._deciding.discard(command_id)

    async def _prepare(self, command: Command) -> LiveTree | None:
        """Reads what the decision needs. None if that is for another owner, or for the next."""
        for action in command.act.actions:
            if action.HasField("reserve"):
                await self._rules.models.prepare(action.reserve)
        live = self._owner.trees.get(tree_of(command.run_id))
        spawns = [action.spawn for action in command.act.actions if action.HasField("spawn")]
        for spawn in [command.spawn] if command.HasField("spawn") else spawns:
            if live:
                await self._past.read(live.tree.root.terms.tenant, spawn)
        if live and live.staying and self._rules.tenant(live.tree.root.terms.tenant).cap:
            with suppress(RuntreeError):  # The decision will say why.
                await self._caps.hold(live, *claims.to_hold(live.tree, command, self._rules))
        if live and command.HasField("send"):  # Last, since what it finds holds only until the next wait.
            await recall_message(self._store, command, live)
        return live if live and live.staying else None

    def _decide(self, live: LiveTree, command: Command) -> CommandReply:
        tenant = live.tree.root.terms.tenant
        if command.reload:
            self._hand_over_soon(live)
        try:
            return live.decide(commands.handle, command, self._rules, self._past.known(tenant))
        except Unavailable:
            raise
        except RuntreeError as error:
            return CommandReply(error=error.to_proto())
        except Exception:
            log.exception("a command failed", extra={"run_id": command.run_id})
            if command.HasField("act"):  # Its code would wait for an outcome that never comes.
                live.decide(lifecycle.fail, live.tree.run(command.run_id), internal().to_proto())
                return CommandReply(halted=True)  # The worker's other runs go on.
            return CommandReply(error=internal().to_proto())

    async def _forward(self, command: Command, state: TreeState) -> CommandReply:
        store = self._store
        if state is not TreeState.ENDED:
            deadline = store.clock.monotonic() + FORWARD_SECONDS
            command_id = await store.call(store.inbox.send, command, FORWARD_SECONDS)
            while state is not TreeState.ENDED:
                if store.clock.monotonic() > deadline:
                    raise unavailable("the replica that owns the run is not answering")
                rung = self._replies.rung
                reply, state = await store.call(store.inbox.collect, command_id)
                if reply is not None:
                    return _unless_refused(reply)
                if state is TreeState.RESTING:  # Its owner may have left it without seeing the command.
                    await self._wake(tree_of(command.run_id))
                await self._replies.wait(rung, timeout=0 if state is TreeState.ENDED else 0.25)
        return await self._on_ended(command)

    async def _on_ended(self, command: Command) -> CommandReply:
        def handle(tree: Tree) -> CommandReply:
            if tree.live:
                raise unavailable("the run has no owner yet")
            return self._with_response(commands.handle(tree, command, self._rules, {}), tree, command)

        reader = self._readers.of(command.run_id)
        await recall_message(self._store, command)
        if (
            (row := await reader.row())
            and row.last_sequence
            and (found := await self._from_row(row, command))
        ):
            return CommandReply(response=found.SerializeToString())
        return await reader.read_latest(handle)

    async def _from_row(self, row: RunRow, command: Command) -> Message | None:
        """The response for an ended run of a large tree. None if it needs the tree, as a repeat may."""
        store, key = self._store, command.send.idempotency_key
        match command.WhichOneof("kind"):
            case "send" | "pause":
                if command.HasField("earlier") or await store.call(
                    store.log.has_message, tree_of(row.run_id), key
                ):
                    return None
                raise already_over(row.run_id, "ended")
            case "resume":
                return ResumeRunResponse(run=row.summary)
            case "cancel" if result := await store.call(run_rows.result, store.db, row):
                return CancelRunResponse(result=result)
        return None

    def _with_response(self, reply: CommandReply, tree: Tree, command: Command) -> CommandReply:
        """For a sender that does not have the tree."""
        with suppress(RuntreeError):  # The sender will read the tree, and meet that itself.
            response = (
                None if reply.HasField("error") else response_to(tree, command, reply.call, self._rules)
            )
            if response and response.ByteSize() <= RESPONSE_BYTES:
                reply.response = response.SerializeToString()
        return reply


def _unless_refused(reply: CommandReply) -> CommandReply:
    if reply.HasField("error"):
        raise from_proto(reply.error)
    return reply
