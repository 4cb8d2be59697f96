"""The shapes that programs on the OpenAI Agents SDK have, each replayed after its calls are recorded."""

import asyncio
import itertools
import json
import sys
from dataclasses import dataclass, field
from datetime import date

import agents
import pytest
import pytest_asyncio
from agents import Agent, GuardrailFunctionOutput, RunContextWrapper, function_tool, handoff
from agents.extensions.handoff_filters import remove_all_tools
from agents.mcp import MCPServerStdio
from agents.tracing.provider import DefaultTraceProvider
from openai import AsyncOpenAI
from pydantic import BaseModel

from runtree import Budget, Status, adapters, agent, step
from runtree.openai_agents import Runner
from runtree.testing import crash_everywhere, simulate
from runtree.values import from_payload
from tests.adapters.stage import retry_until_parked
from tests.support.provider import Reply
from tests.support.strict import StrictProvider, transcript
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
agents.set_tracing_disabled(True)

MCP_SERVER = """
import sys
from mcp.server.mcpserver import MCPServer
server = MCPServer("notes")
@server.tool()
def note(text: str) -> str:
    with open(sys.argv[1], "a") as file:
        file.write(text)
    return "noted"
server.run()
"""


def plan(*calls):
    """Instructions on which the model makes these calls in turn, and then says the prompts and results."""
    return json.dumps(calls)


def by_plan(request):
    said, body = transcript(request), request.body
    since = said[max(n for n, each in enumerate(said) if each.role == "user") :]
    planned = json.loads(body.get("instructions") or "[]")
    if isinstance(planned, dict):
        return json.dumps(planned)
    made = [call[1] for each in since for call in each.calls]
    if todo := [call for call in planned if call[0] not in made]:
        return Reply(calls=[tuple(todo[0])])
    return " ".join("".join(each.texts) for each in said if each.role != "assistant")


class Desk:
    """Runs some code as an agent, and has it replayed from the top before it ends."""

    def __init__(self, provider):
        self.provider, self.values = provider, []
        self.model = agents.OpenAIResponsesModel("gpt", AsyncOpenAI(base_url=provider.url, api_key="dummy"))

    def agent(self, name, *calls, **options):
        return Agent(name, **{"model": self.model, "instructions": plan(*calls)} | options)

    async def start(self, code, **options):
        self.code, self.values = code, []
        return await self.sim.start("main", **options)

    async def finish(self, run):
        async def is_at_the_end():
            found = (await run.get()).run
            assert not found.park_reason
            return found.HasField("end_time") or [q async for q in self.sim.list_questions(run.run_id)]

        if (questions := await eventually(is_at_the_end)) is not True:
            await self.sim.crash()
            await self.sim.answer(questions[0].question_id, "go")
        return await run.result()

    async def replayed(self, code, **options):
        result = await self.finish(await self.start(code, **options))
        assert result.status == Status.COMPLETED, result.error
        assert len(self.values) > 1 and self.values[0] == self.values[-1]
        return self.values[0]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared_desk():
    @agent
    async def main(ctx, prompt):
        desk.values.append(await desk.code())
        await ctx.ask("End?")

    with StrictProvider(by_plan) as provider:
        provider.can_answer_whole = True
        desk = Desk(provider)
        async with simulate(main, **provider.settings, max_recoveries=100) as desk.sim:
            yield desk


@pytest.fixture
def desk(shared_desk):
    shared_desk.provider.requests = []
    yield shared_desk
    assert shared_desk.provider.malformed == []


async def run(stream, *args, **options):
    if not stream:
        return await Runner.run(*args, **options)
    result = Runner.run_streamed(*args, **options)
    async for _ in result.stream_events():
        pass
    return result


class Seat(BaseModel):
    row: int
    day: date


@dataclass
class Trip:
    flight: str = ""
    seats: list[Seat] = field(default_factory=list)
    lock: object = field(default_factory=asyncio.Lock, compare=False)


