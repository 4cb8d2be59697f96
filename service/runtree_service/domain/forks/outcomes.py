"""Whether a run in a fork has seen just what its original saw."""

from collections import deque
from dataclasses import dataclass, field

from runtree.runs import ENDED, ENDS, PATCH
from runtree.v1 import event_pb2 as ev
from runtree.v1.run_pb2 import RunResult
from runtree.v1.talk_pb2 import Message
from runtree_service.domain.calls.calls import Call, Calls
from runtree_service.domain.forks.originals import PastCall, PastRun
from runtree_service.domain.talk.mailbox import Mailbox
from runtree_service.domain.tree import large
from runtree_service.domain.tree.run import Run


@dataclass(slots=True)
class Compared:
    """For each original, how much of the run's news was the same. None once some was not."""

    same: dict[PastRun, int | None] = field(default_factory=dict)


@dataclass(slots=True)
class Had:
    """The keys of the run's outcomes, and for each original those that may be missing, by sequence."""

    keys: set[str] = field(default_factory=set)
    news_seen: int = 0
    missing: dict[PastRun, deque[tuple[int, str]]] = field(default_factory=dict)


def is_vague(step: ev.StepsRequested.Step, twin: PastCall) -> bool:
    """Then an equal key does not show that the step would get what it got before."""
    return step.opaque or not twin.digest or bool(twin.key and twin.digest != step.call_digest)


def are_as_in(past: PastRun, run: Run) -> bool:
    """Whether each outcome that the run has had is one that this original had."""
    news, checked = run[Calls].news, run[Compared].same.get(past, 0)
    is_same = checked is not None and all(
        _is_as_in(past, run, call) for call, event in news[checked:] if event is call.answer
    )
    run[Compared].same[past] = len(news) if is_same else None
    return is_same


def are_all_there(run: Run, before: PastCall) -> bool:
    """Whether the run has had each outcome that the original had when it made this call."""
    had, news, past = run[Had], run[Calls].news, before.run
    had.keys.update(call.original_key or call.key for call, _ in news[had.news_seen :] if call.answer)
    had.news_seen = len(news)
    if past not in had.missing:
        calls = ((key, call) for key, call in past.by_key.items() if not call.label.startswith(PATCH))
        had.missing[past] = deque(sorted((call.seen.sequence, key) for key, call in calls if call.seen))
    missing = had.missing[past]
    while missing and missing[0][1] in had.keys:
        missing.popleft()
    return not missing or missing[0][0] >= before.opened.sequence


def _is_as_in(past: PastRun, run: Run, call: Call) -> bool:
    assert call.answer
    twin = past.by_key.get(call.original_key or call.key)
    if call.cancelled or call.answer.HasField("announced") or (twin is None and call.label.startswith(PATCH)):
        return True
    if twin is None or twin.answer is None:
        return False
    now, then = call.answer, past.with_values(twin.answer)
    if now.WhichOneof("kind") != then.WhichOneof("kind"):
        return False
    match now.WhichOneof("kind"):
        case "received" if now.received.message_sequence and then.received.message_sequence:
            message = run[Mailbox].messages[now.received.message_sequence].message
            return _said(message) == _said(past.at(then.received.message_sequence).message_arrived.message)
        case "polled" | "collected":
            return [i and _end(run.child(i).result) for i in _ended_children(call.opened, now)] == [
                i and _end(_end_of(past.children[i])) for i in _ended_children(twin.opened, then)
            ]
        case _:
            return _gist(now) == _gist(then)


def _gist(event: ev.RunEvent) -> object:
    step, answer = event.step_finished, event.question_closed.answer
    return (
        (large.identity(step, "value"), step.error.reason, step.error.message),
        (answer.verdict, large.identity(answer.value_payload)),
        (event.refused.reason, bool(event.received.message_sequence)),
    )


def _said(message: Message) -> object:
    return large.identity(message, "text"), large.identity(message.data_payload)


def _ended_children(opened: ev.RunEvent, answer: ev.RunEvent) -> list[str]:
    """By position. One that was refused, or had not ended, is empty."""
    if answer.HasField("collected"):
        return [child.child_run_id for child in opened.announced.children]
    return [child.child_run_id * (child.status in ENDED) for child in answer.polled.children]


def _end_of(past: PastRun) -> RunResult:
    result = RunResult()
    for event in past.events():
        if (kind := str(event.WhichOneof("kind"))) in ENDS:
            end: ev.RunEnd = getattr(event, kind)
            result.status, result.error.message = event.status, end.error.message
            large.copy_text(end, result, "final_text")
            result.structured_payload.CopyFrom(end.structured_payload)
        for state in (event.admitted.state_payload, event.state_changed_payload):
            if state.ListFields():
                result.state_payload.CopyFrom(state)
    return result


def _end(result: RunResult | None) -> object:
    assert result
    values = large.identity(result.structured_payload), large.identity(result.state_payload)
    return result.status, large.identity(result, "final_text"), result.error.message, values
