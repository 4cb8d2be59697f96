"""What the store needs from SQLite or PostgreSQL."""

import json
import threading
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

from eventsourcing.persistence import AggregateRecorder, ApplicationRecorder

from runtree_projections import sql
from runtree_service.store.faults import Refused as Refused

TIMEOUT_SECONDS = 10.0
# A call gets the timeout once more for each so many bytes that it moves.
BYTES_PER_TIMEOUT = 16 * 2**20
PATIENCE = 360  # Timeouts, for a migration, a prune or a rebuild.


@dataclass
class Changes:
    """What an append checks and writes beside its events, in the same transaction."""

    owned: list[str] = field(default_factory=list)  # Trees that the writer must own.
    needs: dict[str, str] = field(default_factory=dict)  # Live trees, with the agents they need as JSON.
    ended: list[str] = field(default_factory=list)
    replies: dict[str, str] = field(default_factory=dict)  # To inbox commands, in hex.
    tenants: dict[str, str] = field(default_factory=dict)  # Of new trees.

    def add(self, other: "Changes") -> None:
        self.owned += other.owned
        self.needs |= other.needs
        self.ended += other.ended
        self.replies |= other.replies
        self.tenants |= other.tenants

    def to_json(self) -> str:
        return json.dumps(vars(self))


class Transaction(sql.Transaction, Protocol):
    """Adds what migrations need."""

    def script(self, statements: str) -> None: ...


class Database(ABC):
    """Synchronous, so keep it off the event loop. In SQL, `epoch()` is the database's clock.

    Every statement has a deadline, and a fault that will pass is raised as an Outage.
    """

    dialect: ClassVar[str]
    position: ClassVar[str]  # The column of `events` that orders the log.
    state_contains: ClassVar[str]  # A condition on `events`, whose parameter is the bytes to look for.

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._thread = threading.local()

    def seconds(self) -> float:
        """How long each of this thread's statements may take."""
        return getattr(self._thread, "seconds", self.timeout)

    @contextmanager
    def deadline(self, seconds: float) -> Iterator[None]:
        """Gives each of this thread's statements so long, in place of the timeout."""
        before, self._thread.seconds = self.seconds(), seconds
        try:
            yield
        finally:
            self._thread.seconds = before

    def time_for(self, size: int) -> AbstractContextManager[None]:
        """A deadline for moving so many bytes."""
        return self.deadline(max(self.seconds(), self.timeout * (1 + size // BYTES_PER_TIMEOUT)))

    def patience(self) -> AbstractContextManager[None]:
        """A deadline for work that grows with the store."""
        return self.deadline(self.timeout * PATIENCE)

    @abstractmethod
    def query(self, sql: str, *params: object) -> list[Any]: ...

    @abstractmethod
    def transaction(self, lock: str) -> AbstractContextManager[Transaction]: ...

    @abstractmethod
    def horizon(self) -> int:
        """A position that covers all that was committed before the call, with no append open below it."""

    @abstractmethod
    def event_recorder(self) -> ApplicationRecorder:
        """Its insert_events also takes `replica` and `changes`, and may raise Refused or LeaseLapsed.

        With `rehearsal` it does all the same, and then rolls back.
        """

    @abstractmethod
    def snapshot_recorder(self) -> AggregateRecorder: ...

    @abstractmethod
    def join(self, replica: str) -> None:
        """Comes before a replica takes its lease."""

    @abstractmethod
    def evict(self, replicas: Sequence[str]) -> None:
        """Frees whatever locks these dead or frozen replicas still hold."""

    @abstractmethod
    def hint(self, topic: str) -> None:
        """Tells other replicas to look now. They also poll, so a lost hint only delays them."""

    @abstractmethod
    def hints(self) -> AsyncIterator[str]:
        """Their topics. The first is empty, and stands for any that were missed until then."""

    @abstractmethod
    def compact(self) -> None:
        """Writes the database's file anew, if that is the server's own, so that it has no deleted byte."""

    @abstractmethod
    def empty_journal(self) -> None:
        """Likewise leaves none in its write-ahead log."""

    @abstractmethod
    def close(self) -> None: ...
