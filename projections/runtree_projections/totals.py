"""What the runs of a filter come to: how many they are, and their shares of a sum of usage."""

from runtree.v1.run_service_pb2 import ListRunsResponse, RunFilter
from runtree_projections import filters, queries
from runtree_projections.runs import RUNS
from runtree_projections.sql import END, Database, Sql, joined, unindexed
from runtree_projections.usage import BY_RUN, DAILY, FIGURES
from runtree_projections.usage_queries import SUMS, sum_of

MAX_COUNTED = 10_000


def page(
    db: Database, tenant: str, user: str | None, which: RunFilter, size: int, before: int, with_total: bool
) -> ListRunsResponse:
    found = queries.page(db, tenant, user, which, size, before)
    if which.HasField("usage") and found.runs:
        for row in _shares(tenant, which, [run.run_id for run in found.runs]).rows(db):
            found.shares[row["listed"]].CopyFrom(sum_of([row]))
    if with_total:
        is_whole = before == END and not found.next_page_token
        count = len(found.runs) if is_whole else queries.count(db, tenant, user, which, MAX_COUNTED + 1)
        found.total.runs, found.total.more = min(count, MAX_COUNTED), count > MAX_COUNTED
        if which.HasField("usage"):
            found.total.spent.CopyFrom(sum_of(_spent(db, tenant, user, which).rows(db)))
            found.total.removed.CopyFrom(sum_of(_removed(tenant, user, which).rows(db)))
    return found


def _shares(tenant: str, which: RunFilter, run_ids: list[str]) -> Sql:
    given = Sql("(SELECT value AS listed FROM unnest(?::text[]) AS value) AS given", run_ids)
    tests = [filters.spent_by(which.usage, Sql("listed")), unindexed([filters.usage(tenant, which.usage)])]
    source = given + f" CROSS JOIN {BY_RUN} WHERE " + joined(" AND ", tests)
    return f"SELECT listed, {SUMS} FROM " + source + " GROUP BY listed"


def _spent(db: Database, tenant: str, user: str | None, which: RunFilter) -> Sql:
    tests = unindexed([condition.test for condition in filters.every(db, tenant, user, which)])
    is_listed = f"(SELECT 1 FROM {RUNS} WHERE run_id = {filters.owner(which.usage)} AND " + tests + ") = 1"
    return f"SELECT {SUMS} FROM {BY_RUN} WHERE " + filters.usage(tenant, which.usage) + " AND " + is_listed


def _removed(tenant: str, user: str | None, which: RunFilter) -> Sql:
    """The days' sums outlast their runs. One statement reads both, so that no new usage comes between."""
    where = filters.usage(tenant, which.usage)
    for name in {user, which.user or None} - {None}:
        where += Sql(" AND user_name = ?", name)
    parts = [
        f"SELECT {', '.join(f'{sign}{name} AS {name}' for name in FIGURES)} FROM {table} WHERE " + where
        for sign, table in (("", DAILY), ("-", BY_RUN))
    ]
    return f"SELECT {SUMS} FROM (" + joined(" UNION ALL ", parts) + ") AS lines"
