"""One budget for a command that starts many trees."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from runtree import Budget
from runtree.v1.run_pb2 import Usage


class Purse:
    """Each tree gets a share as its own budget, so together they cannot spend more than the whole."""

    def __init__(self, budget: Budget) -> None:
        self.spent = Counter[str]()
        self._limits = {field.name: limit for field, limit in budget.ListFields()}
        self._held = Counter[str]()

    @contextmanager
    def share(self, parts: int, own: Budget) -> Iterator[Budget | None]:
        """Holds one of so many parts of what is left, within a tree's own budget. None if nothing is left."""
        share = {
            name: min((limit - self.spent[name] - self._held[name]) // parts, getattr(own, name) or limit)
            for name, limit in self._limits.items()
        }
        budget = Budget(max_tokens=own.max_tokens, max_cost_micros=own.max_cost_micros)
        budget.MergeFrom(Budget(**share))
        self._held.update(share)
        try:
            yield budget if all(amount > 0 for amount in share.values()) else None
        finally:
            self._held.subtract(share)

    def count(self, used: Usage) -> None:
        self.spent.update(max_tokens=used.input_tokens + used.output_tokens, max_cost_micros=used.cost_micros)
