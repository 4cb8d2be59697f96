"""The run list, its jobs, spend, schedules and secrets, in Chromium."""

import re
from decimal import Decimal

import pytest
from cryptography.fernet import Fernet
from playwright.sync_api import expect

from runtree import SyncClient
from runtree.v1.usage_pb2 import GetUsageResponse, UsageRow
from tests.support.browser import button, enter, field, fits, listed, part, result, rpc, sign_in, start
from tests.support.clock import ClockFile
from tests.support.server import Server, runtree, token_entry
from tests.support.site import HTTP, SITE_AGENTS

pytest_plugins = ["tests.support.browser"]

ANN, BOB, EVE, ROOT, VIEWER, SIGNER = USERS = [
    f"rt_{name}" for name in ("ann", "bob", "eve", "root", "viewer", "signer")
]
SCOPES = [*["read write"] * 3, "read-tenant write admin", "read-tenant", "approve"]
PHONE = {"width": 360, "height": 740}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    db = f"sqlite:///{tmp_path_factory.mktemp('db')}/runtree.db"
    config = "".join(token_entry(t, "acme", t[3:], scopes) for t, scopes in zip(USERS, SCOPES, strict=True))
    settings = {"http": HTTP, "lease_seconds": None, "secrets_key": Fernet.generate_key().decode()}
    with Server(db, SITE_AGENTS, config=config, **settings) as running:
        yield running


@pytest.fixture
def visit(server, window):
    window.failed_loads += ["401"]

    def open_as(token, page):
        tab = window.new_page()
        tab.goto(f"{server.url}/#/{page}")
        sign_in(tab, token)
        return tab

    return open_as


@pytest.fixture
def ended(server):
    def run(token, agent, prompt="", **spec):
        result(server, run_id := start(server, agent, prompt, token, **spec), token)
        return run_id

    return run


def finds(tab, *run_ids):
    expect(listed(tab, "Runs")).to_have_count(len(run_ids))
    for each, run_id in zip(listed(tab, "Runs").all(), run_ids, strict=True):
        expect(each).to_have_attribute("title", run_id)


def test_a_new_run_is_on_top_after_going_back_and_a_scrolled_list_counts_it(visit, ended):
    first = ended(ANN, "echo", "first", labels={"case": "top"})
    tab = visit(ANN, "runs?label=case%3Dtop")
    listed(tab, "Runs").click()
    expect(part(tab, "Answer")).to_contain_text("first")
    tab.go_back()
    finds(tab, first)
    second = ended(ANN, "echo", "second", labels={"case": "top"})
    expect(tab.get_by_title(second)).to_be_in_viewport(ratio=1)

    tab.set_viewport_size({"width": 1280, "height": 400})
    for _ in range(8):
        ended(ANN, "echo", labels={"case": "top"})
    expect(tab.locator("footer")).to_have_text("10 runs")
    tab.get_by_role("listbox").press("End")
    expect(tab.get_by_title(first)).to_be_in_viewport()
    last = ended(ANN, "echo", labels={"case": "top"})
    button(tab, "↑ 1 new").click()
    expect(tab.get_by_title(last)).to_be_in_viewport(ratio=1)


def test_a_date_is_applied_only_once_it_has_been_typed(visit):
    tab = visit(ANN, "runs?from=2026-03-20T12:00:00.000Z")
    field(tab, "From").focus()
    tab.keyboard.press("ArrowRight")
    tab.keyboard.type("152027", delay=30)
    expect(field(tab, "From")).to_have_value(re.compile("2027-03-15"))
    assert "2026-03-20" in tab.url
    tab.keyboard.press("Enter")
    expect(tab).to_have_url(re.compile("from=2027-03-1[456]"))
    enter(tab, "From", "0027-03-15T12:00")
    expect(tab.get_by_role("alert")).to_contain_text("a year of four digits")
    tab.get_by_role("link", name="Clear").click()
    expect(tab.get_by_role("alert")).to_have_count(0)


