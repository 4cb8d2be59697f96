"""RunService's report of usage."""

from runtree.days import day_of
from runtree.errors import refusal
from runtree.v1.usage_pb2 import USAGE_GROUP_LABEL, GetUsageRequest, GetUsageResponse
from runtree_projections import usage_queries
from runtree_service.api.gate import needs
from runtree_service.api.sizes import MAX_MESSAGE_BYTES
from runtree_service.clock import Clock
from runtree_service.domain.commands.access import READ, Caller
from runtree_service.domain.rules import checks
from runtree_service.domain.rules.rules import Rules
from runtree_service.engine.reading.projector import Projector


class UsageService:
    """One handler per RPC."""

    def __init__(self, projector: Projector, rules: Rules, clock: Clock, max_rows: int) -> None:
        self._projector = projector
        self._rules = rules
        self._clock = clock
        self._max_rows = max_rows

    @needs(READ)
    async def get_usage(self, request: GetUsageRequest, caller: Caller) -> GetUsageResponse:
        today = day_of(self._clock.now())
        request.last_day = checks.day(request.last_day or today, "last_day")
        request.first_day = checks.day(request.first_day or request.last_day, "first_day")
        if request.first_day > request.last_day:
            raise refusal("INVALID_FIELD", f"is after the last day, {request.last_day}", "first_day")
        _check_groups(request)
        response = await self._projector.read(
            usage_queries.report, caller.tenant, caller.only_user, request, self._max_rows
        )
        if cap := self._rules.tenant(caller.tenant).cap:
            response.max_cost_micros_per_day = cap.limit
            spent = await self._projector.read(usage_queries.cost_by_tenant, [caller.tenant], today, today)
            response.tenant_cost_micros_today = min(spent.get(caller.tenant, 0), usage_queries.INT64_MAX)
        checks.size(response.ByteSize(), MAX_MESSAGE_BYTES, "group_by")
        return response


def _check_groups(request: GetUsageRequest) -> None:
    if len(usage_queries.GROUPS.keys() & request.group_by) < len(request.group_by):
        raise refusal("INVALID_FIELD", "use day, agent, model, user or label, each at most once", "group_by")
    checks.name(request.label, "label")
    if bool(request.label) != (USAGE_GROUP_LABEL in request.group_by):
        raise refusal("INVALID_FIELD", "name a label if, and only if, you group by label", "label")
