/** The twins of ../keyed.py. */

import { AsyncLocalStorage } from "node:async_hooks";
import { setTimeout as sleep } from "node:timers/promises";
import { parseArgs } from "node:util";
import { type Context, context, type ContextManager, ROOT_CONTEXT, trace } from "@opentelemetry/api";
import { agent, serve } from "runtree/worker";

// What OpenTelemetry's SDK for Node sets up.
const current = new AsyncLocalStorage<Context>();
const manager: ContextManager = {
  active: () => current.getStore() ?? ROOT_CONTEXT,
  with: (active, work, self, ...args) => current.run(active, () => work.apply(self!, args)),
  bind: (_, target) => target,
  enable: () => manager,
  disable: () => manager,
};
context.setGlobalContextManager(manager);

const caller = agent({ name: "caller" }, async (ctx, seconds) => {
  await ctx.step("call", ({ signal }) => sleep(Number(seconds) * 1000, null, { signal }), { limit: "api" });
});

const clerk = agent({ name: "clerk", limit: "desk" }, async (ctx) => {
  await ctx.receive();
});

const traced = agent({ name: "traced" }, (ctx) =>
  ctx.step("where", () => {
    const span = trace.getActiveSpan()?.spanContext();
    return `${span?.traceId} ${span?.spanId}`;
  }),
);

const text = { type: "string" } as const;
const { values } = parseArgs({ options: { server: text, capacity: text } });
await serve({ agents: [caller, clerk, traced], server: values.server });
