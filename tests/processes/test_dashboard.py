"""The dashboard's pages, in Chromium."""

import re
import threading

import grpc
from playwright.sync_api import expect

from runtree.v1.schedule_service_pb2 import CreateScheduleRequest, TriggerScheduleRequest
from runtree.v1.schedule_service_pb2_grpc import ScheduleServiceStub
from tests.support.browser import ask, button, fits, history, listed, part, row, shows, start
from tests.support.models import call, cast, in_turn, spawn
from tests.support.provider import Reply
from tests.support.site import fan

pytest_plugins = ["tests.support.browser", "tests.support.site"]

MARKUP = '<img src="x" onerror="document.title = 1"><i>text</i>'


def dollars(usage):
    return f"${int(usage['costMicros']) / 1e6:.4f}"


def test_the_list_is_live_and_its_filters_are_in_the_link(site, tab):
    tab.goto(f"{site.url}/#/runs?label=case%3Dlist")
    expect(tab.get_by_text("No runs match")).to_be_visible()
    runs, labels = listed(tab, "Runs"), {"case": "list"}
    start(site, "echo", "unlabelled")
    waiting = start(site, "external", labels=labels)
    fan(site, ("echo", "below"), labels=labels)
    expect(runs).to_contain_text(["completedfan", "runningexternal"])
    expect(runs).to_have_count(2)

    tab.get_by_label("Status").select_option("live")
    expect(runs).to_have_text([re.compile("external")])
    ask(site, "POST", f"runs/{waiting}/cancel")
    expect(tab.get_by_text("No runs match")).to_be_visible()

    tab.get_by_label("Status").select_option("completed")
    tab.get_by_label("Children too").check()
    tab.get_by_label("Agent").fill("echo")
    tab.keyboard.press("Enter")
    expect(tab).to_have_url(re.compile("agent=echo"))
    tab.reload()
    expect(runs).to_have_text([re.compile("below")])
    runs.click()
    expect(part(tab, "Answer")).to_contain_text("below")


def test_a_run_shows_its_text_as_it_streams_its_tool_calls_and_its_cost(site, model, tab):
    watching = threading.Event()

    def answer(request):
        watching.wait(60)
        return Reply("Half an ans", then="hang")

    model.script = cast(lead=in_turn(spawn("one"), answer))
    run_id = start(site, "lead", "go", budget={"maxCostMicros": 2_000_000})
    tab.goto(f"{site.url}/#/runs/{run_id}")
    shows(tab, f"{run_id}.1", "completed")
    watching.set()
    expect(part(tab, "Output").locator(".streaming")).to_have_text("Half an ans")
    part(tab, "Tool calls").get_by_text("spawn_agents").click()
    expect(part(tab, "Tool calls").get_by_text("status=completed] ONE")).to_be_visible()

    run = ask(site, "GET", f"runs/{run_id}").json()["run"]
    own, total = dollars(run["usage"]), dollars(run["totalUsage"])
    assert own != total
    expect(part(tab, "Usage").locator("td:last-child")).to_have_text([own, total])
    expect(part(tab, "Usage")).to_contain_text(f"Cost budget{total} of $2.00")
    row(tab, f"{run_id}.1").click()
    expect(part(tab, "Usage")).to_contain_text(f"Cost budget of lead{total} of $2.00")
    ask(site, "POST", f"runs/{run_id}/cancel")


def test_the_slider_shows_what_the_server_says_of_every_event(site, tab):
    run_id = fan(site, ("nest", "1"), ("broken", ""), at_once=1)
    total = len(history(site, run_id))
    tab.goto(f"{site.url}/#/runs/{run_id}")
    expect(tab.get_by_text(f"Event {total} of {total}")).to_be_visible()
    for sequence in [*range(1, total + 1), 3]:
        tab.get_by_role("slider").fill(str(sequence))
        expect(tab.get_by_text(f"Event {sequence} of {total}")).to_be_visible()
        then = ask(site, "GET", f"runs/{run_id}?include_descendants=true&as_of_sequence={sequence}").json()
        drawn = tab.get_by_role("treeitem").evaluate_all(
            "rows => rows.map(({dataset}) => [dataset.run, 'RUN_STATUS_' + dataset.status.toUpperCase()])"
        )
        assert dict(drawn) == {r["runId"]: r["status"] for r in [then["run"], *then.get("descendants", [])]}
        tokens = part(tab, "Usage").locator("tr:last-child td").first.inner_text()
        assert tokens == then["run"]["totalUsage"].get("inputTokens", "0")
    expect(button(tab, "Cancel")).to_be_disabled()

    tab.goto("about:blank")
    tab.goto(f"{site.url}/#/runs/{run_id}.2?at=2")
    expect(tab.get_by_text("Not spawned yet")).to_be_visible()
    button(tab, "Latest").click()
    expect(part(tab, "Error")).to_contain_text("no good")


