"""A tree's page: why runs ended, what they wait for, rehearsing, deleting and jobs, in Chromium."""

import re

from playwright.sync_api import expect

from tests.support.batch_provider import BatchProvider
from tests.support.browser import button, field, fits, history, part, result, row, rpc, shows, sign_in, start
from tests.support.hosts import Worker
from tests.support.models import call, cast, in_turn, spawn
from tests.support.provider import Reply
from tests.support.server import RUNTREE, Process, runtree
from tests.support.site import HTTP, SITE_AGENTS, fan

pytest_plugins = ["tests.support.browser", "tests.support.site"]

CHANGED = """
from runtree import agent

@agent
async def echo(ctx, prompt):
    return "new"

@agent
async def size(ctx, prompt):
    return len(ctx.params["answer"])
"""
SOLOIST = """
from runtree import agent

@agent(limit="remote")
async def soloist(ctx, prompt):
    await ctx.receive()
"""


def visit(tab, site, run_id):
    tab.goto(f"{site.url}/#/runs/{run_id}")
    expect(row(tab, run_id)).to_be_visible()
    return run_id


def test_the_cause_is_what_the_code_raised_and_never_what_it_handled(site, tab):
    visit(tab, site, start(site, "forgiving"))
    expect(part(tab, "Cause")).to_contain_text("forgiving: AGENT_ERROR: ValueError: jammed for a reason of")
    expect(part(tab, "Failed call")).to_have_count(0)

    run_id = visit(tab, site, start(site, "forgiving", "second"))
    expect(part(tab, "Cause")).to_contain_text("broken.2: ")
    button(part(tab, "Why it ended"), "broken.2").press("Enter")
    expect(row(tab, f"{run_id}.2")).to_have_attribute("aria-selected", "true")

    visit(tab, site, start(site, "stingy"))
    expect(part(tab, "Cause")).to_contain_text("spender.1.1: The cost budget of relay.1 ran out.")


def test_a_wall_limit_is_its_owners_and_a_retry_can_raise_it(site, tab):
    for limit in (1, 3, 9, 27):  # Until the child has come to its slow step in time.
        run_id = start(site, "relay", "plodder 3600", maxWallSeconds=limit)
        if re.search("stepsRequested.*slow.*stopping", str(history(site, run_id))):
            break
    visit(tab, site, run_id)
    expect(part(tab, "Cause")).to_contain_text(f"relay: It reached its wall limit of {limit:.1f} s.")
    button(part(tab, "Cut short"), "plodder.1").click()
    expect(part(tab, "Why it ended")).to_contain_text("because relay reached its wall limit")
    expect(part(tab, "Cut short").locator("summary")).to_have_text([re.compile(r"slow[\d.]+ m?s")])

    button(tab, "Retry").click()
    field(tab, "Wall limit, in seconds").fill("600")
    tab.keyboard.press("Escape")
    button(tab, "Retry").click()
    button(tab, "Start the retry").click()
    expect(part(tab, "Original")).to_contain_text(run_id)
    expect(part(tab, "About")).to_contain_text("Wall limit10 min")


def test_a_step_that_is_awaited_alone_shows_while_it_runs_and_every_step_has_a_time(site, tab):
    visit(tab, site, start(site, "plodder", "3600"))
    steps = [re.compile(rf"{name}[\d.]+ m?s") for name in ("quick", "slow")]
    expect(part(tab, "Steps").locator("summary")).to_have_text(steps)
    expect(part(tab, "Steps").locator("[data-call]").last).to_have_attribute("data-call", "running")


def test_a_fork_with_nothing_left_to_run_says_so_and_a_rehearsal_is_set_beside_its_original(site, model, tab):
    model.script = cast(desk=in_turn(call("read", page=7), "The old answer."))
    run_id = visit(tab, site, start(site, "desk", "What is on page 7?"))
    expect(part(tab, "About")).to_contain_text("Tools calledread")
    shows(tab, run_id, "completed")
    button(tab, "Fork here").click()
    expect(tab.get_by_role("note")).to_contain_text("Nothing is left to run")
    button(tab, "Start the fork").click()
    tab.get_by_role("link", name="Compare").click()
    expect(tab.get_by_role("note")).to_contain_text("Nothing was left to run")
    called = tab.get_by_role("row", name="Models called").locator("td")
    expect(called).to_have_text([re.compile("fake"), "None"])

    model.script = cast(desk=in_turn(call("read", page=7), "The new answer."))
    visit(tab, site, run_id)
    button(tab, "Rehearse").click()
    button(tab, "Start the rehearsal").click()
    expect(tab.locator(".summary .rehearsal")).to_be_visible()
    expect(button(tab, "Retry")).to_have_count(0)
    tab.get_by_role("link", name="Compare").click()
    answers = tab.get_by_role("row", name="Answer").locator("td")
    expect(answers).to_have_text(["The old answer.", "The new answer."])

    model.script = cast(desk=in_turn(call("read", page=8)))
    visit(tab, site, rpc(site, "ForkRun", runId=run_id, rehearsal=True)["runId"])
    expect(part(tab, "Diverged")).to_contain_text("it would have run the tool read")
    expect(part(tab, "Diverged at")).to_contain_text(re.compile('"page": ?8'))
    tab.goto(f"{site.url}/#/compare")
    expect(tab.locator("td")).to_have_text(["completed", "diverged", "completed", "completed"])


