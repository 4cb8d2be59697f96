"""The composition root: builds an engine from its settings, and takes it down again."""

import asyncio
import logging
import os
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from types import ModuleType
from typing import NamedTuple, cast

from google.protobuf.descriptor import ServiceDescriptor

from runtree.v1 import agent_service_pb2, run_service_pb2, schedule_service_pb2, worker_service_pb2
from runtree.v1.model_call_pb2 import GetModelCallResponse
from runtree_service import files, schemas
from runtree_service.agents.batches.courier import Courier
from runtree_service.agents.batches.results import BatchResults
from runtree_service.agents.catalog import Catalog, build_catalog
from runtree_service.agents.folder import Folder, read_folder
from runtree_service.agents.sandbox.patches import patch
from runtree_service.agents.sandbox.sandbox import open_sandbox
from runtree_service.agents.sandbox.tools import sandbox_tools
from runtree_service.agents.tools.registry import open_tools
from runtree_service.api.agents import AgentService
from runtree_service.api.auth import Authenticator
from runtree_service.api.bulk import BulkService
from runtree_service.api.callers import CallerService
from runtree_service.api.deleting import DeletionService
from runtree_service.api.diffs import DiffService
from runtree_service.api.engine import Engine
from runtree_service.api.files import FileService
from runtree_service.api.gate import Gate
from runtree_service.api.jobs import JobStarts
from runtree_service.api.model_calls import EventsOf, ModelCallService
from runtree_service.api.pressure import Pressure
from runtree_service.api.runs import RunService
from runtree_service.api.schedules import ScheduleService
from runtree_service.api.secrets import SecretService, WorkerSecretService
from runtree_service.api.talk import TalkService
from runtree_service.api.usage import UsageService
from runtree_service.api.workers import WorkerService
from runtree_service.clock import Clock
from runtree_service.domain.jobs import JOBS
from runtree_service.doors.opening import Server, Supervisor, open_doors
from runtree_service.engine.commands import Commands
from runtree_service.engine.continuing import NewSegments
from runtree_service.engine.daily_caps import DailyCaps
from runtree_service.engine.forks import Forks
from runtree_service.engine.garbage import GarbageCollector
from runtree_service.engine.jobs.cancellations import Cancellations
from runtree_service.engine.jobs.deletions import Deletions
from runtree_service.engine.jobs.frame import Jobs
from runtree_service.engine.jobs.retries import Retries
from runtree_service.engine.limits import SharedLimits
from runtree_service.engine.owning.idle_trees import IdleTrees
from runtree_service.engine.owning.live import Listener, LiveTree
from runtree_service.engine.owning.owner import Owner
from runtree_service.engine.owning.resting_count import RestingCount
from runtree_service.engine.owning.snapshots import Snapshots
from runtree_service.engine.parked import ParkedTrees
from runtree_service.engine.queued_turns import QueuedTurns
from runtree_service.engine.reading.copies import Copies
from runtree_service.engine.reading.feed import Feed
from runtree_service.engine.reading.past import PastRuns
from runtree_service.engine.reading.projector import Projector
from runtree_service.engine.reading.reader import Readers
from runtree_service.engine.reading.watches import Watches
from runtree_service.engine.replica import Replica
from runtree_service.engine.retention import Retention
from runtree_service.engine.run_queues import RunQueues
from runtree_service.engine.running.crash_isolation import CrashIsolation
from runtree_service.engine.running.execution import Runner
from runtree_service.engine.running.launcher import Launcher
from runtree_service.engine.scheduler import Scheduler
from runtree_service.engine.secret_questions import SecretQuestions
from runtree_service.engine.secrets import SecretFinder
from runtree_service.engine.starts import Starts
from runtree_service.engine.tasks import Tasks
from runtree_service.engine.values import Values
from runtree_service.engine.waiting import Bell
from runtree_service.engine.workers.dispatcher import Dispatcher
from runtree_service.settings import Settings
from runtree_service.store.deliveries import Deliveries
from runtree_service.store.faults import explaining_outages
from runtree_service.store.migrations import open_database
from runtree_service.store.secrets import Keys, Secrets
from runtree_service.store.store import Store
from runtree_service.telemetry.metrics import Metrics, commit_histogram
from runtree_service.telemetry.switch import traces_wanted

log = logging.getLogger("runtree")


class Insides(NamedTuple):
    """The parts that an `Insider` may use."""

    store: Store
    owner: Owner
    launcher: Launcher
    queues: RunQueues


class Insider(Listener):
    """An app's or a simulation's way into the engine. It hears of each commit first."""

    def around(self, runner: Runner) -> Runner:
        return runner

    def enter(self, insides: Insides) -> None:
        """The engine is made, and has yet to start."""


async def open_catalog(settings: Settings, stack: AsyncExitStack, folder: Folder | None = None) -> Catalog:
    schemas.allowance.limit = settings.max_schema_seconds
    folder = folder or read_folder(settings.agents)
    sandbox = await stack.enter_async_context(open_sandbox(settings)) if settings.sandbox else None
    tools = await open_tools(
        folder, settings, stack, sandbox_tools(sandbox, folder.places()) if sandbox else ()
    )
    return replace(build_catalog(folder, tools, settings), listeners=[sandbox] if sandbox else [])


