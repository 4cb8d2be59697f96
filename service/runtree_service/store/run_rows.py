"""A row for each run of a large tree that rests or has ended, so that reading one run need not fold them all.

A row counts only while its tree has no later event. Like snapshots, the rows can be dropped. Prompts and
final answers stay in the log, and a row says where.
"""

from typing import NamedTuple

from runtree.runs import tree_of
from runtree.v1.event_pb2 import RunEnd, RunEvent
from runtree.v1.run_pb2 import Run as Summary
from runtree.v1.run_pb2 import RunResult, RunSpec
from runtree.v1.run_service_pb2 import GetRunResponse
from runtree_service.domain import views
from runtree_service.domain.lifecycle.continuing import with_input
from runtree_service.domain.tree import large
from runtree_service.domain.tree.run import Run
from runtree_service.domain.tree.tree import Tree, not_found
from runtree_service.store import borrowed
from runtree_service.store.database import Database, Transaction
from runtree_service.store.mapper import parse

RUNS_PER_COMMIT = 100


class RunRow(NamedTuple):
    """The sequences are those of the run's spawn, of its end or 0, and of the last end in its subtree."""

    run_id: str
    tenant: str
    tree_version: int
    first_sequence: int
    last_sequence: int
    last_below: int
    unended: int  # Of the run and its descendants.
    summary: Summary


_COLUMNS = (*RunRow._fields, "result")
_IF_NEWER = (
    f"ON CONFLICT (run_id) DO UPDATE SET {', '.join(f'{name} = excluded.{name}' for name in _COLUMNS[1:])} "
    "WHERE run_rows.tree_version < excluded.tree_version"
)


def write(db: Database, tree: Tree) -> bool:
    """False if there was nothing to write."""
    if db.query("SELECT 1 FROM run_rows WHERE run_id = ? AND tree_version >= ?", tree.id, tree.version):
        return False
    if tree.forgotten:
        sql = "DELETE FROM run_rows WHERE run_id > ? AND run_id < ? AND tree_version <= ?"
        db.query(sql, tree.id + ".", tree.id + "/", tree.forgotten)
    runs = list(reversed(tree.runs.values()))  # So a run's row says that its descendants' are there.
    for start in range(0, len(runs), RUNS_PER_COMMIT):
        rows = [_row(tree, run) for run in runs[start : start + RUNS_PER_COMMIT]]
        with db.time_for(tree.bytes), db.transaction("run_rows") as tx:
            if not lock_tree(tx, tree.id):
                break
            tx.insert("run_rows", ", ".join(_COLUMNS), rows, _IF_NEWER)
    return True


def lock_tree(tx: Transaction, tree_id: str) -> bool:
    """False if it is gone. Otherwise a prune waits for this transaction, and so finds what it writes."""
    sql = "SELECT 1 FROM events WHERE originator_id = ? AND originator_version = 1 FOR KEY SHARE"
    return bool(tx.query(sql, tree_id))


def delete(tx: Transaction, tree_id: str) -> None:
    tx.query("DELETE FROM run_rows WHERE run_id >= ? AND run_id < ?", tree_id, tree_id + "/")


def find(db: Database, run_id: str) -> RunRow | None:
    """None if the run's tree has no rows that are current."""
    tree_id = tree_of(run_id)
    head = "SELECT max(originator_version) FROM events WHERE originator_id = ?"
    sql = (
        f"SELECT {', '.join(RunRow._fields)} FROM run_rows WHERE run_id IN (?, ?) AND tree_version = ({head})"
    )
    by_id = {row["run_id"]: dict(row) for row in db.query(sql, tree_id, run_id, tree_id)}
    if tree_id not in by_id:
        return None
    if run_id not in by_id:
        if by_id[tree_id]["first_sequence"] > 1:  # It may be of an earlier segment.
            return None
        raise not_found(run_id)
    by_id[run_id]["summary"] = Summary.FromString(by_id[run_id]["summary"])
    return RunRow(**by_id[run_id])


def result(db: Database, row: RunRow) -> RunResult | None:
    """None if the row has been replaced or pruned since it was found."""
    sql = "SELECT result FROM run_rows WHERE run_id = ? AND tree_version = ?"
    if not (found := db.query(sql, row.run_id, row.tree_version)):
        return None
    whole = parse(RunResult, found[0]["result"])
    if row.last_sequence:
        event = _event(db, row, row.last_sequence)
        end: RunEnd = getattr(event, str(event.WhichOneof("kind")))
        large.copy_text(end, whole, "final_text")
        if end.HasField("structured_payload"):
            whole.structured_payload.CopyFrom(end.structured_payload)
    return whole


def in_full(db: Database, row: RunRow, with_descendants: bool) -> GetRunResponse | None:
    """Likewise."""
    sql = "SELECT tree_version, summary FROM run_rows WHERE run_id > ? AND run_id < ?"
    # A slash sorts right after a dot.
    below = db.query(sql, row.run_id + ".", row.run_id + "/") if with_descendants else []
    if any(each["tree_version"] != row.tree_version for each in below) or not (outcome := result(db, row)):
        return None
    descendants = [Summary.FromString(each["summary"]) for each in below]
    return GetRunResponse(
        run=row.summary,
        descendants=sorted(descendants, key=lambda run: [int(n) for n in run.run_id.split(".")[1:]]),
        spec=_spec(db, row),
        result=outcome,
        sequence=row.tree_version,
    )


def _row(tree: Tree, run: Run) -> tuple[object, ...]:
    outcome = views.result(run, tree.now)
    if run.ended:
        outcome.ClearField("final_text")
        outcome.ClearField("structured_payload")
    sequences = run.first_sequence, run.last_sequence, views.last_below(run)
    shown = views.summary(run).SerializeToString(), outcome.SerializeToString()
    return run.id, run.terms.tenant, tree.version, *sequences, views.unended(tree, run), *shown


def _spec(db: Database, row: RunRow) -> RunSpec:
    first = _event(db, row, row.first_sequence)
    if first.HasField("continued"):
        return with_input(_event(db, row, 1).spawned.spec, first.continued.input)
    return first.spawned.spec


def _event(db: Database, row: RunRow, sequence: int) -> RunEvent:
    sql = "SELECT state FROM events WHERE originator_id = ? AND originator_version = ?"
    if not (found := db.query(sql, tree_of(row.run_id), sequence)):
        raise not_found(row.run_id)  # It has just been pruned.
    return borrowed.restore(db, [parse(RunEvent, found[0]["state"])])[0]