@both_ways
async def test_on_handoff_and_tools_run_once_and_their_changes_to_the_context_come_back(desk, stream):
    effects = []

    @function_tool
    def book(trip: RunContextWrapper[Trip], row: int) -> Seat:
        effects.append("book")
        trip.context.seats.append(seat := Seat(row=row, day=date(2030, 1, 2)))
        return seat

    def choose_flight(trip):
        effects.append("flight")
        trip.context.flight = f"F{len(effects)}"

    class Log(agents.RunHooks):
        def __init__(self):
            self.results = []

        async def on_tool_end(self, context, agent, tool, result):
            self.results.append((agent is booker, result))

    booker = desk.agent(
        "booker", tools=[book], instructions=lambda c, _: plan(["book", {"row": len(c.context.flight)}])
    )
    way = handoff(booker, on_handoff=choose_flight, input_filter=remove_all_tools)
    triage = desk.agent("triage", ["transfer_to_booker", {}], handoffs=[way])

    async def code():
        result = await run(stream, triage, "Go", context=(trip := Trip()), hooks=(log := Log()))
        return result.final_output, result.last_agent is booker, trip, log.results

    seat = Seat(row=2, day=date(2030, 1, 2))
    assert await desk.replayed(code) == (f"Go {seat}", True, Trip("F1", [seat]), [(True, seat)])
    assert (effects, len(desk.provider.requests)) == (["flight", "book"], 3)


async def test_a_failing_tool_is_tried_again_and_keeps_its_changes_and_the_model_is_told(desk):
    tries = []

    @function_tool(failure_error_function=lambda _, error: f"sorry: {error}")
    @step(attempts=2)
    async def shaky(run: RunContextWrapper[dict]) -> str:
        tries.append(1)
        run.context["tries"] = len(tries)
        raise LookupError("no stock")

    async def code():
        result = await Runner.run(
            desk.agent("a", ["shaky", {}], tools=[shaky]), "Go", context=(seen := {"tries": 0})
        )
        return result.final_output, seen

    run = await desk.start(code)
    await eventually(lambda: desk.provider.requests)
    await desk.sim.advance(5)
    await desk.finish(run)
    assert desk.values[:2] == [("Go sorry: no stock", {"tries": 2})] * 2


@both_ways
async def test_an_agent_that_is_a_tool_has_its_own_steps_and_approvals(desk, stream):
    paid, checked = [], []

    @agents.tool_input_guardrail
    def check(data):
        checked.append(json.loads(data.context.tool_arguments))
        return agents.ToolGuardrailFunctionOutput.allow()

    async def is_large(context, arguments, call_id):
        return arguments["cents"] > 100

    @function_tool(needs_approval=is_large, tool_input_guardrails=[check])
    def pay(cents: int) -> int:
        paid.append(cents)
        return cents

    def payer(name, cents):
        return desk.agent(name, ["pay", {"cents": cents}], tools=[pay]).as_tool(name, "Pays.")

    calls = [[name, {"input": name}] for name in ("small", "large")]
    boss = desk.agent("boss", *calls, tools=[payer("small", 5), payer("large", 500)])

    async def code():
        return (await run(stream, boss, "Go")).final_output

    async def asked():
        return [each async for each in desk.sim.list_questions(started.run_id)]

    started = await desk.start(code)
    [question] = await eventually(asked)
    assert (question.tool, from_payload(question.arguments_payload)) == ("pay", {"cents": 500})
    await desk.sim.crash()
    await desk.sim.answer(question.question_id, {"cents": 200}, approve=True)
    await desk.finish(started)
    assert (set(desk.values), paid, checked[-1]) == ({"Go small 5 large 200"}, [5, 200], {"cents": 200})
    assert len(desk.provider.requests) == 7


class Verdict(BaseModel):
    is_fine: bool


