// Folds a tree's events into its runs, to the same effect as GetRun.

import { HoldUp, type RunEvent } from "v1/event_pb";
import type { Error as Fault } from "v1/run_pb";
import type { Answer, Question } from "v1/talk_pb";
import { Run } from "./run";
import { add, ms, noUsage, statusOf } from "./values";

export interface Asked {
  question: Question;
  call: number;
  answer?: Answer;
}

export class Tree {
  readonly runs = new Map<string, Run>();
  readonly questions = new Map<string, Asked>();
  /** Those that were really called, which leaves out the models of reused answers. */
  readonly models = new Set<string>();
  root?: Run;
  last?: RunEvent;
  live = 0;
  hasSandbox = false;

  get sequence() {
    return Number(this.last?.sequence ?? 0);
  }

  get open() {
    return [...this.questions.values()].filter((asked) => !asked.answer);
  }

  apply(event: RunEvent) {
    const { kind } = (this.last = event);
    const time = ms(event.time);
    this.hasSandbox ||= Boolean(workspaceOf(event));
    if (kind.case === "spawned") {
      const run = new Run(event.runId, kind.value, time, this.runs.get(event.parentRunId));
      this.runs.set(run.id, run);
      run.parent?.children.push(run);
      this.root ??= run;
      this.live += 1;
    } else if (kind.case === "questionAsked") {
      this.questions.set(kind.value.questionId, { question: kind.value, call: event.call });
    } else if (kind.case === "questionClosed") {
      const asked = this.questions.get(kind.value.answer?.questionId ?? "");
      if (asked) asked.answer = kind.value.answer;
    }
    // A watch without descendants still has their questions.
    const run = this.runs.get(event.runId);
    if (!run) return;
    const status = statusOf(event.status);
    if (run.status !== status) run.spans.push({ status, from: time });
    run.status = status;
    run.awaitingInput = event.awaitingInput;
    run.events.push(event);
    run.calls.apply(event, time);
    this.#change(run, event, time);
  }

  #change(run: Run, event: RunEvent, time: number) {
    const { kind } = event;
    switch (kind.case) {
      case "queued":
        run.queued = kind.value;
        break;
      case "dequeued":
        run.queued = undefined;
        break;
      case "admitted":
        [run.state, run.queued] = [kind.value.statePayload ?? run.state, undefined];
        break;
      case "started":
        run.startTime ??= time;
        break;
      case "continued": {
        // The events that led to these may have been pruned.
        const { input, statePayload, usage, totalUsage, budget, startTime } = kind.value;
        const { prompt = "", promptBlob, params, paramsPayload } = input ?? {};
        run.spec = { ...run.spec, prompt, promptBlob, params, paramsPayload };
        run.spec.labels = { ...run.spec.labels, ...kind.value.labels };
        [run.state, run.startTime] = [statePayload, ms(startTime)];
        run.budget = budget ?? run.budget;
        if (usage) add(Object.assign(run.usage, noUsage()), usage);
        if (totalUsage) add(Object.assign(run.total, noUsage()), totalUsage);
        break;
      }
      case "returned":
        [run.returned, run.parked] = [kind.value, undefined];
        break;
      case "stopping":
        [run.end, run.parked] = [kind.value.end, undefined];
        break;
      case "completed":
      case "failed":
      case "cancelled":
      case "timedOut":
        [run.end, run.endTime, run.parked, run.reused] = [kind.value, time, undefined, event.reused];
        this.live -= 1;
        if (event.reused) for (const above of run.lineage()) above.reuse.runs += 1;
        break;
      case "parked":
        run.parked = kind.value;
        break;
      case "heldUp":
        run.heldUp = kind.value.cause;
        break;
      case "released":
        run.heldUp = HoldUp.UNSPECIFIED;
        break;
      case "reserved":
        this.models.add(kind.value.model);
        break;
      case "unparked":
        run.parked = undefined;
        break;
      case "announced":
        run.batches.set(event.call, kind.value);
        for (const { agent, title, error } of kind.value.children) if (error) refuse(run, agent, title, error);
        break;
      case "refused":
        if (event.callLabel.includes(" spawn of ")) refuse(run, "", event.callLabel, kind.value);
        break;
      case "outputDelta":
        run.text += kind.value.text;
        break;
      case "outputReset":
        run.text = "";
        break;
      case "labelled":
        run.spec = { ...run.spec, labels: { ...run.spec.labels, ...kind.value.labels } };
        break;
      case "stateChanged":
        run.state = event.stateChangedPayload;
        break;
      case "modelRequested":
        this.models.add((run.model = kind.value.model));
        break;
      case "usageReported":
        add(run.usage, kind.value);
        for (const above of run.lineage()) add(above.total, kind.value);
        break;
      case "usageSaved":
        for (const above of run.lineage()) add(above.reuse.saved, kind.value);
        break;
      case "stepFinished":
      case "toolFinished":
      case "modelResponded":
      case "summarized":
        if (event.reused) for (const above of run.lineage()) above.reuse.calls += 1;
        if (run.closing && kind.case === "modelResponded") run.closing = kind.value.cutBy ? "asked" : "answered";
        break;
      case "questionAsked":
        for (const above of run.lineage()) above.openQuestions += 1;
        break;
      case "questionClosed":
        for (const above of run.lineage()) above.openQuestions -= 1;
        run.budget = kind.value.budget ?? run.budget;
        break;
      case "messageArrived":
        run.messages.set(event.sequence, { message: kind.value.message, read: false });
        break;
      case "received":
        mark(run, [kind.value.messageSequence], true);
        break;
      case "prompted":
        mark(run, kind.value.messageSequences, true);
        if (run.closing || kind.value.stopReason) run.closing = "asked";
        break;
      case "callCancelled": {
        // A message that the code never saw goes back in the mailbox.
        const answer = run.messages.size && run.events.findLast((e) => e.call === event.call && e !== event)?.kind;
        if (answer && answer.case === "received") mark(run, [answer.value.messageSequence], false);
      }
    }
  }
}

function workspaceOf({ kind }: RunEvent) {
  if (kind.case === "spawned") return kind.value.fork?.workspaceId;
  return kind.value && "workspaceId" in kind.value && kind.value.workspaceId;
}

function refuse(parent: Run, agent: string, title: string, error: Fault) {
  parent.refused.push({ id: `${parent.id}:${parent.refused.length + 1}`, parent, agent, title, error });
}

function mark(run: Run, sequences: bigint[], read: boolean) {
  for (const sequence of sequences) {
    const arrived = run.messages.get(sequence);
    if (arrived) arrived.read = read;
  }
}
