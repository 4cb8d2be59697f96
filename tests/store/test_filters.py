"""Lists and watches find the runs of a filter, whichever index they walk."""

import asyncio
import random
from contextlib import aclosing
from itertools import combinations

import pytest

from runtree.v1.event_pb2 import RunEvent
from runtree.v1.run_service_pb2 import RunFilter
from runtree_projections import queries, totals
from runtree_projections.sql import END
from runtree_service.domain.commands.access import Caller
from runtree_service.engine.reading.projector import Projector
from runtree_service.engine.reading.watches import Watches
from runtree_service.engine.waiting import Bell
from runtree_service.store.mapper import Entry
from tests.store.conftest import queue

HOUR = 3600
# Each filter, and whether a run's made-up facts meet it.
FILTERS = [
    ({"agent": "rare"}, lambda run: run["agent"] == "rare"),
    ({"user": "common"}, lambda run: run["user"] == "common"),
    ({"schedule": "rare"}, lambda run: run["schedule"] == "rare"),
    ({"conversation": "rare"}, lambda run: run["conversation"] == "rare"),
    ({"has_conversation": True}, lambda run: run["conversation"]),
    ({"forked_from": "common"}, lambda run: run["fork"] == "common"),
    ({"labels": {"a": "common", "b": "rare"}}, lambda run: (run["a"], run["b"]) == ("common", "rare")),
    ({"roots_only": True}, lambda run: True),
    ({"run_id_prefix": "01"}, lambda run: run["id"].startswith("01")),
    ({"spawned_after": {"seconds": 20 * HOUR}}, lambda run: run["hour"] >= 20),
    ({"spawned_before": {"seconds": 30 * HOUR}}, lambda run: run["hour"] < 30),
    (
        {"usage": {"agent": "common", "last_day": "1970-01-01"}},
        lambda run: run["agent"] == "common" and run["hour"] < 24,
    ),
    ({"statuses": [1, 2, 99]}, lambda run: run["status"] < 3),
]


def made_up(count):
    """Their times rise only roughly."""
    pick = random.Random(1)
    for n in range(count):
        names = ("agent", "user", "schedule", "conversation", "fork", "a", "b")
        facts = {name: pick.choice(["rare", "", *["common"] * 3]) for name in names}
        hour = max(n + pick.choice([0, 0, 0, -15, 15]), 0)
        yield facts | {"id": f"{n:03}", "tenant": pick.choice("tttu"), "hour": hour, "status": n % 4 + 1}


def entries(run):
    spec = {"agent": run["agent"], "conversation": run["conversation"], "labels": {k: run[k] for k in "ab"}}
    terms = {name: run[name] for name in ("tenant", "user", "schedule")}
    shared = {"run_id": run["id"], "status": run["status"], "time": {"seconds": run["hour"] * HOUR}}
    return [
        Entry(
            run["id"], 1, RunEvent(**shared, spawned=terms | {"spec": spec, "fork": {"run_id": run["fork"]}})
        ),
        Entry(run["id"], 2, RunEvent(**shared, usage_reported={"cost_micros": 1})),
    ]


def listed(db, which):
    found, before = [], END
    while before:
        page = queries.page(db, "t", None, which, 15, before)
        found, before = found + [run.run_id for run in page.runs], int(page.next_page_token or 0)
    return found


def watched(db, which, until):
    found, position = [], 0
    while position < until:
        changes = queries.changes(db, "t", None, which, position)
        found, position = [run.run_id for run in reversed(changes.runs)] + found, changes.position
    return found


@pytest.mark.parametrize("few", [3, 100])
async def test_any_two_filters_together_find_their_runs_and_no_others(start, new_db, monkeypatch, few):
    for name, value in {"FEW_IN_ORDER": few, "FEW_TO_SORT": few, "WATCH_POSITIONS": 70}.items():
        monkeypatch.setattr(queries, name, value)
    store, runs = await start(new_db()), list(made_up(60))
    await queue(store, *(entry for run in runs for entry in entries(run)))
    head = store.log.head()
    for position in (*range(7, head, 14), head):
        store.log.project_batch(position)
    for (one, meets_one), (other, meets_other) in combinations([({}, lambda run: True), *FILTERS], 2):
        which = RunFilter(**one, **other)
        ids = [run["id"] for run in runs if run["tenant"] == "t" and meets_one(run) and meets_other(run)]
        assert listed(store.db, which) == watched(store.db, which, head) == ids[::-1], which
        total = totals.page(store.db, "t", None, which, 5, END, with_total=True).total
        assert (total.runs, total.spent.cost_micros) == (len(ids), len(ids) * which.HasField("usage")), which


async def test_a_watch_is_woken_by_its_own_runs_and_by_no_others(start, sqlite, monkeypatch):
    store, runs, asked, changes = await start(sqlite), list(made_up(60)), [], queries.changes
    monkeypatch.setattr(queries, "changes", lambda *args: asked.append(args[3]) or changes(*args))
    projector, caller = Projector(store, Bell()), Caller("t", "u", frozenset({"read-tenant"}))
    watches, idle = Watches(store, projector), RunFilter(labels={"a": "common"}, agent="nobody")

    async def follow(which, ids):
        async with aclosing(watches.follow(caller, which, 0)) as news:
            while ids:
                ids -= {run.run_id for run in (await anext(news)).runs}

    waiting = asyncio.create_task(follow(idle, {"none"}))
    following = [
        follow(RunFilter(**which), {run["id"] for run in runs if run["tenant"] == "t" and meets(run)})
        for which, meets in FILTERS
    ]
    all_seen = asyncio.gather(*following)
    for run in runs:
        await queue(store, *entries(run))
        await projector.catch_up()
        await watches.wake()
    await asyncio.wait_for(all_seen, 30)
    assert asked.count(idle) == 1
    waiting.cancel()
