/** The client, for Node and browsers. */

import type { MessageInitShape } from "@bufbuild/protobuf";

import { type CallOptions, type ClientOptions, Connection } from "./connection.js";
import { refusal } from "./errors.js";
import type { File } from "./file.js";
import type { Agent } from "./gen/runtree/v1/agent_service_pb.js";
import type { Run, RunStatus } from "./gen/runtree/v1/run_pb.js";
import type { RunFilterSchema } from "./gen/runtree/v1/run_service_pb.js";
import type { Secret } from "./gen/runtree/v1/secret_pb.js";
import type { Answer, Question } from "./gen/runtree/v1/talk_pb.js";
import { type GetUsageResponse, UsageGroup } from "./gen/runtree/v1/usage_pb.js";
import { resultOf, RunHandle } from "./handle.js";
import { fromStatus, type Result, type Status } from "./results.js";
import { newKey, oneOf, type Options, toBudget, toDuration, toRunSpec } from "./specs.js";
import { sourceOf, upload, uploading } from "./transfers.js";
import { toPayload } from "./values.js";

export interface StartOptions extends Options, CallOptions {
  idempotencyTtlSeconds?: number;
}

export interface SecretOptions extends CallOptions {
  /** The tenant's, in place of your own. This needs the scope `admin`. */
  forTenant?: boolean;
}

type Filter = Omit<MessageInitShape<typeof RunFilterSchema>, "statuses" | "$typeName"> & {
  statuses?: (Status | RunStatus)[];
};

type Trees = { runIds: string[] } | { filter: Filter };
type JobOptions = { dryRun?: boolean; idempotencyKey?: string } & CallOptions;
type RetryOptions = Pick<Options, "budget" | "model" | "maxWallSeconds"> & { maxConcurrency?: number };

const GROUPS = {
  day: UsageGroup.DAY,
  agent: UsageGroup.AGENT,
  model: UsageGroup.MODEL,
  user: UsageGroup.USER,
  label: UsageGroup.LABEL,
};

/**
 * Talks to the HTTP port of one server, or of any of several replicas.
 * Every start has a key, so a broken call or stream is picked up where it stopped.
 */
export class Client {
  readonly #connection: Connection;

  constructor(url: string | readonly string[], options: ClientOptions = {}) {
    this.#connection = new Connection([url].flat(), options);
  }

