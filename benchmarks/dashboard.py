"""A large tree's page in Chromium, from its opening until it can be used."""

from functools import partial

from playwright.async_api import async_playwright

from benchmarks.harness import Row, alternate, expect, server
from tests.support.chromium import CHROMIUM

RUNS, STEPS = 10_000, 1
AIM_SECONDS, AIM_GAP_MS = 2, 200
# From the page's first script on. The longest gap between frames is as long as a click could have waited.
WATCH_FRAMES = """window.longest = 0;
(function frame(before) {
  requestAnimationFrame(() => {
    longest = Math.max(longest, performance.now() - before);
    frame(performance.now());
  });
})(performance.now())"""
# Usable means that every event is in, and that the last run has been selected and drawn with its panel.
# It runs in the page, whose clock starts with the navigation, so that the driver's own work is left out.
USE = """async (lastId) => {
  const drawn = async (selector) => {
    while (!document.querySelector(selector)) await new Promise(requestAnimationFrame);
    return document.querySelector(selector);
  };
  await drawn('main.run[aria-busy="false"]');
  (await drawn("[role=tree]")).dispatchEvent(new KeyboardEvent("keydown", { key: "End" }));
  await drawn(`[data-run="${lastId}"][aria-selected="true"][data-status="completed"]`);
  await drawn('[aria-label="Steps"]');
  await new Promise(requestAnimationFrame);
  await new Promise(requestAnimationFrame);
  return { s: performance.now() / 1000, longest_ms: longest };
}"""


async def page(browser, url, run_id):
    """In a fresh profile, so nothing is cached."""
    async with await browser.new_page() as tab:
        await tab.add_init_script(WATCH_FRAMES)
        await tab.goto(f"{url}/#/runs/{run_id}", wait_until="commit")
        figures = await tab.evaluate(USE, f"{run_id}.{RUNS - 1}")
        expect(await tab.locator(".tally button").all_text_contents(), [f"{RUNS:,} completed"])
        return figures


async def dashboard(postgres):
    with server(postgres.new_database(), http="127.0.0.1:0", max_tree_events=110_000) as running:
        async with running.client() as client, async_playwright() as playwright:
            run_id = (await client.run("crowd", f"{RUNS} {STEPS}")).run_id
            browser = await playwright.chromium.launch(executable_path=CHROMIUM)
            found = (await alternate(page=partial(page, browser, running.url, run_id)))["page"]
    what = f"The dashboard opens a tree of {RUNS:,} runs, until it can be used"
    yield Row(what, "s", found["s"], AIM_SECONDS, "the aim", at_most=1)
    yield Row(
        "The same: its longest gap between frames",
        "ms",
        found["longest_ms"],
        AIM_GAP_MS,
        "the aim",
        at_most=1,
    )
