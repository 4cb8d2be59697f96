/**
 * Keeps the secrets that a run has been given out of all that it records.
 * The Python SDK's errors/secrets.py is its twin.
 */

import { refusal } from "./errors.js";

export const MASK = "***";
// So much of a secret's start is masked even if the rest has yet to come.
const TELLING_CHARS = 8;

/** One run's. */
export class KnownSecrets {
  /** By each spelling of a value. Longest first, as one may hold another. */
  names = new Map<string, string>();

  add(name: string, value: string): void {
    if (this.names.has(value.trim())) return;
    const added = spellings(value.trim()).map((spelling) => [spelling, name] as const);
    this.names = new Map([...added, ...this.names].sort(([one], [other]) => other.length - one.length));
  }

  masked(text: string): string {
    for (const spelling of this.names.keys()) text = text.replaceAll(spelling, MASK);
    return text;
  }

  /** Text that stays the same when a secret is replaced. */
  named(text: string): string {
    for (const [spelling, name] of this.names) text = text.replaceAll(spelling, `{secret:${name}}`);
    return text;
  }

  refuseIn(data: { includes(text: string): boolean }, what: string): void {
    for (const [spelling, name] of this.names) {
      if (!data.includes(spelling)) continue;
      const why = `holds the secret '${name}', and would be recorded: call ctx.secret wherever it is used`;
      throw refusal("SECRET_IN_VALUE", `${this.masked(what)} ${why}`);
    }
  }
}

/** Masks text that comes in pieces, by keeping back an end that may be the start of a secret. */
export class MaskedStream {
  #text = "";
  #given = 0; // So much of it was flushed, and is kept only to recognise the rest.

  constructor(private readonly secrets: KnownSecrets) {}

  add(piece: string): void {
    this.#text += piece;
  }

  get isInDoubt(): boolean {
    return this.#doubtBegins() < this.#text.length;
  }

  take(flush = false): string {
    const [text, doubt] = [this.#text, this.#doubtBegins()];
    const spans = [...this.secrets.names.keys()].flatMap((spelling) => spansOf(spelling, text));
    if (flush && text.length - doubt >= TELLING_CHARS) spans.push([doubt, text.length]);
    const end = flush ? text.length : doubt;
    let [at, taken] = [this.#given, ""];
    for (const [start, stop] of spans.sort((one, other) => one[0] - other[0] || other[1] - one[1]))
      if (stop > at && start < end) [at, taken] = [stop, taken + text.slice(at, start) + MASK];
    [this.#text, this.#given] = [text.slice(doubt), Math.max(at, end) - doubt];
    return taken + text.slice(at, end);
  }

  #doubtBegins(): number {
    const text = this.#text;
    let begins = text.length;
    for (const spelling of this.secrets.names.keys()) {
      let at = text.indexOf(spelling[0]!, text.length - spelling.length + 1);
      while (at >= 0 && at < begins && !spelling.startsWith(text.slice(at)))
        at = text.indexOf(spelling[0]!, at + 1);
      if (at >= 0) begins = Math.min(begins, at);
    }
    return begins;
  }
}

function spansOf(spelling: string, text: string): [number, number][] {
  const spans: [number, number][] = [];
  for (let at = text.indexOf(spelling); at >= 0; at = text.indexOf(spelling, at + spelling.length))
    spans.push([at, at + spelling.length]);
  return spans;
}

/** As it stands in a URL or JSON, and each of those in JSON again. A plain token has one. */
function spellings(value: string): string[] {
  const inJson = (text: string) => JSON.stringify(text).slice(1, -1);
  const inQuery = new URLSearchParams({ "": value }).toString().slice(1);
  const inAscii = inJson(value).replace(/[^ -~]/g, (c) => `\\u${c.charCodeAt(0).toString(16).padStart(4, "0")}`);
  const found = [value, encodeURI(value), encodeURIComponent(value), inQuery, inJson(value), inAscii];
  found.push(inJson(value).replaceAll("/", "\\/"));
  return [...new Set([...found, ...found.map(inJson)])];
}