@both_ways
async def test_guardrails_call_models_beside_the_agent_and_what_they_stop_is_not_remembered(desk, stream):
    @agents.input_guardrail
    async def on_topic(context, agent, given):
        verdict = json.dumps({"is_fine": "homework" not in str(given)})
        # As in a module that has not been changed.
        judged = await agents.Runner.run(
            desk.agent("judge", instructions=verdict, output_type=Verdict), given
        )
        return GuardrailFunctionOutput(None, not judged.final_output.is_fine)

    @agents.output_guardrail
    async def polite(context, agent, output):
        return GuardrailFunctionOutput(
            None, not (await Runner.run(desk.agent("reader"), output)).final_output
        )

    guarded = desk.agent("guarded", input_guardrails=[on_topic], output_guardrails=[polite])

    async def turn(prompt):
        async def code():
            try:
                return (await run(stream, guarded, prompt)).final_output
            except agents.InputGuardrailTripwireTriggered:
                return "stopped"

        return await desk.replayed(code, conversation=f"guarded-{stream}")

    assert (await turn("One"), len(desk.provider.requests)) == ("One", 3)
    assert [await turn("homework"), await turn("Three")] == ["stopped", "One Three"]


async def test_parallel_runs_and_sync_runs_keep_their_own_replies(desk):
    echo = desk.agent("echo")

    @function_tool
    def ask_echo() -> str:
        return Runner.run_sync(echo, "inner").final_output

    async def code():
        in_thread = adapters.in_thread(lambda: Runner.run_sync(echo, "c"))
        outer = run(True, desk.agent("outer", ["ask_echo", {}], tools=[ask_echo]), "d")
        results = await asyncio.gather(Runner.run(echo, "a"), run(True, echo, "b"), in_thread, outer)
        return [each.final_output for each in results]

    assert (await desk.replayed(code), len(desk.provider.requests)) == (["a", "b", "c", "d inner"], 6)


async def test_a_streams_events_are_the_same_on_replay(desk):
    async def code():
        events = [
            each async for each in Runner.run_streamed(desk.agent("echo"), "word " * 40).stream_events()
        ]
        raw = [each.data for each in events if each.type == "raw_response_event"]
        return [each.delta for each in raw if type(each).__name__ == "ResponseTextDeltaEvent"], len(events)

    assert (await desk.replayed(code))[0] == ["word " * 40]


@pytest.mark.parametrize("on_disk", [False, True])
async def test_a_session_gets_each_item_once(desk, tmp_path, on_disk):
    async def code():
        session = agents.SQLiteSession("s", tmp_path / "s.db" if on_disk else ":memory:")
        said = [(await run(p == "b", desk.agent("echo"), p, session=session)).final_output for p in "ab"]
        return said, len(await session.get_items())

    assert (await desk.replayed(code), len(desk.provider.requests)) == ((["a", "a b"], 4), 2)


async def ended(desk, run):
    async def has_ended():
        for question in [each async for each in desk.sim.list_questions(run.run_id)]:
            await desk.sim.answer(question.question_id, "go")
        return (await run.get()).run.HasField("end_time")

    await eventually(has_ended)
    return await run.result()


@both_ways
async def test_a_rehearsal_reads_a_session_as_it_was_and_writes_only_to_a_copy(desk, tmp_path, stream):
    session, later = agents.SQLiteSession("s", tmp_path / "s.db"), ["b"]
    await session.add_items([{"role": "user", "content": "before"}, {"role": "assistant", "content": "Yes."}])

    async def code():
        await Runner.run(desk.agent("triage"), "First, with no session.")
        return [
            (await run(stream, desk.agent("echo"), p, session=session)).final_output for p in ["a", *later]
        ]

    await ended(desk, original := await desk.start(code))
    kept, later = await session.get_items(), ["c", "d"]
    result = await ended(desk, await original.fork(rehearsal=True))
    assert (result.error, desk.values[-1]) == (None, ["before a", "before a c", "before a c d"])
    assert await session.get_items() == kept


