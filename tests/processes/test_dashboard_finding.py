"""Finding runs and spend in the dashboard, and keeping one's place, in Chromium."""

import re
from datetime import datetime, timedelta

import pytest
from playwright.sync_api import expect

from tests.support.browser import button, enter, field, listed, part, result, row, rpc, start
from tests.support.clock import ClockFile
from tests.support.site import HTTP, SITE_AGENTS, fan

pytest_plugins = ["tests.support.browser", "tests.support.site"]


def test_runs_are_found_by_id_time_and_several_labels(site, tab):
    labels = [
        {"team": "web", "env": "prod"},
        {"team": "web", "env": "a, b=c"},
        {"team": "api", "env": "prod"},
    ]
    ids = [start(site, "nest", "1", labels=each) for each in labels]
    tab.goto(site.url)

    def finds(*expected):
        expect(listed(tab, "Runs")).to_have_count(len(expected))
        for each, run_id in zip(listed(tab, "Runs").all(), expected, strict=True):
            expect(each).to_have_attribute("title", run_id)

    for typed, found in {
        "team=web, env=prod": [ids[0]],
        " env = prod ": [ids[2], ids[0]],
        "team=api env=prod;": [ids[2]],
        'env="a, b=c"': [ids[1]],
    }.items():
        enter(tab, "Labels", typed)
        finds(*found)
    for typed, why in {"team": "“team” as name=value", "a=1, b": "“b”", "a=1 a=2": "only one value"}.items():
        enter(tab, "Labels", typed)
        expect(tab.get_by_role("alert")).to_contain_text(why)
        expect(field(tab, "Labels")).to_have_value(typed)
    tab.get_by_role("link", name="Clear").click()
    for typed, found in {
        f" {ids[0].upper()} ": ids[0],
        f"{ids[1][:20]}…": ids[1],
        f"{site.url}/#/runs/{ids[2]}.1?at=3": f"{ids[2]}.1",
    }.items():
        enter(tab, "Run id", typed)
        finds(found)

    tab.goto(f"{site.url}/#/runs?label=team%3Dapi")
    earlier, later = ((datetime.now() + timedelta(minutes=n)).isoformat(timespec="minutes") for n in (-9, 9))
    enter(tab, "From", later)
    expect(tab.get_by_text("No runs match")).to_be_visible()
    enter(tab, "To", earlier)
    expect(tab.get_by_role("alert")).to_have_text("The time range ends before it begins.")
    enter(tab, "From", earlier)
    enter(tab, "To", later)
    finds(ids[2])


@pytest.mark.parametrize("link", ["runs?label=oops", "runs?status=odd", "runs?from=soon", "runs?spent=May"])
def test_a_link_with_a_bad_filter_says_what_is_wrong(site, window, tab, link):
    window.failed_loads += ["400"]
    tab.goto(f"{site.url}/#/{link}")
    expect(tab.get_by_role("alert")).to_contain_text(link.partition("=")[2])


def test_the_failed_slowest_and_costliest_child_are_found_among_200(site, tab):
    children = [{"agent": "spender", "prompt": "1"} for _ in range(200)]
    children[70]["params"], children[120]["prompt"], children[150]["prompt"] = {"seconds": 2}, "5000", "x"
    result(site, run_id := start(site, "fan", params={"children": children, "at_once": 8}))
    tab.goto(f"{site.url}/#/runs/{run_id}")
    second = tab.get_by_role("treeitem").nth(1)
    for order, number in (("status", 151), ("time", 71), ("cost", 121)):
        field(tab, "Sort").select_option(order)
        expect(second).to_have_attribute("data-run", f"{run_id}.{number}")
    for narrow, number in (
        (button(tab, "1 failed").click, 151),
        (lambda: enter(tab, "Least time", "1.9 s"), 71),
        (lambda: enter(tab, "Least cost", "$0.004"), 121),
        (lambda: enter(tab, "Find a run", "5000"), 121),
    ):
        narrow()
        expect(tab.get_by_role("treeitem")).to_have_count(2)
        expect(second).to_have_attribute("data-run", f"{run_id}.{number}")
        button(tab, "Clear").click()


