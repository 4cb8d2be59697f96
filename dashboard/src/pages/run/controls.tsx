// Pause, resume, cancel and messages. What they change comes back as events, like everything else.

import { useRef, useState } from "preact/hooks";
import { Runner } from "v1/event_pb";
import { SpawnMode } from "v1/run_pb";
import type { Run } from "../../data/run";
import { runs } from "../../data/server";
import { may } from "../../data/session";
import { once, Trigger, useAction } from "../../ui/action";
import { Composer } from "../../ui/composer";
import { place } from "../../ui/format";
import { useDraft } from "../../ui/hooks";
import { Alert, Check, Details, Dialog, Field, Section } from "../../ui/parts";
import { PlainText, Value } from "../../ui/value";
import { Mistake, toJson } from "../../ui/typed";

const MAX_MESSAGES = 100;

/** A run that `holds` a batch has no Resume, which would approve it. */
export function Controls({ run, off, holds }: { run: Run; off?: string; holds: boolean }) {
  const action = useAction(run.status);
  const [cancelling, setCancelling] = useState(false);
  const [runId, paused] = [run.id, run.status === "paused"];
  const press = () =>
    action.run(`${paused ? "resume" : "pause"} ${run.spec.agent}`, () =>
      paused ? runs.resumeRun({ runId, unlessHeld: true }) : runs.pauseRun({ runId }),
    );
  if (!may("write")) return null;
  return (
    <>
      <div class="buttons">
        {!run.end && (
          <Trigger action={action} press={press} off={off ?? (holds ? "Answer its held fan-out first" : undefined)}>
            {paused ? "Resume" : "Pause"}
          </Trigger>
        )}
        {run.subtree().some((below) => !below.end) && (
          <button class="danger" disabled={Boolean(off)} title={off} onClick={() => setCancelling(true)}>
            Cancel
          </button>
        )}
      </div>
      <Alert>{action.error}</Alert>
      {cancelling && <CancelDialog run={run} close={() => setCancelling(false)} />}
    </>
  );
}

function CancelDialog({ run, close }: { run: Run; close: () => void }) {
  const action = useAction();
  const [includeDetached, setIncluded] = useState(Boolean(run.end));
  const hasDetached = run.subtree().some((below) => below !== run && below.terms.mode === SpawnMode.DETACH);
  const cancel = () =>
    action.run(`cancel ${run.spec.agent}`, () => runs.cancelRun({ runId: run.id, includeDetached }).then(close));
  return (
    <Dialog title={`Cancel ${run.spec.agent}${place(run.id)}?`} close={close}>
      <p>The run and its attached descendants end for good. Their text and usage are kept.</p>
      {hasDetached && (
        <Check on={includeDetached} set={setIncluded}>
          Detached runs too
        </Check>
      )}
      <div class="buttons">
        <button onClick={close}>Keep it</button>
        <Trigger action={action} kind="danger" press={cancel}>
          Cancel the run
        </Trigger>
      </div>
      <Alert>{action.error}</Alert>
    </Dialog>
  );
}

const EMPTY = { text: "", topic: "", data: "", interrupt: false };

/** A run's mailbox. The box outlasts the run if it has something typed. */
export function Messages({ run, off }: { run: Run; off?: string }) {
  const [typed, set] = useDraft(`message ${run.id}`, EMPTY);
  const latest = useRef(typed);
  latest.current = typed;
  const action = useAction();
  const isOpen = (may("write") && !(run.end ?? run.returned)) || Boolean(typed.text || typed.data);
  if (!isOpen && !run.messages.size) return null;
  const send = () =>
    action.run("send", async () => {
      const { text, topic, interrupt } = typed;
      if (!text.trim() && !typed.data.trim()) throw new Mistake("Write something first.");
      const dataPayload = typed.data.trim() ? { json: JSON.stringify(toJson(typed.data, "Data")) } : undefined;
      await once(runs.sendMessage, { runId: run.id, text, topic: topic.trim(), dataPayload, interrupt });
      set({ ...latest.current, text: latest.current.text.replace(text, ""), data: "" });
    });
  const waiting = run.awaitingInput && run.events.findLast((event) => event.kind.case === "receiving")?.kind;
  const topic = waiting && waiting.case === "receiving" ? waiting.value.topic : "";
  const options = () => (
    <div class="form">
      <Field label="Topic" value={typed.topic} set={(topic) => set({ ...typed, topic })} />
      <Field label="Data, as JSON" lines value={typed.data} set={(data) => set({ ...typed, data })} />
      {run.terms.runner === Runner.MODEL && (
        <Check on={typed.interrupt} set={(interrupt) => set({ ...typed, interrupt })}>
          Interrupt the model
        </Check>
      )}
    </div>
  );
  return (
    <Section title="Messages">
      {[...run.messages].slice(-MAX_MESSAGES).map(([sequence, { message, read }]) => (
        <div key={`${sequence}`} class="message">
          <span class="dim">{[message?.sender, message?.topic, !read && "unread"].filter(Boolean).join(" · ")}</span>
          {message?.textBlob ? (
            <PlainText runId={run.id} text="" blob={message.textBlob} />
          ) : (
            <p class="text">{message?.text}</p>
          )}
          {message?.dataPayload && <Value runId={run.id} of={message.dataPayload} />}
        </div>
      ))}
      {isOpen && (
        <fieldset disabled={Boolean(off)}>
          {topic && <p class="dim">Its last wait was for the topic “{topic}”.</p>}
          <Composer label="Message" text={typed.text} set={(text) => set({ ...typed, text })} send={send}>
            <Trigger action={action} press={send} off={off}>
              Send
            </Trigger>
          </Composer>
          <Details
            summary="Topic and data"
            open={Boolean(topic || typed.topic || typed.data || typed.interrupt)}
            body={options}
          />
          <Alert>{action.error}</Alert>
        </fieldset>
      )}
    </Section>
  );
}
