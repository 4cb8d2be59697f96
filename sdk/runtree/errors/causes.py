"""Which child or call an exception came from, so that a run which fails with it can record that."""

import weakref
from typing import TypeVar

from runtree.v1.cause_pb2 import Cause

E = TypeVar("E", bound=BaseException)

MAX_DEPTH = 20  # Causes can form a circle.

# Beside the exceptions and not on them: a step may be given one, and is known by its arguments.
_known: dict[int, Cause] = {}


def coming_from(exception: E, *, child_run_id: str = "", call: int = 0) -> E:
    _known[id(exception)] = Cause(child_run_id=child_run_id, call=call)
    weakref.finalize(exception, _known.pop, id(exception), None)
    return exception


def cause_of(exception: BaseException | None) -> Cause | None:
    """It follows `raise ... from`, but not an exception that was merely being handled."""
    for _ in range(MAX_DEPTH):
        if exception is None or id(exception) in _known:
            break
        is_group = isinstance(exception, BaseExceptionGroup)
        exception = exception.exceptions[0] if is_group else exception.__cause__  # type: ignore[attr-defined]
    return _known.get(id(exception))
