"""An engine that can crash at any commit, with one framework's agents, a strict provider and the shop."""

import asyncio
import importlib
import itertools
import json
import shutil
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

from runtree import Budget, testing
from runtree.runs import ENDED
from runtree_service.simulation.director import Parked
from tests.adapters.shop import Shop
from tests.support import typescript
from tests.support.hosts import Worker
from tests.support.provider import Reply
from tests.support.strict import MAKERS, StrictProvider, transcript
from tests.support.waiting import eventually

HERE = Path(__file__).parent
FILES = sorted((HERE / "agents").glob("with_*"))
ROOMY = Budget(max_tokens=1_000_000)
SMALL_WINDOW = 1500  # Of the model "house", whose template also wants roles to alternate.


def obediently(request, instead=""):
    """For `tag a,b $o` it looks up a and b at once, then refunds o, then says the tag and the results."""
    said = transcript(request)
    asked = max(n for n, each in enumerate(said) if each.role == "user")
    prompt, since = instead or said[asked].texts[-1], said[asked:]
    offered = [tool.get("function", tool)["name"] for tool in request.body.get("tools") or ()]
    if not offered:
        return "They looked things up."
    own = {call[0] for each in since for call in each.calls if "specialist" not in call[1]}
    if "look_up" not in offered:
        handover = next(name for name in offered if "specialist" in name)
        return "".join(since[-1].texts) if since[1:] else Reply(calls=[(handover, {})])
    tag, *rounds = prompt.split()
    done = sum(any(call[0] in own for call in each.calls) for each in since)
    if done < len(rounds):
        return Reply(calls=[_call(word) for word in rounds[done].split(",")])
    return " ".join([tag, *sorted("".join(each.texts) for each in since if each.answers in own)])


def _call(word):
    return ("refund", {"order": word[1:], "cents": 5}) if word[0] == "$" else ("look_up", {"word": word})


def gist(request):
    """What tells a request from the others of its run, whatever ids its tool calls have."""
    said = [(each.role, each.texts, [call[1:] for call in each.calls]) for each in transcript(request)]
    return json.dumps([said, request.body.get("tools")])


async def retry_until_parked(sim, run):
    """Gives the reason. The simulation fails at a parked run, and here goes on for the next test."""
    with suppress(Parked):
        await run.fork()
    parked = await eventually(lambda: sim._door.failure)
    sim._door.failure = None
    await sim.handle((await run.get()).run.retried_by).cancel()
    return str(parked)


class Stage:
    """It never waits for a run that is live, or the simulation would skip to the run's next deadline."""

    def __init__(self, sim, provider, shop, outside):
        self.sim, self.provider, self.shop, self._outside = sim, provider, shop, outside
        self.durable = {}  # Each tree's last sequence.
        committed = sim._director.committed

        def note(live, events):
            self.durable[live.tree.id] = live.durable
            committed(live, events)

        sim._director.committed = note

    def reset(self):
        self.provider.answer, self.provider.requests, self.provider.malformed = obediently, [], []
        self.shop.calls.clear()
        self.shop.gate.clear()

    def params(self, model="azure", stream=False):
        api = MAKERS[model].api
        url = self.provider.settings["providers"][f"via-{api}"]["base_url"]
        return {"url": url, "api": api, "model": model, "shop": self.shop.url, "stream": stream}

    async def start(self, prompt, agent="assistant", model="azure", stream=False, budget=ROOMY, **options):
        return await self.sim.start(
            agent, prompt, params=self.params(model, stream), budget=budget, **options
        )

    async def run(self, *args, **options):
        return await self.result(await self.start(*args, **options))

    async def result(self, run, approving=False):
        async def has_ended():
            for question in await self.open_questions(run) if approving else ():
                await self.sim.answer(question.question_id, approve=True)
            found = await run.get()
            assert not found.run.park_reason
            return found.run.status in ENDED and found.run.HasField("end_time")

        await eventually(has_ended)
        return await run.result()

    async def questions(self, run, count=1):
        async def all_asked():
            return found if len(found := await self.open_questions(run)) == count else None

        return await eventually(all_asked)

    async def outside(self, prompt):
        return await self._outside(prompt, self.params())

    def crash_before_commit(self, number):
        """Counts from now. The list that it gives gets what was durable and what had been done by then."""
        commits, seen, sim = itertools.count(1), [], self.sim

        def before_commit():
            if next(commits) == number:
                seen.extend([dict(self.durable), len(self.provider.requests), len(self.shop.calls)])
                sim._kill()
                sim._tasks.start(sim._restart())

        sim._director.before_commit = before_commit
        return seen

    async def open_questions(self, run):
        return [each async for each in self.sim.list_questions(run.run_id)]


@asynccontextmanager
async def open_stage(file, project=None):
    """A Python file's agents run in the engine, and a TypeScript file's in a worker."""
    async with AsyncExitStack() as stack:
        provider, shop = stack.enter_context(StrictProvider(obediently)), stack.enter_context(Shop())
        provider.can_answer_whole = True
        provider.settings["models"]["house"]["context_window"] = SMALL_WINDOW
        provider.settings["providers"]["via-anthropic"]["prompt_caching"] = True
        settings = provider.settings | {"listen": "127.0.0.1:0", "max_recoveries": 100}
        if file.suffix == ".py":
            module = importlib.import_module(f"tests.adapters.agents.{file.stem}")
            members, outside = [module.assistant, module.delegator], module.outside
        else:
            program, members = _bundle(file, project), []

            async def outside(prompt, params):
                command = ["node", program, "--prompt", prompt, "--params", json.dumps(params)]
                return (await asyncio.to_thread(typescript.call, *command, cwd=program.parent)).strip()

        sim = await stack.enter_async_context(testing.simulate(*members, **settings))
        if not members:
            await asyncio.to_thread(stack.enter_context, Worker(program, sim))
        yield Stage(sim, provider, shop, outside)


def _bundle(file, project):
    """It gets `runtree` as users do, and its framework from among the package's own dependencies."""
    (modules := project / f"suite-{file.stem}/node_modules").mkdir(parents=True)
    for package in (typescript.PACKAGE / "node_modules").iterdir():
        if not (project / "node_modules" / package.name).exists():
            (modules / package.name).symlink_to(package)
    shutil.copytree(project / "node_modules/runtree", modules / "runtree")  # So that it finds its peers.
    return typescript.bundle(
        HERE / "worker.ts", modules.parent, f"--alias:suite-agents={file}", "--sourcemap"
    )
