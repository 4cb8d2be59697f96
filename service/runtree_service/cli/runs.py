"""Commands that start, follow and steer runs."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from runtree import Budget, File, RunHandle, Status
from runtree.agents.results import STATUSES, to_result
from runtree.agents.specs import Options
from runtree.errors import refusal
from runtree.v1.event_pb2 import RunEvent
from runtree.v1.run_pb2 import Run
from runtree.v1.run_service_pb2 import CreateRunResponse
from runtree_service.cli import jobs, questions, render
from runtree_service.cli.common import (
    DEFAULT_SERVER,
    Json,
    Server,
    Tls,
    Token,
    command,
    connect,
    fail,
    pairs,
    print_json,
    warn,
)
from runtree_service.cli.filters import Which, with_filters
from runtree_service.cli.outcome import Refusals, answer, conclude, follow
from runtree_service.cli.waits import Waits

app = typer.Typer()

RunId = Annotated[str, typer.Argument(help="The run's id.")]
Labels = Annotated[list[str] | None, typer.Option("--label", help="NAME=VALUE. Repeat for more.")]
Agent = Annotated[str, typer.Argument(help="The agent's name.")]
Prompt = Annotated[str, typer.Argument(help="The task. `-` reads it from standard input.")]
Params = Annotated[str, typer.Option(help="A JSON object.")]
Files = Annotated[list[Path] | None, typer.Option("--file", help="A file for the run. Repeat for more.")]
Model = Annotated[str, typer.Option(help="An alias or provider:model.")]
Tools = Annotated[list[str] | None, typer.Option("--tool", help="Narrows the tree's tools. Repeat for more.")]
Wall = Annotated[float | None, typer.Option(help="The time allowed.")]
Tokens = Annotated[
    int, typer.Option(min=0, max=2**63 - 1, help="The tree's token budget.", show_default=False)
]
Cost = Annotated[
    int, typer.Option(min=0, max=2**63 - 1, help="Its budget in millionths of a dollar.", show_default=False)
]
Batch = Annotated[
    bool, typer.Option("--batch", help="Use the provider's batch API: half the price, up to a day a call.")
]
AskForBudget = Annotated[
    bool, typer.Option("--ask-for-budget", help="When the budget runs out, ask a person to raise it.")
]


def spec_options(
    params: str,
    model: str,
    tools: list[str] | None,
    wall: float | None,
    tokens: int,
    cost: int,
    labels: list[str] | None,
    ask: bool = False,
) -> Options:
    options = Options(model=model, labels=pairs(labels, "--label"))
    if tools:
        options["tools"] = tools
    try:
        if params:
            options["params"] = json.loads(params)
    except (ValueError, RecursionError) as error:
        fail(f"--params is not JSON: {error}")
    if wall is not None:
        options["max_wall_seconds"] = wall
    if tokens or cost:
        options["budget"] = Budget(max_tokens=tokens, max_cost_micros=cost, ask=ask)
    elif ask:
        fail("--ask-for-budget needs --max-tokens or --max-cost-micros")
    return options


def read_prompt(prompt: str) -> str:
    return sys.stdin.buffer.read().decode("utf-8-sig") if prompt == "-" else prompt


@app.command()
@command
async def run(
    agent: Agent,
    prompt: Prompt = "",
    key: Annotated[
        str, typer.Option(help="An idempotency key: the same command again rejoins the run.")
    ] = "",
    detach: Annotated[bool, typer.Option("--detach", help="Print the run's id and return.")] = False,
    conversation: Annotated[str, typer.Option(help="Make it the next turn of this conversation.")] = "",
    params: Params = "",
    file: Files = None,
    model: Model = "",
    tool: Tools = None,
    max_wall_seconds: Wall = None,
    max_tokens: Tokens = 0,
    max_cost_micros: Cost = 0,
    ask_for_budget: AskForBudget = False,
    batch: Batch = False,
    label: Labels = None,
    as_json: Json = False,
    server: Server = DEFAULT_SERVER,
    token: Token = "",
    tls: Tls = "",
) -> None:
    """Run an agent and print its answer. Exits 0 completed, 1 failed, 3 cancelled, 4 timed out."""
    options = spec_options(
        params, model, tool, max_wall_seconds, max_tokens, max_cost_micros, label, ask_for_budget
    )
    options["idempotency_key"], options["conversation"], options["batch"] = key, conversation, batch
    options["files"] = [File(path) for path in file or ()]
    async with await connect(server, token, tls) as client:
        handle = await client.start(agent, read_prompt(prompt), **options)
        if detach:
            created = CreateRunResponse(run_id=handle.run_id, deduplicated=handle.deduplicated)
            return print_json(created) if as_json else print(handle.run_id)
        print(f"{'rejoined' if handle.deduplicated else 'started'} {handle.run_id}", file=sys.stderr)
        await attend(handle)
        await conclude(handle, as_json)
    return None


async def attend(handle: RunHandle) -> dict[str, Run]:
    """Shows a tree at work until its root ends, and gives its runs."""
    console, runs = Console(stderr=True), dict[str, Run]()

    def tell_news() -> None:
        for notice in waits.news():
            console.print(Text(notice), soft_wrap=True)

    def tell_waits(event: RunEvent) -> None:
        waits.note(event)
        tell_news()

    waits = Waits(handle.run_id, (await handle.get()).sequence if handle.deduplicated else 0, tell_news)
    with render.live_tree(console, runs):
        refusals = await follow(handle, runs, tell_waits)
    refusals.warn()
    return runs


@app.command()
@command
async def watch(
    run_id: RunId,
    after: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="The last sequence already seen.")] = 0,
    descendants: Annotated[bool, typer.Option(help="Include its descendants' events.")] = True,
    as_json: Json = False,
    server: Server = DEFAULT_SERVER,
    token: Token = "",
    tls: Tls = "",
) -> None:
    """Print a run's events, past and live, then its answer. Exits as `run` does."""
    async with await connect(server, token, tls) as client:
        handle, refusals = client.handle(run_id), Refusals()
        async for event in handle.events(after_sequence=after, include_descendants=descendants):
            print_json(event) if as_json else print(render.event_line(event), flush=True)
            refusals.note(event)
        if after or not descendants:  # What was left out may hold refusals too.
            refusals = await follow(handle, {})
        refusals.warn()
        await conclude(handle, as_json)


