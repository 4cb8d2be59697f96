"""Checks a spec and freezes it into a run's terms. Every run, however it starts, passes here."""

from collections.abc import Iterable

from runtree.agents.decisions import DECIDER
from runtree.errors import refusal
from runtree.v1 import event_pb2 as ev
from runtree.v1.run_pb2 import Budget, RunSpec, SpawnPolicy
from runtree.values import to_payload
from runtree_service import schemas
from runtree_service.domain.calls import batched
from runtree_service.domain.children.limits import key_of
from runtree_service.domain.rules import checks
from runtree_service.domain.rules.rules import (
    CLEANUP_SECONDS,
    DECIDE_TOOL,
    GENERAL_AGENT,
    SPAWN_TOOLS,
    Profile,
    Rules,
)
from runtree_service.domain.tree import labels
from runtree_service.domain.tree.run import Run

_NO_POLICY = SpawnPolicy()
# The fields of a spec that its agent or the settings may fill in.
DEFAULTED = ("model", "output_schema", "max_wall_seconds", "budget")


def for_root(spec: RunSpec, rules: Rules, tenant: str, user: str, rehearsal: bool = False) -> ev.Spawned:
    given = {field.name.removesuffix("_payload") for field, _ in spec.ListFields()}
    defaulted = [field for field in DEFAULTED if field not in given]
    terms = ev.Spawned(spec=spec, tenant=tenant, user=user, defaulted=defaulted, rehearsal=rehearsal)
    return _freeze(terms, None, rules)


class Siblings:
    """One batch's children. Most differ only in their prompts, so the rest is checked once."""

    def __init__(self, parent: Run, rules: Rules) -> None:
        self._parent, self._rules = parent, rules
        self._frozen: dict[bytes, bytes] = {}

    def terms_for(self, spec: RunSpec) -> ev.Spawned:
        rest = RunSpec()
        rest.CopyFrom(spec)
        rest.prompt = ""
        if (alike := rest.SerializeToString()) not in self._frozen:
            terms = for_child(spec, self._parent, self._rules)
            self._frozen = {alike: terms.SerializeToString()}
            return terms
        _check_policy(spec, self._parent.terms.spawn_policy)
        checks.size(len(spec.prompt.encode()), self._rules.limits.max_prompt_bytes, "spec.prompt")
        terms = ev.Spawned.FromString(self._frozen[alike])
        terms.spec.prompt = spec.prompt
        return terms


def for_child(spec: RunSpec, parent: Run, rules: Rules) -> ev.Spawned:
    above = parent.terms
    is_by_tool = spec.agent == DECIDER and DECIDE_TOOL in above.granted_tools
    if above.runner == ev.RUNNER_MODEL and spec.agent not in above.spawnable and not is_by_tool:
        message = f"{above.spec.agent} may spawn only {_listing(above.spawnable)}"
        raise refusal("SPAWN_POLICY", message, "spec.agent")
    _check_policy(spec, above.spawn_policy)
    terms = ev.Spawned(spec=spec, tenant=above.tenant, user=above.user, schedule=above.schedule)
    terms.leaf, terms.rehearsal = above.spawn_policy.forbid_nesting, above.rehearsal
    return _freeze(terms, parent, rules)


def check_input(spec: RunSpec, tenant: str, rules: Rules) -> None:
    """For a run that continues as new. A worker's agent may not be known to this replica just now."""
    unknown = Profile(name=spec.agent, runner=ev.RUNNER_WORKER)
    _check_content(spec, rules.agents_of(tenant).get(spec.agent, unknown), rules)


def cleanup_seconds(run: Run) -> float:
    return run.terms.cleanup_seconds if run.terms.HasField("cleanup_seconds") else CLEANUP_SECONDS


def _freeze(terms: ev.Spawned, parent: Run | None, rules: Rules) -> ev.Spawned:
    spec, agents = terms.spec, rules.agents_of(terms.tenant)
    agent = _own_agent(spec, parent, rules) if spec.instructions else agents.get(spec.agent)
    if agent is None:
        if not spec.agent:
            raise refusal("INVALID_FIELD", f"is required: use {_listing(agents)}", "spec.agent")
        message = f"there is no agent {spec.agent[:100]!r}: use {_listing(agents)}"
        raise refusal("UNKNOWN_AGENT", message, "spec.agent")
    terms.runner, terms.stateful = agent.runner, agent.stateful
    inherited = parent.terms.spawn_policy if parent else rules.spawn_policy
    _check_content(spec, agent, rules)
    _set_wall(terms, agent, inherited if parent else _NO_POLICY, rules)
    if terms.rehearsal:
        _limit_rehearsal(terms, parent, rules)
    if rules.limits.cleanup_seconds != CLEANUP_SECONDS:
        terms.cleanup_seconds = rules.limits.cleanup_seconds
    if spec.HasField("budget") or agent.budget.ByteSize():
        _set_budget(terms, agent.budget)
    _set_tools(terms, agent, parent, rules)
    _set_model(terms, agent, parent, rules)
    if spec.batch or agent.batch or (parent and parent.terms.spec.batch):
        _set_batch(terms, rules)
    _set_policy(terms.spawn_policy, inherited, agent.spawn_policy, rules.limits.max_children)
    if parent and (from_above := labels.of(parent)):
        spec.labels.update({**from_above, **spec.labels})
    if spec.labels:
        checks.labels(spec.labels, "spec.labels")
    if agent.limit and not terms.rehearsal:  # It would hold up real runs.
        terms.limit, terms.limit_key = agent.limit, key_of(agent.limit, terms, rules)
    if agent.approval or (parent and parent.terms.approval_tools):
        terms.approval_tools.extend(
            sorted({*agent.approval, *(parent.terms.approval_tools if parent else ())})
        )
    if spec.conversation:
        checks.name(spec.conversation, "spec.conversation")
    return terms


