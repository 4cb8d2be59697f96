"""Reuses the calls of a code agent that is replayed in a fork. A call's twin is the one with its key."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from runtree.v1 import event_pb2 as ev
from runtree.v1.action_pb2 import Action
from runtree.v1.run_pb2 import Usage
from runtree.v1.talk_pb2 import VERDICT_APPROVED
from runtree.v1.worker_service_pb2 import RecordedCall
from runtree_service.domain.calls.calls import Calls
from runtree_service.domain.forks import messages, originals, outcomes, tally
from runtree_service.domain.forks.originals import PastCall
from runtree_service.domain.questions import questions
from runtree_service.domain.talk import mailbox
from runtree_service.domain.tree.run import Run
from runtree_service.domain.tree.tree import Tree, micros

# A sleep whose length is drawn at random is still the same one if it is now so many times as long.
SLEEP_JITTER = 2


@dataclass(slots=True)
class Reusable:
    """Worked out from the originals when it is first needed."""

    twins: dict[str, PastCall] | None = None
    usage_left: Counter[bytes] | None = None  # The original's reports from outside steps.
    news_seen: int = 0
    is_last_step_new: bool = False


def original_calls(tree: Tree, run: Run) -> list[RecordedCall]:
    """For the run's host, which makes those that can be reused in the order that the original did.

    A spawn stands where it was made, and not where it was answered, so that children keep their numbers.
    """
    if not run.is_forked:
        return []
    twins, pasts = _twins(tree, run), originals.of(tree, run.terms)

    def place(call: PastCall) -> tuple[int, int]:
        event = call.opened if call.opened.HasField("announced") else call.answer or call.opened
        return pasts.index(call.run), event.sequence

    records, taken, highest = [], set[int](), 0
    for key, call in sorted(twins.items(), key=lambda twin: place(twin[1])):
        if run.terms.rehearsal and not _is_rehearsed_by_key(call):
            continue
        number = highest + 1 if call.number in taken else call.number
        taken.add(number)
        highest = max(highest, number)
        record = RecordedCall(call=number, call_label=call.label, call_digest=call.digest, call_key=call.key)
        record.original_key, record.drawn = "" if call.key else key, call.opened.drawn.value
        stands = call.answer is not None if run.terms.rehearsal else call.stands
        record.answered = call.opened.HasField("announced") or (stands and not call.cancelled)
        record.approved_arguments.extend(
            name for past in pasts for name in past.approved_arguments.get(key, ())
        )
        records.append(record)
    return records


def twin_of(tree: Tree, run: Run, call: Action | ev.StepsRequested.Step) -> PastCall | None:
    return _twins(tree, run).get(call.original_key or call.call_key)


def requested(tree: Tree, run: Run, steps: list[ev.StepsRequested.Step]) -> None:
    """Settles the steps that can be reused. The others are then due."""
    for step in steps:
        twin = twin_of(tree, run, step)
        doubtful = twin and outcomes.is_vague(step, twin) and not outcomes.are_as_in(twin.run, run)
        if twin and twin.answer and twin.stands and not doubtful:
            tally.save(tree, run, twin.spent, call=step.call)
            finished = twin.run.with_values(twin.answer).step_finished
            tree.record(run, call=step.call, reused=True, step_finished=finished)
        else:
            key = twin.step_key if twin else _old_key_in_flight(tree, run, step.call)
            tree.record(run, call=step.call, attempt_due=ev.AttemptDue(key=key))


def answer(tree: Tree, run: Run, action: Action, call: dict[str, Any]) -> bool:
    """Answers a sleep, send, receive or ask as the original's was, if that went well."""
    twin = twin_of(tree, run, action)
    if twin is None or (seen := twin.seen) is None:
        return False
    match seen.WhichOneof("kind"):
        case "woke" if _slept_as_long(tree, run, action):
            tree.record(run, **call, reused=True, woke=ev.Woke())
        case "message_sent" if messages.needs_no_resend(tree, action.send.run_id):
            tree.record(run, **call, reused=True, message_sent=ev.MessageSent())
        case "received" if (sequence := seen.received.message_sequence) and not run.terms.key_prefix:
            # A fork from format 2 began with only the unread messages.
            received = ev.Received(message_sequence=messages.copy(tree, run, twin.run, sequence))
            tree.record(run, **call, reused=True, received=received)
        case "received" if sequence := seen.received.message_sequence:
            mailbox.receive(tree, run, action.receive, call, messages.is_from_a_run(twin.run.at(sequence)))
        case "received" if _went_on_after(twin):
            tree.record(run, **call, reused=True, received=ev.Received())
        case "question_closed" if not run.terms.rehearsal and _may_stand(run, twin, seen.question_closed):
            questions.reuse(tree, run, twin.opened.question_asked, seen.question_closed.answer, **call)
        case _:
            return False
    return True