@app.command("list")
@with_filters
@command
async def list_runs(
    which: Which,
    children: Annotated[bool, typer.Option("--children", help="Children too, not only roots.")] = False,
    rehearsals: Annotated[bool, typer.Option("--rehearsals", help="Only rehearsals.")] = False,
    limit: Annotated[int, typer.Option(min=1, help="How many.")] = 30,
    as_json: Json = False,
    server: Server = DEFAULT_SERVER,
    token: Token = "",
    tls: Tls = "",
) -> None:
    """List runs, newest first."""
    runs = []
    async with await connect(server, token, tls) as client:
        async for found in client.list_runs(roots_only=not children, rehearsals=rehearsals, **which):
            runs.append(found)
            if len(runs) == limit:
                break
    rows = (
        [
            r.run_id,
            render.status_text(r),
            r.agent,
            f"{r.spawn_time.ToDatetime():%m-%d %H:%M}",
            render.spent(r.total_usage),
            r.title,
        ]
        for r in runs
    )
    print_table(runs, as_json, ["run", "status", "agent", "UTC", "spent", "prompt"], rows)


@app.command()
@command
async def show(
    run_id: RunId, as_json: Json = False, server: Server = DEFAULT_SERVER, token: Token = "", tls: Tls = ""
) -> None:
    """Show one run, with its answer so far."""
    async with await connect(server, token, tls) as client:
        found = await client.handle(run_id).get()
        if as_json:
            return print_json(found)
        may_ask = found.run.open_questions or not found.run.HasField(
            "end_time"
        )  # A parked run's is not counted.
        asked = [q async for q in client.list_questions(run_id)] if may_ask else []
    result = to_result(found.result)
    facts = {
        "run": run_id,
        "agent": result.agent,
        "model": found.spec.model,
        "status": f"{result.status} ({result.stop_reason})" if result.stop_reason else result.status,
        "clean-up": "under way" * render.is_cleaning_up(found.run)
        or render.SKIPPED * found.result.cleanup_skipped,
        "waiting": found.run.queue_reason or render.waits(found.run),
        "unread": f"{result.unread_messages:,}" * bool(result.unread_messages),
        "conversation": found.run.conversation,
        "error": str(result.error or ""),
        "spawned": found.run.spawn_time.ToJsonString(),
        "time": f"{result.wall_ms / 1000:g} s of {found.spec.max_wall_seconds:g} s",
        "spent": render.spent(result.usage),
        "with children": render.spent(result.total_usage),
        "parked": found.run.park_reason,
        "origin": render.origin(found.run),
        "retried by": found.run.retried_by,
        "reused": render.reuse(found.result.reused),
        "labels": " ".join(f"{name}={value}" for name, value in sorted(found.run.labels.items())),
        "state": json.dumps(result.state, ensure_ascii=False, default=File.to_json) if result.state else "",
        "prompt": found.spec.prompt[:1000],
    }
    for name, value in facts.items():
        if value:
            print(f"{name:<14}{render.one_line(value)}")
    for question in asked:
        print(f"\n{questions.describe(question)}\n{questions.how_to_answer(question)}")
    if traceback := found.result.error.traceback:
        print(f"\n{render.printable(traceback)}".rstrip())
    return print(f"\n{render.printable(answer(result))}".rstrip())


