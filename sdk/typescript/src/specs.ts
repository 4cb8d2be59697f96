/** What to run, as callers write it. */

import type { MessageInitShape } from "@bufbuild/protobuf";
import { type Duration, durationFromMs } from "@bufbuild/protobuf/wkt";

import { refusal } from "./errors.js";
import { type File, toReferences } from "./file.js";
import { type BudgetSchema, ReturnWhen, type RunSpecSchema, SpawnMode } from "./gen/runtree/v1/run_pb.js";
import { objectPayload } from "./values.js";

export interface Budget {
  maxTokens?: number;
  maxCostMicros?: number;
  /** When it runs out, ask a person to raise it. */
  ask?: boolean;
}

/** The options of every start and spawn. */
export interface Options {
  params?: object;
  files?: readonly File[];
  tools?: string[];
  model?: string;
  outputSchema?: object;
  maxWallSeconds?: number;
  budget?: Budget;
  labels?: Record<string, string>;
  conversation?: string;
  instructions?: string;
  /** Markdown agents, in the run and below, use their provider's batch API, at half the price. */
  batch?: boolean;
  idempotencyKey?: string;
}

/** One child of a batch. */
export interface Spec extends Options {
  agent: string;
  prompt?: string;
}

export const MODES = {
  wait: SpawnMode.WAIT,
  poll: SpawnMode.POLL,
  detach: SpawnMode.DETACH,
  inline: SpawnMode.INLINE,
};
export const WHENS = { all: ReturnWhen.ALL, any: ReturnWhen.ANY };

export function toRunSpec(spec: Spec): MessageInitShape<typeof RunSpecSchema> {
  const { agent, prompt, tools, model, maxWallSeconds, labels, conversation, instructions, batch } = spec;
  // The API would take it for no list.
  if (tools?.length === 0)
    throw refusal("INVALID_FIELD", "an empty list would allow every tool: name one, or leave it out", "tools");
  return {
    ...{ agent, prompt, tools, model, maxWallSeconds, labels, conversation, instructions, batch },
    paramsPayload: objectPayload(spec.params, "spec.params"),
    files: toReferences(spec.files),
    outputSchemaPayload: objectPayload(spec.outputSchema, "spec.output_schema"),
    budget: toBudget(spec.budget),
  };
}

export function toBudget(budget?: Budget): MessageInitShape<typeof BudgetSchema> | undefined {
  if (!budget) return undefined;
  const { maxTokens = 0, maxCostMicros = 0, ask, ...others } = budget;
  const [misspelt] = Object.keys(others); // It would mean no limit.
  if (misspelt)
    throw refusal("INVALID_FIELD", `use maxTokens, maxCostMicros or ask, not ${misspelt}`, "budget");
  return {
    maxTokens: toInt64(maxTokens, "budget.max_tokens"),
    maxCostMicros: toInt64(maxCostMicros, "budget.max_cost_micros"),
    ask,
  };
}

export function toInt64(number: number | bigint, field: string): bigint {
  if (typeof number === "bigint" || Number.isSafeInteger(number)) return BigInt(number);
  throw refusal("INVALID_FIELD", `must be a whole number, not ${number}`, field);
}

export function toDuration(seconds?: number): Duration | undefined {
  return seconds === undefined || seconds === Infinity
    ? undefined
    : durationFromMs(Math.round(seconds * 1000));
}

/** The enum value for a word. */
export function oneOf<T>(choices: Record<string, T>, word: string, field: string): T {
  if (Object.hasOwn(choices, word)) return choices[word]!;
  throw refusal("INVALID_FIELD", `must be one of ${Object.keys(choices).join(", ")}, not ${word}`, field);
}

/** Not randomUUID, which a page served over plain HTTP lacks. */
export function newKey(): string {
  return crypto.getRandomValues(new BigUint64Array(2)).join("-");
}
