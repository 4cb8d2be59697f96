/** A worker as one run's host. */

import { toBinary } from "@bufbuild/protobuf";
import { AccessDenied, refusal, RuntreeError, Unavailable } from "../errors.js";
import { type Action, ActionSchema, type Grant } from "../gen/runtree/v1/action_pb.js";
import type { ActResponse, RecordedCall, RunUpdate } from "../gen/runtree/v1/worker_service_pb.js";
import { typed } from "./channel.js";
import type { RunFiles } from "./files.js";
import type { Limits } from "./limits.js";
import { QueueTime } from "./queue-time.js";
import { action, type Call, type Host, type Wait } from "./replay/call.js";
import { describe } from "./replay/exceptions.js";
import { Journal } from "./replay/journal.js";
import { Deferred, type Hold, pause, Permit, type Semaphore, unlessAborted } from "./waits.js";

// The most that a worker sends for one call: a spawn at the highest max_batch_bytes, and its label.
const MAX_ACTION_BYTES = 257 * 1024 * 1024;
// An admission that came with the run's news is as good as an answer for this long.
const ADMISSION_MS = 100;
// How often a step asks again for room in a budget.
const [FIRST_POLL_SECONDS, MAX_POLL_SECONDS] = [0.02, 0.5];

export interface Mail {
  run: WorkerHost;
  /** With none, the run is given back. */
  action?: Action;
  bytes: number;
  /** Gets the response to the request that the action went in. */
  answer?: (response: ActResponse) => void;
}

/** What a run needs of its line to the server. */
export interface Outlet {
  readonly validUntil: number;
  readonly limits: Limits;
  readonly permits: Semaphore;
  readonly invoke: (journal: Journal) => void;
  waiting<T>(run: WorkerHost, wait: () => Promise<T>): Promise<T>;
  filesOf(journal: Journal): RunFiles;
  post(mail: Mail): void;
  getSecret(run: WorkerHost, name: string, during: number): Promise<string | undefined>;
}

/** One claim of one run. */
export class WorkerHost implements Host {
  readonly #recorded: RecordedCall[] = [];
  readonly #originals: RecordedCall[] = [];
  files!: RunFiles;
  #journal?: Journal;
  #queueTime?: QueueTime;
  #admittedUntil = 0;
  #unheard = false; // It has sent something that the server's latest news may not reflect.
  #resumed = new Deferred();
  #flights = 0;
  #onDrained?: () => void;

  constructor(
    private readonly line: Outlet,
    readonly runId: string,
    readonly claim: number,
  ) {}

