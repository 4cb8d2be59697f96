"""How a tab reaches its server: restarts, hidden tabs, tokens and the demo."""

import signal
import sqlite3
import time
from contextlib import closing

import jwt
from cryptography.hazmat.primitives.asymmetric import ec
from playwright.sync_api import expect

from tests.support.browser import (
    ask,
    button,
    field,
    fits,
    history,
    listed,
    part,
    result,
    rpc,
    shows,
    sign_in,
    start,
)
from tests.support.models import call, in_turn, last_result
from tests.support.provider import Provider
from tests.support.server import RUNTREE, Process, runtree, sql, token_entry
from tests.support.site import HTTP, SITE_AGENTS
from tests.support.talk import SMALL_MODEL

pytest_plugins = ["tests.support.browser"]

# Headless Chromium never hides a tab.
HIDE = """(hidden) => {
    Object.defineProperty(document, "hidden", { value: hidden, configurable: true });
    document.dispatchEvent(new Event("visibilitychange"));
}"""


def entry(token, scopes):
    return token_entry(token, "acme", "alice", " ".join(scopes))


def test_a_tab_lives_through_a_restart_and_misses_no_event(serve, sqlite, effects, window):
    window.failed_loads += ["net::ERR_"]
    server = serve(sqlite, http=HTTP, lease_seconds=1)
    tree, runs = window.new_page(), window.new_page()
    runs.goto(server.url)
    expect(runs.get_by_text("No runs yet")).to_be_visible()
    children = [{"agent": "gated", "params": effects.params}, {"agent": "sleeper"}]
    run_id = start(server, "fan", params={"children": children})
    tree.set_viewport_size({"width": 1280, "height": 3000})  # The whole log is in view.
    tree.goto(f"{server.url}/#/runs/{run_id}.1")
    expect(part(tree, "State")).to_contain_text("half")
    tree.evaluate("window.neverReloaded = true")

    server.kill()
    for tab in (tree, runs):
        expect(tab.get_by_role("status")).to_have_text("Reconnecting…")
    button(tree, "Pause").click()
    expect(tree.get_by_role("alert")).to_contain_text("Could not pause gated")
    # On a port that the tabs do not know, so that there is something to miss.
    elsewhere = serve(sqlite, http=HTTP, lease_seconds=1)
    effects.open()
    history(elsewhere, f"{run_id}.1")
    history(elsewhere, start(elsewhere, "echo", "meanwhile"))
    elsewhere.terminate()
    shows(tree, f"{run_id}.1", "running")

    server.start()
    expect(tree.get_by_role("status")).to_have_text("Live")
    shows(tree, f"{run_id}.1", "completed")
    ask(server, "POST", f"runs/{run_id}.2/cancel")
    sequences = [event["sequence"] for event in history(server, run_id)]
    expect(listed(tree, "Events").locator("> :first-child")).to_have_text(sequences)
    expect(part(tree, "Output").locator("pre")).to_have_text("<>")
    expect(listed(runs, "Runs")).to_contain_text(["completedechomeanwhile", "completedfan"])
    assert tree.evaluate("window.neverReloaded")


def test_a_hidden_tab_holds_no_connection_and_catches_up(serve, sqlite, tab):
    server = serve(sqlite, http=HTTP)
    run_id = start(server, "external")
    urls = []
    tab.on("request", lambda request: urls.append(request.url))
    tab.add_init_script(f"({HIDE})(true)")
    tab.goto(f"{server.url}/#/runs/{run_id}")
    expect(tab.get_by_role("status")).to_have_text("Connecting…")
    assert not [url for url in urls if "/runtree.v1." in url]
    tab.evaluate(HIDE, False)
    shows(tab, run_id, "running")
    with tab.expect_event("requestfailed"):
        tab.evaluate(HIDE, True)
    ask(server, "POST", f"runs/{run_id}/cancel")
    tab.evaluate(HIDE, False)
    shows(tab, run_id, "cancelled")
    expect(listed(tab, "Events")).to_have_count(len(history(server, run_id)))


