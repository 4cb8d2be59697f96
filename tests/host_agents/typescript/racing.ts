/** An agent that pins a text, and cancels a child. */

import { define } from "./helpers.js";

define("pinner", async (ctx) => {
  const first = ctx.pin("run", String(Math.random()));
  const children = await ctx.spawnMany("until_told", ["a", "b"], { mode: "poll" });
  await ctx.send(children[0]!.runId, "");
  await ctx.poll(children.slice(0, 1));
  await ctx.cancel(children);
  const own = await ctx.spawnMany("pinner.own", ["c"], { instructions: "Hum." });
  await ctx.receive();
  return [first, ...(await ctx.poll(children)).map((result) => result.status), own[0]!.error!.reason];
});

define("until_told", async (ctx) => {
  await ctx.receive();
});
