"""The words of runs, and each database's full-text index of them.

It has a position of its own, since it is written far less often than the other read models. Their reset
drops it, and the next write makes it anew.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple
from zlib import crc32

from runtree_projections.sql import Database, MissingTable, Sql, Transaction, in_use, tables
from runtree_projections.versions import versioned

NAME, WORDS, FTS, UNREAD = map(versioned, ("search", "run_words", "run_terms", "run_unread"))

_COLUMNS = 'words_of text COLLATE "C" NOT NULL, sequence bigint NOT NULL, words text COLLATE "C" NOT NULL'
_BY_RUN = f"CREATE INDEX {WORDS}_by_run ON {WORDS} (words_of)"
_UNREAD = (
    f'CREATE TABLE {UNREAD} (at bigint PRIMARY KEY, words_of text COLLATE "C" NOT NULL, '
    'sequence bigint NOT NULL, tenant text COLLATE "C" NOT NULL, user_name text COLLATE "C" NOT NULL, '
    "batch bigint NOT NULL)",
    f"CREATE INDEX {UNREAD}_by_run ON {UNREAD} (words_of)",
    f"CREATE INDEX {UNREAD}_by_user ON {UNREAD} (tenant, user_name, at)",
)
SCHEMAS = {
    "sqlite": (
        f"CREATE TABLE {WORDS} (at integer PRIMARY KEY, {_COLUMNS})",
        _BY_RUN,
        f"CREATE VIRTUAL TABLE {FTS} USING fts5(terms, content='', detail=none)",
        *_UNREAD,
    ),
    "postgres": (
        f"CREATE TABLE {WORDS} (at bigint PRIMARY KEY, {_COLUMNS})",
        _BY_RUN,
        # Every search reads the whole list of pending entries, so that is kept short.
        f"CREATE INDEX {WORDS}_by_word ON {WORDS} USING gin (lexemes(words)) "
        "WITH (gin_pending_list_limit = 128)",
        *_UNREAD,
    ),
}
_GONE = "WHERE words_of >= ? AND words_of < ? AND sequence < ?"
_POSITION = "SELECT notification_id FROM tracking WHERE application_name = ?"


class Row(NamedTuple):
    """Words of some events of one run, with a space on each side. The numbers are those of the last event."""

    at: int
    words_of: str
    sequence: int
    words: str


class Unread(NamedTuple):
    """An event that has a large value, and no row of words yet."""

    at: int
    words_of: str
    sequence: int
    tenant: str
    user_name: str
    batch: int  # Where the batch that found it began. An event that is rewritten is found by a later one.


class Gone(NamedTuple):
    """A tree's words from before a sequence."""

    tree_id: str
    before: int


def position(source: Database | Transaction) -> int:
    return next((int(row["notification_id"]) for row in source.query(_POSITION, NAME)), 0)


def repair(db: Database) -> int:
    """Starts again from nothing if any part is missing, and returns the position."""
    own = [WORDS, UNREAD, FTS] if db.dialect == "sqlite" else [WORDS, UNREAD]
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


def write(
    db: Database, start: int, stop: int, gone: Sequence[Gone], rows: Sequence[Row], unread: Sequence[Unread]
) -> int:
    """Applies the log from `start` to `stop`, unless another replica just did. Returns the position."""
    has_fts = db.dialect == "sqlite"
    new_terms = [(row.at, terms(row.words)) for row in rows] if has_fts else []
    with db.transaction(NAME) as tx:
        if (found := position(tx)) != start:
            return found
        old = []
        for tree_id, before in gone:
            sql = f"DELETE FROM {WORDS} {_GONE}"
            old += tx.query(sql + " RETURNING at, words" * has_fts, tree_id, tree_id + "/", before)
        with_unread = in_use(tx, UNREAD, "words_of", (each.tree_id for each in gone))
        for tree_id, before in (each for each in gone if each.tree_id in with_unread):
            tx.query(f"DELETE FROM {UNREAD} {_GONE}", tree_id, tree_id + "/", before)
        tx.insert(UNREAD, ", ".join(Unread._fields), unread)
        tx.insert(WORDS, ", ".join(Row._fields), rows)
        if has_fts:  # It writes a new segment whenever a rowid is lower than the last.
            deletions = sorted(("delete", row["at"], terms(row["words"])) for row in old)
            tx.insert(FTS, f"{FTS}, rowid, terms", deletions)
            tx.insert(FTS, "rowid, terms", sorted(new_terms))
        tx.query("UPDATE tracking SET notification_id = ? WHERE application_name = ?", stop, NAME)
    return stop


def unread(db: Database, tenant: str | None, user: str | None, until: int, most: int) -> list[Unread]:
    """Some of those up to a position. None stands for any tenant, or any user."""
    sql = Sql(f"SELECT {', '.join(Unread._fields)} FROM {UNREAD} WHERE at <= ?", until)
    for column, name in (("tenant", tenant), ("user_name", user)):
        if name is not None:
            sql += Sql(f" AND {column} = ?", name)
    with suppress(MissingTable):
        return [Unread(**row) for row in (sql + Sql(" LIMIT ?", most)).rows(db)]
    return []


def write_unread(db: Database, rows: Mapping[Unread, Row]) -> None:
    """Leaves out those that have been written, deleted or rewritten meanwhile."""
    sql = f"DELETE FROM {UNREAD} WHERE at = ? AND batch = ? RETURNING 1"
    new_terms = {row.at: terms(row.words) for row in rows.values()} if db.dialect == "sqlite" else {}
    with db.transaction(NAME) as tx:
        due = [row for each, row in sorted(rows.items()) if tx.query(sql, each.at, each.batch) and row.words]
        tx.insert(WORDS, ", ".join(Row._fields), due)
        if new_terms:
            tx.insert(FTS, "rowid, terms", [(row.at, new_terms[row.at]) for row in due])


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