def _own_agent(spec: RunSpec, parent: Run | None, rules: Rules) -> Profile:
    """Its name begins with its parent's, so it cannot pass for another agent."""
    if parent is None or not spec.agent.startswith(f"{parent.terms.spec.agent}."):
        message = "only a child named PARENT.NAME, after its parent's agent, can be given instructions"
        raise refusal("INVALID_FIELD", message, "spec.instructions")
    checks.name(spec.agent, "spec.agent")
    checks.size(len(spec.instructions.encode()), rules.limits.max_text_bytes, "spec.instructions")
    name = GENERAL_AGENT
    if spec.agent in rules.agents:  # As a test's fake does, it takes the place of the instructions.
        name, spec.instructions = spec.agent, ""
    # The server's own code is the operator's. Whatever else drives a run may be the tenant's.
    if parent.terms.runner != ev.RUNNER_CODE and not rules.allows(parent.terms.tenant, name):
        raise refusal("FORBIDDEN", f"that needs the agent {name!r}, which this tenant may not run")
    return rules.agents[name]


def _check_policy(spec: RunSpec, policy: SpawnPolicy) -> None:
    if spec.agent == DECIDER:  # It has no prompt, no tools and no children.
        return
    if policy.require_tools and not spec.tools:
        raise refusal("SPAWN_POLICY", "policy requires a non-empty list of tools", "spec.tools")
    if policy.forbid_nesting and any(tool in SPAWN_TOOLS for tool in spec.tools):
        message = f"policy forbids nesting: leave out {', '.join(SPAWN_TOOLS)}"
        raise refusal("SPAWN_POLICY", message, "spec.tools")
    if policy.min_prompt_chars and len(spec.prompt.strip()) < policy.min_prompt_chars:
        message = f"policy requires at least {policy.min_prompt_chars} characters"
        raise refusal("SPAWN_POLICY", message, "spec.prompt")


def _check_content(spec: RunSpec, agent: Profile, rules: Rules) -> None:
    limits = rules.limits
    checks.size(len(spec.prompt.encode()), limits.max_prompt_bytes, "spec.prompt")
    # A fork, or a run that continues, may have large params that were checked when they came.
    if (spec.HasField("params_payload") or agent.input_schema) and not spec.params_payload.HasField("blob"):
        params = checks.mapping(spec.params_payload, limits.max_params_bytes, "spec.params")
        if agent.input_schema:
            schemas.validate(params, agent.input_schema, "spec.params")
    if spec.HasField("output_schema_payload"):
        field = "spec.output_schema"
        schemas.check(checks.mapping(spec.output_schema_payload, limits.max_schema_bytes, field), field)
    elif agent.output_schema:
        spec.output_schema_payload.CopyFrom(to_payload(agent.output_schema, "output_schema"))


def _set_wall(terms: ev.Spawned, agent: Profile, policy: SpawnPolicy, rules: Rules) -> None:
    spec = terms.spec
    ceiling = _least(rules.limits.max_wall_seconds, policy.max_wall_seconds, agent.max_wall_seconds)
    if not spec.HasField("max_wall_seconds"):
        default = policy.default_wall_seconds or agent.max_wall_seconds or rules.limits.default_wall_seconds
        spec.max_wall_seconds = min(default, ceiling)
        if policy.default_wall_seconds or not agent.max_wall_seconds:
            terms.wall_stops, terms.max_life_seconds = True, ceiling
    elif not 0 < spec.max_wall_seconds <= ceiling:
        message = f"must be above 0 and at most {ceiling:g} seconds, not {spec.max_wall_seconds:g}"
        raise refusal("INVALID_FIELD", message, "spec.max_wall_seconds")


