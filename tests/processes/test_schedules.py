"""Schedules, on a clock that the test sets."""

import json

import pytest

from runtree import Conflict, InvalidRequest, NotFound, Status
from runtree.client.connection import Connection
from runtree.v1 import schedule_service_pb2 as rpc
from runtree.v1.schedule_pb2 import SlotOutcome
from runtree.v1.schedule_service_pb2_grpc import ScheduleServiceStub
from runtree_service.domain.streams.cron import times_after
from tests.processes.test_resting import rest
from tests.support.clock import ClockFile, micros
from tests.support.server import runtree
from tests.support.waiting import eventually, reaches, status

pytestmark = pytest.mark.slow


class World:
    """Servers that share a store and a clock. Times are UTC."""

    def __init__(self, serve, db, folder):
        clock = ClockFile(folder, "2027-01-04 08:00")
        self.set = clock.set
        self.start = lambda **options: serve(db, **clock.options, **options)
        self.server = self.start()
        self.connection = Connection([self.server.address], "", False, 30)
        self.client = self.server.client()

    async def call(self, method, **fields):
        return await self.connection.call(
            ScheduleServiceStub, method, getattr(rpc, f"{method}Request")(**fields)
        )

    async def create(self, name, cron, agent="external", policy="UNSPECIFIED", **more):
        schedule = {"name": name, "cron": cron, "spec": {"agent": agent}, **more}
        schedule["concurrency_policy"] = f"CONCURRENCY_POLICY_{policy}"
        return (await self.call("CreateSchedule", schedule=schedule)).schedule

    async def slots(self, name, count):
        """Once there are that many, in the order of their times."""

        async def enough():
            found, token = [], ""
            while True:
                page = await self.call("ListSlots", name=name, page_size=500, page_token=token)
                found, token = found + list(page.slots), page.next_page_token
                if not token:
                    return len(found) >= count and sorted(found, key=lambda slot: slot.time.seconds)

        return await eventually(enough)

    async def history(self, name, count):
        outcome = {number: name.split("_")[-1].lower() for name, number in SlotOutcome.items()}
        return [f"{s.time.ToDatetime():%H:%M} {outcome[s.outcome]}" for s in await self.slots(name, count)]

    async def run_of(self, name, count):
        return self.client.handle((await self.slots(name, count))[count - 1].run_id)


@pytest.fixture
async def world(serve, new_db, tmp_path):
    world = World(serve, new_db(), tmp_path)
    yield world
    await world.client.close()
    await world.connection.close()


async def test_overlapping_slots_are_skipped_run_together_or_replace_the_old_run(world):
    for policy in ("FORBID", "ALLOW", "REPLACE"):
        await world.create(policy, "@hourly", policy=policy)
    world.set("2027-01-04 09:00")
    first = {policy: await world.run_of(policy, 1) for policy in ("FORBID", "ALLOW", "REPLACE")}
    world.set("2027-01-04 10:00")
    assert await world.history("FORBID", 2) == ["09:00 fired", "10:00 skipped"]
    assert (
        await world.history("ALLOW", 2) == await world.history("REPLACE", 2) == ["09:00 fired", "10:00 fired"]
    )
    assert [await status(run) for run in first.values()] == [Status.RUNNING, Status.RUNNING, Status.CANCELLED]
    assert len([run async for run in world.client.list_runs(schedule="ALLOW")]) == 2

    # A scheduled run may take the server's ceiling, not just the default hour.
    world.set("2027-01-04 11:00")
    await world.slots("FORBID", 3)
    result = await first["FORBID"].finish("at last")
    assert (result.status, result.wall_ms) == (Status.COMPLETED, 2 * 3600 * 1000)
    world.set("2027-01-04 12:00")
    assert (await world.history("FORBID", 4))[2:] == ["11:00 skipped", "12:00 fired"]


