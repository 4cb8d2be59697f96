"""The docs' examples, run as written."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tests.conftest import require
from tests.support.server import runtree
from tests.support.waiting import events_until

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def test_the_grpcurl_walk_through_prints_what_it_says(serve, sqlite, tmp_path):
    require(shutil.which("grpcurl") and shutil.which("jq"), "grpcurl or jq")
    server = serve(sqlite, ROOT / "examples/hello")
    script = "set -eo pipefail\n" + "".join(blocks("docs/guides/grpcurl.md", "sh"))
    environment = os.environ | {"SERVER": server.address}
    done = subprocess.run(
        ["bash", "-c", script], env=environment, cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout == "".join(blocks("docs/guides/grpcurl.md", "text")), done.stderr
    assert done.returncode == 0


def test_the_quickstarts_agent_and_client_work_together(serve, sqlite, tmp_path):
    agents, caller = blocks("docs/start/quickstart.md", "python")
    (tmp_path / "team.py").write_text(agents)
    caller = caller.replace("127.0.0.1:50051", serve(sqlite, tmp_path).address)
    done = subprocess.run([sys.executable, "-c", caller], capture_output=True, text=True, timeout=60)
    assert done.stdout == blocks("docs/start/quickstart.md", "text")[0], done.stderr


def test_the_readmes_agents_run(serve, sqlite, tmp_path):
    (tmp_path / "team.py").write_text(blocks("README.md", "python")[0])
    done = runtree("run", "lead", "the release", "--server", serve(sqlite, tmp_path).address)
    assert done.stdout == "The Release\n- a.py is next\n- b.py is next\n", done.stderr


def test_the_readmes_lead_answers_all_of_a_large_batch(serve, sqlite, tmp_path):
    example = blocks("README.md", "python")[0].replace('["a.py", "b.py"]', "[str(n) for n in range(200)]")
    (tmp_path / "team.py").write_text(example)
    done = runtree("run", "lead", "--server", serve(sqlite, tmp_path).address)
    assert (done.stdout.count("is next"), "warning" in done.stderr) == (200, False)


async def test_the_talking_guides_agent_takes_a_message_and_an_answer(serve, sqlite, tmp_path):
    (tmp_path / "shop.py").write_text(blocks("docs/guides/talking.md", "python")[0])
    async with serve(sqlite, tmp_path).client() as client:
        run = await client.start("order")
        await run.send(topic="payment", data={"paid": False})
        await client.answer((await events_until(run, "question_asked"))[-1].question_asked.question_id, 3)
        assert (await run.result()).final_text == "held for 3 days"


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_between_pages_leads_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/*/README.md")]
    links = {
        (page.parent / path if path else page, anchor)
        for page in pages
        for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text())
    }
    assert links
    assert [(to, at) for to, at in links if not to.exists() or (at and at not in anchors(to))] == []


def test_the_manuals_index_lists_every_page():
    index = ROOT / "docs/README.md"
    listed = {index.parent / link for link in re.findall(r"\]\((.+?)\)", index.read_text())}
    assert listed == set(ROOT.glob("docs/**/*.md")) - {index}


def test_the_typed_agents_of_the_python_page_run(serve, sqlite, tmp_path):
    [example] = [block for block in blocks("docs/reference/python.md", "python") if "class Verdict" in block]
    (tmp_path / "team.py").write_text(example)
    done = runtree("run", "lead", "a.py", "--server", serve(sqlite, tmp_path).address)
    assert re.fullmatch(r"True in \d{4}\n", done.stdout), done.stderr


def test_the_python_pages_script_runs_without_await(serve, sqlite):
    [script] = [block for block in blocks("docs/reference/python.md", "python") if "SyncClient" in block]
    script = script.replace("127.0.0.1:50051", serve(sqlite, ROOT / "examples/hello").address)
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("HELLO\n", "")


def test_the_a2a_pages_caller_gets_its_answer(serve, sqlite):
    script, _ = blocks("docs/guides/a2a.md", "python")
    url = serve(sqlite, http="127.0.0.1:0").url
    script = script.replace("http://127.0.0.1:8080/a2a/support", f"{url}/a2a/echo")
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert "TASK_STATE_COMPLETED" in done.stdout, done.stderr


async def test_the_page_on_what_runs_again_is_true_of_its_examples(serve, sqlite, tmp_path):
    right, renting = blocks("docs/guides/what-runs-again.md", "python")
    wrong = right.replace("ctx.uuid()", "__import__('uuid').uuid4()").replace("def sign_up", "def wrong")
    for name, code in {"right": right, "sign_up": wrong, "renting": renting}.items():
        (tmp_path / f"{name}.py").write_text(code)
    server = serve(sqlite, tmp_path)
    async with server.client() as client:
        right, wrong, rent = [await client.start(name, "m1") for name in ("sign_up", "wrong", "rent")]
        for run in (right, wrong, rent):
            await events_until(run, "receiving")
        server.restart()
        await right.send(re.search(r"Your code is (\w+)", server.log)[1])
        assert (await right.result()).final_text == "welcome"
        [said] = blocks("docs/guides/what-runs-again.md", "text")
        assert (await events_until(wrong, "parked"))[-1].parked.error.message.endswith(said.strip())
        await rent.cancel()
        await rent.result()
    assert server.log.count("stopping m1") == 1
