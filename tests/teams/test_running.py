"""Teams at work. All that agents have, they have with no code of their own."""

from collections import Counter

import pytest

from runtree import Budget, File, InvalidRequest, RuntreeError, Spec, Status, agent, testing, tool
from runtree_service.cli.runs import attend
from tests.support.waiting import all_events, events_until, of_kind

LOOP = """
agents:
  writer: {instructions: Write.}
  critic: {instructions: Judge.}
start: draft
states:
  draft: {agent: writer, prompt: "{{ input }} {{ visits.draft }}", next: review, max_visits: 3}
  review: {agent: critic, prompt: "{{ draft }}", next: [{if: "review == 'ok'", to: done}, {to: draft}]}
  done: {end: "{{ draft }}"}
"""
ASKING = """
agents:
  writer: {instructions: Write.}
start: draft
states:
  draft: {agent: writer, prompt: "{{ input }}", next: check}
  check: {ask: "Send {{ draft }}?", schema: {type: integer}, timeout_seconds: 60, next: send, on_error: kept}
  send: {agent: job, prompt: "{{ check }} copies", next: done}
  done: {end: "{{ draft }}: {{ send }}"}
  kept: {end: "{{ error.state }} {{ error.reason }}"}
"""


def fan_out(state):
    return f"start: work\nstates:\n  work: {{{state}, next: done}}\n  done: {{end: '{{{{ work }}}}'}}"


def model(request):
    if request.instructions == "Judge.":
        return "ok" if request.prompt.endswith("good 2") else "no"
    return f"{request.instructions} {request.prompt}"


@agent
async def job(ctx, prompt):
    """Sleeps for as long as a number says."""
    if prompt == "fail":
        raise ValueError("it broke")
    if prompt.isdigit():
        await ctx.sleep(int(prompt))
    return prompt


@pytest.fixture
def team(tmp_path):
    """Saves the team `t`, and gives a simulation. All of a test's share a store."""

    def simulate(text, *members, **settings):
        (tmp_path / "t.team.yaml").write_text(text)
        own = {"model": model, "agents": tmp_path, "db": f"sqlite:///{tmp_path}/t.db"}
        return testing.simulate(job, *members, **own | settings)

    return simulate


async def children_of(run):
    return (await run.get(include_descendants=True)).descendants


async def answer(sim, *value, **options):
    await sim.advance()
    [question] = [each async for each in sim.list_questions()]
    await sim.answer(question.question_id, *value, **options)
    return question


async def test_a_loop_ends_by_its_condition_and_the_api_shows_its_graph_visits_and_children(team):
    async with team(LOOP) as sim:
        run = await sim.start("t", "good")
        result = await run.result()
        assert result.value == "Write. good 2"
        shown = result.state["team"]
        assert (shown["state"], shown["visits"]) == ("done", {"draft": 2, "review": 2, "done": 1})
        assert shown["graph"]["states"][0] == {
            "name": "draft",
            "kind": "agent",
            "agents": ["writer"],
            "max_visits": 3,
        }
        assert shown["graph"]["edges"][1] == {
            "from": "review",
            "to": "done",
            "if": "review == 'ok'",
            "on_error": False,
        }
        assert [
            (c.agent, c.labels["team_state"], c.labels["team_visit"]) for c in await children_of(run)
        ] == [
            ("t.writer", "draft", "1"),
            ("t.critic", "review", "1"),
            ("t.writer", "draft", "2"),
            ("t.critic", "review", "2"),
        ]
        error = (await sim.run("t", "bad")).error
        assert (error.reason, str(error)) == ("TEAM_ERROR", "states.draft: it has had its max_visits of 3")


async def test_each_keeps_the_order_of_its_items_and_evaluates_none_of_them(team):
    async with team(fan_out("each: params.items, agent: job, prompt: '{{ item }}'")) as sim:
        for items in (["9", "{{ 7 * 7 }}", "", "1", *map(str, range(40))], []):
            assert (await sim.run("t", params={"items": items})).value == items
        assert "must give a list" in (await sim.run("t", params={"items": "abc"})).error.message
        assert "there is no 'items' among itmes" in (await sim.run("t", params={"itmes": []})).error.message


async def test_to_wait_for_some_passes_over_failures_and_cancels_the_rest(team):
    async with team(
        fan_out("each: params.items, agent: job, prompt: '{{ item }}', wait: 2, max_concurrency: 3")
    ) as sim:
        run = await sim.start("t", params={"items": ["200", "fail", "900", "100", "800", "700", "600"]})
        assert (await run.result()).value == ["200", "100"]
        reasons = [child.stop_reason for child in await children_of(run)]
        assert reasons == ["finished", "error", "cancelled", "finished", *["cancelled"] * 3]
        assert "it broke" in (await sim.run("t", params={"items": ["fail", "900", "fail"]})).error.message
        assert "only 1 items" in (await sim.run("t", params={"items": ["1"]})).error.message


