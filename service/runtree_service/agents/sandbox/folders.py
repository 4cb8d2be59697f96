"""Folders on this replica's disk. They are only a cache of what the log and the blobs have."""

import fcntl
import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from runtree_service.agents.sandbox.isolation import FOLDER, LINK, Content
from runtree_service.agents.sandbox.original import Original, write
from runtree_service.agents.sandbox.versions import A_FOLDER, Entry, Files

PREFIX = "runtree-sandbox-"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """It is locked while its server lives, so the next server to start can remove what a crash has left."""
    for left in Path(tempfile.gettempdir()).glob(f"{PREFIX}*"):
        with suppress(OSError), _locked(left):
            if left.lstat().st_uid == os.geteuid():
                shutil.rmtree(left)
    new = Path(tempfile.mkdtemp()).resolve()
    with _locked(new):
        folder = new.rename(new.with_name(PREFIX + new.name))
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


class Checkout:
    """A folder that is made to have the files of a version. Synchronous, and nothing else writes to it."""

    def __init__(self, path: Path, original: Original, owner: int | None) -> None:
        self.path = path
        self._original, self._owner = original, owner
        self._has: Files = {}

    def update(self, wanted: Files) -> dict[str, Files]:
        """Does all that needs no blob. Returns the rest by their packs, for `unpack`."""
        if not self.path.exists():
            self._make("", A_FOLDER, b"")
        stale = [path for path, entry in self._has.items() if not entry.is_like(wanted.get(path))]
        for path in sorted(stale, reverse=True):
            (os.rmdir if self._has[path].mode == FOLDER else os.unlink)(f"{self.path}/{path}")
            del self._has[path]
        missing = defaultdict[str, Files](dict)
        for path in sorted(wanted.keys() - self._has.keys()):
            entry = wanted[path]
            try:
                if not entry.size:
                    self._make(path, entry, b"")
                elif entry.mode == LINK:
                    self._make(path, entry, Path(self._original.kept(path, entry)).read_bytes())
                else:
                    os.link(self._original.kept(path, entry), f"{self.path}/{path}")
                self._has[path] = entry
            except FileNotFoundError:
                missing[entry.pack][path] = entry
        return missing

    def unpack(self, files: Files, pack: bytes) -> None:
        for path, entry in files.items():
            self._make(path, entry, entry.within(pack))
            self._has[path] = entry

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def _make(self, path: str, entry: Entry, data: bytes) -> None:
        file = f"{self.path}/{path}"
        if entry.mode == FOLDER:
            os.mkdir(file)
        elif entry.mode == LINK:
            os.symlink(os.fsdecode(data), file)
        else:
            write(file, Content(entry.mode, entry.modified_ns, data), self._owner)
        if self._owner and entry.mode in (FOLDER, LINK):
            os.lchown(file, self._owner, self._owner)
