/** One run's events as the chunks of one assistant message. */

import { isToolUIPart, type UIMessage, type UIMessageChunk } from "ai";

import type { RunEnd, RunEvent } from "../gen/runtree/v1/event_pb.js";
import { type Answer, type Question, QuestionKind, Verdict } from "../gen/runtree/v1/talk_pb.js";
import { toStatus } from "../results.js";
import { type Data, fromPayload, read } from "../values.js";
import { Text } from "./text.js";

/** Where a message stopped for an approval. It is kept in the message's metadata. */
export interface Pause {
  sequence: number;
  text: string;
}

export const ASK_TOOL = "ask_user";
/** The tool names for questions that are about no tool. */
const NAMES: Partial<Record<QuestionKind, string>> = {
  [QuestionKind.ASK]: ASK_TOOL,
  [QuestionKind.FAN_OUT]: "approve_fan_out",
  [QuestionKind.BUDGET]: "raise_budget",
  [QuestionKind.SECRET]: "put_secret",
};
/** The server runs every tool, and the page knows no types for them. */
const OURS = { dynamic: true, providerExecuted: true };

export class Reply {
  /** What is ready to be sent. */
  readonly chunks: UIMessageChunk[] = [];
  /** The open questions whose approval has not been requested yet, by id. */
  readonly questions = new Map<string, Question>();
  ended = false;
  sequence: number;
  #lastAnswer = "";
  readonly #text: Text;
  /** For each tool part, whether it still lacks an outcome. */
  readonly #parts = new Map<string, boolean>();
  /** The part of each question whose approval was requested. */
  readonly #partOf = new Map<string, string>();

  /** With `earlier`, it goes on with a message that stopped for an approval. */
  constructor(
    readonly runId: string,
    earlier?: { message: UIMessage; pause: Pause },
  ) {
    this.sequence = earlier?.pause.sequence ?? 0;
    this.#text = new Text((chunk) => this.chunks.push(chunk), earlier?.pause.text);
    for (const part of earlier?.message.parts.filter(isToolUIPart) ?? []) {
      this.#parts.set(part.toolCallId, !part.state.startsWith("output-"));
      if (part.approval) this.#partOf.set(part.approval.id, part.toolCallId);
    }
    this.chunks.push({ type: "start", messageId: runId, messageMetadata: { pause: null } });
  }

  add({ kind, sequence, status }: RunEvent): void {
    this.sequence = Number(sequence);
    switch (kind.case) {
      case "outputDelta":
        return this.#text.append(kind.value.text);
      case "outputReset":
        return this.#text.set("");
      case "modelResponded":
        this.#text.set((this.#lastAnswer = kind.value.text));
        return this.#text.keep();
      case "toolStarted":
        if (kind.value.name === ASK_TOOL) return; // Its question stands for it.
        return this.#addPart(
          this.#callPart(kind.value.id),
          kind.value.name,
          jsonOrText(kind.value.arguments),
        );
      case "toolFinished": {
        const { id, name, content, isError } = kind.value;
        this.#addPart(this.#callPart(id), name, {}); // A call that was refused at once never started.
        return this.#settle(this.#callPart(id), content, isError);
      }
      case "questionAsked":
        return void this.questions.set(kind.value.questionId, kind.value);
      case "questionClosed":
        return this.#answered(kind.value.answer!);
      case "completed":
      case "failed":
      case "cancelled":
      case "timedOut":
        return this.#end(kind.value, toStatus(status));
    }
  }

  /** Shows a question as a call that is under way. One about the run's own call shares that call's part. */
  show({ questionId, kind, runId, toolCallId, text, tool, ...question }: Question): string {
    const isOwn = runId === this.runId && toolCallId && [QuestionKind.TOOL, QuestionKind.ASK].includes(kind);
    const part = isOwn ? this.#callPart(toolCallId) : questionId;
    const schema = fromPayload(question.schemaPayload, String);
    const given = question.secret ? { name: question.secret } : fromPayload(question.argumentsPayload, String);
    const input = kind === QuestionKind.ASK ? { question: text, schema } : given;
    this.#addPart(part, NAMES[kind] ?? tool, input ?? {}, text);
    return part;
  }

  /** Ends the message for now. Its last step has only approvals, as the AI SDK needs to send their answers. */
  pause(questions: Question[]): void {
    this.#text.close();
    this.chunks.push({ type: "start-step" });
    for (const question of questions) this.#request(question);
    const pause: Pause = { sequence: this.sequence, text: this.#text.whole };
    this.chunks.push({ type: "finish", finishReason: "tool-calls", messageMetadata: { pause } });
    this.ended = true;
  }

  #callPart(toolCallId: string): string {
    return `${this.runId}/${toolCallId}`;
  }

  #addPart(toolCallId: string, toolName: string, input: unknown, title?: string): void {
    if (this.#parts.has(toolCallId)) return;
    this.#parts.set(toolCallId, true);
    this.#text.close();
    this.chunks.push({ type: "tool-input-available", toolCallId, toolName, input, title, ...OURS });
  }

  #settle(toolCallId: string, content: string, isError: boolean): void {
    if (!this.#parts.get(toolCallId)) return;
    this.#parts.set(toolCallId, false);
    this.chunks.push(
      isError
        ? { type: "tool-output-error", toolCallId, errorText: content, ...OURS }
        : { type: "tool-output-available", toolCallId, output: content, ...OURS },
    );
  }

  #request(question: Question): void {
    const toolCallId = this.show(question);
    this.questions.delete(question.questionId);
    this.#partOf.set(question.questionId, toolCallId);
    this.chunks.push({ type: "tool-approval-request", approvalId: question.questionId, toolCallId });
  }

  #answered({ questionId, verdict, comment }: Answer): void {
    const question = this.questions.get(questionId);
    if (question) this.#request(question);
    const approved = verdict === Verdict.APPROVED;
    const requested = this.#partOf.get(questionId);
    if (requested) {
      this.chunks.push({
        type: "tool-approval-response",
        approvalId: questionId,
        approved,
        reason: comment || undefined,
      });
    }
    // Someone else's question from before a pause was shown, and never requested.
    const toolCallId = requested ?? questionId;
    if (!this.#parts.has(toolCallId)) return;
    if (!approved) {
      this.#parts.set(toolCallId, false);
      this.chunks.push({ type: "tool-output-denied", toolCallId });
    } else if (toolCallId === questionId) {
      this.#settle(toolCallId, "Approved.", false); // What comes of it is not in this run's events.
    }
  }

  #end({ finalText, structuredPayload, error, stopReason }: RunEnd, status: string): void {
    const answer = finalText || (structuredPayload?.json ?? "");
    if (status === "completed" && answer && answer !== this.#lastAnswer) {
      if (!answer.startsWith(this.#text.whole)) this.#text.keep();
      this.#text.set(answer);
    }
    this.#text.close();
    for (const part of this.#parts.keys()) this.#settle(part, "The run ended first.", true);
    const isFault = status === "failed" || status === "timed_out";
    const errorText = error?.message || `the run stopped: ${stopReason}`;
    const messageMetadata = isFault ? { status, error: errorText } : { status };
    this.chunks.push({ type: "finish", finishReason: isFault ? "error" : "stop", messageMetadata });
    if (isFault) this.chunks.push({ type: "error", errorText });
    this.ended = true;
  }
}

/** A message must itself be JSON, so it has a long whole number as text. */
export function jsonOrText(text: string, long: (digits: string) => Data = String): unknown {
  try {
    return read(text, long);
  } catch {
    return text;
  }
}
