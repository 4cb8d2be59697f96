"""Runs a team."""

import asyncio
import json
from collections.abc import Sequence
from dataclasses import asdict
from functools import lru_cache
from typing import Any

from runtree import Budget, Context, File, Result, RuntreeError, Spec, Status, WrongState
from runtree_service.teams.definition import Ask, Decide, Each, End, Many, Options, Parallel, Task, Team, Work
from runtree_service.teams.expressions import BadExpression, Evaluator
from runtree_service.teams.graph import graph_of


@lru_cache(maxsize=256)
def _load(definition: str) -> tuple[Team, dict[str, Any]]:
    return (team := Team.model_validate(json.loads(definition))), graph_of(team)


async def run_team(ctx: Context, prompt: str, team_name: str, definition: str) -> Any:
    """`definition` is today's file, as JSON."""
    team, graph = _load(ctx.pin("team", definition))
    name, visits = team.start, dict.fromkeys(team.states, 0)
    variables: dict[str, Any] = {"input": prompt, "params": ctx.params, "files": ctx.files}
    variables |= {"visits": visits, "decisions": {}}
    while True:
        state, where = team.states[name], f"states.{name}"
        if isinstance(state, Work) and visits[name] == state.max_visits:
            raise RuntreeError("TEAM_ERROR", f"it has had its max_visits of {state.max_visits}", where)
        visits[name] += 1
        ctx.update_state(team={"graph": graph, "state": name, "visits": visits})
        visit = Visit(ctx, team_name, team, variables, {"team_state": name, "team_visit": str(visits[name])})
        try:
            if isinstance(state, End):
                return visit.evaluator.value(state.end)
            variables[name] = await visit.work(state)
            if visit.figures:
                variables["decisions"][name] = visit.figures
            name = visit.next(state)
        except BadExpression as error:
            raise RuntreeError("TEAM_ERROR", str(error), where) from None
        except RuntreeError as error:
            if isinstance(state, End) or state.on_error is None:
                raise RuntreeError(error.reason, str(error), where) from None
            variables.pop(name, None)  # An earlier visit's result must not pass for this one's.
            variables["decisions"].pop(name, None)
            variables["error"] = {"state": name, "reason": error.reason, "message": str(error)}
            name = state.on_error


class Visit:
    """One stay in a state."""

    def __init__(
        self, ctx: Context, team_name: str, team: Team, variables: dict[str, Any], labels: dict[str, str]
    ) -> None:
        self._ctx, self._team_name, self._team, self._labels = ctx, team_name, team, labels
        self.figures: dict[str, Any] = {}  # Of its decision.
        self.evaluator = Evaluator(variables)

    async def work(self, state: Work) -> Any:
        match state:
            case Each():
                specs = [self._spec(state, item=item) for item in self.evaluator.items(state.each)]
                return list((await self._fan_out(state, specs)).values())
            case Task():
                return _value((await self._ctx.spawn_many([self._spec(state)]))[0])
            case Parallel():
                names, specs = list(state.parallel), list(map(self._spec, state.parallel.values()))
                return {names[n]: value for n, value in (await self._fan_out(state, specs)).items()}
            case Ask():
                question = self.evaluator.text(state.ask)
                return await self._ctx.ask(question, state.answer_schema, state.timeout_seconds)
            case Decide():
                data = self.evaluator.value(state.decide)
                options = state.model_dump(include={"min_confidence", "samples", "model"}, exclude_none=True)
                made = await self._ctx.decide(data, state.questions, labels=self._labels, **options)
                self.figures = {key: asdict(each) for key, each in made.items()}
                return {key: each.value for key, each in made.items()}

    def next(self, state: Work) -> str:
        for edge in state.next:
            if edge.condition is None or self.evaluator.holds(edge.condition):
                return edge.to
        raise BadExpression("none of the conditions under `next` holds")

    def _spec(self, task: Task, **item: Any) -> Spec:
        name, options, evaluator = task.agent, _options(task), self.evaluator
        if own := self._team.agents.get(name):
            name = f"{self._team_name}.{name}"
            options = _options(own) | options | {"instructions": evaluator.text(own.instructions)}
            if not options["instructions"]:
                raise BadExpression(f"the instructions of {task.agent} are empty")
        if task.params is not None:
            options["params"] = evaluator.value(task.params, **item)
        if task.files is not None:
            options["files"] = evaluator.items(task.files, **item)
            if not all(isinstance(file, File) for file in options["files"]):
                raise BadExpression(f"{task.files!r:.100} must give a list of files")
        return Spec(name, evaluator.text(task.prompt, **item), labels=self._labels, **options)

    async def _fan_out(self, state: Many, specs: Sequence[Spec]) -> dict[int, Any]:
        """The values of those that were waited for, by position."""
        needed = state.wait if isinstance(state.wait, int) else {"all": len(specs), "any": 1}[state.wait]
        if needed > len(specs):
            raise BadExpression(f"it is to wait for {needed}, and there are only {len(specs)} items")
        if not specs:
            await self._ctx.sleep(0)  # So that a cycle of these cannot hold the event loop.
        at_once = min(state.max_concurrency, int(self._team.spawn_policy.get("max_children") or 2**32))
        if needed < len(specs):
            return await self._race(specs, needed, at_once)
        results = await self._ctx.spawn_many(specs, max_concurrency=at_once)
        return dict(enumerate(map(_value, results)))

    async def _race(self, specs: Sequence[Spec], needed: int, max_concurrency: int) -> dict[int, Any]:
        ctx, completed, failed = self._ctx, dict[int, Result](), dict[int, Result]()
        children = await ctx.spawn_many(specs, mode="poll", max_concurrency=max_concurrency)

        async def end_of(n: int) -> tuple[int, Result]:
            return n, (await ctx.poll([children[n]]))[0]

        # A poll for each, since polling all of them after each end would take quadratic time.
        polls = [asyncio.create_task(end_of(n)) for n in range(len(specs))]
        for poll in asyncio.as_completed(polls):
            n, result = await poll
            (completed if result.status == Status.COMPLETED else failed)[n] = result
            if len(completed) == needed or len(specs) - len(failed) < needed:
                break
        await ctx.cancel(children)
        await asyncio.gather(*polls)
        decisive = completed if len(completed) == needed else failed
        return {n: _value(decisive[n]) for n in sorted(decisive)}


def _options(given: Options) -> dict[str, Any]:
    options = {name: value for name in Options.model_fields if (value := getattr(given, name)) is not None}
    if given.budget:
        options["budget"] = Budget(**given.budget.model_dump())
    return options


def _value(result: Result) -> Any:
    try:
        return "" if result.value is None else result.value
    except WrongState as failure:
        who = f"{result.agent} ended as {result.status}" if result.run_id else "a child was refused"
        reason = result.error.reason if result.error else "NOT_COMPLETED"
        raise RuntreeError(reason, f"{who}: {result.error or result.stop_reason}") from failure
