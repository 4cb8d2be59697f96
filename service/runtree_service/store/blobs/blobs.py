"""Writes, reads and deletes blobs. It is synchronous: `Store.call_blobs` runs it off the event loop."""

import hashlib
import uuid
from collections.abc import Collection, Iterator
from typing import NamedTuple

from runtree.errors import NotFound, RuntreeError, WrongState, refusal
from runtree.values import file_ids
from runtree_service.store.blobs import holds, places
from runtree_service.store.blobs.holds import GRACE_SECONDS, LOCK, Holder, Whose
from runtree_service.store.database import Database

PART_BYTES = 2 * 2**20
DOOMED = "id = '', written_at = 0"


class Stored(NamedTuple):
    """A row of `blobs`."""

    id: str
    key: str
    size: int
    parts: int
    is_outside: bool


def not_found(blob_id: str) -> RuntreeError:
    return refusal("FILE_NOT_FOUND", f"there is no file {blob_id[:100]!r}", "file_id")


class Blobs:
    def __init__(self, db: Database, setting: str = "") -> None:
        self.db = db
        self._table = places.Table(db)
        self._outside = places.outside(setting, db.timeout)

    @property
    def writes_outside(self) -> bool:
        return self._outside is not None

    def place(self, is_outside: bool) -> places.Place:
        """Those from before the setting was made are still in the database."""
        if is_outside and self._outside is None:
            raise refusal(
                "UNAVAILABLE", "this is stored in a bucket or folder, and the setting blobs names none"
            )
        return self._outside if is_outside and self._outside else self._table

    def hold(self, whose: Whose, holder: Holder, ids: Collection[str]) -> set[str]:
        """Returns those that are not there."""
        with self.db.transaction(LOCK) as tx:
            return set(ids) - holds.take(tx, whose, holder, ids).keys()

    def hold_whole(self, whose: Whose, holder: Holder, blob_id: str) -> bool:
        """For whoever has the bytes at hand. If this is false, they are to write them."""
        return not (self.hold(whose, holder, [blob_id]) or self.damaged_key(whose, blob_id))

    def damaged_key(self, whose: Whose, blob_id: str) -> str | None:
        """Reads it all, if it is there."""
        try:
            for _ in self.parts(blob := self.find(whose, blob_id)):
                pass
        except NotFound:
            return None
        except WrongState:
            return blob.key
        return None

    def put(self, whose: Whose, holder: Holder, data: bytes) -> str:
        """For what is in memory. It holds the files that it names."""
        if not self.hold_whole(whose, holder, blob_id := file_ids.id_of(data)):
            upload = Upload(self, whose)
            try:
                upload.write(data)
                upload.finish(holder, file_ids.named_in(data))
            finally:
                upload.close()
        return blob_id

    def find(self, whose: Whose, blob_id: str) -> Stored:
        sql = f"SELECT {', '.join(Stored._fields)} FROM blobs WHERE tenant = ? AND owner = ? AND id = ?"
        if not (rows := file_ids.is_id(blob_id) and self.db.query(sql, *whose, blob_id)):
            raise not_found(blob_id)
        return Stored(**rows[0])

    def sizes(self, whose: Whose, ids: Collection[str]) -> dict[str, int]:
        """Of those that are there."""
        sql = "SELECT id, size FROM blobs WHERE tenant = ? AND owner = ? AND id = ANY(?)"
        return {row["id"]: row["size"] for row in self.db.query(sql, *whose, list(ids))}

    def is_named_in(self, stream: str, blob: Stored) -> bool:
        """By one of its events, or inside a large value that one has."""
        sql = (
            "SELECT 1 FROM blob_holds AS own WHERE key = ? AND (stream = ? OR EXISTS "
            "(SELECT 1 FROM blob_holds WHERE key = substr(own.stream, 6) AND stream = ?)) LIMIT 1"
        )
        return bool(self.db.query(sql, blob.key, stream, stream))

    def parts(self, blob: Stored) -> Iterator[bytes]:
        """The last comes only if the whole is as it was written."""
        place, digest = self.place(blob.is_outside), hashlib.sha256()
        for left, name in zip(range(blob.parts, 0, -1), _names(blob.key, blob.parts), strict=True):
            digest.update(part := place.get(name) or b"")
            if not part or (left == 1 and file_ids.PREFIX + digest.hexdigest() != blob.id):
                if not self.db.query("SELECT 1 FROM blobs WHERE key = ? AND id <> ''", blob.key):
                    raise not_found(blob.id)
                raise refusal("FILE_DAMAGED", f"{blob.id} is missing or changed where blobs are kept")
            yield part

    def read(self, whose: Whose, blob_id: str) -> bytes:
        return b"".join(self.parts(self.find(whose, blob_id)))

    def first_part(self, whose: Whose, blob_id: str) -> bytes:
        """Unchecked, and empty if it is missing."""
        blob = self.find(whose, blob_id)
        return self.place(blob.is_outside).get(_names(blob.key, 1)[0]) or b""

    def doom_all_of(self, whose: Whose) -> None:
        """Whatever holds them, and uploads under way too. The next sweep deletes them."""
        with self.db.patience(), self.db.transaction(LOCK) as tx:
            tx.query(f"UPDATE blobs SET {DOOMED} WHERE tenant = ? AND owner = ?", *whose)

    def sweep(self) -> int:
        """Deletes all that nothing holds, and returns how many."""
        count = 0
        with self.db.patience():
            holds.expire(self.db)
            while doomed := self._doom_unheld():
                for key, parts, is_outside in doomed:
                    self.delete(key, parts, is_outside)
                count += len(doomed)
        return count

    def delete(self, key: str, parts: int, is_outside: bool) -> None:
        """The row goes last, so that whatever a crash leaves is found again."""
        self.place(is_outside).delete(_names(key, parts))
        with self.db.transaction(LOCK) as tx:
            tx.query("DELETE FROM blob_holds WHERE stream = ?", holds.inside(key).stream)
            tx.query("DELETE FROM blob_holds WHERE key = ?", key)
            tx.query("DELETE FROM blobs WHERE key = ?", key)

    def _doom_unheld(self) -> list[tuple[str, int, bool]]:
        unheld = "id <> '' AND NOT EXISTS (SELECT 1 FROM blob_holds WHERE blob_holds.key = blobs.key)"
        given_up = f"id = '' AND written_at < epoch() - {GRACE_SECONDS}"
        # The search takes no lock, as it grows with the store.
        keys = [row["key"] for row in self.db.query(f"SELECT key FROM blobs WHERE {unheld} OR {given_up}")]
        if not keys:
            return []
        with self.db.transaction(LOCK) as tx:
            sql = f"UPDATE blobs SET {DOOMED} WHERE key = ANY(?) AND ({unheld} OR {given_up})"
            rows = tx.query(f"{sql} RETURNING key, parts, is_outside", keys)
        return [(row["key"], row["parts"], row["is_outside"]) for row in rows]


