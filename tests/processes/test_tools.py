"""Tool calls, the lists that allow them, the workspace, and calls that a crash interrupts."""

import shutil

import pytest

from runtree import InvalidRequest, Spec, Status
from runtree_service.agents.tools import files
from runtree_service.agents.tools.tool import ToolError
from tests.support.obedient import TOOL_AGENTS, answers, obey, orders, told
from tests.support.provider import Provider
from tests.support.server import Server
from tests.support.waiting import all_events, events_until, eventually, kind

SPAWN_TOOLS = ["spawn_agents", "poll_agents", "cancel_agents", "message_agent"]


@pytest.fixture(scope="module")
def provider():
    with Provider(obey) as shared:
        yield shared


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """Beside it is a folder whose name starts the same, and links lead there."""
    inside = tmp_path_factory.mktemp("files") / "work"
    outside = inside.with_name("work-private")
    (inside / "src").mkdir(parents=True)
    outside.mkdir()
    (outside / "key.txt").write_text("needle: classified")
    (inside / "notes.txt").write_text("one\nneedle two\nthree\n")
    (inside / "src" / "app.py").write_text("needle = 1\n")
    (inside / "src" / "logo.png").write_bytes(b"\x89PNG needle")
    (inside / "same.md").symlink_to("notes.txt")
    (inside / "file-link.txt").symlink_to(outside / "key.txt")
    (inside / "folder-link").symlink_to(outside)
    (inside / "loop").symlink_to("loop")
    return inside


@pytest.fixture(scope="module")
def server(provider, workspace):
    options = {"config": provider.config, "workspace": workspace, "lease_seconds": None}
    with Server(f"sqlite:///{workspace.parent}/db", TOOL_AGENTS, **options) as shared:
        yield shared


def spawn(agent, prompt, **more):
    return "spawn_agents", {"agents": [{"agent": agent, "prompt": prompt, **more}]}


async def test_a_python_function_is_described_to_the_model_and_called(client, provider):
    assert await told(client, "lead", ("add", {"a": 2, "b": 3}), ("add", {"a": 2})) == [
        '{"sum":5}',
        '{"sum":3}',
    ]
    assert provider.requests[-1].tools == ["add", *SPAWN_TOOLS]
    offered = provider.requests[-1].body["tools"][0]["function"]
    assert (offered["description"], offered["parameters"]["required"]) == ("Adds two numbers.", ["a"])


async def test_bad_arguments_and_exceptions_become_ordinary_tool_results(client):
    cases = [
        (("add", {"a": "two"}), "arguments.a: 'two' is not of type 'integer'"),
        (("add", {}), "'a' is a required property"),
        (("add", {"a": 1, "c": 1}), "'c' was unexpected"),
        (("add", '{"a": '), "the arguments are not JSON"),
        (("add", "[1]"), "must be a JSON object"),
        (("Bash", {}), "you may not call 'Bash': your tools are add, explode"),
        (("explode", ""), "ValueError: no such order"),
        (("add", {"a": 1}), '"sum":2'),
    ]
    results = await told(client, "worker", *(call for call, _ in cases))
    for result, (_, expected) in zip(results, cases, strict=True):
        assert expected in result


async def test_ten_calls_of_a_turn_run_at_once_and_each_gets_its_own_result(client, provider, effects):
    calls = [("pay", effects.params | {"name": str(n), "gate": "gate" if n else "last"}) for n in range(25)]
    run = await client.start("worker", orders(*calls))
    await eventually(lambda: len(effects.seen()) >= 10)
    effects.open()
    await events_until(run, "tool_finished", 24)
    effects.open("last")
    running = peak = 0
    for event in await all_events(run):
        running += (kind(event) == "tool_started") - (kind(event) == "tool_finished")
        peak = max(peak, running)
    assert peak == 10
    messages = provider.requests[-1].body["messages"]
    results = {message["tool_call_id"]: message["content"] for message in messages[-25:]}
    assert [results[call["id"]] for call in messages[-26]["tool_calls"]] == [
        f"{n} is done" for n in range(25)
    ]


