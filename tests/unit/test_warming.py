"""Who goes first, who waits and who gets a mark, with a provider that answers when it is told to."""

import asyncio
import json
from contextlib import suppress

import httpx2
import pytest

from runtree.metered import warming
from runtree.metered.accounts import charging
from tests.support.metering import Books
from tests.unit.test_metered import framed, metered

LONG, OTHER = "long " * 2000, "more " * 2000
PRELUDE, WORDS = {"type": "message_start"}, {"type": "content_block_start", "index": 0}


class SlowBooks(Books):
    """Its grant takes a turn of the loop, as a commit does."""

    async def reserve(self, request):
        await asyncio.sleep(0)
        return await super().reserve(request)


class Siblings:
    def __init__(self):
        self.sent, self.tasks, self.books, self._replies = {}, {}, {}, {}
        self._client = metered(self._answer)

    async def ask(
        self, *runs, system=LONG, first=(), stream=True, caches=True, key="a", follower=False, own=None
    ):
        for run in runs:
            content = [{"type": "text", "text": text} for text in (*first, run)]
            body = {"model": "m", "system": system, "messages": [{"role": "user", "content": content}]}
            self.books[run] = books = SlowBooks(caches=caches, has_follower=follower)
            books.run_id, self._replies[run] = run.partition(" ")[0], asyncio.Queue()
            headers = {"x-api-key": key, "run": run}
            with charging(books):
                post = self._client.post(
                    "http://127.0.0.1:1/v1/messages",
                    json=body | {"stream": stream, **(own or {})},
                    headers=headers,
                )
                self.tasks[run] = asyncio.create_task(post)
        await settled()

    async def tell(self, run, *replies):
        """A status, and then events."""
        for reply in replies:
            self._replies[run].put_nowait(reply)
        await settled()

    @property
    def marks(self):
        return {run: json.dumps(body).count("cache_control") for run, body in self.sent.items()}

    async def _answer(self, request):
        self.sent[run := request.headers["run"]] = json.loads(request.content)
        if isinstance(status := await self._replies[run].get(), Exception):
            raise status

        async def events():
            while event := await self._replies[run].get():
                yield framed([event], "\n")[0]

        return httpx2.Response(status, content=events() if status == 200 else b"{}")


async def settled():
    for _ in range(100):
        await asyncio.sleep(0)


@pytest.fixture
async def siblings(monkeypatch):
    monkeypatch.setattr(warming, "WAIT_SECONDS", 200)
    monkeypatch.setattr(warming, "_entries", {})
    yield (made := Siblings())
    for task in made.tasks.values():
        task.cancel()
        with suppress(asyncio.CancelledError, httpx2.HTTPError):
            await task


async def test_one_sibling_goes_first_and_the_others_follow_when_it_begins_to_answer(siblings):
    await siblings.ask("t.1", "t.2", "t.3")
    await siblings.tell("t.1", 200, PRELUDE)
    assert siblings.marks == {"t.1": 1}
    assert not siblings.books["t.2"].reserves
    await siblings.tell("t.1", WORDS)
    await siblings.ask("t.4")
    assert siblings.marks == dict.fromkeys(["t.1", "t.2", "t.3", "t.4"], 1)


async def test_the_mark_is_after_the_prefix_that_saves_the_most(siblings):
    await siblings.ask("t.1", "t.2", first=[OTHER])
    assert [bool(part.get("cache_control")) for part in siblings.sent["t.1"]["messages"][0]["content"]] == [
        1,
        0,
    ]
    await asyncio.gather(siblings.ask("u.1", "u.2", first=["Hello."]), siblings.ask("u.3", "u.4"))
    assert siblings.sent["u.1"]["system"][0]["cache_control"] and siblings.marks == {"t.1": 1, "u.1": 1}


