/** Files as values. */

import { agent, File } from "runtree/worker";
import { z } from "zod";
import { define, isOpen, note, served, ValueError } from "./helpers.js";

const bytes = (text: string) => new TextEncoder().encode(text);
const text = async (file: unknown) => new TextDecoder().decode(await (file as File).read());
const AFile = z.unknown().pipe(z.instanceof(File));

const shouts = served(
  agent(
    { name: "shouts", input: z.object({ source: AFile }), output: z.object({ loud: AFile }) },
    async (_, { source }) => ({ loud: new File(bytes((await text(source)).toUpperCase())) }),
  ),
);

const joins = define("joins", async (ctx) => {
  return new File(bytes((await Promise.all(ctx.files.map(text))).join("+")));
});

define("handles files", async (ctx) => {
  ctx.updateState({ draft: new File(bytes("draft")) });
  const draft = await text(ctx.state.draft);
  const large = await ctx.step("make", () => {
    note(ctx, "made");
    return new File(new Blob([new Uint8Array(5 * 2 ** 20)]));
  });
  const louds = await Promise.all(
    ctx.files.map(async (file) => {
      const copy = new File(await file.read());
      const source = await ctx.step("copy", async () => new File(await copy.read()), { dependsOn: [copy] });
      return (await ctx.spawn(shouts, { source })).value.loud;
    }),
  );
  const joined = await ctx.spawn(joins, "", { files: [new File(bytes(draft)), ...louds] });
  await ctx.send(ctx.runId, "", { data: new File(bytes("own ")), topic: "own" });
  const { data } = await ctx.receive({ topic: "own" });
  const letter = (await text(data)) + (await text(await ctx.ask("Which?")));
  if (!isOpen(ctx, "fixed")) throw new ValueError("not yet");
  return [joined.value, new File(bytes(letter)), (await large.read()).length];
});

define("names an unknown file", async (ctx) => {
  const params = { a: { "@file": `file_${"0".repeat(64)}`, size: 1 } };
  const blob = new File(new Blob(["needs I/O"]));
  const refused = [ctx.spawn(joins, "", { params }), ctx.spawn(joins, "", { files: [blob] })];
  return Promise.all(refused.map((spawn) => spawn.catch((error: Error) => error.message)));
});
