// What holds a run up, where its status alone does not say.

import { HoldUp } from "v1/event_pb";
import { hasDiverged } from "../../data/cause";
import type { Run } from "../../data/run";
import { ms } from "../../data/values";
import { when, words } from "../../ui/format";
import { Facts, Section } from "../../ui/parts";
import { href } from "../../ui/route";

const HOLD_UPS = new Map([
  [HoldUp.QUEUE, { mark: "in a queue", text: "Its calls wait for a shared limit or a permit." }],
  [HoldUp.NO_HOST, { mark: "no host", text: "No server has its agent." }],
  [HoldUp.BATCH, { mark: "in a batch", text: "Its model call waits in a provider's batch, which can take 24 hours." }],
]);

/** A word or two for its row. */
export function markOf(run: Run) {
  if (hasDiverged(run)) return "diverged";
  if (run.status === "failed" || run.status === "timed_out") return words(run.status);
  if (run.end) return undefined;
  return run.parked ? "parked" : run.queued ? "in a queue" : HOLD_UPS.get(run.heldUp)?.mark;
}

export function Standing({ run: { end, parked, queued, heldUp } }: { run: Run }) {
  if (end) return null;
  if (parked) {
    return (
      <Section title="Parked">
        <pre class="text">{parked.error?.message}</pre>
        <Facts
          of={{
            Changed: parked.arguments.length > 0 && <code>{parked.arguments.join(", ")}</code>,
            "Fails on": parked.deadline && when(ms(parked.deadline)),
          }}
        />
      </Section>
    );
  }
  const text = queued ? `It has not begun, as ${queued.reason}` : HOLD_UPS.get(heldUp)?.text;
  return text ? (
    <Section title="Waiting">
      <p class="text">{text}</p>
      {queued?.runId && <a href={href("runs", queued.runId)}>That turn</a>}
    </Section>
  ) : null;
}
