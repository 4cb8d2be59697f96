/** The labels of calls, and the server's answers to them. */

import { comingFrom } from "../causes.js";
import { refusal } from "../errors.js";
import type { Outcome } from "../gen/runtree/v1/action_pb.js";
import { type Answer, Verdict } from "../gen/runtree/v1/talk_pb.js";
import { checkText } from "../values.js";

export function unlessRefused(outcome: Outcome): Outcome {
  if (outcome.kind.case !== "error") return outcome;
  const { reason, message, field } = outcome.kind.value;
  throw comingFrom(refusal(reason, message, field), { call: outcome.call });
}

export function answer<C extends Outcome["kind"]["case"]>({ kind }: Outcome, expected: C) {
  if (kind.case !== expected)
    throw refusal("INTERNAL", `the server answered with ${kind.case}, not ${expected}`);
  return kind.value as (Outcome["kind"] & { case: C })["value"];
}

export function refusalInWords({ verdict, user, comment }: Answer): string {
  if (verdict === Verdict.EXPIRED) return "nobody answered in time";
  return `${user || "somebody"} refused${comment && `: ${comment}`}`;
}

/** For a label. */
export function shortName(text: string, field: string): string {
  return [...checkText(text, field).slice(0, 200)].slice(0, 100).join("");
}
