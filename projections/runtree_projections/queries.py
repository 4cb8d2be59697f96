"""Reads the table of runs.

A query walks the index of its rarest condition, and tests the others on what it finds. That choice is
made here: SQLite has no statistics, and PostgreSQL's know nothing of rare values.
"""

from collections.abc import Sequence
from copy import copy
from datetime import date
from typing import Any

from runtree.days import DAY_MICROS
from runtree.v1.run_pb2 import RUN_STATUS_COMPLETED, Run
from runtree.v1.run_service_pb2 import ListRunsResponse, RunFilter, WatchRunsResponse
from runtree_projections import filters, read_models, search, spawn_times
from runtree_projections.filters import Condition, Path
from runtree_projections.runs import RUNS
from runtree_projections.sql import END, Database, Sql, joined, unindexed

CHANGES_PER_MESSAGE = 500
RECENT_RUNS = 50
# A path has few runs if it ends within so many. One that is out of order has to be read whole.
FEW_IN_ORDER, FEW_TO_SORT = 200, 2000
# A watch looks through so many positions at once.
WATCH_POSITIONS = 20_000


def page(
    db: Database, tenant: str, user: str | None, which: RunFilter, size: int, before: int
) -> ListRunsResponse:
    """Newest first. `before` is a spawn position, so runs that start meanwhile shift nothing."""
    # Read first, so that a watch from here may repeat a change but cannot miss one.
    position = read_models.position(db)
    conditions = filters.every(db, tenant, user, which)
    rows = _newest(db, tenant, conditions, _stretch(db, which, before), size + 1, "spawn_position, summary")
    return ListRunsResponse(
        runs=[Run.FromString(row["summary"]) for row in rows[:size]],
        next_page_token=str(rows[size - 1]["spawn_position"]) if len(rows) > size else "",
        position=position,
    )


def count(db: Database, tenant: str, user: str | None, which: RunFilter, most: int) -> int:
    conditions = filters.every(db, tenant, user, which)
    return len(_newest(db, tenant, conditions, _stretch(db, which, END), most, "spawn_position"))


def changes(
    db: Database, tenant: str, user: str | None, which: RunFilter, after: int, until: int = END
) -> WatchRunsResponse:
    """For a search, `until` is how far the index has all the words that this reader may see."""
    conditions = [*filters.lasting(tenant, user, which), *filters.searching(db, which)]
    rows, position = _changed(db, conditions, after, until)
    stretch = range(after + 1, position + 1)
    if which.text and after:  # A tool call or a message gives a run new words, and leaves its row as it is.
        have_more = f"run_id IN (SELECT words_of FROM {search.WORDS} WHERE " + _within("at", stretch) + ")"
        rows += _summaries(db, have_more, [Condition(Sql("position <= ?", after)), *conditions])
    response = WatchRunsResponse(position=position)
    for run in (Run.FromString(row["summary"]) for row in rows):
        if filters.passes(run, which):
            response.runs.append(run)
        else:
            response.removed_run_ids.append(run.run_id)
    if which.labels and after:
        (unlabelled := copy(which)).ClearField("labels")
        others = [*filters.lasting(tenant, user, unlabelled)]
        for row in _summaries(db, "relabelled > 0 AND " + _within("position", stretch), others):
            if not which.labels.items() <= (run := Run.FromString(row["summary"])).labels.items():
                response.removed_run_ids.append(run.run_id)
    return response


def all_changes(db: Database, tenants: list[str], after: int) -> tuple[list[tuple[str, Run, bool]], int]:
    """The next runs that changed, with their tenants and whether a label was replaced, and their position."""
    rows, position = _changed(db, [Condition(Sql("tenant = ANY(?)", tenants))], after)
    return [
        (row["tenant"], Run.FromString(row["summary"]), bool(row["relabelled"])) for row in rows
    ], position


def recently_completed(db: Database, tenant: str, agent: str) -> list[Run]:
    which = RunFilter(agent=agent, statuses=[RUN_STATUS_COMPLETED])
    # A reused run took no time and cost nothing.
    return [run for run in page(db, tenant, None, which, RECENT_RUNS, before=END).runs if not run.reused]


