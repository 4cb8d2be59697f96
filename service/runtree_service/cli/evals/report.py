"""An eval's verdict, and the words and JSON that give it."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from runtree_service.cli.evals.outcomes import Outcome
from runtree_service.cli.evals.statistics import FEWEST, Difference, compare
from runtree_service.cli.render import counted, one_line

PASS, WORSE, PARTIAL = "pass", "worse", "partial"
EXIT_CODES = {PASS: 0, WORSE: 1, PARTIAL: 3}
FIGURES: dict[str, Callable[[Outcome], float | None]] = {
    "completed": lambda outcome: outcome.status == "completed",
    "score": lambda outcome: outcome.score,
    "tool_calls": lambda outcome: len(outcome.tool_calls),
    "tokens": lambda outcome: outcome.tokens,
    "cost_micros": lambda outcome: outcome.cost_micros,
}
# Each is called worse by chance in at most 2.5% of evals, and so one of the two in at most 5%.
DECIDING = ("completed", "score")
SHOWN_CASES, SHOWN_CHARS = 20, 120


@dataclass
class Case:
    """One recorded run, and its rehearsal."""

    run_id: str
    title: str = ""
    old: Outcome = field(default_factory=Outcome)
    new: Outcome = field(default_factory=Outcome)
    diverged: str = ""
    not_judged: str = ""


class Report:
    """The new is worse if the whole interval of a deciding figure is below zero."""

    def __init__(self, cases: Sequence[Case], figures: Sequence[str] = tuple(FIGURES)) -> None:
        self.cases = cases
        self.not_judged = [case for case in cases if case.not_judged]
        self.diverged = [case for case in cases if case.diverged and not case.not_judged]
        self.compared = [case for case in cases if not (case.diverged or case.not_judged)]
        pairs = {name: self._pairs(name) for name in figures}
        self.differences = {name: compare(each) for name, each in pairs.items() if each}
        self.verdict, self.reason = self._decide()

    def _pairs(self, name: str) -> list[tuple[float, float]]:
        both = ((FIGURES[name](case.old), FIGURES[name](case.new)) for case in self.compared)
        return [(old, new) for old, new in both if old is not None and new is not None]

    def _decide(self) -> tuple[str, str]:
        deciding = [name for name in DECIDING if name in self.differences]
        missing = f"{len(self.not_judged):,} of {counted(len(self.cases), 'run')} could not be judged"
        if worse := [name for name in deciding if self.differences[name].high < 0]:
            partial = f". The report is partial: {missing}" * bool(self.not_judged)
            return WORSE, f"lower by more than noise: {' and '.join(worse)}{partial}"
        if self.not_judged:
            return PARTIAL, missing
        if len(self.compared) < FEWEST:
            return (
                PARTIAL,
                f"{counted(len(self.compared), 'run')} compared, and it takes {FEWEST} to tell anything",
            )
        if self.diverged and any(self._would_be_worse(name) for name in deciding):
            return (
                PARTIAL,
                f"{counted(len(self.diverged), 'run')} diverged, and may be failures",
            )
        despite = ", even if the diverged runs are failures" * bool(self.diverged)
        return PASS, f"the new is not worse by more than noise{despite}"

    def _would_be_worse(self, name: str) -> bool:
        """Each diverged run takes the lowest figure that there is."""
        pairs = self._pairs(name)
        lowest = 0 if name == "completed" else min(map(min, pairs))
        usual = self.differences[name].old  # The originals of diverged runs are not scored.
        olds = (FIGURES[name](case.old) for case in self.diverged)
        return compare([*pairs, *((usual if old is None else old, lowest) for old in olds)]).high < 0

    def as_json(self) -> dict[str, Any]:
        differences = {
            name: {key: value if math.isfinite(value) else None for key, value in each._asdict().items()}
            for name, each in self.differences.items()
        }
        groups = {"compared": self.compared, "diverged": self.diverged, "not_judged": self.not_judged}
        cases = {name: [asdict(case) for case in group] for name, group in groups.items()}
        return {"verdict": self.verdict, "reason": self.reason, "differences": differences, **cases}

    def lines(self) -> Iterator[str]:
        changed = [case for case in self.compared if _standing(case.old) != _standing(case.new)]
        changed.sort(key=lambda case: _standing(case.new) > _standing(case.old))
        yield from _section("changed", changed, lambda c: [f"old: {_side(c.old)}", f"new: {_side(c.new)}"])
        yield from _section("diverged", self.diverged, lambda case: [case.diverged])
        for why, count in Counter(case.not_judged for case in self.not_judged).most_common(SHOWN_CASES):
            yield f"not judged, {counted(count, 'run')}: {one_line(why)}"
        if self.differences:
            title = f"mean of {len(self.compared):,}"
            yield f"{title:<14}{'old':>12}{'new':>12}{'change':>12}   95% interval"
            yield from (_row(name, each) for name, each in self.differences.items())
        yield f"{self.verdict}: {self.reason}"


def _standing(outcome: Outcome) -> tuple[bool, float]:
    return outcome.status == "completed", outcome.score or 0


def _section(name: str, cases: Sequence[Case], details: Callable[[Case], list[str]]) -> Iterator[str]:
    if cases:
        yield f"{name}, {counted(len(cases), 'run')}" + " (--json has all)" * (len(cases) > SHOWN_CASES)
        for case in cases[:SHOWN_CASES]:
            yield f"  {case.run_id}  {one_line(case.title)}"
            yield from (f"    {one_line(line)}" for line in details(case))
        yield ""


def _side(outcome: Outcome) -> str:
    tools = ", ".join(call["name"] for call in outcome.tool_calls)[:SHOWN_CHARS]
    facts = [outcome.status, f"score {outcome.score:g}" if outcome.score is not None else "", tools]
    said = outcome.error or outcome.answer or str(outcome.structured or "")
    return f"{'; '.join(filter(None, facts))}: {said[:SHOWN_CHARS]}"


def _row(name: str, each: Difference) -> str:
    figures = f"{each.old:>12,.2f}{each.new:>12,.2f}{each.new - each.old:>+12,.2f}"
    return f"{name:<14}{figures}   {each.low:+,.2f} to {each.high:+,.2f}"
