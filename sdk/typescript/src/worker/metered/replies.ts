/** Finds what a reply was billed, and whether its cap cut it short. */

import { create } from "@bufbuild/protobuf";
import type { Settle } from "../../gen/runtree/v1/action_pb.js";
import { type Usage, UsageSchema } from "../../gen/runtree/v1/run_pb.js";
import { Reply } from "./records.js";
import type { ModelRequest } from "./requests.js";
import { at, type Fields, fields, first, isFilled, isOneOf, matches, RULES } from "./rules.js";

const { reply: REPLY, usage: USAGE } = RULES;
const LINE_END = /\r\n|\n|\r/;
const EVENT_END = /(\r\n|\n|\r(?!\n)){2}/;
// Once a reply has begun, an event without any of these holds only content, and needs no parsing.
const TELLING = new RegExp(REPLY.telling);
const NAME = /^\P{C}{1,200}$/u;

/** Without usage, it costs all that was reserved. */
export type Bill = Partial<Pick<Settle, "usage" | "model" | "tier" | "reply">>;

export const FREE = { usage: create(UsageSchema) };

/** For a status other than success. With some, the model may have worked while a gateway gave up. */
export function ofStatus(status: number): Bill {
  return RULES.perhaps_billed.includes(status) ? {} : FREE;
}

/** Follows one reply. Its usage counts only once it is `over`: until then it may be a running total. */
export class Tally {
  over = false;
  #report: Fields = {};
  #model = "";
  #tier = "";
  readonly #reasons = new Map<unknown, string>(); // Why each choice ended, by its index.
  #accepted = false;
  #begun = false;
  #failed = false;
  #free = false;
  readonly #reply?: Reply;

  constructor(private readonly asked: ModelRequest) {
    if (asked.reserve.parts.length) this.#reply = new Reply();
  }

  /** From here on, a reader could take the reply for whole. */
  get isEnding(): boolean {
    return this.over || this.#reasons.size >= this.asked.choices;
  }

  /** The model is writing, so it has read all of its input. */
  get hasBegun(): boolean {
    return this.#begun && !this.#failed;
  }

