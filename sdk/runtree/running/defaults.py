"""Fills in a typed input's defaults once, so that a replay or a retry gets the same ones."""

from collections.abc import Sequence
from typing import Any

from runtree.agents.specs import Spec
from runtree.errors import InvalidRequest
from runtree.replay.calls import Call
from runtree.replay.journal import Journal
from runtree.runs import PATCH
from runtree.v1.action_pb2 import Action
from runtree.v1.event_pb2 import StepFinished
from runtree.values import from_json, plain, to_json, to_payload
from runtree.values.shapes import Shape

# As with any patch, a run that was under way before these does without.
OWN = f"{PATCH}that fills in the input's defaults"
CHILDREN = f"{PATCH}that fills in children's defaults"
FIELD = "spec.params"


async def load_input(shape: Shape, params: dict[str, Any], journal: Journal) -> Any:
    loaded = shape.load(params, FIELD)
    today = left_out(params, shape.spell(loaded))
    is_new = journal.assignment.key_prefix and not journal.has_history_left
    if not (journal.history.has(OWN) or (today and is_new)):
        return loaded
    first = await _once(journal, Call(OWN), today)
    return loaded if first == today else shape.load(restored(params, first, today), FIELD)


async def keep_made_fields(specs: Sequence[Spec], journal: Journal) -> None:
    """Records what a `default_factory` made in the inputs of a spawn, since replay makes it anew."""
    drafts = [(spec, draft) for spec in specs if (draft := spec.draft) and draft.given != draft.whole]
    if not (drafts and journal.assignment.key_prefix):
        return
    today = [left_out(draft.given, draft.whole) for _, draft in drafts]
    given = repr([(spec.proto.agent, draft.given) for spec, draft in drafts])
    asked = journal.digester.of_values([("params", given)])
    first = await _once(journal, Call(CHILDREN, asked), today)
    for (spec, draft), made, now in zip(drafts, first, today, strict=True):
        if made != now:
            draft.adopt(_overlaid(draft.whole, made))
            spec.proto.params_payload.CopyFrom(to_payload(draft.whole, FIELD))


async def _once(journal: Journal, call: Call, today: Any) -> Any:
    """Records `today`, unless there is a record, and returns what that has."""
    record = StepFinished(name="defaults", value=to_json(today, FIELD).encode())

    async def keep(_: Call) -> Action:
        return Action(step=record)

    call.attempt, call.read_only = keep, True
    return from_json((await journal.call(call)).step.value)


def left_out(given: Any, whole: Any) -> dict[str, Any]:
    """What `whole` has and `given` lacks, nested as it is there. A list's items go by their index."""
    if isinstance(given, list) and isinstance(whole, list) and len(given) == len(whole):
        given, whole = _by_index(given), _by_index(whole)
    if not (isinstance(given, dict) and isinstance(whole, dict)):
        return {}
    found = {key: left_out(given[key], item) if key in given else item for key, item in whole.items()}
    return {key: item for key, item in found.items() if (item if key in given else _is_storable(item))}


def restored(given: Any, first: dict[str, Any], today: dict[str, Any]) -> Any:
    """A default that has not changed is left out again, since pydantic does not validate defaults."""
    if isinstance(given, list):
        return list(restored(_by_index(given), first, today).values())
    changed = {key: item for key, item in first.items() if key not in today or today[key] != item}
    return given | {
        key: restored(given[key], item, today.get(key, {})) if key in given else item
        for key, item in changed.items()
    }


def _is_storable(default: Any) -> bool:
    """One such as `math.inf` is not, and no caller could have given it either."""
    try:
        plain(default, FIELD, depth=1)
    except InvalidRequest:
        return False
    return True


def _overlaid(whole: Any, made: Any) -> Any:
    if not isinstance(made, dict):
        return made
    if isinstance(whole, list):
        return list(_overlaid(_by_index(whole), made).values())
    return {key: _overlaid(item, made[key]) if key in made else item for key, item in whole.items()}


def _by_index(items: list[Any]) -> dict[str, Any]:
    return {str(i): item for i, item in enumerate(items)}