def test_the_selected_run_stays_put_as_its_tree_grows(site, tab):
    def spawn(run_id, agent, count):
        rpc(site, "SpawnChildren", runId=run_id, children=[{"spec": {"agent": agent}}] * count, mode=2)

    spawn(run_id := start(site, "external"), "external", 2)
    tab.goto(f"{site.url}/#/runs/{run_id}.2")
    expect(tab.get_by_text("3 runs")).to_be_visible()
    before = row(tab, f"{run_id}.2").bounding_box()
    spawn(f"{run_id}.1", "sleeper", 30)
    expect(tab.get_by_text("33 runs")).to_be_visible()
    assert row(tab, f"{run_id}.2").bounding_box() == before
    rpc(site, "CancelRun", runId=run_id)


def test_a_scrolled_list_stays_put_as_runs_arrive_and_after_going_back(site, tab):
    labels = {"case": "place"}
    result(site, run_id := fan(site, *[("echo", f"{n}") for n in range(180)], at_once=32, labels=labels))
    tab.goto(f"{site.url}/#/runs?label=case%3Dplace&children=1")
    button(tab, "Load more").click()
    expect(tab.locator("footer")).to_have_text("181 runs")
    tab.get_by_role("listbox").evaluate("list => list.scrollTop = 4000")
    mark = tab.get_by_title(f"{run_id}.55", exact=True)
    expect(mark).to_be_in_viewport()
    before = mark.bounding_box()
    result(site, fan(site, *[("echo", "new")] * 20, labels=labels))
    expect(tab.locator("footer")).to_contain_text(re.compile("20[02] runs"))
    assert mark.bounding_box() == before
    mark.click()
    expect(part(tab, "Answer")).to_contain_text("54")
    tab.go_back()
    expect(mark).to_be_in_viewport()
    assert mark.bounding_box() == before


def test_a_schedule_has_its_zone_and_year_and_can_be_made_again_under_its_page(site, window, tab):
    window.failed_loads += ["404"]
    schedule = {"name": "again", "cron": "30 9 1 1 *", "timeZone": "Asia/Tokyo", "spec": {"agent": "echo"}}
    [first, *_] = rpc(site, "CreateSchedule", schedule=schedule)["schedule"]["nextFireTimes"]
    rpc(site, "TriggerSchedule", name="again")
    tab.goto(f"{site.url}/#/schedules/again")
    expect(part(tab, "Definition")).to_contain_text(f"Jan 1, {first[:4]}, 09:30 GMT+9")
    expect(part(tab, "Slots")).to_contain_text("completed")

    def between(route):
        rpc(site, "DeleteSchedule", name="again")
        missing = route.fetch()
        rpc(site, "CreateSchedule", schedule=schedule | {"cron": "@monthly"})
        route.fulfill(response=missing)

    tab.route("**/ListSlots", between, times=1)
    expect(part(tab, "Definition")).to_contain_text("@monthly")
    expect(part(tab, "Slots")).to_contain_text("None yet.")


def test_spend_is_charted_against_the_cap_and_leads_to_its_runs(serve, new_db, tmp_path, tab):
    clock, config = (
        ClockFile(tmp_path, "2027-03-01 12:00"),
        "[tenants.default]\nmax_cost_micros_per_day = 5000000",
    )
    server = serve(new_db(), SITE_AGENTS, http=HTTP, config=config, **clock.options)
    result(server, start(server, "spender", "2000000", labels={"team": "web"}))
    clock.set("2027-03-02 12:00")
    result(server, start(server, "relay", "spender 1500000", labels={"team": "api"}))
    clock.set("2027-03-02 13:00")
    result(server, start(server, "spender", "1000000", labels={"team": "web"}))
    tab.goto(f"{server.url}/#/spend")
    expect(tab.get_by_text("$2.50 of $5.00")).to_be_visible()
    expect(tab.get_by_text("Daily cap $5.00")).to_be_visible()
    first, second = (tab.get_by_title(f"2027-03-0{day}, spender").bounding_box()["height"] for day in (1, 2))
    assert second / first == pytest.approx(2.5 / 2, rel=0.02)

    for by, link, titles in (
        ("agent", "2027-03-02, spender: $2.50", ["1000000", "1500000"]),
        ("model", "2027-03-01, none: $2.00", ["2000000"]),
        ("user", "2027-03-01, default: $2.00", ["2000000"]),
        ("label", "web", ["1000000", "2000000"]),
    ):
        field(tab, "Group by").select_option(by)
        if by == "label":
            enter(tab, "Label's name", "team")
        tab.get_by_role("link", name=link, exact=True).click()
        expect(listed(tab, "Runs")).to_have_text([re.compile(title) for title in titles])
        tab.go_back()
