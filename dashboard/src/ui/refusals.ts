// The server's refusals, in the page's own words for things.

import { toRefusal } from "../data/server";

const NAMES: Record<string, string> = {
  "spec.params": "Params",
  "spec.budget.max_cost_micros": "Cost budget",
  "spec.budget.max_tokens": "Token budget",
  "budget.max_cost_micros": "Cost budget",
  "budget.max_tokens": "Token budget",
  "spec.max_wall_seconds": "Wall limit",
  max_wall_seconds: "Wall limit",
};
// Fields that the page fills in by itself, or that stand for all that was typed.
const UNNAMED = /^(\w+_id|value|approve|idempotency_key)$/;
// A request's field, with a path into it, as a refusal begins.
const FIELD = /^([a-z_]+(?:[.[].*?)?): (.*)$/s;

function nameOf(field: string) {
  if (UNNAMED.test(field)) return "";
  const path = /^(?:spec\.params|value)([.[].*)/s.exec(field)?.[1];
  if (!path) return NAMES[field] ?? field.replace(/^spec\./, "").replaceAll("_", " ");
  const steps = [...path.matchAll(/\.([^.[]+)|\[(\d+)\]|\['(.*?)'\]/gs)];
  return steps.map(([, name, index, quoted]) => name ?? quoted ?? `item ${Number(index) + 1}`).join(" › ");
}

/** `what` goes after "Could not". */
export function explain(what: string, error: unknown) {
  const { message, passing } = toRefusal(error);
  if (passing) return `Could not ${what}: ${message} The request may yet take effect, and is safe to repeat.`;
  const [, field = "", why = message] = FIELD.exec(message) ?? [];
  const name = nameOf(field);
  return `Could not ${what}: ${name && `${name}: `}${why}`;
}