def test_a_run_is_paused_resumed_and_cancelled_with_its_detached_child(site, tab):
    run_id = fan(site, ("sleeper", ""), ("sleeper", ""), mode="detach", collect=False)
    first, second = f"{run_id}.1", f"{run_id}.2"
    tab.goto(f"{site.url}/#/runs/{first}")
    shows(tab, first, "running")
    button(tab, "Pause").click()
    shows(tab, first, "paused")
    button(tab, "Resume").click()
    shows(tab, first, "running")
    button(tab, "Cancel").click()
    button(tab, "Keep it").click()
    button(tab, "Cancel").click()
    shows(tab, first, "running")
    button(tab, "Cancel the run").click()
    shows(tab, first, "cancelled")
    expect(part(tab, "Output")).to_contain_text("so far")

    shows(tab, second, "running")
    row(tab, run_id).click()
    button(tab, "Cancel").click()
    expect(tab.get_by_label("Detached runs too")).to_be_checked()
    button(tab, "Cancel the run").click()
    shows(tab, second, "cancelled")
    shows(tab, run_id, "completed")


def test_a_held_fan_out_shows_its_estimate_and_starts_when_approved(site, model, tab):
    model.script = cast(wary=in_turn(spawn("a", "b", "c"), "Done."))
    run_id = start(site, "wary", "go")
    tab.goto(f"{site.url}/#/runs/{run_id}")
    expect(part(tab, "Held fan-out")).to_contain_text(re.compile(r"3 children · .*\$"))
    shows(tab, f"{run_id}.3", "queued")
    button(part(tab, "Held fan-out"), "Approve").click()
    shows(tab, f"{run_id}.3", "completed")
    shows(tab, run_id, "completed")
    expect(part(tab, "Held fan-out")).to_have_count(0)


def test_what_agents_write_stays_text(site, model, tab):
    model.script = cast(lead=in_turn(call("poll_agents", note=MARKUP), MARKUP))
    run_id = start(site, "lead", MARKUP, labels={"note": MARKUP})
    tab.goto(f"{site.url}/#/runs/{run_id}")
    for name in ("Prompt", "Output", "About"):
        expect(part(tab, name)).to_contain_text(MARKUP)
    expect(part(tab, "Tool calls")).to_contain_text("<i>text</i>")
    expect(listed(tab, "Events").last).to_contain_text(MARKUP)
    assert tab.locator("main img, main i").count() == 0
    part(tab, "About").get_by_role("link").click()
    expect(listed(tab, "Runs")).to_have_text([re.compile(re.escape(MARKUP))])
    assert tab.locator("main img, main i").count() == 0


def test_a_schedule_shows_its_slots_and_leads_to_their_runs(site, tab):
    tab.goto(f"{site.url}/#/schedules")
    expect(tab.get_by_text("No schedules yet")).to_be_visible()
    with grpc.insecure_channel(site.address) as channel:
        schedules = ScheduleServiceStub(channel)
        annual = {"name": "annual", "cron": "@yearly", "spec": {"agent": "external"}}
        schedules.CreateSchedule(CreateScheduleRequest(schedule=annual))
        for _ in range(2):
            schedules.TriggerSchedule(TriggerScheduleRequest(name="annual"))
    expect(listed(tab, "Schedules")).to_contain_text(["activeannual@yearlyexternal"])
    expect(part(tab, "Slots").locator(".status")).to_have_text(["skipped", "running"])
    tab.get_by_role("link", name="Open run").click()
    expect(part(tab, "About")).to_contain_text("Scheduleannual")


