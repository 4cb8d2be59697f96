/** What an agent's code can do. */

import { type JsonObject, toJson } from "@bufbuild/protobuf";
import type { CallOptions } from "../connection.js";
import { refusal } from "../errors.js";
import { File, type Source, withFiles } from "../file.js";
import { type Action, ActionSchema, type Outcome } from "../gen/runtree/v1/action_pb.js";
import { Verdict } from "../gen/runtree/v1/talk_pb.js";
import { inOrder } from "../results.js";
import { MODES, oneOf, type Options, WHENS } from "../specs.js";
import type { Data, DataObject } from "../values.js";
import { checkText, fromPayload, objectPayload, toPayload } from "../values.js";
import type { Agent } from "./agent.js";
import type { BatchOptions, Child, ChildResult, ChildSpec, Mode, Spawned } from "./children.js";
import { fromChild, neverStarted, specOf, toChild, withValue } from "./children.js";
import { ContinueAsNew, NOT_A_ROOT } from "./continuing.js";
import { type DecideOptions, type Decisions, decisionSpec, type Question, readDecisions } from "./decisions.js";
import type { Json } from "./json.js";
import { meteredFetch } from "./metered/fetch.js";
import { checkNames, checkWhole, duration, timeout } from "./options.js";
import { answer, refusalInWords, shortName, unlessRefused } from "./outcomes.js";
import { action, type Kind, PATCH, QUESTION, type Step } from "./replay/call.js";
import * as draws from "./replay/draws.js";
import type { Journal } from "./replay/journal.js";
import { Callers } from "./replay/unwinding.js";
import { isSchema, load, type Schema, toJsonSchema } from "./schemas.js";
import { scope } from "./scope.js";
import { SecretStr } from "./secret.js";
import { StepCall, type StepContext, type StepOptions } from "./steps.js";

export interface Message {
  text: string;
  data?: Data;
  /** A user's name, or the id of a run. */
  sender: string;
  topic: string;
}

interface WaitOptions extends CallOptions {
  timeoutSeconds?: number;
}

/**
 * One run's way to the world. After a crash the code runs again from the top, and each call that is
 * already recorded returns what it returned before. So do all I/O inside `step`.
 */
export class Context {
  readonly runId: string;
  readonly params: DataObject;
  /** Those that the run was given. */
  readonly files: readonly File[];
  readonly tenant: string;
  /** Who started the tree. */
  readonly user: string;
  /** For code outside steps, which a rehearsal runs like any replay. */
  readonly isRehearsal: boolean;
  /** For the OpenAI or Anthropic SDK. Requests that it sends inside a step are held to the budgets. */
  readonly fetch: typeof fetch = meteredFetch;
  /** Whether the code has called `continueAsNew`. */
  isContinuing = false;
  readonly #journal: Journal;
  readonly #patches = new Map<string, Promise<boolean>>();
  readonly #outputs = new Map<string, Schema | undefined>(); // Of each child.
  #state?: { json: string };
  #reports = 0;
  #labelled = { labels: {} as Record<string, string>, number: 0 };
  #timesKept = 0;

