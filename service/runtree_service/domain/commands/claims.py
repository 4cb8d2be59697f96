"""A worker's hold on a run. The attempt's number fences out every earlier holder."""

from dataclasses import dataclass, field

from runtree.errors import refusal
from runtree.v1 import event_pb2 as ev
from runtree.v1.action_pb2 import Grant
from runtree.v1.store_pb2 import Command
from runtree.v1.worker_service_pb2 import WorkerAgent
from runtree.values import from_payload
from runtree_service import schemas
from runtree_service.domain.budgets import reservations
from runtree_service.domain.children.estimates import History
from runtree_service.domain.commands import actions, metering
from runtree_service.domain.commands.repeats import LastAct
from runtree_service.domain.jobs import JOBS
from runtree_service.domain.lifecycle import attempts, lifecycle
from runtree_service.domain.questions import questions
from runtree_service.domain.rules import checks
from runtree_service.domain.rules.rules import Profile, Rules
from runtree_service.domain.tree.run import Run
from runtree_service.domain.tree.tree import Apply, Tree


@dataclass(slots=True)
class Claim:
    """The latest claim of a run."""

    worker_id: str = ""
    attempt: int = 0
    unfit: frozenset[str] = frozenset()  # The workers whose code did not match.
    resumes: int = 0  # So that its worker hears of each, even one that it saw no pause before.
    last_act: LastAct = field(default_factory=LastAct, compare=False)


def needs_worker(run: Run) -> bool:
    return run.terms.runner == ev.RUNNER_WORKER and run.needs_host and not run.queued_sequence


def is_held(run: Run) -> bool:
    return bool(run[Claim].worker_id)


def is_held_by(run: Run, worker_id: str) -> bool:
    return needs_worker(run) and is_held(run) and run[Claim].worker_id == worker_id


def is_ready(run: Run) -> bool:
    return needs_worker(run) and run.clock_started_at is not None and not (run[Claim].worker_id or run.paused)


def claim(tree: Tree, run: Run, worker_id: str) -> int:
    if not is_ready(run):
        raise refusal("CLAIM_LOST", f"run {run.id} is not waiting for a worker")
    if worker_id in run[Claim].unfit:
        raise refusal("CLAIM_LOST", f"its code does not match the history of run {run.id}", "worker_id")
    tree.record(run, claimed=ev.Claimed(worker_id=worker_id, attempt=run[Claim].attempt + 1))
    run[Claim].last_act = LastAct(0)
    if run.started_at is None:
        tree.record(run, started=ev.Started())
    return run[Claim].attempt


def release(tree: Tree, run: Run, worker_id: str, crashed: bool, rules: Rules) -> None:
    if needs_worker(run) and run[Claim].worker_id == worker_id:
        was_at_work = attempts.is_at_work(run)
        reservations.abandon(tree, run, lifecycle.ABORTED)
        tree.record(run, released=ev.Released())
        if crashed and was_at_work:
            lifecycle.recover(tree, run, rules)


def require_held(run: Run, worker_id: str, attempt: int) -> None:
    if not needs_worker(run) or (run[Claim].worker_id, run[Claim].attempt) != (worker_id, attempt):
        raise refusal("CLAIM_LOST", f"run {run.id} is no longer this worker's")


def act(tree: Tree, run: Run, command: Command, rules: Rules, past: History) -> list[Grant]:
    require_held(run, command.worker_id, command.act.attempt)
    held = run[Claim]
    if held.last_act.comes_after(command.act):
        return held.last_act.grants
    if held.last_act.leaves_in_doubt(command.act):
        release(tree, run, command.worker_id, False, rules)
        raise refusal("CLAIM_LOST", f"run {run.id} has moved since this was first sent")
    if not command.act.number or command.act.number != held.last_act.number:
        held.last_act = LastAct(command.act.number)
    this = held.last_act
    for action in command.act.actions[this.applied :]:
        if action.HasField("reserve"):
            this.grants.append(metering.reserve(tree, run, action, rules))
        else:
            actions.act(tree, run, action, rules, past)
        this.applied += 1
        if action.HasField("mismatch"):
            release(tree, run, command.worker_id, False, rules)
            break
    if command.act.leaving:
        release(tree, run, command.worker_id, False, rules)
    return this.grants


