/** Makes a step's span the current one, so that the code's own spans nest under it. */

import { context, trace } from "@opentelemetry/api";

/** The server exports the span itself. */
export function inSpan<T>(traceparent: string, step: number, work: () => T): T {
  const [, traceId = "", first = "", flags = ""] = traceparent.split("-");
  const spanId = BigInt.asUintN(64, BigInt(`0x${first}`) + BigInt(step))
    .toString(16)
    .padStart(16, "0");
  const span = { traceId, spanId, traceFlags: parseInt(flags, 16), isRemote: true };
  return context.with(trace.setSpanContext(context.active(), span), work);
}
