/** Holds the server's shared limits for a line's steps, with one stream for each. */

import { durationFromMs } from "@bufbuild/protobuf/wkt";
import type { Client } from "@connectrpc/connect";
import { refusal, type RuntreeError } from "../errors.js";
import type { RunUpdate, WorkerService } from "../gen/runtree/v1/worker_service_pb.js";
import { typed } from "./channel.js";
import { Deferred, type Hold, pause, Semaphore, unlessAborted } from "./waits.js";

const RETRY_SECONDS = 0.3;

/** A run's key only keeps this worker's queues apart. The server takes its own from the run. */
type Run = Pick<RunUpdate, "runId" | "limitKeys">;

/**
 * Only the steps at the front of a queue ask for the limit, and they stay there until they start.
 * So steps that have the limit but wait for a permit cannot pile up and then start all at once.
 */
export class Limits {
  readonly #queues = new Map<string, { front: Semaphore; width: number; steps: number }>();

  constructor(
    private readonly rpc: Client<typeof WorkerService>,
    private readonly workerId: () => string,
    /** Called if a step's hold ends before the step does. */
    private readonly lost: (error: RuntreeError) => void,
  ) {}

  /** Asks nothing of the server if the limit is no longer `wanted` at the step's turn. */
  async hold(name: string, run: Run, wanted: () => boolean, signal: AbortSignal): Promise<Hold> {
    const nameAndKey = `${name}/${run.limitKeys[name] ?? ""}`;
    const queue = this.#queues.get(nameAndKey) ?? { front: new Semaphore(1), width: 1, steps: 0 };
    this.#queues.set(nameAndKey, queue);
    queue.steps++;
    const [since, stream] = [performance.now(), new AbortController()];
    let atFront = false;
    const start = () => {
      if (atFront) queue.front.release();
      atFront = false;
    };
    const end = () => {
      if (!stream.signal.aborted && !--queue.steps) this.#queues.delete(nameAndKey);
      stream.abort();
      start();
    };
    try {
      await queue.front.acquire(signal);
      atFront = true;
      const turn = new Deferred<number>();
      if (wanted()) this.#keep(name, run, since, turn, stream.signal).catch(turn.reject);
      else turn.resolve(1);
      const width = await unlessAborted(turn.promise, signal);
      for (; queue.width < width; queue.width++) queue.front.release();
      return { start, end };
    } catch (error) {
      end();
      throw error;
    }
  }

  async #keep(name: string, { runId }: Run, since: number, turn: Deferred<number>, signal: AbortSignal): Promise<void> {
    for (let held = false; !held; await pause(held ? 0 : RETRY_SECONDS, signal)) {
      const waited = durationFromMs(Math.round(performance.now() - since));
      try {
        for await (const { askAhead } of this.rpc.holdLimit(
          { workerId: this.workerId(), name, runId, waited },
          { signal },
        )) {
          if (!askAhead) continue; // A heartbeat.
          held = true;
          turn.resolve(askAhead);
        }
      } catch (error) {
        if (!held && typed(error).reason === "UNKNOWN_LIMIT") throw typed(error);
      }
    }
    this.lost(refusal("UNAVAILABLE", `a step lost its hold on the limit '${name}'`));
  }
}
