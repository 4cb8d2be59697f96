/** A run's result, as callers read it. */

import { create } from "@bufbuild/protobuf";

import { comingFrom } from "./causes.js";
import { refusal, type RuntreeError } from "./errors.js";
import { type Source, withFiles } from "./file.js";
import * as pb from "./gen/runtree/v1/run_pb.js";
import type { PollChildrenResponse } from "./gen/runtree/v1/run_service_pb.js";
import { type Data, type DataObject, fromObjectPayload, fromPayload } from "./values.js";

export type Status = Lowercase<Exclude<keyof typeof pb.RunStatus, "UNSPECIFIED">>;

export interface Usage {
  inputTokens: number;
  outputTokens: number;
  cachedTokens: number;
  cacheWriteTokens: number;
  reasoningTokens: number;
  costMicros: number;
  /** What the same tokens would have cost with no cache and no batch. */
  plainCostMicros: number;
  estimated: boolean;
  costIncomplete: boolean;
}

/** The fields of runtree.v1.RunResult, as plain values. */
export interface Result {
  runId: string;
  agent: string;
  status: Status;
  stopReason: string;
  finalText: string;
  structured?: Data;
  state: DataObject;
  error?: RuntreeError;
  toolCalls: number;
  toolsCalled: Record<string, number>;
  wallMs: number;
  usage: Usage;
  totalUsage: Usage;
  truncated: boolean;
  unreadMessages: number;
  cleanupSkipped: boolean;
  reused: { runs: number; calls: number; saved: Usage };
}

export function toStatus(status: pb.RunStatus): Status {
  return pb.RunStatus[status].toLowerCase() as Status;
}

export function fromStatus(status: Status | pb.RunStatus): pb.RunStatus {
  if (typeof status === "number") return status;
  const name = status.toUpperCase();
  if (!(name in pb.RunStatus))
    throw refusal("INVALID_FIELD", `there is no status ${status}`, "filter.statuses");
  return pb.RunStatus[name as Uppercase<Status>];
}

export function toResult(result: pb.RunResult, source: Source): Result {
  const { runId, agent, stopReason, finalText, toolCalls, truncated, unreadMessages, error, reused } = result;
  return {
    ...{ runId, agent, stopReason, finalText, toolCalls, truncated, unreadMessages },
    status: toStatus(result.status),
    toolsCalled: Object.fromEntries(Object.entries(result.toolsCalled).sort(([a], [b]) => (a < b ? -1 : 1))),
    cleanupSkipped: result.cleanupSkipped,
    structured: withFiles(fromPayload(result.structuredPayload), result.structuredPayload?.json, source),
    state: withFiles(fromObjectPayload(result.statePayload), result.statePayload?.json, source),
    error:
      error &&
      comingFrom(refusal(error.reason, error.message, error.field, error.traceback), { childRunId: runId }),
    wallMs: Number(result.wallMs),
    usage: toUsage(result.usage),
    totalUsage: toUsage(result.totalUsage),
    reused: { runs: reused?.runs ?? 0, calls: reused?.calls ?? 0, saved: toUsage(reused?.saved) },
  };
}

/** A result for each run asked about. One that has not ended has only its id and status. */
export function inOrder(
  { results, pending }: PollChildrenResponse,
  runIds: readonly string[],
  source: Source,
): Result[] {
  const live = pending.map(({ childRunId, status }) =>
    create(pb.RunResultSchema, { runId: childRunId, status }),
  );
  const found = new Map([...results, ...live].map((result) => [result.runId, toResult(result, source)]));
  const place = (runId: string) => Number(runId.split(".").at(-1));
  const order = runIds.length ? runIds : [...found.keys()].sort((a, b) => place(a) - place(b));
  return order.map((runId) => found.get(runId)!);
}

function toUsage(usage = create(pb.UsageSchema)): Usage {
  return {
    inputTokens: Number(usage.inputTokens),
    outputTokens: Number(usage.outputTokens),
    cachedTokens: Number(usage.cachedTokens),
    cacheWriteTokens: Number(usage.cacheWriteTokens),
    reasoningTokens: Number(usage.reasoningTokens),
    costMicros: Number(usage.costMicros),
    plainCostMicros: Number(usage.plainCostMicros),
    estimated: usage.estimated,
    costIncomplete: usage.costIncomplete,
  };
}
