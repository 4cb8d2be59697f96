"""What all jobs share: they walk their roots in pages, give way to other callers, and keep their progress."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple, ParamSpec, TypeVar

from runtree.admission.permits import Permits
from runtree.errors import NotFound, Unavailable
from runtree.v1.event_pb2 import RUNNER_JOB, RunEvent
from runtree.v1.run_service_pb2 import FinishRunRequest, RunFilter
from runtree.v1.store_pb2 import JobOrder
from runtree.values import from_payload, to_payload
from runtree_service.domain import jobs
from runtree_service.domain.calls.state import State
from runtree_service.domain.lifecycle import lifecycle
from runtree_service.engine.owning.live import Listener, LiveTree
from runtree_service.engine.reading.projector import Projector
from runtree_service.engine.running.execution import Execution
from runtree_service.engine.tasks import Tasks
from runtree_service.engine.waiting import Bell
from runtree_service.store import job_orders
from runtree_service.store.deleting import trees
from runtree_service.store.store import Store

P = ParamSpec("P")
T = TypeVar("T")

PAGE = SHOWN = 100
# So many trees share a commit. More would keep other callers waiting for longer.
TOGETHER = 10
# A job rests for so many times as long as it has worked. What it has set off also needs time.
REST_FACTOR = 2
POLL_SECONDS = 0.1
FIRST_RETRY_SECONDS, LAST_RETRY_SECONDS = 0.2, 30


@dataclass
class Progress:
    """A job's state. After a crash it goes on from here."""

    counts: dict[str, Any] = field(default_factory=dict)  # In the end, its result.
    waiting_for: str = ""
    at_hand: list[str] = field(default_factory=list)  # Work on these may change what a filter finds.
    started: list[str] = field(default_factory=list)  # Trees of its making that may still be at work.
    before: int | None = None  # Where the next page begins, or 0 if there is none. None is the start.


