"""`runtree check --replay`: which of a server's live runs would break on a folder's code."""

import asyncio
import multiprocessing
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import typer

from runtree import Client, NotFound
from runtree.agents.decisions import DECIDER
from runtree.agents.results import STATUSES
from runtree.runs import tree_of
from runtree.v1.event_pb2 import RUNNER_CODE, RUNNER_MODEL, RUNNER_WORKER
from runtree_service.cli import replayer
from runtree_service.cli.render import counted, one_line
from runtree_service.cli.replayer import Case, Origin
from runtree_service.cli.trees import events_so_far
from runtree_service.domain import views
from runtree_service.domain.fold import fold
from runtree_service.domain.rules.rules import Profile, carrier_of
from runtree_service.domain.tree.run import Run
from runtree_service.engine.running.delivery import outcomes_after

TREES_AT_ONCE, GRACE_SECONDS = 8, 2
RUNNERS = {"server": {RUNNER_CODE, RUNNER_MODEL}, "worker": {RUNNER_WORKER}}


async def check_live_runs(
    client: Client,
    origin: Origin,
    folder: Path,
    agents: Mapping[str, Profile],
    hosted_by: str | None,
    seconds: float,
) -> None:
    runners = RUNNERS[hosted_by] if hosted_by else RUNNERS["server"] | RUNNERS["worker"]
    live = [number for number, status in STATUSES.items() if not status.ended]
    tree_ids = iter({tree_of(run.run_id) async for run in client.list_runs(statuses=live)})
    names, flaws, cases = dict[str, str](), dict[str, str](), list[Case]()

    async def read() -> None:
        for tree_id in tree_ids:
            with suppress(NotFound):  # It has ended and been pruned since.
                tree = fold(tree_id, await events_so_far(client, tree_id))
                for run in tree.runs.values():
                    if run.done or run.continuing or run.terms.runner not in runners:
                        continue
                    name, names[run.id] = carrier_of(run.terms.spec), run.terms.spec.agent
                    needed = RUNNER_MODEL if run.terms.runner == RUNNER_MODEL else RUNNER_CODE
                    if name not in agents or agents[name].runner != needed:
                        flaws[run.id] = f"its agent is gone from {folder}"
                    elif needed == RUNNER_CODE and name != DECIDER:  # Its code is not the folder's.
                        cases.append(_case(run, tree.version, origin))

    await asyncio.gather(*(read() for _ in range(TREES_AT_ONCE)))
    flaws |= _replay(folder, cases, seconds)
    broken = sorted(run_id for run_id, flaw in flaws.items() if flaw)
    for run_id in broken:
        print(one_line(f"{run_id} {names[run_id]}: {flaws[run_id]}"))
    print(f"{len(broken) or 'none'} of {counted(len(names), 'live run')} would break")
    if broken:
        raise typer.Exit(1)


def _case(run: Run, version: int, origin: Origin) -> Case:
    assignment = views.assignment(run)
    assignment.parked = True  # So that the journal says when the code has matched its history.
    run.paused = False  # In this copy alone, which is to get its outcomes.
    outcomes, _ = outcomes_after(0, run, version)
    return Case(run.id, run.terms.spec.agent, assignment, views.recorded_calls(run), outcomes, origin)


def _replay(folder: Path, cases: Sequence[Case], seconds: float) -> dict[str, str]:
    """Each run's flaw, or "". After code has taken a process down, the other agents' runs get a new one."""
    flaws: dict[str, str] = {}
    while cases:
        begun, fate = _in_a_process(folder, cases, seconds, flaws)
        if suspects := [case for case in cases[:begun] if case.run_id not in flaws]:
            last = suspects[-1]
            if len(suspects) > 1:
                _, fate = _in_a_process(folder, [last], seconds, flaws)
            if last.run_id not in flaws:
                flaws[last.run_id] = f"its code {fate}"
                for case in (case for case in cases if case.agent == last.agent):
                    flaws.setdefault(case.run_id, f"not replayed: in run {last.run_id}, its code {fate}")
        elif not begun:
            flaws |= {case.run_id: f"not replayed: the folder's code {fate}" for case in cases}
        cases = [case for case in cases if case.run_id not in flaws]
    return flaws


def _in_a_process(
    folder: Path, cases: Sequence[Case], seconds: float, flaws: dict[str, str]
) -> tuple[int, str]:
    """Adds to `flaws`. Gives how many runs it began, and what stopped it if it did not judge them all."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=replayer.main, args=(folder, cases, seconds, theirs))
    process.start()
    theirs.close()
    begun = judged = 0
    try:
        while judged < len(cases):
            if not ours.poll(seconds + GRACE_SECONDS if begun else None):  # Imports may take their time.
                return begun, f"blocked the event loop for {seconds:g} s"
            run_id, flaw = ours.recv()
            if flaw is None:
                begun += 1
            else:
                flaws[run_id], judged = flaw, judged + 1
    except EOFError:
        return begun, "ended the process"
    finally:
        process.kill()
        process.join()
        ours.close()
    return begun, ""