def is_old_usage(tree: Tree, run: Run, usage: Usage) -> bool:
    """Code that reports usage after a step does so again when the step is reused."""
    known, news = run[Reusable], run[Calls].news
    if (left := known.usage_left) is None:
        left = known.usage_left = Counter()
        for past in originals.of(tree, run.terms):
            left |= Counter(_amount(originals.spent_in(event)) for event in past.outline if event.report)
    for _, event in news[known.news_seen :]:
        if event.HasField("step_finished"):
            known.is_last_step_new = not event.reused
    known.news_seen = len(news)
    is_old = not known.is_last_step_new and left[_amount(usage)] > 0
    left[_amount(usage)] -= is_old
    return is_old


def _amount(usage: Usage) -> bytes:
    return b"%d %d %d" % (usage.input_tokens, usage.output_tokens, usage.cost_micros)


def _twins(tree: Tree, run: Run) -> dict[str, PastCall]:
    """By key. Of the originals that made a call, the latest in which it succeeded, or else the latest."""
    if (twins := run[Reusable].twins) is None:
        twins = run[Reusable].twins = {}
        superseded = set[str]()
        for past in originals.of(tree, run.terms):
            for key, call in past.by_key.items():
                is_better = key not in twins or (call.stands and not twins[key].stands)
                if is_better and key not in superseded:
                    twins[key] = call
            superseded |= past.superseded
    return twins


def _is_rehearsed_by_key(call: PastCall) -> bool:
    finished = (call.answer or call.opened).step_finished
    is_known_by_content = finished.tool or finished.reads or call.opened.question_asked.tool
    return not (call.called_a_model or finished.model_call or is_known_by_content)


def _slept_as_long(tree: Tree, run: Run, action: Action) -> bool:
    """Sleeps are known only by their order, so a short one must not pass for a long one."""
    twins = (
        past.by_key.get(action.original_key or action.call_key) for past in originals.of(tree, run.terms)
    )
    sleeps = [twin.opened for twin in twins if twin and twin.seen and twin.opened.HasField("sleeping")]
    lengths = [micros(event.sleeping.deadline) - micros(event.time) for event in sleeps]
    return not lengths or action.sleep.ToMicroseconds() <= max(lengths) * SLEEP_JITTER


def _may_stand(run: Run, asked: PastCall, closed: ev.QuestionClosed) -> bool:
    """A yes covers what had happened when it was asked for."""
    is_unchanged = outcomes.are_as_in(asked.run, run) and outcomes.are_all_there(run, asked)
    return is_unchanged and closed.answer.verdict == VERDICT_APPROVED


def _old_key_in_flight(tree: Tree, run: Run, number: int) -> str:
    """Formats 1 and 2 had no record of a lone step that was cut off, so it is known by its number."""
    pasts = originals.of(tree, run.terms)
    is_unrecorded = pasts and all(number not in past.calls for past in pasts)
    return pasts[-1].old_key(number) if is_unrecorded and outcomes.are_as_in(pasts[-1], run) else ""


def _went_on_after(receive: PastCall) -> bool:
    """Otherwise that timeout may be why the run failed."""
    return receive.run.completed or receive.number < next(reversed(receive.run.calls))
