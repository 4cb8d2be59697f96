"""Questions through two replicas: who may answer, where they show, and what a crash does to them."""

import asyncio
from contextlib import AsyncExitStack, aclosing
from types import SimpleNamespace

import pytest

from runtree import AccessDenied, Conflict, InvalidRequest, LimitExceeded, NotFound, Spec, Status, WrongState
from runtree.client.connection import Connection
from runtree.v1 import run_service_pb2 as rpc
from runtree.v1.run_service_pb2_grpc import RunServiceStub
from runtree.values import from_struct
from tests.support.obedient import answers, obey, orders
from tests.support.provider import Provider
from tests.support.server import Server, runtree, sql, token_entry
from tests.support.talk import SMALL_MODEL, TALK_AGENTS, listed, questions
from tests.support.waiting import all_events, eventually, kind, of_kind, status

# Each one's token is their name.
PEOPLE = {
    "ann": ("acme", "ann", "read write"),
    "ann_reading": ("acme", "ann", "read"),
    "ann_approving": ("acme", "ann", "read write approve"),
    "bob": ("acme", "bob", "read write"),
    "board": ("acme", "board", "read-tenant write"),
    "boss": ("acme", "boss", "approve"),
    "rival": ("globex", "ann", "read-tenant write approve"),
}
TOKENS = "".join(token_entry(name, tenant, user, scopes) for name, (tenant, user, scopes) in PEOPLE.items())


@pytest.fixture(scope="module")
def replicas(postgres):
    with Provider(obey) as provider:
        config = f"{provider.config}{SMALL_MODEL}{TOKENS}[spawn_policy]\nhold_above_children = 2\n"
        db, options = postgres.new_database(), {"config": config, "max_unread_messages": 2}
        with Server(db, TALK_AGENTS, **options) as first, Server(db, TALK_AGENTS, **options) as second:
            yield first, second


@pytest.fixture
async def owner(replicas):
    """Ann at the first replica, which so owns the runs that she starts there."""
    async with replicas[0].client(token="ann") as client:
        yield client


@pytest.fixture
async def far(replicas):
    """Everyone at the second replica, and Ann's plain `line` to it."""
    async with AsyncExitStack() as stack:
        clients = {name: await stack.enter_async_context(replicas[1].client(token=name)) for name in PEOPLE}
        line = Connection([replicas[1].address], "ann", False, 30)
        stack.push_async_callback(line.close)
        yield SimpleNamespace(line=line, **clients)


async def test_a_question_is_for_the_runs_own_user_and_the_tenants_approvers(owner, far):
    run = await owner.start("asker", "One? Two?")
    own, other = await questions(far.ann, run, 2)
    seen_by = {name for name in PEOPLE if own in await listed(getattr(far, name))}
    assert seen_by == {"ann", "ann_approving", "boss"}
    before = (await run.get()).sequence
    refusals = {"bob": NotFound, "rival": NotFound, "board": AccessDenied, "ann_reading": AccessDenied}
    for name, error in refusals.items():
        with pytest.raises(error):
            await getattr(far, name).answer(own.question_id, 0)
    for name, error in (refusals | {"boss": AccessDenied}).items():
        with pytest.raises(error):
            await getattr(far, name).handle(run.run_id).send("Hello.")
    for stranger in (far.bob, far.rival):
        with pytest.raises(NotFound):
            await listed(stranger, run.run_id)
    assert (await run.get()).sequence == before
    assert (await far.ann.answer(own.question_id, 1)).user == "ann"
    assert (await far.boss.answer(other.question_id, 2)).user == "boss"
    assert (await run.result()).structured == [1, 2]


async def test_a_tool_can_demand_a_second_person_though_its_user_may_refuse_it(owner, far, effects):
    run = await owner.start("desk", orders(*[("wire", effects.params)] * 2))
    wanted, unwanted = await questions(far.ann, run, 2)
    for ann in (far.ann, far.ann_approving):
        assert wanted not in await listed(ann)
        with pytest.raises(AccessDenied, match="someone other"):
            await ann.answer(wanted.question_id)
    await far.ann.answer(unwanted.question_id, approve=False)
    await far.boss.answer(wanted.question_id)
    assert sorted(answers(await run.result())) == ["Error: the call was not made: ann refused", "wired"]


async def test_bad_input_gets_its_error_through_another_replica_and_changes_nothing(owner, far):
    run = far.ann.handle((await owner.start("asker", "One? Two?")).run_id)
    answered, still_open = [question.question_id for question in await questions(far.ann, run, 2)]
    await far.ann.answer(answered, 1)
    await asyncio.gather(run.send("a"), run.send("b"))
    before = (await run.get()).sequence
    for error, words, attempt in [
        (InvalidRequest, "integer", far.ann.answer(still_open, "two")),
        (Conflict, "another answer", far.ann.answer(answered, 2)),
        (LimitExceeded, "unread messages", run.send("c")),
        (InvalidRequest, "question_id", far.ann.answer("")),
        *(
            (NotFound, "no question", far.ann.answer(odd))
            for odd in (run.run_id, f"{answered}0", "-q1", "a\0")
        ),
    ]:
        with pytest.raises(error, match=words):
            await attempt
    assert (await run.get()).sequence == before
    assert (await run.cancel()).unread_messages == 2
    with pytest.raises(WrongState, match="too late"):
        await far.ann.answer(still_open, 2)
    assert (await far.ann.answer(answered, 1)).user == "ann"


async def test_of_answers_that_race_through_two_replicas_one_wins(owner, far):
    run = await owner.start("asker", "Which?")
    [question] = await questions(owner, run)
    racing = [
        client.answer(question.question_id, n) for n, client in enumerate([far.ann, far.boss, owner] * 2)
    ]
    outcomes = await asyncio.gather(*racing, return_exceptions=True)
    winners = [n for n, outcome in enumerate(outcomes) if not isinstance(outcome, Conflict)]
    assert (await run.result()).structured == winners