@pytest.mark.parametrize(
    ("wait", "expected"), [("all", {"slow": "900", "fast": "1"}), ("any", {"fast": "1"})]
)
async def test_parallel_gives_results_by_name(team, wait, expected):
    tasks = "{slow: {agent: job, prompt: '900'}, fast: {agent: job, prompt: '1'}}"
    async with team(fan_out(f"parallel: {tasks}, wait: {wait}")) as sim:
        assert (await sim.run("t")).value == expected


@pytest.mark.slow
async def test_a_race_ends_alike_after_a_crash_at_any_commit(tmp_path):
    state = (
        "each: ['900', fail, '100', '800'], agent: job, prompt: '{{ item }}', wait: any, max_concurrency: 2"
    )
    (tmp_path / "t.team.yaml").write_text(fan_out(state))

    async def losers_clean_up(sim, run):
        await run.result()
        assert not any(event.cleaned_up.skipped for event in await all_events(run))

    result = await testing.crash_everywhere("t", "", job, agents=tmp_path, meanwhile=losers_clean_up)
    assert result.value == ["100"]


async def test_params_and_files_reach_a_child_and_a_team_is_a_child_like_any_other(team):
    @agent
    async def reader(ctx, prompt):
        return [ctx.params, (await ctx.files[0].read()).decode()]

    @agent
    async def lead(ctx, prompt):
        return (await ctx.spawn("t", files=ctx.files)).value

    state = "each: files, agent: reader, files: '[item]', params: {n: 1, size: '{{ item.size }}'}"
    async with team(fan_out(state), reader, lead) as sim:
        result = await sim.run(lead, files=[File(b"abc", name="a.txt")])
        assert result.value == [[{"n": 1, "size": 3}, "abc"]]


async def test_a_question_gives_its_answer_and_a_refusal_or_silence_takes_the_way_for_errors(team):
    async with team(ASKING) as sim:
        run = await sim.start("t", "it")
        assert (await answer(sim, 2)).text == "Send Write. it?"
        assert (await run.result()).value == "Write. it: 2 copies"
        run = await sim.start("t", "it")
        await answer(sim, approve=False)
        assert (await run.result()).value == "check REFUSED"
        assert (await sim.run("t", "it")).value == "check NO_ANSWER"


async def test_a_live_run_keeps_its_definition_and_its_own_agents_though_they_are_gone_from_the_file(
    team, new_db
):
    before = ASKING.replace("agent: job", "agent: writer")
    async with team(before, db=(db := new_db())) as sim:
        run = await sim.start("t", "it")
        await sim.advance()
        assert (await run.get()).result.state["team"]["state"] == "check"
    async with team("start: new\nstates: {new: {end: edited}}", db=db) as sim:
        await answer(sim, 2)
        assert (await sim.handle(run.run_id).result()).value == "Write. it: Write. 2 copies"
        assert (await sim.run("t")).value == "edited"


async def test_a_retry_follows_the_mended_file_and_keeps_finished_children_and_answers(team):
    async with team(ASKING.replace("{{ check }}", "{{ check.typo }}")) as sim:
        run = await sim.start("t", "it")
        await answer(sim, 2)
        assert str((await run.result()).error).startswith(
            "states.send: '{{ check.typo }} copies': there is no"
        )
    async with team(ASKING) as sim:
        result = await (await sim.handle(run.run_id).fork()).result()
        assert (result.value, result.reused.runs, result.total_usage.output_tokens) == (
            "Write. it: 2 copies",
            1,
            0,
        )


async def test_a_retry_runs_only_the_items_that_failed(team):
    tries = Counter()

    @agent
    async def flaky(ctx, prompt):
        await ctx.step("count", lambda: tries.update([prompt]))
        assert prompt != "b" or tries["b"] > 1
        return prompt

    async with team(fan_out("each: [a, b, c], agent: flaky, prompt: '{{ item }}'"), flaky) as sim:
        run = await sim.start("t")
        assert (await run.result()).error.field == "states.work"
        assert (await (await run.fork()).result()).value == ["a", "b", "c"]
        assert tries == {"a": 1, "b": 2, "c": 1}


async def test_a_rehearsal_tries_todays_file_with_the_recorded_answers(team, capsys):
    text = ASKING.replace("Send {{ draft }}?", "Send it?")
    async with team(text) as sim:
        run = await sim.start("t", "it")
        await answer(sim, 2)
        await run.result()
    async with team(text.replace("Write.", "Rhyme.")) as sim:
        rehearsal = await sim.handle(run.run_id).fork(rehearsal=True)
        await attend(rehearsal)
        assert (await rehearsal.result()).value == "Rhyme. it: 2 copies"
        assert "waiting for an answer" not in capsys.readouterr().err


