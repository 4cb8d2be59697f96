"""The job that retries many trees."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from copy import copy

from runtree.days import day_of
from runtree.errors import RuntreeError, Unavailable
from runtree.v1.store_pb2 import JobOrder
from runtree_service.domain.commands.access import USUAL_SCOPES, Caller
from runtree_service.domain.forks.originals import Original
from runtree_service.domain.jobs import RETRY_RUNS
from runtree_service.domain.rules.rules import Rules
from runtree_service.engine.forks import Forks
from runtree_service.engine.jobs.frame import POLL_SECONDS, TOGETHER, Job, Kind
from runtree_service.engine.owning.owner import Owner
from runtree_service.engine.reading.reader import Readers
from runtree_service.engine.starts import Starts
from runtree_service.store import originals
from runtree_service.store.store import Store

AT_WORK = "SELECT id FROM trees WHERE id = ANY(?) AND NOT coalesce(wakes_at > 0, false)"


class Retries:
    """A tree's claim on its one retry makes this safe to repeat. The order's position keeps those out."""

    def __init__(
        self, store: Store, readers: Readers, starts: Starts, forks: Forks, owner: Owner, rules: Rules
    ) -> None:
        self._store = store
        self._readers = readers
        self._starts = starts
        self._forks = forks
        self._owner = owner
        self._rules = rules

    def kinds(self) -> dict[str, Kind]:
        return {RETRY_RUNS: Kind(self._retry_all)}

    async def _retry_all(self, job: Job, order: JobOrder) -> None:
        for name in ("trees", "already_retried", "not_retried"):
            job.count(name, 0)
        async for page in job.pages(order):
            left = list(page)
            while left:
                room = await self._room(job, order.max_concurrency)
                some, left = left[:room], left[room:]
                for tree_id in await job.in_turn(self._retry_together, job, order, some):
                    await job.in_turn(self._retry_alone, job, order, tree_id)

    async def _room(self, job: Job, places: int) -> int:
        """For how many to start next. A retry that rests, as one that waits for a person does, takes none."""
        at_work = job.progress.started
        while at_work and len(at_work) + TOGETHER > places:
            at_work[:] = [row["id"] for row in await job.in_store(self._store.db.query, AT_WORK, at_work)]
            if len(at_work) < places:
                break
            await asyncio.sleep(POLL_SECONDS)
        return min(places - len(at_work), TOGETHER)

    async def _retry_together(self, job: Job, order: JobOrder, tree_ids: list[str]) -> list[str]:
        """They share their reads and their commits. Returns those that are large, or met with any trouble."""
        store, limit = self._store, self._rules.limits.max_batch_bytes
        try:
            done, found = await store.call(originals.for_retries, store.db, tree_ids, limit)
        except RuntreeError:
            return tree_ids
        job.count("already_retried", len(done))

        async def start(tree_id: str, sources: Sequence[Original]) -> None:
            with suppress(RuntreeError):
                new = await self._forks.new_tree(order.retry, sources)
                if job.dry_run:
                    job.show("run_ids", [tree_id])
                else:
                    self._require_room(job.tenant)
                    if not (retry_id := await self._starts.create_tree(new.root, new.claims, sources)):
                        return
                    job.progress.started.append(retry_id)
                job.count("trees", 1)
                done.add(tree_id)

        await asyncio.gather(*(start(*each) for each in found.items()))
        return [tree_id for tree_id in tree_ids if tree_id not in done]

    async def _retry_alone(self, job: Job, order: JobOrder, tree_id: str) -> None:
        (request := copy(order.retry)).run_id = tree_id
        try:
            root = await self._readers.of(tree_id).root()
            its_user = Caller(root.tenant, root.user, frozenset(USUAL_SCOPES))
            if job.dry_run:
                is_new = not isinstance(await self._forks.prepare(its_user, request, only_once=True), str)
                job.show("run_ids", [tree_id] * is_new)
            else:
                self._require_room(job.tenant)
                accepted = await self._starts.fork(its_user, request, only_once=True)
                is_new = not accepted.deduplicated
                job.progress.started += [accepted.run_id] * is_new
        except Unavailable:
            raise
        except RuntreeError as error:
            if error.reason == "TENANT_LIMIT":
                raise Unavailable(error.reason, error.message) from None
            # Only the reason: a message can quote a run, and the job outlasts that run's deletion.
            job.count("not_retried", 1)
            reasons = job.progress.counts.setdefault("reasons", {})
            reasons[error.reason] = reasons.get(error.reason, 0) + 1
            job.show("refusals", [{"run_id": tree_id, "reason": error.reason}])
        else:
            job.count("trees" if is_new else "already_retried", 1)

    def _require_room(self, tenant: str) -> None:
        """The job waits out whatever is unavailable."""
        if not self._owner.has_room_to_spare(tenant):
            raise Unavailable("TENANT_LIMIT", "the tenant is close to max_tenant_trees")
        if (cap := self._rules.tenant(tenant).cap) and cap.left(day_of(self._store.clock.now())) <= 0:
            raise Unavailable("TENANT_LIMIT", "the tenant has reached its daily cap")
