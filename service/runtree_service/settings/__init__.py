"""Settings. Flags override RUNTREE_* variables, which override runtree.toml."""

import json
import os
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    SecretStr,
    ValidationError,
)
from pydantic_settings import BaseSettings, EnvSettingsSource, NoDecode, SettingsConfigDict, SettingsError

from runtree.admission.permits import Permits
from runtree.errors import SetupError
from runtree_service.domain.commands.access import ANYONE
from runtree_service.domain.rules.rules import Limits
from runtree_service.engine.capacity import Capacity, LimitTable
from runtree_service.settings.tables import (
    McpTable,
    ModelTable,
    PolicyTable,
    ProviderTable,
    TenantTable,
    TokenTable,
    WebhookTable,
)
from runtree_service.spelling import meant

PATH_SETTINGS = ("agents", "workspace", "tls_cert", "tls_key", "jwt_keys_file")
PREFIX = "RUNTREE_"
OTHER_VARIABLES = ("server", "token", "tls", "webhook_secret")  # Ours, though they are no settings.
MISTAKEN = dict.fromkeys(("db_url", "database", "database_url"), "db")
GONE = {"max_parked_seconds": "it is gone, so remove it: a parked run waits for question_timeout_seconds"}


def _list_or_text(value: object) -> object:
    """A variable that is all digits is still text."""
    return json.loads(value) if isinstance(value, str) and value.startswith('["') else value