async def test_a_grandchilds_forbidden_call_is_refused_at_execution(client, provider, tmp_path):
    task = orders(("touch", {"path": str(tmp_path / "touched")}), ("add", {"a": 1}))
    middle = orders(spawn("worker", task))
    await told(client, "lead", spawn("lead", middle, tools=["add", "spawn_agents"]))
    grandchild = [request for request in provider.requests if request.prompt == task][-1]
    assert grandchild.tools == ["add"]
    refused, allowed = grandchild.said("tool")
    assert "you may not call 'touch': your tools are add" in refused
    assert allowed == '{"sum":2}'
    assert not (tmp_path / "touched").exists()

    await told(client, "lead", spawn("lead", middle))
    assert (tmp_path / "touched").exists()


async def test_a_list_binds_descendants_through_a_code_agent_and_cannot_be_widened(client):
    children = [
        {"agent": "worker", "prompt": orders(("explode", {}))},
        {"agent": "worker", "prompt": orders(("add", {"a": 1})), "tools": ["Read"]},
        {"agent": "worker", "tools": ["add", "explode"]},
        {"agent": "general", "tools": ["explode"]},
    ]
    result = await client.run("relay", params={"children": children}, tools=["add", "Read"])
    inherited, narrowed, *widened = result.structured
    assert "your tools are add, Read" in inherited
    assert "your tools are Read" in narrowed
    assert widened == ["spec.tools: 'explode' is not a tool that this run may have: use Read, add"] * 2


async def test_a_list_never_gives_an_agent_a_tool_that_its_file_lacks(client):
    (result,) = await told(client, "lead", ("explode", {}), tools=["add", "explode", "spawn_agents"])
    assert "you may not call 'explode'" in result


async def test_a_list_without_the_spawn_tool_ends_delegation(client):
    (result,) = await told(client, "lead", spawn("worker", "hello"), tools=["add"])
    assert "you may not call 'spawn_agents'" in result


async def test_an_unknown_name_in_a_list_is_refused_with_the_valid_names(client):
    message = (
        "'Bash' is not a tool that this run may have: use Glob, Grep, Read, add, explode, look, pay, touch"
    )
    with pytest.raises(InvalidRequest, match=message):
        await client.start("worker", tools=["Bash"])
    assert (
        message.replace("add,", "add, ask_user, decide,")
        in (await told(client, "lead", spawn("general", "hello", tools=["Bash"])))[0]
    )
    (child,) = (await (await client.start("external")).spawn([Spec("worker", tools=["Bash"])])).children
    assert (child.child_run_id, child.error.reason, child.error.message) == ("", "UNKNOWN_TOOL", message)


async def test_a_model_spawns_only_the_agents_that_its_file_names(client):
    (result,) = await told(client, "lead", spawn("external", "hello"))
    assert "lead may spawn only general, lead, relay, worker" in result


async def test_the_general_agent_has_exactly_the_tools_listed(client, provider):
    assert await told(client, "general", ("add", {"a": 4}), tools=["add", "Read"]) == ['{"sum":5}']
    assert provider.requests[-1].tools == ["add", "Read"]
    assert "your tools are none" in (await told(client, "general", ("add", {"a": 4})))[0]


async def test_read_glob_and_grep_see_the_workspace(client, workspace):
    cases = [
        ("Read", {"file_path": "src/../same.md"}, "1\tone\n2\tneedle two\n3\tthree"),
        ("Read", {"file_path": str(workspace / "notes.txt"), "offset": 3}, "3\tthree"),
        (
            "Read",
            {"file_path": "notes.txt", "limit": 1},
            "1\tone\n[the file has 3 lines: read on from offset 2]",
        ),
        ("Glob", {"pattern": "**"}, "notes.txt\nsame.md\nsrc/app.py\nsrc/logo.png"),
        ("Glob", {"pattern": "./**/*.{py,txt}"}, "notes.txt\nsrc/app.py"),
        ("Glob", {"pattern": "[!l]??.*", "path": "src"}, "src/app.py"),
        ("Glob", {"pattern": "*.py"}, "[no matches]"),
        (
            "Grep",
            {"pattern": "ne+dle"},
            "notes.txt:2:needle two\nsame.md:2:needle two\nsrc/app.py:1:needle = 1\n"
            "[not searched, as not UTF-8 text of up to 16 MiB: src/logo.png]",
        ),
        ("Grep", {"pattern": "needle", "glob": "*.py"}, "src/app.py:1:needle = 1"),
    ]
    assert await told(client, "worker", *(case[:2] for case in cases)) == [case[2] for case in cases]


