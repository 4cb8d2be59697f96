"""Answers, files, large values, changes and teams, in Chromium, on a dashboard that an app has mounted."""

import json
from itertools import pairwise

import pytest
from playwright.sync_api import expect

from tests.support import browser as http
from tests.support import sandbox
from tests.support.browser import button, download, field, fits, listed, part, sign_in
from tests.support.mounted_site import PATH, TOKEN, mounted_site
from tests.support.provider import Reply

pytest_plugins = ["tests.support.browser", "tests.support.site"]

PHONE = {"width": 360, "height": 740}
# Stands in for a text that the parser never finishes.
STALL = """addEventListener("message", (event) => {
  if (event.data === "**endless**") event.stopImmediatePropagation(), postMessage("begun");
});
"""
REPORT = """# Stock

It is **low** &amp; falling: see [the report](https://shop.test/r?a=1&b=2), and `a < b`.

| Item | Left |
|---|--:|
| Flour | 3 |

1. Order
2. Wait

```py
print("<b>")
```
"""


@pytest.fixture(scope="module")
def app(model, tmp_path_factory):
    model.script = sandbox.obey
    with mounted_site(tmp_path_factory.mktemp("app"), model) as running:
        yield running


@pytest.fixture
def visit(app, window, tab):
    window.add_cookies([{"name": "name", "value": "ann", "url": app.url.removesuffix(PATH)}])
    return lambda page: tab.goto(f"{app.url}/#/{page}")


def start(app, agent, prompt="", **spec):
    return http.start(app, agent, prompt, TOKEN, **spec)


def finish(app, agent, prompt="", **spec):
    http.result(app, run_id := start(app, agent, prompt, **spec), TOKEN)
    return run_id


def rpc(app, method, **fields):
    return http.rpc(app, method, TOKEN, **fields)


def test_an_answer_is_drawn_as_it_streams_and_its_plain_text_is_a_key_away(app, visit, window, tab):
    window.failed_loads += ["ERR_FAILED"]
    run_id = start(app, "stream", REPORT, conversation="stock")
    app.asked.clear()
    visit("runs")
    expect(listed(tab, "Runs").first).to_be_visible()
    assert [path for path in app.asked if path.endswith(".js")] == [f"{PATH}/app.js"]

    window.route("**/markdown.js", lambda route: route.abort(), times=1)
    visit(f"runs/{run_id}")
    output = part(tab, "Output")
    expect(output.get_by_role("heading", name="Stock")).to_be_visible()
    expect(output.locator("p")).to_have_text("It is low & falling: see the report, and a < b.")
    expect(output.get_by_role("link")).to_have_attribute("href", "https://shop.test/r?a=1&b=2")
    expect(output.locator("strong, td, li, pre")).to_have_text(
        ["low", "Flour", "3", "Order", "Wait", 'print("<b>")']
    )
    rpc(app, "SendMessage", runId=run_id, text="\n*More* is due.")
    expect(output.locator("em")).to_have_text("More")
    button(output, "Plain text").press("Enter")
    assert output.locator("pre").text_content() == f"{REPORT}\n*More* is due."

    tab.set_viewport_size(PHONE)
    visit("chats/stock")
    expect(tab.get_by_role("log").get_by_role("cell", name="Flour")).to_be_visible()
    assert fits(tab)


def test_an_answer_that_is_too_much_to_draw_stays_plain_and_later_ones_are_drawn(app, visit, window, tab):
    worker = http.ask(app, "GET", "../markdown.js").text
    window.route(
        "**/markdown.js", lambda route: route.fulfill(body=STALL + worker, content_type="text/javascript")
    )
    hard = [">" * 20_000 + " deep", "*a* " * 10_000, "**endless**"]
    for text in hard:
        finish(app, "say", text, conversation="hard")
    visit("chats/hard")
    answers = tab.locator(".answer")
    expect(answers).to_have_count(3)
    finish(app, "say", "**last**", conversation="hard")
    expect(answers.last.locator("strong")).to_have_text("last")
    assert answers.locator("pre").all_text_contents() == hard


