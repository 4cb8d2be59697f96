"""Durable() runs through deploys, retries, rests and cancels, on servers in this process."""

import asyncio
import gc
import itertools
import shutil
import sys
import time
import uuid
import warnings
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import pytest
from pydantic import Field
from pydantic_ai import (
    Agent,
    DeferredToolRequests,
    DeferredToolResults,
    FunctionToolset,
    ModelRequest,
    ModelResponse,
    RunContext,
    SystemPromptPart,
    TextPart,
    Tool,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
    WrapperToolset,
)
from pydantic_ai.capabilities import AbstractCapability, durable_operation
from pydantic_ai.models import StreamedResponse
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai.toolsets import DynamicToolset

import runtree
from runtree import Status, adapters
from runtree.pydantic_ai import Durable
from runtree.replay import impasses
from runtree.testing import serve
from tests.support.provider import Provider, Reply
from tests.support.waiting import events_until, eventually, kind

pytestmark = pytest.mark.slow

EIGHT = list("01234567")


def obediently(request):
    """For `tag a b,c` it calls `use` with a, then with b and c, and says the tag and the results."""
    turns = request.said("user")[-1].split()[1:]
    done = len(list(itertools.takewhile(lambda m: m["role"] != "user", request.body["messages"][::-1])))
    for turn in turns:
        if done == 0:
            return Reply(calls=[("use", {"what": what}) for what in turn.split(",")])
        done -= 1 + len(turn.split(","))
    return " ".join([request.said("user")[-1].split()[0], *request.said("tool")])


class Stage:
    """`deploy` counts the servers that came before, so that the code can change."""

    def __init__(self, db, provider):
        self.db, self.provider, self.deploy, self.used = db, provider, 0, []
        self.openai = OpenAIProvider(base_url=provider.url, api_key="none")

    def agent(self, *capabilities, handler=None, **options):
        model = OpenAIChatModel("fake", provider=self.openai, settings={"max_tokens": 100})
        options = options if "toolsets" in options else {"tools": [self.use], **options}
        return Agent(model, capabilities=[*capabilities, Durable(event_stream_handler=handler)], **options)

    def use(self, what: str) -> str:
        self.used.append(what)
        return what.upper()

    def dawdle(self, n):
        """In a thread. Eight that do so come out in one order, and after a deploy in the opposite one."""
        time.sleep(0.01 * (8 - int(n) if self.deploy else int(n)))

    def tell_the_time(self, run: RunContext):
        self.dawdle(run.prompt[0])
        return f"It is {time.time_ns()}."

    @asynccontextmanager
    async def serving(self, code, **settings):
        @runtree.agent
        async def subject(ctx, prompt):
            return await code(ctx)

        async with serve(subject, db=self.db, **settings) as client:
            yield client
        self.deploy += 1

    async def replayed(self, code):
        """What the code gives before a deploy and after it, or in place of the second why it is parked."""
        answers = []

        async def then_wait(ctx):
            answers.append(await code(ctx))
            await ctx.receive("on")

        async with self.serving(then_wait) as client:
            await events_until(run := await client.start("subject"), "receiving")
        before = len(self.provider.requests), len(self.used)
        async with self.serving(then_wait) as client:
            await (run := client.handle(run.run_id)).send(topic="on")
            async for event in run.events():
                if kind(event) == "parked":
                    answers.append(event.parked.error.message)
                    break
        assert (len(self.provider.requests), len(self.used)) == before
        return answers


@pytest.fixture(scope="module")
def provider():
    with Provider() as started:
        yield started


@pytest.fixture
async def stage(sqlite, provider, monkeypatch):
    monkeypatch.setattr(impasses, "STUCK_SECONDS", 1)
    provider.script, provider.requests = obediently, []
    stage = Stage(sqlite, provider)
    yield stage
    await stage.openai.client.close()


async def by_run(agent, prompt, **options):
    return (await agent.run(prompt, **options)).output


async def by_stream(agent, prompt):
    async with agent.run_stream(prompt) as result:
        return await result.get_output()


async def by_iter(agent, prompt):
    async with agent.iter(prompt) as run:
        async for _ in run:
            pass
    return run.result.output


async def by_events(agent, prompt):
    async with agent.run_stream_events(prompt) as events:
        return [event async for event in events][-1].result.output


WAYS = [by_run, by_stream, by_iter, by_events]


