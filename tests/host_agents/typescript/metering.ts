/** Plays the recorded exchanges of a file through the meter behind `ctx.fetch`, and prints what happened. */

import { once } from "node:events";
import { readFileSync } from "node:fs";
import { type AddressInfo, createServer, type Socket } from "node:net";
import { create, fromJson, type JsonObject, toJson } from "@bufbuild/protobuf";
import { RuntreeError } from "../../../sdk/typescript/src/errors.js";
import * as pb from "../../../sdk/typescript/src/gen/runtree/v1/action_pb.js";
import type { Account } from "../../../sdk/typescript/src/worker/metered/account.js";
import { meter, type Wire } from "../../../sdk/typescript/src/worker/metered/meter.js";
import type { Bill } from "../../../sdk/typescript/src/worker/metered/replies.js";
import { isFree } from "../../../sdk/typescript/src/worker/metered/requests.js";

interface Exchange {
  request: { path: string; content: string; headers?: Record<string, string> };
  grant?: JsonObject;
  /** The stream comes in pieces of `size` bytes. */
  reply?: { status?: number; json?: unknown; stream?: string; size: number; breaks?: boolean };
  count?: { status?: number; text: string };
  failure?: keyof typeof FAILURES;
  /** It follows the one before in the same run. */
  follows?: boolean;
  run?: string;
}

/** Grants the same to each request, and never has room for more. */
class Books implements Account {
  readonly reserves: unknown[] = [];
  readonly settles: unknown[] = [];
  readonly counted: unknown[] = [];
  wasAskedForMore = false;
  trustsCounts = false;
  runId?: string;

  constructor(
    readonly counts: Map<string, number>,
    private readonly grant: pb.Grant,
  ) {}

  reserve(request: pb.Reserve): Promise<pb.Grant> {
    this.wasAskedForMore ||= request.whole;
    if (request.whole) return Promise.reject(new RuntreeError("TOKEN_BUDGET", "it is used up"));
    if (request.canCount && this.trustsCounts) return Promise.reject(new RuntreeError("COUNT_FIRST", "count it"));
    this.reserves.push(toJson(pb.ReserveSchema, request));
    return Promise.resolve(this.grant);
  }

  settle(id: string, bill: Bill): void {
    this.settles.push(toJson(pb.SettleSchema, create(pb.SettleSchema, { id, ...bill })));
  }
}

/** Really sends to a listener, which does this at the first bytes. Without `act` nobody listens. */
async function sendTo(scheme: string, init?: RequestInit, act?: (peer: Socket, abort: () => void) => void) {
  const given = new AbortController();
  const listener = createServer((peer) => peer.unref().once("data", () => act!(peer, () => given.abort())));
  await once(listener.listen(0, "127.0.0.1").unref(), "listening");
  const { port } = listener.address() as AddressInfo;
  if (!act) listener.close();
  return fetch(`${scheme}://127.0.0.1:${port}`, { ...init, method: "POST", signal: given.signal });
}

const FAILURES = {
  connect: (init?: RequestInit) => sendTo("http", init),
  read: (init?: RequestInit) => sendTo("http", init, (peer) => peer.destroy()),
  "cancelled while connecting": (init?: RequestInit) => sendTo("https", init, (_, abort) => abort()),
  "cancelled once sent": (init?: RequestInit) => sendTo("http", init, (_, abort) => abort()),
};

function answer({ status, json = {}, stream, size, breaks }: Exchange["reply"] & {}): Response {
  if (stream === undefined) return Response.json(json, { status });
  let left = Buffer.from(stream);
  const pull = async (out: ReadableStreamDefaultController<Uint8Array>) => {
    if (left.length) out.enqueue(left.subarray(0, size));
    else if (breaks) await new Promise(setImmediate).then(() => out.error(new TypeError("terminated")));
    else out.close();
    left = left.subarray(size);
  };
  return new Response(new ReadableStream({ pull }), { headers: { "content-type": "text/event-stream" } });
}

let counts = new Map<string, number>();
for (const exchange of JSON.parse(readFileSync(process.argv[2]!, "utf8")) as Exchange[]) {
  const { request: asked, grant = {}, reply = { size: 0 }, count, failure, follows } = exchange;
  const books = new Books((counts = follows ? counts : new Map<string, number>()), fromJson(pb.GrantSchema, grant));
  books.trustsCounts = Boolean(count);
  books.runId = exchange.run;
  const init = { method: "POST", headers: asked.headers, body: asked.content };
  const request = new Request(`http://127.0.0.1:1${asked.path}`, init);
  let [sent, read] = ["", ""];
  const wire: Wire = async (leaving, changes) => {
    if (count && leaving.url !== request.url) {
      const { pathname, search } = new URL(leaving.url);
      books.counted.push({ path: pathname + search, body: (await leaving.json()) as unknown });
      return new Response(count.text, { status: count.status });
    }
    const failing = failure && FAILURES[failure](changes);
    sent = await new Request(leaving, changes).text();
    return failing ?? answer(reply);
  };
  try {
    const response = await (isFree(request) ? wire(request) : meter(request, books, wire, request.signal));
    for await (const piece of response.body!) read += Buffer.from(piece).toString();
  } catch (error) {
    if (!(error instanceof RuntreeError || failure || reply.breaks)) throw error;
  }
  console.log(JSON.stringify({ ...books, grant: undefined, sent, read }));
}
process.stdout.write("", () => process.exit()); // A connection that was never answered may still be open.
