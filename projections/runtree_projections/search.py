"""The words of runs, and each database's full-text index of them.

It has a position of its own, since it is written far less often than the other read models. Their reset
drops it, and the next write makes it anew.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple
from zlib import crc32

from runtree_projections.sql import Database, MissingTable, Sql, Transaction, tables
from runtree_projections.versions import versioned

NAME, WORDS, FTS = map(versioned, ("search", "run_words", "run_terms"))

_COLUMNS = 'words_of text COLLATE "C" NOT NULL, sequence bigint NOT NULL, words text COLLATE "C" NOT NULL'
_BY_RUN = f"CREATE INDEX {WORDS}_by_run ON {WORDS} (words_of)"
SCHEMAS = {
    "sqlite": (
        f"CREATE TABLE {WORDS} (at integer PRIMARY KEY, {_COLUMNS})",
        _BY_RUN,
        f"CREATE VIRTUAL TABLE {FTS} USING fts5(terms, content='', detail=none)",
    ),
    "postgres": (
        f"CREATE TABLE {WORDS} (at bigint PRIMARY KEY, {_COLUMNS})",
        _BY_RUN,
        # Every search reads the whole list of pending entries, so that is kept short.
        f"CREATE INDEX {WORDS}_by_word ON {WORDS} USING gin (lexemes(words)) "
        "WITH (gin_pending_list_limit = 128)",
    ),
}
_POSITION = "SELECT notification_id FROM tracking WHERE application_name = ?"


class Row(NamedTuple):
    """Words of some events of one run, with a space on each side. The numbers are those of the last event."""

    at: int
    words_of: str
    sequence: int
    words: str


class Gone(NamedTuple):
    """A tree's words from before a sequence."""

    tree_id: str
    before: int


def position(source: Database | Transaction) -> int:
    return next((int(row["notification_id"]) for row in source.query(_POSITION, NAME)), 0)


def repair(db: Database) -> int:
    """Starts again from nothing if any part is missing, and returns the position."""
    own = [WORDS, FTS] if db.dialect == "sqlite" else [WORDS]
    with suppress(MissingTable):
        if_whole = "".join(f" AND NOT EXISTS (SELECT 1 FROM {table} WHERE false)" for table in own)
        for row in db.query(_POSITION + if_whole, NAME):
            return int(row["notification_id"])
    with db.transaction(NAME) as tx:
        if not (tables(tx) >= set(own) and tx.query(_POSITION, NAME)):  # Another replica may have been first.
            for statement in (*(f"DROP TABLE IF EXISTS {table}" for table in own), *SCHEMAS[db.dialect]):
                tx.query(statement)
            tx.query("DELETE FROM tracking WHERE application_name = ?", NAME)
            tx.query("INSERT INTO tracking VALUES (?, 0)", NAME)
        return position(tx)


def write(db: Database, start: int, stop: int, gone: Sequence[Gone], rows: Sequence[Row]) -> int:
    """Applies the log from `start` to `stop`, unless another replica just did. Returns the position."""
    has_fts = db.dialect == "sqlite"
    new_terms = [(row.at, terms(row.words)) for row in rows] if has_fts else []
    with db.transaction(NAME) as tx:
        if (found := position(tx)) != start:
            return found
        old = []
        for tree_id, before in gone:
            sql = f"DELETE FROM {WORDS} WHERE words_of >= ? AND words_of < ? AND sequence < ?"
            old += tx.query(sql + " RETURNING at, words" * has_fts, tree_id, tree_id + "/", before)
        tx.insert(WORDS, ", ".join(Row._fields), rows)
        if has_fts:  # It writes a new segment whenever a rowid is lower than the last.
            deletions = sorted(("delete", row["at"], terms(row["words"])) for row in old)
            tx.insert(FTS, f"{FTS}, rowid, terms", deletions)
            tx.insert(FTS, "rowid, terms", sorted(new_terms))
        tx.query("UPDATE tracking SET notification_id = ? WHERE application_name = ?", stop, NAME)
    return stop


def candidates(db: Database, phrase: str) -> tuple[str, Sql]:
    """The tables and the condition for the rows that have each word of a phrase."""
    if db.dialect == "sqlite":
        return f"{FTS} CROSS JOIN {WORDS}", Sql(f"{FTS} MATCH ? AND at = {FTS}.rowid", terms(phrase))
    return WORDS, Sql("lexemes(words) @@ ?::tsquery", " & ".join(f"'{word}'" for word in phrase.split(" ")))


def terms(words: str) -> str:
    """FTS5 keeps a deleted term until it merges that term's segment, so it is given only checksums."""
    return " ".join([f"{crc32(word):08x}" for word in set(words.encode().split())])


def purge(db: Database) -> None:
    """Merges all of FTS5's segments, so that not even those checksums are left."""
    if db.dialect == "sqlite":
        with suppress(MissingTable):
            db.query(f"INSERT INTO {FTS} ({FTS}) VALUES ('optimize')")
