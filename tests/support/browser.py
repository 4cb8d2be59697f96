"""Headless Chromium, for the modules that name this in `pytest_plugins`.

They import its helpers first, so: PYTEST_DONT_REWRITE.
"""

import json
import re

import httpx2
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.conftest import require
from tests.support.chromium import CHROMIUM

expect.set_options(timeout=30_000)
# Servers come and go, so no connection is kept.
_http = httpx2.Client(trust_env=False, timeout=60, headers={"Connection": "close"})


# Not for the session: Playwright's event loop would be in the way of other modules' async tests.
@pytest.fixture(scope="module")
def browser():
    require(CHROMIUM, "Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def window(browser):
    """A fresh profile. A console error or a request to another host fails the test."""
    context = browser.new_context(viewport={"width": 1280, "height": 900})
    faults, urls = [], []
    context.on("console", lambda message: message.type == "error" and faults.append(message.text))
    context.on("weberror", lambda event: faults.append(str(event.error)))
    context.on("request", lambda request: urls.append(request.url))
    context.failed_loads = []  # Chromium logs these itself, so a test names those that it causes.
    yield context
    context.close()
    expected = [f"Failed to load resource: .*{cause}" for cause in context.failed_loads]
    unexpected = [fault for fault in faults if not any(re.match(pattern, fault) for pattern in expected)]
    unexpected += [url for url in urls if not url.startswith("http://127.0.0.1:")]
    assert not unexpected, unexpected


@pytest.fixture
def tab(window):
    return window.new_page()


def ask(server, method, path, token="", **options):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return _http.request(method, f"{server.url}/v1/{path}", headers=headers, **options)


def rpc(server, method, token="", **fields):
    """Over Connect."""
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    service = "ScheduleService" if "Schedule" in method else "RunService"
    answer = _http.post(f"{server.url}/runtree.v1.{service}/{method}", headers=headers, json=fields)
    assert answer.is_success, answer.text
    return answer.json()


def result(server, run_id, token=""):
    """Once it has ended."""
    lines = ask(server, "GET", f"runs/{run_id}/events?result_only=true", token).text.splitlines()
    return next(json.loads(line[5:])["result"] for line in lines if line.startswith("data:"))


def sign_in(tab, token):
    tab.get_by_label("Token", exact=True).fill(token)
    tab.keyboard.press("Enter")


def start(server, agent, prompt="", token="", **spec):
    body = {"spec": {"agent": agent, "prompt": prompt, **spec}}
    return ask(server, "POST", "runs", token, json=body).raise_for_status().json()["runId"]


def history(server, run_id):
    """All of a tree's events, once it has ended."""
    lines = ask(server, "GET", f"runs/{run_id}/events?include_descendants=true").text.splitlines()
    return [json.loads(line[5:])["event"] for line in lines if line.startswith('data: {"event"')]


def shows(tab, run_id, status):
    expect(row(tab, run_id)).to_have_attribute("data-status", status)


def row(tab, run_id):
    return tab.locator(f'[data-run="{run_id}"]')


def part(tab, name):
    return tab.get_by_role("region", name=name, exact=True)


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def field(within, label):
    return within.get_by_label(label, exact=True)


def enter(within, label, text):
    field(within, label).fill(text)
    field(within, label).press("Enter")


def download(tab, control):
    with tab.expect_download() as begun:
        control.press("Enter")
    return begun.value.suggested_filename, begun.value.path().read_bytes()


def fits(tab):
    """Nothing needs scrolling sideways."""
    widths = tab.locator("html, header.top, main").evaluate_all("all => all.map((each) => each.scrollWidth)")
    return max(widths) <= tab.viewport_size["width"]


def listed(tab, name):
    return tab.get_by_role("listbox", name=name).get_by_role("option")
