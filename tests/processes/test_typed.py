"""Annotations as schemas, on any host."""

import re
import subprocess
import sys
from datetime import date
from pathlib import Path

import pytest

from runtree import InvalidRequest, Spec, WrongState
from runtree.values import from_payload, from_struct
from tests.host_agents.passing import PDF, scanner
from tests.host_agents.shaped import (
    Job,
    Verdict,
    appraise,
    first_day,
    loose,
    maybe,
    panel,
    parrot,
    unresolved,
)
from tests.support.server import runtree
from tests.support.talk import questions
from tests.support.waiting import events_until

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def host(new_host):
    with new_host() as host:
        yield host


@pytest.fixture
async def client(host):
    async with host.client() as client:
        yield client


async def test_a_typed_agent_takes_and_gives_its_annotations(client):
    job, verdict = Job(path="ab", dueOn=date(2031, 5, 6)), Verdict("AB", date(2031, 5, 6), {2})
    assert (await client.run(appraise, job)).value == verdict
    run = await client.start(appraise, job)
    assert (await run.result()).value == (await (await run.fork()).result()).value == verdict
    node = {"on": date(2000, 1, 1), "below": [{"on": date(2002, 2, 2)}]}
    assert (await client.run(first_day, node)).value == date(2002, 2, 2)
    assert [(await client.run(maybe, Job(path=p))).value for p in ("a", "", "none")] == ["a", "", None]
    by_name = await client.run("appraise", params={"path": "ab"})
    assert by_name.value == by_name.structured == {"text": "AB", "due": "2030-01-02", "lines": [2]}


async def test_every_way_to_spawn_and_poll_gives_typed_values(client):
    assert (await client.run(panel)).value == ["A", "B", "C", "D", 2001, "E", "E"]
    parent = await client.start("external")
    await parent.spawn([Spec(appraise, Job(path="x"))], mode="poll")
    assert [result.value.text for result in await parent.poll()] == ["X"]
    await parent.finish()


async def test_bad_input_is_refused_at_the_start_with_its_field(client):
    [schema] = [from_struct(a.input_schema) for a in await client.list_agents() if a.name == "appraise"]
    assert (schema["required"], set(schema["properties"])) == (["path"], {"path", "dueOn"})
    for field, arguments, options in [
        ("spec.params.path", ["appraise"], {"params": {"path": 3}}),
        ("spec.params", [appraise], {}),
        ("spec.params", [appraise, "text"], {}),
        ("spec.params.below[0].on", [first_day, {"on": date.min, "below": [{"on": "soon"}]}], {}),
    ]:
        with pytest.raises(InvalidRequest) as refused:
            await client.start(*arguments, **options)
        assert (refused.value.reason, refused.value.field) == ("SCHEMA_MISMATCH", field)
    with pytest.raises(TypeError, match="only one of them"):
        await client.start(appraise, Job(path="a"), params={"path": "b"})
    with pytest.raises(TypeError, match="marked with @agent"):
        await client.start(appraise.function, Job(path="a"))


@pytest.mark.parametrize(
    ("params", "field"),
    [
        ({"path": "/etc"}, "spec.params.path"),
        ({"path": "a", "dueOn": "soon"}, "spec.params.dueOn"),
        ({"path": "wrong"}, "structured.text"),
    ],
)
async def test_what_only_the_agents_own_schema_rejects_fails_that_run_which_then_has_no_value(
    client, params, field
):
    result = await client.run(appraise, params=params)
    assert (result.status, result.error.reason, result.error.field) == ("failed", "SCHEMA_MISMATCH", field)
    with pytest.raises(WrongState, match=f"is failed, so it has no value: {field}"):
        _ = result.value


@pytest.mark.python_only
async def test_other_agents_get_their_prompt_whatever_their_annotations(client):
    result = await client.run(loose, "hi")
    assert result.structured == {"prompt": "hi"}
    with pytest.raises(InvalidRequest, match=r"value\.text"):  # It is no Verdict, and only `value` minds.
        _ = result.value
    assert (await client.run(unresolved, "hi")).value == "hi"
    assert [(await client.run(parrot, text)).value for text in ("hi", "")] == ["hi", ""]


async def test_a_marked_steps_value_is_its_annotation_before_and_after_a_crash(host, client):
    run = await client.start("stamper")
    await events_until(run, "receiving")
    before = from_struct((await run.get()).result.state)["before"]
    host.crash()
    await run.send()
    assert (await run.result()).structured == [before, 3, 2020, "list"]


@pytest.mark.parametrize("size", [0, 5_000_000])
async def test_a_value_arrives_as_it_was_sent_by_every_way_and_through_a_crash(host, client, size):
    value = {"zoe": [2**63 + 1, 1e300], "adam": 0.5 if host.kind == "typescript" else 2.0}
    value["text"] = "x" * size
    run = await client.start("relayer", params=value)
    await run.send(data=value)
    [question] = await questions(client, run)
    assert list(from_payload(question.schema_payload)["properties"]) == ["zoe", "adam"]
    host.crash()
    await client.answer(question.question_id, value)
    result = await run.result()
    assert repr([*result.structured, result.state]) == repr([value] * 5)
    view = from_struct((await run.get()).result.state)
    assert list(view) == ["@omitted"] if size else view["zoe"] == [str(2**63 + 1), 1e300]


