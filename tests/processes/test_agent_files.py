"""Agent files as people write them, folders of them, and `runtree check`."""

from contextlib import AsyncExitStack

import pytest

from runtree.errors import SetupError
from runtree.v1.run_pb2 import RunSpec
from runtree_service.agents.folder import read_folder
from runtree_service.agents.markdown import read_agent
from runtree_service.bootstrap import open_catalog
from runtree_service.domain.children import terms
from runtree_service.domain.tree.run import Run
from runtree_service.settings import Settings
from tests.support.server import runtree

DIALOGUE = """Plans a database migration. Some cases:

<example>
Context: A column must go
user: "Drop the fax number"
model: the planner
assistant: "The planner will order the steps."
</example>"""


@pytest.fixture
def write(tmp_path):
    def file(name, content):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return file


@pytest.fixture
def load(write):
    def agent(front_matter, warn=pytest.fail):
        return read_agent(write("a.md", f"---\n{front_matter}\n---\nWork.\n"), warn)

    return agent


async def catalog(folder, **settings):
    async with AsyncExitStack() as stack:
        return await open_catalog(Settings(agents=folder, model="openai:default", **settings), stack)


@pytest.mark.parametrize(
    "text",
    [
        "Sorts tickets. Use for: bugs, questions. Say: 'triage this'",
        "Fixes C# code, like ticket #12",
        '"Quick" checks: lint and types',
        "[beta] *Plans* {things} @night",
        r"Plans. Examples:\n\n<example>\nuser: hello\n</example>",
        DIALOGUE,
        "Plans.\nExamples:\n- one: a\n- two: b\nuser: hello\nassistant: hi",
        "Plans.\nwarning: it is slow,\nso ask once.",
        '"Plans."\nContext: a release',
    ],
)
def test_a_description_in_free_text_loads_whole(load, text):
    agent = load(f"name: planner\ndescription: {text}\ntools: Read")
    assert (agent.name, agent.description, agent.tools, agent.model) == ("planner", text, ("Read",), "")


@pytest.mark.parametrize(
    "source", ['"One: two"', "'One: two'", ">-\n  One:\n  two", "|\n  One: two", "One:\n  two"]
)
def test_a_description_in_yaml_is_read_as_yaml(load, source):
    assert load(f"description: {source}\n# The model.\nmodel: fast").description == "One: two"


@pytest.mark.parametrize(
    "source",
    [
        " Read, Grep",
        "Read,Grep,",
        " [Read, Grep]",
        '\N{NO-BREAK SPACE}["Read", "Grep"]',
        "\n- Read\n- Grep",
        "\n\t- Read\n\t- Grep",
        " Read,\n  Grep # Enough.",
    ],
)
def test_tools_are_a_list_or_separated_by_commas(load, source):
    assert load(f"description: Reads.\ntools:{source}").tools == ("Read", "Grep")


def test_a_tool_with_a_rule_in_brackets_is_one_name(load):
    assert load("tools: Task(a, Read, b), Bash(git log: *)").tools == ("Task(a, Read, b)", "Bash(git log: *)")


def test_a_file_from_windows_loads_with_the_rules_in_its_body(write):
    text = "\ufeff---\nname: prüfer\ntools:\n  - Read\n---\n\nFirst.\n\n---\n\nSecond.\n".replace(
        "\n", "\r\n"
    )
    agent = read_agent(write("a.md", text), pytest.fail)
    assert (agent.name, agent.tools, agent.instructions) == ("prüfer", ("Read",), "First.\n\n---\n\nSecond.")


def test_keys_may_be_spelled_as_claude_code_spells_them(load):
    agent = load("Name: 007\nmaxTurns: 4\ndisallowedTools: Grep\nmax-wall-seconds: 30\nstateful: yes\nmodel:")
    assert (agent.name, agent.max_iterations, agent.disallowed_tools) == ("007", 4, ("Grep",))
    assert (agent.max_wall_seconds, agent.stateful, agent.model) == (30, True, "")


def test_yes_no_and_dates_in_a_schema_stay_text(load):
    schema = load("output_schema:\n  enum: [yes, no, 2025-01-31, true]").output_schema
    assert schema == {"enum": ["yes", "no", "2025-01-31", True]}


