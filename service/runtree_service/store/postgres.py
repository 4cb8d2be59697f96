"""The shared store: any number of replicas meet here, in the schema `runtree`."""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import psycopg
from eventsourcing.persistence import StoredEvent
from eventsourcing.postgres import (
    PostgresAggregateRecorder,
    PostgresApplicationRecorder,
)
from psycopg.conninfo import conninfo_to_dict
from psycopg.errors import UniqueViolation
from psycopg.rows import DictRow

from runtree.errors import SetupError
from runtree_service.store import postgres_hints
from runtree_service.store.database import Database
from runtree_service.store.faults import LeaseLapsed, Refused
from runtree_service.store.postgres_pool import Datastore

Cursor = psycopg.Cursor[DictRow]

# The URL's own options win.
CONNECTION = {
    "connect_timeout": 5,
    "keepalives_idle": 10,
    "keepalives_interval": 2,
    "tcp_user_timeout": 15_000,
}
SETUP = """
DO $$ BEGIN
    IF to_regnamespace('runtree') IS NULL THEN CREATE SCHEMA runtree; END IF;
    IF to_regproc('runtree.epoch') IS NULL THEN
        CREATE FUNCTION runtree.epoch() RETURNS double precision LANGUAGE sql
        AS 'SELECT date_part(''epoch'', clock_timestamp())';
    END IF;
END $$
"""
APPEND, REHEARSE = (
    f"SELECT {function}(%s, %b::text[], %b::bigint[], %b::text[], %b::bytea[], %s) AS refused, "
    "(SELECT count(*) > 1 FROM replicas) AS peers"
    for function in ("append", "rehearse")
)
# Takes the last position that is visible, and then waits for the open appends that began below it. Each
# holds a lock that says where it began (formats/3.postgres.sql), from before it draws its positions.
HORIZON = """
SELECT position, (
    SELECT count(pg_advisory_xact_lock_shared(key))
    FROM (
        SELECT (classid::bigint << 32) + objid::bigint AS key FROM pg_locks
        WHERE locktype = 'advisory' AND objsubid = 1 AND mode = 'ExclusiveLock'
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
    ) AS locks
    WHERE key BETWEEN 29300::bigint << 48 AND (29300::bigint << 48) + position
)
FROM (SELECT coalesce(max(notification_id), 0) AS position FROM events) AS last
"""
ARRAY_TYPES = {str: "text[]", int: "bigint[]", bytes: "bytea[]"}


class Postgres(Database):
    """PostgreSQL, through a pool of connections and one more that listens."""

    dialect = "postgres"
    position = "notification_id"
    state_contains = "position(? IN state) > 0"

    def __init__(self, url: str, timeout: float) -> None:
        super().__init__(timeout)
        try:
            options: dict[str, Any] = CONNECTION | conninfo_to_dict(url) | {"autocommit": True}
        except psycopg.Error:  # Its message would quote the URL, password and all.
            raise SetupError("cannot read the PostgreSQL URL: check its options and its %-escapes") from None
        try:
            psycopg.connect(**options).close()  # The pool would only say that it timed out.
        except psycopg.Error as error:
            raise SetupError(f"cannot connect to PostgreSQL: {error}") from None
        self._options = options
        self._datastore = Datastore(options, self.seconds)
        with self.transaction("setup") as tx:
            tx.script(SETUP)
        self._hints = postgres_hints.Sender(self.hint)

    def query(self, sql: str, *params: object) -> list[Any]:
        with self._datastore.cursor() as cursor:
            return _Transaction(cursor).query(sql, *params)

    @contextmanager
    def transaction(self, lock: str) -> Iterator["_Transaction"]:
        with self._datastore.get_connection() as connection, connection.atomic():
            cursor = connection.cursor()
            cursor.execute("SELECT pg_advisory_xact_lock(hashtext('runtree'), hashtext(%s))", [lock])
            yield _Transaction(cursor)

    def horizon(self) -> int:
        return int(self.query(HORIZON)[0]["position"])

    def event_recorder(self) -> PostgresApplicationRecorder:
        return _Recorder(self._datastore, self._hints)

    def snapshot_recorder(self) -> PostgresAggregateRecorder:
        return PostgresAggregateRecorder(self._datastore, events_table_name="snapshots")

    def join(self, replica: str) -> None:
        self._datastore.replica = replica
        self._datastore.pool.drain()

    def evict(self, replicas: Sequence[str]) -> None:
        theirs = "substring(application_name FROM '^runtree ([^ ]+)') = ANY(?) AND usename = current_user"
        self.query(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {theirs}", list(replicas))

    def hint(self, topic: str) -> None:
        self.query(postgres_hints.SEND, topic)

    def hints(self) -> AsyncIterator[str]:
        return postgres_hints.receive(self._options, self.timeout)

    def compact(self) -> None:
        """PostgreSQL's files are its own."""

    def empty_journal(self) -> None:
        """So is its log."""

    def close(self) -> None:
        self._hints.close()
        self._datastore.pool.close(timeout=1)


class _Transaction:
    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor

    def query(self, sql: str, *params: object) -> list[Any]:
        self._cursor.execute(sql.replace("?", "%s"), params, binary=True)
        return self._cursor.fetchall() if self._cursor.description else []

    def insert(
        self, table: str, columns: str, rows: Sequence[tuple[Any, ...]], on_conflict: str = ""
    ) -> None:
        if rows:  # One statement: executemany() uses a pipeline, where no timeout ends a frozen client.
            arrays = ", ".join(f"%b::{ARRAY_TYPES[type(value)]}" for value in rows[0])
            sql = f"INSERT INTO {table} ({columns}) SELECT * FROM unnest({arrays}) {on_conflict}"
            self._cursor.execute(sql, [list(column) for column in zip(*rows, strict=True)])

    def give_way(self) -> None:
        self._cursor.execute("SET LOCAL lock_timeout = '300ms'")

    def script(self, statements: str) -> None:
        self._cursor.execute(statements, prepare=False)


class _Recorder(PostgresApplicationRecorder):
    def __init__(self, datastore: Datastore, hints: postgres_hints.Sender) -> None:
        super().__init__(datastore, events_table_name="events")
        self._hints = hints

    def insert_events(self, stored_events: Sequence[StoredEvent], **kwargs: Any) -> None:
        """Never retries a fault: only the writer can tell a lost race from a commit whose answer was lost."""
        events = sorted(stored_events, key=attrgetter("originator_id"))
        params = (
            kwargs["replica"],
            [event.originator_id for event in events],
            [event.originator_version for event in events],
            [event.topic for event in events],
            [event.state for event in events],
            kwargs["changes"].to_json(),
        )
        sql = REHEARSE if kwargs.get("rehearsal") else APPEND
        with self.datastore.cursor() as cursor:
            try:
                [row] = cursor.execute(sql, params, prepare=True).fetchall()
            except (
                UniqueViolation
            ):  # A rival has just committed. Now the fence sees it, and names the streams.
                [row] = cursor.execute(sql, params, prepare=True).fetchall()
        if row["refused"] is None:
            raise LeaseLapsed
        if row["refused"]:
            raise Refused(row["refused"])
        if kwargs["changes"].replies:
            self._hints.add("reply")
        if row["peers"]:
            self._hints.add("log")
