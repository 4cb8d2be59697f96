/** The client's scenarios, against a server with the agents of tests/agents. */

import assert from "node:assert/strict";

import { AccessDenied, Conflict, InvalidRequest, NotFound, Unavailable, WrongState } from "runtree";
import { Client, File } from "runtree";
import { RunStatus } from "runtree/v1/run_pb";

import { Proxy } from "./proxy.js";
import { all, argument, eventually, play, url } from "./scenario.js";

const token = "rt_alice";
const client = new Client(url, { token });
const counting = (length: number) => Array.from({ length }, (_, n) => BigInt(n + 1));

function refused(
  call: Promise<unknown>,
  kind: new (reason: string, message: string) => Error,
  facts: object,
) {
  return Promise.all([assert.rejects(call, kind), assert.rejects(call, facts)]);
}

await play({
  async "runs are deleted, and an empty value in a filter is refused"() {
    const { runId } = await client.run("mirror", "", { labels: { kind: "doomed" } });
    const filter = { labels: { kind: "doomed" } };
    await assert.rejects(client.deleteRuns({ filter: { ...filter, agent: "" } }), InvalidRequest);
    await assert.rejects(client.deleteRuns({ user: "boss" }), AccessDenied);
    const retries = await client.retryRuns({ filter: { ...filter, text: "absent", retried: false } });
    assert.deepEqual((await retries.result()).structured, { trees: 0, already_retried: 0, not_retried: 0 });
    assert.deepEqual((await (await client.cancelRuns({ filter })).result()).structured, { trees: 0 });
    assert.deepEqual((await (await client.deleteRuns({ filter })).result()).structured, { trees: 1 });
    await assert.rejects(client.handle(runId).get(), NotFound);
  },

  async "a tree that has changed no file has an empty diff"() {
    const run = client.handle((await client.run("mirror")).runId);
    assert.deepEqual(await run.diff(), new Uint8Array());
    await assert.rejects(run.diff({ asOfSequence: 1000 }), InvalidRequest);
  },

  async "files are uploaded, passed on and read"() {
    const data = new Uint8Array(5 * 2 ** 20).map((_, n) => n % 251);
    const [large, empty] = [new File(new Blob([data]), { name: "a.PDF" }), new File(new Uint8Array())];
    const { structured } = await client.run("mirror", "", { params: { large }, files: [empty] });
    const back = (structured as unknown as { params: { large: File } }).params.large;
    assert.deepEqual([back.name, back.mediaType, back.size], ["a.PDF", "application/pdf", data.length]);
    assert.equal(Buffer.compare(await back.read(), data), 0);
    assert.equal((await client.uploadFile(back)).fileId, large.fileId);
    assert.deepEqual(await all(client.readFile(empty.fileId)), []);
    const unknown = { "@file": `file_${"0".repeat(64)}`, size: 1 };
    await refused(client.start("mirror", "", { params: unknown }), NotFound, { reason: "FILE_NOT_FOUND" });
    await refused(new Client(url, { token: "wrong" }).uploadFile(large), AccessDenied, {
      reason: "UNAUTHENTICATED",
    });
    assert.throws(() => new File("text" as never), TypeError);
  },

  async "runs are started, steered and read"() {
    const params = { when: new Date(0), n: 3, none: null, gone: undefined };
    const { structured } = await client.run("mirror", "", { params });
    assert.deepEqual((structured as { params: unknown }).params, {
      when: "1970-01-01T00:00:00.000Z",
      n: 3,
      none: null,
    });
    const { status, error } = await client.run("broken", "at all");
    assert.deepEqual([status, /no good: at all/.test(error!.traceback)], ["failed", true]);

    const run = await client.start("sleeper", "", { idempotencyKey: "nap", labels: { kind: "nap" } });
    assert.ok(
      (await client.start("sleeper", "", { idempotencyKey: "nap", labels: { kind: "nap" } })).deduplicated,
    );
    for await (const { kind } of run.events()) if (kind.case === "sleeping") break;
    await run.pause();
    assert.equal((await run.get()).run!.status, RunStatus.PAUSED);
    await run.resume();
    await run.send("hello", { data: { n: 1 } });
    const result = await run.cancel();
    assert.deepEqual(
      [result.status, result.finalText, result.unreadMessages, result.usage.costMicros],
      ["cancelled", "so far", 1, 7],
    );
    assert.deepEqual(await run.result(), result);
    assert.equal((await all(run.events({ afterSequence: 2 })))[0]!.sequence, 3n);

    const fork = await run.fork({ budget: { maxTokens: 500 } });
    const listed = await all(client.listRuns({ labels: { kind: "nap" } }));
    assert.deepEqual(
      listed.map((each) => [each.runId, each.budget?.maxTokens ?? 0n]),
      [
        [fork.runId, 500n],
        [run.runId, 0n],
      ],
    );
    await fork.cancel();
    const { rows } = await client.usage({ groupBy: ["agent"] });
    assert.ok(rows.find(({ agent }) => agent === "sleeper")!.usage!.costMicros >= 7n);
    assert.ok((await client.listAgents()).some(({ name }) => name === "echo"));
  },

  async "an external run spawns, polls and finishes, and a list has all its pages"() {
    const run = await client.start("external");
    const echoes = counting(101).map((n) => ({ agent: "echo", prompt: `${n}` }));
    const { children } = await run.spawn([{ agent: "sleeper" }, ...echoes], {
      mode: "poll",
      maxConcurrency: 20,
    });
    const [sleeper, ...others] = children.map(({ childRunId }) => childRunId);
    assert.deepEqual(
      (await run.poll(others)).map(({ finalText }) => BigInt(finalText)),
      counting(101),
    );
    const [first, second] = await run.poll([], { timeoutSeconds: 0.05 });
    assert.deepEqual([first!.runId, first!.status, second!.status], [sleeper, "running", "completed"]);
    assert.equal((await all(client.listRuns({ parentRunId: run.runId }))).length, 102);
    await client.handle(sleeper!).cancel();
    await run.finish("done", { structured: [1] });
    assert.deepEqual((await run.result()).structured, [1]);
  },

  async "errors have their class, reason and field"() {
    const { runId } = await client.run("echo", "one", { idempotencyKey: "once" });
    await refused(client.run("echo", "two", { idempotencyKey: "once" }), Conflict, { reason: "KEY_REUSED" });
    await refused(all(client.handle("nothing").events()), NotFound, { reason: "RUN_NOT_FOUND" });
    await refused(client.handle(runId).send("late"), WrongState, { reason: "RUN_ENDED" });
    await refused(client.start("echo", "", { maxWallSeconds: -1 }), InvalidRequest, {
      field: "spec.max_wall_seconds",
    });
    await refused(client.start("echo", "", { budget: { maxTokens: 0.5 } }), InvalidRequest, {
      field: "budget.max_tokens",
    });
    await refused(client.start("echo", "", { budget: { max_tokens: 5 } as object }), InvalidRequest, {
      field: "budget",
    });
    await refused(client.start("echo", "", { tools: [] }), InvalidRequest, { field: "tools" });
    for (const n of [2 ** 60, NaN, new Set([1])])
      await refused(client.start("echo", "", { params: { n } }), InvalidRequest, { field: "spec.params.n" });
    assert.equal((await client.run("echo", "x".repeat(5_000_000))).finalText.length, 5_000_000);
    await refused(client.run("echo", "x".repeat(72_000_000)), InvalidRequest, { reason: "TOO_LARGE" });
    await refused(new Client(url).run("echo"), AccessDenied, { reason: "UNAUTHENTICATED" });
    await refused(new Client(url, { token: "a\nb" }).listAgents(), InvalidRequest, { message: /token/ });
    assert.throws(() => new Client("127.0.0.1:50051"), /HTTP port/);
  },

  async "values arrive as they were sent, and a status finds its runs"() {
    const params = { zoe: 2n ** 63n + 1n, adam: [1e300, "12345678901234567890"] };
    const { runId, status, structured } = await client.run("mirror", "", { params });
    const mirrored = (structured as { params: object }).params;
    assert.deepEqual(Object.entries(mirrored), Object.entries(params));
    assert.ok((await all(client.listRuns({ statuses: [status] }))).some((run) => run.runId === runId));
  },

  async "a signal ends the waiting and not the run"() {
    const run = await client.start("sleeper");
    await assert.rejects(run.result({ signal: AbortSignal.timeout(50) }), { name: "TimeoutError" });
    await assert.rejects(run.cancel({ signal: AbortSignal.abort() }), { name: "AbortError" });
    assert.equal((await run.get()).run!.endTime, undefined);
    await run.cancel();
  },

  async "a call whose answer is lost takes effect once"() {
    const proxy = await new Proxy().start(url);
    for (const rpc of ["CreateRun", "StartRun", "SendMessage", "WaitForChildren", "ForkRun"])
      proxy.cut.add(rpc);
    let asked = 0;
    const unlucky = new Client(proxy.url, { token: () => (asked++, token) });
    const labels = { kind: "lost" };
    const run = await unlucky.start("external", "", { labels });
    await run.send("hello");
    await run.spawn([{ agent: "echo" }]);
    assert.equal((await run.cancel()).unreadMessages, 1);
    await unlucky.handle((await unlucky.run("broken", "", { labels })).runId).fork();
    assert.deepEqual([proxy.cut.size, asked], [0, proxy.requests.length]);
    assert.equal((await all(client.listRuns({ labels }))).length, 4);
    proxy.close();
  },

  async "a silent connection is replaced, until no server is left"() {
    const [proxy, spare] = [await new Proxy().start(url), await new Proxy().start(url)];
    const hasty = new Client([proxy.url, spare.url], { token, silenceSeconds: 0.1, retrySeconds: 20 });
    const run = await client.start("external");
    const [child] = (await run.spawn([{ agent: "sleeper" }], { mode: "poll" })).children;
    const events = all(hasty.handle(run.runId).events({ includeDescendants: true }));
    const polled = hasty.handle(run.runId).poll();
    const requests = (rpc: string) =>
      [...proxy.requests, ...spare.requests].filter((each) => each === rpc).length;
    await eventually(() => requests("WatchRun") > 2 && requests("WaitForChildren"));
    proxy.silence();
    proxy.frozen = true;
    await client.handle(child!.childRunId).cancel();
    assert.equal((await polled)[0]!.status, "cancelled");
    await run.finish();
    assert.deepEqual(
      (await events).map(({ sequence }) => sequence),
      counting(Number((await run.get()).sequence)),
    );

    const lonely = new Client(proxy.url, { silenceSeconds: 0.02, retrySeconds: 0.05 }).handle(run.runId);
    await Promise.all(
      [lonely.result(), lonely.poll()].map((call) => refused(call, Unavailable, { message: /silent/ })),
    );
    proxy.close();
    spare.close();
    await refused(new Client(spare.url, { retrySeconds: 0 }).listAgents(), Unavailable, {
      message: /fetch failed \(.+\)/,
    });
  },

  async "amid bursts"() {
    const impatient = new Client(url, { retrySeconds: 0 });
    let error: unknown;
    await eventually(async () => {
      await impatient.start("echo").catch((thrown: unknown) => (error = thrown));
      return error;
    });
    assert.ok(error instanceof Unavailable && error.reason === "OVERLOADED" && error.retryAfter >= 0.5);
    const answers = await Promise.all(counting(20).map((n) => client.run("echo", `${n}`)));
    assert.equal(new Set(answers.map(({ finalText }) => finalText)).size, 20);
  },

  async "through a kill"() {
    const params = { effects: argument };
    const run = await client.start("gated", "watched", { params });
    const external = await client.start("external");
    const [events, result, { children }] = await Promise.all([
      all(run.events()),
      client.run("gated", "awaited", { params }),
      external.spawn([{ agent: "gated", prompt: "spawned", params }]),
    ]);
    assert.deepEqual(
      events.map(({ sequence }) => sequence),
      counting(Number((await run.get()).sequence)),
    );
    assert.ok(events.some(({ kind }) => kind.case === "recovered"));
    assert.deepEqual([result.finalText, children[0]!.result!.finalText], ["after awaited", "after spawned"]);
  },
});
