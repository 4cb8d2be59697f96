"""Finds what a fork starts from. A tree has one chain of retries, so that no effect gets a second key."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from runtree.errors import refusal
from runtree.v1.event_pb2 import Spawned
from runtree.v1.run_pb2 import RUN_STATUS_COMPLETED, Run
from runtree.v1.run_service_pb2 import ForkRunRequest
from runtree.v1.store_pb2 import RetryClaimed, TurnClaimed
from runtree_projections.runs import RUNS
from runtree_service import schemas
from runtree_service.domain.commands.access import Caller
from runtree_service.domain.forks import forking
from runtree_service.domain.forks.originals import Original
from runtree_service.domain.rules.rules import Rules
from runtree_service.domain.streams.conversation import conversation_stream
from runtree_service.domain.tree.tree import Tree
from runtree_service.engine.reading.projector import Projector
from runtree_service.engine.reading.reader import Readers
from runtree_service.store import originals
from runtree_service.store.mapper import Entry
from runtree_service.store.store import Store


class NewTree(NamedTuple):
    """A root's terms and, for a fork, what it may reuse and the events that must be committed with it."""

    root: Spawned
    sources: Sequence[Original] = ()
    claims: Callable[[str], list[Entry]] = lambda run_id: []


class Forks:
    """Of racing retries one wins, as its claim goes in with its tree. The others then find and rejoin it."""

    def __init__(self, store: Store, readers: Readers, projector: Projector, rules: Rules) -> None:
        self._store = store
        self._readers = readers
        self._projector = projector
        self._rules = rules

    async def prepare(
        self, caller: Caller, request: ForkRunRequest, only_once: bool = False
    ) -> NewTree | str:
        """The new tree, or the id of the retry to rejoin. `only_once` rejoins one that has failed too."""
        store = self._store
        require = caller.require_may_rehearse if request.rehearsal else caller.require_may_change
        require(await self._readers.of(request.run_id).root(), request.run_id)
        tree_id, is_retry = request.run_id, not (request.at_sequence or request.rehearsal)
        forking.check(request, (await store.call(store.log.heads, [tree_id]))[tree_id])
        if only_once:
            if later := await store.call(store.log.retry_of, tree_id):
                return later
        elif is_retry:
            tree_id = await self._newest(tree_id)
            if tree_id != request.run_id and await self._stands(tree_id):
                return tree_id
        size = await store.call(originals.size, store.db, tree_id, request.at_sequence)
        forking.check_size(size, self._rules)
        if not request.at_sequence and await self._is_live(tree_id):
            await self._readers.of(tree_id).until(forking.require_ended)
        sources = await store.call(originals.for_new_fork, store.db, tree_id, request.at_sequence)
        return await self.new_tree(request, sources)

    async def new_tree(self, request: ForkRunRequest, sources: Sequence[Original]) -> NewTree:
        tree_id, is_retry = sources[0].source.stream, not (request.at_sequence or request.rehearsal)
        root = await schemas.patiently(forking.root_terms, request, sources, self._rules)
        turn = await self._turn(root, is_retry)

        def claims(run_id: str) -> list[Entry]:
            retry = [Entry(forking.retry_stream(tree_id), 1, RetryClaimed(run_id=run_id))]
            return [originals.reference(run_id, sources), *retry * is_retry, *turn(run_id)]

        return NewTree(root, sources, claims)

    async def _newest(self, tree_id: str) -> str:
        await self._projector.catch_up()
        while later := await self._store.call(self._store.log.retry_of, tree_id):
            tree_id = later
        return tree_id

    async def _stands(self, retry_id: str) -> bool:
        """Whether a retry is live or has completed."""

        def stands(tree: Tree) -> bool:
            return tree.run(retry_id).status == RUN_STATUS_COMPLETED or forking.is_under_way(tree)

        if await self._is_live(retry_id):
            return await self._readers.of(retry_id).read(stands)
        await self._projector.catch_up()  # The read model spares a fold of a tree that may be too large.
        sql = f"SELECT summary FROM {RUNS} WHERE run_id = ?"
        for row in await self._store.call(self._store.db.query, sql, retry_id):
            return Run.FromString(row["summary"]).status == RUN_STATUS_COMPLETED
        why = f"the tree was retried as {retry_id}, which has been pruned, so what that did is unknown"
        raise refusal("RUN_NOT_FOUND", why, "run_id")

    async def _is_live(self, tree_id: str) -> bool:
        return bool(await self._store.call(self._store.db.query, "SELECT 1 FROM trees WHERE id = ?", tree_id))

    async def _turn(self, root: Spawned, is_retry: bool) -> Callable[[str], list[Entry]]:
        """A retry of a conversation's last turn takes its place. Any other fork of a turn only reads it."""
        stream = conversation_stream(root, root.fork.conversation)
        read = self._store.log.read
        found = await self._store.call(read, stream, desc=True, limit=1) if root.fork.conversation else []
        if not found:
            return lambda run_id: []
        [(_, version, last)] = found
        if is_retry and last.run_id == root.fork.run_id:
            root.spec.conversation = root.fork.conversation
            return lambda run_id: [Entry(stream, version + 1, TurnClaimed(run_id=run_id))]
        return lambda run_id: [
            Entry(stream, version + 1, TurnClaimed(run_id=last.run_id, fork_run_id=run_id))
        ]