def test_signing_in_keeps_the_link_and_a_reader_cannot_steer(serve, sqlite, window, tab):
    window.failed_loads += ["401"]
    writer, reader = "rt_writer", "rt_reader"
    server = serve(sqlite, http=HTTP, config=entry(writer, ["read", "write"]) + entry(reader, ["read"]))
    run_id = start(server, "external", token=writer)
    link = f"{server.url}/#/runs/{run_id}"

    tab.goto(link)
    # As a password manager does.
    tab.get_by_label("Token").evaluate("input => input.form.prepend(document.createElement('span'))")
    button(tab, "Keyboard shortcuts").click()
    button(tab, "Close").click()
    sign_in(tab, "rt_wrong")
    expect(tab.get_by_role("alert")).to_have_text(
        "The server did not accept that token: the token is not known"
    )
    sign_in(tab, reader)
    shows(tab, run_id, "running")
    expect(button(tab, "Pause")).to_have_count(0)
    button(tab, "Sign out").click()
    sign_in(tab, f" Authorization: Bearer {writer} ")
    expect(tab.get_by_role("banner")).to_contain_text("alice acme")
    shows(tab, run_id, "running")
    tab.reload()
    button(tab, "Pause").click()
    shows(tab, run_id, "paused")
    assert tab.url == link


def test_the_demo_opens_its_run_and_stays_up_until_ctrl_c(tmp_path, window, tab):
    window.failed_loads += ["net::ERR_"]
    for n in range(5):
        (tmp_path / f"m{n}.py").write_text("def f(x):\n    return x\n")
    ready = r"(?s)(?=.*is at (?P<retry>\S+) until you press Ctrl-C).*browser got (?P<first>\S+)\n"
    pages = {}
    demo = Process([RUNTREE, "demo", tmp_path, "--open"], ready, {"BROWSER": "echo browser got %s"})
    demo.started = lambda match: pages.update(match.groupdict())
    with demo:
        tab.goto(pages["first"])
        expect(part(tab, "Cause")).to_contain_text("the outbox is missing")
        tab.goto(pages["retry"])
        expect(tab.get_by_text("6 completed")).to_be_visible()
        expect(part(tab, "Result")).to_contain_text("m4.py")
        demo.process.send_signal(signal.SIGINT)
        assert demo.process.wait(20) == 0


def test_a_frozen_server_is_noticed_and_the_page_goes_on_when_it_wakes(serve, sqlite, tab):
    # The lease must outlast the freeze, or the server would refuse calls until it has renewed it.
    server = serve(sqlite, http=HTTP, lease_seconds=120)
    tab.goto(f"{server.url}/#/runs/{(run_id := start(server, 'external'))}")
    shows(tab, run_id, "running")
    server.process.send_signal(signal.SIGSTOP)
    expect(tab.get_by_role("status")).to_have_text("Reconnecting…")
    server.process.send_signal(signal.SIGCONT)
    expect(tab.get_by_role("status")).to_have_text("Live")
    button(tab, "Pause").click()
    shows(tab, run_id, "paused")


def test_the_page_goes_on_after_the_refusals_of_a_server_whose_lease_has_lapsed(serve, sqlite, window, tab):
    window.failed_loads += ["503"]
    server = serve(sqlite, http=HTTP)
    tab.goto(f"{server.url}/#/runs/{(run_id := start(server, 'external'))}")
    shows(tab, run_id, "running")
    with closing(sqlite3.connect(sqlite.removeprefix("sqlite:///"))) as store:
        with tab.expect_response(lambda response: response.status == 503):
            store.execute("BEGIN IMMEDIATE")  # Keeps the server from renewing it.
        expect(tab.get_by_role("status")).to_have_text("Reconnecting…")
    expect(tab.get_by_role("status")).to_have_text("Live")
    button(tab, "Pause").click()
    shows(tab, run_id, "paused")


