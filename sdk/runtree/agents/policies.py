"""How a step or a tool is attempted: how often, for how long, and under which shared limit."""

import asyncio
import functools
import inspect
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Concatenate, NamedTuple, ParamSpec, Protocol, TypedDict, TypeVar, Unpack, overload

from runtree.tasks.scope import Attempted, contain
from runtree.values.shapes import RETURN, Shape

P = ParamSpec("P")
Q = ParamSpec("Q")
T = TypeVar("T", covariant=True)
Errors = type[Exception] | tuple[type[Exception], ...]

FIRST_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 0.5, 30


class PolicyOptions(TypedDict, total=False):
    """The keyword arguments that @step and @tool share."""

    attempts: int
    timeout: float | None
    limit: str
    retry_on: Errors
    read_only: bool


class AttemptTimeout(TimeoutError):
    """An attempt took longer than its `timeout`. A sync function's thread may still be at work."""


@dataclass(frozen=True)
class Policy:
    """The default is one attempt, with no timeout and no limit."""

    attempts: int = 1
    timeout: float | None = None
    limit: str = ""
    retry_on: Errors = Exception
    read_only: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.attempts, int) or self.attempts < 1:
            raise ValueError(f"attempts must be a whole number from 1, not {self.attempts!r}")
        if self.timeout is not None and not (
            isinstance(self.timeout, int | float) and 0 < self.timeout < math.inf
        ):
            raise ValueError(f"timeout must be a number of seconds above 0, not {self.timeout!r}")
        if not isinstance(self.limit, str):
            raise TypeError("limit must be the name of a [limits.NAME] table")
        if not isinstance(self.read_only, bool):
            raise TypeError(f"read_only must be True or False, not {self.read_only!r}")
        kinds = self.retry_on if isinstance(self.retry_on, tuple) else (self.retry_on,)
        if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
            raise TypeError("retry_on must be an exception class, or a tuple of them")

    async def attempt(self, function: Callable[[], Any], is_async: bool, step: int = 0) -> Attempted:
        if self.timeout is None:
            return await contain(function, is_async, step)
        try:
            async with asyncio.timeout(self.timeout):
                return await contain(function, is_async, step)
        except TimeoutError:
            return Attempted(raised=AttemptTimeout(f"no result within {self.timeout:g} s"))

    def retries(self, raised: BaseException | None, failures: int) -> bool:
        """`failures` counts the attempts before this one."""
        return failures + 1 < self.attempts and isinstance(raised, self.retry_on)


def backoff(failures: int) -> float:
    """The seconds before the next attempt, for steps, tools and models. Jitter spreads a crowd."""
    seconds: float = min(FIRST_BACKOFF_SECONDS * 2 ** min(failures - 1, 10), MAX_BACKOFF_SECONDS)
    return seconds * random.uniform(1, 1.25)


class Step(Protocol[P, T]):
    """A function that @step has marked, as a type checker knows it."""

    _step_marks: "Marks"

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T: ...

    def __get__(self: "Step[Concatenate[Any, Q], T]", instance: object, owner: type) -> "Step[Q, T]":
        """As a method."""


@overload
def step(function: Callable[P, T], /) -> Step[P, T]: ...
@overload
def step(
    *, depends_on: Sequence[str] = ..., **options: Unpack[PolicyOptions]
) -> Callable[[Callable[P, T]], Step[P, T]]: ...
def step(
    function: Callable[..., Any] | None = None,
    /,
    *,
    depends_on: Sequence[str] | None = None,
    **options: Unpack[PolicyOptions],
) -> Any:
    """Marks a function that is passed to `ctx.step`, whose value then comes back as its return annotation.

    It gets up to `attempts` tries, of at most `timeout` seconds each, while it raises one of `retry_on`.
    `limit` names a [limits.NAME] table of the server's settings.
    `read_only` says that it has no effect, so a rehearsal may run it.
    `depends_on` names the only arguments that replay and retries know the step by.
    """
    policy = Policy(**options)

    def mark(function: Callable[..., Any]) -> Callable[..., Any]:
        if depends_on is not None:
            _check_dependencies(function, depends_on)
        vars(function).update(_step_marks=Marks(policy, Shape(function, RETURN), depends_on))
        return function

    return mark(function) if function else mark


class Marks(NamedTuple):
    """What @step has said of a function."""

    policy: Policy = Policy()
    gives: Shape | None = None
    depends_on: Sequence[str] | None = None


UNMARKED = Marks()


def marks_of(function: Callable[..., Any]) -> Marks:
    while isinstance(function, functools.partial) and not hasattr(function, "_step_marks"):
        function = function.func
    marks = getattr(function, "_step_marks", None)
    return marks if isinstance(marks, Marks) else UNMARKED


def _check_dependencies(function: Callable[..., Any], names: Sequence[str]) -> None:
    if isinstance(names, str) or not isinstance(names, Sequence):
        raise TypeError("depends_on must be a list of names")
    captured = getattr(getattr(inspect.unwrap(function), "__code__", None), "co_freevars", ())
    known = [*inspect.signature(function).parameters, *captured]
    for name in names:
        if name not in known:
            raise TypeError(
                f"depends_on names {name!r}, which is no argument: use {', '.join(known) or 'none'}"
            )
