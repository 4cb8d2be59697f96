// Cost by day, in groups, against the tenant's daily cap.

import { UsageGroup, type UsageRow } from "v1/usage_pb";
import { runs } from "../data/server";
import { may } from "../data/session";
import { add, noUsage, tokensOf, type Usage } from "../data/values";
import { cost, count, dollars } from "../ui/format";
import { usePolled, useTitle } from "../ui/hooks";
import { Figure, Meter, Notice, Select, Waiting } from "../ui/parts";
import { amend, href, param } from "../ui/route";
import { Search } from "../ui/search";

const GROUPS = { agent: UsageGroup.AGENT, model: UsageGroup.MODEL, user: UsageGroup.USER, label: UsageGroup.LABEL };
const PERIODS = ["7", "30", "90"];
// So many groups keep a colour throughout. Grey comes next, and then those that each day gives out anew.
const COLOURS = 7;
const OTHERS = COLOURS;
const DAY_COLOURS = 2;
const MAX_LISTED = 200;
const DAY_MS = 86_400_000;

type By = keyof typeof GROUPS;

const dayOf = (time: number) => new Date(time).toISOString().slice(0, 10);
const sum = (rows: UsageRow[]) => rows.reduce((total, row) => add(total, row.usage), noUsage());
const savedBy = (rows: UsageRow[]) =>
  rows.reduce((saved, { usage }) => saved + (usage ? usage.plainCostMicros - usage.costMicros : 0n), 0n);
// Writing to a cache costs extra, and pays only if it is read.
const saving = (micros: bigint) => (micros < 0 ? `−${dollars(-micros)}` : dollars(micros));

export function SpendPage() {
  useTitle("Spend");
  const by = (Object.keys(GROUPS).find((name) => name === param("by")) ?? "agent") as By;
  const days = PERIODS.find((each) => each === param("days")) ?? "30";
  const label = by === "label" ? param("name") : "";
  return (
    <main class="page wide spend">
      <h1>Spend</h1>
      <div class="filters">
        <Select
          label="Period"
          value={days}
          options={PERIODS.map((n) => [n, `Last ${n} days`])}
          set={(days) => amend({ days })}
        />
        <Select
          label="Group by"
          value={by}
          options={Object.keys(GROUPS).map((name) => [name, `By ${name}`])}
          set={(by) => amend({ by })}
        />
        {by === "label" && <Search name="name" label="Label's name" />}
        <span class="dim">Days are in UTC.{!may("read-tenant") && " This is your own spend."}</span>
      </div>
      {by === "label" && !label ? (
        <Notice title="Name a label">Such as team, for runs labelled team=web.</Notice>
      ) : (
        <Report by={by} label={label} days={Number(days)} />
      )}
    </main>
  );
}

function Report({ by, label, days }: { by: By; label: string; days: number }) {
  const ask = async (options: { signal: AbortSignal }) => {
    const { lastDay } = await runs.getUsage({}, options); // Today, by the server's clock.
    const firstDay = dayOf(Date.parse(lastDay) - (days - 1) * DAY_MS);
    return runs.getUsage({ firstDay, lastDay, groupBy: [UsageGroup.DAY, GROUPS[by]], label }, options);
  };
  const { value: report, link } = usePolled([by, label, days], ask, 5000);
  if (link.error || !report) return <Waiting link={link} />;
  const { firstDay, lastDay, rows, maxCostMicrosPerDay: cap } = report;
  const grouped = (some: UsageRow[]) =>
    [...Map.groupBy(some, (row) => row[by === "label" ? "labelValue" : by])]
      .map(([name, own]) => ({ name, total: sum(own), saved: savedBy(own) }))
      .sort((a, b) => Number(b.total.costMicros - a.total.costMicros || tokensOf(b.total) - tokensOf(a.total)));
  const byDay = Map.groupBy(rows, (row) => row.day);
  const period = Array.from({ length: days }, (_, n) => dayOf(Date.parse(firstDay) + n * DAY_MS));
  const whole = grouped(rows);
  const leaders = whole.slice(0, COLOURS).map(({ name }) => name);
  const columns = period.map((day) => ({ day, parts: partsOf(grouped(byDay.get(day) ?? []), leaders) }));
  const behind = (spent: string, of?: string) => {
    if (of === undefined) return href("runs", "", { spent });
    if (!of && (by === "label" || by === "user")) return undefined; // No filter says "without one".
    return href("runs", "", by === "user" ? { spent, user: of } : { spent, by, of, name: label });
  };
  const chosen = columns.find(({ day }) => day === param("day"));
  const [shown, span] = chosen ? [byDay.get(chosen.day) ?? [], chosen.day] : [rows, `${firstDay}..${lastDay}`];
  const groups = chosen ? grouped(shown) : whole;
  const colourOf = (name: string) =>
    chosen?.parts.find((part) => part.name === name)?.colour ??
    (leaders.includes(name) ? leaders.indexOf(name) : OTHERS);
  const options = period.toReversed().map((day) => [day, `${day}: ${cost(sum(byDay.get(day) ?? []))}`]);
  const saves = rows.some((row) => savedBy([row]));
  const figures = (total: Usage, saved: bigint) => (
    <>
      <td>{count(tokensOf(total))}</td>
      {saves && <td>{saving(saved)}</td>}
      <td>{cost(total)}</td>
    </>
  );
  return (
    <>
      <div class="card stack">
        <div class="summary">
          <div class="heading">
            {cap !== undefined && (
              <Meter name="The tenant's daily cap" used={report.tenantCostMicrosToday} limit={cap} show={dollars} />
            )}
          </div>
          <Figure name="Today" value={cost(sum(byDay.get(lastDay) ?? []))} />
          <Figure name={`${days} days`} value={cost(report.total)} />
          <Figure name="Saved by caches and batches" value={saving(savedBy(rows))} />
        </div>
        {rows.length ? (
          // One user's bars say nothing of how near the cap was.
          <Chart {...{ columns, behind }} chosen={chosen?.day} limit={may("read-tenant") ? cap : undefined} />
        ) : (
          <Notice title="Nothing was spent in these days" />
        )}
      </div>
      {rows.length > 0 && (
        <div class="card">
          <table class="groups">
            <caption>
              <Select
                label="Day"
                value={chosen?.day ?? ""}
                options={[["", `All ${days} days`], ...options]}
                set={(day) => amend({ day })}
              />
            </caption>
            <tbody>
              <tr>
                {[label || by, "Tokens", ...(saves ? ["Saved"] : []), "Cost"].map((name) => (
                  <th scope="col">{name}</th>
                ))}
              </tr>
              {groups.slice(0, MAX_LISTED).map(({ name, total, saved }) => (
                <tr key={name}>
                  <th scope="row">
                    <span class="swatch" data-colour={colourOf(name)} />
                    <a href={behind(span, name)}>{name || (by === "user" ? "deleted users" : `no ${by}`)}</a>
                  </th>
                  {figures(total, saved)}
                </tr>
              ))}
            </tbody>
            <tfoot>
              <tr>
                <th scope="row">
                  <a href={behind(span)}>Total</a>
                </th>
                {figures(sum(shown), savedBy(shown))}
              </tr>
            </tfoot>
          </table>
          {groups.length > MAX_LISTED && (
            <footer>The total has {count(groups.length - MAX_LISTED)} more, which cost less.</footer>
          )}
        </div>
      )}
    </>
  );
}