@pytest.mark.parametrize("way", WAYS)
async def test_eight_runs_whose_instructions_tell_the_time_keep_their_answers(stage, way):
    agent = stage.agent(instructions=stage.tell_the_time)
    answers = await stage.replayed(lambda ctx: asyncio.gather(*(way(agent, f"{n} a,b") for n in EIGHT)))
    assert answers == [[f"{n} A B" for n in EIGHT]] * 2


async def test_runs_with_one_prompt_and_other_deps_keep_their_answers(stage):
    stage.provider.script = lambda request: request.said("system")[0][0]

    def instructions(run: RunContext):
        stage.dawdle(run.deps)
        return f"{run.deps} at {time.time_ns()}"

    agent = stage.agent(instructions=instructions)
    answers = await stage.replayed(lambda ctx: asyncio.gather(*(by_run(agent, "Go.", deps=n) for n in EIGHT)))
    assert answers == [EIGHT] * 2


async def test_runs_that_differ_only_in_their_deps_park_if_they_change_places(stage):
    agent = stage.agent()

    async def code(ctx):
        users = ["bob", "ann"] if stage.deploy else ["ann", "bob"]
        return await asyncio.gather(*(by_run(agent, "Go.", deps={"user": user}) for user in users))

    assert "come in another order" in (await stage.replayed(code))[1]


async def test_runs_with_one_prompt_whose_deps_tell_the_day_go_on(stage):
    agent = stage.agent()

    async def code(ctx):
        days = ["Tuesday", "Tuesday"] if stage.deploy else ["Monday", "Tuesday"]
        return [await by_run(agent, "Go.", deps=day) for day in days]

    assert await stage.replayed(code) == [["Go.", "Go."]] * 2


async def test_runs_that_one_task_drives_at_once_keep_their_answers(stage):
    agent = stage.agent(instructions=stage.tell_the_time)

    async def finish(run):
        async for _ in run:
            pass
        return run.result.output

    async def code(ctx):
        async with agent.iter("0 a") as first, agent.iter("7 a") as second:
            return await asyncio.gather(finish(first), finish(second))

    assert await stage.replayed(code) == [["0 A", "7 A"]] * 2


@pytest.mark.parametrize("said_as", ["instructions", "system_prompt"])
@pytest.mark.parametrize("then", [("kind", "harsh"), ("harsher", "kinder")])
async def test_judges_of_one_prompt_may_be_edited_but_park_if_they_change_places(stage, said_as, then):
    stage.provider.script = lambda request: request.said("system")[0]

    async def code(ctx):
        judges = [stage.agent(**{said_as: each}) for each in (then if stage.deploy else ("harsh", "kind"))]
        return await asyncio.gather(*(by_run(judge, "Go.") for judge in judges))

    before, after = await stage.replayed(code)
    assert before == ["harsh", "kind"]
    assert "come in another order" in after if then[0] == "kind" else after == before


async def test_judges_that_follow_each_other_park_too_if_they_change_places(stage):
    async def code(ctx):
        judges = ("kind", "harsh") if stage.deploy else ("harsh", "kind")
        return [await by_run(stage.agent(instructions=each), "Go.") for each in judges]

    assert "come in another order" in (await stage.replayed(code))[-1]


async def test_a_rehearsal_gets_each_recorded_read_and_then_the_last_whatever_the_model_has_said(stage):
    counter, rounds = itertools.count(), 2

    async def code(ctx):
        read = []
        for _ in range(rounds):
            read.append(await adapters.step("list", lambda: next(counter), reads="the tools"))
            await by_run(stage.agent(), "Go.")
        return read

    async with stage.serving(code) as client:
        original, rounds = await client.run("subject"), 3
        result = await (await client.handle(original.run_id).fork(rehearsal=True)).result()
    assert (result.error, result.structured, next(counter)) == (None, [0, 1, 1], 2)


async def test_a_rehearsal_takes_an_mcp_servers_tools_from_the_record_and_does_not_start_it(stage, tmp_path):
    transports = pytest.importorskip("fastmcp.client.transports")
    from pydantic_ai.mcp import MCPToolset

    server = shutil.copy(Path(__file__).parents[1] / "support/mcp_server.py", tmp_path)
    stage.provider.script = lambda request: (
        Reply(calls=[("pid", {})]) if request.turn == 1 and request.body.get("tools") else "Done."
    )

    async def code(ctx):
        notes = MCPToolset(
            transports.StdioTransport(sys.executable, [server], keep_alive=False),
            id="notes",
            include_instructions=True,
            init_timeout=60,
        )
        return [await by_run(stage.agent(toolsets=toolsets), "Go.") for toolsets in ([], [notes])]

    async with stage.serving(code) as client:
        original = await client.run("subject")
        Path(server).unlink()
        result = await (await client.handle(original.run_id).fork(rehearsal=True)).result()
    assert (original.error, result.error, result.structured) == (None, None, ["Done."] * 2)


