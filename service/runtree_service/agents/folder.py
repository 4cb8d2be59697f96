"""Finds the agents, tools and skills in a folder."""

import inspect
import traceback
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from runtree.agents.definitions import CodeAgent, FunctionTool
from runtree.agents.lifespans import Lifespan, open_deps, require_one
from runtree.agents.policies import marks_of
from runtree.errors import SetupError
from runtree_service.agents.importer import Importer
from runtree_service.agents.markdown import ModelAgent, read_agent
from runtree_service.agents.projects.homes import Home
from runtree_service.agents.projects.layout import Layout
from runtree_service.agents.projects.skills import Skills, read_skill

if TYPE_CHECKING:
    from runtree_service.agents.team_files import TeamFile


@dataclass
class Folder:
    agents: list[tuple[str, CodeAgent | ModelAgent]] = field(default_factory=list)  # Each with its file.
    tools: list[tuple[str, FunctionTool]] = field(default_factory=list)
    teams: list["TeamFile"] = field(default_factory=list)  # Each is among the agents too.
    skills: Skills = field(default_factory=Skills)
    homes: list[Home] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    step_limits: dict[str, str] = field(default_factory=dict)  # Each with a step that names it.
    lifespans: list[Lifespan] = field(default_factory=list)
    deps: Any = None  # An app's own, in place of a lifespan.

    def add(self, member: CodeAgent | FunctionTool | Lifespan, source: str) -> None:
        """Unless it is there already."""
        if isinstance(member, CodeAgent) and all(member is not known for _, known in self.agents):
            self.agents.append((source, member))
        elif isinstance(member, FunctionTool) and all(member is not known for _, known in self.tools):
            self.tools.append((source, member))
        elif isinstance(member, Lifespan) and member not in self.lifespans:
            self.lifespans.append(member)

    def places(self) -> dict[str, Path]:
        """The folders of its plugins and skills, by where commands find them."""
        own = {
            s.place: s.folder for s in self.skills.offered() if s.folder and s.place.startswith("/skills/")
        }
        return {home.place: home.root for home in self.homes if home.plugin} | own

    @asynccontextmanager
    async def alive(self) -> AsyncIterator["Folder"]:
        """Runs the lifespan, and gives a copy whose agents and tools have their `deps`."""
        async with open_deps(self.lifespans, self.deps) as deps:
            agents = [(at, replace(a, deps=deps) if isinstance(a, CodeAgent) else a) for at, a in self.agents]
            yield replace(self, agents=agents, tools=[(at, replace(t, deps=deps)) for at, t in self.tools])


def read_folder(root: Path | None) -> Folder:
    """Raises one SetupError that names every broken file."""
    folder = Folder()
    if root is None:
        return folder
    if not root.is_dir():
        raise SetupError(f"the agents folder {root} does not exist")
    layout = Layout(root)
    folder.homes, folder.warnings, errors = layout.homes, layout.warnings, layout.errors
    modules = [root.resolve() / path.relative_to(root) for path in layout.importable]
    importer = Importer.of(root.resolve(), modules) if modules else None
    for path, kind, home in layout.entries:
        try:
            if kind == "module" and importer:
                _collect(_import(importer, path, root), str(path), folder)
            elif kind == "team":
                from runtree_service.agents.team_files import TeamFile  # Slow to import.

                folder.teams.append(team := TeamFile(path))
                folder.add(team.agent, str(path))
            elif kind in ("skill", "command"):
                folder.skills.add(
                    read_skill(path, kind, home, folder.warnings.append), folder.warnings.append
                )
            elif agent := read_agent(path, folder.warnings.append):
                folder.agents.append((str(path), home.adopt(agent) if home else agent))
            else:
                folder.warnings.append(f"{path}: does not start with front matter (---), so it is skipped")
        except (SetupError, OSError) as error:
            errors.append(str(error))
            if isinstance(error.__cause__, KeyboardInterrupt):
                break
    if errors:
        raise SetupError("\n".join(dict.fromkeys(errors)))
    require_one(folder.lifespans)
    return folder


def source_files(root: Path) -> list[Path]:
    """All that an edit could change the folder's agents through."""
    return Layout(root).sources()


def _collect(module: ModuleType, source: str, folder: Folder) -> None:
    for value in vars(module).values():
        if isinstance(value, CodeAgent | FunctionTool | Lifespan):
            folder.add(value, source)
        elif inspect.isfunction(value) and (marks := marks_of(value)).gives:
            folder.step_limits[marks.policy.limit] = f"{source}: the step {value.__name__!r}"
            try:
                marks.gives.require_resolved()
            except TypeError as error:
                raise SetupError(f"{source}: {error}") from None


def _import(importer: Importer, path: Path, root: Path) -> ModuleType:
    try:
        return importer.load(root.resolve() / path.relative_to(root))
    except BaseException as error:
        report = traceback.TracebackException.from_exception(error)  # It copes with a broken __str__.
        raise SetupError(f"{_where(error, path, root)}: {type(error).__name__}: {report}") from error


def _where(error: BaseException, path: Path, root: Path) -> str:
    """The failing line: in the file, or else in an `__init__.py` above it."""
    frames = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError):
        frames.append((error.filename or "", error.lineno))
    lines, inside = dict(frames), path.relative_to(root)
    for file in (inside, *(folder / "__init__.py" for folder in inside.parents)):
        if line := lines.get(str(root.resolve() / file)):
            return f"{root / file}:{line}"
    return f"{path}:1"
