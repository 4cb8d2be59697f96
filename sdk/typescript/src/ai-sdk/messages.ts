/** The AI SDK's messages, as data that can be recorded, compared and remembered. */

import type { ModelMessage } from "ai";
import type { Dialect } from "../worker/adapters/summaries.js";
import { fields } from "../worker/metered/rules.js";

// What differs each time that the same messages are made.
const INCIDENTAL = ["providerOptions", "toolCallId", "approvalId", "signature"];

type Part = Exclude<ModelMessage["content"], string>[number];

/** Bytes become base64, which the AI SDK takes wherever it takes bytes. */
export function toJson(value: unknown, leftOut: string[] = []): string {
  return JSON.stringify(value, function (this: Record<string, unknown>, key, each: unknown) {
    const own = this[key] instanceof ArrayBuffer ? new Uint8Array(this[key]) : this[key];
    if (own instanceof Uint8Array) return Buffer.from(own).toString("base64");
    return leftOut.includes(key) ? undefined : each;
  });
}

export function toData<T>(value: T): T {
  return JSON.parse(toJson(value)) as T;
}

/** With the addresses of files as the AI SDK wants them. */
export function withUrls<T extends { data?: unknown; type: string }>(part: T): T {
  const { type, url } = fields(part.data);
  return type === "url" ? { ...part, data: { type, url: new URL(url as string) } } : part;
}

/** What the messages say, without instructions and ids. */
export function gist(messages: readonly ModelMessage[]): string {
  return toJson(
    messages.filter(({ role }) => role !== "system"),
    INCIDENTAL,
  );
}

/** An approval has been a question, so only its result is remembered. */
export function toRemember(messages: ModelMessage[]): ModelMessage[] {
  const said = messages.filter(({ role }) => role !== "system");
  const kept = changed(said, (parts) => parts.filter(({ type }) => !type.startsWith("tool-approval")));
  return toData(kept.filter(({ content }) => content.length));
}

export function recalled(messages: ModelMessage[]): ModelMessage[] {
  return changed(messages, (parts) => parts.map(withUrls));
}

export const dialect: Omit<Dialect<ModelMessage>, "complete"> = {
  role: ({ role }) => (role === "system" ? "user" : role),
  text: (message) => partsOf(message).map(words).join("\n"),
  say: (role, content) => ({ role, content }),
  close(messages, note) {
    // Only the last reply can be open: the AI SDK sends no request while a call has no result.
    const last = messages.slice(
      Math.max(
        0,
        messages.findLastIndex(({ role }) => role === "assistant"),
      ),
    );
    const parts = last.flatMap(partsOf);
    const answered = parts.filter((part) => part.type === "tool-result").map((part) => part.toolCallId);
    const open = parts
      .filter((part) => part.type === "tool-call")
      .filter((call) => !answered.includes(call.toolCallId));
    const output = { type: "text", value: note } as const;
    const content = open.map(({ toolCallId, toolName }) => ({
      type: "tool-result" as const,
      toolCallId,
      toolName,
      output,
    }));
    return content.length ? [...messages, { role: "tool", content }] : messages;
  },
};

function partsOf({ content }: ModelMessage): Part[] {
  return typeof content === "string" ? [{ type: "text", text: content }] : content;
}

function changed(messages: ModelMessage[], change: (parts: Part[]) => Part[]): ModelMessage[] {
  return messages.map((each) =>
    typeof each.content === "string" ? each : ({ ...each, content: change(each.content) } as ModelMessage),
  );
}

function words(part: Part): string {
  if (part.type === "tool-call") return `${part.toolName}(${toJson(part.input)})`;
  if (part.type === "tool-result")
    return toJson(part.output, part.output.type === "content" ? ["data", ...INCIDENTAL] : []);
  return "text" in part ? part.text : `[${part.type}]`;
}
