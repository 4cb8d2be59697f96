"""The dashboard's inbox, forms and chat, in Chromium."""

import re

from playwright.sync_api import expect

from tests.support.browser import button, enter, field, fits, listed, part, result, rpc, shows, start
from tests.support.models import call, cast, in_turn, last_result
from tests.support.site import fan

pytest_plugins = ["tests.support.browser", "tests.support.site"]

MARKUP = '<img src="x" onerror="document.title = 1">'


def cards(tab):
    return tab.locator("[data-question]")


def test_a_tool_call_is_edited_and_approved_on_a_phone(site, model, window, tab):
    window.failed_loads += ["400"]
    model.script = cast(desk=in_turn(call("refund", order=MARKUP, amount=500), last_result))
    tab.set_viewport_size({"width": 360, "height": 700})
    tab.goto(f"{site.url}/#/inbox")
    expect(tab.get_by_text("No open questions")).to_be_visible()
    run_id = start(site, "relay", "relay desk help")
    card = part(tab, "Tool approval")
    expect(card.get_by_role("link")).to_have_text("relay › relay › desk")
    expect(tab.get_by_role("link", name="Inbox")).to_have_text("Inbox1")
    expect(field(card, "order")).to_have_value(MARKUP)
    assert fits(tab) and not tab.locator("main img").count()

    field(card, "amount").fill("1,5")
    button(card, "Approve with edits").click()
    expect(card.get_by_role("alert")).to_contain_text("amount must be a number")
    field(card, "amount").fill("50")
    button(card, "Edit as JSON").click()
    field(card, "Arguments").fill('{"order": "A-1", "amount": "lots"}')
    button(card, "Approve with edits").click()
    expect(card.get_by_role("alert")).to_contain_text(re.compile("Could not approve: amount: "))
    expect(field(card, "Arguments")).to_have_value(re.compile("lots"))
    button(card, "Discard the JSON, and use the form").click()
    button(card, "Approve with edits").click()
    assert result(site, run_id)["finalText"].endswith(f"refunded 50 on {MARKUP}")
    expect(tab.get_by_role("link", name="Inbox")).to_have_text("Inbox")


def test_a_refusal_carries_its_comment_and_the_runs_page_has_the_question(site, model, tab):
    model.script = cast(desk=in_turn(call("refund", order="A-1", amount=5), last_result))
    run_id = start(site, "relay", "desk help")
    tab.goto(f"{site.url}/#/runs/{run_id}.1")
    button(tab, "Edit as JSON").click()
    expect(field(tab, "Arguments")).to_have_value(re.compile("A-1"))
    expect(button(tab, "Approve with edits")).to_have_count(0)
    field(tab, "Comment").fill("not ours")
    button(part(tab, "Tool approval"), "Refuse").click()
    expect(part(tab, "Answered questions")).to_contain_text("refused by default: not ours")
    assert "not ours" in result(site, run_id)["finalText"]
    expect(cards(tab)).to_have_count(0)


def test_a_double_click_approves_one_fan_out_and_pauses_once(site, tab):
    run_id = start(site, "twice")
    tab.goto(f"{site.url}/#/runs/{run_id}")
    expect(button(tab, "Resume")).to_be_disabled()
    button(tab, "Approve").dblclick(delay=100)
    shows(tab, f"{run_id}.4", "queued")
    button(tab, "Refuse").click()
    shows(tab, f"{run_id}.4", "cancelled")

    tab.goto(f"{site.url}/#/runs/{(run_id := start(site, 'external'))}")
    button(tab, "Pause").dblclick(delay=100)
    button(tab, "Resume").click()
    shows(tab, run_id, "running")
    expect(listed(tab, "Events").locator("b")).to_have_text(["spawned", "started", "paused", "resumed"])


def test_a_resume_that_was_overtaken_approves_no_fan_out(site, window, tab):
    window.failed_loads += ["400"]
    tab.goto(f"{site.url}/#/runs/{(run_id := start(site, 'twice', 'later'))}")
    button(tab, "Pause").click()

    def overtake(route):
        rpc(site, "ResumeRun", runId=run_id)
        rpc(site, "SendMessage", runId=run_id)
        expect(cards(tab)).to_have_count(1)
        route.continue_()

    tab.route("**/ResumeRun", overtake)
    button(tab, "Resume").click()
    expect(tab.get_by_role("alert")).to_contain_text("holds a batch")
    shows(tab, f"{run_id}.1", "queued")
    rpc(site, "CancelRun", runId=run_id)