def _limit_rehearsal(terms: ev.Spawned, parent: Run | None, rules: Rules) -> None:
    """Nobody will come to it, so its waits count against its time."""
    if terms.runner == ev.RUNNER_EXTERNAL:
        raise refusal("INVALID_FIELD", "a run that is driven from outside cannot be rehearsed", "spec.agent")
    longest = parent.terms.spec.max_wall_seconds if parent else 0
    terms.spec.max_wall_seconds = min(
        terms.spec.max_wall_seconds, max(longest, rules.limits.default_wall_seconds)
    )
    terms.wall_stops, terms.max_life_seconds = False, 0


def _set_budget(terms: ev.Spawned, own: Budget) -> None:
    spec = terms.spec
    if spec.budget.ask:
        terms.budget_ceiling.CopyFrom(own)
    for field in ("max_tokens", "max_cost_micros"):
        asked = getattr(spec.budget, field)
        if asked < 0:
            raise refusal("INVALID_FIELD", "must not be negative", f"spec.budget.{field}")
        if limit := _least(asked, getattr(own, field)):
            setattr(spec.budget, field, limit)


def _set_tools(terms: ev.Spawned, agent: Profile, parent: Run | None, rules: Rules) -> None:
    """Leaves in spec.tools the list that binds the run's descendants too."""
    spec, ceiling = terms.spec, parent.terms.spec.tools if parent else ()
    tenant = rules.tenant(terms.tenant)
    if spec.tools:
        own_only = agent.runner == ev.RUNNER_MODEL and not agent.spawnable and agent.tools is not None
        valid = set(agent.tools or ()) if own_only else {*rules.tools, *SPAWN_TOOLS}
        if agent.tools is None:
            valid -= set(SPAWN_TOOLS)
        if ceiling:
            valid &= set(ceiling)
        valid = {tool for tool in valid if tool in SPAWN_TOOLS or tenant.may_call(tool)}
        for tool in spec.tools:
            if tool not in valid:
                message = f"{tool[:100]!r} is not a tool that this run may have: use {_listing(valid)}"
                raise refusal("UNKNOWN_TOOL", message, "spec.tools")
        spec.tools[:] = list(dict.fromkeys(spec.tools))
    listed = list(spec.tools)
    if ceiling and not listed:
        spec.tools.extend(ceiling)
    if agent.runner == ev.RUNNER_MODEL:
        own = filter(tenant.may_call, listed if agent.tools is None else agent.tools)
        terms.granted_tools.extend(tool for tool in own if not spec.tools or tool in spec.tools)
        if not terms.leaf and (not spec.tools or SPAWN_TOOLS[0] in spec.tools):
            terms.spawnable.extend(name for name in agent.spawnable if rules.allows(terms.tenant, name))


def _set_model(terms: ev.Spawned, agent: Profile, parent: Run | None, rules: Rules) -> None:
    spec = terms.spec
    name = spec.model or agent.model
    has_model = agent.runner == ev.RUNNER_MODEL or agent.name == DECIDER
    if parent and has_model:
        *_, root = parent.lineage()
        name = root.terms.fork.model or name
    if name == "inherit":
        name = parent.terms.spec.model if parent else ""
    if name or has_model:
        checks.name(name, "spec.model")
        spec.model = rules.models.resolve(name)
    if has_model:
        budgets = (
            [spec.budget, *(run.terms.spec.budget for run in parent.lineage())] if parent else [spec.budget]
        )
        capped = rules.tenant(terms.tenant).cap
        limit = "a daily cap" if capped else "a cost budget"
        if (capped or any(b.max_cost_micros for b in budgets)) and not rules.models.facts(spec.model).cost:
            message = f"{limit} needs a price for {spec.model}: give it one in runtree.toml"
            raise refusal("UNPRICED_MODEL", message, "spec.model")


def _set_batch(terms: ev.Spawned, rules: Rules) -> None:
    spec, spec.batch = terms.spec, True
    if batched.is_wanted(terms) and not rules.models.facts(spec.model).has_batch_api:
        fix = "call OpenAI or Anthropic at their own address, or give its provider `batch_api = true`"
        raise refusal("INVALID_FIELD", f"{spec.model} has no batch API that is known: {fix}", "spec.batch")


def _set_policy(policy: SpawnPolicy, inherited: SpawnPolicy, own: SpawnPolicy, max_children: int) -> None:
    policy.CopyFrom(inherited)
    for field, value in own.ListFields():
        stricter = max if field.name in ("forbid_nesting", "require_tools", "min_prompt_chars") else _least
        setattr(policy, field.name, stricter(value, getattr(inherited, field.name)))
    policy.max_children = int(_least(policy.max_children, max_children))


def _least(*limits: float) -> float:
    """Zero stands for no limit."""
    return min(filter(None, limits), default=0)


def _listing(names: Iterable[str]) -> str:
    return (", ".join(sorted(names)) or "none")[:600]