@app.command()
@command
async def tree(
    run_id: RunId, as_json: Json = False, server: Server = DEFAULT_SERVER, token: Token = "", tls: Tls = ""
) -> None:
    """Show a run with all its descendants."""
    async with await connect(server, token, tls) as client:
        found = await client.handle(run_id).get(include_descendants=True)
    print_json(found) if as_json else _console().print(render.tree([found.run, *found.descendants]))


@app.command()
@with_filters
@command
async def cancel(
    which: Which,
    run_id: Annotated[str | None, typer.Argument(help="The run's id.", show_default=False)] = None,
    dry_run: jobs.DryRun = False,
    detach: jobs.Detach = False,
    include_detached: Annotated[
        bool, typer.Option("--include-detached", help="Its detached descendants too.")
    ] = False,
    as_json: Json = False,
    server: Server = DEFAULT_SERVER,
    token: Token = "",
    tls: Tls = "",
) -> None:
    """Cancel a run and its attached descendants, or all the roots that filters pick."""
    run_ids = jobs.one_or_filters(run_id, which, "cancel")
    async with await connect(server, token, tls) as client:
        if run_id is None or dry_run:
            job = await client.cancel_runs(
                *run_ids, dry_run=dry_run, include_detached=include_detached, **which
            )
            if (counts := await jobs.see_through(job, "job", detach, as_json)) and not as_json:
                print(
                    f"{'would cancel' if dry_run else 'cancelled'} {render.counted(counts['trees'], 'tree')}"
                )
            return
        result = await client.handle(run_id).cancel(include_detached=include_detached)
        if result.status != Status.CANCELLED:
            warn(f"run {run_id} had already ended as {result.status}")
        await _print_status(client.handle(run_id), as_json)


@app.command()
@command
async def pause(
    run_id: RunId, as_json: Json = False, server: Server = DEFAULT_SERVER, token: Token = "", tls: Tls = ""
) -> None:
    """Hold a run at its next step."""
    async with await connect(server, token, tls) as client:
        await client.handle(run_id).pause()
        await _print_status(client.handle(run_id), as_json)


@app.command()
@command
async def resume(
    run_id: RunId, as_json: Json = False, server: Server = DEFAULT_SERVER, token: Token = "", tls: Tls = ""
) -> None:
    """Continue a paused run, or approve the fan-out that it holds."""
    async with await connect(server, token, tls) as client:
        found = (await client.handle(run_id).get()).run
        status = STATUSES[found.status]
        if status.ended:  # The RPC takes that quietly, so that it is safe to retry.
            raise refusal("RUN_ENDED", f"run {run_id} has already ended as {status}, so it cannot resume")
        if status != Status.PAUSED:
            warn(f"run {run_id} was not paused")
        if found.park_reason:
            warn(f"run {run_id} stays parked until its code matches or an admin answers")
        await client.handle(run_id).resume()
        await _print_status(client.handle(run_id), as_json)


@app.command()
@command
async def agents(
    as_json: Json = False, server: Server = DEFAULT_SERVER, token: Token = "", tls: Tls = ""
) -> None:
    """List the agents that the server can run."""
    async with await connect(server, token, tls) as client:
        found = await client.list_agents()
    print_table(found, as_json, ["agent", "description"], ([a.name, a.description[:200]] for a in found))


def print_table(messages: list[Any], as_json: bool, headers: list[str], rows: Any) -> None:
    if as_json:
        for message in messages:
            print_json(message)
        return
    table = Table(*headers, box=None, pad_edge=False)
    for column in table.columns[:-1]:
        column.no_wrap = True
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else Text(render.one_line(cell)) for cell in row))
    _console().print(table)


def _console() -> Console:
    return Console(width=None if sys.stdout.isatty() else 400)


async def _print_status(handle: RunHandle, as_json: bool) -> None:
    found = await handle.get()
    print_json(found.run) if as_json else print(f"{handle.run_id} {to_result(found.result).status}")
    if render.is_cleaning_up(found.run):
        print(f"It is cleaning up: `runtree watch {handle.run_id}` waits for that.", file=sys.stderr)
