/** A model whose every request is a step. */

import { type APICallError, wrapLanguageModel } from "ai";
import { type Calls, Unfinished } from "../worker/adapters/calls.js";
import { fields } from "../worker/metered/rules.js";
import { toJson, withUrls } from "./messages.js";
import {
  apiError,
  generate,
  type Generated,
  type Instance,
  type Model,
  type Params,
  stream,
  type StreamPart,
} from "./requests.js";

export type Said = Generated["content"][number] | StreamPart;

export interface Recording {
  name: string;
  dependsOn: unknown[];
  /** Which run of an agent it is in, of those with the same `dependsOn`. */
  section?: string;
  retries: number;
  /** Takes the text as it comes. */
  write(text: string): void;
  /** These two are told what is on record, on replay too. */
  replied?(parts: Said[]): void;
  failed?(error: unknown): void;
}

export function recorded(calls: Calls, model: Instance, recording: Recording): Model {
  const { name, dependsOn, section, retries } = recording;
  // With no retries, a reply that a budget cut is still asked for again, once a person has raised it.
  const attempts = 1 + Math.max(retries, 1);
  const retryIf = (error: unknown) =>
    error instanceof Unfinished || (retries > 0 && fields(error).isRetryable === true);

  async function call<T>(
    send: (model: Instance, params: Params, write: (text: string) => void) => Promise<T>,
    params: Params,
  ) {
    const attempt = (abortSignal: AbortSignal) =>
      send(model, { ...params, abortSignal }, (text) => recording.write(text));
    const agent = section ? { section, looks: looksOf(model, params) } : undefined;
    const options = { dependsOn, attempts, retryIf, signal: params.abortSignal };
    try {
      return await calls.model(name, attempt, options, agent);
    } catch (thrown) {
      // The AI SDK knows its errors by a symbol, which no record has.
      const error = fields(thrown).name === "AI_APICallError" ? apiError(thrown as APICallError) : thrown;
      recording.failed?.(error);
      throw error;
    }
  }

  return wrapLanguageModel({
    model,
    middleware: {
      async wrapGenerate({ params }) {
        const reply = await call(generate, params);
        recording.replied?.(reply.content);
        return { ...reply, content: reply.content.map(withUrls), response: withDate(reply.response!) };
      },
      async wrapStream({ params }) {
        const parts = await call(stream, params);
        recording.replied?.(parts);
        const start = (out: ReadableStreamDefaultController<StreamPart>) => {
          for (const part of parts)
            out.enqueue(part.type === "response-metadata" ? withDate(part) : withUrls(part));
          out.close();
        };
        return { stream: new ReadableStream({ start }) };
      },
    },
  });
}

/** What may change under a live run, and yet tells two agents apart. */
function looksOf({ modelId }: Instance, { prompt, tools = [], responseFormat }: Params): string {
  const instructions = prompt.filter(({ role }) => role === "system");
  return toJson([modelId, instructions, tools.map(({ name }) => name), responseFormat]);
}

function withDate<T extends { timestamp?: Date }>(metadata: T): T {
  return { ...metadata, timestamp: metadata.timestamp ? new Date(metadata.timestamp) : undefined };
}
