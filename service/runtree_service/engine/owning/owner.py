"""All the trees that this replica owns."""

import secrets
from collections import Counter
from collections.abc import Callable, Sequence

from runtree.errors import Unavailable, refusal
from runtree.v1.event_pb2 import Spawned
from runtree_service.clock import Clock
from runtree_service.domain.children import family
from runtree_service.domain.fold import fold
from runtree_service.domain.forks import forking
from runtree_service.domain.forks.originals import Original
from runtree_service.domain.jobs import CANCEL_RUNS
from runtree_service.domain.lifecycle import wall
from runtree_service.domain.rules import tenants
from runtree_service.domain.tree.tree import Tree
from runtree_service.engine.capacity import Capacity
from runtree_service.engine.owning.live import Listener, LiveTree
from runtree_service.engine.owning.resting_count import RestingCount
from runtree_service.engine.values import Values
from runtree_service.store.mapper import Entry
from runtree_service.store.store import Store, unavailable


class Owner(Listener):
    """Creates new trees and adopts stored ones. Whatever acts on their commits is in `listeners`."""

    def __init__(
        self,
        trees: dict[str, LiveTree],
        resting_count: RestingCount,
        listeners: Sequence[Listener],
        store: Store,
        clock: Clock,
        capacity: Capacity,
    ) -> None:
        self.trees = trees
        self.resting_count = resting_count
        self.uncommitted_trees = 0  # New trees that wait for their first commit.
        self.stopping = False
        self.takes_starts_to_the_end = False  # While it stops, they are only recorded, for the next owner.
        self.may_own_more = False  # The store may list trees as this replica's that are not in memory.
        self._listeners = [self, *listeners]
        self._store = store
        self._values = Values(store)
        self._clock = clock
        self._capacity = capacity
        self._per_tenant: Counter[str] = Counter()
        self._per_user: Counter[tuple[str, str]] = Counter()

    def require_open(self) -> None:
        if self.stopping and not self.takes_starts_to_the_end:
            raise unavailable("the server is shutting down")
        self._store.require_available()

    def has_room_to_spare(self, tenant: str) -> bool:
        """For jobs, which leave the last tenth of a tenant's trees to its other callers."""
        return not tenants.is_crowded(self._capacity.max_tenant_trees, self._trees_of(tenant))

    async def create_tree(
        self, root: Spawned, claims: Callable[[str], Sequence[Entry]], sources: Sequence[Original] = ()
    ) -> str | None:
        """Commits a new tree together with its claim on a key or slot. None if another got the claim."""
        self.require_open()
        self._require_room(root)
        # Ids that rise with time keep the indexes' inserts together.
        tree = fold(f"{self._clock.now() // 1000:011x}{secrets.token_hex(7)}"[:24])
        live = self._enliven(tree)
        if self.stopping:
            live.in_flight.drain(lambda: None)
        live.append_with(claims(tree.id))
        if sources:
            live.decide(forking.begin, root, sources)
        else:
            live.decide(family.begin, None, root)
        self._keep(live)
        self.uncommitted_trees += 1
        try:
            await live.committed_soon()
        except Unavailable:
            if live.lost_its_claim:
                return None
            raise
        finally:
            self.uncommitted_trees -= 1
        return tree.id

    def adopt(self, tree: Tree, crashed: bool, rested: bool) -> LiveTree:
        """Goes on from where the log ends."""
        live = self._enliven(tree)
        self._keep(live)
        if not rested:
            wall.excuse_outage(tree, self._clock.now())
        live.catch_up()
        live.tell(lambda listener: listener.adopted(live, crashed))
        return live

    def drop_all(self) -> None:
        for live in list(self.trees.values()):
            live.close(lost=True)

    def dropped(self, live: LiveTree) -> None:
        if self.trees.get(live.tree.id) is live and (live.lost or not live.tree.live):
            del self.trees[live.tree.id]
            self._count(live.tree.root.terms, -1)
            self.may_own_more |= live.lost and live.durable > 0

    def _enliven(self, tree: Tree) -> LiveTree:
        return LiveTree(
            tree,
            self._store.writer,
            self._clock,
            self._capacity.deltas_per_second,
            self._listeners,
            self._values,
        )

    def _keep(self, live: LiveTree) -> None:
        self.trees[live.tree.id] = live
        self._count(live.tree.root.terms, 1)

    def _count(self, root: Spawned, change: int) -> None:
        self._per_tenant[root.tenant] += change
        self._per_user[user := (root.tenant, root.user)] += change
        if not self._per_user[user]:
            del self._per_user[user]

    def _trees_of(self, tenant: str) -> float:
        return self._per_tenant[tenant] + self.resting_count.trees_of(tenant)

    def _require_room(self, root: Spawned) -> None:
        if self.has_room_to_spare(root.tenant):
            return
        own = self._per_user[root.tenant, root.user] + self.resting_count.trees_of_user(
            root.tenant, root.user
        )
        if root.spec.agent == CANCEL_RUNS:  # It is how a user gets rid of too many.
            own = 0
        limit, taken = self._capacity.max_tenant_trees, self._trees_of(root.tenant)
        if why := tenants.why_no_room("unfinished trees", "max_tenant_trees", limit, taken, own):
            raise refusal("TENANT_LIMIT", why)
