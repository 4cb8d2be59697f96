"""What is found in a Claude Code project or plugin, and what is refused."""

import re
import sys
from pathlib import Path

import pytest

from runtree import SetupError
from runtree_service.agents.folder import read_folder, source_files
from runtree_service.agents.projects import servers
from runtree_service.settings import Settings
from tests.support.projects import NEVER_IMPORTED, PROJECT, catalog, write

AGENT, SKILL = "---\ndescription: Works.\n---\nWork.", "---\ndescription: Knows.\n---\nKnow."
CODE = "from runtree import agent\n@agent\nasync def coded(ctx, prompt): ..."
MANIFEST = ".claude-plugin/plugin.json"


def found(root):
    folder = read_folder(root)
    return [agent.name for _, agent in folder.agents], [skill.name for skill in folder.skills.offered()]


def skill(root, text):
    return read_folder(write(root, {"skills/it/SKILL.md": text})).skills.find("it")


def filled(root, server, warn=pytest.fail, **table):
    write(root, {".mcp.json": {"mcpServers": {"x": server}}})
    return servers.tables(read_folder(root).homes, Settings(mcp={"x": table}), warn)["x"]


@pytest.mark.parametrize("inside", ["", ".claude"])
async def test_a_project_loads_from_its_root_or_its_claude_folder_and_nothing_is_imported(tmp_path, inside):
    root = write(tmp_path, PROJECT) / inside
    assert found(root) == (["clerk", "mute", "auditor"], ["refunds", "git:tag"])
    loaded = await catalog(root)
    assert loaded.warnings == []
    tools = [loaded.rules.agents[name].tools for name in ("clerk", "mute", "auditor")]
    assert tools == [("Skill",), ("ask_user",), ("ask_user", "Skill")]
    assert str(root) not in sys.path
    watched = {str(path.relative_to(tmp_path)) for path in source_files(root)}
    assert {".mcp.json", "CLAUDE.md", ".claude/skills/refunds/SKILL.md"} <= watched


@pytest.mark.parametrize("manifest", [{}, {MANIFEST: {"name": "kit", "author": "Us"}}])
def test_a_plugin_loads_with_or_without_a_manifest(tmp_path, manifest):
    files = {"agents/a.md": AGENT, "commands/c.md": AGENT, "skills/s.v2/skill.md": SKILL}
    files |= {"scripts/run.py": NEVER_IMPORTED, "CHANGELOG.md": "# Changes"}
    assert found(write(tmp_path / "kit", files | manifest)) == (["a"], ["kit:s.v2", "kit:c"])


def test_a_manifest_may_name_other_places(tmp_path):
    manifest = {"name": "kit", "agents": ["./crew/b.md"], "skills": ["./", "./skills/"], "commands": "./do"}
    files = {"agents/a.md": AGENT, "crew/b.md": AGENT, "more/m/SKILL.md": SKILL, "skills/s/SKILL.md": SKILL}
    write(tmp_path, files | {"do/c.md": "Do.", MANIFEST: manifest})
    assert found(tmp_path) == (["b"], ["kit:s", "kit:m", "kit:c"])


def test_a_manifests_entry_that_is_no_path_is_named_and_the_rest_loads(tmp_path):
    manifest = {"name": "kit", "agents": "./empty", "commands": {"about": {"content": "Explain."}}}
    write(tmp_path, {MANIFEST: manifest, "commands/c.md": "Do."})
    assert found(tmp_path) == ([], ["kit:c"])
    agents, commands = read_folder(tmp_path).warnings
    assert 'plugin.json:3: agents: "./empty" is ignored' in agents
    assert 'plugin.json:4: commands: {"about"' in commands


def test_the_scripts_that_a_folder_of_skills_shares_are_not_imported(tmp_path):
    assert found(write(tmp_path, {"s/SKILL.md": SKILL, "common/paths.py": NEVER_IMPORTED})) == ([], ["s"])


def test_the_plugins_of_a_marketplace_load_together_and_a_shared_name_needs_its_plugin(tmp_path):
    write(tmp_path, {".claude-plugin/marketplace.json": {}, "build.py": NEVER_IMPORTED})
    for name in "ab":
        files = {MANIFEST: {"name": name}, "skills/s/SKILL.md": SKILL, f"agents/{name}.md": AGENT}
        write(tmp_path / "plugins" / name, files)
    assert found(tmp_path) == (["a", "b"], ["a:s", "b:s"])
    with pytest.raises(LookupError, match="may be a:s or b:s"):
        read_folder(tmp_path).skills.find("s")


@pytest.mark.parametrize(
    ("own", "name"),
    [({"a.md": AGENT}, "a"), ({"team/a.md": AGENT}, "a"), ({"team/code.py": CODE}, "coded")],
)
def test_a_folder_of_agents_loads_the_same_beside_its_authors_claude_files(tmp_path, own, name):
    write(tmp_path, own | {".claude/commands/c.md": "---\nbroken", ".mcp.json": "{", "CLAUDE.md": "Hello."})
    assert found(tmp_path) == ([name], [])
    assert read_folder(tmp_path).warnings == []


