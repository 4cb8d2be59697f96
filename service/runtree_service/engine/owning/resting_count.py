"""Counts resting trees. They belong to no replica, so each answers for an equal share of them."""

import json
from collections import Counter

from runtree_service.domain.tree.tree import Tree
from runtree_service.store.lease import Lease
from runtree_service.store.resting_trees import Tally


def tally_of(tree: Tree) -> Tally:
    statuses = Counter(run.status for run in tree.runs.values() if not run.ended)
    return Tally(tree.root.terms.tenant, json.dumps(sorted(statuses.items())))


class RestingCount:
    """The store's last count, and what this replica has changed since."""

    def __init__(self, lease: Lease) -> None:
        self._lease = lease
        self._trees: Counter[str] = Counter()  # By tenant.
        self._users: Counter[tuple[str, str]] = Counter()
        self._runs: Counter[int] = Counter()  # By status.

    def reset(self, counted: Counter[Tally], by_user: Counter[tuple[str, str]]) -> None:
        self._users = by_user
        self._trees.clear()
        self._runs.clear()
        for tally, trees in counted.items():
            self._add(tally, trees)

    def add(self, tree: Tree, change: int) -> None:
        self._users[tree.root.terms.tenant, tree.root.terms.user] += change
        self._add(tally_of(tree), change)

    def _add(self, tally: Tally, trees: int) -> None:
        self._trees[tally.tenant] += trees
        for status, runs in json.loads(tally.statuses):
            self._runs[status] += runs * trees

    def trees(self) -> float:
        return self._share(self._trees.total())

    def trees_of(self, tenant: str) -> float:
        return self._share(self._trees.get(tenant, 0))

    def trees_of_user(self, tenant: str, user: str) -> float:
        return self._share(self._users[tenant, user])

    def runs(self, status: int) -> float:
        return self._share(self._runs[status])

    def _share(self, count: int) -> float:
        # It may have woken trees that others put to rest after the count.
        return max(count, 0) / (len(self._lease.peers) + 1)