def test_unknown_keys_get_a_warning_and_stay_out_of_the_description(load, tmp_path):
    warnings = []
    agent = load(f"description: {DIALOGUE}\ncolor: red\nhooks:\n  Stop:\n  - run: x", warnings.append)
    assert agent.description == DIALOGUE
    assert warnings == [
        f"{tmp_path}/a.md:10: the key 'color' is unknown, and ignored",
        f"{tmp_path}/a.md:11: the key 'hooks' is unknown, and ignored: what it restricts is not enforced",
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("---\nname: a\n", ":1: the front matter has no closing ---"),
        ("---\njust words\n---", ":2: expected `key: value`"),
        ("---\nname: a\nname: b\n---", ":3: name is already given on line 2"),
        ("\n---\nname: a\ntools: [Read\n---", ":4: tools: expected ',' or ']'"),
        ("---\nname: a/b\n---", ":2: name: "),
        ("---\nname: \x1b[1ma\n---", ":2: name: unacceptable character"),
        ("---\nname: a\n\nmax_iterations: 0\n---", ":4: max_iterations: "),
        ("---\nspawn_policy:\n  nesting: no\n---", ":2: spawn_policy.nesting: unknown key"),
        ("---\ninput_schema: {type: text}\n---", ":2: input_schema: .*is not a JSON Schema"),
        ("---\nname: a\n---\ncafé".encode("latin-1"), ":4: is not UTF-8"),
    ],
)
def test_a_broken_file_is_named_with_its_line(write, content, message):
    with pytest.raises(SetupError, match=rf"a\.md{message}"):
        read_agent(write("a.md", content), pytest.fail)


@pytest.mark.parametrize("key", ["approvals", "aproval", "needs_approval"])
def test_a_misspelt_approval_is_an_error_since_it_would_leave_a_tool_unguarded(write, key):
    with pytest.raises(SetupError, match="did you mean `approval`"):
        read_agent(write("a.md", f"---\n{key}: refund\n---"), print)


def test_folders_nest_and_link_and_what_is_no_agent_is_skipped(write, tmp_path):
    for name in ("top.md", "a/b/deep.MD", "test_writers/unit.md", "../shared/linked.md"):
        write(f"agents/{name}", "---\n---\n")
    for name in (
        "a/ReadMe.md",
        ".git/x.md",
        "_drafts/x.md",
        "node_modules/x.md",
        "env/x.md",
        "env/pyvenv.cfg",
    ):
        write(f"agents/{name}", "---\n---\n")
    notes = write("agents/notes.md", "# Notes\n\n---\nname: x\n---\n")
    (tmp_path / "agents/more").symlink_to(tmp_path / "shared")
    (tmp_path / "agents/a/circle").symlink_to(tmp_path / "agents")
    folder = read_folder(tmp_path / "agents")
    assert [agent.name for _, agent in folder.agents] == ["deep", "linked", "unit", "top"]
    assert folder.warnings == [f"{notes}: does not start with front matter (---), so it is skipped"]


@pytest.mark.parametrize(("name", "owner"), [("one", "one.md"), ("general", "the built-in agents")])
async def test_a_name_that_is_taken_is_refused(write, tmp_path, name, owner):
    write("one.md", "---\n---\n")
    write("two.md", f"---\nname: {name}\n---\n")
    with pytest.raises(SetupError, match=f"two.md: the name '{name}' is taken, by .*{owner}"):
        await catalog(tmp_path)


async def test_a_model_is_an_alias_a_full_name_the_parents_or_else_the_default(write, tmp_path):
    models = {"alias": "fast", "full": "anthropic:big", "heir": "inherit", "unmapped": "opus", "silent": ""}
    for name, model in models.items():
        write(f"{name}.md", f"---\nmodel: {model}\n---\n")
    found = await catalog(tmp_path, models={"fast": {"id": "openai:small"}})
    parent = Run(
        "r", None, terms.for_root(RunSpec(agent="external", model="openai:own"), found.rules, "", ""), 0
    )
    resolved = [terms.for_child(RunSpec(agent=name), parent, found.rules).spec.model for name in models]
    assert resolved == ["openai:small", "anthropic:big", "openai:own", "openai:default", "openai:default"]
    (warning,) = found.warnings
    assert "unmapped.md: the model 'opus' is not configured" in warning


