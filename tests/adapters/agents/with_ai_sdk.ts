/** The suite's agents, in Vercel's AI SDK. */

import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, isStepCount, streamText, tool, type ToolSet } from "ai";
import { durable } from "runtree/ai-sdk";
import { agent, type Context } from "runtree/worker";
import { z } from "zod";

export type Params = { url: string; api: string; model: string; shop: string; stream: boolean };

export function modelOf({ url, api, model }: Params) {
  const settings = { baseURL: api === "anthropic" ? `${url}/v1` : url, apiKey: "dummy" };
  if (api === "anthropic") return createAnthropic(settings)(model);
  return api === "openai-chat" ? createOpenAI(settings).chat(model) : createOpenAI(settings)(model);
}

export function toolsOf({ shop }: Params) {
  const use = async (path: string, signal?: AbortSignal) => (await fetch(`${shop}/${path}`, { signal })).text();
  return {
    look_up: tool({
      inputSchema: z.object({ word: z.string() }),
      execute: ({ word }, { abortSignal }) => use(`look_up/${word}`, abortSignal),
    }),
    refund: tool({
      inputSchema: z.object({ order: z.string(), cents: z.number() }),
      needsApproval: true,
      execute: ({ order, cents }) => use(`refund/${order}/${cents}`),
    }),
  };
}

async function answer(
  ctx: Context | undefined,
  params: Params,
  instructions: string,
  tools: ToolSet,
  prompt: string,
) {
  const delegates = Object.keys(tools).filter((name) => name === "ask_specialist");
  const plain = { model: modelOf(params), instructions, tools, prompt, stopWhen: isStepCount(20) };
  const options = durable(ctx, plain, { delegates });
  return await (params.stream ? streamText(options) : await generateText(options)).text;
}

export const agents = [
  agent({ name: "assistant" }, (ctx, prompt) => {
    const params = ctx.params as Params;
    return answer(ctx, params, "Be brief.", toolsOf(params), prompt);
  }),
  agent({ name: "delegator" }, (ctx, prompt) => {
    const params = ctx.params as Params;
    const { look_up } = toolsOf(params);
    const ask_specialist = tool({
      inputSchema: z.object({}),
      execute: () => answer(ctx, params, "You are the specialist.", { look_up }, prompt),
    });
    return answer(ctx, params, "Hand it over.", { ask_specialist }, prompt);
  }),
];

export function outside(prompt: string, params: Params) {
  return answer(undefined, params, "Be brief.", toolsOf(params), prompt);
}
