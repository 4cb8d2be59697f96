"""Walks a folder, leaving out what is hidden or what git ignores."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import regex
from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern

from runtree_service.agents.tools.tool import ToolError

# The caller searches, under its time limit: the patterns come from files that anyone may have written.
Finds = Callable[[regex.Pattern[str], str], regex.Match[str] | None]


class _Rule(NamedTuple):
    base: str  # The folder that it is relative to, with a last slash.
    pattern: regex.Pattern[str]
    ignores: bool
    only_folders: bool


def visible_files(start: Path, root: Path, finds: Finds, is_confined: bool = False) -> Iterator[Path]:
    """`start` itself may be hidden or ignored. Rules count from the top of its repository, or from `root`.

    If it `is_confined`, the only rules are those in plain .gitignore files from `root` down.
    """
    above = [start, *start.parents]
    top = root if is_confined else next((each for each in above if os.path.exists(each / ".git")), root)
    rules_in = _plain_rules_in if is_confined else _rules_in
    rules = [rule for folder in reversed(above[1 : above.index(top) + 1]) for rule in rules_in(folder)]
    inherited = {str(start): rules}
    for folder, folders, files in os.walk(start):  # It never follows a link to a folder.
        rules = inherited.pop(folder)
        if ".git" in folders or ".git" in files:  # Another repository has only its own rules.
            rules = []
        rules = rules + rules_in(Path(folder))
        folders[:] = _visible(folder, folders, rules, finds)
        inherited |= {os.path.join(folder, name): rules for name in folders}
        of_files = [rule for rule in rules if not rule.only_folders]
        yield from (Path(folder, name) for name in _visible(folder, files, of_files, finds))


def ignored_among(paths: Iterable[str], lines: Mapping[str, list[str]], finds: Finds) -> set[str]:
    """For files that are on no disk. `lines` are those of each .gitignore, by its folder: "" or "a/b/"."""
    rules_of = {folder: _rules(folder, each) for folder, each in lines.items()}

    def is_ignored(path: str) -> bool:
        rules, folder = list[_Rule](), ""
        for name in path.split("/"):
            rules += rules_of.get(folder, [])
            fitting = [rule for rule in rules if folder + name != path or not rule.only_folders]
            if _is_ignored(folder + name, fitting, finds):
                return True
            folder += f"{name}/"
        return False

    return set(filter(is_ignored, paths))


def _visible(folder: str, names: list[str], rules: list[_Rule], finds: Finds) -> list[str]:
    shown = (name for name in names if not name.startswith("."))
    return sorted(name for name in shown if not _is_ignored(os.path.join(folder, name), rules, finds))


def _is_ignored(path: str, rules: list[_Rule], finds: Finds) -> bool:
    for rule in reversed(rules):
        match = finds(rule.pattern, path.removeprefix(rule.base))
        if match and not match.lastgroup:  # A group marks a match of a folder above, which is judged already.
            return rule.ignores
    return False


def _rules_in(folder: Path) -> list[_Rule]:
    """The weakest first."""
    lines = [*_lines(_git_folder(folder) / "info/exclude"), *_lines(folder / ".gitignore")]
    return _rules(os.path.join(folder, ""), lines)


def _plain_rules_in(folder: Path) -> list[_Rule]:
    file = folder / ".gitignore"
    return [] if file.is_symlink() else _rules(os.path.join(folder, ""), _lines(file))


def _rules(base: str, lines: list[str]) -> list[_Rule]:
    rules = []
    for line in lines:
        only_folders = line.rstrip(" ").endswith("/")
        with suppress(ValueError, regex.error):  # Git passes over a malformed line, too.
            source, ignores = GitIgnoreSpecPattern.pattern_to_regex(
                line.rstrip(" /") if only_folders else line
            )
            if source:
                rules.append(_Rule(base, regex.compile(source), bool(ignores), only_folders))
    return rules


def _git_folder(folder: Path) -> Path:
    """In a submodule or a worktree, .git is a file that says where it is."""
    git = folder / ".git"
    if pointer := _lines(git):
        git = folder / pointer[0].removeprefix("gitdir: ")
    return git.joinpath(*_lines(git / "commondir")[:1])


def _lines(file: Path) -> list[str]:
    if not os.path.isfile(file):
        return []
    try:
        return file.read_text(encoding="utf-8-sig", errors="surrogateescape").split("\n")
    except OSError as error:
        raise ToolError(f"cannot tell what git ignores: {file.name}: {error.strerror}") from None
