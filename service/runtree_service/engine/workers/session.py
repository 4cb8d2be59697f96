"""One connected worker: claims runs for it, wherever they live, and follows them on its behalf."""

import secrets
from collections.abc import AsyncGenerator, Awaitable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from runtree.errors import NotFound, RuntreeError, WrongState
from runtree.runs import tree_of
from runtree.v1.action_pb2 import Action
from runtree.v1.run_service_pb2 import FinishRunRequest
from runtree.v1.store_pb2 import Command
from runtree.v1.worker_service_pb2 import ActRequest, RecordedCall, RunUpdate, ServeAgentsRequest
from runtree_service.domain import tracing, views
from runtree_service.domain.calls.calls import Calls
from runtree_service.domain.children.limits import keys_of
from runtree_service.domain.commands import claims
from runtree_service.domain.commands.claims import Claim
from runtree_service.domain.lifecycle import attempts
from runtree_service.domain.rules.rules import Rules
from runtree_service.domain.tree import large
from runtree_service.domain.tree.run import Run
from runtree_service.domain.tree.tree import Tree
from runtree_service.engine.commands import Commands
from runtree_service.engine.reading.reader import Reader, Readers
from runtree_service.engine.running.delivery import outcomes_after
from runtree_service.engine.tasks import Tasks
from runtree_service.engine.values import Values, through_outages
from runtree_service.engine.waiting import Bell
from runtree_service.engine.workers.dispatcher import Connected, Dispatcher
from runtree_service.store import resting_trees
from runtree_service.store.store import Store, unavailable

# After so many rounds of offers, it tries a run that it did not match again: an admin may have answered.
UNFIT_ROUNDS = 3


@dataclass(frozen=True)
class Progress:
    """How much a worker has been told of one run."""

    attempt: int
    originals: Sequence[RecordedCall] = ()  # Until they are sent.
    delivered: int | None = None  # Outcomes sent. None until the run itself is.
    resumes: int = 0
    busy: bool = True  # A run that waits takes no capacity, or parents would starve their own children.


News = list[tuple[str, Progress | None, list[RunUpdate]]]


