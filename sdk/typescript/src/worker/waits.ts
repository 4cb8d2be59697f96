/** Waits that an AbortSignal ends. */

import { setTimeout } from "node:timers/promises";

export const MAX_TIMER_MS = 2 ** 31 - 1;

export function pause(seconds: number, signal: AbortSignal): Promise<void> {
  return setTimeout(seconds * 1000, undefined, { signal });
}

/** Settles as `work` does, or rejects as soon as the signal aborts. */
export function unlessAborted<T>(work: Promise<T>, signal: AbortSignal): Promise<T> {
  return new Promise((resolve, reject) => {
    const abort = () => reject(signal.reason as Error);
    if (signal.aborted) abort();
    signal.addEventListener("abort", abort, { once: true });
    void work.then(resolve, reject).finally(() => signal.removeEventListener("abort", abort));
  });
}

/** A promise, and what settles it. */
export class Deferred<T = void> {
  resolve!: (value: T) => void;
  reject!: (reason: unknown) => void;
  readonly promise = new Promise<T>((resolve, reject) => Object.assign(this, { resolve, reject }));
}

/** So many at once, in the order asked. */
export class Semaphore {
  #free: number;
  readonly #queue = new Set<() => void>();

  constructor(count: number) {
    this.#free = count;
  }

  get hasRoom(): boolean {
    return this.#free > 0;
  }

  acquire(signal: AbortSignal): Promise<void> {
    return new Promise((resolve, reject) => {
      signal.throwIfAborted();
      if (this.#free) {
        this.#free--;
        return resolve();
      }
      const abort = () => {
        this.#queue.delete(turn);
        reject(signal.reason as Error);
      };
      const turn = () => {
        signal.removeEventListener("abort", abort);
        resolve();
      };
      this.#queue.add(turn);
      signal.addEventListener("abort", abort, { once: true });
    });
  }

  release(): void {
    const [next] = this.#queue;
    if (!next) return void this.#free++;
    this.#queue.delete(next);
    next();
  }
}

/** On a shared limit. */
export interface Hold {
  /** To call as the step starts. */
  start(): void;
  end(): void;
}

/** One attempt's share of a semaphore. It can be given up for a wait, and taken again. */
export class Permit {
  /** Its hold on a shared limit, and how to get one again. */
  limit?: { held: Hold | undefined; take(signal: AbortSignal): Promise<Hold> };
  #held = false;
  #ended = false;
  readonly #inTurn = new Semaphore(1); // Or two waits of one attempt would wait for each other's hold.

  constructor(private readonly permits: Semaphore) {}

  async hold(signal: AbortSignal): Promise<void> {
    if (this.#held || this.#ended) return;
    await this.permits.acquire(signal);
    if (this.#held || this.#ended)
      this.permits.release(); // Another request of the attempt was first.
    else this.#held = true;
  }

  giveUp(): void {
    if (this.#held) this.permits.release();
    this.#held = false;
  }

  /** For a wait that may take days. Others have the attempt's shared limit meanwhile, too. */
  async stepAside(wait: (signal: AbortSignal) => Promise<unknown>, signal: AbortSignal): Promise<void> {
    this.#giveUpBoth();
    await wait(signal);
    await this.#inTurn.acquire(signal);
    try {
      if (this.limit) this.limit.held ??= await this.limit.take(signal);
      await this.hold(signal);
      this.limit?.held?.start();
    } finally {
      this.#inTurn.release();
      if (this.#ended) this.#giveUpBoth();
    }
  }

  end(): void {
    this.#ended = true;
    this.#giveUpBoth();
  }

  #giveUpBoth(): void {
    this.giveUp();
    this.limit?.held?.end();
    if (this.limit) this.limit.held = undefined;
  }
}
