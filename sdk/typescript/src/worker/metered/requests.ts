/** Knows a request by its path: what to reserve for it, and how to hold it to its grant. */

import { create } from "@bufbuild/protobuf";
import { type Grant, type Reserve, ReserveSchema } from "../../gen/runtree/v1/action_pb.js";
import { RequestPartSchema } from "../../gen/runtree/v1/adapter_pb.js";
import { Prompt, text, Unbounded } from "./bounds.js";
import { type Path, Prefixes } from "./prefixes.js";
import { partsOf } from "./records.js";
import { at, type Fields, fields, isObject, matches, RULES } from "./rules.js";

const { thinking: THINKING, signed: SIGNED } = RULES;
export const UNNAMED = "unknown";

export function isFree(request: Request): boolean {
  // The SDKs fetch a `data:` address to see whether uploads work.
  return request.url.startsWith("data:") || matches(RULES.free_requests, `${request.method} ${pathOf(request)}`);
}

/** Throws `Unbounded` for an endpoint that is not known, and for a body that it cannot read. */
export async function read(request: Request, counts: Map<string, number>): Promise<ModelRequest> {
  const path = pathOf(request);
  const endpoint = RULES.endpoints.find((each) => request.method === "POST" && matches(each.path, path));
  const [words] = /(\/[a-z_]{1,20}){0,2}$/.exec(path)!; // The rest of a path may hold a key.
  if (!endpoint) throw new Unbounded(`${request.method} ...${words} is not an endpoint that Runtree can meter`);
  const content = Buffer.from(await request.clone().arrayBuffer());
  try {
    return new ModelRequest(endpoint, request, content, counts);
  } catch (error) {
    if (error instanceof Unbounded) throw error;
    throw new Unbounded(`the body is not a valid request for ${endpoint.name}`);
  }
}

export class ModelRequest {
  readonly reserve: Reserve;
  readonly prompt: Prompt;
  readonly prefixes: Prefixes;
  readonly choices: number;
  readonly streams: boolean;
  /** The stream gets an event that the caller did not ask for. */
  readonly addsUsage: boolean;
  readonly #body: Fields;
  readonly #isSigned: boolean; // Any change to its body would void its signature.
  readonly #caps: [name: string, tokens: number][];
  readonly #thinking: [path: string, tokens: number][];
  readonly #ownCap: number;

