"""A tree's changes as a patch, in the form that `git apply` takes."""

import asyncio
import base64
import difflib
import hashlib
import io
import os
import re
import zlib
from collections.abc import AsyncIterator, Iterator

from runtree.errors import refusal
from runtree_service.agents.sandbox import versions
from runtree_service.agents.sandbox.isolation import FOLDER, LINK, Content
from runtree_service.agents.sandbox.versions import Entry, Version
from runtree_service.agents.tools.files import Search
from runtree_service.agents.tools.ignoring import ignored_among
from runtree_service.agents.tools.tool import ToolError
from runtree_service.engine.user_files import UserFiles

CONTEXT = 3
MAX_COMPARED_LINES = 5000  # difflib takes quadratic time, so a longer change becomes one hunk.
BINARY_LINE_BYTES = 52
LENGTHS = b" ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
UNUSUAL = re.compile(rb'[^!-~]|["\\]')


async def patch(blobs: UserFiles, version_id: str) -> AsyncIterator[bytes]:
    """A file at a time. It leaves out the new files that git would ignore."""
    version = await versions.read(blobs, version_id, {})
    old, new = _Reader(blobs), _Reader(blobs)
    ignored = await _ignored(version, new)
    for path in sorted(version.changes.keys() - ignored):
        before, after = (
            await old.content(version.original.get(path)),
            await new.content(version.changes[path]),
        )
        if before != after and ".git" not in path.lower().split("/"):
            yield await asyncio.to_thread(b"".join, _of_file(path, before, after))


class _Reader:
    """Packs are in the order of their paths, so it keeps the last."""

    def __init__(self, blobs: UserFiles) -> None:
        self._blobs, self._id, self._pack = blobs, "", b""

    async def content(self, entry: Entry | None) -> Content | None:
        if entry is None or entry.mode == FOLDER:
            return None
        if entry.size and entry.pack != self._id:
            self._id, self._pack = entry.pack, await self._blobs.get(entry.pack)
        return Content(entry.mode, 0, entry.within(self._pack))


async def _ignored(version: Version, reader: _Reader) -> set[str]:
    new = [path for path in version.changes if path not in version.original]
    rules = {}
    for folder in sorted({"", *(f"{each}/" for path in new for each in versions.above(path))}):
        if (found := await reader.content(version.files.get(f"{folder}.gitignore"))) and found.mode != LINK:
            rules[folder] = found.data.decode("utf-8-sig", "surrogateescape").splitlines()
    try:
        return await asyncio.to_thread(ignored_among, new, rules, Search().finds)
    except ToolError:
        raise refusal("TOO_LARGE", "the tree's .gitignore files take too long to match") from None


def _of_file(path: str, before: Content | None, after: Content | None) -> Iterator[bytes]:
    if before and after and (before.mode == LINK) != (after.mode == LINK):
        yield from _of_file(path, before, None)
        before = None
    a, b = _quoted(f"a/{path}"), _quoted(f"b/{path}")
    yield b"diff --git %b %b\n" % (a, b)
    if before and after:
        yield b"old mode %o\nnew mode %o\n" % (before.mode, after.mode) * (before.mode != after.mode)
    elif only := before or after:
        yield b"%b file mode %o\n" % (b"deleted" if before else b"new", only.mode)
    old, new = before.data if before else b"", after.data if after else b""
    if before and after and old == new:
        return
    is_binary = b"\0" in old or b"\0" in new
    hashes = b"..".join(_git_hash(each)[: 40 if is_binary else 7] for each in (before, after))
    same_mode = b" %o" % before.mode if before and after and before.mode == after.mode else b""
    yield b"index %b%b\n" % (hashes, same_mode)
    if is_binary:
        yield from (b"GIT binary patch\n", *_literal(new), *_literal(old))
    elif old != new:
        yield b"--- %b\n+++ %b\n" % (a if before else b"/dev/null", b if after else b"/dev/null")
        yield from _hunks(io.BytesIO(old).readlines(), io.BytesIO(new).readlines())


def _hunks(old: list[bytes], new: list[bytes]) -> Iterator[bytes]:
    head = _alike(old, new)
    tail = _alike(old[head:][::-1], new[head:][::-1])
    start, spared = max(head - CONTEXT, 0), max(tail - CONTEXT, 0)
    old, new = old[start : len(old) - spared], new[start : len(new) - spared]
    head, tail = head - start, tail - spared
    matcher = _Matcher(old, new, head, tail)
    for group in matcher.get_grouped_opcodes(CONTEXT):
        (_, i1, _, j1, _), (_, _, i2, _, j2) = group[0], group[-1]
        yield b"@@ -%d,%d +%d,%d @@\n" % (start + i1 + (i2 > i1), i2 - i1, start + j1 + (j2 > j1), j2 - j1)
        for kind, i1, i2, j1, j2 in group:
            sides = [(b" ", old[i1:i2])] if kind == "equal" else [(b"-", old[i1:i2]), (b"+", new[j1:j2])]
            for sign, lines in sides:
                for line in lines:
                    yield sign + line + b"\n\\ No newline at end of file\n" * (not line.endswith(b"\n"))


class _Matcher(difflib.SequenceMatcher[bytes]):
    """The first `head` and the last `tail` lines stay as context, without which a hunk would not apply."""

    def __init__(self, old: list[bytes], new: list[bytes], head: int, tail: int) -> None:
        a, b = old[head : len(old) - tail], new[head : len(new) - tail]
        is_short = max(len(a), len(b)) <= MAX_COMPARED_LINES
        super().__init__(None, a * is_short, b * is_short)
        between = [(i + head, j + head, size) for i, j, size in super().get_matching_blocks()[:-1]]
        ends = [(len(old) - tail, len(new) - tail, tail), (len(old), len(new), 0)]
        self._blocks = [difflib.Match(*each) for each in ((0, 0, head), *between, *ends)]

    def get_matching_blocks(self) -> list[difflib.Match]:
        return self._blocks


def _alike(old: list[bytes], new: list[bytes]) -> int:
    pairs = enumerate(zip(old, new, strict=False))
    return next((number for number, (a, b) in pairs if a != b), min(len(old), len(new)))


def _literal(data: bytes) -> Iterator[bytes]:
    yield b"literal %d\n" % len(data)
    packed = zlib.compress(data)
    for start in range(0, len(packed), BINARY_LINE_BYTES):
        piece = packed[start : start + BINARY_LINE_BYTES]
        yield b"%c%b\n" % (LENGTHS[len(piece)], base64.b85encode(piece, pad=True))
    yield b"\n"


def _git_hash(content: Content | None) -> bytes:
    if content is None:
        return b"0" * 40
    whole = b"blob %d\0%b" % (len(content.data), content.data)
    return hashlib.sha1(whole, usedforsecurity=False).hexdigest().encode()


def _quoted(path: str) -> bytes:
    escaped = UNUSUAL.sub(lambda odd: b" " if odd[0] == b" " else b"\\%03o" % ord(odd[0]), os.fsencode(path))
    return b'"%b"' % escaped if UNUSUAL.search(os.fsencode(path)) else escaped
