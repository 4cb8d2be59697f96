"""Sums of usage when a prune meets a rebuild, and holds when a tree changes hands."""

import pytest

from runtree import RuntreeError
from runtree.v1.event_pb2 import RunEvent, Spawned
from runtree.v1.store_pb2 import TreePruned
from runtree.v1.usage_pb2 import GetUsageRequest
from runtree_projections import read_models, usage_queries
from runtree_service.store import cap_holds
from runtree_service.store.mapper import Entry
from runtree_service.store.prune import Pruner
from tests.store.conftest import queue

DAY = "1970-01-01"


def tree(tree_id, *spent):
    """As format 1 has it, with no model on its usage."""
    terms = {"tenant": "t", "user": "u", "spec": {"agent": "a", "model": "p:m", "labels": {"k": tree_id}}}
    kinds = [{"spawned": terms}, *({"usage_reported": usage} for usage in spent), {"completed": {}}]
    return [
        Entry(tree_id, n, RunEvent(run_id=tree_id, sequence=n, **kind)) for n, kind in enumerate(kinds, 1)
    ]


def report(store, max_rows=10):
    store.log.project()
    groups = ["USAGE_GROUP_MODEL", "USAGE_GROUP_LABEL"]
    request = GetUsageRequest(first_day=DAY, last_day=DAY, group_by=groups, label="k")
    rows = usage_queries.report(store.db, "t", None, request, max_rows).rows
    return [(row.model, row.label_value, row.usage.cost_micros, row.usage.estimated) for row in rows]


async def test_a_tree_is_counted_once_however_far_a_rebuild_had_come_when_it_was_pruned(start, new_db):
    store = await start(new_db())
    expected = []
    for seen, name in enumerate("abcde"):
        before = store.log.head()
        await queue(store, *tree(name, *[{"cost_micros": 3, "estimated": True}] * 2))
        read_models.clear(store.db)
        store.log.project_batch(before + seen)
        Pruner(store.log, 0, dry_run=False)._remove({name: (Spawned(), [])})
        expected.append(("p:m", name, 6, True))
        assert report(store) == expected
    with pytest.raises(RuntreeError, match="max_usage_rows"):
        report(store, max_rows=4)


async def test_a_tombstone_of_the_first_release_takes_away_nothing_that_was_counted(start, new_db):
    store = await start(new_db())
    await queue(store, *tree("a", {"cost_micros": 3}))
    store.log.project()
    await queue(store, Entry("pruned/a", 1, TreePruned(tree_id="a")))
    assert report(store) == [("p:m", "a", 3, False)]


async def test_the_plain_cost_outlasts_a_prune_and_is_the_cost_where_none_was_recorded(start, new_db):
    store = await start(new_db())
    await queue(store, *tree("a", {"cost_micros": 3}, {"cost_micros": 10, "plain_cost_micros": 40}))
    old = {"tenant": "t", "day": DAY, "figures": {"cost_micros": 100}}
    await queue(store, Entry("pruned/b", 1, TreePruned(tree_id="b", usage=[old])))

    def costs():
        store.log.project()
        total = usage_queries.report(
            store.db, "t", None, GetUsageRequest(first_day=DAY, last_day=DAY), 1
        ).total
        return total.cost_micros, total.plain_cost_micros

    assert costs() == (113, 143)
    Pruner(store.log, 0, dry_run=False)._remove({"a": (Spawned(), [])})
    read_models.clear(store.db)
    assert costs() == (113, 143)


async def test_only_a_trees_owner_changes_its_hold_and_the_hold_ends_with_the_tree(start, new_db):
    store = await start(new_db())
    db, owner = store.db, store.lease.id
    db.query("INSERT INTO trees (id, owner, needs) VALUES ('a', ?, '[]')", owner)
    hold = cap_holds.Hold("a", "t", reserved=50, wanted=[40, 20, 10])
    assert cap_holds.write(db, owner, [hold], {"t": 100}) == {"t": 100}
    assert hold.added == [(40, 90), (10, 100)]
    late = cap_holds.Hold("a", "t", reserved=0, wanted=[1])
    assert (cap_holds.write(db, "its former owner", [late], {"t": 200}), late.added) == ({"t": 100}, [])
    db.query("DELETE FROM trees")
    assert cap_holds.write(db, owner, [], {"t": 100}) == {"t": 0}