async def test_edits_to_instructions_tools_settings_and_deps_park_nothing(stage):
    async def code(ctx):
        def use(what: str, key: Annotated[str, Field(default_factory=lambda: uuid.uuid4().hex)]):
            return stage.use(what)

        edit = f"Edit {stage.deploy}."
        agent = stage.agent(
            instructions=edit,
            system_prompt=edit,
            tools=[Tool(use, description=edit), *[Tool(use, name="new")] * stage.deploy],
            model_settings={"temperature": stage.deploy},
        )
        first = await agent.run("first a a", deps=uuid.uuid4())  # The provider gives both calls one id.
        return first.output, await by_run(agent, "second b", message_history=first.all_messages())

    assert await stage.replayed(code) == [("first A A", "second A A B")] * 2


def history(said):
    """With fresh ids and times."""
    asked = ToolCallPart("use", {"what": "x"})
    return [
        ModelRequest([SystemPromptPart(f"It is {time.time_ns()}.")]),
        ModelRequest([UserPromptPart(said)]),
        ModelResponse([asked]),
        ModelRequest([ToolReturnPart("use", "X", asked.tool_call_id)]),
        ModelResponse([TextPart("Done.")]),
    ]


async def test_a_history_that_is_made_anew_is_the_same_input(stage):
    agent = stage.agent()
    answers = await stage.replayed(lambda ctx: by_run(agent, "Go.", message_history=history("Hello.")))
    assert answers == ["Go. X"] * 2


@pytest.mark.parametrize("changed", ["prompt", "history"])
async def test_a_changed_input_parks_the_run_and_names_the_line(stage, changed):
    agent = stage.agent()

    async def code(ctx):
        given = {"prompt": "Go.", "history": "Hello.", changed: f"Edit{stage.deploy}"}
        return (await agent.run(given["prompt"], message_history=history(given["history"]))).output

    line = code.__code__.co_firstlineno + 2
    assert f"`input` has changed (at test_pydantic_ai_replay.py:{line})" in (await stage.replayed(code))[1]


@pytest.mark.parametrize("edited", [False, True])
async def test_the_results_of_deferred_calls_are_input_too(stage, edited):
    agent = stage.agent(
        tools=[Tool(stage.use, requires_approval=True)], output_type=[str, DeferredToolRequests]
    )

    async def code(ctx):
        first = await agent.run("Go. a")
        verdict = not (edited and stage.deploy)
        results = DeferredToolResults(
            approvals={each.tool_call_id: verdict for each in first.output.approvals}
        )
        return await by_run(agent, None, message_history=first.all_messages(), deferred_tool_results=results)

    before, after = await stage.replayed(code)
    assert before == "Go. A"
    assert "no longer matches" in after if edited else after == before


async def test_tools_that_race_keep_their_validations_events_and_results(stage):
    async def handler(run, events):
        stage.used += [type(event).__name__ async for event in events]

    def prepare(run, tool):
        stage.dawdle(run.prompt[0])
        return tool

    def validate(run, what):
        stage.used.append(f"checked {what}")

    tool = Tool(stage.use, args_validator=validate, prepare=prepare)
    listed = DynamicToolset(lambda run: stage.used.append("listed") or FunctionToolset([tool]), id="dynamic")
    agents = [stage.agent(handler=handler, toolsets=[listed]), stage.agent(handler=handler, tools=[tool])]

    async def code(ctx):
        return await asyncio.gather(*(by_run(agents[int(n) % 2], f"{n} a{n},b{n}") for n in EIGHT))

    assert await stage.replayed(code) == [[f"{n} A{n} B{n}" for n in EIGHT]] * 2
    assert {"listed", "checked a0", "checked b7", "FunctionToolResultEvent"} <= set(stage.used)


