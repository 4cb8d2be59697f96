"""The jobs that delete trees, and all that a user has."""

import math
from contextlib import suppress
from functools import partial

from runtree.errors import NotFound
from runtree.v1.run_service_pb2 import CancelRunRequest
from runtree.v1.store_pb2 import Command, JobOrder
from runtree_projections import queries, search
from runtree_projections.sql import END
from runtree_service.domain.jobs import DELETE_RUNS, DELETE_USER
from runtree_service.engine.commands import Commands
from runtree_service.engine.jobs.frame import Job, Kind
from runtree_service.engine.reading.projector import Projector
from runtree_service.store import batches, job_orders
from runtree_service.store.blobs.holds import Whose
from runtree_service.store.deleting import belongings, names, trees
from runtree_service.store.faults import unavailable
from runtree_service.store.inbox import TreeState
from runtree_service.store.prune import TREES_PER_BATCH
from runtree_service.store.store import Store

COMPACTING_SHARE_OF_TIME = 0.05


class Deletions:
    """A deletion ends only when the read models, the blobs and SQLite's files have let go too."""

    def __init__(self, store: Store, commands: Commands, projector: Projector) -> None:
        self._store = store
        self._commands = commands
        self._projector = projector
        self._compacted_at, self._compacting_took = -math.inf, 0.0

    def kinds(self) -> dict[str, Kind]:
        return {
            DELETE_RUNS: Kind(self._delete_trees, partial(self._conclude, thorough=False)),
            DELETE_USER: Kind(self._delete_user, partial(self._conclude, thorough=True)),
        }

    async def _delete_trees(self, job: Job, order: JobOrder, with_live_jobs: bool = False) -> None:
        log, counted = self._store.log, set[str]()
        copied = await job.in_store(trees.copiers, log)
        job.count("trees", 0)
        async for page in job.pages(order, with_live_jobs):
            found = await job.in_store(trees.related, log, page, copied)
            if job.dry_run:
                _count_only(job, found, counted)
                continue
            await self._stop(job, found)  # All at once, so that their clean-ups overlap.
            for start in range(0, len(page), TREES_PER_BATCH):
                await self._remove(job, page[start : start + TREES_PER_BATCH], copied)

    async def _remove(self, job: Job, tree_ids: list[str], copied: trees.Copiers) -> None:
        log = self._store.log
        while (found := await job.in_store(trees.related, log, tree_ids, copied)).roots:
            await self._stop(job, found)
            if await job.in_store(trees.remove, log, found):
                return job.count("trees", len(found.roots))
        return None

    async def _stop(self, job: Job, found: trees.Related) -> None:
        async def cancel(tree_id: str) -> None:
            await self._commands.send(Command(run_id=tree_id, cancel=CancelRunRequest(include_detached=True)))

        live = partial(job.in_store, trees.live, self._store.db, found.roots)
        if tree_ids := await live():
            await job.stop_each(tree_ids, cancel)
            await job.wait_while(live, "runs are cleaning up")

    async def _delete_user(self, job: Job, order: JobOrder) -> None:
        store, whose = self._store, Whose(job.tenant, order.filter.user)
        order.before = END
        if "files" not in job.progress.counts:
            job.progress.counts |= await job.in_store(belongings.count, store.db, whose)
        while True:  # They may go on starting runs meanwhile.
            job.count("schedules", await job.in_store(belongings.schedules, store.log, whose, job.dry_run))
            await self._delete_trees(job, order, with_live_jobs=True)
            if job.dry_run:
                return
            in_use = partial(job.in_store, batches.has_any, store.db, whose)  # Which may need their key.
            await job.wait_while(in_use, "their batches are being deleted at the provider")
            await job.in_store(belongings.delete_files_and_secrets, store.blobs, whose)
            read = partial(self._projector.read, queries.page, *whose, order.filter, 1, END)
            if not (await job.despite_outages(read)).runs:
                break
            job.progress.before = None
        await self._blank_name(job, whose)

    async def _blank_name(self, job: Job, whose: Whose) -> None:
        store = self._store
        # The commands that they have sent are answered, and then expire.
        in_inbox = partial(job.in_store, store.inbox.has_any_from, await job.in_store(store.log.time))
        await job.wait_while(in_inbox, "commands are still on their way between replicas")
        await job.despite_outages(self._projector.catch_up)
        for after in range(0, await job.in_store(store.log.head), names.POSITIONS_PER_LOOK):
            for tree_id in await job.in_store(names.blank, store.log, whose, after):
                if await job.in_store(store.inbox.tree_state, tree_id) is TreeState.AWAKE:
                    await self._send(job, Command(run_id=tree_id, reload=True))

    async def _conclude(self, job: Job, thorough: bool) -> None:
        store = self._store
        await job.in_store(job_orders.tidy, store.db)
        await job.despite_outages(self._projector.catch_up)
        await job.despite_outages(self._projector.search_index.catch_up)
        await job.despite_outages(store.call_blobs, store.blobs.sweep)
        if thorough:
            await job.in_store(self._compact, store.clock.monotonic())
        await job.in_store(store.db.empty_journal)

    def _compact(self, deleted_at: float) -> None:
        """All writes wait for it, and any user can ask for it. So it is paced, and deletions share one.

        A deletion that found nothing needs it too: runs that went earlier may have left fragments.
        """
        clock = self._store.clock
        if self._compacted_at > deleted_at:
            return
        if (
            began := clock.monotonic()
        ) < self._compacted_at + self._compacting_took / COMPACTING_SHARE_OF_TIME:
            raise unavailable("SQLite's file has just been written anew, so other writes go first")
        search.purge(self._store.db)
        self._store.db.compact()
        self._compacted_at, self._compacting_took = began, clock.monotonic() - began

    async def _send(self, job: Job, command: Command) -> None:
        with suppress(NotFound):  # Another deletion has it.
            await job.despite_outages(self._commands.send, command)


def _count_only(job: Job, found: trees.Related, counted: set[str]) -> None:
    """Only a fork or a turn can come up twice, so only those are remembered."""
    new = sorted(found.roots.keys() - counted, reverse=True)
    counted.update(found.relatives)
    job.count("trees", len(new))
    job.show("run_ids", new)
