"""Secrets are rows beside the log, and no events, so that they can be replaced and deleted."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from cryptography.fernet import Fernet, InvalidToken, MultiFernet

from runtree.errors import SetupError, WrongState, refusal
from runtree_projections.questions import QUESTIONS
from runtree_projections.sql import Database as Readable
from runtree_service.store.blobs.holds import Whose
from runtree_service.store.database import Database, Transaction

VARIABLE = "RUNTREE_SECRETS_KEY"
NO_KEY = (
    f"this server keeps no secrets: make a key with `runtree secret key`, and give it to every replica as "
    f"{VARIABLE}, or to embed() as secrets_key"
)
MAX_SECRETS = 1000  # Of one user or tenant.
KEY_ID_CHARS, BATCH = 8, 500
_KEY_ID = f"substr(sealed, 1, {KEY_ID_CHARS})"
_ONE = "tenant = ? AND owner = ? AND name = ?"


class Keys:
    """The first encrypts, and all decrypt. A ciphertext starts with the id of its key."""

    def __init__(self, listed: str) -> None:
        keys = re.findall(r"[^\s,]+", listed)
        self.ids = [hashlib.sha256(key.encode()).hexdigest()[:KEY_ID_CHARS] for key in keys]
        try:
            self._fernet = MultiFernet(map(Fernet, keys)) if keys else None
        except ValueError:
            raise SetupError(
                f"{VARIABLE} must be a key from `runtree secret key`, or several with commas between them"
            ) from None

    def require(self) -> MultiFernet:
        if self._fernet is None:
            raise refusal("NO_SECRETS_KEY", NO_KEY)
        return self._fernet

    def seal(self, whose: Whose, name: str, value: str) -> str:
        """With its row's identity inside, so that it opens in no other row."""
        token = self.require().encrypt(json.dumps([*whose, name, value]).encode())
        return self.ids[0] + token.decode()

    def open(self, row: Any) -> str:
        with suppress(InvalidToken):
            *identity, value = json.loads(self.require().decrypt(row["sealed"][KEY_ID_CHARS:].encode()))
            if identity == [row["tenant"], row["owner"], row["name"]]:
                return str(value)
        is_known = row["sealed"][:KEY_ID_CHARS] in self.ids
        why = "is damaged: put it again" if is_known else f"is under a key that {VARIABLE} lacks"
        raise refusal("SECRET_UNREADABLE", f"the secret {row['name']!r} {why}")


class Secrets:
    """A `Whose` with no user stands for the tenant's own."""

    def __init__(self, db: Database, keys: Keys) -> None:
        self._db = db
        self.keys = keys

    def put(self, whose: Whose, name: str, value: str) -> float:
        """Returns the time, in seconds since the epoch."""
        sealed = self.keys.seal(whose, name, value)
        others = "SELECT count(*) AS others FROM secrets WHERE tenant = ? AND owner = ? AND name <> ?"
        if self._db.query(others, *whose, name)[0]["others"] >= MAX_SECRETS:
            raise refusal("TENANT_LIMIT", f"a user or a tenant can have {MAX_SECRETS:,} secrets: delete some")
        sql = (
            "INSERT INTO secrets VALUES (?, ?, ?, ?, epoch()) ON CONFLICT (tenant, owner, name) "
            "DO UPDATE SET sealed = excluded.sealed, updated_at = excluded.updated_at RETURNING updated_at"
        )
        return float(self._db.query(sql, *whose, name, sealed)[0]["updated_at"])

    def times(self, whose: Whose) -> dict[str, float]:
        sql = "SELECT name, updated_at FROM secrets WHERE tenant = ? AND owner = ? ORDER BY name"
        return {row["name"]: row["updated_at"] for row in self._db.query(sql, *whose)}

    def delete(self, whose: Whose, name: str) -> bool:
        return bool(self._db.query(f"DELETE FROM secrets WHERE {_ONE} RETURNING name", *whose, name))

    def find(self, whose: Whose, name: str) -> str | None:
        """The user's, or else the tenant's."""
        self.keys.require()
        sql = "SELECT * FROM secrets WHERE tenant = ? AND owner IN (?, '') AND name = ? ORDER BY owner DESC"
        rows = self._db.query(sql, *whose, name)
        return self.keys.open(rows[0]) if rows else None

    def require_readable(self) -> None:
        """A server with the wrong key would fail runs, and put secrets that the others cannot read."""
        with self._db.patience():
            counts = self._db.query(f"SELECT {_KEY_ID} AS id, count(*) AS many FROM secrets GROUP BY 1")
        if lost := sum(row["many"] for row in counts if row["id"] not in self.keys.ids):
            raise SetupError(
                f"{VARIABLE} lacks the key of {lost:,} stored secrets: add it, after a comma if there is "
                "another. If it is lost for good, `runtree secret rotate --drop-unreadable` deletes them"
            )

    def drop_unreadable(self) -> int:
        self.keys.require()  # Or a forgotten variable would delete them all.
        dropped = 0
        for row in self._rows():
            try:
                self.keys.open(row)
            except WrongState:
                sql = f"DELETE FROM secrets WHERE {_ONE} AND sealed = ? RETURNING name"
                dropped += len(self._db.query(sql, row["tenant"], row["owner"], row["name"], row["sealed"]))
        return dropped

    def rotate(self) -> int:
        """Brings all under the first key. One that is put or deleted meanwhile stays as that left it."""
        self.keys.require()
        self.require_readable()
        rotated = 0
        for row in self._rows():
            if not row["sealed"].startswith(self.keys.ids[0]):
                whose, name = Whose(row["tenant"], row["owner"]), row["name"]
                sealed = self.keys.seal(whose, name, self.keys.open(row))
                sql = f"UPDATE secrets SET sealed = ? WHERE {_ONE} AND sealed = ? RETURNING name"
                rotated += len(self._db.query(sql, sealed, *whose, name, row["sealed"]))
        return rotated

    def _rows(self) -> Iterator[Any]:
        sql = "SELECT * FROM secrets WHERE (tenant, owner, name) > (?, ?, ?) ORDER BY 1, 2, 3 LIMIT ?"
        after = ("", "", "")
        while rows := self._db.query(sql, *after, BATCH):
            yield from rows
            after = rows[-1]["tenant"], rows[-1]["owner"], rows[-1]["name"]


def met_needs(db: Readable, limit: int, whose: Whose | None = None) -> list[tuple[str, str]]:
    """The runs that still ask for a secret which is there, each with its name. It reads a read model."""
    narrowed = "AND q.tenant = ? AND ? IN ('', q.user_name)" if whose else ""
    sql = (
        f"SELECT run_id, secret FROM {QUESTIONS} AS q WHERE secret <> '' {narrowed} AND EXISTS (SELECT 1 "
        "FROM secrets WHERE tenant = q.tenant AND owner IN (q.user_name, '') AND name = q.secret) LIMIT ?"
    )
    return [(row["run_id"], row["secret"]) for row in db.query(sql, *whose or (), limit)]


def delete_all_of(tx: Transaction, whose: Whose) -> int:
    """Returns how many there were. With no user, these are the tenant's own."""
    return len(tx.query("DELETE FROM secrets WHERE tenant = ? AND owner = ? RETURNING name", *whose))
