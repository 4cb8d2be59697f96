/** Which child or call an error came from, so that a run which fails with it can record that. */

import { create } from "@bufbuild/protobuf";
import { type Cause, CauseSchema } from "./gen/runtree/v1/cause_pb.js";

const MAX_DEPTH = 20; // Causes can form a circle.

const known = new WeakMap<object, Cause>();

export function comingFrom<E extends Error>(error: E, cause: { childRunId: string } | { call: number }): E {
  known.set(error, create(CauseSchema, cause));
  return error;
}

/** It follows an error's `cause`, and the first of an `AggregateError`. */
export function causeOf(thrown: unknown): Cause | undefined {
  try {
    for (let depth = 0; depth < MAX_DEPTH && thrown instanceof Error; depth++) {
      if (known.has(thrown)) return known.get(thrown);
      thrown = thrown instanceof AggregateError ? thrown.errors[0] : thrown.cause;
    }
  } catch {
    // A getter or a proxy can throw.
  }
  return undefined;
}
