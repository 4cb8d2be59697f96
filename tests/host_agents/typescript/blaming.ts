/** An agent that handles some failures, and then fails in the way that its prompt names. */

import { define, ValueError } from "./helpers.js";

function jam() {
  throw new ValueError("jammed");
}

define("blamer", async (ctx, prompt) => {
  const children = await ctx.spawnMany("broken", ["alike", "alike"]);
  const errors: Error[] = [];
  for (const name of ["first", "second"])
    await ctx.step(name, jam).catch((error: Error) => errors.push(error));
  await ctx.receive();
  if (prompt === "value") return children[1]!.value;
  if (prompt === "error") throw children[1]!.error!;
  if (prompt === "step") throw errors[0]!;
  if (prompt === "wrapped") throw new Error("gave up", { cause: errors[1] });
  if (prompt === "group") throw new AggregateError([children[0]!.error, errors[0]], "both");
  throw new ValueError(`jammed, and ${children[0]!.error!.message}`);
});
