"""What the commands that start a job share."""

import sys
from contextlib import aclosing
from typing import Annotated, Any

import typer

from runtree import RunHandle, Status
from runtree.values import from_payload
from runtree_service.cli.common import EXIT_CODES, fail, print_json
from runtree_service.cli.filters import Which
from runtree_service.cli.render import counted

DryRun = Annotated[bool, typer.Option("--dry-run", help="Only say which trees it would take.")]
Detach = Annotated[bool, typer.Option("--detach", help="Print the job's id and return.")]


def one_or_filters(run_id: str | None, which: Which, verb: str) -> list[str]:
    if (run_id is not None) == bool(which):
        fail(f"say what to {verb}: give either a run's id or filters")
    return [] if run_id is None else [run_id]


async def see_through(job: RunHandle, name: str, detach: bool, as_json: bool) -> dict[str, Any]:
    """Follows a job to its end, and gives its counts. With `detach` there are none."""
    if detach:
        print(job.run_id)
        return {}
    print(f"started {job.run_id}", file=sys.stderr)
    await _show_progress(job)
    result = await job.result()
    if as_json:
        print_json((await job.get()).result)
    if result.status != Status.COMPLETED:
        why = f": {result.error}" if result.error else ""
        fail(
            f"the {name} ended as {result.status}{why}. Run it again for the rest", EXIT_CODES[result.status]
        )
    counts: dict[str, Any] = result.structured
    for run_id in () if as_json else counts.get("run_ids", ()):
        print(run_id)
    return counts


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
