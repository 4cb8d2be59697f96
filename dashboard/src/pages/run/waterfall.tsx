// The tree as rows, each with a bar that shows the run's statuses over time.

import { useMemo, useRef } from "preact/hooks";
import { SpawnMode } from "v1/run_pb";
import { redraw } from "../../data/redraw";
import { type Refused, Run } from "../../data/run";
import { costIfAny, duration, fault } from "../../ui/format";
import { Dot, Notice, statusName } from "../../ui/parts";
import { amend, param, route } from "../../ui/route";
import { Place, type RowProps, Rows } from "../../ui/rows";
import { arrange, type Item, showPanel, TreeFilters } from "./shown";
import { markOf } from "./standing";

const STEPS = [1, 2, 5, 10, 20, 50, 100, 200, 500].concat(
  [1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1200, 1800, 3600, 7200, 21_600, 86_400].map((s) => s * 1000),
);
const TICK_PIXELS = 80;
const percent = (share: number) => `${(100 * share).toFixed(2)}%`;
const select = (item?: Item) => item && amend({}, item.id);

function tap({ target }: MouseEvent, item: Item) {
  select(item);
  if (!(target as Element).matches("[aria-expanded] .twist")) showPanel();
}

export function Waterfall({ root, now, end, past }: { root: Run; now: number; end: number; past: boolean }) {
  const axis = useRef<HTMLSpanElement>(null);
  const view = ["status", "find", "seconds", "dollars", "sort"].map(param).join("\n");
  // Another filter or order begins at its top, with nothing collapsed.
  const [collapsed, place] = useMemo(
    () => [new Set<string>(), Object.assign(new Place(), { shown: axis.current ? route.id : undefined })],
    [view],
  );
  useMemo(() => collapsed.forEach((id) => route.id.startsWith(`${id}.`) && collapsed.delete(id)), [route.id]);
  const { items, onlyAbove } = arrange(root, now, collapsed);

  const whole = Math.max(end - root.spawnTime, 1);
  const share = (time: number) => (time - root.spawnTime) / whole;
  const room = Math.max(1, (axis.current?.clientWidth ?? 0) / TICK_PIXELS);
  const step = STEPS.find((ms) => whole / ms <= room) ?? whole;
  const below = (item: Item) => (item instanceof Run ? item.children.length + item.refused.length : 0);
  const isOpen = (item: Item) => below(item) > 0 && !collapsed.has(item.id);
  const toggle = (item: Item) => {
    if (below(item) && !collapsed.delete(item.id)) collapsed.add(item.id);
    redraw();
  };

  const row = (run: Run, props: RowProps) => {
    const mark = markOf(run);
    const [time, state] = [run.elapsed(now), `${statusName(run.status)}: ${run.title}`];
    return (
      <div
        {...props}
        class={`row span-row ${onlyAbove.has(run) ? "later" : ""}`}
        role="treeitem"
        aria-level={run.depth + 1}
        aria-expanded={below(run) ? isOpen(run) : undefined}
        aria-label={`${run.spec.agent}, ${state}`}
        data-run={run.id}
        data-status={run.status}
        onClick={(event) => tap(event, run)}
      >
        <span class="name" style={{ "--depth": run.depth }} title={state}>
          <span class="twist" onClick={() => toggle(run)} />
          <Dot of={run.status} />
          <b>{run.spec.agent}</b>
          {collapsed.has(run.id) && <span class="chip">+{run.subtree().length - 1}</span>}
          {run.terms.mode === SpawnMode.DETACH && <span class="chip">detached</span>}
          {run.reused && <span class="chip reused">reused</span>}
          {run.awaitingInput && <span class="chip asks">needs input</span>}
          {mark && <span class={`chip ${run.end ? "error" : "asks"}`}>{mark}</span>}
          <span class="dim">{run.title}</span>
        </span>
        <span class="track">{bars(run, now, share)}</span>
        <span>{time !== undefined && duration(time)}</span>
        <span>{costIfAny(run.total)}</span>
      </div>
    );
  };

  return (
    <div
      class={`chart ${past ? "past" : ""}`}
      style={{ "--step": percent(step / whole), "--now": percent(share(now)) }}
    >
      <TreeFilters />
      <div class="columns span-row">
        <span>Run</span>
        <span class="axis" ref={axis}>
          {Array.from({ length: Math.ceil((whole / step) * (1 - 0.5 / room)) }, (_, n) => (
            <span style={{ left: percent((n * step) / whole) }}>{n ? duration(n * step).replace(".0", "") : "0"}</span>
          ))}
        </span>
        <span>Time</span>
        <span>Cost</span>
      </div>
      {!items.length && <Notice title="No runs match" />}
      <Rows
        key={view}
        {...{ items, select, place }}
        name="waterfall"
        label="Run tree"
        role="tree"
        height={26}
        keyOf={(item) => item.id}
        row={(item, props) => (item instanceof Run ? row(item, props) : refusal(item, props))}
        selected={items.findIndex((item) => item.id === route.id)}
        selection={route.id}
        keys={{
          ArrowLeft: (item) => (isOpen(item) ? toggle(item) : select(item.parent)),
          ArrowRight: (item) =>
            collapsed.has(item.id) ? toggle(item) : select(items.find((each) => each.parent === item)),
        }}
      />
    </div>
  );
}

const refusal = (item: Refused, props: RowProps) => (
  <div
    {...props}
    class="row span-row refused"
    role="treeitem"
    aria-level={item.parent.depth + 2}
    data-status="refused"
    onClick={(event) => tap(event, item)}
  >
    <span class="name" style={{ "--depth": item.parent.depth + 1 }}>
      <span class="twist" />
      <Dot of="refused" />
      <b>{item.agent}</b>
      <span class="dim">{item.title}</span>
    </span>
    <span class="error" title={fault(item.error)}>
      refused, {fault(item.error)}
    </span>
  </div>
);

// Work takes the colour of the run's end, once it has one.
function bars(run: Run, now: number, share: (time: number) => number) {
  const spans = run.endTime ? run.spans.slice(0, -1) : run.spans;
  return spans.flatMap(({ status, from }, index) => {
    const to = run.spans[index + 1]?.from ?? now;
    const width = share(to) - share(from);
    if (width < 0.001 && index < spans.length - 1) return []; // Too thin to see, and there can be thousands.
    return (
      <span
        class={`bar ${status}`}
        data-status={run.endTime && !["paused", "queued"].includes(status) ? run.status : status}
        title={`${statusName(status)} for ${duration(to - from)}`}
        style={{ left: percent(share(from)), width: percent(width) }}
      />
    );
  });
}