  /** The worker makes one for each run. */
  constructor(journal: Journal) {
    const { runId, kind, statePayload, tenant, user } = journal.assignment;
    [this.runId, this.#journal, this.#state] = [runId, journal, statePayload];
    const spec = kind.case === "assigned" ? kind.value : undefined;
    this.params = (this.#valueOf(spec?.paramsPayload) ?? {}) as DataObject;
    this.files = spec?.files.map((file) => File.stored(file, this.#source)) ?? [];
    [this.tenant, this.user] = [tenant, user];
    this.isRehearsal = journal.assignment.rehearsal;
  }

  /**
   * Aborts when the run is stopped or ends, and not when it moves to another worker.
   * Inside a step it aborts with the step, as that has to stop in either case.
   */
  get signal(): AbortSignal {
    const attempt = this.#attempt;
    return attempt ? AbortSignal.any([attempt.signal, this.#journal.closed]) : this.#journal.ended;
  }

  /** Runs `work`, and records what it returns or throws. Its value comes back through JSON, the first time too. */
  step<T>(
    name: string,
    work: (step: StepContext) => unknown,
    options: StepOptions & { output: Schema<T> },
  ): Promise<T>;
  step<T>(name: string, work: (step: StepContext) => T, options?: StepOptions): Promise<Json<Awaited<T>>>;
  async step(
    name: string,
    work: (step: StepContext) => unknown,
    options: StepOptions = {},
  ): Promise<unknown> {
    name = shortName(name, "name");
    const step = new StepCall(this.#journal, name, work, options, new Callers());
    return step.result(await this.#issue(`the step '${name}'`, step, options));
  }

  /** Spawns one child. Throws if it is refused; a child that fails is a result like any other. */
  async spawn<In = string, Out = unknown, M extends Mode = "wait">(
    agent: string | Agent<In, Out>,
    input?: NoInfer<In>,
    options: Options & CallOptions & { mode?: M } = {},
  ): Promise<Spawned<M, Out>> {
    const [child] = await this.spawnMany(agent, [input as In], options);
    if (child!.error && !child!.runId) throw child!.error;
    return child!;
  }

  /**
   * Spawns a batch: one agent with many inputs, or one spec for each child. Refused ones are in the answer.
   * If a cap would refuse any, it starts none and throws `LimitExceeded`.
   */
  spawnMany<In = string, Out = unknown, M extends Mode = "wait">(
    agent: string | Agent<In, Out>,
    inputs: readonly NoInfer<In>[],
    options?: Options & BatchOptions<M>,
  ): Promise<Spawned<M, Out>[]>;
  spawnMany<Out = unknown, M extends Mode = "wait">(
    specs: readonly ChildSpec<Out>[],
    options?: BatchOptions<M>,
  ): Promise<Spawned<M, Out>[]>;
  async spawnMany(first: unknown, second?: unknown, third?: unknown): Promise<(Child | ChildResult)[]> {
    const given = ((Array.isArray(first) ? second : third) ?? {}) as Options & BatchOptions;
    const { mode = "wait", maxConcurrency = 0, signal, ...options } = given;
    if (Array.isArray(first)) checkNames(given, "mode maxConcurrency signal");
    else if (!Array.isArray(second))
      throw new TypeError("spawnMany takes an agent and an array, or an array of specs");
    const specs = Array.isArray(first)
      ? (first as ChildSpec[])
      : (second as unknown[]).map((input) => specOf(first as Agent, input, options));
    if (!specs.length) return [];
    const children = this.#storing(() => specs.map(toChild));
    const value = { children, mode: oneOf(MODES, mode, "mode"), maxConcurrency };
    const names = [...new Set(children.map(({ spec }) => spec.agent))].join(", ");
    const label = `a ${mode} spawn of ${specs.length} (${shortName(names, "agent")})`;
    return answer(await this.#call(label, { case: "spawn", value }, signal), "spawn").children.map(
      (child, n) => {
        const { agent } = specs[n]!;
        this.#outputs.set(child.childRunId, typeof agent === "string" ? undefined : agent.output);
        return fromChild(child, mode, this.#source, this.#outputs.get(child.childRunId));
      },
    );
  }

  /**
   * Waits for children (default: all in poll mode), and returns their results in the order asked.
   * One that has not ended by then has only its `runId` and `status`, and goes on.
   */
  async poll<Out = unknown>(
    children?: readonly Child<Out>[],
    options: WaitOptions & { returnWhen?: "all" | "any" } = {},
  ): Promise<ChildResult<Out>[]> {
    checkNames(options, "timeoutSeconds returnWhen signal");
    const childRunIds = (children ?? []).map((child) => checkText(child.runId, "runId")).filter(Boolean);
    const returnWhen = oneOf(WHENS, options.returnWhen ?? "all", "returnWhen");
    const value = { childRunIds, returnWhen, timeout: timeout(options.timeoutSeconds) };
    let results: ChildResult[] = [];
    if (childRunIds.length || !children) {
      const polled = answer(await this.#call("a poll", { case: "poll", value }, options.signal), "poll");
      const found = inOrder(polled, childRunIds, this.#source);
      results = found.map((each) => withValue(each, this.#outputs.get(each.runId)));
    }
    let next = 0;
    const find = ({ runId, error }: Child) => (runId ? results[next++] : neverStarted(error, this.#source));
    return (children?.map(find) ?? results) as ChildResult<Out>[];
  }

  /** Cancels those of these children that have not ended, and waits until they have cleaned up. */
  async cancel(children: readonly Child[]): Promise<void> {
    const childRunIds = children.map((child) => checkText(child.runId, "runId")).filter(Boolean);
    if (childRunIds.length) await this.#call("a cancel", { case: "cancelChildren", value: { childRunIds } });
  }

  /** Sleeps until a recorded time, so a restart does not start the sleep again. */
  async sleep(options: CallOptions & { seconds: number }): Promise<void> {
    checkNames(options, "seconds signal");
    await this.#call(
      "a sleep",
      { case: "sleep", value: duration(options.seconds, "seconds") },
      options.signal,
    );
  }

  /** The next message on a topic, or undefined at the timeout. If it is cancelled, it consumes nothing. */
  receive(options?: CallOptions & { topic?: string; timeoutSeconds?: undefined }): Promise<Message>;
  receive(options: WaitOptions & { topic?: string }): Promise<Message | undefined>;
  async receive(options: WaitOptions & { topic?: string } = {}): Promise<Message | undefined> {
    checkNames(options, "topic timeoutSeconds signal");
    const { topic = "", timeoutSeconds, signal } = options;
    const value = { topic, timeout: timeout(timeoutSeconds) };
    const { kind } = await this.#call(
      `a receive on '${shortName(topic, "topic")}'`,
      { case: "receive", value },
      signal,
    );
    if (kind.case !== "message") return undefined;
    const { text, dataPayload, sender } = kind.value;
    return { text, data: this.#valueOf(dataPayload), sender, topic };
  }

  /** Sends a message to a live run of the same tree. */
  async send(
    runId: string,
    text = "",
    options: CallOptions & { data?: unknown; topic?: string; interrupt?: boolean } = {},
  ): Promise<void> {
    checkNames(options, "data topic interrupt signal");
    const { topic, interrupt, signal } = options;
    const value = {
      runId: checkText(runId, "runId"),
      text: checkText(text, "text"),
      dataPayload: this.#storing(() => toPayload(options.data, "data")),
      topic,
      interrupt,
    };
    await this.#call("a send", { case: "send", value }, signal);
  }

  /** Asks a person, and returns the value of their answer. A refusal or a timeout throws `Declined`. */
  async ask<T = Data | undefined>(
    text: string,
    options: WaitOptions & { schema?: Schema<T> | JsonObject } = {},
  ): Promise<T> {
    checkNames(options, "schema timeoutSeconds signal");
    const { schema, timeoutSeconds, signal } = options;
    const json = schema && toJsonSchema(schema);
    const value = {
      text: checkText(text, "text"),
      schemaPayload: objectPayload(json, "schema"),
      timeout: timeout(timeoutSeconds),
    };
    const outcome = await this.#call(QUESTION, { case: "ask", value }, signal);
    const said = answer(outcome, "answer");
    if (said.verdict !== Verdict.APPROVED)
      throw refusal(said.verdict === Verdict.EXPIRED ? "NO_ANSWER" : "REFUSED", refusalInWords(said));
    const given = this.#valueOf(said.valuePayload);
    return (schema && isSchema(schema) ? load(schema, given, "value") : given) as T;
  }

  /** Answers each question about the data, with probabilities. Below `minConfidence` a person does. */
  async decide<const Questions extends Record<string, Question>>(
    data: unknown,
    questions: Questions,
    options: DecideOptions = {},
  ): Promise<Decisions<Questions>> {
    const queued = { maxConcurrency: 1, signal: options.signal }; // Not refused, beside many children.
    const [result] = await this.spawnMany([decisionSpec(data, questions, options)], queued);
    return readDecisions(result!) as Decisions<Questions>;
  }

  /** The user's secret, or else the tenant's. If there is none it asks, and waits until one is put. */
  async secret(name: string): Promise<SecretStr> {
    return new SecretStr(name, await this.#journal.secret(checkText(name, "name"), this.#attempt));
  }

  /** Ends the function by throwing, and starts it again with no history: with this input, or else the same. */
  continueAsNew(input?: string | object): Promise<never> {
    if (this.#attempt)
      return Promise.reject(new Error("a step cannot continue as new: return from it, and do so in the agent"));
    if (this.runId.includes(".")) return Promise.reject(refusal("NOT_A_ROOT", NOT_A_ROOT));
    this.isContinuing = true;
    return Promise.reject(new ContinueAsNew(input));
  }

  /** The time. Outside steps it is recorded, so a replay or a retry gets the same. */
  now(): Date {
    return draws.now(this.#journal, this.#attempt);
  }

  /** A random UUID, which is the same on replay and in a retry. */
  uuid(): string {
    return draws.uuid(this.#journal, this.#attempt);
  }

  /** A random number from 0 up to 1, which is the same on replay and in a retry. */
  random(): number {
    return draws.random(this.#journal, this.#attempt);
  }

  /** For changing code under live runs: false for a run that had already passed this point. */
  async patched(name: string): Promise<boolean> {
    this.#refuseInsideStep();
    const [journal, label] = [this.#journal, `${PATCH}'${shortName(name, "name")}'`];
    if (!this.#patches.has(name))
      this.#patches.set(name, journal.isPatched(label, new StepCall(journal, label, () => true, { readOnly: true })));
    return this.#patches.get(name)!;
  }

  /** The text that this run first pinned here, also after a deploy. A retry or a fork pins its own. */
  pin(name: string, text: string): string {
    this.#refuseInsideStep();
    const label = `the pin '${shortName(name, "name")}'`;
    this.#journal.secrets.refuseIn(label + checkText(text, "text"), "a pin");
    return this.#journal.pin(label, text);
  }

  /** Streams text to watchers. It is the run's partial answer if the run is stopped. */
  emit(text: string): void {
    // An attempt that is over has had its text withdrawn, or its step settled.
    if (!this.#attempt?.over) this.#report({ case: "text", value: checkText(text, "text") });
  }

  /** Adds to what the run has spent. */
  reportUsage(usage: { inputTokens?: number; outputTokens?: number; costMicros?: number }): void {
    checkNames(usage, "inputTokens outputTokens costMicros");
    const amounts = Object.entries(usage).map(
      ([name, amount = 0]) => [name, BigInt(checkWhole(amount, name, 0))] as const,
    );
    this.#report({ case: "usage", value: Object.fromEntries(amounts) });
  }

  /** Keeps this share of the run's budget, from 0 to 1, for its own calls. No child can spend it. */
  keepBack(share: number): void {
    this.#refuseInsideStep();
    if (!(typeof share === "number" && share >= 0 && share <= 1))
      throw refusal("INVALID_FIELD", `must be between 0 and 1, not ${String(share)}`, "share");
    this.#journal.report(action({ case: "keepBack", value: { share, number: ++this.#timesKept } }));
  }

  /** A copy of the run's durable state, which its result carries. Change it with `updateState`. */
  get state(): Readonly<DataObject> {
    return (this.#valueOf(this.#state) ?? {}) as DataObject;
  }

  /** Sets keys of the state. One that is set to undefined goes. */
  updateState(changes: object): void {
    this.#refuseInsideStep();
    objectPayload(changes ?? null, "state");
    const state = this.#storing(() => objectPayload({ ...this.state, ...changes }, "state"))!;
    this.#journal.secrets.refuseIn(state.json, "the state");
    this.#state = state;
    this.#report({ case: "statePayload", value: this.#state });
  }

  /** The run's own, and those that it inherits. */
  get labels(): Readonly<Record<string, string>> {
    const { kind } = this.#journal.assignment;
    const all = { ...(kind.case === "assigned" ? kind.value.labels : {}), ...this.#labelled.labels };
    return Object.fromEntries(Object.entries(all).sort(([a], [b]) => (a < b ? -1 : 1)));
  }

  /** Adds or changes labels of the run. Its later usage and later children have them too. */
  label(labels: Record<string, string>): void {
    this.#refuseInsideStep();
    objectPayload(labels ?? null, "labels");
    for (const [name, value] of Object.entries(labels)) {
      this.#journal.secrets.refuseIn(`${checkText(name, "labels")}=${checkText(value, "labels")}`, "a label");
    }
    this.#labelled = { labels: { ...this.#labelled.labels, ...labels }, number: this.#labelled.number + 1 };
    this.#journal.report(action({ case: "label", value: this.#labelled }));
  }

  get #attempt() {
    const current = scope.getStore();
    return current?.journal === this.#journal ? current.attempt : undefined;
  }

  get #source(): Source {
    return this.#journal.host.files.source;
  }

  #valueOf(payload?: { json: string }): Data | undefined {
    return withFiles(fromPayload(payload), payload?.json, this.#source);
  }

  #storing<T>(build: () => T): T {
    this.#refuseInsideStep();
    return this.#journal.host.files.storedSoon(build);
  }

  #call(label: string, kind: Kind, signal?: AbortSignal): Promise<Outcome> {
    const asked = action(kind);
    toJson(ActionSchema, asked); // It refuses a field of the wrong type, which the binary form would convert.
    return this.#issue(label, asked, { signal });
  }

  async #issue(label: string, what: Action | Step, options: StepOptions): Promise<Outcome> {
    this.#refuseInsideStep();
    const { signal } = options;
    if (signal && !(signal instanceof AbortSignal)) throw new TypeError("signal must be an AbortSignal");
    return unlessRefused(await this.#journal.call(label, what, options));
  }

  #report(kind: Kind): void {
    // Replay skips a step's body, so reports made there stay out of the count.
    const during = this.#attempt?.call.number ?? 0;
    this.#journal.report({ ...action(kind), during, report: during ? 0 : ++this.#reports });
  }

  #refuseInsideStep(): void {
    if (this.#attempt)
      throw new Error("a step cannot spawn, poll, sleep, step, talk or set state or labels: replay would skip it");
  }
}
