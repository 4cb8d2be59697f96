"""Questions, forms and chats that several people use, in Chromium."""

import re
import threading
from itertools import islice

import pytest
from cryptography.fernet import Fernet
from playwright.sync_api import expect

from runtree import SyncClient
from tests.support.browser import ask, button, download, enter, field, fits, part, result, rpc, sign_in, start
from tests.support.models import call, cast, in_turn, last_result
from tests.support.provider import Reply
from tests.support.server import Server, token_entry
from tests.support.site import HTTP, SITE_AGENTS
from tests.support.talk import SMALL_MODEL

pytest_plugins = ["tests.support.browser", "tests.support.site"]

ANN, BOB, EVE, VIEWER = "rt_ann", "rt_bob", "rt_eve", "rt_viewer"
USERS = {ANN: "read write", BOB: "approve", EVE: "read write", VIEWER: "read"}
PHONE = {"width": 360, "height": 740}


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    db = f"sqlite:///{tmp_path_factory.mktemp('db')}/runtree.db"
    tokens = "".join(token_entry(token, "acme", token[3:], scopes) for token, scopes in USERS.items())
    settings = {"http": HTTP, "lease_seconds": None, "secrets_key": Fernet.generate_key().decode()}
    with Server(db, SITE_AGENTS, config=model.config + SMALL_MODEL + tokens, **settings) as running:
        yield running


@pytest.fixture
def visit(server, window):
    """Opens a page in a tab of its own. Afterwards, the inbox is empty again."""
    window.failed_loads += ["401"]

    def open_as(token, page):
        tab = window.new_page()
        tab.goto(f"{server.url}/#/{page}")
        sign_in(tab, token)
        return tab

    yield open_as
    for question in rpc(server, "ListQuestions", BOB).get("questions", []):
        rpc(server, "CancelRun", ANN, runId=question["runId"])


def cards(tab):
    return tab.locator("[data-question]")


def outcome(card):
    return card.get_by_role("status")


def stored(tab):
    return tab.evaluate("JSON.stringify([sessionStorage, localStorage])")


def text_file(name, text):
    return {"name": name, "mimeType": "text/plain", "buffer": text.encode()}


@pytest.mark.parametrize("page", ["inbox", "runs/{}"])
def test_a_card_that_another_answers_keeps_its_place_and_says_who(server, model, visit, page):
    refunds = [("refund", {"order": order, "amount": 5}) for order in "AB"]
    model.script = cast(desk=in_turn(Reply(calls=refunds), last_result))
    run_id = start(server, "desk", "help", ANN)
    ann, bob = visit(ANN, page.format(run_id)), visit(BOB, "inbox")
    expect(cards(ann)).to_have_count(2)
    first, second = cards(ann).all()
    field(first, "Comment").press_sequentially("fine")
    button(first, "Approve").hover()
    places = [card.bounding_box() for card in (first, second)]

    button(cards(bob).first, "Refuse").click()
    expect(outcome(first)).to_have_text("Refused by bob")
    assert [card.bounding_box() for card in (first, second)] == places
    ann.keyboard.type(" in our runs")
    expect(field(first, "Comment")).to_have_value("fine in our runs")
    ann.mouse.down()
    ann.mouse.up()
    ann.keyboard.press("Enter")
    expect(button(second, "Approve")).to_be_enabled()
    assert len(rpc(server, "ListQuestions", BOB)["questions"]) == 1

    # Even when the reader lets the next card slide up, a click that was not aimed at it does nothing.
    button(first, "Dismiss").press("Enter")
    expect(cards(ann)).to_have_count(1)
    expect(button(ann, "Approve")).to_be_enabled()
    ann.keyboard.type("run")
    ann.mouse.down()
    ann.mouse.up()
    expect(ann.get_by_role("alert")).to_contain_text("moved under the pointer")
    assert ann.url.endswith(page.format(run_id))
    button(ann, "Approve").press("Enter")
    expect(cards(ann)).to_have_count(0)
    expect(outcome(cards(bob))).to_have_text(["Refused by bob", "Approved by ann"])


