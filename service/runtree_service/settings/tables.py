"""The tables of runtree.toml. An agent file shares some of them."""

import re
from typing import Annotated, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    HttpUrl,
    JsonValue,
    model_validator,
)

from runtree.errors.secrets import NAME
from runtree.v1.run_pb2 import SpawnPolicy

Principal = Annotated[str, Field(pattern=r"^[^\x00-\x1f]+$", max_length=128)]
SECRET = re.compile(rf"\$\{{secret:({NAME.pattern})\}}")


class Table(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True, extra="forbid", allow_inf_nan=False)


class PolicyTable(Table):
    forbid_nesting: bool = False
    """Children may not spawn."""
    require_tools: bool = False
    """Every child needs a non-empty `tools` list."""
    min_prompt_chars: int = Field(default=0, ge=0, lt=2**32)
    """The shortest prompt allowed."""
    default_wall_seconds: float | None = Field(default=None, gt=0)
    """The wall limit of a child that names none."""
    max_wall_seconds: float | None = Field(default=None, gt=0)
    """The longest wall limit that a child may name."""
    max_children: int | None = Field(default=None, ge=1, lt=2**32)
    """Live children at once."""
    hold_above_children: int | None = Field(default=None, ge=1, lt=2**32)
    """A larger batch waits for approval."""
    hold_above_cost_micros: int | None = Field(default=None, ge=1, lt=2**63)
    """A batch that may cost more waits for approval."""

    def to_proto(self) -> SpawnPolicy:
        return SpawnPolicy(**self.model_dump())


