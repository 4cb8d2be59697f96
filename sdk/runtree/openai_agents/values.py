"""What a tool gives, and what it changes in the run's context object, as JSON and back."""

import dataclasses
import json
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any, get_type_hints

import agents
from agents.tool_context import ToolContext
from pydantic import TypeAdapter

from runtree import adapters
from runtree.openai_agents import refusals

Record = dict[str, Any]
Body = Callable[[], Awaitable[Record]]

ANY = TypeAdapter[Any](Any)

# By id, the latest contexts that were changed, each with its run. A dict takes no weak reference.
_changed_by: OrderedDict[int, tuple[object, str]] = OrderedDict()
REMEMBERED_CONTEXTS = 256


def dump_output(output: object, function: object, call: ToolContext[Any], has_schema: bool) -> Record:
    """The model reads the same as without Runtree. An object that would not come back so is kept as text."""
    if isinstance(output, str):
        return {"output": output}

    def as_read(value: object) -> object:
        assert call.tool_call
        return agents.ItemHelpers.tool_call_output_item(call.tool_call, value)["output"]

    for is_typed in (True, False):
        with suppress(ValueError, TypeError):
            record = {"output": json.loads(ANY.dump_json(output, by_alias=True)), "typed": is_typed}
            loaded = load_output(record, function)
            if has_schema or as_read(loaded) == as_read(output):
                return record
    return {"output": str(output)}


def load_output(record: Record, function: object) -> Any:
    if not record.get("typed"):
        return record["output"]
    return _shape(function, "return").validate_json(json.dumps(record["output"]))


async def keeping_changes(context: object, run: Body, step: Callable[[Body], Awaitable[Record]]) -> Record:
    """Records what `run` changes in the context's data. If replay skips it, the changes are made again."""
    before: dict[str, str] | None = None

    async def body() -> Record:
        nonlocal before
        before = _data(context) if before is None else before  # As it was before the first attempt.
        try:
            record = await run()
        except Exception as error:
            if changes := _changes(context, before):
                vars(error)["context_changes"] = json.dumps(changes)
            raise
        return record | ({"context": changes} if (changes := _changes(context, before)) else {})

    changes = {}
    try:
        changes = (record := await step(body)).get("context", {})
        return record
    except Exception as error:
        changes = json.loads(getattr(error, "context_changes", "{}"))
        raise
    finally:
        if changes:
            _require_own(context)
        for name, text in changes.items() if before is None else ():
            _restore(context, name, text)


def _require_own(context: object) -> None:
    """One run's replay would undo what another had changed."""
    ctx = adapters.current()
    assert ctx
    _, run_id = _changed_by.setdefault(id(context), (context, ctx.run_id))
    _changed_by.move_to_end(id(context))
    if len(_changed_by) > REMEMBERED_CONTEXTS:
        _changed_by.popitem(last=False)
    if run_id != ctx.run_id:
        raise refusals.refuse("changes to a context that several runs share", "make one inside the @agent")


def _fields(context: Any) -> dict[str, Any]:
    if (ctx := adapters.current()) and (context is ctx or context is ctx.deps):  # These outlast a replay.
        return {}
    if dataclasses.is_dataclass(context):
        return {each.name: getattr(context, each.name, None) for each in dataclasses.fields(context)}
    found = context if isinstance(context, dict) else getattr(context, "__dict__", {})
    return {name: value for name, value in list(found.items()) if isinstance(name, str)}


def _data(context: object) -> dict[str, str]:
    """Each field as JSON. One that is no data, such as a client, shows only whether it is replaced."""
    data = {}
    for name, value in _fields(context).items():
        data[name] = "" if name.startswith("_") else f"object {id(value)}"
        if not hasattr(value, "__next__"):  # To write an iterator down would use it up.
            with suppress(ValueError):
                data[name] = ANY.dump_json(value, by_alias=True).decode()
    return data


def _changes(context: object, before: dict[str, str]) -> dict[str, str | None]:
    """None stands for a field that is gone."""
    now, fields = _data(context), _fields(context)
    changed = {name: text for name, text in now.items() if text and text != before.get(name)}
    for name, text in changed.items():
        with suppress(ValueError):
            if _shape(type(context), name).validate_json(text) == fields[name]:
                continue
        raise refusals.refuse(f"the change to the context's {name}", "keep JSON there, or annotate its type")
    return {**changed, **dict.fromkeys(before.keys() - now.keys())}


def _restore(context: Any, name: str, text: str | None) -> None:
    is_dict, old = isinstance(context, dict), _fields(context).get(name)
    if text is None:
        (context if is_dict else vars(context)).pop(name, None)
        return
    new: Any = _shape(type(context), name).validate_json(text)
    if isinstance(old, list) and isinstance(new, list):  # In place, as the program may hold it too.
        old[:] = new
    elif isinstance(old, dict) and isinstance(new, dict):
        old.clear()
        old.update(new)
    elif is_dict:
        context[name] = new
    else:
        object.__setattr__(context, name, new)


def _shape(owner: object, name: str) -> TypeAdapter[Any]:
    """By the annotation of a field, or of what a function returns."""
    try:
        return _adapter(get_type_hints(owner)[name])
    except (KeyError, NameError, TypeError, RuntimeError):  # It has none, or none that pydantic knows.
        return ANY


@lru_cache(256)
def _adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation)
