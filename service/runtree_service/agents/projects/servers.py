"""The MCP servers of a project or plugin. One starts, and reads variables, only as the settings say."""

import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from runtree.errors import SetupError, masking
from runtree_service.agents.projects.homes import MANIFEST, Home, line_of, read_json
from runtree_service.settings import Settings, explain
from runtree_service.settings.tables import McpTable

REFERENCE = re.compile(r"\$\{([^{}]*?)(?::-([^}]*))?\}")
VARIABLE = re.compile(r"[A-Za-z_]\w*")
FOLDERS = ("CLAUDE_PLUGIN_ROOT", "CLAUDE_PROJECT_DIR")
TYPES = ("", "stdio", "http", "streamable-http", "streamableHttp")
UNSUPPORTED = ("oauth", "headersHelper", "envFile")


class Entry(BaseModel):
    """People add other keys, such as `description`."""

    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True)

    type: str = ""
    command: str = ""
    args: list[str] = []
    cwd: str = ""
    env: dict[str, str] = {}
    url: str = ""
    headers: dict[str, str] = {}

    def references(self) -> list[tuple[str, str | None]]:
        """Each variable, with its default."""
        texts = [self.command, *self.args, self.cwd, *self.env.values(), self.url, *self.headers.values()]
        found = (match for text in texts for match in REFERENCE.finditer(text))
        return [(_variable(match), match[2]) for match in found if match[1] not in FOLDERS]


@dataclass(frozen=True)
class Declared:
    name: str
    file: Path
    home: Home
    value: object

    def __str__(self) -> str:
        return f"{line_of(self.file, self.name)}: the MCP server {self.name!r}"

    @property
    def heading(self) -> str:
        return f"[mcp.{self.name if re.fullmatch('[A-Za-z0-9_-]+', self.name) else json.dumps(self.name)}]"

    def entry(self, table: McpTable) -> Entry:
        """Without what the settings give in its place."""
        try:
            entry = Entry.model_validate(self.value)
        except ValidationError as error:
            why = explain(error, Entry) if isinstance(self.value, dict) else "it must be a JSON object"
            raise SetupError(f"{self} is wrong: {why}") from None
        entry.env = {name: text for name, text in entry.env.items() if name not in table.env}
        replaced = {name.lower() for name in table.headers}
        entry.headers = {name: text for name, text in entry.headers.items() if name.lower() not in replaced}
        lacking = [f"the type {entry.type!r}"] * (entry.type not in TYPES)
        lacking += [key for key in UNSUPPORTED if key in (entry.model_extra or ())]
        lacking += [f"${{{name}}}" for name, _ in entry.references() if not VARIABLE.fullmatch(name)]
        if lacking:
            raise SetupError(
                f"{self} needs {', '.join(lacking)}, which Runtree does not support: "
                f"give {self.heading} a command or a streamable HTTP url of its own"
            )
        if bool(entry.command) == bool(entry.url):
            raise SetupError(f"{self} is wrong: give either command or url")
        return entry


def tables(homes: Sequence[Home], settings: Settings, warn: Callable[[str], None]) -> dict[str, McpTable]:
    """The settings' servers. Those with no command or url are filled in from their declarations."""
    wanted = [name for name, table in settings.mcp.items() if not (table.command or table.url)]
    if wanted and settings.agents and not homes:
        homes = [Home(settings.agents)]
    declared = [server for home in homes for server in _declared(home, warn)]
    for server in declared:
        if server.name not in settings.mcp:
            warn(_advice(server))
    filled = dict(settings.mcp)
    for name in wanted:
        found = [server for server in declared if server.name == name]
        if not found:
            others = f", only {', '.join(server.name for server in declared)}" * bool(declared)
            raise SetupError(
                f"mcp.{name}: give either command or url: no .mcp.json has such a server{others}"
            )
        if any((server.home, server.value) != (found[0].home, found[0].value) for server in found):
            raise SetupError(
                f"{found[-1]} is also in {found[0].file}: give {found[0].heading} a command or url"
            )
        filled[name] = _filled(found[0], settings.mcp[name], settings.workspace, warn)
    return filled


def _declared(home: Home, warn: Callable[[str], None]) -> Iterator[Declared]:
    """A plugin may leave out `mcpServers`, and its manifest may hold servers or name their files."""
    sources = {home.root / ".mcp.json": read_json(home.root / ".mcp.json")}
    for entry in home.listed("mcpServers"):
        if isinstance(entry, dict):
            sources.setdefault(home.root / MANIFEST, {}).update(entry)
        else:
            sources |= {file: read_json(file) for file in home.paths("mcpServers", [entry], warn)}
    for file, content in sources.items():
        servers = content.get("mcpServers", content)
        if not isinstance(servers, dict):
            raise SetupError(f"{line_of(file, 'mcpServers')}: mcpServers must be a JSON object")
        yield from (Declared(name, file, home, value) for name, value in servers.items() if name != "$schema")


def _advice(server: Declared) -> str:
    try:
        entry = server.entry(McpTable())
    except SetupError as error:
        return str(error)
    does = f"run `{' '.join([entry.command, *entry.args])}`" if entry.command else f"call {entry.url}"
    names = list(dict.fromkeys(name for name, _ in entry.references()))
    lines = f"{server.heading}" + f" with variables = {json.dumps(names)}" * bool(names)
    return f"{server} is off. To let it {masking.masked(does)}, add to runtree.toml: {lines}"


def _filled(
    server: Declared, table: McpTable, workspace: Path | None, warn: Callable[[str], None]
) -> McpTable:
    entry, root = server.entry(table), server.home.root.resolve()
    project = workspace.resolve() if workspace and server.home.plugin else root
    folders = dict(zip(FOLDERS, map(str, (root, project)), strict=True))
    values = {name: os.environ[name] for name in table.variables if name in os.environ} | folders
    for name, default in dict.fromkeys(entry.references()):
        remedy = f"add {json.dumps(name)} to `variables` under {server.heading}"
        if name not in values and default is None:
            raise SetupError(f"{server} needs ${name}: {'set it' if name in table.variables else remedy}")
        if name not in values and name in os.environ:
            warn(f"{server} gets its default for ${name}: to let it read the variable, {remedy}")

    def expand(text: str) -> str:
        text = REFERENCE.sub(lambda match: values.get(_variable(match)) or match[2] or "", text)
        if "${secret" in text:
            raise SetupError(f"{server} may not read a secret: put that in `headers` under {server.heading}")
        return text

    def literal(texts: dict[str, str]) -> dict[str, str]:
        """A table's own `$NAME` would read any variable."""
        return {name: text.replace("$", "$$") for name, text in texts.items()}

    given: dict[str, Any] = table.model_dump(exclude_unset=True)
    if entry.command:
        given |= {"command": expand(entry.command), "args": list(map(expand, entry.args))}
        given["env"] = literal(folders | {name: expand(text) for name, text in entry.env.items()}) | table.env
        given["cwd"] = table.cwd or str(root / expand(entry.cwd))
    else:
        given["url"] = expand(entry.url)
        given["headers"] = (
            literal({name: expand(text) for name, text in entry.headers.items()}) | table.headers
        )
    try:
        return McpTable(**given)
    except ValidationError as error:
        raise SetupError(f"{server} is wrong: {explain(error, McpTable)}") from None


def _variable(reference: re.Match[str]) -> str:
    """A plugin's option has the variable that Claude Code gives it."""
    head, _, option = reference[1].partition(".")
    return f"CLAUDE_PLUGIN_OPTION_{option.upper()}" if head == "user_config" else reference[1]
