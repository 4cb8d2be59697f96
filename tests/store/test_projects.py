"""A Claude Code project or plugin at work, with a real MCP server."""

import json
import shlex
import shutil
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

import runtree
from tests.conftest import require
from tests.support.in_process import question_of
from tests.support.mcp_accounts import accounts
from tests.support.obedient import answers, obey, orders, told
from tests.support.projects import NOTES, PROJECT, write
from tests.support.provider import Provider


@pytest.fixture
def serve(sqlite):
    @asynccontextmanager
    async def serving(agents, **settings):
        with Provider(obey) as model:
            settings |= {"providers": {"local": {"base_url": model.url}}, "model": "local:m"}
            async with runtree.embed(db=sqlite, agents=agents, **settings) as app:
                app.sent = lambda: json.dumps(model.requests[-1].body)
                yield app

    return serving


def skill(name, **arguments):
    return "Skill", {"skill": name, **arguments}


async def test_a_skills_body_comes_when_the_model_asks_or_at_once_if_the_agent_names_it(serve, tmp_path):
    hidden = {".claude/skills/deploy/SKILL.md": "---\ndisable-model-invocation: true\n---\nShip."}
    async with serve(write(tmp_path / "shop", PROJECT | hidden)) as app:
        await app.run("clerk", "Hello.")
        assert "refunds: Refunds orders. Use for: returns, #complaints" in app.sent()
        assert [text in app.sent() for text in ("in cents", "Write briefly", "$50", "deploy")] == [1, 1, 0, 0]
        await app.run("auditor", "Hello.")
        assert "Refund at most $50" in app.sent()
        body, tag, deploy = await told(
            app, "clerk", skill("refunds"), skill("tag", args="v2"), skill("deploy")
        )
        assert ("Refund at most $50" in body, tag.endswith("Tag v2.")) == (True, True)
        assert deploy == "Error: the skill 'deploy' has disable-model-invocation"
        assert "you may not call" in (await told(app, "mute", skill("refunds")))[0]


async def test_a_model_reads_a_skills_files_and_nothing_beyond_them(serve, tmp_path):
    more = {".claude/skills/refunds/out.md": Path("../../../README.md"), ".claude/skills/refunds/.env": "A=1"}
    root = write(tmp_path / "shop", PROJECT | more)
    inside = ["references/limits.md", "/skills/refunds/references/limits.md"]
    outside = [
        "out.md",
        "../../../README.md",
        str(root / "README.md"),
        "/skills/refunds/../../agents/mute.md",
    ]
    async with serve(root) as app:
        said = await told(app, "clerk", *(skill("refunds", file=f) for f in [*inside, *outside, ".env"]))
    assert [text.endswith("Thirty days.") for text in said[:2]] == [True] * 2
    assert [text.endswith("outside the skill's folder") for text in said[2:6]] == [True] * 4
    assert "withheld" in said[6]


@pytest.mark.parametrize("is_removed", [False, True])
async def test_a_live_run_keeps_what_it_loaded_when_its_skill_is_edited_or_removed(
    serve, tmp_path, is_removed
):
    asker = {".claude/agents/asker.md": "---\ntools: Skill, ask_user\n---"}
    root = write(tmp_path / "shop", PROJECT | asker)
    async with serve(root) as app:
        run = await app.start("asker", orders(skill("refunds"), ("ask_user", {"question": "Go on?"})))
        question = await question_of(app, run)
        async for event in run.events():
            if event.HasField("tool_finished"):
                break
    write(root, {".claude/skills/refunds/SKILL.md": "Refund nothing."})
    if is_removed:
        shutil.rmtree(root / ".claude/skills")
    async with serve(root) as app:
        await app.answer(question.question_id)
        assert "at most $50" in answers(await app.handle(run.run_id).result())[0]
        [now] = await told(app, "asker", skill("refunds"))
        assert now.endswith("there is no skill 'refunds'" if is_removed else "Refund nothing.")


