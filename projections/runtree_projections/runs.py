"""Writes the table of runs."""

from runtree.days import micros
from runtree.runs import child_number, lineage
from runtree.v1.label_pb2 import Labelled
from runtree.v1.run_pb2 import Run
from runtree_projections import summaries
from runtree_projections.batch import Batch
from runtree_projections.sql import Transaction, in_use
from runtree_projections.versions import versioned

TABLES = ("runs", "run_labels")
RUNS, LABELS = map(versioned, TABLES)
# `filters.py` names each index by its columns. Those by tenant alone have a condition that only their own
# queries state, or PostgreSQL would take them for a filter that it expects most runs to meet.
SCHEMA = f"""
CREATE TABLE {RUNS} (
    run_id text COLLATE "C" PRIMARY KEY,
    parent_run_id text COLLATE "C" NOT NULL,
    tenant text COLLATE "C" NOT NULL,
    user_name text COLLATE "C" NOT NULL,
    agent text COLLATE "C" NOT NULL,
    model text COLLATE "C" NOT NULL,
    schedule text COLLATE "C" NOT NULL,
    conversation text COLLATE "C" NOT NULL,
    forked_from text COLLATE "C" NOT NULL,
    rehearsal bigint NOT NULL,
    spawned_at bigint NOT NULL,
    spawn_position bigint NOT NULL,
    status bigint NOT NULL,
    open_questions bigint NOT NULL,
    position bigint NOT NULL,
    error_reason text COLLATE "C" NOT NULL,
    retried bigint NOT NULL,
    parked bigint NOT NULL,
    relabelled bigint NOT NULL DEFAULT 0,
    summary bytea NOT NULL
);
CREATE INDEX {RUNS}_by_change ON {RUNS} (position);
CREATE INDEX {RUNS}_by_tenant ON {RUNS} (tenant, spawn_position) WHERE run_id <> '';
CREATE INDEX {RUNS}_by_user ON {RUNS} (tenant, user_name, spawn_position);
CREATE INDEX {RUNS}_by_status ON {RUNS} (tenant, status, spawn_position);
CREATE INDEX {RUNS}_by_agent ON {RUNS} (tenant, agent, spawn_position);
CREATE INDEX {RUNS}_by_parent ON {RUNS} (parent_run_id, tenant, spawn_position);
CREATE INDEX {RUNS}_by_schedule ON {RUNS} (tenant, schedule, spawn_position) WHERE schedule <> '';
CREATE INDEX {RUNS}_by_conversation ON {RUNS} (tenant, conversation, spawn_position) WHERE conversation <> '';
CREATE INDEX {RUNS}_by_original ON {RUNS} (tenant, forked_from, spawn_position) WHERE forked_from <> '';
CREATE INDEX {RUNS}_rehearsed ON {RUNS} (tenant, spawn_position) WHERE rehearsal > 0;
CREATE INDEX {RUNS}_in_conversations ON {RUNS} (tenant, spawn_position) WHERE length(conversation) > 0;
CREATE INDEX {RUNS}_with_questions ON {RUNS} (tenant, spawn_position) WHERE open_questions > 0;
CREATE INDEX {RUNS}_by_error ON {RUNS} (tenant, error_reason, spawn_position) WHERE error_reason <> '';
CREATE INDEX {RUNS}_retried ON {RUNS} (tenant, spawn_position) WHERE retried > 0;
CREATE INDEX {RUNS}_parked ON {RUNS} (tenant, spawn_position) WHERE parked > 0;
CREATE INDEX {RUNS}_relabelled ON {RUNS} (position) WHERE relabelled > 0;
CREATE TABLE {LABELS} (
    labelled text COLLATE "C" NOT NULL,
    name text COLLATE "C" NOT NULL,
    value text COLLATE "C" NOT NULL,
    label_tenant text COLLATE "C" NOT NULL,
    label_position bigint NOT NULL,
    PRIMARY KEY (labelled, name)
);
CREATE INDEX {LABELS}_by_value ON {LABELS} (label_tenant, name, value, label_position)
"""
_COLUMNS = (
    "run_id, parent_run_id, tenant, user_name, agent, schedule, conversation, spawned_at, spawn_position, "
    "error_reason, retried, parked, status, open_questions, position, summary, model, forked_from, rehearsal"
)
_UPDATE = (
    "ON CONFLICT (run_id) DO UPDATE SET status = excluded.status, open_questions = excluded.open_questions, "
    "error_reason = excluded.error_reason, retried = excluded.retried, parked = excluded.parked, "
    "position = excluded.position, summary = excluded.summary"
)
_NEW_VALUE = "ON CONFLICT (labelled, name) DO UPDATE SET value = excluded.value"


