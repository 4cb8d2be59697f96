"""How a tree's files are kept in blobs.

A *version* names the listing of the original workspace, and lists all that differs from it. Listings name
*packs*, each the bytes of many files. A blob holds those that it names, so an event need only name a version.
"""

import asyncio
import hashlib
import json
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from runtree.values import file_ids
from runtree_service.agents.sandbox.isolation import FOLDER, MAX_CHANGED_FILES, Content, Edits
from runtree_service.agents.tools.tool import ToolError
from runtree_service.engine.user_files import UserFiles

PACK_BYTES, PACK_FILES = 4 * 2**20, 256
MAX_PATH_BYTES, MAX_NAME_BYTES, MAX_DEPTH = 1024, 255, 100


class Entry(NamedTuple):
    """A file, a link or a folder. One without bytes is in no pack."""

    mode: int
    modified_ns: int
    digest: str
    size: int
    pack: str = ""
    offset: int = 0

    @classmethod
    def of(cls, content: Content) -> "Entry":
        digest = hashlib.sha256(content.data).hexdigest()[:32] if content.data else ""
        return cls(content.mode, content.modified_ns, digest, len(content.data))

    def is_like(self, other: "Entry | None") -> bool:
        return self is other or (other is not None and self[:4] == other[:4])

    def within(self, pack: bytes) -> bytes:
        return pack[self.offset : self.offset + self.size]


A_FOLDER = Entry.of(Content(FOLDER))
Files = dict[str, Entry]  # By path. Each folder above a path is there too.


@dataclass(frozen=True)
class Version:
    original_id: str
    original: Files
    changes: Mapping[str, Entry | None]

    @cached_property
    def files(self) -> Files:
        return {path: entry for path, entry in {**self.original, **self.changes}.items() if entry}

    def to_bytes(self) -> bytes:
        return to_bytes({"original": self.original_id, "changes": self.changes})

    def edited(self, edits: Edits, max_bytes: int) -> tuple["Version", list[bytes], list[str]]:
        """The next version, its new packs, and the paths that differ."""
        before, changed = self.files, dict[str, Entry | None]()
        replaced = {path for path, new in edits.written.items() if new.mode != FOLDER and path in before}
        gone = edits.removed & before.keys() | {path for path in replaced if before[path].mode == FOLDER}
        if gone:
            changed = {path: None for path in before if path in gone or not gone.isdisjoint(above(path))}
        new: Files = {}
        for path, content in edits.written.items():
            changed.pop(path, None)
            if not (entry := Entry.of(content)).is_like(before.get(path)):
                new[path] = entry
        packs = []
        for paths in grouped(new):
            packs.append(b"".join(edits.written[path].data for path in paths))
            new |= placed(new, paths, file_ids.id_of(packs[-1]))
        changed |= new
        changes = {p: each for p, each in {**self.changes, **changed}.items() if each != self.original.get(p)}
        size = sum(entry.size for entry in changes.values() if entry)
        if size > max_bytes or sum(map(bool, changes.values())) > MAX_CHANGED_FILES:
            limits = f"{MAX_CHANGED_FILES:,} files or {max_bytes:,} bytes (max_sandbox_file_bytes)"
            raise ToolError(f"no file was changed, as the tree would have written over {limits}")
        return Version(self.original_id, self.original, changes), packs, sorted(changed)


def to_bytes(listing: Mapping[str, object]) -> bytes:
    return json.dumps(listing, sort_keys=True, separators=(",", ":")).encode()


async def read(blobs: UserFiles, version_id: str, originals: Mapping[str, Files]) -> Version:
    """`originals` are those at hand, by their ids."""
    stored = await asyncio.to_thread(json.loads, await blobs.get(version_id))
    if (original := originals.get(original_id := stored["original"])) is None:
        original = await asyncio.to_thread(_parsed, await blobs.get(original_id))
    changes = {path: each and Entry(*each) for path, each in stored["changes"].items()}
    return Version(original_id, original, changes)


def _parsed(listing: bytes) -> Files:
    return {path: Entry(*each) for path, each in json.loads(listing).items()}


def grouped(files: Files) -> Iterator[list[str]]:
    """Into packs. Their ends follow from the paths, so a change to a file leaves most packs as they were."""
    paths, size = list[str](), 0
    for path in sorted(path for path, entry in files.items() if entry.size):
        paths.append(path)
        size += files[path].size
        if size >= PACK_BYTES or zlib.crc32(os.fsencode(path)) % PACK_FILES == 0:
            yield paths
            paths, size = [], 0
    if paths:
        yield paths


def placed(files: Files, paths: Iterable[str], pack: str) -> Files:
    found, offset = {}, 0
    for path in paths:
        found[path] = files[path]._replace(pack=pack, offset=offset)
        offset += files[path].size
    return found


def above(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path


def check_path(path: str) -> None:
    """So that every replica can make the file."""
    names = (whole := os.fsencode(path)).split(b"/")
    if len(whole) > MAX_PATH_BYTES or len(names) > MAX_DEPTH or max(map(len, names)) > MAX_NAME_BYTES:
        raise ToolError(f"no file was changed, as this path is too long or too deep: {path[:200]}")