  /** Starts a run, or rejoins the one that has the key, and waits for its result. */
  async run(agent: string, prompt = "", options: StartOptions = {}): Promise<Result> {
    const start = { ...(await this.#startRequest(agent, prompt, options)), resultOnly: true };
    let runId = "";
    const messages = this.#connection.stream(async function* (runs) {
      // By id once that is known: the key may expire before the run ends.
      for await (const message of runId ? runs.watchRun({ runId, resultOnly: true }) : runs.startRun(start)) {
        if (message.kind.case === "accepted") runId = message.kind.value.runId;
        yield message;
      }
    }, options.signal);
    return resultOf(this.#connection, messages);
  }

  /** Starts a run, or finds the one that has the key, and returns at once. */
  async start(agent: string, prompt = "", options: StartOptions = {}): Promise<RunHandle> {
    const request = await this.#startRequest(agent, prompt, options);
    const { runId, deduplicated } = await this.#connection.call(
      (runs) => runs.createRun(request),
      options.signal,
    );
    return new RunHandle(this.#connection, runId, deduplicated);
  }

  handle(runId: string): RunHandle {
    return new RunHandle(this.#connection, runId);
  }

  /** Runs, newest first. */
  async *listRuns(
    { statuses = [], ...others }: Filter = {},
    { signal }: CallOptions = {},
  ): AsyncGenerator<Run, void> {
    const filter = { ...others, statuses: statuses.map(fromStatus) };
    let pageToken = "";
    do {
      const page = await this.#connection.call((runs) => runs.listRuns({ filter, pageToken }), signal);
      yield* page.runs;
      pageToken = page.nextPageToken;
    } while (pageToken);
  }

  /** Starts a job that deletes whole trees, or all that one user has. Its result says how much. */
  async deleteRuns(
    what: Trees | { user: string },
    { signal, ...options }: JobOptions = {},
  ): Promise<RunHandle> {
    const request = jobRequest(what, options);
    const { runId, deduplicated } = await this.#connection.call((runs) => runs.deleteRuns(request), signal);
    return new RunHandle(this.#connection, runId, deduplicated);
  }

  /** Starts a job that retries many trees, each once. Its result says how many, and which it could not. */
  async retryRuns(
    what: Trees,
    { signal, budget, ...options }: JobOptions & RetryOptions = {},
  ): Promise<RunHandle> {
    const request = { ...jobRequest(what, options), budget: toBudget(budget) };
    const { runId, deduplicated } = await this.#connection.call((runs) => runs.retryRuns(request), signal);
    return new RunHandle(this.#connection, runId, deduplicated);
  }

  /** Starts a job that cancels many roots. Its result says how many. */
  async cancelRuns(
    what: Trees,
    { signal, ...options }: JobOptions & { includeDetached?: boolean } = {},
  ): Promise<RunHandle> {
    const request = jobRequest(what, options);
    const { runId, deduplicated } = await this.#connection.call((runs) => runs.cancelRuns(request), signal);
    return new RunHandle(this.#connection, runId, deduplicated);
  }

  /** Open questions, oldest first: those of a run and all below it, or all that you may answer. */
  async *listQuestions(runId = "", { signal }: CallOptions = {}): AsyncGenerator<Question, void> {
    let pageToken = "";
    do {
      const page = await this.#connection.call((runs) => runs.listQuestions({ runId, pageToken }), signal);
      yield* page.questions;
      pageToken = page.nextPageToken;
    } while (pageToken);
  }

  /** Answers a question. `value` is what was asked for, a tool's edited arguments, or a new budget. */
  async answer(
    questionId: string,
    answer: ({ approve: boolean; value?: unknown } | { approve?: boolean; value: unknown }) & {
      comment?: string;
    } & CallOptions,
  ): Promise<Answer> {
    const { approve, value, comment, signal } = answer;
    const valuePayload = await uploading(this.#connection, signal, () => toPayload(value, "value"));
    const request = { questionId, approve, valuePayload, comment };
    return (await this.#connection.call((runs) => runs.answerQuestion(request), signal)).answer!;
  }

  /** Sums tokens and cost over UTC days, by default today. `label` names the label to group by. */
  async usage(
    options: {
      groupBy?: (keyof typeof GROUPS)[];
      firstDay?: string;
      lastDay?: string;
      label?: string;
    } & CallOptions = {},
  ): Promise<GetUsageResponse> {
    const { groupBy = [], signal, ...period } = options;
    const request = { ...period, groupBy: groupBy.map((group) => oneOf(GROUPS, group, "group_by")) };
    return this.#connection.call((runs) => runs.getUsage(request), signal);
  }

  /** Stores or replaces a secret. Runs that wait for it go on. */
  async putSecret(name: string, value: string, { forTenant, signal }: SecretOptions = {}): Promise<Secret> {
    return (await this.#connection.call((runs) => runs.putSecret({ name, value, forTenant }), signal)).secret!;
  }

  /** Their names and times. No call gives a value back. */
  async listSecrets({ forTenant, signal }: SecretOptions = {}): Promise<Secret[]> {
    return (await this.#connection.call((runs) => runs.listSecrets({ forTenant }), signal)).secrets;
  }

  /** Whether it was there. */
  async deleteSecret(name: string, { forTenant, signal }: SecretOptions = {}): Promise<boolean> {
    return (await this.#connection.call((runs) => runs.deleteSecret({ name, forTenant }), signal)).existed;
  }

  /** Stores a file for good. One that is only passed to a run needs no call, and goes with its runs. */
  async uploadFile(file: File, { signal }: CallOptions = {}): Promise<File> {
    await upload(this.#connection, file, false, signal);
    return file;
  }

  /** The bytes of a file of yours, or of one that this run's tree names, a piece at a time. */
  readFile(fileId: string, options: { runId?: string } & CallOptions = {}): AsyncIterable<Uint8Array> {
    return sourceOf(this.#connection, options.runId, options.signal)(fileId);
  }

  listAgents({ signal }: CallOptions = {}): Promise<Agent[]> {
    return this.#connection.agents(signal);
  }

  async #startRequest(agent: string, prompt: string, options: StartOptions) {
    return {
      spec: await uploading(this.#connection, options.signal, () => toRunSpec({ ...options, agent, prompt })),
      idempotencyKey: options.idempotencyKey || newKey(),
      idempotencyTtl: toDuration(options.idempotencyTtlSeconds),
    };
  }
}

function jobRequest<O extends JobOptions>(what: Trees | { user: string }, options: O) {
  const filter = "filter" in what ? withoutGaps(what.filter) : undefined;
  return { ...options, ...what, filter, idempotencyKey: options.idempotencyKey || newKey() };
}

/** An empty value would select nothing less, so more would go than was meant. */
function withoutGaps(filter: Filter) {
  for (const [name, value] of Object.entries(filter)) {
    if (name === "retried" && value === false) continue;
    if (!value || (typeof value === "object" && !Object.keys(value).length)) {
      throw refusal("INVALID_FIELD", "is empty: leave it out, or give it a value", `filter.${name}`);
    }
  }
  return { ...filter, statuses: filter.statuses?.map(fromStatus) };
}
