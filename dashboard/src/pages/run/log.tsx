// The event log. Choosing an event shows the tree as of that event.

import { type JsonObject, toJson } from "@bufbuild/protobuf";
import { HoldUp, type RunEvent, RunEventSchema } from "v1/event_pb";
import type { ChildStatus } from "v1/run_pb";
import { Verdict } from "v1/talk_pb";
import type { Tree } from "../../data/tree";
import { decoded, ms, statusOf } from "../../data/values";
import { cost, count, dollars, duration, estimate, fault, place, when, words } from "../../ui/format";
import { Check } from "../../ui/parts";
import { amend, param } from "../../ui/route";
import { Rows } from "../../ui/rows";

export function Log({ events: all, tree, runId, at }: { events: RunEvent[]; tree: Tree; runId: string; at: number }) {
  const own = param("log") === "run";
  const events = own ? (tree.runs.get(runId)?.events ?? []) : all;
  const select = (event: RunEvent) => amend({ at: `${event.sequence}` });
  return (
    <div class="events">
      <div class="columns">
        <span>Events</span>
        <Check on={own} set={(on) => amend({ log: on ? "run" : "" })}>
          Selected run only
        </Check>
      </div>
      <Rows
        name="log"
        label="Events"
        tail
        height={22}
        items={events}
        keyOf={(event) => `${event.sequence}`}
        selected={at ? events.findLastIndex((event) => event.sequence <= at) : -1}
        selection={`${at} ${own && runId}`}
        select={select}
        row={(event, props) => (
          <div
            {...props}
            class={`row event-row ${at && event.sequence > at ? "later" : ""}`}
            role="option"
            data-kind={event.kind.case}
            onClick={() => select(event)}
          >
            <span class="dim">{`${event.sequence}`}</span>
            <span class="dim" title={when(ms(event.time))}>
              +{duration(ms(event.time) - tree.root!.spawnTime)}
            </span>
            <span>
              {tree.runs.get(event.runId)?.spec.agent}
              <span class="dim">{place(event.runId)}</span>
            </span>
            <b>{words(event.kind.case ?? "unknown")}</b>
            <span class="dim">
              {event.reused && <span class="chip reused">reused</span>}
              {summarise(event, tree).slice(0, 200)}
            </span>
          </div>
        )}
      />
    </div>
  );
}

const HOLD_UPS = {
  [HoldUp.UNSPECIFIED]: "",
  [HoldUp.QUEUE]: "by a limit or a permit",
  [HoldUp.NO_HOST]: "as no server has its agent",
  [HoldUp.BATCH]: "by a provider's batch",
};

function summarise({ kind, callLabel }: RunEvent, tree: Tree): string {
  const named = (runId: string) => `${tree.runs.get(runId)?.spec.agent ?? ""}${place(runId)}`;
  const standing = (child: ChildStatus) => `${named(child.childRunId)} ${words(statusOf(child.status))}`;
  const few = <T,>(items: T[], say: (item: T) => string) => items.slice(0, 20).map(say).join(", ");
  switch (kind.case) {
    case "spawned":
      return kind.value.spec?.promptBlob?.beginning ?? kind.value.spec?.prompt ?? "";
    case "announced":
      return `${kind.value.held ? "held: " : ""}${estimate(kind.value.estimate)}`;
    case "childFinished":
      return standing(kind.value);
    case "awaiting":
      return few(kind.value.childRunIds, named);
    case "polled":
      return few(kind.value.children, standing);
    case "sleeping":
      return `until ${when(ms(kind.value.deadline))}`;
    case "stepsRequested":
      return few(kind.value.steps, (step) => step.callLabel);
    case "stepFinished":
      return kind.value.error ? `${kind.value.name}: ${kind.value.error.message}` : kind.value.name;
    case "outputDelta":
    case "prompted":
    case "summarized":
    case "questionAsked":
      return kind.value.text;
    case "questionClosed":
      return [Verdict[kind.value.answer?.verdict ?? 0]?.toLowerCase(), kind.value.answer?.user]
        .filter(Boolean)
        .join(" by ");
    case "messageArrived":
      return `${kind.value.message?.sender}: ${kind.value.message?.textBlob?.beginning ?? kind.value.message?.text}`;
    case "usageReported":
    case "usageSaved":
      return `${count(kind.value.inputTokens)} in · ${count(kind.value.outputTokens)} out · ${cost(kind.value)}`;
    case "stateChanged":
      return "@omitted" in kind.value ? "a large value" : few(Object.keys(kind.value), String);
    case "labelled":
      return few(Object.entries(kind.value.labels), (label) => label.join("="));
    case "keptBack": {
      const { share, tokens, costMicros } = kind.value;
      const amounts = [costMicros && dollars(costMicros), tokens && `${count(tokens)} tokens`].filter(Boolean);
      return `${amounts.join(" and ") || `${Math.round(100 * share)}%`} of its budget, which no other run can spend`;
    }
    case "claimed":
      return kind.value.workerId;
    case "modelRequested":
    case "reserved":
      return kind.value.model;
    case "modelResponded":
      return kind.value.text || few(kind.value.toolCalls, (call) => call.name);
    case "toolStarted":
      return `${kind.value.name} ${kind.value.arguments}`;
    case "toolFinished":
      return `${kind.value.name}${kind.value.isError ? " failed" : ""}: ${kind.value.content}`;
    case "refused":
    case "modelFailed":
      return fault(kind.value);
    case "attemptFailed":
    case "parked":
      return fault(kind.value.error);
    case "stopping":
      return fault(kind.value.end?.error) || (kind.value.end?.stopReason ?? "");
    case "cleanedUp":
      return kind.value.skipped ? "skipped" : "";
    case "drawn":
      return `${callLabel}: ${kind.value.value}`;
    case "queued":
      return kind.value.reason;
    case "heldUp":
      return HOLD_UPS[kind.value.cause];
    case "returned":
    case "completed":
    case "failed":
    case "cancelled":
    case "timedOut":
      return (
        fault(kind.value.error) ||
        (kind.value.finalTextBlob?.beginning ?? kind.value.finalText) ||
        kind.value.stopReason
      );
    default:
      return callLabel;
  }
}

/** Protobuf's JSON, with what it would give as base64 spelled out. */
export function eventJson(event: RunEvent) {
  const { kind } = event;
  try {
    const whole = toJson(RunEventSchema, event) as JsonObject;
    for (const [name, value] of Object.entries(kind.value ?? {})) {
      if (value instanceof Uint8Array && value.length && name !== "specDigest")
        (whole[kind.case!] as JsonObject)[name] = decoded(value);
    }
    return whole;
  } catch (error) {
    return String(error); // Runs from the first release can hold NaN.
  }
}