class Settings(BaseSettings, Limits, Capacity):
    model_config = SettingsConfigDict(env_prefix=PREFIX, env_nested_delimiter="__", extra="forbid")

    agents: Path | None = None
    """The folder of agents and tools: `*.py` and `*.md`, nested or not, or a Claude Code project."""
    db: str = "sqlite:///runtree.db"
    """`sqlite:///PATH` or a `postgresql://` URL, with any libpq options."""
    blobs: str = ""
    """Where files and large values go: `s3://BUCKET/PREFIX` or a folder. Unset keeps them in the database."""
    secrets_key: SecretStr = Field(default_factory=lambda: SecretStr(""), json_schema_extra={"default": ""})
    """The key for [secrets](../guides/secrets.md), or several with commas. The first encrypts."""
    retention_days: float | None = Field(default=None, gt=0, le=36_500)
    """How long [finished trees are kept](../operations/deleting.md#retention). Unset is for ever."""
    db_timeout_seconds: float = Field(default=10, ge=0.5, le=3600)
    """How long a database call may take. One that moves over 16 MiB gets longer."""
    max_commit_bytes: int = Field(default=16 * 2**20, ge=1, le=256 * 2**20)
    """How much of many trees' events goes into one commit. A larger append goes alone."""
    listen: str = "127.0.0.1:50051"
    """The gRPC address."""
    http: str | None = None
    """The address of the dashboard, Connect, MCP, A2A and `/metrics`. Unset turns them off."""
    http_origins: list[Annotated[str, Field(pattern=r"^https?://[^/]+$")]] = []
    """Other sites whose pages may call that address, such as `https://app.example`."""
    heartbeat_seconds: float = Field(default=10, ge=0.05, le=3600)
    """How often a quiet stream gets a heartbeat. Keep it well below a load balancer's idle time-out."""
    tls_cert: Path | None = None
    """The server's certificate chain, in PEM. With `tls_key`, it turns TLS on."""
    tls_key: Path | None = None
    """Its private key, in PEM."""
    insecure: bool = False
    """Allows an address beyond loopback without auth."""
    model: str = ""
    """The model of agents that name none: an alias or `provider:model`."""
    workspace: Path | None = None
    """The folder that `Read`, `Glob` and `Grep` are confined to. Unset turns them off."""
    workspace_allow: list[str] = []
    """Files there that the tools may read though they hold credentials, as globs such as `tests/*.key`."""
    sandbox: bool = False
    """Turns on `Write`, `Edit` and `Bash`, in [a copy of the workspace](../guides/sandbox.md) per tree."""
    sandbox_folders: list[Path] = []
    """More folders that commands may read, such as `/opt/node`. The `bin` of each is on their `PATH`."""
    max_sandbox_seconds: float = Field(default=600, gt=0)
    """The longest time-out that a command may ask for."""
    max_sandbox_memory_bytes: int = Field(default=2 * 2**30, ge=2**24)
    """The memory of one command's processes together."""
    max_sandbox_processes: int = Field(default=256, ge=8)
    """One command's processes and threads."""
    max_sandbox_file_bytes: int = Field(default=256 * 2**20, ge=2**16, le=2**30)
    """What one command may write, `/tmp` included, and the size of all the files that a tree has changed."""
    max_sandbox_commands: int = Field(default=8, ge=1)
    """Commands that one replica runs at once."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """`debug` also logs each run's start and end."""
    max_model_attempts: int = Field(default=8, ge=1)
    """Tries of one model call on each of its models, for 429s, 5xx and broken streams."""
    batch_gather_seconds: float = Field(default=5, ge=0, le=3600)
    """A [provider's batch](../guides/batches.md) is submitted once no call has joined it for this long."""
    batch_poll_seconds: float = Field(default=30, gt=0, le=3600)
    """How often the provider is asked whether a batch has ended."""
    vouch_for: tuple[str, ...] = ()
    """Fields, tools, contents and models that a budget lets through, though it cannot bound them."""
    max_parallel_tool_calls: int = Field(default=10, ge=1)
    """Tool calls of one turn that run at once."""
    max_schema_seconds: float = Field(default=2, gt=0, le=60)
    """The most processor time for checking a JSON Schema, or a value against one. Small ones get less."""
    reply_share: float = Field(default=0.25, gt=0, le=1)
    """How much of a model's context window one child's reply or tool result may fill."""
    max_image_edge: int = Field(default=1568, ge=16, le=8000)
    """In pixels. An image with a longer side is scaled down."""
    max_result_images: int = Field(default=10, ge=0)
    """Images in one tool result, which share 1 MiB. The rest are left out."""
    max_request_images: int = Field(default=80, ge=1)
    """A transcript with more images is summarised."""
    max_request_image_bytes: int = Field(default=16 * 2**20, ge=1)
    """A transcript with more bytes of images is summarised."""
    max_request_file_bytes: int = Field(default=50_000_000, ge=1)
    """Bytes of files that a model reads at once. A replica's requests together carry twice as many."""
    max_usage_rows: int = Field(default=10_000, ge=1)
    """Rows in one answer of `GetUsage`."""
    tokens: list[TokenTable] = []
    """Bearer tokens. Having any, or a JWT key set, turns auth on."""
    jwt_keys_url: str | None = Field(default=None, pattern=r"^https?://")
    """Where to fetch the JSON Web Key Set that JWTs are checked against."""
    jwt_keys_file: Path | None = None
    """The same key set, as a file."""
    jwt_issuer: str | None = None
    """The `iss` that a JWT must have. Required with a key set."""
    jwt_audience: Annotated[str | list[str] | None, NoDecode, BeforeValidator(_list_or_text)] = None
    """The `aud` that a JWT must have, or Cognito's `client_id`. It may be a list. Required with keys."""
    jwt_tenant_claim: str = "tenant"
    """The claim that names the tenant. The user is `sub`."""
    jwt_scope_claim: str | None = None
    """The claim with the scopes. Unset takes the first that a token has of `scope`, `scp` and `roles`."""
    jwt_scope_prefix: str = ""
    """What a JWT's scopes for Runtree begin with, such as `runtree/`. Its other scopes then do not count."""
    spawn_policy: PolicyTable = PolicyTable()
    """Rules for every spawn."""
    webhook: WebhookTable = WebhookTable()
    """The [webhook](../guides/talking.md#the-webhook). Its secret is in `RUNTREE_WEBHOOK_SECRET`."""
    tenants: dict[str, TenantTable] = {}
    """Limits, by tenant. One that is not listed has none."""
    providers: dict[str, ProviderTable] = {}
    """Model servers, by name. `openai`, `openai-chat` and `anthropic` are built in."""
    models: dict[str, ModelTable] = {}
    """Models, by alias."""
    mcp: dict[str, McpTable] = {}
    """MCP servers, by name."""
    limits: dict[str, LimitTable] = {}
    """Limits that all replicas and workers share, by name."""

    _file: Path | None = None  # Where they were read from.
    _has_any_tenant: bool = False

    def own_files(self) -> list[Path]:
        """The server's settings, key and store, which models may not read."""
        files = [file for file in (self._file, self.tls_key) if file]
        if self.db.startswith("sqlite:///"):
            store = Path(self.db.removeprefix("sqlite:///")).resolve()
            files += [Path(f"{store}{ending}") for ending in ("", "-wal", "-shm", "-journal")]
        if self.blobs and "://" not in self.blobs:
            files.append(Path(self.blobs))
        return [file.absolute() for file in files]

    def allow_any_tenant(self) -> None:
        self._has_any_tenant = True

    def known_tenants(self) -> set[str] | None:
        """None if a JWT or an app can name any."""
        if self._has_any_tenant or self.jwt_keys_url or self.jwt_keys_file:
            return None
        return {token.tenant for token in self.tokens} or {ANYONE.tenant}

    def tenant_share(self) -> float:
        """A server with one tenant gives it everything."""
        return 1 if len(self.known_tenants() or ()) == 1 else self.max_tenant_share

    def permits(self, count: int) -> Permits:
        """So many places, for the tenants to share."""
        limits = {name: t.max_concurrent_steps for name, t in self.tenants.items() if t.max_concurrent_steps}
        return Permits(count, self.tenant_share(), limits)

    @classmethod
    def settings_customise_sources(cls, *_: Any, **sources: Any) -> tuple[Any, ...]:
        return (sources["init_settings"],)  # load_settings reads the rest.


