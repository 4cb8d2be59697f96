"""`runtree eval` against a real server, on the example's agents."""

import asyncio
import json
import random
import re
import shlex
import shutil
import signal
import subprocess
import threading
import time
from pathlib import Path

import pytest
from cryptography.fernet import Fernet

from runtree import File
from runtree_service.store.maintenance import open_log
from runtree_service.store.prune import Pruner
from tests.support.hosts import Worker
from tests.support.models import call
from tests.support.provider import Provider, Reply
from tests.support.server import RUNTREE, Server, environment, runtree, token_entry
from tests.support.waiting import events_until, eventually

EXAMPLE = Path(__file__).parents[2] / "examples/evals"
SCORED = ("--scorer", "names_the_order")
ROOMY = ("--max-tokens", 10_000_000)


def order_of(request):
    return int(re.search(r"\d+", str(request.said("user")[0]))[0])


def as_told(request):
    order = order_of(request)
    if request.turn == 1:
        return call("refund", order=order)
    return f"Order {order} is refunded." if "number" in request.said("system")[0] else "It is refunded."


class Shop:
    def __init__(self, folder, provider, server):
        self.folder, self.provider, self.server = folder, provider, server
        self.env = {"RUNTREE_SERVER": server.address, "OPENAI_BASE_URL": provider.url}

    async def record(self, count):
        async with self.server.client() as client:
            await asyncio.gather(*(client.run("support", f"Order {n} came broken.") for n in range(count)))
        self.provider.requests.clear()

    def improve(self):
        shutil.copy(self.folder / "better-support.md", self.folder / "agents/support.md")

    def eval(self, *args):
        return runtree("eval", *args, env=self.env, cwd=self.folder)

    def report(self, *args):
        done = self.eval(*args, "--json")
        assert done.stdout, done.stderr
        return done.returncode, json.loads(done.stdout)

    def refunds(self):
        return len((self.folder / "refunds.txt").read_text().split())

    def copies(self):
        return list(self.folder.glob(".runtree-eval/*/eval.db"))


@pytest.fixture
def shop(serve, sqlite, tmp_path):
    folder = shutil.copytree(EXAMPLE, tmp_path / "shop")
    tools = folder / "agents/shop.py"
    tools.write_text(tools.read_text().replace('"refunds.txt"', repr(str(folder / "refunds.txt"))))
    with Provider(as_told) as provider:
        program = (RUNTREE, "serve", "--config", folder / "runtree.toml")
        yield Shop(
            folder, provider, serve(sqlite, None, program=program, env={"OPENAI_BASE_URL": provider.url})
        )


async def test_the_example_s_ci_job_shows_that_its_prompt_is_better_and_refunds_nothing(shop):
    await shop.record(8)
    shop.improve()
    done = shop.eval(*shlex.split(re.search("run: runtree eval (.*)", (EXAMPLE / "ci.yml").read_text())[1]))
    print(done.stdout)
    assert (done.returncode, shop.refunds(), shop.copies()) == (0, 8, []), done.stderr
    assert re.search(r"score +0.00 +1.00 +\+1.00 +\+1.00 to \+1.00", done.stdout)
    assert "score 1; refund: Order 3 is refunded." in done.stdout and "8/8" in done.stderr
    async with shop.server.client() as client:
        assert [run async for run in client.list_runs(rehearsals=True)] == []


@pytest.mark.slow
async def test_noise_passes_and_a_broken_fifth_does_not_and_neither_does_one_that_diverges(shop):
    draw = random.Random(0)

    def at_random(request):
        return f"Order {order_of(request)}." if draw.random() < 0.97 else "Hm."

    shop.provider.script = at_random
    await shop.record(100)
    for fifth, expected in ((None, "pass"), ("Hm.", "worse"), (call("refund", order=1), "partial")):
        shop.provider.script = lambda r, fifth=fifth: (
            fifth if fifth and order_of(r) % 5 == 0 else at_random(r)
        )
        code, report = shop.report(*ROOMY, *SCORED * (expected != "partial"))
        assert (code, report["verdict"]) == ({"pass": 0, "worse": 1, "partial": 3}[expected], expected)
    assert (len(report["diverged"]), len(report["compared"])) == (20, 80)
    assert not (shop.folder / "refunds.txt").exists()