interface Part {
  /** Undefined for all others. */
  name?: string;
  total: Usage;
  colour: number;
}

/** A day's bar names the period's leaders, and whoever else spent most on that day. `groups` has the dearest first. */
function partsOf(groups: { name: string; total: Usage }[], leaders: string[]): Part[] {
  const rest = groups.filter(({ name }) => !leaders.includes(name));
  return [
    ...leaders.flatMap((name, colour) =>
      groups.filter((each) => each.name === name).map((each) => ({ ...each, colour })),
    ),
    ...rest.slice(0, DAY_COLOURS).map((each, n) => ({ ...each, colour: OTHERS + 1 + n })),
    { total: rest.slice(DAY_COLOURS).reduce((all, { total }) => add(all, total), noUsage()), colour: OTHERS },
  ].filter(({ total }) => total.costMicros > 0);
}

interface ChartProps {
  columns: { day: string; parts: Part[] }[];
  chosen?: string;
  limit?: bigint;
  behind: (day: string, group?: string) => string | undefined;
}

/** For the pointer. The keyboard has the same figures and links in the table, a day at a time. */
function Chart({ columns, chosen, limit, behind }: ChartProps) {
  const days = columns.length;
  const most = Math.max(
    1,
    ...columns.map(({ parts }) => parts.reduce((all, part) => all + Number(part.total.costMicros), 0)),
  );
  // A cap far above would flatten the bars.
  const cap = Number(limit ?? Infinity);
  const highest = 1.05 * (cap <= 10 * most ? Math.max(cap, most) : most);
  const step = [1, 2, 5, 10]
    .map((n) => n * 10 ** Math.max(0, Math.floor(Math.log10(highest / 5))))
    .find((n) => highest / n <= 5)!;
  const share = (micros: number | bigint) => `${(100 * Number(micros)) / highest}%`;
  return (
    <div class="plot" role="group" aria-label="Cost by day">
      {Array.from({ length: Math.floor(highest / step) + 1 }, (_, n) => (
        <span class="level" style={{ bottom: share(n * step) }}>
          <span>{step < 10_000 ? dollars(n * step) : `$${((n * step) / 1e6).toFixed(2)}`}</span>
        </span>
      ))}
      {columns.map(({ day, parts }, n) => (
        <div
          key={day}
          class={day === chosen ? "day chosen" : "day"}
          onClick={({ target }) => (target as Element).matches("[href]") || amend({ day: day === chosen ? "" : day })}
        >
          {parts.map(({ name, total, colour }) => {
            const title = `${day}, ${name === "" ? "none" : (name ?? "all others")}: ${cost(total)}`;
            return (
              <a
                href={name === undefined ? undefined : behind(day, name)}
                tabIndex={-1}
                title={title}
                aria-label={title}
                data-colour={colour}
                style={{ height: share(total.costMicros) }}
              />
            );
          })}
          {(days - 1 - n) % Math.ceil(days / 5) === 0 && <span>{day.slice(5)}</span>}
        </div>
      ))}
      {cap < highest && (
        <span class="level cap" style={{ bottom: share(cap) }}>
          <span>Daily cap {dollars(cap)}</span>
        </span>
      )}
    </div>
  );
}
