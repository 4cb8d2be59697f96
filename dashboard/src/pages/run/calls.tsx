// A run's calls, with their attempts.

import { base64Encode } from "@bufbuild/protobuf/wire";
import { useMemo, useState } from "preact/hooks";
import type { Image } from "v1/event_pb";
import type { Error as Fault } from "v1/run_pb";
import type { Attempt, Call } from "../../data/calls";
import type { Run } from "../../data/run";
import { count, duration, fault, plural, when } from "../../ui/format";
import { Details, Dot, Section } from "../../ui/parts";
import { Clipped } from "../../ui/text";
import { FilesIn, Value } from "../../ui/value";
import { Transcript } from "./transcript";

const AT_ONCE = 100;
const TITLES = { model: "Model calls", tool: "Tool calls", step: "Steps" };

export function CallList({ run, kind, now }: { run: Run; kind: Call["kind"]; now: number }) {
  const [wanted, setWanted] = useState(AT_ONCE);
  const calls = [...run.calls.all.values()].filter((call) => call.kind === kind);
  if (!calls.length) return null;
  return (
    <Section title={TITLES[kind]}>
      {calls.length > wanted && (
        <button class="link" onClick={() => setWanted(wanted + AT_ONCE)}>
          Earlier ones: {count(calls.length - wanted)}
        </button>
      )}
      {calls.slice(-wanted).map((call) => (
        <CallView key={call.key} {...{ run, call, now }} />
      ))}
    </Section>
  );
}

export function CallView({ run, call, now, open }: { run: Run; call: Call; now: number; open?: boolean }) {
  const { kind, state, input, output, error, attempts } = call;
  const tries = attempts.length + Number(kind !== "model" && state !== "waiting" && state !== "cancelled");
  const summary = (
    <>
      <Dot of={state} />
      <b>{call.name}</b>
      {call.reused && <span class="chip reused">reused</span>}
      {call.tool && <span class="chip">tool</span>}
      {call.requests && <span class="chip">{plural(call.requests.length, "model call")}</span>}
      {tries > 1 && <span class="chip">{plural(tries, "attempt")}</span>}
      <code class="dim">
        {(error?.message ?? (input || undefined) ?? (typeof output === "string" ? output : "")).slice(0, 200)}
      </code>
      <span class="dim">
        {state === "waiting" ? state : call.time !== undefined && duration((call.endTime ?? now) - call.time)}
      </span>
    </>
  );
  const body = () => (
    <>
      {(kind === "tool" || (kind === "step" && input)) && <Clipped text={input ?? ""} />}
      {call.requests?.slice(-AT_ONCE).map(({ sequence, model }) => (
        <div key={`${sequence}`} class="attempt">
          <span class="dim">A call of {model || "a model"}</span>
          <TranscriptLink runId={run.id} sequence={sequence} />
        </div>
      ))}
      {attempts.slice(-AT_ONCE).map((attempt) => (
        <AttemptView
          key={`${attempt.sequence}`}
          run={run}
          attempt={attempt}
          number={attempts.indexOf(attempt) + 1}
          isModel={kind === "model"}
        />
      ))}
      {output instanceof Uint8Array ? (
        <Value runId={run.id} of={{ json: new TextDecoder().decode(output), blob: call.blob }} />
      ) : (
        output && (
          <>
            <FilesIn runId={run.id} text={output} />
            <Clipped class={state === "failed" ? "error" : ""} text={output} />
          </>
        )
      )}
      {call.images?.map((image) => (
        <Picture image={image} />
      ))}
      {error && kind !== "model" && <ErrorView error={error} />}
    </>
  );
  return (
    <div data-call={state} title={state}>
      <Details class="call" {...{ summary, body, open }} />
    </div>
  );
}

function AttemptView({
  run,
  attempt,
  number,
  isModel,
}: {
  run: Run;
  attempt: Attempt;
  number: number;
  isModel: boolean;
}) {
  return (
    <div class="attempt">
      <span class="dim">
        Attempt {number}
        {attempt.retryTime && ` failed, and the next is due ${when(attempt.retryTime)}`}
      </span>
      {isModel && <TranscriptLink runId={run.id} sequence={attempt.sequence} />}
      {attempt.error && <ErrorView error={attempt.error} />}
    </div>
  );
}

function TranscriptLink(call: { runId: string; sequence: bigint }) {
  const [reading, setReading] = useState(false);
  return (
    <>
      <button class="link" onClick={() => setReading(true)}>
        Transcript
      </button>
      {reading && <Transcript {...call} close={() => setReading(false)} />}
    </>
  );
}

export const ErrorView = ({ error }: { error: Fault }) => (
  <>
    <pre class="error">{fault(error)}</pre>
    {error.traceback && <pre class="traceback">{error.traceback}</pre>}
  </>
);

function Picture({ image }: { image: Image }) {
  const src = useMemo(() => `data:${image.mediaType};base64,${base64Encode(image.data)}`, [image]);
  return <img src={src} alt="An image that the tool gave" />;
}