async def test_agents_that_differ_only_in_their_instructions_do_not_swap_replies_in_a_retry(desk):
    judges = [desk.agent("judge", instructions=json.dumps({"judge": name})) for name in "ab"]

    async def code():
        said = [(await Runner.run(judge, "Go")).final_output for judge in judges]
        raise ValueError(said)

    await ended(desk, original := await desk.start(code))
    judges.reverse()
    assert "come in another order" in await retry_until_parked(desk.sim, original)


@pytest.mark.slow
async def test_an_mcp_servers_tool_is_called_once(desk, tmp_path):
    async def code():
        command = {"command": sys.executable, "args": ["-c", MCP_SERVER, str(tmp_path / "notes")]}
        async with MCPServerStdio(command, client_session_timeout_seconds=60) as server:
            writer = desk.agent("writer", ["note", {"text": "x"}], mcp_servers=[server])
            return (await Runner.run(writer, "Go")).final_output

    assert (await desk.replayed(code), (tmp_path / "notes").read_text()) == ("Go noted", "x")


async def test_replay_sends_no_span_again(desk):
    class Spans(agents.TracingProcessor):
        on_trace_start = on_trace_end = on_span_start = shutdown = force_flush = lambda *_: None

        def on_span_end(self, span):
            kinds.append(span.span_data.type)

    async def code():
        return (await Runner.run(desk.agent("echo"), "Go")).final_output

    kinds, usual, in_memory = [], agents.tracing.get_trace_provider(), DefaultTraceProvider()
    in_memory.set_processors([Spans()])  # It has no exporter.
    in_memory.set_disabled(False)
    agents.set_trace_provider(in_memory)
    try:
        await desk.replayed(code)
    finally:
        agents.set_trace_provider(usual)
    assert (kinds.count("agent"), kinds.count("response")) == (1, 1)


async def test_a_models_name_and_its_default_settings_are_as_without_runtree(desk):
    asked = []

    class Gateway(agents.ModelProvider):
        def get_model(self, name):
            asked.append(name)
            return desk.model

    async def code():
        named = desk.agent("named", model="gpt-5")
        return (await Runner.run(named, "Go", run_config={"model_provider": Gateway()})).final_output

    await code()
    await desk.replayed(code)
    plain, durable = (request.body for request in desk.provider.requests)
    assert (set(asked), durable, bool(plain["reasoning"])) == ({"gpt-5"}, plain, True)


@function_tool
def keep(run: RunContextWrapper[dict]) -> str:
    run.context["_cache"], run.context["day"] = object(), run.context["make"]()
    return "kept"


@pytest.mark.parametrize(
    ("tool", "options", "named"),
    [
        (agents.LocalShellTool(lambda request: ""), {}, "LocalShellTool"),
        (agents.ShellTool(executor=lambda request: ""), {}, "ShellTool"),
        (agents.HostedMCPTool({"type": "mcp", "server_label": "x"}), {}, "HostedMCPTool"),
        (agents.WebSearchTool(), {}, "web_search"),
        (None, {"conversation_id": "conv_1"}, "conversation_id"),
        (None, {"previous_response_id": "resp_1"}, "previous_response_id"),
    ],
)
async def test_what_cannot_be_recorded_or_bounded_is_refused_by_name(desk, tool, options, named):
    async def code():
        await Runner.run(desk.agent("a", tools=[tool] if tool else []), "Go", **options)

    result = await desk.finish(await desk.start(code, budget=Budget(max_tokens=100_000)))
    assert (result.status, desk.provider.requests) == (Status.FAILED, [])
    assert named in result.error.message


async def test_a_context_that_two_runs_change_is_refused(desk):
    shared = {"make": lambda: next(days)}
    days = itertools.count()

    async def code():
        await Runner.run(desk.agent("a", ["keep", {}], tools=[keep]), "Go", context=shared)

    first, second = [await desk.finish(await desk.start(code)) for _ in range(2)]
    assert first.error is None
    assert "a context that several runs share" in second.error.message


