"""From a model's replies to a probability for each option.

Whatever falls on no label is shared out evenly. So a model that has not really answered is not confident.
"""

import hashlib
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from runtree_service.agents.decisions.questions import Question

MIN_SHARE = 0.5  # Of the probability, or of the samples, that has to fall on the labels.
FLOOR = 1e-9  # Providers round, and no answer is impossible.
MARKS = " \t\r\n*_`'\"()[].:▁Ġ"  # Around a label. Some servers spell a token's space as their tokenizer does.
PREAMBLE = re.compile(r"(the )?answer( is\b|\W*:)", re.IGNORECASE)
# The label, unless it is the first word of a sentence such as "A customer" or "No idea".
LABEL = re.compile(r"(?!(?:a|no) \w)(-?\w+)(?![\w'-]|[.,]\d)", re.IGNORECASE)


def from_logprobs(question: Question, text: str, tokens: Sequence[Mapping[str, Any]]) -> list[float] | None:
    """None if the first token that is more than a mark was mostly not going to be a label."""
    if not question.has_one_token_labels:
        return None
    places = {label.casefold(): place for place, label in enumerate(question.labels)}
    for token in tokens:
        shares = [0.0] * len(places)
        for other in token["top_logprobs"]:
            place = places.get((other["token"] or "").strip(MARKS).casefold())
            if place is not None and other["logprob"] is not None:
                shares[place] += math.exp(min(other["logprob"], 0))
        said = token["token"].strip(MARKS).casefold()
        if said in places and option_in(question, text) != places[said]:
            return None
        if sum(shares) >= MIN_SHARE:
            return _filled(shares)
        if said:
            return None
    return None


def from_samples(question: Question, texts: Sequence[str]) -> list[float] | None:
    """One more sample is counted as unreadable, since ten alike do not make a certainty."""
    votes = [option_in(question, text) for text in texts]
    if votes.count(None) > len(votes) * (1 - MIN_SHARE):
        return None
    return _filled([votes.count(place) / (len(votes) + 1) for place in range(len(question.options))])


def option_in(question: Question, text: str) -> int | None:
    """The place of the option that a reply begins with the label of, or consists of."""
    text = text.strip(MARKS)
    if preamble := PREAMBLE.match(text):
        text = text[preamble.end() :].strip(MARKS)
    first = LABEL.match(text)
    for said, names in ((text, question.options), (first[1] if first else "", question.labels)):
        if said.casefold() in (known := [name.casefold() for name in names]):
            return known.index(said.casefold())
    return None


def scaled(probabilities: Sequence[float], temperature: float) -> list[float]:
    top = max(probabilities)
    powers = [(max(each, FLOOR) / top) ** (1 / temperature) for each in probabilities]
    total = sum(powers)
    return [each / total for each in powers]


def calibration(temperature: float, basis: str) -> str:
    """The hash covers the temperature too, so one that was changed by hand counts for nothing."""
    return f"{temperature:.3f}@{digest(f'{temperature:.3f} {basis}')}"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _filled(shares: list[float]) -> list[float]:
    total = sum(shares)
    return [(share + max(1 - total, 0) / len(shares)) / max(total, 1) for share in shares]
