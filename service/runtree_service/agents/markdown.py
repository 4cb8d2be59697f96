"""Reads a model agent from Markdown with front matter.

People write the description as free text, which YAML would refuse or silently cut at a "#".
So the front matter is first split into fields, and only the other fields are read as YAML.
"""

import itertools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, ValidationError

from runtree.errors import RuntreeError, SetupError
from runtree.values import to_payload
from runtree_service import schemas
from runtree_service.agents import slips, yaml_values
from runtree_service.settings import explain
from runtree_service.settings.tables import PolicyTable, Table, Tuning
from runtree_service.spelling import plain

KEY = re.compile(r"([A-Za-z_][\w-]*)[ \t]*:(.*)")
FENCE = re.compile(r"^---[ \t]*$", re.MULTILINE)
TAGGED = re.compile(r"<(\w+)>.*?</\1>", re.DOTALL)
LISTED = re.compile(r"(?:\([^)]*\)|[^,\n])+")  # The commas of Task(a, b) separate nothing.
# In a description, these start a line of sample dialogue.
SPEAKERS = {"user", "assistant", "context", "commentary", "example", "examples", "http", "https"}
# And these a sentence, though in lower case they are keys.
WORDS = {"Effort", "Temperature"}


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


class ModelAgent(Tuning, Definition):
    """An agent file."""

    tools: Names = ()
    """The only tools that it may call, as a list or separated by commas."""
    disallowed_tools: Names = ()
    """Tools to take out of that list, by name or by glob."""
    approval: Names = ()
    """Tools whose every call needs a person's approval, in this agent and in all below it."""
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
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise SetupError(f"{path}:{line}: is not UTF-8: save it as UTF-8") from None
    before, *parts = FENCE.split(text, maxsplit=2)
    if before.strip() or not parts:
        return None
    first_line = before.count("\n") + 1
    if len(parts) < 2:
        raise SetupError(f"{path}:{first_line}: the front matter has no closing ---")
    values: dict[str, Any] = {"name": path.stem, "instructions": parts[1].strip()}
    lines: dict[str, int] = {}
    fields = _split(parts[0])
    given = {_field(key) for _, key, _ in fields}
    for offset, key, source in fields:
        line, name = first_line + offset, _field(key)
        if not key:
            raise SetupError(f"{path}:{line}: expected `key: value`")
        if not name and (intended := slips.intended(key, FIELDS, given)):
            raise SetupError(f"{path}:{line}: the key {key!r} is unknown: did you mean `{intended}`?")
        if name == "description" or (not name and source.partition("\n")[0].strip()):
            _check_text(source, key, f"{path}:{line}", warn)
        if not name:
            outcome = ": what it restricts is not enforced" if plain(key) in slips.UNENFORCED else ""
            warn(f"{path}:{line}: the key {key!r} is unknown, and ignored{outcome}")
        elif name in lines:
            raise SetupError(f"{path}:{line}: {name} is already given on line {lines[name]}")
        else:
            lines[name] = line
            if (value := _value(name, source, f"{path}:{line}")) is not None:
                values[name] = value
    for name in values.keys() & {"effort", "temperature"}:  # Other tools give these other values.
        try:
            Tuning(**{name: values[name]})
        except ValidationError as error:
            warn(f"{path}:{lines[name]}: {explain(error, Tuning)}, so it is ignored")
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
    below = TAGGED.sub("", source).partition("\n")[2]
    if lost := slips.lost_guard(below, FIELDS):
        raise SetupError(
            f"{where}: {lost!r} is read as part of {key}, so it would guard nothing: "
            f"start its line with `{slips.intended(lost, FIELDS, ())}:`, or reword it if it is text"
        )
    for lost in slips.lost_restrictions(below):
        warn(f"{where}: {lost!r} is read as part of {key}, so it is not enforced")


def _split(front_matter: str) -> list[tuple[int, str, str]]:
    """Each field's line, key and text. Text before the first key has an empty key."""
    lines = front_matter.split("\n")
    keys = _keys(lines)
    starts = [*keys, len(lines)]
    stray = [(n, "", line) for n, line in enumerate(lines[: starts[0]]) if line.strip()[:1] not in ("", "#")]
    return stray + [
        (start, keys[start][1], "\n".join([keys[start][2], *lines[start + 1 : end]]))
        for start, end in itertools.pairwise(starts)
    ]


def _keys(lines: list[str]) -> dict[int, re.Match[str]]:
    """The lines that start a field. In a description, many only look as if they did."""
    untagged = TAGGED.sub(lambda tag: "\n".join("text" for _ in tag[0].split("\n")), "\n".join(lines))
    keys: dict[int, re.Match[str]] = {}
    description = None  # Its line, until a key that we know ends it.
    for number, (line, bare) in enumerate(zip(lines, untagged.split("\n"), strict=True)):
        match = KEY.fullmatch(line)
        if description is not None and (not KEY.fullmatch(bare) or _is_sentence(match)):
            match = None
        if match and _field(match[1]):
            keys[number] = match
            description = number if _field(match[1]) == "description" else None
        elif match and (description is None or not (match[1][0].isupper() or match[1] in SPEAKERS)):
            keys[number] = match
        elif description is not None and not match and line[:1] not in " \t#-]}":
            # The text goes on, so the unknown keys since its start were part of it.
            keys = {start: key for start, key in keys.items() if start <= description}
    return keys


def _is_sentence(match: re.Match[str] | None) -> bool:
    return match is not None and match[1] in WORDS and len(match[2].split()) > 1


def _value(name: str, source: str, where: str) -> Any:
    text = source.strip()
    if name == "description" and not text.startswith(("'", '"', "|", ">")):
        return _free_text(source)
    try:
        value = yaml_values.read(source, as_typed=name in ("name", "description"))
    except ValueError as error:
        if name == "description":
            return _free_text(source)
        if name.endswith(("tools", "approval")) and "\n" not in text and not text.startswith(("[", "'", '"')):
            return text  # Such as `*`, or Bash(git log: *).
        raise SetupError(f"{where}: {name}: {error}") from None
    return value.strip() or None if isinstance(value, str) else value


def _free_text(source: str) -> str:
    first, *rest = [line.rstrip() for line in source.strip().split("\n")]
    while rest and (not rest[-1] or rest[-1].startswith("#")):  # A comment on the next key.
        rest.pop()
    if all(line.startswith((" ", "\t")) for line in rest):  # One paragraph, wrapped as YAML allows.
        return " ".join(line.strip() for line in (first, *rest))
    return "\n".join((first, *rest))
