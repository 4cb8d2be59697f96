"""The tools of the sandbox. Their docstrings are what models read."""

import inspect
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from runtree.agents.definitions import ToolContext
from runtree_service.agents.sandbox import versions
from runtree_service.agents.sandbox.isolation import FOLDER, PLAIN, WORKSPACE, Content, Edits, mode_of
from runtree_service.agents.sandbox.sandbox import Sandbox
from runtree_service.agents.tools.files import Workspace
from runtree_service.agents.tools.output import InSandbox
from runtree_service.agents.tools.tool import Tool, ToolError, from_function
from runtree_service.domain.workspace import version_of
from runtree_service.engine.running.execution import Execution
from runtree_service.engine.values import through_outages

READERS = ("Read", "Glob", "Grep")
NAMES = (*READERS, "Write", "Edit", "Bash")
DEFAULT_MILLISECONDS = 120_000
MAX_COMMAND_BYTES = 100_000  # Linux takes 128 KiB in one argument.


def sandbox_tools(sandbox: Sandbox, places: Mapping[str, Path]) -> list[Tool]:
    for place, folder in places.items():
        sandbox.share(folder, place, withheld=[folder / ".mcp.json"])
    return [_tool(sandbox, name) for name in NAMES]


def _tool(sandbox: Sandbox, name: str) -> Tool:
    """A call that is cut off has changed nothing, so each is safe to repeat."""
    described = from_function(getattr(Call(sandbox, Path()), name.lower()), True, name)
    described, bind = replace(described, read_only=name in READERS), described.bind
    assert bind

    def for_run(execution: Execution) -> Tool:
        copy = sandbox.copy_of(execution.live)

        async def call(arguments: dict[str, Any], context: ToolContext) -> InSandbox:
            blobs, paths = execution.files, {"file_path", "path", "pattern" if name == "Glob" else "glob"}
            arguments = {
                key: _relative(each) if key in paths else each for key, each in bind(arguments).items()
            }
            version_id = await through_outages(lambda: copy.open(blobs, version_of(execution.live.tree)))
            this = Call(sandbox, copy.path)
            work = partial(getattr(this, name.lower()), **arguments)
            try:
                text = await (work() if inspect.iscoroutinefunction(work) else copy.thread.run(work))
                return InSandbox(text, *await through_outages(lambda: copy.store(blobs, this.edits)))
            except ToolError as error:
                return InSandbox(str(error), version_id, [], is_error=True)

        return replace(described, call=call, queue=copy)

    return replace(described, for_run=for_run)


def _relative(path: str) -> str:
    if "\0" in path:
        raise ToolError("a path may have no NUL")
    versions.check_path(path)
    return "." if path == WORKSPACE else path.removeprefix(f"{WORKSPACE}/") or "."


class Call(Workspace):
    """One call on a tree's copy. It writes nothing there, and only gathers its `edits`."""

    def __init__(self, sandbox: Sandbox, root: Path) -> None:
        super().__init__(root, sandbox.settings.workspace_allow, is_copy=True)
        self.edits = Edits()
        self._sandbox = sandbox

    def write(self, file_path: str, content: str) -> str:
        """Writes a whole text file in the workspace, and makes the folders above it."""
        self._put(file_path, content)
        return f"Wrote {file_path}."

    def edit(self, file_path: str, old_string: str, new_string: str, replace_all: bool = False) -> str:
        """Replaces exact text in a file of the workspace. It must occur once, unless `replace_all` is set.

        Leave out the line numbers that Read shows.
        """
        try:
            text = self.content(file_path).decode()
        except UnicodeDecodeError:
            raise ToolError(f"{file_path} cannot be read as UTF-8 text") from None
        if not old_string or old_string == new_string:
            raise ToolError("old_string must not be empty, and new_string must differ from it")
        if "\r\n" in text and (text.count("\r\n") == text.count("\n") or old_string not in text):
            old_string, new_string = _with_crlf(old_string), _with_crlf(new_string)  # Read shows no "\r".
        if not (count := text.count(old_string)):
            raise ToolError(f"old_string is not in {file_path}: read the file, and copy the text exactly")
        if count > 1 and not replace_all:
            raise ToolError(
                f"old_string is in {file_path} {count} times: give more of it, or set replace_all"
            )
        if count * len(new_string) > (limit := self._sandbox.settings.max_sandbox_file_bytes):
            raise ToolError(f"{file_path} would have over {limit:,} bytes (max_sandbox_file_bytes)")
        self._put(file_path, text.replace(old_string, new_string))
        return f"Edited {file_path}" + (f" in {count} places." if count > 1 else ".")

    async def bash(
        self,
        command: str,
        timeout: Annotated[float, Field(gt=0)] = DEFAULT_MILLISECONDS,
        description: str = "",
        run_in_background: bool = False,
    ) -> str:
        """Runs a bash command in /workspace, with no network. `timeout` is in milliseconds.

        Only files in /workspace outlast the command: not its processes, variables, current folder or /tmp.
        So `run_in_background` is refused. There is no .git folder.
        """
        if run_in_background:
            raise ToolError("no process outlasts its command: start it with & and use it in the same command")
        if "\0" in command or len(_encoded(command)) > MAX_COMMAND_BYTES:
            raise ToolError(f"a command may have {MAX_COMMAND_BYTES:,} bytes, and no NUL among them")
        seconds = min(timeout / 1000, self._sandbox.settings.max_sandbox_seconds)
        output, exit_code, self.edits = await self._sandbox.run(command, seconds, self.root)
        return (
            f"{output.rstrip()}\n[exit code {exit_code}]".lstrip("\n")
            if exit_code
            else output or "[no output]"
        )

    def _put(self, file_path: str, text: str) -> None:
        file, root = self.inside(file_path), self.root
        versions.check_path(path := str(file.relative_to(root)))
        if file.is_dir() or file.is_symlink():
            raise ToolError(f"{file_path} is not a file")
        for folder in versions.above(path):
            if (root / folder).is_symlink() or (root / folder).is_file():
                raise ToolError(f"{folder} is not a folder")
            self.edits.written[folder] = Content(FOLDER)
        mode = mode_of(file.stat().st_mode) if file.exists() else PLAIN
        self.edits.written[path] = Content(mode, time.time_ns(), _encoded(text))


def _with_crlf(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\n", "\r\n")


def _encoded(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise ToolError("the text has a lone surrogate, which UTF-8 cannot hold") from None
