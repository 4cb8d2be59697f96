/** One run on the server. */

import type { MessageInitShape } from "@bufbuild/protobuf";

import type { CallOptions, Connection } from "./connection.js";
import { refusal } from "./errors.js";
import type { RunEvent } from "./gen/runtree/v1/event_pb.js";
import type { RunResult } from "./gen/runtree/v1/run_pb.js";
import type * as rpc from "./gen/runtree/v1/run_service_pb.js";
import { masked } from "./masking.js";
import { inOrder, type Result, toResult } from "./results.js";
import * as specs from "./specs.js";
import { sourceOf, uploading } from "./transfers.js";
import { toPayload } from "./values.js";

type Waiting = MessageInitShape<typeof rpc.WaitForChildrenRequestSchema>["kind"];
type With<T> = T & CallOptions;

export class RunHandle {
  readonly #connection: Connection;

  /** Handles come from a `Client`. */
  constructor(
    connection: Connection,
    readonly runId: string,
    /** Its start found it already there. */
    readonly deduplicated = false,
  ) {
    this.#connection = connection;
  }

  /** Waits for the run's end. */
  result({ signal }: CallOptions = {}): Promise<Result> {
    const request = { runId: this.runId, resultOnly: true };
    return resultOf(
      this.#connection,
      this.#connection.stream((runs) => runs.watchRun(request), signal),
    );
  }

  /** Past events, then live ones, each exactly once, to the run's end. Large values come if asked for. */
  async *events(
    options: With<{
      afterSequence?: number | bigint;
      includeDescendants?: boolean;
      includeValues?: boolean;
      includeStepValues?: boolean;
    }> = {},
  ): AsyncGenerator<RunEvent, void> {
    const { afterSequence = 0, includeDescendants, includeValues, includeStepValues, signal } = options;
    const request = {
      runId: this.runId,
      includeDescendants,
      includeValues,
      includeStepValues,
      afterSequence: specs.toInt64(afterSequence, "after_sequence"),
    };
    for await (const { kind } of this.#connection.stream((runs) => runs.watchRun(request), signal)) {
      if (kind.case !== "event") continue;
      request.afterSequence = kind.value.sequence;
      yield kind.value;
    }
  }

  async get(
    options: With<{ includeDescendants?: boolean; asOfSequence?: number | bigint }> = {},
  ): Promise<rpc.GetRunResponse> {
    const { asOfSequence = 0, includeDescendants, signal } = options;
    const request = {
      runId: this.runId,
      includeDescendants,
      asOfSequence: specs.toInt64(asOfSequence, "as_of_sequence"),
    };
    return this.#connection.call((runs) => runs.getRun(request), signal);
  }

