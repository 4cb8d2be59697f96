"""Read, Glob and Grep, confined to one folder. Their docstrings are what models read."""

import io
import itertools
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import regex
from pydantic import Field

from runtree.errors import SetupError
from runtree_service.agents.tools import confidential
from runtree_service.agents.tools.ignoring import visible_files
from runtree_service.agents.tools.tool import Tool, ToolError, from_function

MAX_MATCHES, MAX_UNREAD = 500, 5
MAX_FILE_BYTES = 16 * 1024 * 1024
# Glob looks into smaller files for keys. It shows only names, and has to stay quick among large ones.
MAX_KEY_FILE_BYTES = 1024 * 1024
SEARCH_SECONDS = 20
# What the signs of a glob are in a regular expression.
GLOB = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]", "{": "(?:", "}": ")"}
GLOB_PART = regex.compile(r"\*\*/?|\[[^]]+\]|.", regex.DOTALL)
Count = Annotated[int, Field(ge=1)]


def open_workspace(root: Path, allowed: Sequence[str], own: Sequence[Path]) -> "Workspace":
    if not root.is_dir():
        raise SetupError(f"the workspace {root} is not a folder")
    try:
        return Workspace(root.resolve(), allowed, own)
    except ToolError as error:
        raise SetupError(f"workspace_allow: {error}") from None


def file_tools(root: Path, allowed: Sequence[str] = (), own: Sequence[Path] = ()) -> list[Tool]:
    files = open_workspace(root, allowed, own)
    return [
        from_function(method, True, method.__name__.title())
        for method in (files.read, files.glob, files.grep)
    ]


class _Withheld(ToolError):
    def __init__(self, name: str, kind: str) -> None:
        super().__init__(
            f"{name} is withheld, because it is {kind}. Go on without it. "
            f"The server's operator can allow it by adding {name!r} to the setting workspace_allow."
        )


