"""A run, as a model is told of it."""

from collections.abc import Sequence
from typing import Any

from runtree.agents.results import STATUSES
from runtree.v1.run_pb2 import RunResult
from runtree.v1.run_service_pb2 import GetRunResponse
from runtree.v1.talk_pb2 import QUESTION_KIND_ASK, Question, QuestionKind
from runtree.values import from_payload

# A model reads these at every poll.
MAX_TEXT_CHARS, MAX_QUESTIONS = 2000, 20

SCHEMA = {
    "type": "object",
    "properties": {
        "run_id": {"type": "string"},
        "status": {"type": "string", "enum": list(STATUSES.values())},
        "ended": {"type": "boolean"},
        "usage": {"type": "object", "description": "Tokens and cost so far, with all descendants."},
        "final_text": {"type": "string", "description": "The answer, once the run has ended."},
        "structured": {
            "anyOf": [{"type": kind} for kind in ("object", "array", "string", "number", "boolean", "null")],
            "description": "The answer as data, if the agent gives any.",
        },
        "stop_reason": {"type": "string"},
        "error": {"type": "object", "description": "Why it failed: a reason and a message."},
        "cleanup_skipped": {"type": "boolean", "description": "It was stopped, and could not clean up."},
        "latest_text": {"type": "string", "description": "The end of what a live run has written."},
        "questions": {"type": "array", "items": {"type": "object"}, "description": "They need a person."},
        "next": {"type": "string", "description": "What to do, while the run has not ended."},
    },
    "required": ["run_id", "status", "ended", "usage"],
}


def outcome(result: RunResult) -> dict[str, Any]:
    report = _basics(result, ended=True) | {
        "final_text": result.final_text,
        "stop_reason": result.stop_reason,
    }
    if result.HasField("structured_payload"):
        report["structured"] = from_payload(result.structured_payload)
    if result.HasField("error"):
        report["error"] = {"reason": result.error.reason, "message": result.error.message}
    if result.cleanup_skipped:
        report["cleanup_skipped"] = True
    return report


def progress(seen: GetRunResponse, questions: Sequence[Question], why_open: str = "") -> dict[str, Any]:
    if questions:
        advice = (
            "Only a person may answer these questions: never answer one yourself, by any means. "
            "Tell your user of them, and that they can answer in a terminal with each one's `command`. "
            "To wait for that, call wait_run with their ids in known_questions."
        )
    elif STATUSES[seen.run.status].ended:
        advice = "It has stopped, and is cleaning up. To wait for that, call wait_run."
    elif seen.run.park_reason:
        advice = f"It is parked: {seen.run.park_reason}. Tell your user."
    elif seen.run.queue_reason:
        advice = f"It has not begun, as {seen.run.queue_reason}. Tell your user, or call wait_run again."
    elif seen.run.awaiting_input and not seen.run.open_questions:
        advice = "It waits for a message: call send_message, or wait_run if another will send it."
    else:
        advice = "Call wait_run again."
    return _basics(seen.result, ended=False) | {
        "latest_text": seen.result.final_text[-MAX_TEXT_CHARS:],
        "questions": [_question(question) for question in questions[:MAX_QUESTIONS]],
        "next": f"{why_open} {advice}".lstrip(),
    }


def _basics(result: RunResult, ended: bool) -> dict[str, Any]:
    status, spent = STATUSES[result.status], result.total_usage
    figures = ("input_tokens", "output_tokens", "cost_micros", "plain_cost_micros")
    usage = {name: getattr(spent, name) for name in figures}
    return {"run_id": result.run_id, "status": status.value, "ended": ended, "usage": usage}


def _question(question: Question) -> dict[str, Any]:
    answer = "VALUE" if question.kind == QUESTION_KIND_ASK else "--approve"
    command = f"runtree answer {question.question_id} {answer}  # or --refuse"
    return {
        "question_id": question.question_id,
        "kind": QuestionKind.Name(question.kind).removeprefix("QUESTION_KIND_").lower(),
        "agent": question.agent,
        "text": question.text[:MAX_TEXT_CHARS],
        "needs_other_user": question.needs_other_user,
        "command": f"runtree secret put {question.secret}" if question.secret else command,
    }
