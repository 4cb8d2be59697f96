// A worker's result, for a component.

import { useEffect, useState } from "preact/hooks";
import { type Input, type Jobs, offload, type Output } from "../data/offload";

const RETRY_MS = 3000;

/** The latest result with its input, which lags behind `input`. Without an input, nothing is done. */
export function useOffloaded<N extends keyof Jobs>(name: N, input: Input<N> | undefined) {
  const [done, setDone] = useState<{ input: Input<N>; output: Exclude<Output<N>, undefined> }>();
  const [failures, setFailures] = useState(0);
  useEffect(() => {
    if (input === undefined) return;
    const stop = new AbortController();
    void offload(name, input, stop.signal).then((output) => {
      if (output !== undefined) setDone({ input, output: output as Exclude<Output<N>, undefined> });
      else if (!stop.signal.aborted) setTimeout(() => setFailures((n) => n + 1), RETRY_MS);
    });
    return () => stop.abort();
  }, [input, failures]);
  return done;
}
