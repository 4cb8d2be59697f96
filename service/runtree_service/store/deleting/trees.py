"""Deletes trees with all that has their content: their forks, and the rest of their conversations."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from runtree.v1.event_pb2 import RunEvent, Spawned
from runtree.v1.store_pb2 import TreePruned, TurnClaimed
from runtree_projections import usage
from runtree_service.domain.forks.forking import copies_stream
from runtree_service.domain.streams.conversation import conversation_stream
from runtree_service.store import prune
from runtree_service.store.database import Database, Transaction
from runtree_service.store.log import Log
from runtree_service.store.mapper import parse
from runtree_service.store.run_queues import PLACED

Copiers = Mapping[str, Collection[str]]  # Format 2's forks, by each tree that they descend from.


@dataclass
class Related:
    """Trees that can only go together."""

    roots: dict[str, Spawned] = field(default_factory=dict)  # With only what `prune.remove` needs.
    conversations: set[str] = field(default_factory=set)  # Their streams.
    relatives: set[str] = field(default_factory=set)  # Those that another tree may lead to.
    named: set[str] = field(default_factory=set)  # Also the trees that are gone already.


def copiers(log: Log) -> Copiers:
    """They left no reference at their originals, and a prune may have taken the trees in between."""
    found, prefix = defaultdict(list), copies_stream("")
    sql = "SELECT DISTINCT originator_id FROM events WHERE originator_id > ? AND originator_id < ?"
    for row in log.db.query(sql, prefix, prefix + "~"):
        for fork_id, _, first in log.read(row["originator_id"].removeprefix(prefix), limit=1):
            for original in (first.spawned.fork.run_id, *first.spawned.fork.earlier_run_ids):
                found[original].append(fork_id)
    return dict(found)


def related(log: Log, tree_ids: Iterable[str], copied: Copiers) -> Related:
    found, unread = Related(), set(tree_ids)
    while unread:
        found.named |= unread
        reading, unread = list(unread), set()
        forks = prune.forks_of(log.db, reading)
        for tree_id, root in _roots(log.db, reading):
            found.roots[tree_id] = Spawned(
                tenant=root.tenant, user=root.user, idempotency_key=root.idempotency_key, fork=root.fork
            )
            if root.spec.conversation or root.HasField("fork"):
                found.relatives.add(tree_id)
            more = {*forks.get(tree_id, ()), *copied.get(tree_id, ())}
            if root.spec.conversation and (stream := conversation_stream(root)) not in found.conversations:
                turns = _in_conversation(log.db, stream)
                if tree_id in turns:  # After a prune, the name may stand for a new conversation.
                    found.conversations.add(stream)
                    more |= turns
            unread |= more - found.named
    return found


def live(db: Database | Transaction, tree_ids: Iterable[str]) -> list[str]:
    """Latest first."""
    sql = "SELECT id FROM trees WHERE id = ANY(?) ORDER BY id DESC"
    return [row["id"] for row in db.query(sql, list(tree_ids))]


def in_stopping_order(db: Database, tree_ids: Iterable[str], size: int) -> list[list[str]]:
    """The live ones, latest first, in groups that can be stopped at once.

    An end lets the next turn of its conversation begin, or the next run under its agent's limit. So a group
    has one turn of a conversation at most, and either all of its trees have a place or none has.
    """
    ordered = live(db, tree_ids)
    sql = f"SELECT DISTINCT tree_id FROM run_queues WHERE tree_id = ANY(?) AND {PLACED}"
    placed = {row["tree_id"] for row in db.query(sql, ordered)}
    names = {each: root.spec.conversation or root.fork.conversation for each, root in _roots(db, ordered)}
    groups: list[list[str]] = []
    for tree_id in ordered:
        last, name = groups[-1] if groups else [], names.get(tree_id)
        is_alike = 0 < len(last) < size and (tree_id in placed) == (last[0] in placed)
        if is_alike and not (name and name in map(names.get, last)):
            last.append(tree_id)
        else:
            groups.append([tree_id])
    return groups


def remove(log: Log, doomed: Related) -> bool:
    """All of them, which must have ended, or none if a fork or a turn has joined them meanwhile."""
    db = log.db
    due = {tree_id: (root, prune.claims_of(log, tree_id, root)) for tree_id, root in doomed.roots.items()}
    spent = prune.spent_by(log, due)
    tombstones = {each: TreePruned(tree_id=each, usage=usage.nameless(spent[each])) for each in due}
    with db.transaction("log") as tx:
        joined = {fork for forks in prune.forks_of(tx, due).values() for fork in forks}
        if (
            not joined.union(*(_in_conversation(tx, stream) for stream in doomed.conversations))
            <= doomed.named
        ):
            return False
        tx.query("DELETE FROM events WHERE originator_id = ANY(?)", list(doomed.conversations))
        prune.remove(log, tx, due, tombstones)
    return True


def _roots(db: Database, tree_ids: list[str]) -> Iterator[tuple[str, Spawned]]:
    """Of those that are there."""
    sql = "SELECT originator_id, state FROM events WHERE originator_id = ANY(?) AND originator_version = 1"
    for start in range(0, len(tree_ids), prune.TREES_PER_BATCH):
        for row in db.query(sql, tree_ids[start : start + prune.TREES_PER_BATCH]):
            yield row["originator_id"], parse(RunEvent, row["state"]).spawned


def _in_conversation(db: Database | Transaction, stream: str) -> set[str]:
    """Its turns, and the forks that read them."""
    rows = db.query("SELECT state FROM events WHERE originator_id = ?", stream)
    claims = [TurnClaimed.FromString(row["state"]) for row in rows]
    return {tree_id for claim in claims for tree_id in (claim.run_id, claim.fork_run_id) if tree_id}