async def test_an_agent_goes_without_tools_that_are_unavailable_or_disallowed(write, tmp_path):
    write("a.md", "---\ntools: Read, Bash, Glob, Grep\ndisallowedTools: Glob, Grep(*.env)\n---\n")
    write("b.md", "---\ntools: *\n---\n")
    write("c.md", "---\n---\n")
    found = await catalog(tmp_path, workspace=tmp_path)
    assert [found.rules.agents[name].tools for name in "abc"] == [("Read",), (), ()]
    assert found.warnings == [
        f"{tmp_path}/a.md: the tool 'Bash' is not available, so it goes without: "
        "set `workspace` and `sandbox`",
        f"{tmp_path}/b.md: the tool '*' is not available, so it goes without: name each tool",
    ]


def test_check_prints_what_it_loaded_and_makes_no_store(write, tmp_path):
    write(
        "agents/lead.md",
        "---\ndescription: Leads: well.\ntools: add\nspawnable: general\nmodel: inherit\n---",
    )
    write("agents/sums.py", "from runtree import tool\n@tool\ndef add(a: int) -> int: ...")
    done = runtree("check", "--agents", "agents", "--strict", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert "lead\n    Leads: well.\n    model: inherit\n    tools: add\n    spawns: general\n" in done.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["agents"]


@pytest.mark.parametrize(("flags", "code"), [([], 0), (["--strict"], 2)])
def test_check_fails_on_warnings_only_when_strict(write, tmp_path, flags, code):
    write("a.md", "---\ncolor: red\n---")
    done = runtree("check", "--agents", ".", "--model", "openai:any", *flags, cwd=tmp_path)
    assert done.returncode == code
    assert done.stderr.startswith("warning: a.md:2: the key 'color' is unknown")


def test_check_names_every_broken_file_with_its_line(write, tmp_path):
    write("a.md", "---\nname: a\nstateful: maybe\n---")
    write("b.py", "\n\ndef broken(:")
    write("c.py", "\nimport never_installed")
    done = runtree("check", "--agents", ".", cwd=tmp_path)
    assert done.returncode == 2
    places = [line.split(": ")[0] for line in done.stderr.removeprefix("error: ").splitlines()]
    assert places == ["a.md:3", "b.py:3", "c.py:2"]


@pytest.mark.parametrize("is_package", [False, True])
def test_python_files_import_each_other_in_every_way_and_each_runs_once(write, tmp_path, is_package):
    files = {
        "a_first.py": "import billing.rates, team\nassert billing.rates.VAT == 20",
        "billing/__init__.py": "from . import rates",
        "billing/rates.py": "from ..rates import VAT",
        "billing/eu/fr.py": "from ..rates import VAT\nfrom ... import rates",
        "billing.py": "",
        "email/utils.py": "MINE = True",
        "json/__init__.py": "from .decoder import MINE",
        "json/decoder.py": "MINE = True",
        "google/protobuf.py": "",
        "yaml/loader.py": "",
        "queue.py": "import queue\nqueue.Queue",
        "rates.py": "VAT = 20",
        "ring_a.py": "import ring_b",
        "ring_b.py": "import ring_a, crew.ring_a\nfrom . import ring_a as again\nassert again is ring_a",
        "v1.2/my-agent.v2.py": "from ..rates import VAT",
        "_lib/shared.py": "",
        "_private.py": "",
        "team.py": """
import json, pickle, dataclasses, google.protobuf.message, yaml.loader
import rates, billing.eu.fr, crew.billing.eu.fr, _private, _lib.shared
from email.utils import parseaddr
from myapp import VAT
from runtree import agent
from . import rates as relative, _private
from ._lib import shared
from .email.utils import MINE
from .json import MINE
assert relative is rates and billing.eu.fr is crew.billing.eu.fr and json.loads and yaml.loader.Loader

@dataclasses.dataclass
class Point:
    x: "int"

assert __name__ == "team" and pickle.loads(pickle.dumps(Point(1))) == Point(1)

@agent
async def lead(ctx, prompt): ...
""",
    } | ({"__init__.py": "from .team import lead"} if is_package else {})
    for name, source in files.items():
        write(f"crew/{name}", f"print('ran {name}')\n{source}")
    write("myapp/__init__.py", "from crew.rates import VAT")
    done = runtree("check", "--agents", "crew", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    lines = done.stdout.splitlines()
    assert sorted(line[4:] for line in lines if line.startswith("ran ")) == sorted(files)
    assert "lead" in lines


def test_whatever_a_file_raises_at_import_is_reported_once_with_its_line(write, tmp_path):
    write("a.py", "import asyncio\nraise asyncio.CancelledError")
    write("b.py", "class Odd(BaseException):\n    __str__ = None\nraise Odd")
    write("c/__init__.py", "print('ran')\nraise SystemExit(0)")
    write("c/one.py", "")
    write("c/two.py", "")
    write("d.py", "\n\nimport c")
    write("e.py", "raise KeyboardInterrupt")
    done = runtree("check", "--agents", ".", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "ran\n")
    assert [line.split(": ")[:2] for line in done.stderr.removeprefix("error: ").splitlines()] == [
        ["a.py:2", "CancelledError"],
        ["b.py:3", "Odd"],
        ["c/__init__.py:2", "SystemExit"],
        ["d.py:3", "SystemExit"],
        ["e.py:1", "KeyboardInterrupt"],
    ]


@pytest.mark.parametrize("line", ["effort: 8000", "temperature: warm", "temperature: 3"])
def test_another_tools_value_for_a_model_setting_gets_a_warning(load, line):
    warnings = []
    agent = load(line, warnings.append)
    assert (agent.effort, agent.temperature, len(warnings)) == (None, None, 1)
    assert line.partition(":")[0] in warnings[0]


def test_effort_is_a_key_unless_it_starts_a_sentence_of_the_description(load):
    agent = load("description: Plans.\nEffort: about a day\neffort: high\nfallbackModel: a, b")
    assert (agent.description, agent.effort) == ("Plans.\nEffort: about a day", "high")
    assert agent.fallback_models == ("a", "b")


@pytest.mark.parametrize("line", ["request_fields: {max_tokens: 9}", "fallback_models: typo"])
async def test_a_model_setting_that_cannot_hold_stops_the_server(write, tmp_path, line):
    write("a.md", f"---\n{line}\n---\nWork.")
    with pytest.raises(SetupError, match=f"a.md.*{line.partition(':')[0]}"):
        await catalog(tmp_path)


@pytest.mark.parametrize(
    ("model", "fix"),
    [
        ("locl", "`local`"),
        ("Inherit", "`inherit`"),
        ("opnai:a", "`openai:MODEL`"),
        ("ollama:a", "providers.ollama"),
    ],
)
async def test_the_default_model_does_not_get_the_prompts_of_a_misspelt_one(write, tmp_path, model, fix):
    write("a.md", f"---\nmodel: {model}\n---\n")
    with pytest.raises(SetupError, match=f"a.md: there is no model '{model}'.*{fix}"):
        await catalog(tmp_path, models={"local": {"id": "openai:small"}})


@pytest.mark.parametrize(
    ("definition", "why"),
    [
        ("@agent\nasync def f(ctx, job: 'Hidden'): ...", "`job` does not resolve .*'Hidden'"),
        ("@agent\nasync def f(ctx, job: Job) -> 'Hidden': ...", "`return` does not resolve"),
        ("@step\ndef f() -> 'list[Hidden]': ...", "`return` does not resolve"),
        ("@agent\nasync def f(ctx, job: Job | None): ...", "`job` is a union"),
    ],
)
async def test_an_annotation_that_would_be_passed_over_stops_the_folder(write, tmp_path, definition, why):
    head = "import dataclasses\nfrom runtree import agent, step\n@dataclasses.dataclass\nclass Job: ...\n"
    write(f"my_{tmp_path.name}.py", head + definition)
    with pytest.raises(SetupError, match=f"{tmp_path.name}.py.*f: the annotation of {why}"):
        await catalog(tmp_path)
