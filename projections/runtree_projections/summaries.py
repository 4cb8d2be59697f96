"""Folds events into run summaries. Clients that draw a live tree use it too."""

from collections.abc import MutableMapping

from runtree.runs import ENDS, add_usage, lineage, title_of
from runtree.v1.event_pb2 import HOLD_UP_BATCH, Continued, RunEvent
from runtree.v1.run_pb2 import Run, Usage

# No other kind leaves a summary changed at the end of a commit, so most of the log need not be read.
KINDS = ENDS | {
    *("spawned", "started", "paused", "resumed", "returned", "claimed", "released"),
    *("announced", "awaiting", "polled", "collected", "call_cancelled", "usage_reported"),
    *("receiving", "received", "question_asked", "question_closed", "parked", "unparked", "stopping"),
    *("queued", "dequeued", "admitted", "continuing", "continued", "labelled", "held_up"),
}
# These change a run's ancestors too.
ROLLED_UP = ("usage_reported", "question_asked", "question_closed")
_SET_PARK_REASON = ENDS | {"parked", "unparked", "returned", "stopping"}
_NO_USAGE = Usage()


def fold(runs: MutableMapping[str, Run], event: RunEvent) -> list[str]:
    """Applies one event, and returns the ids of the runs that it changed."""
    kind, run_id = event.WhichOneof("kind"), event.run_id
    if kind == "spawned":
        runs[run_id] = _spawned(event)
        if not event.parent_run_id and (original := runs.get(retried(event))):
            original.retried_by = run_id
            return [run_id, original.run_id]
        return [run_id]
    run = runs.get(run_id)
    if run is None:
        return []
    if changed := run.status != event.status or run.awaiting_input != event.awaiting_input:
        run.status, run.awaiting_input = event.status, event.awaiting_input
    if kind in ROLLED_UP:
        above = [each for each in lineage(run_id) if each in runs]
        _roll_up(event, [runs[each] for each in above])
        return above
    if kind in _SET_PARK_REASON:
        run.park_reason, changed = event.parked.error.message if kind == "parked" else "", True
    if kind == "queued" or (run.queue_reason and (kind in ("admitted", "dequeued") or kind in ENDS)):
        run.queue_reason, changed = event.queued.reason, True
    if (kind == "held_up" or kind in ENDS) and run.awaiting_batch != (event.held_up.cause == HOLD_UP_BATCH):
        run.awaiting_batch, changed = not run.awaiting_batch, True
    if kind == "started" and not run.HasField("start_time"):
        run.start_time.CopyFrom(event.time)
    elif kind == "continued":
        _carry_over(run, event.continued)
    elif kind == "labelled":
        run.labels.update(event.labelled.labels)
    elif kind == "stopping":
        run.stop_reason = event.stopping.end.stop_reason
        run.error_reason = event.stopping.end.error.reason
    elif kind in ENDS:
        run.end_time.CopyFrom(event.time)
        run.stop_reason = (end := getattr(event, kind)).stop_reason
        if end.HasField("error"):
            run.error_reason = end.error.reason
        run.reused = event.reused
    elif not changed:
        return []
    return [run_id]


def retried(spawned: RunEvent) -> str:
    """The root that this one is a retry of, if it is one."""
    terms = spawned.spawned
    return terms.fork.run_id if terms.HasField("fork") and not terms.fork.at_sequence else ""


def _carry_over(run: Run, carried: Continued) -> None:
    """The events that led to these may have been pruned."""
    run.title = title_of(carried.input)
    run.labels.update(carried.labels)
    run.start_time.CopyFrom(carried.start_time)
    run.usage.CopyFrom(carried.usage)
    run.total_usage.CopyFrom(carried.total_usage)
    if carried.HasField("budget"):
        run.budget.CopyFrom(carried.budget)


def _roll_up(event: RunEvent, lineage: list[Run]) -> None:
    if event.HasField("usage_reported"):
        add_usage(lineage[0].usage, event.usage_reported)
        for run in lineage:
            add_usage(run.total_usage, event.usage_reported)
        return
    for run in lineage:
        run.open_questions += 1 if event.HasField("question_asked") else -1
    if event.question_closed.HasField("budget"):
        lineage[0].budget.CopyFrom(event.question_closed.budget)


def _spawned(event: RunEvent) -> Run:
    terms = event.spawned
    spec = terms.spec
    run = Run(
        run_id=event.run_id,
        parent_run_id=event.parent_run_id,
        agent=spec.agent,
        title=title_of(spec),
        status=event.status,
        mode=terms.mode,
        user=terms.user,
        schedule=terms.schedule,
        conversation=spec.conversation,
        spawn_time=event.time,
        usage=_NO_USAGE,
        total_usage=_NO_USAGE,
    )
    # Most runs have none of these, and even an empty one takes time to copy.
    if spec.labels:
        run.labels.update(spec.labels)
    if terms.HasField("fork"):
        run.forked_from, run.forked_at_sequence = terms.fork.run_id, terms.fork.at_sequence
    if terms.rehearsal:
        run.rehearsal = True
    if spec.HasField("budget"):
        run.budget.CopyFrom(spec.budget)
    return run
