// Protobuf's values as JavaScript's.

import type { JsonObject, JsonValue } from "@bufbuild/protobuf";
import type { Duration, Timestamp, Value } from "@bufbuild/protobuf/wkt";
import type { Payload } from "v1/payload_pb";
import { RunStatus } from "v1/run_pb";

export const ms = (time?: Timestamp | Duration) => (time ? Number(time.seconds) * 1000 + time.nanos / 1e6 : 0);

const statusNames: string[] = [];
export const statusOf = (status: RunStatus) => (statusNames[status] ??= (RunStatus[status] ?? "unknown").toLowerCase());

export const rootOf = (runId: string) => runId.replace(/[.:].*/s, "");

/** Unlike toJson, it takes the NaN that old runs can hold. */
export function plain({ kind }: Value): JsonValue {
  if (kind.case === "listValue") return kind.value.values.map(plain);
  if (kind.case !== "structValue") return kind.case === "nullValue" ? null : (kind.value ?? null);
  return Object.fromEntries(Object.entries(kind.value.fields).map(([name, value]) => [name, plain(value)]));
}

declare global {
  interface JSON {
    rawJSON(text: string): JsonValue;
    isRawJSON(value: unknown): boolean;
    parse(text: string, reviver: (key: string, value: unknown, context: { source: string }) => unknown): JsonValue;
  }
}

/** A number that JavaScript would round, or write another way, stays as it was written. */
export const exactly = (text: string): JsonValue =>
  JSON.parse(text, (_: string, value: unknown, { source }: { source: string }) =>
    typeof value === "number" && `${value}` !== source ? JSON.rawJSON(source) : value,
  );

/** Of a payload that is an object, and is never stored apart: a schema, or a question's arguments. */
export const objectIn = (payload?: Payload) => (payload?.json ? (exactly(payload.json) as JsonObject) : undefined);

/** The nearest number, if the value is one. */
export const numberIn = (value: unknown) =>
  typeof value === "number" || JSON.isRawJSON(value) ? Number(JSON.stringify(value)) : undefined;

/** A step's value is in its agent's own encoding, which is JSON for ours. */
export const decoded = (bytes: Uint8Array) => parsed(new TextDecoder().decode(bytes));

/** The text itself, if it is not JSON. */
export function parsed(text: string): JsonValue {
  try {
    return exactly(text);
  } catch {
    return text;
  }
}

export interface Usage {
  inputTokens: bigint;
  outputTokens: bigint;
  costMicros: bigint;
  plainCostMicros: bigint;
  cachedTokens: bigint;
  estimated: boolean;
  costIncomplete: boolean;
}

export const noUsage = (): Usage => ({
  inputTokens: 0n,
  outputTokens: 0n,
  costMicros: 0n,
  plainCostMicros: 0n,
  cachedTokens: 0n,
  estimated: false,
  costIncomplete: false,
});

export const tokensOf = (usage?: Usage) => (usage ? usage.inputTokens + usage.outputTokens : 0n);

export function add(total: Usage, more = noUsage()) {
  total.inputTokens += more.inputTokens;
  total.outputTokens += more.outputTokens;
  total.costMicros += more.costMicros;
  total.plainCostMicros += more.plainCostMicros;
  total.cachedTokens += more.cachedTokens;
  total.estimated ||= more.estimated;
  total.costIncomplete ||= more.costIncomplete;
  return total;
}
