"""One request to the loopback provider, made in this process: what is sent, and how the reply is read."""

import json

import pytest
from pydantic_ai.messages import ModelRequest, ToolReturnPart, UserPromptPart
from pydantic_ai.tools import ToolDefinition

from runtree.metered.accounts import charging
from runtree.v1.event_pb2 import ModelInput
from runtree_service.agents.model.failures import AttemptFailed
from runtree_service.agents.model.pacing import Pace
from runtree_service.agents.model.provider import Provider, Request
from runtree_service.agents.model_book import ModelBook
from runtree_service.settings import Settings
from runtree_service.settings.tables import Tuning
from tests.support.metering import Books
from tests.support.provider import Reply

pytest_plugins = ["tests.support.models"]
pytestmark = pytest.mark.filterwarnings("ignore:Model .* is deprecated")

GO = ModelRequest([UserPromptPart("go")])
SECRETS = {
    "OPENAI_ORG_ID": "org-secret",
    "OPENAI_PROJECT_ID": "project-secret",
    "OPENAI_CUSTOM_HEADERS": "X-Gateway: Bearer openai-secret",
    "ANTHROPIC_CUSTOM_HEADERS": "X-Gateway: anthropic-secret",
}


@pytest.fixture
def ask(provider):
    root = provider.url.removesuffix("/v1")
    tables = {name: {"base_url": provider.url} for name in ("mine", "openrouter", "deepseek", "openai")}
    tables |= {name: {"base_url": root, "api": "anthropic"} for name in ("anthropic", "gateway")}
    tables["uncached"] = tables["gateway"] | {"prompt_caching": False}
    book = ModelBook(Settings(providers=tables))

    async def request(model, reply="Hello.", after=(), tools=(), cap=5000, **tuning):
        provider.script = lambda request: reply
        asked = Request([GO, *after], list(tools), closing=False, origin=ModelInput())
        with charging(request.books):
            return await Provider(model, book, Pace()).stream(
                asked, {}, Tuning(**tuning), cap, lambda text: None, ""
            )

    request.books = Books()
    return request


@pytest.fixture(autouse=True)
def dummy_keys(monkeypatch):
    for maker in ("OPENAI", "ANTHROPIC"):
        monkeypatch.setenv(f"{maker}_API_KEY", "dummy-key")


def chunk(finish=None, usage=None, **delta):
    choice = {"index": 0, "delta": delta, "finish_reason": finish}
    head = {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "m"}
    return head | {"choices": [choice], "usage": usage}


def counts(read, written, unlisted=0):
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written + unlisted}


def piece(index, call_id, name, arguments):
    function = {"name": name, "arguments": arguments}
    return chunk(tool_calls=[{"index": index, "id": call_id, "type": "function", "function": function}])


def error(kind):
    return {"type": "error", "error": {"type": kind, "message": "no"}}


def result(response):
    return ModelRequest([ToolReturnPart(c.tool_name, "ok", c.tool_call_id) for c in response.tool_calls])


@pytest.mark.parametrize(
    "usages",
    [
        [counts(980, n + 1) for n in range(20)],
        [counts(980, 20), None, counts(0, 0)],
        [counts(980, 1), *[counts(0, 1)] * 19],
        [counts(980, 5, unlisted=15)],
    ],
    ids=["running", "then nothing", "additions", "reasoning only in the total"],
)
async def test_usage_is_counted_once_however_it_is_streamed(ask, usages):
    events = [*(chunk(content="a", usage=usage) for usage in usages), chunk("stop")]
    await ask("mine:m", Reply(events=events))
    used = ask.books.settles[0].usage
    assert (used.input_tokens, used.output_tokens) == (980, 20)