def test_an_answer_that_is_lost_or_late_gives_way_to_who_answered(server, window, visit):
    window.failed_loads += ["409", "net::ERR_"]
    run_id = start(server, "asker", "one two", ANN)
    tab = visit(ANN, "inbox")
    expect(cards(tab)).to_have_count(2)
    one, two = cards(tab).all()
    place = two.bounding_box()
    tab.route("**/runtree.v1.*/*", lambda route: route.abort())
    expect(tab.get_by_text("No connection to the server")).to_be_visible()
    assert two.bounding_box() == place
    button(one, "Refuse").click()
    expect(one.get_by_role("alert")).to_contain_text("may yet take effect")
    tab.unroute("**/runtree.v1.*/*")
    expect(one.get_by_role("alert")).to_have_count(0)

    tab.route("**/AnswerQuestion", lambda route: route.abort(), times=1)
    button(one, "Refuse").click()
    expect(one.get_by_role("alert")).to_contain_text("may yet take effect")
    place = two.bounding_box()
    rpc(server, "AnswerQuestion", BOB, questionId=f"{run_id}-q1", value=1)
    expect(outcome(one)).to_have_text("Answered by bob")
    assert two.bounding_box() == place and not one.get_by_role("alert").count()

    def lose_the_race(route):
        rpc(server, "AnswerQuestion", BOB, questionId=f"{run_id}-q2", value=20)
        route.continue_()

    tab.route("**/AnswerQuestion", lose_the_race)
    enter(two, "Answer", "2")
    expect(outcome(two)).to_have_text("Answered by bob")
    expect(field(two, "Answer")).to_have_value("2")


def test_a_form_sends_what_was_meant_and_outlasts_a_reload_but_not_its_user(server, model, visit):
    asked = call("book", day="2030-01-01", note="by the door", room=None, seats=4)
    model.script = cast(booker=in_turn(asked, last_result))
    run_id = start(server, "booker", "book", ANN)
    tab = visit(ANN, "inbox")
    tab.set_viewport_size(PHONE)
    tab.emulate_media(color_scheme="dark")
    field(tab, "seats").fill("2,100")
    field(tab, "note").fill("")
    enter(tab, "room", "blue")
    button(tab, "Edit as JSON").click()
    expect(tab.get_by_role("alert")).to_contain_text("seats must be a number")
    tab.reload()
    expect(field(tab, "seats")).to_have_value("2,100")
    field(tab, "seats").fill("")
    field(tab, "day").fill("2030-02-30")
    button(tab, "Approve with edits").click()
    expect(tab.get_by_role("alert")).to_contain_text("day must be a date, such as")
    assert fits(tab)
    field(tab, "day").fill("2030-02-03 ")
    button(tab, "Approve with edits").click()
    assert result(server, run_id, ANN)["finalText"].endswith("('2030-02-03', '', 'blue', None)")

    tab.goto(f"{server.url}/#/chats/private")
    field(tab, "Message").fill("for my eyes")
    tab.reload()
    expect(field(tab, "Message")).to_have_value("for my eyes")
    tab.evaluate("sessionStorage['runtree token /'] = 'expired'")
    tab.reload()
    sign_in(tab, EVE)
    expect(field(tab, "Message")).to_have_value("")
    field(tab, "Message").fill("and for my eyes")
    button(tab, "Sign out").click()
    expect(field(tab, "Token")).to_be_visible()
    assert "my eyes" not in stored(tab)


def test_an_edit_changes_no_other_number_and_files_of_a_call_and_a_schedule_download(server, model, visit):
    file = ask(server, "POST", "files?name=scan.txt", ANN, content=b"one").json()["file"]
    scan = {"@file": file["fileId"], "name": "scan.txt", "media_type": file["mediaType"], "size": 3}
    big, more = 2**63 + 1, {"ids": [2**53 + 1], "rate": 1.0}
    asked = call("archive", note="old", scan=scan, account=big, batch=1, more=more)
    model.script = cast(booker=in_turn(asked, last_result))
    run_id = start(server, "booker", "archive", ANN)
    tab = visit(ANN, "inbox")
    assert download(tab, button(tab, "Download scan.txt")) == ("scan.txt", b"one")
    field(tab, "note").fill("new")
    field(tab, "batch").fill(str(big + 2))
    button(tab, "Edit as JSON").click()
    button(tab, "Approve with edits").click()
    assert result(server, run_id, ANN)["finalText"].endswith(repr(("new", big, big + 2, more)))

    schedule = {"name": "leap", "cron": "0 0 29 2 *", "spec": {"agent": "echo", "files": [file]}}
    rpc(server, "CreateSchedule", ANN, schedule=schedule)
    tab.goto(f"{server.url}/#/schedules")
    assert download(tab, button(part(tab, "Files"), "Download scan.txt")) == ("scan.txt", b"one")


