"""Splits Markdown into its body and the fields of its front matter.

People write the description as free text, which YAML would refuse or silently cut at a "#".
So the front matter is first split into fields, and only the other fields are read as YAML.
"""

import itertools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from runtree.errors import SetupError
from runtree_service.agents import yaml_values
from runtree_service.spelling import plain

KEY = re.compile(r"([A-Za-z_][\w-]*)[ \t]*:(.*)")
FENCE = re.compile(r"^---[ \t]*$", re.MULTILINE)
TAGGED = re.compile(r"<(\w+)>.*?</\1>", re.DOTALL)
# In a description, these start a line of sample dialogue.
SPEAKERS = {"user", "assistant", "context", "commentary", "example", "examples", "http", "https"}
# And these a sentence, though in lower case they are keys.
WORDS = {"Agent", "Arguments", "Context", "Effort", "Skills", "Temperature"}


class Document(NamedTuple):
    first_line: int  # That of its front matter, or 0 if it has none.
    fields: list[tuple[int, str, str]]  # Each with its line, key and text.
    body: str


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise SetupError(f"{path}:{line}: is not UTF-8: save it as UTF-8") from None


def read(path: Path, known: Mapping[str, str]) -> Document:
    """`known` has the fields of this kind of file, by their plain names."""
    before, *parts = FENCE.split(text := read_text(path), maxsplit=2)
    if before.strip() or not parts:
        return Document(0, [], text.strip())
    first_line = before.count("\n") + 1
    if len(parts) < 2:
        raise SetupError(f"{path}:{first_line}: the front matter has no closing ---")
    fields = [(first_line + offset, key, source) for offset, key, source in _split(parts[0], known)]
    if fields and not fields[0][1]:
        raise SetupError(f"{path}:{fields[0][0]}: expected `key: value`")
    return Document(first_line, fields, parts[1].strip())


def _split(front_matter: str, known: Mapping[str, str]) -> list[tuple[int, str, str]]:
    """Each field's line, key and text. Text before the first key has an empty key."""
    lines = front_matter.split("\n")
    keys = _keys(lines, known)
    starts = [*keys, len(lines)]
    stray = [(n, "", line) for n, line in enumerate(lines[: starts[0]]) if line.strip()[:1] not in ("", "#")]
    return stray + [
        (start, keys[start][1], "\n".join([keys[start][2], *lines[start + 1 : end]]))
        for start, end in itertools.pairwise(starts)
    ]


def _keys(lines: list[str], known: Mapping[str, str]) -> dict[int, re.Match[str]]:
    """The lines that start a field. In a description, many only look as if they did."""
    untagged = TAGGED.sub(lambda tag: "\n".join("text" for _ in tag[0].split("\n")), "\n".join(lines))
    keys: dict[int, re.Match[str]] = {}
    description = None  # Its line, until a key that we know ends it.
    for number, (line, bare) in enumerate(zip(lines, untagged.split("\n"), strict=True)):
        match = KEY.fullmatch(line)
        if description is not None and (not KEY.fullmatch(bare) or _is_sentence(match, known)):
            match = None
        if match and plain(match[1]) in known:
            keys[number] = match
            description = number if known[plain(match[1])] == "description" else None
        elif match and (description is None or not (match[1][0].isupper() or match[1] in SPEAKERS)):
            keys[number] = match
        elif description is not None and not match and line[:1] not in " \t#-]}":
            # The text goes on, so the unknown keys since its start were part of it.
            keys = {start: key for start, key in keys.items() if start <= description}
    return keys


def _is_sentence(match: re.Match[str] | None, known: Mapping[str, str]) -> bool:
    return match is not None and match[1] in WORDS and plain(match[1]) in known and len(match[2].split()) > 1


def value_of(name: str, source: str, where: str) -> Any:
    text = source.strip()
    if name == "description" and not text.startswith(("'", '"', "|", ">")):
        return _free_text(source)
    try:
        value = yaml_values.read(source, as_typed=name in ("name", "description"))
    except ValueError as error:
        if name in ("description", "skills"):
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
