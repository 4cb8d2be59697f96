"""Reads a model agent from Markdown with front matter."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, ValidationError

from runtree.errors import RuntreeError, SetupError
from runtree.values import to_payload
from runtree_service import schemas
from runtree_service.agents import front_matter, slips
from runtree_service.settings import explain
from runtree_service.settings.tables import PolicyTable, Table, Tuning
from runtree_service.spelling import plain

LISTED = re.compile(r"(?:\([^)]*\)|[^,\n])+")  # The commas of Task(a, b) separate nothing.


def _names(value: object) -> object:
    if isinstance(value, str):
        return [name.strip() for name in LISTED.findall(value) if name.strip()]
    return value


def _schema(value: dict[str, Any]) -> dict[str, Any]:
    try:
        to_payload(value, "schema")
        schemas.check(value, "schema")
    except RuntreeError as error:
        raise ValueError(error.message) from None
    return value


Names = Annotated[tuple[str, ...], BeforeValidator(_names)]
Schema = Annotated[dict[str, JsonValue], AfterValidator(_schema)]
Name = Annotated[str, Field(pattern=r"^\w[\w .:-]*$", max_length=64)]


class BudgetTable(Table):
    max_tokens: int | None = Field(default=None, ge=1, lt=2**63)
    max_cost_micros: int | None = Field(default=None, ge=1, lt=2**63)


class Definition(Table):
    """What every agent may declare."""

    name: Name
    """What `RunSpec.agent` takes. The default is the file's name."""
    description: str = ""
    """What it is for. Models that may spawn it read this."""
    input_schema: Schema | None = None
    """A JSON Schema that `params` must match before a run starts."""
    spawn_policy: PolicyTable = PolicyTable()
    """Rules for its descendants, added to those that it inherits."""
    limit: str = ""
    """The shared limit that queues its runs."""


class ModelAgent(Tuning, Definition):
    """An agent file."""

    tools: Names = ()
    """The only tools that it may call, as a list or separated by commas."""
    disallowed_tools: Names = ()
    """Tools to take out of that list, by name or by glob."""
    approval: Names = ()
    """Tools whose every call needs a person's approval, in this agent and in all below it."""
    skills: Names = ()
    """Skills whose text it has from the start."""
    model: str = ""
    """An alias, `provider:model`, or `inherit` for its parent's. The default is the server's."""
    fallback_models: Names = ()
    """The models to ask, in order, when a call fails. The default is those of its model's table."""
    spawnable: Names = ()
    """The agents that it may spawn. Naming any grants the three delegation tools."""
    output_schema: Schema | None = None
    """A JSON Schema that its answer must match, unless the run's spec has its own."""
    stateful: bool = False
    """Grants the tool `update_state`."""
    reads_files: bool = True
    """Whether its model gets the contents of its files, or only their names, to hand them to children."""
    max_iterations: int = Field(default=16, ge=1, le=10_000)
    """Model turns before it has to answer."""
    closing_turn: bool = True
    """At that limit, one more call without tools writes the answer."""
    batch: bool = False
    """Its calls, and those of agents below it, use the provider's [batch API](../guides/batches.md)."""
    max_wall_seconds: float | None = Field(default=None, gt=0)
    """Its wall limit: the default, and the most that a spec may ask for."""
    budget: BudgetTable = BudgetTable()
    """`max_tokens` and `max_cost_micros` for each run with its descendants. A spec can only lower them."""
    instructions: str = Field(default="", exclude=True)


# Spelled with any case, and with or without "_" and "-".
FIELDS = {name.replace("_", ""): name for name in ModelAgent.model_fields if name != "instructions"}
FIELDS["maxturns"] = "max_iterations"  # Claude Code's name for it.
FIELDS["fallbackmodel"] = "fallback_models"


def read_agent(path: Path, warn: Callable[[str], None]) -> ModelAgent | None:
    """None if the file has no front matter."""
    first_line, fields, body = front_matter.read(path, FIELDS)
    if not first_line:
        return None
    values: dict[str, Any] = {"name": path.stem, "instructions": body}
    lines: dict[str, int] = {}
    given = {_field(key) for _, key, _ in fields}
    for line, key, source in fields:
        name = _field(key)
        if not name and (intended := slips.intended(key, FIELDS, given)):
            raise SetupError(f"{path}:{line}: the key {key!r} is unknown: did you mean `{intended}`?")
        if name == "description" or (name in (None, "skills") and source.partition("\n")[0].strip()):
            _check_text(source, key, f"{path}:{line}", warn)
        if not name:
            outcome = ": what it restricts is not enforced" if plain(key) in slips.UNENFORCED else ""
            warn(f"{path}:{line}: the key {key!r} is unknown, and ignored{outcome}")
        elif name in lines:
            raise SetupError(f"{path}:{line}: {name} is already given on line {lines[name]}")
        else:
            lines[name] = line
            if (value := front_matter.value_of(name, source, f"{path}:{line}")) is not None:
                values[name] = value
    for name in values.keys() & {"effort", "temperature", "skills"}:  # Other tools give these other values.
        try:
            ModelAgent(name="any", **{name: values[name]})
        except ValidationError as error:
            warn(f"{path}:{lines[name]}: {explain(error, ModelAgent)}, so it is ignored")
            del values[name]
    try:
        return ModelAgent(**values)
    except ValidationError as error:
        line = lines.get(str(error.errors()[0]["loc"][0]), first_line)
        raise SetupError(f"{path}:{line}: {explain(error, ModelAgent)}") from None


def _field(key: str) -> str | None:
    return FIELDS.get(plain(key))


def _check_text(source: str, key: str, where: str, warn: Callable[[str], None]) -> None:
    """Free text takes in whatever is not quite a key."""
    below = front_matter.TAGGED.sub("", source).partition("\n")[2]
    if lost := slips.lost_guard(below, FIELDS):
        raise SetupError(
            f"{where}: {lost!r} is read as part of {key}, so it would guard nothing: "
            f"start its line with `{slips.intended(lost, FIELDS, ())}:`, or reword it if it is text"
        )
    for lost in slips.lost_restrictions(below):
        warn(f"{where}: {lost!r} is read as part of {key}, so it is not enforced")
