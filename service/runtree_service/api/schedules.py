"""ScheduleService."""

from itertools import islice

from runtree.errors import refusal
from runtree.v1 import schedule_service_pb2 as rpc
from runtree.v1.schedule_pb2 import Schedule, Slot
from runtree_projections import schedules
from runtree_service import schemas
from runtree_service.api.gate import needs
from runtree_service.api.runs import page_bounds
from runtree_service.clock import Clock
from runtree_service.domain.commands.access import READ, WRITE, Caller
from runtree_service.domain.rules import checks
from runtree_service.domain.rules.rules import Rules
from runtree_service.domain.streams.schedule import Timetable, checked, stamp
from runtree_service.engine.reading.projector import Projector
from runtree_service.engine.scheduler import Scheduler
from runtree_service.store.store import Store

NEXT_TIMES = 5
PAGE_SCHEDULES, PAGE_BYTES = 100, 512 * 1024  # Views are added, which can be five times as large.
REMEMBERED_TRIGGERS = 100


class ScheduleService:
    """One handler per RPC."""

    def __init__(
        self,
        scheduler: Scheduler,
        store: Store,
        projector: Projector,
        rules: Rules,
        clock: Clock,
        max_per_tenant: int,
    ) -> None:
        self._scheduler = scheduler
        self._store = store
        self._projector = projector
        self._rules = rules
        self._clock = clock
        self._max_per_tenant = max_per_tenant

    @needs(WRITE)
    async def create_schedule(
        self, request: rpc.CreateScheduleRequest, caller: Caller
    ) -> rpc.CreateScheduleResponse:
        schedule = await self._checked(request.schedule, caller)
        created = await self._scheduler.create(caller.tenant, schedule, self._max_per_tenant)
        return rpc.CreateScheduleResponse(schedule=self._view(created))

    @needs(READ)
    async def get_schedule(self, request: rpc.GetScheduleRequest, caller: Caller) -> rpc.GetScheduleResponse:
        return rpc.GetScheduleResponse(schedule=self._view(await self._read(request.name, caller)))

    @needs(READ)
    async def list_schedules(
        self, request: rpc.ListSchedulesRequest, caller: Caller
    ) -> rpc.ListSchedulesResponse:
        response, last = rpc.ListSchedulesResponse(), request.page_token
        checks.name(last, "page_token")
        names = await self._scheduler.names(caller.tenant, caller.only_user, last, PAGE_SCHEDULES + 1)
        for count, name in enumerate(names):
            if count == PAGE_SCHEDULES or response.ByteSize() > PAGE_BYTES:
                response.next_page_token = names[count - 1]
                break
            timetable = await self._scheduler.read(caller.tenant, name)
            if _is_visible(timetable, caller):
                response.schedules.append(self._view(timetable))
        listed = [each.name for each in response.schedules]
        response.last_ends.update(await self._projector.read(schedules.last_ends, caller.tenant, listed))
        return response

    @needs(WRITE)
    async def update_schedule(
        self, request: rpc.UpdateScheduleRequest, caller: Caller
    ) -> rpc.UpdateScheduleResponse:
        schedule = await self._checked(request.schedule, caller)
        return rpc.UpdateScheduleResponse(schedule=await self._redefine(schedule.name, caller, schedule))

    @needs(WRITE)
    async def delete_schedule(
        self, request: rpc.DeleteScheduleRequest, caller: Caller
    ) -> rpc.DeleteScheduleResponse:
        await self._redefine(request.name, caller, deleted=True)
        return rpc.DeleteScheduleResponse()

    @needs(WRITE)
    async def pause_schedule(
        self, request: rpc.PauseScheduleRequest, caller: Caller
    ) -> rpc.PauseScheduleResponse:
        return rpc.PauseScheduleResponse(schedule=await self._redefine(request.name, caller, paused=True))

    @needs(WRITE)
    async def resume_schedule(
        self, request: rpc.ResumeScheduleRequest, caller: Caller
    ) -> rpc.ResumeScheduleResponse:
        return rpc.ResumeScheduleResponse(schedule=await self._redefine(request.name, caller, paused=False))

    @needs(WRITE)
    async def trigger_schedule(
        self, request: rpc.TriggerScheduleRequest, caller: Caller
    ) -> rpc.TriggerScheduleResponse:
        checks.name(request.request_id, "request_id")
        while True:
            timetable = await self._scheduler.read(caller.tenant, request.name)
            _require_own(timetable, request.name, caller)
            if request.request_id:
                for _, earlier in await self._slots(timetable, timetable.version, REMEMBERED_TRIGGERS):
                    if earlier.request_id == request.request_id:
                        return rpc.TriggerScheduleResponse(slot=earlier)
            slot = Slot(time=stamp(self._clock.now()), triggered=True, request_id=request.request_id)
            if await self._scheduler.settle(timetable, slot, await self._scheduler.is_busy(timetable)):
                return rpc.TriggerScheduleResponse(slot=slot)

    @needs(READ)
    async def list_slots(self, request: rpc.ListSlotsRequest, caller: Caller) -> rpc.ListSlotsResponse:
        size, before = page_bounds(request.page_size, request.page_token)
        found = await self._slots(await self._read(request.name, caller), before - 1, size + 1)
        token = str(found[size - 1][0]) if len(found) > size else ""
        slots = [slot for _, slot in found[:size]]
        statuses = await self._projector.read(schedules.run_statuses, [slot.run_id for slot in slots])
        return rpc.ListSlotsResponse(slots=slots, next_page_token=token, run_statuses=statuses)

    async def _slots(self, timetable: Timetable, version: int, count: int) -> list[tuple[int, Slot]]:
        """The latest slots up to a version, each with its own."""
        found: list[tuple[int, Slot]] = []
        while len(found) < count:
            bounds = {"gt": timetable.cursor.created_at, "lte": version, "desc": True, "limit": count}
            if not (entries := await self._store.call(self._store.log.read, timetable.stream, **bounds)):
                break
            found += [(at, event.slot) for _, at, event in entries if event.HasField("slot")]
            version = entries[-1].originator_version - 1
        return found[:count]

    async def _redefine(
        self,
        name: str,
        caller: Caller,
        new: Schedule | None = None,
        paused: bool | None = None,
        deleted: bool = False,
    ) -> Schedule:
        def redefine(timetable: Timetable) -> None:
            _require_own(timetable, name, caller)
            schedule = Schedule()
            schedule.CopyFrom(new or timetable.schedule)
            schedule.paused = timetable.schedule.paused if paused is None else paused
            timetable.define(caller.tenant, schedule, self._clock.now(), deleted)

        return self._view(await self._scheduler.change(caller.tenant, name, redefine))

    async def _read(self, name: str, caller: Caller) -> Timetable:
        timetable = await self._scheduler.read(caller.tenant, name)
        _require_visible(timetable, name, caller)
        return timetable

    async def _checked(self, schedule: Schedule, caller: Caller) -> Schedule:
        tenant, now = caller.tenant, self._clock.now()
        return await schemas.patiently(checked, schedule, tenant, caller.user, self._rules, now)

    def _view(self, timetable: Timetable) -> Schedule:
        times = islice(timetable.upcoming(self._clock.now()), NEXT_TIMES)
        view = Schedule(next_fire_times=[stamp(time) for time in times])
        view.MergeFrom(timetable.schedule)
        return view


def _is_visible(timetable: Timetable, caller: Caller) -> bool:
    return not timetable.defined.deleted and caller.sees(timetable.defined.tenant, timetable.schedule.user)


def _require_visible(timetable: Timetable, name: str, caller: Caller) -> None:
    if not _is_visible(timetable, caller):
        raise refusal("SCHEDULE_NOT_FOUND", f"there is no schedule {name[:100]!r}", "name")


def _require_own(timetable: Timetable, name: str, caller: Caller) -> None:
    _require_visible(timetable, name, caller)
    if timetable.schedule.user != caller.user:
        raise refusal("FORBIDDEN", f"the schedule {name!r} belongs to another user")
