"""Values as exact JSON, their views, and typed values."""

import copy
import dataclasses
import math
import uuid
from datetime import date
from typing import Any

import pytest
from pydantic import AliasChoices, Base64Bytes, BaseModel, Field, SecretBytes, SecretStr, field_serializer
from pydantic_core import SchemaSerializer, SchemaValidator

from runtree import InvalidRequest, Spec
from runtree.agents import talk
from runtree.agents.specs import spawn_request
from runtree.replay import old_digests
from runtree.v1.action_pb2 import Action
from runtree.v1.event_pb2 import RunEvent
from runtree.v1.payload_pb2 import Payload
from runtree.v1.run_pb2 import RunSpec
from runtree.v1.run_service_pb2 import CreateRunRequest, GetRunResponse
from runtree.v1.store_pb2 import TreeSnapshot
from runtree.values import from_payload, from_struct, structs, to_payload
from runtree.values.shapes import RETURN, Shape
from runtree_service.agents.tools.tool import Tool, from_function
from runtree_service.api.sizes import MAX_MESSAGE_BYTES, add_views
from runtree_service.domain.rules import checks
from runtree_service.store.mapper import parse

PDF = b"%PDF\xff\x00"
SPEC = Spec(
    "a",
    "p",
    params={"z": [1, 2.0, 0.5, 1e300, None, True], "a": {"é": "x"}, "e": {}},
    output_schema={"type": "object"},
)


class Login(BaseModel):
    token: SecretStr


class Keys(BaseModel):
    keys: list[SecretBytes]


class Revealed(BaseModel):
    token: SecretStr

    @field_serializer("token", when_used="json")
    def reveal(self, token):
        return token.get_secret_value()


class Score(BaseModel):
    score: float | None


class User(BaseModel):
    user_id: int = Field(alias="userId")
    read: int = Field(0, validation_alias="readAs")
    written: int = Field(0, serialization_alias="writtenAs")
    either: int = Field(0, validation_alias=AliasChoices("one", "other"))


class Scan(BaseModel, strict=True):
    file: bytes = Field(max_length=len(PDF))


class Encoded(BaseModel):
    file: Base64Bytes


@dataclasses.dataclass
class Folder:
    scans: list[Scan]
    cover: bytes | int | None


USER = User(userId=1, readAs=2, written=3, other=4)


def shape(hint):
    def function(): ...

    function.__annotations__[RETURN] = hint
    return Shape(function, RETURN)


def through(hint, value):
    typed = shape(hint)
    return typed.load(from_payload(to_payload(typed.dump(value, "value"), "value")), "value")


def field_refused(call, *args):
    with pytest.raises(InvalidRequest) as raised:
        call(*args)
    return raised.value.field


def test_a_value_keeps_its_order_and_its_numbers():
    data = {"zoe": 2.0, "adam": [2**64 + 1, -0.0, 1e300, "é\0"], "": None}
    assert repr(checks.data(to_payload(data, "it"), 1000, "it")) == repr(data)


@pytest.mark.parametrize(
    ("data", "field"),
    [
        ([math.inf], "it[0]"),
        ({"a": {1: 2}}, "it.a"),
        ({"a": {"\ud800": 2}}, "it.a"),
        ({"a": ["\ud800"]}, "it.a[0]"),
        ({"a": {1}}, "it.a"),
        ({"a": b"x"}, "it.a"),
        ({"a": SecretStr("x")}, "it.a"),
        ([Login(token="x")], "it[0].token"),
        (Keys(keys=[b"x"]), "it.keys[0]"),
        (Score(score=math.nan), "it.score"),
        (Scan(file=PDF), "it"),
    ],
    ids=ascii,
)
def test_what_json_would_change_is_refused_by_its_field(data, field):
    assert field_refused(to_payload, data, "it") == field


@pytest.mark.parametrize(
    "text",
    ["{", "NaN", "[1e999]", '{"a": 1, "a": 2}', r'"\ud800"', "[" * 25 + "]" * 25, "[" * 5000, "9" * 5000],
)
def test_a_payload_that_readers_would_differ_on_is_refused(text):
    assert field_refused(checks.data, Payload(json=text), 10_000, "it").startswith("it")


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (bytes, PDF),
        (bytes, b"data:;base64,QQ=="),
        (dict[str, bytes | None], {"a": PDF, "b": b"", "c": None}),
        (Folder, Folder([Scan(file=PDF)], PDF)),
        (Folder, Folder([], 3)),
        (Encoded, Encoded(file=b"/w==")),
        (bytes | str, "text"),
        (str, "data:;base64,QQ=="),
        (User, USER),
        (Revealed, Revealed(token="x")),
        (tuple[date, set[int]], (date(2030, 1, 2), {1, 2})),
    ],
)
def test_a_typed_value_arrives_as_it_was(hint, value):
    assert through(hint, value) == value


def test_bytes_that_spell_text_travel_as_that_text():
    assert shape(list[bytes]).dump(["é".encode(), b"\xff"], "") == ["é", "data:;base64,/w=="]


def test_a_model_that_nothing_annotates_validates_as_itself():
    assert User.model_validate(from_payload(to_payload(USER, "it"))) == USER


@pytest.mark.parametrize(
    ("hint", "value", "field"),
    [
        (Login, Login(token="x"), "value.token"),
        (Keys, Keys(keys=[b"x"]), "value.keys[0]"),
        (SecretStr, "x", "value"),
        (Score, Score(score=math.inf), "value.score"),
        (dict[str, Any], {"on": date(2030, 1, 2)}, "value.on"),
        (dict[str, Any], {"a": {1: 2}}, "value.a"),
        (dict[str, Any], {"a": {1}}, "value.a"),
        (dict[str, Any], {"a": Login(token="x")}, "value.a.token"),
        (list[str | bytes], [b"x"], "value[0]"),
    ],
)
def test_a_typed_value_that_would_arrive_as_another_is_refused_by_its_field(hint, value, field):
    assert field_refused(through, hint, value) == field


