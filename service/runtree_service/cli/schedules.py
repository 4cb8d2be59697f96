"""`runtree schedule`."""

from enum import StrEnum
from typing import Annotated

import typer

from runtree import File
from runtree.v1.schedule_pb2 import ConcurrencyPolicy, Schedule, Slot, SlotOutcome
from runtree_service.cli import runs
from runtree_service.cli.common import DEFAULT_SERVER, Json, Server, Tls, Token, command, connect
from runtree_service.cli.runs import print_table

app = typer.Typer(help="Start runs on cron schedules.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(help="The schedule's name.")]


class Overlap(StrEnum):
    FORBID = "forbid"
    ALLOW = "allow"
    REPLACE = "replace"


@app.command("update", help="Replace a schedule's whole definition.")
@app.command("create", help="Create a schedule.")
@command
async def define(
    context: typer.Context,
    name: Name,
    cron: Annotated[str, typer.Argument(help='Such as "0 7 * * mon-fri" or @daily.')],
    agent: runs.Agent,
    prompt: runs.Prompt = "",
    time_zone: Annotated[str, typer.Option(help="An IANA name.")] = "UTC",
    concurrency_policy: Annotated[
        Overlap, typer.Option(help="While the last run is going.")
    ] = Overlap.FORBID,
    catch_up_max: Annotated[int, typer.Option(min=0, max=100, help="Slots that fire after downtime.")] = 1,
    params: runs.Params = "",
    file: runs.Files = None,
    model: runs.Model = "",
    tool: runs.Tools = None,
    max_wall_seconds: runs.Wall = None,
    max_tokens: runs.Tokens = 0,
    max_cost_micros: runs.Cost = 0,
    batch: runs.Batch = False,
    label: runs.Labels = None,
    as_json: Json = False,
    server: Server = DEFAULT_SERVER,
    token: Token = "",
    tls: Tls = "",
) -> None:
    options = runs.spec_options(params, model, tool, max_wall_seconds, max_tokens, max_cost_micros, label)
    options["files"], options["batch"] = [File(path) for path in file or ()], batch
    text = runs.read_prompt(prompt)
    async with await connect(server, token, tls) as client:
        save = client.create_schedule if context.info_name == "create" else client.update_schedule
        schedule = await save(
            name,
            cron,
            agent,
            text,
            time_zone=time_zone,
            concurrency_policy=concurrency_policy.value,
            catch_up_max=catch_up_max,
            **options,
        )
    _print_schedules([schedule], as_json)


@app.command("resume", help="Let a paused schedule fire again.")
@app.command("pause", help="Stop a schedule's slots.")
@app.command("delete", help="Delete a schedule. Its runs stay.")
@app.command("show", help="Show a schedule and its next firing time.")
@command
async def by_name(
    context: typer.Context,
    name: Name,
    as_json: Json = False,
    server: Server = DEFAULT_SERVER,
    token: Token = "",
    tls: Tls = "",
) -> None:
    verb = "get" if context.info_name == "show" else context.info_name
    async with await connect(server, token, tls) as client:
        if schedule := await getattr(client, f"{verb}_schedule")(name):
            _print_schedules([schedule], as_json)


@app.command("list")
@command
async def list_schedules(
    as_json: Json = False, server: Server = DEFAULT_SERVER, token: Token = "", tls: Tls = ""
) -> None:
    """List schedules."""
    async with await connect(server, token, tls) as client:
        _print_schedules([schedule async for schedule in client.list_schedules()], as_json)


@app.command()
@command
async def trigger(
    name: Name, as_json: Json = False, server: Server = DEFAULT_SERVER, token: Token = "", tls: Tls = ""
) -> None:
    """Fire a schedule now."""
    async with await connect(server, token, tls) as client:
        _print_slots([await client.trigger_schedule(name)], as_json)


@app.command()
@command
async def slots(
    name: Name,
    limit: Annotated[int, typer.Option(min=1, max=500, help="How many.")] = 30,
    as_json: Json = False,
    server: Server = DEFAULT_SERVER,
    token: Token = "",
    tls: Tls = "",
) -> None:
    """List a schedule's slots, the latest first."""
    found = []
    async with await connect(server, token, tls) as client:
        async for slot in client.list_slots(name):
            found.append(slot)
            if len(found) == limit:
                break
    _print_slots(found, as_json)


def _print_schedules(found: list[Schedule], as_json: bool) -> None:
    def row(schedule: Schedule) -> list[str]:
        policy = ConcurrencyPolicy.Name(schedule.concurrency_policy).rpartition("_")[2].lower()
        upcoming = next((time.ToJsonString() for time in schedule.next_fire_times), "paused")
        return [schedule.name, schedule.cron, schedule.time_zone, policy, upcoming, schedule.spec.agent]

    print_table(found, as_json, ["schedule", "cron", "zone", "overlap", "next", "agent"], map(row, found))


def _print_slots(found: list[Slot], as_json: bool) -> None:
    def row(slot: Slot) -> list[str]:
        outcome = SlotOutcome.Name(slot.outcome).rpartition("_")[2].lower()
        return [slot.time.ToJsonString(), outcome, slot.run_id or slot.error.message]

    print_table(found, as_json, ["slot", "outcome", "run"], map(row, found))
