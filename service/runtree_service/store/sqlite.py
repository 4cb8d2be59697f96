"""The embedded store: one file, one server."""

import fcntl
import functools
import json
import stat
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from eventsourcing.persistence import StoredEvent
from eventsourcing.sqlite import (
    SQLiteAggregateRecorder,
    SQLiteApplicationRecorder,
    SQLiteCursor,
    SQLiteDatastore,
)

from runtree.errors import SetupError
from runtree_service.store.database import Changes, Database
from runtree_service.store.faults import LeaseLapsed, Refused, unavailable
from runtree_service.store.sqlite_pool import Datastore

PRIVATE = 0o600  # The store has every prompt, result and error.
FROM_POSTGRES = {
    "= ANY(?)": "IN (SELECT value FROM json_each(?))",
    "unnest(?::text[]) AS value": "json_each(?)",
    "epoch()": "((julianday('now') - 2440587.5) * 86400)",
    ' COLLATE "C"': "",
    " FOR KEY SHARE": "",
    "tablename FROM pg_tables WHERE schemaname = 'runtree'": "name AS tablename FROM sqlite_master",
}


class SQLite(Database):
    """SQLite in WAL mode. A lock on a file beside it keeps a second server out."""

    dialect = "sqlite"
    position = "rowid"
    state_contains = "instr(state, ?) > 0"

    def __init__(self, path: Path, timeout: float) -> None:
        super().__init__(timeout)
        self._path = path.resolve()
        if not self._path.parent.is_dir():
            raise SetupError(f"cannot open {path}: its folder does not exist")
        _create_private(self._path)  # SQLite gives its -wal and -shm the same mode.
        self._datastore = Datastore(self._path.as_uri(), self.seconds)
        self._held = ExitStack()
        self._joined = False
        try:
            self.query("SELECT count(*) FROM sqlite_master")  # First: it may be no database at all.
            for suffix in ("", "-wal", "-shm", ".lock"):
                _make_private(self._beside(suffix))
        except BaseException:
            self.close()
            raise

    def query(self, sql: str, *params: object) -> list[Any]:
        with self._datastore.transaction(commit=not sql.startswith("SELECT")) as cursor:
            return _Transaction(cursor).query(sql, *params)

    @contextmanager
    def transaction(self, lock: str) -> Iterator["_Transaction"]:
        with _writing(self._datastore) as cursor:
            yield _Transaction(cursor)

    def horizon(self) -> int:
        return int(self.query("SELECT coalesce(max(rowid), 0) AS position FROM events")[0]["position"])

    def event_recorder(self) -> SQLiteApplicationRecorder:
        return _Recorder(self._datastore, "events")

    def snapshot_recorder(self) -> SQLiteAggregateRecorder:
        return SQLiteAggregateRecorder(self._datastore, "snapshots")

    def join(self, replica: str) -> None:
        if not self._joined:
            _create_private(self._beside(".lock"))
            lock = self._held.enter_context(self._beside(".lock").open("w"))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                message = f"another server is using {self._path}: for more than one, use PostgreSQL"
                raise SetupError(message) from None
            self._joined = True
        self.query("DELETE FROM replicas")  # The lock proves that they are gone.

    def evict(self, replicas: Sequence[str]) -> None:
        """A dead process holds no lock."""

    def hint(self, topic: str) -> None:
        """There is no other replica."""

    async def hints(self) -> AsyncIterator[str]:
        for none in list[str]():
            yield none

    def compact(self) -> None:
        """`secure_delete` zeroes a row, but not the copies that it left as it moved between pages."""
        with self.patience(), self._datastore.get_connection(commit=True) as connection:
            connection.cursor().execute("VACUUM")

    def empty_journal(self) -> None:
        # Writers wait while this waits for readers, so it soon gives up.
        with self.deadline(1), self._datastore.get_connection(commit=True) as connection:
            (cursor := connection.cursor()).execute("PRAGMA wal_checkpoint(TRUNCATE)")
            if cursor.fetchall()[0]["busy"]:
                raise unavailable("a reader, such as a backup, still uses SQLite's write-ahead log")

    def close(self) -> None:
        self._datastore.close()
        self._held.close()

    def _beside(self, suffix: str) -> Path:
        return self._path.with_name(self._path.name + suffix)