def load_settings(config: Path | None = None, **flags: Any) -> Settings:
    path = config or Path("runtree.toml")
    values = _read_file(path) if config or path.exists() else {}
    _check_variables()
    try:
        # An empty RUNTREE_AGENTS would mean ".", and run every Python file there.
        _overlay(values, EnvSettingsSource(Settings, env_ignore_empty=True)())
        _overlay(values, {name: value for name, value in flags.items() if value is not None})
        settings = Settings(**values)
        settings._file = path
        return settings
    except SettingsError as error:
        raise SetupError(f"a RUNTREE_* variable is wrong: {error}") from None
    except ValidationError as error:
        raise SetupError(
            f"wrong settings (in {path}, RUNTREE_* or flags): {explain(error, Settings)}"
        ) from None


def explain(error: ValidationError, model: type[BaseModel]) -> str:
    """Without the values, which may be secrets."""
    return "; ".join(
        f"{'.'.join(map(str, e['loc']))}: "
        + (_unknown(e["loc"], model) if e["type"] == "extra_forbidden" else e["msg"])
        for e in error.errors()
    )


def _unknown(path: tuple[int | str, ...], model: type[BaseModel]) -> str:
    table, key = _tables(model).get(str(path[0]), model) if path[1:] else model, str(path[-1])
    if model is Settings and key in GONE:
        return GONE[key]
    if key in model.model_fields:
        return "unknown key here: it belongs at the top, outside any table"
    name = meant(key, table.model_fields)
    return f"unknown key: did you mean `{name}`?" if name else "unknown key"


def _tables(model: type[BaseModel]) -> dict[str, type[BaseModel]]:
    """The fields that hold a table, or several."""
    return {
        name: kind
        for name, field in model.model_fields.items()
        for kind in (field.annotation, *get_args(field.annotation))
        if isinstance(kind, type) and issubclass(kind, BaseModel)
    }


def _check_variables() -> None:
    """Only near misses are refused, since Kubernetes and users' own programs have such variables too."""
    given = {
        n.lower()[len(PREFIX) :] for n, value in os.environ.items() if value and n.upper().startswith(PREFIX)
    }
    known, tables = [*Settings.model_fields, *OTHER_VARIABLES], _tables(Settings)
    for name in sorted(given):
        head, nested, rest = name.partition("__")
        if name in GONE:
            raise SetupError(f"{PREFIX}{name.upper()}: {GONE[name]}")
        if name in known or (nested and head in tables):
            continue
        table = nested and meant(head, tables)
        intended = MISTAKEN.get(name) or meant(name, known) or (table and f"{table}__{rest}") or _nested(name)
        if intended and intended not in given:
            raise SetupError(
                f"{PREFIX}{name.upper()} is no setting: did you mean {PREFIX}{intended.upper()}?"
            )


def _nested(name: str) -> str | None:
    """How to write a table's key that was given with single underscores."""
    for table, kind in _tables(Settings).items():
        for key in sorted(kind.model_fields, key=len, reverse=True):
            if name.startswith(f"{table}_") and name.endswith(f"_{key}"):
                return "__".join(filter(None, [table, name[len(table) : -len(key)].strip("_"), key]))
    return None


def _read_file(path: Path) -> dict[str, Any]:
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise SetupError(f"{path}: is not UTF-8: save it as UTF-8") from None
    except (OSError, tomllib.TOMLDecodeError) as error:
        raise SetupError(f"{path}: {getattr(error, 'strerror', error)}") from None
    for name in PATH_SETTINGS:
        if isinstance(values.get(name), str):
            values[name] = path.parent / Path(values[name]).expanduser()
    if isinstance(folders := values.get("sandbox_folders"), list):
        values["sandbox_folders"] = [
            (path.parent / Path(str(each)).expanduser()).resolve() for each in folders
        ]
    if isinstance(blobs := values.get("blobs"), str) and blobs and "://" not in blobs:
        values["blobs"] = str(path.parent / Path(blobs).expanduser())
    return values


def _overlay(values: dict[str, Any], stronger: dict[str, Any]) -> None:
    for name, value in stronger.items():
        if isinstance(value, dict) and isinstance(values.get(name), dict):
            _overlay(values[name], value)
        else:
            values[name] = value
