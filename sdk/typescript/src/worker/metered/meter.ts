/** The meter. Each request on the wire is reserved, capped and settled. */

import { create } from "@bufbuild/protobuf";
import { RuntreeError } from "../../errors.js";
import { type Grant, ReserveSchema } from "../../gen/runtree/v1/action_pb.js";
import type { Account } from "./account.js";
import { Unbounded } from "./bounds.js";
import type { Path } from "./prefixes.js";
import { type Bill, events, FREE, ofStatus, Tally } from "./replies.js";
import { type ModelRequest, read, UNNAMED } from "./requests.js";
import { at, RULES } from "./rules.js";
import { Warming } from "./warming.js";
import { type Departure, departures } from "./wire.js";

/** A budget cut a stream short, and a person has raised it. */
export class AskAgain extends RuntreeError {}

/** Really sends. */
export type Wire = (request: Request, changes?: RequestInit) => Promise<Response>;

/** For a request that is not free. Throws a `RuntreeError` if it is refused. */
export async function meter(request: Request, account: Account, wire: Wire, signal: AbortSignal) {
  const asked = await read(request, account.counts).catch((why: unknown) => {
    if (why instanceof Unbounded) return why;
    throw why;
  });
  if (asked instanceof Unbounded) {
    const unknown = { api: UNNAMED, model: UNNAMED, maxOutputTokens: 1n, unbounded: asked.message };
    const { id } = await account.reserve(create(ReserveSchema, unknown), signal);
    account.settle(id, { usage: { ...FREE.usage, costIncomplete: true } });
    return wire(request);
  }
  if (account.keepsRecord) asked.putOnRecord();
  const headers = without(request.headers, "content-length", "transfer-encoding");
  const warming = new Warming(account.runId ?? "", asked.prefixes.found);
  await warming.wait(signal);
  let response: Response | undefined;
  try {
    while (!response) {
      const grant = await account.reserve(asked.reserve, signal).catch((error: unknown) => {
        if (!(error instanceof RuntreeError && error.reason === "COUNT_FIRST")) throw error;
      });
      response = await (grant
        ? new ModelCall(asked, account, grant, warming, signal).send((body) => wire(request, { headers, body }))
        : count(asked, new URL(request.url), without(headers, "idempotency-key"), wire));
    }
    return response;
  } finally {
    if (!response?.ok) warming.end();
  }
}

/** Bounds a request with PDFs anew. It returns a refusal or an outage, which the request would have met too. */
async function count(asked: ModelRequest, url: URL, headers: Headers, wire: Wire): Promise<Response | undefined> {
  const rule = asked.endpoint.counting!;
  url.pathname = url.pathname.replace(/\/+$/, "") + rule.path;
  const response = await wire(new Request(url, { method: "POST", headers, body: asked.only(rule.fields) }));
  if (!(response.ok || RULES.cannot_count.includes(response.status))) return response;
  const answer: unknown = await response.json().catch((error: unknown) => {
    if (!(error instanceof SyntaxError)) throw error;
  });
  const tokens = at(answer, "input_tokens") as number;
  const isCount = response.ok && Number.isInteger(tokens) && tokens > 0 && tokens <= RULES.usage.most;
  asked.takeCount(isCount ? Math.ceil((tokens * (100 + rule.margin_percent)) / 100) : undefined);
}

/** One request with its grant, until it is settled. */
class ModelCall {
  readonly #tally: Tally;
  readonly #guardsCut: boolean;
  #isOpen = true;

  constructor(
    private readonly asked: ModelRequest,
    private readonly account: Account,
    private readonly grant: Grant,
    private readonly warming: Warming,
    private readonly signal: AbortSignal,
  ) {
    [this.#tally, this.#guardsCut] = [new Tally(asked), asked.isLoweredBy(grant)];
  }

  /** Undefined means that the budget cut the reply short, and now has room for a whole one. */
  async send(wire: (body: BodyInit) => Promise<Response>): Promise<Response | undefined> {
    const response = await this.#ask(wire, this.warming.depart(this.grant, this.asked.streams));
    if (!response.ok || !response.body) {
      this.#settle(response.ok ? {} : ofStatus(response.status));
      return response;
    }
    const kind = response.headers.get("content-type") ?? "";
    const streams = kind.includes("event-stream") || (this.asked.streams && !kind.includes("json"));
    const body = streams ? this.#readAhead(response.body) : await this.#readWhole(response);
    const headers = without(response.headers, "content-encoding", "content-length"); // The body is decoded.
    return body && new Response(body, { status: response.status, statusText: response.statusText, headers });
  }

  /** A refusal is free, so if the meter's own mark may be its cause, the request goes again without. */
  async #ask(wire: (body: BodyInit) => Promise<Response>, toMark: Path): Promise<Response> {
    const departure: Departure = this.signal.aborted ? { hasLeft: false } : {};
    const response = await departures.run(departure, wire, this.asked.under(this.grant, toMark)).catch((error) => {
      this.#settle(departure.hasLeft === false ? FREE : {});
      throw error;
    });
    if (!(toMark.length && RULES.caching.refused.includes(response.status))) return response;
    this.warming.end();
    await response.body?.cancel().catch(() => undefined);
    return this.#ask(wire, []);
  }

