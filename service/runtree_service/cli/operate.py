"""Commands for whoever runs the server."""

import hashlib
import json
import re
import secrets
import sys
import time
from contextlib import AsyncExitStack
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from runtree_service.cli.common import (
    DEFAULT_SERVER,
    UNIT_SECONDS,
    Agents,
    Config,
    Db,
    Server,
    Tls,
    Token,
    bearer,
    command,
    connect,
    fail,
    trust,
    warn,
)
from runtree_service.cli.daemon import Signals, announce, collect_less_often, daemon
from runtree_service.cli.logs import start_logging
from runtree_service.cli.render import printable

app = typer.Typer()
projections = typer.Typer(help="Manage the read models.", no_args_is_help=True)
app.add_typer(projections, name="projections")


class Scope(StrEnum):
    READ = "read"
    WRITE = "write"
    READ_TENANT = "read-tenant"
    APPROVE = "approve"
    WORK = "work"
    METRICS = "metrics"
    ADMIN = "admin"


class Hosting(StrEnum):
    SERVER = "server"
    WORKER = "worker"


Model = Annotated[
    str | None, typer.Option(help="The model of agents that name none: an alias or provider:model.")
]


@app.command()
@daemon
async def serve(
    agents: Agents = None,
    db: Db = None,
    listen: Annotated[
        str | None, typer.Option(help="The gRPC address.", show_default="127.0.0.1:50051")
    ] = None,
    http: Annotated[str | None, typer.Option(help="The address of the dashboard and HTTP APIs.")] = None,
    model: Model = None,
    config: Config = None,
    insecure: Annotated[
        bool | None, typer.Option("--insecure", help="Listen beyond loopback without auth.")
    ] = None,
    reload: Annotated[
        bool, typer.Option("--reload", help="Pick up edits of the agents and settings.")
    ] = False,
    processes: Annotated[
        int,
        typer.Option(min=1, max=256, help="Replicas behind the one address, a core each. Needs PostgreSQL."),
    ] = 1,
) -> None:
    """Run the server."""
    from runtree_service.settings import load_settings

    flags: dict[str, Any] = {"agents": agents, "db": db, "listen": listen, "http": http}
    flags |= {"model": model, "insecure": insecure}
    settings = load_settings(config, **flags)
    start_logging(settings.log_level)
    signals = Signals()
    if reload or processes > 1:
        from runtree_service.cli.supervisor.group import Plan
        from runtree_service.cli.supervisor.supervise import supervise

        await supervise(Plan(config, flags, processes, reload), settings, signals)
    from runtree_service import bootstrap

    async with bootstrap.serve(settings) as server:
        collect_less_often()
        announce(server.address, server.url)
        await signals.first.wait()
        await signals.allow(server.engine.drain(), settings.drain_seconds)


@app.command()
@daemon
async def worker(
    agents: Annotated[Path, typer.Option(envvar="RUNTREE_AGENTS", help="The folder of @agent functions.")],
    capacity: Annotated[int, typer.Option(min=1, max=10_000, help="Runs at work at once.")] = 64,
    max_concurrent_steps: Annotated[
        int, typer.Option(min=0, help="Steps at once.", show_default="256, or the capacity if that is more")
    ] = 0,
    drain_seconds: Annotated[
        float,
        typer.Option(
            min=0, max=1e9, envvar="RUNTREE_DRAIN_SECONDS", help="How long a stop waits for steps in flight."
        ),
    ] = 25,
    server: Server = DEFAULT_SERVER,
    token: Token = "",
    tls: Tls = "",
) -> None:
    """Serve code agents outside the server."""
    from runtree.agents.definitions import CodeAgent
    from runtree.worker import Worker
    from runtree_service.agents.catalog import code_profile
    from runtree_service.agents.folder import read_folder

    folder = read_folder(agents)
    teams = {str(team.path) for team in folder.teams}
    found = [(at, agent) for at, agent in folder.agents if isinstance(agent, CodeAgent) and at not in teams]
    left_out = [(source, f"agent {a.name!r}") for source, a in folder.agents if (source, a) not in found]
    left_out += [(source, f"tool {tool.function.__name__!r}") for source, tool in folder.tools]
    for source, what in left_out:
        warn(f"{source}: a worker does not serve the {what}: give the file to `runtree serve`")
    for warning in folder.warnings:
        warn(warning)
    if not found:
        fail(f"{agents} has no @agent function. Markdown agents are served by the server itself.")
    for source, agent in found:
        code_profile(agent, source)
    start_logging("info")
    async with folder.alive() as alive:
        serving = Worker(
            [agent for at, agent in alive.agents if isinstance(agent, CodeAgent) and at not in teams],
            server.split(","),
            capacity,
            bearer(token),
            trust(tls),
            max_concurrent_steps,
        )
        collect_less_often()
        signals = Signals()
        try:
            await serving.run(until=signals.first)
            await signals.allow(serving.drain(), drain_seconds)
        finally:
            await serving.leave()


