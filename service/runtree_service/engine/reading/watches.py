"""Watches of many runs. One reader of all changes wakes only the watches that they may concern."""

import asyncio
import math
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from functools import partial

from runtree.days import micros
from runtree.v1.run_pb2 import Run
from runtree.v1.run_service_pb2 import RunFilter, WatchRunsResponse
from runtree_projections import queries
from runtree_service.domain.commands.access import Caller
from runtree_service.engine.reading.projector import BATCH_SECONDS, Projector, user_of
from runtree_service.engine.waiting import Bell
from runtree_service.store.store import Store

# Something that is true of a run, such as ("agent", "echo").
Trait = tuple[str, ...]
ANY, IN_CONVERSATION, SPENDS = ("any",), ("in conversation",), ("spends",)
FIELDS = ("user", "agent", "parent_run_id", "schedule", "conversation", "forked_from")


class Watch:
    """What a run must be like to concern one stream. The stream's own query has the last word."""

    def __init__(self, user: str | None, which: RunFilter) -> None:
        self.bell = Bell()
        self.quiet_until: int | None = None  # Since it last looked, nothing up to here has concerned it.
        self.traits: set[Trait] = {ANY, *(("label", *label) for label in which.labels.items())}
        self.traits |= {(field, value) for field in FIELDS if (value := getattr(which, field))}
        if user is not None:
            self.traits.add(("user", user))
        if which.roots_only:
            self.traits.add(("parent_run_id", ""))
        if which.has_conversation:
            self.traits.add(IN_CONVERSATION)
        if which.HasField("usage") and not which.usage.spenders:
            self.traits.add(SPENDS)
        self._prefix = which.run_id_prefix
        self._from = micros(which.spawned_after) if which.HasField("spawned_after") else -math.inf
        self._until = micros(which.spawned_before) if which.HasField("spawned_before") else math.inf

    def wants(self, run_id: str, spawned_at: int, traits: set[Trait]) -> bool:
        in_time = self._from <= spawned_at < self._until
        return in_time and run_id.startswith(self._prefix) and self.traits <= traits


class Watches:
    """Files each watch under its tenant, and under the trait that the fewest others wait for."""

    def __init__(self, store: Store, projector: Projector) -> None:
        self._db = store.db
        self._projector = projector
        self._filed: dict[str, dict[Trait, set[Watch]]] = {}
        self._position = 0  # Watches have been woken for all changes up to here, or have yet to look.

    def follow(self, caller: Caller, which: RunFilter, position: int) -> AsyncGenerator[WatchRunsResponse]:
        return (self._follow_search if which.text else self._follow)(caller, which, position)

    async def _follow_search(
        self, caller: Caller, which: RunFilter, position: int
    ) -> AsyncGenerator[WatchRunsResponse]:
        """Any commit may bring its words, so it looks whenever the log has moved."""
        projector, index, user = self._projector, self._projector.search_index, user_of(caller, which)
        while True:
            rung, indexed = projector.moved.rung, await index.catch_up_for(caller.tenant, user, which)
            await projector.catch_up()
            while position < indexed:
                query = partial(queries.changes, self._db, caller.tenant, user, which, position, indexed)
                found = await projector.ask(partial(index.if_whole, query, indexed), indexed)
                if found is None:
                    break
                if found.runs or found.removed_run_ids:
                    yield found
                position = found.position
            else:
                await projector.moved.wait(rung)
            await asyncio.sleep(BATCH_SECONDS)

    async def _follow(
        self, caller: Caller, which: RunFilter, position: int
    ) -> AsyncGenerator[WatchRunsResponse]:
        projector, user = self._projector, user_of(caller, which)
        with self._file(caller.tenant, Watch(user, which)) as watch:
            while True:
                rung, watch.quiet_until = watch.bell.rung, None
                due = max(projector.position, self._position)
                query = partial(queries.changes, self._db, caller.tenant, user, which, position)
                if (found := await projector.ask(query)) is None:
                    await projector.catch_up()
                    continue
                if found.runs or found.removed_run_ids:
                    yield found
                if found.position >= due:
                    await watch.bell.wait(rung)
                    found.position = max(found.position, watch.quiet_until or 0)
                elif found.position == position:  # The read models are being built again.
                    await projector.moved.wait(timeout=BATCH_SECONDS)
                position = found.position

    async def wake(self) -> None:
        projector = self._projector
        while self._position < projector.position:
            if not (tenants := list(self._filed)):
                self._position = projector.position
                return
            found = await projector.ask(partial(queries.all_changes, self._db, tenants, self._position))
            if found is None or found[1] == self._position:
                return  # The read models are being built again.
            if not self._filed.keys() <= set(tenants):  # Another tenant has begun to watch.
                continue
            for tenant, run, was_relabelled in found[0]:
                self._ring(self._filed.get(tenant, {}), run, was_relabelled)
            self._position = found[1]

    def _ring(self, filed: dict[Trait, set[Watch]], run: Run, was_relabelled: bool) -> None:
        run_id, spawned_at, traits = run.run_id, micros(run.spawn_time), _traits(run)
        if was_relabelled:  # It may have had any value under these names.
            named = {trait for each in filed.values() for watch in each for trait in watch.traits}
            traits |= {trait for trait in named if trait[0] == "label" and trait[1] in run.labels}
        for trait in traits:
            for watch in filed.get(trait, ()):
                if watch.quiet_until is None and watch.wants(run_id, spawned_at, traits):
                    watch.quiet_until = self._position
                    watch.bell.ring()

    @contextmanager
    def _file(self, tenant: str, watch: Watch) -> Iterator[Watch]:
        filed = self._filed.setdefault(tenant, {})
        trait = min(watch.traits - {ANY}, key=lambda each: len(filed.get(each, ())), default=ANY)
        filed.setdefault(trait, set()).add(watch)
        try:
            yield watch
        finally:
            filed[trait].remove(watch)
            if not filed[trait]:
                del filed[trait]
            if not filed:
                del self._filed[tenant]


def _traits(run: Run) -> set[Trait]:
    traits: set[Trait] = {ANY, *((field, getattr(run, field)) for field in FIELDS)}
    traits.update(("label", *label) for label in run.labels.items())
    if run.conversation:
        traits.add(IN_CONVERSATION)
    if run.total_usage.ByteSize() and not run.parent_run_id:
        traits.add(SPENDS)
    return traits
