"""One server for the dashboard's tests, for the modules that name this in `pytest_plugins`.

They import its helpers first, so: PYTEST_DONT_REWRITE.
"""

from pathlib import Path

import pytest

from tests.support.browser import start
from tests.support.provider import Provider
from tests.support.server import Server
from tests.support.talk import SMALL_MODEL

SITE_AGENTS = Path(__file__).parents[1] / "dashboard_agents"
HTTP = "127.0.0.1:0"


@pytest.fixture(scope="module")
def model():
    with Provider() as provider:
        yield provider


@pytest.fixture(scope="module")
def site(model, tmp_path_factory):
    db, config = f"sqlite:///{tmp_path_factory.mktemp('db')}/runtree.db", model.config + SMALL_MODEL
    config += "\n[limits.remote]\nconcurrency = 1\n"
    with Server(db, SITE_AGENTS, config=config, http=HTTP, lease_seconds=None) as server:
        yield server


def fan(site, *children, labels=None, **params):
    specs = [{"agent": agent, "prompt": prompt} for agent, prompt in children]
    return start(site, "fan", params={"children": specs, **params}, labels=labels)
