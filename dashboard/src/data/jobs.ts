// Jobs over many trees: which trees a filter gives one, and what its dry run counts.

import { RunStatus } from "v1/run_pb";
import type { Filter } from "./feed";
import { paged } from "./link";
import { runs, watches } from "./server";
import { may } from "./session";
import { plain } from "./values";

/** As many as a request can name. */
export const MAX_TREES = 1000;
const PAGE = 500;

const { QUEUED, RUNNING, AWAITING_CHILDREN, PAUSED, FAILED, TIMED_OUT, CANCELLED } = RunStatus;
const LIVE = [QUEUED, RUNNING, AWAITING_CHILDREN, PAUSED];

type Options = { signal?: AbortSignal };
export type Verb = "retry" | "cancel" | "delete";

export interface Counts {
  trees: number;
  not_retried?: number;
  reasons?: Record<string, number>;
  schedules?: number;
  files?: number;
  secrets?: number;
}

/** Of a filter's statuses, those that the verb applies to. Undefined is all. */
function statusesFor(verb: Verb, wanted: RunStatus[] = []) {
  if (verb === "delete") return wanted.length ? wanted : undefined;
  if (!wanted.length) return verb === "cancel" ? LIVE : [FAILED, TIMED_OUT];
  return wanted.filter((status) => (verb === "cancel" ? LIVE : [FAILED, TIMED_OUT, CANCELLED]).includes(status));
}

/** The newest roots that match now. A job is given their ids, so it takes none that comes to match later. */
export async function choose(verb: Verb, shown: Filter, options: Options) {
  const statuses = statusesFor(verb, shown.statuses);
  if (statuses?.length === 0 || (verb === "retry" && shown.retried)) return { runIds: [], more: false };
  const retried = verb === "retry" ? false : shown.retried;
  const filter = { ...shown, statuses, retried, rootsOnly: true, mine: !may("admin") } as Filter;
  const { pages, more } = await paged(MAX_TREES / PAGE, (pageToken) =>
    runs.listRuns({ filter, pageSize: PAGE, pageToken }, options),
  );
  // As with a filter on the server, jobs that are at work are left alone.
  const found = pages.flatMap((page) => page.runs).filter((run) => run.endTime || !run.agent.startsWith("runtree/"));
  return { runIds: found.map((run) => run.runId), more };
}

/** Waits for a job's end. */
export async function countsOf({ runId }: { runId: string }, options: Options = {}) {
  for await (const { kind } of watches.watchRun({ runId, resultOnly: true }, options)) {
    if (kind.case === "result" && kind.value.structured) return plain(kind.value.structured) as unknown as Counts;
  }
  return undefined;
}
