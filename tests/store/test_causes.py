"""Whose limit or budget ended a run, and a watch that comes in pages."""

import runtree
from runtree import Budget, agent
from runtree.v1.cause_pb2 import Cause
from runtree.v1.event_pb2 import RunEvent
from runtree.v1.run_service_pb2 import WatchRunResponse
from runtree_service.api.event_pages import PAGE_BYTES, paged


@agent
async def chain(ctx, prompt):
    """Each word is the token budget of the next run down. The last run spends 50, if it is to."""
    if prompt:
        first, _, rest = prompt.partition(" ")
        return (await ctx.spawn("chain", rest, budget=Budget(max_tokens=int(first)), params=ctx.params)).value
    ctx.report_usage(input_tokens=ctx.params["spends"])
    return await ctx.receive()


async def causes(run):
    events = [event async for event in run.events(include_descendants=True)]
    ends = ((e, e.WhichOneof("kind")) for e in events if e.WhichOneof("kind") in ("failed", "cancelled"))
    return {e.run_id.removeprefix(run.run_id): getattr(e, kind).cause for e, kind in ends}


async def test_a_run_that_overspends_names_the_budget_that_it_passed(sqlite):
    async with runtree.embed(chain, db=sqlite) as client:
        for budgets, whose in (("100 10", ".1.1"), ("10 100", ".1")):
            run = await client.start("chain", budgets, params={"spends": 50})
            found = await causes(run)
            assert found[".1.1"] == Cause(budget_run_id=run.run_id + whose)
            assert found[""] == Cause(child_run_id=run.run_id + ".1")


async def test_runs_that_are_stopped_from_above_name_the_run_that_ended_first(sqlite):
    async with runtree.embed(chain, db=sqlite) as client:
        for include_detached in (False, True):
            run = await client.start("chain", "9 9", params={"spends": 0})
            async for event in run.events(include_descendants=True):
                if event.HasField("receiving"):
                    await run.cancel(include_detached=include_detached)
            above = Cause(ancestor_run_id=run.run_id)
            assert await causes(run) == {"": Cause(), ".1": above, ".1.1": above}


async def test_raising_the_failure_of_a_run_that_is_no_child_records_no_cause(sqlite):
    strangers = []

    @agent
    async def gossip(ctx, prompt):
        raise strangers[0].error

    async with runtree.embed(chain, gossip, db=sqlite) as client:
        strangers.append(await client.run("chain"))
        assert strangers[0].error
        assert await causes(await client.start("gossip")) == {"": Cause()}


def test_pages_keep_the_order_stay_small_and_leave_an_event_with_a_large_value_alone():
    events = [RunEvent(sequence=n, output_delta={"text": "x" * 1000}) for n in range(1, 400)]
    events[7].step_finished.value_blob.file_id = "file_" + "0" * 64
    messages = list(paged(events))
    assert [event for each in messages for event in each.page.events or [each.event]] == events
    assert messages[1] == WatchRunResponse(event=events[7]) and len(messages) < 8
    assert max(each.ByteSize() for each in messages) < 1.1 * PAGE_BYTES
