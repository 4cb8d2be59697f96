// A retry, fork or rehearsal beside its original.

import type { ComponentChildren } from "preact";
import { toolsCalled } from "../data/calls";
import { hasDiverged } from "../data/cause";
import { History } from "../data/history";
import type { Run } from "../data/run";
import { scoreOf } from "../data/scores";
import type { Tree } from "../data/tree";
import { rootOf, tokensOf } from "../data/values";
import { cost, count, duration, reuse } from "../ui/format";
import { usePolled, useSource, useTitle } from "../ui/hooks";
import { Notice, Status, Waiting } from "../ui/parts";
import { href } from "../ui/route";
import { AnswerText, Value } from "../ui/value";
import { inWords, nameOf } from "./run/ending";
import { forkName } from "./run/forks";

const MAX_LISTED = 100;

const ROWS: Record<string, (side: { root: Run; tree: Tree; score?: string }) => ComponentChildren> = {
  Run: ({ root }) => <a href={href("runs", root.id)}>{root.id}</a>,
  Status: ({ root }) => <Status of={root.status} />,
  Score: ({ score }) => score,
  "Models called": ({ tree }) => [...tree.models].join(", ") || "None",
  Time: ({ root }) => duration(root.elapsed(Date.now()) ?? 0),
  Tokens: ({ root }) => count(tokensOf(root.total)),
  Cost: ({ root }) => cost(root.total),
  Reused: ({ root }) => root.reuse.runs + root.reuse.calls > 0 && reuse(root.reuse),
  Diverged: ({ root }) =>
    few(root.subtree().filter(hasDiverged), (run) => [
      <a href={href("runs", run.id)}>{nameOf(run)}</a>,
      `: ${run.end?.error?.message}`,
    ]),
  Error: ({ root, tree }) =>
    root.end && root.status !== "completed" && !hasDiverged(root) && <pre class="error">{inWords(tree, root)}</pre>,
  "Tool calls": ({ root }) =>
    few(
      root.subtree().flatMap((run) => toolsCalled(run.calls)),
      ({ name, input }) => [<b>{name}</b>, " ", <code>{input.slice(0, 500)}</code>],
    ),
  Answer: ({ root }) =>
    root.end?.finalText && <AnswerText runId={root.id} text={root.end.finalText} blob={root.end.finalTextBlob} />,
  Result: ({ root }) => root.end?.structuredPayload && <Value runId={root.id} of={root.end.structuredPayload} />,
};

function few<T>(items: T[], say: (item: T) => ComponentChildren) {
  const rest = items.length > MAX_LISTED && <p class="dim">and {count(items.length - MAX_LISTED)} more</p>;
  return items.length > 0 && [items.slice(0, MAX_LISTED).map((item) => <p>{say(item)}</p>), rest];
}

function useSide(runId: string) {
  const { latest: tree, link, loading } = useSource(() => new History(runId), [runId]);
  const score = usePolled(
    [runId],
    (options) => scoreOf(runId, options),
    undefined,
    () => true,
  ).value;
  return { link, side: !link.error && !loading && tree.root && { tree, root: tree.root, score } };
}

export function ComparePage({ forkId }: { forkId: string }) {
  useTitle("Compare");
  const { link, side } = useSide(rootOf(forkId));
  if (!side) return <Waiting link={link} />;
  if (!side.root.terms.fork) return <Notice title="Not a fork">This run has no original.</Notice>;
  return <Beside fork={side} />;
}

function Beside({ fork }: { fork: { root: Run; tree: Tree; score?: string } }) {
  const { terms, spec, title, reused } = fork.root;
  const { link, side: original } = useSide(terms.fork!.runId);
  if (!original) return <Waiting link={link} />;
  return (
    <main class="page wide">
      <div class="title">
        <h1>{spec.agent}</h1>
        {terms.rehearsal && <a href={href("compare")}>All rehearsals</a>}
      </div>
      <p class="text">{title}</p>
      {reused && (
        <p class="banner" role="note">
          Nothing was left to run. The new tree called no model, and its answers are the original's.
        </p>
      )}
      <div class="card">
        <table class="compare">
          <tbody>
            <tr>
              <td />
              <th scope="col">Original</th>
              <th scope="col">{forkName(terms.rehearsal, terms.fork!.atSequence)}</th>
            </tr>
            {Object.entries(ROWS).map(([name, cell]) => {
              const cells = [original, fork].map(cell);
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
