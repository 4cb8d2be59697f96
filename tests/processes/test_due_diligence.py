"""The example that reads a folder of PDFs. `CONTRACTS=300 DPI=240` gives it its full size."""

import os
import runpy
import threading
from collections import Counter
from pathlib import Path

import pytest

from runtree import Budget, File, Status
from tests.support.provider import Provider, Reply
from tests.support.server import sql
from tests.support.waiting import eventually

EXAMPLE = Path(__file__).parents[2] / "examples/due-diligence"
CONTRACTS, DPI = int(os.environ.get("CONTRACTS", 20)), int(os.environ.get("DPI", 30))
BUDGET = 6000 * CONTRACTS + 200_000
CONFIG = """
model = "claude"
providers.loopback = {{ api = "anthropic", base_url = "{}", counts_documents = true }}
models.claude = {{ id = "loopback:claude", input_price = 2, output_price = 10, max_output_tokens = 200 }}
"""


def name_in(request):
    return request.body["messages"][0]["content"][0]["text"].split('"')[1]


@pytest.mark.slow
@pytest.mark.timeout(60 + 2 * CONTRACTS)
async def test_contracts_are_read_under_one_budget_through_a_kill_and_a_retry_copies_no_file(
    serve, sqlite, tmp_path
):
    runpy.run_path(EXAMPLE / "make_contracts.py")["main"](tmp_path / "room", CONTRACTS, DPI)
    paths = sorted((tmp_path / "room").iterdir())
    paths[0].write_bytes(paths[0].read_bytes()[:-2000])
    refused, held, killed = {paths[1].name}, paths[CONTRACTS // 2].name, threading.Event()

    def script(request):
        if name_in(request) == held:
            killed.wait(300)
        if name_in(request) in refused:
            return Reply("Your credit balance is too low.", status=402)
        return f'{{"risky": {str("notice" not in request.pdfs[0]).lower()}, "finding": "{request.pdfs[0]}"}}'

    with Provider(script) as provider:
        server = serve(sqlite, EXAMPLE / "agents", config=CONFIG.format(provider.url.removesuffix("/v1")))
        async with server.client() as client:
            files, budget = list(map(File, paths)), Budget(max_cost_micros=BUDGET)
            run = await client.start("diligence", "We are buying this company.", files=files, budget=budget)
            await eventually(lambda: held in map(name_in, provider.requests), 30 + CONTRACTS)
            server.kill()
            killed.set()
            server.start()
            failed = await run.result()
            assert failed.status == Status.FAILED and "credit balance" in failed.error.message
            assert (
                failed.total_usage.estimated
                and provider.ledger[2] <= failed.total_usage.cost_micros <= BUDGET
            )
            asked = Counter(map(name_in, provider.requests))
            assert len(asked) == CONTRACTS - 1 and asked[held] == 2 and asked.total() < CONTRACTS + 16

            blobs = "SELECT key, size FROM blobs ORDER BY key"
            stored, refused = sql(sqlite, blobs), set()
            provider.requests.clear()
            report = (await (await run.fork()).result()).final_text.splitlines()
    assert sql(sqlite, blobs) == stored and sum(size for _, size in stored) == sum(f.size for f in files)
    assert list(map(name_in, provider.requests)) == [paths[1].name]
    assert report[0] == f"Read {CONTRACTS - 1} of {CONTRACTS} files, and found {CONTRACTS // 5} risks."
    assert report[1] == "contract-005.pdf: 7. The company's liability under this agreement has no limit."
    assert report[-1].startswith("Not read: contract-001.pdf is a damaged PDF")
