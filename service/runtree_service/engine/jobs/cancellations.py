"""The job that cancels many roots."""

from collections.abc import Awaitable, Callable
from functools import partial

from runtree.v1.run_service_pb2 import CancelRunRequest
from runtree.v1.store_pb2 import Command, JobOrder
from runtree_service.domain.jobs import CANCEL_RUNS
from runtree_service.engine.commands import Commands
from runtree_service.engine.jobs.frame import Job, Kind
from runtree_service.engine.reading.reader import Readers


class Cancellations:
    """It does not wait for the runs' clean-ups."""

    def __init__(self, readers: Readers, commands: Commands, wake: Callable[[str], Awaitable[None]]) -> None:
        self._readers = readers
        self._commands = commands
        self._wake = wake

    def kinds(self) -> dict[str, Kind]:
        return {CANCEL_RUNS: Kind(self._cancel_all)}

    async def _cancel_all(self, job: Job, order: JobOrder) -> None:
        job.count("trees", 0)
        async for page in job.pages(order):
            await job.stop_each(page, partial(self._cancel, job, order.include_detached))

    async def _cancel(self, job: Job, include_detached: bool, tree_id: str) -> None:
        if not job.dry_run:
            await self._wake(tree_id)  # Or a resting tree would be read twice.
        if not include_detached and await self._readers.of(tree_id).read(lambda tree: bool(tree.root.result)):
            return
        if job.dry_run:
            job.show("run_ids", [tree_id])
        else:
            cancel = CancelRunRequest(include_detached=include_detached)
            await self._commands.send(Command(run_id=tree_id, cancel=cancel))
        job.count("trees", 1)
