/** The beginnings of a request that a provider could cache, and how to mark the end of one. */

import { createHash } from "node:crypto";
import { at, type Fields, isObject, isOneOf, matches, RULES } from "./rules.js";

const { caching: CACHING } = RULES;

export type Path = (string | number)[];

/** All of a request up to the end of one block. */
export interface Prefix {
  digest: string;
  /** In bytes. */
  size: number;
  /** The block that needs a mark. Empty if the provider caches the prefix as it is. */
  toMark: Path;
}

/** Where a block is, what else comes with it, and the block itself. */
type Block = [path: Path, head: unknown, given: unknown];

/** `found` has the long ones, from the shortest on. With no rule for marks, the provider needs none. */
export class Prefixes {
  readonly found: Prefix[] = [];
  readonly #rule?: (typeof CACHING.marks)[number];

  constructor(request: Request, content: Buffer, body: Fields, endpoint: string, model: string, isSigned: boolean) {
    this.#rule = CACHING.marks.find((each) => each.endpoint === endpoint && matches(each.model, model));
    const least = CACHING.least.find((each) => matches(each.model, model))!.bytes;
    if (content.length < least || !CACHING.endpoints.includes(endpoint)) return;
    const keys = CACHING.headers.map((name) => request.headers.get(name));
    const setting = [request.url, model, keys, CACHING.fields.map((name) => body[name])];
    const mayMark = !isSigned && this.#hasRoom(content.toString(), body);
    this.found = [...this.#find(body, setting, mayMark)].filter(({ size }) => size >= least);
  }

  /** A copy of a body, with a mark on that block. A string is short for one block of text. */
  marked(value: unknown, [step, ...rest]: Path): unknown {
    if (step !== undefined) {
      const copy = (Array.isArray(value) ? [...(value as unknown[])] : { ...(value as Fields) }) as Fields;
      copy[step] = this.marked(copy[step], rest);
      return copy;
    }
    const block = { ...this.#asBlock(value), [this.#rule!.name]: this.#rule!.value };
    return typeof value === "string" ? [block] : block;
  }

  /** A mark may not come before one with a longer life. */
  #hasRoom(content: string, body: Fields): boolean {
    return (
      this.#rule !== undefined &&
      content.split(`"${this.#rule.name}"`).length - 1 < this.#rule.most &&
      !matches(CACHING.longer_life, content) &&
      !Object.entries(CACHING.own_marks_only).some(([path, value]) => at(body, path) === value)
    );
  }

  *#find(body: Fields, setting: unknown, mayMark: boolean): Generator<Prefix> {
    const [name, hash] = [this.#rule?.name ?? "", createHash("sha256").update(JSON.stringify(setting))];
    const blocks = [...blocksOf(body)];
    let size = 0;
    for (const [index, [path, head, given]] of blocks.slice(0, CACHING.blocks).entries()) {
      const block = this.#asBlock(given);
      const text = JSON.stringify([head, { ...block, [name]: undefined }]);
      size += Buffer.byteLength(text);
      const digest = hash.update(text).copy().digest("base64");
      // A mark on the whole request stands for one on its last block.
      if (!this.#rule || block[name] || (body[name] && index === blocks.length - 1)) yield { digest, size, toMark: [] };
      else if (mayMark && path.length && this.#takesMark(path, head, block)) yield { digest, size, toMark: path };
    }
  }

  #asBlock(given: unknown): Fields {
    return isObject(given) ? given : { type: this.#rule?.text, text: given };
  }

  #takesMark(path: Path, head: unknown, { type, text = "none" }: Fields): boolean {
    const { on, not_from: notFrom } = this.#rule!;
    const isBlank = !(typeof text === "string" && text.trim());
    return isOneOf(path[0] === "tools" ? "tool" : type, on) && !isBlank && !isOneOf(at(head, "role"), notFrom);
  }
}

/** In the order that a model reads them. */
function* blocksOf(body: Fields): Generator<Block> {
  const { tools, instructions, system } = body;
  if (Array.isArray(tools) && tools.length) yield [["tools", tools.length - 1], tools.slice(0, -1), tools.at(-1)];
  if (instructions) yield [[], "instructions", instructions]; // It can only be a string.
  if (system) yield* partsOf(["system"], "system", system);
  const name = "messages" in body ? "messages" : "input";
  const items = body[name];
  for (const [index, item] of (Array.isArray(items) ? (items as unknown[]) : [items]).entries()) {
    if (Array.isArray(items) && isObject(item) && item.content)
      yield* partsOf([name, index, "content"], { ...item, content: undefined }, item.content);
    else yield [[], null, item];
  }
}

function partsOf(path: Path, head: unknown, content: unknown): Block[] {
  if (!Array.isArray(content)) return [[path, head, content]];
  return content.map((part, index) => [isObject(part) ? [...path, index] : [], head, part]);
}