class Workspace:
    """Withholds confidential files and the server's `own`, but for those that an `allowed` glob names."""

    def __init__(
        self, root: Path, allowed: Sequence[str] = (), own: Sequence[Path] = (), is_copy: bool = False
    ) -> None:
        self.root = root
        self._allowed = [_from_glob(glob) for glob in allowed]
        self._own = own
        self._is_copy = is_copy  # Commands have written it, so not even git's rules may lead out of it.

    def read(self, file_path: str, offset: Count = 1, limit: Count = 2000) -> str:
        """Reads a text file of the workspace, with line numbers: `limit` lines from line `offset`."""
        lines = self._lines(file_path)
        shown = [f"{n}\t{line}" for n, line in enumerate(lines[offset - 1 : offset - 1 + limit], offset)]
        if offset + limit <= len(lines):
            shown.append(f"[the file has {len(lines)} lines: read on from offset {offset + limit}]")
        return "\n".join(shown) or f"[the file has {len(lines)} lines]"

    def glob(self, pattern: str, path: str = ".") -> str:
        """Lists the workspace's files under `path` that match a pattern such as `**/*.{py,md}`.

        Skips hidden and git-ignored files and folders. To look into such a folder, give it as `path`.
        """
        return _listing(filter(self._may_list, self._files(path, pattern, Search())))

    def grep(self, pattern: str, path: str = ".", glob: str = "*") -> str:
        """Finds lines that match a regular expression, in a file or in a folder's files matching `glob`.

        Skips hidden and git-ignored files and folders. To search one, give it as `path`.
        """
        unread: list[str] = []
        found = _listing(self._matches(_compiled(pattern, "regular expression"), path, glob, unread))
        if not unread:
            return found
        names = ", ".join(unread[:MAX_UNREAD]) + f" and {len(unread) - MAX_UNREAD} more" * (
            len(unread) > MAX_UNREAD
        )
        return f"{found}\n[not searched, as not UTF-8 text of up to {MAX_FILE_BYTES >> 20} MiB: {names}]"

    def content(self, name: str) -> bytes:
        file = self._permitted(name)
        if file.stat().st_size > MAX_FILE_BYTES:
            raise ToolError(f"{name} is larger than {MAX_FILE_BYTES >> 20} MiB")
        return self._content(file)

    def link_target(self, name: str) -> str:
        """Of a link that may be followed, as a relative path."""
        if (target := self.inside(name)).is_file():
            self.content(name)
        link = self.root / name
        return os.path.relpath(target, link.parent) if os.path.isabs(to := os.readlink(link)) else to

    def _matches(self, pattern: regex.Pattern[str], path: str, glob: str, unread: list[str]) -> Iterator[str]:
        search, start = Search(), self.inside(path)
        files = self._files(path, glob if "/" in glob else f"**/{glob}", search)
        is_one_file = start.is_file()
        for name in [self._name(start)] if is_one_file else files:
            try:
                lines = self._lines(path if is_one_file else name)
            except ToolError as error:
                if is_one_file:
                    raise
                if not isinstance(error, _Withheld):
                    unread.append(name)
                continue
            for number, line in enumerate(lines, 1):
                if search.finds(pattern, line):
                    yield f"{name}:{number}:{line[:500]}"

    def _files(self, path: str, glob: str, search: "Search") -> Iterator[str]:
        pattern, start = _from_glob(glob), self.inside(path)
        if not start.is_dir():
            raise ToolError(f"{path} is not a folder")
        for file in visible_files(start, self.root, search.finds, self._is_copy):
            wanted = search.finds(pattern, str(file.relative_to(start)))
            if wanted and Path(os.path.realpath(file)).is_relative_to(self.root) and file.is_file():
                yield self._name(file)

    def _may_list(self, name: str) -> bool:
        try:
            file = self._permitted(name)
            if file.stat().st_size <= MAX_KEY_FILE_BYTES:
                self._content(file)
        except (ToolError, OSError) as error:
            return not isinstance(error, _Withheld)
        return True

    def _permitted(self, path: str) -> Path:
        """The file that `path` leads to. A link is judged by its own name, and by that of its target."""
        file, given = self.inside(path), self.root / path
        if not file.is_file():
            raise ToolError(f"{path} is not a file")
        for each in (Path(os.path.realpath(given.parent), given.name), file):
            if each.is_relative_to(self.root):
                self._withhold(each, confidential.by_name(each.relative_to(self.root)))
        if confidential.is_among(file, self._own):
            self._withhold(file, confidential.OWN)
        return file

    def _content(self, file: Path) -> bytes:
        content = file.read_bytes()
        if confidential.holds_private_key(content):
            self._withhold(file, "a file with a private key in it")
        return content

    def _withhold(self, file: Path, kind: str) -> None:
        if kind and not any(glob.search(self._name(file)) for glob in self._allowed):
            raise _Withheld(self._name(file), kind)

    def _name(self, file: Path) -> str:
        return str(file.relative_to(self.root))

    def inside(self, path: str) -> Path:
        resolved = Path(os.path.realpath(self.root / path))
        # realpath gives up at a loop of links, and leaves the rest of the path unresolved.
        if not resolved.is_relative_to(self.root) or Path(os.path.realpath(resolved)) != resolved:
            raise ToolError(f"{path} is outside the workspace")
        return resolved

    def _lines(self, name: str) -> list[str]:
        try:
            text = io.TextIOWrapper(io.BytesIO(self.content(name)), encoding="utf-8-sig")
            return [line.removesuffix("\n") for line in text]
        except (UnicodeDecodeError, PermissionError):
            raise ToolError(f"{name} cannot be read as UTF-8 text") from None


class Search:
    """Unlike `re`, `regex` can time out and frees other threads, so no pattern stalls the server."""

    def __init__(self) -> None:
        self._deadline = time.monotonic() + SEARCH_SECONDS

    def finds(self, pattern: regex.Pattern[str], text: str) -> regex.Match[str] | None:
        with suppress(TimeoutError):
            if (left := self._deadline - time.monotonic()) > 0:
                return pattern.search(text, concurrent=True, timeout=left)
        raise ToolError(f"the search took over {SEARCH_SECONDS} s: narrow it")


def _from_glob(glob: str) -> regex.Pattern[str]:
    if os.path.isabs(glob) or ".." in Path(glob).parts:
        raise ToolError("a pattern must stay inside the workspace: no leading / and no ..")
    source, braces = "", 0
    for part in GLOB_PART.findall(glob.removeprefix("./")):
        braces += (part == "{") - (part == "}")
        if part == "," and braces:
            source += "|"
        elif part.startswith("[") and len(part) > 1:
            source += part.replace("[!", "[^", 1)
        else:
            source += GLOB.get(part) or regex.escape(part)
    return _compiled(rf"\A{source}\Z", "glob")


def _compiled(source: str, kind: str) -> regex.Pattern[str]:
    try:
        return regex.compile(source)
    except regex.error as error:
        raise ToolError(f"the pattern is not a {kind}: {error}") from None


def _listing(lines: Iterator[str]) -> str:
    found = list(itertools.islice(lines, MAX_MATCHES + 1))
    if len(found) > MAX_MATCHES:
        found[-1] = f"[cut at {MAX_MATCHES} matches: narrow the search]"
    return "\n".join(found) or "[no matches]"
