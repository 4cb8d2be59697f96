"""A project or a plugin, and what its own files say of it."""

import json
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runtree.errors import SetupError
from runtree_service.agents.front_matter import read_text
from runtree_service.agents.markdown import ModelAgent

MANIFEST = ".claude-plugin/plugin.json"
IMPORT = re.compile(r"(?<!\S)@(\S+\.md)\b")
UNFIT = re.compile(r"[^\w-]")
# What Claude Code would act on, and Runtree does not.
UNSUPPORTED_KEYS = (
    "hooks",
    "lspServers",
    "outputStyles",
    "monitors",
    "channels",
    "workflows",
    "dependencies",
)
UNSUPPORTED_PATHS = ("hooks/hooks.json", ".lsp.json", "output-styles", "monitors", "workflows", "rules")


@dataclass
class Home:
    root: Path
    plugin: str = ""  # Its name, if it is one.
    manifest: dict[str, Any] = field(default_factory=dict)
    memory: str = ""  # Its CLAUDE.md.
    files: list[Path] = field(default_factory=list)  # Those that were read for this.

    @property
    def place(self) -> str:
        """Where models and their commands find a plugin, on every replica."""
        return f"/plugins/{self.plugin}"

    def holds(self, path: Path) -> bool:
        """Also if `.claude` itself is a link."""
        real = Path(os.path.realpath(path))
        folders = [self.root] if self.plugin else [self.root, self.root / ".claude"]
        return any(real.is_relative_to(folder.resolve()) for folder in folders)

    def holds_markdown(self, path: Path) -> bool:
        """A link may lead to a file of credentials, whose text would go to a model."""
        return self.holds(path) and os.path.realpath(path).lower().endswith(".md")

    def adopt(self, agent: ModelAgent) -> ModelAgent:
        text = f"{agent.instructions}\n\n{self.memory}".strip()
        if not self.plugin:
            return agent.model_copy(update={"instructions": text})
        # Claude Code puts the plugin's name in those of its MCP tools.
        scoped, given = f"mcp__plugin_{self.plugin}_", agent.model_fields_set
        changes: dict[str, Any] = {
            key: tuple(name.replace(scoped, "mcp__") for name in getattr(agent, key))
            for key in given & {"tools", "disallowed_tools", "approval"}
        }
        changes["instructions"] = text.replace("${CLAUDE_PLUGIN_ROOT}", self.place)
        return agent.model_copy(update=changes)

    def listed(self, key: str) -> list[Any]:
        """A manifest gives one entry, or a list."""
        value = self.manifest.get(key) or []
        return value if isinstance(value, list) else [value]

    def paths(self, key: str, entries: list[Any], warn: Callable[[str], None]) -> Iterator[Path]:
        """Git keeps no empty folder, so one that is missing is no error."""
        for entry in entries:
            path = self.root / str(entry).removeprefix("${CLAUDE_PLUGIN_ROOT}/")
            named = f"{line_of(self.root / MANIFEST, key)}: {key}: {json.dumps(entry)[:80]}"
            if not (isinstance(entry, str) and os.path.exists(path)):
                warn(f"{named} is ignored, as it is no path of a file or folder")
            elif self.holds(path):
                yield path
            else:
                raise SetupError(f"{named} is outside the plugin")


def read_project(root: Path, warn: Callable[[str], None]) -> Home:
    home, claude = Home(root), root / ".claude"
    texts = [text for file in (root, claude) for text in _memory(file / "CLAUDE.md", home, warn)]
    home.memory = "\n\n".join(texts)
    _name_unsupported(claude, warn)
    return home


def read_plugin(root: Path, warn: Callable[[str], None]) -> Home:
    manifest = read_json(file := root / MANIFEST)
    name = UNFIT.sub("_", str(manifest.get("name") or root.resolve().name))
    for key in filter(manifest.get, UNSUPPORTED_KEYS):
        warn(f"{line_of(file, key)}: {key} is not supported, and ignored")
    _name_unsupported(root, warn)
    return Home(root, name, manifest, files=[file])


def read_json(path: Path) -> dict[str, Any]:
    """A file that is missing or blank says nothing."""
    text = read_text(path) if path.is_file() else ""
    try:
        value = json.loads(text) if text.strip() else {}
    except json.JSONDecodeError as error:
        raise SetupError(f"{path}:{error.lineno}: is not JSON: {error.msg}") from None
    except (RecursionError, ValueError):
        raise SetupError(f"{path}:1: is nested too deeply, or has too long a number") from None
    if not isinstance(value, dict):
        raise SetupError(f"{path}:1: must be a JSON object")
    return value


def line_of(path: Path, key: str) -> str:
    """`file:line` of a key in a JSON file. One that opens an object comes before others of its name."""
    text, quoted = read_text(path), re.escape(json.dumps(key, ensure_ascii=False))
    found = re.search(rf"{quoted}\s*:\s*\{{", text) or re.search(rf"{quoted}\s*:", text)
    line = text.count("\n", 0, found.start() if found else 0) + 1
    return f"{path}:{line}"


def _memory(file: Path, home: Home, warn: Callable[[str], None]) -> Iterator[str]:
    """Its text, and then that of the files which it names as `@docs/style.md`."""
    if not os.path.isfile(file) or any(map(file.samefile, home.files)):
        return
    if not home.holds_markdown(file):
        warn(f"{file}: is skipped, as it is no Markdown file of the project")
        return
    home.files.append(file)
    yield (text := read_text(file).strip())
    for name in IMPORT.findall(text):
        yield from _memory(file.parent / name, home, warn)


def _name_unsupported(folder: Path, warn: Callable[[str], None]) -> None:
    for name in UNSUPPORTED_PATHS:
        if (folder / name).exists():
            warn(f"{folder / name}: is not supported, and ignored")
    for file in (folder / "settings.json", folder / "settings.local.json"):
        try:
            keys = [key for key in read_json(file) if key != "$schema"]
        except SetupError as error:
            warn(f"{error}, but Runtree does not use it")
            continue
        if keys:
            warn(
                f"{file}: gives no rights and enforces no rules, so these are ignored: {', '.join(keys)}. "
                "To restrict an agent, use `disallowed_tools` and `approval`"
            )
