"""The command itself."""

import itertools
import json
import shutil
import sys
from collections.abc import Mapping
from contextlib import aclosing
from pathlib import Path
from typing import Annotated

import typer

from runtree import Budget, Client, Status
from runtree_service.cli.common import (
    DEFAULT_SERVER,
    Agents,
    Config,
    Server,
    Tls,
    Token,
    command,
    connect,
    fail,
)
from runtree_service.cli.evals.report import EXIT_CODES, Case, Report
from runtree_service.cli.filters import Which, with_filters
from runtree_service.cli.render import counted, one_line
from runtree_service.domain.jobs import JOBS

app = typer.Typer()

FAILURES = {Status.FAILED, Status.TIMED_OUT}
# An eval resumes although these options have changed.
MAY_CHANGE = ("max_tokens", "max_cost_micros", "at_once", "as_json", "open_", "token")
MOST = 2**63 - 1


@app.command("eval")
@with_filters
@command
async def evaluate(
    context: typer.Context,
    which: Which,
    agents: Agents = None,
    limit: Annotated[int, typer.Option(min=1, help="How many runs, newest first.")] = 100,
    scorer: Annotated[str, typer.Option(help="An agent of the folder, which gives each side a number.")] = "",
    model: Annotated[
        str, typer.Option(help="An alias or provider:model, for the rehearsals' model agents.")
    ] = "",
    max_tokens: Annotated[int, typer.Option(min=0, max=MOST, help="The budget of the whole eval.")] = 0,
    max_cost_micros: Annotated[
        int, typer.Option(min=0, max=MOST, help="The same, in millionths of a dollar.")
    ] = 0,
    at_once: Annotated[int, typer.Option(min=1, max=256, help="How many runs are rehearsed at once.")] = 4,
    config: Config = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    open_: Annotated[
        bool, typer.Option("--open", help="Show old and new in the dashboard, and stay up until Ctrl-C.")
    ] = False,
    server: Server = DEFAULT_SERVER,
    token: Token = "",
    tls: Tls = "",
) -> None:
    """Rehearse past runs on a folder of agents. Exits 1 if the new is worse, and 3 if it cannot tell."""
    from runtree_service.cli.evals.stage import open_stage, private_folder  # Slow to import.
    from runtree_service.cli.evals.trials import Trials
    from runtree_service.cli.evals.viewing import show
    from runtree_service.settings import load_settings

    settings = load_settings(config, agents=agents)
    if not settings.agents:
        fail("name the folder to try with --agents")
    if not (max_tokens or max_cost_micros):
        fail("an eval needs a budget: give --max-tokens or --max-cost-micros")
    # Runs that are picked for having gone well do worse next time, by chance alone.
    if not set(which.get("statuses", ())) <= FAILURES or which.get("retried") is False:
        fail("--not-retried, and any --status but failed and timed_out, would make the comparison unfair")
    async with await connect(server, token, tls) as client:
        me = await client.caller()
        sees_all = {"admin", "read-tenant"} <= set(me.scopes)
        options = sorted((name, value) for name, value in context.params.items() if name not in MAY_CHANGE)
        with private_folder(settings, (me.tenant, me.user, options)) as folder:
            which = {"statuses": [Status.COMPLETED, *FAILURES], **which, "mine": not sees_all}
            run_ids = await _plan(client, folder / "runs.json", which, limit)
            print(f"{folder} has copies of the runs, until all are judged", file=sys.stderr)
            async with open_stage(settings, folder, client) as stage:
                known = [each.name for each in await stage.client.as_user(me.tenant, me.user).list_agents()]
                if scorer and scorer not in known:
                    fail(f"--scorer: the folder has no agent {scorer!r}: use {', '.join(known)}")
                budget = Budget(max_tokens=max_tokens, max_cost_micros=max_cost_micros)
                trials, done = Trials(stage, me.tenant, budget, model, scorer), itertools.count(1)
                cases = await trials.run(run_ids, at_once, lambda case: _tell(case, next(done), len(run_ids)))
            _print(report := Report(cases), trials.purse.spent, as_json)
            if open_:
                await show(folder, me.tenant)
            if report.not_judged:
                print("the same command tries the rest again, and you may raise its budget", file=sys.stderr)
            else:
                shutil.rmtree(folder)
    raise typer.Exit(EXIT_CODES[report.verdict])


def _print(report: Report, purse: Mapping[str, int], as_json: bool) -> None:
    spent = {"tokens": purse["max_tokens"], "cost_micros": purse["max_cost_micros"]}
    if as_json:
        print(json.dumps(report.as_json() | {"spent": spent}))
    else:
        print(f"spent {counted(spent['tokens'], 'token')} and ${spent['cost_micros'] / 1e6:.4f}\n")
        print("\n".join(report.lines()))
    sys.stdout.flush()  # The command may stay up.


async def _plan(client: Client, file: Path, which: Which, limit: int) -> list[str]:
    """Made once, so that an eval which resumes has the same runs. A retry would count its task twice."""
    if file.exists():
        print("resuming", file=sys.stderr)
        return list(json.loads(file.read_text()))
    run_ids = []
    async with aclosing(client.list_runs(roots_only=True, **which)) as found:
        async for run in found:
            run_ids += [run.run_id] * (not run.forked_from and run.agent not in JOBS)
            if len(run_ids) == limit:
                break
    if not run_ids:
        others = ". Other users' runs need the scopes admin and read-tenant" * which["mine"]
        fail(f"no run that has ended matches{others}")
    file.with_suffix(".new").write_text(json.dumps(run_ids))
    file.with_suffix(".new").rename(file)
    return run_ids


def _tell(case: Case, done: int, total: int) -> None:
    how = case.not_judged or ("diverged" if case.diverged else case.new.status)
    print(one_line(f"{done}/{total} {case.run_id} {how}"), file=sys.stderr)
