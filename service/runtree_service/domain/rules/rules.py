"""What commands are checked against: limits, and what is known of agents and models."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, Protocol

from pydantic import BaseModel, ConfigDict, Field

from runtree.runs import MAX_VALUE_BYTES
from runtree.v1.action_pb2 import Reserve, Settle
from runtree.v1.event_pb2 import Runner
from runtree.v1.run_pb2 import Budget, RunSpec, SpawnPolicy
from runtree_service.domain.rules.tenants import UNLIMITED, Tenant

KIB, MIB = 1024, 1024 * 1024
CLEANUP_SECONDS = 30
SPAWN_TOOLS = ("spawn_agents", "poll_agents", "cancel_agents")
ASK_TOOL, MESSAGE_TOOL = "ask_user", "message_agent"
DECIDE_TOOL = "decide"
GENERAL_AGENT = "general"


def carrier_of(spec: RunSpec) -> str:
    """The agent that a replica must have, to carry out a run."""
    return GENERAL_AGENT if spec.instructions else spec.agent


class Limits(BaseModel):
    """The settings that the rules read."""

    model_config = ConfigDict(use_attribute_docstrings=True, allow_inf_nan=False)

    max_children: int = Field(default=32, ge=1)
    """Live children per run."""
    max_depth: int = Field(default=3, ge=0, le=32)
    """Levels below the root."""
    max_tree_runs: int = Field(default=10_000, ge=1)
    """Runs per tree, the root included."""
    max_tree_events: int = Field(default=200_000, ge=10)
    """Events per tree, besides streamed text. Past it, new work is refused."""
    max_tree_bytes: int = Field(default=1024 * MIB, ge=KIB)
    """Bytes of events per tree. Past it, streamed text is left out. Work may fill as much by itself."""
    max_tree_large_bytes: int = Field(default=64 * 1024 * MIB, ge=KIB)
    """Bytes of [large values](../guides/large-values.md) per tree. Past it, new work is refused."""
    max_batch: int = Field(default=1000, ge=1, le=1500)
    """Children in one spawn or poll."""
    max_batch_bytes: int = Field(default=256 * MIB, ge=KIB, le=256 * MIB)
    """The specs of one spawn together, which are committed at once."""
    default_wall_seconds: float = Field(default=3600, gt=0)
    """The wall limit of a run that names none. It counts only time at work."""
    max_wall_seconds: float = Field(default=90 * 86_400, gt=0, le=1e9)
    """The longest that any run may live, and so the longest wall limit that it may name."""
    max_prompt_bytes: int = Field(default=MAX_VALUE_BYTES, ge=1, le=MAX_VALUE_BYTES)
    """The largest prompt or text of a message. A question's text may have 512 KiB of it."""
    max_params_bytes: int = Field(default=MAX_VALUE_BYTES, ge=1, le=MAX_VALUE_BYTES)
    """The largest params, state, message data or answer to a question. A schema may have 256 KiB of it."""
    max_result_bytes: int = Field(default=MAX_VALUE_BYTES, ge=1, le=MAX_VALUE_BYTES)
    """The largest answer or step value. A tool's result and a model's reply may have 1 MiB of it."""
    max_unread_messages: int = Field(default=1000, ge=1)
    """Messages that wait in one run's mailbox."""
    question_timeout_seconds: float = Field(default=7 * 86_400, gt=0, le=1e9)
    """How long a question waits for its answer, unless it says otherwise. A parked run waits as long."""
    cleanup_seconds: float = Field(default=CLEANUP_SECONDS, ge=0, le=86_400)
    """How long the code of a run that is cancelled or timed out may still run steps."""
    max_recoveries: int = Field(default=5, ge=1)
    """A run fails at this many crash recoveries without progress."""
    idempotency_ttl_seconds: float = Field(default=86_400, gt=0, le=1e9)
    """How long a key is kept, unless its start says otherwise. Its run keeps it alive."""

    # What follows is for people, models and the rules to read, so it stays in its event.

    @property
    def max_text_bytes(self) -> int:
        return min(self.max_prompt_bytes, 512 * KIB)

    @property
    def max_schema_bytes(self) -> int:
        return min(self.max_params_bytes, 256 * KIB)

    @property
    def max_turn_bytes(self) -> int:
        return min(self.max_result_bytes, MIB)


