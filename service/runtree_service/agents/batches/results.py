"""Keeps this replica's trees and their calls' rows in step: wakes runs, and withdraws stopped ones' calls."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import partial

from runtree.v1.event_pb2 import HeldUp, RunEvent
from runtree_service.domain.calls import batched
from runtree_service.domain.commands import metering
from runtree_service.domain.lifecycle import lifecycle, wall
from runtree_service.domain.rules.rules import Rules
from runtree_service.domain.tree.run import Run
from runtree_service.engine.owning.live import Listener, LiveTree
from runtree_service.engine.tasks import Tasks
from runtree_service.engine.waiting import Bell
from runtree_service.store import batch_calls
from runtree_service.store.batch_calls import Call
from runtree_service.store.store import Store

REST_SECONDS = 0.02  # Between rounds, so that each does the work of many commits.
KINDS = ("held_up", "stopping", "model_responded", "model_failed")


class BatchResults(Listener):
    """A tree whose calls are in batches can rest."""

    def __init__(
        self, trees: Mapping[str, LiveTree], store: Store, rules: Rules, results: Bell, calls: Bell
    ) -> None:
        self._trees, self._store, self._rules = trees, store, rules
        self._results, self._calls = results, calls
        self._unwanted: set[Call] = set()  # The store has yet to hear of it.

    def start(self, tasks: Tasks, wake: Callable[[str], Awaitable[None]], every: float) -> None:
        tasks.repeat(partial(self._round, wake), self._results, every, REST_SECONDS)

    def may_rest(self, live: LiveTree) -> bool:
        return not any(call.tree_id == live.tree.id for call in self._unwanted)

    def adopted(self, live: LiveTree, crashed: bool) -> None:
        self._note(live, live.tree.runs.values())

    def committed(self, live: LiveTree, events: Sequence[RunEvent]) -> None:
        for event, kind in zip(events, live.last_kinds, strict=True):
            if kind in KINDS:
                self._note(live, [live.tree.runs[event.run_id]])

    def _note(self, live: LiveTree, runs: Iterable[Run]) -> None:
        for run in runs:
            if run.terms.spec.batch:
                if run.done and (call := batched.of(run)):
                    self._unwanted.add(Call(call.batch.id, live.tree.id, run.id))
                self._results.ring()
                self._calls.ring()

    async def _round(self, wake: Callable[[str], Awaitable[None]]) -> None:
        store = self._store
        if unwanted := list(self._unwanted):
            await self._withdraw(unwanted)
        over, resting = list[str](), dict[str, None]()
        for call, is_live in await store.call(batch_calls.finished, store.db, store.lease.id):
            if is_live and call.tree_id not in self._trees:
                resting[call.tree_id] = None
            elif not is_live or await self._deliver(self._trees[call.tree_id], call):
                over.append(call.id)
        if over:
            await store.call(batch_calls.remove, store.db, over)
        for tree_id in resting:
            await wake(tree_id)

    async def _withdraw(self, calls: list[Call]) -> None:
        stopped = [call for call in calls if await self._is_stopped(call)]
        await self._store.call(batch_calls.withdraw, self._store.db, stopped)
        self._unwanted -= set(calls)

    async def _is_stopped(self, call: Call) -> bool:
        """Durably. A tree that has been lost meanwhile is left to its next owner."""
        run = live.tree.runs.get(call.run_id) if (live := self._trees.get(call.tree_id)) else None
        return bool(live and run and run.done and _is_open(run, call) and await _is_durable(live))

    async def _deliver(self, live: LiveTree, call: Call) -> bool:
        """Whether the log has the call's outcome."""
        run = live.tree.runs.get(call.run_id)
        if not (run and _is_open(run, call)):
            return batched.was_made(live.tree, call.id) and await _is_durable(live)
        result = await self._store.call(batch_calls.result, self._store.db, call) if run.done else None
        if live.staying and _is_open(run, call):
            if result:
                live.decide(metering.settle_own, run, result.bill, lifecycle.ABORTED, self._rules)
                live.decide(lifecycle.settle, run)
            elif run.awaits_batch:
                live.decide(wall.hold_up, run, HeldUp())
        return False


def _is_open(run: Run, call: Call) -> bool:
    return (open_call := batched.of(run)) is not None and open_call.batch.id == call.id


async def _is_durable(live: LiveTree) -> bool:
    """Whether all that has been decided so far is. It raises in an outage, and the round is tried again."""
    await live.committed_soon()
    return not live.lost
