"""Skills: instructions that a model loads when it needs them. A command is a skill with no folder."""

import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from runtree.errors import SetupError
from runtree_service.agents import front_matter, slips
from runtree_service.agents.markdown import ModelAgent
from runtree_service.agents.projects.homes import Home
from runtree_service.spelling import meant, plain

SKILL_TOOL = "Skill"
GUARD = "disable-model-invocation"
TEXTS = ("description", "when_to_use", "argument-hint")
# Each would change what the agent may do, or how it runs.
UNSUPPORTED = ("allowed-tools", "disallowed-tools", "hooks", "context", "agent", "model", "effort", "paths")
FIELDS = {plain(key): key for key in ("name", "arguments", GUARD, *TEXTS, *UNSUPPORTED)}
COMMAND = re.compile(r"(?<!\S)!`([^`\n]+)`|^[ \t]*```!\s*\n((?s:.*?))\n[ \t]*```", re.MULTILINE)
PLACEHOLDER = re.compile(r"\$ARGUMENTS\[(\d{1,4})\]|\$(\d{1,4})\b(?![.,]\d)|\$([A-Za-z_]\w*)|\$\{(\w+)\}")


@dataclass(frozen=True)
class Skill:
    name: str
    aliases: frozenset[str]
    description: str
    body: str
    source: Path
    folder: Path | None
    home: Home | None
    parameters: tuple[str, ...]
    is_for_models: bool

    @property
    def place(self) -> str:
        """Where models and their commands find its folder, on every replica."""
        if (
            self.folder
            and self.home
            and self.home.plugin
            and self.folder.is_relative_to(self.home.root.resolve())
        ):
            return str(self.home.place / self.folder.relative_to(self.home.root.resolve()))
        return f"/skills/{self.name}"

    @property
    def has_commands(self) -> bool:
        return bool(COMMAND.search(self.body) or (self.folder and (self.folder / "scripts").is_dir()))

    def text(self, arguments: str = "", run_id: str = "") -> str:
        """What a model is told. Commands are left to it, so that each is a call of `Bash` like any other."""
        words, used = _words(arguments), False
        given = dict.fromkeys(self.parameters, "") | dict(zip(self.parameters, words, strict=False))
        given |= {str(index): word for index, word in enumerate(words)} | {"ARGUMENTS": arguments}
        known = {"CLAUDE_SKILL_DIR": self.place, "CLAUDE_PROJECT_DIR": ".", "CLAUDE_SESSION_ID": run_id}
        known["CLAUDE_PLUGIN_ROOT"] = self.home.place if self.home and self.home.plugin else ""

        def fill(match: re.Match[str]) -> str:
            nonlocal used
            name = match[match.lastindex or 0]
            used |= name in given
            return given.get(name, known.get(name) or match[0])

        body = PLACEHOLDER.sub(fill, COMMAND.sub(lambda m: f"[the output of `{m[1] or m[2]}`]", self.body))
        parts = [
            f"The skill {self.name}" + f", whose files are in {self.place}" * bool(self.folder) + ":",
            body,
        ]
        if COMMAND.search(self.body):
            parts.append(
                "The commands in [the output of `...`] have not been run. Run them first, with Bash. "
                "If you have no such tool, say so, and do not guess their output."
            )
        return "\n\n".join(parts + [f"ARGUMENTS: {arguments}"] * bool(arguments and not used))


class Skills:
    def __init__(self) -> None:
        self._by_name: dict[str, Skill] = {}

    def add(self, skill: Skill, warn: Callable[[str], None]) -> None:
        if (first := self._by_name.setdefault(skill.name, skill)) is skill:
            return
        if skill.folder or not first.folder:
            raise SetupError(f"{skill.source}:1: the name {skill.name!r} is taken, by {first.source}")
        warn(f"{skill.source}: is skipped, since the skill {first.source} has its name")

    def offered(self) -> list[Skill]:
        return [skill for skill in self._by_name.values() if skill.is_for_models]

    def find(self, name: str) -> Skill:
        """Raises LookupError, with the reason."""
        name = name.strip().removeprefix("/")
        found = [s for s in self._by_name.values() if name in s.aliases]
        found = [self._by_name[name]] if name in self._by_name else found
        if not found:
            raise LookupError(f"there is no skill {name[:100]!r}")
        if len(found) > 1:
            raise LookupError(f"the skill {name!r} may be {' or '.join(skill.name for skill in found)}")
        if not found[0].is_for_models:
            raise LookupError(f"the skill {name!r} has {GUARD}")
        return found[0]

    def equip(self, agent: ModelAgent, notes: list[str]) -> ModelAgent:
        """Adds the skills that it names, and the tool that reads them. Claude Code gives that to all."""
        texts = []
        for name in agent.skills:
            try:
                texts.append(self.find(name).text())
            except LookupError as error:
                notes.append(f"skills: {error}, so it goes without")
        gets_tool = bool(self.offered() and (texts or "tools" not in agent.model_fields_set))
        instructions = "\n\n".join(dict.fromkeys([agent.instructions, *texts])).strip()
        tools = (*agent.tools, *[SKILL_TOOL] * gets_tool)
        return agent.model_copy(update={"instructions": instructions, "tools": tools})


