import { generateText } from "ai";
import { agent } from "runtree/worker";
import { options } from "./support.js";

export const support = agent({ name: "support" }, async (ctx, prompt) => {
  const { text } = await generateText({ ...options, prompt });
  return text;
});
