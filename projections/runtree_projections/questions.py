"""The table of open questions."""

from itertools import accumulate
from typing import NamedTuple

from runtree.agents.talk import mismatch_question
from runtree.v1.run_service_pb2 import ListQuestionsResponse
from runtree.v1.talk_pb2 import Question
from runtree.values.structs import lift
from runtree_projections.batch import Batch
from runtree_projections.runs import RUNS
from runtree_projections.sql import Database, Transaction, in_use
from runtree_projections.versions import versioned

TABLES = ("questions",)
[QUESTIONS] = map(versioned, TABLES)
SCHEMA = f"""
CREATE TABLE {QUESTIONS} (
    question_id text COLLATE "C" PRIMARY KEY,
    run_id text COLLATE "C" NOT NULL,
    tenant text COLLATE "C" NOT NULL,
    user_name text COLLATE "C" NOT NULL,
    needs_other_user bigint NOT NULL,
    for_admin bigint NOT NULL,
    secret text COLLATE "C" NOT NULL,
    position bigint NOT NULL,
    question bytea NOT NULL
);
CREATE INDEX {QUESTIONS}_by_tenant ON {QUESTIONS} (tenant, position);
CREATE INDEX {QUESTIONS}_by_user ON {QUESTIONS} (tenant, user_name, position);
CREATE INDEX {QUESTIONS}_by_secret ON {QUESTIONS} (tenant, secret, user_name) WHERE secret <> '';
CREATE INDEX {QUESTIONS}_by_run ON {QUESTIONS} (run_id)
"""
_COLUMNS = "question_id, run_id, tenant, user_name, needs_other_user, for_admin, secret, position, question"
UNPARKS = ("unparked", "returned", "stopping", "failed", "cancelled", "timed_out")
PAGE_BYTES = 512 * 1024  # The API adds views, which can be five times as large.


class Which(NamedTuple):
    """Selects questions. An empty field selects all."""

    tenant: str
    below: str = ""  # A run, with its descendants.
    of_user: str = ""
    approvable_by: str = ""  # Leaves out those that need someone other than this user.
    # The two before narrow only the others: an admin sees all mismatches.
    mismatches: bool = False
    others: bool = True


def write(tx: Transaction, batch: Batch) -> None:
    """After the table of runs, which says whose they are."""
    closed = {e.question_closed.answer.question_id for _, e in batch.of_kind["question_closed"]}
    asked = [(at, e.question_asked) for at, e in batch.of_kind["question_asked"]]
    if still_open := [(at, question) for at, question in asked if question.question_id not in closed]:
        sql = f"SELECT run_id, tenant, user_name FROM {RUNS} WHERE run_id = ANY(?)"
        found = tx.query(sql, list({question.run_id for _, question in still_open}))
        owners = {row["run_id"]: (row["run_id"], row["tenant"], row["user_name"]) for row in found}
        rows = [
            (
                q.question_id,
                *owners[q.run_id],
                int(q.needs_other_user),
                0,
                q.secret,
                at,
                q.SerializeToString(),
            )
            for at, q in still_open
            if q.run_id in owners
        ]
        tx.insert(QUESTIONS, _COLUMNS, rows)
    if closed:
        tx.query(f"DELETE FROM {QUESTIONS} WHERE question_id = ANY(?)", list(closed))
    _write_mismatches(tx, batch)
    for tree_id in in_use(tx, QUESTIONS, "run_id", (tombstone.tree_id for tombstone in batch.tombstones)):
        tx.query(f"DELETE FROM {QUESTIONS} WHERE run_id >= ? AND run_id < ?", tree_id, tree_id + "/")


def _write_mismatches(tx: Transaction, batch: Batch) -> None:
    """A run has at most one: that of its latest `parked`, until one of UNPARKS."""
    kinds = ("parked", *UNPARKS)
    latest = {e.run_id: (at, e) for at, e in sorted(each for kind in kinds for each in batch.of_kind[kind])}
    if latest:
        tx.query(f"DELETE FROM {QUESTIONS} WHERE for_admin = 1 AND run_id = ANY(?)", list(latest))
    if parked := [run_id for run_id, (_, event) in latest.items() if event.parked.question_id]:
        rows = []
        for run in tx.query(f"SELECT run_id, tenant, user_name FROM {RUNS} WHERE run_id = ANY(?)", parked):
            at, event = latest[run["run_id"]]
            question = mismatch_question(event, run["user_name"])
            owner = run["run_id"], run["tenant"], run["user_name"]
            rows.append((question.question_id, *owner, 0, 1, "", at, question.SerializeToString()))
        tx.insert(QUESTIONS, _COLUMNS, rows)


def page(db: Database, which: Which, size: int, after: int) -> ListQuestionsResponse:
    """Oldest first."""
    where, params = "tenant = ? AND position > ?", [which.tenant, after]
    if which.below:  # A descendant's id goes on with a dot, and a slash sorts right after that.
        where, params = f"{where} AND run_id >= ? AND run_id < ?", [*params, which.below, which.below + "/"]
    others = ["for_admin = 0" if which.others else "1 = 0"]
    if which.of_user:
        others, params = [*others, "user_name = ?"], [*params, which.of_user]
    if which.approvable_by:
        others, params = [*others, "(needs_other_user = 0 OR user_name <> ?)"], [*params, which.approvable_by]
    where += f" AND ({' AND '.join(others)}{' OR for_admin = 1' * which.mismatches})"
    sql = (
        f"SELECT position, length(question) AS size FROM {QUESTIONS} WHERE {where} ORDER BY position LIMIT ?"
    )
    rows = db.query(sql, *params, size + 1)
    totals = accumulate(row["size"] for row in rows[:size])
    count = max(sum(total <= PAGE_BYTES for total in totals), 1)
    last = rows[count - 1]["position"] if rows else after
    sql = f"SELECT question FROM {QUESTIONS} WHERE {where} AND position <= ? ORDER BY position"
    return ListQuestionsResponse(
        questions=[lift(Question.FromString(row["question"])) for row in db.query(sql, *params, last)],
        next_page_token=str(last) if len(rows) > count else "",
    )


def is_open(db: Database, question_id: str) -> bool:
    return bool(db.query(f"SELECT 1 FROM {QUESTIONS} WHERE question_id = ?", question_id))


def before_open_ones(db: Database, head: int) -> int:
    """The last position, up to `head`, that is before all open questions."""
    oldest = db.query(f"SELECT min(position) AS oldest FROM {QUESTIONS}")[0]["oldest"]
    return head if oldest is None else min(head, int(oldest) - 1)
