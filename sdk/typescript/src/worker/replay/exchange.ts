/**
 * Sends a run's calls, and hands the code their outcomes one at a time, in log order.
 *
 * The code is quiet when its microtasks have run out. Only then does it get the next outcome, so its
 * branches see the same order whether outcomes are seconds apart (live) or all at hand (replay).
 * Calls are held until then too, and for as long as history is left.
 */

import { setMaxListeners } from "node:events";
import { setTimeout as wait } from "node:timers/promises";
import { durationFromMs } from "@bufbuild/protobuf/wkt";
import { refusal } from "../../errors.js";
import type { Action, Outcome } from "../../gen/runtree/v1/action_pb.js";
import type { RecordedCall, RunUpdate } from "../../gen/runtree/v1/worker_service_pb.js";
import { Deferred } from "../waits.js";
import type { Place } from "./branches.js";
import { action, Call, type Host, request } from "./call.js";
import { Swapped } from "./history.js";
import { Matcher } from "./matcher.js";
import * as mismatches from "./mismatches.js";
import { newMoment } from "./moments.js";
import { Quiet } from "./quiet.js";

// A step that takes longer is put on record, so that it shows, and is missed if it comes back changed.
const UNRECORDED_MS = 50;
// How long a fork gives a branch that may yet make a call which can be reused, as after a timer.
const LATE_MS = 1000;
// The number of the outcome that tells the code to stop.
export const STOP = 0;

/** What a run's open calls reject with, once it has stopped, ended or left this worker. */
export const stops = new WeakSet<object>();