def test_files_and_large_values_are_read_with_a_token_when_they_are_asked_for(app, window, tab):
    window.failed_loads += ["401", "ERR_FAILED"]
    data = bytes(range(256)) * 10_000
    file = http.ask(app, "POST", "files?name=données 1.bin", TOKEN, content=data).json()["file"]
    named = {"@file": file["fileId"], "name": "copy.bin", "media_type": file["mediaType"], "size": len(data)}
    params = json.dumps({"id": 2**63 + 1, "deep": [{"file": named}], "pages": "page " * 50_000})
    prompt = "é" * 70_000 + " end"
    run_id = finish(app, "keep", prompt, files=[file], paramsPayload={"json": params})
    tab.goto(f"{app.url}#/runs/{run_id}")
    sign_in(tab, TOKEN)
    app.asked.clear()
    expect(part(tab, "Files").get_by_role("listitem")).to_have_text("données 1.bin2.4 MiBDownload")
    expect(part(tab, "Prompt")).to_contain_text("Show all 136.7 KiB")
    assert not [path for path in app.asked if path.endswith("ReadFile")]

    window.route("**/ReadFile", lambda route: route.abort(), times=1)
    part(tab, "Files").get_by_role("button").click()
    expect(part(tab, "Files").get_by_role("alert")).to_contain_text("Could not download it")
    assert download(tab, part(tab, "Files").get_by_role("button")) == ("données 1.bin", data)
    assert download(tab, button(part(tab, "Prompt"), "Download text.txt"))[1] == prompt.encode()

    part(tab, "Steps").get_by_text("copy").click()
    for name in ("Steps", "State", "Params", "Result"):
        part(tab, name).get_by_role("button", name="Show all").click()
        expect(part(tab, name).get_by_role("listitem")).to_contain_text("copy.bin")
    shown = part(tab, "Result").locator("pre")
    assert f'\n  "id": {2**63 + 1},\n' in shown.text_content() and len(shown.text_content()) < 101_000
    for _ in range(2):
        part(tab, "Result").get_by_role("button", name="Show more").click()
    expect(part(tab, "Result").get_by_role("button", name="Show more")).to_have_count(0)
    assert json.loads(shown.text_content()) == json.loads(params)
    assert download(tab, button(part(tab, "Result"), "Download copy.bin")) == ("copy.bin", data)


def test_a_trees_changes_are_shown_as_of_the_sliders_event(app, visit, tab):
    others = sandbox.bash(r"printf 'a\0b' > logo.bin; printf 'hi' > 'é b.txt'; touch empty")
    run_id = finish(app, "coder", json.dumps([sandbox.edit("stock.py", "> 1", "> 0"), others]))
    tab.set_viewport_size(PHONE)
    visit(f"runs/{run_id}")
    button(tab, "Show the tree's changes").press("Enter")
    files = ["emptynew", "logo.binnewbinary", "stock.py +1 -1", "é b.txtnew +1 -0"]
    expect(tab.locator(".changed")).to_have_text(files)
    expect(tab.locator(".added code")).to_have_text(["+    return stock > 0", "+hi"])
    expect(tab.locator(".removed > *")).to_have_text(["2", "", "-    return stock > 1"])
    name, patch = download(tab, tab.get_by_role("dialog").get_by_role("button", name="Download"))
    assert name == f"{run_id}.patch" and b"GIT binary patch" in patch and fits(tab)
    tab.keyboard.press("Escape")

    events = http.ask(app, "GET", f"runs/{run_id}/events", TOKEN).text.splitlines()
    edited = json.loads(next(line[5:] for line in events if '"toolFinished"' in line))["event"]["sequence"]
    visit(f"runs/{run_id}?at={edited}")
    expect(part(tab, f"Event {edited}")).to_be_attached()
    button(tab, "Show the tree's changes").click()
    expect(tab.locator(".changed")).to_have_text(["stock.py +1 -1"])


