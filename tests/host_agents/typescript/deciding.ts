/** An agent that decides. */

import { Declined } from "runtree";
import { define } from "./helpers.js";

define("triage", async (ctx, prompt) => {
  try {
    const found = await ctx.decide(
      { ticket: prompt },
      { urgent: "Is it urgent?", team: { question: "Whose?", choices: ["bills", "bugs"] } },
      { minConfidence: 0.8 },
    );
    const values: [boolean, "bills" | "bugs"] = [found.urgent.value, found.team.value];
    return [found.urgent, found.team].map((each, n) => [
      values[n],
      Number(each.confidence.toFixed(3)),
      each.source,
      each.byPerson,
    ]);
  } catch (error) {
    if (error instanceof Declined) return error.reason;
    throw error;
  }
});
