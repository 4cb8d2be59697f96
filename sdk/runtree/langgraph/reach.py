"""Finds the graphs and models that a function refers to, much as LangGraph finds a node's subgraphs."""

import functools
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, MethodType
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.runnables import Runnable
from langgraph.pregel import Pregel

DEPTH = 6
MAX_ITEMS = 100  # A larger collection is data.


def reached_from(*starts: object) -> Iterator[Any]:
    """The nearest come first."""
    level, seen = list(starts), set[int]()
    for _ in range(DEPTH):
        fresh = {id(each): each for each in level if id(each) not in seen}
        seen.update(fresh)
        yield from (each for each in fresh.values() if isinstance(each, Pregel | BaseChatModel))
        level = [inner for each in fresh.values() for inner in _within(each)]


def _within(value: Any) -> Iterator[object]:
    if isinstance(value, Pregel):
        yield from (node.bound for node in value.nodes.values())
    elif isinstance(value, FunctionType):
        yield from (value.__globals__.get(name) for name in _names(value.__code__))
        yield from value.__defaults__ or ()
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # Its variable has no value yet.
                yield cell.cell_contents
    elif isinstance(value, MethodType):
        yield value.__func__
        yield from getattr(value.__self__, "__dict__", {}).values()
    elif isinstance(value, functools.partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif isinstance(value, Runnable) and not isinstance(value, BaseChatModel):
        yield from vars(value).values()
    elif isinstance(value, dict | list | tuple) and len(value) <= MAX_ITEMS:
        yield from list(value.values() if isinstance(value, dict) else value)


def _names(code: CodeType) -> list[str]:
    inner = (name for each in code.co_consts if isinstance(each, CodeType) for name in _names(each))
    return [*code.co_names, *inner]
