// The run list's filters, from their fields to the URL to the request.

import { timestampFromMs } from "@bufbuild/protobuf/wkt";
import { useState } from "preact/hooks";
import { RunStatus } from "v1/run_pb";
import type { Filter } from "../data/feed";
import { may } from "../data/session";
import { useKeys } from "../ui/hooks";
import { Check, Select, statusName } from "../ui/parts";
import { amend, href, param, route } from "../ui/route";
import { Search } from "../ui/search";
import { fromLabels, type Label, Mistake, toLabels } from "../ui/typed";

const LIVE = ["queued", "running", "awaiting_children", "paused"];
export const STATUSES = [...LIVE, "completed", "failed", "cancelled", "timed_out"];

// The parameters that narrow the list, and what each is called.
const NAMES = {
  ...{ q: "words", status: "status", id: "run id", agent: "agent", user: "user", label: "label", schedule: "schedule" },
  ...{ reason: "error", retried: "retried", from: "from", to: "to", rehearsals: "rehearsals", spent: "spent" },
};

const given = () => Object.entries(NAMES).filter(([name]) => route.query.getAll(name).some(Boolean));

export const isFiltered = () => given().length > 0;
/** Nearly no run has been retried, so that alone is as good as no filter. */
export const isNarrowed = () => given().some(([name]) => name !== "retried" || param(name) === "yes");
export const isOnlySpend = () => given().every(([name]) => name === "spent" || name === "user");

export const filterInWords = () =>
  given()
    .map(([name, words]) => (name === "rehearsals" ? words : `${words}: ${route.query.getAll(name).join(", ")}`))
    .join(" · ");

export function filterOf(): Filter {
  const [status, runIdPrefix] = [param("status"), param("id")];
  if (![...STATUSES, "live", "parked", ""].includes(status)) throw new Mistake(`There is no status “${status}”.`);
  const [retried, parked] = [param("retried"), status === "parked"];
  if (!["yes", "no", ""].includes(retried)) throw new Mistake(`Retried is yes or no, not “${retried}”.`);
  const names = status === "live" ? LIVE : status && !parked ? [status] : [];
  const [from, to] = [time("from"), time("to")];
  if (from && to && from >= to) throw new Mistake("The time range ends before it begins.");
  const [by, of, [firstDay, lastDay = firstDay]] = [param("by"), param("of"), param("spent").split("..")];
  return {
    runIdPrefix,
    parked,
    text: param("q"),
    errorReason: param("reason"),
    retried: retried ? retried === "yes" : undefined,
    rehearsals: Boolean(param("rehearsals")),
    statuses: names.map((name) => RunStatus[name.toUpperCase() as keyof typeof RunStatus]),
    agent: param("agent"),
    schedule: param("schedule"),
    labels: Object.fromEntries(toLabels(labelsText())),
    rootsOnly: !param("children") && !needsChildren(),
    spawnedAfter: from ? timestampFromMs(from) : undefined,
    spawnedBefore: to ? timestampFromMs(to) : undefined,
    user: param("user"),
    usage: firstDay
      ? {
          firstDay,
          lastDay,
          spenders: true,
          ...{ agent: { agent: of }, model: { model: of }, label: { label: param("name"), labelValue: of } }[by],
        }
      : undefined,
  };
}

const needsChildren = () => param("id").includes(".") || param("status") === "parked" || Boolean(param("spent"));

function time(name: string) {
  const found = param(name) ? Date.parse(param(name)) : 0;
  if (Number.isNaN(found)) throw new Mistake(`“${param(name)}” is not a time such as 2027-01-31T09:00Z.`);
  return found;
}

function labelsText() {
  const written = (label: string) => {
    const pair = /^(.*?)=(.*)$/s.exec(label)?.slice(1) as Label | undefined;
    return pair ? fromLabels([pair]) : label;
  };
  return route.query.getAll("label").map(written).join(", ");
}

/** The URL has UTC, so that a link means the same to everyone. The field has the reader's zone. */
function Time({ name, label }: { name: string; label: string }) {
  const at = new Date(param(name));
  const local = at.getTime() ? new Date(at.getTime() - at.getTimezoneOffset() * 60_000).toISOString().slice(0, 16) : "";
  const read = (typed: string) => {
    if (typed && !(Date.parse(typed) > 0)) throw new Mistake(`${label} needs a year of four digits, such as 2027.`);
    return { [name]: typed && new Date(typed).toJSON() };
  };
  return (
    <label class="time">
      {label}
      <Search type="datetime-local" name={name} label={label} value={local} read={read} />
    </label>
  );
}

// A link to a run, a question's id or a line of a log will do too.
const readId = (typed: string) => ({
  id: /[0-9a-f]{24}(\.\d+)*/.exec(typed.toLowerCase())?.[0] ?? typed.toLowerCase().replace(/[\s"'`]|…$|\.{3}$/g, ""),
});

const RETRIED = [
  ["", "Retried or not"],
  ["yes", "Retried"],
  ["no", "Not retried"],
];

export function Filters() {
  useKeys({ "/": () => document.querySelector<HTMLInputElement>("[name=q]")?.select() });
  const [isOpen, setOpen] = useState(false);
  const statuses = [
    ["", "Any status"],
    ["live", "not ended"],
    ["parked"],
    ...STATUSES.map((name) => [name, statusName(name)]),
  ];
  const readLabels = (typed: string) => ({ label: toLabels(typed).map((label) => label.join("=")) });
  const whose = param("by") && ` · ${param("name") || param("by")}: ${param("of") || "none"}`;
  return (
    <div class={isOpen ? "filters" : "filters folded"} role="search">
      <Search name="q" label="Search" placeholder="Search prompts, answers and errors" />
      <button class="unfold" aria-expanded={isOpen} onClick={() => setOpen(!isOpen)}>
        {`Filters${isFiltered() ? ` (${given().length})` : ""}`}
      </button>
      <Select label="Status" value={param("status")} options={statuses} set={(status) => amend({ status })} />
      <Search name="id" label="Run id" read={readId} />
      <Search name="agent" label="Agent" />
      <Search name="label" label="Labels" placeholder="Labels: a=1, b=2" value={labelsText()} read={readLabels} />
      <Search name="schedule" label="Schedule" />
      {(may("read-tenant", "admin", "write") || param("user")) && <Search name="user" label="User" />}
      <Search name="reason" label="Error reason" />
      <span class="break" />
      <Select label="Retried" value={param("retried")} options={RETRIED} set={(retried) => amend({ retried })} />
      <Time name="from" label="From" />
      <Time name="to" label="To" />
      <Check on={Boolean(param("rehearsals"))} set={(on) => amend({ rehearsals: on ? "1" : "" })}>
        Only rehearsals
      </Check>
      {!needsChildren() && (
        <Check on={Boolean(param("children"))} set={(on) => amend({ children: on ? "1" : "" })}>
          Children too
        </Check>
      )}
      {param("spent") && <span class="chip">{`Spent on ${param("spent").replace("..", " to ")} UTC${whose}`}</span>}
      {isFiltered() && <a href={href("runs")}>Clear</a>}
    </div>
  );
}
