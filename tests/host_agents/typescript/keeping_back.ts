/** Agents that keep a part of their budget back. */

import { define } from "./helpers.js";

define("keeper", async (ctx, prompt) => {
  ctx.keepBack(0.9);
  ctx.keepBack(Number(prompt));
  const child = await ctx.spawn("overspender");
  await ctx.receive();
  ctx.reportUsage({ inputTokens: 200 });
  const idle = await ctx.spawn("idler");
  return [child.stopReason, child.usage.inputTokens, child.toolsCalled, idle.stopReason];
});

define("overspender", async (ctx) => {
  for (;;) {
    ctx.reportUsage({ inputTokens: 100 });
    await ctx.step("work", () => "");
  }
});

define("idler", async (ctx) => {
  await ctx.step("work", () => "");
});
