/**
 * What is recorded of a step's request and its reply: the protocol's own messages, with only known keys.
 * So no file's bytes and no credentials get through.
 */

import { type Fields, fields, isFilled, isObject, isOneOf, RULES } from "./rules.js";

const { words: WORDS, nested: NESTED } = RULES.record;
const WHOLE = [...WORDS, ...RULES.record.names, ...RULES.record.data];

export function partsOf(body: Fields): string[] {
  const instructions = [body.system, body.instructions].find(isFilled);
  const items = [body.messages, body.input].find(isFilled) ?? [];
  return [
    ...(isFilled(body.tools) ? [{ tools: kept(body.tools) }] : []),
    ...(instructions ? [{ role: "system", content: kept(instructions) }] : []),
    ...(Array.isArray(items) ? items : [{ role: "user", content: items }]).map(kept),
  ].map((part) => JSON.stringify(part));
}

/** Put together from a stream's events, or taken from a whole response. */
export class Reply {
  readonly #message: Fields = {};
  #items: unknown[] = []; // Those of the Responses API.

  add(event: Fields): void {
    const { output } = fields(event.response ?? event);
    const choice = fields(Array.isArray(event.choices) && event.choices[0]);
    if (event.type === "response.output_item.done") this.#items.push(kept(event.item));
    else if (isOneOf(event.type, ["content_block_start", "content_block_delta"]))
      merge(this.#message, {
        content: [{ ...fields(event.content_block ?? event.delta), index: event.index }],
      });
    else if (event.type === "message") merge(this.#message, event);
    else if (Array.isArray(output) && output.length) this.#items = output.map(kept);
    else if (!choice.index) merge(this.#message, fields([choice.delta, choice.message].find(isFilled)));
  }

  /** An array of messages or items. */
  get json(): string {
    const messages = this.#items.length ? this.#items : [{ ...this.#message, role: "assistant" }];
    return JSON.stringify(messages, (_, value: unknown) =>
      value instanceof Map ? [...value.values()] : value,
    );
  }
}

/** A list is held as a map, by its items' index. */
function merge(into: Fields, delta: Fields): void {
  for (const [key, value] of Object.entries(delta)) {
    const [before, isNested] = [into[key], NESTED.includes(key)];
    if (typeof value === "string" && (isNested || WORDS.includes(key))) {
      into[key] = (typeof before === "string" ? before : "") + value;
    } else if (isNested && Array.isArray(value)) {
      const items = (into[key] =
        before instanceof Map ? (before as Map<unknown, Fields>) : new Map<unknown, Fields>());
      for (const item of value.map(fields)) {
        const index = item.index ?? items.size;
        items.set(index, items.get(index) ?? {});
        merge(items.get(index)!, item);
      }
    } else if (isNested && isObject(value)) merge((into[key] = fields(before)), value);
    else if (WHOLE.includes(key) && !isFilled(before)) into[key] = value;
  }
}

function kept(value: unknown): unknown {
  if (Array.isArray(value)) return value.map(kept);
  if (!isObject(value)) return value;
  const known = Object.entries(value).filter(([key]) => NESTED.includes(key) || WHOLE.includes(key));
  return Object.fromEntries(known.map(([key, each]) => [key, NESTED.includes(key) ? kept(each) : each]));
}
