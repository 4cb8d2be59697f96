/** What is behind `ctx.fetch`. Each request on the wire, a retry or a redirect too, passes the meter. */

import { AsyncLocalStorage } from "node:async_hooks";
import { RuntreeError } from "../../errors.js";
import { scope } from "../scope.js";
import { type Account, notInStep, StepAccount } from "./account.js";
import { meter, type Wire } from "./meter.js";
import { isFree } from "./requests.js";

const [REDIRECTS, MAX_REDIRECTS] = [[307, 308], 20];

/** Holds while a request that has passed the meter is sent, perhaps by a user's code that calls `ctx.fetch`. */
const passed = new AsyncLocalStorage<true>();

/** It charges the run whose step sends the request, whichever run's `ctx` it came from. */
export const meteredFetch: typeof fetch = async (input, init) => {
  if (passed.getStore()) return fetch(input, init);
  try {
    return await fetchMetered(input, init);
  } catch (error) {
    if (!(error instanceof RuntreeError)) throw error;
    // As a provider would refuse. An SDK may take an exception for a connection error, and retry it.
    const body = {
      type: "invalid_request_error",
      code: error.reason,
      message: `${error.reason}: ${error.message}`,
    };
    return Response.json(
      { type: "error", error: body },
      { status: 400, headers: { "x-should-retry": "false" } },
    );
  }
};

/** Throws a `RuntreeError` if the request is refused. `below` really sends. */
export async function fetchMetered(
  input: RequestInfo | URL,
  init?: RequestInit,
  account?: Account,
  below?: typeof fetch,
): Promise<Response> {
  let request = new Request(input, init);
  for (let hops = 0; ; hops++) {
    const response = await send(request.clone(), (init as Wiring | undefined)?.dispatcher, account, below);
    const location = response.headers.get("location");
    if (!location || !REDIRECTS.includes(response.status) || hops === MAX_REDIRECTS) return response;
    await response.body?.cancel();
    const next = new URL(location, request.url);
    if (next.origin !== new URL(request.url).origin) {
      throw new RuntreeError("REDIRECTED", "the provider redirects to another origin: check the base URL");
    }
    request = new Request(next, request);
  }
}

/** Node's own option, by which an SDK sets a proxy. */
interface Wiring {
  dispatcher?: unknown;
}

function send(
  request: Request,
  dispatcher: unknown,
  account?: Account,
  below?: typeof fetch,
): Promise<Response> {
  const { journal, attempt } = scope.getStore() ?? {};
  const signal = AbortSignal.any([
    request.signal,
    ...(journal && attempt ? [attempt.signal, journal.closed] : []),
  ]);
  const wiring: RequestInit & Wiring = { redirect: "manual", signal, dispatcher };
  const wire: Wire = (sent, changes) =>
    below ? passed.run(true, below, sent, { ...wiring, ...changes }) : fetch(sent, { ...wiring, ...changes });
  if (isFree(request)) return wire(request);
  if (!journal || !attempt) throw notInStep();
  return meter(request, account ?? new StepAccount(journal, attempt), wire, signal);
}