def write(tx: Transaction, batch: Batch) -> None:
    born = {e.run_id: (e.spawned.tenant, at, e.spawned.spec.model) for at, e in batch.of_kind["spawned"]}
    touched = {event.run_id for _, event in batch.run_events}
    touched.update(*(lineage(e.run_id) for kind in summaries.ROLLED_UP for _, e in batch.of_kind[kind]))
    touched.update(
        filter(None, (summaries.retried(e) for _, e in batch.of_kind["spawned"] if not e.parent_run_id))
    )
    runs: dict[str, Run] = {}
    origins = dict(born)
    if earlier := list(touched - born.keys()):
        sql = f"SELECT run_id, tenant, spawn_position, model, summary FROM {RUNS} WHERE run_id = ANY(?)"
        for row in tx.query(sql, earlier):
            runs[row["run_id"]] = Run.FromString(row["summary"])
            origins[row["run_id"]] = (row["tenant"], row["spawn_position"], row["model"])
    changed = {run_id: at for at, event in batch.run_events for run_id in summaries.fold(runs, event)}
    rows = []
    for run_id, at in changed.items():
        run, (tenant, spawn_position, model) = runs[run_id], origins[run_id]
        fixed = (run_id, run.parent_run_id, tenant, run.user, run.agent, run.schedule, run.conversation)
        spawned = (micros(run.spawn_time), spawn_position)
        outcome = (_indexable(run.error_reason), int(bool(run.retried_by)), int(bool(run.park_reason)))
        changing = (run.status, run.open_questions, at, run.SerializeToString())
        rows.append((*fixed, *spawned, *outcome, *changing, model, run.forked_from, int(run.rehearsal)))
    tx.insert(RUNS, _COLUMNS, rows, _UPDATE)
    labelled = {e.run_id for kind in ("spawned", "labelled", "continued") for _, e in batch.of_kind[kind]}
    labels = [
        (run_id, *label, *origins[run_id][:2])
        for run_id in labelled & runs.keys()
        if (own := runs[run_id].labels)
        for label in own.items()
    ]
    tx.insert(LABELS, "labelled, name, value, label_tenant, label_position", labels, _NEW_VALUE)
    # A watch has to hear of these even once they no longer match its labels.
    if replaced := [e.run_id for _, e in batch.of_kind["labelled"] if _replaces(e.labelled)]:
        tx.query(f"UPDATE {RUNS} SET relabelled = 1 WHERE run_id = ANY(?)", replaced)
    for _, pruned in batch.pruned_segments:
        sql = f"SELECT run_id FROM {RUNS} WHERE run_id > ? AND run_id < ?"
        below = (row["run_id"] for row in tx.query(sql, pruned.tree_id + ".", pruned.tree_id + "/"))
        gone = [run_id for run_id in below if child_number(run_id) <= pruned.children]
        for table, column in ((RUNS, "run_id"), (LABELS, "labelled")):
            tx.query(f"DELETE FROM {table} WHERE {column} = ANY(?)", gone)
    if roots := [tombstone.tree_id for tombstone in batch.tombstones]:
        for table, column in ((RUNS, "run_id"), (LABELS, "labelled")):
            tx.query(f"DELETE FROM {table} WHERE {column} = ANY(?)", roots)
            for tree_id in in_use(tx, table, column, roots):
                # A descendant's id goes on with a dot, and a slash sorts right after that.
                tx.query(f"DELETE FROM {table} WHERE {column} > ? AND {column} < ?", tree_id, tree_id + "/")


def _replaces(labelled: Labelled) -> bool:
    return any(name in labelled.previous for name in labelled.labels)


def _indexable(reason: str) -> str:
    """A caller may have given any text. No filter can name one like these."""
    return "" if len(reason) > 256 or "\0" in reason else reason