  hear(update: RunUpdate): void {
    this.#admittedUntil = update.admitted && !this.#unheard ? performance.now() + ADMISSION_MS : 0;
    switch (update.kind.case) {
      case "recorded":
        return void this.#recorded.push(update.kind.value);
      case "original":
        return void this.#originals.push(update.kind.value);
      case "assigned": {
        const journal = (this.#journal = new Journal(update, this.#recorded, this.#originals, this));
        this.#queueTime = new QueueTime(update.kind.value.maxWallSeconds ?? 0, (each) => journal.send(each));
        this.files = this.line.filesOf(journal);
        return this.line.invoke(journal);
      }
      case "outcome":
        return this.#journal?.receive(update.kind.value);
      case "resumed":
        this.reconsider();
    }
  }

  reconsider(): void {
    this.#resumed.resolve();
    this.#resumed = new Deferred();
  }

  send(each: Action, alone: boolean): void {
    const kind = each.kind.case;
    if (kind !== "text") {
      // A lone branch now waits for its call's outcome, which will reflect all that it has sent.
      this.#unheard = !alone || !each.call || kind === "cancel" || kind === "draw";
      this.#admittedUntil = 0;
    }
    this.#post(each);
  }

  async attempt(call: Call, body: Parameters<Host["attempt"]>[1]): Promise<void> {
    const [{ signal }, { limit }] = [call, call.step!];
    for (;;) {
      const [resumed, permit] = [this.#resumed.promise, new Permit(this.line.permits)];
      const endWait = limit || !this.line.permits.hasRoom ? this.#queueTime!.begin() : undefined;
      let held: Hold | undefined, refused: RuntreeError | undefined;
      try {
        const hold = limit ? await this.#hold(limit, signal) : undefined;
        [held, refused] = hold instanceof RuntreeError ? [undefined, hold] : [hold, undefined];
        const again = (until: AbortSignal) => this.line.limits.hold(limit, this.#journal!.assignment, () => true, until);
        if (held) permit.limit = { held, take: (until) => this.line.waiting(this, () => again(until)) };
        await permit.hold(signal);
        endWait?.();
        if (!this.#onDrained && (await this.#isAdmitted(call))) {
          // After a freeze, another worker may have the run: wait until the server says otherwise.
          while (performance.now() > this.line.validUntil) await pause(0.02, signal);
          signal.throwIfAborted();
          if (!this.#onDrained) {
            held?.start();
            return await this.#inFlight(() => body(permit, refused));
          }
        }
      } finally {
        endWait?.();
        permit.end();
      }
      await unlessAborted(resumed, signal);
    }
  }

  async reserve(reserve: Action, permit: Permit, signal: AbortSignal): Promise<Grant> {
    const id = reserve.kind.case === "reserve" && reserve.kind.value.id;
    for (let seconds = FIRST_POLL_SECONDS; ; seconds = Math.min(2 * seconds, MAX_POLL_SECONDS)) {
      const grant = (await this.#ask(reserve, signal)).grants.find((each) => each.id === id);
      if (grant?.granted || grant?.error) {
        await permit.hold(signal);
        return grant;
      }
      permit.giveUp();
      await pause(seconds, signal);
    }
  }

  async findSecret(name: string, during: number, signal: AbortSignal): Promise<string | Wait> {
    const resumed = this.#resumed.promise;
    const wait: Wait = (until) => this.line.waiting(this, () => unlessAborted(resumed, until));
    for (;;) {
      try {
        return (await unlessAborted(this.line.getSecret(this, name, during), signal)) ?? wait;
      } catch (thrown) {
        signal.throwIfAborted();
        const error = typed(thrown);
        // The code must not see what is about the worker. If that lasts, the run is dropped.
        if (!(error instanceof Unavailable || error instanceof AccessDenied || error.reason === "CLAIM_LOST"))
          throw error;
      }
      await pause(MAX_POLL_SECONDS, signal).catch(() => signal.throwIfAborted());
    }
  }

  /** Starts no more steps, and calls back once none is in flight. */
  drain(onDrained: () => void): void {
    this.#onDrained = onDrained;
    if (!this.#flights) onDrained();
  }

  stop(): void {
    this.#journal?.close();
  }

  async #inFlight(body: () => Promise<void>): Promise<void> {
    this.#flights++;
    try {
      await body();
    } finally {
      if (!--this.#flights) this.#onDrained?.();
    }
  }

  /** Gives the error if the server knows no such limit. */
  #hold(limit: string, signal: AbortSignal): Promise<Hold | RuntreeError> {
    return this.line.waiting(this, async () => {
      try {
        return await this.line.limits.hold(limit, this.#journal!.assignment, () => !this.#onDrained, signal);
      } catch (error) {
        if (error instanceof RuntreeError && !signal.aborted) return error;
        throw error;
      } finally {
        this.#admittedUntil = 0; // The run may have been paused meanwhile.
      }
    });
  }

  async #isAdmitted(call: Call): Promise<boolean> {
    if (performance.now() < this.#admittedUntil) return true;
    const asking = action({ case: call.cleansUp ? "cleanupAttempt" : "attempt", value: call.number });
    const response = await this.#ask(asking, call.signal);
    return !response.lostRunIds.includes(this.runId) && !response.haltedRunIds.includes(this.runId);
  }

  #ask(question: Action, signal: AbortSignal): Promise<ActResponse> {
    return unlessAborted(new Promise<ActResponse>((answer) => this.#post(question, answer)), signal);
  }

  /** What cannot be sent fails its own run here, or it would break the request that all runs share. */
  #post(each: Action, answer?: Mail["answer"]): void {
    try {
      const bytes = toBinary(ActionSchema, each).length;
      if (bytes > MAX_ACTION_BYTES)
        throw refusal("TOO_LARGE", `a worker cannot send ${bytes.toLocaleString("en")} bytes at once`);
      this.line.post({ run: this, action: each, bytes, answer });
    } catch (error) {
      this.#post(action({ case: "finish", value: { error: describe(error) } }));
    }
  }
}
