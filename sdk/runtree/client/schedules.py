"""The client's methods for schedules."""

import uuid
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any, Literal, Unpack, get_args

from runtree.agents.definitions import CodeAgent, In
from runtree.agents.specs import NO_PROMPT, Options, Spec
from runtree.client.connection import Connection
from runtree.client.files import upload_local
from runtree.client.pages import pages
from runtree.errors import AccessDenied, Conflict, NotFound, refusal
from runtree.v1 import schedule_service_pb2 as rpc
from runtree.v1.caller_pb2 import GetCallerRequest
from runtree.v1.run_pb2 import RunSpec
from runtree.v1.run_service_pb2_grpc import RunServiceStub
from runtree.v1.schedule_pb2 import ConcurrencyPolicy, Schedule, Slot
from runtree.v1.schedule_service_pb2_grpc import ScheduleServiceStub

Overlap = Literal["forbid", "allow", "replace"]


class ScheduleOptions(Options, total=False):
    """The keyword arguments of a schedule, beside those of the runs that it starts."""

    time_zone: str
    concurrency_policy: Overlap
    catch_up_max: int


class ScheduleMethods:
    """A part of `Client`."""

    _connection: Connection

    async def create_schedule(
        self,
        name: str,
        cron: str,
        agent: str | CodeAgent[In, Any],
        prompt: In = NO_PROMPT,
        *,
        paused: bool = False,
        **o: Unpack[ScheduleOptions],
    ) -> Schedule:
        """Creates a schedule, or finds yours with this name and definition. Any other raises `Conflict`."""
        schedule = await _defined(self._connection, name, cron, agent, prompt, **o)
        schedule.paused = paused
        try:
            return await self._schedule("CreateSchedule", rpc.CreateScheduleRequest(schedule=schedule))
        except Conflict:  # It may be this very call's, whose answer was lost.
            with suppress(NotFound, AccessDenied):
                found = await self.get_schedule(name)
                caller = await self._connection.call(RunServiceStub, "GetCaller", GetCallerRequest())
                if found.user == caller.user and _definition(found) == _definition(schedule):
                    return found
            raise

    async def update_schedule(
        self,
        name: str,
        cron: str,
        agent: str | CodeAgent[In, Any],
        prompt: In = NO_PROMPT,
        **o: Unpack[ScheduleOptions],
    ) -> Schedule:
        """Replaces the whole definition, so what is left out goes back to its default."""
        schedule = await _defined(self._connection, name, cron, agent, prompt, **o)
        return await self._schedule("UpdateSchedule", rpc.UpdateScheduleRequest(schedule=schedule))

    async def get_schedule(self, name: str) -> Schedule:
        return await self._schedule("GetSchedule", rpc.GetScheduleRequest(name=name))

    async def list_schedules(self) -> AsyncGenerator[Schedule]:
        """By name."""
        request = rpc.ListSchedulesRequest()
        async for page in pages(self._connection, ScheduleServiceStub, "ListSchedules", request):
            for schedule in page.schedules:
                yield schedule

    async def pause_schedule(self, name: str) -> Schedule:
        return await self._schedule("PauseSchedule", rpc.PauseScheduleRequest(name=name))

    async def resume_schedule(self, name: str) -> Schedule:
        return await self._schedule("ResumeSchedule", rpc.ResumeScheduleRequest(name=name))

    async def trigger_schedule(self, name: str, *, request_id: str = "") -> Slot:
        """Adds a slot now, once however often the call has to be retried."""
        request = rpc.TriggerScheduleRequest(name=name, request_id=request_id or uuid.uuid4().hex)
        slot: Slot = (await self._connection.call(ScheduleServiceStub, "TriggerSchedule", request)).slot
        return slot

    async def delete_schedule(self, name: str) -> None:
        """Its runs stay."""
        # Only a look beforehand tells a wrong name from a deletion whose answer was lost.
        with suppress(AccessDenied):
            await self.get_schedule(name)
        request = rpc.DeleteScheduleRequest(name=name)
        with suppress(NotFound):
            await self._connection.call(ScheduleServiceStub, "DeleteSchedule", request)

    async def list_slots(self, name: str) -> AsyncGenerator[Slot]:
        """What became of each of a schedule's times, the latest record first."""
        request = rpc.ListSlotsRequest(name=name)
        async for page in pages(self._connection, ScheduleServiceStub, "ListSlots", request):
            for slot in page.slots:
                yield slot

    async def _schedule(self, method: str, request: object) -> Schedule:
        schedule: Schedule = (await self._connection.call(ScheduleServiceStub, method, request)).schedule
        return schedule


async def _defined(
    connection: Connection,
    name: str,
    cron: str,
    agent: str | CodeAgent[In, Any],
    prompt: In,
    time_zone: str = "",
    concurrency_policy: Overlap = "forbid",
    catch_up_max: int = 1,
    **o: Unpack[Options],
) -> Schedule:
    if concurrency_policy not in get_args(Overlap):
        why = f"must be forbid, allow or replace, not {concurrency_policy!r}"
        raise refusal("INVALID_FIELD", why, "concurrency_policy")
    if o.get("idempotency_key"):
        raise refusal("INVALID_FIELD", "a schedule has none: each slot starts one run", "idempotency_key")
    spec = Spec(agent, prompt, **o)
    await upload_local(connection, spec.files.values())
    return Schedule(
        name=name,
        cron=cron,
        time_zone=time_zone or "UTC",
        spec=spec.proto,
        concurrency_policy=ConcurrencyPolicy.Value(f"CONCURRENCY_POLICY_{concurrency_policy.upper()}"),
        catch_up_max=catch_up_max,
    )


def _definition(schedule: Schedule) -> tuple[object, ...]:
    spec = RunSpec()
    spec.CopyFrom(schedule.spec)
    spec.ClearField("params")  # The server adds these views of the payloads.
    spec.ClearField("output_schema")
    return schedule.cron, schedule.time_zone, schedule.concurrency_policy, schedule.catch_up_max, spec
