"""What a rehearsal takes from the record: each outcome but a model's, whether it went well or not.

A model words things anew and gives its calls new ids, so tools and questions are known by what they ask.
"""

import json
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from runtree.v1 import event_pb2 as ev
from runtree.v1.action_pb2 import Action, Ask
from runtree.v1.talk_pb2 import Question
from runtree.values import canonical
from runtree_service.domain.calls.calls import Calls
from runtree_service.domain.forks import messages, originals, outcomes, tally
from runtree_service.domain.forks.calls import twin_of
from runtree_service.domain.forks.originals import PastCall, PastRun
from runtree_service.domain.lifecycle import effects
from runtree_service.domain.questions import questions
from runtree_service.domain.talk import mailbox
from runtree_service.domain.talk.transcript import Transcript
from runtree_service.domain.tree import large
from runtree_service.domain.tree.run import Run
from runtree_service.domain.tree.tree import Tree

Named = dict[Hashable, list[PastCall]]


@dataclass(slots=True)
class ByContent:
    """The originals' questions and frameworks' tool calls and reads, and how many of each the run has had."""

    past: list[Named] | None = None
    had: Counter[Hashable] = field(default_factory=Counter)
    news_seen: int = 0


def requested(tree: Tree, run: Run, steps: list[ev.StepsRequested.Step]) -> None:
    for step in steps:
        if run.needs_host:
            _step(tree, run, step, twin_of(tree, run, step))


def _step(tree: Tree, run: Run, asked: ev.StepsRequested.Step, twin: PastCall | None) -> None:
    """Settles it from the record, lets it run, or ends the run."""
    if asked.about.tool:
        twin = _next_like(tree, run, _tool(asked.about))
    elif asked.about.reads:
        twin = _next_like(tree, run, asked.about.reads, or_last=True)
    elif twin and (asked.about.model_call or _is_in_doubt(run, asked, twin)):
        twin = None
    if twin and twin.answer and not _called_a_model(tree, run, twin):
        finished = ev.StepFinished()
        finished.CopyFrom(twin.run.with_values(twin.answer).step_finished)
        finished.tool_call_id = asked.about.tool_call_id
        tally.save(tree, run, twin.spent, call=asked.call)
        tree.record(run, call=asked.call, reused=True, step_finished=finished)
    elif effects.permit(tree, run, asked.call):
        tree.record(run, call=asked.call, attempt_due=ev.AttemptDue())


def answer(tree: Tree, run: Run, action: Action, call: dict[str, Any]) -> bool:
    """Answers a sleep, receive or ask without a wait, if it can. False leaves it to be made."""
    if action.HasField("ask"):
        found = _next_like(tree, run, _asked(action.ask))
        if found and found.answer:
            question, closed = map(found.run.with_values, (found.opened, found.answer))
            questions.reuse(tree, run, question.question_asked, closed.question_closed.answer, **call)
        return found is not None
    if (twin := twin_of(tree, run, action)) and _lost_a_race(twin):
        return False
    if action.HasField("sleep"):
        tree.record(run, **call, reused=True, woke=ev.Woke())
        return True
    if not action.HasField("receive") or mailbox.has_unread(run, action.receive.topic):
        return False
    has_timed_out = twin is not None and twin.seen is not None and not twin.seen.received.message_sequence
    if tree.live > 1 and not has_timed_out:  # Another run may yet send one.
        return False
    if action.receive.HasField("timeout"):
        tree.record(run, **call, reused=True, received=ev.Received())
    else:
        effects.diverge(tree, run, f"it would have waited for a message: {action.call_label[:200]}")
    return True


def give_messages(tree: Tree, run: Run, has_answered: bool = False) -> None:
    """A model gets each message from outside at the same turn as the original, or once it has answered."""
    turn = sum(event.HasField("model_responded") for event in run[Transcript].events)
    for past in originals.of(tree, run.terms)[:1]:
        left = list(_read_by_model(past))[len(run[mailbox.Mailbox].reused) :]
        due = max(turn, left[0][0]) if left and has_answered else turn
        for sequence in (sequence for at, sequence in left if at <= due):
            messages.copy(tree, run, past, sequence)