@app.command()
@command
async def check(
    agents: Agents = None,
    model: Model = None,
    config: Config = None,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on warnings too.")] = False,
    replay: Annotated[
        bool,
        typer.Option(
            "--replay", help="Replay the server's live runs on this code. Exits 1 if any would break."
        ),
    ] = False,
    hosted_by: Annotated[
        Hosting | None, typer.Option(help="With --replay: only the runs that this kind of host carries out.")
    ] = None,
    replay_seconds: Annotated[
        int, typer.Option(min=1, max=86_400, help="With --replay: the time for each run.")
    ] = 20,
    server: Server = DEFAULT_SERVER,
    token: Token = "",
    tls: Tls = "",
) -> None:
    """Check the settings, agents and tools without serving."""
    from runtree_service.bootstrap import open_catalog
    from runtree_service.settings import load_settings

    settings = load_settings(config, agents=agents, model=model)
    async with AsyncExitStack() as stack:
        catalog = await open_catalog(settings, stack)
    for name, agent in () if replay else sorted(catalog.rules.agents.items()):
        facts = {
            "model": agent.model,
            "tools": ", ".join(agent.tools or ()),
            "needs approval": ", ".join(agent.approval),
            "spawns": ", ".join(agent.spawnable),
        }
        lines = [
            name,
            *agent.description.splitlines(),
            *(f"{fact}: {value}" for fact, value in facts.items() if value),
        ]
        print(printable("\n    ".join(lines)))
    for skill in () if replay else catalog.skills.offered():
        print(printable(f"skill {skill.name}\n    {skill.description}"))
    for warning in catalog.warnings:
        warn(warning)
    if strict and catalog.warnings:
        fail("there are warnings, and --strict is set")
    if replay:
        from runtree_service.cli.replay import check_live_runs
        from runtree_service.cli.replayer import Origin

        if settings.agents is None:
            fail("--replay needs a folder of agents: give --agents")
        async with await connect(server, token, tls) as client:
            await check_live_runs(
                client,
                Origin(server, token, tls),
                settings.agents,
                catalog.rules.agents,
                hosted_by,
                replay_seconds,
            )


@projections.command()
@command
async def rebuild(db: Db = None, config: Config = None) -> None:
    """Drop the read models and build them again from the log. Servers may keep running."""
    from runtree_projections import read_models
    from runtree_service.settings import load_settings
    from runtree_service.store.maintenance import open_log

    with open_log(load_settings(config, db=db).db) as event_log:
        read_models.clear(event_log.db)
        print(f"rebuilt up to position {event_log.project()}")


@app.command()
@command
async def prune(
    older_than: Annotated[
        str, typer.Option(help="Only what ended this long ago, such as 30d, 12h or 0s.", show_default=False)
    ] = "",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only count.")] = False,
    stray_blobs: Annotated[
        bool,
        typer.Option(
            "--stray-blobs", help="After a restore: only remove blobs that the store does not know."
        ),
    ] = False,
    db: Db = None,
    config: Config = None,
) -> None:
    """Delete finished trees whose keys have expired, old segments of live runs, and old slot records.

    Without --older-than, slots and trees without a key are kept as long as a key would be: a day.
    """
    from runtree_service.settings import load_settings
    from runtree_service.store.blobs import strays
    from runtree_service.store.blobs.blobs import Blobs
    from runtree_service.store.maintenance import open_log
    from runtree_service.store.prune import Pruner

    age = re.fullmatch(r"([0-9]{1,9})([smhd])", older_than)
    if older_than and not age:
        fail(f"--older-than takes a number and s, m, h or d, such as 30d, not {older_than!r}")
    settings, now = load_settings(config, db=db), time.time_ns() // 1000
    seconds = int(age[1]) * UNIT_SECONDS[age[2]] if age else settings.idempotency_ttl_seconds
    before = max(now - round(seconds * 1e6), 0)
    with open_log(settings.db) as event_log:
        if stray_blobs:
            count = strays.remove(event_log.db, settings.blobs, dry_run)
            print(f"{'would remove' if dry_run else 'removed'} {count} parts of stray blobs")
            return
        pruner = Pruner(event_log, now, dry_run)
        trees, slots = pruner.trees(before if age else now, before), pruner.slots(before)
        # They have messages' idempotency keys, which must last as long as any other.
        segments = pruner.segments(min(before, now - round(settings.idempotency_ttl_seconds * 1e6)))
        if not dry_run:
            Blobs(event_log.db, settings.blobs).sweep()
    of_live_runs = f", {segments} segments of live runs" * bool(segments)
    print(f"{'would prune' if dry_run else 'pruned'} {trees} trees{of_live_runs} and {slots} slot records")


@app.command()
def token(
    tenant: Annotated[str, typer.Option(help="Its tenant.")] = "default",
    user: Annotated[str, typer.Option(help="Its user.")] = "default",
    scope: Annotated[
        list[Scope] | None, typer.Option(help="Repeat for more.", show_default="read and write")
    ] = None,
) -> None:
    """Make a bearer token. It goes to standard error; its entry for runtree.toml, to standard output."""
    if not all(name.isprintable() and 0 < len(name) <= 128 for name in (tenant, user)):
        fail("a tenant or user is 1 to 128 printable characters")
    secret = "rt_" + secrets.token_urlsafe(32)
    entry = {"sha256": hashlib.sha256(secret.encode()).hexdigest(), "tenant": tenant, "user": user}
    print(f"Keep this token, since only its hash is stored:\n{secret}", file=sys.stderr)
    print("\n[[tokens]]")
    for name, value in {**entry, "scopes": scope or [Scope.READ, Scope.WRITE]}.items():
        print(f"{name} = {json.dumps(value, ensure_ascii=False)}")
