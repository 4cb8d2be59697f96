"""A tool call that needs a person's approval."""

import json
from collections.abc import Mapping
from typing import Any

from runtree.errors import RuntreeError
from runtree.v1 import talk_pb2 as pb
from runtree.v1.action_pb2 import Ask
from runtree.v1.event_pb2 import ToolCall
from runtree.v1.payload_pb2 import Payload
from runtree.values import from_payload, to_payload
from runtree_service import schemas
from runtree_service.domain.questions import questions
from runtree_service.domain.questions.questions import Asked
from runtree_service.domain.rules import checks
from runtree_service.domain.rules.rules import Rules
from runtree_service.domain.tree.run import Run
from runtree_service.domain.tree.tree import Tree

SHOWN_CHARS = 300
MAY_HAVE_RUN = "The original run made this call, and its outcome is unknown: it may have taken effect."


def request(
    tree: Tree,
    run: Run,
    call: ToolCall,
    arguments: Mapping[str, Any],
    schema: Mapping[str, Any],
    needs_other_user: bool,
    may_have_run: bool,
    rules: Rules,
    /,
    **identity: Any,
) -> Asked:
    run.require_live()
    tree.require_room(rules.limits)
    shown = json.dumps(arguments, ensure_ascii=False)
    question = pb.Question(
        kind=pb.QUESTION_KIND_TOOL,
        arguments_payload=to_payload(arguments, "arguments"),
        schema_payload=to_payload(schema, "schema"),
        text=f"Call {call.name} with {shown[:SHOWN_CHARS]}{'…' * (len(shown) > SHOWN_CHARS)}?",
        tool=call.name,
        tool_call_id=call.id,
        needs_other_user=needs_other_user,
    )
    if may_have_run:
        question.text = f"{MAY_HAVE_RUN} {question.text}"
    checks.size(question.ByteSize(), rules.limits.max_turn_bytes, "arguments")
    return questions.raise_question(tree, run, question, rules, **identity)


def ask(tree: Tree, run: Run, /, asked: Ask, rules: Rules, **identity: Any) -> None:
    """For a framework's tool. That checks other arguments too, so a schema of no use here is left out."""
    checks.name(asked.tool, "tool")
    arguments = checks.mapping(Payload(json=asked.tool_arguments), rules.limits.max_turn_bytes, "arguments")
    try:
        schema = checks.mapping(asked.schema_payload, rules.limits.max_schema_bytes, "schema")
        schemas.check(schema, "schema")
    except RuntreeError:
        schema = {}
    request(tree, run, ToolCall(name=asked.tool), arguments, schema, False, False, rules, **identity)


def approved_arguments(question: pb.Question, answer: pb.Answer) -> dict[str, Any]:
    assert answer.verdict == pb.VERDICT_APPROVED
    edited = answer.HasField("value_payload")
    return dict(from_payload(answer.value_payload if edited else question.arguments_payload))
