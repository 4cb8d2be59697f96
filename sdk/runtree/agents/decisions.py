"""A decision, as Python callers ask for and read it. The server's built-in agent makes it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

from runtree.agents.results import Result
from runtree.agents.specs import Spec
from runtree.errors import refusal

DECIDER = "runtree/decide"
SAMPLES = 10  # By default.
BRIEF_TOKENS = 16  # A reply's cap, which is the least that OpenAI's Responses takes.

Questions = Mapping[str, str | Mapping[str, Any]]


class DecideOptions(TypedDict, total=False):
    """The keyword arguments of `ctx.decide`."""

    min_confidence: float
    samples: int
    model: str
    labels: Mapping[str, str]


@dataclass(frozen=True, kw_only=True)
class Decision:
    """The answer to one question. If it is `by_person`, only its `value` is not the model's."""

    value: Any  # A bool, one of the choices, or a whole number on the scale.
    confidence: float
    probabilities: dict[str, float]
    mean: float | None  # Of a scale.
    source: Literal["logprobs", "samples"]
    calibrated: bool
    by_person: bool
    model: str
    basis: str  # A hash of all that a calibration has to have in common with it.

    def __bool__(self) -> bool:
        raise TypeError("a Decision is neither true nor false: test its `value`")


def spec_of(data: object, questions: Questions, options: DecideOptions) -> Spec:
    params = {"data": data, "questions": questions}
    params |= {name: value for name, value in options.items() if name not in ("model", "labels")}
    return Spec(DECIDER, params=params, model=options.get("model", ""), labels=options.get("labels", {}))


def read(result: Result) -> dict[str, Decision]:
    if error := result.error:
        raise refusal(error.reason, error.message, error.field) from error
    return {name: Decision(**fields) for name, fields in result.value.items()}
