"""What a test says of a decision, as its model would have said it."""

import math
from typing import Any

from runtree_service.agents.decisions.questions import Question, as_text


def delta_for(question: Question, reply: Any) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """A chunk's text and its log-probabilities. Text that is no option stands for the model's own words."""
    if isinstance(reply, str) and reply not in question.options:
        return {"content": reply}, None
    given = reply if isinstance(reply, dict) else {as_text(reply): 1}
    shares = {as_text(value): share for value, share in given.items()}
    rest, others = 1 - sum(shares.values()), [option for option in question.options if option not in shares]
    if shares.keys() - {*question.options} or rest < -1e-6 or (rest > 1e-6 and not others):
        options = ", ".join(question.options)
        raise TypeError(
            f"script a decision as one of {options}, or as probabilities that sum to 1: {reply!r}"
        )
    shares |= {option: rest / len(others) for option in others}
    top: list[dict[str, Any]] = [
        {"token": label, "logprob": math.log(shares[option]), "bytes": None}
        for label, option in zip(question.labels, question.options, strict=True)
        if shares[option] > 0
    ]
    best = max(top, key=lambda each: each["logprob"])
    return {"content": best["token"]}, {"content": [best | {"top_logprobs": top}]}