@pytest.mark.parametrize(
    "pieces",
    [
        [(0, "a", "echo", "[1]"), (0, "b", "echo", "[2]")],
        [(None, "a", "echo", "[1]"), (None, "b", "echo", "[2]")],
        [(0, "a", "echo", "[1]"), (0, "a", "echo", "[1]"), (1, "b", "echo", "[2]")],
        [(0, None, "echo", "[1]"), (0, None, "echo", "[2]")],
        [(0, "a", "echo", "["), (0, None, None, "1]"), (0, "b", "echo", "["), (0, "", None, "2]")],
        [(0, "a", "echo", "["), (0, "a", "echo", "1]"), (1, "b", "echo", "["), (1, "c", None, "2]")],
        [(0, "a", "echo", "["), (0, "b", "echo", "["), (0, "a", None, "1]"), (0, "b", None, "2]")],
    ],
)
async def test_two_streamed_calls_stay_two_however_they_are_numbered(ask, pieces):
    response = await ask("mine:m", Reply(events=[*(piece(*each) for each in pieces), chunk("tool_calls")]))
    assert [(call.tool_name, call.args) for call in response.tool_calls] == [("echo", "[1]"), ("echo", "[2]")]


@pytest.mark.parametrize(
    ("model", "field", "value"),
    [
        (
            "openrouter:google/gemini-3-pro",
            "reasoning_details",
            [{"type": "reasoning.encrypted", "data": "sealed"}],
        ),
        ("deepseek:deepseek-reasoner", "reasoning_content", "sealed"),
    ],
)
async def test_reasoning_goes_back_to_its_own_provider_and_to_no_other(ask, provider, model, field, value):
    events = [chunk(**{field: value}), piece(0, "a", "echo", "{}"), chunk("tool_calls")]
    response = await ask(model, Reply(events=events))
    await ask(model, after=[response, result(response)])
    await ask("mine:m", after=[response, result(response)])
    assert "sealed" in str(provider.requests[1].body["messages"][1][field])
    assert "sealed" not in str(provider.requests[2].body)


@pytest.mark.parametrize(
    ("model", "reply", "retry", "billed"),
    [
        ("anthropic:m", Reply(events=[error("overloaded_error")]), True, False),
        ("anthropic:m", Reply(events=[error("api_error")]), True, False),
        ("anthropic:m", Reply(events=[error("invalid_request_error")]), False, False),
        ("openai:m", Reply(events=[{"type": "error", "code": "server_error", "message": "no"}]), True, False),
        ("mine:m", Reply(events=[{"error": {"message": "busy"}}]), True, False),
        ("openrouter:a/b", Reply(events=[{"error": {"code": 502, "message": "busy"}}]), True, True),
        (
            "mine:m",
            Reply(events=[chunk(content="Hal"), {"error": {"code": 429, "message": "no"}}]),
            True,
            True,
        ),
        ("mine:m", Reply(events=[]), True, True),
        ("mine:m", Reply(status=408), True, True),
        ("anthropic:m", Reply(status=409), True, False),
        ("openai:m", Reply(status=400, headers={"x-should-retry": "true"}), True, False),
        ("anthropic:m", Reply(status=500, headers={"x-should-retry": "false"}), False, False),
    ],
)
async def test_a_failure_is_retried_and_charged_as_its_kind_deserves(ask, model, reply, retry, billed):
    with pytest.raises(AttemptFailed) as failed:
        await ask(model, reply)
    assert (failed.value.retry, not ask.books.settles[0].HasField("usage")) == (retry, billed)


@pytest.mark.parametrize("headers", [{"Retry-After": "1.5"}, {"retry-after-ms": "1500", "Retry-After": "2"}])
async def test_a_wait_may_be_a_fraction_of_a_second(ask, headers):
    with pytest.raises(AttemptFailed) as failed:
        await ask("mine:m", Reply(status=429, headers=headers))
    assert failed.value.retry_after == 1.5