def test_runs_are_found_by_words_error_retry_user_and_rehearsal_and_are_counted(server, visit, ended):
    labels = {"case": "find"}
    paid = ended(BOB, "spender", "250000", labels=labels)
    lost, left = (ended(ANN, "broken", f"order {n}", labels=labels) for n in ("A-17", "B-17"))
    retry = rpc(server, "ForkRun", ANN, runId=lost)["runId"]
    reason = result(server, retry, ANN)["error"]["reason"]
    rehearsal = rpc(server, "ForkRun", BOB, runId=paid, rehearsal=True)["runId"]
    tab = visit(VIEWER, "runs?label=case%3Dfind")
    expect(tab.locator("footer")).to_have_text("4 runs")
    tab.keyboard.press("/")
    tab.keyboard.type("a-17\n")
    finds(tab, retry, lost)
    field(tab, "Retried").select_option("yes")
    finds(tab, lost)
    enter(tab, "Search", "")
    field(tab, "Retried").select_option("no")
    enter(tab, "Error reason", reason)
    finds(tab, retry, left)

    tab.set_viewport_size(PHONE)
    button(tab, "Filters (3)").click()
    enter(tab, "Error reason", "")
    enter(tab, "User", "bob")
    finds(tab, paid)
    for text in ("bob", "$0.2500"):
        expect(listed(tab, "Runs").get_by_text(text, exact=True)).to_be_in_viewport(ratio=1)
    assert fits(tab)
    field(tab, "Only rehearsals").check()
    finds(tab, rehearsal)


def test_each_token_is_offered_only_what_its_scopes_allow(server, visit):
    signer, viewer = visit(SIGNER, ""), visit(VIEWER, "runs?user=ann")
    expect(signer.get_by_text("No open questions")).to_be_visible()
    expect(signer.get_by_role("navigation").get_by_role("link")).to_have_text(["Inbox"])
    expect(field(viewer, "User")).to_have_value("ann")
    expect(viewer.locator(".title").locator("a, button")).to_have_count(0)
    viewer.get_by_role("link", name="Secrets").click()
    expect(part(viewer, "Yours")).to_contain_text("None yet")
    expect(viewer.locator("main button")).to_have_count(0)
    live = start(server, "external", "", ROOT)
    viewer.evaluate(f"location.hash = '#/runs/{live}'")
    expect(part(viewer, "About")).to_be_visible()
    expect(viewer.get_by_role("button", name=re.compile("^(Pause|Cancel|Send|Delete)$"))).to_have_count(0)
    rpc(server, "CancelRun", ROOT, runId=live)
    viewer.evaluate("location.hash = '#/start'")
    expect(viewer.get_by_text("Not allowed")).to_be_visible()


def confirm(server, tab, name, token):
    """The job's counts."""
    button(tab, name).click()
    tab.get_by_role("link", name="Open the job").click()
    expect(tab).to_have_url(re.compile("/runs/"))
    counts = result(server, tab.url.rpartition("/")[2], token)["structured"]
    tab.go_back()
    return counts


def test_a_job_takes_the_trees_that_were_counted_and_none_that_came_later(server, visit, ended, window):
    window.failed_loads += ["net::ERR_"]
    labels = {"case": "bulk"}
    failed, others = ended(ANN, "broken", labels=labels), ended(BOB, "broken", labels=labels)
    start(server, "external", "", ANN, labels=labels)
    tab = visit(ANN, "runs?retried=no")
    expect(button(tab, "Delete all…")).to_be_disabled()
    enter(tab, "Labels", "case=bulk")

    button(tab, "Retry all…").click()
    expect(button(tab, "Retry 1 tree")).to_be_visible()
    later = ended(ANN, "broken", labels=labels)
    tab.route("**/RetryRuns", lambda route: (route.fetch(), route.abort()), times=1)  # The answer is lost.
    button(tab, "Retry 1 tree").click()
    assert confirm(server, tab, "Retry 1 tree", ANN)["trees"] == 1
    retried = rpc(server, "ListRuns", ROOT, filter={"labels": labels, "retried": True})["runs"]
    assert [run["runId"] for run in retried] == [failed]
    result(server, retried[0]["retriedBy"], ANN)

    button(tab, "Cancel all…").click()
    expect(button(tab, "Cancel 1 tree")).to_be_visible()
    spared = start(server, "external", "", ANN, labels=labels)
    assert confirm(server, tab, "Cancel 1 tree", ANN) == {"trees": 1}

    field(tab, "Status").select_option("failed")
    button(tab, "Delete all…").click()
    expect(button(tab, "Delete 2 trees")).to_be_visible()
    rpc(server, "ForkRun", ANN, runId=later)
    button(tab, "Delete 2 trees").click()
    expect(tab.get_by_role("alert")).to_contain_text("Nothing was deleted")
    assert confirm(server, tab, "Delete 3 trees", ANN) == {"trees": 3}
    left = rpc(server, "ListRuns", ROOT, filter={"labels": labels})["runs"]
    assert {spared, failed, others} < {run["runId"] for run in left}
    assert left[0]["status"] == "RUN_STATUS_RUNNING"


