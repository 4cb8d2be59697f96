"""Spawning a batch of children."""

from dataclasses import dataclass
from typing import Any

from runtree.agents.decisions import DECIDER
from runtree.errors import LimitExceeded, RuntreeError, from_proto, refusal
from runtree.runs import TITLE_CHARS
from runtree.v1 import event_pb2 as ev
from runtree.v1 import run_pb2 as pb
from runtree.v1.run_service_pb2 import SpawnChildrenRequest, SpawnChildrenResponse
from runtree_service import schemas
from runtree_service.domain.children import family, holds, limits, polling, terms, turns
from runtree_service.domain.children.estimates import History, estimate
from runtree_service.domain.children.family import Family
from runtree_service.domain.commands import rehearsals
from runtree_service.domain.forks import runs
from runtree_service.domain.rules import checks
from runtree_service.domain.rules.rules import Rules
from runtree_service.domain.tree.run import Run
from runtree_service.domain.tree.tree import Tree


@dataclass
class Plan:
    """A batch that is decided, and not yet recorded."""

    announced: ev.Announced
    children: list[ev.Spawned]


def spawn(
    tree: Tree,
    run: Run,
    request: SpawnChildrenRequest,
    rules: Rules,
    past: History,
    call: dict[str, Any],
    whole: bool = False,
) -> int:
    """Returns the call's number. Its answer comes at once or, in a waiting mode, when the children end.

    `whole` refuses the batch if a cap would refuse part of it: code seldom looks at each position.
    """
    if request.request_id in run[Family].requests:
        return run[Family].requests[request.request_id]
    planned = plan(tree, run, request, rules, past)
    if whole:
        _refuse_if_capped(planned.announced)
    tree.record(run, **call, announced=planned.announced)
    batch = run[Family].batches[call["call"]]
    if batch.needs_approval and not run.paused:
        tree.record(run, paused=ev.Paused())
    for child in planned.children:
        if child.spec.conversation:
            child.previous_run_id = run[turns.Conversations].latest.get(child.spec.conversation, "")
        child.parent_call = batch.call
        is_reused = bool(child.original_run_ids) and runs.may_take_whole(tree, child)
        if child.limit and (is_reused or limits.shares_place(child, run)):
            child.limit = child.limit_key = ""
        child.held = bool(child.previous_run_id) or not (is_reused or family.has_room(run, batch))
        spawned = family.begin(tree, run, child)
        if is_reused and (admitted := turns.admission(tree, spawned)) is not None:
            family.admit(tree, spawned, admitted)
        runs.take_from_original(tree, spawned)
    family.admit_queued(tree, run)
    holds.ask_about_held(tree, run, rules)
    polling.answer_finished_waits(tree, run)
    return batch.call


def dry_run(
    tree: Tree, run: Run, request: SpawnChildrenRequest, rules: Rules, past: History
) -> SpawnChildrenResponse:
    batch = plan(tree, run, request, rules, past).announced
    response = SpawnChildrenResponse(estimate=batch.estimate)
    for entry in batch.children:
        response.children.add(
            deduplicated=entry.deduplicated, error=entry.error if entry.error.reason else None
        )
    return response