async def test_agents_and_steps_in_tools_that_race_stay_with_their_tool_call(stage):
    numbers, inner = itertools.count(), stage.agent()
    stage.provider.script = lambda r: str(next(numbers)) if r.prompt == "Draw." else obediently(r)

    async def use(run: RunContext, what: str):
        await asyncio.to_thread(stage.dawdle, what)
        return await by_run(inner, "Draw."), await run.deps.step("draw", lambda: uuid.uuid4().hex)

    agent = stage.agent(tools=[Tool(use, durable=False)])

    async def code(ctx):
        messages = (await agent.run("Go. 0,7", deps=ctx)).all_messages()
        return [part.content for part in messages[2].parts]

    before, after = await stage.replayed(code)
    assert (after, before[0] != before[1]) == (before, True)


async def test_calls_that_a_toolset_makes_itself_are_known_by_their_arguments(stage):
    results = []

    class Spreading(WrapperToolset):
        async def call_tool(self, name, tool_args, ctx, tool):
            async def one(n):
                await asyncio.to_thread(stage.dawdle, n)
                return await self.wrapped.call_tool(name, {"what": n}, ctx, tool)

            results.append(await asyncio.gather(*map(one, EIGHT)))

    agent = stage.agent(toolsets=[Spreading(FunctionToolset([stage.use], id="inner"))])
    await stage.replayed(lambda ctx: by_run(agent, "Go. a"))
    assert results == [EIGHT] * 2


async def test_a_capabilitys_operations_stay_with_their_run_also_before_it_begins(stage):
    @dataclass
    class Recalling(AbstractCapability):
        id: str = "memory"

        @durable_operation(name="recall")
        async def recall(self, ctx: RunContext, topic: str) -> str:
            return stage.use(f"{ctx.prompt}{topic}")

        async def wrap_run(self, ctx, *, handler):
            await asyncio.to_thread(stage.dawdle, ctx.prompt)
            assert await self.recall(ctx, "x") == f"{ctx.prompt}X"
            return await handler()

        async def before_model_request(self, ctx, request_context):
            for topic in "zy" if stage.deploy else "yz":
                assert await self.recall(ctx, topic) == f"{ctx.prompt}{topic.upper()}"
            return request_context

    agent = stage.agent(Recalling())
    assert (
        await stage.replayed(lambda ctx: asyncio.gather(*(by_run(agent, n) for n in "07")))
        == [["0", "7"]] * 2
    )


async def test_a_retry_of_eight_runs_pays_only_for_the_one_that_failed(stage):
    agent = stage.agent(instructions=stage.tell_the_time)

    async def code(ctx):
        runs = [asyncio.create_task(by_run(agent, f"{n} a b,c")) for n in EIGHT]
        await asyncio.wait(runs)
        return await asyncio.gather(*runs)

    stage.provider.script = lambda request: (
        Reply(status=400) if request.prompt[0] == "0" else obediently(request)
    )
    async with stage.serving(code) as client:
        run = await client.start("subject")
        assert (await run.result()).status == Status.FAILED
        stage.provider.script, stage.provider.requests, stage.used = obediently, [], []
        result = await (await run.fork()).result()
    assert result.structured == [f"{n} A B C" for n in EIGHT]
    assert ([request.prompt[0] for request in stage.provider.requests], len(stage.used)) == (["0"] * 3, 3)


async def test_a_retry_asks_again_after_a_changed_outcome_and_a_tool_keeps_its_key(stage):
    keys = []

    def use(run: RunContext, what: str):
        keys.append(run.deps.step_key)
        if not stage.deploy:
            raise OSError("down")
        return what

    def rate():
        if not stage.deploy:
            raise OSError("down")
        return "2"

    async def code(ctx):
        try:
            told = await ctx.step("rate", rate)
        except OSError:
            told = "unknown"
        answer = await by_run(stage.agent(instructions=told), "Rate?")
        return answer, await by_run(stage.agent(tools=[use]), "Go. a", deps=ctx)

    stage.provider.script = lambda r: r.said("system")[0] if r.prompt == "Rate?" else obediently(r)
    async with stage.serving(code) as client:
        run = await client.start("subject")
        assert (await run.result()).status == Status.FAILED
        stage.deploy += 1
        assert (await (await run.fork()).result()).structured == ["2", "Go. a"]
    assert (len(keys), len(set(keys))) == (2, 1)


