"""Takes trees that only wait out of memory. A command or their next deadline loads them again."""

from collections.abc import Callable
from itertools import islice

from runtree_service.clock import Clock
from runtree_service.domain import resting as rules
from runtree_service.domain.tree.tree import SKEW, Tree
from runtree_service.engine.owning.live import LiveTree
from runtree_service.engine.owning.owner import Owner
from runtree_service.engine.owning.resting_count import tally_of
from runtree_service.store import resting_trees
from runtree_service.store.resting_trees import NEVER, Rest
from runtree_service.store.store import Store

# Reading and replaying a tree takes about a second for so many events, or so many bytes.
EVENTS_PER_SECOND, BYTES_PER_SECOND = 5000, 50 * 2**20
# A tree that takes longer than this to wake must have been idle for longer, in proportion.
QUICK_WAKE_SECONDS = 0.02
# With more trees than this in memory, they rest so many times sooner.
CROWD, CROWD_HASTE = 500, 60
BATCH = 500
COUNT_SECONDS = 10


def seconds_to_fold(tree: Tree) -> float:
    return (tree.version - tree.forgotten) / EVENTS_PER_SECOND + tree.bytes / BYTES_PER_SECOND


class IdleTrees:
    """Works only while the replica rebalances, which could otherwise take a tree for one to resume."""

    def __init__(
        self,
        owner: Owner,
        store: Store,
        clock: Clock,
        agents_wait: Callable[[LiveTree], bool],
        after_seconds: float,
    ) -> None:
        self.unwritten: dict[str, Rest] = {}  # Out of memory, but the store has yet to hear of it.
        self._owner = owner
        self._store = store
        self._clock = clock
        self._agents_wait = agents_wait
        self._after_seconds = after_seconds
        self._count_at = 0.0

    async def put_to_rest(self, notice: float) -> None:
        """A tree wakes `notice` seconds before its deadline, and earlier if it is large."""
        trees, now = self._owner.trees, self._clock.now()
        patience = self._after_seconds * 1e6 / (CROWD_HASTE if len(trees) > CROWD else 1)
        for live in [live for live in trees.values() if now - live.tree.now > patience]:
            tree = live.tree
            to_wake = seconds_to_fold(tree)
            if now - tree.now < patience * to_wake / QUICK_WAKE_SECONDS or not live.idle:
                continue
            deadline = rules.next_deadline(tree)
            wakes_at = NEVER if deadline is None else deadline - round((notice + to_wake) * 1e6)
            if (
                wakes_at > now + self._after_seconds * 1e6
                and rules.may_rest(tree)
                and self._agents_wait(live)
            ):
                parked = sum(run.parked is not None for run in tree.runs.values())
                user = tree.root.terms.user
                self.unwritten[tree.id] = Rest(tree.id, tree.version, wakes_at, parked, user, tally_of(tree))
                self._owner.resting_count.add(tree, 1)
                live.rest()
            else:
                live.catch_up()  # So that it is not looked at again before it has been idle anew.
        await self.write()

    async def write(self) -> None:
        store = self._store
        while rests := list(islice(self.unwritten.values(), BATCH)):
            await store.call(resting_trees.write, store.db, store.lease.id, rests, self._clock.now())
            for rest in rests:
                del self.unwritten[rest.tree_id]

    async def count(self) -> None:
        if self._clock.monotonic() > self._count_at:
            self._count_at = self._clock.monotonic() + COUNT_SECONDS
            self._owner.resting_count.reset(*await self._store.call(resting_trees.count, self._store.db))
            await self._store.call(resting_trees.wake_rested_after, self._store.db, self._clock.now() + SKEW)
