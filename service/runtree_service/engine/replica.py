"""This server among its peers: it adopts and wakes trees without an owner, and hands its own over."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Awaitable, Iterable
from contextlib import suppress

from eventsourcing.persistence import PersistenceError

from runtree.errors import RuntreeError, Unavailable
from runtree_service.domain.children import holds
from runtree_service.domain.rules.rules import Rules
from runtree_service.engine.owning.idle_trees import IdleTrees
from runtree_service.engine.owning.live import LiveTree
from runtree_service.engine.owning.owner import Owner
from runtree_service.engine.parked import ParkedTrees
from runtree_service.engine.tasks import Tasks
from runtree_service.engine.waiting import Bell
from runtree_service.engine.workers.dispatcher import Dispatcher
from runtree_service.store import orphans, resting_trees
from runtree_service.store.orphans import Orphan
from runtree_service.store.store import Store

log = logging.getLogger("runtree.replica")

# Trees claimed at a time, so that the survivors of a crash share the work.
ADOPTION_BATCH = 100
# Trees taken in a round, so that those which wait again leave memory meanwhile, and other tenants get a turn.
ROUND = 500
HAND_OVER_SECONDS = 3


class Replica:
    """`hints` has a bell for each topic on which other replicas say "look now"."""

    def __init__(
        self,
        owner: Owner,
        store: Store,
        rules: Rules,
        agents: Iterable[str],
        idle_trees: IdleTrees,
        parked: ParkedTrees,
        dispatcher: Dispatcher,
        hints: defaultdict[str, Bell],
        any_hint: Bell,
        tasks: Tasks,
    ) -> None:
        self._owner = owner
        self._store = store
        self._rules = rules
        self._agents = frozenset(agents)
        self._idle_trees = idle_trees
        self._parked = parked
        self._dispatcher = dispatcher
        self._hints = hints
        self._any_hint = any_hint
        self._tasks = tasks
        self._rebalance_seconds = min(1, store.lease.seconds / 5)
        self._is_aborted = False
        self._waking: dict[str, asyncio.Event] = {}  # For commands. Each is set when that is over.
        self._caretaking: set[str] = set()  # Trees whose agents no replica had.
        self._unreadable: set[str] = set()
        self._leaving: set[LiveTree] = set()  # Each is handed over when its calls in flight have settled.
        self._unreleased: list[str] = []  # Handed over, but the store has yet to hear of it.

    async def take_lease(self) -> None:
        """From here on it needs `stop`, even if `start` fails: by then it may be running trees."""
        store = self._store
        await store.call(store.lease.start, asyncio.get_running_loop(), self._owner.drop_all)

    async def start(self) -> None:
        tasks = self._tasks
        tasks.supervise(self._store.writer.run)
        await self._store.call(resting_trees.wake_parked, self._store.db)  # Its code may match theirs.
        await self._rebalance()
        tasks.supervise(self._listen)
        tasks.repeat(self._rebalance, self._hints["trees"], every=self._rebalance_seconds)
        tasks.repeat(self._tidy, Bell(), every=30)

    async def wake(self, tree_id: str) -> None:
        """Loads a resting tree, or has another replica do so. Look again afterwards: either may fail."""
        if tree_id not in self._waking:
            if tree_id in self._owner.trees:
                return
            self._waking[tree_id] = asyncio.Event()
            self._tasks.start(self._wake(tree_id))  # A caller that leaves must not leave it half done.
        await self._waking[tree_id].wait()

    def hand_over_soon(self, live: LiveTree) -> None:
        """Once its calls in flight have settled. Its next owner, which may be this replica, reads it anew."""
        if not live.in_flight.draining:
            log.info("passing the tree on, once its calls have settled", extra={"run_id": live.tree.id})
            live.in_flight.drain(self._hints["trees"].ring)
            self._leaving.add(live)

    def drain(self) -> Awaitable[None]:
        """Starts nothing new from this call on. Done when the calls in flight have settled, durably."""
        self._owner.stopping = True
        busy, settled = [live for live in self._owner.trees.values() if live.in_flight], Bell()

        def on_settled() -> None:
            settled.ring()
            self._hints["trees"].ring()

        async def wait() -> None:
            for live in busy:
                while live.in_flight:
                    await settled.wait()
                with suppress(RuntreeError):  # It is no longer this replica's.
                    await live.committed()

        for live in self._owner.trees.values():
            live.in_flight.drain(on_settled)
        self._hints["trees"].ring()
        return wait()

    def abort(self) -> None:
        """`stop` then hands nothing over: the trees are recovered as after a crash, but with no wait."""
        self._owner.stopping = self._is_aborted = True
        self._owner.drop_all()
        self._tasks.cancel()
        self._store.lease.stop()

    async def stop(self) -> None:
        owner = self._owner
        owner.stopping = True
        with suppress(TimeoutError):
            async with asyncio.timeout(HAND_OVER_SECONDS):
                await asyncio.gather(
                    *(live.hand_over() for live in owner.trees.values()), return_exceptions=True
                )
        owner.drop_all()
        await self._tasks.stop()
        with suppress(RuntreeError):  # Then the lease runs out instead.
            lease = self._store.lease
            await self._store.call(lease.give_up if self._is_aborted else lease.hand_over)

    async def _listen(self) -> None:
        while True:
            with suppress(PersistenceError):
                async for topic in self._store.db.hints():
                    for bell in [self._hints[topic]] if topic else self._hints.values():
                        bell.ring()
                    self._any_hint.ring()
                return
            await asyncio.sleep(0.5)

    async def _tidy(self) -> None:
        # A claim whose answer was lost may have landed after the second look.
        self._owner.may_own_more = True
        self._unreadable.clear()
        await self._store.call(self._store.inbox.tidy)

    async def _wake(self, tree_id: str) -> None:
        store, replica = self._store, self._store.lease.id
        try:
            needs = await store.call(resting_trees.needs, store.db, tree_id)
            if needs is None or tree_id in self._idle_trees.unwritten:
                return
            if needs <= self._agents and not self._owner.stopping:
                await self._claim(replica, [Orphan(tree_id, needs, handed_over=True, resting=True)])
            else:
                await store.call(resting_trees.make_due, store.db, tree_id)
                self._hints["trees"].ring()
        except RuntreeError:
            self._owner.may_own_more = True
        finally:
            self._waking.pop(tree_id).set()

    async def _rebalance(self) -> None:
        """Takes the trees that need an owner, and lets go of those that rest or belong elsewhere."""
        owner, store, lease = self._owner, self._store, self._store.lease
        if not lease.live:
            return
        if owner.stopping:
            await store.call(lease.withdraw)
        replica, peers = lease.id, await store.call(lease.reap)
        if owner.stopping:
            # With nobody to take them, trees stay to the end. Workers' runs are given back first.
            kept = self._dispatcher.trees_with_workers() if any(peers) else owner.trees
            await self._let_go([live for tree_id, live in owner.trees.items() if tree_id not in kept])
            return
        await self._let_go([])  # Or `owned` would list them as trees to resume.
        await self._idle_trees.write()  # Likewise.
        await self._idle_trees.count()
        free = await store.call(orphans.find, store.db, store.clock.now(), ROUND)
        left = self._unreadable | self._parked.to_leave([o.tree_id for o in free])
        free = [o for o in free if o.tree_id not in left]
        # A tree that nobody can run still needs an owner, for its deadlines and to be cancelled.
        mine = [o for o in free if o.needs <= self._agents or not any(o.needs <= peer for peer in peers)]
        del mine[ROUND:]
        try:
            if owner.may_own_more:
                owner.may_own_more = False
                unloaded = set(await store.call(lease.owned)) - owner.trees.keys() - self._waking.keys()
                for tree_id in unloaded:
                    await self._load(replica, tree_id, crashed=True, rested=False)
            for start in range(0, len(mine), ADOPTION_BATCH):
                if owner.stopping:
                    break
                await self._claim(replica, mine[start : start + ADOPTION_BATCH])
            if len(mine) == ROUND:  # There may be more.
                self._hints["trees"].ring()
            await self._pass_on(peers)
            await self._idle_trees.put_to_rest(notice=2 * self._rebalance_seconds)
        except RuntreeError:
            owner.may_own_more = True  # A claim may have gone through without its answer.
            raise

    def _ask_about_held(self, live: LiveTree) -> None:
        for run in [run for run in live.tree.runs.values() if run.paused]:
            live.decide(holds.ask_about_held, run, self._rules)

    async def _claim(self, replica: str, free: list[Orphan]) -> None:
        by_id = {orphan.tree_id: orphan for orphan in free}
        for tree_id in await self._store.call(self._store.lease.claim, replica, list(by_id)):
            await self._load(replica, tree_id, not by_id[tree_id].handed_over, by_id[tree_id].resting)

    async def _load(self, replica: str, tree_id: str, crashed: bool, rested: bool) -> None:
        owner, store = self._owner, self._store
        try:
            tree = await store.call(store.log.tree_to_own, tree_id)
        except Unavailable:
            raise
        except RuntreeError as error:  # It is left to a replica that can read it, and the others go on.
            log.error("cannot adopt the tree: %s", error, extra={"run_id": tree_id})
            self._unreadable.add(tree_id)
            await store.call(store.lease.release, tree_id)
            return
        if owner.stopping:
            self._unreleased.append(tree_id)
        elif tree.live and replica == store.lease.id and tree_id not in owner.trees:
            if rested:
                owner.resting_count.add(tree, -1)
            else:
                log.info("resuming the tree at event %d", tree.version, extra={"run_id": tree_id})
            live = owner.adopt(tree, crashed, rested)
            self._ask_about_held(live)
            if not live.needs <= self._agents:
                self._caretaking.add(tree_id)
            self._hints["inbox"].ring()

    async def _pass_on(self, peers: list[frozenset[str]]) -> None:
        self._caretaking &= self._owner.trees.keys()
        kept = (self._owner.trees[tree_id] for tree_id in self._caretaking)
        wanted = [live for live in kept if any(live.needs <= peer for peer in peers)]
        for live in {*wanted, *self._parked.to_pass_on(self._store.lease.peers)}:
            self.hand_over_soon(live)
        await self._let_go(self._leaving)
        self._leaving = {live for live in self._leaving if live.tree.id in self._owner.trees and live.staying}

    async def _let_go(self, draining: Iterable[LiveTree]) -> None:
        """Hands over those that have nothing in flight."""
        idle = [live for live in draining if live.staying and not live.in_flight]
        await asyncio.gather(*(live.hand_over() for live in idle), return_exceptions=True)
        self._unreleased += [live.tree.id for live in idle]
        if released := self._unreleased[:]:
            await self._store.call(self._store.lease.release, *released)
            del self._unreleased[: len(released)]
