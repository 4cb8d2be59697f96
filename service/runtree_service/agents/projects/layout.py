"""Tells which files of a folder are agents, skills or Python to import, without running any."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from runtree.errors import SetupError
from runtree_service.agents import front_matter
from runtree_service.agents.markdown import FIELDS
from runtree_service.agents.projects.homes import MANIFEST, Home, read_plugin, read_project
from runtree_service.spelling import plain

FOREIGN_FOLDERS = (".", "node_modules", "__pycache__")
SKIPPED_FOLDERS = ("_", *FOREIGN_FOLDERS)
SKIPPED_MODULES = ("_", "test_", "conftest.py")
PARTS = ("agents", "skills", "commands")
MARKS = (*(f".claude/{part}" for part in PARTS), ".mcp.json", ".claude-plugin")
USES_RUNTREE = re.compile(rb"^(?:\xef\xbb\xbf)?[ \t]*(?:from|import)[ \t]+runtree\b", re.MULTILINE)
HAS_STATES = re.compile(rb"^states:", re.MULTILINE)

Kind = Literal["agent", "team", "module", "skill", "command"]


class Entry(NamedTuple):
    path: Path
    kind: Kind
    home: Home | None


class Layout:
    """Python is imported only in a plain folder of agents: never in a project, a plugin or a skill."""

    def __init__(self, root: Path) -> None:
        self.entries: list[Entry] = []
        self.importable: list[Path] = []  # Also those that only the folder's own code imports.
        self.homes: list[Home] = []
        self.warnings: list[str] = []
        self.errors: list[str] = []
        self._seen: set[Path] = set()
        try:
            (self._add_home if _is_home(root) else self._add_root)(root)
        except OSError as error:
            self.errors.append(str(error))

    def sources(self) -> list[Path]:
        own = [file for home in self.homes for file in (*home.files, home.root / ".mcp.json")]
        return [*(entry.path for entry in self.entries), *self.importable, *own]

    def _add_root(self, root: Path) -> None:
        """A folder of agents may well have a `.claude` too, for whoever works on it."""
        claude, is_plugin = root / ".claude", _is_bare_plugin(root)
        if not (is_plugin or any((root / mark).exists() for mark in MARKS)):
            is_for_skills = any(map(_skill_file, root.iterdir()))  # They often share scripts.
            return self._add_plain(root, imports=not is_for_skills or _has_own_code(root))
        has_agents = (claude / "agents").is_dir()
        is_plain = not _skill_file(root) and _has_own_agents(root, is_plugin, only_top=has_agents)
        is_plain |= (root / ".claude-plugin/marketplace.json").exists() and not is_plugin
        if not is_plain and (has_agents or not is_plugin):
            if is_plugin:
                self.warnings.append(
                    f"{root}: only its .claude is read: to use it as a plugin, add {MANIFEST}"
                )
            return self._add_home(claude)
        if has_agents or (claude / "skills").is_dir():
            self.warnings.append(
                f"{claude}: is not read, as {root} has its own: to use it, name it as `agents`"
            )
        return self._add_plain(root, _has_own_code(root)) if is_plain else self._add_home(root)

    def _add_plain(self, root: Path, imports: bool) -> None:
        self._add_folder(root, None, imports)
        if imports:
            modules = [entry.path for entry in self.entries if entry.kind == "module"]
            every = _files(root, FOREIGN_FOLDERS, set())
            self.importable = [*(path for path in every if path.suffix == ".py"), *modules]

    def _add_home(self, folder: Path) -> None:
        """Takes a plugin, or a project's `.claude`."""
        try:
            if ".claude" in (folder.name, folder.resolve().name):
                root = (folder if folder.name == ".claude" else folder.resolve()).parent
                home = read_project(root, self.warnings.append)
            else:
                home = read_plugin(folder, self.warnings.append)
            listed = {part: [*home.paths(part, home.listed(part), self.warnings.append)] for part in PARTS}
        except (SetupError, OSError) as error:
            self.errors.append(str(error))
            return
        self.homes.append(home)
        if home.plugin and (file := _skill_file(folder)):
            self._add_skill(file, home)
        for path in dict.fromkeys([folder / "skills", *listed["skills"]]):
            self._add_skills(path, home)
        for path in listed["commands"] or [folder / "commands"]:
            self._add_commands(path, home)
        for path in listed["agents"] or [folder / "agents"]:
            self._add_folder(path, home, imports=False)

    def _add_folder(self, folder: Path, home: Home | None, imports: bool) -> None:
        for path in _files(folder, SKIPPED_FOLDERS, self._seen):
            if file := _skill_file(path):
                self._add_skill(file, home)
            elif path.is_dir():
                self._add_home(path)
            elif _is_markdown(path):
                self.entries.append(Entry(path, "agent", home))
            elif team_name(path):
                self.entries.append(Entry(path, "team", home))
            elif _looks_like_team(path):
                self.warnings.append(f"{path}: is skipped: a team's file is named NAME.team.yaml")
            elif path.suffix == ".py" and not path.name.startswith(SKIPPED_MODULES):
                if imports:
                    self.entries.append(Entry(path, "module", home))
                elif home:
                    self.warnings.append(f"{path}: is not imported, as it is part of a project or plugin")

    def _add_skills(self, folder: Path, home: Home) -> None:
        for path in _files(folder, SKIPPED_FOLDERS, set()):
            if file := _skill_file(path):
                self._add_skill(file, home)
            elif _is_markdown(path) and path.parent == folder:
                self.warnings.append(f"{path}: is skipped: a skill is a folder with a SKILL.md")

    def _add_commands(self, folder: Path, home: Home) -> None:
        for path in _files(folder, SKIPPED_FOLDERS, self._seen):
            if file := _skill_file(path):
                self._add_skill(file, home)
            elif _is_markdown(path) and home.holds_markdown(path):
                self.entries.append(Entry(path, "command", home))
            elif _is_markdown(path):
                self.warnings.append(f"{path}: is skipped, as it is a link that leads elsewhere")

    def _add_skill(self, file: Path, home: Home | None) -> None:
        is_skill = file.resolve().name.lower() == "skill.md"
        if not (is_skill or (home or Home(file.parent)).holds_markdown(file)):
            self.warnings.append(f"{file}: is skipped, as it is a link that leads elsewhere")
        elif (entry := Entry(file, "skill", home)) not in self.entries:
            self.entries.append(entry)


