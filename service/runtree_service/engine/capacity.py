"""The settings that the engine reads."""

from typing import Self

from pydantic import BaseModel, ConfigDict, Field, model_validator


class LimitTable(BaseModel):
    """One `[limits.NAME]`."""

    model_config = ConfigDict(use_attribute_docstrings=True, extra="forbid", allow_inf_nan=False)

    concurrency: int | None = Field(default=None, ge=1)
    """Calls at once, or an agent's runs, on all replicas and workers together."""
    per_second: float | None = Field(default=None, ge=1e-6, le=1e9)
    """How many start in a second, evenly spaced. `0.5` is 30 a minute."""
    per: str | None = Field(default=None, pattern=r"^(user|tenant|label:.+)$")
    """`user`, `tenant` or `label:NAME`, to give each of those the whole limit. Unset is one for all."""

    @model_validator(mode="after")
    def _limits_something(self) -> Self:
        if not (self.concurrency or self.per_second):
            raise ValueError("give concurrency, per_second or both")
        return self


class Capacity(BaseModel):
    """How much one replica takes on."""

    model_config = ConfigDict(use_attribute_docstrings=True, allow_inf_nan=False)

    max_concurrent_steps: int = Field(default=256, ge=1)
    """Steps, model calls and tool calls that one replica runs at once. Waiting runs take none."""
    max_tenant_share: float = Field(default=0.75, gt=0, le=1)
    """How much one tenant may take of the steps, model calls, connections or webhook that others leave."""
    max_tenant_trees: int = Field(default=20_000, ge=1)
    """Unfinished trees per tenant, on one replica. Each replica counts an equal share of those that rest."""
    max_tenant_streams: int = Field(default=5000, ge=1)
    """Open streams per tenant, on one replica. Its workers have as many again, and at least 10,000."""
    max_tenant_schedules: int = Field(default=1000, ge=0)
    """Schedules per tenant."""
    max_start_wait_seconds: float = Field(default=1, gt=0)
    """When calls wait longer than this to be picked up, busy tenants' starts get `OVERLOADED`."""
    deltas_per_second: float = Field(default=40, gt=0)
    """Text events per tree. Faster text is merged, as is up to two seconds of it on a busy replica."""
    rest_after_seconds: float = Field(default=30, gt=0, le=1e9)
    """How long a tree may only wait before it leaves memory. Less if many do, and more if it is large."""
    lease_seconds: float = Field(default=6, ge=0.5)
    """How long a replica or a worker may be silent before others take its runs."""
    drain_seconds: float = Field(default=25, ge=0, le=1e9)
    """How long a replica that is told to stop waits for its calls in flight."""
