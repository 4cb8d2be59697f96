import { generateText } from "ai";
import { durable } from "runtree/ai-sdk";
import { agent } from "runtree/worker";
import { options } from "./support.js";

export const support = agent({ name: "support" }, async (ctx, prompt) => {
  const { text } = await generateText(durable(ctx, { ...options, prompt }));
  return text;
});