@pytest.mark.slow
@pytest.mark.parametrize("body", ["raise ValueError('no')", "return 'nan'"])
async def test_a_scorer_that_fails_gives_a_partial_report(shop, body):
    await shop.record(8)
    scorer = "from runtree import agent\n@agent\nasync def judge(ctx, _):\n"
    scorer += f"    if '3' in ctx.params['prompt']: {body}\n"
    (shop.folder / "agents/judge.py").write_text(f"{scorer}    return {{'score': 1}}\n")
    code, report = shop.report("--scorer", "judge", *ROOMY)
    assert (code, report["verdict"], len(report["compared"])) == (3, "partial", 7)
    assert report["not_judged"][0]["not_judged"].startswith("the scorer failed")


@pytest.mark.slow
async def test_a_budget_that_runs_out_gives_a_partial_report_and_a_larger_one_goes_on(shop):
    await shop.record(8)
    done = shop.eval("--max-tokens", 2200)
    assert (done.returncode, "the budget ran out" in done.stdout) == (3, True), done.stdout + done.stderr
    assert 0 < sum(shop.provider.ledger[:2]) <= 2200
    assert [copy.parent.stat().st_mode & 0o077 for copy in shop.copies()] == [0]
    code, report = shop.report(*ROOMY)
    assert (code, report["spent"]["tokens"], shop.copies()) == (0, sum(shop.provider.ledger[:2]), [])


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
async def test_an_interrupted_eval_resumes_with_the_same_runs_and_pays_for_none_twice(shop, stop):
    await shop.record(8)
    hangs = threading.Event()

    def hang_at_the_sixth(request):
        if len(shop.provider.requests) > 10:
            hangs.set()
            return Reply("So", then="hang")
        return as_told(request)

    shop.provider.script = hang_at_the_sixth
    command = [RUNTREE, "eval", "--since", "1h", *SCORED, *map(str, ROOMY), "--at-once", "1"]
    with subprocess.Popen(
        command, env=environment(**shop.env), cwd=shop.folder, stderr=subprocess.PIPE
    ) as first:
        try:
            await eventually(hangs.is_set, 60)
        finally:
            first.send_signal(stop)
        assert b"Traceback" not in first.communicate(timeout=30)[1]
    shop.provider.script = as_told
    await shop.record(1)
    code, report = shop.report("--since", "1h", *SCORED, *ROOMY)
    assert (code, len(report["compared"])) == (0, 8)
    assert len({order_of(request) for request in shop.provider.requests}) == 3
    assert [case["new"]["tokens"] - case["old"]["tokens"] for case in report["compared"]] == [0] * 8


@pytest.mark.slow
async def test_earlier_turns_files_and_large_values_come_along_and_a_live_run_is_left(shop):
    shop.provider.script = lambda request: "Noted."
    async with shop.server.client() as client:
        notes = File(b"the lid is cracked", name="notes.txt")
        await client.run("support", "Order 1 " + "is late " * 9000, files=[notes], conversation="c")
        await client.run("support", "And now?", conversation="c", labels={"pick": "me"})
        await client.start("external", labels={"pick": "me"})
    then = shop.provider.requests[-1].body["messages"]
    shop.provider.requests.clear()
    _, report = shop.report("--label", "pick=me", *ROOMY)
    assert (len(report["compared"]), report["not_judged"]) == (1, [])
    assert [request.body["messages"] for request in shop.provider.requests] == [then]
    assert "cracked" in str(then)


@pytest.mark.slow
async def test_bad_options_are_refused_before_any_model_is_called(shop):
    await shop.record(1)
    for args, words in {
        (): "needs a budget",
        (*ROOMY, "--status", "completed"): "unfair",
        (*ROOMY, "--scorer", "nobody"): "no agent 'nobody'",
        (*ROOMY, "--agent", "nobody"): "no run that has ended matches",
    }.items():
        done = shop.eval(*args)
        assert (done.returncode, words in done.stderr, shop.provider.requests) == (2, True, []), done.stderr


