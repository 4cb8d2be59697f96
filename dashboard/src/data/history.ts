// A tree's events as they arrive, and the tree as of any of them.

import { equals } from "@bufbuild/protobuf";
import { Code, ConnectError } from "@connectrpc/connect";
import { type RunEvent, RunEventSchema } from "v1/event_pb";
import { Link } from "./link";
import { runs, watches } from "./server";
import { Tree } from "./tree";

// Asks for an empty message now and then, so that no load balancer cuts a quiet watch.
const HEARTBEAT = { "runtree-heartbeat": "on" };
// A watch that brings not even those is opened anew.
const SILENCE_MS = 30_000;
const SLICE_MS = 15;
// After a restored backup, and after a prune.
const CURSOR_GONE = [Code.InvalidArgument, Code.FailedPrecondition];

export class History {
  events: RunEvent[] = [];
  latest = new Tree();
  /** How many events the tree had when it was opened. */
  expected = Infinity;
  readonly link = new Link((signal) => this.#follow(signal));
  #past = new Tree();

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
    // The last event is asked for again: after a restored backup it is gone, or is another.
    let known = this.events.at(-1);
    let [heard, sliced] = [performance.now(), performance.now()];
    const watchdog = setInterval(() => performance.now() - heard > SILENCE_MS && link.again(), 1000);
    const afterSequence = known ? known.sequence - 1n : 0n;
    const request = { runId, includeDescendants, afterSequence };
    try {
      if (includeDescendants && this.expected === Infinity) {
        this.expected = Number((await runs.getRun({ runId }, { signal })).sequence);
      }
      for await (const { kind } of watches.watchRun(request, { signal, headers: HEARTBEAT })) {
        heard = performance.now();
        if (!kind.case) continue;
        if (known && (kind.case !== "event" || !equals(RunEventSchema, known, kind.value))) return this.#forget();
        if (kind.case === "result") return true;
        if (kind.case === "event" && !known) {
          this.events.push(kind.value);
          this.latest.apply(kind.value);
        }
        known = undefined;
        link.reached();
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

  #forget() {
    [this.events, this.latest, this.#past, this.expected] = [[], new Tree(), new Tree(), Infinity];
    this.link.again();
    return false;
  }
}

const nextTask = () => new Promise((resolve) => setTimeout(resolve));
