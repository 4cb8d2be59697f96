"""For tests of providers' batches."""

import json
from pathlib import Path

from runtree_service.store import batches
from tests.support import in_process
from tests.support.models import call
from tests.support.server import sql
from tests.support.waiting import eventually

AGENTS = Path(__file__).parents[1] / "batch_agents"
MAKERS = ["chat", "messages"]
ROOM_FOR_ONE = 3000  # Micros, for one reservation at a batch's price.


def two_turns(request):
    said = json.dumps(request.body.get("messages") or request.body["input"])
    if "call_0" not in said:
        return call("update_state", state={"seen": True})
    return next((word.upper() for word in ("ant", "bee", "cat") if f'"{word}' in said), "Done.")


def serve(db, provider, **settings):
    return in_process.serve(db, agents=AGENTS, **provider.settings(**settings))


async def leaves_nothing(db, provider):
    rows = "SELECT id FROM batches UNION ALL SELECT id FROM batch_calls"
    await eventually(lambda: not provider.kept and not sql(db, rows))


def together(monkeypatch, count):
    """Makes the first batches wait until so many calls are there, however slow the machine is."""
    gather, wanted = batches.gather, [count]

    def when_all_are_there(db, pause):
        if wanted and len(db.query("SELECT 1 FROM batch_calls")) >= wanted[0]:
            wanted.clear()
        if not wanted:
            gather(db, pause)

    monkeypatch.setattr(batches, "gather", when_all_are_there)
