"""`ctx.label` does the same on every host."""

from tests.support.waiting import all_events, events_until, of_kind


async def test_labels_reach_later_children_are_recorded_once_and_keep_their_limits(new_host):
    with new_host(log_level="error") as host:
        async with host.client() as client:
            run, too_long = await client.start("labeller", "yes"), await client.start("labeller", "x" * 257)
            await events_until(run, "receiving")
            host.crash()
            await run.send()
            await too_long.send()
            assert (await run.result()).structured == ["none", "three"]
            children = [(await client.handle(f"{run.run_id}.{n}").result()).final_text for n in (1, 2, 3)]
            assert children == ["one", "two", "three"]
            assert len(of_kind(await all_events(run), "labelled")) == 4
            [listed] = [each async for each in client.list_runs(labels={"last": "yes"})]
            assert listed.labels == (await run.get()).run.labels == {"stage": "three", "last": "yes"}
            assert (await too_long.result()).error.reason == "TOO_LARGE"
