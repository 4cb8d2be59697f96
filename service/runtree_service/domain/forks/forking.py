"""Starts a fork."""

from collections.abc import Sequence

from runtree.errors import refusal
from runtree.runs import tree_of
from runtree.v1 import event_pb2 as ev
from runtree.v1.run_pb2 import RunSpec
from runtree.v1.run_service_pb2 import ForkRunRequest
from runtree_service.domain import workspace
from runtree_service.domain.children import family, terms
from runtree_service.domain.forks import originals, runs
from runtree_service.domain.forks.originals import Original
from runtree_service.domain.rules import checks
from runtree_service.domain.rules.rules import Rules
from runtree_service.domain.tree.tree import Tree


def fork_stream(original_id: str, fork_id: str) -> str:
    """The store lets it begin only while the original is there, and a prune then leaves the original."""
    return f"fork/{original_id}/{fork_id}"


def copies_stream(tree_id: str) -> str:
    """Where format 2 copied a fork's originals."""
    return f"originals/{tree_id}"


def retry_stream(tree_id: str) -> str:
    return f"retry/{tree_id}"


def check(request: ForkRunRequest, tree_version: int) -> None:
    if (root_id := tree_of(request.run_id)) != request.run_id:
        raise refusal("INVALID_FIELD", f"only a whole tree can be forked: name its root, {root_id}", "run_id")
    if request.rehearsal and request.at_sequence:
        raise refusal("INVALID_FIELD", "a rehearsal takes the whole tree: leave it out", "at_sequence")
    if not 0 <= request.at_sequence <= tree_version:
        message = f"the tree has events 1 to {tree_version}, not {request.at_sequence}"
        raise refusal("INVALID_FIELD", message, "at_sequence")


def check_size(size: int, rules: Rules) -> None:
    if size > (limit := rules.limits.max_batch_bytes):
        why = f"the tree has {size:,} bytes, and a retry or fork takes up to {limit:,} (max_batch_bytes)"
        raise refusal("TOO_LARGE", why, "run_id")


def require_ended(tree: Tree) -> bool | None:
    """None while its runs clean up."""
    if is_under_way(tree):
        raise refusal(
            "TREE_LIVE", "the tree has not ended: cancel it first, or fork it at a sequence", "run_id"
        )
    return not tree.live or None


def is_under_way(tree: Tree) -> bool:
    """A tree whose runs only clean up is not."""
    return any(run.result is None for run in tree.runs.values())


def as_spec(request: ForkRunRequest) -> RunSpec:
    """What an idempotency key stands for. No agent can have this name."""
    kind = "rehearsal" if request.rehearsal else "fork"
    asked = RunSpec(
        agent=f"/{kind}/{request.run_id}/{request.at_sequence}", model=request.model, budget=request.budget
    )
    if request.HasField("max_wall_seconds"):
        asked.max_wall_seconds = request.max_wall_seconds
    return asked


def root_terms(request: ForkRunRequest, sources: Sequence[Original], rules: Rules) -> ev.Spawned:
    """As the original's start would be checked today."""
    old, spec = sources[0].events[0].spawned, RunSpec()
    if old.rehearsal:  # A retry would have the effects that it left out.
        why = f"the tree is a rehearsal: use its original, {old.fork.run_id}"
        raise refusal("INVALID_FIELD", why, "run_id")
    spec.CopyFrom(old.spec)
    for field in ("conversation", *old.defaulted):
        spec.ClearField("output_schema_payload" if field == "output_schema" else field)  # type: ignore[arg-type]
    raised = [
        e.question_closed.budget for e in _own_events(sources[0]) if e.question_closed.HasField("budget")
    ]
    if request.HasField("budget") or raised:
        spec.budget.CopyFrom(request.budget if request.HasField("budget") else raised[-1])
    if request.HasField("max_wall_seconds"):
        spec.max_wall_seconds = request.max_wall_seconds
    fork = ev.Fork(
        run_id=sources[0].events[0].run_id,
        at_sequence=request.at_sequence,
        model=request.model or old.fork.model,
        workspace_id=workspace.after(sources[0].events),
    )
    if request.rehearsal:
        fork.at_sequence = sources[0].events[-1].sequence
        fork.workspace_id = sources[-1].events[0].spawned.fork.workspace_id
    fork.earlier_run_ids.extend(filter(None, [old.fork.run_id, *old.fork.earlier_run_ids]))
    if fork.model:
        checks.name(fork.model, "model")
        spec.model = fork.model = rules.models.resolve(fork.model)
    root = terms.for_root(spec, rules, old.tenant, old.user, request.rehearsal)
    root.fork.CopyFrom(fork)
    root.original_run_ids.extend(source.events[0].run_id for source in sources)
    root.held = old.held
    root.fork.conversation = old.spec.conversation or old.fork.conversation
    if not fork.at_sequence:
        root.key_prefix = old.key_prefix or sources[0].events[0].run_id
    if request.rehearsal:
        root.spec.max_wall_seconds = request.max_wall_seconds or root.spec.max_wall_seconds
    elif old.schedule and old.wall_stops and not request.HasField("max_wall_seconds"):
        root.spec.max_wall_seconds = old.spec.max_wall_seconds  # A schedule has a default of its own.
    if _admission(sources[0]) is None:  # It had not begun, so it still waits for the turns before it.
        root.previous_run_id = old.previous_run_id
    return root


def begin(tree: Tree, root: ev.Spawned, sources: Sequence[Original]) -> None:
    run = family.begin(tree, None, root)
    originals.attach(tree, sources)
    if (admitted := _admission(sources[0])) is not None:
        family.admit(tree, run, admitted)
    runs.take_from_original(tree, run)


def _admission(source: Original) -> ev.Admitted | None:
    """A turn's fork starts from the same transcript and state."""
    return next((event.admitted for event in _own_events(source) if event.HasField("admitted")), None)


def _own_events(source: Original) -> list[ev.RunEvent]:
    return [event for event in source.events if not event.parent_run_id]
