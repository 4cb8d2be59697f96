"""`ctx.pin`, `ctx.cancel` and `instructions` do the same on every host."""

from tests.support.waiting import events_until, of_kind


async def test_a_pin_outlasts_a_crash_but_not_a_retry_and_a_cancel_spares_a_child_that_has_ended(new_host):
    with new_host(log_level="error") as host:
        async with host.client() as client:
            run = await client.start("pinner")
            [pinned] = of_kind(await events_until(run, "cancelled"), "drawn")
            host.crash()
            await run.send()
            # The child is known by its instructions alone, and this server has no model for it.
            assert (await run.result()).structured == [
                pinned.drawn.value,
                "completed",
                "cancelled",
                "NO_MODEL",
            ]
            again = await run.fork(at_sequence=pinned.sequence)
            assert (await events_until(again, "drawn"))[-1].drawn.value != pinned.drawn.value