async def test_defaults_are_filled_in_once_through_a_crash_and_a_retry(host, client):
    crashed, failed = [await client.start("booker", params={"lines": [{}, {"id": "own"}]}) for _ in "ab"]
    await failed.send("fail")
    await failed.result()
    await events_until(crashed, "receiving")
    host.crash()
    await crashed.send()
    booked, shipped = (await crashed.result()).structured
    assert booked == shipped and len(set(booked)) == 3
    first, again = [await events_until(run, "step_finished", 2) for run in (failed, await failed.fork())]
    assert again[-1].reused and again[-1].step_finished.value == first[-1].step_finished.value


@pytest.mark.python_only
async def test_a_parent_keeps_the_defaults_that_its_child_got_through_a_crash(host, client):
    run = await client.start("orderer")
    await events_until(run, "receiving", 2)
    host.crash()
    await run.send()
    booked, shipped, ordered = (await run.result()).structured
    assert booked == shipped == ordered and len(set(booked)) == 3


@pytest.mark.python_only
async def test_a_default_that_json_lacks_is_still_given(client):
    assert (await client.run("bounder")).value == repr([float("inf"), object, None])


@pytest.mark.python_only
async def test_bytes_travel_where_they_are_annotated(client):
    assert (await client.run(scanner)).value == PDF


async def test_a_parent_sends_a_batch_of_any_size_and_gets_whole_results(client):
    assert (await client.run("bulky", params={"prompt_chars": 500_000})).value == [600_000] * 20


async def test_a_results_status_finds_its_run(client):
    result = await client.run("echo", "hi", labels={"found": "by status"})
    for statuses, found in ([result.status], [result.run_id]), (["failed"], []):
        listed = client.list_runs(statuses=statuses, labels={"found": "by status"})
        assert [run.run_id async for run in listed] == found


@pytest.mark.python_only
async def test_a_step_whose_value_cannot_be_its_annotation_raises(client):
    found = (await client.run("misstepper")).structured
    wrong, unstorable = found["errors"]
    assert "valid integer" in wrong
    assert ("unstorable: the annotation of `return`" in unstorable, found["ran"]) == (True, [])


def test_a_typed_agent_that_json_cannot_serve_is_named_when_it_loads(tmp_path):
    (tmp_path / "a.py").write_text(
        "import dataclasses, socket, runtree\n"
        "@dataclasses.dataclass\nclass Job:\n    line: socket.socket\n"
        "@runtree.agent\nasync def dial(ctx, job: Job): ...\n"
    )
    done = runtree("check", "--agents", tmp_path)
    assert (done.returncode, "a.py:5: dial: the annotation of `job`" in done.stderr) == (2, True), done.stderr


def test_untyped_code_does_not_load_pydantic():
    program = """
import sys, runtree
@runtree.agent
async def echo(ctx, prompt: str) -> str: ...
runtree.Spec(echo, "hi"), echo.input_schema, runtree.step(lambda: 1)
sys.exit("pydantic" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


PROGRAM = """
from dataclasses import dataclass
from datetime import date
from typing import Any, assert_type
from runtree import Client, Context, Result, Spec, agent, step

@dataclass
class Job:
    path: str

class Verdict: ...

@agent(name="other")
async def review(ctx: Context, job: Job) -> Verdict:
    return Verdict()

@agent
async def echo(ctx: Context, prompt: str) -> str:
    return prompt

@step(attempts=2)
async def fetch(url: str) -> date:
    return date.min

class Clock:
    @step
    def today(self) -> date:
        return date.min

async def use(ctx: Context, client: Client) -> Result:
    job = Job("a")
    assert_type((await ctx.spawn(review, job)).value, Verdict)
    assert_type((await ctx.spawn_many(review, [job]))[0].value, Verdict)
    assert_type((await ctx.spawn_many([Spec(review, job)]))[0].value, Verdict)
    assert_type((await ctx.poll([await ctx.spawn(review, job, mode="poll")]))[0].value, Verdict)
    assert_type((await ctx.poll(await ctx.spawn_many(review, [job], mode="poll")))[0].value, Verdict)
    assert_type((await client.run(review, job)).value, Verdict)
    assert_type((await (await client.start(review, job)).result()).value, Verdict)
    assert_type((await ctx.spawn(echo, "hi")).value, str)
    assert_type(await ctx.step("a", fetch, "url"), date)
    assert_type(await ctx.step("a", Clock().today), date)
    assert_type(await ctx.step("a", divmod, 1, 2), Any)
    assert_type(await fetch("url"), date)
    named = await ctx.spawn("review", "hi")
    assert_type(named.value, Any)
    specs = [Spec("review", "hi"), Spec(review, job), Spec(echo)]
    await ctx.spawn_many(specs)
    await ctx.spawn(review, "a")  # Wrong.
    await ctx.spawn(echo, job)  # Wrong.
    await ctx.spawn_many(review, [job, 1])  # Wrong.
    await client.run(review, Verdict())  # Wrong.
    await client.start(review, 1)  # Wrong.
    Spec(review, "a")  # Wrong.
    return named
"""


def test_mypy_infers_values_and_rejects_the_wrong_input(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", tmp_path / "program.py"]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    wrong = {n for n, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# Wrong.")}
    assert {int(n) for n in re.findall(r":(\d+): error", report)} == wrong, report
