// Where a failure began, as far as the server has recorded it.

import type { Run } from "./run";
import type { Tree } from "./tree";

/** The run itself, unless its code raised a child's failure. */
export function originOf(tree: Tree, run: Run): Run {
  const child = tree.runs.get(run.end?.cause?.childRunId ?? "");
  return child?.end ? originOf(tree, child) : run;
}

export const hasDiverged = (run: Run) => run.end?.stopReason === "diverged";