def test_a_folder_with_agents_of_both_kinds_keeps_its_own_and_says_so(tmp_path):
    write(tmp_path, {"a.md": AGENT, "setup.py": NEVER_IMPORTED, ".claude/agents/b.md": AGENT})
    assert found(tmp_path) == (["a"], [])
    assert ".claude: is not read" in read_folder(tmp_path).warnings[0]


def test_a_skill_is_never_an_agent_and_a_folder_of_agents_may_link_a_project_in(tmp_path):
    write(tmp_path / "shop", PROJECT)
    files = {"code.py": CODE, "shop": tmp_path / "shop/.claude", "x/SKILL.md": AGENT, "x/notes.md": AGENT}
    root = write(tmp_path / "agents", files | {"x/run.py": NEVER_IMPORTED, "z/skill.md": AGENT})
    assert found(root) == (["coded", "clerk", "mute", "auditor", "skill"], ["refunds", "git:tag", "x"])
    assert found(root / "x") == ([], ["x:x"])


def test_a_link_to_a_file_that_is_no_skill_is_skipped(tmp_path):
    write(tmp_path, {"private.md": "Private.", "shared/SKILL.md": SKILL, "shop/.env": "KEY=1"})
    links = {
        "CLAUDE.md": tmp_path / "private.md",
        ".claude/commands/env.md": Path("../../.env"),
        ".claude/skills/private/SKILL.md": tmp_path / "private.md",
        ".claude/skills/linked": tmp_path / "shared",
    }
    folder = read_folder(write(tmp_path / "shop", links))
    assert [skill.name for skill in folder.skills.offered()] == ["linked"]
    assert (folder.homes[0].memory, ["is skipped" in line for line in folder.warnings]) == ("", [True] * 3)


def test_a_skill_comes_before_a_command_of_its_name_and_two_skills_clash(tmp_path):
    write(tmp_path, {".claude/skills/s/SKILL.md": SKILL, ".claude/commands/s.md": "Other."})
    folder = read_folder(tmp_path)
    assert folder.skills.find("s").body == "Know."
    assert "s.md: is skipped, since the skill" in folder.warnings[0]
    with pytest.raises(SetupError, match=r"SKILL.md:1: the name 's' is taken, by .*SKILL.md"):
        read_folder(write(tmp_path, {".claude/skills/more/s/SKILL.md": SKILL}))


async def test_what_is_not_supported_is_named_and_gives_no_rights(tmp_path):
    files = {
        ".claude/settings.json": {"permissions": {"allow": ["Bash"]}, "enableAllProjectMcpServers": True},
        ".claude/settings.local.json": "{\n,",
        ".claude/rules/a.md": "Rule.",
        ".claude/agents/a.md": "---\npermissionMode: bypassPermissions\nskills: s, deploy, gone\n---",
        ".claude/agents/a.py": NEVER_IMPORTED,
        ".claude/skills/s/SKILL.md": "---\nallowed-tools: Read Bash(git:*)\ncontext: fork\n---\n!`date`",
        ".claude/skills/deploy/SKILL.md": "---\ndisable-model-invocation: Yes\n---\nShip.",
        ".mcp.json": {
            "mcpServers": {
                "My Notes": {"command": "no-such-program", "args": ["-y"], "env": {"A": "${B:-c}"}},
                "old": {"type": "sse", "url": "http://127.0.0.1:9/sse", "headersHelper": "./h"},
            }
        },
    }
    loaded = await catalog(write(tmp_path, files), workspace=tmp_path)
    assert loaded.rules.agents["a"].tools == ("Skill",)
    expected = [
        "rules: is not supported",
        "settings.json: gives no rights .* permissions, enableAllProjectMcpServers",
        "settings.local.json:2: is not JSON",
        "a.py: is not imported",
        "deploy/SKILL.md:2: no model can load it",
        "s/SKILL.md:2: not supported in a skill, and ignored: allowed-tools, context",
        "a.md:2: the key 'permissionMode' .* not enforced",
        r'.mcp.json:3: .* is off.* `no-such-program -y`.* \[mcp."My Notes"\] with variables = \["B"\]',
        ".mcp.json:12: the MCP server 'old' needs the type 'sse', headersHelper, which Runtree does not",
        "s/SKILL.md: its commands run only in the sandbox",
        "a.md: skills: the skill 'deploy' has disable-model-invocation",
        "a.md: skills: there is no skill 'gone'",
    ]
    for pattern, warning in zip(expected, loaded.warnings, strict=True):
        assert re.search(pattern, warning)


