"""Sends a run's calls, and hands the code their outcomes one at a time, in log order.

While history is left, new calls are held back. Once it is used up they are numbered and sent.
"""

import asyncio
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from runtree.errors.secrets import KnownSecrets, MaskedStream
from runtree.replay import calls, mismatches
from runtree.replay.arguments import Digester
from runtree.replay.calls import Call, Host
from runtree.replay.history import History, Originals, Swapped
from runtree.replay.keys import Keys
from runtree.replay.open_passages import innermost, passages
from runtree.replay.quiet import Quiet
from runtree.runs import tree_of
from runtree.tasks.branches import site_of_call
from runtree.tasks.scope import Scope
from runtree.tasks.unwinding import is_cleaning_up
from runtree.v1.action_pb2 import Action, Outcome
from runtree.v1.event_pb2 import Mismatch
from runtree.v1.label_pb2 import Labelled
from runtree.v1.worker_service_pb2 import RecordedCall, RunUpdate

# How long a fork gives a branch that may yet make a call which can be reused, as after a wait for a thread.
LATE_SECONDS = 1.0
# The number of the outcome that tells the code to stop.
STOP = 0


class Exchange(ABC):
    """The journal's lowest layer, which is all that code needs while it matches its history."""

    # With over 30 attributes, Python would give each a whole dict.
    __slots__ = """
        __weakref__ _arrived _asks_again _began_at _doomed _drawn_anew _drifted _ending _held _host _in_turn
        _issued _last_state _late _loop _main _not_due _open _originals _owed _parked _quiet _replaying
        _returning _stop_passed_on _stuck _waits_for_late _when_quiet assignment digester history keys scope
        _lacks_secret _secret_turn _streams secrets _kept _last_labels
    """.split()  # noqa: SIM905

    def __init__(
        self,
        assignment: RunUpdate,
        recorded: Sequence[RecordedCall],
        originals: Sequence[RecordedCall],
        host: Host,
        scope: Scope,
    ) -> None:
        self.assignment = assignment
        self.history = History(recorded)
        self.keys = Keys()
        tree_ids, is_stopping = [tree_of(scope.run_id), *assignment.original_tree_ids], assignment.stopping
        self.digester = Digester(tree_ids, scope.home)
        self.scope = scope
        self._originals = Originals(originals) if len(tree_ids) > 1 else None
        self._host = host
        self._loop = scope.loop
        self._began_at = self._loop.time()
        self._quiet = Quiet(scope)
        self._main: asyncio.Task[object] | None = None
        self._replaying = bool(recorded) or is_stopping
        self._parked = assignment.parked
        self._issued = 0
        self._held: list[Call | Action] = []  # Calls that are yet to be made, and other actions behind them.
        self._open: dict[int, Call] = {}
        self._doomed: dict[int, RecordedCall] = {}  # Open calls that the code cancelled the last time.
        self._not_due: set[int] = set()
        self._in_turn: set[int] = set()  # In a fork, calls that the held ones must not overtake.
        self._owed = {STOP} if is_stopping else set()
        self._arrived: OrderedDict[int, Outcome] = OrderedDict()
        self._stuck: asyncio.TimerHandle | None = None
        self._late: asyncio.TimerHandle | None = None
        self._waits_for_late = True
        self._drifted = False  # Replay was stuck once, and needs no second wait to know it again.
        self._asks_again = False
        self._drawn_anew: set[str] = set()  # The labels of draws that replay had no record of.
        self._last_state: Action | None = None
        self._last_labels: Action | None = None
        self._returning = self._ending = self._stop_passed_on = False
        self._when_quiet: asyncio.Future[None] | None = None
        self.secrets = KnownSecrets()
        self._kept: dict[type, Any] = {}
        self._lacks_secret = False  # Outside steps.
        self._secret_turn: asyncio.Lock | None = None
        self._streams: dict[int, tuple[MaskedStream, Action]] = {}  # By step or 0, with the latest piece.
        for record in recorded:
            self._asks_again |= record.cancelled.superseded
            if record.backing_off:
                self._not_due.add(record.call)
            if record.answered:
                self._owed.add(record.call)

    @property
    def has_history_left(self) -> bool:
        return bool(self._owed or self.history.unmatched)

    def report(self, action: Action) -> None:
        """Code that turns out not to match must leave no trace, so replay holds its reports back."""
        if action.HasField("state_payload"):
            self._last_state = Action(state_payload=action.state_payload)
        elif action.HasField("label"):
            self._last_labels = Action(label=Labelled(labels=action.label.labels))
        if self._replaying:
            self._held.append(action)
            if (passage := innermost()) and not (action.call or action.during or action.report):
                passage.held.append(action)
        else:
            self._send(action)

    def receive(self, *outcomes: Outcome) -> None:
        for outcome in outcomes:
            self._arrived.pop(outcome.call, None)  # An answer takes its own place, not that of its `due`.
            self._arrived[outcome.call] = outcome
        if outcomes and self._main and not self._quiet.is_pending:
            self._on_quiet()

    def _send(self, action: Action) -> None:
        if not self.scope.closed:  # A thread may still report after its run has ended.
            self._host.send(action)

    def _stop(self, last: Action) -> None:
        if not self.scope.closed:
            self.scope.close()
            self._host.send(last)
            self._main = None  # Its context holds the journal, so they would wait for the garbage collector.

    def _park(self, mismatch: Mismatch) -> None:
        self._stop(Action(mismatch=mismatch))

    def _stir(self) -> None:
        self._quiet.stir(self._on_quiet)

    def _steps(self) -> list[Call]:
        return [call for call in (*self._open.values(), *self._unplaced()) if call.attempt]

    def _pass_on_stop(self) -> bool:
        """Cancels the code, once it has no step of a `finally` block at work. Returns whether it has just."""
        steps = self._steps()
        for step in steps:
            if not step.cleans_up and step.branch and is_cleaning_up(step.branch):
                step.cleans_up = True
                self._host.reconsider()
        if self._stop_passed_on:  # It has not reached these, which would wait in vain.
            return self.scope.cancel_branches({step.branch for step in steps if not step.cleans_up})
        self._stop_passed_on = not any(step.cleans_up for step in steps)
        return self._stop_passed_on and not self._ending and self._main is not None and self._main.cancel()

    def _unplaced(self) -> list[Call]:
        return [call for call in self._held if isinstance(call, Call) and not call.number]

    def _look_up(self, call: Call) -> RecordedCall | None:
        self._issued += 1
        call.position, call.issued_at = self._issued, self._loop.time()
        if not call.key:
            self.keys.give(call)
        for passage in passages.get():
            passage.made.append(call)
        try:
            if self._originals:
                self._find_twin(call, self._originals)
            record = self.history.match(call) if self._replaying else None
        except Swapped:
            call.site = site_of_call(self.scope.home)
            self._park(mismatches.swapped(call))
            return None
        if self._replaying and record is None:
            call.site = site_of_call(self.scope.home)
        if record:
            self._drop_old_reports()
        return record

    def _drop_old_reports(self) -> None:
        """A passage's reports have no numbers. Those that come before a recorded call are in the log too."""
        for passage in passages.get():
            if old := set(map(id, passage.held)):
                self._held, passage.held = [each for each in self._held if id(each) not in old], []

    def _find_twin(self, call: Call, originals: Originals) -> None:
        call.twin = originals.match(call)
        for _, twin in () if call.twin or call.old else mismatches.same_after_all(originals, [call]):
            call.twin, call.key, call.kept_digest = twin, twin.call_key, twin.call_digest

    def _issue(self, call: Call) -> None:
        record = self._look_up(call)
        if self.scope.closed:
            raise asyncio.CancelledError
        if record is None or record.unsettled:
            self._held.append(call)
        if record:
            self._place(call, record)
        # Steps of several branches wait for each other, to go on record together, and a fork's calls, to go
        # in turn. A receive waits too, for the cancel of an earlier one, which may give a message back.
        waits = self.scope.has_branches and (call.attempt or call.receives or self._originals)
        if not (self._replaying or waits):
            self._release()
        if self._replaying or self.scope.has_branches or self.scope.stopping:
            self._stir()

    def _place(self, call: Call, record: RecordedCall) -> None:
        call.number, call.record, call.is_on_record = record.call, record, True
        call.failures, call.step_key = record.failures, record.key
        self._open[call.number] = call
        if record.HasField("cancelled"):
            self._doomed[call.number] = record

    def _open_anew(self, call: Call) -> None:
        call.number = self.history.new_number(call)
        self._open[call.number] = call

    def _release(self) -> None:
        """Makes the calls that were held back, in the order issued."""
        held, self._held, self._replaying = self._held, [], False
        self._unpark()
        if self._originals and self.scope.has_branches and not self._returning:
            held = self._take_turn(held, self._originals)
        wave = []
        for call in held:
            if isinstance(call, Action):
                # A passage may have set its state before replay had restored that of another.
                is_stale = call.HasField("state_payload") and not call.report
                self._send(self._last_state if is_stale and self._last_state else call)
            elif call.attempt and self._returning:
                self._held.append(call)
            elif call.record is None:
                wave += self._make(call)
            elif call.number not in self._not_due:
                call.wake_with(None)
        if wave:
            self._send(calls.request(wave))

    def _take_turn(self, held: list[Call | Action], originals: Originals) -> list[Call | Action]:
        """Calls that cannot be reused come last: the original may have cancelled them by then, and a new
        outcome would keep opaque steps from being reused."""
        new = [call for call in held if isinstance(call, Call) and not call.record]
        first = [] if self._in_turn else originals.whose_turn(new)
        if self._late:
            self._late.cancel()
        if not (first or self._in_turn):
            if not (new and self._waits_for_late and not self.scope.stopping and originals.has_more_to_reuse):
                return held
            self._late = self._loop.call_later(LATE_SECONDS, self._stop_waiting_for_late)
        for call in first:
            self._open_anew(call)
            self._in_turn.add(call.number)
        self._held += [call for call in new if not call.number]
        return [*(each for each in held if isinstance(each, Action) or each.record), *first]

    def _stop_waiting_for_late(self) -> None:
        self._waits_for_late = False
        self._stir()

    def _make(self, call: Call) -> list[Call]:
        """Gives the call back if it is a step that has to be put on record first."""
        if not call.number:
            self._open_anew(call)
        if call.action is not None:
            self._send(call.name(call.action))
            return []
        if self._originals:
            self._not_due.add(call.number)
        else:
            call.wake_with(None)
        return [call] * bool(self._originals or call.reads_its_key or self.scope.has_branches)

    def _unpark(self) -> None:
        if self._parked:
            self._parked = False
            self._send(Action(matched=True))

    def _cancelled(self, call: Call) -> None:
        self._open.pop(call.number, None)
        self._doomed.pop(call.number, None)
        self._in_turn.discard(call.number)
        if call in self._held:
            self._held.remove(call)
        if not (call.record and call.record.HasField("cancelled")):
            self._record_cancel(call)
        self._stir()

    def _record_cancel(self, call: Call) -> None:
        call.number = call.number or self.history.new_number(call)
        action = call.name(Action())
        # Unless an outcome has led to this, a timer has, which may have been set long before the call.
        since = call.issued_at if self._quiet.is_pending else self._began_at
        action.cancel.after.FromMilliseconds(round((self._loop.time() - since) * 1000))
        self.report(action)

    def _on_quiet(self) -> None:
        """The code has done all that it can without another outcome."""
        if self._stuck:
            self._stuck.cancel()
            self._stuck = None
        if self.scope.closed or (not self._returning and self._deliver_next()):
            return
        if self.scope.stopping and self._pass_on_stop():
            self._stir()
            return
        if self._when_quiet and not self._when_quiet.done():
            self._when_quiet.set_result(None)
        if self._returning or not (self._held or self._replaying or self._doomed or self._parked):
            return
        if not self.has_history_left:
            self._release()
        is_held = any(isinstance(held, Call) for held in self._held)
        blocked = self._open or is_held if self._arrived else is_held and not self._owed
        if (self._doomed or (self._replaying and blocked)) and not self._lacks_secret:
            self._when_stuck()

    def _deliver_next(self) -> bool:
        while self._arrived:
            number, unmatched = next(iter(self._arrived)), self.history.unmatched
            # The code is stopped where it was stopped before, and not on its way there.
            if number in unmatched or (number == STOP and not all(r.in_cleanup for r in unmatched.values())):
                return False
            if self._deliver(number):
                return True
        return False

    def _deliver(self, number: int) -> bool:
        """Whether it has set any code going."""
        outcome, call = self._arrived.pop(number), self._open.get(number)
        self._in_turn.discard(number)
        if outcome.HasField("due"):
            was_waiting = number in self._not_due
            self._not_due.discard(number)
            if call and was_waiting:
                call.step_key = outcome.due.key or call.step_key
                if not self._replaying:  # Else it starts with the others that are held.
                    call.wake_with(None)
            return False
        self._owed.discard(number)
        if outcome.stop:
            self.scope.stopping = True
            self._pass_on_stop()
        elif call and call.wake_with(outcome):
            del self._open[number]
        else:  # The code has cancelled it.
            return False
        self._stir()
        return True

    @abstractmethod
    def _when_stuck(self) -> None:
        """The code waits, and no outcome can be given to it in the order of the log."""
