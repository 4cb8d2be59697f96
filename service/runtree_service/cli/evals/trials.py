"""Rehearses and scores each run, under one budget. The stage's store has all that is known, so it resumes."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from dataclasses import asdict

from runtree import Budget, Client, RunHandle, RuntreeError, Unavailable
from runtree.v1.event_pb2 import RUNNER_EXTERNAL
from runtree.v1.run_pb2 import Run, RunSpec
from runtree.values import from_payload
from runtree_service.cli.evals.outcomes import Ended, follow
from runtree_service.cli.evals.report import Case
from runtree_service.cli.evals.stage import Stage
from runtree_service.cli.purse import Purse
from runtree_service.domain.commands.access import SCOPES
from runtree_service.domain.lifecycle.continuing import with_input

SCORED = "runtree-eval-scores"  # A label of the scorer's runs.
SCORER_SECONDS = 600
MAX_SCORE = 1e100  # So that sums stay finite.
OUT_OF_BUDGET = "the budget ran out"


class NotJudged(Exception):
    """Says why a run cannot be compared."""


class Trials:
    """One eval."""

    def __init__(self, stage: Stage, tenant: str, budget: Budget, model: str, scorer: str) -> None:
        self.purse = Purse(budget)
        self._stage, self._tenant, self._model, self._scorer = stage, tenant, model, scorer
        self._admin = stage.client.as_user(tenant, "eval", SCOPES)
        self._rehearsed: dict[str, Ended] = {}  # By original.
        self._scored: dict[str, Ended] = {}  # By the run that was scored.

    async def run(self, run_ids: Sequence[str], at_once: int, tell: Callable[[Case], None]) -> list[Case]:
        await self._resume()
        cases: dict[str, Case] = {}

        async def work(left: list[str], parts: int) -> None:
            while left:
                case = Case(left.pop())
                cases[case.run_id] = case
                await self._judge(case, parts)
                if parts == 1 or case.not_judged != OUT_OF_BUDGET:
                    tell(case)

        left = [*reversed(run_ids)]
        await asyncio.gather(*(work(left, at_once) for _ in range(at_once)))
        if at_once > 1:  # One for which a share was too small may still fit in all that is left.
            await work([case.run_id for case in cases.values() if case.not_judged == OUT_OF_BUDGET], 1)
        return [cases[run_id] for run_id in run_ids]

    async def _resume(self) -> None:
        """What was cut off has been paid for, but is done again: its time limit has run on meanwhile."""
        rehearsals = [run async for run in self._admin.list_runs(roots_only=True, rehearsals=True)]
        scorers = [run async for run in self._admin.list_runs(roots_only=True) if SCORED in run.labels]
        handles = [(run, self._as_user(run).handle(run.run_id)) for run in reversed([*rehearsals, *scorers])]
        await asyncio.gather(*(handle.cancel(include_detached=True) for _, handle in handles))
        for run, handle in handles:
            self.purse.count((ended := await follow(handle)).spent)
            if not run.rehearsal:
                self._scored[run.labels[SCORED]] = ended
            elif not ended.unfair and (ended.diverged or not (ended.was_stopped or ended.was_cut_off)):
                self._rehearsed[run.forked_from] = ended

    async def _judge(self, case: Case, parts: int) -> None:
        try:
            await self._stage.copy(case.run_id)
            original = self._admin.handle(case.run_id)
            old, run = await follow(original, is_copy=True), (await original.get()).run
            case.title, case.old = run.title, old.outcome
            await self._require_agents(old)
            new = await self._rehearse(original, run.budget, parts)
            case.new, case.diverged = new.outcome, new.diverged
            for ended in (old, new) if self._scorer and not new.diverged else ():
                ended.outcome.score = await self._score(run, ended, parts)
        except Unavailable:
            raise
        except (NotJudged, RuntreeError) as error:
            case.not_judged = str(error)

    async def _require_agents(self, old: Ended) -> None:
        """Without one, its parent might do something else, and that would be taken for the change."""
        known = {each.name for each in await self._admin.list_agents()} if old.from_outside else set()
        for agent, runner in old.from_outside.items():
            if runner == RUNNER_EXTERNAL:
                raise NotJudged("a run of its tree was driven from outside, and cannot be rehearsed")
            if agent not in known:
                raise NotJudged(f"a worker ran the agent {agent}, and the folder does not have it")

    async def _spend(self, parts: int, own: Budget, start: Callable[[Budget], Awaitable[RunHandle]]) -> Ended:
        with self.purse.share(parts, own) as budget:
            if budget is None:
                raise NotJudged(OUT_OF_BUDGET)
            self.purse.count((ended := await follow(await start(budget))).spent)
            return ended

    async def _rehearse(self, original: RunHandle, own: Budget, parts: int) -> Ended:
        ended = self._rehearsed.get(original.run_id)
        if ended is None or ended.ran_out_of_share(own):
            ended = self._rehearsed[original.run_id] = await self._spend(
                parts, own, lambda budget: original.fork(rehearsal=True, model=self._model, budget=budget)
            )
        if ended.unfair or ended.ran_out_of_share(own):
            raise NotJudged(ended.unfair or OUT_OF_BUDGET)
        return ended

    async def _score(self, run: Run, scored: Ended, parts: int) -> float:
        """The scorer sees one side at a time, and is not told which."""
        if (ended := self._scored.get(scored.run_id)) is None or _number(ended) is None:
            spec = await _spec(self._admin.handle(run.run_id))
            shown = asdict(scored.outcome)
            params: dict[str, object] = {
                "prompt": spec.prompt,
                "params": from_payload(spec.params_payload) or {},
            }
            params |= {
                name: shown[name] for name in ("status", "error", "answer", "structured", "tool_calls")
            }
            ended = self._scored[scored.run_id] = await self._spend(
                parts,
                Budget(),
                lambda budget: self._as_user(run).start(
                    self._scorer,
                    "Score this run.",
                    params=params,
                    budget=budget,
                    labels={SCORED: scored.run_id},
                    max_wall_seconds=SCORER_SECONDS,
                ),
            )
        if (score := _number(ended)) is not None:
            return score
        if ended.ran_out_of_share(Budget()):
            raise NotJudged(OUT_OF_BUDGET)
        said = ended.outcome
        why = (
            ended.unfair
            or said.error
            or (f"it gave no number: {said.answer[:80]!r}" if said.status == "completed" else said.status)
        )
        raise NotJudged(f"the scorer failed: {why}")

    def _as_user(self, run: Run) -> Client:
        return self._stage.client.as_user(self._tenant, run.user)


async def _spec(run: RunHandle) -> RunSpec:
    """With the input of its last start."""
    async with aclosing(run.events(include_values=True)) as events:
        spec = (await anext(events)).spawned.spec
        async for event in events:
            if event.HasField("continued"):
                spec = with_input(spec, event.continued.input)
    return spec


def _number(scorer: Ended) -> float | None:
    said = scorer.outcome
    given = said.answer if said.structured is None else said.structured
    try:
        score = float(given["score"] if isinstance(given, dict) else given)
    except (KeyError, OverflowError, TypeError, ValueError):
        return None
    return score if said.status == "completed" and abs(score) < MAX_SCORE else None
