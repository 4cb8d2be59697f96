"""Turns a folder of agents into what the engine needs: rules to check, and runners to call."""

import asyncio
import importlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from pydantic import ValidationError

from runtree.agents.decisions import DECIDER
from runtree.agents.definitions import CodeAgent
from runtree.errors import RuntreeError, SetupError
from runtree.v1.event_pb2 import RUNNER_CODE, RUNNER_EXTERNAL, RUNNER_MODEL
from runtree.v1.run_pb2 import Budget
from runtree_service.agents.code import run_code
from runtree_service.agents.decisions.agent import decider
from runtree_service.agents.folder import Folder
from runtree_service.agents.grants import grant
from runtree_service.agents.markdown import Definition, ModelAgent
from runtree_service.agents.model_book import ModelBook
from runtree_service.agents.projects.skills import Skills
from runtree_service.agents.tenants import read_tenants
from runtree_service.agents.tools.tool import Tool
from runtree_service.domain.rules.rules import ASK_TOOL, DECIDE_TOOL, GENERAL_AGENT, Profile, Rules
from runtree_service.engine.limits import unknown_limit
from runtree_service.engine.owning.live import Listener
from runtree_service.engine.running.execution import Execution, Runner
from runtree_service.settings import Settings, explain

OWN_TOOLS = (ASK_TOOL, DECIDE_TOOL)
EXTERNAL = Profile(
    name="external",
    runner=RUNNER_EXTERNAL,
    description="Has no code: its caller drives it with SpawnChildren, PollChildren and FinishRun.",
)
DECISIONS = Profile(
    name=DECIDER, runner=RUNNER_CODE, description=decider.description, input_schema=decider.input_schema
)
GENERAL = ModelAgent(
    name=GENERAL_AGENT,
    description="Does any self-contained task, with the tools that its spawn lists.",
    instructions="Do the task, and reply with a complete answer. Nobody can answer questions.",
)


@dataclass(frozen=True)
class Catalog:
    rules: Rules
    runners: Mapping[str, Runner]
    warnings: list[str]
    model_runtime: "ModelRuntime"
    skills: Skills
    listeners: Sequence[Listener] = ()  # Parts of its tools that keep something for each tree.


class ModelRuntime:
    """Loads pydantic-ai at first use, and then shares its clients between all runs."""

    def __init__(self, settings: Settings, models: ModelBook, tools: Mapping[str, Tool]) -> None:
        self._parts = (settings, models, tools)
        self._loading: asyncio.Future[None] | None = None
        self.wanted = bool(settings.model)

    async def load(self) -> None:
        if self._loading is None:
            self._loading = asyncio.get_running_loop().run_in_executor(None, self._load)
        await asyncio.shield(self._loading)

    def _load(self) -> None:
        self._runtime = importlib.import_module("runtree_service.agents.model.loop").Runtime(*self._parts)

    async def run(self, agent: ModelAgent, execution: Execution) -> None:
        await self.load()
        if instructions := execution.run.terms.spec.instructions:
            agent = agent.model_copy(update={"instructions": instructions})
        await self._runtime.run(agent, execution)

    async def decide(self, execution: Execution) -> None:
        await self.load()
        from runtree_service.agents.model.decider import run  # It needs pydantic-ai.

        settings, models, _ = self._parts
        await run(self._runtime.choices, models, settings.max_model_attempts, execution)


