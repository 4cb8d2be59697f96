// What the scorer of `runtree eval` made of a run. Only an eval's own store has such runs.

import { RunStatus } from "v1/run_pb";
import { runs } from "./server";
import { plain } from "./values";

export async function scoreOf(runId: string, options: { signal: AbortSignal }) {
  const filter = { labels: { "runtree-eval-scores": runId }, rootsOnly: true, statuses: [RunStatus.COMPLETED] };
  const [scorer] = (await runs.listRuns({ filter, pageSize: 1 }, options)).runs;
  const result = scorer && (await runs.getRun({ runId: scorer.runId }, options)).result;
  return result && (result.structured ? JSON.stringify(plain(result.structured)) : result.finalText);
}
