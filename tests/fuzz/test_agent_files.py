"""Whatever an agent file holds, it is either an agent or an error that names the file."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtree.errors import SetupError
from runtree_service.agents.catalog import build_catalog
from runtree_service.agents.folder import read_folder
from runtree_service.agents.markdown import ModelAgent
from runtree_service.settings import Settings
from tests.fuzz.inputs import damaged, fuzz, mostly, numbers, objects, spoiled, texts

SETTINGS = Settings()
USUAL = {
    "name": "helper",
    "description": "Helps.",
    "tools": ["ask_user", "mcp__a__*", "Task(a, b)"],
    "disallowed_tools": ["Task(general)", "mcp__a"],
    "approval": ["ask_user"],
    "model": "openai:gpt-5",
    "fallback_models": ["anthropic:other"],
    "spawnable": ["general"],
    "input_schema": {"type": "object", "properties": {"n": {"type": "string", "pattern": "a+"}}},
    "output_schema": {"type": "array", "items": {"$ref": "#"}},
    "spawn_policy": {"max_children": 2, "max_wall_seconds": 5, "default_wall_seconds": 1},
    "budget": {"max_tokens": 10},
    "request_fields": {"reasoning": {"summary": "auto"}},
    "effort": "high",
    "temperature": 1,
    "stateful": True,
    "skills": ["refunds"],
    "reads_files": True,
    "limit": "",
    "batch": False,
    "closing_turn": False,
    "max_iterations": 3,
    "max_wall_seconds": 9,
}
assert USUAL.keys() == ModelAgent.model_fields.keys() - {"instructions"}
# Pieces of YAML, and of the free text that people write in its place.
PIECES = [
    *"[]{}(),:?*|>'\"#-\t\n\r\x85\u2028\ufeff",
    *(
        " ",
        ": ",
        "\n  ",
        "\n- ",
        "\n---\n",
        "\n...\n",
        "\n--- ",
        "&a ",
        "*a",
        "<<: ",
        "= ",
        "~",
        "a",
        "1",
        "0x_",
    ),
    *(
        "1:2",
        ".inf",
        "2026-13-45",
        '"\\ud800"',
        '"\\U99999999"',
        "<example>",
        "</example>",
        "\nuser: ",
        "\nname: ",
    ),
    *(
        f"!!{tag} "
        for tag in ("int", "float", "bool", "timestamp", "binary", "set", "omap", "pairs", "map", "str")
    ),
]
pieces = st.lists(st.sampled_from(PIECES), min_size=1, max_size=6).map("".join)
# Each level names the one before it nine times.
ALIASES = "{a0: &a0 [1], " + ", ".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]" for n in range(12)) + "}"
LARGE = st.sampled_from(["[" * 500, "(" * 3000, "<a>" * 1000, " " * 3000, "&a [*a]", "&a {a: *a}", ALIASES])


@st.composite
def fields(draw):
    name = draw(st.sampled_from(list(USUAL)))
    as_json = st.one_of(st.just(USUAL[name]), spoiled(USUAL[name]), numbers, objects).map(json.dumps)
    key = draw(mostly(st.just(name), st.just(name.title()) | texts | pieces))
    return f"{key}: {draw(mostly(as_json | pieces, LARGE))}"


@st.composite
def files(draw):
    text = "\n".join(["---", *draw(st.lists(fields(), min_size=1, max_size=3)), "---", "Answer."])
    data = text.encode(errors="surrogatepass")
    return draw(mostly(st.just(data), damaged(data)))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("agents") / "helper.md"


@fuzz(60)
@given(files())
def test_a_file_is_an_agent_or_an_error_that_names_it(path, content):
    path.write_bytes(content)
    try:
        catalog = build_catalog(read_folder(path.parent), {}, SETTINGS)
    except SetupError as error:
        assert str(error).startswith(f"{path}:")
    else:
        assert len(catalog.runners) == 3 or "is skipped" in catalog.warnings[0]
        for profile in catalog.rules.agents.values():  # Clients are sent all of these.
            "".join([profile.description, profile.model, *profile.spawnable]).encode()