class _Transaction:
    def __init__(self, cursor: SQLiteCursor) -> None:
        self._cursor = cursor

    def query(self, sql: str, *params: object) -> list[Any]:
        self._cursor.execute(_translate(sql), [json.dumps(p) if isinstance(p, list) else p for p in params])
        return list(self._cursor.fetchall())

    def insert(
        self, table: str, columns: str, rows: Sequence[tuple[Any, ...]], on_conflict: str = ""
    ) -> None:
        marks = ", ".join("?" for _ in columns.split(","))
        self._cursor.executemany(f"INSERT INTO {table} ({columns}) VALUES ({marks}) {on_conflict}", rows)

    def give_way(self) -> None:
        """It has the only write lock already."""

    def script(self, statements: str) -> None:
        for statement in statements.split(";"):  # executescript() would commit.
            self.query(statement)


class _Recorder(SQLiteApplicationRecorder):
    def insert_events(self, stored_events: Sequence[StoredEvent], **kwargs: Any) -> None:
        """The same checks and writes as the function `append` on PostgreSQL."""
        replica: str = kwargs["replica"]
        changes: Changes = kwargs["changes"]
        with _writing(self.datastore) as cursor:
            _check(cursor, replica, stored_events, changes)
            cursor.executemany(
                "INSERT INTO events (originator_id, originator_version, topic, state) VALUES (?, ?, ?, ?)",
                [(e.originator_id, e.originator_version, e.topic, e.state) for e in stored_events],
            )
            cursor.executemany(
                "INSERT INTO trees (id, needs, owner, tenant) VALUES (?, ?, ?, ?) "
                "ON CONFLICT (id) DO UPDATE SET needs = excluded.needs",
                [(tree, needs, replica, changes.tenants.get(tree)) for tree, needs in changes.needs.items()],
            )
            cursor.executemany("DELETE FROM trees WHERE id = ?", [(tree,) for tree in changes.ended])
            replies = [(bytes.fromhex(reply), command) for command, reply in changes.replies.items()]
            cursor.executemany("UPDATE inbox SET reply = ? WHERE id = ?", replies)
            if kwargs.get("rehearsal"):
                cursor.execute("ROLLBACK")


def _create_private(path: Path) -> None:
    """Never opens a file that is there: closing it would drop this process's SQLite locks on it."""
    try:
        path.touch(PRIVATE, exist_ok=False)
    except FileExistsError:
        return
    except OSError as error:
        raise SetupError(f"cannot create {path}: {error.strerror}") from None
    _make_private(path)  # The umask may have taken more away.


def _make_private(path: Path) -> None:
    try:
        with suppress(FileNotFoundError):
            if stat.S_IMODE(path.stat().st_mode) != PRIVATE:
                path.chmod(PRIVATE)
    except OSError as error:
        raise SetupError(
            f"cannot keep others from reading {path} ({error.strerror}): run as its owner"
        ) from None


def _check(cursor: SQLiteCursor, replica: str, events: Sequence[StoredEvent], changes: Changes) -> None:
    cursor.execute(_translate("SELECT 1 FROM replicas WHERE id = ? AND expires_at > epoch()"), [replica])
    if not cursor.fetchall():
        raise LeaseLapsed
    cursor.execute(
        "SELECT value, "
        "(SELECT coalesce(max(originator_version), 0) FROM events WHERE originator_id = value), "
        "(SELECT owner FROM trees WHERE id = value) FROM json_each(?)",
        [json.dumps(list({*(event.originator_id for event in events), *changes.owned}))],
    )
    rows = cursor.fetchall()
    versions = {stream: version for stream, version, _ in rows}
    refused = set(changes.owned) - {stream for stream, _, owner in rows if owner == replica}
    for event in events:
        versions[event.originator_id] += 1
        if versions[event.originator_id] != event.originator_version:
            refused.add(str(event.originator_id))
    # A fork refers to its original, so it cannot begin once a prune has taken that.
    for stream in (stream for stream in versions if stream.startswith("fork/")):
        cursor.execute("SELECT 1 FROM events WHERE originator_id = ? LIMIT 1", [stream.split("/")[1]])
        if not cursor.fetchall():
            refused.add(stream)
    if refused:
        raise Refused(sorted(refused))


@contextmanager
def _writing(datastore: SQLiteDatastore) -> Iterator[SQLiteCursor]:
    with datastore.transaction(commit=True) as cursor:
        # A deferred transaction that reads first fails, rather than waits, if `runtree prune` is writing.
        cursor.execute("ROLLBACK")
        cursor.execute("BEGIN IMMEDIATE")
        yield cursor


@functools.lru_cache(maxsize=256)
def _translate(sql: str) -> str:
    for theirs, ours in FROM_POSTGRES.items():
        sql = sql.replace(theirs, ours)
    return sql
