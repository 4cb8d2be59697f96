"""The original workspace, as a replica last read it. Trees share its files, by hard links."""

import hashlib
import os
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from runtree.values import file_ids
from runtree_service.agents.sandbox import versions
from runtree_service.agents.sandbox.isolation import LINK, Content, mode_of
from runtree_service.agents.sandbox.versions import Entry, Files
from runtree_service.agents.tools.files import Workspace
from runtree_service.agents.tools.tool import ToolError

MAX_FILES, MAX_BYTES = 200_000, 2 * 2**30
# A file that is newer may change again within the same tick of its disk's clock.
SETTLED_NS = 10**9


class Snapshot(NamedTuple):
    id: str
    listing: bytes
    files: Files
    packs: dict[str, list[str]]  # The paths in each.


class Original:
    """Synchronous. It keeps the bytes of the files in the folder `kept`, where they never change."""

    def __init__(self, workspace: Workspace, kept: Path, owner: int | None) -> None:
        self.latest = Snapshot("", b"", {}, {})
        self._workspace, self._kept, self._owner = workspace, kept, owner
        self._known: dict[str, tuple[object, Entry | None]] = {}  # By path, with its status when read.
        self._entries: Files = {}
        self._pack_ids: dict[tuple[str, ...], str] = {}  # By the digests of their files.

    def scan(self) -> Snapshot:
        """Reads only the files that have changed since the last time."""
        entries, size, known, settled = Files(), 0, {}, time.time_ns() - SETTLED_NS
        for path, status in self._walk():
            mark: object = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
            last_mark, entry = self._known.get(path, (None, None))
            if mark != last_mark or stat.S_ISLNK(status.st_mode):
                entry = self._take(path, status)
            known[path] = mark if status.st_ctime_ns < settled else None, entry
            if entry:
                entries[path], size = entry, size + entry.size
            if len(entries) > MAX_FILES or size > MAX_BYTES:
                raise OSError(f"the folder to copy has over {MAX_FILES:,} files or {MAX_BYTES >> 30} GiB")
        self._known = known
        if entries != self._entries or not self.latest.id:
            self.latest, self._entries = self._snapshot(entries), entries
            wanted = {self.kept(path, entry) for path, entry in entries.items()}
            for stale in {each.path for each in os.scandir(self._kept)} - wanted:
                os.unlink(stale)
        return self.latest

    def kept(self, path: str, entry: Entry) -> str:
        """Where such a file is, if the workspace has it."""
        return f"{self._kept}/{hashlib.sha256(ascii((path, entry[:4])).encode()).hexdigest()}"

    def pack(self, files: Files, paths: list[str]) -> bytes:
        return b"".join(Path(self.kept(path, files[path])).read_bytes() for path in paths)

    def _walk(self) -> Iterator[tuple[str, os.stat_result]]:
        """Without git's history, which has every file that was ever committed, be it confidential or not."""
        folders, root = [""], self._workspace.root
        while folders:
            folder, names = folders.pop(), []
            with suppress(PermissionError, *[FileNotFoundError] * bool(folder)):
                names = os.listdir(f"{root}/{folder}")
            for path in (folder + name for name in names if name != ".git"):
                with suppress(FileNotFoundError, PermissionError):
                    status = os.lstat(f"{root}/{path}")
                    if stat.S_ISDIR(status.st_mode):
                        if self._kept.is_relative_to(root / path):
                            continue
                        folders.append(f"{path}/")
                    yield path, status

    def _take(self, path: str, status: os.stat_result) -> Entry | None:
        if stat.S_ISDIR(status.st_mode):
            return versions.A_FOLDER
        try:
            if stat.S_ISLNK(status.st_mode):
                content = Content(LINK, 0, os.fsencode(self._workspace.link_target(path)))
            else:
                content = Content(mode_of(status.st_mode), status.st_mtime_ns, self._workspace.content(path))
        except (ToolError, FileNotFoundError, PermissionError):
            return None
        if not os.path.exists(kept := self.kept(path, entry := Entry.of(content))):
            write(f"{kept}.part", content, self._owner)
            os.replace(f"{kept}.part", kept)
        return entry

    def _snapshot(self, entries: Files) -> Snapshot:
        files, packs, ids = dict(entries), {}, {}
        for paths in versions.grouped(entries):
            digests = tuple(entries[path].digest for path in paths)
            ids[digests] = self._pack_ids.get(digests) or file_ids.id_of(self.pack(entries, paths))
            packs[ids[digests]] = paths
            files |= versions.placed(entries, paths, ids[digests])
        self._pack_ids, listing = ids, versions.to_bytes(files)
        return Snapshot(file_ids.id_of(listing), listing, files, packs)


def write(file: str, content: Content, owner: int | None) -> None:
    """Makes a plain file. It never writes into one that is there, which other trees may share."""
    with suppress(FileNotFoundError):
        os.unlink(file)
    with open(file, "xb", buffering=2**16) as opened:
        opened.write(content.data)
        opened.flush()
        os.fchmod(opened.fileno(), stat.S_IMODE(content.mode) | 0o600)
        os.utime(opened.fileno(), ns=(content.modified_ns, content.modified_ns))
        if owner:
            os.fchown(opened.fileno(), owner, owner)
