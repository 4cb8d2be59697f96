"""What the command line says that a run waits for."""

import asyncio

from runtree.v1.event_pb2 import RunEvent
from runtree_service.cli import waits


async def test_only_a_run_that_stays_queued_is_said_to_wait_for_a_place(monkeypatch):
    monkeypatch.setattr(waits, "PLACE_SECONDS", 0)
    has_news = asyncio.Event()
    seen = waits.Waits("t", 0, has_news.set)
    for run_id in ("t.1", "t.2"):
        seen.note(RunEvent(run_id=run_id, queued={"limit": "desk", "reason": "it needs a place"}))
        assert seen.news() == []
    seen.note(RunEvent(run_id="t.1", dequeued={}))
    await has_news.wait()
    assert seen.news() == ["run t.2 waits, as it needs a place"]
