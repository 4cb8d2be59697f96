"""Debugging, retrying and forking in the dashboard, in Chromium."""

import re
import threading

from playwright.sync_api import expect

from runtree import SyncClient
from tests.support.browser import button, field, history, listed, part, result, row, rpc, shows, start
from tests.support.hosts import Worker
from tests.support.models import call, cast, in_turn
from tests.support.provider import Reply
from tests.support.site import fan

pytest_plugins = ["tests.support.browser", "tests.support.site"]


def test_one_click_leads_to_the_cause_and_a_retry_says_what_it_saved(site, window, tab, tmp_path):
    window.failed_loads += ["400"]
    run_id = start(site, "importer", "good bad", params={"fixed": str(tmp_path / "fixed")})
    tab.goto(f"{site.url}/#/runs/{run_id}?status=completed")
    button(tab, "Show the cause").click()
    expect(row(tab, f"{run_id}.3")).to_have_attribute("aria-selected", "true")
    failed = part(tab, "Failed call")
    expect(failed).to_contain_text(re.compile("parse2 attempts.*Attempt 1 failed"))
    expect(failed.locator("pre.error").last).to_contain_text("x the end")
    expect(tab.get_by_role("complementary")).to_contain_text(re.compile(r'shop\.py", line \d+, in parse'))

    (tmp_path / "fixed").touch()
    button(tab, "Retry").click()
    field(tab, "Model").fill("unheard-of")
    button(tab, "Start the retry").click()
    expect(tab.get_by_role("dialog").get_by_role("alert")).to_contain_text("unheard-of")
    field(tab, "Model").fill("")
    button(tab, "Start the retry").dblclick()
    expect(part(tab, "Result")).to_contain_text("6")
    [fork] = rpc(site, "ListRuns", filter={"forkedFrom": run_id})["runs"]
    expect(part(tab, "Original")).to_contain_text(re.compile(r"reused 1 run and 3 calls, .* \$0\.\d+"))
    expect(row(tab, f"{fork['runId']}.2")).to_contain_text("reused")
    row(tab, f"{fork['runId']}.3").click()
    expect(part(tab, "Steps").locator("summary")).to_contain_text(["openreused", "parse"])
    part(tab, "Steps").get_by_text("parse").click()
    expect(part(tab, "Steps").locator("pre")).to_have_text('{ "rows": 3 }')

    tab.get_by_role("link", name="Compare").click()
    expect(tab.get_by_role("row", name="Status").locator("td")).to_have_text(["failed", "completed"])
    expect(tab.get_by_role("row", name="Cost").locator("td").first).to_have_text("$0.5000")
    tab.get_by_role("link", name=run_id).click()
    part(tab, "Forks").get_by_role("link").click()
    shows(tab, fork["runId"], "completed")


def test_a_fork_begins_at_the_sliders_event(site, tab):
    run_id = start(site, "stepper", "3", params={"bytes": 2})
    second = [event for event in history(site, run_id) if "stepFinished" in event][1]["sequence"]
    tab.goto(f"{site.url}/#/runs/{run_id}?at={second}")
    expect(part(tab, f"Event {second}")).to_contain_text('"value": "xx"')
    button(tab, "Fork here").click()
    button(tab, "Start the fork").click()
    expect(part(tab, "Original")).to_contain_text(
        f"from event {second} of {run_id}. It reused 0 runs and 2 calls"
    )


def test_each_attempt_at_a_model_call_has_its_transcript(site, model, tab):
    busy = Reply("busy", status=429, headers={"Retry-After": "0"})
    model.script = cast(desk=in_turn(call("read", page=7), busy, "Read it."))
    run_id = start(site, "desk", "read <b>this</b>")
    tab.goto(f"{site.url}/#/runs/{run_id}")
    part(tab, "Model calls").get_by_text("2 attempts").click()
    expect(part(tab, "Model calls").locator("pre.error")).to_contain_text("429")
    button(tab, "Transcript").last.click()
    sent = model.requests[-1]
    said = [
        *sent.said("system"),
        "read <b>this</b>",
        re.compile('"page": ?7'),
        *sent.said("tool"),
        "Read it.",
    ]
    expect(tab.get_by_role("dialog").locator("pre")).to_have_text(said)


