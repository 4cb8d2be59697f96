/** What replay does when the code cannot go on as its history did: find a safe way on, or park the run. */

import { durationMs } from "@bufbuild/protobuf/wkt";
import { MAX_TIMER_MS } from "../waits.js";
import { action, type Call, PATCH, QUESTION } from "./call.js";
import { Exchange, STOP } from "./exchange.js";
import * as mismatches from "./mismatches.js";

// How long replay gives a branch that may yet make the call which the history has next.
const STUCK_MS = 5000;

export class CautiousExchange extends Exchange {
  protected lacksSecret = false; // Code outside steps waits for one, and may then match.
  #drifted = false; // Replay was stuck once, and needs no second wait to know it again.
  #asksAgain = this.history.hasSuperseded;

  /** The rest of the history follows from a question that has been asked again. */
  get #awaitsNewAnswer(): boolean {
    const isNew = ({ label, number }: Call) =>
      label === QUESTION && !this.owed.has(number) && !this.arrived.has(number);
    return this.#asksAgain && !this.arrived.has(STOP) && [...this.open.values()].some(isNew);
  }

  protected whenStuck(): void {
    // Some of its history is still being read.
    if ([...this.owed].some((number) => !this.arrived.has(number))) return;
    if (this.lacksSecret) return;
    let left = -Infinity; // A call may have been cancelled by a timeout, which has to run out again.
    for (const [number, { cancelled }] of this.doomed) {
      const after = cancelled?.after ? durationMs(cancelled.after) : 0;
      left = Math.max(left, this.open.get(number)!.issuedAt + after - performance.now());
    }
    if (this.#drifted && left < -STUCK_MS && this.#findWayOn()) return;
    this.stuck = setTimeout(() => this.#giveUp(), Math.min(STUCK_MS + Math.max(left, 0), MAX_TIMER_MS));
  }

  /** Never by giving a call the record of another. */
  #findWayOn(): boolean {
    const same = [...mismatches.sameAfterAll(this.history, this.unplaced())];
    for (const [call, record] of same) {
      this.place(call, record);
      if (!record.unsettled) this.held.delete(call);
    }
    if (!(same.length || this.#askAgain() || this.#skipAhead() || this.dropWhatMayBe())) return false;
    this.#drifted = true;
    this.stir();
    return true;
  }

  /** For calls that come in another order. */
  #skipAhead(): boolean {
    const ready = [...this.arrived.keys()].filter((number) => this.open.has(number));
    // A new answer stands where the old one did, and not at the end of the log.
    const answer = this.#asksAgain && ready.find((number) => this.open.get(number)!.label === QUESTION);
    const later = answer || ready[0];
    if (!later || this.#awaitsNewAnswer) return false;
    this.matcher.hasSkippedAhead = true;
    this.deliver(later);
    return true;
  }

  /** An answer belongs to the words that it was given to. */
  #askAgain(): boolean {
    // One that was asked again stands behind the records that followed from its first answer.
    const records = [...this.history.unmatched.values()];
    const old = records.find(({ callLabel }) => callLabel === QUESTION || !this.#asksAgain);
    const call = this.unplaced().find(({ label }) => label === QUESTION);
    if (!call || old?.callLabel !== QUESTION) return false;
    this.history.take(old);
    this.held.delete(call);
    this.owed.delete(old.call);
    this.#asksAgain = true;
    this.unpark();
    this.send({ ...action({ case: "cancel", value: { superseded: true } }), call: old.call });
    this.openAnew(call);
    this.send({ ...call.action!, ...call.identity });
    return true;
  }

  /** A cancelled call or a patch. Also a draw, or a call made after a stop, unless another replaces it. */
  protected dropWhatMayBe(): boolean {
    if (this.#awaitsNewAnswer) return false; // The code has yet to come to them.
    const replaced = new Set([...this.drawnAnew.keys(), ...this.unplaced().map(({ label }) => label)]);
    const dropped = [...this.history.unmatched.values()].filter(
      ({ cancelled, callLabel, drawn, inCleanup }) =>
        cancelled ?? (callLabel.startsWith(PATCH) || ((drawn || inCleanup) && !replaced.has(callLabel))),
    );
    for (const record of dropped) this.history.take(record);
    return dropped.length > 0;
  }

  #giveUp(): void {
    if (this.lacksSecret) return;
    if (this.quiet.isPending || this.returning || this.#findWayOn() || this.#awaitsNewAnswer) return;
    const [[doomed], unplaced] = [this.doomed.values(), this.unplaced()];
    const redrawn = this.drawnAnew.get(this.history.firstUnmatched?.callLabel ?? "");
    if (redrawn) this.close(mismatches.redrawn(redrawn));
    else if (this.history.unmatched.size && (unplaced.length || !doomed))
      this.close(mismatches.explain(this.history, unplaced));
    else if (doomed)
      this.close(mismatches.mismatch(`${mismatches.was(doomed)}, which the code no longer cancels`));
  }
}