def test_a_live_detached_child_is_named_as_why_a_tree_cannot_be_retried(site, tab):
    visit(tab, site, start(site, "deserter"))
    button(part(tab, "Still live"), "sleeper.1").click()
    expect(button(tab, "Retry")).to_be_disabled()
    button(tab, "Cancel").click()
    button(tab, "Cancel the run").click()
    expect(button(tab, "Retry")).to_be_enabled()
    expect(part(tab, "Still live")).to_have_count(0)


def test_a_deletion_says_what_goes_and_another_user_of_the_page_is_told(site, window, tab):
    window.failed_loads += ["404"]
    result(site, run_id := fan(site, ("broken", "a"), ("echo", "b")))
    result(site, retry := rpc(site, "ForkRun", runId=run_id)["runId"])
    other = window.new_page()
    visit(other, site, retry)
    visit(tab, site, run_id)
    button(tab, "Delete").press("Enter")
    dialog = tab.get_by_role("dialog")
    expect(dialog).to_contain_text(re.compile(f"Its 3 runs .*1 other tree goes too.*{retry}"))
    expect(button(dialog, "Delete 2 trees")).to_be_enabled()
    button(dialog, "Delete 2 trees").press("Enter")
    expect(part(tab, "Progress")).to_have_text("Deleted 2 trees.")
    expect(other.get_by_text("This tree is gone")).to_be_visible()


def test_a_bulk_retry_tells_which_trees_it_could_not_take(site, tab):
    result(site, failed := start(site, "broken"))
    live = start(site, "sleeper")
    visit(tab, site, rpc(site, "RetryRuns", runIds=[failed, live])["runId"])
    expect(part(tab, "Progress")).to_contain_text("Retried 1 tree. 1 could not be retried (TREE_LIVE: 1).")
    part(tab, "Progress").locator("summary").click()
    expect(part(tab, "Progress").get_by_role("link")).to_have_text([live])
    visit(tab, site, rpc(site, "CancelRuns", runIds=[live], dryRun=True)["runId"])
    expect(part(tab, "Progress")).to_contain_text("A dry run: it would cancel 1 tree.")


def test_a_steps_model_calls_labels_set_midway_and_a_queue_are_shown(site, model, tab, tmp_path):
    model.script = lambda request: "Sell."
    visit(tab, site, start(site, "consulter", "Buy or sell?", params={"url": model.url}))
    expect(part(tab, "About")).to_contain_text(re.compile(r"Set midwaystage=consulted at event \d+"))
    part(tab, "Steps").get_by_text("1 model call").click()
    button(tab, "Transcript").click()
    expect(tab.get_by_role("dialog").locator("pre")).to_have_text(["Buy or sell?", "Sell."])
    tab.keyboard.press("Escape")

    (tmp_path / "soloist.py").write_text(SOLOIST)
    with Worker(tmp_path, site):
        first = visit(tab, site, start(site, "soloist"))
        shows(tab, first, "running")
        second = visit(tab, site, start(site, "soloist"))
        expect(row(tab, second)).to_contain_text("in a queue")
        expect(part(tab, "Waiting")).to_contain_text("the limit 'remote'")
        rpc(site, "CancelRun", runId=first)
        expect(part(tab, "Waiting")).to_have_count(0)


