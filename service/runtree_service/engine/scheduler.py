"""Fires schedules. Every replica does, and the store lets one of them have each slot."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from runtree.admission.permits import Permits
from runtree.errors import NotFound, RuntreeError, Unavailable, refusal
from runtree.v1 import schedule_pb2 as pb
from runtree.v1.run_service_pb2 import CancelRunRequest
from runtree.v1.store_pb2 import Command, KeyClaimed
from runtree.values import file_ids
from runtree_projections import schedules
from runtree_service import schemas
from runtree_service.clock import Clock, Timer
from runtree_service.domain.rules.rules import Rules
from runtree_service.domain.rules.tenants import why_no_room
from runtree_service.domain.streams.schedule import Timetable, creations_stream, root_terms, schedule_stream
from runtree_service.engine.commands import Commands
from runtree_service.engine.owning.live import COMMIT_SECONDS
from runtree_service.engine.reading.projector import Projector
from runtree_service.engine.reading.reader import Readers
from runtree_service.engine.starts import Starts
from runtree_service.engine.tasks import Tasks
from runtree_service.engine.waiting import Bell
from runtree_service.lanes import in_lane
from runtree_service.store.blobs.holds import Holder, Whose
from runtree_service.store.database import Refused
from runtree_service.store.mapper import Entry
from runtree_service.store.store import Store, unavailable
from runtree_service.store.writer import Append

# How long a replica that cannot start a slot's run leaves it to the others, which may have its agent.
YIELD_SECONDS = 0.7
BACKLOG_POLL_SECONDS = 0.25
# Slots that wait for their commit. So a tenant's thousand schedules leave room for others' starts.
FIRING_AT_ONCE = 100


class Scheduler:
    """Attends to each schedule in a task of its own, so that none waits for another."""

    def __init__(
        self,
        starts: Starts,
        commands: Commands,
        readers: Readers,
        store: Store,
        projector: Projector,
        rules: Rules,
        clock: Clock,
        tasks: Tasks,
    ) -> None:
        self._starts = starts
        self._commands = commands
        self._readers = readers
        self._store = store
        self._projector = projector
        self._rules = rules
        self._clock = clock
        self._tasks = tasks
        self._bells: dict[str, Bell] = {}
        self._alarms: dict[str, Timer] = {}
        self._position = 0
        self._firing = Permits(FIRING_AT_ONCE)

    def start(self) -> None:
        self._tasks.repeat(self._discover, self._projector.moved, every=60)

    async def names(self, tenant: str, user: str | None, after: str, most: int) -> list[str]:
        return await self._projector.read(schedules.names, tenant, user, after, most)

    async def create(self, tenant: str, schedule: pb.Schedule, limit: int) -> Timetable:
        """A tenant's creations take turns in a stream of their own, so that racing ones count each other."""
        store, stream = self._store, creations_stream(tenant)
        while True:
            turn = (await store.call(store.log.heads, [stream]))[stream] + 1
            counts = await self._projector.read(schedules.count, tenant, schedule.user)
            if why := why_no_room("schedules", "max_tenant_schedules", limit, *counts):
                raise refusal("TENANT_LIMIT", why)
            timetable = await self.read(tenant, schedule.name)
            timetable.create(tenant, schedule, self._clock.now())
            if await self._commit(timetable, Entry(stream, turn, KeyClaimed())):
                await self._projector.catch_up()
                return timetable

    async def read(self, tenant: str, name: str) -> Timetable:
        return await self._store.call(self._store.log.schedule, schedule_stream(tenant, name))

    async def change(self, tenant: str, name: str, command: Callable[[Timetable], None]) -> Timetable:
        while True:
            timetable = await self.read(tenant, name)
            command(timetable)
            if await self._commit(timetable):
                await self._projector.catch_up()
                return timetable

    async def settle(self, timetable: Timetable, slot: pb.Slot, busy: bool) -> bool:
        """Fires or skips a slot. False if another replica moved the schedule on first."""
        policy = timetable.schedule.concurrency_policy
        if not (busy and policy == pb.CONCURRENCY_POLICY_FORBID):
            try:
                return await self._fire(
                    timetable, slot, replace=busy and policy == pb.CONCURRENCY_POLICY_REPLACE
                )
            except Unavailable:
                raise
            except RuntreeError as error:
                slot.error.CopyFrom(error.to_proto())
                await asyncio.sleep(YIELD_SECONDS)
        slot.outcome = pb.SLOT_OUTCOME_SKIPPED
        timetable.record(slot)
        return await self._commit(timetable)

    async def is_busy(self, timetable: Timetable) -> bool:
        run_id = timetable.cursor.last_run_id
        if run_id and timetable.schedule.concurrency_policy != pb.CONCURRENCY_POLICY_ALLOW:
            with suppress(NotFound):  # It was pruned.
                return await self._readers.of(run_id).ended_at() is None
        return False

    async def _discover(self) -> None:
        # Catching up would move the read models, which calls this again: the projector would never rest.
        changed = await self._projector.ask(partial(schedules.changed, self._store.db, self._position))
        for tenant, name, position in changed or ():
            self._position = position
            stream = schedule_stream(tenant, name)
            if stream not in self._bells:
                self._bells[stream] = Bell()
                with in_lane(tenant):
                    self._tasks.repeat(partial(self._attend, stream), self._bells[stream], every=3600)
            self._bells[stream].ring()

    async def _attend(self, stream: str) -> None:
        clock, bell = self._clock, self._bells[stream]
        if stream in self._alarms:
            self._alarms.pop(stream).cancel()
        self._store.require_available()
        timetable = await self._store.call(self._store.log.schedule, stream)
        if clock.settled and timetable.follow_back(clock.now()):
            await self._commit(timetable)
            bell.ring()
            return
        now, next_time = clock.now(), next(timetable.upcoming(), None)
        if next_time is None:
            return
        if next_time <= now or timetable.cursor.backlog:
            busy = await self.is_busy(timetable)
            if slot := timetable.take_due(now, busy):
                await self.settle(timetable, slot, busy)
            elif timetable.pending:
                await self._commit(timetable)
            else:
                await asyncio.sleep(BACKLOG_POLL_SECONDS)
            bell.ring()
        else:
            self._alarms[stream] = clock.call_at(next_time, bell.ring)

    async def _fire(self, timetable: Timetable, slot: pb.Slot, replace: bool) -> bool:
        tenant = timetable.defined.tenant
        root = await schemas.patiently(root_terms, timetable.schedule, tenant, self._rules)
        if replace:
            await self._commands.send(Command(run_id=timetable.cursor.last_run_id, cancel=CancelRunRequest()))
            while await self.is_busy(timetable):  # Or its clean-up could undo the new run's first steps.
                await asyncio.sleep(BACKLOG_POLL_SECONDS)

        def claim(run_id: str) -> list[Entry]:
            slot.outcome, slot.run_id = pb.SLOT_OUTCOME_FIRED, run_id
            timetable.record(slot)
            return _entries(timetable)

        async with self._firing.take(tenant):
            return await self._starts.create_tree(root, claim) is not None

    async def _commit(self, timetable: Timetable, *others: Entry) -> bool:
        await self._hold_files(timetable)
        try:
            async with asyncio.timeout(COMMIT_SECONDS):
                await self._store.writer.append(lambda: Append([*_entries(timetable), *others]))
        except Refused:
            self._store.require_available()
            return False
        except TimeoutError:
            raise unavailable() from None
        return True

    async def _hold_files(self, timetable: Timetable) -> None:
        """Before a definition is appended. It holds them until the next one."""
        store, whose = self._store, Whose(timetable.defined.tenant, timetable.schedule.user)
        for stream, version, event in _entries(timetable):
            if not event.defined.deleted and (named := file_ids.named_in(event.defined.SerializeToString())):
                await store.call(store.blobs.hold, whose, Holder(stream, version), named)


def _entries(timetable: Timetable) -> list[Entry]:
    return [
        Entry(timetable.stream, n, event) for n, event in enumerate(timetable.pending, timetable.version + 1)
    ]
