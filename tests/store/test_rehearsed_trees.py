"""Generated trees are rehearsed on changed code and changed replies, through crashes. Nothing is done."""

import asyncio
import itertools
import json
import os
import random
from collections import Counter
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

import pytest

from runtree import testing, tool
from runtree.testing import ToolCall
from tests.rehearsed_agents.player import player, write
from tests.support import typescript
from tests.support.hosts import Worker
from tests.support.receiver import SECRET, Receiver
from tests.support.waiting import all_events, eventually, of_kind

AGENTS = Path(__file__).parents[1] / "rehearsed_agents"
TREES = int(os.environ.get("REHEARSED_TREES", 4))
KINDS = ["write", "read", "read", "fail", "tool", "approve", "ask", "sleep", "secret", "clerk", "clerk"]
BELOW = {"top": "middle", "middle": "leaf", "leaf": ""}
CLERK = "---\ntools: put, guarded, get, ask_user\n---\nWork."


def line(draw, below, nested=False):
    kind = draw.choice(KINDS + ["child", "detach"] * bool(below) + ["together"] * (not nested))
    if kind == "together":
        return [kind, [line(draw, below, nested=True) for _ in range(3)]]
    return [kind, below if kind in ("child", "detach") else draw.choice("abc")]


def call(draw):
    name = draw.choice(["put", "guarded", "get", "get", "ask_user"])
    return ToolCall(name, {"question" if name == "ask_user" else "what": draw.choice("abc")})


def changed(draw, items, new):
    """One is added, dropped or replaced, or two change places."""
    items, at = list(items), draw.randrange(len(items))
    match draw.choice(["add", "drop", "replace", "swap", "keep", "keep"]):
        case "add":
            items.insert(at, new())
        case "drop":
            del items[at]
        case "replace":
            items[at] = new()
        case "swap":
            items[0], items[at] = items[at], items[0]
    return items


class World:
    def __init__(self, folder):
        self.folder, self.turns, self.sim = folder, [], None

    def model(self, request):
        turn = sum(each["role"] == "assistant" for each in request.messages)
        return self.turns[turn] if turn < len(self.turns) else " ".join(sorted(request.results))

    def tools(self):
        @tool
        def put(what: str) -> str:
            return write(self.folder, what)

        @tool(approval=True, safe_to_repeat=True)
        def guarded(what: str) -> str:
            return write(self.folder, what)

        @tool(read_only=True)
        def get(what: str) -> str:
            return write(self.folder, f"read {what}")

        return put, guarded, get

    def deploy(self, scripts, turns):
        (self.folder / "scripts.json").write_text(json.dumps(scripts))
        (self.folder / "effects").write_text("")
        self.turns = turns

    def effects(self):
        return (self.folder / "effects").read_text().splitlines()

    async def ended(self, run, answering):
        """It never waits for the run itself, or the simulation would skip to its next deadline."""

        async def has_ended():
            async for question in self.sim.list_questions():
                assert answering, question
                await self.sim.answer(question.question_id, None if question.tool else "yes")
            found = await run.get(include_descendants=True)
            runs = [found.run, *found.descendants]
            return all(each.HasField("end_time") for each in runs) and runs

        return await eventually(has_ended)

    def crash_at(self, number):
        commits, sim, crashes = itertools.count(1), self.sim, []

        def before_commit():
            if next(commits) == number:
                crashes.append(number)
                sim._kill()
                sim._tasks.start(sim._restart())

        sim._director.before_commit = before_commit
        return crashes


@pytest.mark.parametrize(
    "host", ["server", *(pytest.param(each, marks=pytest.mark.slow) for each in ("python", "typescript"))]
)
async def test_nothing_runs_that_is_not_read_only_and_nobody_is_asked_or_told(
    host, tmp_path, monkeypatch, request
):
    monkeypatch.setenv("RUNTREE_WEBHOOK_SECRET", SECRET)
    (tmp_path / "clerk.md").write_text(CLERK)
    world, seen, trials = World(tmp_path), Counter(), set()
    async with AsyncExitStack() as stack:
        receiver = stack.enter_context(Receiver())
        webhook = {
            "url": f"http://127.0.0.1:{receiver.server_port}/",
            "events": ["question.asked", "run.ended"],
        }
        settings = {"webhook": webhook, "listen": "127.0.0.1:0"}
        members = [*world.tools(), *[player] * (host == "server")]
        opening = testing.simulate(*members, model=world.model, agents=tmp_path, **settings)
        sim = world.sim = await stack.enter_async_context(opening)
        if host != "server":
            program = AGENTS
            if host == "typescript":
                (folder := request.getfixturevalue("project") / "player").mkdir()
                program = typescript.bundle(AGENTS / "player.ts", folder)
            await asyncio.to_thread(stack.enter_context, Worker(program, sim))
        for seed in range(TREES):
            draw = random.Random(seed)
            scripts = {name: [line(draw, under) for _ in range(4)] for name, under in BELOW.items()}
            turns = [[call(draw) for _ in range(draw.randint(1, 2))] for _ in range(2)]
            world.crash_at(0)
            world.deploy(scripts, turns)
            original = await sim.start("player", "top", params={"folder": str(tmp_path)})
            await world.ended(original, answering=True)
            seen["effects"] += len(world.effects())
            for _ in range(2):
                edited = {n: changed(draw, s, partial(line, draw, BELOW[n])) for n, s in scripts.items()}
                edited["top"].insert(0, ["read", "new"])
                world.deploy(edited, changed(draw, turns, lambda d=draw: [call(d)]))
                crashes = world.crash_at(draw.randint(2, 12) if host == "server" or seed < 2 else 0)
                runs = await world.ended(trial := await original.fork(rehearsal=True), answering=False)
                assert [each for each in world.effects() if not each.startswith("read ")] == [], seed
                events = await all_events(trial, include_descendants=True)
                assert all(event.reused for event in of_kind(events, "question_asked")), seed
                assert {run.stop_reason for run in runs} <= {"finished", "diverged", "parent_ended"}, seed
                trials.add(trial.run_id)
                seen.update(
                    [run.stop_reason for run in runs], crashes=len(crashes), reads=len(world.effects())
                )
                seen["answers"] += len(of_kind(events, "question_asked"))
        last = await sim.run("general", "Last.")  # Ends are queued in order.
        await eventually(lambda: any(last.run_id.encode() in body for _, _, body in receiver.posts))
        assert not [body for _, _, body in receiver.posts if any(each.encode() in body for each in trials)]
    assert all(seen[each] for each in ("effects", "finished", "diverged", "crashes", "reads", "answers")), (
        seen
    )