RENTER = """
import asyncio
from runtree import agent

def note(ctx, what):
    with open(ctx.params["effects"] + "/effects", "a") as log:
        print(what, file=log)

@agent
async def renter(ctx, prompt):
    try:
        await ctx.step("rent", note, ctx, "rented")
        await ctx.receive()
    finally:
        await ctx.step("pack", asyncio.sleep, 0.3)
        await ctx.step("return", note, ctx, "returned")
"""


async def test_a_slot_replaces_a_run_only_once_that_has_cleaned_up(world, effects, tmp_path):
    (agents := tmp_path / "agents").mkdir()
    (agents / "renter.py").write_text(RENTER)
    world.server.env["RUNTREE_AGENTS"] = str(agents)
    world.server.restart()
    spec = {"agent": "renter", "params": effects.params}
    await world.create("rent", "@hourly", policy="REPLACE", spec=spec)
    world.set("2027-01-04 09:00")
    await eventually(lambda: effects.seen() == ["rented"])
    world.set("2027-01-04 10:00")
    await eventually(lambda: len(effects.seen()) == 3)
    assert effects.seen() == ["rented", "returned", "rented"]


async def test_a_run_that_rests_is_still_in_the_way_of_the_next_slot(world):
    world.server.env["RUNTREE_REST_AFTER_SECONDS"] = "0.05"
    world.server.restart()
    for policy in ("FORBID", "REPLACE"):
        await world.create(policy, "@hourly", policy=policy)
    world.set("2027-01-04 09:00")
    first = [await world.run_of(policy, 1) for policy in ("FORBID", "REPLACE")]
    world.set("2027-01-04 09:30")
    await rest(world.server, *first)
    world.set("2027-01-04 10:00")
    assert await world.history("FORBID", 2) == ["09:00 fired", "10:00 skipped"]
    assert await world.history("REPLACE", 2) == ["09:00 fired", "10:00 fired"]
    assert [await status(run) for run in first] == [Status.RUNNING, Status.CANCELLED]


async def test_after_downtime_the_newest_slots_fire_oldest_first_and_the_rest_are_missed(world):
    await world.create("default", "0 * * * *", "echo")
    await world.create("none", "0 * * * *", "echo", catch_up_max=0)
    await world.create("three", "0 * * * *", catch_up_max=3)
    await world.create("often", "*/10 * * * * *", "echo", catch_up_max=2, policy="ALLOW")
    world.server.kill()
    world.set("2027-01-04 12:30")
    world.server.start()
    missed = ["09:00 missed", "10:00 missed", "11:00 missed", "12:00 missed"]
    assert await world.history("default", 4) == [*missed[:3], "12:00 fired"]
    assert await world.history("none", 4) == missed
    often = await world.slots("often", 1620)
    assert [slot.time.seconds - often[0].time.seconds for slot in often] == list(range(0, 16200, 10))
    assert [bool(slot.run_id) for slot in often] == [False] * 1618 + [True] * 2

    assert await world.history("three", 2) == ["09:00 missed", "10:00 fired"]
    await world.call("PauseSchedule", name="often")
    world.set("2027-01-04 13:00")
    assert (await world.history("three", 3))[2] == "13:00 skipped"
    await (await world.run_of("three", 2)).finish()
    assert (await world.history("three", 4))[2:] == ["11:00 fired", "13:00 skipped"]
    await world.client.handle((await world.slots("three", 4))[2].run_id).finish()
    assert (await world.history("three", 5))[3] == "12:00 fired"


async def test_a_fixed_time_fires_once_across_both_daylight_saving_changes(world):
    # Berlin skips from 02:00 to 03:00 at 01:00 UTC, and repeats 02:00 to 03:00 from 00:00 UTC.
    for month, first, then, expected in [
        ("2027-03", "28 01:00", "2027-03-29 00:30", ["01:00 fired", "00:30 fired"]),
        ("2027-10", "31 00:30", "2027-11-01 01:30", ["00:30 fired", "01:30 fired"]),
    ]:
        world.set(f"{month}-{first[:2]} 00:00")
        await world.create(month, "30 2 * * *", "echo", "ALLOW", time_zone="Europe/Berlin")
        world.set(f"{month}-{first}")
        await world.slots(month, 1)
        world.set(then)
        assert await world.history(month, 2) == expected
        await world.call("DeleteSchedule", name=month)


