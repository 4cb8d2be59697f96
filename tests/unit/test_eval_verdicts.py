"""The decision of an eval, over thousands of seeded ones."""

import random

import pytest

from runtree_service.cli.evals.outcomes import Outcome
from runtree_service.cli.evals.report import DECIDING, Case, Report
from runtree_service.cli.evals.statistics import compare

GOOD, BAD = Outcome("completed", score=1), Outcome("failed", score=0)
MANY = pytest.param(1000, marks=pytest.mark.slow)


def share_called_worse(evals, runs, old, new):
    """Some tasks are harder than others, for the old and the new alike."""
    worse = 0
    for seed in range(evals):
        draw = random.Random(seed)
        tasks = [(n, draw.random()) for n in range(runs)]
        cases = [Case(str(n), "", old(draw, ease, n), new(draw, ease, n)) for n, ease in tasks]
        worse += Report(cases, DECIDING).verdict == "worse"
    return worse / evals


def coin(draw, ease, n):
    return Outcome("completed" if draw.random() < ease else "failed", score=draw.randint(0, 2))


def skewed(draw, ease, n):
    return Outcome("completed", score=ease + draw.lognormvariate(0, 2))


def mostly_good(draw, ease, n):
    return GOOD if draw.random() < 0.95 else BAD


@pytest.mark.parametrize("evals", [200, MANY])
@pytest.mark.parametrize(("provider", "runs"), [(coin, 100), (skewed, 10), (mostly_good, 100)])
def test_an_unchanged_prompt_is_called_worse_in_at_most_one_eval_in_twenty(evals, provider, runs):
    assert share_called_worse(evals, runs, provider, provider) <= 0.05


@pytest.mark.parametrize("evals", [100, MANY])
def test_a_prompt_that_breaks_a_fifth_of_a_hundred_runs_is_caught(evals):
    def broken(draw, ease, n):
        return BAD if n % 5 == 0 else mostly_good(draw, ease, n)

    assert share_called_worse(evals, 100, mostly_good, broken) >= 0.98


def test_the_interval_holds_the_true_change_about_nineteen_times_in_twenty():
    draw = random.Random(1)
    found = [compare([(0, draw.gauss(3, 1)) for _ in range(12)]) for _ in range(300)]
    assert 0.91 <= sum(each.low <= 3 <= each.high for each in found) / len(found) <= 0.99


@pytest.mark.parametrize(
    ("same", "broken", "diverged", "not_judged", "verdict"),
    [
        (100, 0, 0, 0, "pass"),
        (80, 20, 0, 0, "worse"),
        (99, 0, 0, 1, "partial"),
        (70, 20, 0, 10, "worse"),
        (80, 0, 20, 0, "partial"),
        (98, 0, 2, 0, "pass"),
        (0, 0, 100, 0, "partial"),
        (0, 3, 0, 0, "partial"),
        (0, 7, 0, 0, "worse"),
    ],
)
def test_what_was_not_compared_never_counts_as_passed(same, broken, diverged, not_judged, verdict):
    cases = [Case("", "", GOOD, GOOD)] * same + [Case("", "", GOOD, BAD)] * broken
    cases += [Case("", "", GOOD, diverged="why")] * diverged + [Case("", not_judged="why")] * not_judged
    assert Report(cases).verdict == verdict