def _newest(
    db: Database, tenant: str, conditions: Sequence[Condition], stretch: range, count: int, columns: str
) -> list[Any]:
    def walk(paths: Sequence[Path], part: range) -> list[Any]:
        tests = unindexed([*(condition.test for condition in conditions), _within("spawn_position", part)])
        newest = [
            f"SELECT * FROM (SELECT {columns} "
            + (_runs_on(path, part) + " AND " + tests)
            + Sql(f" ORDER BY {path.order or 'spawn_position'} DESC LIMIT ?) AS newest", count)
            for path in paths
        ]
        return (joined(" UNION ALL ", newest) + Sql(" ORDER BY 1 DESC LIMIT ?", count)).rows(db)

    choices = [condition.paths for condition in conditions if condition.paths]
    unordered = [paths for paths in choices if not paths[0].order]
    if len(choices) == 1 and not unordered:
        return walk(choices[0], stretch)
    paths, few = _rarest(db, choices, stretch)
    paths = paths or [filters.whole_tenant(tenant)]
    if few or not unordered:
        return walk(paths, stretch)
    # Sorting many runs is slow. But unless they are among the newest, a walk to them is slower.
    reach = max(_reaches(db, paths, stretch, FEW_TO_SORT))
    rows = walk(paths, range(max(reach, stretch.start), stretch.stop))
    return rows if len(rows) == count or not reach else walk(unordered[0], stretch)


def _summaries(db: Database, where: Sql, conditions: Sequence[Condition]) -> list[Any]:
    tests = unindexed([condition.test for condition in conditions])
    return (f"SELECT summary FROM {RUNS} WHERE " + where + " AND " + tests).rows(db)


def _changed(
    db: Database, conditions: Sequence[Condition], after: int, until: int = END
) -> tuple[list[Any], int]:
    position = max(min(read_models.position(db), until), after)
    tests, paths, few = [condition.test for condition in conditions], list[Path](), False
    if position - after > WATCH_POSITIONS:
        [*paths], few = _rarest(db, [each.paths for each in conditions if each.paths], range(END))
    if few:
        source = _runs_on(paths[0], range(END))
        tests.append(_within("position", range(after + 1, position + 1)))
    else:
        position = min(position, after + WATCH_POSITIONS)
        source = f"FROM {RUNS} WHERE " + _within("position", range(after + 1, position + 1))
    sql = "SELECT tenant, position, relabelled, summary " + source + " AND " + unindexed(tests)
    rows = (sql + Sql(" ORDER BY position LIMIT ?", CHANGES_PER_MESSAGE)).rows(db)
    if len(rows) == CHANGES_PER_MESSAGE:
        # One event can change a run and its ancestors, so the last position may be incomplete.
        position = rows[-1]["position"] - 1
        rows = [row for row in rows if row["position"] <= position]
    return rows, position


def _stretch(db: Database, which: RunFilter, before: int) -> range:
    """The spawn positions that the filter's times allow."""
    ends = [which.spawned_before.ToMicroseconds()] if which.HasField("spawned_before") else []
    if last_day := which.usage.last_day:  # A tree is spawned before it spends.
        ends.append(((date.fromisoformat(last_day) - date(1970, 1, 1)).days + 1) * DAY_MICROS)
    if ends:
        before = min(before, spawn_times.last_until(db, min(ends)) + 1)
    if which.HasField("spawned_after"):
        return range(spawn_times.first_from(db, which.spawned_after.ToMicroseconds()), before)
    return range(before)


def _rarest(db: Database, choices: Sequence[Sequence[Path]], stretch: range) -> tuple[Sequence[Path], bool]:
    """The paths whose newest runs lie furthest apart, if any will do, and whether they have few."""
    if not choices:
        return (), False
    reaches = iter(_reaches(db, [path for paths in choices for path in paths], stretch, FEW_IN_ORDER))
    reach, _, best = min(
        (max([next(reaches) for _ in paths]), not paths[0].order, n) for n, paths in enumerate(choices)
    )
    return choices[best] if reach < END else (), reach == 0


def _reaches(db: Database, paths: Sequence[Path], stretch: range, few: int) -> list[int]:
    """How far back each path goes for more than a few runs: 0 if it has no more, or END if it cannot say."""
    columns = [
        f"(SELECT {path.order or END} FROM {path.table} WHERE "
        + _range(path, stretch)
        + (f" ORDER BY {path.order} DESC" if path.order else "")
        + f" LIMIT 1 OFFSET {few if path.order else FEW_TO_SORT}) AS reach{n}"
        for n, path in enumerate(paths)
    ]
    [row] = ("SELECT " + joined(", ", columns)).rows(db)
    return [row[f"reach{n}"] or 0 for n in range(len(paths))]


def _runs_on(path: Path, stretch: range) -> Sql:
    where = _range(path, stretch)
    if path.table == RUNS:
        return f"FROM {RUNS} WHERE " + where
    if path.order:  # SQLite takes the tables of a cross join in the order given.
        return f"FROM {path.table} CROSS JOIN {RUNS} WHERE {path.run_id} = run_id AND " + where
    return f"FROM {RUNS} WHERE run_id IN (SELECT {path.run_id} FROM {path.table} WHERE " + where + ")"


def _range(path: Path, stretch: range) -> Sql:
    return path.where + " AND " + _within(path.order, stretch) if path.order else path.where


def _within(column: str, stretch: range) -> Sql:
    return Sql(f"{column} >= ? AND {column} < ?", stretch.start, stretch.stop)
