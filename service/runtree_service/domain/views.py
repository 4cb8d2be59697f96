"""A run's state as the API's messages."""

import json
from collections.abc import Iterable

from runtree.errors import from_proto
from runtree.runs import ENDED, title_of
from runtree.v1.action_pb2 import Outcome
from runtree.v1.event_pb2 import RunEnd
from runtree.v1.run_pb2 import ChildStatus, RunResult, RunStatus
from runtree.v1.run_pb2 import Run as Summary
from runtree.v1.run_service_pb2 import GetRunResponse, PollChildrenResponse, SpawnChildrenResponse
from runtree.v1.worker_service_pb2 import RecordedCall, RunUpdate
from runtree.values import from_payload
from runtree_service.domain.budgets.usage import Spent, budget_of
from runtree_service.domain.calls import memory, retries, text
from runtree_service.domain.calls.calls import Call, Calls
from runtree_service.domain.calls.state import State
from runtree_service.domain.calls.tool_counts import ToolCounts
from runtree_service.domain.children.polling import WAITING_MODES
from runtree_service.domain.children.terms import cleanup_seconds
from runtree_service.domain.children.turns import Turn, queue_reason
from runtree_service.domain.forks import originals, tally
from runtree_service.domain.forks.tally import Tally
from runtree_service.domain.questions.questions import Questions
from runtree_service.domain.talk import mailbox
from runtree_service.domain.talk.transcript import Transcript
from runtree_service.domain.tree import labels
from runtree_service.domain.tree.run import Run
from runtree_service.domain.tree.tree import Tree

NOTHING_SPENT = Spent()


def result(run: Run, now: int) -> RunResult:
    """With the total as of now: detached descendants may have spent more since the run ended."""
    if run.result is None:
        so_far = text.so_far(run) if run.returned is None else run.returned
        return _result(run, run.status, so_far, now)
    current = RunResult()
    current.CopyFrom(run.result)
    current.total_usage.CopyFrom(run[Spent].total)
    if Tally in run.slices:
        current.reused.CopyFrom(run[Tally].total)
    return current


def final_result(run: Run, status: RunStatus.ValueType, end: RunEnd, now: int) -> RunResult:
    final = _result(run, status, end, now)
    final.stop_reason, final.cleanup_skipped = end.stop_reason, end.cleanup_skipped
    return final


def _result(run: Run, status: RunStatus.ValueType, end: RunEnd, now: int) -> RunResult:
    slices = run.slices
    view = RunResult(run_id=run.id, agent=run.terms.spec.agent, status=status, final_text=end.final_text)
    # Most runs have few of the rest, and even an empty field takes time to set.
    if run.clock_started_at is not None:
        view.wall_ms = max(now - run.clock_started_at, 0) // 1000
    if end.HasField("final_text_blob"):
        view.final_text_blob.CopyFrom(end.final_text_blob)
    if end.HasField("structured_payload"):
        view.structured_payload.CopyFrom(end.structured_payload)
    if end.HasField("error"):
        view.error.CopyFrom(end.error)
    if end.truncated:
        view.truncated = True
    spent = slices.get(Spent, NOTHING_SPENT)
    view.usage.CopyFrom(spent.own)
    view.total_usage.CopyFrom(spent.total)
    if State in slices and (state := run[State].value) is not None:
        view.state_payload.CopyFrom(state)
    if Transcript in slices:
        view.tool_calls = run[Transcript].tool_calls
    if ToolCounts in slices:
        view.tools_called.update(run[ToolCounts])
    if Tally in slices:
        view.reused.CopyFrom(run[Tally].total)
    if mailbox.Mailbox in slices:
        view.unread_messages = len(mailbox.unread(run))
    return view


def summary(run: Run) -> Summary:
    terms = run.terms
    view = Summary(
        run_id=run.id,
        parent_run_id=run.parent.id if run.parent else "",
        agent=terms.spec.agent,
        title=title_of(terms.spec),
        status=run.status,
        stop_reason=run.result.stop_reason if run.result else "",
        error_reason=run.result.error.reason if run.result else "",
        mode=terms.mode,
        labels=labels.of(run),
        user=terms.user,
        schedule=terms.schedule,
        usage=run[Spent].own,
        total_usage=run[Spent].total,
        budget=budget_of(run) if terms.spec.HasField("budget") else None,
        open_questions=run[Questions].open_below if Questions in run.slices else 0,
        awaiting_input=run.awaiting_input,
        awaiting_batch=run.awaits_batch and not run.ended,
        conversation=terms.spec.conversation,
        forked_from=terms.fork.run_id,
        forked_at_sequence=terms.fork.at_sequence,
        rehearsal=terms.rehearsal,
        reused=tally.is_reused(run),
        park_reason=run.parked.error.message if run.parked else "",
        queue_reason=queue_reason(run),
    )
    times = (
        (view.spawn_time, run.spawned_at),
        (view.start_time, run.started_at),
        (view.end_time, run.ended_at),
    )
    for stamp, time in times:
        if time is not None:
            stamp.FromMicroseconds(time)
    return view