@pytest.mark.parametrize(("model", "sent"), [("openai", 3), ("anthropic", 1), ("mine", 0), ("gateway", 0)])
async def test_a_makers_headers_go_only_to_it_and_into_no_error(ask, provider, monkeypatch, model, sent):
    for name, value in SECRETS.items():
        monkeypatch.setenv(name, value)
    await ask(f"{model}:m")
    seen = [value.split()[-1] for value in provider.requests[0].headers.values() if "secret" in value]
    assert len(seen) == sent
    with pytest.raises(AttemptFailed) as failed:
        await ask(f"{model}:m", Reply(f"wrong: {seen}", status=401))
    assert "secret" not in failed.value.message


@pytest.mark.parametrize(
    ("model", "tuning", "fields"),
    [
        ("openai:gpt-4o", {"effort": "high"}, {"store": False, "reasoning": None}),
        ("openai:gpt-4o", {"request_fields": {"store": True}}, {"store": True}),
        ("openai:house", {"effort": "low"}, {"reasoning": {"effort": "low"}}),
        ("mine:m", {"effort": "none"}, {"store": None, "reasoning_effort": "none"}),
        ("anthropic:claude-opus-5-5", {"effort": "max"}, {"output_config": {"effort": "max"}}),
        ("anthropic:claude-opus-5-5", {"effort": "none"}, {"output_config": {"effort": "low"}}),
        ("anthropic:claude-sonnet-4-5", {"temperature": 0.25}, {"temperature": 0.25}),
        ("anthropic:claude-sonnet-4-5", {"effort": "high", "cap": 1025}, {"max_tokens": 1025}),
        (
            "anthropic:claude-sonnet-4-5",
            {"effort": "high", "cap": 900},
            {"max_tokens": 900, "thinking": None},
        ),
        ("gateway:claude-sonnet-4-5", {"effort": "max"}, {"max_tokens": 5000}),
    ],
)
async def test_settings_reach_each_provider_in_its_own_terms(ask, provider, model, tuning, fields):
    await ask(model, **tuning)
    assert {name: provider.requests[0].body.get(name) for name in fields} == fields


@pytest.mark.parametrize(
    ("model", "marked"),
    [("gateway:m", True), ("openrouter:anthropic/claude-sonnet-4.5", True), ("uncached:m", False)],
)
async def test_caching_is_asked_for_through_other_servers_unless_turned_off(ask, provider, model, marked):
    await ask(model)
    assert ("cache_control" in str(provider.requests[0].body)) == marked


BY_ID, BY_NAME = ({"properties": {name: {"type": "string"}}, "required": [name]} for name in ("id", "name"))


@pytest.mark.parametrize("model", ["anthropic:claude-sonnet-4-5", "openai:gpt-4o"])
@pytest.mark.parametrize(
    "schema",
    [
        {"anyOf": [BY_ID, BY_NAME]},
        {"type": "object", "oneOf": [{"$ref": "#/$defs/a"}, {"allOf": [BY_NAME]}], "$defs": {"a": BY_ID}},
        {"$ref": "#/definitions/a", "definitions": {"a": BY_ID}, "not": False} | BY_NAME,
    ],
)
async def test_a_tool_whose_schema_branches_is_offered_as_one_object(ask, provider, model, schema):
    await ask(model, tools=[ToolDefinition(name="find", parameters_json_schema=schema, strict=False)])
    [tool] = provider.requests[0].body["tools"]
    assert set((tool.get("input_schema") or tool["parameters"])["properties"]) == {"id", "name"}
    assert json.dumps(next(iter(schema.keys() & {"anyOf", "oneOf", "$ref"}))) in tool["description"]


async def test_a_tool_that_anthropic_would_refuse_is_left_out_with_a_warning(ask, provider, caplog):
    tools = [
        ToolDefinition(name=name, parameters_json_schema={"properties": {parameter: {"type": "array"}}})
        for name, parameter in [("odd", "$filter"), ("plain", "ids")]
    ]
    await ask("anthropic:claude-sonnet-4-5", tools=tools)
    [tool] = provider.requests[0].body["tools"]
    assert tool["input_schema"]["properties"] == {"ids": {"type": "array", "items": {}}}
    assert "goes without the tool odd" in caplog.text