@pytest.mark.parametrize(
    ("cron", "after", "expected"),
    [
        ("30 2 * * *", "2027-10-31 01:10", ["2027-11-01 01:30"]),
        ("0,30 2 * * *", "2027-03-28 00:00", ["2027-03-28 01:00", "2027-03-29 00:00"]),
        ("15 30 2 * * *", "2027-10-31 00:00", ["2027-10-31 00:30:15", "2027-11-01 01:30:15"]),
        ("15 30 2 * * *", "2027-03-28 00:00", ["2027-03-28 01:00", "2027-03-29 00:30:15"]),
        ("0 */2 * * *", "2027-03-27 23:30", ["2027-03-28 01:00", "2027-03-28 02:00"]),
        ("@hourly", "2027-10-30 23:30", ["2027-10-31 00:00", "2027-10-31 01:00", "2027-10-31 02:00"]),
    ],
)
def test_cron_times_in_berlin_only_move_forward(cron, after, expected):
    times = times_after(cron, "Europe/Berlin", micros(after))
    assert [next(times) for _ in expected] == [micros(time) for time in expected]


@pytest.mark.parametrize(
    ("cron", "same"),
    [
        ("0 9 * * sat-sun", "0 9 * * 6,0"),
        ("0 9 * * wed,FRI-mon", "0 9 * * 0,1,3,5,6"),
        ("0 9 * * fri-tue/2", "0 9 * * fri,sun,tue"),
        ("0 9 * * 7-2", "0 9 * * 0-2"),
        ("0 22-2 30-1 nov-feb *", "0 0-2,22,23 1,30,31 1,2,11,12 *"),
        ("50-10/7 59-0 * * * *", "4,50,57 0,59 * * * *"),
    ],
)
def test_a_cron_range_may_go_round_its_fields_end(cron, same):
    times, expected = (times_after(each, "UTC", micros("2027-01-01 00:00")) for each in (cron, same))
    assert [next(times) for _ in range(60)] == [next(expected) for _ in range(60)]


async def test_a_schedule_can_be_paused_updated_triggered_and_deleted(world):
    created = await world.create("s", "@hourly", "echo")
    assert (created.time_zone, created.catch_up_max, len(created.next_fire_times)) == ("UTC", 1, 5)
    with pytest.raises(Conflict):
        await world.create("s", "@daily")
    assert not (await world.call("PauseSchedule", name="s")).schedule.next_fire_times
    world.set("2027-01-04 10:05")
    triggered = await world.call("TriggerSchedule", name="s", request_id="r")
    assert await world.call("TriggerSchedule", name="s", request_id="r") == triggered
    await world.client.handle(triggered.slot.run_id).result()
    new = {"name": "s", "cron": "30 * * * *", "spec": {"agent": "echo", "prompt": "new"}}
    assert (await world.call("UpdateSchedule", schedule=new)).schedule.paused
    await world.call("ResumeSchedule", name="s")
    world.set("2027-01-04 10:30")
    assert await world.history("s", 2) == ["10:05 fired", "10:30 fired"]
    assert (await (await world.run_of("s", 2)).result()).final_text == "new"
    await world.call("DeleteSchedule", name="s")
    assert not (await world.call("ListSchedules")).schedules
    with pytest.raises(NotFound):
        await world.call("GetSchedule", name="s")
    await world.create("s", "@daily")
    assert not (await world.call("ListSlots", name="s")).slots

    for bad, field in [
        ({"cron": "* * *"}, "schedule.cron"),
        ({"cron": "0 0 30 2 *"}, "schedule.cron"),
        ({"time_zone": "../Mars"}, "schedule.time_zone"),
        ({"name": "a/b"}, "schedule.name"),
        ({"catch_up_max": 101}, "schedule.catch_up_max"),
    ]:
        with pytest.raises(InvalidRequest) as refused:
            await world.create(**{"name": "bad", "cron": "@daily"} | bad)
        assert refused.value.field == field