def test_the_list_and_a_tree_follow_a_prune_and_a_restored_backup(serve, sqlite, tmp_path, window):
    window.failed_loads += ["net::ERR_"]
    server, backup = serve(sqlite, http=HTTP, lease_seconds=1), tmp_path / "backup.db"
    kept = start(server, "external", "kept")
    sql(sqlite, f"VACUUM INTO '{backup}'")
    rpc(server, "PauseRun", runId=kept)
    start(server, "external", "lost")
    result(server, start(server, "echo", "pruned"))
    runs, tree = window.new_page(), window.new_page()
    runs.goto(server.url)
    tree.goto(f"{server.url}/#/runs/{kept}")
    expect(listed(runs, "Runs")).to_contain_text(["pruned", "lost", "kept"])
    shows(tree, kept, "paused")
    assert runtree("prune", "--older-than", "0s", "--db", sqlite).returncode == 0
    expect(listed(runs, "Runs")).to_have_count(2)

    # The backup is used elsewhere first, so that its sequences and positions have other events.
    server.kill()
    elsewhere = serve(f"sqlite:///{backup}", http=HTTP, lease_seconds=1)
    rpc(elsewhere, "SendMessage", runId=kept, text="instead")
    start(elsewhere, "external", "new")
    elsewhere.terminate()
    server.env["RUNTREE_DB"] = elsewhere.db
    server.start()
    expect(listed(runs, "Runs")).to_contain_text(["runningexternalnew", "runningexternalkept"])
    expect(listed(runs, "Runs")).to_have_count(2)
    expect(listed(tree, "Events").locator("b")).to_have_text(["spawned", "started", "message arrived"])


def test_a_team_signs_in_to_two_replicas_and_a_second_person_approves(serve, postgres, tmp_path, window):
    window.failed_loads += ["401", "403"]
    key, keys = ec.generate_private_key(ec.SECP256R1()), tmp_path / "keys.json"
    keys.write_text(f'{{"keys": [{jwt.algorithms.ECAlgorithm.to_jwk(key.public_key())}]}}')

    def token(user, scope, seconds=600):
        claims = {"sub": user, "scope": scope, "tenant": "acme", "iss": "idp", "aud": "runtree"}
        return jwt.encode(claims | {"exp": time.time() + seconds}, key, "ES256")

    with Provider(in_turn(call("wire"), last_result)) as model:
        settings = {"jwt_keys_file": keys, "jwt_issuer": "idp", "jwt_audience": "runtree", "http": HTTP}
        db, config = postgres.new_database(), model.config + SMALL_MODEL
        one, other = (serve(db, SITE_AGENTS, config=config, **settings) for _ in range(2))
        alice, approver = window.new_page(), window.new_page()
        approver.set_viewport_size({"width": 320, "height": 640})
        approver.goto(f"{other.url}/#/inbox")
        sign_in(approver, token("a-user-with-a-very-long-name@acme.example", "approve"))
        expect(approver.get_by_text("No open questions")).to_be_visible()

        alice.goto(f"{one.url}/#/start/desk")
        sign_in(alice, token("alice", "read write", -600))
        expect(alice.get_by_role("alert")).to_contain_text("expired")
        alice.route(
            "**/CreateRun",
            lambda route: route.continue_(
                headers=route.request.headers | {"authorization": f"Bearer {token('alice', 'write', -600)}"}
            ),
            times=1,
        )
        sign_in(alice, token("alice", "read write"))
        field(alice, "Prompt").fill("pay")
        button(alice, "Start").click()
        expect(alice.get_by_role("dialog")).to_contain_text("expired")
        sign_in(alice, token("alice", "read write"))
        expect(field(alice, "Prompt")).to_have_value("pay")
        button(alice, "Start").click()
        button(alice, "Approve").click()
        expect(part(alice, "Tool approval").get_by_role("alert")).to_contain_text("someone other than")

        expect(part(approver, "Tool approval")).to_contain_text("for alice")
        assert fits(approver)
        button(approver, "Approve").click()
        expect(part(alice, "Tool approval").get_by_role("status")).to_contain_text("Approved by a-user")
        expect(part(alice, "Output")).to_contain_text("wired")
        expect(part(alice, "Answered questions")).to_contain_text("approved by a-user")