class Upload:
    """One blob on its way in. Its row knows of each part before that is written. Always close it."""

    def __init__(self, blobs: Blobs, whose: Whose) -> None:
        self.size = 0
        self._blobs, self._whose = blobs, whose
        self._key = uuid.uuid4().hex
        self._digest = hashlib.sha256()
        self._rest = bytearray()
        self._parts = 0
        self._is_kept = False
        sql = "INSERT INTO blobs VALUES (?, ?, ?, '', 0, 0, ?, epoch())"
        blobs.db.query(sql, self._key, *whose, blobs.writes_outside)

    @property
    def id(self) -> str:
        """Of what has been written so far."""
        return file_ids.PREFIX + self._digest.hexdigest()

    def write(self, data: bytes) -> None:
        self._digest.update(data)
        self.size += len(data)
        for start in range(0, len(data), PART_BYTES):
            self._rest += memoryview(data)[start : start + PART_BYTES]
            if len(self._rest) >= PART_BYTES:
                self._write_part()

    def finish(self, holder: Holder, named: Collection[str] = ()) -> str:
        """Returns its id. If its user has the same already, that one stands for it, unless it is damaged."""
        if self._rest:
            self._write_part()
        blob_id = self.id
        damaged = self._blobs.damaged_key(self._whose, blob_id)
        with self._blobs.db.transaction(LOCK) as tx:
            if twin := holds.take(tx, self._whose, holder, [blob_id]).get(blob_id):
                if twin != damaged:
                    return blob_id
                tx.query(f"UPDATE blobs SET {DOOMED} WHERE key = ?", twin)
                holds.move(tx, twin, self._key)
            sql = "UPDATE blobs SET id = ?, size = ? WHERE key = ? AND written_at > 0 RETURNING 1"
            if not tx.query(sql, blob_id, self.size, self._key):
                raise _deleted()
            holds.take(tx, self._whose, holder, [blob_id])
            if named:
                holds.take(tx, self._whose, holds.inside(self._key), named)
            self._is_kept = True  # Before the commit, whose answer may be lost.
        return blob_id

    def close(self) -> None:
        """Deletes what is not to be kept. If that fails, a sweep does it."""
        if not self._is_kept:
            self._blobs.db.query(f"UPDATE blobs SET {DOOMED} WHERE key = ?", self._key)
            self._blobs.delete(self._key, self._parts, self._blobs.writes_outside)

    def _write_part(self) -> None:
        self._parts += 1
        sql = "UPDATE blobs SET parts = ?, written_at = epoch() WHERE key = ? AND written_at > 0 RETURNING 1"
        if not self._blobs.db.query(sql, self._parts, self._key):
            raise _deleted()
        name = _names(self._key, self._parts)[-1]
        self._blobs.place(self._blobs.writes_outside).put(name, bytes(self._rest[:PART_BYTES]))
        del self._rest[:PART_BYTES]


def _names(key: str, parts: int) -> list[str]:
    return [f"{key}.{number}" for number in range(parts)]


def _deleted() -> RuntreeError:
    return refusal("FILE_NOT_FOUND", "the file was deleted while it was being written")
