"""Removes trees from the log. A prune picks them by age, and `deleting/` on request."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import astuple, dataclass, field
from functools import lru_cache, partial
from threading import Event

from runtree.v1.event_pb2 import Spawned
from runtree.v1.run_pb2 import Run
from runtree.v1.store_pb2 import SegmentsPruned, TreePruned, UsageLine
from runtree_projections import schedules
from runtree_projections.runs import RUNS
from runtree_projections.sql import in_use
from runtree_service.domain.forks.forking import copies_stream, fork_stream, retry_stream
from runtree_service.domain.jobs import order_stream
from runtree_service.domain.questions.blanking import blankings_stream
from runtree_service.domain.streams.conversation import conversation_stream
from runtree_service.domain.streams.key import has_expired, key_stream
from runtree_service.domain.streams.schedule import schedule_stream
from runtree_service.domain.talk.mailbox import keys_prefix
from runtree_service.domain.tree.tree import micros
from runtree_service.store import prune_segments, run_rows, segments
from runtree_service.store.blobs import holds
from runtree_service.store.database import Database, Transaction
from runtree_service.store.log import Log
from runtree_service.store.mapper import Entry

# Writers wait while a batch is deleted, so batches are small.
TREES_PER_BATCH, SLOTS_PER_BATCH = 20, 500

Due = tuple[Spawned, list[Entry]]  # A tree's root, and the key's events that go with it.


@dataclass(frozen=True)
class Tenants:
    """These, or else all but these."""

    names: tuple[str, ...] = ()
    all_but: bool = True

    def __contains__(self, tenant: str) -> bool:
        return (tenant in self.names) != self.all_but

    def test(self) -> str:
        """SQL, whose parameter is the list of names."""
        return f"{'NOT ' * self.all_but}(tenant = ANY(?))"


@dataclass(frozen=True)
class Pruner:
    """Deletes what has ended and expired, in small transactions beside running servers."""

    log: Log
    now: int
    dry_run: bool
    tenants: Tenants = field(default_factory=Tenants)
    stop: Event = field(default_factory=Event)  # Once it is set, no more is begun.

    def trees(self, keyed_before: int, others_before: int) -> int:
        """Removes finished trees by when their last event was, and returns how many."""
        gone: set[str] = set()  # The forks that a dry run would have removed.
        count = 0
        kept_for = lru_cache(1024)(partial(self._end_conversation, keyed_before, others_before))
        self.log.project()
        for batch in self._finished(keyed_before):
            due = {i: found for i in batch if (found := self._if_due(i, keyed_before, others_before))}
            doomed = {
                tree_id: (root, claims)
                for tree_id, (root, claims) in due.items()
                if not (root.spec.conversation and tree_id in kept_for(conversation_stream(root)))
            }
            doomed = _without_originals(self.log.db, doomed, gone)
            if self.dry_run:
                gone.update(tree_id for tree_id, (root, _) in doomed.items() if root.HasField("fork"))
            count += self._remove(doomed) if doomed and not self.dry_run else len(doomed)
        self.log.project()
        return count

    def segments(self, before: int) -> int:
        """Removes those of live runs that ended before a time, and returns how many."""
        log, count = self.log, 0
        sql = (
            f"SELECT id FROM trees WHERE id IN (SELECT originator_id FROM events WHERE {segments.CONTINUED})"
        )
        log.project()
        with log.db.patience():
            for row in log.db.query(sql):
                for first in () if self.stop.is_set() else log.read(row["id"], limit=1):
                    if first.message.spawned.tenant in self.tenants:
                        count += prune_segments.prune(log, row["id"], before, self.dry_run)
        log.project()
        return count

    def slots(self, before: int) -> int:
        count = 0
        self.log.project()
        for tenant, name, _ in schedules.changed(self.log.db, 0):
            if tenant not in self.tenants or self.stop.is_set():
                continue
            stream, after = schedule_stream(tenant, name), 0
            last = self.log.schedule(stream).version  # It says where the schedule stands, so it stays.
            while entries := self.log.read(stream, gt=after, lte=last - 1, limit=SLOTS_PER_BATCH):
                after = entries[-1].originator_version
                old = [at for _, at, e in entries if e.HasField("slot") and micros(e.slot.time) < before]
                if old and not self.dry_run:
                    sql = "DELETE FROM events WHERE originator_id = ? AND originator_version = ANY(?)"
                    self.log.db.query(sql, stream, old)
                count += len(old)
        return count

    def _finished(self, before: int) -> Iterator[list[str]]:
        """Latest first, so that forks come before their originals."""
        sql = (
            f"SELECT run_id, summary FROM {RUNS} WHERE run_id < ? AND parent_run_id = '' AND spawned_at < ? "
            f"AND {self.tenants.test()} AND NOT EXISTS (SELECT 1 FROM trees WHERE id = run_id) "
            "ORDER BY run_id DESC LIMIT ?"
        )
        below = "~"
        while not self.stop.is_set():
            with self.log.db.patience():  # It may pass any number of runs that are not due.
                rows = self.log.db.query(sql, below, before, list(self.tenants.names), TREES_PER_BATCH)
            if not rows:
                return
            below = rows[-1]["run_id"]
            yield [row["run_id"] for row in rows if Run.FromString(row["summary"]).HasField("end_time")]

    def _if_due(self, tree_id: str, keyed_before: int, others_before: int) -> Due | None:
        """For a finished tree. None if it has to stay."""
        ends = self.log.read(tree_id, limit=1) + self.log.read(tree_id, desc=True, limit=1)
        if len(ends) < 2:  # Another prune has it.
            return None
        root, ended_at = ends[0].message.spawned, micros(ends[1].message.time)
        if not root.idempotency_key:
            return (root, []) if ended_at < others_before else None
        claims = claims_of(self.log, tree_id, root)
        expired = all(has_expired(claim.message, self.now, ended_at) for claim in claims)
        return (root, claims) if expired and ended_at < keyed_before else None

    def _end_conversation(self, keyed_before: int, others_before: int, stream: str) -> set[str]:
        """A conversation goes whole, once all its turns are due. Returns the turns that have to stay."""
        entries = self.log.read(stream)
        turns = [entry.message.run_id for entry in entries]
        if self.log.db.query("SELECT 1 FROM trees WHERE id = ANY(?)", turns):
            return set(turns)
        if not all(self._if_due(turn, keyed_before, others_before) for turn in reversed(turns)):
            return set(turns)
        for fork in filter(None, (entry.message.fork_run_id for entry in entries)):  # It reads earlier turns.
            is_live = self.log.db.query("SELECT 1 FROM trees WHERE id = ?", fork)
            if is_live or (
                self.log.read(fork, limit=1) and not self._if_due(fork, keyed_before, others_before)
            ):
                return set(turns)
        if entries and not self.dry_run:
            with self.log.db.patience(), self.log.db.transaction("log") as tx:
                newer = "SELECT 1 FROM events WHERE originator_id = ? AND originator_version > ?"
                if tx.query(newer, stream, entries[-1].originator_version):  # A turn has just been started.
                    return set(turns)
                tx.query("DELETE FROM events WHERE originator_id = ?", stream)
        return set()

    def _remove(self, doomed: dict[str, Due]) -> int:
        spent = spent_by(self.log, doomed)
        tombstones = {tree_id: TreePruned(tree_id=tree_id, usage=spent[tree_id]) for tree_id in doomed}
        with self.log.db.patience(), self.log.db.transaction("log") as tx:
            doomed = _without_originals(tx, doomed, set())  # One may just have been forked.
            remove(self.log, tx, doomed, tombstones)
        return len(doomed)


def spent_by(log: Log, tree_ids: Collection[str]) -> dict[str, list[UsageLine]]:
    db, spent = log.db, {}
    with db.patience():
        heads = log.heads([segments.pruned_stream(tree_id) for tree_id in tree_ids])
        for tree_id in tree_ids:
            is_cut = heads[segments.pruned_stream(tree_id)]
            earlier = segments.pruned(db, tree_id) if is_cut else SegmentsPruned()
            spent[tree_id] = [*earlier.usage, *prune_segments.spent(db, tree_id, earlier.before_sequence)]
    return spent


def claims_of(log: Log, tree_id: str, root: Spawned) -> list[Entry]:
    """The events of its key that go with a tree."""
    if not root.idempotency_key:
        return []
    stream = key_stream(root.tenant, root.user, root.idempotency_key)
    return [entry for entry in log.read(stream) if entry.message.run_id == tree_id]


def forks_of(db: Database | Transaction, tree_ids: Iterable[str]) -> dict[str, list[str]]:
    """Of those that have any."""
    trees = {fork_stream(tree_id, ""): tree_id for tree_id in tree_ids}
    sql = "SELECT originator_id FROM events WHERE originator_id > ? AND originator_id < ?"
    return {
        trees[prefix]: [
            row["originator_id"].removeprefix(prefix) for row in db.query(sql, prefix, prefix + "~")
        ]
        for prefix in in_use(db, "events", "originator_id", trees)
    }


def tombstone_stream(tree_id: str) -> str:
    return f"pruned/{tree_id}"


def remove(log: Log, tx: Transaction, doomed: dict[str, Due], tombstones: Mapping[str, TreePruned]) -> None:
    """Takes finished trees, with all that is stored for them. The transaction has the lock "log"."""
    streams = [*doomed, *map(copies_stream, doomed), *map(retry_stream, doomed), *map(order_stream, doomed)]
    streams += [fork_stream(root.fork.run_id, tree_id) for tree_id, (root, _) in doomed.items()]
    streams += [*map(segments.pruned_stream, doomed), *map(blankings_stream, doomed)]
    for table in ("events", "snapshots"):
        tx.query(f"DELETE FROM {table} WHERE originator_id = ANY(?)", streams)
    for table in ("inbox", "batch_calls"):
        tx.query(f"DELETE FROM {table} WHERE tree_id = ANY(?)", list(doomed))
    holds.release(tx, list(doomed))
    for tree_id in in_use(tx, "run_rows", "run_id", doomed):
        run_rows.delete(tx, tree_id)
    for keys in in_use(tx, "events", "originator_id", map(keys_prefix, doomed)):
        tx.query("DELETE FROM events WHERE originator_id > ? AND originator_id < ?", keys, keys + "~")
    for stream, version, claim in (entry for _, claims in doomed.values() for entry in claims):
        sql = "DELETE FROM events WHERE originator_id = ? AND originator_version = ? AND state = ?"
        tx.query(sql, stream, version, claim.SerializeToString())
    leave(log, tx, [Entry(tombstone_stream(tree_id), 1, tombstones[tree_id]) for tree_id in doomed])


def leave(log: Log, tx: Transaction, tombstones: Iterable[Entry]) -> None:
    """No append is open under the lock "log", so their positions are in order."""
    rows = [astuple(log.mapper.to_stored_event(tombstone)) for tombstone in tombstones]
    tx.insert("events", "originator_id, originator_version, topic, state", rows, "ON CONFLICT DO NOTHING")


def _without_originals(db: Database | Transaction, due: dict[str, Due], gone: set[str]) -> dict[str, Due]:
    """A tree stays for as long as a fork of it does. `due` is latest first."""
    doomed, forks = dict[str, Due](), forks_of(db, due)
    for tree_id, each in due.items():
        if all(fork in doomed or fork in gone for fork in forks.get(tree_id, ())):
            doomed[tree_id] = each
    return doomed
