"""What replay does when the code cannot go on as its history did: find a safe way on, or park the run."""

from runtree.replay import mismatches
from runtree.replay.calls import QUESTION
from runtree.replay.exchange import STOP, Exchange
from runtree.replay.history import may_be_dropped
from runtree.v1.action_pb2 import Action
from runtree.v1.event_pb2 import CallCancelled

# How long replay gives a branch that may yet make the call which the history has next.
STUCK_SECONDS = 5.0


class CautiousExchange(Exchange):
    __slots__ = ()

    @property
    def _awaits_new_answer(self) -> bool:
        """The rest of the history follows from a question that has been asked again."""
        may_come = self._asks_again and STOP not in self._arrived
        return may_come and any(
            call.label == QUESTION and number not in self._owed and number not in self._arrived
            for number, call in self._open.items()
        )

    def _when_stuck(self) -> None:
        if not self._owed <= self._arrived.keys():  # Some of its history is still being read.
            return None
        # A call may have been cancelled by a timeout, which has to run out again.
        timeouts = [
            self._open[number].issued_at + record.cancelled.after.ToMilliseconds() / 1000 - self._loop.time()
            for number, record in self._doomed.items()
        ]
        sure = not (self._doomed or self.scope.has_branches)
        if sure or (self._drifted and all(left < -STUCK_SECONDS for left in timeouts)):
            if self._find_way_on():
                return None
            if sure and self._unplaced():
                return self._give_up()
        self._stuck = self._loop.call_later(STUCK_SECONDS + max([0, *timeouts]), self._give_up)
        return None

    def _find_way_on(self) -> bool:
        """Never by giving a call the record of another."""
        for call, record in (same := list(mismatches.same_after_all(self.history, self._unplaced()))):
            self._place(call, record)
            if not record.unsettled:
                self._held.remove(call)
        if not (same or self._ask_again() or self._skip_ahead() or self._drop_what_may_be()):
            return False
        self._drifted = True
        self._stir()
        return True

    def _skip_ahead(self) -> bool:
        """For calls that come in another order, as in a loop over a set."""
        later = [number for number in self._arrived if number in self._open and not self._awaits_new_answer]
        if self._asks_again:  # A new answer stands where the old one did, and not at the end of the log.
            later.sort(key=lambda number: self._open[number].label != QUESTION)
        if later:
            self._deliver(later[0])
        return bool(later)

    def _ask_again(self) -> bool:
        """An answer belongs to the words that it was given to."""
        # One that was asked again stands behind the records that followed from its first answer.
        records = self.history.unmatched.values()
        old = next((each for each in records if each.call_label == QUESTION or not self._asks_again), None)
        new = next((call for call in self._unplaced() if call.label == QUESTION), None)
        if not (old and new and old.call_label == QUESTION):
            return False
        del self.history.unmatched[old.call]
        self._held.remove(new)
        self._owed.discard(old.call)
        self._asks_again = True
        self._unpark()
        self._send(Action(call=old.call, cancel=CallCancelled(superseded=True)))
        self._make(new)
        return True

    def _drop_what_may_be(self) -> bool:
        """Also a draw, or a call made before its host had heard of a stop, unless another replaces it."""
        if self._awaits_new_answer:  # The code has yet to come to them.
            return False
        unmatched, labels = self.history.unmatched, {call.label for call in self._unplaced()}
        dropped = [
            number
            for number, record in unmatched.items()
            if may_be_dropped(record)
            or (record.drawn and record.call_label not in self._drawn_anew)
            or (record.in_cleanup and record.call_label not in labels)
        ]
        for number in dropped:
            del unmatched[number]
        return bool(dropped)

    def _give_up(self) -> None:
        is_busy = self._quiet.is_pending or self._lacks_secret
        if self.scope.closed or is_busy or self._find_way_on() or self._awaits_new_answer:
            return
        if self.history.unmatched and (self._unplaced() or not self._doomed):
            self._park(mismatches.explain(self.history, self._unplaced()))
        elif self._doomed:
            record = self._doomed[min(self._doomed)]
            self._park(mismatches.mismatch(f"{mismatches.was(record)}, which the code no longer cancels"))
