"""Questions in words, and typed answers as values."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from runtree.errors import InvalidRequest, refusal
from runtree.v1 import talk_pb2 as pb
from runtree.values import from_payload
from runtree_service.cli import render
from runtree_service.doors.protojson import visible_json

YES_OR_NO = {"y": True, "yes": True, "n": False, "no": False}
TYPES = {type(None): "null", bool: "boolean", int: "number", float: "number", str: "string"}
# Keywords after which a schema with no `type` is taken to want something other than text.
NOT_FOR_TEXT = {"$ref", "allOf", "properties", "required", "items", "minimum", "maximum"}


def describe(question: pb.Question) -> str:
    """All that an answer rests on. The agent's own lines are marked, so that none can pass for ours."""
    what = f"wants to call {question.tool} with" if question.kind == pb.QUESTION_KIND_TOOL else "asks"
    what = "needs an admin" if question.kind == pb.QUESTION_KIND_MISMATCH else what
    until = f"{question.deadline.ToDatetime():%Y-%m-%d %H:%M} UTC"
    lines = [render.one_line(f"question {question.question_id}, open until {until}: {question.agent} {what}")]
    # A tool's `text` has only the start of its arguments.
    text = (
        visible_json(from_payload(question.arguments_payload))
        if question.kind == pb.QUESTION_KIND_TOOL
        else question.text
    )
    lines += [f"  | {line}" for line in render.printable(text).splitlines()]
    lines += [f"  |   {render.one_line(task)}" for task in question.tasks]
    if question.kind == pb.QUESTION_KIND_ASK and (schema := from_payload(question.schema_payload)):
        lines.append(f"  The answer must match {visible_json(schema)}")
    if question.needs_other_user:
        lines.append("  It needs the approval of someone other than the run's user.")
    return "\n".join(lines)


def how_to_answer(question: pb.Question) -> str:
    if question.kind == pb.QUESTION_KIND_SECRET:
        return (
            f"  runtree secret put {question.secret}    # or: runtree answer {question.question_id} --refuse"
        )
    answer = "VALUE" if question.kind == pb.QUESTION_KIND_ASK else "--approve"
    return f"  runtree answer {question.question_id} {answer}    # or --refuse"


def value_for(question: pb.Question, typed: str) -> Any:
    """Text where the schema wants text or says nothing, and otherwise JSON."""
    if question.kind != pb.QUESTION_KIND_ASK:
        if not isinstance(edited := read_json(typed, "value"), dict):  # A null would approve it unedited.
            raise refusal("INVALID_FIELD", "must be a JSON object", "value")
        return edited
    types = _types(from_payload(question.schema_payload) or {})
    with suppress(InvalidRequest):
        value = read_json(typed, "value")
        if types != {"string"} and ("string" not in types or _type_of(value) in types):
            return value
    if "string" in types:
        return typed
    if "boolean" in types and typed.strip().lower() in YES_OR_NO:
        return YES_OR_NO[typed.strip().lower()]
    return read_json(typed, "value")


def read_json(typed: str, field: str) -> Any:
    try:
        return json.loads(typed)
    except (ValueError, RecursionError) as error:
        raise refusal("INVALID_FIELD", f"must be JSON ({error})", field) from None


def _types(schema: object) -> set[str]:
    """The JSON types that a schema seems to allow. The server has the last word."""
    if not isinstance(schema, Mapping):
        return set()
    if "enum" in schema or "const" in schema:
        return {_type_of(value) for value in schema.get("enum", [schema.get("const")])}
    if named := schema.get("type"):
        return {name.replace("integer", "number") for name in ([named] if isinstance(named, str) else named)}
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return {name for choice in choices for name in _types(choice)}
    return {"string"} if NOT_FOR_TEXT.isdisjoint(schema) else {*TYPES.values(), "array", "object"}


def _type_of(value: object) -> str:
    return TYPES.get(type(value)) or ("array" if isinstance(value, list) else "object")