@pytest.mark.slow
async def test_one_run_is_rehearsed_on_the_server_and_listed_apart(shop):
    await shop.record(1)
    original = json.loads(runtree("list", "--json", env=shop.env).stdout)["runId"]
    done = runtree("rehearse", original, env=shop.env)
    assert (done.returncode, f"a rehearsal of {original}" in done.stderr, shop.refunds()) == (0, True, 1)
    assert (
        json.loads(runtree("list", "--rehearsals", "--json", env=shop.env).stdout)["forkedFrom"] == original
    )


MORE = """
from runtree import RuntreeError, agent

@agent
async def keyed(ctx, prompt):
    if prompt == "secret":
        await ctx.secret("github")
    return "done"

@agent
async def asking(ctx, prompt):
    return await ctx.ask("Is it good?")

@agent
async def looping(ctx, prompt):
    answer = (await ctx.spawn("support", prompt)).final_text
    if prompt != "Order 3":
        await ctx.continue_as_new(f"Order {int(prompt[-1]) + 1}")
    await ctx.receive("end")
    return answer

@agent
async def lead(ctx, prompt):
    try:
        await ctx.spawn(prompt)
    except RuntreeError:
        pass
    return "done"
"""
REMOTE = (
    "from runtree import agent\n@agent\nasync def remote(ctx, _):\n    return await ctx.step('s', str, 1)\n"
)
SCOPES = {
    "alice": "read write",
    "bob": "read write",
    "root": "read admin read-tenant",
    "worker": "work read",
}


@pytest.fixture(scope="module")
def firm(tmp_path_factory):
    """The shop with auth, a sandbox, secrets and a worker. A token is its user's name."""
    folder = shutil.copytree(EXAMPLE, tmp_path_factory.mktemp("firm") / "shop")
    tools, config = folder / "agents/shop.py", folder / "runtree.toml"
    tools.write_text(tools.read_text().replace('"refunds.txt"', repr(str(folder / "refunds.txt"))))
    (folder / "agents/more.py").write_text(MORE)
    (folder / "agents/fixer.md").write_text("---\ndescription: Fixes.\ntools: Read, Bash\n---\nFix it.\n")
    for name, text in {"project/a.txt": "before", "elsewhere/remote.py": REMOTE}.items():
        (folder / name).parent.mkdir()
        (folder / name).write_text(text)
    tokens = "".join(token_entry(user, "acme", user, scopes) for user, scopes in SCOPES.items())
    config.write_text(f'{config.read_text()}workspace = "project"\nsandbox = true\n{tokens}')
    with Provider(as_told) as provider:
        env = {"OPENAI_BASE_URL": provider.url, "RUNTREE_SECRETS_KEY": Fernet.generate_key().decode()}
        program = (RUNTREE, "serve", "--config", config)
        with (
            Server(f"sqlite:///{folder}/runtree.db", None, program=program, env=env) as server,
            Worker(folder / "elsewhere", server, env={"RUNTREE_TOKEN": "worker"}),
        ):
            shop = Shop(folder, provider, server)
            shop.env["RUNTREE_TOKEN"] = "alice"
            yield shop


async def record(firm, agent, prompts, user="alice", script=as_told, **options):
    firm.provider.script = script
    async with firm.server.client(token=user) as client:
        results = await asyncio.gather(*(client.run(agent, prompt, **options) for prompt in prompts))
    assert [result.error for result in results if result.error] == []


def reasons(report):
    return {case["not_judged"] for case in report["not_judged"]}


