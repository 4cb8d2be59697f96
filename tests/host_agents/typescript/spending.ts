/** Agents that call a model through the providers' own SDKs. */

import type { Context } from "runtree/worker";
import { define, param } from "./helpers.js";

const KEY = "dummy-secret-key";
let kept: typeof fetch | undefined;

/** The SDKs are imported late, since few tests need them. */
async function create(ctx: Context, prompt: string, fetch = ctx.fetch): Promise<unknown> {
  const [api, url] = [param(ctx, "api"), param(ctx, "url")];
  const settings = { apiKey: KEY, defaultQuery: { key: KEY }, fetch, baseURL: url };
  const messages = [{ role: "user" as const, content: prompt }];
  const options = { model: "fake", stream: param<boolean>(ctx, "stream"), ...param<object>(ctx, "options") };
  if (api === "messages") {
    const { Anthropic } = await import("@anthropic-ai/sdk");
    const anthropic = new Anthropic({ ...settings, baseURL: url.replace(/\/v1$/, "") });
    return anthropic.messages.create({ messages, max_tokens: 1000, ...options });
  }
  const openai = new (await import("openai")).OpenAI(settings);
  if (api === "responses") return openai.responses.create({ input: messages, ...options });
  return openai.chat.completions.create({ messages, ...options });
}

async function chunks(stream: unknown): Promise<unknown[]> {
  const all = [];
  for await (const chunk of stream as AsyncIterable<unknown>) all.push(chunk);
  return all;
}

async function say(ctx: Context, prompt: string, fetch?: typeof globalThis.fetch): Promise<unknown> {
  const reply = await create(ctx, prompt, fetch);
  return ctx.params.stream ? chunks(reply) : reply;
}

define("asker", (ctx, prompt) => ctx.step("ask", () => say(ctx, prompt)));

define("stepless", (ctx, prompt) => say(ctx, prompt));

define("glutton", async (ctx, prompt) => {
  for (;;) await ctx.step("eat", async () => void (await say(ctx, prompt)));
});

define("quitter", (ctx, prompt) =>
  ctx.step("peek", async () => {
    for await (const chunk of (await create(ctx, prompt)) as AsyncIterable<unknown>) return chunk;
  }),
);

define("hoarder", (ctx, prompt) =>
  ctx.step("hoard", async () => {
    const streams = [await create(ctx, prompt), await create(ctx, prompt), await create(ctx, prompt)];
    return (await Promise.all(streams.map(chunks))).map((all) => all.length);
  }),
);

define("poster", (ctx, prompt) =>
  ctx.step("post", async () => {
    const [method, path] = prompt.split(" ");
    const body = ctx.params.body ? JSON.stringify(ctx.params.body) : undefined;
    return (await (await ctx.fetch(param(ctx, "url") + path, { method, body })).json()) as unknown;
  }),
);

define("borrower", (ctx, prompt) => {
  if (prompt === "makes one") kept ??= ctx.fetch;
  return ctx.step("ask", () => say(ctx, prompt, kept));
});

define("sender", (ctx) =>
  ctx.step("send", async () => {
    const { url, body } = ctx.params as { url: string; body: unknown };
    const response = await ctx.fetch(url, { method: "POST", body: JSON.stringify(body) });
    const text = await response.text();
    if (!response.ok) throw new Error(text);
  }),
);
