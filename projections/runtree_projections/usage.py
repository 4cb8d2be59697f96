"""Writes the sums of usage by day. They outlast the runs, whose tombstones carry their share."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from runtree.days import day_of
from runtree.runs import plain_cost, tree_of
from runtree.v1.event_pb2 import RunEvent
from runtree.v1.run_pb2 import Run
from runtree.v1.store_pb2 import UsageLine
from runtree_projections.batch import Batch
from runtree_projections.runs import RUNS
from runtree_projections.sql import Transaction
from runtree_projections.versions import versioned

TABLES = ("daily_usage", "run_usage")
DAILY, BY_RUN = map(versioned, TABLES)
AMOUNTS = (
    *("input_tokens", "output_tokens", "cached_tokens", "cache_write_tokens", "reasoning_tokens"),
    *("cost_micros", "plain_cost_micros"),
)
FLAGS = ("estimated", "cost_incomplete")  # Summed as the number of events that have them.
FIGURES = (*AMOUNTS, *FLAGS)


class Key(NamedTuple):
    """All usage is counted under the label "", and once more under each label of its run."""

    tenant: str
    label: str
    day: str
    user_name: str
    agent: str
    model: str
    label_value: str


class Spender(NamedTuple):
    """What a run's usage is filed under."""

    tenant: str
    user: str
    agent: str
    model: str
    labels: Mapping[str, str]


_KEY = ", ".join(Key._fields)
# Doubles are exact up to 2**53, and no report, however large, makes a sum of them fail.
_COLUMNS = ", ".join(
    [
        *(f'{name} text COLLATE "C" NOT NULL' for name in Key._fields),
        *(f"{name} double precision NOT NULL" for name in FIGURES),
    ]
)
# The second table has each run's share. It also says how much of a tombstone is counted already: all of it,
# or in a rebuild none or some.
SCHEMA = f"""
CREATE TABLE {DAILY} ({_COLUMNS}, PRIMARY KEY ({_KEY}));
CREATE TABLE {BY_RUN} (
    spender text COLLATE "C" NOT NULL, tree_id text COLLATE "C" NOT NULL, {_COLUMNS},
    PRIMARY KEY (spender, tree_id, {_KEY})
);
CREATE INDEX {BY_RUN}_by_day ON {BY_RUN} (tenant, label, label_value, day);
CREATE INDEX {BY_RUN}_by_agent ON {BY_RUN} (tenant, label, label_value, agent, day);
CREATE INDEX {BY_RUN}_by_model ON {BY_RUN} (tenant, label, label_value, model, day)
"""

Figures = Sequence[int]


def write(tx: Transaction, batch: Batch) -> None:
    """Comes after the table of runs."""
    # A tombstone of segments has all that its tree had spent before it, and replaces what was counted.
    summed = {pruned.tree_id: (at, pruned) for at, pruned in batch.pruned_segments}
    in_order = heapq.merge(batch.of_kind["usage_reported"], batch.of_kind["labelled"])
    spent = [e for at, e in in_order if at > summed.get(tree_of(e.run_id), (0,))[0]]
    spenders, by_run = _spenders(tx, {event.run_id for event in spent}), defaultdict(list)
    for event in spent:
        by_run[event.run_id].append(event)
    for event in reversed(spent):  # The table of runs has the labels from after the batch.
        if event.HasField("labelled"):
            spenders[event.run_id] = spenders[event.run_id]._replace(labels=event.labelled.previous)
    new = [(run, *each) for run, events in by_run.items() for each in _filed(lines(events, spenders))]
    changes = [change for tree_id in summed for change in _take_back(tx, tree_id)]
    new += [(t, *each) for t, (_, p) in summed.items() for each in _filed([*p.usage, *p.later_usage])]
    shares = [((run, tree_of(run), *key), figures) for run, key, figures in new]
    _add(tx, BY_RUN, f"spender, tree_id, {_KEY}", shares)
    changes += [(key, figures) for _, key, figures in new]
    for tombstone in batch.tombstones:
        counted = _take_back(tx, tombstone.tree_id)
        if tombstone.usage:  # The first release's tombstones carry none.
            changes += [*_filed(tombstone.usage), *counted]
    _change_daily(tx, changes)


def refile(tx: Transaction, old: Iterable[UsageLine], new: Iterable[UsageLine]) -> None:
    """For tombstones that were counted already, and have since been rewritten."""
    taken_back = [(key, [-figure for figure in figures]) for key, figures in _filed(old)]
    _change_daily(tx, [*taken_back, *_filed(new)])


def nameless(summed: Iterable[UsageLine]) -> list[UsageLine]:
    """The same sums, with no user or label."""
    return merged(
        UsageLine(tenant=line.tenant, agent=line.agent, model=line.model, day=line.day, figures=line.figures)
        for line in summed
    )