def test_a_tool_call_that_has_not_started_is_waiting(site, model, tab):
    asked, paused = threading.Event(), threading.Event()
    model.script = cast(
        desk=in_turn(lambda _: (asked.set(), paused.wait(60), call("read", page=1))[2], "Ok.")
    )
    run_id = start(site, "desk", "read")
    assert asked.wait(60)
    rpc(site, "PauseRun", runId=run_id)
    paused.set()
    tab.goto(f"{site.url}/#/runs/{run_id}")
    expect(part(tab, "Tool calls").locator("[data-call]")).to_have_attribute("data-call", "waiting")
    button(tab, "Resume").click()
    expect(part(tab, "Tool calls").locator("[data-call]")).to_have_attribute("data-call", "completed")


def test_an_answer_is_shown_though_the_streamed_text_ends_with_it(site, tab):
    tab.goto(f"{site.url}/#/runs/{start(site, 'hedger')}")
    expect(part(tab, "Output").locator("pre")).to_have_text("unsafe")
    expect(part(tab, "Answer").locator("pre")).to_have_text("safe")


def test_refused_children_are_in_the_tree_with_their_reasons(site, tab):
    some, whole = fan(site, ("echo", "a"), ("nobody", "b")), fan(site, *[("echo", "")] * 40, at_once=40)
    for run_id, why in ((some, "nobodybrefused, UNKNOWN_AGENT"), (whole, "refused, CHILD_LIMIT")):
        result(site, run_id)
        tab.goto(f"{site.url}/#/runs/{run_id}")
        expect(tab.get_by_role("treeitem").last).to_contain_text(why)
        tab.get_by_role("treeitem").last.click()
        expect(part(tab, "Refused children")).to_contain_text(why.split()[-1])


WANDERING = """
import uuid
from runtree import agent

@agent
async def wandering(ctx, prompt):
    await ctx.step("mail", str, uuid.uuid4())
    await ctx.receive()
    return "went on"
"""


def test_a_parked_run_is_approved_in_the_inbox_or_refused_on_its_page(site, tab, tmp_path):
    (tmp_path / "wandering.py").write_text(WANDERING)
    with Worker(tmp_path, site) as worker, SyncClient(site.address) as client:
        approved, refused, cancelled = runs = [client.start("wandering") for _ in range(3)]
        for run in runs:
            next(event for event in run.events() if event.HasField("receiving"))
        tab.goto(f"{site.url}/#/inbox")
        worker.restart()
        expect(part(tab, "Parked run")).to_have_count(3)
        tab.goto(f"{site.url}/#/runs?status=parked")
        expect(listed(tab, "Runs")).to_have_text([re.compile("wanderingparked")] * 3)
        tab.go_back()
        button(part(tab, "Parked run").filter(has_text=approved.run_id), "Keep the outcome").click()
        approved.send("go")
        assert approved.result().final_text == "went on"

        tab.goto(f"{site.url}/#/runs/{refused.run_id}")
        expect(part(tab, "Parked run")).to_contain_text(
            re.compile("Call 1 was the step 'mail', and .* changed")
        )
        expect(row(tab, refused.run_id)).to_contain_text("parked")
        expect(part(tab, "Parked")).to_contain_text("Changed")
        expect(part(tab, "Parked run")).to_contain_text("The run goes on with what that call gave before")
        button(part(tab, "Parked run"), "Fail the run").click()
        expect(part(tab, "Error")).to_contain_text("REPLAY_MISMATCH")
        expect(part(tab, "Parked run")).to_have_count(0)

        cancelled.cancel()
        tab.goto(f"{site.url}/#/runs/{cancelled.run_id}")
        expect(part(tab, "About")).to_contain_text("Clean-upskipped")


def test_a_chat_shows_a_retry_in_its_turns_place_or_else_links_to_it(site, tab):
    with SyncClient(site.address) as client:
        overtaken, last = [client.run("broken", prompt, conversation="retried") for prompt in "ab"]
        apart, in_place = [client.handle(turn.run_id).fork() for turn in (overtaken, last)]
    tab.goto(f"{site.url}/#/chats/retried")
    links = tab.locator("article .about a")
    expect(links).to_have_text(["broken", "Its retry", "broken"])
    shown = [link.get_attribute("href").rpartition("/")[2] for link in links.all()]
    assert shown == [overtaken.run_id, apart.run_id, in_place.run_id]
