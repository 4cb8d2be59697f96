/** A conversation's past turns, as messages. */

import { readUIMessageStream, type UIMessage } from "ai";

import type { Client } from "../client.js";
import { refusal } from "../errors.js";
import type { Run } from "../gen/runtree/v1/run_pb.js";
import { Reply } from "./reply.js";
import { all, streamOf } from "./streams.js";

/** A turn takes two connections, and a browser has six to a server. */
const AT_ONCE = 3;

/** Oldest first, up to the one that is under way. Any after that one have not begun. */
export async function turnsOf(client: Client, conversation: string, signal?: AbortSignal): Promise<Run[]> {
  // An empty name would match every run.
  if (!conversation) throw refusal("INVALID_FIELD", "a chat needs an id", "conversation");
  const listed = await all(client.listRuns({ conversation, rootsOnly: true, mine: true }, { signal }));
  // A retry that is in the conversation has taken its turn's place.
  const ids = new Set(listed.map(({ runId }) => runId));
  const turns = listed.filter(({ retriedBy }) => !ids.has(retriedBy)).reverse();
  const live = turns.findIndex((turn) => !turn.endTime);
  return live < 0 ? turns : turns.slice(0, live + 1);
}

export async function messagesOf(client: Client, turns: Run[], signal?: AbortSignal): Promise<UIMessage[]> {
  const messages = [];
  for (let first = 0; first < turns.length; first += AT_ONCE) {
    const reading = turns
      .slice(first, first + AT_ONCE)
      .flatMap(({ runId, endTime }) => [
        promptOf(client, runId, signal),
        ...(endTime ? [replyOf(client, runId, signal)] : []),
      ]);
    messages.push(...(await Promise.all(reading)));
  }
  return messages;
}

async function promptOf(client: Client, runId: string, signal?: AbortSignal): Promise<UIMessage> {
  const { spec } = await client.handle(runId).get({ signal });
  return { id: `${runId}/prompt`, role: "user", parts: [{ type: "text", text: spec!.prompt }] };
}

async function replyOf(client: Client, runId: string, signal?: AbortSignal): Promise<UIMessage> {
  const reply = new Reply(runId);
  for await (const event of client.handle(runId).events({ includeValues: true, signal })) reply.add(event);
  // A turn that failed is history like any other, and has its error in its metadata.
  const stream = streamOf(reply.chunks.filter(({ type }) => type !== "error"));
  let latest: UIMessage | undefined;
  for await (const message of readUIMessageStream({ stream, terminateOnError: true })) latest = message;
  return latest!;
}
