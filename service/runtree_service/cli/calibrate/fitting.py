"""Fits a temperature, and measures how well probabilities match what is so."""

import math
from collections import defaultdict
from collections.abc import Sequence

from runtree_service.agents.decisions.figures import scaled

COLDEST, HOTTEST, BINS = 0.05, 50, 10

Judged = tuple[Sequence[float], int]  # Each option's probability, and the place of the right one.


def fit(cases: Sequence[Judged]) -> float:
    """Each answer is doubted a little, or cases that are all right would make the model certain."""
    low, high, doubt = math.log(COLDEST), math.log(HOTTEST), 1 / (len(cases) + 2)
    while high - low > 1e-4:  # The loss has a single low point.
        left, right = (2 * low + high) / 3, (low + 2 * high) / 3
        if _loss(cases, math.exp(left), doubt) < _loss(cases, math.exp(right), doubt):
            high = right
        else:
            low = left
    return round(math.exp(low), 3)


def measure(cases: Sequence[Judged], temperature: float) -> dict[str, float]:
    right, gaps = 0, defaultdict[int, float](float)
    for probabilities, answer in cases:
        confidence = max(shares := scaled(probabilities, temperature))
        right += (is_right := shares.index(confidence) == answer)
        gaps[min(int(confidence * BINS), BINS - 1)] += confidence - is_right
    return {
        "accuracy": right / len(cases),
        "calibration_error": sum(map(abs, gaps.values())) / len(cases),
        "log_loss": _loss(cases, temperature, 0),
    }


def _loss(cases: Sequence[Judged], temperature: float, doubt: float) -> float:
    total = 0.0
    for probabilities, answer in cases:
        logs = [math.log(share) for share in scaled(probabilities, temperature)]
        total -= (1 - doubt) * logs[answer] + doubt * (sum(logs) - logs[answer]) / (len(logs) - 1)
    return total / len(cases)
