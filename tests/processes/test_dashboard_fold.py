"""The page's fold beside the server's, at every sequence of histories that hold every kind of event."""

from playwright.sync_api import expect

from runtree import Budget, SyncClient
from runtree.v1.event_pb2 import RunEvent
from tests.support.browser import rpc
from tests.support.hosts import Worker
from tests.support.models import call, cast, in_turn
from tests.support.provider import Reply

pytest_plugins = ["tests.support.browser", "tests.support.site"]

REMOTE = """
import asyncio
from runtree import agent

@agent(limit="remote")
async def remote(ctx, prompt):
    await ctx.step("first", str)
    ctx.now()
    await asyncio.gather(*(ctx.step("long", asyncio.sleep, 3600) for _ in range(2)))
"""
# Moves the slider to each event in turn, selects that event's run, and reads what the page then says.
READ = r"""async (runIds) => {
  const all = (selector, within = document) => [...within.querySelectorAll(selector)];
  const texts = (selector, within) => all(selector, within).map((each) => each.textContent);
  const part = (name) => texts(`[aria-label="${name}"] pre`)[0];
  const beside = (name) => all("dt, .budget > *").find((each) => each.textContent === name)?.nextSibling;
  const pages = [];
  for (const runId of runIds) {
    const [slider] = all("[type=range]");
    slider.value = pages.length + 1;
    await slider.dispatchEvent(new Event("input"));
    await all(`[data-run="${runId}"]`)[0].click();
    pages.push({
      rows: all("[data-run]").map((row) => [
        row.dataset.run,
        row.dataset.status,
        row.lastChild.textContent,
        ...["needs input", "reused"].map((chip) => texts(".chip", row).includes(chip)),
      ]),
      questions: all("[data-question]").length,
      usage: texts(".usage td"),
      budget: beside("Token budget")?.textContent.split(" of ")[1],
      text: part("Answer") ?? part("Output"),
      structured: part("Result") && JSON.parse(part("Result")),
      state: part("State") && JSON.parse(part("State")),
      error: part("Error"),
      parked: part("Parked"),
      stop: beside("Stop reason")?.textContent,
      reused: beside("Reused")?.textContent.match(/\d[\d,]*/g).concat("0").slice(0, 3),
      tools: all('[aria-label="Tool calls"] [data-call]').length,
      unread: texts(".message > .dim").filter((line) => line.endsWith("unread")).length,
    });
  }
  return pages;
}"""


def cost(usage):
    micros, mark = (
        int(usage.get("costMicros", 0)),
        "≥" if usage.get("costIncomplete") else "~" * ("estimated" in usage),
    )
    return f"{mark}${micros / 1e6:.{2 if not 0 < micros < 1e6 else 4 if micros >= 100 else 6}f}"


def tokens(usage):
    return [int(usage.get(name, 0)) for name in ("inputTokens", "outputTokens")]


def as_the_page_would_say(site, root_id, event):
    tree = rpc(site, "GetRun", runId=root_id, includeDescendants=True, asOfSequence=event.sequence)
    got = rpc(site, "GetRun", runId=event.run_id, asOfSequence=event.sequence)
    run, result = got["run"], got["result"]
    error, reuse, limit = result.get("error"), result.get("reused"), run.get("budget", {}).get("maxTokens")
    return {
        "rows": [
            [
                each["runId"],
                each["status"].removeprefix("RUN_STATUS_").lower(),
                {"$0.00": ""}.get(total := cost(each["totalUsage"]), total),
                "awaitingInput" in each,
                "reused" in each,
            ]
            for each in [tree["run"], *tree.get("descendants", [])]
        ],
        "questions": tree["run"].get("openQuestions", 0),
        "usage": [
            cell
            for used in (run["usage"], run["totalUsage"])
            for cell in (*(f"{n:,}" for n in tokens(used)), cost(used))
        ],
        "budget": limit and f"{int(limit):,}",
        "text": result.get("finalText"),
        "structured": result.get("structured"),
        "state": result.get("state"),
        "error": error and f"{error['reason']}: {error['message']}",
        "parked": run.get("parkReason"),
        "stop": run.get("stopReason"),
        "reused": reuse
        and [
            f"{n:,}"
            for n in (reuse.get("runs", 0), reuse.get("calls", 0), sum(tokens(reuse.get("saved", {}))))
        ],
        "tools": result.get("toolCalls", 0),
        "unread": result.get("unreadMessages", 0),
    }


