"""How a run pauses, recovers and ends, and what follows from that in its tree."""

from copy import copy

from runtree.errors import RuntreeError, refusal
from runtree.runs import ENDS
from runtree.v1 import event_pb2 as ev
from runtree.v1 import run_pb2 as pb
from runtree.v1.cause_pb2 import Cause
from runtree.v1.run_service_pb2 import FinishRunRequest
from runtree.v1.talk_pb2 import QUESTION_KIND_FAN_OUT
from runtree.values import from_payload
from runtree_service import schemas
from runtree_service.domain import views
from runtree_service.domain.budgets import kept, reservations
from runtree_service.domain.calls import batched, text
from runtree_service.domain.calls.calls import Calls
from runtree_service.domain.children import family, polling
from runtree_service.domain.children.terms import cleanup_seconds
from runtree_service.domain.questions import questions
from runtree_service.domain.rules import checks
from runtree_service.domain.rules.rules import Rules
from runtree_service.domain.tree.run import Run
from runtree_service.domain.tree.tree import Apply, Tree, micros

END_STATUSES = {kind: pb.RunStatus.Value(f"RUN_STATUS_{kind.upper()}") for kind in sorted(ENDS)}
END_KINDS = {status: kind for kind, status in END_STATUSES.items()}
CLEANUP_DEADLINE = -(2**32) - 1  # Apart from those of calls, questions and parking.
ABORTED = pb.Error(reason="ABORTED", message="the run ended during the call")


def finish(
    tree: Tree, run: Run, request: FinishRunRequest, rules: Rules, stop_reason: str = "finished"
) -> None:
    run.require_live()
    if request.HasField("error"):
        if request.final_text or request.HasField("structured_payload"):
            raise refusal("INVALID_FIELD", "give an answer or an error, not both", "error")
        fail(tree, run, agent_error(request.error), cleans_up=False, cause=_own(tree, run, request.cause))
        return
    end = _answered(run, request, rules, stop_reason)
    if run.paused or family.must_outlast_children(run):
        reservations.abandon(tree, run, ABORTED)
        questions.withdraw_those_of_code(tree, run)
        tree.record(run, returned=end)
    else:
        _end(tree, run, "completed", end)


def close(tree: Tree, run: Run, answer: FinishRunRequest, rules: Rules, stop_reason: str) -> None:
    """Ends a run whose budget has run out, with the answer of its closing turn."""
    run.require_live()
    end = _answered(run, answer, rules, stop_reason)
    end.MergeFrom(ev.RunEnd(error=_used_up(stop_reason), cause=_budget(run, stop_reason)))
    _end(tree, run, "failed", end)


def _answered(run: Run, request: FinishRunRequest, rules: Rules, stop_reason: str) -> ev.RunEnd:
    limit = rules.limits.max_result_bytes
    text_bytes = len(request.final_text.encode())
    checks.size(text_bytes, limit, "final_text")
    end = ev.RunEnd(stop_reason=stop_reason, final_text=request.final_text)
    structured = None
    if request.HasField("structured_payload"):
        structured = checks.data(request.structured_payload, limit - text_bytes, "structured")
        end.structured_payload.CopyFrom(request.structured_payload)
    if run.terms.spec.HasField("output_schema_payload"):
        schemas.validate(structured, from_payload(run.terms.spec.output_schema_payload), "structured")
    return end


def agent_error(error: pb.Error) -> pb.Error:
    """An error from outside, cut to what is stored."""
    reason = error.reason[:64] or "AGENT_ERROR"
    return RuntreeError(reason, error.message, error.field, error.traceback).to_proto()


def _own(tree: Tree, run: Run, named: Cause) -> Cause | None:
    """Code can also raise the result of a run that is no child of its own."""
    if (child := tree.runs.get(named.child_run_id)) and child.parent is run:
        return Cause(child_run_id=child.id)
    return Cause(call=named.call) if named.call in run[Calls].numbered else None


def _budget(run: Run, stop_reason: str) -> Cause | None:
    return Cause(budget_run_id=run_id) if (run_id := kept.whose_ran_out(run, stop_reason)) else None


def fail(
    tree: Tree,
    run: Run,
    error: pb.Error,
    stop_reason: str = "error",
    cleans_up: bool = True,
    cause: Cause | None = None,
) -> None:
    """`cleans_up` is false if its code is over, or cannot be run."""
    if run.result is None:
        end = _partial(tree, run, stop_reason, error, cause or _budget(run, stop_reason))
        _end(tree, run, "failed", end, cleans_up)


