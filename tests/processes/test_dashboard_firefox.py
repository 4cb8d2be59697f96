"""The inbox and a run's page in Firefox. This file runs itself in a network namespace with only loopback."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import require
from tests.support.browser import start
from tests.support.firefox import ENTER, FIREFOX, Firefox
from tests.support.minio import APART
from tests.support.models import call, in_turn, last_result
from tests.support.provider import Provider
from tests.support.server import Server, environment
from tests.support.site import HTTP, SITE_AGENTS
from tests.support.talk import SMALL_MODEL

INSIDE = 'PATH="$PATH:/usr/sbin" ip link set lo up && exec env -u PYTEST_VERSION "$@"'
AMOUNT = 2**53 + 1


@pytest.mark.slow
def test_a_call_is_edited_in_the_inbox_and_its_run_is_read_in_firefox(tmp_path):
    require(FIREFOX, "Firefox")
    command = [*APART, INSIDE, "sh", sys.executable, "-m", "tests.processes.test_dashboard_firefox", tmp_path]
    subprocess.run(command, cwd=Path(__file__).parents[2], env=environment(), check=True)


def approve_and_read(folder):
    script = in_turn(call("refund", order="A", amount=AMOUNT), lambda request: f"**{last_result(request)}**")
    settings = {"http": HTTP, "lease_seconds": None}
    with (
        Provider(script) as model,
        Server(f"sqlite:///{folder}/db", SITE_AGENTS, config=model.config + SMALL_MODEL, **settings) as site,
        Firefox() as tab,
    ):
        tab.visit(f"{site.url}/#/inbox")
        tab.shows("main", "No open questions")
        run_id = start(site, "desk", "help")
        tab.focus(".question textarea")
        tab.type("B")
        tab.focus(".question button", "Approve with edits")
        tab.type(ENTER)
        tab.shows("main", "No open questions")

        tab.visit(f"{site.url}/#/runs/{run_id}")
        tab.shows("[aria-label=Output] strong", f"refunded {AMOUNT} on B")
        tab.shows("[data-run][data-status=completed]", "desk")
        tab.focus("[role=tree]")
        tab.type("[")
        tab.shows("[data-run][data-status=running]", "desk")
        assert not tab.errors, tab.errors


if __name__ == "__main__":
    approve_and_read(sys.argv[1])