def _files(start: Path, skipped: tuple[str, ...], seen: set[Path], is_top: bool = True) -> Iterator[Path]:
    """Follows links, since people link their collections in, and gives each file once.

    It gives the folder of a skill, or of a plugin or project below `start`, in place of its files.
    """
    if (real := Path(os.path.realpath(start))) in seen:
        return
    if not start.is_dir():
        if start.exists() or not is_top:  # A broken link is an error for whoever reads it.
            seen.add(real)
            yield start
        return
    seen.add(real)
    if _skill_file(start) or (_is_home(start) and not is_top):
        yield start
        return
    for path in sorted(start.iterdir()):
        is_foreign = path.is_dir() and (path.name.startswith(skipped) or (path / "pyvenv.cfg").exists())
        if not (is_foreign or path.name.startswith(".")):
            yield from _files(path, skipped, seen, is_top=False)


def _skill_file(path: Path) -> Path | None:
    """Elsewhere than in `skills`, `skill.md` may be an agent of that name."""
    is_listed = "skills" in path.parts[-3:-1]
    files = sorted(path.iterdir()) if path.is_dir() else [path] * (path.name == "SKILL.md")
    named = (f for f in files if f.name == "SKILL.md" or (is_listed and f.name.lower() == "skill.md"))
    return next(filter(Path.is_file, named), None)


def team_name(path: Path) -> str:
    """Empty for any other file."""
    found = re.fullmatch(r"(.+)\.team\.ya?ml", path.name, re.IGNORECASE)
    return found[1] if found else ""


def _looks_like_team(path: Path) -> bool:
    with suppress(OSError):
        return path.suffix in (".yaml", ".yml") and bool(HAS_STATES.search(path.read_bytes()))
    return False


def _is_markdown(path: Path) -> bool:
    is_other = path.stem.lower() == "readme" or path.name == "CLAUDE.md"
    return path.suffix.lower() == ".md" and not is_other


def _is_home(folder: Path) -> bool:
    return ".claude" in (folder.name, folder.resolve().name) or (folder / MANIFEST).is_file()


def _is_bare_plugin(root: Path) -> bool:
    """A plugin needs no manifest."""
    has_skills = _skill_file(root) or any(map(_skill_file, root.glob("skills/*")))
    has_both = (root / "agents").is_dir() and (root / "commands").is_dir()
    return bool(has_skills or has_both or (root / "hooks/hooks.json").exists())


def _has_own_agents(root: Path, is_plugin: bool, only_top: bool) -> bool:
    passed_over = ("docs", *PARTS * is_plugin)
    with suppress(PermissionError):  # A folder of agents has no such part, but a repository may.
        for path in sorted(root.iterdir()) if only_top else _files(root, SKIPPED_FOLDERS, set()):
            is_candidate = path.relative_to(root).parts[0] not in passed_over
            if _uses_runtree(path) or (is_candidate and (_is_agent(path) or team_name(path))):
                return True
    return False


def _has_own_code(root: Path) -> bool:
    return any(map(_uses_runtree, _files(root, SKIPPED_FOLDERS, set())))


def _uses_runtree(path: Path) -> bool:
    is_module = path.suffix == ".py" and not path.name.startswith(("test_", "conftest.py"))
    return is_module and path.is_file() and bool(USES_RUNTREE.search(path.read_bytes()))


def _is_agent(path: Path) -> bool:
    """A site's pages have front matter too, with keys such as `title`."""
    with suppress(SetupError, OSError):
        if _is_markdown(path) and path.is_file() and (document := front_matter.read(path, FIELDS)).first_line:
            names = {FIELDS.get(plain(key)) for _, key, _ in document.fields if key != "color"}
            return None not in names or bool(names & {"tools", "spawnable"})
    return False