def exhaust(tree: Tree, run: Run, stop_reason: str) -> None:
    fail(tree, run, _used_up(stop_reason), stop_reason)


def _used_up(stop_reason: str) -> pb.Error:
    message = f"the {stop_reason.replace('_', ' ')} of this run or of an ancestor is used up"
    if stop_reason == "daily_cap":
        message = "the tenant's max_cost_micros_per_day is used up, until midnight UTC"
    return pb.Error(reason=stop_reason.upper(), message=message)


def time_out(tree: Tree, run: Run) -> None:
    _end(tree, run, "timed_out", _partial(tree, run, "wall_limit"))


def refuse(tree: Tree, children: list[Run], error: pb.Error) -> None:
    """Ends children that were never let in. The caller settles their parent."""
    for child in children:
        _stop(tree, child, "cancelled", _partial(tree, child, "refused", error))


def cancel(tree: Tree, run: Run, include_detached: bool = False) -> None:
    if include_detached:
        for victim in reversed(list(run.subtree())):
            if victim.result is None:
                reason = "cancelled" if victim is run else "parent_ended"
                cause = None if victim is run or run.result else Cause(ancestor_run_id=run.id)
                _stop(tree, victim, "cancelled", _partial(tree, victim, reason, cause=cause))
        if run.parent:
            settle(tree, run.parent)
    elif run.result is None:
        _end(tree, run, "cancelled", _partial(tree, run, "cancelled"))


def cleaned_up(tree: Tree, run: Run, skipped: bool = False) -> None:
    if run.cleaning:
        reservations.abandon(tree, run, ABORTED)
        tree.record(run, cleaned_up=ev.CleanedUp(skipped=skipped))
        settle(tree, run)


def pause(tree: Tree, run: Run) -> None:
    if run.result is not None:
        run.require_live()
    is_held = run[family.Family].paused_for_approval and questions.open_ones(run, QUESTION_KIND_FAN_OUT)
    if is_held or not run.paused:
        tree.record(run, paused=ev.Paused())


def resume(tree: Tree, run: Run) -> None:
    if run.paused and not run.ended:
        tree.record(run, resumed=ev.Resumed())
        settle(tree, run)


def recover(tree: Tree, run: Run, rules: Rules) -> None:
    """Counts a return to work after a crash, so that a run which kills its host is stopped."""
    limit = rules.limits.max_recoveries
    if run.stalls + 1 >= limit:
        message = (
            f"recovered {limit} times after a crash without progress, "
            f"with {len(run[Calls].numbered)} calls recorded"
        )
        fail(tree, run, pb.Error(reason="RECOVERY_LIMIT", message=message), cleans_up=False)
    elif run.result is None:
        tree.record(run, recovered=ev.Recovered())


def settle(tree: Tree, run: Run) -> None:
    """Does all that the run's children now allow: lets some in, answers waits, ends the run."""
    family.admit_queued(tree, run)
    polling.answer_finished_waits(tree, run)
    if run.ended or run.paused or run.cleaning or family.must_outlast_children(run) or batched.of(run):
        return
    if run.stopping:
        _close(tree, run, END_KINDS[run.stopping.status], run.stopping.end)
        if run.parent:
            settle(tree, run.parent)
    elif run.returned is not None:
        _end(tree, run, "completed", run.returned)


def _end(tree: Tree, run: Run, kind: str, end: ev.RunEnd, cleans_up: bool = True) -> None:
    _stop_with_children(tree, run, kind, end, cleans_up)
    if run.parent:
        settle(tree, run.parent)


def _stop_with_children(tree: Tree, run: Run, kind: str, end: ev.RunEnd, cleans_up: bool = True) -> None:
    for child in run.children:
        # A detached child goes on, unless it still waits for an approval that can no longer come.
        if child.result is None and (not child.detached or family.batch_of(child).needs_approval):
            cause = Cause(ancestor_run_id=end.cause.ancestor_run_id or run.id)
            _stop_with_children(tree, child, "cancelled", _partial(tree, child, "parent_ended", cause=cause))
    if run.children:
        family.admit_queued(tree, run)
    _stop(tree, run, kind, end, cleans_up and kind != "completed")