def had_room_for(tree: Tree, run: Run, children: int) -> bool:
    """For a batch that policy holds: whether the original was allowed to start as many."""
    began = (
        sum(any(event.HasField("started") for event in child.outline) for child in past.children.values())
        for past in originals.of(tree, run.terms)
    )
    return len(run.children) + children <= max(began, default=0)


def _read_by_model(past: PastRun) -> Iterator[tuple[int, int]]:
    """Each message from outside, with the number of replies before it."""
    turn = 0
    for event in past.outline:
        turn += event.HasField("model_responded")
        read = event.prompted.message_sequences
        yield from ((turn, sequence) for sequence in read if not messages.is_from_a_run(past.at(sequence)))


def _called_a_model(tree: Tree, run: Run, twin: PastCall) -> bool:
    """A retry that reused the step has no reservation for it, but its own original has."""
    same = (past.by_key.get(twin.key) for past in originals.of(tree, run.terms))
    return any(call.called_a_model for call in (twin, *filter(None, same)))


def _is_in_doubt(run: Run, asked: ev.StepsRequested.Step, twin: PastCall) -> bool:
    if not outcomes.is_vague(asked, twin):
        return False
    now, then = (
        (large.identity(spec, "prompt"), large.identity(spec.params_payload))
        for spec in (run.terms.spec, twin.run.spec)
    )
    return now != then or not outcomes.are_as_in(twin.run, run)


def _lost_a_race(call: PastCall) -> bool:
    """The code gave it up, as it does a time-out, and not because its run was stopped."""
    if call.seen or call.run.completed:
        return not call.seen
    before_stop = takewhile(lambda event: not event.HasField("stopping"), call.run.outline)
    return any(event.call == call.number and event.HasField("call_cancelled") for event in before_stop)


def _next_like(tree: Tree, run: Run, name: Hashable, or_last: bool = False) -> PastCall | None:
    """Each record is given once. With `or_last`, the last one is then given again."""
    known, news = run[ByContent], run[Calls].news
    if known.past is None:
        known.past = [_by_content(past) for past in originals.of(tree, run.terms)]
    known.had.update(_name(call.opened, event) for call, event in news[known.news_seen :] if event.reused)
    known.news_seen, had = len(news), known.had[name]
    alike = [each[name] for each in known.past if name in each]
    last = alike[0][-1] if alike and or_last else None
    return next((calls[had] for calls in alike if len(calls) > had), last)


def _by_content(past: PastRun) -> Named:
    found: Named = {}
    for call in past.calls.values():
        if call.answer:
            found.setdefault(_name(call.opened, call.answer), []).append(call)
    return found


def _name(opened: ev.RunEvent, answer: ev.RunEvent) -> Hashable:
    if answer.HasField("question_closed"):
        return _question(opened.question_asked)
    return _tool(answer.step_finished) if answer.step_finished.tool else answer.step_finished.reads or None


def _tool(about: ev.StepFinished) -> Hashable:
    arguments = large.identity(about, "tool_arguments")
    return about.tool, _sorted(str(arguments))


def _asked(ask: Ask) -> Hashable:
    if ask.tool:
        return "approval", ask.tool, _sorted(ask.tool_arguments)
    return "question", ask.text, canonical(ask.schema_payload)


def _question(question: Question) -> Hashable:
    arguments, schema = question.arguments_payload.json, question.schema_payload
    return _asked(
        Ask(text=question.text, schema_payload=schema, tool=question.tool, tool_arguments=arguments)
    )


def _sorted(text: str) -> str:
    try:
        return json.dumps(json.loads(text), sort_keys=True)
    except (ValueError, RecursionError):
        return text
