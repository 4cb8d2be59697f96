// Figures and times as people read them.

import type { Error as Fault, Estimate } from "v1/run_pb";
import type { Usage } from "../data/values";

type Amount = number | bigint;

export const count = (value: Amount) => value.toLocaleString("en-US");
export const plural = (n: number, one: string, many = `${one}s`) => `${count(n)} ${n === 1 ? one : many}`;
export const words = (name: string) => name.replace(/[A-Z]/g, (c) => ` ${c.toLowerCase()}`).replaceAll("_", " ");
// A step's reason is its exception's class, after its module.
export const fault = (error?: Fault) =>
  [error?.reason.replace(/^builtins:/, ""), error?.message].filter(Boolean).join(": ");

const compact = new Intl.NumberFormat("en-US", { notation: "compact", maximumFractionDigits: 1 });
export const short = (value: Amount) => compact.format(value);

export function dollars(micros: Amount) {
  const value = Number(micros) / 1e6;
  return `$${value.toFixed(value === 0 || value >= 1 ? 2 : value >= 0.0001 ? 4 : 6)}`;
}

const mark = (usage?: Usage) => (usage?.costIncomplete ? "≥" : usage?.estimated ? "~" : "");
export const cost = (usage?: Usage) => mark(usage) + dollars(usage?.costMicros ?? 0);
export const costIfAny = (usage?: Usage) => (usage?.costMicros || mark(usage) ? cost(usage) : "");

export function duration(ms: number) {
  const s = Math.floor(ms / 1000);
  if (ms < 999.5) return `${Math.max(0, Math.round(ms))} ms`;
  if (s < 60) return `${(ms / 1000).toFixed(1)} s`;
  if (s < 3600) return `${Math.floor(s / 60)} min${s % 60 ? ` ${s % 60} s` : ""}`;
  const minutes = Math.floor(s / 60) % 60;
  return `${Math.floor(s / 3600)} h${minutes ? ` ${minutes} min` : ""}`;
}

const MINUTE = { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", hourCycle: "h23" } as const;
const thisYear = new Intl.DateTimeFormat(undefined, { ...MINUTE, second: "2-digit" });
const anyYear = new Intl.DateTimeFormat(undefined, { ...MINUTE, year: "numeric" });

/** In the reader's zone. */
export const when = (time: number) =>
  (new Date(time).getFullYear() === new Date().getFullYear() ? thisYear : anyYear).format(time);

const zoned = new Map<string, Intl.DateTimeFormat>();

/** With its year and zone. A zone that the browser does not know gives way to UTC. */
export function whenIn(time: number, timeZone: string, withSeconds = false): string {
  const [key, second] = withSeconds ? [`${timeZone} s`, "2-digit" as const] : [timeZone];
  const options = { ...MINUTE, second, year: "numeric", timeZone, timeZoneName: "short" } as const;
  try {
    if (!zoned.has(key)) zoned.set(key, new Intl.DateTimeFormat(undefined, options));
  } catch {
    return whenIn(time, "UTC", withSeconds);
  }
  return zoned.get(key)!.format(time);
}

export const json = (value: unknown) => JSON.stringify(value, null, 2);

export function estimate(expected?: Estimate) {
  if (!expected) return "";
  const { children, wallSeconds, tokens, costMicros, upperBound, costIncomplete } = expected;
  const bound = upperBound ? "at most" : "about";
  const facts = [plural(children, "child", "children"), `${bound} ${duration(1000 * wallSeconds)}`];
  if (tokens) facts.push(`${costIncomplete ? "at least" : bound} ${short(tokens)} tokens`);
  if (costMicros) facts.push(`${costIncomplete ? "at least" : bound} ${dollars(costMicros)}`);
  else if (costIncomplete) facts.push("cost unknown");
  return facts.join(" · ");
}

/** A run's place in its tree, such as ".2.1". */
export const place = (runId: string) => runId.replace(/^[^.]*/, "");

export function reuse({ runs, calls, saved }: { runs: number; calls: number; saved?: Usage }) {
  const what = `${plural(runs, "run")} and ${plural(calls, "call")}`;
  const tokens = (saved?.inputTokens ?? 0n) + (saved?.outputTokens ?? 0n);
  return tokens || costIfAny(saved) ? `${what}, which saved ${count(tokens)} tokens and ${cost(saved)}` : what;
}

export function bytes(size: Amount) {
  const power = Math.min(3, Math.floor(Math.log2(Math.max(1, Number(size))) / 10));
  if (!power) return plural(Number(size), "byte");
  return `${(Number(size) / 1024 ** power).toFixed(1)} ${"KMG"[power - 1]}iB`;
}

/** A name without the characters that would hide or reorder its others. */
export const visible = (name: string) => name.replace(/[\p{Cc}\p{Bidi_Control}]/gu, "\ufffd");

/** JSON, or its beginning, on several lines. It is not parsed, so that no number is rounded. */
export function indented(text: string) {
  let depth = 0;
  const line = (change: number) => `\n${"  ".repeat(Math.min(Math.max((depth += change), 0), 20))}`;
  return text.replace(/"[^"\\]*(?:\\.[^"\\]*)*(?:"|\\?$)|\[\]|\{\}|[[\]{}]|[,:] ?/gs, (token) => {
    if (token === "[" || token === "{") return token + line(1);
    if (token === "]" || token === "}") return line(-1) + token;
    return token[0] === "," ? `,${line(0)}` : token[0] === ":" ? ": " : token;
  });
}

/** Empty if the cost is the plain price. */
export function savings({ costMicros, plainCostMicros, cachedTokens }: Usage) {
  if (!plainCostMicros || plainCostMicros === costMicros) return "";
  const saved = plainCostMicros - costMicros;
  const change = saved > 0 ? `saved ${dollars(saved)} on` : `added ${dollars(-saved)} to`;
  const cached = cachedTokens ? ` ${count(cachedTokens)} tokens were read from a cache.` : "";
  return `Caches and batches ${change} the plain price of ${dollars(plainCostMicros)}.${cached}`;
}

/** Such as "read × 3, refund". */
export function tally(names: string[]) {
  const counts = new Map<string, number>();
  for (const name of names) counts.set(name, (counts.get(name) ?? 0) + 1);
  return [...counts].map(([name, n]) => (n > 1 ? `${name} × ${count(n)}` : name)).join(", ");
}