def test_a_view_has_a_long_number_as_text_and_may_be_sent_back_beside_its_payload():
    request = CreateRunRequest(spec=Spec("a", params={"n": 2.0, "id": 2**63}).proto)
    sent = request.SerializeToString()
    structs.fill(request)
    assert from_struct(request.spec.params) == {"id": str(2**63), "n": 2}
    assert structs.lift_request(request).SerializeToString() == sent


def test_a_view_that_differs_from_its_payload_or_was_rounded_is_refused():
    both = RunSpec(params={"n": True}, params_payload={"json": '{"n": 1}'})
    assert field_refused(structs.lift_request, CreateRunRequest(spec=both)) == "spec.params"
    rounded = RunSpec(params={"ids": [float(2**60)]})
    assert field_refused(structs.lift_request, CreateRunRequest(spec=rounded)) == "spec.params.ids[0]"


def test_a_view_that_has_no_room_says_so_and_the_others_stay():
    zeros = to_payload([0] * 500_000, "")
    response = GetRunResponse(spec=SPEC.proto, result={"structured_payload": zeros})
    add_views(response)
    assert response.ByteSize() < MAX_MESSAGE_BYTES and response.result.structured_payload == zeros
    assert list(from_struct(response.result.structured)) == ["@omitted"]
    assert from_struct(response.spec.output_schema) == {"type": "object"}


def test_an_old_record_gives_its_values_as_it_did():
    old = TreeSnapshot(events=[RunEvent(state_changed={"z": 2.0, "a": [0.5]}), RunEvent(state_changed={})])
    full, empty = parse(TreeSnapshot, old.SerializeToString()).events
    assert [event.state_changed_payload.json for event in (full, empty)] == ['{"a":[0.5],"z":2}', "{}"]
    assert (full.WhichOneof("kind"), len(full.state_changed)) == ("state_changed", 0)


def test_a_spec_has_the_digest_that_format_2_stored_however_it_is_written():
    as_view = structs.lift_request(structs.with_views_only(SPEC.proto))
    assert as_view != SPEC.proto
    stored = "736aa59c3736e10a7505e8175e5ab7939b9798c80f51598c45ba0e138f32f88a"
    assert checks.digest(as_view).hex() == checks.digest(SPEC.proto).hex() == stored
    assert checks.digest(Spec("a", params={}).proto).hex().startswith("e9ed4fddd72fe8a2")
    assert len({checks.digest(Spec("a", params={"id": 2**63 + n}).proto) for n in (0, 1)}) == 2


def test_a_call_has_the_digest_that_format_2_stored():
    spawn = Action(spawn=spawn_request([SPEC, Spec("b", params={})], "wait"))
    send = Action(send=talk.send_request("r", "", [2.0, "x"], "", False))
    assert [old_digests.of_action(["t"], action).hash.hex() for action in (spawn, send)] == [
        "a2aed66982623ab51914ed7b99b4b1d938d9226fcc166cdbed46f06b",
        "ade928f8709d41aa6da075bb508810bb508810bbc9ef5b0d86562e9e",
    ]


class Card(BaseModel):
    number: str
    limit: int = Field(9, alias="atMost")


async def test_a_tools_defaults_are_written_out_if_they_can_be_passed():
    def pay(
        cards: list[Card],
        cents: int = 1234,
        key: uuid.UUID = Field(default_factory=uuid.uuid4),  # noqa: B008
        note: str = None,  # noqa: RUF013
        token: SecretStr = SecretStr("x"),  # noqa: B008
    ): ...

    tool = from_function(pay, False)
    filled = await tool.with_defaults({"cards": [{"number": "1"}]})
    assert await tool.with_defaults(filled) == filled
    assert uuid.UUID(filled.pop("key"))
    assert filled == {"cards": [{"number": "1", "atMost": 9}], "cents": 1234}
    assert await tool.with_defaults({"cards": 1}) == {"cards": 1}
    schema = {"properties": {"a": {"default": 1}, "b": {"type": "string", "default": None}}}
    assert await Tool("remote", "", schema, None).with_defaults({}) == {"a": 1}


def test_the_private_option_that_lets_a_models_schema_be_rewritten_is_there():
    """pydantic has no public way. If this fails after an upgrade, see models.py."""

    class Inner(BaseModel):
        text: str

    schema = copy.deepcopy(Inner.__pydantic_core_schema__)
    field = schema["schema"]["fields"]["text"]
    field["validation_alias"] = field["serialization_alias"] = "other"
    assert SchemaValidator(schema, _use_prebuilt=False).validate_python({"other": "a"}) == Inner(text="a")
    written = SchemaSerializer(schema, _use_prebuilt=False).to_python(Inner(text="a"), by_alias=True)
    assert written == {"other": "a"}


@pytest.mark.parametrize(
    "flaw", ["NaN", "-Infinity", "1e999", r'"\uDC00"', r'{"\ud800": 1}', "[" * 23 + "]" * 23]
)
def test_a_flaw_deep_in_a_payload_is_refused_by_its_field(flaw):
    text = f'{{"a": [1, {flaw}]}}'
    assert field_refused(checks.data, Payload(json=text), 10_000, "it").startswith("it.a[1]")


def test_a_sound_payload_is_not_visited_item_by_item(monkeypatch):
    monkeypatch.delattr(checks, "plain")
    data = [{"a": [1.5, None, "é"], "b": {}}] * 3
    assert checks.data(to_payload(data, "it"), 1000, "it") == data
