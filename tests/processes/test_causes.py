"""A failure's cause is recorded alike on every host."""

from runtree.v1.cause_pb2 import Cause
from tests.support.waiting import all_events, events_until, of_kind


async def test_a_failure_names_the_child_or_step_that_the_code_raised_even_after_a_crash(new_host):
    with new_host(log_level="error") as host:
        async with host.client() as client:
            ways = ("value", "error", "step", "wrapped", "group", "own")
            runs = {way: await client.start("blamer", way) for way in ways}
            for run in runs.values():
                await events_until(run, "receiving")
            host.crash()
            causes = {}
            for way, run in runs.items():
                await run.send()
                events = await all_events(run)
                causes[way] = of_kind(events, "failed")[-1].failed.cause
            steps = of_kind(events, "step_finished")
    assert all(step.step_finished.HasField("elapsed") for step in steps)
    assert causes == {
        "value": Cause(child_run_id=runs["value"].run_id + ".2"),
        "error": Cause(child_run_id=runs["error"].run_id + ".2"),
        "step": Cause(call=steps[0].call),
        "wrapped": Cause(call=steps[1].call),
        "group": Cause(child_run_id=runs["group"].run_id + ".1"),
        "own": Cause(),
    }
