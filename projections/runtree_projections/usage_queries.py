"""Reads the sums of usage. The work grows with the period's groups, and not with its runs."""

from collections.abc import Sequence
from typing import Any

from runtree.errors import refusal
from runtree.v1 import usage_pb2 as pb
from runtree.v1.run_pb2 import Usage
from runtree_projections.sql import Database
from runtree_projections.usage import AMOUNTS, DAILY, FIGURES, FLAGS

# Each group's field in a row, and its column.
GROUPS = {
    pb.USAGE_GROUP_DAY: ("day", "day"),
    pb.USAGE_GROUP_AGENT: ("agent", "agent"),
    pb.USAGE_GROUP_MODEL: ("model", "model"),
    pb.USAGE_GROUP_USER: ("user", "user_name"),
    pb.USAGE_GROUP_LABEL: ("label_value", "label_value"),
}
SUMS = ", ".join(f"coalesce(sum({name}), 0) AS {name}" for name in FIGURES)
INT64_MAX = 2**63 - 1


def cost_by_tenant(db: Database, tenants: list[str], first_day: str, last_day: str) -> dict[str, int]:
    sql = (
        f"SELECT tenant, sum(cost_micros) AS cost FROM {DAILY} "
        "WHERE tenant = ANY(?) AND label = '' AND day BETWEEN ? AND ? GROUP BY tenant"
    )
    return {row["tenant"]: int(row["cost"]) for row in db.query(sql, tenants, first_day, last_day)}


def report(
    db: Database, tenant: str, user: str | None, request: pb.GetUsageRequest, max_rows: int
) -> pb.GetUsageResponse:
    """For a request that has been checked, and has both its days. A user of None reads the whole tenant."""
    groups = [GROUPS[group] for group in request.group_by]
    source, params = _source(tenant, user, request)
    keys = ", ".join(column for _, column in groups) or "tenant"
    spent = " OR ".join(f"sum({name}) > 0" for name in FIGURES)
    sql = f"SELECT {keys}, {SUMS} FROM ({source}) AS lines GROUP BY {keys} HAVING {spent}"
    rows = db.query(f"{sql} ORDER BY {keys} LIMIT ?", *params, max_rows + 1)
    if len(rows) > max_rows:
        message = f"there are over {max_rows:,} rows (max_usage_rows): ask for fewer days or groups"
        raise refusal("TOO_LARGE", message, "group_by")
    response = pb.GetUsageResponse(first_day=request.first_day, last_day=request.last_day, total=sum_of(rows))
    for row in rows if groups else ():
        response.rows.add(usage=sum_of([row]), **{field: row[column] for field, column in groups})
    return response


def _source(tenant: str, user: str | None, request: pb.GetUsageRequest) -> tuple[str, list[str]]:
    where, params = "tenant = ? AND day BETWEEN ? AND ?", [tenant, request.first_day, request.last_day]
    if user is not None:
        where, params = f"{where} AND user_name = ?", [*params, user]

    def select(value: str, sign: str = "") -> str:
        figures = ", ".join(f"{sign}{name} AS {name}" for name in FIGURES)
        keys = f"tenant, day, user_name, agent, model, {value} AS label_value"
        return f"SELECT {keys}, {figures} FROM {DAILY} WHERE {where} AND label = ?"

    if not request.label:
        return select("label_value"), [*params, ""]
    # Runs without the label spent the whole, less what those with it did.
    parts = select("label_value"), select("label_value"), select("''", "-")
    return " UNION ALL ".join(parts), [*params, "", *params, request.label, *params, request.label]


def sum_of(rows: Sequence[Any]) -> Usage:
    figures: dict[str, Any] = {name: min(int(sum(row[name] for row in rows)), INT64_MAX) for name in AMOUNTS}
    return Usage(**figures, **{name: any(row[name] for row in rows) for name in FLAGS})
