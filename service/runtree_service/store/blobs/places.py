"""Where the bytes of blobs are: the database, a folder or a bucket.

A blob is in numbered parts everywhere. So memory stays flat, and a bucket has no multipart upload that a
crash would leave behind, out of a deletion's reach.
"""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Protocol

from runtree.errors import SetupError
from runtree_service.store.database import Database
from runtree_service.store.faults import unavailable

log = logging.getLogger("runtree.store")


class Place(Protocol):
    """Synchronous, like the database."""

    def put(self, name: str, data: bytes) -> None:
        """Returns once it is durable."""

    def get(self, name: str) -> bytes | None: ...

    def delete(self, names: Sequence[str]) -> None:
        """Some may not be there."""


def outside(setting: str, timeout: float) -> "Folder | Bucket | None":
    """What the setting `blobs` names."""
    if setting.startswith("s3://"):
        return Bucket(setting, timeout)
    if "://" in setting:
        raise SetupError("blobs: must be a folder, or a bucket as s3://NAME or s3://NAME/PREFIX")
    return Folder(Path(setting)) if setting else None


class Table:
    def __init__(self, db: Database) -> None:
        self._db = db

    def put(self, name: str, data: bytes) -> None:
        self._db.query("INSERT INTO blob_parts VALUES (?, ?) ON CONFLICT DO NOTHING", name, data)

    def get(self, name: str) -> bytes | None:
        rows = self._db.query("SELECT data FROM blob_parts WHERE name = ?", name)
        return rows[0]["data"] if rows else None

    def delete(self, names: Sequence[str]) -> None:
        for name in names:  # One at a time, since SQLite's writer waits meanwhile.
            self._db.query("DELETE FROM blob_parts WHERE name = ?", name)


class Folder:
    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        try:
            path.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise SetupError(f"blobs: cannot make the folder {path}: {error.strerror}") from None

    def put(self, name: str, data: bytes) -> None:
        with _reaching("folder", OSError):
            with open(self._path / name, "wb", opener=lambda at, flags: os.open(at, flags, 0o600)) as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            folder = os.open(self._path, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)

    def get(self, name: str) -> bytes | None:
        with _reaching("folder", OSError):
            self._path.stat()  # A disk that is not mounted has lost nothing.
            return part.read_bytes() if (part := self._path / name).exists() else None

    def delete(self, names: Sequence[str]) -> None:
        with _reaching("folder", OSError):
            self._path.stat()
            for name in names:
                (self._path / name).unlink(missing_ok=True)

    def names(self) -> Iterator[str]:
        with _reaching("folder", OSError), os.scandir(self._path) as entries:
            yield from (entry.name for entry in entries)


class Bucket:
    """Its address and keys come from the AWS_* variables."""

    def __init__(self, url: str, timeout: float) -> None:
        from obstore.exceptions import BaseError
        from obstore.store import S3Store

        self._faults = (BaseError, OSError)
        try:
            self._store = S3Store.from_url(
                url,
                client_options={"allow_http": True, "timeout": timedelta(seconds=timeout)},
                retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=timeout)},
            )
        except (BaseError, ValueError) as error:
            raise SetupError(f"blobs: {_first_line(error)}") from None

    def put(self, name: str, data: bytes) -> None:
        with _reaching("bucket", *self._faults):
            self._store.put(name, data, use_multipart=False)

    def get(self, name: str) -> bytes | None:
        with _reaching("bucket", *self._faults):
            try:
                return bytes(self._store.get(name).bytes())
            except FileNotFoundError:
                return None

    def delete(self, names: Sequence[str]) -> None:
        with _reaching("bucket", *self._faults):
            self._store.delete(names)

    def names(self) -> Iterator[str]:
        with _reaching("bucket", *self._faults):
            yield from (each["path"] for page in self._store.list() for each in page)


@contextmanager
def _reaching(place: str, *faults: type[Exception]) -> Iterator[None]:
    """Only the log has the cause, which may quote an address or a key's id."""
    try:
        yield
    except faults as error:
        log.warning("the %s of blobs failed: %s", place, _first_line(error))
        raise unavailable(f"the {place} that holds files and large values is not answering") from error


def _first_line(error: Exception) -> str:
    return str(error).partition("\n\n")[0].replace("\n", " ")
