"""A team's file: as people save it, and each mistake by its line."""

import json
from contextlib import AsyncExitStack

import jsonschema
import pytest
import yaml
from typer.testing import CliRunner

from runtree import SetupError
from runtree_service.agents.folder import read_folder
from runtree_service.agents.team_files import TeamFile
from runtree_service.bootstrap import open_catalog
from runtree_service.cli.main import app
from runtree_service.embedding import read_settings

TEAM = """\
agents:
  critic: {instructions: Find flaws.}
start: draft
states:
  draft: {agent: general, prompt: "{{ input }}", next: review, max_visits: 3}
  review:
    agent: critic
    prompt: |
      Judge this:
      {{ draft }}
    next:
      - {if: "review == 'ok'", to: done}
      - to: draft
  done: {end: "{{ draft }}"}
"""
BOMB = "a: &a [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"{name}: &{name} [{', '.join(['*' + before] * 9)}]\n"
    for before, name in zip("abcdefghij", "bcdefghijk", strict=True)
)


def load(folder, text):
    (path := folder / "blog.team.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return TeamFile(path).team


async def mistakes_in(folder, text):
    with pytest.raises(SetupError) as caught:
        load(folder, text)
        async with AsyncExitStack() as stack:
            await open_catalog(read_settings({"agents": folder}), stack)
    return str(caught.value).replace(f"{folder}/blog.team.yaml:", "").splitlines()


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (
            "agent: critic",
            "agent: critik",
            "7: states.review.agent: there is no agent 'critik': did you mean `critic`",
        ),
        ("start: draft", "start: drfat", "3: start: there is no state 'drfat': did you mean `draft`?"),
        ("- to: draft", "- to: nowhere", "13: states.review.next.to: there is no state 'nowhere'"),
        ("next: review", "next: review, on_error: x", "5: states.draft.on_error: there is no state 'x'"),
        (", max_visits: 3", "", "5: states.draft: the cycle through draft, review is endless"),
        ("- to: draft", "- to: review", "6: states.review: the cycle through review is endless"),
        ("  done:", "  lost: {end: x}\n  done:", "14: states.lost: nothing leads here"),
        ("- to: draft", "- to: draft\n      - to: done", "14: states.review.next: is never taken"),
        ("      {{ draft }}", "      {{ drafft }}", "10: states.review.prompt: there is no name 'drafft'"),
        (
            "      {{ draft }}",
            "      {{ drafft | default('') }}",
            "10: states.review.prompt: there is no name",
        ),
        (
            "      {{ draft }}",
            "      {{ draft | lowr }}",
            "10: states.review.prompt: there is no filter 'lowr'",
        ),
        ("      {{ draft }}", "      {{ item }}", "10: states.review.prompt: there is no name 'item'"),
        ("{{ input }}", "{{ done }}", "5: states.draft.prompt: the state 'done' never comes before this"),
        ("review == 'ok'", "review = 'ok'", "12: states.review.next.if: expected token"),
        ("Find flaws.", '"{{ draft }}"', "2: agents.critic.instructions: there is no name 'draft'"),
        ("Find flaws.", "x, tools: [nope]", "2: agents.critic.tools: there is no tool 'nope'"),
        ("Find flaws.", "x, model: nope", "2: agents.critic.model: "),
        ("Find flaws.", "x, output_schema: {type: text}", "2: agents.critic.output_schema: "),
        ("start:", "input_schema: {type: text}\nstart:", "3: input_schema: "),
        ("start:", "spawn_policy:\n  max_children: 0\nstart:", "4: spawn_policy.max_children: "),
        ("max_visits", "max_visit", "5: states.draft.max_visit: there is no key 'max_visit': did you mean"),
        ("max_visits: 3", "max_visits: 010", "5: states.draft.max_visits: Input should be a valid integer"),
        ("max_visits: 3", "max_visits: 3, wait: any", "5: states.draft.wait: does not belong here"),
        ("max_visits: 3", "each: '[]', wait: some", "5: states.draft.wait: must be all, any or a number"),
        (' prompt: "{{ input }}",', "", "5: states.draft: needs a prompt"),
        (" next: review,", "", "5: states.draft.next: is required"),
        (
            "agent: general, prompt:",
            "questions: {a: {question: q, choices: [x]}}, decide:",
            "5: states.draft.questions.a: ",
        ),
        (
            "agent: general, prompt:",
            'questions: {a: "{{ input }}?"}, decide:',
            "5: states.draft.questions.a: a question is no",
        ),
        ("{{ input }}", "{{ .Input }}", "5: states.draft.prompt: unexpected '.': begin with the name"),
        ("'ok'", "'ok' && true", "12: states.review.next.if: unexpected char '&' at 18: write `and`"),
        ("'ok'", "null", "12: states.review.next.if: write `none` for null"),
        (
            "review == 'ok'",
            "{{ review }} == 'ok'",
            "12: states.review.next.if: a condition is one expression",
        ),
        (
            "review == 'ok'",
            "visits.drafts > 2",
            "12: states.review.next.if: in visits, there is no key 'drafts'",
        ),
        ("- to: draft", "- {else: x, to: draft}", "13: states.review.next.else: leave it out"),
        ("{end:", "{agent: x, end:", "14: states.done.agent: does not belong here, in a state with `end`"),
        ("{end:", "{finish:", "14: states.done: a state needs one of"),
        ("done", "all-done", "14: states.all-done: its name must be letters"),
        ("done", "visits", "14: states.visits: its name has a meaning"),
        ("  done:", "  draft: {end: x}\n  done:", "14: 'draft' is already given on line 5"),
        ('"{{ input }}"', "{{ input }}", "5: put a text that starts with {{"),
        ("agent: critic", "agent: {{ input }} now", "7: put a text that starts with {{"),
        ("    agent: critic", "\xa0" * 4 + "agent: critic", "7: has a no-break space"),
        ("agent: critic", "agent:\xa0critic", "7: has a no-break space"),
        ("    agent: critic", "\tagent: critic", "7: has a tab"),
        ("agent: critic", "agent: Fix issue #12", "7: YAML cuts this text at its #"),
        ("agent: critic", "agent: Note: this", "7: mapping values are not allowed here: put a text"),
        ("\"review == 'ok'\"", "! review", "12: YAML reads ! as a tag"),
        ("critic\n", "!!python/name:os.system\n", "7: YAML reads ! as a tag"),
        ("critic\n", "cri\0tic\n", "7: has a control character"),
        ("critic\n", "*nobody\n", "7: found undefined alias"),
        ("critic\n", "&self [*self]\n", "7: is too large or too deep"),
        ("agents:", BOMB + "agents:", "1: is too large or too deep"),
        (TEAM, "- " * 2000, "1: is nested too deeply"),
        (TEAM, "- a", "1: the file: must have keys and values"),
    ],
    ids=lambda text: text[:30],
)
async def test_a_mistake_is_named_with_its_line(tmp_path, old, new, expected):
    [mistake] = await mistakes_in(tmp_path, TEAM.replace(old, new))
    assert mistake.startswith(expected)


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("sort.topic == 'biling'", """sort.topic is never 'biling': it is one of ["billing", "bug"]"""),
        ("sort.topic not in ['bug', 'Billing']", "sort.topic is never 'Billing'"),
        ("sort.urgent == 'yes'", "sort.urgent is never 'yes': it is one of [true, false]"),
        ("sort.urgnet", "in sort, there is no key 'urgnet': did you mean `urgent`?"),
        ("decisions.done.urgent.by_person", "in decisions, there is no key 'done'"),
        ("error.text is defined", "in error, there is no key 'text'"),
    ],
)
async def test_a_condition_that_a_decision_could_never_meet_is_a_mistake(tmp_path, condition, expected):
    scale = "{question: b, scale: [1, 5]}"
    text = f"""start: sort
states:
  sort:
    decide: x
    questions: {{urgent: Is it, topic: {{question: a, choices: [billing, bug]}}, n: {scale}}}
    next: [{{if: "{condition} or sort.topic == 'bug' or sort.n == 3 or sort.urgent == true", to: done}}]
  done: {{end: x}}"""
    [mistake] = await mistakes_in(tmp_path, text)
    assert mistake.startswith(f"6: states.sort.next.if: {expected}")


