"""Tells a change from noise, in pairs of an old and a new figure."""

import math
import random
from collections.abc import Sequence
from typing import NamedTuple

DRAWS, TAIL = 999, 25  # Each end of an interval is wrong in at most 25 of 1,000 evals.
# With fewer pairs, even if all are worse, that may be chance.
FEWEST = 7


class Difference(NamedTuple):
    """The means, and a 95% interval for the new one less the old."""

    old: float
    new: float
    low: float
    high: float


def compare(pairs: Sequence[tuple[float, float]]) -> Difference:
    """If nothing has changed, each pair could as well be the other way round. So the truth lies among the
    means of random halves, whatever the figures' distribution: this is the sign-flip test, inverted."""
    members: dict[float, int] = {}  # For each difference, the pairs that have it, as bits.
    for n, (old, new) in enumerate(pairs):
        members[new - old] = members.get(new - old, 0) | 1 << n
    draw = random.Random(0).getrandbits  # The same results always get the same verdict.
    halves = (draw(len(pairs)) for _ in range(DRAWS))
    means = sorted(
        sum([by * (half & bits).bit_count() for by, bits in members.items()]) / half.bit_count()
        for half in halves
        if half
    )
    tail = TAIL - (DRAWS - len(means))  # An empty half rules nothing out.
    low, high = (means[tail - 1], means[-tail]) if tail > 0 else (-math.inf, math.inf)
    olds, news = zip(*pairs, strict=True)
    return Difference(sum(olds) / len(pairs), sum(news) / len(pairs), low, high)