def plan(tree: Tree, run: Run, request: SpawnChildrenRequest, rules: Rules, past: History) -> Plan:
    """Decides each position of a batch, and records nothing."""
    _check_batch(tree, run, request, rules)
    mode = request.mode or pb.SPAWN_MODE_WAIT
    concurrency = 1 if mode == pb.SPAWN_MODE_INLINE else request.max_concurrency
    batch = Plan(ev.Announced(mode=mode, max_concurrency=concurrency, request_id=request.request_id), [])
    earlier, keyed = run[Family].keys, dict[str, tuple[str, ev.Spawned]]()
    matcher = runs.Matcher(tree, run) if run.is_forked else None
    siblings, is_deferred = terms.Siblings(run, rules), False
    for asked in request.children:
        spec, key = asked.spec, asked.idempotency_key
        entry = batch.announced.children.add(agent=spec.agent[:64], title=spec.prompt[:TITLE_CHARS])
        try:
            twin = (earlier[key].id, earlier[key].terms) if key in earlier else keyed.get(key)
            if twin:
                _check_twin(twin[1], spec, mode)
                entry.child_run_id, entry.deduplicated = twin[0], True
                continue
            child = siblings.terms_for(spec)
            if spec.agent != DECIDER:  # Which is only a run's way to call a model.
                _check_nesting(run, rules)
            _check_caps(tree, run, batch, rules)
            number = run.earlier_children + len(run.children) + len(batch.children) + 1
            child.mode, child_id = mode, f"{run.id}.{number}"
            if key:
                checks.name(key, "idempotency_key")
                child.idempotency_key, child.spec_digest = key, checks.digest(spec)
                keyed[key] = (child_id, child)
            if matcher:
                matcher.match(child)
            keeps_keys = tree.root.is_forked and not child.rehearsal
            child.key_prefix = runs.key_prefix(tree, child, child_id) if keeps_keys else child_id
            entry.child_run_id = child_id
            batch.children.append(child)
        except RuntreeError as error:
            entry.error.CopyFrom(error.to_proto())
        except schemas.Deferred:  # It goes on, so that one wait serves the whole batch.
            is_deferred = True
    if is_deferred:
        raise schemas.Deferred
    if matcher and run.terms.rehearsal:
        matcher.match_the_rest(batch.children)
    to_run = [child for child in batch.children if not (matcher and runs.whole_original(tree, child))]
    expected = estimate(run, to_run, concurrency, rules, past)
    batch.announced.estimate.CopyFrom(expected)
    needs_approval = bool(batch.children) and holds.is_above_policy(run, expected)
    if needs_approval and run.terms.rehearsal:
        if not rehearsals.had_room_for(tree, run, len(batch.children)):
            raise refusal("DIVERGED", f"it would have asked to start {len(batch.children):,} children")
        needs_approval = False
    batch.announced.held = needs_approval or (bool(batch.children) and run.paused)
    return batch


def _check_batch(tree: Tree, run: Run, request: SpawnChildrenRequest, rules: Rules) -> None:
    run.require_live()
    tree.require_room(rules.limits)
    if not request.children:
        raise refusal("INVALID_FIELD", "name at least one child", "children")
    checks.batch(len(request.children), rules.limits.max_batch, "children")
    checks.size(request.ByteSize(), rules.limits.max_batch_bytes, "children")
    checks.name(request.request_id, "request_id")
    if request.mode not in pb.SpawnMode.values():
        raise refusal("INVALID_FIELD", f"{request.mode} is not wait, poll, detach or inline", "mode")
    cap = run.terms.spawn_policy.max_children
    if min(request.max_concurrency, len(request.children)) > cap:
        raise refusal("CHILD_LIMIT", f"a run may have {cap} live children (max_children)", "max_concurrency")


def _refuse_if_capped(batch: ev.Announced) -> None:
    errors = [from_proto(child.error) for child in batch.children if not child.child_run_id]
    if capped := [error for error in errors if isinstance(error, LimitExceeded)]:
        if len(batch.children) == 1:
            raise capped[0]
        share = f"{len(capped):,} of {len(batch.children):,} children would be refused, so none was started"
        raise refusal(capped[0].reason, f"{share}: {capped[0].message}")


def _check_twin(twin: ev.Spawned, spec: pb.RunSpec, mode: int) -> None:
    if twin.spec_digest != checks.digest(spec):
        raise refusal("KEY_REUSED", "this key names a child with a different spec", "idempotency_key")
    if (twin.mode == pb.SPAWN_MODE_DETACH) != (mode == pb.SPAWN_MODE_DETACH):
        raise refusal(
            "KEY_REUSED", "this key cannot name both a detached and an attached child", "idempotency_key"
        )


def _check_nesting(run: Run, rules: Rules) -> None:
    limits = rules.limits
    if run.terms.leaf:
        raise refusal("SPAWN_POLICY", "policy forbids nesting: this run must do the work itself")
    if run.depth >= limits.max_depth:
        raise refusal("DEPTH_LIMIT", f"a tree may be {limits.max_depth} deep (max_depth): do the work here")


def _check_caps(tree: Tree, run: Run, batch: Plan, rules: Rules) -> None:
    limits, cap = rules.limits, run.terms.spawn_policy.max_children
    if len(tree.runs) + len(batch.children) >= limits.max_tree_runs:
        raise refusal("TREE_LIMIT", f"a tree may have {limits.max_tree_runs:,} runs (max_tree_runs)")
    live = len(run[Family].active) + run[Family].promised + len(batch.children)
    if live >= cap and not batch.announced.max_concurrency:
        message = f"a run may have {cap} live children (max_children): wait for some, or set max_concurrency"
        raise refusal("CHILD_LIMIT", message)