async def test_a_childs_questions_show_in_the_roots_stream_and_in_pages_and_filters(owner, far):
    watch = rpc.WatchRunsRequest(filter={"has_questions": True, "roots_only": True})
    changes = far.line.stream(RunServiceStub, lambda: ("WatchRuns", watch))
    run = await owner.start("relay", "a b c d e", params={"to": "asker"})
    asked = await questions(far.ann, run, 5)

    async def with_questions():
        return {
            r.run_id: (r.open_questions, r.awaiting_input)
            async for r in far.ann.list_runs(has_questions=True)
        }

    assert await with_questions() == {run.run_id: (5, False), f"{run.run_id}.1": (5, True)}
    async with aclosing(changes):
        await anext(c async for c in changes if run.run_id in [each.run_id for each in c.runs])
        request, pages = rpc.ListQuestionsRequest(run_id=run.run_id, page_size=2), []
        while not pages or request.page_token:
            page = await far.line.call(RunServiceStub, "ListQuestions", request)
            pages.append("".join(question.text for question in page.questions))
            request.page_token = page.next_page_token
            for question in page.questions:  # Which must not shift the next page.
                await far.ann.answer(question.question_id, 1)
        await anext(c async for c in changes if run.run_id in c.removed_run_ids)
    assert (pages, await with_questions()) == (["ab", "cd", "e"], {})
    for client in (owner, far.ann):
        events = await all_events(client.handle(run.run_id), include_descendants=False)
        assert [event.question_asked for event in of_kind(events, "question_asked")] == asked
        assert {kind(e) for e in events if e.run_id != run.run_id} == {"question_asked", "question_closed"}


@pytest.mark.parametrize("how", ["resumed", "approved", "refused"])
async def test_a_held_fan_out_is_a_question_that_resuming_also_approves(owner, far, how):
    run = far.ann.handle((await owner.start("external")).run_id)
    await run.spawn([Spec("diary")] * 3, mode="poll")
    [question] = await listed(far.boss, run.run_id)
    assert await status(run) == Status.PAUSED
    await (
        run.resume() if how == "resumed" else far.boss.answer(question.question_id, approve=how == "approved")
    )
    assert {child.stop_reason for child in await run.poll()} == {
        "refused" if how == "refused" else "finished"
    }
    assert (await listed(far.boss, run.run_id), (await run.finish()).status) == ([], Status.COMPLETED)


async def test_racing_starts_of_one_conversation_on_two_replicas_take_turns(owner, far):
    starts = [client.start("diary", conversation="race") for client in [owner, far.ann] * 6]
    results = [await run.result() for run in await asyncio.gather(*starts)]
    whole = max((result.state["entries"] for result in results), key=len)
    assert sorted(whole) == sorted(result.run_id for result in results)
    assert all(r.state["entries"] == whole[: whole.index(r.run_id) + 1] for r in results)
    assert {run.run_id async for run in far.ann.list_runs(conversation="race")} == set(whole)
    for stranger in (far.bob, far.rival):
        assert len((await stranger.run("diary", conversation="race")).state["entries"]) == 1


async def test_a_conversation_is_pruned_whole_and_only_once_none_of_its_turns_is_in_use(replicas, owner):
    for name in ("over", "over", "going on", "keyed"):
        await owner.run("diary", conversation=name, idempotency_ttl=0.001)
    await owner.run("diary", conversation="keyed")
    waiting = await owner.start("diary", "wait", conversation="going on", idempotency_ttl=0.001)
    # As after a start that raced an earlier prune, the turns' numbers do not begin at one.
    renumber = "UPDATE events SET originator_version = originator_version + 100"
    sql(replicas[0].db, f"{renumber} WHERE originator_id LIKE 'conversation/%'")
    pruned = await asyncio.to_thread(runtree, "prune", "--db", replicas[0].db, "--older-than", "0s")
    assert pruned.stdout.startswith("pruned 2 trees")
    await waiting.send()
    turns = [await owner.run("diary", conversation=name) for name in ("over", "going on", "keyed")]
    assert [len(turn.state["entries"]) for turn in turns] == [1, 3, 3]


async def test_parallel_approvals_two_levels_down_reach_their_own_calls_once_after_a_kill(
    replicas, owner, far, effects
):
    refunds = orders(*(("refund", effects.params | {"amount": amount}) for amount in (101, 202, 303)))
    prompt = orders(("spawn_agents", {"agents": [{"agent": "relay", "prompt": refunds}]}))
    run = far.ann.handle((await owner.start("desk", prompt)).run_id)
    asked = {from_struct(q.arguments)["amount"]: q.question_id for q in await questions(far.ann, run, 3)}
    replicas[0].kill()  # So this test comes last.
    done = []
    for amount in (303, 101, 202):
        for _ in range(2):
            await far.boss.answer(asked[amount], comment=f"yes to {amount}")
        done.append(f"refunded {amount}")
        await eventually(lambda: effects.seen() == done)
    assert (await run.result()).status == Status.COMPLETED
    told = answers(await far.ann.handle(f"{run.run_id}.1.1").result())
    assert told == [f"[The approver says: yes to {n}]\nrefunded {n}" for n in (101, 202, 303)]
    events = await all_events(run)
    assert (effects.seen(), len(of_kind(events, "question_asked"))) == (done, 3)
    answered_at = of_kind(events, "question_closed")[0].sequence
    assert of_kind(events[:answered_at], "recovered") == []  # A crash does not count against runs that wait.
