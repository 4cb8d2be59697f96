"""`runtree demo`: a real server, a dropped connection, an approval and a retry, in one process."""

import tempfile
import uuid
from contextlib import aclosing
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from runtree import Client, Result, RunHandle, Status
from runtree.v1.run_pb2 import Run
from runtree_projections import summaries
from runtree_service.cli import render
from runtree_service.cli.browsing import open_page, stay_up
from runtree_service.cli.common import Config, command, fail
from runtree_service.cli.forks import bill
from runtree_service.cli.logs import start_logging

app = typer.Typer()

MODEL_FILES = 8


@app.command()
@command
async def demo(
    folder: Annotated[
        Path,
        typer.Argument(
            exists=True, file_okay=False, help="Python files to review.", show_default="some of Runtree's own"
        ),
    ] = Path(__file__).parents[1] / "domain",
    model: Annotated[str | None, typer.Option(help="Have this model review the files, not `ast`.")] = None,
    max_files: Annotated[
        int | None,
        typer.Option(min=1, max=999, help="How many.", show_default=f"999, or {MODEL_FILES} with --model"),
    ] = None,
    open_: Annotated[
        bool, typer.Option("--open", help="Show the run in the dashboard, and stay up until Ctrl-C.")
    ] = False,
    config: Config = None,
) -> None:
    """Review a folder with a tree of agents: drop and rejoin, approve, fail, and retry for nothing."""
    from runtree_service import bootstrap
    from runtree_service.settings import load_settings

    start_logging("error")
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=False)
    with tempfile.TemporaryDirectory(prefix="runtree-demo-") as scratch:
        outbox = Path(scratch, "outbox")  # Not there yet, so that the first tree fails at its last step.
        max_files = max_files or (MODEL_FILES if model else 999)
        params = {"use_model": bool(model), "max_files": max_files, "outbox": str(outbox)}
        # A runtree.toml gives the demo its models, but never its database, agents or auth.
        given = load_settings(config, model=model)
        settings = type(given).model_construct(
            agents=Path(__file__).with_name("demo_agents"),
            db=f"sqlite:///{scratch}/demo.db",
            listen="127.0.0.1:0",
            http="127.0.0.1:0" if open_ else None,
            **{name: getattr(given, name) for name in ("model", "models", "providers")},
        )
        async with bootstrap.serve(settings) as server:
            console.print(
                f"Reviewing {render.printable(str(folder))} on a server at {server.address}", soft_wrap=True
            )
            prices = "" if model else "the prices (no model is called), "
            console.print(f"Simulated: {prices}the person and the fault.\n", style="dim")
            first = Watcher(console)
            result = await _run_and_rejoin(first, server.address, server.url, str(folder.resolve()), params)
            if first.approved and result.status == Status.FAILED:
                console.print(f"\nThe last step failed: {result.error}", style="red")
                outbox.mkdir()
                console.print("Made the outbox, and retried the tree.")
                result = await _retry(console, server.address, result.run_id)
            try:
                _summarise(console, result)
            finally:
                if open_:  # A review that failed is worth a look too.
                    await stay_up(console, _page(server.url, result.run_id))


def _page(url: str, run_id: str) -> str:
    return f"{url}/#/runs/{run_id}"


class Watcher:
    """Follows one tree over any number of connections, and stands in for the person whom it asks."""

    def __init__(self, console: Console) -> None:
        self.console = console
        self.runs: dict[str, Run] = {}
        self.seen = 0
        self.approved = False

    async def follow(self, client: Client, run: RunHandle, leave_early: bool = False) -> None:
        async with aclosing(run.events(after_sequence=self.seen, include_descendants=True)) as events:
            async for event in events:
                if event.sequence != self.seen + 1:
                    fail(f"event {event.sequence} came after event {self.seen}")
                summaries.fold(self.runs, event)
                self.seen = event.sequence
                if event.HasField("question_asked") and not event.reused:
                    self.console.print(
                        f"The lead waits for a person: {event.question_asked.text}", style="yellow"
                    )
                    await client.answer(event.question_asked.question_id, True)
                    self.console.print("Approved.", style="green")
                    self.approved = True
                if leave_early and 3 * sum(r.HasField("end_time") for r in self.runs.values()) >= len(
                    self.runs
                ):
                    return


async def _run_and_rejoin(
    watcher: Watcher, address: str, url: str, folder: str, params: dict[str, Any]
) -> Result:
    console, key = watcher.console, f"demo-{uuid.uuid4().hex[:8]}"
    with render.live_tree(console, watcher.runs):
        async with Client(address) as client:
            run = await client.start("lead", folder, params=params, idempotency_key=key)
            console.print(f"Started run {run.run_id} with the key {key}")
            if url:
                open_page(console, _page(url, run.run_id))
            await watcher.follow(client, run, leave_early=True)
        console.print(f"Dropped the connection after event {watcher.seen}. The tree goes on.", style="yellow")
        async with Client(address) as client:
            run = await client.start("lead", folder, params=params, idempotency_key=key)
            console.print(
                f"Rejoined run {run.run_id} by its key (deduplicated: {run.deduplicated})", style="green"
            )
            await watcher.follow(client, run)
            result = await run.result()
    if not console.is_terminal:
        console.print(render.tree(watcher.runs.values(), 12))
    console.print(f"Saw all {watcher.seen} events of {len(watcher.runs)} runs, none missed and none twice.")
    return result


async def _retry(console: Console, address: str, run_id: str) -> Result:
    watcher = Watcher(console)
    async with Client(address) as client:
        retry = await client.handle(run_id).fork()
        await watcher.follow(client, retry)
        console.print(bill((await retry.get()).result, len(watcher.runs)), style="green")
        if not watcher.approved:
            console.print("Nobody was asked again.\n", style="green")
        return await retry.result()


def _summarise(console: Console, result: Result) -> None:
    if result.status != Status.COMPLETED:
        fail(f"the review ended as {result.status}: {result.error}", 1)
    report = result.structured
    reviews: dict[str, dict[str, Any]] = report["reviews"]
    measured = {file: review for file, review in reviews.items() if "functions" in review}
    facts = [f"{len(reviews)} files", f"{report['lines']:,} lines"]
    facts += [
        f"{sum(r[kind] for r in measured.values())} {kind}" for kind in ("functions", "classes") if measured
    ]
    lines = [f"Reviewed {', '.join(facts)}."]
    if report["left_out"]:
        lines.append(f"Left out {report['left_out']} more files: see --max-files.")
    busiest = sorted(
        ((*r["most_branches"], file) for file, r in measured.items() if r["most_branches"]), reverse=True
    )
    lines += [f"  {branches:>3} branches  {file}:{line} {name}" for branches, line, name, file in busiest[:5]]
    lines += [f"  bare except   {file}:{line}" for file, r in measured.items() for line in r["bare_excepts"]]
    lines += [f"  {file}: {render.one_line(r['opinion'])}" for file, r in reviews.items() if "opinion" in r]
    lines += [f"  could not review {file}: {why}" for file, why in report["failures"].items()]
    console.print(render.printable("\n".join(lines)), soft_wrap=True)
    if not reviews:
        fail("no file could be reviewed" if report["failures"] else "the folder has no Python files", 1)
