// Schedules and their slots. They have no watch, so the page asks again every few seconds.

import { useRef } from "preact/hooks";
import type { Budget, RunStatus } from "v1/run_pb";
import { ConcurrencyPolicy, type Schedule, type Slot, SlotOutcome } from "v1/schedule_pb";
import { paged } from "../data/link";
import { schedules } from "../data/server";
import { caller } from "../data/session";
import { ms, statusOf } from "../data/values";
import { count, dollars, duration, whenIn } from "../ui/format";
import { usePolled, useTitle } from "../ui/hooks";
import { Facts, labelLinks, Notice, Section, Status, Waiting } from "../ui/parts";
import { amend, href, route } from "../ui/route";
import { Rows } from "../ui/rows";
import { Files, PlainText, Value } from "../ui/value";

/** A cron of six fields has seconds, and so has a slot that was triggered. */
const timeIn = ({ cron, timeZone }: Schedule, time: number) =>
  whenIn(time, timeZone || "UTC", cron.trim().split(/\s+/).length > 5 || time % 60_000 > 0);

const nextTimes = (schedule: Schedule) =>
  schedule.paused ? [] : schedule.nextFireTimes.map((time) => timeIn(schedule, ms(time)));

const budgetOf = ({ maxCostMicros, maxTokens, ask }: Budget) =>
  [maxCostMicros && dollars(maxCostMicros), maxTokens && `${count(maxTokens)} tokens`, ask && "asks for more"]
    .filter(Boolean)
    .join(", ");

export function SchedulesPage() {
  useTitle("Schedules");
  const { value, link } = usePolled([], (options) =>
    paged(Infinity, (pageToken) => schedules.listSchedules({ pageToken }, options)),
  );
  if (link.error || !value) return <Waiting link={link} />;
  const items = value.pages.flatMap((page) => page.schedules);
  const lastEnds = new Map(value.pages.flatMap((page) => Object.entries(page.lastEnds)));
  if (!items.length) {
    return (
      <Notice title="No schedules yet">
        Create one with <code>runtree schedule create NAME CRON AGENT PROMPT</code>.
      </Notice>
    );
  }
  const selected = route.id ? items.findIndex(({ name }) => name === route.id) : 0;
  const schedule = items[selected];
  const select = ({ name }: Schedule) => amend({}, name);
  return (
    <main class="schedules">
      <div class="title">
        <h1>Schedules</h1>
      </div>
      <div class="card">
        <div class="columns schedule-row">
          {["Status", "Name", "Cron", "Agent", "Last run", "Next"].map((name) => (
            <span>{name}</span>
          ))}
        </div>
        <Rows
          {...{ items, selected, select }}
          name="schedule-list"
          label="Schedules"
          height={34}
          keyOf={({ name }) => name}
          selection={route.id}
          row={(each, props) => (
            <div {...props} class="row schedule-row" role="option" onClick={() => select(each)}>
              <Status of={each.paused ? "paused" : "active"} />
              <b title={each.name}>{each.name}</b>
              <code>{each.cron}</code>
              <span>{each.spec?.agent}</span>
              {lastEnds.has(each.name) ? <Status of={statusOf(lastEnds.get(each.name)!)} /> : <span />}
              <span class="dim">{nextTimes(each)[0]}</span>
            </div>
          )}
        />
      </div>
      <aside class="card detail" aria-label="Selected schedule">
        {schedule ? (
          <Detail key={schedule.name} schedule={schedule} />
        ) : (
          <Notice title="No such schedule">{route.id}</Notice>
        )}
      </aside>
    </main>
  );
}

function Detail({ schedule }: { schedule: Schedule }) {
  const { name, spec, paused } = schedule;
  const zone = schedule.timeZone || "UTC";
  const wanted = useRef(1);
  const { value, link } = usePolled([], (options) =>
    paged(wanted.current, (pageToken) => schedules.listSlots({ name, pageToken }, options)),
  );
  const slots = value?.pages.flatMap((page) => page.slots);
  const statuses = new Map(value?.pages.flatMap((page) => Object.entries(page.runStatuses)));
  // Another user's files can be read only through a run that names them.
  const runId = schedule.user === caller?.user ? "" : slots?.find((each) => statuses.has(each.runId))?.runId;
  const loadMore = () => {
    wanted.current += 1;
    link.again();
  };
  return (
    <>
      <header>
        <h2>{name}</h2>
        <Status of={paused ? "paused" : "active"} />
        <div class="buttons">
          <a href={href("runs", "", { schedule: name })}>Its runs</a>
        </div>
      </header>
      <Section title="Definition">
        <Facts
          of={{
            Cron: [<code>{schedule.cron}</code>, ` in ${zone}`],
            Agent: spec?.agent,
            Model: spec?.model,
            Budget: spec?.budget && budgetOf(spec.budget),
            "Wall limit": spec?.maxWallSeconds && duration(1000 * spec.maxWallSeconds),
            Tools: spec?.tools.join(", "),
            Conversation: spec?.conversation,
            "On overlap": ConcurrencyPolicy[schedule.concurrencyPolicy || ConcurrencyPolicy.FORBID]?.toLowerCase(),
            "Catches up": String(schedule.catchUpMax ?? 1),
            User: schedule.user,
            Labels: labelLinks(spec?.labels ?? {}),
            Next: !paused && nextTimes(schedule).map((time) => <div>{time}</div>),
          }}
        />
      </Section>
      {spec?.prompt && (
        <Section title="Prompt">
          <PlainText runId={runId} text={spec.prompt} blob={spec.promptBlob} />
        </Section>
      )}
      {spec && spec.files.length > 0 && (
        <Section title="Files">
          <Files runId={runId} files={spec.files} />
        </Section>
      )}
      {spec?.params && Object.keys(spec.params).length > 0 && (
        <Section title="Params">
          <Value runId={runId} of={spec.paramsPayload!} />
        </Section>
      )}
      <Section title="Slots">
        {link.error || !slots ? (
          <Waiting link={link} />
        ) : (
          slots.map((each) => slot(each, schedule, statuses.get(each.runId)))
        )}
        {slots?.length === 0 && <p class="dim">None yet.</p>}
        {value?.more && <button onClick={loadMore}>Load more</button>}
      </Section>
    </>
  );
}

const WHY: Record<string, string> = {
  fired: "Its run was pruned or deleted.",
  skipped: "The last run was still going.",
  missed: "No server was there in time.",
};

function slot({ time, outcome, runId, error, triggered }: Slot, schedule: Schedule, ofRun?: RunStatus) {
  const status = ofRun ? statusOf(ofRun) : (SlotOutcome[outcome]?.toLowerCase() ?? "unknown");
  return (
    <div class="slot">
      <span>{timeIn(schedule, ms(time))}</span>
      <Status of={status} />
      <span>
        {ofRun ? <a href={href("runs", runId)}>Open run</a> : <span class="dim">{error?.message ?? WHY[status]}</span>}
        {triggered && <span class="chip">triggered</span>}
      </span>
    </div>
  );
}
