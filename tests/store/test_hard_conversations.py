"""A conversation goes on, and remembers, whatever one of its turns has met."""

import asyncio
import json
import os
import random
import re
from contextlib import asynccontextmanager
from functools import partial

import pytest

from runtree import Status, agent, testing, tool
from runtree_service.agents.model.loop import TRIAL_TOKENS
from runtree_service.agents.model.recollection import Recollection
from tests.support.provider import Reply
from tests.support.strict import FORBIDDEN, MAKERS, StrictProvider, transcript
from tests.support.waiting import all_events, events_until, of_kind

pytestmark = pytest.mark.slow

CONVERSATIONS = int(os.environ.get("RANDOM_CONVERSATIONS", "6"))
FACT = re.compile(r"fact\d+")
RESULTS = {"nothing": "", "spaces": " \n", "page": "words " * 400, "filth": FORBIDDEN}


@tool
async def fetch(what: str) -> str:
    return RESULTS[what] if what in RESULTS else await asyncio.Future()


@agent
async def clerk(ctx, prompt):
    """Code that takes a turn, and may have a model go on with the same transcript."""
    if "inline" in prompt:
        await ctx.spawn("chat", "say", mode="inline", model=ctx.params["model"])
    return "Filed."


def fetching(*what, text=""):
    return Reply(text, [("fetch", {"what": each}) for each in what], thinks=5)


# By a prompt's first word: the first reply to it.
REPLIES = {
    "say": lambda: "Said.",
    "blanks": lambda: fetching("nothing", "spaces", text="\n\n"),
    "read": lambda: fetching("page", "page"),
    "stumble": lambda: Reply(calls=[("no such.tool", {}), ("fetch", '{"what": '), ("fetch", "[1]")]),
    "mute": lambda: "",
    "swear": lambda: f"That is {FORBIDDEN}.",
    "dig": lambda: fetching("filth"),
    "wait": lambda: fetching("page", "ever"),
    "hang": lambda: Reply("Well", then="hang"),
    "down": lambda: Reply(status=503),
    "cut": lambda: Reply("So", [("fetch", '{"wh')], reason="length"),
    "censor": lambda: Reply("So", reason="content_filter"),
}
HARMLESS = ("say", "blanks", "read", "stumble", "mute", "swear")
STOPS = {"wait": "tool_finished", "hang": "output_delta"}


def answer(request):
    """A summary keeps each fact that it is shown, and the forbidden word too."""
    said = transcript(request)
    text = "\n".join(said[-1].texts)
    if "Summarise the transcript" in json.dumps(request.body):
        return "\n".join(
            ["Summary.", " ".join(dict.fromkeys(FACT.findall(text))), FORBIDDEN * (FORBIDDEN in text)]
        )
    if said[-1].role == "tool" or request.cap == TRIAL_TOKENS:
        return "Done."
    reply = REPLIES.get(text.split()[0], lambda: "Done.")()
    api = MAKERS[request.body["model"]].api
    if isinstance(reply, Reply) and api != "openai-chat":  # The others' arguments are always an object.
        reply.calls = [(name, {} if isinstance(given, str) else given) for name, given in reply.calls]
        reply.reason = {
            ("anthropic", "length"): "max_tokens",
            ("anthropic", "content_filter"): "refusal",
            ("openai", "length"): "max_output_tokens",
        }.get((api, reply.reason), reply.reason)
    return reply


class Talk:
    """One conversation."""

    def __init__(self, client, provider):
        self.client, self.provider, self.runs = client, provider, []

    async def start(self, prompt, model, who="chat"):
        params = {"params": {"model": model}} if who == "clerk" else {"model": model}
        self.runs.append(await self.client.start(who, prompt, conversation="talk", **params))
        return self.runs[-1]

    async def say(self, prompt, model, who="chat"):
        """The result. `sent` then has the turn's requests."""
        before = len(self.provider.requests)
        result = await (await self.start(prompt, model, who)).result()
        self.sent = self.provider.requests[before:]
        return result

    async def remembers(self, model):
        """A harmless turn's last request."""
        result = await self.say("say it again", model)
        assert (result.final_text, result.error) == ("Said.", None)
        return json.dumps(self.sent[-1].body)

    async def require_true_transcripts(self):
        async def events_of(tree_id):
            return await all_events(self.client.handle(tree_id))

        recollection, count = Recollection(events_of), 0
        for run in self.runs:
            for event in of_kind(await events_of(run.run_id), "spawned"):
                async for call in recollection.calls(event.run_id):
                    assert call.incomplete == "", call
                    count += 1
        assert count >= len(self.provider.requests)


@asynccontextmanager
async def talking(folder, script=answer):
    (folder / "chat.md").write_text("---\ntools: fetch\n---\nChat.")
    with StrictProvider(script) as provider:
        settings = provider.settings | {"agents": str(folder), "max_model_attempts": 1}
        async with testing.serve(fetch, clerk, **settings) as client:
            talk = Talk(client, provider)
            yield talk
            assert provider.malformed == []
            await talk.require_true_transcripts()


@pytest.fixture
def talk(tmp_path):
    return partial(talking, tmp_path)


