"""Starts a run, or finds the one that has the key."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from runtree.errors import NotFound, RuntreeError, Unavailable, refusal
from runtree.v1.event_pb2 import Spawned
from runtree.v1.run_pb2 import RunSpec
from runtree.v1.run_service_pb2 import Accepted, ForkRunRequest
from runtree.v1.store_pb2 import TurnClaimed
from runtree_service import schemas
from runtree_service.clock import Clock
from runtree_service.domain.children import terms
from runtree_service.domain.commands.access import Caller
from runtree_service.domain.forks import forking
from runtree_service.domain.forks.originals import Original
from runtree_service.domain.rules.rules import Rules
from runtree_service.domain.streams.conversation import conversation_stream
from runtree_service.domain.streams.key import Key, has_expired, key_stream
from runtree_service.engine.forks import Forks, NewTree
from runtree_service.engine.owning.owner import Owner
from runtree_service.engine.reading.reader import Readers
from runtree_service.store.mapper import Entry
from runtree_service.store.store import Store


class Starts:
    """A key's or a conversation's next version goes in with the new tree, so one racing caller wins."""

    def __init__(
        self, owner: Owner, store: Store, readers: Readers, forks: Forks, rules: Rules, clock: Clock
    ) -> None:
        self._owner = owner
        self._store = store
        self._readers = readers
        self._forks = forks
        self._rules = rules
        self._clock = clock
        # This replica's starts of one conversation keep their order, and do not race each other.
        self._in_line: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def start(
        self, caller: Caller, spec: RunSpec, key: str, ttl: int | None, rejoin_only: bool
    ) -> Accepted:
        """A key without a `ttl` has the default one, and lasts at least as long as its run."""

        async def prepare() -> NewTree:
            root = await schemas.patiently(terms.for_root, spec, self._rules, caller.tenant, caller.user)
            return NewTree(root)

        return await self._start(caller, spec, key, ttl, rejoin_only, prepare)

    async def fork(self, caller: Caller, request: ForkRunRequest, only_once: bool = False) -> Accepted:
        prepare = partial(self._forks.prepare, caller, request, only_once)
        return await self._start(
            caller, forking.as_spec(request), request.idempotency_key, None, False, prepare
        )

    async def start_job(
        self, caller: Caller, asked: RunSpec, key: str, prepare: Callable[[], Awaitable[NewTree]]
    ) -> Accepted:
        return await self._start(caller, asked, key, None, False, prepare)

    async def _start(
        self,
        caller: Caller,
        spec: RunSpec,
        key: str,
        ttl: int | None,
        rejoin_only: bool,
        prepare: Callable[[], Awaitable[NewTree | str]],
    ) -> Accepted:
        async def start_new(known: Key) -> Accepted | None:
            if isinstance(new := await prepare(), str):
                return Accepted(run_id=new, deduplicated=True)
            new.root.idempotency_key, new.root.traceparent = key, caller.traceparent
            lifetime = ttl or round(self._rules.limits.idempotency_ttl_seconds * 1e6)

            def claims(run_id: str) -> list[Entry]:
                if not key:
                    return new.claims(run_id)
                claimed = known.claim_for(run_id, spec, self._clock.now(), lifetime, extends=ttl is None)
                return [Entry(known.stream, known.version + 1, claimed), *new.claims(run_id)]

            run_id = await self.create_tree(new.root, claims, new.sources)
            return Accepted(run_id=run_id) if run_id else None

        stream = key_stream(caller.tenant, caller.user, key) if key else ""
        if not rejoin_only:
            try:  # Most keys are new, so the first try does not look. The store refuses one that is taken.
                accepted = await start_new(Key(stream))
                if accepted and not accepted.deduplicated:  # A key that is taken has the last word.
                    return accepted
            except RuntreeError as error:
                if not key or isinstance(error, Unavailable):  # No other refusal applies to a rejoin.
                    raise
        while True:
            known, now = Key(stream, *await self._last(stream)), self._clock.now()
            if run_id := known.run_for(spec, now, await self._ended_at(known, now)):
                return Accepted(run_id=run_id, deduplicated=True)
            if rejoin_only:
                message = "this would start a new run, which has no earlier events: the key is new or expired"
                raise refusal("NOTHING_TO_REJOIN", message, "after_sequence")
            if accepted := await start_new(known):
                return accepted

    async def create_tree(
        self, root: Spawned, claims: Callable[[str], Sequence[Entry]], sources: Sequence[Original] = ()
    ) -> str | None:
        """As the owner does, but after the last turn of the run's conversation, if it has one."""
        if sources or not root.spec.conversation:
            return await self._owner.create_tree(root, claims, sources)
        stream = conversation_stream(root)
        async with self._in_line.setdefault(stream, asyncio.Lock()):
            turns, last = await self._last(stream)
            if last is not None:
                root.previous_run_id, root.held = last.run_id, True
            return await self._owner.create_tree(
                root, lambda run_id: [*claims(run_id), Entry(stream, turns + 1, TurnClaimed(run_id=run_id))]
            )

    async def _last(self, stream: str) -> tuple[int, Any]:
        """A stream's version, and its latest event."""
        for entry in (
            await self._store.call(self._store.log.read, stream, desc=True, limit=1) if stream else ()
        ):
            return entry.originator_version, entry.message
        return 0, None

    async def _ended_at(self, known: Key, now: int) -> int | None:
        """When the key's run ended. The run is read only if that could make a difference."""
        if known.claim and known.claim.HasField("extension") and has_expired(known.claim, now, ended_at=0):
            with suppress(NotFound):
                return await self._readers.of(known.claim.run_id).ended_at()
        return 0
