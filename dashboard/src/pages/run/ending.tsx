// Why a run ended as it did. It says only what the server has recorded.

import { hasDiverged } from "../../data/cause";
import type { Run } from "../../data/run";
import type { Tree } from "../../data/tree";
import { count, duration, fault, place, words } from "../../ui/format";
import { Section } from "../../ui/parts";
import { CallView, ErrorView } from "./calls";
import { reveal } from "./shown";

const MAX_LISTED = 20;

export const nameOf = (run: Run) => run.spec.agent + place(run.id);

export const RunLink = ({ run }: { run: Run }) => (
  <button class="link" onClick={() => reveal(run)}>
    {nameOf(run)}
  </button>
);

/** The first few. */
export const RunLinks = ({ runs }: { runs: Run[] }) => (
  <>
    {runs.slice(0, MAX_LISTED).map((run, n) => [n > 0 && ", ", <RunLink run={run} />])}
    {runs.length > MAX_LISTED && ` and ${count(runs.length - MAX_LISTED)} more`}
  </>
);

/** A default limit can be one on the run's work or one on its life, so it gets no figure. */
const wallLimit = ({ spec, terms }: Run) =>
  terms.wallStops ? "its default wall limit" : `its wall limit of ${duration(1000 * (spec.maxWallSeconds ?? 0))}`;

export function inWords(tree: Tree, run: Run) {
  const { cause, stopReason = "", error } = run.end ?? {};
  const [owner, ancestor] = [cause?.budgetRunId, cause?.ancestorRunId].map((id) => tree.runs.get(id ?? ""));
  if (run.status === "timed_out") return `It reached ${wallLimit(run)}.`;
  if (owner)
    return `${owner === run ? `Its own ${words(stopReason)}` : `The ${words(stopReason)} of ${nameOf(owner)}`} ran out.`;
  if (ancestor) {
    const how =
      ancestor.status === "timed_out"
        ? `reached ${wallLimit(ancestor)}`
        : ancestor.status === "failed"
          ? "failed"
          : ancestor.status === "cancelled"
            ? "was cancelled"
            : "ended";
    return `It was stopped because ${nameOf(ancestor)} ${how}.`;
  }
  return fault(error) || (stopReason === "parent_ended" ? "It was stopped with a run above it." : "It was cancelled.");
}

export function Ending({ tree, run, now }: { tree: Tree; run: Run; now: number }) {
  if (!run.end || run.status === "completed") return null;
  const { cause, error } = run.end;
  const [call, child] = [run.calls.named(cause), tree.runs.get(cause?.childRunId ?? "")];
  const calls = [...run.calls.all.values()].filter(
    (each) => each.cutShort && each.state === "cancelled" && each !== call,
  );
  const below = run.subtree().filter((each) => each.end?.cause?.ancestorRunId === run.id);
  return (
    <>
      {(child || !error || cause?.budgetRunId) && (
        <Section title="Why it ended">
          <p>
            {child ? (
              <>
                Its code raised the failure of <RunLink run={child} />.
              </>
            ) : (
              inWords(tree, run)
            )}
            {run.closing && " Its model was then asked for a closing answer."}
          </p>
        </Section>
      )}
      {call && (
        <Section title={hasDiverged(run) ? "Diverged at" : "Failed call"}>
          <CallView key={call.key} {...{ run, call, now }} open />
        </Section>
      )}
      {error && (
        <Section title="Error">
          <ErrorView error={error} />
        </Section>
      )}
      {calls.length + below.length > 0 && (
        <Section title="Cut short">
          {calls.slice(0, MAX_LISTED).map((call) => (
            <CallView key={call.key} {...{ run, call, now }} />
          ))}
          <RunLinks runs={below} />
        </Section>
      )}
    </>
  );
}