def test_a_teams_graph_follows_its_run_and_the_slider(app, visit, tab):
    run_id = start(app, "blog", "Why bread rises")
    tab.emulate_media(color_scheme="dark")
    tab.set_viewport_size(PHONE)
    visit(f"runs/{run_id}")
    team = part(tab, "Team")
    current = team.locator("[aria-current]")
    expect(current).to_have_text("reviewask · 1 visit")
    expect(team.locator("svg text")).to_have_text(["", "on error", "review == 'yes'", ""])
    expect(team.get_by_role("definition").last).to_have_text("published if review == 'yes'draft otherwise")
    then = field(tab, "Show the tree as of an event").input_value()
    rpc(app, "AnswerQuestion", questionId=f"{run_id}-q1", value="no")
    expect(current).to_have_text("reviewask · 2 visits")
    expect(tab.locator(f'[data-question="{run_id}-q2"]')).to_be_attached()
    rpc(app, "AnswerQuestion", questionId=f"{run_id}-q2", value="yes")
    expect(team).to_contain_text("Ended in published")
    assert fits(tab)

    visit(f"runs/{run_id}?at={then}")
    expect(current).to_have_text("reviewask · 1 visit")
    tab.keyboard.press("l")
    team.get_by_role("button", name="draft").press("Enter")
    expect(team).to_contain_text("2 of at most 3")
    button(team, "say.2").press("Enter")
    expect(part(tab, "About")).to_contain_text("team_visit=2")


def test_a_large_team_is_drawn_and_a_state_that_only_looks_like_one_is_not(app, visit, tab):
    names = [f"state {n} {'x' * 200}" for n in range(100)]
    states = [{"name": name, "kind": "ask", "agents": []} for name in names]
    edges = [{"from": a, "to": b} for a, b in pairwise(names)]
    graph = {"start": names[0], "states": states, "edges": edges}
    team = {"state": names[70], "visits": dict.fromkeys(names, 1), "graph": graph}
    visit(f"runs/{finish(app, 'keep', params={'team': team})}")
    expect(tab.locator(".laid-out [aria-current]")).to_contain_text("state 70")
    expect(part(tab, "State")).to_contain_text("Show all")

    graph = {"start": "a", "states": [{"name": "a", "kind": "end", "agents": []}], "edges": []}
    flaws = [{"edges": [{"from": "a", "to": "b"}]}, {"states": [None]}, {"edges": "none"}]
    for wrong in ["blue", *({"state": "a", "visits": {"a": 1}, "graph": graph | flaw} for flaw in flaws)]:
        visit(f"runs/{(run_id := finish(app, 'keep', params={'team': wrong}))}")
        expect(part(tab, "About")).to_contain_text(f"{run_id}Spawned")
        expect(part(tab, "Result")).to_be_visible()
        expect(part(tab, "Team")).to_have_count(0)


def test_a_decision_has_a_bar_for_each_answer(app, model, visit, tab, monkeypatch):
    monkeypatch.setattr(model, "script", lambda _: Reply("A", logprobs=[("A", {"A": 0.75, "B": 0.25})]))
    questions = {"topic": {"question": "What about?", "choices": ["billing", "bugs"]}}
    visit(f"runs/{finish(app, 'runtree/decide', params={'data': 'Refund me', 'questions': questions})}")
    expect(part(tab, "Decisions")).to_contain_text("topic: billingnot calibrated")
    expect(part(tab, "Decisions").locator(".budget")).to_have_text(["billing75.0%", "bugs25.0%"])


def test_the_page_keeps_to_its_path_leaves_the_apps_storage_alone_and_outlasts_its_sign_in(
    app, visit, window, tab
):
    window.failed_loads += ["401"]
    run_id = finish(app, "say", "**hello**", conversation="links")
    window.add_init_script("sessionStorage.token = 'theirs'; localStorage.theme = 'sepia'")
    app.asked.clear()
    visit("chats/links")
    expect(tab.locator(".answer strong")).to_have_text("hello")
    tab.get_by_role("link", name="say", exact=True).click()
    expect(tab).to_have_url(f"{app.url}/#/runs/{run_id}")
    button(tab, "Light or dark").click()
    assert tab.evaluate("localStorage.theme") == "sepia"

    tab.go_back()
    field(tab, "Message").fill("unsent")
    cookies = window.cookies()
    window.clear_cookies()
    expect(tab.get_by_role("dialog")).to_contain_text("through an app")
    window.add_cookies(cookies)
    button(tab, "I have signed in").click()
    field(tab, "Message").press("Enter")
    expect(tab.locator(".answer").last).to_have_text("unsent")
    assert all(path.startswith(f"{PATH}/") for path in app.asked)