def test_secrets_are_set_and_deleted_unseen_and_go_with_their_user(server, visit, ended):
    value, tab = "hunter2-hunter2", visit(EVE, "secrets")
    tab.set_viewport_size(PHONE)
    for name in ("KEPT", "DROPPED"):
        button(tab, "Add a secret").press("Enter")
        tab.keyboard.type(name)
        tab.keyboard.press("Tab")
        tab.keyboard.type(value)
        assert value not in tab.evaluate("JSON.stringify([sessionStorage, localStorage])") + tab.content()
        tab.keyboard.press("Enter")
        expect(part(tab, "Yours").get_by_role("list")).to_contain_text(name)
    assert fits(tab)
    button(tab, "Delete DROPPED").click()
    button(tab, "Delete the secret").click()
    expect(part(tab, "Yours").locator("code")).to_have_text(["KEPT"])
    expect(part(tab, "The tenant's")).to_have_count(0)

    ended(EVE, "echo")
    admin = visit(ROOT, "runs?user=eve")
    button(admin, "Delete user…").click()
    expect(admin.get_by_role("dialog")).to_contain_text("1 tree, 0 schedules, 0 files and 1 secret")
    expect(button(admin, "Delete the user")).to_be_disabled()
    field(admin, "Type the user's name").fill("eve")
    assert confirm(server, admin, "Delete the user", ROOT)["trees"] == 1
    expect(part(tab, "Yours")).to_contain_text("None yet")


def test_a_schedule_shows_its_seconds_failures_terms_and_whole_name(server, visit):
    name = "reconcile-the-ledgers-of-all-european-subsidiaries-with-the-bank"
    spec = {"agent": "broken", "params": {"region": "eu"}, "budget": {"maxCostMicros": 2_000_000}}
    rpc(server, "CreateSchedule", BOB, schedule={"name": name, "cron": "*/15 0 0 29 2 *", "spec": spec})
    rpc(server, "PauseSchedule", BOB, name=name)
    result(server, rpc(server, "TriggerSchedule", BOB, name=name)["slot"]["runId"], BOB)
    tab = visit(BOB, "schedules")
    tab.set_viewport_size(PHONE)
    expect(listed(tab, "Schedules").get_by_text("failed")).to_be_in_viewport(ratio=1)
    expect(part(tab, "Slots").locator(".status")).to_have_text(["failed"])
    expect(part(tab, "Params")).to_contain_text('"region": "eu"')
    assert tab.get_by_role("heading", name=name).evaluate("name => name.scrollWidth <= name.clientWidth")
    rpc(server, "ResumeSchedule", BOB, name=name)
    expect(part(tab, "Definition")).to_contain_text(re.compile(r"\$2\.00.*00:00:00.*00:00:15"))


def test_the_caps_meter_counts_every_user(serve, sqlite, tmp_path, window, tab):
    window.failed_loads += ["401"]
    config = "[tenants.acme]\nmax_cost_micros_per_day = 5000000\n"
    config += "".join(token_entry(token, "acme", token[3:], "read write") for token in (ANN, BOB))
    clock = ClockFile(tmp_path, "2027-03-01 12:00")
    server = serve(sqlite, SITE_AGENTS, http=HTTP, config=config, **clock.options)
    for token, micros in ((ANN, "1000000"), (BOB, "4000000")):
        result(server, start(server, "spender", micros, token), token)
    tab.goto(f"{server.url}/#/spend")
    sign_in(tab, ANN)
    expect(tab.get_by_text("$5.00 of $5.00")).to_be_visible()
    expect(tab.locator("tfoot")).to_contain_text("$1.00")


