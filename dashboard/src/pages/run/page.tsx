// A tree's page. All of it is folded from the tree's events, up to the one that the slider names.

import { useState } from "preact/hooks";
import { Runner } from "v1/event_pb";
import { History } from "../../data/history";
import type { Run } from "../../data/run";
import { may } from "../../data/session";
import type { Tree } from "../../data/tree";
import { ms, tokensOf } from "../../data/values";
import { cost, count, dollars, duration, plural, short } from "../../ui/format";
import { useKeys, useSource, useTitle } from "../../ui/hooks";
import { Dot, Figure, Notice, type Parent, Status, statusName, Waiting } from "../../ui/parts";
import { amend, param, route } from "../../ui/route";
import { Banners } from "./banners";
import { Detail } from "./detail";
import { DeleteDialog } from "./deleting";
import { ForkDialog, type Forking } from "./forks";
import { Log } from "./log";
import { Waterfall } from "./waterfall";

export function RunPage({ rootId }: { rootId: string }) {
  const history = useSource(() => new History(rootId), []);
  const { events, latest, link, loading } = history;
  const [forking, setForking] = useState<Forking>();
  const [deleting, setDeleting] = useState(false);
  useTitle(latest.root?.spec.agent ?? "Run");
  // The event that the page is held at. Zero follows the latest.
  const at = Math.min(Math.max(0, parseInt(param("at")) || 0), latest.sequence);
  const seek = (sequence: number) => amend({ at: sequence >= latest.sequence ? "" : `${Math.max(1, sequence)}` });
  const keys = { "[": () => seek((at || latest.sequence) - 1), "]": () => at && seek(at + 1), l: () => seek(Infinity) };
  useKeys(keys);
  const tree = at ? history.asOf(at) : latest;
  const { root } = tree;
  if (root && link.error?.reason === "RUN_NOT_FOUND") {
    return <Notice title="This tree is gone">It has been pruned or deleted since this page was opened.</Notice>;
  }
  if (link.error || !root) return <Waiting link={link} />;

  const end = Math.max(ms(latest.last?.time), latest.live && !loading ? Date.now() : 0);
  const now = at ? ms(tree.last?.time) : end;
  const off = loading ? "The events are still loading" : at ? "Go to the latest event first" : undefined;
  const runId = route.id.replace(/:.*/, ""); // A refused child's row selects its parent.
  const run = tree.runs.get(runId);
  const mayFork = may("write") && !root.terms.rehearsal && root.terms.runner !== Runner.JOB;
  // They stay in their place while the tree is live.
  const notYet = loading ? off : latest.live ? "The tree has not ended" : undefined;
  const hasFailed = ["failed", "timed_out", "cancelled"].includes(latest.root!.status);
  const place = `Event ${count(tree.sequence)} of ${count(loading ? history.expected : latest.sequence)}`;
  return (
    <main class="run" aria-busy={loading}>
      <Summary tree={tree} root={root} now={now} loading={loading}>
        <div class="buttons">
          {mayFork && (
            <>
              <button
                class={hasFailed ? "primary" : ""}
                disabled={Boolean(notYet)}
                title={notYet}
                onClick={() => setForking("retry")}
              >
                Retry
              </button>
              <button disabled={Boolean(notYet)} title={notYet} onClick={() => setForking("rehearsal")}>
                Rehearse
              </button>
            </>
          )}
          {may("write") && (
            <button class="danger" disabled={loading} onClick={() => setDeleting(true)}>
              Delete
            </button>
          )}
        </div>
      </Summary>
      <Banners tree={tree} root={root} off={off} loading={loading} />
      <div class="card timeline">
        <Waterfall root={root} now={now} end={end} past={at > 0} />
        <div class={`slider ${at ? "past" : ""}`}>
          <button aria-label="Previous event" onClick={keys["["]}>
            ‹
          </button>
          <button aria-label="Next event" onClick={keys["]"]}>
            ›
          </button>
          <input
            type="range"
            min={1}
            max={latest.sequence}
            value={tree.sequence}
            aria-label="Show the tree as of an event"
            aria-valuetext={place}
            onInput={({ currentTarget }) => seek(currentTarget.valueAsNumber)}
          />
          <span class="place">{place}</span>
          {mayFork && <button onClick={() => setForking(tree.sequence)}>Fork here</button>}
          <button class={at ? "primary" : ""} disabled={!at} onClick={keys.l}>
            {latest.live ? "Live" : "Latest"}
          </button>
        </div>
        <Log events={events} tree={latest} runId={runId} at={at} />
      </div>
      <aside key={runId} class="card detail" aria-label="Selected run" tabIndex={0}>
        {run ? (
          <Detail {...{ tree, run, now, off }} event={at ? tree.last : undefined} />
        ) : (
          <Absent history={history} runId={runId} />
        )}
      </aside>
      {forking && <ForkDialog history={history} how={forking} choose={setForking} />}
      {deleting && <DeleteDialog tree={latest} close={() => setDeleting(false)} />}
    </main>
  );
}

function Absent({ history, runId }: { history: History; runId: string }) {
  const first = history.latest.runs.get(runId)?.events[0];
  if (first) return <Notice title="Not spawned yet">This run begins at event {count(first.sequence)}.</Notice>;
  return history.loading ? (
    <Notice title="Loading…" />
  ) : (
    <Notice title="No such run">This tree has no run {runId}.</Notice>
  );
}

function Summary({
  tree,
  root,
  now,
  loading,
  children,
}: Parent & { tree: Tree; root: Run; now: number; loading: boolean }) {
  const counts = new Map<string, number>();
  const tally = (name: string, n: number) => n && counts.set(name, (counts.get(name) ?? 0) + n);
  for (const run of tree.runs.values()) {
    tally(run.status, 1);
    tally("refused", run.refused.length);
  }
  return (
    <div class="summary">
      <div class="heading">
        <div>
          <h1>{root.spec.agent}</h1>
          {loading ? <span class="dim">loading…</span> : <Status of={root.status} />}
          {root.terms.rehearsal && <span class="chip rehearsal">rehearsal</span>}
          <span class="prompt">{root.title}</span>
        </div>
        <div class="tally">
          <span>{plural(tree.runs.size, "run")}</span>
          {[...counts].sort().map(([name, n]) => (
            <button
              key={name}
              class="link"
              aria-pressed={param("status") === name}
              onClick={() => amend({ status: param("status") === name ? "" : name })}
            >
              <Dot of={name} />
              {`${count(n)} ${statusName(name)}`}
            </button>
          ))}
        </div>
      </div>
      <Figure name="Time" value={duration(root.elapsed(now) ?? 0)} />
      <Figure name="Tokens" value={short(tokensOf(root.total))} />
      <Figure name="Cost" value={cost(root.total)} />
      {root.total.plainCostMicros > root.total.costMicros && (
        <Figure name="Plain price" value={dollars(root.total.plainCostMicros)} />
      )}
      {children}
    </div>
  );
}
