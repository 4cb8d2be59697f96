"""The meter behind `ctx.fetch`, on the recorded exchanges that Python's passes."""

import itertools
import json

import pytest
from google.protobuf.json_format import ParseDict

from runtree.v1.action_pb2 import Reserve, Settle
from tests.support.hosts import HOST_AGENTS
from tests.support.metering import Books
from tests.support.typescript import bundle, call
from tests.unit.test_metered import EXCHANGES, check, framed, in_its_tree

CHAT = "/v1/chat/completions"


def on_the_wire(exchange, line_end="\n", size=10_000):
    request, reply = exchange["request"], exchange.get("reply", {})
    content = request.get("content") or json.dumps(request["body"], indent=1)
    stream = {"stream": b"".join(framed(reply["events"], line_end)).decode()} if "events" in reply else {}
    return exchange | {"request": request | {"content": content}, "reply": reply | stream | {"size": size}}


def seen(exchange, line):
    """The books, the bodies before and after the meter, and what the caller read."""
    books, printed = Books(), json.loads(line)
    books.reserves = [ParseDict(each, Reserve()) for each in printed["reserves"]]
    books.settles = [ParseDict(each, Settle()) for each in printed["settles"]]
    books.was_asked_for_more, books.counted = printed["wasAskedForMore"], printed["counted"]
    return books, *map(str.encode, (exchange["request"]["content"], printed["sent"], printed["read"]))


@pytest.fixture(scope="module")
def play(twins):
    program = bundle(HOST_AGENTS / "typescript/metering.ts", twins.parent, "--tsconfig-raw={}")

    def play(exchanges, *framing):
        given = [on_the_wire(exchange, *framing) for exchange in exchanges]
        (twins.parent / "exchanges.json").write_text(json.dumps(given))
        lines = call("node", program, "exchanges.json", cwd=twins.parent).splitlines()
        return [seen(*pair) for pair in zip(given, lines, strict=True)]

    return play


@pytest.fixture(scope="module")
def played(play):
    trees = [in_its_tree(exchange) for exchange in EXCHANGES]
    all_played = play([each for tree in trees for each in tree])
    return [all_played[end - 1] for end in itertools.accumulate(map(len, trees))]


@pytest.mark.parametrize("n", range(len(EXCHANGES)), ids=[exchange["name"] for exchange in EXCHANGES])
def test_a_recorded_exchange_is_reserved_rewritten_and_charged_as_recorded(played, n):
    check(EXCHANGES[n], *played[n])


@pytest.mark.parametrize(("line_end", "size"), [("\n", 7), ("\r\n", 1), ("\r", 7)])
def test_a_stream_is_read_alike_wherever_its_chunks_are_cut(play, played, line_end, size):
    streams = [n for n, exchange in enumerate(EXCHANGES) if "events" in exchange.get("reply", {})]
    in_pieces = play([EXCHANGES[n] for n in streams], line_end, size)
    for n, (books, *_, read) in zip(streams, in_pieces, strict=True):
        assert (books.settles, read.split()) == (played[n][0].settles, played[n][-1].split()), n


def test_what_the_provider_has_counted_is_reserved_at_that_count_while_nothing_before_it_changes(play):
    def ask(*parts, **more):
        body = {"model": "m", "messages": [{"role": "user", "content": [part]} for part in parts]} | more
        usage = {"prompt_tokens": 10_000, "completion_tokens": 1, "total_tokens": 10_501}
        return {"request": {"path": CHAT, "body": body}, "reply": {"json": {"usage": usage}}, "follows": True}

    first, second = ({"type": "text", "text": text} for text in ("a" * 40_000, "b" * 1000))
    asked = [ask(first | {"cache_control": {"type": "ephemeral"}}, max_tokens=5), ask(first, second)]
    asked += [ask(second, first), ask(first, second, system="x"), ask(first, second, model="other")]
    _, longer, *changed = (books.reserves[0].input_tokens for books, *_ in play(asked))
    assert 11_500 < longer < 11_800 and min(changed) > 41_000


def test_a_cancelled_request_is_free_only_if_it_was_still_connecting(play):
    failures = ["cancelled while connecting", "cancelled once sent"]
    played = play([{"request": {"path": CHAT, "body": {}}, "failure": failure} for failure in failures])
    assert [books.settles[0].HasField("usage") for books, *_ in played] == [True, False]