def test_a_team_in_a_file_of_another_name_is_not_skipped_in_silence(tmp_path):
    (tmp_path / "blog.yaml").write_text(TEAM)
    (tmp_path / "compose.yaml").write_text("services: {}")
    [warning] = read_folder(tmp_path).warnings
    assert warning.endswith("blog.yaml: is skipped: a team's file is named NAME.team.yaml")


async def test_all_mistakes_are_named_at_once(tmp_path):
    found = await mistakes_in(tmp_path, TEAM.replace("to: done", "to: draft").replace("general", "nobody"))
    assert [line.partition(":")[0] for line in found] == ["5", "5", "6", "14"]
    assert "no way leads from here to an end" in found[2]


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + TEAM,
        TEAM.replace("\n", "\r\n"),
        f"---\n# A comment\n{TEAM}...\n",
        TEAM.rstrip(),
        json.dumps(yaml.safe_load(TEAM)),
    ],
    ids=["bom", "crlf", "markers", "no last newline", "json"],
)
def test_a_file_loads_alike_however_it_was_saved(tmp_path, saved):
    assert load(tmp_path, saved) == load(tmp_path, TEAM)


def test_only_what_json_would_take_for_a_number_or_a_boolean_is_one(tmp_path):
    team = load(
        tmp_path,
        "start: on\nstates: {on: {end: [no, off, 007, 1:30, 2026-01-02, .inf, 1e3, -2, True, null]}}",
    )
    assert team.states["on"].end == ["no", "off", "007", "1:30", "2026-01-02", ".inf", 1000.0, -2, True, None]


