"""RunService's deletions."""

from runtree.errors import refusal
from runtree.v1.run_service_pb2 import DeleteRunsRequest, DeleteRunsResponse, RunFilter
from runtree.v1.store_pb2 import JobOrder
from runtree_service.api.gate import needs
from runtree_service.api.jobs import JobStarts
from runtree_service.domain.commands.access import ADMIN, WRITE, Caller, named
from runtree_service.domain.jobs import DELETE_RUNS, DELETE_USER


class DeletionService:
    """One handler per RPC."""

    def __init__(self, jobs: JobStarts) -> None:
        self._jobs = jobs

    @needs(WRITE, ADMIN)
    async def delete_runs(self, request: DeleteRunsRequest, caller: Caller) -> DeleteRunsResponse:
        if bool(request.run_ids) + request.HasField("filter") + bool(request.user) != 1:
            raise refusal(
                "INVALID_FIELD", "say what to delete: give exactly one of run ids, a filter or a user"
            )

        async def order() -> JobOrder:
            if request.run_ids:
                return await self._jobs.by_ids(request.run_ids, caller)
            if not request.user:
                return await self._jobs.by_filter(request.filter, caller)
            if named(caller.tenant, request.user).user != caller.user:
                caller.require(ADMIN)
            return JobOrder(filter=RunFilter(user=request.user, roots_only=True))

        # A user's deletion is nobody's run: it must outlast whoever asked for it, and not name them.
        kind = DELETE_USER if request.user else DELETE_RUNS
        owner = "" if request.user and not request.dry_run else caller.user
        accepted = await self._jobs.start(kind, request, caller, owner, order)
        return DeleteRunsResponse(run_id=accepted.run_id, deduplicated=accepted.deduplicated)
