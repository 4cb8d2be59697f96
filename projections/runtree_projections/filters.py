"""A filter of runs as conditions in SQL, each with the index that finds the runs which meet it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from runtree.v1.run_pb2 import Run, RunStatus
from runtree.v1.run_service_pb2 import RunFilter
from runtree.v1.usage_pb2 import UsageFilter
from runtree_projections import search, words
from runtree_projections.runs import LABELS, RUNS
from runtree_projections.sql import Database, Sql, unindexed
from runtree_projections.usage import BY_RUN


class Path(NamedTuple):
    """A range of one index. `where` names that index's columns and no others."""

    where: Sql
    order: str = "spawn_position"  # Empty if the range is not in the order of spawning.
    table: str = RUNS
    run_id: str = ""  # In another table, the column that names the run.


class Condition(NamedTuple):
    """`test` is about a row of the table of runs. Each run that passes it is on one of the paths."""

    test: Sql
    paths: Sequence[Path] = ()


def whole_tenant(tenant: str) -> Path:
    return Path(Sql("tenant = ? AND run_id <> ''", tenant))


def every(db: Database, tenant: str, user: str | None, which: RunFilter) -> list[Condition]:
    return [*lasting(tenant, user, which), *passing(tenant, which), *searching(db, which)]


def lasting(tenant: str, user: str | None, which: RunFilter) -> Iterator[Condition]:
    """All but those that a run can cease to meet. A user of None reads the whole tenant."""

    def indexed(test: str, *params: object) -> Condition:
        return Condition(Sql(test, *params), [Path(Sql(f"tenant = ? AND {test}", tenant, *params))])

    yield Condition(Sql("tenant = ?", tenant))
    for name in {user, which.user or None} - {None}:
        yield indexed("user_name = ?", name)
    if which.agent:
        yield indexed("agent = ?", which.agent)
    if which.parent_run_id:
        yield indexed("parent_run_id = ?", which.parent_run_id)
    if which.roots_only:
        yield indexed("parent_run_id = ''")
    for column in ("schedule", "conversation", "forked_from"):
        if value := getattr(which, column):
            yield indexed(f"{column} = ? AND {column} <> ''", value)
    if which.rehearsals:
        yield indexed("rehearsal > 0")
    elif not (which.parent_run_id or which.run_id_prefix or which.HasField("usage")):
        yield Condition(Sql("rehearsal = 0"))
    if which.has_conversation:
        yield indexed("length(conversation) > 0")
    if prefix := which.run_id_prefix:  # A tilde sorts after all that an id is made of.
        test = Sql("run_id >= ? AND run_id < ?", prefix, prefix + "~")
        yield Condition(test, [Path(test, order="")])
    if which.HasField("usage"):
        path = Path(usage(tenant, which.usage), "", BY_RUN, owner(which.usage))
        yield _elsewhere(path, spent_by(which.usage, Sql("run_id")))
    if which.HasField("spawned_after"):
        yield Condition(Sql("spawned_at >= ?", which.spawned_after.ToMicroseconds()))
    if which.HasField("spawned_before"):
        yield Condition(Sql("spawned_at < ?", which.spawned_before.ToMicroseconds()))
    for name, value in which.labels.items():
        where = Sql("label_tenant = ? AND name = ? AND value = ?", tenant, name, value)
        yield _elsewhere(Path(where, "label_position", LABELS, "labelled"), Sql("labelled = run_id"))


def passing(tenant: str, which: RunFilter) -> Iterator[Condition]:
    """Those that a run can cease to meet."""
    if which.statuses:
        wanted = [int(status) for status in RunStatus.values() if status in which.statuses] or [-1]
        paths = [Path(Sql(f"tenant = ? AND status = {status}", tenant)) for status in wanted]
        yield Condition(Sql(f"status IN ({', '.join(map(str, wanted))})"), paths)
    if which.has_questions:
        yield Condition(Sql("open_questions > 0"), [Path(Sql("tenant = ? AND open_questions > 0", tenant))])
    if which.parked:
        yield Condition(Sql("parked > 0"), [Path(Sql("tenant = ? AND parked > 0", tenant))])
    if reason := which.error_reason:
        test = Sql("error_reason = ? AND error_reason <> ''", reason)
        yield Condition(test, [Path(Sql("tenant = ? AND ", tenant) + test)])
    if which.retried:
        yield Condition(Sql("retried > 0"), [Path(Sql("tenant = ? AND retried > 0", tenant))])
    elif which.HasField("retried"):
        yield Condition(Sql("retried = 0"))


def passes(run: Run, which: RunFilter) -> bool:
    """The same conditions, of a summary."""
    return (
        (not which.statuses or run.status in which.statuses)
        and (not which.has_questions or run.open_questions > 0)
        and (not which.parked or bool(run.park_reason))
        and which.error_reason in ("", run.error_reason)
        and (not which.HasField("retried") or which.retried == bool(run.retried_by))
    )


def searching(db: Database, which: RunFilter) -> Iterator[Condition]:
    """The full-text index finds the rows that may have a phrase. The test, which is exact, is no index's."""
    for phrase in words.phrases(which.text):
        table, where = search.candidates(db, phrase)
        row = f"(SELECT 1 FROM {search.WORDS} WHERE words_of = run_id AND words LIKE ? LIMIT 1) = 1"
        yield Condition(Sql(row, f"% {phrase} %"), [Path(where, "", table, "words_of")])


def _elsewhere(path: Path, link: Sql) -> Condition:
    # Not EXISTS, which PostgreSQL may answer by reading the whole path into a hash.
    row = f"(SELECT 1 FROM {path.table} WHERE " + link + " AND " + unindexed([path.where])
    return Condition(row + " LIMIT 1) = 1", [path])


def owner(which: UsageFilter) -> str:
    """The column that names the run which a share of usage is listed under."""
    return "spender" if which.spenders else "tree_id"


def spent_by(which: UsageFilter, run_id: Sql) -> Sql:
    """That run's shares. A descendant's id goes on with a dot, and a slash sorts right after that."""
    if which.spenders:
        return "spender = " + run_id
    return "spender >= " + run_id + " AND spender < (" + run_id + " || '/') AND tree_id = " + run_id


def usage(tenant: str, which: UsageFilter) -> Sql:
    where = Sql("tenant = ? AND label = ? AND label_value = ?", tenant, which.label, which.label_value)
    where += Sql(" AND day BETWEEN ? AND ?", which.first_day, which.last_day or "~")
    if which.agent:
        where += Sql(" AND agent = ?", which.agent)
    if which.HasField("model"):
        where += Sql(" AND model = ?", which.model)
    return where