def _stop(tree: Tree, run: Run, kind: str, end: ev.RunEnd, cleans_up: bool = True) -> None:
    """Ends the run now, or once its code and its children have cleaned up, and its batch has been billed."""
    reservations.abandon(tree, run, ABORTED)
    if run.inputs_awaited:
        questions.withdraw(tree, run, questions.open_ones(run))
    if cleans_up := cleans_up and _has_code_under_way(run):
        cleans_up = run.parked is None and cleanup_seconds(run) > 0
        end.cleanup_skipped = not cleans_up
    if not (cleans_up or family.must_outlast_children(run) or batched.of(run)):
        return _close(tree, run, kind, end)
    stopping = ev.Stopping(status=END_STATUSES[kind], end=end)
    if cleans_up:
        stopping.deadline.FromMicroseconds(tree.now + round(cleanup_seconds(run) * 1e6))
    return tree.record(run, stopping=stopping)


def _has_code_under_way(run: Run) -> bool:
    is_code = run.terms.runner in (ev.RUNNER_CODE, ev.RUNNER_WORKER)
    return is_code and run.started_at is not None and run.returned is None and run.continuing is None


def _close(tree: Tree, run: Run, kind: str, end: ev.RunEnd) -> None:
    tree.record(run, **{kind: end})
    if run.parent:
        tree.record(run.parent, child_finished=pb.ChildStatus(child_run_id=run.id, status=run.status))


def _partial(
    tree: Tree, run: Run, stop_reason: str, error: pb.Error | None = None, cause: Cause | None = None
) -> ev.RunEnd:
    tree.flush_draft(run)
    end = ev.RunEnd()
    end.CopyFrom(text.so_far(run) if run.returned is None else run.returned)
    end.MergeFrom(ev.RunEnd(stop_reason=stop_reason, error=error, cause=cause))
    return end


def _spawned(tree: Tree, run: Run, event: ev.RunEvent) -> None:
    tree.live += 1
    if not run.terms.held:
        _clock_started(tree, run, event)


def _clock_started(tree: Tree, run: Run, event: ev.RunEvent) -> None:
    run.clock_started_at = tree.now


def _started(tree: Tree, run: Run, event: ev.RunEvent) -> None:
    run.started_at = run.started_at or tree.now


def _recovered(tree: Tree, run: Run, event: ev.RunEvent) -> None:
    run.stalls += 1
    if not run.between_workers:
        run.back_at_work_at = tree.now


def _paused_or_resumed(tree: Tree, run: Run, event: ev.RunEvent) -> None:
    run.paused = event.HasField("paused")


def _returned(tree: Tree, run: Run, event: ev.RunEvent) -> None:
    run.returned = event.returned
    run.receipt = views.result(run, tree.now)


def _stopping(tree: Tree, run: Run, event: ev.RunEvent) -> None:
    run.stopping, run.paused = copy(event.stopping), False
    run.result = views.final_result(run, run.stopping.status, run.stopping.end, tree.now)
    if run.stopping.HasField("deadline"):
        run.cleaning = True
        tree.set_deadline(micros(run.stopping.deadline), run, CLEANUP_DEADLINE, _out_of_time)


def _out_of_time(tree: Tree, run: Run, _: int) -> None:
    cleaned_up(tree, run, skipped=True)


def _cleaned_up(tree: Tree, run: Run, event: ev.RunEvent) -> None:
    assert run.stopping
    run.cleaning, run.stopping.end.cleanup_skipped = False, event.cleaned_up.skipped


def _ended(tree: Tree, run: Run, event: ev.RunEvent) -> None:
    kind = str(event.WhichOneof("kind"))
    run.ended_at, run.last_sequence = tree.now, event.sequence
    run.result = views.final_result(run, END_STATUSES[kind], getattr(event, kind), tree.now)
    run.slices.pop(polling.Waits, None)
    tree.live -= 1


APPLY: dict[str, Apply] = {
    "spawned": _spawned,
    "admitted": _clock_started,
    "started": _started,
    "recovered": _recovered,
    "paused": _paused_or_resumed,
    "resumed": _paused_or_resumed,
    "returned": _returned,
    "stopping": _stopping,
    "cleaned_up": _cleaned_up,
    **dict.fromkeys(ENDS, _ended),
}
