"""RunService's retries and cancels of many trees."""

from runtree.errors import refusal
from runtree.runs import ENDED
from runtree.v1 import run_service_pb2 as rpc
from runtree.v1.run_pb2 import RUN_STATUS_FAILED, RUN_STATUS_TIMED_OUT, RunStatus
from runtree.v1.store_pb2 import JobOrder
from runtree_service.api.gate import needs
from runtree_service.api.jobs import JobStarts
from runtree_service.domain.commands.access import WRITE, Caller
from runtree_service.domain.jobs import CANCEL_RUNS, RETRY_RUNS
from runtree_service.domain.rules import checks
from runtree_service.domain.rules.rules import Rules

DEFAULT_CONCURRENCY, MAX_CONCURRENCY = 100, 1000
LIVE = [status for status in RunStatus.values() if status and status not in ENDED]


class BulkService:
    """One handler per RPC."""

    def __init__(self, jobs: JobStarts, rules: Rules) -> None:
        self._jobs = jobs
        self._rules = rules

    @needs(WRITE)
    async def retry_runs(self, request: rpc.RetryRunsRequest, caller: Caller) -> rpc.RetryRunsResponse:
        async def order() -> JobOrder:
            if request.max_concurrency > MAX_CONCURRENCY:
                raise refusal("INVALID_FIELD", f"must be at most {MAX_CONCURRENCY:,}", "max_concurrency")
            made = await self._which(request, caller)
            if (
                made.HasField("filter") and not made.filter.statuses
            ):  # Somebody wanted a cancelled run to end.
                made.filter.statuses.extend([RUN_STATUS_FAILED, RUN_STATUS_TIMED_OUT])
            made.max_concurrency = request.max_concurrency or DEFAULT_CONCURRENCY
            if request.model:
                checks.name(request.model, "model")
                made.retry.model = self._rules.models.resolve(request.model)
            if request.HasField("budget"):
                made.retry.budget.CopyFrom(request.budget)
            if request.HasField("max_wall_seconds"):
                made.retry.max_wall_seconds = request.max_wall_seconds
            return made

        accepted = await self._jobs.start(RETRY_RUNS, request, caller, caller.user, order)
        return rpc.RetryRunsResponse(run_id=accepted.run_id, deduplicated=accepted.deduplicated)

    @needs(WRITE)
    async def cancel_runs(self, request: rpc.CancelRunsRequest, caller: Caller) -> rpc.CancelRunsResponse:
        async def order() -> JobOrder:
            made = await self._which(request, caller)
            made.include_detached = request.include_detached
            if made.HasField("filter") and not (made.filter.statuses or made.include_detached):
                made.filter.statuses.extend(LIVE)  # So that the job need not look at the rest.
            return made

        accepted = await self._jobs.start(CANCEL_RUNS, request, caller, caller.user, order)
        return rpc.CancelRunsResponse(run_id=accepted.run_id, deduplicated=accepted.deduplicated)

    async def _which(self, request: rpc.RetryRunsRequest | rpc.CancelRunsRequest, caller: Caller) -> JobOrder:
        if bool(request.run_ids) == request.HasField("filter"):
            raise refusal("INVALID_FIELD", "say which runs: give either run ids or a filter")
        if request.run_ids:
            return await self._jobs.by_ids(request.run_ids, caller)
        return await self._jobs.by_filter(request.filter, caller)
