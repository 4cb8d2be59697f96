/** Agents that label their runs. */

import { define } from "./helpers.js";

define("labeller", async (ctx, prompt) => {
  const seen = [ctx.labels.stage ?? "none"];
  for (const stage of ["one", "two", "three"]) {
    ctx.label({ stage });
    await ctx.spawn("labelled_child");
  }
  await ctx.receive();
  ctx.label({ last: prompt });
  return [...seen, ctx.labels.stage];
});

define("labelled_child", (ctx) => ctx.labels.stage);