def test_chats_keep_their_order_under_the_pointer_and_a_reader_gets_no_box(server, visit):
    def say(name, text):
        result(server, start(server, "echo", text, EVE, conversation=name), EVE)

    say("older", "one")
    say("newer", "two")
    tab = visit(EVE, "chats")
    names = tab.locator(".chat-row > b:first-child")
    names.get_by_text("newer").hover()
    say("older", "three")
    expect(tab.get_by_text("echo: three")).to_be_visible()
    assert names.all_text_contents()[:2] == ["newer", "older"]
    tab.mouse.move(0, 0)
    expect(names.first).to_have_text("older")

    tab = visit(VIEWER, "chats/mine")
    expect(tab.get_by_text("needs the scope write")).to_be_visible()
    expect(field(tab, "Message")).to_have_count(0)


def test_a_large_answer_is_shown_once_unless_it_differs_from_what_was_streamed(server, visit):
    budget = {"maxCostMicros": 4_000_000}
    same, other = (
        start(server, "orator", end, ANN, conversation=end, budget=budget) for end in ("same", "else")
    )
    tab = visit(ANN, f"runs/{other}")
    expect(part(tab, "Answer")).to_contain_text("Show all")
    expect(tab.locator("[data-kind=keptBack]")).to_contain_text("$1.00 of its budget")
    result(server, same, ANN)
    for page in (f"runs/{same}", "chats/same"):
        with tab.expect_response("**/ReadFile"):
            tab.goto(f"{server.url}/#/{page}")
        expect(tab.get_by_role("main")).to_contain_text("word same")
        expect(tab.get_by_text("Show all")).to_have_count(0)


def test_each_held_batch_shows_its_prompts_and_a_budget_is_in_dollars(server, model, visit):
    model.script = cast()
    start(server, "splitter", "north south", ANN)
    run_id = start(server, "helper", "go", ANN, budget={"maxCostMicros": 1, "ask": True})
    tab = visit(BOB, "inbox")
    prompts = [f"echo: {word} {n}" for word in ("north", "south") for n in (1, 2)]
    expect(part(tab, "Held fan-out").get_by_role("listitem")).to_have_text(prompts)
    budget = part(tab, "Budget")
    expect(budget).to_contain_text(re.compile(r"from \$0\.000001 to \$0\.\d+\?"))
    field(budget, "Cost budget in dollars").fill("0")
    button(budget, "Approve with edits").click()
    expect(budget.get_by_role("alert")).to_contain_text("must be at least $0.000002")
    field(budget, "Cost budget in dollars").fill("$1.50")
    button(budget, "Approve with edits").click()
    result(server, run_id, ANN)
    assert rpc(server, "GetRun", ANN, runId=run_id)["run"]["budget"]["maxCostMicros"] == "1500000"


def test_a_secret_is_stored_by_its_own_user_and_is_in_no_draft(server, window, visit):
    window.failed_loads += ["400"]
    run_id, secret = start(server, "keyholder", "github", ANN), "ghp-0123456789"
    ann, bob = visit(ANN, "inbox"), visit(BOB, "inbox")
    expect(part(bob, "Secret")).to_contain_text("when ann stores the secret github")
    assert not bob.locator("[type=password]").count()
    enter(ann, "github", "short")
    expect(ann.get_by_role("alert")).to_contain_text("Could not store the secret: needs 8 characters")
    expect(field(ann, "github")).to_have_attribute("type", "password")
    field(ann, "Comment").fill(secret)
    field(ann, "github").fill(secret)
    assert secret not in stored(ann)
    ann.keyboard.press("Enter")
    assert result(server, run_id, ANN)["structured"] == len(secret)
    expect(outcome(cards(bob))).to_have_text("The secret was stored")


def test_files_are_uploaded_for_a_run_an_answer_and_a_turn(server, visit):
    tab, held = visit(ANN, "start/claim"), []
    field(tab, "at").fill("2030-01-02T03:04+05:00")
    tab.route("**/v1/files?*", lambda route: held.append(route), times=1)
    with tab.expect_request("**/v1/files?*"):
        field(tab, "receipt").set_input_files(text_file("a&b <i>.txt", "one"))
    button(tab, "Start").click()
    expect(tab.get_by_role("alert")).to_have_text("A file is still being uploaded.")
    held[0].continue_()
    field(tab, "others").set_input_files([text_file("x.txt", "two"), text_file("y.txt", "")])
    button(tab, "Remove x.txt").click()
    expect(button(tab, "Remove a&b <i>.txt")).to_be_enabled()
    tab.reload()
    button(tab, "Start").click()
    field(tab, "scan").set_input_files(text_file("scan.txt", "three"))
    field(tab, "pin").fill("open sesame")
    expect(button(tab, "Remove scan.txt")).to_be_enabled()
    assert "sesame" not in stored(tab)
    button(tab, "Answer").click()
    got = result(server, tab.url.rpartition("/")[2], ANN)["structured"]
    assert got == ["2030-01-02T03:04:00+05:00", "a&b <i>.txt one", "y.txt ", "scan.txt three"]

    tab.goto(f"{server.url}/#/chats/claims")
    field(tab, "Agent").select_option("claim")
    field(tab, "at").fill("2030-01-02 03:04")
    field(tab, "receipt").set_input_files(text_file("taxi.txt", "four"))
    expect(button(tab, "Remove taxi.txt")).to_be_enabled()
    button(tab, "Send").click()
    expect(tab.get_by_role("log")).to_contain_text(re.compile("taxi.txt.*Send the proof", re.S))


