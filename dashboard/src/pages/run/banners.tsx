// What a tree's page says above the waterfall: its open questions, why it failed or waits, and its forks.

import { Runner } from "v1/event_pb";
import { SpawnMode } from "v1/run_pb";
import { hasDiverged, originOf } from "../../data/cause";
import type { Run } from "../../data/run";
import { may } from "../../data/session";
import type { Tree } from "../../data/tree";
import { count } from "../../ui/format";
import { Asked } from "./asked";
import { inWords, nameOf, RunLinks } from "./ending";
import { Relatives } from "./forks";
import { JobProgress } from "./job";
import { reveal } from "./shown";

export function Banners({ tree, root, off, loading }: { tree: Tree; root: Run; off?: string; loading: boolean }) {
  const all = loading ? [] : root.subtree();
  const diverged = all.filter(hasDiverged);
  const origin = (root.status === "failed" || root.status === "timed_out") && originOf(tree, root);
  // An admin has their questions, which say the same.
  const parked = may("admin") && !off ? [] : all.filter((run) => run.parked);
  const outliving = root.end ? all.filter((run) => !run.end && run.terms.mode === SpawnMode.DETACH) : [];
  return (
    <div class="banners">
      {/* First, so that no other banner can move them. */}
      {!loading && <Asked tree={tree} root={root} off={off} />}
      {root.terms.runner === Runner.JOB && <JobProgress root={root} />}
      {origin && !hasDiverged(origin) && <Cause tree={tree} run={origin} />}
      {diverged[0] && (
        <section class="banner" aria-label="Diverged">
          <span class="line">
            <b>
              {nameOf(diverged[0])} diverged{diverged[1] && `, and so did ${count(diverged.length - 1)} more`}:
            </b>{" "}
            {diverged[0].end?.error?.message}
          </span>
          <button onClick={() => reveal(diverged[0]!)}>Show where</button>
        </section>
      )}
      {parked[0] && (
        <section class="banner" aria-label="Parked runs">
          <span>
            Parked until the code matches its history again, or an admin answers: <RunLinks runs={parked} />
          </span>
        </section>
      )}
      {outliving[0] && (
        <section class="banner plain" aria-label="Still live">
          <span>
            The tree cannot be retried or rehearsed while detached runs are live. Cancel them, or let them end:{" "}
            <RunLinks runs={outliving} />
          </span>
        </section>
      )}
      <Relatives root={root} />
    </div>
  );
}

function Cause({ tree, run }: { tree: Tree; run: Run }) {
  const call = run.calls.named(run.end?.cause);
  return (
    <section class="banner error" aria-label="Cause">
      <span class="line">
        <b>{`${nameOf(run)}${call ? `, in ${call.name}` : ""}:`}</b> {inWords(tree, run)}
      </span>
      <button onClick={() => reveal(run)}>Show the cause</button>
    </section>
  );
}
