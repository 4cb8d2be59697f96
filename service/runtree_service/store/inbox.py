"""Commands on their way to the replica that owns their tree."""

import secrets
from enum import Enum, auto

from runtree.runs import tree_of
from runtree.v1.store_pb2 import Command, CommandReply
from runtree_service.store.database import Database
from runtree_service.store.mapper import parse


class TreeState(Enum):
    """A tree's, as its row has it."""

    ENDED = auto()
    AWAKE = auto()
    RESTING = auto()

    @classmethod
    def of(cls, wakes_at: int | None) -> "TreeState":
        return cls.ENDED if wakes_at is None else cls.RESTING if wakes_at else cls.AWAKE


class Inbox:
    """A command waits here for its tree's owner, and its reply for the sender."""

    def __init__(self, db: Database) -> None:
        self._db = db

    def tree_state(self, tree_id: str) -> TreeState:
        rows = self._db.query("SELECT wakes_at FROM trees WHERE id = ?", tree_id)
        return TreeState.of(rows[0]["wakes_at"] if rows else None)

    def send(self, command: Command, seconds: float) -> str:
        command_id = secrets.token_hex(12)
        sql = "INSERT INTO inbox VALUES (?, ?, ?, epoch(), epoch() + ?, NULL)"
        self._db.query(sql, command_id, tree_of(command.run_id), command.SerializeToString(), seconds)
        self._db.hint("inbox")
        return command_id

    def collect(self, command_id: str) -> tuple[CommandReply | None, TreeState]:
        """The reply, and the tree's state. One statement, so that the two agree."""
        sql = "SELECT reply, wakes_at FROM inbox LEFT JOIN trees ON trees.id = tree_id WHERE inbox.id = ?"
        for row in self._db.query(sql, command_id):
            reply = None if row["reply"] is None else parse(CommandReply, row["reply"])
            return reply, TreeState.of(row["wakes_at"])
        return None, TreeState.ENDED  # The command went with its tree.

    def unanswered(self, replica: str) -> list[tuple[str, Command]]:
        sql = (
            "SELECT inbox.id, command FROM inbox JOIN trees ON trees.id = tree_id "
            "WHERE owner = ? AND reply IS NULL AND expires_at > epoch() ORDER BY sent_at"
        )
        return [(row["id"], parse(Command, row["command"])) for row in self._db.query(sql, replica)]

    def has_any_from(self, before: float) -> bool:
        """Whether a command that was sent before this time is still stored."""
        self.tidy()
        return bool(self._db.query("SELECT 1 FROM inbox WHERE sent_at <= ? LIMIT 1", before))

    def tidy(self) -> None:
        if self._db.query("SELECT 1 FROM inbox WHERE expires_at < epoch() LIMIT 1"):
            self._db.query("DELETE FROM inbox WHERE expires_at < epoch()")