def test_nothing_that_an_agent_or_a_user_wrote_runs_or_is_fetched(app, visit, window, tab):
    bait = f"{app.url}/bait"  # Of the page's own origin, which its policy would let through.
    short = "<img src=bait onerror=alert(1)>"
    text = "\n\n".join(
        [
            short,
            f'<svg xmlns="http://www.w3.org/2000/svg" onload="alert(1)"><image href="{bait}"/></svg>',
            f"<script>alert(1)</script><iframe src={bait}></iframe><style>@import '{bait}';</style>",
            f"**bold** ![a]({bait}) ![b][c] ![d](data:image/svg+xml,x) &lt;img src=bait&gt;",
            "[e](javascript:alert(1)) [f](JaVa&#115;cript:alert(1)) <javascript:alert(1)>",
            "[g](data:text/html,x)",
            f'[h](bait) [i](//127.0.0.1/bait) [j]({bait} "\\" onfocus=alert(1) autofocus")',
            f"```{short}\n{short}\n```\n\n| {short} |\n|-|\n| {short} |\n\n[c]: {bait}",
        ]
    )
    alerts = []
    tab.on("dialog", lambda dialog: (alerts.append(dialog.message), dialog.dismiss()))

    def is_text(page, shown="main"):
        if page:
            visit(page)
        expect(tab.locator(shown).first).to_contain_text(short)
        made = ":is(main, dialog) :is(img, image, script, iframe, style, link, object, [onfocus], [onload])"
        links = tab.locator("a[href]").evaluate_all("all => all.map((a) => a.getAttribute('href'))")
        assert not tab.locator(made).count()
        assert {link for link in links if not link.startswith("#/")} <= {bait}

    spec = {"labels": {"note": short}, "params": {short: text}}
    run_id = start(app, "spread", text, conversation="bait", **spec)
    is_text("inbox", "[data-question]")
    rpc(app, "SendMessage", runId=run_id, text=text, data={short: text})
    rpc(app, "AnswerQuestion", questionId=f"{run_id}-q1", value=text, comment=text)
    http.result(app, run_id, TOKEN)
    is_text(f"runs/{run_id}", ".markdown")
    expect(tab.locator(".markdown a")).to_have_text(["Image: a", "Image: b", "j"])
    part(tab, "Steps").get_by_text("copy").click()
    is_text("", ".laid-out")
    for n, ending in enumerate((".html", ".svg")):
        name, content = download(tab, part(tab, "Result").get_by_role("button", name="Download").nth(n))
        assert name.endswith(ending) and content == text.encode()
    is_text("chats/bait", ".markdown")
    is_text("chats", ".chat-row:has-text('bait')")
    is_text("runs?agent=spread", "[role=option]")

    original = finish(app, "say", text)
    fork = rpc(app, "ForkRun", runId=original)["runId"]
    is_text(f"compare/{fork}", ".compare .markdown")
    schedule = {"name": "bait", "cron": "@yearly", "spec": {"agent": "say", "prompt": text, **spec}}
    rpc(app, "CreateSchedule", schedule=schedule)
    is_text("schedules/bait", "[aria-label=Prompt]")

    visit(f"runs/{finish(app, 'coder', json.dumps([sandbox.write(short, text)]))}")
    button(tab, "Show the tree's changes").click()
    is_text("", ".changed")
    is_text("", ".patch-line")
    tab.keyboard.press("Escape")
    part(tab, "Tool calls").locator("summary").click()
    part(tab, "Model calls").locator("summary").last.click()
    button(tab, "Transcript").click()
    is_text("", ".transcript")
    assert not alerts and len(window.pages) == 1
    assert not [path for path in app.asked if "bait" in path]


def test_the_pages_policy_lets_no_text_become_html(app, browser):
    with browser.new_context() as own:  # A violation is logged, which would fail `window`.
        page = own.new_page()
        page.goto(f"{app.url}/")
        with pytest.raises(Exception, match="TrustedHTML"):
            page.evaluate("document.body.innerHTML = '<b>'")