def test_on_a_phone_a_tap_brings_the_panel_into_view_and_endings_can_be_told_apart(site, tab):
    tab.set_viewport_size({"width": 375, "height": 700})
    tab.emulate_media(color_scheme="dark")
    children = [{"agent": "broken"}, {"agent": "sleeper", "max_wall_seconds": 0.1}]
    run_id = visit(tab, site, start(site, "fan", params={"children": children}))
    expect(tab.get_by_role("treeitem").locator(".chip")).to_have_text(["failed", "timed out"])
    row(tab, f"{run_id}.2").click()
    expect(part(tab, "Why it ended")).to_be_in_viewport()
    button(tab, "↑ Tree").click()
    expect(row(tab, f"{run_id}.2")).to_be_in_viewport()
    assert fits(tab)


def test_an_error_goes_when_the_server_is_back_and_a_pruned_tree_says_so(serve, sqlite, window, tab):
    window.failed_loads += ["net::ERR_", "404"]
    server = serve(sqlite, SITE_AGENTS, http=HTTP, lease_seconds=1)
    run_id = visit(tab, server, start(server, "external"))
    server.kill()
    button(tab, "Pause").click()
    expect(tab.get_by_role("alert")).to_contain_text("pause external")
    server.start()
    expect(tab.get_by_role("alert")).to_have_count(0)
    rpc(server, "CancelRun", runId=run_id)
    expect(button(tab, "Retry")).to_be_enabled()
    assert runtree("prune", "--older-than", "0s", "--db", sqlite).returncode == 0
    expect(tab.get_by_text("This tree is gone")).to_be_visible()


def test_a_closing_answer_is_shown_with_the_budget_that_ran_out(site, model, tab):
    delegating = Reply("More. " * 40, spawn("a", agent="helper").calls)
    model.script = cast(
        lead=lambda request: delegating if request.tools else "So far.", helper=lambda request: "Ok."
    )
    run_id = visit(tab, site, start(site, "lead", "go", budget={"maxTokens": 9000}))
    expect(part(tab, "Closing answer")).to_contain_text("So far.")
    expect(part(tab, "Why it ended")).to_contain_text("Its own token budget ran out.")
    assert result(site, run_id)["stopReason"] == "token_budget"


def test_a_run_says_that_it_waits_for_a_batch_and_then_what_that_saved(serve, sqlite, tab):
    with BatchProvider(in_turn("Done.")) as provider:
        provider.holds = True
        config = f"""
            model = "chat"
            providers.slow = {{ api = "openai-chat", base_url = "{provider.url}", batch_api = true }}
            models.chat = {{ id = "slow:fake", input_price = 2, output_price = 10, max_output_tokens = 100 }}
        """
        paces = {"batch_gather_seconds": 0, "batch_poll_seconds": 0.1}
        server = serve(sqlite, SITE_AGENTS, config=config, http=HTTP, **paces)
        run_id = visit(tab, server, start(server, "helper", "words " * 500, batch=True))
        expect(row(tab, run_id)).to_contain_text("in a batch")
        expect(part(tab, "Waiting")).to_contain_text("a provider's batch")
        provider.holds = False
        shows(tab, run_id, "completed")
        plain = f"${provider.plain_cost / 1e6:.4f}"
    expect(tab.locator(".summary")).to_contain_text(f"Plain price{plain}")
    expect(part(tab, "Usage")).to_contain_text(re.compile(rf"saved \$0\.\d+ on the plain price of \{plain}"))


def test_an_eval_opens_its_own_store_behind_a_token_that_only_reads(site, window, tab, tmp_path):
    window.failed_loads += ["401"]
    result(site, start(site, "echo", "as it was", labels={"set": "eval"}))
    (tmp_path / "new.py").write_text(CHANGED)
    options = [
        "--agents",
        tmp_path,
        "--label",
        "set=eval",
        "--scorer",
        "size",
        "--max-tokens",
        1000,
        "--open",
    ]
    env = {"RUNTREE_SERVER": site.address, "BROWSER": "true"}
    with Process([RUNTREE, "eval", *options], "until you press Ctrl-C", env) as command:
        tab.goto(re.search(r"The dashboard is at (\S+)", command.log)[1])
        sign_in(tab, re.search(r"the token (\S+)", command.log)[1])
        expect(tab.locator("td")).to_have_text(["completedscore 9", "completedscore 3"])
        tab.get_by_role("link", name="as it was").click()
        expect(tab.get_by_role("row", name="Answer").locator("td")).to_have_text(["as it was", "new"])
        tab.get_by_role("row", name="Run").get_by_role("link").first.click()
        expect(part(tab, "About")).to_be_visible()
        expect(button(tab, "Retry")).to_have_count(0)
        tab.close()
        assert (command.terminate(), list(command.folder.glob(".runtree-eval/*/eval.db"))) == (3, [])
