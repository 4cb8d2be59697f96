"""What each released format stored opens whole, and its unfinished runs finish."""

import grpc
import pytest

from runtree import Budget, Spec, Status
from runtree.v1.event_pb2 import RunEvent
from runtree.v1.schedule_service_pb2 import ListSlotsRequest
from runtree.v1.schedule_service_pb2_grpc import ScheduleServiceStub
from runtree.values.structs import with_views_only
from tests.stored.samples import HERE, restored
from tests.support.clock import ClockFile
from tests.support.provider import Provider, Reply
from tests.support.server import runtree, sql
from tests.support.talk import listed
from tests.support.waiting import all_events, eventually, status

VERSIONS = ["1", "2"]


@pytest.mark.parametrize("version", VERSIONS)
async def test_a_stored_format_opens_whole_and_its_runs_finish(serve, new_db, tmp_path, version):
    db, clock = restored(new_db(), version), ClockFile(tmp_path, "2027-01-04 09:10")
    rows = sql(db, "SELECT state FROM events WHERE topic LIKE 'run.%' ORDER BY originator_version")
    stored = [RunEvent.FromString(state) for (state,) in rows]
    with Provider(lambda request: "a plant") as provider:
        server = serve(db, HERE / "agents", config=provider.config, **clock.options)
        async with server.client() as client:
            lead = await client.run("lead", budget=Budget(max_tokens=100_000), idempotency_key="lead")
            assert lead.final_text == "first, after a, after b, a plant"
            assert lead.total_usage.estimated  # The model call that was in flight.
            [request] = provider.requests
            assert (request.said("assistant"), request.said("tool")) == (["Let me see."], ["looked up tree"])

            [done] = [run async for run in client.list_runs(labels={"team": "a"})]
            result = await client.handle(done.run_id).result()
            assert result.structured == {"said": "déjà vu", "params": {"n": 1}}

            outside = await client.start("external", idempotency_key="outside")
            assert await status(outside) == Status.PAUSED
            await outside.resume()
            [child] = (await outside.spawn([Spec("quick", "asked")], request_id="once")).children
            assert child.result.run_id == f"{outside.run_id}.1"
            await outside.finish()

            roots = [run.run_id async for run in client.list_runs(roots_only=True)]
            for root in reversed(roots):  # So that every stream ends.
                await client.handle(root).cancel()
            events = [event for root in roots for event in await all_events(client.handle(root))]
            assert len(roots) == (4 if version == "1" else 10)
            for used in (used for each in stored for used in (each.usage_reported, each.usage_saved)):
                if used.cost_micros:  # Their prices were not stored, so they show no saving.
                    used.plain_cost_micros = used.cost_micros
            shown = [with_views_only(event) for event in events]
            assert [event for event in stored if with_views_only(event) not in shown] == []

    effects = server.folder / "effects"
    clock.set("2027-01-04 10:00")
    await eventually(lambda: "tick" in effects.read_text())
    assert effects.read_text().splitlines() == ["after a", "before b", "after b", "tick"]
    async with grpc.aio.insecure_channel(server.address) as channel:
        slots = (await ScheduleServiceStub(channel).ListSlots(ListSlotsRequest(name="hourly"))).slots
    assert sorted(slot.time.ToDatetime().hour for slot in slots) == [9, 10]


async def test_a_tree_of_format_1_has_a_transcript_and_can_be_retried(serve, sqlite, tmp_path):
    db, clock = restored(sqlite, "1"), ClockFile(tmp_path, "2027-01-04 09:10")
    with Provider(lambda request: Reply(then="hang")) as provider:
        server = serve(db, HERE / "agents", config=provider.config, **clock.options)
        async with server.client() as client:
            lead = await client.start("lead", budget=Budget(max_tokens=100_000), idempotency_key="lead")
            await client.handle(f"{lead.run_id}.3").result()
            await eventually(lambda: provider.requests)
            await lead.cancel()
            provider.script = lambda request: "a plant"
            assert (await (await lead.fork()).result()).final_text == "first, after a, after b, a plant"
    assert (server.folder / "effects").read_text().splitlines() == ["after a", "before b", "after b"]
    text = runtree("transcript", f"{lead.run_id}.4", "--server", server.address).stdout
    assert "(incomplete: the run is from before" in text
    assert "What is a tree?" in text


@pytest.mark.parametrize("version", VERSIONS[1:])
async def test_stored_conversations_questions_and_forks_go_on(serve, new_db, tmp_path, version):
    db, clock = restored(new_db(), version), ClockFile(tmp_path, "2027-01-04 09:10")
    with Provider(lambda request: f"I {request.said('tool')[0]}") as provider:
        server = serve(db, HERE / "agents", config=provider.config, **clock.options)
        async with server.client() as client:
            asked, approval = await listed(client)
            await client.answer(asked.question_id, "this")
            last = await client.run("clerk", "bye", conversation="desk", idempotency_key="bye")
            assert last.final_text == "hello ask this unread bye"

            await client.answer(approval.question_id, {"word": "bush"})
            wary = await client.run("wary", "What is a tree?", idempotency_key="wary")
            assert "looked up bush" in wary.final_text

            retry, _ = [run async for run in client.list_runs(agent="mended")]
            mended = await (await client.handle(retry.run_id).fork()).result()
            assert mended.final_text == "left right child last"
    assert (server.folder / "effects-2").read_text() == "last\n"
