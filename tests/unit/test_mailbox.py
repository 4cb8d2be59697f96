"""The rules of a run's mailbox."""

from copy import copy

import pytest

from runtree.values import to_payload
from runtree_service.domain.talk import mailbox
from tests.support.domain import World


@pytest.fixture
def world():
    return World("code", max_unread_messages=4, max_prompt_bytes=100, max_params_bytes=100)


def take(world, topic=""):
    return world.call(world.root, receive={"topic": topic, "timeout": {}})().message.text


def test_messages_are_delivered_once_and_in_order_within_their_topic(world):
    for text, topic in [("a1", "a"), ("plain", ""), ("a2", "a"), ("b1", "b")]:
        world.send(world.root, text, topic=topic)
    assert [take(world, topic) for topic in ("b", "a", "a", "a", "", "")] == [
        "b1",
        "a1",
        "a2",
        "",
        "plain",
        "",
    ]


def test_receives_that_wait_get_a_message_each_in_the_order_that_they_began(world):
    other, first, second = (world.call(world.root, receive={"topic": topic}) for topic in ("other", "", ""))
    world.send(world.root, "one")
    assert (first().message.text, first().message.sender, second()) == ("one", "user", None)
    world.send(world.root, "two")
    assert (second().message.text, other(), world.root.awaiting_input) == ("two", None, True)


def test_a_receive_gives_up_at_its_timeout_and_leaves_a_later_message(world):
    outcome = world.call(world.root, receive={"timeout": {"seconds": 5}})
    world.wait(4.9)
    assert outcome() is None
    world.wait(0.1)
    world.send(world.root, "late")
    assert (outcome().HasField("message"), world.root.awaiting_input, take(world)) == (False, False, "late")


@pytest.mark.parametrize("cancelled", ["before the message", "with the message on its way"])
def test_a_cancelled_receive_consumes_nothing(world, cancelled):
    world.call(world.root, receive={})
    if cancelled == "before the message":
        world.act(world.root, call=1, cancel={})
    world.send(world.root, "one")
    world.send(world.root, "two")
    world.act(world.root, call=1, cancel={})
    world.act(world.root, call=1, cancel={})
    assert [take(world) for _ in range(3)] == ["one", "two", ""]


def test_a_message_that_is_given_back_goes_to_a_receive_that_waits(world):
    _, second = (world.call(world.root, receive={}) for _ in range(2))
    world.send(world.root, "one")
    world.act(world.root, call=1, cancel={})
    assert second().message.text == "one"


def test_a_full_mailbox_refuses_all_but_retries_until_a_message_is_read(world):
    for n in range(4):
        world.send(world.root, str(n), idempotency_key=str(n))
    with world.refuses("MAILBOX_FULL", "max_unread_messages"):
        world.send(world.root, "4")
    assert world.send(world.root, "3", idempotency_key="3").deduplicated
    assert take(world) == "0"
    world.send(world.root, "4")
    assert [take(world) for _ in range(4)] == ["1", "2", "3", "4"]


@pytest.mark.parametrize("has_a_child", [False, True])
def test_a_run_that_is_done_refuses_a_message_but_not_a_retry_and_counts_what_it_left(world, has_a_child):
    children = world.spawn(world.root, {}, mode="poll") if has_a_child else []
    first = world.send(world.root, "hello", idempotency_key="k")
    world.act(world.root, finish={})
    with world.refuses("RUN_ENDED"):
        world.send(world.root, "hello", idempotency_key="other")
    with world.refuses("KEY_REUSED"):
        world.send(world.root, "goodbye", idempotency_key="k")
    again = world.send(world.root, "hello", idempotency_key="k")
    assert (first.deduplicated, again.deduplicated, again.sequence) == (False, True, first.sequence)
    for child in children:
        world.act(child, finish={})
    assert world.root.result.unread_messages == 1


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"text": "x" * 101}, "TOO_LARGE"),
        ({"data_payload": to_payload("x" * 200, "data")}, "TOO_LARGE"),
        ({"data_payload": {"json": "NaN"}}, "INVALID_FIELD"),
        ({"topic": "a\0b"}, "INVALID_FIELD"),
        ({"idempotency_key": "a\0b"}, "INVALID_FIELD"),
    ],
)
def test_a_bad_message_is_refused_by_the_name_of_its_field(world, fields, reason):
    with world.refuses(reason, next(iter(fields)).removesuffix("_payload")):
        world.send(world.root, **fields)


def test_code_reaches_any_live_run_of_its_own_tree_and_no_other(world):
    left, right, gone = world.spawn(world.root, {}, {}, {})
    world.act(gone, finish={})
    sent = [world.call(left, send={"run_id": to, "text": "hi"}) for to in (right.id, gone.id, "elsewhere")]
    assert [outcome().error.reason for outcome in sent] == ["", "RUN_ENDED", "RUN_NOT_FOUND"]
    assert world.call(right, receive={})().message.sender == left.id


def test_a_model_reads_all_topics_in_order_as_far_as_they_fit_and_is_told_who_wrote(world):
    [model] = world.spawn(world.root, {"agent": "model"}, mode="poll")
    world.send(model, "from the user")
    world.call(
        world.root, send={"run_id": model.id, "text": "hi", "topic": "x", "data_payload": {"json": "true"}}
    )
    whole = 'from the user\n\n[Message from run t on the topic "x"]\nhi\nData: true'
    assert [mailbox.for_model(model, room, copy).text for room in (1000, 1)] == [whole, "from the user"]