async def test_replicas_fire_each_slot_once_and_leave_it_to_one_that_has_the_agent(serve, postgres, tmp_path):
    world = World(serve, postgres.new_database(), tmp_path)
    other = world.start()
    world.start(agents=None)
    await world.create("s", "* * * * *", "echo", policy="ALLOW")
    for minute in range(1, 9):
        world.set(f"2027-01-04 08:0{minute}")
        await world.slots("s", minute)
    assert await world.history("s", 8) == [f"08:0{minute} fired" for minute in range(1, 9)]
    assert len([run async for run in world.client.list_runs(schedule="s")]) == 8
    other.kill()
    del world.server.env["RUNTREE_AGENTS"]
    world.server.restart()
    world.set("2027-01-04 08:09")
    assert (await world.slots("s", 9))[-1].error.reason == "UNKNOWN_AGENT"


async def test_the_schedule_commands_work_on_the_real_clock(serve, sqlite):
    server = serve(sqlite)

    def schedule(*args):
        done = runtree("schedule", *args, "--json", "--server", server.address)
        assert done.returncode == 0, done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]

    schedule("create", "tick", "* * * * * *", "echo", "hi", "--concurrency-policy", "allow")
    fired = await eventually(lambda: [slot for slot in schedule("slots", "tick") if "runId" in slot])
    assert runtree("watch", fired[0]["runId"], "--server", server.address).stdout.endswith("hi\n")
    assert schedule("update", "tick", "@daily", "echo")[0]["cron"] == "@daily"
    assert schedule("pause", "tick") == schedule("show", "tick") == schedule("list")
    assert schedule("trigger", "tick")[0]["triggered"]
    assert schedule("resume", "tick")[0]["nextFireTimes"]
    assert schedule("delete", "tick") == schedule("list") == []


async def test_each_form_of_cron_gives_its_next_firing_times(world):
    for cron, expected in {
        "@daily": ["2027-01-05 00:00", "2027-01-06 00:00"],
        "@weekly": ["2027-01-10 00:00", "2027-01-17 00:00"],
        "@monthly": ["2027-02-01 00:00", "2027-03-01 00:00"],
        "@yearly": ["2028-01-01 00:00", "2029-01-01 00:00"],
        "5 7 * * mon,fri": ["2027-01-08 07:05", "2027-01-11 07:05"],
        "20 5 7 * * *": ["2027-01-05 07:05:20", "2027-01-06 07:05:20"],
    }.items():
        times = (await world.create("s", cron)).next_fire_times
        assert [time.ToMicroseconds() for time in times[:2]] == [micros(time) for time in expected], cron
        await world.call("DeleteSchedule", name="s")


async def test_runs_of_a_schedule_with_a_conversation_take_turns_each_with_a_day_to_live(world):
    await world.create("chat", "@hourly", policy="ALLOW", spec={"agent": "external", "conversation": "chat"})
    world.set("2027-01-04 09:00")
    first = await world.run_of("chat", 1)
    between = await world.client.start("external", conversation="chat")
    world.set("2027-01-04 10:00")
    second = await world.run_of("chat", 2)
    await first.finish()
    await reaches(between, Status.RUNNING)
    assert (await status(second), (await second.get()).spec.max_wall_seconds) == (Status.QUEUED, 86_400)
    await between.finish()
    await reaches(second, Status.RUNNING)


async def test_schedules_are_listed_a_page_at_a_time(world):
    names = [f"s{n:03}" for n in range(102)]
    for name in names:
        await world.create(name, "@yearly")
    await world.call("DeleteSchedule", name=names.pop(0))
    first = await world.call("ListSchedules")
    second = await world.call("ListSchedules", page_token=first.next_page_token)
    assert [schedule.name for schedule in (*first.schedules, *second.schedules)] == names
    assert (len(second.schedules), second.next_page_token) == (1, "")
