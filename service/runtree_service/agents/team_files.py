"""Makes an agent of a team's file, and checks the file against the rest of the server."""

import json
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from runtree import Context, RuntreeError, SetupError, agent
from runtree_service import schemas
from runtree_service.agents.decisions.questions import Order
from runtree_service.agents.front_matter import read_text
from runtree_service.agents.markdown import Definition
from runtree_service.agents.projects.layout import team_name
from runtree_service.domain.rules.rules import SPAWN_TOOLS, Rules
from runtree_service.teams import checks
from runtree_service.teams.definition import Ask, Decide, Options, Task, Team, Work
from runtree_service.teams.running import run_team
from runtree_service.teams.yaml_lines import BadYaml, Document, Place


class TeamFile:
    def __init__(self, path: Path) -> None:
        self.path, name = path, team_name(path)
        try:
            self._document = Document(read_text(path))
            self.team = team = Team.model_validate(self._document.data)
            declared = team.model_dump(include={"input_schema", "spawn_policy", "limit"})
            Definition(name=name, **declared)
        except BadYaml as error:
            raise SetupError(f"{path}:{error.line}: {error}") from None
        except ValidationError as error:
            raise SetupError("\n".join(self._by_line(checks.in_shape(error)))) from None
        definition = json.dumps(self._document.data, ensure_ascii=False)

        async def run(ctx: Context, prompt: str) -> Any:
            return await run_team(ctx, prompt, name, definition)

        run.__doc__ = team.description
        self.agent = agent(name=name, **declared)(run)

    def mistakes(self, rules: Rules | None = None) -> list[str]:
        """Without the rules, only those that the file shows by itself."""
        return self._by_line([*checks.in_team(self.team), *(self._against(rules) if rules else ())])

    def _by_line(self, mistakes: Iterable[tuple[Place, str]]) -> list[str]:
        found = [
            (self._document.line_of(place), ".".join(key for key in place if isinstance(key, str)), message)
            for place, message in mistakes
        ]
        return [f"{self.path}:{line}: {keys or 'the file'}: {why}" for line, keys, why in sorted(set(found))]

    def _against(self, rules: Rules) -> checks.Mistakes:
        team = self.team
        agents = {*rules.agents, *team.agents, *team.worker_agents}
        parts: dict[Place, Options] = {("agents", name): own for name, own in team.agents.items()}
        for name, state in team.states.items():
            if isinstance(state, Work):
                parts |= {("states", name, *place): task for place, task in state.tasks().items()}
            if isinstance(state, Ask):
                yield from _in_schema(("states", name, "schema"), state.answer_schema)
            if isinstance(state, Decide):
                yield from _in_decision(("states", name), state, rules)
        for place, part in parts.items():
            if isinstance(part, Task) and part.agent not in agents:
                hint = " (list a worker's agent under worker_agents)"
                yield (*place, "agent"), checks.unknown("agent", part.agent, agents) + hint
            is_own = not isinstance(part, Task) or part.agent in team.agents
            yield from _in_options(
                place, part, rules, rules.tools if is_own else {*rules.tools, *SPAWN_TOOLS}
            )


def _in_options(place: Place, options: Options, rules: Rules, tools: Collection[str]) -> checks.Mistakes:
    yield from _in_schema((*place, "output_schema"), options.output_schema)
    for n, tool in enumerate(options.tools or ()):
        if tool not in tools:
            yield (*place, "tools", n), checks.unknown("tool", tool, tools)
    yield from _in_model(place, options.model, rules)


def _in_decision(place: Place, state: Decide, rules: Rules) -> checks.Mistakes:
    yield from _in_model(place, state.model, rules)
    try:
        Order(data=None, **state.model_dump(include={"questions", "samples"}, exclude_unset=True))
    except ValidationError as error:
        yield from (((*place, *within), why) for within, why in checks.in_shape(error))


def _in_model(place: Place, model: str | None, rules: Rules) -> checks.Mistakes:
    try:
        if model and model != "inherit":
            rules.models.resolve(model)
    except RuntreeError as error:
        yield (*place, "model"), error.message


def _in_schema(place: Place, schema: dict[str, Any] | None) -> checks.Mistakes:
    try:
        schemas.check(schema or {}, "schema")
    except RuntreeError as error:
        yield place, error.message
