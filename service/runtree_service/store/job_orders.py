"""A job's order is a tiny stream. It is committed with the job's first events, and goes when the job ends."""

from runtree_service.domain.jobs import ORDERS, order_stream
from runtree_service.store.database import Database


def delete(db: Database, job_id: str) -> None:
    db.query("DELETE FROM events WHERE originator_id = ?", order_stream(job_id))


def tidy(db: Database) -> None:
    """Deletes those of jobs that were stopped."""
    sql = (
        "SELECT originator_id FROM events WHERE originator_id > ? AND originator_id < ? "
        f"AND NOT EXISTS (SELECT 1 FROM trees WHERE id = substr(originator_id, {len(ORDERS) + 1}))"
    )
    for row in db.query(sql, ORDERS, ORDERS + "~"):
        delete(db, row["originator_id"].removeprefix(ORDERS))