async def test_read_glob_and_grep_cannot_leave_the_workspace(client, workspace):
    folders = ["../work-private", "src/../../work-private", f"{workspace}-private", "folder-link"]
    folders.append("loop/../folder-link")
    paths = ["file-link.txt", *(f"{folder}/key.txt" for folder in folders)]
    by_path = [("Read", {"file_path": path}) for path in paths]
    by_path += [("Grep", {"pattern": "needle", "path": path}) for path in paths + folders]
    by_path += [("Glob", {"pattern": "*", "path": folder}) for folder in folders]
    for result in await told(client, "worker", *by_path):
        assert "is outside the workspace" in result
    globs = ["file-link.*", "{..,src}/work-private/*", *(f"{folder}/*" for folder in folders)]
    by_glob = [("Glob", {"pattern": glob}) for glob in globs]
    by_glob += [("Grep", {"pattern": "needle", "glob": glob}) for glob in globs]
    for result in await told(client, "worker", *by_glob):
        assert result == "[no matches]" or "must stay inside the workspace" in result


async def test_a_search_that_could_not_be_made_does_not_pass_for_one_without_matches(client):
    cases = [
        ("Grep", {"pattern": "needle", "path": "src/logo.png"}, "cannot be read as UTF-8"),
        ("Grep", {"pattern": "needle", "path": "absent"}, "absent is not a folder"),
        ("Grep", {"pattern": "("}, "not a regular expression"),
        ("Glob", {"pattern": "*.{py"}, "not a glob"),
        ("Read", {"file_path": "src"}, "src is not a file"),
    ]
    for result, case in zip(await told(client, "worker", *(case[:2] for case in cases)), cases, strict=True):
        assert case[2] in result


def test_a_search_is_bounded_in_matches_and_in_time(tmp_path, monkeypatch):
    (tmp_path / "long.txt").write_text("line\n" * 600 + "a" * 60 + "!")
    assert (
        files.Workspace(tmp_path).grep("line").endswith(":500:line\n[cut at 500 matches: narrow the search]")
    )
    monkeypatch.setattr(files, "SEARCH_SECONDS", 0.1)
    with pytest.raises(ToolError, match="the search took over"):
        files.Workspace(tmp_path).grep("(a|aa)+$")


async def test_after_a_crash_only_safe_calls_run_again_and_an_edited_file_widens_nothing(
    serve, new_db, provider, effects, tmp_path
):
    agents = shutil.copytree(TOOL_AGENTS, tmp_path / "agents")
    (agents / "payer.md").write_text("---\ntools: pay, look\n---\n")
    server = serve(new_db(), agents, config=provider.config, max_parallel_tool_calls=2)
    effects.open("open")
    calls = [
        ("pay", effects.params | {"name": "finished", "gate": "open"}),
        ("pay", effects.params | {"name": "unsafe"}),
        ("look", effects.params | {"name": "safe"}),
        ("pay", effects.params | {"name": "queued"}),
        ("touch", {"path": str(tmp_path / "touched")}),
        spawn("worker", "hello"),
    ]
    async with server.client() as client:
        run = await client.start("payer", orders(*calls))
        await eventually(lambda: len(effects.seen()) == 3)
        server.kill()
        (agents / "payer.md").write_text("---\ntools: pay, look, touch\nspawnable: worker\n---\n")
        effects.open()
        server.start()
        finished, unsafe, safe, queued, touched, spawned = answers(await run.result())
    assert sorted(effects.seen()) == ["finished", "queued", "safe", "safe", "unsafe"]
    assert (finished, safe, queued) == ("finished is done", "safe is done", "queued is done")
    assert "its outcome is unknown. It was not run again" in unsafe
    assert "you may not call 'touch'" in touched
    assert "you may not call 'spawn_agents'" in spawned
    assert provider.requests[-1].tools == ["pay", "look"]


async def test_a_timeout_aborts_the_tool_call_in_flight_and_makes_no_further_call(client, provider, effects):
    await told(client, "worker")  # A warm server, so that the time allowed is ample.
    prompt = orders(("pay", effects.params | {"name": "begun"}))
    result = await client.run("worker", prompt, max_wall_seconds=2)
    await eventually(lambda: effects.seen() == ["begun", "begun was aborted"])
    assert (result.status, result.tool_calls) == (Status.TIMED_OUT, 1)
    assert [request.turn for request in provider.requests if request.prompt == prompt] == [1]