@pytest.mark.parametrize(
    "other", [{"system": OTHER}, {"key": "b"}, {"system": "Short."}, {"caches": False}], ids=str
)
async def test_calls_that_can_share_no_cache_neither_wait_nor_get_a_mark(siblings, other):
    is_for_both = other in ({"system": "Short."}, {"caches": False})
    await asyncio.gather(siblings.ask("t.1", **(other if is_for_both else {})), siblings.ask("t.2", **other))
    assert siblings.marks == {"t.1": 0, "t.2": 0}


async def test_other_trees_and_so_other_tenants_have_no_effect_on_a_call(siblings):
    await siblings.ask("t.1", "t.2", "u", "v.1")
    await siblings.tell("t.1", 200, WORDS)
    await siblings.ask("w")
    assert siblings.marks == {"t.1": 1, "t.2": 1, "u": 0, "v.1": 0, "w": 0}


@pytest.mark.parametrize(
    ("options", "marks"),
    [
        ({}, [0, 0, 0, 0, 0, 0]),
        ({"follower": True}, [0, 0, 0, 0, 1, 1]),
        ({"own": {"cache_control": {"type": "ephemeral"}}}, [1, 1, 1, 1, 2, 2]),
    ],
    ids=["it may be the last", "another is to come", "it writes all anyway"],
)
async def test_calls_in_turn_get_a_mark_from_the_third_run_on_if_that_cannot_cost_more(
    siblings, options, marks
):
    for run in ("t.1", "t.1 again", "t.1 once more", "t.2", "t.3", "t.4"):
        await siblings.ask(run, **options)
        await siblings.tell(run, 200, WORDS, None)
    assert list(siblings.marks.values()) == marks


FAILURES = {
    "status": [529],
    "connection": [httpx2.ConnectError("no")],
    "error event": [200, {"type": "error", "error": {"type": "overloaded_error"}}],
    "empty stream": [200, PRELUDE, None],
    "cancel": [],
}


@pytest.mark.parametrize("failure", FAILURES)
async def test_when_the_first_call_fails_the_others_go_at_once_as_they_came(siblings, failure):
    await siblings.ask("t.1", "t.2", "t.3")
    if failure == "cancel":
        siblings.tasks["t.1"].cancel()
    await siblings.tell("t.1", *FAILURES[failure])
    assert siblings.marks == {"t.1": 1, "t.2": 0, "t.3": 0}


async def test_a_request_that_is_refused_with_the_mark_goes_again_without(siblings):
    await siblings.ask("t.1", "t.2")
    await siblings.tell("t.1", 400, 200, WORDS, None)
    assert (await siblings.tasks["t.1"]).status_code == 200
    assert (siblings.marks, len(siblings.books["t.1"].settles)) == ({"t.1": 0, "t.2": 0}, 1)


@pytest.mark.parametrize(("stream", "marks"), [(True, 0), (False, 1)])
async def test_the_others_wait_only_so_long_and_then_trust_only_a_reply_that_is_not_streamed(
    siblings, monkeypatch, stream, marks
):
    loop = asyncio.get_running_loop()
    now = loop.time
    monkeypatch.setattr(loop, "time", lambda: now() + ahead)
    ahead = 0
    await siblings.ask("t.1", "t.2", "t.3", stream=stream)
    ahead = 0.4 * warming.WAIT_SECONDS
    await siblings.ask("t.4", stream=stream)
    assert siblings.marks == {"t.1": 1}
    ahead = warming.WAIT_SECONDS
    await settled()
    assert siblings.marks == {"t.1": 1, "t.2": marks, "t.3": marks, "t.4": marks}


async def test_a_prefix_is_forgotten_before_the_provider_drops_it(siblings, monkeypatch):
    await siblings.ask("t.1", "t.2")
    await siblings.tell("t.1", 200, WORDS, None)
    loop = asyncio.get_running_loop()
    now = loop.time
    monkeypatch.setattr(loop, "time", lambda: now() + 299)
    await siblings.ask("t.3", system=OTHER)
    assert len(warming._entries[loop]) == 2  # Its own two.
    await siblings.ask("t.4")
    assert siblings.marks["t.4"] == 0
