// One run, as its events leave it.

import {
  type Announced,
  HoldUp,
  type Parked,
  type Queued,
  type RunEnd,
  type RunEvent,
  type Spawned,
} from "v1/event_pb";
import type { Payload } from "v1/payload_pb";
import type { Budget, Error as Fault, RunSpec } from "v1/run_pb";
import type { Message } from "v1/talk_pb";
import { Calls } from "./calls";
import { noUsage } from "./values";

/** A child that was asked for, and not started. */
export interface Refused {
  id: string;
  parent: Run;
  agent: string;
  title: string;
  error: Fault;
}

export class Run {
  readonly depth: number;
  spec: RunSpec;
  readonly children: Run[] = [];
  readonly refused: Refused[] = [];
  readonly events: RunEvent[] = [];
  readonly spans: { status: string; from: number }[] = [];
  readonly calls = new Calls();
  readonly batches = new Map<number, Announced>();
  /** By the sequence at which each arrived. */
  readonly messages = new Map<bigint, { message?: Message; read: boolean }>();
  readonly usage = noUsage();
  readonly total = noUsage();
  /** What it and its descendants took from the original. */
  readonly reuse = { runs: 0, calls: 0, saved: noUsage() };
  status = "";
  awaitingInput = false;
  openQuestions = 0;
  reused = false;
  text = "";
  model: string;
  budget?: Budget;
  state?: Payload;
  startTime?: number;
  endTime?: number;
  parked?: Parked;
  heldUp = HoldUp.UNSPECIFIED;
  /** Its budget has run out, and its model was asked for a last answer, or has given one. */
  closing?: "asked" | "answered";
  /** Why it has not begun, if it waits for an earlier turn or for a limit. */
  queued?: Queued;
  returned?: RunEnd;
  /** From when it is decided, which is before `endTime` if the run cleans up. */
  end?: RunEnd;

  constructor(
    readonly id: string,
    readonly terms: Spawned,
    readonly spawnTime: number,
    readonly parent?: Run,
  ) {
    this.depth = parent ? parent.depth + 1 : 0;
    this.spec = terms.spec!;
    this.model = this.spec.model;
    this.budget = this.spec.budget;
  }

  get title() {
    return this.spec.promptBlob?.beginning ?? this.spec.prompt.slice(0, 200);
  }

  /** Itself, then its ancestors. */
  lineage(): Run[] {
    return [this, ...(this.parent?.lineage() ?? [])];
  }

  /** Itself and its descendants, each after its parent. */
  subtree(found: Run[] = []) {
    found.push(this);
    for (const child of this.children) child.subtree(found);
    return found;
  }

  /** A run that was stopped in the queue never worked. */
  elapsed(now: number) {
    return this.startTime === undefined ? undefined : (this.endTime ?? now) - this.startTime;
  }
}