def to_hold(tree: Tree, command: Command, rules: Rules) -> list[int]:
    """What the store must hold under the tenant's cap, for each reservation that a worker asks for."""
    reserves = [action for action in command.act.actions if action.HasField("reserve")]
    if not reserves or (run := tree.run(command.run_id))[Claim].worker_id != command.worker_id:
        return []
    return [metering.to_hold(tree, run, action, rules) for action in reserves]


def check_agent(agent: WorkerAgent, tenant: str, rules: Rules) -> None:
    if not (agent.name.isprintable() and 0 < len(agent.name) <= 64):
        raise refusal("INVALID_FIELD", "must be 1 to 64 printable characters", "agents.name")
    if agent.name in rules.agents or agent.name in JOBS:
        raise refusal("INVALID_FIELD", f"the server has its own agent {agent.name!r}", "agents.name")
    if not rules.allows(tenant, agent.name):
        raise refusal("FORBIDDEN", f"{agent.name!r} is not among the tenant's worker_agents", "agents.name")
    if agent.limit and agent.limit not in rules.shared_limits:
        message = f"there is no limit {agent.limit[:100]!r}: add it under [limits] in runtree.toml"
        raise refusal("INVALID_FIELD", message, "agents.limit")
    schemas.check(
        checks.mapping(agent.input_schema_payload, rules.limits.max_schema_bytes, "agents.input_schema"),
        "agents.input_schema",
    )
    if not all(0 <= value < 1e18 for _, value in agent.spawn_policy.ListFields()):
        raise refusal("INVALID_FIELD", "its numbers must be finite and not negative", "agents.spawn_policy")


def profile(agent: WorkerAgent) -> Profile:
    return Profile(
        name=agent.name,
        runner=ev.RUNNER_WORKER,
        description=agent.description,
        input_schema=from_payload(agent.input_schema_payload) or None,
        spawn_policy=agent.spawn_policy,
        limit=agent.limit,
    )


def _spawned(tree: Tree, run: Run, event: ev.RunEvent) -> None:
    if run.terms.runner == ev.RUNNER_WORKER:
        tree.has_worker_runs = True


def _claimed(tree: Tree, run: Run, event: ev.RunEvent) -> None:
    run[Claim].worker_id, run[Claim].attempt = event.claimed.worker_id, event.claimed.attempt
    run.between_workers, run.back_at_work_at = False, tree.now


def _released(tree: Tree, run: Run, event: ev.RunEvent) -> None:
    run[Claim].worker_id, run.between_workers = "", True


def _continued(tree: Tree, run: Run, event: ev.RunEvent) -> None:
    if run.terms.runner == ev.RUNNER_WORKER:
        run[Claim].attempt, run.between_workers = event.continued.attempt, True


def _parked(tree: Tree, run: Run, event: ev.RunEvent) -> None:
    run[Claim].unfit |= {run[Claim].worker_id}


def _unparked(tree: Tree, run: Run, event: ev.RunEvent) -> None:
    if event.unparked.HasField("answer"):
        run[Claim].unfit = frozenset()


def _resumed(tree: Tree, run: Run, event: ev.RunEvent) -> None:
    run[Claim].resumes += 1


def _question_closed(tree: Tree, run: Run, event: ev.RunEvent) -> None:
    is_for_secret = questions.find(run, event.question_closed.answer.question_id).question.secret
    for each in questions.concerned(run, event) if run.terms.spec.budget.ask or is_for_secret else ():
        each[Claim].resumes += 1


APPLY: dict[str, Apply] = {
    "spawned": _spawned,
    "claimed": _claimed,
    "released": _released,
    "continued": _continued,
    "resumed": _resumed,
    "parked": _parked,
    "unparked": _unparked,
    "question_closed": _question_closed,
}
