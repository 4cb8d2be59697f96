"""Runs a tree again and again, with a crash at another commit each time."""

import itertools
import json
from collections.abc import Awaitable, Callable
from typing import Any

from runtree.agents.definitions import CodeAgent, In
from runtree.agents.results import Out, Result
from runtree.agents.specs import NO_PROMPT, Options
from runtree.client.handle import RunHandle
from runtree_service.embedding import Member
from runtree_service.simulation.simulation import Simulation, simulate

Meanwhile = Callable[[Simulation, RunHandle[Any]], Awaitable[object]]


async def crash_everywhere(
    agent: str | CodeAgent[In, Out],
    prompt: In = NO_PROMPT,
    *members: Member,
    meanwhile: Meanwhile | None = None,
    options: Options | None = None,
    **settings: Any,
) -> Result[Out]:
    """Gives the undisturbed result. Raises AssertionError if a crash at any commit leads to another.

    Each crash comes just before its commit, so the work that was to be recorded has been done.
    `meanwhile` can send messages and answer questions. `options` are the start's, and the rest `simulate`'s.
    """
    everyone = (agent, *members) if isinstance(agent, CodeAgent) else members

    async def play(crash_at: int) -> tuple[Result[Out], bool]:
        async with simulate(*everyone, **settings) as simulation:
            commits = itertools.count(1)

            def before_commit() -> None:
                if next(commits) == crash_at:
                    simulation._kill()
                    simulation._tasks.start(simulation._restart())

            simulation._director.before_commit = before_commit
            run = await simulation.start(agent, prompt, **options or {})
            if meanwhile:
                await meanwhile(simulation, run)
            return await run.result(), 0 < crash_at < next(commits)

    undisturbed, _ = await play(0)
    expected = _outcome(undisturbed)
    for commit in itertools.count(1):
        result, has_crashed = await play(commit)
        if (found := _outcome(result)) != expected:
            if not has_crashed or _outcome((await play(0))[0]) != expected:
                raise AssertionError(
                    "the result varies even without a crash, as with a time or a random value in it: "
                    f"{expected} and then {found}"
                )
            raise AssertionError(f"a crash at commit {commit} gives {found}, and no crash gives {expected}")
        if not has_crashed:
            break
    return undisturbed


def _outcome(result: Result[Any]) -> str:
    """Without what differs by right: ids, times, and the cost of calls that were cut off."""
    parts = {
        "status": result.status,
        "text": result.final_text,
        "structured": result.structured,
        "state": result.state,
        "error": result.error and str(result.error),
    }
    shown = json.dumps(
        {name: part for name, part in parts.items() if part not in (None, "", {})}, default=repr
    )
    return shown.replace(result.run_id, "RUN")
