"""What each agent's runs tend to take. A spawn's estimate rests on it."""

import math
from contextlib import suppress
from statistics import fmean

from runtree.days import micros
from runtree.errors import RuntreeError
from runtree.v1.run_pb2 import Run
from runtree.v1.run_service_pb2 import SpawnChildrenRequest
from runtree_projections import queries
from runtree_service.clock import Clock
from runtree_service.domain.children.estimates import Spend
from runtree_service.domain.rules.rules import Rules
from runtree_service.engine.reading.projector import Projector

FRESH_SECONDS = 10


class PastRuns:
    """A cache over the read models."""

    def __init__(self, projector: Projector, rules: Rules, clock: Clock) -> None:
        self._clock = clock
        self._projector = projector
        self._rules = rules
        self._means: dict[str, dict[str, Spend]] = {}
        self._read_at: dict[tuple[str, str], float] = {}

    def known(self, tenant: str) -> dict[str, Spend]:
        return self._means.setdefault(tenant, {})

    def unread(self, tenant: str, spawn: SpawnChildrenRequest) -> list[str]:
        known, specs = self._rules.agents_of(tenant), (child.spec for child in spawn.children)
        agents = {spec.agent for spec in specs if spec.agent in known or spec.instructions}
        stale = math.inf if spawn.dry_run else self._clock.monotonic() - FRESH_SECONDS
        return [agent for agent in agents if self._read_at.get((tenant, agent), -math.inf) < stale]

    async def read(self, tenant: str, spawn: SpawnChildrenRequest) -> dict[str, Spend]:
        with suppress(RuntreeError):  # The estimate then says that it is an upper bound.
            for agent in self.unread(tenant, spawn):
                if runs := await self._projector.read_soon(queries.recently_completed, tenant, agent):
                    self.known(tenant)[agent] = Spend(*map(fmean, zip(*map(_spend, runs), strict=True)))
                    self._read_at[tenant, agent] = self._clock.monotonic()
        return self.known(tenant)


def _spend(run: Run) -> Spend:
    used = run.total_usage
    return Spend(
        max(micros(run.end_time) - micros(run.start_time), 0) / 1e6,
        used.input_tokens + used.output_tokens,
        math.inf if used.cost_incomplete else used.cost_micros,
    )