class Interrupted:
    """A run in the middle of two tools, which wait in a step or for a message, or of a reply."""

    def __init__(self, stage, way, where, in_branch=False):
        self.seen, self._stage, self._way, self._in_branch = [], stage, way, in_branch

        async def use(what: str):
            self.seen.append("waiting")
            if where == "message":
                return (await self._ctx.receive(what)).text
            return what if stage.deploy else await asyncio.Future()

        self._agent = stage.agent(tools=[Tool(use, durable=where != "message")])
        if where == "reply":
            stage.provider.script = lambda r: obediently(r) if stage.deploy else Reply("So far", then="hang")
        self.reached = {"reply": ["output_delta"], "message": ["receiving", 2]}.get(where)

    async def __call__(self, ctx):
        self._ctx = ctx
        return (await asyncio.gather(self._code(ctx)))[0] if self._in_branch else await self._code(ctx)

    async def _code(self, ctx):
        try:
            return await self._way(self._agent, "Go. a,b")
        except asyncio.CancelledError:
            self.seen.append("cancelled")
            raise
        except BaseException as raised:
            self.seen.append(type(raised).__name__)
            raise
        finally:
            await ctx.step("release", lambda: self.seen.append("released"))

    async def start(self, client):
        run = await client.start("subject")
        await (events_until(run, *self.reached) if self.reached else eventually(lambda: self.seen[1:]))
        self.seen.clear()
        return run


@pytest.fixture
async def leaves_nothing(stage, caplog):
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        yield
        await eventually(lambda: len(asyncio.all_tasks()) == 1, 5)
        gc.collect()
    logged = [record.getMessage() for record in caplog.get_records("call") + caplog.records]
    assert (logged, [str(each.message) for each in warned]) == ([], [])


@pytest.mark.parametrize("in_branch", [False, True])
@pytest.mark.parametrize("way", WAYS)
async def test_a_rest_is_no_cancel_and_leaves_nothing_behind(stage, leaves_nothing, way, in_branch):
    code = Interrupted(stage, way, "message", in_branch)
    async with stage.serving(code, rest_after_seconds=0.2) as client:
        run = await code.start(client)
        assert await eventually(lambda: code.seen) == ["Evicted"]
        for topic in "ab":
            await run.send(topic * 2, topic=topic)
        assert (await run.result()).final_text == "Go. aa bb"
    assert (code.seen.count("released"), "cancelled" in code.seen) == (1, False)


@pytest.mark.parametrize("where", ["tools", "reply"])
@pytest.mark.parametrize("way", WAYS)
async def test_a_move_is_no_cancel_and_leaves_nothing_behind(stage, leaves_nothing, way, where):
    code = Interrupted(stage, way, where)
    async with stage.serving(code) as client:
        run = await code.start(client)
    assert await eventually(lambda: code.seen) == ["Evicted"]
    await eventually(lambda: where != "reply" or stage.provider.requests[0].aborted)
    async with stage.serving(code) as client:
        assert (await client.handle(run.run_id).result()).final_text == "Go. a b"
    assert code.seen.count("released") == 1


@pytest.mark.parametrize("where", ["tools", "reply", "message"])
@pytest.mark.parametrize("way", WAYS)
async def test_a_cancel_runs_the_last_step_once_and_leaves_nothing_behind(stage, leaves_nothing, way, where):
    code = Interrupted(stage, way, where)
    async with stage.serving(code) as client:
        await (run := await code.start(client)).cancel()
        result = await run.result()
        assert (result.status, result.cleanup_skipped) == (Status.CANCELLED, False)
        await eventually(lambda: where != "reply" or stage.provider.requests[0].aborted)
    assert code.seen == ["cancelled", "released"]


@pytest.mark.parametrize("way", WAYS)
async def test_a_cancel_after_a_rest_runs_the_last_step_once(stage, leaves_nothing, way):
    code = Interrupted(stage, way, "message")
    async with stage.serving(code, rest_after_seconds=0.2) as client:
        run = await code.start(client)
        await eventually(lambda: code.seen)
        await run.cancel()
        assert not (await run.result()).cleanup_skipped
    assert code.seen == ["Evicted", "waiting", "waiting", "cancelled", "released"]


async def test_a_park_is_no_cancel_and_leaves_nothing_behind(stage, leaves_nothing):
    code = Interrupted(stage, lambda agent, prompt: by_run(agent, f"{stage.deploy}{prompt}"), "tools")
    async with stage.serving(code) as client:
        run = await code.start(client)
    async with stage.serving(code) as client:
        await events_until(client.handle(run.run_id), "parked")
        await eventually(lambda: code.seen[1:])
    assert code.seen == ["Evicted"] * 2


def test_a_stream_still_has_the_private_method_through_which_its_text_is_heard():
    assert "_get_event_iterator" in StreamedResponse.__abstractmethods__
