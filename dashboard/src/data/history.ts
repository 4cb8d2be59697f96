// A tree's events as they arrive, and the tree as of any of them.

import { equals } from "@bufbuild/protobuf";
import { Code, ConnectError } from "@connectrpc/connect";
import { type RunEvent, RunEventSchema } from "v1/event_pb";
import { Link } from "./link";
import { runs, watches } from "./server";
import { Tree } from "./tree";
import { statusOf } from "./values";

// Asks for an empty message now and then, so that no load balancer cuts a quiet watch.
const HEARTBEAT = { "runtree-heartbeat": "on" };
// A watch that brings not even those is opened anew.
const SILENCE_MS = 30_000;
const SLICE_MS = 30;
const DRAW_WHILE_LOADING_MS = 250;
// After a restored backup, and after a prune.
const CURSOR_GONE = [Code.InvalidArgument, Code.FailedPrecondition];

export class History {
  events: RunEvent[] = [];
  latest = new Tree();
  /** How many events the tree had when it was opened. */
  expected = Infinity;
  readonly link = new Link((signal) => this.#follow(signal));
  #past = new Tree();
  #hasEnded = false;

  constructor(
    readonly runId: string,
    readonly includeDescendants = true,
  ) {}

  get loading() {
    return this.latest.sequence < this.expected;
  }

  asOf(sequence: number) {
    if (sequence < this.#past.sequence) this.#past = new Tree();
    // Not by index: a prune leaves a gap in the events of a run that has continued as new.
    const after = this.#past.sequence;
    for (const event of this.events) if (event.sequence > after && event.sequence <= sequence) this.#past.apply(event);
    return this.#past;
  }

  async #follow(signal: AbortSignal) {
    const { runId, includeDescendants, link } = this;
    if (this.#hasEnded) return this.#checkStillThere(signal);
    // The last event is asked for again: after a restored backup it is gone, or is another.
    let known = this.events.at(-1);
    let [heard, sliced, drawn] = [performance.now(), performance.now(), -Infinity];
    const watchdog = setInterval(() => performance.now() - heard > SILENCE_MS && link.again(), 1000);
    const afterSequence = known ? known.sequence - 1n : 0n;
    const request = { runId, includeDescendants, afterSequence, inPages: true };
    try {
      if (includeDescendants && this.expected === Infinity) {
        this.expected = Number((await runs.getRun({ runId }, { signal })).sequence);
      }
      for await (const { kind } of watches.watchRun(request, { signal, headers: HEARTBEAT })) {
        heard = performance.now();
        if (!kind.case) continue;
        const events = kind.case === "page" ? kind.value.events : kind.case === "event" ? [kind.value] : [];
        if (known && !(events[0] && equals(RunEventSchema, known, events.shift()!))) return this.#forget();
        if (kind.case === "result") {
          this.#hasEnded = true;
          return !includeDescendants; // A chat has a history for each turn, and its list tells when one is gone.
        }
        known = undefined;
        for (const event of events) {
          this.events.push(event);
          this.latest.apply(event);
        }
        if (!(includeDescendants && this.loading) || heard - drawn > DRAW_WHILE_LOADING_MS) {
          link.reached();
          drawn = heard;
        }
        if (heard - sliced > SLICE_MS) {
          await nextTask(); // Clicks and keys get their turn, however much is waiting to be read.
          sliced = performance.now();
        }
      }
      return false;
    } catch (error) {
      if (known && error instanceof ConnectError && CURSOR_GONE.includes(error.code)) return this.#forget();
      throw error;
    } finally {
      clearInterval(watchdog);
    }
  }

  /** An ended tree has no news, but it can be pruned, deleted, or live again in a restored backup. */
  async #checkStillThere(signal: AbortSignal) {
    const { runId } = this;
    // The list comes first, as it leaves out the run's values, which may be large.
    const [listed] = (await runs.listRuns({ filter: { runIdPrefix: runId, rootsOnly: true } }, { signal })).runs;
    const run = listed ?? (await runs.getRun({ runId }, { signal })).run;
    return statusOf(run!.status) !== this.latest.root?.status && this.#forget();
  }

  #forget() {
    this.#hasEnded = false;
    [this.events, this.latest, this.#past, this.expected] = [[], new Tree(), new Tree(), Infinity];
    this.link.again();
    return false;
  }
}

/** Timers in a row would each wait 4 ms. */
const nextTask = () =>
  new Promise((resolve) => {
    const { port1, port2 } = new MessageChannel();
    port1.onmessage = resolve;
    port2.postMessage(null);
  });