def test_a_days_biggest_spender_is_named_and_its_figures_are_read_by_keyboard(visit):
    def spent(day, agent, dollars):
        usage = {"cost_micros": dollars * 10**6, "plain_cost_micros": dollars * 3 * 10**6}
        return UsageRow(day=day, agent=agent, usage=usage)

    rows = [*(spent("2027-03-06", f"steady{n}", 9) for n in range(8)), spent("2027-03-07", "burst", 5)]
    report = GetUsageResponse(rows=rows, first_day="2027-03-01", last_day="2027-03-07").SerializeToString()
    tab = visit(ANN, "runs")
    tab.route("**/GetUsage", lambda route: route.fulfill(body=report, content_type="application/proto"))
    tab.evaluate("location.hash = '#/spend?days=7'")
    expect(tab.get_by_title("2027-03-07, burst: $5.00")).to_be_visible()
    expect(tab.locator(".figure").last).to_have_text("Saved by caches and batches$154.00")
    field(tab, "Day").press("ArrowDown")
    expect(tab.locator("tbody tr").last).to_have_text("burst0$10.00$5.00")
    expect(tab.locator("tbody tr")).to_have_count(2)


def amounts(texts):
    return [Decimal(amount) for text in texts for amount in re.findall(r"\$(\d+\.\d+)", text)]


def test_every_figure_of_spend_equals_the_list_that_it_links_to(serve, new_db, tmp_path, tab):
    clock = ClockFile(tmp_path, "2025-03-01 23:00")
    server = serve(db := new_db(), SITE_AGENTS, http=HTTP, **clock.options)

    def awaits_input(run_id):
        with SyncClient(server.address) as client:
            next(event for event in client.handle(run_id).events() if event.HasField("receiving"))
        return run_id

    result(server, start(server, "spender", "16000000", labels={"team": "web"}))
    awaits_input(start(server, "renewing", "32000000"))
    spanning = awaits_input(start(server, "overnight", labels={"team": "web"}, maxWallSeconds=86_400))
    assert runtree("prune", "--older-than", "0s", "--db", db).returncode == 0
    clock.set("2025-03-02 01:00")
    rpc(server, "SendMessage", runId=spanning, text="morning")
    result(server, spanning)
    result(server, failed := start(server, "spoiled", "250000"))
    for fork in ({"runId": failed}, {"runId": spanning, "rehearsal": True}):
        result(server, rpc(server, "ForkRun", **fork)["runId"])
    result(server, deleted := start(server, "relay", "spender 64000000"))
    result(server, rpc(server, "DeleteRuns", runIds=[deleted])["runId"])

    links = {}
    for view in ("by=agent&day=2025-03-01", "by=label&name=team", "by=model&day=2025-03-02", "by=user"):
        tab.goto(f"{server.url}/#/schedules")
        expect(tab.get_by_text("No schedules yet")).to_be_visible()
        tab.goto(f"{server.url}/#/spend?{view}")
        expect(tab.locator("tfoot")).to_be_visible()
        figure = "link => [link.href, link.title || link.closest('tr').lastChild.textContent]"
        links |= tab.locator("main a[href]").evaluate_all(f"links => links.map({figure})")
    assert len(links) > 12
    gone = set()
    for link, figure in links.items():
        tab.goto(link)
        expect(tab.locator("footer")).to_have_text(re.compile(re.escape(f"${amounts([figure])[0]}.") + "$"))
        spent, *removed = amounts([tab.locator("footer").inner_text()])
        assert sum(amounts(listed(tab, "Runs").locator(".cost").all_inner_texts())) == spent, link
        gone.update(removed[:1])
    assert gone == {16, 64, 80}

    tab.goto(f"{server.url}/#/runs?spent=2025-03-02&by=agent&of=spender&agent=spender")
    expect(tab.get_by_title(f"{spanning}.2")).to_contain_text("$8.00")
