/** One connection, which the server knows as one worker. Its runs end with it. */

import { Readable } from "node:stream";
import { create, fromBinary, toBinary } from "@bufbuild/protobuf";
import { durationMs } from "@bufbuild/protobuf/wkt";
import { refusal, Unavailable } from "../errors.js";
import * as pb from "../gen/runtree/v1/worker_service_pb.js";
import { type Channel, typed, untilRead } from "./channel.js";
import { RunFiles } from "./files.js";
import { type Mail, type Outlet, WorkerHost } from "./host.js";
import { Limits } from "./limits.js";
import type { Journal } from "./replay/journal.js";
import { Deferred, pause, type Semaphore } from "./waits.js";

// An address that drops packets would otherwise keep the worker from the next one for minutes.
const GREETING_SECONDS = 20;
const MAX_REQUEST_BYTES = 3_500_000;
// An Act that gets no answer is sent again so often, and for so long.
const [REPEAT_SECONDS, PATIENCE_SECONDS] = [0.1, 30];

/** Sends its runs' actions in order, and hands them the server's news. */
export class Line implements Outlet {
  workerId = "";
  validUntil = 0;
  draining = false;
  /** Resolves when it takes no more runs. */
  readonly spent = new Deferred();
  readonly limits: Limits;
  readonly #runs = new Map<string, WorkerHost>();
  readonly #waiting = new Map<WorkerHost, number>();
  readonly #outbox: Mail[] = [];
  readonly #ended = new Deferred();
  readonly #closed = new AbortController();
  #acts = 0n;
  #sending = false;
  #hasNews = false;
  #leaving = false;