def last_below(top: Run) -> int:
    """The sequence of the last end in a subtree. A descendant's is followed by its parent's news of it."""
    return max(run.last_sequence + (run is not top) for run in top.subtree())


def unended(tree: Tree, top: Run) -> int:
    """How many runs of a subtree are."""
    return sum(not run.ended for run in top.subtree()) if top.parent else tree.live


def in_full(tree: Tree, run: Run, with_descendants: bool) -> GetRunResponse:
    below = [summary(each) for each in run.subtree() if each is not run] if with_descendants else ()
    return GetRunResponse(
        run=summary(run),
        spec=run.terms.spec,
        result=result(run, tree.now),
        sequence=tree.version,
        descendants=below,
    )


def assignment(run: Run) -> RunUpdate:
    """What a host needs to start the run's code."""
    terms = run.terms
    update = RunUpdate(key_prefix=terms.key_prefix, cleanup_seconds=cleanup_seconds(run))
    update.tenant, update.user = terms.tenant, terms.user
    update.assigned.CopyFrom(terms.spec)
    if run.parked or run.cleaning:
        update.parked, update.stopping = run.parked is not None, run.cleaning
    if Turn in run.slices and (state := run[Turn].state) is not None:
        update.state_payload.CopyFrom(state)
    if memory.is_turn(run):
        update.remembers = True
        update.memory.extend(run[memory.Memory].inherited)
    if run.is_forked:
        update.original_tree_ids.extend(originals.tree_ids(run))
        update.rehearsal = terms.rehearsal
    return update


def recorded_calls(run: Run) -> list[RecordedCall]:
    """What replay checks the run's code against."""
    calls = run[Calls]
    return [
        RecordedCall(
            call=number,
            call_label=call.label,
            call_digest=call.digest,
            answered=call.answer is not None and call.cancelled is None,
            unsettled=number in calls.unsettled,
            cancelled=call.cancelled,
            failures=retries.failures(run, number),
            backing_off=retries.is_backing_off(run, number),
            key=call.step_key,
            call_key=call.key,
            drawn=call.opened.drawn.value,
            approved_arguments=call.approved_arguments,
            in_cleanup=call.in_cleanup,
        )
        for number, call in calls.numbered.items()
    ]


def outcome(run: Run, call: Call) -> Outcome:
    """The answer to a call that has one. It never changes, so a replay gets the same."""
    answer = call.answer
    assert answer
    match answer.WhichOneof("kind"):
        case "step_finished":
            finished = Outcome(call=call.number, step=answer.step_finished)
            if finished.step.tool:  # The code has these.
                finished.step.ClearField("tool_arguments")
                finished.step.ClearField("tool_arguments_blob")
            return finished
        case "polled":
            return Outcome(call=call.number, poll=poll_response(run, answer.polled.children))
        case "announced" | "collected":
            return Outcome(call=call.number, spawn=spawn_response(run, call))
        case "received" if sequence := answer.received.message_sequence:
            return Outcome(call=call.number, message=run[mailbox.Mailbox].messages[sequence].message)
        case "question_closed":
            return Outcome(call=call.number, answer=answer.question_closed.answer)
        case "refused":
            return Outcome(call=call.number, error=answer.refused)
        case _:
            return Outcome(call=call.number)


def spawn_response(run: Run, call: Call) -> SpawnChildrenResponse:
    batch = call.opened.announced
    response = SpawnChildrenResponse(estimate=batch.estimate)
    for entry in batch.children:
        if not entry.child_run_id:
            response.children.add(error=entry.error)
            continue
        final = run.child(entry.child_run_id).result if batch.mode in WAITING_MODES else None
        response.children.add(child_run_id=entry.child_run_id, deduplicated=entry.deduplicated, result=final)
    return response


def poll_response(run: Run, children: Iterable[ChildStatus]) -> PollChildrenResponse:
    response = PollChildrenResponse()
    for status in children:
        if status.status in ENDED:
            final = run.child(status.child_run_id).result
            assert final
            response.results.append(final)
        else:
            response.pending.append(status)
    return response


def reply(final: RunResult) -> str:
    """A result as one text, for a model to read."""
    whole = final.final_text
    structured = from_payload(final.structured_payload)
    if final.HasField("structured_payload") and not _is_json_of(whole, structured):
        whole = f"{whole}\n{json.dumps(structured, ensure_ascii=False)}".lstrip("\n")
    if final.HasField("error"):
        whole = f"Error: {from_proto(final.error)}\n{whole}".rstrip("\n")
    return whole


def _is_json_of(whole: str, value: object) -> bool:
    try:
        return bool(json.loads(whole) == value)
    except (ValueError, RecursionError):
        return False