def until(run, kind):
    return next(event for event in run.events(include_descendants=True) if event.HasField(kind))


def medley_and_its_retry(client, model):
    busy = Reply("busy", status=429, headers={"Retry-After": "0"})
    reads = [Reply("Next.", calls=[("read", {"page": n})]) for n in range(3)]
    turns = in_turn(busy, *reads, *[call("read", page=9)] * 7, "Done.")
    model.script = lambda request: turns(request) if request.tools else "In short."
    run = client.start("medley", params={"url": model.url})
    returned = until(run, "returned")
    run.pause()
    [outside] = client.list_runs(parent_run_id=run.run_id, agent="external")
    client.handle(outside.run_id).send("unread")
    client.handle(outside.run_id).cancel()
    run.resume()
    fork = run.fork(at_sequence=returned.sequence)
    until(fork, "returned")
    fork.cancel()
    return [run, fork]


def conversation_with_questions(client, model):
    model.script = cast(desk=in_turn(call("refund", order="a", amount=1), "Paid.", "Noted."))
    run = client.start("desk", "pay", conversation="fold", budget=Budget(max_tokens=1, ask=True))
    after = client.start("medley", conversation="fold")
    after.cancel()
    for event in run.events():
        if event.question_asked.tool:
            run.send("and hurry")
            client.answer(event.question_asked.question_id)
        elif event.HasField("question_asked"):
            client.answer(event.question_asked.question_id, {"max_tokens": 90_000})
    model.script = lambda request: Reply("the content filter refuses this", status=400)
    refused = client.start("desk", "something vile")
    refused.result()
    diary = client.start("diarist", "dear diary", conversation="diary", budget=Budget(max_tokens=100))
    return [run, after, refused, diary]


def run_that_continues(client):
    run = client.start("continuer", "first")
    run.pause()
    for text in ("one", "two", "unread"):
        run.send(text)
    run.resume()
    return [run]


def worker_that_dies_and_changes(client, site, folder):
    agents = folder / "agents"
    agents.mkdir()
    (agents / "remote.py").write_text(REMOTE)
    worker = Worker(agents, site)
    worker.command += ["--max-concurrent-steps", "1"]  # So that a step is held up.
    with worker:
        run = client.start("remote", max_wall_seconds=100)
        until(run, "held_up")
        for code, kind in ((REMOTE.replace("first", "another"), "parked"), (REMOTE, "unparked")):
            (agents / "remote.py").write_text(code)
            worker.restart()
            until(run, kind)
        run.cancel()
    return [run]


def test_the_page_agrees_with_get_run_at_every_sequence(site, model, tab, tmp_path):
    with SyncClient(site.address) as client:
        runs = [
            *medley_and_its_retry(client, model),
            *conversation_with_questions(client, model),
            *run_that_continues(client),
            *worker_that_dies_and_changes(client, site, tmp_path),
        ]
        histories = {run.run_id: list(run.events(include_descendants=True)) for run in runs}
    kinds = {event.WhichOneof("kind") for events in histories.values() for event in events}
    assert kinds == {kind.name for kind in RunEvent.DESCRIPTOR.oneofs_by_name["kind"].fields}

    for root_id, events in histories.items():
        tab.goto(f"{site.url}/#/runs/{root_id}")
        expect(tab.locator(f'[data-run="{root_id}"]')).to_be_visible()
        expect(tab.get_by_text(f"Event {len(events)} of {len(events)}")).to_be_visible()
        for event, page in zip(events, tab.evaluate(READ, [event.run_id for event in events]), strict=True):
            assert page == as_the_page_would_say(site, root_id, event), event
