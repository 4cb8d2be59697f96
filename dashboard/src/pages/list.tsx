// The run list.

import { type Run, RunStatus } from "v1/run_pb";
import { Feed, type Filter } from "../data/feed";
import { redraw } from "../data/redraw";
import { mayOpen } from "../data/session";
import { add, ms, noUsage, statusOf, tokensOf, type Usage } from "../data/values";
import { cost, costIfAny, count, duration, plural, short, when } from "../ui/format";
import { useSource, useTitle } from "../ui/hooks";
import { Notice, pairs, Status, Waiting } from "../ui/parts";
import { go, href, route } from "../ui/route";
import { Place, type RowProps, Rows } from "../ui/rows";
import { tried } from "../ui/typed";
import { Bulk } from "./bulk";
import { filterOf, Filters, isFiltered, isOnlySpend } from "./filters";

// New runs wait for so long after the mouse has moved over the list, so that no row slides away under it.
const AIM_MS = 1500;

interface List {
  query: string;
  feed: Feed;
  place: Place;
  selected?: Run;
  /** When the newest run that the reader has had in view was spawned. */
  seen?: number;
  aimedAt?: number;
}

// The last list outlasts its page, so that Back finds the same place.
let last: List | undefined;

export function ListPage() {
  useTitle("Runs");
  const { value: filter, mistake } = tried(filterOf);
  return (
    <main class="list">
      <div class="title">
        <h1>Runs</h1>
        <div class="buttons">
          <Bulk filter={filter} />
        </div>
        {mayOpen("start") && (
          <a class="button primary" href={href("start")}>
            New run
          </a>
        )}
      </div>
      <Filters />
      <div class="card">
        {filter ? (
          <Table key={String(route.query)} filter={filter} />
        ) : (
          <Notice title="This filter is not valid">
            <span role="alert">{mistake}</span>
          </Notice>
        )}
      </div>
    </main>
  );
}

function Table({ filter }: { filter: Filter }) {
  const query = String(route.query);
  const fresh = () => ({ query, feed: new Feed(filter, 100, true), place: new Place() });
  const list: List = (last = last?.query === query ? last : fresh());
  const feed = useSource(() => list.feed.open(), []);
  const { runs, more, link } = feed;
  if (link.error || !runs) return <Waiting link={link} />;
  if (!runs.length && !more) {
    return (
      <>
        <Empty />
        {filter.usage && <footer>{summary(feed)}</footer>}
      </>
    );
  }
  const isHeld = !list.place.top && Date.now() - (list.aimedAt ?? 0) < AIM_MS;
  if (!list.place.top && !isHeld) list.seen = ms(runs[0]?.spawnTime);
  const newer = runs.filter((run) => ms(run.spawnTime) > (list.seen ?? Infinity)).length;
  const items = isHeld ? runs.slice(newer) : runs;
  const select = (run: Run) => {
    list.selected = run;
    redraw();
  };
  const toTop = () => {
    list.aimedAt = 0;
    document.querySelector(".rows.runs")!.scrollTop = 0;
    redraw();
  };
  const usageOf = (run: Run) => (filter.usage ? feed.shares.get(run.runId) : run.totalUsage);
  return (
    <>
      <div class="columns run-row">
        {["Status", "Agent", "Prompt", "User", "Spawned", "Time", "Tokens", filter.usage ? "Share" : "Cost"].map(
          (name) => (
            <span>{name}</span>
          ),
        )}
      </div>
      <div class="aimed" onPointerMove={(event) => (event.movementX || event.movementY) && (list.aimedAt = Date.now())}>
        <Rows
          name="runs"
          label="Runs"
          height={innerWidth > 600 ? 34 : 66}
          items={items}
          keyOf={(run) => run.runId}
          row={(run, props) => row(run, usageOf(run), props, () => select(run))}
          selected={items.findIndex((run) => run.runId === list.selected?.runId)}
          selection={list.selected?.runId ?? ""}
          select={select}
          keys={{ Enter: (run) => go(href("runs", run.runId)) }}
          newestFirst
          place={list.place}
          scrolledTo={(run) => (feed.kept = run)}
        />
      </div>
      <footer>
        <span>{summary(feed)}</span>
        {more && <button onClick={() => feed.loadMore()}>Load more</button>}
        {newer > 0 && <button class="link" onClick={toTop}>{`↑ ${count(newer)} new`}</button>}
      </footer>
    </>
  );
}

function Empty() {
  if (isFiltered())
    return <Notice title="No runs match">Names and labels must match exactly. New matches appear here.</Notice>;
  return (
    <Notice title="No runs yet">
      {mayOpen("start") && (
        <>
          <a href={href("start")}>Start one here</a>, or with <code>runtree run AGENT PROMPT</code>.
        </>
      )}
    </Notice>
  );
}

function summary({ runs = [], more, matching, total }: Feed) {
  const all = `${total?.more ? "over " : ""}${plural(matching, "run")}`;
  const listed = more ? `The newest ${count(runs.length)} of ${all}` : all;
  if (!total?.spent) return listed;
  const { spent, removed } = total;
  const shares = `${listed}, which spent ${cost(spent)}.`;
  // No other filter can be applied to what is gone.
  if (!isOnlySpend() || !(removed?.costMicros || tokensOf(removed))) return shares;
  return `${shares} Pruned or deleted runs spent ${cost(removed)}, which makes ${cost(add(add(noUsage(), spent), removed))}.`;
}

function row(run: Run, usage: Usage | undefined, props: RowProps, onClick: () => void) {
  const tokens = tokensOf(usage);
  const chips = [
    run.status !== RunStatus.COMPLETED && run.errorReason,
    run.rehearsal ? "rehearsal" : run.forkedFrom && (run.forkedAtSequence ? "fork" : "retry"),
    run.retriedBy && "retried",
    run.schedule && `↻ ${run.schedule}`,
    run.conversation && `chat: ${run.conversation}`,
    ...pairs(run.labels),
  ].filter(Boolean);
  return (
    <a
      {...props}
      class="row run-row"
      role="option"
      tabIndex={-1}
      href={href("runs", run.runId)}
      title={run.runId}
      onClick={onClick}
    >
      <Status of={statusOf(run.status)} />
      <b>
        {run.parentRunId && <span class="dim">↳ </span>}
        {run.agent}
      </b>
      <span class="task">
        {run.parkReason ? (
          <span class="chip asks">parked</span>
        ) : (
          run.openQuestions > 0 && <span class="chip asks">{plural(run.openQuestions, "question")}</span>
        )}
        {run.title}
        {chips.slice(0, 4).map((chip) => (
          <span class="chip">{chip}</span>
        ))}
      </span>
      <span class="dim user">{run.user}</span>
      <span class="dim spawned">{when(ms(run.spawnTime))}</span>
      <span class="took">{run.startTime && duration((ms(run.endTime) || Date.now()) - ms(run.startTime))}</span>
      <span class="tokens">{tokens > 0 && short(tokens)}</span>
      <span class="cost">{costIfAny(usage)}</span>
    </a>
  );
}
