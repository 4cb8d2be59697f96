// Rehearsals beside their originals, a line for each. This is where `runtree eval --open` leads.

import { useState } from "preact/hooks";
import type { Run } from "v1/run_pb";
import { paged } from "../data/link";
import { scoreOf } from "../data/scores";
import { runs } from "../data/server";
import { statusOf } from "../data/values";
import { usePolled, useTitle } from "../ui/hooks";
import { Notice, Status, Waiting } from "../ui/parts";
import { href } from "../ui/route";

const PAGE_SIZE = 25;

export function RehearsalsPage() {
  useTitle("Rehearsals");
  const filter = { rehearsals: true, rootsOnly: true };
  const [asked] = useState({ pages: 1 });
  const { value, link } = usePolled(
    [],
    (options) => paged(asked.pages, (pageToken) => runs.listRuns({ filter, pageSize: PAGE_SIZE, pageToken }, options)),
    5000,
  );
  // Those that were there at first stay in their place, and later ones come below.
  const [shown] = useState(() => new Map<string, Run>());
  if (link.error || !value) return <Waiting link={link} />;
  const listed = new Map(value.pages.flatMap((page) => page.runs).map((run) => [run.runId, run]));
  for (const runId of shown.keys()) if (!listed.has(runId)) shown.delete(runId);
  for (const [runId, run] of listed) shown.set(runId, run);
  if (!shown.size) return <Notice title="No rehearsals">Press Rehearse on a tree that has ended.</Notice>;
  const more = () => {
    asked.pages += 1;
    link.again();
  };
  return (
    <main class="page wide">
      <h1>Rehearsals</h1>
      <div class="card">
        <table class="groups rehearsals">
          <tbody>
            <tr>
              {["Task", "Old", "New"].map((name) => (
                <th scope="col">{name}</th>
              ))}
            </tr>
            {[...shown.values()].map((run) => (
              <Line key={run.runId} run={run} />
            ))}
          </tbody>
        </table>
      </div>
      {value.more && <button onClick={more}>Earlier ones</button>}
    </main>
  );
}

function Line({ run }: { run: Run }) {
  const { value } = usePolled(
    [],
    (options) =>
      Promise.all([
        runs.listRuns({ filter: { runIdPrefix: run.forkedFrom, rootsOnly: true } }, options),
        scoreOf(run.forkedFrom, options),
        scoreOf(run.runId, options),
      ]),
    undefined,
    () => true,
  );
  const [original, oldScore, newScore] = value ?? [];
  const side = (of?: Run, score?: string) => (
    <td>
      {of && (of.stopReason === "diverged" ? <Status of="diverged" /> : <Status of={statusOf(of.status)} />)}
      {score && <span class="dim score">score {score.slice(0, 40)}</span>}
    </td>
  );
  return (
    <tr>
      <th scope="row">
        <a href={href("compare", run.runId)}>{[run.agent, run.title].filter(Boolean).join(": ")}</a>
      </th>
      {side(original?.runs[0], oldScore)}
      {side(run, newScore)}
    </tr>
  );
}