@pytest.mark.slow
async def test_with_auth_a_user_evaluates_their_own_runs_and_an_admin_everyones(firm):
    await record(firm, "support", ["Order 1", "Order 2"], labels={"test": "auth"})
    await record(firm, "support", ["Order 3"], "bob", labels={"test": "auth"})
    for token, titles in {"bob": ["Order 3"], "root": ["Order 1", "Order 2", "Order 3"]}.items():
        _, report = firm.report("--label", "test=auth", *SCORED, *ROOMY, "--token", token)
        assert sorted(case["title"] for case in report["compared"]) == titles


@pytest.mark.slow
async def test_a_run_that_needs_a_secret_is_not_judged_however_many_others_pass(firm):
    async with firm.server.client(token="alice") as client:
        await client.put_secret("github", "a-long-value")
    await record(firm, "keyed", ["secret", *["plain"] * 8])
    code, report = firm.report("--agent", "keyed", *ROOMY)
    assert (code, len(report["compared"])) == (3, 8)
    assert reasons(report) == {"it needs the secret github, and an eval has no secrets"}
    _, report = firm.report("--agent", "keyed", "--search", "plain", "--scorer", "asking", *ROOMY)
    assert reasons(report) == {"the scorer failed: it asked a question, and an eval has nobody to answer"}


@pytest.mark.slow
async def test_a_workers_agent_is_rehearsed_if_the_folder_has_it_and_else_is_not_judged(firm):
    await record(firm, "lead", ["remote"], labels={"test": "worker"})
    await record(firm, "remote", [""], labels={"test": "worker"})
    code, report = firm.report("--label", "test=worker", *ROOMY)
    assert (code, report["compared"]) == (3, [])
    assert reasons(report) == {"a worker ran the agent remote, and the folder does not have it"}
    _, report = firm.report("--agent", "remote", "--agents", "elsewhere", *ROOMY)
    assert [case["new"]["answer"] for case in report["compared"]] == ["1"]


@pytest.mark.slow
async def test_of_a_run_that_continued_pruned_or_not_only_the_last_start_is_compared_and_scored(firm):
    def naming(request):
        return as_told(request) if request.turn == 1 else f"Order {order_of(request)} is refunded."

    firm.provider.script = naming
    async with firm.server.client(token="alice") as client:
        for is_pruned in (True, False):
            await events_until(run := await client.start("looping", "Order 1"), "receiving")
            with open_log(firm.server.db) as log:
                now = time.time_ns() // 1000
                assert Pruner(log, now, dry_run=not is_pruned).segments(now)
            await run.send(topic="end")
            await run.result()
    _, report = firm.report("--agent", "looping", *SCORED, *ROOMY)
    assert (len(report["compared"]), reasons(report)) == (2, set())
    for case in report["compared"]:
        assert case["old"] == case["new"]
        assert (case["old"]["score"], len(case["old"]["tool_calls"])) == (1, 1)


@pytest.mark.slow
async def test_in_the_sandbox_a_command_and_its_changes_come_from_the_record(firm):
    def fixing(request, path="./a.txt"):
        calls = {1: call("Bash", command="date +%N >> a.txt"), 2: call("Read", file_path=path)}
        return calls.get(request.turn) or str(request.said("tool")[-1])

    await record(firm, "fixer", ["Go"], script=fixing)
    (firm.folder / "project/a.txt").write_text("today's")
    firm.provider.script = lambda request: fixing(request, "a.txt")  # This read has no record.
    [case] = firm.report("--agent", "fixer", *ROOMY)[1]["compared"]
    assert case["new"]["answer"] == case["old"]["answer"] and re.search(r"before\d{9}", case["new"]["answer"])


@pytest.mark.slow
async def test_a_provider_that_refuses_the_key_gives_no_verdict_and_the_eval_goes_on_later(firm):
    await record(firm, "support", [f"Order {n}" for n in range(7)], labels={"test": "outage"})
    firm.provider.script = lambda request: Reply("Wrong key.", status=401)
    code, report = firm.report("--label", "test=outage", *ROOMY)
    assert (code, report["compared"], "Wrong key" in reasons(report).pop()) == (3, [], True)
    firm.provider.script = as_told
    assert firm.report("--label", "test=outage", *ROOMY)[0] == 0