  get bill(): Bill {
    const usage = this.over ? this.#usage() : undefined;
    if (this.#free && !(usage && usage.outputTokens > 1)) return FREE; // Claude's first event says 1.
    const said = this.#reply && this.over && !this.#failed && { reply: this.#reply.json };
    return { ...(usage && { usage, model: this.#model, tier: this.#tier }), ...said };
  }

  whole(body: string): void {
    const response = parse(body);
    this.#note(response);
    this.#reply?.add(response);
    this.over = true;
  }

  /** Returns whether the event holds nothing but usage. */
  event(raw: string): boolean {
    const isOnlyContent = this.#begun && !TELLING.test(raw);
    if (this.over || (isOnlyContent && !this.#reply)) return false;
    const lines = raw.split(LINE_END).filter((line) => line.startsWith("data:"));
    const data = lines.map((line) => line.slice(5).trim()).join("\n");
    if (!data) return false;
    const event = parse(data);
    this.#reply?.add(event);
    if (isOnlyContent) return false;
    this.#note(event);
    if (isFilled(event.error) || isOneOf(event.type, ["error", "response.failed"])) {
      this.#failed = true;
      this.over = this.#free = this.#isTurnedAway(event);
    }
    this.#accepted ||= !isOneOf(event.type, ["ping", "keepalive"]);
    this.#begun ||= !isOneOf(event.type, REPLY.prelude);
    this.over ||= isOneOf(event.type, REPLY.last) || (data === "[DONE]" && !this.#failed);
    return isFilled(event.usage) && ![event.choices, event.error].some(isFilled);
  }

  /** The stream has ended without breaking. Not every server says [DONE]. */
  end(): void {
    this.over ||= this.isEnding && !this.#failed;
  }

  /** Some servers use the whole cap and say that they finished, a few bytes of a character later. */
  isCut(cap: number): boolean {
    const usage = this.#usage();
    const counts = usage && cap ? [usage.outputTokens, first(this.#report, USAGE.output) ?? 0] : [];
    const isFull = counts.map(Number).some((count) => count >= cap && count <= cap + REPLY.past_cap);
    return isFull || [...this.#reasons.values()].some((why) => REPLY.cut_reasons.includes(why.toLowerCase()));
  }

  #note(event: Fields): void {
    for (const holder of [...REPLY.holders.map((each) => fields(event[each])), event]) {
      this.#add(fields(holder.usage));
      this.#model = name(first(holder, REPLY.model)) || this.#model;
      const tiers = REPLY.tier.map((path) => name(at(holder, path))).filter(Boolean);
      if (tiers.length) this.#tier = tiers.find((tier) => !REPLY.plain_tiers.includes(tier)) ?? "";
      this.#ends(0, first(holder, REPLY.reason));
    }
    for (const choice of Array.isArray(event.choices) ? event.choices.map(fields) : [])
      this.#ends(choice.index || 0, choice.finish_reason);
  }

  #ends(index: unknown, reason: unknown): void {
    if (name(reason)) this.#reasons.set(index, name(reason));
  }

  /** Each figure is a total so far. Only a chat's report that leaves out the input is an addition. */
  #add(report: Fields): void {
    if (this.#report.prompt_tokens && !report.prompt_tokens) {
      const counts = [this.#report, report].map((each) => each.completion_tokens).filter(isCount);
      report = { completion_tokens: counts.reduce((a, b) => a + b, 0) };
    }
    const given = Object.entries(report).filter(([, value]) => value !== null);
    this.#report = { ...this.#report, ...Object.fromEntries(given) };
  }

  /** Whether an error stands in place of the model's work. */
  #isTurnedAway(event: Fields): boolean {
    const { type, code } = fields([event.error, at(event, "response.error"), event].find(isFilled));
    if (this.#begun || isOneOf(code, RULES.perhaps_billed)) return false;
    return !this.#accepted || matches(REPLY.turned_away, `${name(type)} ${name(code)}`);
  }

  #usage(): Usage | undefined {
    const figure = (paths: string[]) => first(this.#report, paths);
    const others = [USAGE.output, USAGE.total, USAGE.cached, USAGE.cache_write, USAGE.reasoning].map(figure);
    const figures = [figure(USAGE.input), others[0] ?? others[1], ...others.map((each) => each ?? 0)];
    if (!figures.every(isCount)) return undefined;
    const [read = 0, , written = 0, total = 0, cached = 0, cacheWrite = 0, reasoning = 0] = figures;
    const input = read + (this.asked.endpoint.counts_cache_apart ? cached + cacheWrite : 0);
    if (input < Math.max(cached + cacheWrite, 1) || input > USAGE.most) return undefined; // As a gateway's zeros.
    // Gemini and Grok bill reasoning as output, but count it only in the total.
    const output = Math.max(written, total - input);
    return create(UsageSchema, {
      inputTokens: BigInt(input),
      outputTokens: BigInt(output),
      cachedTokens: BigInt(cached),
      cacheWriteTokens: BigInt(cacheWrite),
      reasoningTokens: BigInt(Math.max(reasoning, output - written)),
      costMicros: BigInt(Math.ceil(this.#cost() - 1e-6)), // Less a float's noise.
    });
  }

  #cost(): number {
    let sum = 0;
    for (const rule of USAGE.costs) {
      const amount = !rule.if || this.#report[rule.if] ? at(this.#report, rule.path) : 0;
      const micros = typeof amount === "number" ? amount * rule.micros : 0;
      if (micros > 0 && micros < USAGE.most / 4) sum += micros;
    }
    return sum;
  }
}

/** A stream's events, each with its blank line, so that together they are the same text. */
export async function* events(body: ReadableStream<BufferSource>, signal: AbortSignal): AsyncGenerator<string> {
  let [pending, tail] = ["", ""]; // Only the tail can hold the start of an event's end.
  for await (const chunk of body.pipeThrough(new TextDecoderStream(), { signal })) {
    tail += chunk;
    for (let found; (found = EVENT_END.exec(tail)); pending = "") {
      const end = found.index + found[0].length;
      yield pending + tail.slice(0, end);
      tail = tail.slice(end);
    }
    [pending, tail] = [pending + tail.slice(0, -3), tail.slice(-3)];
  }
  if (tail) yield pending + tail;
}

function isCount(value: unknown): value is number {
  return Number.isInteger(value) && (value as number) >= 0 && (value as number) <= USAGE.most;
}

function name(value: unknown): string {
  return typeof value === "string" && NAME.test(value) ? value : "";
}

function parse(data: string): Fields {
  try {
    return fields(JSON.parse(data));
  } catch {
    return {};
  }
}