  async #readWhole(response: Response): Promise<ArrayBuffer | undefined> {
    let body: ArrayBuffer;
    try {
      this.#tally.whole(Buffer.from((body = await response.arrayBuffer())).toString());
      this.warming.begin();
    } finally {
      this.#settle();
    }
    if (!this.#isCut) return body;
    await this.#makeRoom(this.signal);
  }

  /** Ahead of the caller, whose next request may wait for the room that an unread stream holds. */
  #readAhead(source: ReadableStream<BufferSource>): ReadableStream<Uint8Array> {
    const closed = new AbortController();
    const pieces = this.#events(source, AbortSignal.any([this.signal, closed.signal]));
    // A stream that breaks drops what is queued in it, so the error waits its turn in another.
    const queue = new ReadableStream<string | { error: unknown }>({
      async start(out) {
        try {
          for await (const piece of pieces) out.enqueue(piece);
        } catch (error) {
          out.enqueue({ error });
        }
        out.close();
      },
    }).getReader();
    const pull = async (out: ReadableStreamDefaultController<Uint8Array>) => {
      const { value } = await queue.read();
      if (value === undefined) out.close();
      else if (typeof value === "string") out.enqueue(Buffer.from(value));
      else out.error(value.error);
    };
    const cancel = () => {
      this.#settle();
      closed.abort();
    };
    return new ReadableStream({ pull, cancel }, { highWaterMark: 0 });
  }

  /** Under a lowered cap, the events that end the reply are held until it is known to be whole. */
  async *#events(source: ReadableStream<BufferSource>, signal: AbortSignal): AsyncGenerator<string> {
    const [tally, held] = [this.#tally, [] as string[]];
    try {
      for await (const event of events(source, signal)) {
        if (!(tally.event(event) && this.asked.addsUsage)) held.push(event);
        if (tally.hasBegun) this.warming.begin();
        if (tally.over) this.#settle(); // At once, as the step may end before the connection does.
        if (tally.over && this.#isCut) break;
        if (tally.over || !(this.#guardsCut && tally.isEnding)) yield* held.splice(0);
      }
      tally.end();
    } finally {
      this.#settle();
    }
    if (this.#isCut) {
      await this.#makeRoom(signal); // A stream that has been read in part cannot be replaced, so it breaks off.
      throw new AskAgain("REPLY_CUT", "the budget cut the reply short, and has room now: ask again");
    }
    yield* held;
  }

  get #isCut(): boolean {
    return this.#guardsCut && this.#tally.isCut(this.asked.capUnder(this.grant));
  }

  /** It returns only if asking again would get a higher cap. The run ends, unless a person raises its budget. */
  async #makeRoom(signal: AbortSignal): Promise<void> {
    const cap = this.grant.maxOutputTokens;
    const roomier = await this.account.reserve({ ...this.asked.reserve, parts: [], whole: true }, signal);
    this.account.settle(roomier.id, FREE);
    if (roomier.maxOutputTokens && roomier.maxOutputTokens <= cap) {
      const why = `the reply was cut at ${cap} tokens, the default under a budget: set max_tokens`;
      throw new RuntreeError("REPLY_CUT", why);
    }
  }

  /** Only the first time counts. */
  #settle(bill?: Bill): void {
    if (!this.#isOpen) return;
    this.#isOpen = false;
    this.warming.end();
    bill ??= this.#tally.bill;
    if (bill.usage?.inputTokens) this.asked.prompt.counted(bill.usage);
    this.account.settle(this.grant.id, bill);
  }
}

function without(headers: Headers, ...names: string[]): Headers {
  return new Headers([...headers].filter(([name]) => !names.includes(name)));
}
