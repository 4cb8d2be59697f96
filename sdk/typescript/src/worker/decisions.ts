/** A decision, as an agent's code asks for and reads it. The server's built-in agent makes it. */

import type { CallOptions } from "../connection.js";
import { refusal } from "../errors.js";
import type { ChildResult, ChildSpec } from "./children.js";
import { checkNames } from "./options.js";

/** Plain text asks for yes or no. The keys are those of a question's file. */
export type Question =
  | string
  | {
      question: string;
      choices?: readonly string[] | Readonly<Record<string, string>>;
      scale?: readonly [number, number];
      min_confidence?: number;
      calibration?: string;
    };

export interface DecideOptions extends CallOptions {
  minConfidence?: number;
  samples?: number;
  model?: string;
  labels?: Record<string, string>;
}

/** The answer to one question. If it is `byPerson`, only its `value` is not the model's. */
export interface Decision<Value = boolean | string | number> {
  value: Value;
  confidence: number;
  probabilities: Record<string, number>;
  /** Of a scale. */
  mean: number | null;
  source: "logprobs" | "samples";
  calibrated: boolean;
  byPerson: boolean;
  model: string;
  /** A hash of all that a calibration has to have in common with it. */
  basis: string;
}

type ValueOf<Q> = Q extends { choices: infer Choices }
  ? Choices extends readonly string[]
    ? Choices[number]
    : keyof Choices & string
  : Q extends { scale: unknown }
    ? number
    : boolean;

export type Decisions<Questions> = { [Name in keyof Questions]: Decision<ValueOf<Questions[Name]>> };

export function decisionSpec(data: unknown, questions: object, options: DecideOptions): ChildSpec {
  checkNames(options, "minConfidence samples model labels signal");
  const { minConfidence, samples, model, labels } = options;
  const params = { data, questions, min_confidence: minConfidence, samples };
  return { agent: "runtree/decide", params, model, labels };
}

export function readDecisions(result: ChildResult): Record<string, Decision> {
  if (result.error) throw refusal(result.error.reason, result.error.message, result.error.field);
  const sent = Object.entries(result.value as Record<string, Decision & { by_person: boolean }>);
  return Object.fromEntries(
    sent.map(([name, { by_person, ...rest }]) => [name, { ...rest, byPerson: by_person }]),
  );
}
