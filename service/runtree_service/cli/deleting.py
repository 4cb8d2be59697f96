"""`runtree delete`."""

import sys
from contextlib import aclosing
from typing import Annotated, Any

import typer

from runtree import RunHandle, Status
from runtree.values import from_payload
from runtree_service.cli import runs
from runtree_service.cli.common import (
    DEFAULT_SERVER,
    EXIT_CODES,
    Json,
    Server,
    Tls,
    Token,
    command,
    connect,
    fail,
    print_json,
)
from runtree_service.cli.render import counted

app = typer.Typer()


@app.command()
@command
async def delete(
    run_ids: Annotated[list[str] | None, typer.Argument(help="Roots' ids.", show_default=False)] = None,
    user: Annotated[
        str | None, typer.Option(help="All that this user has: runs, schedules, files and secrets.")
    ] = None,
    status: runs.Statuses = None,
    agent: runs.OfAgent = None,
    schedule: runs.OfSchedule = None,
    conversation: runs.OfConversation = None,
    has_questions: runs.HasQuestions = False,
    label: runs.Labels = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    detach: Annotated[bool, typer.Option("--detach", help="Print the job's id and return.")] = False,
    as_json: Json = False,
    server: Server = DEFAULT_SERVER,
    token: Token = "",
    tls: Tls = "",
) -> None:
    """Delete whole trees for good, with their forks and conversations. Live ones are cancelled first."""
    which = runs.filters(status, agent, schedule, conversation, has_questions, label)
    if bool(run_ids) + bool(which) + (user is not None) != 1:
        fail("say what to delete: give either run ids, filters or --user")
    async with await connect(server, token, tls) as client:
        if user is None:
            job = await client.delete_runs(*run_ids or (), dry_run=dry_run, **which)
        else:
            job = await client.delete_user(user, dry_run=dry_run)
        if detach:
            return print(job.run_id)
        print(f"started {job.run_id}", file=sys.stderr)
        await _show_progress(job)
        result = await job.result()
        if as_json:
            print_json((await job.get()).result)
    if result.status != Status.COMPLETED:
        why = f": {result.error}" if result.error else ""
        fail(
            f"the deletion ended as {result.status}{why}. Run it again for the rest",
            EXIT_CODES[result.status],
        )
    if not as_json:
        for run_id in result.structured.get("run_ids", ()):
            print(run_id)
        print(f"{'would delete' if dry_run else 'deleted'} {_in_words(result.structured)}")
    return None


async def _show_progress(job: RunHandle) -> None:
    shown = ""
    async with aclosing(job.events()) as events:
        async for event in events:
            if state := from_payload(event.state_changed_payload):
                line = f"{counted(trees, 'tree')} so far" if (trees := state["counts"].get("trees")) else ""
                line = (
                    f"waiting: {state['waiting_for']}"
                    if state["waiting_for"]
                    else line * bool(state["at_hand"])
                )
                if line and line != shown:
                    print(shown := line, file=sys.stderr)


def _in_words(counts: dict[str, Any]) -> str:
    things = ("tree", "schedule", "file", "secret")
    return ", ".join(counted(counts[f"{thing}s"], thing) for thing in things if f"{thing}s" in counts)