async def test_a_budget_binds_the_whole_team_and_a_states_own_binds_its_child(team):
    async with team(LOOP) as sim:
        whole = (await sim.run("t", "good")).total_usage
        limit = (whole.input_tokens + whole.output_tokens) // 2
        result = await sim.run("t", "good", budget=Budget(max_tokens=limit))
        assert result.error.reason == "TOKEN_BUDGET"
        assert result.total_usage.input_tokens + result.total_usage.output_tokens <= limit
    async with team(LOOP.replace("Judge.", "Judge., budget: {max_tokens: 2}")) as sim:
        error = (await sim.run("t", "good")).error
        assert (error.reason, error.field) == ("TOKEN_BUDGET", "states.review")


async def test_a_tool_of_its_own_agent_waits_for_approval(team):
    paid = []

    @tool(approval=True)
    def refund(cents: int) -> str:
        """Pays."""
        paid.append(cents)
        return "paid"

    def clerk(request):
        return request.results[0] if request.results else testing.ToolCall("refund", {"cents": 5})

    text = "agents: {clerk: {instructions: Pay., tools: [refund]}}\n" + fan_out("agent: clerk, prompt: go")
    async with team(text, refund, model=clerk) as sim:
        run = await sim.start("t")
        await sim.advance()
        assert paid == []
        assert (await answer(sim)).agent == "t.clerk"
        assert ((await run.result()).value, paid) == ("paid", [5])


async def test_its_policy_holds_a_large_fan_out_and_a_cancel_stops_it(team):
    text = "spawn_policy: {hold_above_children: 1}\n" + fan_out(
        "each: [9, 9], agent: job, prompt: '{{ item }}', wait: any"
    )
    async with team(text) as sim:
        run = await sim.start("t")
        await events_until(run, "question_asked")
        await answer(sim)
        await sim.advance(1)
        await run.cancel()
        assert (await run.result()).status == Status.CANCELLED
        assert len(of_kind(await all_events(run), "cancelled")) == 3


async def test_a_fake_takes_the_place_of_its_own_agent(team):
    @agent(name="t.critic")
    async def lenient(ctx, prompt):
        return "ok"

    async with team(LOOP, lenient) as sim:
        assert (await sim.run("t", "bad")).value == "Write. bad 1"


async def test_only_a_parent_gives_instructions_and_only_under_its_own_name(team):
    @agent
    async def lead(ctx, name):
        return (await ctx.spawn(name, "it", instructions="Hum.")).value

    async with team(LOOP, lead, tenants={"acme": {"agents": ["t", "external"]}}) as sim:
        assert (await sim.run(lead, "lead.singer")).value == "Hum. it"
        for name in ("general", "t.writer"):
            assert (await sim.run(lead, name)).error.field == "spec.instructions"
        with pytest.raises(InvalidRequest):
            await sim.start("general", "it", instructions="Hum.")
        acme = sim.as_user("acme", "ann")
        assert (await acme.run("t", "good")).value == "Write. good 2"
        driven = await acme.start("external")
        [child] = (await driven.spawn([Spec("external.mine", "it", instructions="Hum.")])).children
        assert child.error.reason == "FORBIDDEN"


async def test_no_caller_gives_instructions_to_a_child_of_a_team(team):
    async with team(ASKING, tenants={"acme": {"agents": ["t"]}}) as sim:
        run = await sim.as_user("acme", "ann").start("t", "it")
        await sim.advance()
        with pytest.raises(RuntreeError, match="driven from outside"):
            await run.spawn([Spec("t.mine", "it", instructions="Hum.")])


async def test_a_fan_out_keeps_to_the_teams_own_max_children(team):
    text = "spawn_policy: {max_children: 2}\n" + fan_out("each: [a, b, c], agent: job, prompt: '{{ item }}'")
    async with team(text) as sim:
        assert (await sim.run("t")).value == ["a", "b", "c"]


async def test_null_leaves_an_option_out_and_empty_instructions_are_named(team):
    state = "agent: own, prompt: it, model: null, tools: null, budget: null, output_schema: null"
    async with team("agents: {own: {instructions: '{{ input }}'}}\n" + fan_out(state)) as sim:
        assert (await sim.run("t", "Hum.")).value == "Hum. it"
        assert str((await sim.run("t")).error) == "states.work: the instructions of own are empty"


async def test_the_estimate_for_its_own_agent_rests_on_that_agents_past(team):
    async with team(LOOP) as sim:
        are_bounds = []
        for _ in range(2):
            run = await sim.start("t", "good")
            await run.result()
            await anext(aiter(sim.list_runs()))  # It brings the read model up to date.
            are_bounds.append(of_kind(await all_events(run), "announced")[0].announced.estimate.upper_bound)
        assert are_bounds == [True, False]
