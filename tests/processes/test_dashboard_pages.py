"""What holds for every page, in Chromium."""

from pathlib import Path

import pytest
from cryptography.fernet import Fernet
from playwright.sync_api import expect

from tests.support.browser import fits, result, rpc, sign_in, start
from tests.support.minio import Relay
from tests.support.server import Server, token_entry
from tests.support.site import HTTP, SITE_AGENTS

pytest_plugins = ["tests.support.browser"]

ANN, BOB = "rt_ann", "rt_bob"
LOOKS = Path(__file__).parents[1] / "support/looks.js"
SIZES = [{"width": 360, "height": 740}, {"width": 1280, "height": 900}]
MAX_TABS = 200


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    db = f"sqlite:///{tmp_path_factory.mktemp('db')}/runtree.db"
    config = "".join(token_entry(t, "acme", t[3:], "read-tenant write approve admin") for t in (ANN, BOB))
    settings = {"http": HTTP, "lease_seconds": None, "secrets_key": Fernet.generate_key().decode()}
    with Server(db, SITE_AGENTS, config=config, **settings) as running:
        yield running


def ended(server, agent, prompt, **spec):
    result(server, run_id := start(server, agent, prompt, ANN, **spec), ANN)
    return run_id


# Each fills a page, and yields its address and a text on it. Then it changes it, and yields a new text.


def runs(server):
    ended(server, "broken", "first on the list", labels={"team": "web"})
    yield "runs", "first on the list"
    ended(server, "echo", "second on the list")
    yield "second on the list"


def tree(server):
    children = [{"agent": agent, "prompt": "size"} for agent in ("echo", "broken", "asker")]
    run_id = start(server, "fan", "", ANN, params={"children": children})
    yield f"runs/{run_id}", "asker.3 asks"
    rpc(server, "CancelRun", ANN, runId=run_id)
    yield "Its run no longer waits for this"


def inbox(server):
    start(server, "asker", "width", ANN)
    yield "inbox", "width"
    start(server, "asker", "height", ANN)
    yield "height"


def new_run(_):
    yield "start/order", "What to send."
    yield "What to send."


def chats(server):
    ended(server, "echo", "Hello", conversation="morning")
    yield "chats", "morning"
    ended(server, "echo", "Hello", conversation="evening")
    yield "evening"


def chat(server):
    ended(server, "echo", "Are you there?", conversation="support")
    yield "chats/support?user=ann", "Are you there?"
    ended(server, "echo", "Still there?", conversation="support")
    yield "Still there?"


def spend(server):
    ended(server, "spender", "3000000")
    yield "spend", "$3.00"
    ended(server, "spender", "4000000")
    yield "$7.00"


def schedules(server):
    schedule = {"name": "leap", "cron": "0 0 29 2 *", "spec": {"agent": "echo"}}
    rpc(server, "CreateSchedule", ANN, schedule=schedule)
    rpc(server, "PauseSchedule", ANN, name="leap")
    yield "schedules", "None yet."
    rpc(server, "TriggerSchedule", ANN, name="leap")
    yield "Open run"


def secrets(server):
    rpc(server, "PutSecret", ANN, name="crm", value="dummy-value", forTenant=True)
    yield "secrets", "crm"
    rpc(server, "PutSecret", ANN, name="mailer", value="dummy-value", forTenant=True)
    yield "mailer"


def rehearsals(server):
    rpc(server, "ForkRun", ANN, runId=ended(server, "echo", "the first case"), rehearsal=True)
    yield "compare", "the first case"
    rpc(server, "ForkRun", ANN, runId=ended(server, "echo", "the second case"), rehearsal=True)
    yield "the second case"


def comparison(server):
    rpc(server, "CancelRun", ANN, runId=(run_id := start(server, "listener", "", ANN)))
    result(server, run_id, ANN)
    retry = rpc(server, "ForkRun", ANN, runId=run_id)["runId"]
    yield f"compare/{retry}", "cancelled"
    rpc(server, "SendMessage", ANN, runId=retry, text="better late")
    yield "better late"


def look_at(tab):
    for size in SIZES:
        tab.set_viewport_size(size)
        assert fits(tab)
    for theme in ("dark", "light"):
        tab.emulate_media(color_scheme=theme)
        assert tab.evaluate("looks.faintText()") == [], theme
    for _ in range(MAX_TABS):
        tab.keyboard.press("Tab")
        if not (left := tab.evaluate("looks.unreached()")):
            break
    assert left == []


@pytest.mark.parametrize(
    "page", [runs, tree, inbox, new_run, chats, chat, spend, schedules, secrets, rehearsals, comparison]
)
def test_a_page_suits_a_phone_a_keyboard_and_both_themes_and_two_users_catch_up(server, window, page):
    window.failed_loads += ["401", "net::ERR_"]
    window.add_init_script(path=LOOKS)
    address, before = next(story := page(server))
    with Relay(server.url.rpartition(":")[2]) as line:
        tabs = {ANN: window.new_page(), BOB: window.new_page()}
        for token, tab in tabs.items():
            tab.goto(f"http://127.0.0.1:{line.port}/#/{address}")
            sign_in(tab, token)
            expect(tab.get_by_role("main")).to_contain_text(before)
        look_at(tabs[ANN])

        line.kill()
        for tab in tabs.values():
            expect(tab.get_by_text("No connection to the server")).to_be_visible()
            expect(tab.get_by_role("main")).to_contain_text(before)
        after = next(story)
        line.start()
        for tab in tabs.values():
            expect(tab.get_by_role("main")).to_contain_text(after)
            expect(tab.locator(".connection")).to_have_text("Live")


def test_signing_in_suits_a_phone_a_keyboard_and_both_themes(server, window, tab):
    window.failed_loads += ["401"]
    window.add_init_script(path=LOOKS)
    tab.goto(server.url)
    sign_in(tab, "wrong")
    expect(tab.get_by_role("alert")).to_contain_text("did not accept")
    look_at(tab)