/** The journal's lowest layer, which is all that code needs while it matches its history. */
export abstract class Exchange {
  protected readonly matcher: Matcher;
  readonly #beganAt = performance.now();
  readonly #closing = new AbortController();
  readonly #ending = new AbortController();
  readonly #stopping = new AbortController();
  /** Aborts when the code is done with here, for whatever reason. */
  readonly closed = this.#closing.signal;
  /** Aborts when the run is stopped or its code is over, and not when it only leaves this worker. */
  readonly ended = this.#ending.signal;
  /** Aborts when the server says that the run is stopping, even if a clean-up keeps that from the code. */
  readonly stopping = this.#stopping.signal;
  protected replaying: boolean;
  #parked: boolean;
  protected held = new Set<Call | Action>(); // Calls that are yet to be made, and reports behind them.
  protected readonly open = new Map<number, Call>();
  protected readonly doomed = new Map<number, RecordedCall>(); // Open calls that the code cancelled the last time.
  readonly #notDue: Set<number>;
  readonly #inTurn = new Set<number>(); // In a fork, calls that the held ones must not overtake.
  protected readonly owed: Set<number>;
  protected readonly arrived = new Map<number, Outcome>();
  protected readonly drawnAnew = new Map<string, Call>(); // By label, draws that replay had no record of.
  #unrecorded?: Call; // A step that began alone, so that the log does not have its number.
  protected lastState?: Action;
  protected lastLabels?: Action;
  readonly quiet = new Quiet(() => this.#quiet());
  protected stuck?: NodeJS.Timeout;
  protected returning = false;
  #late?: NodeJS.Timeout;
  #waitsForLate = true;
  #endsBecause?: DOMException; // The code is told once it has no step of a `finally` block at work.
  #quietened?: Deferred;
  protected cleanedUp?: Deferred;

  constructor(
    readonly assignment: RunUpdate,
    recorded: RecordedCall[],
    originals: RecordedCall[],
    readonly host: Host,
  ) {
    this.matcher = new Matcher(recorded, originals);
    this.replaying = recorded.length > 0 || assignment.stopping;
    this.#parked = assignment.parked;
    this.#notDue = new Set(recorded.filter((record) => record.backingOff).map((record) => record.call));
    this.owed = new Set(recorded.filter((record) => record.answered).map((record) => record.call));
    if (assignment.stopping) this.owed.add(STOP);
    setMaxListeners(0, this.closed, this.ended);
  }

  get history() {
    return this.matcher.history;
  }

  get hasHistoryLeft(): boolean {
    return this.owed.size + this.history.unmatched.size > 0;
  }

  putOnRecord(step: Call): void {
    if (!step.isOnRecord && this.open.has(step.number)) this.send(request([step]));
  }

  /** Code that turns out not to match must leave no trace, so replay holds its reports back. */
  report(report: Action): void {
    if (report.kind.case === "statePayload") this.lastState = action(report.kind);
    if (report.kind.case === "label")
      this.lastLabels = action({ case: "label", value: { labels: report.kind.value.labels } });
    if (this.replaying || ((this.held.size || this.quiet.waits) && !report.during)) this.held.add(report);
    else this.send(report);
  }

  send(each: Action): void {
    if (!this.closed.aborted) this.host.send(each, this.open.size < 2);
  }

  receive(outcome: Outcome): void {
    this.arrived.delete(outcome.call); // An answer takes its own place, not that of its `due`.
    this.arrived.set(outcome.call, outcome);
    this.stir();
  }

  /** Unwinds the code: its open calls reject, and nothing more that it does is sent. */
  close(last?: Action): void {
    if (this.closed.aborted) return;
    if (last) this.send(last);
    clearTimeout(this.stuck);
    clearTimeout(this.#late);
    const reason = stop("the run has left this worker", "Evicted");
    this.#closing.abort(reason);
    if (this.#endsBecause) this.#ending.abort(this.#endsBecause);
    for (const call of this.#calls()) call.abort(reason);
  }

  /** Only a retry has its original's keys. */
  protected hasUnsureKey(call: Call): boolean {
    return this.assignment.keyPrefix !== this.assignment.runId && this.matcher.hasUnsureKey(call);
  }

  protected end(why: string): void {
    this.#endsBecause ??= stop(why);
    this.#passOnEnd();
  }

  /** Tells the code, once, and cancels its calls. Returns whether it has just. */
  #passOnEnd(): boolean {
    const reason = this.#endsBecause;
    if (!reason || this.ended.aborted || this.closed.aborted) return false;
    const calls = this.#calls().sort((a, b) => a.position - b.position);
    for (const call of calls) {
      if (call.cleansUp || call.record?.cancelled || !call.step?.callers?.areInFinally) continue;
      call.cleansUp = true;
      this.host.reconsider();
    }
    if (calls.some((call) => call.cleansUp)) return false;
    newMoment();
    this.#ending.abort(reason);
    for (const call of calls) this.#cancel(call, reason);
    return true;
  }

  protected lookUp(call: Call, place: Place): RecordedCall | undefined {
    try {
      return this.matcher.lookUp(call, place);
    } catch (error) {
      if (!(error instanceof Swapped)) throw error;
      this.close(mismatches.swapped(call));
      return undefined;
    }
  }

  protected issue(call: Call, place: Place, signal?: AbortSignal): Promise<Outcome> {
    if (this.ended.aborted && !this.closed.aborted && !call.step) {
      const why = `the run is ending, so it can run steps, but not make ${call.label}`;
      // Not at once, or code that swallows errors would hold the event loop.
      return wait(10).then(() => (newMoment(), Promise.reject(refusal("RUN_ENDED", why))));
    }
    call.cleansUp = this.ended.aborted;
    const record = this.lookUp(call, place);
    if (this.closed.aborted) return call.outcome.promise; // It never settles, so a retry loop cannot spin.
    if (!record || record.unsettled) this.held.add(call);
    if (record) this.place(call, record);
    this.stir();
    if (!signal) return call.outcome.promise;
    const cancel = () => {
      // If no outcome led to it, a timer did, which may have been set long before the call.
      const isTimed = !this.quiet.isPending || isTimeout(signal.reason);
      this.#cancel(call, signal.reason, isTimed ? this.#beganAt : call.issuedAt);
    };
    setMaxListeners(0, signal); // A whole fan-out may share it.
    signal.addEventListener("abort", cancel);
    if (!signal.aborted)
      return call.outcome.promise.finally(() => signal.removeEventListener("abort", cancel));
    cancel();
    // Not at once, or a loop that tries again with the same signal would block the process.
    return call.outcome.promise.catch(() => this.nextQuiet().then(() => call.outcome.promise));
  }

  protected place(call: Call, record: RecordedCall): void {
    const { call: number, failures, key: stepKey } = record;
    Object.assign(call, { number, record, failures, stepKey, isOnRecord: true });
    this.open.set(number, call);
    if (record.cancelled) this.doomed.set(number, record);
  }

  protected openAnew(call: Call): void {
    this.open.set((call.number ||= this.history.newNumber(call)), call);
  }

  #heldCalls(): Call[] {
    return [...this.held].filter((held) => held instanceof Call);
  }

  #calls(): Call[] {
    return [...this.open.values(), ...this.#heldCalls()];
  }

  protected unplaced(): Call[] {
    return this.#heldCalls().filter((call) => !call.number);
  }

  /** Makes the calls that were held back, in the order issued. */
  protected release(): void {
    if (this.#parked) {
      const unsure = this.#heldCalls().find((call) => call.record && this.hasUnsureKey(call));
      if (unsure) return this.close(mismatches.unsureKey(unsure));
    }
    const isFork = this.assignment.originalTreeIds.length > 0;
    const notInTurn = isFork && !this.returning && !this.#endsBecause ? this.#notInTurn() : [];
    const isSpent = (call: Call) => (this.returning && call.step) || (this.#endsBecause && !call.cleansUp);
    const later = new Set<Call | Action>([...notInTurn, ...this.#heldCalls().filter(isSpent)]);
    const now = [...this.held].filter((each) => !later.has(each));
    const calls = now.filter((each) => each instanceof Call);
    [this.held, this.replaying] = [later, false];
    this.unpark();
    for (const call of calls) this.openAnew(call);
    for (const each of now) {
      if (!(each instanceof Call)) this.send(each);
      else if (each.action) this.send({ ...each.action, ...each.identity });
    }
    const steps = calls.filter((call) => call.step && !this.#notDue.has(call.number));
    const fresh = steps.filter((call) => !call.record);
    if (isFork) for (const call of fresh) this.#notDue.add(call.number);
    this.#request(fresh, isFork);
    for (const call of steps) if (!this.#notDue.has(call.number)) this.#attempt(call);
  }

  /**
   * Calls that cannot be reused come last: the original may have cancelled them by then, and a new outcome
   * would keep opaque steps from being reused.
   */
  #notInTurn(): Call[] {
    const fresh = this.unplaced();
    const first = this.#inTurn.size ? [] : this.matcher.originals.whoseTurn(fresh);
    for (const call of first) {
      this.openAnew(call);
      this.#inTurn.add(call.number);
      // So that they are made in the original's order.
      this.held.delete(call);
      this.held.add(call);
    }
    clearTimeout(this.#late);
    if (this.#inTurn.size) return fresh.filter((call) => !call.number);
    if (!fresh.length || !this.#waitsForLate || !this.matcher.originals.hasMoreToReuse) return [];
    this.#late = setTimeout(() => ((this.#waitsForLate = false), this.stir()), LATE_MS);
    return fresh;
  }

  /** Steps go on record before they run beside other calls. In a fork all do, as they may be reused. */
  #request(fresh: Call[], isFork: boolean): void {
    if (!isFork && this.open.size < 2 && !fresh[0]?.step!.readsItsKey) {
      this.#unrecorded = fresh[0] ?? this.#unrecorded;
      return;
    }
    const lone = this.#unrecorded;
    const steps = lone && !lone.isOnRecord && this.open.has(lone.number) ? [lone, ...fresh] : fresh;
    this.#unrecorded = undefined;
    if (steps.length) this.send(request(steps));
  }

  protected unpark(): void {
    if (this.#parked) this.send(action({ case: "matched", value: true }));
    this.#parked = false;
  }

  #attempt(call: Call): void {
    const attempting = this.host.attempt(call, async (permit, refused) => {
      const timer = call.isOnRecord ? undefined : setTimeout(() => this.putOnRecord(call), UNRECORDED_MS);
      const attempted = await call.step!.attempt(call, permit, refused).finally(() => clearTimeout(timer));
      call.isOnRecord = true;
      if (attempted.kind.case === "retry") {
        permit.end();
        call.failures++;
        this.#notDue.add(call.number);
      }
      if (!call.signal.aborted) this.send({ ...attempted, ...call.identity });
    });
    attempting.catch((error: unknown) => this.#cancel(call, error));
  }

  #cancel(call: Call, reason: unknown, since = call.issuedAt): void {
    // A timer can run out sooner than it did the first time, when the answer came before it.
    if (call.record?.answered && isTimeout(reason)) return;
    const wasHeld = this.held.delete(call);
    if (this.closed.aborted || !(this.open.delete(call.number) || wasHeld)) return;
    this.doomed.delete(call.number);
    this.#inTurn.delete(call.number);
    if (!call.record?.cancelled) this.#recordCancel(call, since);
    newMoment();
    call.abort(reason);
    this.stir();
  }

  /** It goes before the calls that are held, as it may give a message back that one of those receives. */
  #recordCancel(call: Call, since: number): void {
    call.number ||= this.history.newNumber(call);
    const after = durationFromMs(Math.round(performance.now() - since));
    const cancel = { ...action({ case: "cancel", value: { after } }), ...call.identity };
    if (this.replaying) this.held = new Set([cancel, ...this.held]);
    else this.send(cancel);
  }

  protected stir(): void {
    this.quiet.stir();
  }

  protected nextQuiet(): Promise<void> {
    this.stir();
    return (this.#quietened ??= new Deferred()).promise;
  }

  /** The code has done all that it can without another outcome. */
  #quiet(): void {
    clearTimeout(this.stuck);
    if (this.closed.aborted) return;
    if (this.#passOnEnd()) return this.stir();
    const mayRelease = () => !this.returning && !(this.replaying && this.hasHistoryLeft);
    if (mayRelease()) this.release();
    if (this.#quietened) {
      newMoment();
      this.#quietened.resolve();
      this.#quietened = undefined;
      return this.stir();
    }
    if (this.#deliverNext()) return;
    if (mayRelease()) this.release();
    const held = this.#heldCalls();
    if (this.cleanedUp && !this.#calls().some((call) => call.step)) this.cleanedUp.resolve();
    const blocked = this.arrived.size
      ? this.open.size + held.length > 0
      : held.length > 0 && !this.owed.size;
    if (this.doomed.size || (this.replaying && blocked)) this.whenStuck();
  }

  #deliverNext(): boolean {
    const { unmatched } = this.history;
    for (const [number, { kind }] of this.arrived) {
      if (unmatched.has(number)) break;
      // The code is stopped where it was stopped before, and not on its way there.
      if (number === STOP && ![...unmatched.values()].every((record) => record.inCleanup)) break;
      // A timeout came first the last time, and has to run out again.
      if (kind.case === "step" && this.doomed.size && this.matcher.isStepMissing) break;
      if (this.deliver(number)) return true;
    }
    return false;
  }

  /** Whether it has set any code going. */
  protected deliver(number: number): boolean {
    const [outcome, call] = [this.arrived.get(number)!, this.open.get(number)];
    this.arrived.delete(number);
    this.#inTurn.delete(number);
    if (outcome.kind.case === "due") {
      if (this.#notDue.delete(number) && call) {
        call.stepKey = outcome.kind.value.key || call.stepKey;
        if (!this.replaying) this.#attempt(call); // Else it starts with the others that are held.
      }
      return false;
    }
    this.owed.delete(number);
    if (!call && outcome.kind.case !== "stop") return false; // The code has cancelled it.
    newMoment();
    if (call) {
      this.open.delete(number);
      this.doomed.delete(number);
      this.matcher.saw(call, outcome);
      call.outcome.resolve(outcome);
    } else {
      this.end("the run is stopping");
      this.#stopping.abort(refusal("RUN_ENDED", "the run is stopping, so it cannot call a model"));
    }
    this.stir();
    return true;
  }

  /** The code waits, and no outcome can be given to it in the order of the log. */
  protected abstract whenStuck(): void;
}

function isTimeout(reason: unknown): boolean {
  return reason instanceof DOMException && reason.name === "TimeoutError";
}

function stop(message: string, name = "AbortError"): DOMException {
  const reason = new DOMException(message, name);
  stops.add(reason);
  return reason;
}