def read_skill(path: Path, kind: str, home: Home | None, warn: Callable[[str], None]) -> Skill:
    _, fields, body = front_matter.read(path, FIELDS)
    given = _by_name(path, fields)
    folder = path.parent.resolve() if kind == "skill" else None
    description, *more = (_text(path, given, key) for key in TEXTS)
    more[1] = more[1] and f"Arguments: {more[1]}"
    description = description or body.partition("\n")[0].lstrip("# ")
    is_for_models = not _is_set(path, *given.get(GUARD, (0, "")))
    if not is_for_models:
        warn(f"{path}:{given[GUARD][0]}: no model can load it, and Runtree has no slash commands")
    elif ignored := [key for key in given if key in UNSUPPORTED]:
        warn(
            f"{path}:{given[ignored[0]][0]}: not supported in a skill, and ignored: {', '.join(ignored)}. "
            "A skill has the model, tools and approvals of the agent that loads it"
        )
    if not body:
        warn(f"{path}:1: has no instructions")
    names = _names(path, folder, home, _text(path, given, "name"))
    return Skill(
        name=names[0],
        aliases=frozenset(names),
        description=" ".join(" ".join([description, *more]).split()),
        body=body,
        source=path,
        folder=folder,
        home=home,
        parameters=_parameters(given.get("arguments", (0, ""))[1]),
        is_for_models=is_for_models,
    )


def _by_name(path: Path, fields: list[tuple[int, str, str]]) -> dict[str, tuple[int, str]]:
    """The line and text of each key that we know. People add many others, such as `version`."""
    given: dict[str, tuple[int, str]] = {}
    for line, key, source in fields:
        name = FIELDS.get(plain(key))
        inside = [key for _, key in slips.LOOSE_KEY.findall(source)] if name == "description" else []
        if name != GUARD and any(meant(each, [GUARD]) for each in (key, *inside)):
            raise SetupError(f"{path}:{line}: this would guard nothing: start a line with `{GUARD}:`")
        if name in given:
            raise SetupError(f"{path}:{line}: {name} is already given on line {given[name][0]}")
        if name:
            given[name] = line, source
    return given


def _text(path: Path, given: dict[str, tuple[int, str]], key: str) -> str:
    line, source = given.get(key, (0, ""))
    value = front_matter.value_of("name" if key == "name" else "description", source, f"{path}:{line}")
    if not isinstance(value, str | None):
        raise SetupError(f"{path}:{line}: {key}: must be text")
    return value or ""


def _is_set(path: Path, line: int, source: str) -> bool:
    try:
        return TypeAdapter(bool).validate_python(
            front_matter.value_of(GUARD, source, f"{path}:{line}") or False
        )
    except ValidationError:
        raise SetupError(f"{path}:{line}: {GUARD}: must be true or false") from None


def _names(path: Path, folder: Path | None, home: Home | None, stated: str) -> list[str]:
    """Its own comes first. It is its folder's, as a copied skill often still states another."""
    if folder is None:
        _, is_inside, groups = f"/{path.parent}/".rpartition("/commands/")
        names = [groups.replace("/", ":") * bool(is_inside) + path.stem, path.stem, stated]
    elif home and path.parent == home.root:  # An installed plugin's folder is named for its version.
        names = [stated.replace("/", "-"), folder.name]
    else:
        names = [path.parent.name or folder.name, stated]
    names = [name for name in names if name]
    return [*(f"{home.plugin}:{name}" for name in names if home and home.plugin), *names]


def _parameters(source: str) -> tuple[str, ...]:
    """From `a b`, a list of names, or a list of tables with a `name`."""
    return tuple(re.findall(r"\bname:\s*\W?(\w+)", source) or re.findall(r"\w+", source))


def _words(arguments: str) -> list[str]:
    try:
        return shlex.split(arguments)
    except ValueError:  # An apostrophe.
        return arguments.split()
