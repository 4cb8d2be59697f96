"""Starts the runs that wait for their agent's limit, as they get their places."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from runtree.runs import ENDS, tree_of
from runtree.v1.event_pb2 import RunEvent
from runtree_service.clock import Timer
from runtree_service.domain.children import family, limits
from runtree_service.domain.lifecycle import lifecycle
from runtree_service.domain.tree.run import Run
from runtree_service.engine.capacity import LimitTable
from runtree_service.engine.owning.live import Listener, LiveTree
from runtree_service.engine.tasks import Tasks
from runtree_service.engine.waiting import Bell
from runtree_service.store import run_queues
from runtree_service.store.run_queues import REFUSED, Queue, Waiter
from runtree_service.store.store import Store

SURVEY_SECONDS, SURVEY_SECONDS_WITHOUT_LIMITS = 1, 30
# For a limit that the settings no longer have, or do not have yet on this replica.
ONE_AT_A_TIME = LimitTable(concurrency=1)

Wake = Callable[[str], Awaitable[None]]


@dataclass
class _News:
    """What the store has yet to hear of one tree."""

    joined: list[Waiter] = field(default_factory=list)
    taken: list[str] = field(default_factory=list)
    left: list[str] = field(default_factory=list)
    is_adopted: bool = False  # Its last owner may have stopped before it had told all.


class RunQueues(Listener):
    """Works in rounds, each for all the runs that have come and gone. A queued tree can rest."""

    def __init__(
        self, tables: Mapping[str, LimitTable], trees: Mapping[str, LiveTree], store: Store, changed: Bell
    ) -> None:
        self._tables = tables
        self._trees = trees
        self._store = store
        self._changed = changed  # Other replicas ring it too.
        self._news: dict[str, _News] = {}
        self._writing: dict[str, _News] = {}
        self._due: set[Queue] = set()
        self._timers: dict[Queue, Timer] = {}

    def start(self, tasks: Tasks, wake: Wake) -> None:
        every = SURVEY_SECONDS if self._tables else SURVEY_SECONDS_WITHOUT_LIMITS
        tasks.repeat(partial(self._round, wake), self._changed, every)
        tasks.repeat(self.survey, Bell(), every)

    @property
    def is_busy(self) -> bool:
        """Whether a queued run may begin although no other run moves."""
        return bool(self._news or self._writing or self._due or self._timers)

    def may_rest(self, live: LiveTree) -> bool:
        """Only its rows would wake it."""
        return live.tree.id not in self._news and live.tree.id not in self._writing

    def adopted(self, live: LiveTree, crashed: bool) -> None:
        limited = [run for run in live.tree.runs.values() if run.terms.limit]
        if limited or live.tree.root.earlier_children:
            news = self._news_of(live)
            news.is_adopted = True
            news.joined += [_waiter(run) for run in limited if 0 < run.queued_sequence <= live.durable]

    def committed(self, live: LiveTree, events: Sequence[RunEvent]) -> None:
        for event, kind in zip(events, live.last_kinds, strict=True):
            if kind == "queued" and (run := live.tree.runs[event.run_id]).queued_sequence == event.sequence:
                self._news_of(live).joined.append(_waiter(run))
            elif kind == "dequeued":
                self._news_of(live).taken.append(event.run_id)
            elif kind in ENDS and live.tree.runs[event.run_id].terms.limit:
                self._news_of(live).left.append(event.run_id)

    def _news_of(self, live: LiveTree) -> _News:
        self._changed.ring()
        return self._news.setdefault(live.tree.id, _News())

    async def _round(self, wake: Wake) -> None:
        store = self._store
        await self._write()
        for queue in list(self._due):
            await self._grant(queue)
        resting = dict[str, None]()
        for run_id, stage in (await store.call(run_queues.answered, store.db, store.lease.id)).items():
            if not self._place(run_id, stage == REFUSED):
                resting[tree_of(run_id)] = None
        for tree_id in resting:
            await wake(tree_id)

    async def _write(self) -> None:
        store = self._store
        if not self._writing:  # Otherwise the last try failed, and comes first.
            self._writing, self._news = self._news, {}
        if not (news := self._writing.values()):
            return
        self._due |= await store.call(
            run_queues.write,
            store.db,
            [waiter for each in news for waiter in each.joined],
            [run_id for each in news for run_id in each.taken],
            [run_id for each in news for run_id in each.left],
        )
        if adopted := [tree_id for tree_id, each in self._writing.items() if each.is_adopted]:
            for run_id in await store.call(run_queues.placed, store.db, adopted):
                self._place(run_id)
        self._writing = {}

    async def _grant(self, queue: Queue) -> None:
        store, table = self._store, self._tables.get(queue.name, ONE_AT_A_TIME)
        self._due.discard(queue)  # If this fails, a survey finds the queue again.
        grant = await store.call(run_queues.grant, store.db, queue, table.concurrency, table.per_second)
        if grant.calls and store.lease.peers:
            await store.call(store.db.hint, "queues")
        if grant.next_in and queue not in self._timers:
            loop = asyncio.get_running_loop()
            self._timers[queue] = loop.call_later(grant.next_in + 0.001, self._pace_allows, queue)

    def _pace_allows(self, queue: Queue) -> None:
        del self._timers[queue]
        self._due.add(queue)
        self._changed.ring()

    def _place(self, run_id: str, is_refused: bool = False) -> bool:
        """Brings a run and its row, which no longer waits, into step. False if its tree is not in memory."""
        if (live := self._trees.get(tree_of(run_id))) is None:
            return False
        run = live.tree.runs.get(run_id)
        if run is None or (run.ended and run.last_sequence <= live.durable):
            self._news_of(live).left.append(run_id)
        elif not run.queued_sequence:
            self._news_of(live).taken.append(run_id)
        elif live.staying and not live.in_flight.draining:
            if is_refused:
                live.decide(lifecycle.fail, run, limits.deadlock(run))
            else:
                live.decide(family.dequeue, run)
        return True

    async def survey(self) -> None:
        """Finds what no commit here tells of: places that a crash or new settings have freed, and circles."""
        store = self._store
        if held := await store.call(run_queues.survey, store.db):
            has_refused = await store.call(run_queues.break_circle, store.db, self._is_full)
            free = {queue for queue, count in held.items() if not self._is_full(queue, count)}
            self._due |= free - self._timers.keys()
            if self._due or has_refused:
                self._changed.ring()

    def _is_full(self, queue: Queue, held: int) -> bool:
        concurrency = self._tables.get(queue.name, ONE_AT_A_TIME).concurrency
        return concurrency is not None and held >= concurrency


def _waiter(run: Run) -> Waiter:
    terms, holders = run.terms, " ".join(limits.holders_above(run))
    return Waiter(run.id, tree_of(run.id), terms.limit, terms.limit_key, holders, run.queued_sequence)