  constructor(
    readonly endpoint: (typeof RULES.endpoints)[number],
    request: Request,
    private readonly content: Buffer<ArrayBuffer>,
    counts: Map<string, number>,
  ) {
    const body: unknown = JSON.parse(content.toString());
    if (!isObject(body)) throw new TypeError("a body is an object");
    const [{ headers }, { origin, pathname }] = [request, new URL(request.url)];
    const url = origin + pathname;
    const model = text(body.model || (new RegExp(RULES.model_in_path).exec(url)?.[1] ?? UNNAMED));
    this.#body = body;
    this.#isSigned =
      matches(SIGNED.authorization, headers.get("authorization") ?? "") ||
      SIGNED.headers.some((name) => headers.has(name));
    this.choices = Math.max(whole((endpoint.choices && body[endpoint.choices]) || 1), 1);
    this.streams = Boolean(body.stream);
    const lacksUsage = endpoint.asks_for_usage && !at(body, "stream_options.include_usage");
    this.addsUsage = Boolean(lacksUsage) && this.streams && !this.#isSigned;
    this.#caps = endpoint.caps.filter((name) => body[name] != null).map((name) => [name, whole(body[name])]);
    const caps = this.#caps.map(([, tokens]) => tokens);
    const isCapped = caps.length && Math.min(...caps) >= 0; // To some servers, -1 is no limit.
    const own = (this.#ownCap = isCapped ? whole(Math.max(1, ...caps) * this.choices) : 0);
    this.#thinking = THINKING.paths
      .filter((path) => Number.isInteger(at(body, path)))
      .map((path) => [path, at(body, path) as number]);
    const counted = [...endpoint.caps, endpoint.choices];
    const input = Object.entries(body).filter(([name]) => !counted.includes(name));
    this.prompt = new Prompt(url, model, Object.fromEntries(input), counts);
    this.prefixes = new Prefixes(request, content, body, endpoint.name, model, this.#isSigned);
    const least = whole(this.choices * (this.#thinking.length ? THINKING.least + 1 : 1));
    this.reserve = create(ReserveSchema, {
      ...{ api: endpoint.api, model, url, doubts: [...this.prompt.doubts.values()] },
      inputTokens: BigInt(this.prompt.bound),
      maxOutputTokens: BigInt(endpoint.caps.length ? own : 1), // Zero would ask for the default.
      minOutputTokens: BigInt(this.#isSigned ? own : Math.min(least, own || least)),
    });
    this.reserve.hasDocuments = this.prompt.hasDocuments;
    if (this.prompt.hasDocuments && endpoint.counting && !this.#isSigned)
      this.reserve.canCount = matches(endpoint.counting.after, url.replace(/\/+$/, ""));
    if (this.#isSigned && !this.reserve.maxOutputTokens)
      this.reserve.unbounded = `a signed request cannot be given a cap: set \`${this.#usualCap()}\``;
  }

  putOnRecord(): void {
    if (!this.endpoint.caps.length) return; // Embeddings are no talk.
    this.reserve.parts = partsOf(this.#body).map((json) => create(RequestPartSchema, { json }));
  }

  /** The most that it can write, over all its choices. Zero if it has no cap. */
  capUnder(grant: Grant): number {
    const each = this.endpoint.caps.length ? Math.floor(Number(grant.maxOutputTokens) / this.choices) : 0;
    return Math.min(each * this.choices || this.#ownCap, this.#ownCap || Infinity);
  }

  isLoweredBy(grant: Grant): boolean {
    return this.capUnder(grant) !== this.#ownCap;
  }

  /** The body to send. It has the very same bytes if nothing has to change. */
  under(grant: Grant, toMark: Path): Buffer<ArrayBuffer> {
    const changes = this.isLoweredBy(grant) ? this.#lowered(this.capUnder(grant) / this.choices) : [];
    if (this.addsUsage) changes.push(["stream_options.include_usage", true]);
    const prices = { prompt: grant.maxInputPrice, completion: grant.maxOutputPrice };
    for (const [side, most] of Object.entries(prices)) {
      const path = `provider.max_price.${side}`;
      const own = at(this.#body, path);
      if (most && !(typeof own === "number" && own <= most)) changes.push([path, most]);
    }
    if (this.#isSigned || !(changes.length || toMark.length)) return this.content;
    const body = toMark.length ? fields(this.prefixes.marked(this.#body, toMark)) : this.#body;
    return Buffer.from(JSON.stringify(changes.reduce(changed, body)));
  }

  /** Gives the body with only these fields. */
  only(names: string[]): string {
    return JSON.stringify(Object.fromEntries(Object.entries(this.#body).filter(([name]) => names.includes(name))));
  }

  /** Undefined means that the provider has no count to give. */
  takeCount(tokens: number | undefined): void {
    if (tokens) this.prompt.foretold(tokens);
    const { bound, hasDocuments } = this.prompt;
    Object.assign(this.reserve, { inputTokens: BigInt(bound), hasDocuments, canCount: false });
  }

  /** OpenAI refuses the older name for some models. Others may ignore the newer, which is worse. */
  #usualCap(): string {
    const [rule, { model, url }] = [RULES.takes_last_cap, this.reserve];
    return this.endpoint.caps.at(matches(rule.model, model) || matches(rule.url, url) ? -1 : 0)!;
  }

  #lowered(cap: number): Change[] {
    const changes = this.#caps.filter(([, own]) => own < 0 || own > cap).map(([name]): Change => [name, cap]);
    if (!changes.length) changes.push([this.#usualCap(), cap]);
    // Claude refuses a cap that is not above its thinking. The answer keeps its share too.
    for (const [path, tokens] of this.#thinking) {
      const share = Math.floor(this.#ownCap ? (tokens * cap * this.choices) / this.#ownCap : cap / 2);
      if (cap <= THINKING.least) changes.push([path.split(".")[0]!, undefined]);
      else if (tokens >= cap) changes.push([path, Math.min(Math.max(share, THINKING.least), cap - 1)]);
    }
    return changes;
  }
}

type Change = [path: string, value: unknown];

function changed(body: Fields, [path, value]: Change): Fields {
  const [name = "", ...rest] = path.split(".");
  return { ...body, [name]: rest.length ? changed(fields(body[name]), [rest.join("."), value]) : value };
}

function whole(value: unknown): number {
  if (!Number.isSafeInteger(value)) throw new TypeError("this has to be a whole number");
  return value as number;
}

function pathOf(request: Request): string {
  return new URL(request.url).pathname.replace(/\/+$/, "");
}
