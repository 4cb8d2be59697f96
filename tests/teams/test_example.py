"""The example team: from grpcurl, through crashes, and with its file edited midway."""

import asyncio
import json
import os
import re
import shutil
from pathlib import Path

import pytest

from runtree import agent, testing
from tests.conftest import require
from tests.support.provider import Provider, Reply
from tests.support.server import RUNTREE
from tests.support.waiting import eventually

EXAMPLE = Path(__file__).parents[2] / "examples/triage"
ANSWER = {"reply": "Second try.", "topic": "billing"}


def reply(instructions, prompt):
    if instructions.startswith("Judge"):
        return json.dumps({"good": "Second" in prompt, "flaw": "Too curt."})
    if instructions.startswith("Write"):
        return "Second try." if "Its flaw: Too curt." in prompt else "First try."
    return "A note."


def model(request):
    if request.question:
        return "spam" if "pills" in request.data else {"bug": 0.5}
    return reply(request.instructions, request.prompt)


def over_http(request):
    if request.body.get("logprobs"):
        return Reply("A", logprobs=[("A", {"A": 0.5, "B": 0.5})])
    return reply("".join(request.said("system")), request.prompt)


@agent(name="triage.analyst")
async def analyst(ctx, prompt):
    return "A note."


@agent(name="triage.critic")
async def critic(ctx, prompt):
    return json.loads(reply("Judge", prompt))


async def test_a_sure_decision_routes_by_itself_and_its_figures_can_be_read(tmp_path):
    text = (EXAMPLE / "agents/triage.team.yaml").read_text()
    (tmp_path / "triage.team.yaml").write_text(text.replace("null}", '"{{ decisions.sort.topic.source }}"}'))
    async with testing.simulate(agents=tmp_path, model=model) as sim:
        run = await sim.start("triage", "Cheap pills! {{ 7 * 7 }}")
        assert (await run.result()).value == {"topic": "spam", "reply": "logprobs"}
        [child] = (await run.get(include_descendants=True)).descendants
        assert child.labels["team_state"] == "sort"


@pytest.mark.slow
@pytest.mark.timeout(400)
async def test_it_survives_a_crash_at_every_commit():
    """Only the writer is a model agent: each of those adds commits, and so whole plays."""

    async def person(sim, run):
        await sim.advance()
        async for question in sim.list_questions():
            await sim.answer(question.question_id, "billing")

    result = await testing.crash_everywhere(
        "triage", "Charged twice.", analyst, critic, agents=EXAMPLE / "agents", model=model, meanwhile=person
    )
    assert (result.value, result.state["team"]["visits"]["draft"]) == (ANSWER, 2)


@pytest.mark.slow
async def test_it_is_started_by_grpcurl_and_goes_on_unchanged_when_its_file_is_edited(
    serve, sqlite, tmp_path
):
    require(shutil.which("grpcurl") and shutil.which("jq"), "grpcurl or jq")
    [script] = re.findall(r"```sh\n(.*?)```", (EXAMPLE / "README.md").read_text(), re.DOTALL)
    folder = shutil.copytree(EXAMPLE, tmp_path / "triage")
    with Provider(over_http) as provider:
        program = (RUNTREE, "serve", "--config", folder / "runtree.toml", "--model", "openai-chat:gpt-4.1")
        server = serve(sqlite, None, program=program, env={"OPENAI_BASE_URL": provider.url})
        provider.can_answer_whole = True

        async def start():
            environment = os.environ | {"SERVER": server.address}
            return await asyncio.create_subprocess_shell(script, env=environment, stdout=-1, stderr=-1)

        async with server.client() as client:

            async def questions():
                return [question async for question in client.list_questions()]

            caller = await start()
            [question] = await eventually(questions)
            (folder / "agents/triage.team.yaml").write_text("start: a\nstates: {a: {end: [edited]}}")
            server.restart()
            await caller.communicate()
            await client.answer(question.question_id, "billing")
            assert (await client.handle(question.run_id.partition(".")[0]).result()).value == ANSWER
            assert (await (await start()).communicate())[0] == b'["edited"]\n'


async def test_the_guides_teams_run(tmp_path):
    guide = (EXAMPLE.parents[1] / "docs/guides/teams.md").read_text()
    for name, text in zip(
        ("blog", "race", "sort"), re.findall(r"```yaml\n(.*?)```", guide, re.DOTALL), strict=True
    ):
        (tmp_path / f"{name}.team.yaml").write_text(text)

    def agreeable(request):
        return "Yes" if "today?" in request.prompt else "B" if "<data>" in request.prompt else "ok"

    async with testing.simulate(agents=tmp_path, model=agreeable) as sim:
        assert [(await sim.run(name, "bread")).value for name in ("blog", "race")] == ["ok", "ok"]
        assert (await sim.run("sort", "It froze.")).value.startswith("bug, with a confidence of 0.9")