def test_the_keyboard_leads_from_the_list_through_a_tree_and_its_events(site, tab):
    run_id = start(site, "nest", "2", labels={"case": "keys"})
    total, press = len(history(site, run_id)), tab.keyboard.press
    tab.goto(f"{site.url}/#/runs?label=case%3Dkeys")
    expect(listed(tab, "Runs")).to_have_count(1)
    press("/")
    tab.keyboard.type("2\n")
    expect(tab).to_have_url(re.compile("q=2"))
    expect(listed(tab, "Runs")).to_have_count(1)
    press("j")
    press("Enter")
    shows(tab, run_id, "completed")
    press("j")
    expect(tab).to_have_url(f"{site.url}/#/runs/{run_id}.1")
    press("ArrowLeft")
    expect(tab.get_by_role("treeitem")).to_have_count(2)
    press("ArrowRight")
    expect(tab.get_by_role("treeitem")).to_have_count(3)
    press("[")
    expect(tab).to_have_url(f"{site.url}/#/runs/{run_id}.1?at={total - 1}")
    press("l")
    expect(tab.get_by_text(f"Event {total} of {total}")).to_be_visible()
    press("?")
    expect(tab.get_by_role("dialog")).to_contain_text("Next and previous row")
    press("Escape")
    expect(tab.get_by_role("dialog")).to_have_count(0)
    press("s")
    expect(tab).to_have_title("Schedules · Runtree")


def test_the_theme_follows_the_system_until_it_is_chosen_and_a_phone_needs_no_side_scrolling(site, tab):
    light, dark = "rgb(245, 246, 248)", "rgb(15, 18, 22)"
    run_id = start(site, "echo", "long" * 100)
    tab.set_viewport_size({"width": 360, "height": 700})
    tab.goto(f"{site.url}/#/runs/{run_id}")
    expect(tab.locator("body")).to_have_css("background-color", light)
    tab.emulate_media(color_scheme="dark")
    expect(tab.locator("body")).to_have_css("background-color", dark)
    button(tab, "Light or dark").click()
    tab.reload()
    shows(tab, run_id, "completed")
    expect(tab.locator("body")).to_have_css("background-color", light)
    assert fits(tab)
    tab.get_by_role("link", name="Runs").click()
    expect(listed(tab, "Runs").first.get_by_text(re.compile(r"^\d+ ms$"))).to_be_in_viewport(ratio=1)
    assert fits(tab)


def test_a_link_to_nothing_says_so(site, window, tab):
    window.failed_loads += ["404"]
    tab.goto(f"{site.url}/#/runs/nothing")
    expect(tab.get_by_role("alert")).to_contain_text("RUN_NOT_FOUND")
    tab.goto(f"{site.url}/#/runs/{start(site, 'echo')}.7")
    expect(tab.get_by_text("No such run")).to_be_visible()


def test_a_tree_of_1000_runs_draws_only_what_is_in_view(site, tab):
    run_id = fan(site, *[("echo", f"part {n}") for n in range(1, 1000)], at_once=32, labels={"case": "big"})
    tab.goto(f"{site.url}/#/runs/{run_id}")
    total = len(history(site, run_id))
    expect(tab.get_by_text(f"Event {total:,} of {total:,}")).to_be_visible()
    expect(tab.get_by_text("1,000 completed")).to_be_visible()
    tab.get_by_role("tree").press("End")
    expect(row(tab, f"{run_id}.999")).to_be_in_viewport()
    expect(part(tab, "Answer")).to_contain_text("part 999")
    tab.get_by_role("slider").fill(str(total // 2))
    shows(tab, f"{run_id}.999", "queued")
    assert tab.locator("*").count() < 1000

    tab.goto(f"{site.url}/#/runs?label=case%3Dbig&children=1")
    expect(tab.get_by_text("The newest 100 of 1,000 runs")).to_be_visible()
    button(tab, "Load more").click()
    expect(tab.get_by_text("The newest 200 of 1,000 runs")).to_be_visible()
    assert listed(tab, "Runs").count() < 50
