// Deleting a tree. A dry run first finds what would go with it.

import { useLayoutEffect, useState } from "preact/hooks";
import { History } from "../../data/history";
import { runs } from "../../data/server";
import type { Tree } from "../../data/tree";
import { once, Trigger, useAction } from "../../ui/action";
import { count, fault, plural } from "../../ui/format";
import { useSource } from "../../ui/hooks";
import { Alert, Dialog } from "../../ui/parts";
import { go, href } from "../../ui/route";
import { progressOf } from "./job";

export function DeleteDialog({ tree, close }: { tree: Tree; close: () => void }) {
  const { id, spec } = tree.root!;
  const [dryRunId, setDryRunId] = useState("");
  const action = useAction();
  const look = () =>
    action.run("find what would be deleted", async () => {
      setDryRunId((await runs.deleteRuns({ runIds: [id], dryRun: true })).runId);
    });
  useLayoutEffect(look, []);
  return (
    <Dialog title={`Delete this tree of ${spec.agent}?`} close={close}>
      <p>
        Its {plural(tree.runs.size, "run")} and {plural(tree.sequence, "event")} go for good, with the files that
        nothing else holds. What it spent stays in the sums.
        {tree.live > 0 && " Its live runs are cancelled first."}
      </p>
      {dryRunId ? (
        <Confirmation runId={id} dryRunId={dryRunId} close={close} />
      ) : (
        <>
          <div class="buttons">
            <button onClick={close}>Keep it</button>
            {!action.busy && <button onClick={look}>Try again</button>}
          </div>
          <Alert>{action.error}</Alert>
        </>
      )}
    </Dialog>
  );
}

function Confirmation({ runId, dryRunId, close }: { runId: string; dryRunId: string; close: () => void }) {
  const { latest, link } = useSource(() => new History(dryRunId, false), [dryRunId]);
  const action = useAction();
  const isKnown = latest.root?.status === "completed";
  const { trees = 0, run_ids: named = [] } = progressOf(latest.root).counts;
  const others = named.filter((id) => id !== runId);
  const remove = () =>
    action.run("delete the tree", async () =>
      go(href("runs", (await once(runs.deleteRuns, { runIds: [runId] })).runId)),
    );
  return (
    <>
      {!isKnown ? (
        <p class="dim">Looking for what goes with it…</p>
      ) : trees > 1 ? (
        <div>
          <p>
            <b>{plural(trees - 1, "other tree goes", "other trees go")} too</b>, as forks, retries, rehearsals and a
            conversation's turns hold copies of its data:
          </p>
          <p class="doomed">
            {others.map((id) => (
              <a key={id} href={href("runs", id)}>
                {id}
              </a>
            ))}
            {others.length < trees - 1 && `and ${count(trees - 1 - others.length)} more`}
          </p>
        </div>
      ) : (
        <p>No other tree goes with it.</p>
      )}
      <div class="buttons">
        <button onClick={close}>Keep it</button>
        <Trigger
          action={action}
          kind="danger"
          press={remove}
          off={isKnown ? undefined : "It is not yet known what goes"}
        >
          {trees > 1 ? `Delete ${count(trees)} trees` : "Delete the tree"}
        </Trigger>
      </div>
      <Alert>{action.error || link.error?.message || fault(latest.root?.end?.error)}</Alert>
    </>
  );
}
