/** Follows a run until it ends, or until it needs the person at this page. */

import type { UIMessageChunk } from "ai";

import type { Client } from "../client.js";
import { type Question, QuestionKind } from "../gen/runtree/v1/talk_pb.js";
import type { Reply } from "./reply.js";
import { all } from "./streams.js";

export function follow(client: Client, reply: Reply, signal?: AbortSignal): ReadableStream<UIMessageChunk> {
  const cancelled = new AbortController();
  const chunks = read(client, reply, signal ? AbortSignal.any([signal, cancelled.signal]) : cancelled.signal);
  return new ReadableStream({
    async pull(out) {
      const { done, value } = await chunks.next();
      if (done) out.close();
      else out.enqueue(value);
    },
    cancel: () => cancelled.abort(),
  });
}

async function* read(
  client: Client,
  reply: Reply,
  signal: AbortSignal,
): AsyncGenerator<UIMessageChunk, void> {
  // Open questions whose events are yet to come, so that the person gets all at once.
  let coming: Question[] = [];
  const isComing = ({ questionId }: Question) => !reply.questions.has(questionId);
  yield* reply.chunks.splice(0);
  const options = { afterSequence: reply.sequence, includeValues: true, signal };
  for await (const event of client.handle(reply.runId).events(options)) {
    reply.add(event);
    if (event.kind.case === "questionAsked" && !(coming = coming.filter(isComing)).length) {
      // The event may be old, and its question long answered.
      const { mine, others } = await openQuestions(client, reply.runId, signal);
      for (const question of others) if (!isComing(question)) reply.show(question);
      coming = mine.filter(isComing);
      if (mine.length && !coming.length) reply.pause(mine);
    }
    yield* reply.chunks.splice(0);
    if (reply.ended) return;
  }
}

async function openQuestions(client: Client, runId: string, signal: AbortSignal) {
  // A parked run's question is for an admin, not for the chat, and no event of it is coming.
  const listed = await all(client.listQuestions(runId, { signal }));
  const open = listed.filter(({ kind }) => kind !== QuestionKind.MISMATCH);
  // Only the server knows who may answer: without auth there is no other user.
  const allowed = open.some((question) => question.needsOtherUser)
    ? await all(client.listQuestions("", { signal }))
    : open;
  const ids = new Set(allowed.map(({ questionId }) => questionId));
  return {
    mine: open.filter(({ questionId }) => ids.has(questionId)),
    others: open.filter(({ questionId }) => !ids.has(questionId)),
  };
}
