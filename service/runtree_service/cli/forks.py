"""`runtree retry`, `runtree fork` and `runtree rehearse`."""

import sys
from typing import Annotated, Any

import typer

from runtree import Budget, RunHandle
from runtree.v1.run_pb2 import RunResult
from runtree.v1.run_service_pb2 import ForkRunResponse
from runtree_service.cli import jobs, render
from runtree_service.cli.common import (
    DEFAULT_SERVER,
    Json,
    Server,
    Tls,
    Token,
    command,
    connect,
    fail,
    print_json,
    warn,
)
from runtree_service.cli.filters import Which, with_filters
from runtree_service.cli.outcome import conclude
from runtree_service.cli.runs import Cost, Tokens, Wall, attend

app = typer.Typer()

Root = Annotated[str, typer.Argument(help="The id of the tree's root.")]
Model = Annotated[str, typer.Option(help="An alias or provider:model, for every new model call.")]
Key = Annotated[str, typer.Option(help="An idempotency key: the same command again rejoins the new tree.")]
Detach = Annotated[bool, typer.Option("--detach", help="Print the new run's id and return.")]


@app.command()
@with_filters
@command
async def retry(
    which: Which,
    run_id: Annotated[
        str | None, typer.Argument(help="The id of the tree's root.", show_default=False)
    ] = None,
    dry_run: jobs.DryRun = False,
    max_concurrency: Annotated[
        int, typer.Option(min=1, max=1000, help="With filters, how many retries work at once.")
    ] = 100,
    model: Model = "",
    key: Key = "",
    detach: Detach = False,
    max_wall_seconds: Wall = None,
    max_tokens: Tokens = 0,
    max_cost_micros: Cost = 0,
    as_json: Json = False,
    server: Server = DEFAULT_SERVER,
    token: Token = "",
    tls: Tls = "",
) -> None:
    """Run an ended tree again on today's code, and pay only for what failed. Exits as `run` does.

    With filters, a job retries each tree that they pick. It exits 1 if any could not be retried.
    """
    run_ids = jobs.one_or_filters(run_id, which, "retry")
    async with await connect(server, token, tls) as client:
        if run_id is None or dry_run:
            job = await client.retry_runs(
                *run_ids,
                dry_run=dry_run,
                idempotency_key=key,
                max_concurrency=max_concurrency,
                model=model,
                budget=_budget(max_tokens, max_cost_micros),
                max_wall_seconds=max_wall_seconds,
                **which,
            )
            if counts := await jobs.see_through(job, "job", detach, as_json):
                _report(counts, dry_run, as_json)
            return
        handle = await client.handle(run_id).fork(
            model=model,
            budget=_budget(max_tokens, max_cost_micros),
            max_wall_seconds=max_wall_seconds,
            idempotency_key=key,
        )
        await _see_through(handle, run_id, detach, as_json)


@app.command()
@command
async def fork(
    run_id: Root,
    at: Annotated[
        int, typer.Option(min=1, max=2**63 - 1, help="The last sequence to keep, as `watch` shows.")
    ],
    model: Model = "",
    key: Key = "",
    detach: Detach = False,
    max_wall_seconds: Wall = None,
    max_tokens: Tokens = 0,
    max_cost_micros: Cost = 0,
    as_json: Json = False,
    server: Server = DEFAULT_SERVER,
    token: Token = "",
    tls: Tls = "",
) -> None:
    """Start a new tree from the middle of another, perhaps on another model. Exits as `run` does."""
    async with await connect(server, token, tls) as client:
        handle = await client.handle(run_id).fork(
            at_sequence=at,
            model=model,
            budget=_budget(max_tokens, max_cost_micros),
            max_wall_seconds=max_wall_seconds,
            idempotency_key=key,
        )
        await _see_through(handle, run_id, detach, as_json)


@app.command()
@command
async def rehearse(
    run_id: Root,
    model: Model = "",
    key: Key = "",
    detach: Detach = False,
    max_wall_seconds: Wall = None,
    max_tokens: Tokens = 0,
    max_cost_micros: Cost = 0,
    as_json: Json = False,
    server: Server = DEFAULT_SERVER,
    token: Token = "",
    tls: Tls = "",
) -> None:
    """Run an ended tree again on today's code and prompts, with no effect. Exits as `run` does."""
    async with await connect(server, token, tls) as client:
        handle = await client.handle(run_id).fork(
            rehearsal=True,
            model=model,
            budget=_budget(max_tokens, max_cost_micros),
            max_wall_seconds=max_wall_seconds,
            idempotency_key=key,
        )
        await _see_through(handle, run_id, detach, as_json)


def _report(counts: dict[str, Any], dry_run: bool, as_json: bool) -> None:
    if not as_json:
        before = f", and {counts['already_retried']:,} had a retry already" * bool(counts["already_retried"])
        print(f"{'would retry' if dry_run else 'retried'} {render.counted(counts['trees'], 'tree')}{before}")
    if left := counts["not_retried"]:
        for each in counts["refusals"]:
            warn(f"cannot retry {each['run_id']} [{each['reason']}]")
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in counts["reasons"].items())
        fail(f"{render.counted(left, 'tree')} cannot be retried ({reasons}): `runtree retry RUN` says why", 1)


def _budget(tokens: int, cost: int) -> Budget | None:
    return Budget(max_tokens=tokens, max_cost_micros=cost) if tokens or cost else None


async def _see_through(handle: RunHandle, asked: str, detach: bool, as_json: bool) -> None:
    if detach:
        created = ForkRunResponse(run_id=handle.run_id, deduplicated=handle.deduplicated)
        return print_json(created) if as_json else print(handle.run_id)
    run = (await handle.get()).run
    origin = f"a {render.origin(run)}" + f", which comes after {asked} in its chain of retries" * (
        run.forked_from != asked
    )
    print(f"{'rejoined' if handle.deduplicated else 'started'} {handle.run_id}, {origin}", file=sys.stderr)
    runs = await attend(handle)
    summary = bill((await handle.get()).result, len(runs))
    try:
        return await conclude(handle, as_json)
    finally:
        sys.stdout.flush()
        print(summary, file=sys.stderr)


def bill(result: RunResult, runs: int) -> str:
    """What a fork of so many runs reused, saved and spent."""
    reused, saved, spent = result.reused, result.reused.saved, result.total_usage
    calls = render.counted(reused.calls, "call")
    facts = {
        "reused": f"{reused.runs:,} of {render.counted(runs, 'run')}, and {calls}",
        "saved": render.spent(saved),
        "spent": render.spent(spent) or "no tokens",
    }
    if saved.cost_micros and not (saved.cost_incomplete or spent.cost_incomplete):
        facts["saved"] += (
            f" ({100 * saved.cost_micros // (saved.cost_micros + spent.cost_micros)}% of the cost)"
        )
    return "\n".join(f"{name:<8}{value}" for name, value in facts.items() if value)
