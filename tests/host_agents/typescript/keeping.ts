import { Declined } from "runtree";
import { define, gate, note, noted, ValueError } from "./helpers.js";

define("keyholder", async (ctx, name) => {
  const secret = await ctx.secret(name);
  const headers = { authorization: `Bearer ${secret.getSecretValue()}` };
  const use = (when: string) =>
    ctx.step("use", () => void note(ctx, `${when} ${secret.getSecretValue()} ${headers.authorization}`), {
      dependsOn: [when, secret, headers],
    });
  await use("before");
  await ctx.receive();
  await use("after");
  return `it prints as ${String(secret)}`;
});

define("key_in_step", async (ctx, name) => {
  await ctx.step("use", async () => {
    note(ctx, "began");
    note(ctx, (await ctx.secret(name)).getSecretValue());
  });
});

define("key_under_limit", async (ctx, name) => {
  const use = async ({ signal }: { signal: AbortSignal }) => {
    await Promise.all([ctx.secret(name), ctx.secret(name)]);
    note(ctx, `${name} began`);
    await gate(ctx, signal);
    note(ctx, `${name} ended`);
  };
  await ctx.step("use", use, { limit: "one" });
});

define("key_optional", async (ctx, name) => {
  let got = "it";
  try {
    await ctx.secret(name);
  } catch (error) {
    if (!(error instanceof Declined)) throw error;
    got = error.reason;
  }
  await ctx.receive({ topic: got });
  return got;
});

define("key_in_branch", async (ctx, name) => {
  const needy = async () => {
    await ctx.secret(name);
    await noted(ctx, "needy", "needy");
    await ctx.receive({ topic: "needy" });
  };
  const free = async () => {
    await noted(ctx, "free", "free");
    await ctx.receive({ topic: "free" });
    await noted(ctx, "heard", "heard");
  };
  await Promise.all([needy(), free()]);
});

define("key_spiller", async (ctx, how) => {
  const secret = await ctx.secret("spilt");
  const value = secret.getSecretValue();
  const fail = () => {
    throw new ValueError(`refused ${encodeURIComponent(value)} and ${JSON.stringify(value)}`);
  };
  const write = () => [...`<${value}> `, value.slice(0, 2)].forEach((piece) => ctx.emit(piece));
  if (how === "step") await ctx.step("leak", () => ({ config: JSON.stringify({ token: value }) }));
  if (how === "state") ctx.updateState({ token: value });
  if (how === "spawn") await ctx.spawn("key_spiller", `use ${value}`);
  if (how === "send") await ctx.send(ctx.runId, "", { data: [value] });
  if (how === "ask") await ctx.ask(`Is it ${value}?`);
  if (how === "continue") await ctx.continueAsNew(value);
  if (how === "object") return { token: secret };
  if (how === "raise") throw new ValueError("x".repeat(1970) + value);
  if (how === "raise in step") await ctx.step("leak", fail);
  if (how !== "emit") return [value];
  write();
  await ctx.step("write", write);
  ctx.emit(` ${value.slice(0, 12)}`);
  await ctx.sleep({ seconds: 0 });
  ctx.emit(`${value.slice(12)}!`);
  return "done";
});
