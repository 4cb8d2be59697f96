// A turn as a chat shows it. A run's text starts again with each reply of its model, and here the earlier ones stay.

import type { RunEvent } from "v1/event_pb";
import type { Blob } from "v1/payload_pb";
import type { Run } from "./run";
import { watches } from "./server";
import type { Asked, Tree } from "./tree";

export interface Line {
  key: string;
  kind: "user" | "agent" | "tools" | "question";
  text: string;
  /** In place of a large text. */
  blob?: Blob;
  asked?: Asked;
}

/** In order. Open questions are left out, and so is an answer that `isStreamed`. */
export function linesOf(run: Run, tree: Tree, events: RunEvent[], isStreamed: boolean) {
  const lines = new Set<Line>();
  let last: Line | undefined;
  let writing: Line | undefined;
  let unsure: Line[] = []; // Text that a reset takes back, as when a call is tried again.
  for (const { kind, sequence, runId } of events) {
    const add = (kind: Line["kind"], text: string, asked?: Asked) => {
      lines.add((last = { key: `${sequence}`, kind, text, asked }));
      return last;
    };
    switch (kind.case) {
      case "outputDelta":
        if (!writing) unsure.push((writing = add("agent", "")));
        writing.text += kind.value.text;
        break;
      case "outputReset":
        for (const line of unsure) lines.delete(line);
        [writing, unsure] = [undefined, []];
        break;
      case "modelResponded":
      case "prompted":
      case "continuing":
        [writing, unsure] = [undefined, []];
        break;
      case "received":
        writing = undefined;
        break;
      case "messageArrived":
        if (kind.value.message?.sender === run.terms.user) {
          add("user", kind.value.message.text).blob = kind.value.message.textBlob;
        }
        break;
      case "toolStarted":
        if (last?.kind !== "tools") add("tools", kind.value.name);
        else last.text = [...new Set([...last.text.split(", "), kind.value.name])].join(", ");
        break;
      case "questionAsked": {
        const asked = tree.questions.get(kind.value.questionId);
        if (asked?.answer) add("question", kind.value.text, asked);
        if (runId === run.id) writing = undefined;
      }
    }
  }
  const end = run.returned ?? run.end;
  const shown = [run.text, [...lines].findLast((line) => line.kind === "agent")?.text ?? "", ""];
  if (end && !end.truncated && !isStreamed && !shown.some((text) => text.trim() === end.finalText.trim())) {
    lines.add({ key: "end", kind: "agent", text: end.finalText, blob: end.finalTextBlob });
  }
  return [...lines];
}

/** The topic of the run's oldest wait for a message, if it has one. */
export function awaitedTopic(run: Run) {
  const waits = new Map<number, string>();
  for (const { kind, call } of run.awaitingInput ? run.events : []) {
    if (kind.case === "receiving") waits.set(call, kind.value.topic);
    else if (kind.case === "received" || kind.case === "callCancelled") waits.delete(call);
    else if (kind.case === "continued") waits.clear();
  }
  return [...waits.values()][0];
}

/** What a turn was started with that holds for the next one too. Defaults are left for the server to fill in anew. */
export async function termsOf(runId: string) {
  const stop = new AbortController();
  try {
    for await (const { kind } of watches.watchRun({ runId }, { signal: stop.signal, timeoutMs: 30_000 })) {
      if (kind.case !== "event" || kind.value.kind.case !== "spawned") continue;
      const { spec, defaulted } = kind.value.kind.value;
      const given = <T>(field: string, value: T) => (defaulted.includes(field) ? undefined : value);
      return {
        labels: spec!.labels,
        model: given("model", spec!.model),
        budget: given("budget", spec!.budget),
        maxWallSeconds: given("max_wall_seconds", spec!.maxWallSeconds),
        tools: spec!.tools,
      };
    }
  } finally {
    stop.abort();
  }
}
