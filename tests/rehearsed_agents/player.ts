/** The twin of player.py. */

import { appendFileSync, readFileSync } from "node:fs";
import { parseArgs } from "node:util";
import { agent, serve } from "runtree/worker";

type Line = [string, string] | ["together", Line[]];

const player = agent({ name: "player" }, async (ctx, prompt: string) => {
  const folder = ctx.params.folder as string;
  const scripts = JSON.parse(readFileSync(`${folder}/scripts.json`, "utf8")) as Record<string, Line[]>;
  const write = (what: string) => (appendFileSync(`${folder}/effects`, `${what}\n`), what);
  const child = { params: ctx.params };

  async function play([kind, what]: Line): Promise<unknown> {
    if (typeof what !== "string") return (await Promise.allSettled(what.map(play))).length;
    const dependsOn = [what];
    if (kind === "read") return ctx.step(kind, () => write(`read ${what}`), { dependsOn, readOnly: true });
    if (kind === "ask" || kind === "approve") return ctx.ask(what);
    if (kind === "sleep") return ctx.sleep({ seconds: ctx.isRehearsal ? 86_400 : 0 });
    if (kind === "secret") return ctx.isRehearsal && Boolean(await ctx.secret(what));
    if (kind === "clerk") return (await ctx.spawn("clerk", what)).finalText;
    if (kind === "child") return (await ctx.spawn("player", what, child)).finalText;
    if (kind === "detach") return Boolean(await ctx.spawn("player", what, { ...child, mode: "detach" }));
    return ctx.step(kind, () => write(what), kind === "tool" ? {} : { dependsOn });
  }

  const said = [];
  try {
    for (const line of scripts[prompt]!) said.push(await play(line));
  } finally {
    const count = scripts[prompt]!.length;
    await ctx.step("tidy", () => write(`tidy ${count}`), { dependsOn: [count] });
  }
  return JSON.stringify(said);
});

const text = { type: "string" } as const;
const { values } = parseArgs({ options: { server: text, capacity: text } });
await serve({ agents: [player], server: values.server, drainSeconds: 0.2 });
