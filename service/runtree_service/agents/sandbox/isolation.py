"""What the sandbox needs of whatever isolates a command."""

import stat
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

# Where a command finds its tree's files.
WORKSPACE = "/workspace"
# The modes that git knows.
FOLDER, LINK, PLAIN, EXECUTABLE = 0o040000, 0o120000, 0o100644, 0o100755
MAX_CHANGED_FILES = 20_000


class Content(NamedTuple):
    """A link's `data` is its target."""

    mode: int
    modified_ns: int = 0
    data: bytes = b""


@dataclass
class Edits:
    """By path. What is removed goes first, with all below it."""

    removed: set[str] = field(default_factory=set)
    written: dict[str, Content] = field(default_factory=dict)


class Ran(NamedTuple):
    output: str
    exit_code: int
    edits: Edits


class Isolation(Protocol):
    # The user and group who must own the files that a command is given, if that is not the server.
    owner: int | None

    async def run(self, command: str, seconds: float, files: Path, shown: Mapping[str, Path]) -> Ran:
        """Runs a shell command on `files`, which stay as they are. It may read each of `shown` at its key.

        Raises ToolError if a limit stops it. Either way, none of its processes is left.
        """


def mode_of(file_mode: int) -> int:
    return EXECUTABLE if file_mode & stat.S_IXUSR else PLAIN
