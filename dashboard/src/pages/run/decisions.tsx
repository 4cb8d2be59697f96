// The probabilities that a decision gave to each answer.

import { useMemo } from "preact/hooks";
import type { Run } from "../../data/run";
import { Section } from "../../ui/parts";

// No other agent can have this name, so the shape of its result is known.
const DECIDER = "runtree/decide";
const MAX_BARS = 8;

interface Decision {
  value: boolean | string | number;
  probabilities: Record<string, number>;
  calibrated: boolean;
  by_person: boolean;
}

export function Decisions({ run }: { run: Run }) {
  const json = run.spec.agent === DECIDER && run.status === "completed" && run.end?.structuredPayload?.json;
  const made = useMemo(() => Object.entries(JSON.parse(json || "{}") as Record<string, Decision>), [json]);
  return made.length ? <Section title="Decisions">{made.map(bars)}</Section> : null;
}

function bars([name, { value, probabilities, calibrated, by_person }]: [string, Decision]) {
  const answers = Object.entries(probabilities).sort(([, a], [, b]) => b - a);
  const said = typeof value === "boolean" ? (value ? "yes" : "no") : value;
  return (
    <div key={name} class="message">
      <p class="text">
        {name}: <b>{said}</b>
        {by_person && <span class="chip">by a person</span>}
        <span class="chip">{calibrated ? "calibrated" : "not calibrated"}</span>
      </p>
      {answers.slice(0, MAX_BARS).map(([answer, share]) => (
        <div class="budget">
          <span class="dim text">{answer}</span>
          <span>{`${(100 * share).toFixed(1)}%`}</span>
          <div class="meter">
            <div style={{ width: `${100 * share}%` }} />
          </div>
        </div>
      ))}
      {answers.length > MAX_BARS && <p class="dim">The result has the other answers.</p>}
    </div>
  );
}
