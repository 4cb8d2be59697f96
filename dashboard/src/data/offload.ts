// Work on what agents wrote, which may take any time. It is done in a worker, which is loaded when first needed.

import type { arrange } from "../workers/layout";
import type { draw } from "../workers/markdown";
import type { read } from "../workers/patch";

export interface Jobs {
  layout: typeof arrange;
  markdown: typeof draw;
  patch: typeof read;
}
export type Input<N extends keyof Jobs> = Parameters<Jobs[N]>[0];
/** Null if the input was too much for it, and undefined if the worker could not be loaded. */
export type Output<N extends keyof Jobs> = ReturnType<Jobs[N]> | null | undefined;

const LIMIT_MS = 5000;

// The only way to a script's address that the page's Content-Security-Policy allows.
const { trustedTypes } = globalThis as { trustedTypes?: { createPolicy<P>(name: string, rules: P): P } };
const rules = { createScriptURL: (name: string) => `${name}.js` };
const scripts = trustedTypes?.createPolicy("workers", rules) ?? rules;

const workers = new Map<string, Worker>();
const queues = new Map<string, Promise<unknown>>();

/** One at a time for each worker. A job that is aborted before its turn is skipped. */
export function offload<N extends keyof Jobs>(name: N, input: Input<N>, signal: AbortSignal) {
  const done = Promise.resolve(queues.get(name)).then(() => (signal.aborted ? undefined : work(name, input)));
  queues.set(name, done);
  return done as Promise<Output<N>>;
}

function work(name: string, input: unknown) {
  const worker = workers.get(name) ?? new Worker(scripts.createScriptURL(name), { type: "module" });
  workers.set(name, worker);
  return new Promise((resolve) => {
    let timer: number | undefined;
    const giveUp = (output: null | undefined) => {
      worker.terminate();
      workers.delete(name);
      resolve(output);
    };
    worker.onerror = () => giveUp(undefined);
    worker.onmessage = ({ data }) => {
      clearTimeout(timer);
      if (data === "begun") timer = setTimeout(() => giveUp(null), LIMIT_MS);
      else resolve(data);
    };
    worker.postMessage(input);
  });
}