class ProviderTable(Table):
    api: Literal["openai", "openai-chat", "anthropic"] = "openai-chat"
    """The protocol: OpenAI's Responses, Chat Completions (which local servers speak) or Anthropic's."""
    base_url: str | None = Field(default=None, pattern=r"^https?://")
    """Where it is. Unset is the maker's own service, or what the maker's `*_BASE_URL` variable says."""
    api_key_env: str | None = Field(default=None, pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")
    """The environment variable that holds its key."""
    api_key: str | None = None
    """`${secret:NAME}`, for each user's own key: see [secrets](../guides/secrets.md)."""
    max_completion_tokens: bool | None = None
    """Send the output cap under this name, not `max_tokens`. Unset does so only to OpenAI itself."""
    prompt_caching: bool | None = None
    """Whether it [caches](../guides/caching.md). Give `false` for a server that refuses `cache_control`."""
    batch_api: bool | None = None
    """It has its maker's [batch API](../guides/batches.md). Unset means only OpenAI and Anthropic do."""
    counts_documents: bool = False
    """Trust its count of a PDF's tokens, as for a proxy that passes the question to OpenAI or Anthropic."""

    @property
    def secret(self) -> str:
        """The name of the one that is its key, or ""."""
        return found[1] if (found := SECRET.fullmatch(self.api_key or "")) else ""

    @model_validator(mode="after")
    def _one_key(self) -> Self:
        if self.api_key is not None and not self.secret:
            raise ValueError("api_key takes only ${secret:NAME}: for the server's own key, use api_key_env")
        if self.api_key and self.api_key_env:
            raise ValueError("give either api_key or api_key_env")
        return self


class Tuning(Table):
    """How a model is asked. A model's table and an agent file can both say."""

    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    """How hard the model reasons. Unset leaves that to the provider."""
    temperature: float | None = Field(default=None, ge=0, le=2)
    """How much its replies vary."""
    request_fields: dict[str, JsonValue] = {}
    """More fields for each request, by the provider's own names, such as `top_p`."""
    fallback_models: tuple[str, ...] = ()
    """The models to ask, in order, when a call fails."""


class ModelTable(Tuning):
    id: str = Field(pattern=r"^[^:\s]+:\S+$")
    """`provider:model`."""
    input_price: float | None = Field(default=None, ge=0)
    """US dollars per million input tokens. Unset takes the published price, if one is known."""
    output_price: float | None = Field(default=None, ge=0)
    """US dollars per million output tokens."""
    cached_input_price: float | None = Field(default=None, ge=0)
    """For input that is read from a cache. Unset is `input_price`."""
    cache_write_price: float | None = Field(default=None, ge=0)
    """For input that is written to one. Unset is `input_price`, times 1.25 where writes cost more."""
    context_window: int | None = Field(default=None, ge=256)
    """In tokens. Unset takes the published figure, or 32,768."""
    max_output_tokens: int | None = Field(default=None, ge=16)
    """The cap on one reply, which each call reserves. Unset is 4,096, or 32,000 if the model reasons."""
    max_concurrency: int = Field(default=64, ge=1)
    """Calls at once, per replica."""
    limit: str = ""
    """The shared limit that its calls count against."""

    @model_validator(mode="after")
    def _both_prices(self) -> Self:
        if (self.input_price is None) != (self.output_price is None):
            raise ValueError("give both input_price and output_price, or neither")
        if self.input_price is None and {self.cached_input_price, self.cache_write_price} != {None}:
            raise ValueError("a price for cached input needs input_price and output_price")
        return self


class McpTable(Table):
    command: str | None = None
    """The program to start, for a server on stdio. With neither this nor `url`, `.mcp.json` says which."""
    args: list[str] = []
    """Its arguments."""
    cwd: str | None = None
    """The folder that it starts in. Unset is the working directory, or that of its `.mcp.json`."""
    env: dict[str, str] = {}
    """Its variables. `$NAME` stands for one of the server's own."""
    url: str | None = Field(default=None, pattern=r"^https?://")
    """The address of a server on HTTP."""
    headers: dict[str, str] = {}
    """Its request headers. `$NAME` works here too, and `${secret:NAME}` gives each user their own session."""
    variables: list[str] = []
    """The variables that its entry in a [`.mcp.json`](../guides/claude-code.md#mcp-servers) may read."""
    max_sessions: int = Field(default=256, ge=1)
    """With a secret in its headers, how many users' idle sessions a replica keeps open."""
    timeout_seconds: float = Field(default=600, gt=0, le=1e9)
    """How long one call may take. It is then cancelled, and the model is told."""
    max_event_bytes: int = Field(default=32 * 2**20, ge=1024)
    """The largest event in a stream from a server on HTTP."""
    safe_to_repeat: list[str] = []
    """Tools that may run again after a crash, beside those that it marks read-only or idempotent."""
    read_only: list[str] = []
    """Tools that have no effect, which a [rehearsal](../guides/evals.md) may call. Hints do not count."""
    approval: list[str] = []
    """Tools whose every call needs a person's approval, by name or by a glob such as `delete_*` or `*`."""
    limit: str = ""
    """The shared limit that calls of its tools count against."""

    @model_validator(mode="after")
    def _one_transport(self) -> Self:
        if (self.command and self.url) or (
            "args" in self.model_fields_set and not (self.command or self.url)
        ):
            raise ValueError("give either command or url")
        return self

    @property
    def secrets(self) -> tuple[str, ...]:
        """The names in its headers."""
        return tuple(dict.fromkeys(name for text in self.headers.values() for name in SECRET.findall(text)))

    @model_validator(mode="after")
    def _secrets_in_headers(self) -> Self:
        rest = [text if self.command else SECRET.sub("", text) for text in self.headers.values()]
        if any("${secret" in text for text in (*rest, *self.args, *self.env.values(), self.url or "")):
            raise ValueError("a secret is written ${secret:NAME}, and works only in the headers for a url")
        return self


WebhookEvents = list[Literal["question.asked", "run.ended"]]


class TenantWebhookTable(Table):
    url: HttpUrl
    """Where to post the tenant's events, in place of the server's own address."""
    secret_env: str = Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")
    """The environment variable that holds its secret."""
    events: WebhookEvents = ["question.asked"]
    """What to post."""


class WebhookTable(Table):
    url: HttpUrl | None = None
    """Where to post events, for tenants that have no webhook of their own. Unset posts none."""
    events: WebhookEvents = ["question.asked"]
    """What to post: `question.asked`, `run.ended` or both."""
    timeout_seconds: float = Field(default=15, gt=0, le=3600)
    """How long one attempt may take."""
    retry_seconds: float = Field(default=5, ge=0.05, le=86_400)
    """The wait after a first failure. It doubles with each further one."""
    max_retry_seconds: float = Field(default=600, ge=0.05, le=86_400)
    """The longest wait between attempts."""
    stale_seconds: float = Field(default=3600, gt=0)
    """A question that is older than this is sent only while it is open."""
    max_concurrency: int = Field(default=8, ge=1, le=1000)
    """Requests at once, per replica."""


class TokenTable(Table):
    sha256: str = Field(pattern=r"^[0-9a-f]{64}$")
    """The token's hash, as `runtree token` prints it."""
    tenant: Principal
    """Its tenant."""
    user: Principal
    """Its user."""
    scopes: list[Literal["read", "write", "read-tenant", "approve", "work", "metrics", "admin"]] = Field(
        default=["read", "write"]
    )
    """What it may do."""


class TenantTable(Table):
    agents: list[str] | None = None
    """The server's agents that it may run, `external` and `general` among them. Unset is all."""
    worker_agents: list[str] | None = None
    """The agents that its workers may serve. Unset is any, or none if `agents` is set."""
    tools: list[str] | None = None
    """The tools that its model agents may have. `mcp__NAME` is all of that server's. Unset is all."""
    max_concurrent_steps: int | None = Field(default=None, ge=1)
    """Its steps, model calls and tool calls that one replica runs at once."""
    max_cost_micros_per_day: int | None = Field(default=None, ge=0, le=10**15)
    """What it may spend in a UTC day, on all replicas together."""
    retention_days: float | None = Field(default=None, gt=0, le=36_500)
    """How long its finished trees are kept. Unset takes the server's `retention_days`."""
    webhook: TenantWebhookTable | None = None
    """Its own [webhook](../guides/talking.md#for-each-tenant): `url`, `secret_env` and `events`."""