@pytest.mark.parametrize(
    ("name", "content", "error"),
    [
        ("skills/s/SKILL.md", "\n---\nname: s\n", "2: the front matter has no closing"),
        ("skills/s/SKILL.md", "---\n\nname: [s\n---", "3: name: "),
        ("skills/s/SKILL.md", "---\nname: s\nname: t\n---", "3: name is already given"),
        ("skills/s/SKILL.md", "---\ndisable-model-invocation: maybe\n---", "2: .* true or false"),
        ("skills/s/SKILL.md", "---\ndisable-model-invokation: true\n---", "2: this would guard nothing"),
        ("skills/s/SKILL.md", "---\ndescription: A\n  disable-model-invocation: true\n---", "2: this would"),
        ("commands/c.md", "One\nPrüfen".encode("latin-1"), "2: is not UTF-8"),
        (".mcp.json", '{\n"mcpServers": {\n// None yet.\n}}', "3: is not JSON"),
        (".mcp.json", '{\n"mcpServers": []}', "2: mcpServers must be"),
        (".mcp.json", "[" * 100_000, "1: is nested too deeply"),
        (MANIFEST, "[]", "1: must be a JSON object"),
        (MANIFEST, {"name": "kit", "agents": "../"}, '3: agents: "../" is outside the plugin'),
    ],
    ids=range(12),
)
async def test_a_broken_file_is_named_with_its_line(tmp_path, name, content, error):
    with pytest.raises(SetupError, match=f"{name}:{error}"):
        await catalog(write(tmp_path, {MANIFEST: {}, name: content}))


@pytest.mark.parametrize(
    ("text", "description"),
    [
        ("\ufeff---\r\ndescription: >-\r\n  Two\r\n  lines.\r\nlicense: MIT\r\n---\r\nBody", "Two lines."),
        (
            "---\ndescription: A: b\nwhen_to_use: If so.\nargument-hint: <x> [y]\n---",
            "A: b If so. Arguments: <x> [y]",
        ),
        (
            "---\ndescription: Plans.\nContext: a new release\nuser: hi\n---",
            "Plans. Context: a new release user: hi",
        ),
        ("# No front matter\n\nBody", "No front matter"),
    ],
)
def test_a_description_is_read_as_people_write_it(tmp_path, text, description):
    assert skill(tmp_path, text).description == description


@pytest.mark.parametrize(
    ("body", "arguments", "text"),
    [
        ("Fix $ARGUMENTS.", r"$0 \1 !`id` it's", r"Fix $0 \1 !`id` it's."),
        ("$1, $ARGUMENTS[0], $2, $1.50, $HOME", '"a b" c', "c, a b, $2, $1.50, $HOME"),
        ("$issue on $branch.", "7", "7 on ."),
        ("Fix it.", "7", "Fix it.\n\nARGUMENTS: 7"),
        (
            "${CLAUDE_SKILL_DIR} ${CLAUDE_PLUGIN_ROOT} ${CLAUDE_SESSION_ID}",
            "",
            "/plugins/k/skills/it /plugins/k r",
        ),
        ("Excel shows `#REF!` or `#N/A`.", "", "Excel shows `#REF!` or `#N/A`."),
    ],
)
def test_arguments_and_places_are_filled_in_once(tmp_path, body, arguments, text):
    it = skill(tmp_path / "k", f"---\narguments: [issue, branch]\n---\n{body}")
    assert it.text(arguments, "r").split("\n\n", 1)[1] == text


def test_a_server_reads_only_the_variables_that_the_settings_list(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "a$HOME")
    monkeypatch.setenv("HOST", "127.0.0.2")
    server = {"type": "http", "url": "http://${HOST:-127.0.0.1}/", "headers": {"A": "${TOKEN} $HOST"}}
    with pytest.raises(SetupError, match=r'json:3: .* needs \$TOKEN: add "TOKEN" to `variables`'):
        filled(tmp_path, server, print)
    table = filled(tmp_path, server, (warnings := []).append, variables=["TOKEN"])
    assert (table.url, table.headers) == ("http://127.0.0.1/", {"A": "a$$HOME $$HOST"})
    assert "gets its default for $HOST" in warnings[0]
    table = filled(tmp_path, server, variables=["HOST"], headers={"a": "${secret:own}"})
    assert (table.url, table.headers, table.secrets) == (
        "http://127.0.0.2/",
        {"a": "${secret:own}"},
        ("own",),
    )


@pytest.mark.parametrize(
    ("header", "error"),
    [
        ("${secret:crm}", r"needs \$\{secret:crm\}, which Runtree does not support"),
        ("${NO_SUCH:-$}{secret:crm}", "may not read a secret"),
        ("${user_config.key}", r"needs \$CLAUDE_PLUGIN_OPTION_KEY: set it"),
        (["a"], "is wrong: headers.A: "),
    ],
)
def test_a_named_server_that_cannot_be_as_its_file_says_is_refused(tmp_path, header, error):
    with pytest.raises(SetupError, match=f".mcp.json:3: the MCP server 'x' {error}"):
        filled(
            tmp_path,
            {"url": "http://127.0.0.1/", "headers": {"A": header}},
            variables=["CLAUDE_PLUGIN_OPTION_KEY"],
        )


async def test_a_server_that_no_file_has_is_refused(tmp_path):
    write(tmp_path, {".mcp.json": {"notes": {"command": "no-such-program"}}, "a.md": AGENT})
    with pytest.raises(SetupError, match=r"mcp.note: give either command or url: .* only notes"):
        await catalog(tmp_path, mcp={"note": {}})