  /** What the run's tree has changed in its sandbox, as a patch for `git apply`. */
  async diff(options: With<{ asOfSequence?: number | bigint }> = {}): Promise<Uint8Array> {
    const { asOfSequence = 0, signal } = options;
    const request = { runId: this.runId, asOfSequence: specs.toInt64(asOfSequence, "as_of_sequence") };
    const pieces: Uint8Array<ArrayBuffer>[] = [];
    const stream = this.#connection.stream((runs) => {
      pieces.length = 0; // The files may have changed since a stream broke.
      return runs.getDiff(request);
    }, signal);
    for await (const { patch } of stream) pieces.push(new Uint8Array(patch));
    return new Uint8Array(await new Blob(pieces).arrayBuffer());
  }

  async cancel({ includeDetached, signal }: With<{ includeDetached?: boolean }> = {}): Promise<Result> {
    const request = { runId: this.runId, includeDetached };
    const { result } = await this.#connection.call((runs) => runs.cancelRun(request), signal);
    return toResult(result!, sourceOf(this.#connection, this.runId));
  }

  async pause({ signal }: CallOptions = {}): Promise<void> {
    await this.#connection.call((runs) => runs.pauseRun({ runId: this.runId }), signal);
  }

  async resume({ signal }: CallOptions = {}): Promise<void> {
    await this.#connection.call((runs) => runs.resumeRun({ runId: this.runId }), signal);
  }

  /**
   * Starts a new tree that reuses this one's work: all of it, or what had settled by `atSequence`.
   * A `rehearsal` makes the model calls anew, takes all else from the record, and has no effect.
   */
  async fork(
    options: With<
      { atSequence?: number | bigint; rehearsal?: boolean } & Pick<
        specs.Options,
        "budget" | "model" | "maxWallSeconds" | "idempotencyKey"
      >
    > = {},
  ): Promise<RunHandle> {
    const request = {
      runId: this.runId,
      atSequence: specs.toInt64(options.atSequence ?? 0, "at_sequence"),
      budget: specs.toBudget(options.budget),
      model: options.model,
      rehearsal: options.rehearsal,
      maxWallSeconds: options.maxWallSeconds,
      idempotencyKey: options.idempotencyKey || specs.newKey(),
    };
    const { runId, deduplicated } = await this.#connection.call(
      (runs) => runs.forkRun(request),
      options.signal,
    );
    return new RunHandle(this.#connection, runId, deduplicated);
  }

  /** Sends the run a message, once however often the call has to be retried. */
  async send(
    text = "",
    options: With<{ data?: unknown; topic?: string; interrupt?: boolean; idempotencyKey?: string }> = {},
  ): Promise<rpc.SendMessageResponse> {
    const request = {
      runId: this.runId,
      text,
      dataPayload: await uploading(this.#connection, options.signal, () => toPayload(options.data, "data")),
      topic: options.topic,
      interrupt: options.interrupt,
      idempotencyKey: options.idempotencyKey || specs.newKey(),
    };
    return this.#connection.call((runs) => runs.sendMessage(request), options.signal);
  }

  /** For a run of the agent `external`: spawns a batch of children. */
  async spawn(
    children: readonly specs.Spec[],
    options: With<{
      mode?: keyof typeof specs.MODES;
      maxConcurrency?: number;
      dryRun?: boolean;
      requestId?: string;
    }> = {},
  ): Promise<rpc.SpawnChildrenResponse> {
    const { mode = "wait", maxConcurrency, dryRun, signal } = options;
    const request = {
      runId: this.runId,
      children: await uploading(this.#connection, signal, () =>
        children.map((spec) => ({ spec: specs.toRunSpec(spec), idempotencyKey: spec.idempotencyKey })),
      ),
      mode: specs.oneOf(specs.MODES, mode, "mode"),
      maxConcurrency,
      dryRun,
      requestId: options.requestId || specs.newKey(),
    };
    const response = await this.#wait("spawn", () => ({ case: "spawn", value: request }), signal);
    for (const child of response.children) child.result &&= await this.#whole(child.result, signal);
    return response;
  }

  /** For a run of the agent `external`: collects children, by default all those in poll mode. */
  async poll(
    runIds: readonly string[] = [],
    options: With<{ timeoutSeconds?: number; returnWhen?: keyof typeof specs.WHENS }> = {},
  ): Promise<Result[]> {
    const { timeoutSeconds = Infinity, returnWhen = "all", signal } = options;
    const request = {
      runId: this.runId,
      childRunIds: [...runIds],
      returnWhen: specs.oneOf(specs.WHENS, returnWhen, "return_when"),
    };
    const deadline = performance.now() / 1000 + timeoutSeconds;
    const left = () => specs.toDuration(Math.max(deadline - performance.now() / 1000, 0));
    const response = await this.#wait(
      "poll",
      () => ({ case: "poll", value: { ...request, timeout: left() } }),
      signal,
    );
    for (const [n, result] of response.results.entries())
      response.results[n] = await this.#whole(result, signal);
    return inOrder(response, runIds, sourceOf(this.#connection, this.runId));
  }

  /** For a run of the agent `external`: gives it its answer, or fails it. */
  async finish(
    finalText = "",
    options: With<{ structured?: unknown; error?: string }> = {},
  ): Promise<Result> {
    const request = {
      runId: this.runId,
      finalText,
      structuredPayload: await uploading(this.#connection, options.signal, () =>
        toPayload(options.structured, "structured"),
      ),
      error: options.error ? { message: masked(options.error) } : undefined,
    };
    const { result } = await this.#connection.call((runs) => runs.finishRun(request), options.signal);
    return toResult(result!, sourceOf(this.#connection, this.runId));
  }

  /** On a stream, since a load balancer would cut a call that stays quiet. `ask` gives each try's request. */
  async #wait<C extends "spawn" | "poll">(kind: C, ask: () => Waiting & { case: C }, signal?: AbortSignal) {
    const messages = this.#connection.stream((runs) => runs.waitForChildren({ kind: ask() }), signal);
    return (await lastOf(messages, kind)) as (rpc.WaitForChildrenResponse["kind"] & { case: C })["value"];
  }

  /** Fetches one that was left out of a large batch. */
  async #whole(result: RunResult, signal?: AbortSignal): Promise<RunResult> {
    if (!result.truncated) return result;
    return (await this.#connection.call((runs) => runs.getRun({ runId: result.runId }), signal)).result!;
  }
}

export async function resultOf(
  connection: Connection,
  messages: AsyncIterable<rpc.StartRunResponse | rpc.WatchRunResponse>,
): Promise<Result> {
  const result = (await lastOf(messages, "result")) as RunResult;
  return toResult(result, sourceOf(connection, result.runId));
}

async function lastOf(messages: AsyncIterable<{ kind: { case?: string; value?: unknown } }>, wanted: string) {
  let found: unknown;
  // To the stream's end, or its connection could not be used again.
  for await (const { kind } of messages) if (kind.case === wanted) found = kind.value;
  if (!found) throw refusal("INTERNAL", `the stream ended without a ${wanted}`);
  return found;
}
