/** The most input that a request can be billed for, and what in it nobody can vouch for unseen. */

import { createHash } from "node:crypto";
import type { Usage } from "../../gen/runtree/v1/run_pb.js";
import { at, type Fields, isFilled, isObject, isOneOf, isSet, matches, RULES } from "./rules.js";

const { overhead: OVERHEAD, content: CONTENT } = RULES;
const IMAGE_TOKENS = new Map(Object.entries(CONTENT.images));
const PDFS = new Map<string, { data: string; with?: Fields; begins?: string }>(Object.entries(CONTENT.pdfs));
const [MAX_DOUBTS, MAX_NAME] = [32, 100];
// Marks for a provider's cache move from one request to the next, and change no count.
const CACHE_MARK = /,"cache_control":\{[^{}]*\}|"cache_control":\{[^{}]*\},/g;

/** Says why a request cannot be metered at all. */
export class Unbounded extends Error {}

/** A request's input. `counts` has the provider's own counts of the run's earlier requests. */
export class Prompt {
  bound: number;
  /** That `bound` leaves out. */
  hasDocuments = false;
  readonly doubts = new Map<string, { name: string; why: string; onlyPrice: boolean }>();
  readonly #digest: string;
  readonly #isStored: boolean;

  constructor(
    url: string,
    model: string,
    body: Fields,
    private readonly counts: Map<string, number>,
  ) {
    this.#isStored = body.store !== false;
    const { ["messages" in body ? "messages" : "input"]: items = [], ...rest } = body;
    this.#checkModel(model, body);
    this.#checkFields(rest);
    this.#checkPrices(rest);
    this.#checkTools(rest.tools);
    const hasPreamble = OVERHEAD.preamble_for.some((path) => isFilled(at(rest, path)));
    const digest = createHash("sha256").update(url);
    // No tokenizer makes more tokens than there are bytes. JSON's syntax covers each message's framing.
    const add = (value: unknown) => {
      const text = JSON.stringify(value);
      digest.update(`\n${text.replace(CACHE_MARK, "")}`);
      return Buffer.byteLength(text);
    };
    this.bound = add(rest) + this.#correction(rest.system);
    this.bound += OVERHEAD.request + (hasPreamble ? OVERHEAD.preamble : 0);
    for (const item of [items].flat()) {
      this.bound += add(item) + this.#correction(item);
      const counted = counts.get(digest.copy().digest("hex"));
      if (counted) this.#startFrom(counted); // So only what is new has the loose bound.
    }
    this.#digest = digest.digest("hex");
  }

  /** Reasoning comes back as a summary or a signature, but is read again in full. */
  counted(usage: Usage): void {
    this.counts.set(this.#digest, Number(usage.inputTokens + usage.reasoningTokens));
  }

  /** For the provider's count of a request that is yet to be sent. */
  foretold(tokens: number): void {
    this.counts.set(this.#digest, tokens);
    this.#startFrom(tokens);
  }

  #startFrom(counted: number): void {
    [this.bound, this.hasDocuments] = [counted + OVERHEAD.request, false];
  }

  #doubt(name: string, why: string, onlyPrice = false): void {
    if (!this.doubts.has(name)) this.doubts.set(name, { name: name.slice(0, MAX_NAME), why, onlyPrice });
    if (this.doubts.size > MAX_DOUBTS)
      throw new Unbounded(`it has over ${MAX_DOUBTS} fields, tools or contents that Runtree does not know`);
  }

  #checkModel(model: string, body: Fields): void {
    for (const rule of RULES.models) {
      const isSpared = Object.entries(rule.unless ?? {}).some(([path, value]) => at(body, path) === value);
      const applies = !rule.with || isSet(body[rule.with]);
      if (applies && !isSpared && matches(rule.match, model.toLowerCase())) this.#doubt(model, rule.why);
    }
  }

  #checkFields(body: Fields): void {
    for (const [name, value] of Object.entries(body)) {
      if (RULES.fields.bounded.includes(name) || !isSet(value)) continue;
      const known = Object.entries(RULES.fields.unbounded).find(([, names]) => names.includes(name));
      this.#doubt(name, known?.[0] ?? "is a field that Runtree does not know");
    }
  }

  #checkTools(tools: unknown): void {
    for (const tool of (tools ?? []) as unknown[]) {
      if (!isObject(tool)) throw new TypeError("a tool is an object");
      this.#checkPrices(tool);
      const kind = text(tool.type || "function");
      if (kind === "namespace") this.#checkTools(tool.tools);
      else if (!RULES.tools.includes(kind)) this.#doubt(kind, "is a tool that the provider defines or runs");
    }
  }

  #checkPrices(part: Fields): void {
    for (const [path, standard] of Object.entries(RULES.standard_prices)) {
      if (![at(part, path) ?? []].flat().every((value) => isOneOf(value, standard)))
        this.#doubt(path, "asks for a price above the standard one", true);
    }
  }

  /** What its images can cost, less their bytes and those of its PDFs. A tool's arguments are text. */
  #correction(part: unknown): number {
    if (Array.isArray(part)) return part.reduce<number>((sum, each) => sum + this.#correction(each), 0);
    if (!isObject(part)) return 0;
    if ("cache_control" in part) this.#checkPrices(part);
    const kind = text(part.type || ("id" in part && !("role" in part) ? "item_reference" : "message"));
    // An image costs by its pixels, and is scaled down first.
    if (IMAGE_TOKENS.has(kind)) return IMAGE_TOKENS.get(kind)! - this.#inlineImage(part).length;
    const pdf = inlinePdf(kind, part);
    this.hasDocuments ||= Boolean(pdf);
    if (pdf) return -pdf.length;
    if (kind === "document" && isOneOf(at(part, "source.type"), ["text", "content"]))
      return this.#correction(part.source);
    if (kind === "reasoning" && this.#isStored && ![part.encrypted_content, part.content].some(isFilled))
      this.#doubt(kind, "without its `encrypted_content` is input that the provider keeps");
    if (isFilled(part.audio) || !CONTENT.text.includes(kind))
      this.#doubt(isFilled(part.audio) ? "audio" : kind, "is content whose size is not known");
    return this.#correction([part.content, part.output]);
  }

  #inlineImage(part: Fields): string {
    const source = part.source || part.image_url || {};
    if (at(source, "type") === "base64") return text(at(source, "data"));
    const url = text(isObject(source) ? (source.url ?? "") : source);
    if (url.startsWith("data:image/")) return url;
    // Some providers take a video or a PDF in its place.
    this.#doubt("image_url", "by URL or id could be anything: send the image inline");
    return "";
  }
}

function inlinePdf(kind: string, part: Fields): string {
  const rule = PDFS.get(kind);
  if (!rule || Object.entries(rule.with ?? {}).some(([path, value]) => at(part, path) !== value)) return "";
  const data = at(part, rule.data);
  return typeof data === "string" && data.startsWith(rule.begins ?? "") ? data : "";
}

export function text(value: unknown): string {
  if (typeof value !== "string") throw new TypeError("this has to be text");
  return value;
}