def test_a_chat_keeps_its_terms_and_all_that_it_has_shown(server, model, visit):
    answering, told = threading.Event(), threading.Event()

    def once_told(request):
        answering.set()
        assert told.wait(60)
        return "Refunded."

    looking = Reply("Let me look.", calls=[("refund", {"order": "A", "amount": 5})])
    model.script = cast(desk=in_turn(looking, once_told, "Noted.", "Bye."))
    tab = visit(ANN, "start/desk")
    tab.get_by_text("More options").click()
    typed = {
        "Prompt": "hi",
        "Conversation": "terms",
        "Labels": "a=b",
        "Model": "small",
        "Token budget": "9000",
    }
    for label, text in typed.items():
        field(tab, label).fill(text)
    button(tab, "Start").click()
    expect(tab.get_by_text("Each turn has a budget of 9,000 tokens")).to_be_visible()
    tab.go_back()
    for label, text in typed.items():
        expect(field(tab, label)).to_have_value(text)
    tab.go_forward()

    button(tab, "Approve").click()
    expect(tab.locator(".exchange")).to_contain_text("Approved by ann")
    assert answering.wait(60)
    field(tab, "Message").fill("hurry")
    button(tab, "Tell this turn").click()
    said = tab.get_by_role("log").locator(".said, .answer")
    expect(said).to_have_text(["hi", "Let me look.", "hurry"])
    told.set()
    expect(button(tab, "Stop")).to_have_count(0)
    tab.keyboard.type("run it")
    button(tab, "Send").click()
    expect(said).to_have_text(["hi", "Let me look.", "hurry", "Refunded.", "Noted.", "run it", "Bye."])
    turns = rpc(server, "ListRuns", ANN, filter={"conversation": "terms"})["runs"]
    second, first = (rpc(server, "GetRun", ANN, runId=turn["runId"])["spec"] for turn in turns)
    assert second == first | {"prompt": "run it"}


def test_a_chat_whose_agent_waits_says_so_takes_the_message_and_can_be_stopped(server, visit):
    run_id = start(server, "parrot", "hello", ANN, conversation="waits")
    tab = visit(ANN, "chats/waits")
    tab.set_viewport_size(PHONE)
    enter(tab, "Answer", "yes")
    expect(tab.get_by_role("log")).to_contain_text("Waits for your message")
    expect(tab.locator(".exchange p")).to_have_text(["Ready?", "yes", "Answered by ann"])
    enter(tab, "Message", "this")
    said = tab.get_by_role("log").locator(".said, .answer")
    expect(said).to_have_text(["hello", "You said 'yes'.", "this", "Heard this."])
    assert fits(tab)
    button(tab, "Stop").click()
    assert result(server, run_id, ANN)["status"] == "RUN_STATUS_CANCELLED"
    expect(button(tab, "Send")).to_be_visible()
    expect(said).to_have_count(4)


def test_a_verdict_is_told_only_to_those_who_may_see_the_question(server):
    run_id = start(server, "asker", "one two", ANN)
    ids = [f"{run_id}-q1", f"{run_id}-q2", f"{run_id}-q3", "nonsense", ""]
    with SyncClient(server.address, token=ANN) as client:
        asked = (event for event in client.handle(run_id).events() if event.HasField("question_asked"))
        assert len(list(islice(asked, 2))) == 2
    rpc(server, "AnswerQuestion", ANN, questionId=ids[0], value=7, comment="private")
    answers = [{"questionId": ids[0], "verdict": "VERDICT_APPROVED", "user": "ann"}, {"questionId": ids[1]}]
    told = [rpc(server, "ListQuestions", token, questionIds=ids).get("answers") for token in (ANN, BOB, EVE)]
    assert told == [answers, answers, None]
    rpc(server, "CancelRun", ANN, runId=run_id)