def build_catalog(folder: Folder, tools: Mapping[str, Tool], settings: Settings) -> Catalog:
    models, warnings = ModelBook(settings), list(folder.warnings)
    for name in filter(None, [settings.model, *(table.id for table in settings.models.values())]):
        try:
            models.resolve(name)
        except RuntreeError as error:
            raise SetupError(error.message) from None
    _check_limits(folder, tools, settings)
    if not settings.sandbox:
        warnings += [
            f"{skill.source}: its commands run only in the sandbox: set `workspace` and `sandbox = true`"
            for skill in folder.skills.offered()
            if skill.has_commands
        ]
    runtime = ModelRuntime(settings, models, tools)
    sources = {"external": "the built-in agents", "general": "the built-in agents"}
    for source, agent in folder.agents:
        if agent.name in sources:
            raise SetupError(f"{source}: the name {agent.name!r} is taken, by {sources[agent.name]}")
        sources[agent.name] = source
    profiles = {"external": EXTERNAL, DECIDER: DECISIONS}
    runners: dict[str, Runner] = {DECIDER: runtime.decide}
    for source, agent in [("", GENERAL), *folder.agents]:
        if isinstance(agent, CodeAgent):
            profiles[agent.name], runners[agent.name] = code_profile(agent, source), partial(run_code, agent)
            continue
        notes: list[str] = []
        equipped = folder.skills.equip(agent, notes) if source else agent
        profiles[agent.name] = _model_profile(equipped, source, models, [*tools, *OWN_TOOLS], sources, notes)
        runners[agent.name] = partial(runtime.run, equipped)
        warnings += [f"{source}: {note}" for note in notes if source]
        runtime.wanted |= bool(source)
    rules = Rules(
        settings, profiles, models, frozenset({*tools, *OWN_TOOLS}), settings.spawn_policy.to_proto()
    )
    rules.tenants = read_tenants(settings, profiles, [*tools, *OWN_TOOLS])
    rules.shared_limits = {name: table.per or "" for name, table in settings.limits.items()}
    if mistakes := [mistake for team in folder.teams for mistake in team.mistakes(rules)]:
        raise SetupError("\n".join(mistakes))
    return Catalog(rules, runners, warnings, runtime, folder.skills)


def _check_limits(folder: Folder, tools: Mapping[str, Tool], settings: Settings) -> None:
    named = {tool.policy.limit: f"the tool {name!r}" for name, tool in tools.items()}
    named |= {table.limit: f"mcp.{name}.limit" for name, table in settings.mcp.items()}
    named |= {table.limit: f"models.{name}.limit" for name, table in settings.models.items()}
    named |= {agent.limit: f"{source}: the agent {agent.name!r}" for source, agent in folder.agents}
    for limit, where in (named | folder.step_limits).items():
        if error := unknown_limit(limit, settings.limits):
            raise SetupError(f"{where}: {error}")


def code_profile(agent: CodeAgent, source: str) -> Profile:
    try:
        agent.check()
        checked = Definition.model_validate(
            {"name": agent.name, "input_schema": agent.input_schema, "spawn_policy": agent.spawn_policy or {}}
        )
    except (TypeError, ValidationError) as error:
        why = explain(error, Definition) if isinstance(error, ValidationError) else error
        raise SetupError(f"{source}:{agent.function.__code__.co_firstlineno}: {why}") from None
    return Profile(
        name=agent.name,
        runner=RUNNER_CODE,
        description=agent.description,
        input_schema=checked.input_schema,
        spawn_policy=checked.spawn_policy.to_proto(),
        limit=agent.limit,
    )


def _model_profile(
    agent: ModelAgent,
    source: str,
    models: ModelBook,
    tools: Sequence[str],
    agents: Mapping[str, str],
    notes: list[str],
) -> Profile:
    models.check(agent, source)
    model = agent.model
    if model not in ("", "inherit") and not models.knows(model):
        models.refuse_slip(model, source)
        notes.append(f"the model {model!r} is not configured, so the server's default stands in")
        model = ""
    if not model and not models.knows(models.default):
        notes.append("it has no model: set --model, or name one in each spec")
    for name in agent.spawnable:
        if name not in agents:
            notes.append(f"it may spawn {name!r}, which is not here: only a worker could serve it")
    granted = grant(agent, source, tools, notes)
    return Profile(
        name=agent.name,
        runner=RUNNER_MODEL,
        approval=granted.approval,
        description=agent.description,
        tools=None if agent is GENERAL else granted.tools,
        spawnable=granted.spawnable,
        model=model,
        input_schema=agent.input_schema,
        output_schema=agent.output_schema,
        max_wall_seconds=agent.max_wall_seconds or 0,
        stateful=granted.stateful,
        batch=agent.batch,
        max_model_calls=agent.max_iterations + agent.closing_turn,
        budget=Budget(**agent.budget.model_dump()),
        spawn_policy=agent.spawn_policy.to_proto(),
        limit=agent.limit,
    )
