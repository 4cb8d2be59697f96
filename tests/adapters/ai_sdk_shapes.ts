/** The ways in which people use the AI SDK, beyond those of the suite. */

import { readFileSync } from "node:fs";
import { createOpenAI, openai } from "@ai-sdk/openai";
import {
  APICallError,
  createGateway,
  generateText,
  isStepCount,
  Output,
  streamText,
  tool,
  wrapLanguageModel,
} from "ai";
import { durable } from "runtree/ai-sdk";
import { agent, type Context } from "runtree/worker";
import { z } from "zod";
import { modelOf, type Params, toolsOf } from "./agents/with_ai_sdk.js";

export { outside } from "./agents/with_ai_sdk.js";

function shape(
  name: string,
  code: (ctx: Context, usual: ReturnType<typeof usualOf>, params: Params) => unknown,
) {
  return agent({ name }, (ctx, prompt) =>
    code(ctx, usualOf(ctx.params as Params, prompt), ctx.params as Params),
  );
}

function usualOf(params: Params, prompt: string) {
  const instructions = `It is ${performance.now()}.`;
  return { model: modelOf(params), instructions, tools: toolsOf(params), prompt, stopWhen: isStepCount(9) };
}

export const agents = [
  shape("reader", async (ctx, usual) => {
    const result = streamText(durable(ctx, usual));
    let text = "";
    for await (const piece of result.textStream) text += piece;
    await ctx.ask("Go on?");
    return `${text} in ${(await result.steps).length} steps`;
  }),
  shape("streaming", (ctx, usual) => streamText(durable(ctx, usual)).text),
  shape("two", async (ctx, { model, prompt }) => {
    for (const instructions of ["Sort it.", "Answer it."])
      await generateText(durable(ctx, { model, instructions, prompt: `${instructions} ${prompt}` }));
  }),
  shape("panel", async (ctx, { model }) => {
    // The file stands for a deploy: it says which judges there are today.
    const said = [];
    for (const instructions of readFileSync(ctx.params.judges as string, "utf8").split(" "))
      said.push((await generateText(durable(ctx, { model, instructions, prompt: "Judge." }))).text);
    throw new Error(said.join());
  }),
  shape("structured", async (ctx, { model, prompt }) => {
    const output = Output.object({ schema: z.object({ cents: z.number() }) });
    return { doubled: (await generateText(durable(ctx, { model, prompt, output }))).output.cents * 2 };
  }),
  shape("preparing", async (ctx, usual, params) => {
    const later = { model: modelOf({ ...params, model: "azure" }), activeTools: ["look_up" as const] };
    return (
      await generateText(durable(ctx, { ...usual, prepareStep: ({ stepNumber }) => (stepNumber ? later : {}) }))
    ).text;
  }),
  shape("nesting", async (ctx, usual) => {
    const ask_specialist = tool({
      inputSchema: z.object({}),
      async *execute() {
        yield "At work.";
        yield (await generateText(durable(ctx, usual))).text;
      },
    });
    const { text } = await generateText(durable(ctx, { ...usual, tools: { ask_specialist } }));
    await ctx.ask("Go on?");
    return text;
  }),
  shape("many", async (ctx, usual) => {
    const calls = usual.prompt.split(";").map((prompt) => generateText(durable(ctx, { ...usual, prompt })));
    const texts = (await Promise.all(calls)).map(({ text }) => text);
    await ctx.ask("Go on?");
    return texts.join(";");
  }),
  shape("configured", async (ctx, usual) => {
    const toolApproval = { look_up: "user-approval", refund: "denied" } as const;
    return (await generateText(durable(ctx, { ...usual, toolApproval }))).text;
  }),
  shape("own_fetch", async (ctx, usual, { url, model }) => {
    const caps: unknown[] = [];
    const own: typeof fetch = (input, init) => {
      caps.push(/"max_(completion_)?tokens"/.test(init!.body as string));
      return ctx.fetch(input, init);
    };
    await generateText(
      durable(ctx, {
        ...usual,
        model: createOpenAI({ baseURL: url, apiKey: "dummy", fetch: own }).chat(model),
      }),
    );
    return { caps };
  }),
  shape("catching", (ctx, usual, { url, model }) => {
    const keyed = createOpenAI({ baseURL: url, apiKey: "a-dummy-key" }).chat(model);
    return generateText(durable(ctx, { ...usual, model: keyed })).catch(
      (error: unknown) => APICallError.isInstance(error) && `${error.statusCode} ${error.message}`,
    );
  }),
  shape("fetching", (ctx, { prompt }, { url, model }) => {
    const metered = createOpenAI({ baseURL: url, apiKey: "dummy", fetch: ctx.fetch }).chat(model);
    return ctx.step("ask", async () => (await generateText({ model: metered, prompt })).text);
  }),
  shape("gateway", (ctx, usual, { url }) => {
    const model = createGateway({ baseURL: url, apiKey: "dummy" })("openai/gpt");
    return streamText(durable(ctx, { ...usual, model })).text;
  }),
  shape("wrapped", async (ctx, usual) => {
    const model = wrapLanguageModel({ model: usual.model, middleware: {} });
    return (await generateText(durable(ctx, { ...usual, model }))).text;
  }),
  shape("searching", (ctx, usual) =>
    generateText(durable(ctx, { ...usual, tools: { web: openai.tools.webSearch({}) } })),
  ),
];
