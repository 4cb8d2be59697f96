/** One request and its answer, over Connect. */

import type { DescService } from "@bufbuild/protobuf";
import { type Client as Stub, Code, ConnectError, createClient, type Interceptor } from "@connectrpc/connect";
import { createConnectTransport } from "@connectrpc/connect-web";

import { refusal, RuntreeError, Unavailable } from "./errors.js";

/** For refusals that come before any handler, or from a proxy, and so have no reason of their own. */
const REASONS: Partial<Record<Code, string>> = {
  [Code.Unavailable]: "UNAVAILABLE",
  [Code.Canceled]: "UNAVAILABLE", // A server that is shutting down cancels its calls.
  [Code.PermissionDenied]: "FORBIDDEN",
  [Code.Unauthenticated]: "UNAUTHENTICATED",
  [Code.InvalidArgument]: "INVALID_FIELD",
  [Code.ResourceExhausted]: "TOO_LARGE",
};
const LONGEST_TIMER_MS = 2 ** 31 - 1;
// Fetch does not tell how an upload is getting on, so it gets the time that it would take at this rate.
const SLOWEST_BYTES_PER_MS = 50;
/** Asks a stream for an empty message now and then, so that no load balancer cuts it for its silence. */
export const HEARTBEAT = "runtree-heartbeat";

interface Uploaded {
  file?: { fileId: string };
  error?: { reason: string; message: string; field?: string };
}

/** The fields of google.rpc.ErrorInfo, BadRequest and RetryInfo, which the server also gives as JSON. */
interface Details {
  reason?: string;
  retryDelay?: string;
  fieldViolations?: { field: string; description: string }[];
}

/** Room for four values of the largest size, and the rest of a response. */
const ROOM = String(260 * 2 ** 20);

const addHeaders: Interceptor = (next) => (request) => {
  request.header.set("runtree-max-message-bytes", ROOM);
  if (request.stream) request.header.set(HEARTBEAT, "on");
  return next(request);
};

/** Fetch has no pings, so an exchange ends itself when no byte has come for `silenceMs`. */
export class Exchange {
  /** The server accepted a stream, which may then stay silent for long. */
  opened = false;
  silent = false;
  #sent = false;
  #timer?: ReturnType<typeof setTimeout>;
  readonly #abort = new AbortController();

  constructor(
    readonly url: string,
    private readonly token: string,
    private silenceMs: number,
    private readonly signal?: AbortSignal,
  ) {
    signal?.addEventListener("abort", this.close);
  }

  stub<S extends DescService>(service: S): Stub<S> {
    const transport = createConnectTransport({
      baseUrl: this.url,
      useBinaryFormat: true,
      fetch: this.#fetch,
      interceptors: [addHeaders],
    });
    return createClient(service, transport);
  }

  /** As a plain body, since browsers cannot stream a request over Connect. Gives the file's id. */
  async upload(query: URLSearchParams, body?: Blob | Uint8Array<ArrayBuffer>): Promise<string> {
    this.silenceMs += (body instanceof Blob ? body.size : (body?.length ?? 0)) / SLOWEST_BYTES_PER_MS;
    const url = `${this.url.replace(/\/$/, "")}/v1/files?${query}`;
    const headers = { "Content-Type": "application/octet-stream" };
    // Where a redirect might follow, fetch keeps a copy of all that it sends.
    const once = { redirect: "error", window: null } as const;
    const response = await this.#fetch(url, { method: "POST", headers, body, ...once });
    const { file, error } = (await response.json().catch(() => ({}))) as Uploaded;
    if (file) return file.fileId;
    if (error) throw refusal(error.reason, error.message, error.field);
    const reason = response.status === 413 ? "TOO_LARGE" : "UNAVAILABLE";
    throw refusal(reason, `the upload was answered with HTTP status ${response.status}`);
  }

  readonly close = (): void => {
    clearTimeout(this.#timer);
    this.signal?.removeEventListener("abort", this.close);
    this.#abort.abort();
  };

  /** What went wrong. `Unavailable` means that another try may succeed. */
  explain(thrown: unknown): RuntreeError {
    if (thrown instanceof RuntreeError) return thrown;
    const error = ConnectError.from(thrown);
    if (!this.#sent) return refusal("INVALID_FIELD", error.rawMessage);
    if (this.silent) return refusal("UNAVAILABLE", `silent for ${this.silenceMs / 1000} s`);
    // Only an error that was the answer has the answer's headers.
    if ([...error.metadata].length === 0) return refusal("UNAVAILABLE", causes(error));
    const parts = error.details.map((detail) => "debug" in detail && detail.debug);
    const details = Object.assign({}, ...parts) as Details;
    const reason = details.reason ?? REASONS[error.code] ?? "INTERNAL";
    const violation = details.fieldViolations?.[0];
    const typed = refusal(reason, violation?.description ?? error.rawMessage, violation?.field);
    if (typed instanceof Unavailable) typed.retryAfter = parseFloat(details.retryDelay ?? "0s");
    return typed;
  }

  readonly #fetch: typeof fetch = async (url, init) => {
    const headers = new Headers(init?.headers);
    if (this.token) headers.set("Authorization", `Bearer ${this.token}`);
    this.#sent = true;
    this.#heard();
    const response = await fetch(url, { ...init, headers, signal: this.#abort.signal });
    this.opened = response.headers.has("runtree-stream");
    this.#heard();
    const listener = new TransformStream<Uint8Array, Uint8Array>({
      transform: (bytes, out) => {
        this.#heard();
        out.enqueue(bytes);
      },
    });
    return new Response(response.body?.pipeThrough(listener), response);
  };

  #heard(): void {
    clearTimeout(this.#timer);
    if (this.#abort.signal.aborted) return;
    const giveUp = () => {
      this.silent = true;
      this.close();
    };
    this.#timer = setTimeout(giveUp, Math.min(this.silenceMs, LONGEST_TIMER_MS));
  }
}

/** Node says only "fetch failed", and keeps the why in a cause. */
function causes({ rawMessage, cause }: ConnectError): string {
  const deeper = cause instanceof Error && cause.cause instanceof Error && cause.cause.message;
  return deeper ? `${rawMessage} (${deeper})` : rawMessage;
}
