"""Checks what a job is to work on, and starts it."""

import hashlib
import json
from collections.abc import Awaitable, Callable, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

from runtree.errors import NotFound, refusal
from runtree.runs import tree_of
from runtree.v1.run_pb2 import RunSpec
from runtree.v1.run_service_pb2 import Accepted, RunFilter
from runtree.v1.store_pb2 import JobOrder
from runtree_service.api.runs import check_filter
from runtree_service.domain import jobs
from runtree_service.domain.commands.access import ADMIN, Caller
from runtree_service.domain.rules import checks
from runtree_service.engine.forks import NewTree
from runtree_service.engine.reading.reader import Readers
from runtree_service.engine.starts import Starts
from runtree_service.store.mapper import Entry
from runtree_service.store.prune import tombstone_stream
from runtree_service.store.store import Store

MAX_RUN_IDS = 1000


class JobStarts:
    """Other users' runs need the scope `admin`."""

    def __init__(self, starts: Starts, readers: Readers, store: Store) -> None:
        self._starts = starts
        self._readers = readers
        self._store = store

    async def start(
        self, kind: str, request: Any, caller: Caller, owner: str, order: Callable[[], Awaitable[JobOrder]]
    ) -> Accepted:
        """The request has `dry_run` and `idempotency_key`. Only hashes of it outlast the job."""
        checks.name(request.idempotency_key, "idempotency_key")

        async def prepare() -> NewTree:
            root, checked = jobs.root_terms(kind, caller.tenant, owner, request.dry_run), await order()
            return NewTree(root, claims=lambda job_id: [Entry(jobs.order_stream(job_id), 1, checked)])

        key = request.idempotency_key and _hash(json.dumps([caller.user, request.idempotency_key]).encode())
        asked = RunSpec(agent=kind, prompt=_hash(request.SerializeToString(deterministic=True)))
        return await self._starts.start_job(replace(caller, user=owner, traceparent=""), asked, key, prepare)

    async def by_ids(self, run_ids: Sequence[str], caller: Caller) -> JobOrder:
        """A tree that was there once is no mistake, so a request can be repeated."""
        if len(run_ids) > MAX_RUN_IDS:
            raise refusal("TOO_LARGE", f"give up to {MAX_RUN_IDS:,}, or a filter", "run_ids")
        for run_id in run_ids:
            reader = self._readers.of(run_id)
            if tree_of(run_id) != run_id:
                message = f"only a whole tree can be named: its root is {tree_of(run_id)}"
                raise refusal("INVALID_FIELD", message, "run_ids")
            try:
                root = await reader.root()
            except NotFound:
                if await self._store.call(self._store.log.read, tombstone_stream(run_id)):
                    continue
                raise
            as_owner = replace(caller, user=root.user) if ADMIN in caller.scopes else caller
            as_owner.require_may_change(root, run_id)
        return JobOrder(run_ids=sorted(set(run_ids)))

    async def by_filter(self, which: RunFilter, caller: Caller) -> JobOrder:
        """Unless it names a user, it takes no more than the caller's list would show."""
        _require_narrow(which)
        order = JobOrder(filter=which, before=await self._store.call(self._store.log.head) + 1)
        order.filter.roots_only = True
        if which.user not in ("", caller.user):
            caller.require(ADMIN)
            if which.mine:
                raise refusal("INVALID_FIELD", "cannot go with another user's name", "filter.mine")
        elif which.mine or caller.only_user or ADMIN not in caller.scopes:
            order.filter.user = caller.user
        return order


def _require_narrow(which: RunFilter) -> None:
    check_filter(which)
    (known := copy(which)).DiscardUnknownFields()
    if known.ByteSize() < which.ByteSize():  # Without it, more would match than was meant.
        raise refusal("INVALID_FIELD", "has a field that this server does not know", "filter")
    if which.parent_run_id:
        raise refusal("INVALID_FIELD", "a job takes only whole trees", "filter.parent_run_id")
    given = {field.name for field, _ in which.ListFields()} - {"roots_only", "mine"}
    if not which.retried:  # Nearly every run has not been.
        given.discard("retried")
    if not {field.name for field, _ in which.usage.ListFields()} - {"spenders"}:
        given.discard("usage")
    if not given:
        raise refusal("INVALID_FIELD", "is empty, and would match every run: narrow it", "filter")


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