def test_each_held_fan_out_names_its_run_and_says_when_it_is_moot(site, tab):
    run_id = fan(site, ("twice", ""), ("twice", ""))
    tab.goto(f"{site.url}/#/runs/{run_id}")
    expect(cards(tab)).to_have_count(2)
    rpc(site, "CancelRun", runId=f"{run_id}.1")
    expect(cards(tab).filter(has=button(tab, "Approve")).locator("header b")).to_have_text(
        ["twice.2 waits for approval to fan out"]
    )
    rpc(site, "CancelRun", runId=run_id)
    expect(cards(tab).get_by_role("status")).to_have_text(["Its run no longer waits for this"] * 2)
    button(tab, "Dismiss all that are closed").click()
    expect(cards(tab)).to_have_count(0)


def test_a_budget_is_raised_from_its_question(site, model, tab):
    model.script = cast()
    run_id = start(site, "helper", "go", budget={"maxTokens": 1, "ask": True})
    tab.goto(f"{site.url}/#/runs/{run_id}")
    field(part(tab, "Budget"), "Token budget").fill("90000")
    button(tab, "Approve with edits").click()
    expect(part(tab, "Usage")).to_contain_text("of 90,000")
    shows(tab, run_id, "completed")


def test_a_run_starts_from_its_schemas_form_once_though_the_answer_is_lost(site, window, tab):
    window.failed_loads += ["400", "net::ERR_"]
    tab.goto(site.url)
    tab.get_by_role("link", name="New run").click()
    field(tab, "Agent").select_option("order")
    button(tab, "Start").click()
    expect(tab.get_by_role("alert")).to_have_text("item is required.")
    for label, text in {"item": "tea\n& cake", "count": "0", "to › city": "Oslo", "notes": '["a"]'}.items():
        field(tab, label).fill(text)
    field(tab, "speed").select_option(label="fast")
    tab.get_by_text("More options").click()
    field(tab, "Labels").fill("case=form")
    button(tab, "Start").click()
    expect(tab.get_by_role("alert")).to_have_text("count must be more than 0.")

    field(tab, "count").fill(" 2 ")
    expect(tab.get_by_role("alert")).to_have_count(0)
    field(tab, "notes").fill("[1]")
    button(tab, "Start").click()
    expect(tab.get_by_role("alert")).to_contain_text("Could not start order: notes › item 1: ")

    field(tab, "notes").fill('["a"]')
    tab.route("**/CreateRun", lambda route: (route.fetch(), route.abort()), times=1)
    button(tab, "Start").click()
    expect(tab.get_by_role("alert")).to_contain_text("safe to repeat")
    tab.reload()
    button(tab, "Start").click()
    expect(part(tab, "Result")).to_be_visible()
    [run] = rpc(site, "ListRuns", filter={"labels": {"case": "form"}})["runs"]
    params = {"item": "tea\n& cake", "count": 2, "speed": "fast", "to": {"city": "Oslo"}, "notes": ["a"]}
    assert rpc(site, "GetRun", runId=run["runId"])["spec"]["params"] == params


def test_a_message_reaches_a_live_run_and_one_that_comes_too_late_is_kept(site, window, tab):
    window.failed_loads += ["400"]
    tab.goto(f"{site.url}/#/runs/{(run_id := start(site, 'listener', 'payment'))}")
    expect(part(tab, "Messages")).to_contain_text("the topic “payment”")
    enter(tab, "Message", "astray")
    expect(part(tab, "Messages")).to_contain_text("unreadastray")
    field(tab, "Topic").fill("payment")
    field(tab, "Data, as JSON").fill('{"paid": true}')
    enter(tab, "Message", "here")
    assert result(site, run_id)["structured"] == {"text": "here", "data": {"paid": True}}

    tab.goto(f"{site.url}/#/runs/{(run_id := start(site, 'listener'))}")
    expect(tab.get_by_text("needs input")).to_be_visible()
    field(tab, "Message").fill("a long thought")
    rpc(site, "CancelRun", runId=run_id)
    shows(tab, run_id, "cancelled")
    button(tab, "Send").click()
    expect(part(tab, "Messages").get_by_role("alert")).to_contain_text("Could not send")
    expect(field(tab, "Message")).to_have_value("a long thought")


def test_a_conversation_is_read_and_continued_as_a_chat(site, model, tab):
    def recall(request):
        return " + ".join(request.said("user"))

    model.script = cast(desk=in_turn("Hello.", call("refund", order="A-1", amount=5), "Refunded.", recall))
    result(site, start(site, "desk", "hi", conversation="a/b ü?"))
    tab.goto(f"{site.url}/#/chats")
    tab.get_by_role("link", name="a/b ü?").click()
    said = tab.get_by_role("log").locator(".said, .answer")
    expect(said).to_have_text(["hi", "Hello."])
    enter(tab, "Message", "refund me")
    expect(field(tab, "Message")).to_have_value("")
    enter(tab, "Message", MARKUP)
    expect(tab.get_by_role("log")).to_contain_text("queued")
    tab.reload()
    button(part(tab, "Tool approval"), "Approve").click()
    expect(said).to_have_text(
        ["hi", "Hello.", "refund me", "Refunded.", MARKUP, f"hi + refund me + {MARKUP}"]
    )