def lines(spent: Iterable[RunEvent], spenders: Mapping[str, Spender]) -> list[UsageLine]:
    """Sums usage events, as far as they are filed alike. A label counts from the event that gives it."""
    given: dict[str, Mapping[str, str]] = {}
    found: dict[tuple[object, ...], UsageLine] = {}
    for event in spent:
        tenant, user, agent, model, labels = spenders[event.run_id]
        labels = given.get(event.run_id, labels)
        if not event.HasField("usage_reported"):
            given[event.run_id] = {**labels, **event.labelled.labels, **event.continued.labels}
            continue
        day, model = day_of(event.time.ToMicroseconds()), event.model or model
        if (key := (tenant, user, agent, model, day, frozenset(labels.items()))) not in found:
            found[key] = UsageLine(tenant=tenant, user=user, agent=agent, model=model, day=day, labels=labels)
        used = event.usage_reported
        for name in FIGURES:
            if amount := plain_cost(used) if name == "plain_cost_micros" else int(getattr(used, name)):
                found[key].figures[name] += amount
    return list(found.values())


def lines_of_tree(events: Sequence[RunEvent]) -> list[UsageLine]:
    """The same, given those events together with the spawns of their runs."""
    spenders = {}
    for event in (event for event in events if event.HasField("spawned")):
        terms, spec = event.spawned, event.spawned.spec
        spenders[event.run_id] = Spender(terms.tenant, terms.user, spec.agent, spec.model, spec.labels)
    return lines((event for event in events if not event.HasField("spawned")), spenders)


def merged(summed: Iterable[UsageLine]) -> list[UsageLine]:
    found: dict[tuple[object, ...], UsageLine] = {}
    for line in summed:
        key = (line.tenant, line.user, line.agent, line.model, line.day, frozenset(line.labels.items()))
        if (first := found.setdefault(key, line)) is not line:
            for name, amount in line.figures.items():
                first.figures[name] += amount
    return list(found.values())


def _take_back(tx: Transaction, tree_id: str) -> list[tuple[Key, Figures]]:
    sql = f"DELETE FROM {BY_RUN} WHERE spender >= ? AND spender < ? AND tree_id = ? RETURNING *"
    counted = tx.query(sql, tree_id, tree_id + "/", tree_id)
    return [(Key(*(row[k] for k in Key._fields)), [-int(row[f]) for f in FIGURES]) for row in counted]


def _spenders(tx: Transaction, run_ids: set[str]) -> dict[str, Spender]:
    sql, found = f"SELECT tenant, model, summary FROM {RUNS} WHERE run_id = ANY(?)", {}
    for row in tx.query(sql, list(run_ids)) if run_ids else ():
        run = Run.FromString(row["summary"])
        found[run.run_id] = Spender(row["tenant"], run.user, run.agent, row["model"], run.labels)
    return found


def _filed(summed: Iterable[UsageLine]) -> Iterator[tuple[Key, Figures]]:
    for line in summed:
        # Format 2's tombstones have no plain cost.
        figures = {"plain_cost_micros": line.figures.get("cost_micros", 0), **line.figures}
        for label, value in [("", ""), *line.labels.items()]:
            key = Key(line.tenant, label, line.day, line.user, line.agent, line.model, value)
            yield key, [figures.get(name, 0) for name in FIGURES]


def _change_daily(tx: Transaction, changes: Iterable[tuple[Key, Figures]]) -> None:
    """A row that has nothing left goes, since its key names a user."""
    is_empty = " AND ".join([*(f"{name} = ?" for name in Key._fields), *(f"{name} = 0" for name in FIGURES)])
    for key, figures in _add(tx, DAILY, _KEY, changes).items():
        if min(figures) < 0:
            tx.query(f"DELETE FROM {DAILY} WHERE {is_empty}", *key)


def _add(
    tx: Transaction, table: str, key_columns: str, changes: Iterable[tuple[tuple[str, ...], Figures]]
) -> dict[tuple[str, ...], Figures]:
    sums: dict[tuple[str, ...], Figures] = {}
    for key, figures in changes:
        sums[key] = [a + b for a, b in zip(sums[key], figures, strict=True)] if key in sums else figures
    adding = ", ".join(f"{name} = {table}.{name} + excluded.{name}" for name in FIGURES)
    rows = [(*key, *figures) for key, figures in sums.items() if any(figures)]
    columns = ", ".join([key_columns, *FIGURES])
    tx.insert(table, columns, rows, f"ON CONFLICT ({key_columns}) DO UPDATE SET {adding}")
    return sums
