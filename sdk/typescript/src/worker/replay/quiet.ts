/** Tells when a run's code has done all that it can without another outcome. */

import { setImmediate as nextTurn } from "node:timers/promises";
import { newMoment } from "./moments.js";

/** Calls back once after each stir. */
export class Quiet {
  isPending = false;
  /** The code's waits for files and secrets. */
  waits = 0;
  #lastWait: Promise<unknown> = Promise.resolve();
  #isScheduled = false;

  constructor(private readonly callback: () => void) {}

  stir(): void {
    if (!this.#isScheduled) setImmediate(() => this.#turn());
    this.isPending = this.#isScheduled = true;
  }

  /**
   * For I/O that is a part of the code's own work. The code is not quiet meanwhile, and such waits end in
   * the order begun, so replay sees the same however long they take.
   */
  async putOff<T>(work: () => Promise<T>): Promise<T> {
    this.waits++;
    this.stir();
    const done = this.#lastWait.then(() => nextTurn()).then(work);
    this.#lastWait = done.catch(() => {});
    try {
      return await done;
    } finally {
      this.waits--;
      newMoment();
      this.stir();
    }
  }

  #turn(): void {
    this.#isScheduled = false;
    if (this.waits) return;
    this.isPending = false;
    this.callback();
  }
}
