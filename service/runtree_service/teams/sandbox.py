"""Jinja's sandbox, cut down to plain data and to operations whose work can be counted before it is done.

Work is counted in steps and never by the clock, so replay stops an expression just where the first run did.
"""

import json
import math
from collections.abc import Callable, Collection, Iterator
from contextvars import ContextVar
from itertools import islice
from typing import Any

from jinja2 import StrictUndefined, Undefined, pass_context
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import SandboxedEnvironment

from runtree import File

MAX_STEPS, CHARS_PER_STEP = 1_000_000, 100
NEW_CHARS_PER_STEP = 10  # Text that a filter adds takes memory, unlike text that is only read.
STEPS_PER_MISS = 10
ATTRIBUTES = {File: ("name", "media_type", "size"), LoopContext: ("index", "first", "last", "length")}

steps_taken: ContextVar[int] = ContextVar("steps_taken")


def spend(steps: int) -> None:
    steps_taken.set(taken := steps_taken.get() + steps)
    if taken > MAX_STEPS:
        raise ValueError(f"it was stopped, as one state's expressions may take {MAX_STEPS:,} steps")


def weigh(value: Any) -> Any:
    """Pays for all that a value holds, and refuses it if any of that is missing."""
    parts, steps, left = [value], 1, MAX_STEPS - steps_taken.get()
    while parts and steps <= left:
        part = parts.pop()
        if isinstance(part, str):
            steps += len(part) // CHARS_PER_STEP
        elif isinstance(part, int):
            steps += (part.bit_length() // 64) ** 2
        elif isinstance(part, list | tuple | dict):
            steps += len(part)
            parts += (*part, *part.values()) if isinstance(part, dict) else part
        elif isinstance(part, float):
            if not math.isfinite(part):  # Any comparison with "nan" would be false.
                raise ValueError(f"{part} is not a number")
        elif not isinstance(part, File | None):
            raise TypeError(f"{part} is not data")  # To print what is undefined raises its own error.
    spend(steps)
    return value


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else _to_json(value)


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False, default=lambda file: file.name)


def _join(items: list[Any], between: str = "") -> str:
    spend(len(items) * len(between) // NEW_CHARS_PER_STEP)
    return between.join(map(as_text, items))


def _replace(text: str, old: str, new: str) -> str:
    spend(text.count(old) * len(new) // NEW_CHARS_PER_STEP)
    return text.replace(old, new)


def _split(text: str, at: str) -> list[str]:
    spend(text.count(at))
    return text.split(at)


def _check_comparable(value: Any, others: Collection[Any]) -> None:
    """To compare "3" with 3, or data with text, is a slip that would always give false."""

    def kind(each: Any) -> type:
        return {int: float, tuple: list}.get(type(each), type(each))

    others = [other for other in others if other is not None]
    if value is not None and others and kind(value) not in map(kind, others):
        raise TypeError(f"{_to_json(value):.40} and {_to_json(others[0]):.40} are of different types")


def _equal(left: Any, right: Any) -> bool:
    _check_comparable(left, [right])
    return bool(left == right)


def _within(value: Any, among: Any) -> bool:
    if isinstance(among, list | tuple | dict):
        _check_comparable(value, among)
    return value in among


def _truth(value: Any) -> bool:
    """Text is neither, or a model's "no" would count as true."""
    if not isinstance(value, bool):
        raise TypeError(f"it must give true or false, not {value!r:.40}")
    return value


OWN_TESTS: dict[str, Callable[..., bool]] = dict.fromkeys(("eq", "equalto", "=="), _equal)
OWN_TESTS |= dict.fromkeys(("ne", "!="), lambda left, right: not _equal(left, right))
OWN_TESTS |= {"in": _within, "notin": lambda value, among: not _within(value, among)}
OWN_FILTERS: dict[str, Callable[..., Any]] = {
    "_truth": _truth,
    "float": float,
    "int": int,
    "items": lambda mapping: [list(pair) for pair in dict.items(mapping)],
    "join": _join,
    "list": list,
    "lower": str.lower,
    "replace": _replace,
    "round": lambda number, digits=None: round(float(number), digits),
    "split": _split,
    "string": as_text,
    "sum": lambda numbers: sum(numbers),
    "tojson": _to_json,
    "trim": lambda text: str.strip(text),
    "upper": str.upper,
    "values": lambda mapping: list(dict.values(mapping)),
}
OF_LISTS = ["first", "join", "last", "list", "map", "max", "min", "reverse", "sort", "sum"]
OF_LISTS += ["reject", "rejectattr", "select", "selectattr"]
TESTS = ["defined", "undefined", "none", "string", "number", "mapping", "true", "false"]
TESTS += ["lt", "le", "gt", "ge", "<", "<=", ">", ">="]
# These take no longer for a large value.
AT_ONCE = ("default", "defined", "undefined", "length", "first", "last")


def _counted(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @pass_context  # Which also keeps Jinja from working it out while it compiles.
    def call(context: Context, value: Any, *args: Any, **kwargs: Any) -> Any:
        if name not in AT_ONCE:
            weigh(value)
        if name in OF_LISTS and not isinstance(value, list | tuple):
            raise TypeError(f"a list is needed, not {_to_json(weigh(value)):.40}")
        weigh([*args, *kwargs.values()])
        result = context.call(function, value, *args, **kwargs)
        return list(result) if isinstance(result, Iterator) else result

    return call


class Sandbox(SandboxedEnvironment):
    intercepted_binops = frozenset("*%")

    def __init__(self) -> None:
        options: dict[str, Any] = {"trim_blocks": True, "lstrip_blocks": True, "keep_trailing_newline": True}
        super().__init__(undefined=StrictUndefined, optimized=False, **options)
        filters = {name: self.filters[name] for name in (*OF_LISTS, "abs", "default", "length")}
        self.filters = {name: _counted(name, function) for name, function in (filters | OWN_FILTERS).items()}
        self.filters["_weigh"] = pass_context(lambda _, value: weigh(value))
        tests: dict[str, Any] = {name: self.tests[name] for name in TESTS}
        self.tests = {name: _counted(name, function) for name, function in (tests | OWN_TESTS).items()}
        self.globals = {}

    def getitem(self, obj: Any, argument: Any) -> Any:
        """Data alone: `order.items` is a key, and never a method."""
        spend(1)
        if isinstance(obj, Undefined):
            return obj
        if argument in ATTRIBUTES.get(type(obj), ()):
            return getattr(obj, argument)
        try:
            return obj[argument]
        except (LookupError, TypeError):
            spend(STEPS_PER_MISS)
            keys = ", ".join(str(key)[:40] for key in islice(obj, 10)) if isinstance(obj, dict) else ""
            there = f"among {keys}{', ...' * (len(obj) > 10)}" if keys else f"in this {type(obj).__name__}"
            return self.undefined(f"there is no {str(argument)[:100]!r} {there}")

    getattr = getitem  # type: ignore[assignment]

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if not (isinstance(left, int | float) and isinstance(right, int | float)):
            raise TypeError(f"{operator} takes only numbers")
        return super().call_binop(context, operator, left, right)
