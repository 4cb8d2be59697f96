"""Takes the calls of `ctx` that are not awaited to the journal, from whichever thread makes them."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from runtree.agents.results import Out
from runtree.replay.journal import Journal
from runtree.replay.open_passages import innermost
from runtree.tasks.scope import current_step
from runtree.v1.action_pb2 import Action


class Relay:
    def __init__(self, journal: Journal) -> None:
        self._journal, self._loop, self._thread = journal, journal.scope.loop, threading.get_ident()
        self._reports = 0

    def report(self, action: Action) -> None:
        action.during = current_step.get()
        # Replay skips steps and passages, so reports made there stay out of the count.
        if not action.during and (passage := innermost()):
            if not (action.HasField("state_payload") or passage.is_first_time(action.SerializeToString())):
                return
        elif not action.during:
            self._reports += 1
            action.report = self._reports
        self.on_loop(self._journal.report, action)

    def on_loop(self, function: Callable[[Any], None], argument: object) -> None:
        if threading.get_ident() == self._thread:
            function(argument)
        else:
            self._loop.call_soon_threadsafe(function, argument)

    def from_loop(self, draw: Callable[[Journal], Out]) -> Out:
        """Code outside steps may be in a thread too, as a framework's sync callbacks are."""
        if threading.get_ident() == self._thread:
            return draw(self._journal)
        drawn: Future[Out] = Future()

        def give() -> None:
            try:
                drawn.set_result(draw(self._journal))
            except Exception as error:
                drawn.set_exception(error)

        self._loop.call_soon_threadsafe(give)
        return drawn.result()
