"""What the settings allow one tenant."""

from dataclasses import dataclass


@dataclass
class DailyCap:
    """In micros. The engine keeps all but the limit current, though other replicas may be a moment ahead."""

    limit: int
    day: str = ""
    spent: int = 0  # On that day.
    held: int = 0  # For calls in flight, on every replica.

    def left(self, day: str) -> int:
        return self.limit - (self.spent if self.day >= day else 0)


@dataclass(frozen=True)
class Tenant:
    """None is no limit."""

    agents: frozenset[str] | None = None
    worker_agents: frozenset[str] | None = None
    tools: frozenset[str] | None = None
    cap: DailyCap | None = None

    def may_run(self, agent: str) -> bool:
        """For one of the server's own agents."""
        return self.agents is None or agent in self.agents

    def may_serve(self, agent: str) -> bool:
        return self.worker_agents is None or agent in self.worker_agents

    def may_call(self, tool: str) -> bool:
        return self.tools is None or tool in self.tools


UNLIMITED = Tenant()


def is_crowded(limit: int, taken: float) -> bool:
    """Whether a tenant has only the last tenth of a limit left."""
    return taken >= limit - limit // 10


def why_no_room(what: str, setting: str, limit: int, taken: float, own: float) -> str:
    """Empty if a user who has `own` may have one more. No one user can use up a tenant's limit."""
    if taken >= limit:
        return f"the tenant has {limit:,} {what} ({setting})"
    if is_crowded(limit, taken) and own >= (few := max(limit // 200, 1)):
        return (
            f"the tenant is close to {limit:,} {what} ({setting}): the rest are for users with under {few:,}"
        )
    return ""