def test_anchors_share_keys(tmp_path):
    team = load(
        tmp_path,
        TEAM.replace("critic: {", "critic: &c {model: m, ").replace(
            "start", "  other: {<<: *c, model: n}\nstart"
        ),
    )
    assert (team.agents["other"].instructions, team.agents["other"].model) == ("Find flaws.", "n")


def test_the_schema_serves_an_editor():
    schema = json.loads(CliRunner().invoke(app, ["team-schema"]).stdout)
    jsonschema.validate(yaml.safe_load(TEAM), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(TEAM.replace("max_visits", "max_visit")), schema)


def test_the_graph_is_printed_as_mermaid_in_which_a_condition_stays_text(tmp_path):
    load(tmp_path, TEAM.replace("'ok'", "'\\\"<b>'").replace("next: review", "next: review, on_error: done"))
    assert CliRunner().invoke(app, ["graph", "blog", "--agents", str(tmp_path)]).stdout.splitlines() == [
        "flowchart TD",
        "    s0((start)) --> s1",
        '    s1["draft<br>agent general, max_visits 3"]',
        '    s2["review<br>agent critic"]',
        '    s3(["done<br>end"])',
        "    s1 --> s2",
        "    s1 -. error .-> s3",
        "    s2 -- \"review == '#34;#60;b#62;'\" --> s3",
        "    s2 --> s1",
    ]
    assert (
        "did you mean `blog`" in CliRunner().invoke(app, ["graph", "blogg", "--agents", str(tmp_path)]).stderr
    )


def test_check_takes_an_agent_that_is_said_to_be_a_workers(tmp_path):
    load(tmp_path, text := TEAM.replace("general", "remote"))
    refused = CliRunner().invoke(app, ["check", "--agents", str(tmp_path)])
    assert (refused.exit_code, "blog.team.yaml:5:" in refused.stderr) == (2, True)
    load(tmp_path, f"worker_agents: [remote]\ndescription: Writes posts.\n{text}")
    assert "blog\n    Writes posts." in CliRunner().invoke(app, ["check", "--agents", str(tmp_path)]).stdout
