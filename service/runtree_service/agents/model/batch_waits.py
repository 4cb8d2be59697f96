"""Calls in a provider's batch keep their reservations for hours, so a wait for their room is as long."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from runtree.v1.event_pb2 import HOLD_UP_QUEUE, HeldUp
from runtree_service.domain.budgets import caps
from runtree_service.domain.calls.batched import InBatches
from runtree_service.domain.lifecycle import wall
from runtree_service.engine.running.execution import Execution

# A daily cap's room may be held by other trees' batches, which only the length of the wait shows.
LONG_WAIT_SECONDS = 60


@contextmanager
def behind_batches(execution: Execution, is_for_budget: Callable[[], bool]) -> Iterator[Callable[[], None]]:
    """Around a wait for room. Call what it gives whenever the wait goes on.

    Such a wait is no work. If it is for a budget, only the tree's events can end it, so the tree may rest.
    """
    live, is_held = execution.live, False
    long_at = live.clock.monotonic() + LONG_WAIT_SECONDS

    def look() -> None:
        nonlocal is_held
        is_long = caps.of(execution.run, execution.rules) and live.clock.monotonic() > long_at
        if not is_held and (is_long or live.tree.root[InBatches].calls):
            is_held, execution.code_waits = True, is_for_budget
            execution.decide(wall.hold_up, HeldUp(cause=HOLD_UP_QUEUE))

    try:
        yield look
    finally:
        if is_held and not execution.stopped:
            execution.code_waits = None
            execution.decide(wall.hold_up, HeldUp())
