/** How a step is attempted, and what is recorded of it. */

import { setMaxListeners } from "node:events";
import { comingFrom } from "../causes.js";
import type { CallOptions } from "../connection.js";
import { withFiles } from "../file.js";
import type { Action, Outcome } from "../gen/runtree/v1/action_pb.js";
import type { StepFinished } from "../gen/runtree/v1/event_pb.js";
import { withSecrets } from "../masking.js";
import { LONG_DIGITS, plain, read, write } from "../values.js";
import { checkNames, checkWhole, duration } from "./options.js";
import { answer } from "./outcomes.js";
import { action, type Call, type Step } from "./replay/call.js";
import * as exceptions from "./replay/exceptions.js";
import type { Journal } from "./replay/journal.js";
import type { Callers } from "./replay/unwinding.js";
import { load, type Schema } from "./schemas.js";
import { scope } from "./scope.js";
import { inSpan } from "./tracing.js";
import { type Permit, unlessAborted } from "./waits.js";

const [FIRST_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS] = [0.5, 30];
const MAX_TIMEOUT_SECONDS = 2_000_000; // Node's timers go little further.
// Before a value whose long whole numbers are bigints. In formats 1 and 2, those digits were a `number`.
const EXACT = " ";

/** What a step's function is given. */
export interface StepContext {
  /** Stays the same whenever the step runs again, so it can deduplicate the step's effects. */
  readonly key: string;
  /** Aborts at the step's timeout, when the code cancels it, and when its run stops or leaves this worker. */
  signal: AbortSignal;
}

export interface StepOptions extends CallOptions {
  /** All of the run's data that the function uses. Replay and forks know the step by it. */
  dependsOn?: readonly unknown[];
  /** Tries in all. The default is 1. */
  attempts?: number;
  /** For each attempt, which then throws a `TimeoutError`. */
  timeoutSeconds?: number;
  /** Whether to try again after this error. By default, always. */
  retryIf?: (error: unknown) => boolean;
  /** The name of a `[limits.NAME]` table in the server's settings. */
  limit?: string;
  /** It has no effect, so a rehearsal may run it. */
  readOnly?: boolean;
  /** Classes that its error comes back as, beside the built-in ones. */
  errors?: readonly exceptions.ErrorClass[];
}

/** What the log says of a step that is a model call or a tool call. */
export type About = Partial<Pick<StepFinished, "modelCall" | "tool" | "toolCallId" | "toolArguments">>;

export class StepCall implements Step {
  readonly limit: string;
  readonly readsItsKey: boolean;
  readonly readOnly: boolean;
  #began = 0;

  constructor(
    private readonly journal: Journal,
    private readonly name: string,
    private readonly work: (step: StepContext) => unknown,
    private readonly options: StepOptions & { output?: Schema },
    readonly callers?: Callers,
    readonly about?: About,
  ) {
    checkNames(options, "dependsOn attempts timeoutSeconds retryIf limit readOnly errors output signal");
    const { attempts = 1, timeoutSeconds = 1, limit = "", dependsOn = [], errors = [] } = options;
    checkWhole(attempts, "attempts", 1);
    if (!(timeoutSeconds > 0 && timeoutSeconds <= MAX_TIMEOUT_SECONDS)) {
      throw new RangeError(
        `timeoutSeconds must be above 0 and at most ${MAX_TIMEOUT_SECONDS}, not ${timeoutSeconds}`,
      );
    }
    if (typeof work !== "function") throw new TypeError("a step needs a function: () => ...");
    if (typeof limit !== "string") throw new TypeError("limit must be the name of a [limits.NAME] table");
    if (![dependsOn, errors].every(Array.isArray)) throw new TypeError("dependsOn and errors must be arrays");
    this.limit = limit;
    this.readOnly = options.readOnly === true;
    this.readsItsKey = work.length > 0 && /\bkey\b/.test(String(work));
  }

  attempt(call: Call, permit: Permit, refusal?: Error): Promise<Action> {
    const { traceparent } = this.journal.assignment;
    const work = () => this.#attempt(call, permit, refusal);
    this.#began = performance.now();
    return traceparent ? inSpan(traceparent, call.number, work) : work();
  }

  async #attempt(call: Call, permit: Permit, refusal?: Error): Promise<Action> {
    let value: unknown;
    if (refusal) return this.#finished(exceptions.record(refusal));
    try {
      value = await this.#run(call, permit);
    } catch (thrown) {
      return this.#failed(call, thrown);
    }
    try {
      const { files } = this.journal.host;
      const text = value === undefined ? "" : await files.stored(() => write(plain(value, "value")));
      this.journal.secrets.refuseIn(text, `the value of the step '${this.name}'`);
      const json = LONG_DIGITS.test(text) ? EXACT + text : text;
      this.#load(json);
      return this.#finished({ value: Buffer.from(json) });
    } catch (unstorable) {
      return this.#finished(this.#record(unstorable)); // The work is done, so it is not tried again.
    }
  }

  /** From the record, the first time too. */
  result(outcome: Outcome): unknown {
    const record = answer(outcome, "step");
    if (record.error)
      throw comingFrom(exceptions.rebuild(record, this.options.errors ?? []), { call: outcome.call });
    return this.#load(Buffer.from(record.value).toString());
  }

  async #run(call: Call, permit: Permit): Promise<unknown> {
    const { journal, options } = this;
    const abort = new AbortController();
    const attempt = { call, permit, signal: abort.signal, draws: 0, over: false };
    const step = {
      signal: abort.signal,
      get key() {
        return journal.stepKey(call);
      },
    };
    const cancel = () => abort.abort(call.signal.reason);
    const expire = () =>
      abort.abort(new DOMException(`no result within ${options.timeoutSeconds} s`, "TimeoutError"));
    const timer = options.timeoutSeconds ? setTimeout(expire, options.timeoutSeconds * 1000) : undefined;
    setMaxListeners(0, abort.signal);
    call.signal.addEventListener("abort", cancel);
    try {
      const working = scope.run({ journal, attempt }, async () => await this.work(step));
      return await unlessAborted(working, abort.signal);
    } finally {
      attempt.over = true;
      journal.flushText(call.number);
      clearTimeout(timer);
      call.signal.removeEventListener("abort", cancel);
    }
  }

  #failed(call: Call, thrown: unknown): Action {
    const { attempts = 1, retryIf = () => true } = this.options;
    const record = this.#record(thrown);
    try {
      if (call.signal.aborted || call.failures + 1 >= attempts || !retryIf(thrown))
        return this.#finished(record);
    } catch (faulty) {
      return this.#finished(this.#record(faulty));
    }
    // Jitter spreads a crowd.
    const seconds =
      Math.min(FIRST_BACKOFF_SECONDS * 2 ** call.failures, MAX_BACKOFF_SECONDS) * (1 + Math.random() / 4);
    return action({ case: "retry", value: { error: record.error, after: duration(seconds, "backoff") } });
  }

  #record(thrown: unknown): Pick<StepFinished, "error" | "exception"> {
    return withSecrets(this.journal.secrets, () => exceptions.record(thrown));
  }

  #finished(record: Partial<Pick<StepFinished, "value" | "error" | "exception">>): Action {
    const elapsed = duration((performance.now() - this.#began) / 1000, "elapsed");
    return action({ case: "step", value: { name: this.name, elapsed, ...this.about, ...record } });
  }

  #load(json: string): unknown {
    const data: unknown = json.startsWith(EXACT) ? read(json) : json ? JSON.parse(json) : undefined;
    const value = withFiles(data, json, this.journal.host.files.source);
    return this.options.output ? load(this.options.output, value, "value") : value;
  }
}