class Job:
    """What a kind of job has of the engine."""

    def __init__(self, execution: Execution, store: Store, projector: Projector, turns: Permits) -> None:
        self._execution, self._store, self._projector, self._turns = execution, store, projector, turns
        terms = execution.run.terms
        self.tenant = terms.tenant
        self.dry_run: bool = from_payload(terms.spec.params_payload)["dry_run"]
        saved = execution.run[State].value
        self.progress = Progress(**from_payload(saved)) if saved else Progress()

    def count(self, name: str, more: int) -> None:
        self.progress.counts[name] = self.progress.counts.get(name, 0) + more

    def show(self, name: str, items: Sequence[object]) -> None:
        """The result has the first hundred."""
        shown = self.progress.counts.setdefault(name, [])
        shown += items[: SHOWN - len(shown)]

    async def save(self) -> None:
        """A job that is paused stops here."""
        execution, progress = self._execution, to_payload(asdict(self.progress), "state")
        if progress != execution.run[State].value:
            execution.decide(jobs.report, progress)
        await execution.until(lambda: not execution.run.paused)
        await execution.cleared()

    async def pages(self, order: JobOrder, with_live_jobs: bool = False) -> AsyncIterator[list[str]]:
        """Roots' ids, newest first. A page that a crash interrupted comes again."""
        progress = self.progress
        while True:
            if progress.at_hand:
                yield progress.at_hand
            if progress.before == 0:
                progress.at_hand = []
                return
            if order.run_ids:
                start = progress.before or len(order.run_ids)
                progress.before = max(start - PAGE, 0)
                progress.at_hand = order.run_ids[progress.before : start]
            else:
                before = progress.before or order.before
                progress.at_hand, progress.before = await self._page(order.filter, before, with_live_jobs)
            await self.save()

    async def _page(self, which: RunFilter, before: int, with_live_jobs: bool) -> tuple[list[str], int]:
        page = await self.despite_outages(self._projector.find, self.tenant, None, which, PAGE, before)
        runs = [
            run
            for run in page.runs
            if with_live_jobs or run.HasField("end_time") or run.agent not in jobs.JOBS
        ]
        return [run.run_id for run in runs if run.run_id != self._execution.run.id], int(
            page.next_page_token or 0
        )

    async def in_store(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        store = self._store

        def work() -> T:
            with store.db.patience():
                return function(*args, **kwargs)

        return await self.in_turn(store.call, work)

    async def in_turn(self, work: Callable[P, Awaitable[T]], *args: P.args, **kwargs: P.kwargs) -> T:
        """All of a replica's jobs together do one thing at a time, for a third of the time."""
        clock = self._store.clock

        async def and_rest() -> T:
            async with self._turns.take(self.tenant):
                began = clock.monotonic()
                answer = await work(*args, **kwargs)
                await asyncio.sleep((clock.monotonic() - began) * REST_FACTOR)
                return answer

        await self._execution.until(lambda: not self._execution.run.paused)
        return await self.despite_outages(and_rest)

    async def stop_each(self, tree_ids: Iterable[str], stop: Callable[[str], Awaitable[None]]) -> None:
        """Calls `stop` for those that are live, several at once, in an order that lets no other begin."""

        async def stop_together(left: set[str]) -> None:
            async def one(tree_id: str) -> None:
                with suppress(NotFound):  # A deletion has it.
                    await stop(tree_id)
                left.remove(tree_id)

            calls = map(one, sorted(left, reverse=True))
            for error in filter(None, await asyncio.gather(*calls, return_exceptions=True)):
                raise error

        for group in await self.in_store(trees.in_stopping_order, self._store.db, tree_ids, TOGETHER):
            await self.in_turn(stop_together, set(group))

    async def wait_while(self, condition: Callable[[], Awaitable[object]], why: str) -> None:
        while await condition():
            self.progress.waiting_for = why
            await self.save()
            await asyncio.sleep(POLL_SECONDS)

    async def despite_outages(self, work: Callable[P, Awaitable[T]], *args: P.args, **kwargs: P.kwargs) -> T:
        """Tries until it succeeds. Meanwhile the job's state says what it waits for."""
        seconds = FIRST_RETRY_SECONDS
        while True:
            try:
                answer = await work(*args, **kwargs)
            except Unavailable as error:
                self.progress.waiting_for = error.message
                await self.save()
                await asyncio.sleep(seconds)
                seconds = min(2 * seconds, LAST_RETRY_SECONDS)
            else:
                self.progress.waiting_for = ""
                return answer


class Kind(NamedTuple):
    """Both must be safe to repeat. The second comes once the order has been deleted."""

    carry_out: Callable[[Job, JobOrder], Awaitable[None]]
    conclude: Callable[[Job], Awaitable[None]] | None = None


class Jobs(Listener):
    """Runs jobs, and deletes the orders of those that are stopped."""

    def __init__(self, store: Store, projector: Projector, tasks: Tasks) -> None:
        self.kinds: dict[str, Kind] = {}  # They send commands, so they are made after the owner.
        self._store = store
        self._projector = projector
        self._tasks = tasks
        self._turns = Permits(1)
        self._ended = Bell()

    def start(self) -> None:
        self._tasks.repeat(lambda: self._store.call(job_orders.tidy, self._store.db), self._ended, every=3600)

    def committed(self, live: LiveTree, events: Sequence[RunEvent]) -> None:
        if not live.tree.live and live.tree.root.terms.runner == RUNNER_JOB:
            self._ended.ring()

    async def run(self, execution: Execution) -> None:
        store, run = self._store, execution.run
        job, kind = Job(execution, store, self._projector, self._turns), self.kinds[run.terms.spec.agent]
        for _, _, order in await job.in_store(store.log.read, jobs.order_stream(run.id)):
            if job.dry_run:  # What it has seen is only in memory.
                job.progress = Progress()
            await kind.carry_out(job, order)
            await job.save()
            await job.in_store(job_orders.delete, store.db, run.id)
        if kind.conclude and not job.dry_run:
            await kind.conclude(job)
        await job.save()
        result = FinishRunRequest(structured_payload=to_payload(job.progress.counts, "structured"))
        execution.decide(lifecycle.finish, result, execution.rules)
