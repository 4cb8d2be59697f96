"""Whether budgets end with an answer, in generated trees of greedy children, by the provider's ledger."""

import os
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import Row, expect
from runtree import testing
from tests.support import greedy
from tests.support.provider import Provider

TREES, AT_A_TIME = int(os.environ.get("CLOSING_TREES", 1000)), 50


async def closing(postgres):
    outcomes = []
    with tempfile.TemporaryDirectory() as scratch, Provider(greedy.script) as provider:
        settings = greedy.settings(Path(scratch), provider)
        async with testing.serve(db=postgres.new_database(), **settings) as client:
            for first in range(0, TREES, AT_A_TIME):
                provider.requests = []
                outcomes += await greedy.grow_all(client, provider, range(TREES)[first : first + AT_A_TIME])
    fitting = [each for each in outcomes if each.closing_fits]
    print("Fit, and have no answer:", [each.seed for each in fitting if not each.has_answer], file=sys.stderr)
    expect([each.seed for each in outcomes if each.share_spent > 1], [])
    expect([each.seed for each in outcomes if not each.equals_ledger], [])
    for roots, some, target in (
        ("Roots whose closing turn fits a quarter", fitting, 1),
        ("All roots", outcomes, 0),
    ):
        answered = sum(each.has_answer for each in some)
        yield Row(f"{roots}, with a whole answer", "roots", answered, len(some), "all", at_least=target)
    shares = [100 * each.share_spent for each in outcomes]
    yield Row("The budget spent, by the median tree", "%", statistics.median(shares), 100, "budget")
    yield Row("The budget spent, at most", "%", max(shares), 100, "budget", at_most=1)
