"""Where a model's tool calls meet people: its own questions, and approvals."""

import asyncio
import json
from typing import Any

from pydantic_ai.tools import ToolDefinition

from runtree.agents.talk import refusal_in_words
from runtree.v1.action_pb2 import Ask
from runtree.v1.event_pb2 import ToolCall
from runtree.v1.talk_pb2 import QUESTION_KIND_ASK, QUESTION_KIND_TOOL, VERDICT_APPROVED, Answer
from runtree.values import from_payload, to_payload
from runtree_service import schemas
from runtree_service.agents.model.at_hand import whole, with_values
from runtree_service.agents.tools import defaults
from runtree_service.agents.tools.tool import Tool, ToolError
from runtree_service.domain.questions import approvals, questions
from runtree_service.domain.questions.blanking import approvers_note
from runtree_service.domain.questions.questions import Asked, Questions
from runtree_service.domain.rules.rules import ASK_TOOL
from runtree_service.engine.running.execution import Execution

ASK_USER = ToolDefinition(
    name=ASK_TOOL,
    description="Asks a person, and waits for the answer. Ask only what you cannot find out yourself.",
    parameters_json_schema={
        "type": "object",
        "properties": {
            "question": {"type": "string", "minLength": 1},
            "schema": {
                "type": ["object", "null"],
                "description": "A JSON Schema that the answer must match.",
            },
        },
        "required": ["question"],
    },
    strict=False,
)


class People:
    """Each wait is for a question in the log, so it holds nothing and outlasts a crash."""

    def __init__(self, execution: Execution) -> None:
        self._execution = execution
        self._run = execution.run
        self._in_order = asyncio.Lock()  # So that parallel calls ask as the model made them.

    async def ask(self, call: ToolCall, arguments: dict[str, Any]) -> str:
        if (asked := self._earlier(call, QUESTION_KIND_ASK)) is None:
            request = Ask(text=arguments["question"].encode(errors="replace").decode())
            if arguments.get("schema"):
                request.schema_payload.CopyFrom(to_payload(arguments["schema"], "schema"))
            execution = self._execution
            asked = await schemas.patiently(
                lambda: execution.decide(questions.ask, request, execution.rules, call.id)
            )
        answer = await self._approval(asked, "there is no answer")
        value = from_payload(answer.value_payload) if answer.HasField("value_payload") else "Yes."
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return f"{text}\n{answer.comment}".rstrip("\n")

    async def approve(
        self,
        call: ToolCall,
        arguments: dict[str, Any],
        schema: dict[str, Any],
        tool: Tool | None,
        may_have_run: bool,
    ) -> tuple[dict[str, Any], str]:
        """The arguments to run with, and what the model is told before the result. Raises if refused."""
        execution = self._execution
        if (asked := self._earlier(call, QUESTION_KIND_TOOL)) is None:
            demanded = may_have_run or call.name in self._run.terms.approval_tools
            if not (demanded or (tool and await tool.needs_approval(arguments))):
                return arguments, ""
            async with self._in_order:
                shown = await tool.with_defaults(arguments) if tool else arguments
            await execution.until(lambda: not self._run.paused)
            other_user = bool(tool and not tool.self_approval)
            asked = execution.decide(
                approvals.request, call, shown, schema, other_user, may_have_run, execution.rules
            )
        answer = await self._approval(asked, "the call was not made")
        approved, notes = approvals.approved_arguments(asked.question, answer), []
        if approved != from_payload(asked.question.arguments_payload):
            notes.append(f"[Approved with other arguments: {json.dumps(approved, ensure_ascii=False)}]\n")
        if answer.comment:
            notes.append(approvers_note(answer.comment))
        return await _as_shown(tool, asked, approved) if tool else approved, "".join(notes)

    def _earlier(self, call: ToolCall, kind: int) -> Asked | None:
        return self._run[Questions].by_tool_call.get((call.id, kind))

    async def _approval(self, asked: Asked, otherwise: str) -> Answer:
        await self._execution.until(lambda: asked.answer is not None)
        assert asked.answer is not None
        if asked.answer.verdict != VERDICT_APPROVED:
            raise ToolError(f"{otherwise}: {refusal_in_words(asked.answer)}")
        return await with_values(self._execution, whole, asked.answer)


async def _as_shown(tool: Tool, asked: Asked, approved: dict[str, Any]) -> dict[str, Any]:
    """What an approval leaves out has the default that its question stated, whatever was deployed since."""
    if (today := await tool.with_defaults(approved)) == approved:
        return approved
    stated = defaults.stated(from_payload(asked.question.schema_payload) or {})
    shown = approved | {name: stated[name] for name in today if name in stated and name not in approved}
    is_edited = asked.answer is not None and asked.answer.HasField("value_payload")
    if not is_edited and await tool.with_defaults(shown) != shown:
        raise ToolError("the call was not made: the tool now has defaults that its approver was not shown")
    return shown