@asynccontextmanager
async def open_engine(
    settings: Settings,
    clock: Clock | None = None,
    folder: Folder | None = None,
    start: bool = True,
    insider: Insider | None = None,
) -> AsyncIterator[Engine]:
    """Runs a replica on the running loop, and listens on no socket. Leaving the block does not drain."""
    auth = Authenticator(settings)
    async with AsyncExitStack() as stack:
        folder = await stack.enter_async_context((folder or read_folder(settings.agents)).alive())
        catalog = await open_catalog(settings, stack, folder)
        for warning in catalog.warnings:
            log.warning("%s", warning)
        if catalog.model_runtime.wanted:
            await catalog.model_runtime.load()
        engine = _assemble(settings, clock or Clock(), catalog, auth, stack, insider)
        if start:
            await engine.start()
        yield engine


@asynccontextmanager
async def serve(
    settings: Settings,
    clock: Clock | None = None,
    folder: Folder | None = None,
    supervisor: Supervisor | None = None,
) -> AsyncIterator[Server]:
    """The doors start the engine, so a server that cannot have its ports upgrades and runs nothing."""
    async with (
        open_engine(settings, clock, folder, start=False) as engine,
        open_doors(engine, supervisor) as server,
    ):
        yield server


def _assemble(
    settings: Settings,
    clock: Clock,
    catalog: Catalog,
    auth: Authenticator,
    stack: AsyncExitStack,
    insider: Insider | None,
) -> Engine:
    """Makes each part from those above it. `stack` takes them down again."""
    rules, tasks = catalog.rules, Tasks()
    trees: dict[str, LiveTree] = {}  # Only the owner changes it.
    hints: defaultdict[str, Bell] = defaultdict(Bell)  # By the topic on which other replicas say "look now".
    agents = [*catalog.runners, *JOBS]
    log_grew, commit_times = Bell(), commit_histogram()

    def on_commit(seconds: float) -> None:
        log_grew.ring()
        commit_times.observe(seconds)

    keys = Keys(settings.secrets_key.get_secret_value())
    db = open_database(settings.db, timeout=settings.db_timeout_seconds)
    with explaining_outages():
        store = Store(
            db,
            clock,
            settings.lease_seconds,
            agents,
            settings.max_commit_bytes,
            on_commit,
            settings.blobs,
        )
    stack.callback(store.close)
    secrets = Secrets(db, keys)
    finder = SecretFinder(store, secrets)

    # Reading.
    feed, projector = Feed(store), Projector(store, log_grew)
    garbage = GarbageCollector()
    copies = Copies(store, garbage, tasks)
    readers = Readers(trees, store, feed, copies)
    past, watches = PastRuns(projector, rules, clock), Watches(store, projector)

    # What acts on commits.
    caps = DailyCaps(store, projector, rules, clock)
    limits = SharedLimits(settings.limits, store, hints["limits"])
    queues = RunQueues(settings.limits, trees, store, hints["queues"])
    batches = BatchResults(trees, store, rules, hints["batch_results"], hints["batch_calls"])
    permits, isolation = settings.permits(settings.max_concurrent_steps), CrashIsolation(settings, clock)
    jobs = Jobs(store, projector, tasks)
    runners = {**catalog.runners, **dict.fromkeys(JOBS, jobs.run)}
    runners = {name: insider.around(each) if insider else each for name, each in runners.items()}
    launcher = Launcher(
        runners, rules, past, readers, caps, permits, store, isolation, limits, finder, garbage
    )
    dispatcher = Dispatcher(trees, store, rules, isolation, hints, tasks)
    parked, resting_count = ParkedTrees(clock), RestingCount(store.lease)
    streams: Counter[str] = Counter()  # Open ones, by tenant.
    pressure = Pressure(settings.max_start_wait_seconds, lambda: owner.uncommitted_trees, clock, tasks)
    metrics = Metrics(
        trees, resting_count, store, projector, permits, streams, commit_times, lambda: pressure.refusals
    )
    listeners: list[Listener] = [caps, copies, garbage, parked, feed, isolation, launcher, dispatcher]
    listeners += [QueuedTurns(readers), queues, batches, Snapshots(store, tasks), jobs, metrics, pressure]
    listeners += catalog.listeners
    if insider:
        listeners.insert(0, insider)
    if traces_wanted(os.environ):
        from runtree_service.telemetry.traces import Traces

        rules.tracing = traces = Traces()
        listeners.insert(listeners.index(launcher), traces)  # Which ends the calls that a crash left open.
        stack.push_async_callback(traces.stop)  # After the replica's last commit.
    webhook = None
    if settings.webhook.url or any(table.webhook for table in settings.tenants.values()):
        from runtree_service.doors.webhook import Webhook

        webhook = Webhook(settings, store, projector, tasks)
        stack.push_async_callback(webhook.close)

    # Owning.
    owner = Owner(trees, resting_count, [*listeners, NewSegments()], store, clock, settings)
    if insider:
        insider.enter(Insides(store, owner, launcher, queues))

    def only_waits(live: LiveTree) -> bool:
        return launcher.agents_wait(live) and queues.may_rest(live) and batches.may_rest(live)

    idle = IdleTrees(owner, store, clock, only_waits, settings.rest_after_seconds)
    replica = Replica(owner, store, rules, agents, idle, parked, dispatcher, hints, log_grew, tasks)
    forks = Forks(store, readers, projector, rules)
    starts = Starts(owner, store, readers, forks, rules, clock)
    commands = Commands(
        owner, store, readers, past, caps, rules, replica.wake, replica.hand_over_soon, hints["reply"], tasks
    )
    jobs.kinds |= Deletions(store, commands, projector).kinds()
    jobs.kinds |= Retries(store, readers, starts, forks, owner, rules).kinds()
    jobs.kinds |= Cancellations(readers, commands, replica.wake).kinds()
    scheduler = Scheduler(starts, commands, readers, store, projector, rules, clock, tasks)
    secret_questions = SecretQuestions(commands, projector, db)

    file_service = FileService(store, readers, dispatcher)
    apis: dict[ServiceDescriptor, list[object]] = {
        _service(run_service_pb2): [
            RunService(starts, commands, readers, projector, watches, past, rules),
            TalkService(commands, readers, projector),
            UsageService(projector, rules, clock, settings.max_usage_rows),
            ModelCallService(readers, store, _recall),
            SecretService(store, secrets, secret_questions),
            CallerService(),
            DiffService(readers, store, patch),
            file_service,
            DeletionService(JobStarts(starts, readers, store)),
            BulkService(JobStarts(starts, readers, store), rules),
        ],
        _service(agent_service_pb2): [AgentService(dispatcher, rules)],
        _service(worker_service_pb2): [
            WorkerService(dispatcher, commands, readers, store, rules, limits, file_service),
            WorkerSecretService(finder, dispatcher, commands, readers),
        ],
        _service(schedule_service_pb2): [
            ScheduleService(scheduler, store, projector, rules, clock, settings.max_tenant_schedules)
        ],
    }
    gate = Gate(
        apis,
        auth.caller,
        store.require_available,
        streams,
        settings.max_tenant_streams,
        pressure,
        settings.tenant_share(),
        file_service.check_named,
        Values(store),
    )
    started = False

    async def start() -> None:
        nonlocal started
        if started:
            return
        started = True
        await dispatcher.read_agents()  # Before any tree resumes, since it may spawn one of them at once.
        await replica.take_lease()
        stack.push_async_callback(replica.stop)
        await store.call(secrets.require_readable)  # An older store has the table only from here on.
        await store.call(clock.follow, store.log.time)
        await replica.start()
        tasks.repeat(lambda: store.call(clock.follow, store.log.time), Bell(), every=5)
        tasks.supervise(projector.run)
        tasks.supervise(lambda: projector.search_index.run(projector.moved))
        tasks.supervise(garbage.run)
        tasks.repeat(store.sweep_blobs, Bell(), every=3600)
        tasks.repeat(watches.wake, projector.moved, every=2)
        tasks.repeat(commands.answer_inbox, hints["inbox"], every=1)
        tasks.repeat(lambda: feed.tail(trees), hints["log"], every=0.5, rest=0.005)
        copies.start(watched=feed)
        caps.start(tasks)
        scheduler.start()
        if keys.ids:
            secret_questions.start(tasks)
        jobs.start()
        days = {name: table.retention_days for name, table in settings.tenants.items()}
        Retention(store, rules, settings.retention_days, days).start(tasks)
        limits.start(tasks)
        queues.start(tasks, replica.wake)
        batches.start(tasks, replica.wake, settings.batch_poll_seconds)
        Courier(settings, store, finder, tasks, hints["batch_results"], hints["batch_calls"]).start()
        dispatcher.start()
        stack.push_async_callback(dispatcher.stop)
        await store.call(Deliveries(store.log).switch_ends, bool(webhook and webhook.posts_ends))
        if webhook:
            await webhook.start()

    return Engine(
        settings,
        gate,
        auth,
        metrics,
        start,
        healthy=lambda: store.available and not owner.stopping and files.can_open(),
        drain=lambda: asyncio.gather(replica.drain(), dispatcher.drain(), limits.drain()),
        abort=replica.abort,
        dismiss_workers=dispatcher.stop,
    )


async def _recall(events_of: EventsOf, run_id: str, sequence: int) -> GetModelCallResponse:
    from runtree_service.agents.model.recollection import recall  # Slow to import.

    return await recall(events_of, run_id, sequence)


def _service(module: ModuleType) -> ServiceDescriptor:
    [service] = module.DESCRIPTOR.services_by_name.values()
    return cast(ServiceDescriptor, service)