  constructor(
    private readonly channel: Channel,
    readonly permits: Semaphore,
    readonly invoke: (journal: Journal) => void,
  ) {
    this.limits = new Limits(channel.rpc, () => this.workerId, this.#ended.reject);
  }

  /** Returns once it has left, and throws if it breaks. */
  async serve(hello: pb.ServeAgentsRequest, onServing: () => void): Promise<void> {
    this.#receive(hello, onServing).catch((error: unknown) => {
      if (!this.#leaving) this.#ended.reject(error); // Else what it has left to send may yet arrive.
    });
    const silent = refusal("UNAVAILABLE", `no answer within ${GREETING_SECONDS} s`);
    const greeting = setTimeout(() => this.workerId || this.#ended.reject(silent), GREETING_SECONDS * 1000);
    try {
      await this.#ended.promise;
    } catch (error) {
      throw typed(error);
    } finally {
      clearTimeout(greeting);
      this.#stopRuns();
      this.#closed.abort();
      this.spent.resolve();
      this.channel.close();
    }
  }

  /** Gives each run back as soon as it has no step in flight, and then leaves. */
  drain(): void {
    if (this.draining) return;
    this.draining = true;
    this.spent.resolve();
    for (const run of this.#runs.values()) this.#drainRun(run);
    this.#ring();
  }

  leave(): void {
    this.#stopRuns();
    this.#leaving = true;
    this.#ring();
  }

  /** Ends without a word to the server. */
  close(): void {
    this.#ended.resolve();
  }

  /** Around a wait for a limit or a secret. The server then lets another run have the capacity. */
  async waiting<T>(run: WorkerHost, wait: () => Promise<T>): Promise<T> {
    this.#waiting.set(run, (this.#waiting.get(run) ?? 0) + 1);
    this.#ring();
    try {
      return await wait();
    } finally {
      const left = this.#waiting.get(run)! - 1;
      if (left) this.#waiting.set(run, left);
      else this.#waiting.delete(run);
    }
  }

  filesOf(journal: Journal): RunFiles {
    const holder = { runId: journal.assignment.runId, workerId: this.workerId };
    return new RunFiles(journal, this.channel.runs, holder);
  }

  post(mail: Mail): void {
    this.#outbox.push(mail);
    this.#ring();
  }

  async getSecret({ runId, claim }: WorkerHost, name: string, during: number): Promise<string | undefined> {
    const request = { workerId: this.workerId, runId, attempt: claim, name, during };
    return (await this.channel.rpc.getSecret(request, { signal: this.#closed.signal })).value;
  }

  async #receive(hello: pb.ServeAgentsRequest, onServing: () => void): Promise<never> {
    const parts: Uint8Array[] = [];
    for await (const message of this.channel.rpc.serveAgents(hello, { signal: this.#closed.signal })) {
      if (this.#closed.signal.aborted) break;
      if (message.workerId) {
        this.workerId = message.workerId;
        this.#beat(durationMs(message.lease!)).catch(this.#ended.reject);
        onServing();
      }
      if (message.draining) this.drain();
      if (message.part.length) parts.push(message.part);
      if (message.lastPart)
        message.updates.push(fromBinary(pb.RunUpdateSchema, Buffer.concat(parts.splice(0))));
      if (!this.#leaving) for (const update of message.updates) this.#apply(update);
    }
    throw refusal("UNAVAILABLE", "the server ended the stream");
  }

  #apply(update: pb.RunUpdate): void {
    let run = this.#runs.get(update.runId);
    if (!run) {
      this.#runs.set(update.runId, (run = new WorkerHost(this, update.runId, update.attempt)));
      if (this.draining) return this.#drainRun(run); // It was on its way, or has been given back.
    }
    if (update.kind.case !== "dropped") return run.hear(update);
    this.#runs.delete(run.runId);
    run.stop();
    if (this.draining) this.#ring();
  }

  #drainRun(run: WorkerHost): void {
    run.drain(() => {
      if (this.#runs.get(run.runId) !== run) return;
      this.#runs.delete(run.runId);
      run.stop();
      this.#outbox.push({ run, bytes: 0 });
      this.#ring();
    });
  }

  #ring(): void {
    this.#hasNews = true;
    if (!this.#sending) this.#send().catch(this.#ended.reject);
  }

  /** One request at a time, so that each run's actions stay in order. */
  async #send(): Promise<void> {
    this.#sending = true;
    while (this.#hasNews) {
      await new Promise(setImmediate); // What is posted together goes together.
      this.#leaving ||= this.draining && !this.#runs.size;
      if (!this.workerId) return this.#ended.resolve(); // It is leaving before it has arrived.
      const mail = this.#takeMail();
      this.#hasNews = this.#outbox.length > 0;
      const runs = byRun(mail, ++this.#acts);
      const request = { ...this.#request(), runs, leaving: this.#leaving && !this.#hasNews };
      const isLarge = mail.some(({ bytes }) => bytes > MAX_REQUEST_BYTES);
      const response = await this.#act(create(pb.ActRequestSchema, request), isLarge);
      for (const { answer } of mail) answer?.(response);
      if (request.leaving) return this.#ended.resolve();
    }
    this.#sending = false;
  }

  /** A load balancer may give it to a replica that is going away, while the stream's own is well. */
  async #act(request: pb.ActRequest, inParts: boolean): Promise<pb.ActResponse> {
    for (let deadline; ; await pause(REPEAT_SECONDS, this.#closed.signal)) {
      try {
        return await untilRead(() => this.#actOnce(request, inParts));
      } catch (error) {
        deadline ??= performance.now() + PATIENCE_SECONDS * 1000;
        if (!(typed(error) instanceof Unavailable) || performance.now() > deadline) throw error;
      }
      for (const run of request.runs) run.repeated = true;
    }
  }

  async #actOnce(request: pb.ActRequest, inParts: boolean): Promise<pb.ActResponse> {
    const options = { signal: this.#closed.signal };
    if (!inParts) return this.channel.rpc.act(request, options);
    const whole = toBinary(pb.ActRequestSchema, request);
    const parts = [];
    for (let at = 0; at < whole.length; at += MAX_REQUEST_BYTES)
      parts.push({ parts: [whole.subarray(at, at + MAX_REQUEST_BYTES)] });
    return (await this.channel.rpc.actInParts(Readable.from(parts), options)).response!;
  }

  #takeMail(): Mail[] {
    let size = 0;
    const first = this.#outbox.findIndex(({ bytes }, n) => (size += bytes + 64) > MAX_REQUEST_BYTES && n > 0);
    return this.#outbox.splice(0, first < 0 ? Infinity : first);
  }

  #request() {
    const { workerId, draining } = this;
    return { workerId, draining, waitingRuns: this.#waiting.size };
  }

  async #beat(leaseMs: number): Promise<never> {
    const { signal } = this.#closed;
    for (;;) {
      const asked = performance.now();
      const options = { signal, timeoutMs: Math.ceil(leaseMs) };
      // It does not wait: a load balancer may give this one to a replica that is frozen.
      untilRead(() => this.channel.rpc.act(this.#request(), options)).then(
        () => (this.validUntil = Math.max(this.validUntil, asked + leaseMs * 0.9)),
        () => {}, // If it lasts, the server ends the stream.
      );
      await pause(leaseMs / 5000, signal);
    }
  }

  #stopRuns(): void {
    const runs = [...this.#runs.values()];
    this.#runs.clear();
    for (const run of runs) run.stop();
  }
}

function byRun(mail: Mail[], number: bigint): pb.ActRequest_Run[] {
  const entries = new Map<WorkerHost, pb.ActRequest_Run>();
  for (const { run, action } of mail) {
    const entry =
      entries.get(run) ?? create(pb.ActRequest_RunSchema, { runId: run.runId, attempt: run.claim, number });
    entries.set(run, entry);
    if (action) entry.actions.push(action);
    else entry.leaving = true;
  }
  return [...entries.values()];
}
