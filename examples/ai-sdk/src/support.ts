/** A shop's assistant. Nothing here knows of Runtree. */

import { openai } from "@ai-sdk/openai";
import { isStepCount, tool } from "ai";
import { z } from "zod";

const ORDERS = new Map([["1001", "two mugs, 1800 cents, arrived broken"]]);

export const options = {
  model: openai(process.env.MODEL ?? "gpt-4.1"),
  instructions: "You help a shop's customers. Look an order up before you refund it.",
  stopWhen: isStepCount(10),
  tools: {
    look_up: tool({
      description: "Tells what became of an order.",
      inputSchema: z.object({ order: z.string() }),
      execute: ({ order }) => ORDERS.get(order) ?? "There is no such order.",
    }),
    refund: tool({
      description: "Pays money back.",
      inputSchema: z.object({ order: z.string(), cents: z.number() }),
      needsApproval: true,
      execute: ({ order, cents }) => `Refunded ${cents} cents for order ${order}.`,
    }),
  },
};