@dataclass(frozen=True, kw_only=True)
class Profile:
    """An agent, as far as the rules are concerned."""

    name: str
    runner: Runner.ValueType
    description: str = ""
    tools: tuple[str, ...] | None = ()  # None takes whatever the spawn lists.
    approval: tuple[str, ...] = ()  # Tools that need approval, in it and below it.
    spawnable: tuple[str, ...] = ()
    model: str = ""
    input_schema: Mapping[str, Any] | None = None
    output_schema: Mapping[str, Any] | None = None
    max_wall_seconds: float = 0
    max_model_calls: int = 0
    stateful: bool = False
    batch: bool = False
    limit: str = ""  # The shared limit that queues its runs.
    budget: Budget = field(default_factory=Budget)
    spawn_policy: SpawnPolicy = field(default_factory=SpawnPolicy)


@dataclass(frozen=True)
class ModelFacts:
    """What a reservation needs to know of a model."""

    context_window: int
    max_output_tokens: int
    # Micros for so many input and output tokens. None if the price is unknown.
    cost: Callable[[int, int], Fraction] | None
    # Behind a router, the listed prices of a token in and out, for so many input tokens.
    listed_prices: Callable[[int], tuple[Fraction, Fraction]] | None = None
    vouched: frozenset[str] = frozenset()  # What the operator knows to be bounded, by name.
    min_output_tokens: int = 0
    max_input_tokens: int = 0  # The most that it is known to take. `context_window` may be only a guess.
    has_batch_api: bool = False


class Models(Protocol):
    """The models that the server knows."""

    def resolve(self, name: str) -> str:
        """The "provider:model" that a name stands for; "" is the default model. Refuses the unknown."""

    def identify(self, api: str, name: str, url: str) -> str:
        """The "provider:model" of a request that code makes by itself."""

    def counts_documents(self, url: str) -> bool:
        """Whether the provider at this address is known to count a PDF's tokens truly."""

    def caches(self, model: str, url: str, limit: str) -> bool:
        """Whether calls should warm its cache for each other. With no address, it is at its own provider."""

    async def prepare(self, request: Reserve) -> None:
        """For the engine, before it decides on this request."""

    def bill(self, model: str, settle: Settle) -> tuple[str, int | None]:
        """The model that answered a request for this one, and the reply's cost in micros, if it is known."""

    def facts(self, model: str) -> ModelFacts: ...


class Tracing(Protocol):
    """Names spans before they end, so that code can run inside them."""

    def traceparent(self, caller: str, tree_id: str, span_key: str) -> str:
        """`caller` is the traceparent that the tree was started with."""


@dataclass
class Rules:
    """What every command is decided under. The engine keeps the caps and the last field current."""

    limits: Limits
    agents: Mapping[str, Profile]
    models: Models
    tools: frozenset[str] = frozenset()
    spawn_policy: SpawnPolicy = field(default_factory=SpawnPolicy)
    tenants: Mapping[str, Tenant] = field(default_factory=dict)
    shared_limits: Mapping[str, str] = field(default_factory=dict)  # Each with its `per`, or "".
    tracing: Tracing | None = None
    worker_agents: Mapping[str, Mapping[str, Profile]] = field(default_factory=dict)  # By tenant.

    def tenant(self, name: str) -> Tenant:
        return self.tenants.get(name, UNLIMITED)

    def agents_of(self, tenant: str, served: Mapping[str, Profile] | None = None) -> Mapping[str, Profile]:
        """Those that it may run, of the server's and of those that its workers serve."""
        served = self.worker_agents.get(tenant) if served is None else served
        agents, allowed = {**served, **self.agents} if served else self.agents, self.tenant(tenant)
        if allowed is UNLIMITED:
            return agents
        return {name: agent for name, agent in agents.items() if self.allows(tenant, name)}

    def allows(self, tenant: str, agent: str) -> bool:
        allowed = self.tenant(tenant)
        return allowed.may_run(agent) if agent in self.agents else allowed.may_serve(agent)