class Session:
    """Lasts as long as the worker's stream."""

    def __init__(
        self,
        tenant: str,
        request: ServeAgentsRequest,
        dispatcher: Dispatcher,
        commands: Commands,
        readers: Readers,
        store: Store,
        rules: Rules,
    ) -> None:
        self.id = secrets.token_hex(12)
        self._tenant = tenant
        self._request = request
        self._dispatcher = dispatcher
        self._commands = commands
        self._readers = readers
        self._store = store
        self._rules = rules
        self._agents = [agent.name for agent in request.agents]
        self._followed: dict[str, tuple[Reader, dict[str, Progress]]] = {}  # By tree, then by run.
        self._busy = 0
        self._unfit_for: list[str] = []  # Parked runs that its code does not match.
        self._unfit_since = 0
        self._outbox: list[RunUpdate] = []
        self._taken = Bell()
        self._worker = Connected()
        self._bell = self._worker.bell
        self._tasks = Tasks()
        self._broken = False

    async def updates(self) -> AsyncGenerator[list[RunUpdate]]:
        """The first is empty, and says that the worker has its lease. So is news of a drain."""
        dispatcher, store = self._dispatcher, self._store
        try:
            await store.call(dispatcher.workers.join, self.id, self._tenant, self._request.agents)
            dispatcher.connected[self.id] = self._worker
            await dispatcher.read_agents()
            await store.call(resting_trees.wake_parked, store.db, self._tenant)
            looked, told = -1, False
            yield []
            while self.id in dispatcher.connected and not self._broken:
                rung, offers = self._bell.rung, dispatcher.offer_round
                if offers - self._unfit_since > UNFIT_ROUNDS:
                    self._unfit_for, self._unfit_since = [], offers
                wanted = (self._tenant, self._agents)
                self._claim(dispatcher.take(*wanted, self._room, self._unfit_for))
                if self._room and looked != offers:
                    found = await store.call(dispatcher.workers.take, *wanted, self._room, self._unfit_for)
                    looked = looked if found else offers
                    self._claim(found)
                if self._outbox or told != dispatcher.draining:
                    updates, self._outbox, told = self._outbox, [], dispatcher.draining
                    self._taken.ring()
                    yield updates
                await self._bell.wait(rung)
            raise unavailable("the worker's lease is over")
        finally:
            self._tasks.cancel()
            dispatcher.hang_up(self.id, blameless=self._broken or self._worker.draining)

    @property
    def _room(self) -> int:
        if self._dispatcher.draining or self._worker.draining:
            return 0
        return max(self._request.capacity - max(self._busy - self._worker.waiting_runs, 0), 0)

    def _claim(self, run_ids: list[str]) -> None:
        self._busy += len(run_ids)
        for run_id in run_ids:
            self._tasks.start(self._or_break(self._claim_one(run_id)))

    async def _or_break(self, work: Awaitable[None]) -> None:
        try:
            await work
        except RuntreeError:  # A claim may have landed unseen. Ending the lease frees it.
            self._broken = True
        self._bell.ring()

    async def _claim_one(self, run_id: str) -> None:
        try:
            claim = Command(run_id=run_id, claim=True, worker_id=self.id)
            reply = await self._commands.send(claim)
        except (WrongState, NotFound) as refusal:
            if refusal.field == "worker_id":
                self._unfit_for.append(run_id)
            self._busy -= 1
            return
        finally:
            self._dispatcher.put_back(run_id)
        tree_id = tree_of(run_id)
        while tree_id in self._followed and run_id in self._followed[tree_id][1]:
            await self._bell.wait()  # The worker has yet to hear that its last claim of the run is over.
        if tree_id in self._followed:  # One follower per tree, since one that lives elsewhere is read whole.
            reader, runs = self._followed[tree_id]
            runs[run_id] = Progress(reply.attempt, reply.originals)
            reader.look_again()
            return
        reader, runs = self._followed[tree_id] = (
            self._readers.of(tree_id),
            {run_id: Progress(reply.attempt, reply.originals)},
        )
        while runs:
            for changed_id, progress, updates in await reader.until(partial(self._news, runs)):
                self._busy += bool(progress and progress.busy) - runs.pop(changed_id).busy
                if progress:
                    runs[changed_id] = progress
                await self._post(updates)
            self._bell.ring()
        del self._followed[tree_id]

    async def _post(self, updates: list[RunUpdate]) -> None:
        """One run's. Large values are read one at a time, as fast as the worker takes them."""
        is_late = False
        for update in updates:
            if slots := large.left_out(update):
                is_late = True
                while self._outbox:
                    self._bell.ring()
                    await self._taken.wait()
                try:
                    await through_outages(partial(Values(self._store).fill, self._tenant, slots))
                except RuntreeError as error:
                    return await self._fail(update, error)
            update.admitted &= not is_late
            self._outbox.append(update)
        return None

    async def _fail(self, update: RunUpdate, error: RuntreeError) -> None:
        failure = Action(finish=FinishRunRequest(error=error.to_proto()))
        act = ActRequest.Run(run_id=update.run_id, attempt=update.attempt, actions=[failure])
        with suppress(WrongState, NotFound):
            await self._commands.send(Command(run_id=update.run_id, act=act, worker_id=self.id))

    def _news(self, runs: dict[str, Progress], tree: Tree) -> News | None:
        """Changes nothing, since what it sees may not be durable yet."""
        news: News = []
        for run_id, before in runs.items():
            run = tree.runs.get(run_id)
            if run and run[Claim].attempt >= before.attempt:
                after, updates = self._news_of(tree, run, before)
                if after != before:
                    news.append((run_id, after, updates))
            elif tree.has_forgotten(run_id):
                news.append((run_id, None, [RunUpdate(run_id=run_id, attempt=before.attempt, dropped=True)]))
        return news or None

    def _news_of(self, tree: Tree, run: Run, before: Progress) -> tuple[Progress | None, list[RunUpdate]]:
        update, claim = partial(RunUpdate, run_id=run.id, attempt=before.attempt), run[Claim]
        if not claims.needs_worker(run) or claim.attempt != before.attempt or not claim.worker_id:
            return None, [update(dropped=True)]
        if run.paused:
            return replace(before, busy=False), []
        updates = []
        if before.delivered is None:
            updates = [update(recorded=call) for call in views.recorded_calls(run)]
            updates += [update(original=call) for call in before.originals]
            keys, traceparent = keys_of(run.terms, self._rules), tracing.of_steps(run, self._rules)
            updates.append(update(limit_keys=keys, traceparent=traceparent))
            updates[-1].MergeFrom(views.assignment(run))
        elif claim.resumes != before.resumes:
            updates = [update(resumed=True)]
        outcomes, delivered = outcomes_after(before.delivered or 0, run, tree.version)
        updates += [update(outcome=outcome) for outcome in outcomes]
        if updates:
            updates[-1].admitted = attempts.would_admit(tree, run, self._rules)
        return Progress(
            before.attempt,
            (),
            delivered,
            claim.resumes,
            busy=not (run[Calls].waits or attempts.is_halted(run, True)),
        ), updates
