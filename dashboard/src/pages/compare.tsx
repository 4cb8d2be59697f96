// A fork beside its original.

import type { ComponentChildren } from "preact";
import type { GetRunResponse } from "v1/run_service_pb";
import { runs } from "../data/server";
import { statusOf, tokensOf } from "../data/values";
import { cost, count, duration, fault, reuse } from "../ui/format";
import { usePolled, useTitle } from "../ui/hooks";
import { Notice, Status, Waiting } from "../ui/parts";
import { href } from "../ui/route";
import { AnswerText, Value } from "../ui/value";

const ROWS: Record<string, (got: GetRunResponse) => ComponentChildren> = {
  Run: ({ run }) => <a href={href("runs", run!.runId)}>{run!.runId}</a>,
  Status: ({ run }) => <Status of={statusOf(run!.status)} />,
  Model: ({ spec }) => spec!.model,
  Time: ({ result }) => duration(Number(result!.wallMs)),
  Tokens: ({ run }) => count(tokensOf(run!.totalUsage)),
  Cost: ({ run }) => cost(run!.totalUsage),
  Reused: ({ result }) => result!.reused && reuse(result!.reused),
  Error: ({ result }) => result!.error && <pre class="error">{fault(result!.error)}</pre>,
  Answer: ({ run, result }) =>
    result!.finalText && <AnswerText runId={run!.runId} text={result!.finalText} blob={result!.finalTextBlob} />,
  Result: ({ run, result }) => result!.structuredPayload && <Value runId={run!.runId} of={result!.structuredPayload} />,
};

export function ComparePage({ forkId }: { forkId: string }) {
  useTitle("Compare");
  const fork = usePolled([], (options) => runs.getRun({ runId: forkId }, options));
  const runId = fork.value?.run?.forkedFrom;
  const original = usePolled([runId], async (options) => (runId ? runs.getRun({ runId }, options) : undefined));
  if (fork.link.error || !fork.value) return <Waiting link={fork.link} />;
  if (!runId) return <Notice title="Not a fork">This run has no original.</Notice>;
  if (original.link.error || !original.value) return <Waiting link={original.link} />;
  const [sides, at] = [[original.value, fork.value], fork.value.run!.forkedAtSequence];
  return (
    <main class="page wide">
      <h1>{fork.value.run!.agent}</h1>
      <div class="card">
        <table class="compare">
          <tbody>
            <tr>
              <td />
              <th scope="col">Original</th>
              <th scope="col">{at ? `Fork from event ${count(at)}` : "Retry"}</th>
            </tr>
            {Object.entries(ROWS).map(([name, cell]) => {
              const cells = sides.map(cell);
              return (
                cells.some(Boolean) && (
                  <tr key={name}>
                    <th scope="row">{name}</th>
                    {cells.map((each) => (
                      <td>{each}</td>
                    ))}
                  </tr>
                )
              );
            })}
          </tbody>
        </table>
      </div>
    </main>
  );
}
