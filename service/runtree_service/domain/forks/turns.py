"""Reuses the model calls of a replayed model agent: the same turn, on the same inputs."""

import bisect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from runtree.runs import add_usage
from runtree.v1 import event_pb2 as ev
from runtree.v1.run_pb2 import Usage
from runtree_service.domain.calls import text
from runtree_service.domain.forks import messages, originals, tally
from runtree_service.domain.forks.originals import PastRun
from runtree_service.domain.talk.transcript import Transcript
from runtree_service.domain.tree.run import Run
from runtree_service.domain.tree.tree import Tree


@dataclass(slots=True)
class Turn:
    """What a model was told since its last response, and its next response if it gave one."""

    results: dict[str, ev.RunEvent] = field(default_factory=dict)
    prompts: list[ev.RunEvent] = field(default_factory=list)  # Those that are no messages.
    given: list[ev.RunEvent] = field(default_factory=list)  # Messages and summaries.
    response: ev.RunEvent | None = None
    spent: Usage = field(default_factory=Usage)


class Turns:
    """A run's turns, read from its events as they come."""

    def __init__(self, events: Iterable[ev.RunEvent] = ()) -> None:
        self.all = [Turn()]
        self.said: list[int] = []  # The sequences of its responses and prompts.
        self.last_prompted = self.failed_at = self.events_seen = 0
        self._paying: Turn | None = None
        self._has_run_out = False
        self.read(events)

    def read(self, events: Iterable[ev.RunEvent]) -> None:
        for event in events:
            self.events_seen += 1
            turn = self.all[-1]
            match event.WhichOneof("kind"):
                case "tool_finished":
                    turn.results[event.tool_finished.id] = event
                case "prompted":
                    self.said.append(event.sequence)
                    # A closing turn does not make up for the reply that a budget cut before it.
                    self._has_run_out |= bool(event.prompted.stop_reason)
                    self.last_prompted = self.last_prompted if self._has_run_out else event.sequence
                    (turn.given if event.prompted.message_sequences else turn.prompts).append(event)
                case "summarized":
                    turn.given.append(event)
                    self._paying = turn
                case "model_responded":
                    self.said.append(event.sequence)
                    turn.response, self._paying = event, turn
                    self.all.append(Turn())
                case "usage_reported" | "usage_saved" if self._paying:  # It comes right after what it is for.
                    add_usage(self._paying.spent, originals.spent_in(event))
                    self._paying = None
                case "failed":
                    self.failed_at = event.sequence


class PastTurns(dict[PastRun, Turns]):
    """Those of each original of a run, from its outline."""

    def __missing__(self, past: PastRun) -> Turns:
        turns = self[past] = Turns(past.outline)
        return turns


def follow(tree: Tree, run: Run) -> bool:
    """Records the original's next response, if the model would be asked just what it was asked then."""
    own = _own(run).all
    past, theirs = _same_turn(tree, run, own) or (None, None)
    if not (past and theirs and theirs.response and _may_stand(run, past, theirs.response)):
        messages.copy_the_rest(tree, run)
        return False
    if own[-1].given or _inputs(own[-1], lambda event: event) != _inputs(theirs, past.with_values):
        return False
    for event in theirs.given:
        _give_again(tree, run, past, past.with_values(event))
    if run[text.Text].pieces:
        tree.record(run, output_reset=ev.OutputReset())
    response = past.with_values(theirs.response).model_responded
    tree.record_text(run, response.text)
    tree.record(run, reused=True, model_responded=response)
    tally.save(tree, run, theirs.spent)
    return True


def as_before(tree: Tree, run: Run, told: ev.ToolFinished | ev.Prompted) -> bool:
    """For news of children. If it is all of reused ones, it gets the original's words, ids and all."""
    own = _own(run).all
    past, theirs = _same_turn(tree, run, own) or (None, Turn())
    if isinstance(told, ev.ToolFinished):
        event = theirs.results.get(told.id)
        event = None if event is None or event.tool_finished.is_error or told.is_error else event
    else:
        event = next(
            (e for e in theirs.prompts[len(own[-1].prompts) :][:1] if e.prompted.shown_run_ids), None
        )
    if past is None or event is None:
        return False
    event = past.with_values(event)
    old = event.tool_finished if isinstance(told, ev.ToolFinished) else event.prompted
    shown = [originals.counterpart(run, run_id) for run_id in old.shown_run_ids]
    if not all(
        run_id in tree.runs and tally.is_reused(tree.runs[run_id]) for run_id in {*shown, *told.shown_run_ids}
    ):
        return False
    told.ParseFromString(old.SerializeToString())
    told.shown_run_ids[:] = shown
    return True


def _same_turn(tree: Tree, run: Run, own: list[Turn]) -> tuple[PastRun, Turn] | None:
    """The original's turn that the run has come to, if all its responses so far are that original's."""
    if len(own) > 1 and not (own[-2].response and own[-2].response.reused):
        return None
    found = []
    for past in originals.of(tree, run.terms):
        theirs = run[PastTurns][past].all
        if len(theirs) >= len(own) and (
            len(own) == 1 or _has_same_response(own[-2], past, theirs[len(own) - 2])
        ):
            found.append((past, theirs[len(own) - 1]))
    return max(found, key=lambda each: each[1].response is not None, default=None)


def _own(run: Run) -> Turns:
    run[Turns].read(run[Transcript].events[run[Turns].events_seen :])
    return run[Turns]


def _has_same_response(own: Turn, past: PastRun, theirs: Turn) -> bool:
    assert own.response and theirs.response
    return own.response.model_responded.message == past.with_values(theirs.response).model_responded.message


def _inputs(turn: Turn, with_values: Callable[[ev.RunEvent], ev.RunEvent]) -> object:
    results = (with_values(event).tool_finished for event in turn.results.values())
    prompts = [with_values(event).prompted.text for event in turn.prompts]
    return {result.id: (result.content, result.is_error) for result in results}, prompts


def _may_stand(run: Run, past: PastRun, event: ev.RunEvent) -> bool:
    """A reply that was cut, or an answer that the run failed on, is a call that failed."""
    turns, response = run[PastTurns][past], past.with_values(event).model_responded
    is_refused_answer = not response.tool_calls and turns.failed_at > event.sequence
    return turns.last_prompted > event.sequence or not (response.cut_by or is_refused_answer)


def _give_again(tree: Tree, run: Run, past: PastRun, event: ev.RunEvent) -> None:
    copy = ev.RunEvent()
    copy.CopyFrom(event)
    if event.HasField("prompted"):
        copy.prompted.message_sequences[:] = [
            messages.copy(tree, run, past, n) for n in event.prompted.message_sequences
        ]
        tree.record(run, reused=True, prompted=copy.prompted)
        return
    if through := event.summarized.through_sequence:  # It is a response's or a prompt's: find it here.
        count = bisect.bisect_right(run[PastTurns][past].said, through)
        copy.summarized.through_sequence = _own(run).said[count - 1]
    tree.record(run, reused=True, summarized=copy.summarized)
