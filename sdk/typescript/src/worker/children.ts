/** Spawns and their results, as an agent's code has them. */

import { create } from "@bufbuild/protobuf";
import { comingFrom } from "../causes.js";
import type { CallOptions } from "../connection.js";
import { refusal, type RuntreeError } from "../errors.js";
import type { Source } from "../file.js";
import { RunResultSchema, RunStatus } from "../gen/runtree/v1/run_pb.js";
import type { SpawnChildrenResponse_Child } from "../gen/runtree/v1/run_service_pb.js";
import { type Result, toResult } from "../results.js";
import { type Options, toRunSpec } from "../specs.js";
import { checkText } from "../values.js";
import type { Agent } from "./agent.js";
import { checkNames } from "./options.js";
import { load, type Schema, toJsonSchema } from "./schemas.js";

/** One child of a batch. An agent with an `input` schema takes its input as `params`. */
export interface ChildSpec<Out = unknown> extends Options {
  agent: string | Agent<never, Out>;
  prompt?: string;
}

/** A child in poll or detach mode. One that was refused has no `runId`, and an `error`. */
export interface Child<Out = unknown> {
  runId: string;
  deduplicated: boolean;
  error?: RuntreeError;
  /** Only for the compiler. */
  readonly types?: Out;
}

export interface ChildResult<Out = unknown> extends Result {
  /** What the agent returned. Reading it throws `WrongState` unless the run completed. */
  readonly value: Out;
}

export type Mode = "wait" | "inline" | "poll" | "detach";

/** What a spawn in this mode gives for each child. */
export type Spawned<M extends Mode, Out> = M extends "poll" | "detach" ? Child<Out> : ChildResult<Out>;

export interface BatchOptions<M extends Mode = Mode> extends CallOptions {
  mode?: M;
  maxConcurrency?: number;
}

export function specOf(agent: string | Agent, input: unknown, options: Options): ChildSpec {
  if (input === undefined) return { ...options, agent };
  if (typeof agent === "string" || !agent.input) return { ...options, agent, prompt: input as string };
  if (options.params)
    throw new TypeError(`the input of ${agent.name} is its params, so give only one of them`);
  return { ...options, agent, params: input as object };
}

export function toChild(spec: ChildSpec) {
  checkNames(
    spec,
    "agent prompt params files tools model outputSchema maxWallSeconds budget labels conversation " +
      "instructions batch idempotencyKey",
  );
  const { agent, prompt = "", params, outputSchema, tools = [], idempotencyKey } = spec;
  if (typeof agent === "function") throw new TypeError("give an agent's name, or what agent() returned");
  if (!Array.isArray(tools)) throw new TypeError("tools must be an array of names");
  const checked = toRunSpec({
    ...spec,
    agent: checkText(typeof agent === "string" ? agent : agent.name, "agent"),
    prompt: checkText(prompt, "prompt"),
    params: params ?? undefined,
    outputSchema: outputSchema && jsonSchemaOf(outputSchema),
  });
  return { spec: checked, idempotencyKey };
}

function jsonSchemaOf(schema: object): object {
  const json = toJsonSchema(schema);
  if (!json) throw refusal("INVALID_FIELD", "its library gives no JSON Schema", "outputSchema");
  return json;
}

export function fromChild(
  child: SpawnChildrenResponse_Child,
  mode: Mode,
  source: Source,
  output?: Schema,
): Child | ChildResult {
  const { childRunId: runId, deduplicated, error: why } = child;
  const error = why && refusal(why.reason, why.message, why.field);
  if (mode === "poll" || mode === "detach") return { runId, deduplicated, error };
  return error ? neverStarted(error, source) : withValue(toResult(child.result!, source), output);
}

/** Stands in a batch's answer for a child that was refused. */
export function neverStarted(error: RuntreeError | undefined, source: Source): ChildResult {
  const failed = create(RunResultSchema, { status: RunStatus.FAILED, stopReason: "error" });
  return withValue({ ...toResult(failed, source), error });
}

export function withValue(result: Result, output?: Schema): ChildResult {
  // Not enumerable, so that a result can be copied and logged.
  return Object.defineProperty(result, "value", { get: () => valueOf(result, output) }) as ChildResult;
}

function valueOf(
  { runId, status, error, truncated, structured, finalText }: Result,
  output?: Schema,
): unknown {
  if (status !== "completed") {
    const state = runId ? `run ${runId} is ${status}` : "the child was refused";
    const why = `${state}, so it has no value${error ? `: ${error.message}` : ""}`;
    throw comingFrom(refusal("NOT_COMPLETED", why), { childRunId: runId });
  }
  if (truncated) throw refusal("TOO_LARGE", `the value of run ${runId} was left out of a large batch`);
  if (!output) return structured === undefined ? finalText : structured;
  return load(output, structured === undefined ? finalText || undefined : structured, "value");
}
