"""The little that read models need from a database.

SQL is written in PostgreSQL's dialect with `?` for parameters, in forms that SQLite shares.
"""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Protocol

END = 2**63 - 1  # Beyond every position.


class MissingTable(Exception):
    """A statement named a table that is not there."""


class Transaction(Protocol):
    """Statements that are committed together."""

    def give_way(self) -> None:
        """From here on, fails rather than wait long for a table, while all others wait behind it."""

    def query(self, sql: str, *params: object) -> list[Any]:
        """Rows, indexed by column name."""

    def insert(
        self, table: str, columns: str, rows: Sequence[tuple[Any, ...]], on_conflict: str = ""
    ) -> None:
        """Many rows in one go."""


class Database(Protocol):
    """SQLite or PostgreSQL."""

    dialect: ClassVar[str]

    def query(self, sql: str, *params: object) -> list[Any]:
        """One statement, committed by itself."""

    def transaction(self, lock: str) -> AbstractContextManager[Transaction]:
        """Transactions that name the same lock run one at a time."""


class Sql:
    """A piece of a statement, with its parameters. Pieces and plain text are put together with `+`."""

    def __init__(self, text: str, *params: object) -> None:
        self.text = text
        self.params = params

    def __add__(self, other: "Sql | str") -> "Sql":
        return joined("", [self, Sql(other) if isinstance(other, str) else other])

    def __radd__(self, text: str) -> "Sql":
        return Sql(text + self.text, *self.params)

    def rows(self, db: Database) -> list[Any]:
        return db.query(self.text, *self.params)


def joined(separator: str, pieces: Sequence[Sql]) -> Sql:
    return Sql(separator.join(piece.text for piece in pieces), *(p for piece in pieces for p in piece.params))


def unindexed(tests: Sequence[Sql]) -> Sql:
    """All of these, in a form that leads neither database to another index."""
    return "CASE WHEN " + joined(" AND ", tests) + " THEN true ELSE false END"


def in_use(source: Database | Transaction, table: str, column: str, prefixes: Iterable[str]) -> list[str]:
    """Those that some row's id begins with. This spares a statement for each of the others."""
    if not (wanted := list(prefixes)):
        return []
    first = f"SELECT min({column}) FROM {table} WHERE {column} >= prefix"
    given = "SELECT value AS prefix FROM unnest(?::text[]) AS value"
    sql = f"SELECT prefix FROM ({given}) AS given WHERE substr(({first}), 1, length(prefix)) = prefix"
    return [row["prefix"] for row in source.query(sql, wanted)]


def tables(source: Database | Transaction) -> set[str]:
    rows = source.query("SELECT tablename FROM pg_tables WHERE schemaname = 'runtree'")
    return {row["tablename"] for row in rows}
