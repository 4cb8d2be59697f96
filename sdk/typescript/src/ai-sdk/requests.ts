/** One try at a model's request, under the meter. It gives the whole reply, as JSON data. */

import { APICallError, gateway, type LanguageModel, wrapLanguageModel } from "ai";
import { RuntreeError } from "../errors.js";
import { Unfinished } from "../worker/adapters/calls.js";
import { Meter } from "../worker/adapters/meter.js";
import { AskAgain } from "../worker/metered/meter.js";
import { fields } from "../worker/metered/rules.js";
import { toData } from "./messages.js";

export type Instance = Exclude<LanguageModel, string>;
export type Model = ReturnType<typeof wrapLanguageModel>;
export type Params = Parameters<Model["doGenerate"]>[0];
export type Generated = Awaited<ReturnType<Model["doGenerate"]>>;
export type StreamPart =
  Awaited<ReturnType<Model["doStream"]>>["stream"] extends ReadableStream<infer P> ? P : never;
type Write = (text: string) => void;

// What the providers make of a stream that ends without saying why.
const UNTOLD = ["interrupted", "other", "error"];

export function instanceOf(model: LanguageModel): Instance {
  return typeof model === "string"
    ? (globalThis.AI_SDK_DEFAULT_PROVIDER ?? gateway).languageModel(model)
    : model;
}

export function generate(instance: Instance, params: Params, write: Write): Promise<Generated> {
  return metered(instance, params, async (model, own) => {
    const reply = await model.doGenerate(own);
    for (const part of reply.content) if (part.type === "text") write(part.text);
    const { id, timestamp, modelId } = reply.response ?? {};
    return toData({ ...reply, request: undefined, response: { id, timestamp, modelId } });
  });
}

export function stream(instance: Instance, params: Params, write: Write): Promise<StreamPart[]> {
  return metered(instance, params, async (model, own) => {
    const [source, parts] = [(await model.doStream(own)).stream, [] as StreamPart[]];
    const brokeOff = `the reply of ${model.modelId} broke off`;
    try {
      for await (const part of source) {
        if (part.type === "error") throw part.error;
        if (part.type === "text-delta") write(part.delta);
        append(parts, part);
      }
    } catch (cause) {
      throw ownError(cause) ?? new Unfinished(`${brokeOff}: ${String(fields(cause).message ?? cause)}`);
    }
    const reason = parts.find((part) => part.type === "finish")?.finishReason;
    if (!reason || (!reason.raw && UNTOLD.includes(reason.unified))) throw new Unfinished(brokeOff);
    return toData(parts);
  });
}

/** Pieces that follow each other are joined, which keeps the record small. */
function append(parts: StreamPart[], part: StreamPart): void {
  const last = parts.at(-1);
  if (
    last?.type === part.type &&
    "delta" in last &&
    "delta" in part &&
    last.id === part.id &&
    !part.providerMetadata
  )
    parts[parts.length - 1] = { ...last, delta: last.delta + part.delta };
  else parts.push(part);
}

/** The AI SDK's providers keep their `fetch` in `config`. They have no public way to change it. */
async function metered<T>(
  instance: Instance,
  params: Params,
  send: (model: Model, params: Params) => Promise<T>,
) {
  const meter = new Meter(params.maxOutputTokens === undefined);
  const { config } = instance as { config?: { fetch?: typeof fetch } };
  const sees = "fetch" in fields(config);
  const { modelId, provider } = instance;
  const refuse = () =>
    meter.refuseUnderBudget(
      modelId,
      `Runtree cannot see the requests of ${modelId} (${provider})`,
      params.abortSignal!,
    );
  const value = { ...config, fetch: meter.above(config?.fetch) };
  const model = sees ? (Object.create(instance, { config: { value } }) as Instance) : instance;
  try {
    if (!sees) await refuse();
    const reply = await send(wrapLanguageModel({ model, middleware: [] }), selfContained(provider, params));
    if (sees && !meter.hasSeen) await refuse();
    return reply;
  } catch (thrown) {
    const error = meter.refusal ?? ownError(thrown) ?? thrown;
    if (error instanceof AskAgain) throw new Unfinished(error.message);
    if (error instanceof Unfinished) throw new Unfinished(meter.withoutKeys(error.message));
    throw APICallError.isInstance(error) ? apiError(error, (text) => meter.withoutKeys(text)) : error;
  }
}

/** By default the Responses API is sent only the ids of earlier replies, whose size nothing bounds. */
function selfContained(provider: string, params: Params): Params {
  const openai = params.providerOptions?.openai;
  if (!provider.endsWith(".responses") || openai?.previousResponseId || openai?.conversation) return params;
  return { ...params, providerOptions: { ...params.providerOptions, openai: { store: false, ...openai } } };
}

/** Without the request and the headers, which are not for the log. */
export function apiError(error: APICallError, clean = (text: string) => text): APICallError {
  const { statusCode, isRetryable } = error;
  const [message, url] = [clean(error.message), error.url.split("?")[0]!];
  return new APICallError({ message, url, statusCode, isRetryable, requestBodyValues: undefined });
}

function ownError(error: unknown): RuntreeError | undefined {
  if (error instanceof RuntreeError) return error;
  return error instanceof Error ? ownError(error.cause) : undefined;
}
