"""`ctx.keep_back` does the same on every host."""

import pytest

from runtree import Budget
from tests.support.waiting import all_events, events_until, of_kind


@pytest.mark.slow
async def test_what_code_keeps_back_is_its_own_to_spend_and_is_recorded_once(new_host):
    with new_host(log_level="error") as host:
        async with host.client() as client:
            run = await client.start("keeper", "0.45", budget=Budget(max_tokens=1000))
            await events_until(run, "receiving")
            host.crash()
            await run.send()
            assert (await run.result()).structured == ["token_budget", 600, {}, "finished"]
            assert [e.kept_back.tokens for e in of_kind(await all_events(run), "kept_back")] == [900, 450]
            for share in ("1.5", "-1", "NaN"):
                error = (await client.run("keeper", share)).error
                assert "must be between 0 and 1" in error.message
