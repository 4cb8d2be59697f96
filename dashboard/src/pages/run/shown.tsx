// Which of a tree's runs are shown, and in what order.

import { type Refused, Run } from "../../data/run";
import { useKeys } from "../../ui/hooks";
import { Select, statusName } from "../../ui/parts";
import { amend, param } from "../../ui/route";
import { Search } from "../../ui/search";
import { toNumber } from "../../ui/typed";
import { STATUSES } from "../filters";

export type Item = Run | Refused;

const FILTERS = ["status", "find", "seconds", "dollars"];
const WORST_FIRST = [
  "failed",
  "timed_out",
  "paused",
  "running",
  "awaiting_children",
  "queued",
  "cancelled",
  "completed",
];
const ORDERS = [
  ["", "As spawned"],
  ["status", "Failed first"],
  ["time", "Slowest first"],
  ["cost", "Costliest first"],
];

export const isNarrowed = () => FILTERS.some(param);
const unfiltered = () => Object.fromEntries(FILTERS.map((name) => [name, ""]));

/** On a narrow screen the panel is below the tree. */
export function showPanel() {
  requestAnimationFrame(() => document.querySelector(".detail")?.scrollIntoView({ block: "nearest" }));
}

export function showTree() {
  document.querySelector(".timeline")?.scrollIntoView({ block: "nearest" });
}

/** Selects a run, whatever was hiding it. */
export function reveal(run: Run) {
  amend(unfiltered(), run.id);
  showPanel();
}

/** The rows: each match below its ancestors, which are there to show the way. */
export function arrange(root: Run, now: number, collapsed: Set<string>) {
  const [status, find, narrowed] = [param("status"), param("find").toLowerCase(), isNarrowed()];
  const [minMs, minMicros] = [1000 * Number(param("seconds")), 1e6 * Number(param("dollars"))];
  const has = (...texts: string[]) => texts.some((text) => text.toLowerCase().includes(find));
  const fits = (item: Item) =>
    item instanceof Run
      ? (!status || status === item.status) &&
        (item.elapsed(now) ?? 0) >= minMs &&
        item.total.costMicros >= minMicros &&
        has(item.spec.agent, item.title, item.id)
      : (!status || status === "refused") && !minMs && !minMicros && has(item.agent, item.title);
  const rank = new Map<string, (run: Run) => number>([
    ["status", (run) => WORST_FIRST.indexOf(run.status)],
    ["time", (run) => -(run.elapsed(now) ?? 0)],
    ["cost", (run) => -Number(run.total.costMicros)],
  ]).get(param("sort"));
  const [items, onlyAbove, refusedFirst] = [[] as Item[], new Set<Item>(), param("sort") === "status"];
  function add(item: Item) {
    const after = items.push(item);
    if (item instanceof Run) {
      if (refusedFirst) item.refused.forEach(add);
      (rank ? item.children.toSorted((a, b) => rank(a) - rank(b)) : item.children).forEach(add);
      if (!refusedFirst) item.refused.forEach(add);
    }
    const [matches, leadsOn] = [!narrowed || fits(item), items.length > after];
    if (!leadsOn && !matches) items.pop();
    else if (!matches) onlyAbove.add(item);
    if (leadsOn && collapsed.has(item.id)) items.length = after;
  }
  add(root);
  return { items, onlyAbove };
}

const atLeast = (name: string, label: string) => (typed: string) => {
  const bare = typed.replace(/^\s*\$|s\s*$/g, "").trim();
  return { [name]: bare && `${toNumber(bare, label)}` };
};

export function TreeFilters() {
  useKeys({ "/": () => document.querySelector<HTMLInputElement>("[name=find]")?.select() });
  const statuses = [["", "Any status"], ...[...STATUSES, "refused"].map((name) => [name, statusName(name)])];
  return (
    <div class="filters" role="search">
      <Search name="find" label="Find a run" />
      <Select label="Status" value={param("status")} options={statuses} set={(status) => amend({ status })} />
      <Search name="seconds" label="Least time" placeholder="≥ seconds" read={atLeast("seconds", "The time")} />
      <Search name="dollars" label="Least cost" placeholder="≥ dollars" read={atLeast("dollars", "The cost")} />
      <Select label="Sort" value={param("sort")} options={ORDERS} set={(sort) => amend({ sort })} />
      {isNarrowed() && (
        <button class="link" onClick={() => amend(unfiltered())}>
          Clear
        </button>
      )}
    </div>
  );
}
