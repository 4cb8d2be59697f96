// How far a job has come, from its state.

import type { Run } from "../../data/run";
import { count, plural } from "../../ui/format";
import { Details } from "../../ui/parts";
import { href } from "../../ui/route";

interface Counts {
  trees?: number;
  already_retried?: number;
  not_retried?: number;
  schedules?: number;
  files?: number;
  secrets?: number;
  reasons?: Record<string, number>;
  /** These two have only the first hundred. */
  run_ids?: string[];
  refusals?: { run_id: string; reason: string }[];
}

const VERBS = new Map([
  ["runtree/delete-runs", ["Deleted", "delete"]],
  ["runtree/delete-user", ["Deleted", "delete"]],
  ["runtree/retry-runs", ["Retried", "retry"]],
  ["runtree/cancel-runs", ["Cancelled", "cancel"]],
]);

export const progressOf = (job?: Run) =>
  ({ counts: {}, ...JSON.parse(job?.state?.json || "{}") }) as { counts: Counts; waiting_for?: string };

export function JobProgress({ root }: { root: Run }) {
  const { counts, waiting_for: waitsFor } = progressOf(root);
  const [did, would] = VERBS.get(root.spec.agent) ?? ["Handled", "handle"];
  const amounts = [plural(counts.trees ?? 0, "tree")];
  for (const name of ["schedules", "files", "secrets"] as const) {
    if (counts[name]) amounts.push(plural(counts[name], name.slice(0, -1)));
  }
  const why = Object.entries(counts.reasons ?? {}).map(([reason, n]) => `${reason}: ${count(n)}`);
  const named = [...(counts.refusals ?? []), ...(counts.run_ids ?? []).map((run_id) => ({ run_id, reason: "" }))];
  const list = () =>
    named.map(({ run_id, reason }) => (
      <p key={run_id}>
        <a href={href("runs", run_id)}>{run_id}</a> {reason}
      </p>
    ));
  return (
    <section class="banner plain" aria-label="Progress">
      <div>
        <b>
          {root.spec.params?.dry_run ? `A dry run: it would ${would}` : did} {amounts.join(", ")}
          {root.status === "completed" ? "." : root.end ? " before it was stopped." : " so far."}
        </b>
        {Boolean(counts.already_retried) && ` ${count(counts.already_retried!)} had a retry already.`}
        {Boolean(counts.not_retried) && ` ${count(counts.not_retried!)} could not be retried (${why.join(", ")}).`}
        {!root.end && waitsFor && ` It waits, as ${waitsFor}.`}
        {named[0] && <Details summary={named.length < 100 ? "Which trees" : "The first 100 of them"} body={list} />}
      </div>
    </section>
  );
}
