"""Connections to SQLite. No wait on one is endless, and its errors say whether they will pass."""

import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from eventsourcing.persistence import ConnectionUnavailableError, PersistenceError
from eventsourcing.sqlite import SQLiteConnection, SQLiteConnectionPool, SQLiteDatastore

from runtree_projections.sql import MissingTable
from runtree_service.store.faults import Locked, Outage, SizeFault

# By primary result code. Any other is a lasting fault.
FAULTS: dict[int, type[Exception]] = {
    sqlite3.SQLITE_BUSY: Locked,
    sqlite3.SQLITE_LOCKED: Locked,
    sqlite3.SQLITE_PROTOCOL: Locked,
    sqlite3.SQLITE_CANTOPEN: Outage,
    sqlite3.SQLITE_FULL: Outage,
    sqlite3.SQLITE_IOERR: Outage,
    sqlite3.SQLITE_READONLY: Outage,
    sqlite3.SQLITE_INTERRUPT: SizeFault,
}
INSTRUCTIONS_PER_LOOK = 1_000_000


class Datastore(SQLiteDatastore):
    """`seconds` gives the deadline of the calling thread's statements."""

    def __init__(self, uri: str, seconds: Callable[[], float]) -> None:
        super().__init__(uri, originator_id_type="text")
        self.pool = _Pool(db_name=uri, pool_size=8)
        self._seconds = seconds
        # Not the pool's own lock: readers queue behind that, and a failure to connect keeps it for good.
        self._writing = threading.Lock()

    @contextmanager
    def get_connection(self, *, commit: bool) -> Iterator[SQLiteConnection]:
        seconds = self._seconds()
        if commit and not self._writing.acquire(timeout=seconds / 2):
            raise Locked("another thread is still writing")
        try:
            with self._borrow(seconds) as connection:
                yield connection
        except ConnectionUnavailableError as error:
            raise Outage(str(error)) from error
        except (PersistenceError, sqlite3.Error) as error:
            cause = error if isinstance(error, sqlite3.Error) else error.__cause__
            if isinstance(cause, sqlite3.Error) and (fault := _fault(cause)):
                raise fault(str(cause)) from cause
            if cause is error:
                raise PersistenceError(str(error)) from error
            raise
        finally:
            if commit:
                self._writing.release()

    @contextmanager
    def _borrow(self, seconds: float) -> Iterator[SQLiteConnection]:
        connection = self.pool.get_connection()
        raw = connection._sqlite_conn
        try:
            raw.execute(f"PRAGMA busy_timeout = {min(int(seconds / 2 * 1000), 2**31 - 1)}")
            # The thread's own time, so that a step which hogs the interpreter cannot fail every statement.
            end = time.thread_time() + seconds
            raw.set_progress_handler(lambda: time.thread_time() > end, INSTRUCTIONS_PER_LOOK)
            yield connection
        finally:
            if not connection.closed and raw.in_transaction:  # Its commit or its rollback failed.
                connection.close()
            self.pool.put_connection(connection)


class _Pool(SQLiteConnectionPool):
    def _create_connection(self) -> SQLiteConnection:
        connection = super()._create_connection()
        connection.cursor().execute("PRAGMA synchronous = FULL")
        connection.cursor().execute("PRAGMA foreign_keys = ON")
        connection.cursor().execute("PRAGMA secure_delete = ON")
        return connection


def _fault(error: sqlite3.Error) -> type[Exception] | None:
    if str(error).startswith("no such table"):  # It has no code of its own.
        return MissingTable
    return FAULTS.get(getattr(error, "sqlite_errorcode", 0) & 0xFF)