async def test_a_plugins_server_starts_only_once_the_settings_name_it(serve, tmp_path, monkeypatch):
    monkeypatch.setenv("NOTES_TOKEN", "one")
    tool, script = "mcp__plugin_kit_notes", shlex.join([NOTES["command"], *NOTES["args"]])
    env = {"TOKEN": "${NOTES_TOKEN} ${NO_SUCH:-two} $NOTES_TOKEN ${CLAUDE_PLUGIN_ROOT}"}
    files = {
        ".claude-plugin/plugin.json": {"name": "kit", "mcpServers": "./.mcp.json"},
        ".mcp.json": {"notes": {"command": "./start", "env": env, "description": "Notes."}},
        "start": f"#!/bin/sh\ntouch started\nexec {script}",
        "agents/a.md": f"---\ntools: {tool}, Skill\ndisallowedTools: {tool}__pid\n---",
        "commands/c.md": "Read ${CLAUDE_PLUGIN_ROOT}/shared.md",
        "shared.md": "Shared.",
    }
    root, secret = write(tmp_path / "kit", files), ("mcp__notes__secret", {})
    (root / "start").chmod(0o755)
    async with serve(root) as app:
        assert "you may not call" in (await told(app, "a", secret))[0]
    assert not (root / "started").exists()
    async with serve(root, mcp={"notes": {"variables": ["NOTES_TOKEN"]}}) as app:
        shared = skill("c", file="/plugins/kit/shared.md")
        token, pid, text = await told(app, "a", secret, ("mcp__notes__pid", {}), shared)
    assert token.startswith(f"one two $NOTES_TOKEN {root}")
    assert ("you may not call" in pid, text, (root / "started").exists()) == (True, "1\tShared.", True)


async def test_a_projects_server_on_http_gets_its_header_once_the_settings_name_it(
    serve, tmp_path, monkeypatch
):
    monkeypatch.setenv("CRM", "ann-0123456789")
    async with accounts({"ann-0123456789": "ann"}) as (url, requests):
        server = {"type": "http", "url": url, "headers": {"Authorization": "Bearer ${CRM}"}}
        files = {
            ".mcp.json": {"mcpServers": {"crm": server}},
            ".claude/agents/a.md": "---\ntools: mcp__crm\n---",
        }
        async with serve(root := write(tmp_path / "shop", files)):
            assert not requests
        async with serve(root, mcp={"crm": {"variables": ["CRM"]}}) as app:
            assert (await told(app, "a", ("mcp__crm__whoami", {})))[0].startswith("ann with")


async def test_a_skills_commands_run_only_in_the_sandbox_and_only_for_an_agent_with_bash(serve, tmp_path):
    require(shutil.which("bwrap"), "bubblewrap")
    files = {
        "kit/.claude-plugin/plugin.json": {"name": "kit"},
        "kit/agents/coder.md": "---\ntools: Skill, Bash\n---",
        "kit/agents/reader.md": "---\ntools: Skill\n---",
        "kit/skills/s/SKILL.md": "---\nallowed-tools: Bash\n---\nSee !`sh ${CLAUDE_SKILL_DIR}/scripts/go.sh`",
        "kit/skills/s/scripts/go.sh": "touch made; pwd",
        "bare/.claude-plugin/plugin.json": {"name": "bare"},
        "bare/note": "A plugin with no skill.",
    }
    root, command = write(tmp_path / "agents", files), "sh /plugins/kit/skills/s/scripts/go.sh"
    workspace, bash = write(tmp_path / "work", {"a": ""}), ("Bash", {"command": command})
    async with serve(root, workspace=workspace, sandbox=True) as app:
        text, refused = await told(app, "reader", skill("s"), bash)
        assert (f"[the output of `{command}`]" in text, "you may not call" in refused) == (True, True)
        ran, note = await told(app, "coder", bash, ("Bash", {"command": "cat /plugins/bare/note"}))
    assert (ran.strip(), note) == ("/workspace", "A plugin with no skill.")
    assert not list(tmp_path.glob("**/made"))
