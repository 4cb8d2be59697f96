"""`runtree delete`."""

from typing import Annotated, Any

import typer

from runtree_service.cli import jobs
from runtree_service.cli.common import (
    DEFAULT_SERVER,
    Json,
    Server,
    Tls,
    Token,
    command,
    connect,
    fail,
)
from runtree_service.cli.filters import Which, with_filters
from runtree_service.cli.render import counted

app = typer.Typer()


@app.command()
@with_filters
@command
async def delete(
    which: Which,
    run_ids: Annotated[list[str] | None, typer.Argument(help="Roots' ids.", show_default=False)] = None,
    user: Annotated[
        str | None, typer.Option(help="All that this user has: runs, schedules, files and secrets.")
    ] = None,
    dry_run: jobs.DryRun = False,
    detach: jobs.Detach = False,
    as_json: Json = False,
    server: Server = DEFAULT_SERVER,
    token: Token = "",
    tls: Tls = "",
) -> None:
    """Delete whole trees for good, with their forks and conversations. Live ones are cancelled first."""
    if bool(run_ids) + bool(which) + (user is not None) != 1:
        fail("say what to delete: give either run ids, filters or --user")
    async with await connect(server, token, tls) as client:
        if user is None:
            job = await client.delete_runs(*run_ids or (), dry_run=dry_run, **which)
        else:
            job = await client.delete_user(user, dry_run=dry_run)
        if (counts := await jobs.see_through(job, "deletion", detach, as_json)) and not as_json:
            print(f"{'would delete' if dry_run else 'deleted'} {_in_words(counts)}")


def _in_words(counts: dict[str, Any]) -> str:
    things = ("tree", "schedule", "file", "secret")
    return ", ".join(counted(counts[f"{thing}s"], thing) for thing in things if f"{thing}s" in counts)
