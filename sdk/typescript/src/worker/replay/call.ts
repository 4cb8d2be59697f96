/** A call as the code has issued it, and where a run's actions go. */

import { create, type MessageInitShape } from "@bufbuild/protobuf";
import type { RuntreeError } from "../../errors.js";
import { type Action, ActionSchema, type Grant, type Outcome } from "../../gen/runtree/v1/action_pb.js";
import type { StepFinishedSchema } from "../../gen/runtree/v1/event_pb.js";
import type { RecordedCall } from "../../gen/runtree/v1/worker_service_pb.js";
import type { RunFiles } from "../files.js";
import { Deferred, type Permit } from "../waits.js";
import { type Arguments, pack, type Turn, unpack } from "./arguments.js";
import type { OldDigest } from "./old-digests.js";
import type { Callers } from "./unwinding.js";

export const [QUESTION, PATCH, NOW] = ["a question", "the patch ", "ctx.now()"];

export type Kind = Exclude<MessageInitShape<typeof ActionSchema>["kind"], undefined>;

export function action(kind: Kind): Action {
  return create(ActionSchema, { kind });
}

export interface Step {
  limit: string;
  /** Its function's text names the key, so it could act on it before a later record is durable. */
  readsItsKey: boolean;
  readOnly?: boolean;
  /** What the record of a framework's model or tool call says of it. */
  about?: MessageInitShape<typeof StepFinishedSchema>;
  /** Unless it is a step of Runtree's own. */
  callers?: Callers;
  /** Makes one attempt, or fails it with the refusal. Gives the action that records it: `step` or `retry`. */
  attempt(call: Call, permit: Permit, refusal?: RuntreeError): Promise<Action>;
}

export type Wait = (signal: AbortSignal) => Promise<void>;

export interface Host {
  readonly files: RunFiles;
  /** `alone` says that the code has no other call open. */
  send(action: Action, alone: boolean): void;
  /** Calls `body` once the step is admitted, and all that came before it is durable. */
  attempt(call: Call, body: (permit: Permit, refusal?: RuntreeError) => Promise<void>): Promise<void>;
  /** A step that waits to be admitted has turned out to be a clean-up. */
  reconsider(): void;
  /** Its value, or else what to wait for before looking again. */
  findSecret(name: string, during: number, signal: AbortSignal): Promise<string | Wait>;
  /** Returns once it is granted and durable, or refused. */
  reserve(action: Action, permit: Permit, signal: AbortSignal): Promise<Grant>;
}

/** It is a step, has an action, or else is a draw. */
export class Call {
  readonly action?: Action;
  readonly step?: Step;
  readonly issuedAt = performance.now();
  readonly outcome = new Deferred<Outcome>();
  readonly #abort = new AbortController();

  // The matcher sets these.
  key = "";
  occurrence = 0;
  /** Counts the code's calls from 1. */
  position = 0;
  turn?: Turn;
  old?: OldDigest;
  /** Its file and line, if replay may have to name them. */
  site = "";
  /** In the original of a fork. */
  twin?: RecordedCall;
  originalKey = "";

  // And the journal the rest.
  number = 0;
  record?: RecordedCall;
  isOnRecord = false;
  /** It may run although its run is stopping or ending. */
  cleansUp = false;
  failures = 0;
  /** If it has inherited one. */
  stepKey = "";

  constructor(
    /** Its kind and name. */
    readonly label: string,
    public args: Arguments,
    what?: Action | Step,
  ) {
    if (what && "limit" in what) this.step = what;
    else this.action = what;
  }

  /** Aborts when the code cancels the call, or its run stops. */
  get signal(): AbortSignal {
    return this.#abort.signal;
  }

  get identity(): Pick<Action, "call" | "callLabel" | "callDigest" | "callKey" | "originalKey"> {
    const { number: call, label: callLabel, key: callKey, originalKey } = this;
    return { call, callLabel, callDigest: pack(this.args, this.turn), callKey, originalKey };
  }

  /** What the draws after it are known by. Not its key, which equal calls of two branches may swap. */
  get landmark(): string {
    return this.label + (this.record ? unpack(this.record.callDigest) : this.args).parts.join();
  }

  abort(reason: unknown): void {
    this.outcome.reject(reason);
    this.#abort.abort(reason);
  }
}

export function request(steps: Call[]): Action {
  for (const step of steps) step.isOnRecord = true;
  const named = steps.map((step) => ({
    ...step.identity,
    opaque: step.args.opaque,
    readOnly: step.step?.readOnly,
    about: step.step?.about,
  }));
  return action({ case: "request", value: { steps: named } });
}
