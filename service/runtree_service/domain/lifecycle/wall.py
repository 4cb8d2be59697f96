"""When a run's time is up. A limit that was asked for counts its whole life, and a default one only work."""

from dataclasses import dataclass

from runtree.runs import NOTICEABLE
from runtree.v1 import event_pb2 as ev
from runtree.v1.run_pb2 import Error
from runtree_service.domain.calls.calls import Calls
from runtree_service.domain.lifecycle import attempts, lifecycle
from runtree_service.domain.questions import questions
from runtree_service.domain.tree.run import Run
from runtree_service.domain.tree.tree import Apply, Tree

NO_HOST_DAYS, FOREVER = 7, 2**63
NO_HOST = Error(reason="NO_HOST", message=f"no server or worker has had its agent for {NO_HOST_DAYS} days")


@dataclass(slots=True)
class Times:
    """Points in time are None while that does not apply."""

    worked: int = 0
    working_since: int | None = None
    hostless_since: int | None = None
    held_up: ev.HoldUp.ValueType = ev.HOLD_UP_UNSPECIFIED
    next_check: int | None = None


def due(run: Run) -> int | None:
    """When its time is up, unless something happens to it before."""
    if run.result is not None:
        return None
    time, since = _wall_due(run), run[Times].hostless_since
    return time if since is None else min(time or FOREVER, since + NO_HOST_DAYS * 86_400 * 10**6)


def is_past_limit(tree: Tree, run: Run, seconds: float) -> bool:
    """Whether the run's time would be up, were it to work for so long."""
    return (time := due(run)) is not None and tree.now + seconds * 1e6 >= time


def hold_up(tree: Tree, run: Run, held_up: ev.HeldUp) -> None:
    if not run.done and (held_up.cause != run[Times].held_up or held_up.HasField("uncounted")):
        tree.record(run, held_up=held_up)


def excuse_outage(tree: Tree, now: int) -> None:
    """For a tree that has had no owner. It comes before the tree's clock is moved on, or runs would time out.

    Nobody knows when the last owner stopped, so all the time since its last event is left out.
    """
    outage, tree.now = now - tree.now, max(tree.now, now)
    for run in tree.runs.values():
        is_counted = run.terms.wall_stops and run[Times].working_since is not None
        if is_counted and outage > run.terms.spec.max_wall_seconds * 1e6 * NOTICEABLE:
            held_up = ev.HeldUp()
            held_up.uncounted.FromMicroseconds(outage)
            hold_up(tree, run, held_up)


def _wall_due(run: Run) -> int | None:
    terms, times = run.terms, run[Times]
    limit = round(terms.spec.max_wall_seconds * 1e6)
    if not terms.wall_stops:
        # A turn's life includes the wait for earlier turns.
        born = run.spawned_at if terms.previous_run_id else run.clock_started_at
        return None if born is None else born + limit
    born = run.continued_at or run.spawned_at
    life_ends = born + round(terms.max_life_seconds * 1e6) if terms.max_life_seconds else None
    if times.working_since is None:
        return life_ends
    work_ends = times.working_since + limit - times.worked
    return min(work_ends, life_ends or work_ends)


def _check(tree: Tree, run: Run, _: int) -> None:
    """A deadline only says when to look: the run may have waited since it was set."""
    run[Times].next_check = None
    if (run[Times].working_since or 0) > tree.now:  # The clock has gone back.
        run[Times].working_since = tree.now
    if (time := due(run)) is None or time > tree.now:
        _set_check(tree, run)
    elif time == _wall_due(run):
        lifecycle.time_out(tree, run)
    else:
        lifecycle.fail(tree, run, NO_HOST, cleans_up=False)


def _review(tree: Tree, run: Run, event: ev.RunEvent | None = None) -> None:
    times, now = run[Times], tree.now
    if times.working_since is not None:
        times.worked += max(now - times.working_since, 0)
    has_host = run.started_at is not None and not run.between_workers
    is_working = has_host and not times.held_up and attempts.is_at_work(run)
    times.working_since = now if is_working else None

    wants_worker = not has_host and run.terms.runner == ev.RUNNER_WORKER and run.clock_started_at is not None
    is_excused = run.done or run.paused or run.parked or run.queued_sequence
    if (wants_worker or times.held_up == ev.HOLD_UP_NO_HOST) and not is_excused:
        times.hostless_since = times.hostless_since or now
    else:
        times.hostless_since = None
    _set_check(tree, run)


def _set_check(tree: Tree, run: Run) -> None:
    times = run[Times]
    if (time := due(run)) is not None and (times.next_check is None or time < times.next_check):
        times.next_check = time
        tree.set_deadline(time, run, 0, _check)


def _spawned(tree: Tree, run: Run, event: ev.RunEvent) -> None:
    if run.terms.held or run.terms.runner == ev.RUNNER_WORKER:  # Any other starts at once.
        _review(tree, run)


def _work_changed(tree: Tree, run: Run, event: ev.RunEvent) -> None:
    """Work matters only beside a wait: a run that waits for nothing is at work anyway."""
    if run[Calls].waits or run.inputs_awaited or run[Times].working_since is None:
        _review(tree, run)


def _question_changed(tree: Tree, run: Run, event: ev.RunEvent) -> None:
    for each in questions.concerned(run, event):
        _review(tree, each)


def _held_up(tree: Tree, run: Run, event: ev.RunEvent) -> None:
    _review(tree, run)
    run[Times].worked = max(run[Times].worked - event.held_up.uncounted.ToMicroseconds(), 0)
    run[Times].held_up = event.held_up.cause
    _review(tree, run)


APPLY: dict[str, Apply] = {
    "spawned": _spawned,
    **dict.fromkeys(("held_up", "released"), _held_up),  # A worker's queues go with its claim.
    **dict.fromkeys(("question_asked", "question_closed"), _question_changed),
    **dict.fromkeys(("steps_requested", "step_finished", "model_responded", "tool_finished"), _work_changed),
    **dict.fromkeys(("admitted", "started", "claimed", "paused", "resumed", "parked", "unparked"), _review),
    **dict.fromkeys(("sleeping", "woke", "receiving", "received", "attempt_failed", "attempt_due"), _review),
    **dict.fromkeys(("announced", "awaiting", "polled", "collected", "call_cancelled", "returned"), _review),
    **dict.fromkeys(("continuing", "continued", "queued", "dequeued"), _review),
}