@pytest.mark.parametrize("seed", range(CONVERSATIONS))
async def test_after_any_turns_a_harmless_one_is_answered_and_remembers_the_harmless_ones(talk, seed):
    chance, facts = random.Random(seed), set()
    model = chance.choice([*MAKERS])
    async with talk() as it:
        for number in range(16):
            model = chance.choice([*MAKERS]) if chance.random() < 0.4 else model
            what = chance.choice(
                [*REPLIES, "say", "long", "huge", "forbidden", "blank", "code", "inline", "steer"]
            )
            fact = f"fact{number}"
            if what in HARMLESS or what == "long":
                prompt = f"{what} {fact}" + " words" * 600 * (what == "long")
                result = await it.say(prompt, model)
                assert result.status == Status.COMPLETED, (prompt, model, result.error)
                facts.add(fact)
                assert facts <= set(FACT.findall(json.dumps(it.sent[-1].body))), (prompt, model)
            elif what in STOPS:
                run = await it.start(
                    f"{what} {chance.choice(['', FORBIDDEN * (not MAKERS[model].filters)])}", model
                )
                await events_until(run, STOPS[what])
                await (await it.start("say never", model)).cancel()
                await run.cancel()
            elif what == "steer":
                run = await it.start("hang", model)
                await events_until(run, "output_delta")
                await run.send(f"say {fact}", interrupt=True)
                assert (await run.result()).status == Status.COMPLETED
                facts.add(fact)
            elif what in ("code", "inline"):
                assert (await it.say(f"{what} {fact}", model, "clerk")).final_text == "Filed."
                facts.add(fact)
            else:
                await it.say({"huge": "say" + " words" * 4000, "blank": " "}.get(what, what), model)
        assert facts <= set(FACT.findall(await it.remembers(model)))


@pytest.mark.parametrize("model", ["azure", "gpt", "claude"])
@pytest.mark.parametrize("prompt", [f"say {FORBIDDEN}", "dig"])
async def test_what_a_filter_refused_is_not_sent_again_and_the_rest_is_kept_as_it_was(talk, model, prompt):
    async with talk() as it:
        await it.say("say fact1", model)
        assert (await it.say(prompt, model)).status == Status.FAILED
        for _ in range(2):
            sent = await it.remembers(model)
            assert (len(it.sent), "say fact1" in sent, "refused it" in sent) == (1, True, True)
        assert ("fetch" in str(transcript(it.sent[0]))) == (prompt == "dig")


@pytest.mark.parametrize("model", ["azure", "claude"])
async def test_an_earlier_turn_that_only_a_later_provider_refuses_is_left_out_of_a_summary(talk, model):
    async with talk() as it:
        for prompt in ("say fact1", f"say {FORBIDDEN}", "say fact2"):
            await it.say(prompt, "kimi")
        assert (await it.say("say fact3", model)).status == Status.COMPLETED
        sent = await it.remembers(model)
        assert ({*FACT.findall(sent)}, len(it.sent)) == ({"fact1", "fact2", "fact3"}, 1)


async def test_a_mistake_in_the_settings_costs_a_conversation_none_of_its_earlier_turns(talk):
    broken = []
    async with talk(lambda request: Reply("unknown field", status=400) if broken else answer(request)) as it:
        await it.say("say fact1", "kimi")
        broken.append(True)
        assert ("unknown field" in str((await it.say("say more", "kimi")).error), len(it.sent)) == (True, 2)
        broken.clear()
        assert "say fact1" in await it.remembers("kimi")


@pytest.mark.parametrize("model", ["gateway", "llama", "vllm"])
async def test_turns_that_outgrow_a_limit_which_no_setting_gives_are_summarised(talk, model):
    async with talk() as it:
        for number in range(6):
            assert (await it.say(f"say fact{number}" + " word" * 840, model)).final_text == "Said."
        assert len({*FACT.findall(await it.remembers(model))}) == 6
        refused = [request for request in it.provider.requests if request.refusal]
        assert refused and (model != "llama" or len(refused) == 1)  # A stated window is known from then on.


async def test_a_long_prompt_gets_a_lower_cap_where_that_counts_against_the_window(talk):
    async with talk() as it:
        assert (await it.say("say" + " word" * 2200, "vllm")).final_text == "Said."
        assert [request.cap for request in it.sent] == [4096, 2048, 1024]


async def test_a_reply_that_the_end_of_the_window_cut_short_is_given_again_after_a_summary(talk):
    def fills_the_window(request):
        room = (
            MAKERS["llama"].window - len(json.dumps([request.body["messages"], request.body["tools"]])) // 4
        )
        is_cut = room < 300
        return Reply("word" * room, reason="length") if is_cut else "Said."

    async with talk(lambda r: fills_the_window(r) if "tools" in r.body else answer(r)) as it:
        await it.say("say fact1" + " word" * 700, "llama")
        assert (await it.say("say fact2" + " word" * 700, "llama")).final_text == "Said."
        assert {*FACT.findall(json.dumps(it.sent[-1].body))} == {"fact1", "fact2"} and len(it.sent) > 2


async def test_a_model_keeps_its_own_ids_and_thinking_and_no_other_is_sent_them(talk):
    async with talk() as it:
        await it.say("read", "kimi")
        await it.say("read", "claude")
        assert ("toolu_" in (sent := await it.remembers("claude")), '"thinking"' in sent) == (True, True)
        assert ("functions." in (sent := await it.remembers("kimi")), "Hm." in sent) == (True, False)
        assert "functions." not in await it.remembers("house")
