"""A parent's children: which of them take a place, and which wait for their turn."""

from collections import deque
from dataclasses import dataclass, field

from runtree.runs import ENDS
from runtree.v1 import event_pb2 as ev
from runtree.v1.run_pb2 import SPAWN_MODE_INLINE
from runtree.v1.talk_pb2 import QUESTION_KIND_FAN_OUT, VERDICT_APPROVED
from runtree_service.domain.children import limits, turns
from runtree_service.domain.questions import questions
from runtree_service.domain.questions.questions import Questions
from runtree_service.domain.tree.run import Run
from runtree_service.domain.tree.tree import Apply, Tree


@dataclass(slots=True, eq=False)
class Batch:
    """The children of one spawn."""

    call: int
    announced: ev.Announced
    needs_approval: bool
    queue: deque[Run] | None = None
    active: int = 0


@dataclass(slots=True)
class Family:
    """A run as a parent."""

    active: set[Run] = field(default_factory=set)  # The children that take a place.
    active_inline: int = 0
    promised: int = 0  # Queued children that will each need a place, as their batch has no max_concurrency.
    attached: int = 0  # Live children that it has to outlast.
    keys: dict[str, Run] = field(default_factory=dict)
    batches: dict[int, Batch] = field(default_factory=dict)
    backlog: list[Batch] = field(default_factory=list)  # Those with a queue.
    requests: dict[str, int] = field(default_factory=dict)  # Calls, by request id.
    paused_for_approval: bool = False


def batch_of(child: Run) -> Batch:
    assert child.parent
    return child.parent[Family].batches[child.terms.parent_call]


def must_outlast_children(run: Run) -> bool:
    return bool(run.children and run[Family].attached)


def begin(tree: Tree, parent: Run | None, terms: ev.Spawned) -> Run:
    terms.key_prefix = terms.key_prefix or tree.id
    run = tree.record_spawned(parent, terms)
    if not terms.held:
        _start_or_queue(tree, run)
    return run


def has_room(run: Run, batch: Batch) -> bool:
    """Whether one more child of this batch may start."""
    if batch.needs_approval or _is_full(run):
        return False
    if batch.announced.mode == SPAWN_MODE_INLINE:
        return not run[Family].active_inline
    limit = batch.announced.max_concurrency
    return not limit or batch.active < limit


def admit_queued(tree: Tree, run: Run) -> None:
    while run[Family].backlog and not _is_full(run):
        queued = (
            child for batch in run[Family].backlog if has_room(run, batch) for child in batch.queue or ()
        )
        ready = ((child, turns.admission(tree, child)) for child in queued)
        child, admitted = next(((c, a) for c, a in ready if a is not None), (run, None))
        if admitted is None:
            break
        admit(tree, child, admitted)


def admit(tree: Tree, run: Run, admitted: ev.Admitted) -> None:
    if run.clock_started_at is None and not run.ended:
        tree.record(run, admitted=admitted)
        _start_or_queue(tree, run)


def dequeue(tree: Tree, run: Run) -> None:
    """The run has been given a place under its agent's limit."""
    if run.queued_sequence and not run.done:
        tree.record(run, dequeued=ev.Dequeued())
        _start(tree, run)


def _is_full(run: Run) -> bool:
    return len(run[Family].active) >= run.terms.spawn_policy.max_children


def _start_or_queue(tree: Tree, run: Run) -> None:
    if run.terms.limit:
        limits.enqueue(tree, run)
    else:
        _start(tree, run)


def _start(tree: Tree, run: Run) -> None:
    if run.terms.runner != ev.RUNNER_WORKER:  # That one starts when a worker claims it.
        tree.record(run, started=ev.Started())


def _announced(tree: Tree, run: Run, event: ev.RunEvent) -> None:
    family, batch = run[Family], event.announced
    family.batches[event.call] = Batch(event.call, batch, batch.held)
    family.paused_for_approval |= batch.held and not run.paused
    if batch.request_id:
        family.requests[batch.request_id] = event.call


def _spawned(tree: Tree, run: Run, event: ev.RunEvent) -> None:
    if run.parent is None:
        return
    family = run.parent[Family]
    run.parent.children.append(run)
    family.attached += not run.detached
    if run.terms.idempotency_key:
        family.keys[run.terms.idempotency_key] = run
    if not run.terms.held:
        _count_place(run, family, 1)
        return
    batch = batch_of(run)
    if not batch.queue:
        batch.queue = deque()
        family.backlog.append(batch)
    batch.queue.append(run)
    family.promised += not batch.announced.max_concurrency


def _count_place(child: Run, family: Family, change: int) -> None:
    (family.active.add if change > 0 else family.active.remove)(child)
    family.batches[child.terms.parent_call].active += change
    if child.terms.mode == SPAWN_MODE_INLINE:
        family.active_inline += change


def _leave_queue(run: Run) -> None:
    batch = batch_of(run)
    assert run.parent and batch.queue
    batch.queue.remove(run)
    run.parent[Family].promised -= not batch.announced.max_concurrency
    if not batch.queue:
        run.parent[Family].backlog.remove(batch)


def _admitted(tree: Tree, run: Run, event: ev.RunEvent) -> None:
    if run.parent:
        _leave_queue(run)
        _count_place(run, run.parent[Family], 1)


def _question_closed(tree: Tree, run: Run, event: ev.RunEvent) -> None:
    answer = event.question_closed.answer
    asked = run[Questions].asked[answer.question_id]
    if asked.question.kind == QUESTION_KIND_FAN_OUT and answer.verdict == VERDICT_APPROVED:
        run[Family].batches[asked.call].needs_approval = False


def _paused(tree: Tree, run: Run, event: ev.RunEvent) -> None:
    if questions.open_ones(run, QUESTION_KIND_FAN_OUT):  # Then it is a caller's, and outlasts the answer.
        run[Family].paused_for_approval = False


def _resumed(tree: Tree, run: Run, event: ev.RunEvent) -> None:
    run[Family].paused_for_approval = False
    for batch in run[Family].backlog:
        batch.needs_approval = False


def _ended(tree: Tree, run: Run, event: ev.RunEvent) -> None:
    if run.parent:
        family = run.parent[Family]
        family.attached -= not run.detached
        if run in family.active:
            _count_place(run, family, -1)
        else:
            _leave_queue(run)


APPLY: dict[str, Apply] = {
    "announced": _announced,
    "spawned": _spawned,
    "admitted": _admitted,
    "paused": _paused,
    "resumed": _resumed,
    "question_closed": _question_closed,
    **dict.fromkeys(ENDS, _ended),
}