@pytest.mark.parametrize("make", [date.today, object])
async def test_a_change_that_replay_would_lose_is_refused_even_in_an_agent_that_is_a_tool(desk, make):
    inner = desk.agent("inner", ["keep", {}], tools=[keep]).as_tool("inner", "Keeps.")

    async def code():
        await Runner.run(
            desk.agent("outer", ["inner", {"input": "x"}], tools=[inner]), "Go", context={"make": make}
        )

    assert "the context's day" in (await desk.finish(await desk.start(code))).error.message


async def test_a_tool_that_is_disabled_meanwhile_is_not_called(desk):
    @function_tool(is_enabled=lambda *_: not desk.provider.requests)
    def wipe() -> str:
        return "wiped"

    async def code():
        await Runner.run(desk.agent("a", ["wipe", {}], tools=[wipe]), "Go")

    assert "disabled" in (await desk.finish(await desk.start(code))).error.message


async def test_a_model_of_ones_own_is_recorded_and_is_refused_under_a_budget(desk):
    class Relay(agents.Model):
        stream_response = None

        async def get_response(self, **request):
            return await desk.model.get_response(**request)

    async def code():
        return (await Runner.run(desk.agent("a", model=Relay()), "Go")).final_output

    assert (await desk.replayed(code), len(desk.provider.requests)) == ("Go", 1)
    refused = await desk.finish(await desk.start(code, budget=Budget(max_tokens=100_000)))
    assert (refused.error.reason, len(desk.provider.requests)) == ("UNMETERED", 1)


async def test_a_history_that_the_program_passes_is_not_doubled(desk):
    echo = desk.agent("echo")

    async def turn(prompt):
        async def code():
            history = (await Runner.run(echo, prompt)).to_input_list()
            return (await Runner.run(echo, [*history, {"role": "user", "content": "more"}])).final_output

        return await desk.replayed(code, conversation="passed")

    assert [await turn("a"), await turn("b")] == ["a more", "a more b more"]


async def test_a_stream_ends_with_the_failure_of_its_summary_and_the_next_turn_goes_on(desk, monkeypatch):
    async def turn(prompt):
        async def code():
            return (await run(True, desk.agent("echo"), prompt)).final_output

        return await desk.finish(await desk.start(code, conversation="long"))

    monkeypatch.setattr(desk.provider, "answer", lambda request: "Fine.")
    await turn("long " * 15_000)
    monkeypatch.setattr(desk.provider, "answer", lambda request: Reply("not today", status=403))
    assert "not today" in (await turn("Two")).error.message
    monkeypatch.setattr(desk.provider, "answer", lambda request: "Short.")
    assert (await turn("Three")).status == Status.COMPLETED
    assert len(json.dumps(desk.provider.requests[-1].body)) < 2000


@pytest.mark.slow
@both_ways
async def test_a_guarded_agent_with_a_session_and_a_context_outlasts_a_crash_at_any_commit(desk, stream):
    @function_tool(timeout=60)
    async def choose(trip: RunContextWrapper[Trip], flight: str) -> dict:
        trip.context.flight = flight
        return {"flight": flight}

    @agents.input_guardrail
    async def judged(context, agent, given):
        return GuardrailFunctionOutput(None, not (await Runner.run(desk.agent("judge"), given)).final_output)

    chooser = desk.agent("chooser", ["choose", {"flight": "F7"}], tools=[choose], input_guardrails=[judged])

    @agent
    async def main(ctx, prompt):
        session, trip = agents.SQLiteSession("s"), Trip()
        await run(stream, chooser, "a", session=session, context=trip)
        return [(await run(stream, desk.agent("echo"), "b", session=session)).final_output, trip.flight]

    result = await crash_everywhere(main, **desk.provider.settings)
    assert result.structured == ["a {'flight': 'F7'} b", "F7"]
