// A run's steps, tool calls and model calls, each with its attempts.

import type { Cause } from "v1/cause_pb";
import type { Image, RunEvent } from "v1/event_pb";
import type { Blob } from "v1/payload_pb";
import type { Error as Fault } from "v1/run_pb";
import { ms } from "./values";

export interface Attempt {
  /** The event that GetModelCall knows it by. */
  sequence: bigint;
  error?: Fault;
  retryTime?: number;
}

export interface Call {
  key: string;
  kind: "step" | "tool" | "model";
  name: string;
  state: "waiting" | "running" | "completed" | "failed" | "cancelled";
  /** All of a model's, and the failed ones of the others. */
  attempts: Attempt[];
  /** The model calls that a step made. */
  requests?: { sequence: bigint; model: string }[];
  /** The tool, if a step is a framework's call of one. */
  tool?: string;
  reused?: boolean;
  /** It was under way when its run was stopped. */
  cutShort?: boolean;
  time?: number;
  endTime?: number;
  input?: string;
  output?: string | Uint8Array;
  /** In place of a large output. */
  blob?: Blob;
  images?: Image[];
  error?: Fault;
}

export class Calls {
  readonly all = new Map<string, Call>();
  #model?: Call;
  /** Steps count from 1 again each time that the run continues as new. */
  #segment = "";

  named(cause?: Cause) {
    return cause && this.all.get(cause.call ? `step ${this.#segment}${cause.call}` : `tool ${cause.toolCallId}`);
  }

  apply(event: RunEvent, time: number) {
    const { kind, sequence } = event;
    switch (kind.case) {
      case "stepsRequested":
        for (const step of kind.value.steps)
          Object.assign(this.#step(step), { time, input: step.about?.toolArguments });
        break;
      case "reserved":
        (this.#step(event).requests ??= []).push({ sequence, model: kind.value.model });
        break;
      case "stepFinished": {
        const { name, value, valueBlob: blob, error, elapsed, tool, toolArguments: input, modelCall } = kind.value;
        const call = this.#step(event);
        if (event.reused && modelCall) call.requests = [{ sequence, model: "" }];
        // A step goes on record only once it has been at work for a while, and a quick one never does.
        if (event.reused) call.time = undefined;
        else if (elapsed && !call.attempts.length) call.time = time - ms(elapsed);
        this.#end(call, event, time, { name, error, tool, input, blob, output: error ? undefined : value });
        break;
      }
      case "refused":
        this.#end(this.#step(event), event, time, { error: kind.value });
        break;
      case "callCancelled":
        if (event.callLabel.startsWith("the step") || this.all.has(`step ${this.#segment}${event.call}`)) {
          this.#end(this.#step(event), event, time, { state: "cancelled" });
        }
        break;
      case "toolStarted":
        Object.assign(this.#tool(kind.value), { state: "running", input: kind.value.arguments }).time ??= time;
        break;
      case "toolFinished": {
        const { content, images, isError } = kind.value;
        const state = isError ? "failed" : "completed";
        this.#end(this.#tool(kind.value), event, time, { state, output: content, images });
        break;
      }
      case "modelRequested": {
        const call = (this.#model ??= this.#get("model", sequence, ""));
        Object.assign(call, { state: "running", name: kind.value.model, error: undefined, endTime: undefined });
        call.time ??= time;
        call.attempts.push({ sequence });
        break;
      }
      case "modelFailed": // It is the call's end, unless another attempt follows.
        if (!this.#model) break;
        this.#model.attempts.at(-1)!.error = kind.value;
        this.#end(this.#model, event, time, { error: kind.value });
        break;
      case "modelResponded":
      case "summarized": {
        const call = this.#model ?? this.#get("model", sequence, "model");
        if (event.reused) call.attempts.push({ sequence });
        if (kind.case === "summarized") call.input = "a summary";
        else for (const asked of kind.value.toolCalls) this.#tool(asked).input = asked.arguments;
        this.#end(call, event, time, { output: kind.value.text });
        this.#model = undefined;
        break;
      }
      case "attemptFailed": {
        const call = this.#retried(event, kind.value.toolCallId);
        if (!call) break;
        const failed = { error: kind.value.error, retryTime: ms(kind.value.retryTime) };
        if (call.kind === "model") Object.assign(call.attempts.at(-1)!, failed);
        else call.attempts.push({ sequence, ...failed });
        call.time ??= time;
        Object.assign(call, { state: "waiting", error: undefined, endTime: undefined });
        break;
      }
      case "continued":
        this.#segment = `${kind.value.count}/`;
        break;
      case "stopping":
        for (const call of this.all.values()) if (call.endTime === undefined) call.cutShort = true;
        break;
      case "attemptDue":
        if (event.call) this.#step(event).state = "running";
        break;
      case "completed":
      case "failed":
      case "cancelled":
      case "timedOut":
        for (const call of this.all.values()) {
          if (call.endTime === undefined) Object.assign(call, { state: "cancelled", endTime: time, cutShort: true });
        }
    }
  }

  #get(kind: Call["kind"], id: string | number | bigint, name: string) {
    const key = `${kind} ${id}`;
    let call = this.all.get(key);
    if (!call)
      this.all.set(key, (call = { key, kind, name, state: kind === "step" ? "running" : "waiting", attempts: [] }));
    return call;
  }

  #step({ call, callLabel }: { call: number; callLabel: string }) {
    const name = callLabel.startsWith("the step ") ? callLabel.slice(10, -1) : callLabel;
    return this.#get("step", `${this.#segment}${call}`, name);
  }

  #tool({ id, name }: { id: string; name: string }) {
    return this.#get("tool", id, name);
  }

  #retried(event: RunEvent, toolCallId: string) {
    return event.call ? this.#step(event) : toolCallId ? this.all.get(`tool ${toolCallId}`) : this.#model;
  }

  #end(call: Call, { reused }: RunEvent, endTime: number, outcome: Partial<Call>) {
    Object.assign(call, { state: outcome.error ? "failed" : "completed", endTime, reused }, outcome);
  }
}

/** By a model, or by a framework in the run's code. */
export const toolsCalled = ({ all }: Calls) =>
  [...all.values()].flatMap(({ kind, name, tool, input = "" }) =>
    kind === "tool" || tool ? { name: tool ?? name, input } : [],
  );
