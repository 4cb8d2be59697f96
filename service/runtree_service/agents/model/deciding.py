"""The tool with which a model agent starts a decision."""

from typing import Any

from pydantic_ai.tools import ToolDefinition

from runtree.agents.decisions import DECIDER
from runtree_service.domain.rules.rules import DECIDE_TOOL

DESCRIPTION = (
    "Judges some data, and gives the probability of each possible answer to each question. A question asks "
    "for yes or no, unless it has choices or a scale. The probabilities are not calibrated."
)
QUESTION = {
    "question": {"type": "string"},
    "choices": {"type": "array", "items": {"type": "string"}},
    "scale": {"type": "array", "items": {"type": "integer"}, "description": "The lowest and highest score."},
}


def definition(may_ask: bool) -> ToolDefinition:
    question = {"type": "object", "properties": QUESTION, "required": ["question"]}
    properties = {
        "data": {"type": "string", "description": "All that the questions are about."},
        "questions": {"type": "array", "items": question},
    }
    if may_ask:
        properties["min_confidence"] = {"type": "number", "description": "Below this, a person answers."}
    required = ["data", "questions"]
    schema = {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
    return ToolDefinition(
        name=DECIDE_TOOL, description=DESCRIPTION, parameters_json_schema=schema, strict=False
    )


def as_spawn(arguments: dict[str, Any], model: str) -> dict[str, Any]:
    """The arguments of `spawn_agents`. Questions are named by their numbers."""
    questions = {
        str(number): {key: question[key] for key in QUESTION if question.get(key)}
        for number, question in enumerate(arguments["questions"], 1)
    }
    child = {"agent": DECIDER, "params": arguments | {"questions": questions}, "model": model}
    return {"agents": [child], "max_concurrency": 1}
